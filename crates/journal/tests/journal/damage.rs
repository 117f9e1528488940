//! A damaged or newer directory is refused and left alone; one that a crash left is not.

use allotment_journal::{Error, FORMAT_VERSION};

use super::*;

/// Events 1 to 20 in batches of two, with a snapshot as of 6.
fn fill(journal: &mut SqliteJournal) {
    for _ in 0..10 {
        append(journal, 2, 3000);
    }
    add_piece(journal, &piece(6, 0, false, 100));
    add_piece(journal, &piece(6, 1, true, 100));
}

fn closed() -> TempDir {
    let (dir, mut journal) = fresh();
    fill(&mut journal);
    dir
}

fn killed() -> TempDir {
    let (dir, mut journal) = fresh();
    fill(&mut journal);
    as_if_killed(dir.path())
}

#[track_caller]
fn assert_refused(dir: &Path, cause: &str) {
    let before = contents(dir);
    let error = SqliteJournal::open(dir).unwrap_err();
    let message = error.to_string();
    assert!(matches!(error, Error::Damaged { .. } | Error::Newer { .. }), "{message}");
    assert!(message.contains(cause) && message.contains(dir.to_str().unwrap()), "{message}");
    assert!(contents(dir) == before, "the directory was changed: {message}");
}

fn edit(dir: &Path, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(dir.join(name)).unwrap();
    change(&mut bytes);
    fs::write(dir.join(name), bytes).unwrap();
}

/// Flips a bit in every copy of `text`, since SQLite may leave stale ones in unused space.
fn flip(dir: &Path, name: &str, text: &str) {
    edit(dir, name, |bytes| {
        for at in 0..bytes.len() {
            if bytes[at..].starts_with(text.as_bytes()) {
                bytes[at] ^= 1;
            }
        }
    });
}

#[test]
fn a_database_that_is_garbage_emptied_or_deleted() {
    for dir in [closed(), killed()] {
        edit(dir.path(), DATABASE, |bytes| bytes.fill(0x5a));
        assert_refused(dir.path(), "is not a SQLite database");
        edit(dir.path(), DATABASE, Vec::clear);
        assert_refused(dir.path(), "is empty");
        fs::remove_file(dir.path().join(DATABASE)).unwrap();
        assert_refused(dir.path(), "is missing");
        fs::remove_file(dir.path().join("format")).unwrap();
        assert_refused(dir.path(), "is missing");
    }
}

#[test]
fn a_database_cut_anywhere() {
    let dir = closed();
    let full = size(dir.path(), DATABASE) as usize;
    for len in (1..full).rev().filter(|len| len % 4096 == 0 || [full - 1, 50].contains(len)) {
        edit(dir.path(), DATABASE, |bytes| bytes.truncate(len));
        assert_refused(dir.path(), DATABASE);
    }
}

#[test]
fn a_flipped_bit_in_what_a_restart_reads() {
    for (text, cause) in [
        ("<batch 7>", "the batch that starts at event 7 fails its checksum"),
        ("<batch 19>", "the batch that starts at event 19 fails its checksum"),
        ("<piece 6 1>", "piece 1 of the snapshot as of event 6 fails its checksum"),
    ] {
        let dir = closed();
        flip(dir.path(), DATABASE, text);
        assert_refused(dir.path(), cause);
    }
}

#[test]
fn a_missing_row_or_table() {
    for (statement, cause) in [
        ("DELETE FROM batches WHERE first_seq = 11", "events 11 to 12 are missing"),
        ("DELETE FROM batches WHERE first_seq = 7", "events 7 to 8 are missing"),
        ("DELETE FROM batches WHERE first_seq < 9", "events 7 to 8 are missing"),
        ("DELETE FROM batches WHERE first_seq > 3", "events 5 to 6 are missing"),
        ("DELETE FROM batches WHERE first_seq = 19", "event 20 was committed"),
        ("DELETE FROM pieces WHERE id = 1", "piece 0 of the snapshot as of event 6 is missing"),
        ("DELETE FROM state", "state record is missing"),
        ("DROP TABLE batches", "no such table"),
        ("PRAGMA application_id = 0", "not a journal's database"),
    ] {
        let dir = closed();
        sql(dir.path(), statement);
        assert_refused(dir.path(), cause);
    }
}

#[test]
fn damage_before_the_snapshot_is_found_by_whoever_reads_it() {
    let dir = closed();
    sql(dir.path(), "DELETE FROM batches WHERE first_seq = 3");
    flip(dir.path(), DATABASE, "<batch 5>");
    let journal = SqliteJournal::open(dir.path()).unwrap();
    let reader = journal.reader().unwrap();
    assert_eq!(reader.batches(1, 1).unwrap(), [batch(1, 2, 3000)]);
    for seq in 1..=6 {
        assert!(matches!(reader.batches(seq, usize::MAX), Err(Error::Damaged { .. })), "from {seq}");
    }
    assert_eq!(read_from(&journal, 7).len(), 7);
}

