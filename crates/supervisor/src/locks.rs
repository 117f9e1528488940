//! Locks on bytes of a file, which the kernel takes off when their process ends.

use std::{fs::File, io, ops::Range, os::unix::fs::MetadataExt};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
    libc,
};

/// Shows every user and container of a machine that a process is alive. They may have no directory in common,
/// but a namespace is one file for the whole kernel, which anyone in it can open.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Namespace {
    User,
    Time,
}

impl Namespace {
    /// Fails unless this process is in the machine's first one, whose inode number Linux fixes.
    fn open(self) -> io::Result<File> {
        let (path, initial) = match self {
            Self::User => ("/proc/self/ns/user", 0xEFFF_FFFD),
            Self::Time => ("/proc/self/ns/time", 0xEFFF_FFFA),
        };
        let file = File::open(path)?;
        if file.metadata()?.ino() == initial { Ok(file) } else { Err(io::ErrorKind::Unsupported.into()) }
    }

    /// Locks `byte` until this process ends. Many may lock the same one.
    pub fn announce(self, byte: u64) -> io::Result<()> {
        let file = self.open()?;
        fcntl(&file, FcntlArg::F_OFD_SETLK(&lock(libc::F_RDLCK, byte as i64, 1)))?;
        std::mem::forget(file);
        Ok(())
    }

    pub fn is_announced(self, byte: u64) -> io::Result<bool> {
        let mut found = lock(libc::F_WRLCK, byte as i64, 1);
        fcntl(self.open()?, FcntlArg::F_OFD_GETLK(&mut found))?;
        Ok(i32::from(found.l_type) != libc::F_UNLCK)
    }
}

/// Locks the first `length` bytes in a row of `within` that nobody else has, until the file is closed.
pub fn lock_free_bytes(file: &File, mut within: Range<i64>, length: i64) -> io::Result<bool> {
    while length <= within.end - within.start {
        let mut wanted = lock(libc::F_WRLCK, within.start, length);
        match fcntl(file, FcntlArg::F_OFD_SETLK(&wanted)) {
            Err(Errno::EAGAIN | Errno::EACCES) => fcntl(file, FcntlArg::F_OFD_GETLK(&mut wanted))?,
            locked => return Ok(locked.map(|_| true)?),
        };
        if i32::from(wanted.l_type) != libc::F_UNLCK {
            // A length of 0 is the whole rest.
            within.start = if wanted.l_len == 0 { within.end } else { wanted.l_start + wanted.l_len };
        }
    }
    Ok(false)
}

fn lock(kind: i32, start: i64, length: i64) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: start, l_len: length, l_pid: 0 }
}
