//! The stored form of events and snapshots.
//!
//! A batch of events, or a piece of a snapshot, is the format's number and then [`Entry`]s in postcard. Allocations
//! and keys are nearly all of the bytes, and have a slim form of their own. The rest is MessagePack with structs as
//! arrays and variants by name, so such a struct can gain a field at its end, with a default.

mod allocation;
mod v1;

use std::borrow::Cow;
use std::sync::Arc;

use allocation::{Shared, StoredAllocation};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::records::KeyDigest;
use crate::state::{KeyUse, Record, Step};
use crate::{Allocation, AllocationChange, Change, Event, ReplayError, Time, View};

/// Format 1 begins with MessagePack's marker of an array instead.
const FORMAT: u8 = 2;
/// A larger piece slows the commit that it joins.
const PIECE_BYTES: usize = 96 * 1024;
/// A little more than a grant usually takes, so that most batches are encoded without growing their buffer.
const BYTES_PER_EVENT: usize = 80;
/// Well over the time of a cache miss, in events that are encoded.
const PREFETCH_AHEAD: usize = 16;

/// Stored by position, so a new variant goes at the end.
#[derive(Serialize, Deserialize)]
enum Entry<'a> {
    /// Of the next event. Each further one has the next number, and the same time and actor.
    Moment(#[serde(borrow)] Moment<'a>),
    /// A [`Shared`], which later entries name by its position.
    Shared(#[serde(with = "serde_bytes")] &'a [u8]),
    /// A [`Change`] or a [`Record`].
    Other(#[serde(with = "serde_bytes")] &'a [u8]),
    Changed(AllocationChange, #[serde(borrow)] StoredAllocation<'a>),
    Judged(u8, #[serde(borrow)] StoredAllocation<'a>),
    Live(#[serde(borrow)] StoredAllocation<'a>),
    EndedProfiled(#[serde(borrow)] StoredAllocation<'a>),
    EndedKeys(&'a str, Cow<'a, [(KeyDigest, KeyUse)]>),
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Moment<'a> {
    seq: u64,
    time: Time,
    unix_ms: i64,
    actor: &'a str,
}

fn message_pack(value: &impl Serialize) -> Vec<u8> {
    /// Holds usual terms or a usual node.
    const USUAL_BYTES: usize = 256;
    let mut bytes = Vec::with_capacity(USUAL_BYTES);
    rmp_serde::encode::write(&mut bytes, value).expect("plain data encodes into memory");
    bytes
}

struct Encoder<'a> {
    bytes: Vec<u8>,
    moment: Moment<'a>,
    /// By the address of its terms, and the rest of it. Each keeps its terms, so no others can get that address.
    shared: HashMap<(usize, u32, u64), (u32, Shared)>,
}

impl Encoder<'_> {
    fn with_capacity(bytes: usize) -> Self {
        let mut bytes = Vec::with_capacity(bytes);
        bytes.push(FORMAT);
        Self { bytes, moment: Moment::default(), shared: HashMap::default() }
    }

    fn write(&mut self, entry: &Entry<'_>) {
        postcard::to_io(entry, &mut self.bytes).expect("plain data encodes into memory");
    }

    fn store<'b>(&mut self, allocation: &'b Allocation) -> StoredAllocation<'b> {
        let key = (Arc::as_ptr(&allocation.terms).addr(), allocation.id.ledger, allocation.notice_ms);
        let at = self.shared.get(&key).map(|&(at, _)| at).unwrap_or_else(|| {
            let (at, shared) = (self.shared.len() as u32, Shared::of(allocation));
            self.write(&Entry::Shared(&message_pack(&shared)));
            self.shared.insert(key, (at, shared));
            at
        });
        StoredAllocation::new(allocation, at, &self.moment)
    }
}

/// Encodes the first events, until they take `enough` bytes, and says how many those are.
pub fn encode_some_events(events: &[Event], enough: usize) -> (usize, Vec<u8>) {
    let mut out = Encoder::with_capacity((events.len() * BYTES_PER_EVENT).min(enough) + BYTES_PER_EVENT);
    for (at, Event { seq, time, unix_ms, change, actor }) in events.iter().enumerate() {
        if out.bytes.len() >= enough && at > 0 {
            return (at, out.bytes);
        }
        events.get(at + PREFETCH_AHEAD).inspect(|ahead| ahead.prefetch());
        let moment = Moment { seq: *seq, time: *time, unix_ms: *unix_ms, actor };
        if std::mem::replace(&mut out.moment, moment) != moment {
            out.write(&Entry::Moment(moment));
        }
        let entry = match change {
            Change::Allocation(change, allocation) => Entry::Changed(*change, out.store(allocation)),
            Change::Judged(rule, allocation) => Entry::Judged(*rule, out.store(allocation)),
            other => Entry::Other(&message_pack(other)),
        };
        out.write(&entry);
        out.moment.seq = seq.wrapping_add(1);
    }
    (events.len(), out.bytes)
}

impl View {
    /// The encoded pieces of its snapshot, of which there is at least one.
    pub fn snapshot(self) -> impl Iterator<Item = Vec<u8>> {
        let mut records = self.into_records().peekable();
        std::iter::from_fn(move || {
            records.peek()?;
            let mut out = Encoder::with_capacity(PIECE_BYTES + PIECE_BYTES / 8);
            while let Some(record) = records.next_if(|_| out.bytes.len() < PIECE_BYTES) {
                let entry = match &record {
                    Record::Allocation(allocation) => Entry::Live(out.store(allocation)),
                    Record::EndedProfiled(allocation) => Entry::EndedProfiled(out.store(allocation)),
                    Record::EndedKeys(tenant, keys) => Entry::EndedKeys(tenant, keys.into()),
                    other => Entry::Other(&message_pack(other)),
                };
                out.write(&entry);
            }
            Some(out.bytes)
        })
    }
}

/// What the entries so far have said of those that follow.
#[derive(Default)]
struct Context<'a> {
    moment: Moment<'a>,
    shared: Vec<Shared>,
}

impl Context<'_> {
    fn event(&self, change: Change) -> Event {
        let Moment { seq, time, unix_ms, actor } = self.moment;
        Event { seq, time, unix_ms, change, actor: actor.into() }
    }

    fn change(&self, entry: Entry<'_>) -> Result<Change, ReplayError> {
        Ok(match entry {
            Entry::Changed(change, stored) => Change::Allocation(change, stored.into_live(self)?),
            Entry::Judged(rule, stored) => Change::Judged(rule, stored.into_live(self)?),
            Entry::Other(bytes) => rmp_serde::from_slice(bytes)?,
            _ => return Err(ReplayError::Decode("a part of a snapshot is among the events".to_owned())),
        })
    }
}

