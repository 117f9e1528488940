//! An allocation as bytes, without its terms, which many share. That is its form in the journal, and in the memory
//! of a large ledger.
//!
//! It is written by hand, since with serde and postcard, reading it took two fifths of a restart. A number takes a
//! byte for each 7 bits, and the zeros below the lowest 1 of its first byte count the others. A text follows its length.

use std::sync::Arc;

use allotment_resources::{
    Amount, Amounts, Bytes, Count, GpuAllocated, GpuMillis, GpuSharingStrategy, Name, NameMap,
    ResourceAllocated, Terms,
};
use serde::{Deserialize, Serialize};
use triomphe::ThinArc;

use super::KeyDigest;
use crate::{Allocation, AllocationDetails, AllocationId, Placements, RequestKey, SparseDetails, Time};

/// Ledger time and the wall clock, from which a stored allocation counts its own.
pub(crate) type Origin = (Time, i64);

/// By position.
const SHARING: [Option<GpuSharingStrategy>; 3] =
    [None, Some(GpuSharingStrategy::TimeSharing), Some(GpuSharingStrategy::Mps)];

/// What most placements leave at its default.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Unusual {
    part: u32,
    exclusive: bool,
    image: Option<Box<Name>>,
    resources: NameMap<Count>,
}

/// Under half the size of an [`Allocation`].
#[derive(Debug, Clone)]
pub(crate) struct Packed(pub ThinArc<Arc<Terms>, u8>);

impl Packed {
    pub fn of(allocation: &Allocation, scratch: &mut Vec<u8>) -> Self {
        Self(ThinArc::from_header_and_slice(allocation.terms.clone(), allocation.write(None, scratch)))
    }

    pub fn terms(&self) -> &Arc<Terms> {
        &self.0.header.header
    }

    pub fn unpack(&self) -> Arc<Allocation> {
        Allocation::read(&self.0.slice, self.terms(), None).expect("it was packed here")
    }
}

impl Allocation {
    /// With an origin it is shorter, and quicker to write than to read: its key's digest is then left out.
    pub(crate) fn write<'a>(&self, origin: Option<Origin>, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let Self { id, placements, key, granted_at, granted_unix_ms, details, notice_ms, terms: _ } = self;
        scratch.clear();
        let mut out = Writer(scratch);
        let times = origin.map_or([granted_at.0, *granted_unix_ms as u64], |(time, unix_ms)| {
            [time.0.wrapping_sub(granted_at.0), unix_ms.wrapping_sub(*granted_unix_ms) as u64]
        });
        for number in [id.ledger.into(), id.number, times[0], times[1], *notice_ms, placements.len() as u64] {
            out.number(number);
        }
        placements.iter().for_each(|placement| out.placement(placement));
        out.rare(details.get());
        out.bytes(key.as_bytes());
        // Last, so that eight bytes can be read wherever a number begins.
        scratch.extend_from_slice(&key.fingerprint.to_le_bytes());
        if origin.is_none() {
            scratch.extend_from_slice(&key.digest.0);
        }
        scratch
    }

    /// `None` if the bytes are not one.
    pub(crate) fn read(bytes: &[u8], terms: &Arc<Terms>, origin: Option<Origin>) -> Option<Arc<Self>> {
        let mut from = Reader(bytes);
        let (id, time, unix_ms, notice_ms) =
            (from.id()?, from.number()?, from.number()? as i64, from.number()?);
        let (time, granted_unix_ms) = origin.map_or((time, unix_ms), |origin| {
            (origin.0.0.wrapping_sub(time), origin.1.wrapping_sub(unix_ms))
        });
        let placements = match from.number()? {
            1 => [from.placement()?].into(),
            count => (0..count).map(|_| from.placement()).collect::<Option<Placements>>()?,
        };
        let details = from.rare::<AllocationDetails>()?.map_or_else(SparseDetails::default, Into::into);
        let (text, (fingerprint, digest)) = (from.name()?, from.0.split_first_chunk()?);
        let fingerprint = u64::from_le_bytes(*fingerprint);
        let key = match origin {
            Some(_) => RequestKey::new(&terms.tenant, text, fingerprint),
            None => RequestKey { text, digest: KeyDigest(digest.try_into().ok()?), fingerprint },
        };
        let (terms, granted_at) = (terms.clone(), Time(time));
        Some(Arc::new(Self { id, placements, key, terms, granted_at, granted_unix_ms, notice_ms, details }))
    }

    pub(crate) fn read_id(bytes: &[u8]) -> Option<AllocationId> {
        Reader(bytes).id()
    }
}

