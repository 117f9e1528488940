//! Who is reporting: an id that is stored, the machine's boot, and this process.
//!
//! Each node name has its own file, so agents with different names can share a state directory. The
//! file is also the lock that keeps a second agent from using the same id.

mod names;

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use allotment_api::pb;
use allotment_input::text::decoded;
use allotment_supervisor::Machine;

pub use self::names::Names;
use crate::Error;

/// 128 random bits, in hexadecimal.
const ID_LEN: usize = 32;
/// Enough to see that a file holds something other than an id.
const MAX_FILE: u64 = 1024;
/// How much of a name shows in its file's name, which must stay under 255 bytes.
const SHOWN_CHARS: usize = 64;

#[derive(Debug)]
pub struct Identity {
    id: String,
    state_dir: PathBuf,
    locked: File,
}

impl Identity {
    /// Locks the id of the node `name`. A new one is on disk before any broker can hear of it.
    pub fn claim(state_dir: &Path, name: &str) -> Result<Self, Error> {
        let unusable = |cause| Error::StateDir { dir: state_dir.to_owned(), cause };
        let dir = std::path::absolute(state_dir).map_err(unusable)?;
        create_dir(&dir).map_err(unusable)?;
        let path = dir.join(file_name(name));
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = file.map_err(unusable)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(Error::Running { name: name.to_owned(), dir }),
            Err(TryLockError::Error(cause)) => return Err(unusable(cause)),
        }

        let text = io::read_to_string(decoded((&file).take(MAX_FILE))).map_err(unusable)?;
        // A crash during the first write leaves nothing, or zeros.
        let blank = |c: char| c.is_whitespace() || c == '\0';
        let mut id = text.trim_matches(blank).to_ascii_lowercase();
        if id.is_empty() {
            id = random_id();
            file.write_all_at(format!("{id}\n").as_bytes(), 0).map_err(unusable)?;
        } else if id.len() != ID_LEN || !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Error::DamagedIdentity { file: path });
        }
        // Also for an id that was found: its writer may have been killed before it synced.
        file.sync_all().and_then(|()| sync(&dir)).map_err(unusable)?;
        Ok(Self { id, state_dir: dir, locked: file })
    }

    /// Notes that the identity is this machine's.
    pub fn note(&self, names: &Names) -> Result<(), Error> {
        let saved = names.save(&self.state_dir).and_then(|()| sync(&self.state_dir));
        saved.map_err(|cause| Error::StateDir { dir: self.state_dir.clone(), cause })
    }

    pub fn state_dir(&self) -> &Path {
        &self.state_dir
    }

    /// One for each node, since the state directory may be shared.
    pub fn evaluators_dir(&self, name: &str) -> PathBuf {
        self.state_dir.join(file_name(name)).with_extension("evaluators")
    }

    pub fn credentials_dir(&self, name: &str) -> PathBuf {
        self.evaluators_dir(name).with_extension("credentials")
    }

    pub fn jobs_dir(&self, name: &str) -> PathBuf {
        self.evaluators_dir(name).with_extension("jobs")
    }

    /// Short, the same at each start, and no other node's.
    pub fn tag(&self) -> String {
        format!("{:.8}", blake3::hash(self.id.as_bytes()).to_hex().as_str())
    }

    /// Each call makes a new instance.
    pub fn to_report(&self, machine: &Machine) -> pb::AgentIdentity {
        pb::AgentIdentity {
            id: self.id.clone(),
            boot_id: machine.boot_id.clone(),
            instance: random_id(),
            host: machine.host.clone(),
            pid_namespace: machine.pid_namespace,
        }
    }
}

impl Drop for Identity {
    fn drop(&mut self) {
        // Closing alone would leave the lock with a child process that is between fork and exec.
        let _ = self.locked.unlock();
    }
}

fn random_id() -> String {
    format!("{:0ID_LEN$x}", rand::random::<u128>())
}

/// The hash keeps apart names that differ only in what a file's name cannot show.
fn file_name(name: &str) -> String {
    let safe = |c: char| if c.is_ascii_alphanumeric() || matches!(c, '-' | '.') { c } else { '_' };
    let shown: String = name.chars().take(SHOWN_CHARS).map(safe).collect();
    format!("node-{shown}-{:.12}.id", blake3::hash(name.as_bytes()).to_hex().as_str())
}

fn create_dir(dir: &Path) -> io::Result<()> {
    let missing = dir.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    if missing == 0 && !dir.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    fs::create_dir_all(dir)?;
    dir.ancestors().skip(1).take(missing).try_for_each(sync)
}

fn sync(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restart_keeps_the_id_and_changes_the_instance() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("not/there/yet");
        let [first, second] =
            [(); 2].map(|()| Identity::claim(&dir, "a").unwrap().to_report(&Machine::this()));
        assert_eq!((&first.id, &first.boot_id), (&second.id, &second.boot_id));
        assert_ne!(first.instance, second.instance);
    }

    #[test]
    fn each_name_has_its_own_id_and_one_agent() {
        let dir = tempfile::tempdir().unwrap();
        let long = "x".repeat(252);
        let names = ["a", "A", "../a", ".._a", &format!("{long}1"), &format!("{long}2")];
        let held = names.map(|name| Identity::claim(dir.path(), name).unwrap());
        let ids: std::collections::BTreeSet<_> = held.iter().map(|identity| &identity.id).collect();
        assert_eq!((ids.len(), dir.path().read_dir().unwrap().count()), (names.len(), names.len()));
        assert!(matches!(Identity::claim(dir.path(), "a"), Err(Error::Running { .. })));
    }

    #[test]
    fn an_edited_file_is_read_and_a_spoilt_one_is_kept() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join(file_name("a"));
        fs::write(&path, [0; ID_LEN + 1]).unwrap();
        let id = Identity::claim(dir.path(), "a").unwrap().id.clone();
        assert_eq!(fs::read_to_string(&path).unwrap(), format!("{id}\n"));
        fs::write(&path, format!("\u{feff}{}\r\n", id.to_uppercase())).unwrap();
        assert_eq!(Identity::claim(dir.path(), "a").unwrap().id, id);
        fs::write(&path, b"\xffgarbage").unwrap();
        assert!(matches!(Identity::claim(dir.path(), "a"), Err(Error::DamagedIdentity { .. })));
        assert_eq!(fs::read(&path).unwrap(), b"\xffgarbage");
    }
}
