//! What is committed comes back, in order, to one writer at a time.

use allotment_journal::{Error, Head};

use super::*;

#[test]
fn a_new_journal_is_empty_and_gets_its_parents() {
    let root = TempDir::new().unwrap();
    let journal = SqliteJournal::open(&root.path().join("a/b c?/d%20#")).unwrap();
    let head = journal.head();
    let empty = Head {
        epoch: 1,
        oldest_seq: 1,
        last_seq: 0,
        snapshot_seq: None,
        time_ms: 0,
        untrimmed: false,
        ..head
    };
    assert_eq!(head, empty);
    assert_eq!(read_from(&journal, 1), []);
    assert_ne!(head.ledger_id, fresh().1.head().ledger_id);
}

#[test]
fn a_close_and_a_kill_keep_everything_and_raise_the_epoch() {
    let (dir, mut journal) = fresh();
    let batches = [batch(1, 2, 200), batch(3, 1, 0), batch(4, 5, 1 << 20)];
    let snapshot = piece(3, 0, true, 100);
    journal
        .commit(&Commit { batches: &batches, time_ms: 70, snapshot: Some(&snapshot), keep_from: 0 })
        .unwrap();
    let head = journal.head();
    assert_eq!((head.last_seq, head.snapshot_seq, head.time_ms), (8, Some(3), 70));

    let killed = as_if_killed(dir.path());
    drop(journal);
    assert!(!dir.path().join(LOG).exists());
    for dir in [dir, killed] {
        let journal = SqliteJournal::open(dir.path()).unwrap();
        assert_eq!(journal.head(), Head { epoch: 2, ..head });
        assert_eq!(read_from(&journal, 1), batches);
        assert_eq!(journal.reader().unwrap().snapshot_piece(3, 0).unwrap(), snapshot);
        assert_eq!(SqliteJournal::open(as_if_killed(dir.path()).path()).unwrap().head().epoch, 3);
    }
}

#[test]
fn time_is_stored_with_or_without_batches_and_never_goes_back() {
    let (dir, mut journal) = fresh();
    for (with_batch, time_ms, stored) in
        [(true, 5, 5), (false, 9, 9), (true, 7, 9), (true, 11, 11), (false, 3, 11)]
    {
        let next = [batch(journal.head().last_seq + 1, 1, 10)];
        let batches = if with_batch { &next[..] } else { &[] };
        journal.commit(&Commit { batches, time_ms, ..Commit::default() }).unwrap();
        assert_eq!(journal.head().time_ms, stored);
        assert_eq!(SqliteJournal::open(as_if_killed(dir.path()).path()).unwrap().head().time_ms, stored);
    }
}

#[test]
fn a_small_commit_writes_one_page_and_so_does_one_that_changes_nothing() {
    const LOGGED_PAGE: u64 = 8192 + 24;
    let (dir, mut journal) = fresh();
    // The first commit starts the log over.
    append(&mut journal, 1, 200);
    let start = size(dir.path(), LOG);
    append(&mut journal, 1, 200);
    assert_eq!(size(dir.path(), LOG), start + LOGGED_PAGE);
    journal.commit(&Commit::default()).unwrap();
    journal.commit(&Commit::default()).unwrap();
    assert_eq!(size(dir.path(), LOG), start + 3 * LOGGED_PAGE);
}

#[test]
fn a_read_starts_at_the_batch_that_holds_the_event_and_stops_at_the_size() {
    let (_dir, mut journal) = fresh();
    let reader = journal.reader().unwrap();
    let batches: Vec<_> = (0..5).map(|_| append(&mut journal, 3, 1000)).collect();
    for seq in 1..=15 {
        assert_eq!(reader.batches(seq, usize::MAX).unwrap(), batches[(seq as usize - 1) / 3..]);
    }
    assert_eq!(reader.batches(5, 0).unwrap(), batches[1..2]);
    assert_eq!(reader.batches(5, 2000).unwrap(), batches[1..3]);
    assert_eq!(reader.batches(16, 1).unwrap(), []);
    assert_eq!(reader.batches(u64::MAX, 1).unwrap(), []);
    assert!(matches!(reader.batches(0, 1), Err(Error::Gone { oldest_seq: 1 })));
    drop(journal);
    assert!(matches!(reader.batches(1, 1), Err(Error::Closed)));
}

