//! The sampler's reads of /proc. Most are one small file.

use std::fs::{self, File};
use std::io::{self, Read};

use allotment_supervisor::ALLOCATION_VARIABLE;
use nix::unistd::User;
use procfs::FromRead;
use procfs::process::{Io, Process, Stat};

/// A `stat` of 52 numbers is little over 1 KiB at worst.
const SMALL_FILE: usize = 2048;
/// Enough for a program's path, and for a keeper's arguments.
const ARGUMENTS: usize = 4096;
/// Linux gives arguments and environment 6 MiB together.
const ENVIRONMENT: u64 = 6 << 20;
/// Holds most environments, so that they take one read.
const USUAL_ENVIRONMENT: usize = 16 << 10;
/// Each thread costs a read, and a data loader has few.
const THREADS_LOOKED_AT: usize = 32;

pub fn pids() -> io::Result<Vec<i32>> {
    let mut pids = Vec::new();
    for entry in fs::read_dir("/proc")? {
        pids.extend(entry?.file_name().to_str().and_then(|name| name.parse::<i32>().ok()));
    }
    Ok(pids)
}

/// The kernel gives such a file whole to the first read.
fn small<T: FromRead>(path: String) -> Option<T> {
    let mut buffer = [0; SMALL_FILE];
    let length = File::open(path).ok()?.read(&mut buffer).ok()?;
    T::from_read(&buffer[..length]).ok()
}

pub fn stat(pid: i32) -> Option<Stat> {
    small(format!("/proc/{pid}/stat"))
}

/// Bytes from and to storage, with those of the children that it has reaped.
pub fn storage(pid: i32) -> Option<[u64; 2]> {
    small(format!("/proc/{pid}/io")).map(|io: Io| [io.read_bytes, io.write_bytes])
}

/// The part of its resident bytes that falls to the processes with which it shares pages. The kernel walks
/// all of its page tables for this.
pub fn others_share(pid: i32) -> Option<u64> {
    let rollup = Process::new(pid).ok()?.smaps_rollup().ok()?;
    let sizes = &rollup.memory_map_rollup.0.first()?.extension.map;
    Some(sizes.get("Rss")?.saturating_sub(*sizes.get("Pss")?))
}

/// Whether one of its first threads is in uninterruptible sleep.
pub fn a_thread_waits(pid: i32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let stats = threads.take(THREADS_LOOKED_AT).map(|thread| format!("{}/stat", thread.path().display()));
    stats.filter_map(small::<Stat>).any(|stat| stat.state == 'D')
}

/// The first few, each ended by a zero.
pub fn arguments(pid: i32) -> String {
    let mut buffer = [0; ARGUMENTS];
    let length = File::open(format!("/proc/{pid}/cmdline")).and_then(|mut file| file.read(&mut buffer));
    String::from_utf8_lossy(&buffer[..length.unwrap_or(0)]).into_owned()
}

/// The allocation that was named in its environment when its program started.
pub fn allocation(pid: i32) -> io::Result<Option<String>> {
    let mut environment = Vec::with_capacity(USUAL_ENVIRONMENT);
    File::open(format!("/proc/{pid}/environ"))?.take(ENVIRONMENT).read_to_end(&mut environment)?;
    let mut variables = environment.split(|byte| *byte == 0);
    let id = variables
        .find_map(|variable| variable.strip_prefix(ALLOCATION_VARIABLE.as_bytes())?.strip_prefix(b"="));
    Ok(id.filter(|id| !id.is_empty()).map(|id| String::from_utf8_lossy(id).into_owned()))
}

/// The name of its real user, or else the number.
pub fn user(pid: i32) -> Option<String> {
    let uid = Process::new(pid).ok()?.status().ok()?.ruid;
    Some(User::from_uid(uid.into()).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name))
}
