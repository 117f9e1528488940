//! The names under which this machine has been reported from a state directory.
//!
//! A home directory may be shared by a whole cluster, so beside each identity is a note of its machine.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use allotment_resources::limits::MAX_ENTRIES;
use allotment_supervisor::Machine;
use serde::{Deserialize, Serialize};

use super::file_name;

const EXTENSION: &str = "machine";

/// What `statfs` gives for NFS, SMB (three kinds), Lustre, GPFS, Ceph, BeeGFS, AFS, 9P and FUSE.
const NETWORK_FILE_SYSTEMS: [u32; 11] = [
    0x6969,
    0x517b,
    0xff53_4d42,
    0xfe53_4d42,
    0x0bd0_0bd0,
    0x4750_4653,
    0x00c3_6400,
    0x1983_0326,
    0x5346_414f,
    0x0102_1997,
    0x6573_5546,
];

#[derive(Debug, Serialize, Deserialize)]
struct Note {
    name: String,
    /// Whether it was the host's name, and not the operator's choice.
    is_default: bool,
    boot_id: String,
    /// A hash, as machine-id(5) asks.
    machine_id: String,
}

#[derive(Debug)]
pub struct Names {
    own: Note,
    /// The latest first.
    others: Vec<String>,
}

impl Names {
    /// Without a `given` name, a machine keeps the one that it first took from its host, and so its grants
    /// and its certificate. It only reads.
    pub fn choose(state_dir: &Path, given: Option<String>, machine: &Machine) -> Self {
        let machine_id = fs::read("/etc/machine-id").unwrap_or_default();
        let mut own = Note {
            is_default: given.is_none(),
            name: given.unwrap_or_else(|| machine.host.clone()),
            boot_id: machine.boot_id.clone(),
            machine_id: blake3::hash(&[b"allotment ", &machine_id[..]].concat()).to_hex().to_string(),
        };
        // Machines that boot from one image may have one machine id, and share a directory over the network.
        let is_local =
            rustix::fs::statfs(state_dir).is_ok_and(|fs| !NETWORK_FILE_SYSTEMS.contains(&(fs.f_type as u32)));
        let mut notes = notes(state_dir);
        notes.retain(|note| note.boot_id == own.boot_id || (is_local && note.machine_id == own.machine_id));
        if own.is_default
            && !state_dir.join(file_name(&own.name)).exists()
            && let Some(first) = notes.iter().find(|note| note.is_default)
        {
            own.name.clone_from(&first.name);
            tracing::info!("the host has a new name, and the node keeps its own; --name changes it");
        }
        let names = notes.into_iter().map(|note| note.name).chain(unnoted(state_dir).filter(|_| is_local));
        let others = names.filter(|name| *name != own.name).take(MAX_ENTRIES).collect();
        Self { own, others }
    }

    pub fn own(&self) -> &str {
        &self.own.name
    }

    pub fn others(&self) -> &[String] {
        &self.others
    }

    pub(super) fn save(&self, dir: &Path) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(&serde_json::to_vec(&self.own)?)?;
        file.as_file().sync_all()?;
        file.persist(dir.join(file_name(self.own())).with_extension(EXTENSION))?;
        Ok(())
    }
}

fn files(dir: &Path, extension: &'static str) -> impl Iterator<Item = fs::DirEntry> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(move |entry| entry.path().extension().is_some_and(|found| found == extension))
}

/// The latest first.
fn notes(dir: &Path) -> Vec<Note> {
    let mut files: Vec<_> = files(dir, EXTENSION).collect();
    files.sort_by_cached_key(|file| std::cmp::Reverse(file.metadata().and_then(|it| it.modified()).ok()));
    files.iter().filter_map(|file| serde_json::from_slice(&fs::read(file.path()).ok()?).ok()).collect()
}

/// The names of identities that have no note, where their files' names show them in full.
fn unnoted(dir: &Path) -> impl Iterator<Item = String> {
    files(dir, "id").filter(|file| !file.path().with_extension(EXTENSION).exists()).filter_map(|file| {
        let file = file.file_name().into_string().ok()?;
        let (name, _hash) = file.strip_prefix("node-")?.rsplit_once('-')?;
        (file_name(name) == file).then(|| name.to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machines_names_count() {
        let dir = tempfile::tempdir().unwrap();
        let choose = |host: &str, boot_id: &str| {
            Names::choose(
                dir.path(),
                None,
                &Machine { host: host.into(), boot_id: boot_id.into(), pid_namespace: 0 },
            )
        };
        let mut first = choose("old", "1");
        first.save(dir.path()).unwrap();
        assert_eq!(choose("new", "2").own(), "old");

        first.own.machine_id = "another machine's".into();
        first.save(dir.path()).unwrap();
        fs::write(dir.path().join(file_name("no-note")), "").unwrap();
        let second = choose("new", "2");
        assert_eq!((second.own(), second.others()), ("new", &["no-note".to_owned()][..]));
    }
}
