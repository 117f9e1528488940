//! The stored form of every record, whatever stores it: a checksummed header, then the payload.
//!
//! | Bytes | Field, little-endian |
//! |---|---|
//! | 4 | CRC-32 of all that follows |
//! | 2 | format version |
//! | 1 | [`Kind`] |
//! | 8 | the writer's epoch |
//! | 8 | an event number |
//! | 4 | a batch's count, or a piece's index |
//! | 8 | ledger time in milliseconds |
//!
//! The first two fields keep their place in every format, so that a newer record is told from a
//! damaged one. The payload of a [`Kind::PackedBatch`] is its length in 4 bytes, then an LZ4 block.

use std::fmt::Display;

use lz4_flex::block::{compress_prepend_size, decompress_size_prepended};

use crate::error::Fault;
use crate::{Batch, FORMAT_VERSION, SnapshotPiece};

const CHECKSUM_LEN: usize = size_of::<u32>();
/// A smaller batch takes one page either way. Larger ones pack to under half, and each byte is written twice.
const WORTH_PACKING: usize = 2048;

/// The numbers are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Batch = 1,
    Piece = 2,
    LastPiece = 3,
    /// A store's own bookkeeping.
    State = 4,
    PackedBatch = 5,
}

/// Who wrote a record, and when.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub epoch: u64,
    pub time_ms: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Frame<'a> {
    pub kind: Kind,
    pub stamp: Stamp,
    pub seq: u64,
    pub number: u32,
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    pub fn encode_batch(batch: &Batch, stamp: Stamp) -> Vec<u8> {
        let packed = (batch.payload.len() >= WORTH_PACKING).then(|| compress_prepend_size(&batch.payload));
        let (kind, payload) =
            packed.as_ref().map_or((Kind::Batch, &batch.payload), |it| (Kind::PackedBatch, it));
        Frame { kind, stamp, seq: batch.first_seq, number: batch.count, payload }.encode()
    }

    pub fn of_piece(piece: &'a SnapshotPiece, stamp: Stamp) -> Self {
        let kind = if piece.last { Kind::LastPiece } else { Kind::Piece };
        Self { kind, stamp, seq: piece.seq, number: piece.index, payload: &piece.payload }
    }

    pub fn encode(&self) -> Vec<u8> {
        self.encode_as(FORMAT_VERSION)
    }

    pub fn encode_as(&self, version: u16) -> Vec<u8> {
        let mut bytes = [
            &[0; CHECKSUM_LEN][..],
            &version.to_le_bytes(),
            &[self.kind as u8],
            &self.stamp.epoch.to_le_bytes(),
            &self.seq.to_le_bytes(),
            &self.number.to_le_bytes(),
            &self.stamp.time_ms.to_le_bytes(),
            self.payload,
        ]
        .concat();
        seal(&mut bytes);
        bytes
    }

    /// `what` names the record in the message that refuses it.
    pub fn decode(mut bytes: &'a [u8], what: impl Display) -> Result<Self, Fault> {
        let damaged = |problem| Fault::Damaged(format!("{what} {problem}"));
        let short = || damaged("is cut short");
        let checksum = u32::from_le_bytes(take(&mut bytes).ok_or_else(short)?);
        if checksum != crc32fast::hash(bytes) {
            return Err(damaged("fails its checksum"));
        }
        let version = u16::from_le_bytes(take(&mut bytes).ok_or_else(short)?);
        if version > FORMAT_VERSION {
            return Err(Fault::Newer(version.into()));
        }
        let [kind] = take(&mut bytes).ok_or_else(short)?;
        let kind = [Kind::Batch, Kind::Piece, Kind::LastPiece, Kind::State, Kind::PackedBatch]
            .into_iter()
            .find(|known| *known as u8 == kind)
            .ok_or_else(|| damaged("is of an unknown kind"))?;
        let epoch = u64::from_le_bytes(take(&mut bytes).ok_or_else(short)?);
        let seq = u64::from_le_bytes(take(&mut bytes).ok_or_else(short)?);
        let number = u32::from_le_bytes(take(&mut bytes).ok_or_else(short)?);
        let time_ms = u64::from_le_bytes(take(&mut bytes).ok_or_else(short)?);
        Ok(Self { kind, stamp: Stamp { epoch, time_ms }, seq, number, payload: bytes })
    }

    /// Decodes what is stored as the batch that starts at `first_seq`.
    pub fn decode_batch(bytes: &'a [u8], first_seq: u64) -> Result<Self, Fault> {
        let what = format_args!("the batch that starts at event {first_seq}");
        let frame = Self::decode(bytes, what)?;
        if !frame.is_batch() || frame.seq != first_seq {
            return Err(Fault::Damaged(format!("another record stands in the place of {what}")));
        }
        Ok(frame)
    }

    pub fn decode_any_batch(bytes: &'a [u8]) -> Result<Self, Fault> {
        let other = || Fault::Damaged("another record stands in the place of a batch".to_owned());
        Some(Self::decode(bytes, "a batch")?).filter(Self::is_batch).ok_or_else(other)
    }

    fn is_batch(&self) -> bool {
        matches!(self.kind, Kind::Batch | Kind::PackedBatch) && self.number > 0
    }

    /// Decodes what is stored as piece `index` of the snapshot as of `seq`.
    pub fn decode_piece(bytes: &'a [u8], seq: u64, index: u32) -> Result<Self, Fault> {
        let what = format_args!("piece {index} of the snapshot as of event {seq}");
        let frame = Self::decode(bytes, what)?;
        if !matches!(frame.kind, Kind::Piece | Kind::LastPiece) || (frame.seq, frame.number) != (seq, index) {
            return Err(Fault::Damaged(format!("another record stands in the place of {what}")));
        }
        Ok(frame)
    }

    /// The first event after this batch.
    pub fn next_seq(&self) -> u64 {
        self.seq + u64::from(self.number)
    }

    pub fn to_batch(self) -> Result<Batch, Fault> {
        let payload = match self.kind {
            Kind::PackedBatch => decompress_size_prepended(self.payload).map_err(|error| {
                Fault::Damaged(format!(
                    "the batch that starts at event {} cannot be unpacked ({error})",
                    self.seq
                ))
            })?,
            _ => self.payload.to_vec(),
        };
        Ok(Batch { first_seq: self.seq, count: self.number, payload })
    }

    pub fn to_piece(self) -> SnapshotPiece {
        let last = self.kind == Kind::LastPiece;
        SnapshotPiece { seq: self.seq, index: self.number, last, payload: self.payload.to_vec() }
    }
}

