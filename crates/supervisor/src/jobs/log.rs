//! What a task prints, in a file of the agent's.
//!
//! Of a long log only the start and the end are kept. The rest is a hole in the file, so offsets never move.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, Mode, OFlags, fallocate, fstatvfs, openat};

/// The start says how a task was set up, and the end how it failed.
const HEAD: u64 = 8 << 20;
const TAIL: u64 = 56 << 20;
/// Between looks at the disk, and between holes.
const STRIDE: u64 = 4 << 20;
/// Long logs leave this much of their disk to everything else.
const SPARED: u64 = 256 << 20;
const PIECE: usize = 64 << 10;

pub(super) struct Log {
    dir: Arc<OwnedFd>,
    name: String,
    /// Made at the first byte, since many tasks print nothing.
    file: Option<File>,
    length: u64,
    /// Why the rest is not kept.
    pub cut: Option<io::Error>,
}

impl Log {
    pub fn new(dir: Arc<OwnedFd>, name: String) -> Self {
        Self { dir, name, file: None, length: 0, cut: None }
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(openat(&self.dir, &self.name, flags, Mode::RUSR | Mode::WUSR)?.into()),
        };
        file.write_all(bytes)?;
        let before = self.length;
        self.length += bytes.len() as u64;
        if self.length / STRIDE == before / STRIDE {
            return Ok(());
        }
        match self.length.checked_sub(HEAD + TAIL).filter(|&dropped| dropped > 0) {
            Some(dropped) => {
                Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, HEAD, dropped)?)
            }
            None if fstatvfs(file).is_ok_and(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) < SPARED) => {
                Err(io::ErrorKind::StorageFull.into())
            }
            None => Ok(()),
        }
    }
}

/// Copies a pipe to the log and to the user's own file, until its writers are gone. The task is never held up or stopped
/// by a failure, and one of the user's file is given at the end.
pub(super) fn copy(mut pipe: impl Read, log: &Mutex<Log>, mut own: Option<File>) -> io::Result<()> {
    let (mut buffer, mut outcome) = (vec![0; PIECE], Ok(()));
    loop {
        let bytes = match pipe.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Ok(0) | Err(_) => return outcome,
            Ok(length) => &buffer[..length],
        };
        let mut log = log.lock();
        if log.cut.is_none() {
            log.cut = log.write(bytes).err();
        }
        drop(log);
        if let Some(Err(error)) = own.as_mut().map(|file| file.write_all(bytes)) {
            (outcome, own) = (Err(error), None);
        }
    }
}

/// The next piece that is kept from `offset` on, and where it begins. It is empty at the end.
pub fn read(file: &File, mut offset: u64) -> io::Result<(u64, Vec<u8>)> {
    loop {
        let mut bytes = vec![0; if offset < HEAD { PIECE.min((HEAD - offset) as usize) } else { PIECE }];
        let length = file.read_at(&mut bytes, offset.min(i64::MAX as u64 / 2))?;
        // Afterwards, since the hole may have grown over what was read.
        let tail = file.metadata()?.len().saturating_sub(TAIL);
        if !(HEAD..tail).contains(&offset) {
            bytes.truncate(length);
            return Ok((offset, bytes));
        }
        offset = tail;
    }
}
