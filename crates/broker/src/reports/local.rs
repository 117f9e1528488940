//! Reports under the report root.
//!
//! Every path is resolved beneath a handle on the root, by `cap_std`, so neither `..` nor a link leads out,
//! even one that is made while a report is written.

use std::fs;
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use allotment_profiler::Report;
use cap_std::ambient_authority;
use cap_std::fs::{Dir, OpenOptions};
use rustix::io::Errno;

use super::root_probe::RootProbe;
use super::{FILES, LONGEST_TAIL};

/// SageMaker's.
const DEFAULT_PATH: &str = "/opt/ml/processing/output/rule/";
/// Linux's limits, in bytes, on one name and on a whole path.
const NAME_MAX: usize = 255;
const PATH_MAX: usize = 4095;
/// Each level costs a directory and a note of it.
const MAX_DEPTH: usize = 32;
/// A file is written under this name, and then renamed. Writers take turns, so one is enough.
const DRAFT: &str = ".report.new";

/// A rule's `local_path`, from the root.
pub fn directory(local_path: &str) -> PathBuf {
    let path = Path::new(if local_path.is_empty() { DEFAULT_PATH } else { local_path });
    path.components().filter(|part| !matches!(part, Component::RootDir | Component::CurDir)).collect()
}

/// Says what is wrong with a `local_path`, as far as that can be known before the report is written.
pub fn check(root: &Path, local_path: &str, root_probe: &RootProbe) -> Result<(), String> {
    let directory = directory(local_path);
    let inside = || format!("name a directory inside the report root, {root:?}, such as team/experiment");
    if directory.components().any(|part| part == Component::ParentDir) {
        return Err(format!("has `..` in it; {}", inside()));
    }
    if let Some(name) = directory.iter().find(|name| name.len() > NAME_MAX) {
        return Err(format!("has a name of {} bytes, and file systems take at most {NAME_MAX}", name.len()));
    }
    let depth = directory.iter().count();
    if depth > MAX_DEPTH {
        return Err(format!("is {depth} directories deep, and may be at most {MAX_DEPTH}; use fewer"));
    }
    let (bytes, room) =
        (directory.as_os_str().len(), PATH_MAX.saturating_sub(root.as_os_str().len() + 1 + LONGEST_TAIL));
    if bytes > room {
        return Err(format!(
            "has {bytes} bytes, and the report root leaves room for {room} in a file's path"
        ));
    }
    match root_probe.look(directory) {
        Err(error) if leads_out(&error) => {
            Err(format!("has a link that leaves the report root; {}", inside()))
        }
        Err(error)
            if matches!(
                Errno::from_io_error(&error),
                Some(Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG)
            ) =>
        {
            Err(format!("cannot be a directory: {error}; {}", inside()))
        }
        // It is made when the report is written, and any other fault may have been mended by then.
        _ => Ok(()),
    }
}

/// `cap_std` makes this error itself, so it has no number.
fn leads_out(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied && error.raw_os_error().is_none()
}

/// Which directories on the way to reports are the broker's making, and so its to remove once they are empty.
/// Each has an empty file here, named by the hash of its path.
pub struct Made {
    pub notes: PathBuf,
    /// Where a relative root starts.
    pub data_dir: PathBuf,
}

impl Made {
    fn note(&self, root: &Path, directory: &Path) -> PathBuf {
        self.notes.join(blake3::hash(root.join(directory).as_os_str().as_encoded_bytes()).to_hex().as_str())
    }
}

/// The directories on the way to a report's own, deepest first.
fn parents(directory: &Path) -> impl Iterator<Item = &Path> {
    directory.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty())
}

pub fn write(root: &Path, directory: &Path, report: &Report, made: &Made) -> io::Result<()> {
    let whole = made.data_dir.join(root);
    fs::create_dir_all(&whole)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot make the report root: {error}")))?;
    let beneath = Dir::open_ambient_dir(whole, ambient_authority())?;
    let create = |directory: &Path| match beneath.create_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        created => created.map(|()| true),
    };
    let write = || {
        for parent in parents(directory).collect::<Vec<_>>().into_iter().rev() {
            if create(parent)? {
                // Without the note, an empty directory stays behind.
                let _ = fs::create_dir_all(&made.notes).and_then(|()| fs::write(made.note(root, parent), ""));
            }
        }
        create(directory)?;
        let directory = beneath.open_dir(directory)?;
        FILES.iter().try_for_each(|file| replace(&directory, file.name, (file.render)(report).as_bytes()))
    };
    write().map_err(|error| {
        if leads_out(&error) {
            io::Error::new(io::ErrorKind::InvalidInput, "a link on the way leaves the report root")
        } else {
            error
        }
    })
}

/// Whether a [`write`] failed for the state of the disk, such as no room, and not for the path that the rule gave.
pub fn may_pass(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidFilename, InvalidInput, IsADirectory, NotADirectory};
    !matches!(error.kind(), InvalidFilename | InvalidInput | IsADirectory | NotADirectory)
}

/// Removes a report, and the directories that were made for it unless something else is in them.
pub fn remove(root: &Path, directory: &Path, made: &Made) {
    let Ok(beneath) = Dir::open_ambient_dir(made.data_dir.join(root), ambient_authority()) else { return };
    // Users may have moved or deleted any of it.
    for name in FILES.iter().map(|file| file.name).chain([DRAFT]) {
        let _ = beneath.remove_file(directory.join(name));
    }
    let _ = beneath.remove_dir(directory);
    for parent in parents(directory) {
        let note = made.note(root, parent);
        if note.exists() && (beneath.remove_dir(parent).is_ok() || !beneath.exists(parent)) {
            let _ = fs::remove_file(note);
        }
    }
}

/// Readers see the whole file or none, also after a power cut. A link in its place is replaced, not followed.
pub fn replace(directory: &Dir, name: &str, bytes: &[u8]) -> io::Result<()> {
    let _ = directory.remove_file(DRAFT);
    let mut draft = directory.open_with(DRAFT, OpenOptions::new().write(true).create_new(true))?;
    let written = draft.write_all(bytes).and_then(|()| draft.sync_data());
    written.and_then(|()| directory.rename(DRAFT, directory, name)).inspect_err(|_| {
        let _ = directory.remove_file(DRAFT);
    })
}
