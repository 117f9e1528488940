//! What a journal or a backup holds: frames, events and the pieces of a snapshot.
#![no_main]

use allotment_journal::backup::Unpacker;
use allotment_ledger::{DecodedBatch, DecodedPiece, decode_events, encode_some_events};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // A fuzzer would never find the checksum.
    let sealed = [&crc32fast::hash(bytes).to_le_bytes(), bytes].concat();
    for payload in
        allotment_journal::Batch::from_frame(&sealed).iter().map(|batch| &*batch.payload).chain([bytes])
    {
        if let Ok(events) = decode_events(payload) {
            let (count, again) = encode_some_events(&events, usize::MAX);
            assert_eq!(decode_events(&again).map(|events| events.len()).ok(), Some(count));
        }
        _ = DecodedBatch::decode(payload);
        _ = DecodedPiece::decode(payload);
    }
    let mut unpacker = Unpacker::default();
    let backup = [b"allotment backup\n", &(sealed.len() as u32).to_le_bytes()[..], &sealed, bytes].concat();
    _ = unpacker.feed(&backup, |_, _| Ok(())).and_then(|()| unpacker.finish());
});
