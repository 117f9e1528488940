//! The exclusive lock on a data directory. The kernel drops it when its holder dies.

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::error::Fault;

const LOCK: &str = "lock";

/// More than any process id takes.
const MAX_LEN: u64 = 32;

#[derive(Debug)]
pub struct Lock {
    /// Names the holder, and keeps out other machines on a network file system.
    file: File,
    /// Keeps out a second broker even if someone deletes the file.
    dir: File,
    /// Put back on release, so that a refused directory ends up as it was found.
    found: Vec<u8>,
    /// The file's path, if there was none before.
    created: Option<PathBuf>,
}

impl Lock {
    pub fn take(path: &Path) -> Result<Self, Error> {
        let storage = |error: io::Error| Fault::from(error).at(path);
        let created = Some(path.join(LOCK)).filter(|file| !file.exists());
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false);
        let file = options.open(path.join(LOCK)).map_err(storage)?;
        let dir = File::open(path).map_err(storage)?;
        let outcome = file.try_lock().and_then(|()| dir.try_lock());
        let mut found = Vec::new();
        (&file).take(MAX_LEN).read_to_end(&mut found).map_err(storage)?;
        match outcome {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                let pid = String::from_utf8_lossy(&found).trim().parse().ok();
                return Err(Error::Locked { dir: path.to_owned(), pid });
            }
            Err(TryLockError::Error(error)) => return Err(storage(error)),
        }
        let lock = Self { file, dir, found, created };
        lock.write(format!("{}\n", std::process::id()).as_bytes()).map_err(storage)?;
        Ok(lock)
    }

    /// Releases the lock, and deletes its file if taking the lock made that.
    pub(crate) fn undo(self) {
        if let Some(file) = &self.created {
            let _ = std::fs::remove_file(file);
        }
    }

    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, 0)?;
        self.file.set_len(bytes.len() as u64)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Nothing rests on the contents of a lock that is not held. Closing alone would leave the
        // lock with a child process that is between fork and exec.
        let _ = self.write(&self.found);
        let _ = self.dir.unlock();
        let _ = self.file.unlock();
    }
}