/// `None` for format 1.
fn decode<T>(
    bytes: &[u8],
    read: impl Fn(&Context<'_>, Entry<'_>) -> Result<T, ReplayError>,
) -> Result<Option<Vec<T>>, ReplayError> {
    let [FORMAT, entries @ ..] = bytes else { return Ok(None) };
    let (mut rest, mut context) = (entries, Context::default());
    let mut items = Vec::with_capacity(bytes.len() / BYTES_PER_EVENT);
    while !rest.is_empty() {
        let entry;
        (entry, rest) = postcard::take_from_bytes(rest)?;
        match entry {
            Entry::Moment(moment) => context.moment = moment,
            Entry::Shared(shared) => context.shared.push(rmp_serde::from_slice(shared)?),
            entry => {
                items.push(read(&context, entry)?);
                context.moment.seq = context.moment.seq.wrapping_add(1);
            }
        }
    }
    Ok(Some(items))
}

/// Whole, as a watcher gets them.
pub fn decode_events(bytes: &[u8]) -> Result<Vec<Event>, ReplayError> {
    decode(bytes, |context, entry| Ok(context.event(context.change(entry)?)))?
        .map_or_else(|| v1::events(bytes), Ok)
}

/// Events as a [`Replay`](crate::Replay) takes them. Decoding is apart from that so that it can run on another thread.
pub struct DecodedBatch(pub(crate) Vec<Step>);

impl DecodedBatch {
    pub fn decode(bytes: &[u8]) -> Result<Self, ReplayError> {
        let steps = decode(bytes, |context, entry| {
            let Entry::Changed(AllocationChange::Ended(reason), stored) = entry else {
                return Ok(Step::Whole(context.event(context.change(entry)?)));
            };
            let Moment { seq, time, unix_ms, .. } = context.moment;
            Ok(Step::Ending { seq, time, unix_ms, id: stored.id(context)?, reason })
        })?;
        steps.map_or_else(|| Ok(v1::events(bytes)?.into_iter().map(Step::Whole).collect()), Ok).map(Self)
    }
}

/// The same, for a piece of a snapshot.
pub struct DecodedPiece(pub(crate) Vec<Record>);

impl DecodedPiece {
    pub fn decode(bytes: &[u8]) -> Result<Self, ReplayError> {
        let records = decode(bytes, |context, entry| {
            Ok(match entry {
                Entry::Live(stored) => Record::Allocation(stored.into_live(context)?),
                Entry::EndedProfiled(stored) => Record::EndedProfiled(stored.into_live(context)?),
                Entry::EndedKeys(tenant, keys) => Record::EndedKeys(tenant.into(), keys.into()),
                Entry::Other(bytes) => rmp_serde::from_slice(bytes)?,
                _ => return Err(ReplayError::Decode("an event is in a snapshot".to_owned())),
            })
        })?;
        records.map_or_else(|| v1::records(bytes), Ok).map(Self)
    }

    /// How many nodes it has.
    pub fn nodes(&self) -> usize {
        self.0.iter().filter(|record| matches!(record, Record::Node(_))).count()
    }

    /// How many live allocations it has.
    pub fn allocations(&self) -> usize {
        self.0.iter().filter(|record| matches!(record, Record::Allocation(_))).count()
    }
}
