//! The backup file, and a journal that starts from one.

use allotment_journal::backup::{Header, Refusal, Unpacker};
use allotment_journal::{Error, FORMAT_VERSION, Seed};

use super::*;

const HEADER: Header = Header { ledger_id: 7, epoch: 2, seq: 40, time_ms: 9, unix_ms: 1_700_000_000_000 };
const START: u64 = 1 << 50;

fn pieces() -> Vec<Vec<u8>> {
    vec![b"one".to_vec(), b"two".to_vec(), b"three".to_vec()]
}

fn records(header: Header) -> Vec<Vec<u8>> {
    header.pack(pieces().into_iter()).collect()
}

fn unpack(file: &[u8], step: usize) -> Result<(Header, Vec<Vec<u8>>), Refusal> {
    let (mut unpacker, mut pieces) = (Unpacker::default(), Vec::new());
    for bytes in file.chunks(step) {
        unpacker.feed(bytes, |_, piece| {
            pieces.push(piece.to_vec());
            Ok(())
        })?;
    }
    Ok((unpacker.finish()?, pieces))
}

#[test]
fn a_backup_comes_back_however_its_bytes_are_cut() {
    let file = records(HEADER).concat();
    (1..=file.len()).for_each(|step| assert_eq!(unpack(&file, step), Ok((HEADER, pieces()))));
}

#[test]
fn every_cut_flip_and_shuffle_of_a_backup_is_refused() {
    let (own, other) = (records(HEADER), records(Header { time_ms: 10, ..HEADER }));
    let file = own.concat();
    (0..file.len()).for_each(|length| assert_eq!(unpack(&file[..length], 7), Err(Refusal::CutShort)));
    for bit in 0..file.len() * 8 {
        let mut flipped = file.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert!(unpack(&flipped, 7).is_err(), "bit {bit}");
    }
    let [header, one, two, three] = [0, 1, 2, 3].map(|at| &own[at][..]);
    let shuffles: [&[&[u8]]; 4] = [
        &[header, one, three],
        &[header, two, one, three],
        &[header, one, &other[2], three],
        &[&file, b"\n"],
    ];
    for shuffled in shuffles {
        assert!(matches!(unpack(&shuffled.concat(), 7), Err(Refusal::Damaged(_))));
    }
}

#[test]
fn a_backup_of_a_later_format_is_newer_and_not_damaged() {
    let mut header = records(HEADER).remove(0);
    let (checksum, rest) = header["allotment backup\n".len() + 4..].split_at_mut(4);
    rest[0] += 1;
    checksum.copy_from_slice(&crc32fast::hash(rest).to_le_bytes());
    assert_eq!(unpack(&header, 7), Err(Refusal::Newer((FORMAT_VERSION + 1).into())));
}

fn seed(journal: &mut dyn Journal, batches: &[Batch]) -> Result<(), Error> {
    journal.seed(Seed { seq: START, epoch: 50, time_ms: 9, pieces: &mut pieces().into_iter(), batches })
}

#[test]
fn a_seeded_journal_goes_on_from_its_state() {
    for batches in [vec![], vec![batch(START + 1, 2, 64)]] {
        let dir = TempDir::new().unwrap();
        SqliteJournal::create(dir.path(), |journal| seed(journal, &batches)).unwrap();
        let mut journal = SqliteJournal::open(dir.path()).unwrap();
        let head = journal.head();
        assert_eq!(
            (head.snapshot_seq, head.oldest_seq, head.epoch, head.time_ms),
            (Some(START), START + 1, 51, 9)
        );
        let last = journal.reader().unwrap().snapshot_piece(START, 2).unwrap();
        assert_eq!((last.last, &last.payload), (true, &pieces()[2]));
        assert!(matches!(seed(&mut journal, &[]), Err(Error::Occupied { .. })));
        let next = append(&mut journal, 1, 64);
        assert_eq!(read_from(&journal, START + 1), [batches, vec![next]].concat());
    }
}

#[test]
fn a_seed_that_fails_or_is_killed_leaves_no_ledger() {
    let (_dir, mut journal) = fresh();
    assert!(matches!(seed(&mut journal, &[batch(START + 2, 1, 64)]), Err(Error::OutOfOrder(_))));
    journal.recover().unwrap();
    assert_eq!((journal.head().last_seq, journal.head().snapshot_seq), (0, None));

    let (dir, killed) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let failed = SqliteJournal::create(dir.path(), |journal| {
        seed(journal, &[])?;
        assert!(!dir.path().join(DATABASE).exists());
        fs::rename(as_if_killed(&dir.path().join("restoring")).keep(), killed.path().join("restoring"))
            .unwrap();
        Err::<(), _>(Error::Closed)
    });
    assert!(failed.is_err());
    assert_eq!(Vec::from_iter(contents(dir.path()).into_keys()), ["lock"]);
    assert!(matches!(SqliteJournal::open(killed.path()), Err(Error::Restoring { .. })));
    SqliteJournal::create(killed.path(), |journal| seed(journal, &[])).unwrap();
}
