//! The files of a data directory, and the order in which they come to be.
//!
//! A database starts as a draft. The marker and the high-water mark are written beside the draft, which is
//! then renamed. So a crash during creation leaves a draft or a whole directory, and anything else is damage.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::database;
use super::state::State;
use crate::FORMAT_VERSION;
use crate::error::Fault;
use crate::frame::{Frame, Kind, Stamp};

pub const DATABASE: &str = "journal.db";
/// SQLite's write-ahead log, which holds the newest commits.
pub const LOG: &str = "journal.db-wal";
/// SQLite's index of the log, which it can make again.
const INDEX: &str = "journal.db-shm";
pub const DRAFT: &str = "journal.db.new";
/// The folder in which a restore builds its database. The data directory may be a mount point, so it is inside.
pub const RESTORING: &str = "restoring";
pub const MARKER: &str = "format";
pub const HIGH_WATER: &str = "high-water";

/// The marker and the high-water mark take under a hundred bytes each.
const MAX_SMALL_FILE: u64 = 4096;

/// Creates `dir`, an absolute path, with its parents, so that all of them outlast a power cut.
pub fn create(dir: &Path) -> io::Result<()> {
    let missing = dir.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    if missing == 0 && !dir.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    fs::create_dir_all(dir)?;
    dir.ancestors().skip(1).take(missing).try_for_each(sync)
}

/// Whether the directory shows that it has had a database.
pub fn has_ledger(dir: &Path) -> io::Result<bool> {
    let has = |name| dir.join(name).try_exists();
    Ok(has(DATABASE)? || has(LOG)? || has(INDEX)? || (!has(DRAFT)? && (has(MARKER)? || has(HIGH_WATER)?)))
}

/// Whether a restore was killed before its database was in place.
pub fn is_half_restored(dir: &Path) -> io::Result<bool> {
    Ok(dir.join(RESTORING).try_exists()? && !has_ledger(dir)?)
}

/// Creates the database, unless the directory shows that it has had one.
pub fn create_database_if_new(dir: &Path) -> Result<(), Fault> {
    if has_ledger(dir)? {
        return Ok(());
    }
    let draft = dir.join(DRAFT);
    // SQLite takes an empty file for a new database, and discards any log that it finds beside one.
    File::create(&draft)?;
    let state = database::create(&draft)?;
    Ok(publish_draft(dir, &state, 0)?)
}

/// Makes the draft, which has this state and ends at this event, the directory's database.
pub fn publish_draft(dir: &Path, state: &State, last_seq: u64) -> io::Result<()> {
    // The draft must outlast a power cut if the next two files do.
    sync(dir)?;
    HighWater::open(dir, state.stamp, last_seq)?;
    write_marker(dir, state.ledger_id)?;
    publish(dir, &dir.join(DRAFT), DATABASE)
}

/// The ledger that the marker names and its format, if there is a marker.
pub fn read_marker(dir: &Path) -> Result<Option<(u64, u32)>, Fault> {
    let Some(bytes) = read_start(&dir.join(MARKER))? else { return Ok(None) };
    let damaged = || Fault::Damaged(format!("the file `{MARKER}` does not name a format and a ledger"));
    let text = String::from_utf8_lossy(&bytes);
    let words: Vec<_> = text.split_whitespace().collect();
    // Every format begins this way, whatever follows.
    let ["allotment", "journal", "format", version, rest @ ..] = &words[..] else { return Err(damaged()) };
    let version: u32 = version.parse().map_err(|_| damaged())?;
    if version > FORMAT_VERSION.into() {
        return Err(Fault::Newer(version));
    }
    let ["ledger", id] = rest else { return Err(damaged()) };
    u64::from_str_radix(id, 16).map(|id| Some((id, version))).map_err(|_| damaged())
}

pub fn write_marker(dir: &Path, ledger_id: u64) -> io::Result<()> {
    let draft = dir.join(format!("{MARKER}.new"));
    let text = format!("allotment journal\nformat {FORMAT_VERSION}\nledger {ledger_id:016x}\n");
    File::create(&draft)?.write_all(text.as_bytes())?;
    publish(dir, &draft, MARKER)
}

/// The last event known to be committed, kept outside the database because SQLite takes a deleted or
/// cut log for an older state. It is written after the commit and synced only at a start: it costs no
/// second wait, and a power cut can only leave it behind the truth.
#[derive(Debug)]
pub struct HighWater(File);

impl HighWater {
    /// `None` when there is none, or when a power cut has left it unreadable.
    pub fn read(dir: &Path) -> io::Result<Option<u64>> {
        let bytes = read_start(&dir.join(HIGH_WATER))?.unwrap_or_default();
        Ok(Frame::decode(&bytes, HIGH_WATER).ok().map(|frame| frame.seq))
    }

    pub fn open(dir: &Path, stamp: Stamp, last_seq: u64) -> io::Result<Self> {
        let mark = Self(File::options().write(true).create(true).truncate(false).open(dir.join(HIGH_WATER))?);
        let bytes = Self::encode(stamp, last_seq);
        mark.0.write_all_at(&bytes, 0)?;
        mark.0.set_len(bytes.len() as u64)?;
        mark.0.sync_all()?;
        sync(dir)?;
        Ok(mark)
    }

    pub fn raise(&self, stamp: Stamp, last_seq: u64) -> io::Result<()> {
        self.0.write_all_at(&Self::encode(stamp, last_seq), 0)
    }

    fn encode(stamp: Stamp, seq: u64) -> Vec<u8> {
        Frame { kind: Kind::State, stamp, seq, number: 0, payload: &[] }.encode()
    }
}

/// The first bytes of a file, or `None` if there is no such file.
pub fn read_start(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let mut bytes = Vec::new();
    file.take(MAX_SMALL_FILE).read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

fn publish(dir: &Path, draft: &Path, name: &str) -> io::Result<()> {
    sync(draft)?;
    fs::rename(draft, dir.join(name))?;
    sync(dir)
}
