//! The SQLite database: its schema, its settings, and the connections to it.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::types::FromSqlError;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::directory::{DATABASE, LOG};
use super::state::State;
use crate::FORMAT_VERSION;
use crate::error::Fault;

/// A small commit rewrites one whole page, and a large one pays two system calls for each. At
/// 8 KiB the first costs little more than the sync, and the second makes half the calls of 4 KiB.
pub const PAGE_SIZE: u64 = 8 << 10;

/// The log is copied into the database at this size. The commit that does so waits for it, so a
/// larger log means longer pauses; a smaller one spends more on the copy's own syncs.
pub const CHECKPOINT_BYTES: u64 = 4 << 20;

/// A log past this size is cut back when it next starts over. Under it the file is overwritten in
/// place, which syncs faster than growing it.
pub const LOG_LIMIT: u64 = 4 * CHECKPOINT_BYTES;

/// Holds the largest usual commit and the edges of the trees. Nothing else is read twice.
const WRITER_CACHE_KIB: u32 = 2048;
/// Reads are scans, so only the upper levels of a tree are worth keeping.
const READER_CACHE_KIB: u32 = 256;

/// Only a program from outside, such as the `sqlite3` shell, holds a lock for this long.
const BUSY_TIMEOUT: Duration = Duration::from_secs(2);

/// "allo", by which SQLite's tools and this crate know the file.
const APPLICATION_ID: i32 = 0x616c_6c6f;

/// Each table is keyed by its row id, so a row is one tree's append and no index needs a page.
const SCHEMA: &str = "
    CREATE TABLE state (id INTEGER PRIMARY KEY, frame BLOB NOT NULL) STRICT;
    CREATE TABLE batches (first_seq INTEGER PRIMARY KEY, frame BLOB NOT NULL) STRICT;
    CREATE TABLE pieces (id INTEGER PRIMARY KEY, frame BLOB NOT NULL) STRICT;";

/// Makes the database of a new ledger, whole in one file. The caller syncs it and moves it into place.
pub fn create(path: &Path) -> Result<State, Fault> {
    let db = Connection::open(path)?;
    db.execute_batch(&format!(
        "PRAGMA page_size = {PAGE_SIZE}; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
         PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION}; {SCHEMA}"
    ))?;
    let random: i64 = db.query_one("SELECT random()", [], |row| row.get(0))?;
    // Zero is left free to mean "no ledger".
    let mut state = State::new(random.cast_unsigned().max(1));
    state.store(&db)?;
    db.pragma_update(None, "journal_mode", "WAL")?;
    db.close().map(|()| state).map_err(|(_, error)| error.into())
}

/// With its log, which the caller must sync after each commit. SQLite would do that with `fsync`, which also writes
/// the file's times, and so waits for the disk once more than `fdatasync`. It still syncs around a checkpoint.
pub fn writer(dir: &Path) -> Result<(Connection, File), Fault> {
    let db = connect(dir, OpenFlags::SQLITE_OPEN_READ_WRITE, WRITER_CACHE_KIB)?;
    db.execute_batch(&format!(
        "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = OFF;
         PRAGMA wal_autocheckpoint = {}; PRAGMA journal_size_limit = {LOG_LIMIT};",
        CHECKPOINT_BYTES / PAGE_SIZE
    ))?;
    db.pragma_update(None, "journal_mode", "WAL")?;
    // The first read makes the log.
    db.pragma_query_one::<i32>(None, "user_version")?;
    Ok((db, File::open(dir.join(LOG))?))
}

pub fn reader(dir: &Path) -> Result<Connection, Fault> {
    connect(dir, OpenFlags::SQLITE_OPEN_READ_ONLY, READER_CACHE_KIB)
}

/// A connection that changes no byte on disk: it keeps its index of the log in memory, and copies
/// nothing on closing. It takes no locks either, so it is for the holder of the directory's lock.
pub fn inspector(dir: &Path) -> Result<Connection, Fault> {
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY;
    let db = Connection::open_with_flags_and_vfs(dir.join(DATABASE), flags, "unix-none")?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    db.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
    if db.pragma_query_one::<i32>(None, "application_id")? != APPLICATION_ID {
        return Err(Fault::Damaged(format!("{DATABASE} is not a journal's database")));
    }
    match db.pragma_query_one::<i32>(None, "user_version")? {
        version if version > FORMAT_VERSION.into() => Err(Fault::Newer(version.cast_unsigned())),
        _ => Ok(db),
    }
}

/// Copies the whole log into the database and syncs it, so that the next commit starts the log over.
pub fn checkpoint(db: &Connection) -> Result<(), Fault> {
    if db.query_one("PRAGMA wal_checkpoint(RESTART)", [], |row| row.get(0))? {
        return Err(Fault::Storage(format!("another program holds a transaction open on {DATABASE}")));
    }
    Ok(())
}

fn connect(dir: &Path, access: OpenFlags, cache_kib: u32) -> Result<Connection, Fault> {
    let db = Connection::open_with_flags(dir.join(DATABASE), access | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    db.busy_timeout(BUSY_TIMEOUT)?;
    db.execute_batch(&format!("PRAGMA cache_size = -{cache_kib}; PRAGMA cell_size_check = ON;"))?;
    Ok(db)
}

/// A number as a row's key. No journal lives to reach the largest, so only a search bound is clamped.
pub fn key(number: u64) -> i64 {
    i64::try_from(number).unwrap_or(i64::MAX)
}

/// Reads a key or a length.
pub fn number(row: &rusqlite::Row<'_>, column: usize) -> rusqlite::Result<u64> {
    let value: i64 = row.get(column)?;
    u64::try_from(value).map_err(|_| rusqlite::Error::IntegralValueOutOfRange(column, value))
}

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        // The statements are fixed, so one that does not fit the file shows that the file changed.
        match error.sqlite_error_code() {
            None | Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) => {
                Self::Damaged(format!("{DATABASE} cannot be read ({error})"))
            }
            Some(_) => Self::Storage(error.to_string()),
        }
    }
}

impl From<FromSqlError> for Fault {
    fn from(error: FromSqlError) -> Self {
        Self::Damaged(format!("{DATABASE} holds a row that is no record ({error})"))
    }
}
