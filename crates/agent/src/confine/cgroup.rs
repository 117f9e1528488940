//! One directory of cgroup v2, and the few files of it that the agent uses. Each call may block for milliseconds.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{XattrFlags, getxattr, setxattr};

pub const MOUNT: &str = "/sys/fs/cgroup";
/// It lasts exactly as long as the cgroup, so an agent that restarts needs no file of its own.
const NOTE: &str = "user.allotment";
/// The most that the kernel stores.
const LONGEST_NOTE: usize = 64 * 1024;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    /// By its path within the hierarchy.
    pub fn at(path: &str) -> Self {
        Self(Path::new(MOUNT).join(path.trim().trim_start_matches('/')))
    }

    pub fn of_process(pid: i32) -> io::Result<Self> {
        let lines = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
        let path = lines.lines().find_map(|line| line.strip_prefix("0::"));
        path.map(Self::at).ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    pub fn name(&self) -> &str {
        self.0.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.0.join(name))
    }

    pub fn children(&self) -> Vec<Self> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir())).map(|it| Self(it.path())).collect()
    }

    /// Itself and all beneath it, parents first.
    pub fn subtree(&self) -> Vec<Self> {
        let (mut all, mut at) = (vec![self.clone()], 0);
        while let Some(next) = all.get(at) {
            all.extend(next.children());
            at += 1;
        }
        all
    }

    pub fn contains(&self, other: &Self) -> bool {
        other.0.starts_with(&self.0)
    }

    /// Unless it is there. Whatever the agent's umask, work must be able to read its limits, as the JVM and hwloc do.
    pub fn create(&self) -> io::Result<()> {
        let made = fs::create_dir_all(&self.0);
        made.and_then(|()| fs::set_permissions(&self.0, fs::Permissions::from_mode(0o755)))
            .map_err(|error| self.blame("", error))
    }

    pub fn read(&self, file: &str) -> io::Result<String> {
        fs::read_to_string(self.0.join(file)).map_err(|error| self.blame(file, error))
    }

    pub fn write(&self, file: &str, value: &str) -> io::Result<()> {
        let open = File::options().write(true).open(self.0.join(file));
        open.and_then(|mut it| it.write_all(value.as_bytes())).map_err(|error| self.blame(file, error))
    }

    fn blame(&self, file: &str, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("{}: {error}", self.0.join(file).display()))
    }

    /// Of a file that holds one.
    pub fn number(&self, file: &str) -> Option<u64> {
        self.read(file).ok()?.trim().parse().ok()
    }

    /// Of a file that has a key and a number on each line.
    pub fn field(&self, file: &str, key: &str) -> Option<u64> {
        field(&self.read(file).ok()?, key)
    }

    pub fn is_populated(&self) -> bool {
        self.field("cgroup.events", "populated") == Some(1)
    }

    /// Those beneath it too.
    pub fn processes(&self) -> Vec<i32> {
        let lists: String = self.subtree().iter().flat_map(|it| it.read("cgroup.procs")).collect();
        lists.lines().flat_map(str::parse).collect()
    }

    /// What the kernel could not take back without killing: all but the cache of files.
    pub fn memory_in_use(&self) -> Option<u64> {
        let stat = self.read("memory.stat").ok()?;
        let cached = ["active_file", "inactive_file", "slab_reclaimable"].map(|key| field(&stat, key));
        Some(self.number("memory.current")?.saturating_sub(cached.into_iter().flatten().sum()))
    }

    /// Whoever's the processes are, and however fast they fork. It fails only for a cgroup that is gone.
    pub fn kill(&self) {
        _ = self.write("cgroup.kill", "1");
    }

    /// With all beneath it. It fails while any process is there.
    pub fn remove(&self) -> io::Result<()> {
        self.subtree().iter().rev().try_for_each(|it| match fs::remove_dir(&it.0) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(it.blame("", error)),
            _ => Ok(()),
        })
    }

    pub fn note(&self) -> Option<Vec<u8>> {
        let mut note = vec![0; LONGEST_NOTE];
        let length = getxattr(&self.0, NOTE, &mut note[..]).ok()?;
        note.truncate(length);
        Some(note)
    }

    pub fn set_note(&self, note: &[u8]) -> io::Result<()> {
        setxattr(&self.0, NOTE, note, XattrFlags::empty()).map_err(|error| self.blame("", error.into()))
    }
}

fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}