#[test]
fn a_commit_out_of_order_is_refused_whole() {
    let (_dir, mut journal) = fresh();
    append(&mut journal, 4, 10);
    add_piece(&mut journal, &piece(2, 0, true, 20));
    add_piece(&mut journal, &piece(3, 0, false, 20));
    let head = journal.head();
    let cases = [
        (vec![batch(4, 1, 1)], None),
        (vec![batch(6, 1, 1)], None),
        (vec![batch(5, 0, 1)], None),
        (vec![batch(5, 1, 1), batch(7, 1, 1)], None),
        (vec![batch(5, 1, 1)], Some(piece(6, 0, true, 20))),
        (vec![], Some(piece(1, 0, true, 20))),
        (vec![], Some(piece(3, 2, true, 20))),
        (vec![], Some(piece(4, 1, true, 20))),
    ];
    for (batches, snapshot) in &cases {
        let outcome = journal.commit(&Commit { batches, snapshot: snapshot.as_ref(), ..Commit::default() });
        assert!(matches!(outcome, Err(Error::OutOfOrder(_))), "{batches:?} {snapshot:?}");
        assert_eq!(journal.head(), head);
    }
    let next = append(&mut journal, 1, 10);
    assert_eq!(read_from(&journal, 5), [next]);
}

#[test]
fn a_snapshot_counts_only_once_it_is_complete() {
    let (dir, mut journal) = fresh();
    let reader = journal.reader().unwrap();
    append(&mut journal, 9, 10);
    let old = piece(4, 0, true, 20);
    add_piece(&mut journal, &old);
    add_piece(&mut journal, &piece(8, 0, false, 20));
    add_piece(&mut journal, &piece(8, 1, false, 20));
    assert_eq!(reader.snapshot_piece(4, 0).unwrap(), old);
    assert!(matches!(reader.snapshot_piece(8, 0), Err(Error::NoSnapshot { .. })));
    assert_eq!(SqliteJournal::open(as_if_killed(dir.path()).path()).unwrap().head().snapshot_seq, Some(4));

    // The same event again, in other pieces: nothing of the abandoned attempt may show.
    let new = [piece(8, 0, false, 30), piece(8, 1, true, 30)];
    new.iter().for_each(|piece| add_piece(&mut journal, piece));
    assert_eq!(journal.head().snapshot_seq, Some(8));
    assert_eq!([0, 1].map(|index| reader.snapshot_piece(8, index).unwrap()), new);
    assert!(matches!(reader.snapshot_piece(8, 2), Err(Error::NoSnapshot { .. })));
    assert!(matches!(reader.snapshot_piece(4, 0), Err(Error::NoSnapshot { .. })));
}

#[test]
fn a_second_writer_is_refused_with_the_holders_pid() {
    let (dir, journal) = fresh();
    let message = SqliteJournal::open(dir.path()).unwrap_err().to_string();
    assert!(message.contains(&format!("in use by process {};", std::process::id())), "{message}");
    fs::remove_file(dir.path().join("lock")).unwrap();
    assert!(matches!(SqliteJournal::open(dir.path()), Err(Error::Locked { pid: None, .. })));
    drop(journal);
    assert_eq!(SqliteJournal::open(dir.path()).unwrap().head().epoch, 2);
}

#[test]
fn a_file_in_the_place_of_the_directory_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let message = SqliteJournal::open(file.path()).unwrap_err().to_string();
    assert!(
        message.contains("not a directory") && message.contains(file.path().to_str().unwrap()),
        "{message}"
    );
}