struct Writer<'a>(&'a mut Vec<u8>);

impl Writer<'_> {
    #[inline]
    fn number(&mut self, number: u64) {
        let (bytes, start) = ((number | 1).ilog2() as usize / 7 + 1, self.0.len());
        if bytes > 8 {
            return self.0.extend([0].into_iter().chain(number.to_le_bytes()));
        }
        self.0.extend_from_slice(&((number << 1 | 1) << (bytes - 1)).to_le_bytes());
        self.0.truncate(start + bytes);
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.number(bytes.len() as u64);
        self.0.extend_from_slice(bytes);
    }

    /// In MessagePack, so that it can gain a field at its end.
    fn rare(&mut self, value: Option<&impl Serialize>) {
        match value {
            Some(value) => self.bytes(&rmp_serde::to_vec(value).expect("plain data encodes into memory")),
            None => self.number(0),
        }
    }

    fn placement(&mut self, placement: &ResourceAllocated) {
        let ResourceAllocated { node, address, processes, amounts, gpus, resources, image, exclusive, part } =
            placement;
        self.bytes(node.as_bytes());
        // An address has a mark before it, since it may be empty.
        self.number(u64::from(*processes) << 1 | u64::from(address != node));
        if address != node {
            self.bytes(address.as_bytes());
        }
        self.number(amounts.used().len() as u64);
        amounts.used().iter().for_each(|&units| self.number(units));
        self.number(gpus.len() as u64);
        for GpuAllocated { id, index, millis, slots, memory, sharing } in gpus {
            self.bytes(id.as_bytes());
            let sharing = SHARING.iter().position(|known| known == sharing).expect("all are listed");
            for number in [(*index).into(), millis.0, (*slots).into(), memory.0, sharing as u64] {
                self.number(number);
            }
        }
        let is_usual = *part == 0 && !exclusive && image.is_none() && resources.is_empty();
        let unusual = || Unusual {
            part: *part,
            exclusive: *exclusive,
            image: image.clone(),
            resources: resources.clone(),
        };
        self.rare((!is_usual).then(unusual).as_ref());
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    #[inline(always)]
    fn number(&mut self) -> Option<u64> {
        let word = u64::from_le_bytes(*self.0.first_chunk()?);
        let bytes = (word as u8).trailing_zeros() + 1;
        let whole = self.0.split_off(..bytes as usize)?;
        Some(if bytes > 8 {
            u64::from_le_bytes(*whole.last_chunk()?)
        } else {
            word >> bytes & !(u64::MAX << (7 * bytes))
        })
    }

    #[inline(always)]
    fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.number()?.try_into().ok()?;
        self.0.split_off(..length)
    }

    #[inline(always)]
    fn name(&mut self) -> Option<Name> {
        str::from_utf8(self.bytes()?).ok().map(Name::new)
    }

    #[inline(always)]
    fn rare<T: Deserialize<'a>>(&mut self) -> Option<Option<T>> {
        match self.bytes()? {
            [] => Some(None),
            bytes => rmp_serde::from_slice(bytes).ok().map(Some),
        }
    }

    #[inline(always)]
    fn id(&mut self) -> Option<AllocationId> {
        Some(AllocationId { ledger: self.number()?.try_into().ok()?, number: self.number()? })
    }

    #[inline(always)]
    fn placement(&mut self) -> Option<ResourceAllocated> {
        let (node, marked, mut amounts) = (self.name()?, self.number()?, Amounts::default());
        let address = if marked & 1 == 1 { self.name()? } else { node.clone() };
        for &amount in Amount::ALL.get(..self.number()?.try_into().ok()?)? {
            amounts[amount] = self.number()?;
        }
        let gpus = match self.number()? {
            0 => Box::default(),
            count => (0..count).map(|_| self.gpu()).collect::<Option<_>>()?,
        };
        let Unusual { part, exclusive, image, resources } = self.rare()?.unwrap_or_default();
        let processes = (marked >> 1).try_into().ok()?;
        Some(ResourceAllocated { node, address, processes, amounts, gpus, resources, image, exclusive, part })
    }

    fn gpu(&mut self) -> Option<GpuAllocated> {
        Some(GpuAllocated {
            id: self.name()?,
            index: self.number()?.try_into().ok()?,
            millis: GpuMillis(self.number()?),
            slots: self.number()?.try_into().ok()?,
            memory: Bytes(self.number()?),
            sharing: *SHARING.get(usize::try_from(self.number()?).ok()?)?,
        })
    }
}