#[test]
fn a_log_that_is_flipped_cut_or_deleted() {
    let dir = killed();
    flip(dir.path(), LOG, "<batch 17>");
    assert_refused(dir.path(), "event 20 was committed, but the journal ends at event 16");
    let dir = killed();
    edit(dir.path(), LOG, |bytes| bytes.truncate(bytes.len() / 2));
    assert_refused(dir.path(), "event 20 was committed");
    fs::remove_file(dir.path().join(LOG)).unwrap();
    assert_refused(dir.path(), "event 20 was committed, but the journal ends at event 0");
}

#[test]
fn the_database_of_another_ledger_or_a_spoilt_marker() {
    let dir = closed();
    fs::copy(closed().path().join(DATABASE), dir.path().join(DATABASE)).unwrap();
    assert_refused(dir.path(), "belongs to ledger");
    edit(dir.path(), "format", |bytes| bytes.fill(0xff));
    assert_refused(dir.path(), "does not name a format");
}

#[test]
fn a_newer_format() {
    let dir = closed();
    let (next, later) = (FORMAT_VERSION + 1, FORMAT_VERSION + 2);
    sql(dir.path(), &format!("PRAGMA user_version = {next}"));
    assert_refused(dir.path(), &format!("newer format {next}"));
    fs::write(dir.path().join("format"), format!("allotment journal\nformat {later}\nanything else\n"))
        .unwrap();
    fs::remove_file(dir.path().join(DATABASE)).unwrap();
    assert_refused(dir.path(), &format!("newer format {later}"));
}

#[test]
fn a_crash_during_creation_is_not_damage() {
    let dir = TempDir::new().unwrap();
    for name in ["lock", "journal.db.new", "journal.db.new-wal"] {
        fs::write(dir.path().join(name), "half written").unwrap();
    }
    drop(SqliteJournal::open(dir.path()).unwrap());

    // The other files are in place, and the database is still a draft.
    fs::rename(dir.path().join(DATABASE), dir.path().join("journal.db.new")).unwrap();
    drop(SqliteJournal::open(dir.path()).unwrap());
    assert_eq!(SqliteJournal::open(dir.path()).unwrap().head().epoch, 2);
}

/// The directory is served only if the ledger is whole. With nothing left but the lock, it is a new one.
fn assert_every_loss_is_refused(original: &Path, last_seq: u64) {
    let names: Vec<_> = contents(original).into_keys().collect();
    assert_eq!(names, ["format", "high-water", DATABASE, "journal.db-shm", LOG, "lock"]);
    for subset in 0..1 << names.len() {
        let dir = as_if_killed(original);
        let lost = names.iter().enumerate().filter(|(at, _)| subset >> at & 1 == 1);
        lost.for_each(|(_, name)| fs::remove_file(dir.path().join(name)).unwrap());
        let left = contents(dir.path());
        if left.contains_key(DATABASE) && left.contains_key(LOG) {
            assert_eq!(SqliteJournal::open(dir.path()).unwrap().head().last_seq, last_seq);
        } else if left.keys().any(|name| name != "lock") {
            assert_refused(dir.path(), "is damaged");
        }
    }
}

#[test]
fn any_files_lost_after_a_crash() {
    assert_every_loss_is_refused(killed().path(), 20);
}

#[test]
fn a_restored_database_may_stand_alone_only_until_it_is_first_opened() {
    let dir = TempDir::new().unwrap();
    let pieces = &mut [vec![1]].into_iter();
    let seed = allotment_journal::Seed { seq: 70, epoch: 70, time_ms: 0, pieces, batches: &[] };
    SqliteJournal::create(dir.path(), |journal| journal.seed(seed)).unwrap();
    ["format", "high-water"].iter().for_each(|name| fs::remove_file(dir.path().join(name)).unwrap());
    let mut journal = SqliteJournal::open(dir.path()).unwrap();
    append(&mut journal, 2, 64);
    assert_every_loss_is_refused(dir.path(), 72);
}

#[test]
fn a_log_and_a_high_water_mark_that_are_both_emptied() {
    let dir = killed();
    [LOG, "high-water"].iter().for_each(|name| edit(dir.path(), name, Vec::clear));
    assert_refused(dir.path(), "is missing or empty");
}

#[test]
fn a_power_cut_during_a_commit_is_not_damage() {
    let (dir, mut journal) = fresh();
    fill(&mut journal);
    let mark = fs::read(dir.path().join("high-water")).unwrap();
    append(&mut journal, 2, 50_000);
    for mark in [mark, vec![], vec![0; 35]] {
        let cut = as_if_killed(dir.path());
        edit(cut.path(), LOG, |bytes| bytes.truncate(bytes.len() - 10_000));
        fs::write(cut.path().join("high-water"), mark).unwrap();
        assert_eq!(SqliteJournal::open(cut.path()).unwrap().head().last_seq, 20);
    }
}
