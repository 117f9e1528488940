//! Decides whether a directory may be opened, before anything in it is changed.
//!
//! It checks what a restart reads: the newest snapshot and the batches after it. Older batches are
//! checked when someone asks for them, so that opening takes no longer as history grows.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use super::database::{self, PAGE_SIZE};
use super::directory::{self, DATABASE, HIGH_WATER, HighWater, LOG, MARKER};
use super::position::Position;
use super::reader::{scan_batches, with_piece};
use crate::error::Fault;

/// How every SQLite database begins.
const MAGIC: &[u8] = b"SQLite format 3\0";

/// `marked` is the ledger that the directory's marker names.
pub fn inspect(dir: &Path, marked: Option<u64>) -> Result<(), Fault> {
    let had_log = dir.join(LOG).try_exists()?;
    check_file(dir, had_log)?;
    let log_is_empty = !had_log || dir.join(LOG).metadata()?.len() < PAGE_SIZE;
    let outcome = check_contents(dir, marked, log_is_empty);
    if !had_log && dir.join(LOG).try_exists()? {
        // SQLite makes an empty log even to read.
        fs::remove_file(dir.join(LOG))?;
    }
    outcome
}

/// What SQLite would pass over: it takes an empty file for a new database, and deletes its log.
fn check_file(dir: &Path, has_log: bool) -> Result<(), Fault> {
    let path = dir.join(DATABASE);
    let problem = match directory::read_start(&path)? {
        None => "is missing",
        Some(start) if start.is_empty() => "is empty",
        Some(start) if !start.starts_with(MAGIC) => "is not a SQLite database",
        // A full disk can leave half a page, but only while the log has all of it.
        Some(_) if !has_log && !path.metadata()?.len().is_multiple_of(PAGE_SIZE) => "is cut short",
        Some(_) => return Ok(()),
    };
    Err(Fault::Damaged(format!("{DATABASE} {problem}")))
}

fn check_contents(dir: &Path, marked: Option<u64>, log_is_empty: bool) -> Result<(), Fault> {
    let db = database::inspector(dir)?;
    let Position { state, last_seq, .. } = Position::load(&db)?;
    if let Some(marked) = marked.filter(|marked| *marked != state.ledger_id) {
        return Err(Fault::Damaged(format!(
            "{DATABASE} belongs to ledger {:016x}, and the file `{MARKER}` names ledger {marked:016x}",
            state.ledger_id
        )));
    }
    let high_water = HighWater::read(dir)?;
    // Release 0.1.0 restores a directory as the database alone.
    let is_complete_alone = marked.is_none() && state.is_as_restored();
    if high_water.is_none() && log_is_empty && !is_complete_alone {
        return Err(Fault::Damaged(format!(
            "{LOG}, which holds the newest grants after a crash, is missing or empty, and the file \
             `{HIGH_WATER}`, which would show whether any are lost, is missing or unreadable"
        )));
    }
    if let Some(high_water) = high_water.filter(|high_water| last_seq < *high_water) {
        return Err(Fault::Damaged(format!(
            "the file `{HIGH_WATER}` shows that event {high_water} was committed, but the journal ends at \
             event {last_seq}, as when {LOG} is deleted or cut or {DATABASE} is an older copy"
        )));
    }
    if let Some(snapshot) = state.snapshot {
        (0..snapshot.pieces).try_for_each(|index| with_piece(&db, snapshot, index, |_| ()))?;
    }
    scan_batches(&db, state.replay_from(), last_seq, |_| ControlFlow::Continue(()))
}