impl Batch {
    /// Reads one as it is stored, or says what is wrong with it.
    pub fn from_frame(bytes: &[u8]) -> Result<Self, impl std::fmt::Debug> {
        Frame::decode_any_batch(bytes).and_then(Frame::to_batch)
    }
}

/// The format of a record that has been decoded.
pub(crate) fn version_of(record: &[u8]) -> u16 {
    u16::from_le_bytes([record[CHECKSUM_LEN], record[CHECKSUM_LEN + 1]])
}

/// Splits a field off the front.
pub(crate) fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (field, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*field)
}

fn seal(bytes: &mut [u8]) {
    let (checksum, rest) = bytes.split_at_mut(CHECKSUM_LEN);
    checksum.copy_from_slice(&crc32fast::hash(rest).to_le_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    const STAMP: Stamp = Stamp { epoch: 2, time_ms: 9 };

    fn batch() -> Batch {
        Batch { first_seq: 7, count: 3, payload: b"abc".to_vec() }
    }

    #[test]
    fn the_layout_is_fixed() {
        let bytes = Frame::encode_batch(&batch(), STAMP);
        let body = b"\x02\0\x01\x02\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\x03\0\0\0\x09\0\0\0\0\0\0\0abc";
        assert_eq!(bytes, [&crc32fast::hash(body).to_le_bytes()[..], body].concat());
        let frame = Frame::decode_batch(&bytes, 7).unwrap();
        assert_eq!((frame.to_batch(), frame.stamp, frame.next_seq()), (Ok(batch()), STAMP, 10));
    }

    #[test]
    fn a_large_batch_is_packed_and_comes_back_whole() {
        let large = Batch { payload: b"grant".repeat(WORTH_PACKING), ..batch() };
        let bytes = Frame::encode_batch(&large, STAMP);
        assert!(bytes.len() < large.payload.len() / 2);
        assert_eq!(Frame::decode_batch(&bytes, 7).unwrap().to_batch(), Ok(large));
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_damage() {
        let bytes = Frame::encode_batch(&batch(), STAMP);
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(matches!(Frame::decode_batch(&flipped, 7), Err(Fault::Damaged(_))), "bit {bit}");
        }
        for len in 0..bytes.len() {
            assert!(matches!(Frame::decode_batch(&bytes[..len], 7), Err(Fault::Damaged(_))), "length {len}");
        }
    }

    #[test]
    fn a_sound_record_of_a_later_format_is_newer() {
        let mut bytes = Frame::encode_batch(&batch(), STAMP);
        bytes[CHECKSUM_LEN] += 1;
        seal(&mut bytes);
        assert_eq!(Frame::decode_batch(&bytes, 7), Err(Fault::Newer(3)));
    }

    #[test]
    fn a_sound_record_in_the_wrong_place_is_damage() {
        let piece = SnapshotPiece { seq: 7, index: 3, last: true, payload: vec![1] };
        let bytes = Frame::of_piece(&piece, STAMP).encode();
        assert_eq!(Frame::decode_piece(&bytes, 7, 3).unwrap().to_piece(), piece);
        assert!(Frame::decode_piece(&bytes, 7, 2).is_err());
        assert!(Frame::decode_batch(&bytes, 7).is_err());
        assert!(Frame::decode_batch(&Frame::encode_batch(&batch(), STAMP), 8).is_err());
    }
}
