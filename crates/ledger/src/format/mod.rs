//! The stored form of events and snapshots.
//!
//! A batch of events, or a piece of a snapshot, is the format's number and then [`Entry`]s in postcard. Allocations
//! and keys are nearly all of the bytes, and have a slim form of their own. The rest is MessagePack with structs as
//! arrays and variants by name, so such a struct can gain a field at its end, with a default.

mod v1;

use std::borrow::Cow;
use std::sync::Arc;

use allotment_resources::Terms;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteBuf, Bytes};

use crate::records::{KeyDigest, Origin};
use crate::state::{KeyUse, Record, ReplayEntry};
use crate::{
    Allocation, AllocationChange, Change, Event, JobChange, JobEvent, JobSpec, ReplayError, Time, View,
};

/// Format 1 begins with MessagePack's marker of an array instead.
const FORMAT: u8 = 2;
/// A larger piece slows the commit that it joins.
const PIECE_BYTES: usize = 96 * 1024;
/// A little more than a grant usually takes, so that most batches are encoded without growing their buffer.
const BYTES_PER_EVENT: usize = 80;

/// The position of an allocation's terms, and the rest of it.
type Stored<'a> = (u32, &'a Bytes);

/// Stored by position, so a new variant goes at the end.
#[derive(Serialize, Deserialize)]
enum Entry<'a> {
    /// Of the next event. Each further one has the next number, and the same time and actor.
    Moment(#[serde(borrow)] Moment<'a>),
    /// [`Terms`], which later entries name by their position.
    Terms(&'a Bytes),
    /// A [`Change`] or a [`Record`].
    Other(&'a Bytes),

    Changed(AllocationChange, Stored<'a>),
    Judged(u8, Stored<'a>),
    Live(Stored<'a>),
    EndedProfiled(Stored<'a>),
    EndedKeys(&'a str, Cow<'a, [(KeyDigest, KeyUse)]>),
    /// The position of a job's terms, and its change.
    Job(u32, &'a Bytes),
    /// Of the jobs that follow.
    Environment(&'a Bytes),
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Moment<'a> {
    seq: u64,
    time: Time,
    unix_ms: i64,
    actor: &'a str,
}

fn message_pack<'a>(value: &impl Serialize, scratch: &'a mut Vec<u8>) -> &'a Bytes {
    scratch.clear();
    rmp_serde::encode::write(scratch, value).expect("plain data encodes into memory");
    Bytes::new(scratch)
}

struct Encoder {
    bytes: Vec<u8>,
    /// The positions of terms, by their address. Whoever uses it keeps them, so that no others get that address.
    terms: HashMap<usize, u32>,
    environment: Arc<ByteBuf>,
}

impl Encoder {
    fn with_capacity(capacity: usize) -> Self {
        let mut bytes = Vec::with_capacity(capacity);
        bytes.push(FORMAT);
        Self { bytes, terms: HashMap::default(), environment: Arc::default() }
    }

    #[inline]
    fn write(&mut self, entry: &Entry<'_>) {
        postcard::to_io(entry, &mut self.bytes).expect("plain data encodes into memory");
    }

    /// Their position. It writes them if they are new.
    fn terms(&mut self, terms: &Arc<Terms>, scratch: &mut Vec<u8>) -> u32 {
        let next = self.terms.len() as u32;
        let at = *self.terms.entry(Arc::as_ptr(terms).addr()).or_insert(next);
        if at == next {
            self.write(&Entry::Terms(message_pack(terms, scratch)));
        }
        at
    }

    fn environment(&mut self, spec: &JobSpec) {
        if self.environment != spec.environment {
            self.environment = spec.environment.clone();
            self.write(&Entry::Environment(Bytes::new(&spec.environment)));
        }
    }

    fn store<'a>(&mut self, it: &Allocation, origin: Option<Origin>, scratch: &'a mut Vec<u8>) -> Stored<'a> {
        (self.terms(&it.terms, scratch), Bytes::new(it.write(origin, scratch)))
    }
}

/// Encodes the first events, until they take `enough` bytes, and says how many those are.
pub fn encode_some_events(events: &[Event], enough: usize) -> (usize, Vec<u8>) {
    let mut out = Encoder::with_capacity((events.len() * BYTES_PER_EVENT).min(enough) + BYTES_PER_EVENT);
    let (mut expected, scratch) = (Moment::default(), &mut Vec::new());
    for (at, Event { seq, time, unix_ms, change, actor }) in events.iter().enumerate() {
        if out.bytes.len() >= enough && at > 0 {
            return (at, out.bytes);
        }
        Event::prefetch(&events[at..]);
        let moment = Moment { seq: *seq, time: *time, unix_ms: *unix_ms, actor };
        if std::mem::replace(&mut expected, Moment { seq: seq.wrapping_add(1), ..moment }) != moment {
            out.write(&Entry::Moment(moment));
        }
        let origin = Some((*time, *unix_ms));
        let entry = match change {
            Change::Allocation(change, allocation) => {
                Entry::Changed(*change, out.store(allocation, origin, scratch))
            }
            Change::Judged(rule, allocation) => Entry::Judged(*rule, out.store(allocation, origin, scratch)),
            Change::Job(job) => {
                if let JobChange::Submitted(spec) = &job.change {
                    out.environment(spec);
                }
                Entry::Job(out.terms(&job.terms, scratch), message_pack(&job.change, scratch))
            }
            other => Entry::Other(message_pack(other, scratch)),
        };
        out.write(&entry);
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
            let (mut written, scratch) = (Vec::new(), &mut Vec::new());
            while let Some(record) = records.next_if(|_| out.bytes.len() < PIECE_BYTES) {
                if let Record::Job(spec, _) = &record {
                    out.environment(spec);
                }
                let entry = match &record {
                    Record::Allocation(allocation) => Entry::Live(out.store(allocation, None, scratch)),
                    Record::Packed(it) => {
                        Entry::Live((out.terms(it.terms(), scratch), Bytes::new(&it.0.slice)))
                    }
                    Record::EndedProfiled(ended) => Entry::EndedProfiled(out.store(ended, None, scratch)),
                    Record::EndedKeys(tenant, keys) => Entry::EndedKeys(tenant, keys.into()),
                    other => Entry::Other(message_pack(other, scratch)),
                };
                out.write(&entry);
                written.push(record);
            }
            Some(out.bytes)
        })
    }
}

/// What the entries so far have said of those that follow.
#[derive(Default)]
struct Context<'a> {
    moment: Moment<'a>,
    terms: Vec<Arc<Terms>>,
    environment: Arc<ByteBuf>,
}

impl Context<'_> {
    fn event(&self, change: Change) -> Event {
        let Moment { seq, time, unix_ms, actor } = self.moment;
        Event { seq, time, unix_ms, change, actor: actor.into() }
    }

    fn live(
        &self,
        (terms, bytes): Stored<'_>,
        origin: Option<Origin>,
    ) -> Result<Arc<Allocation>, ReplayError> {
        self.terms
            .get(terms as usize)
            .and_then(|terms| Allocation::read(bytes, terms, origin))
            .ok_or_else(garbled)
    }

    fn complete(&self, mut spec: Arc<JobSpec>) -> Arc<JobSpec> {
        Arc::make_mut(&mut spec).environment = self.environment.clone();
        spec
    }

    fn change(&self, entry: Entry<'_>) -> Result<Change, ReplayError> {
        let origin = Some((self.moment.time, self.moment.unix_ms));
        Ok(match entry {
            Entry::Changed(change, stored) => Change::Allocation(change, self.live(stored, origin)?),
            Entry::Judged(rule, stored) => Change::Judged(rule, self.live(stored, origin)?),
            Entry::Job(terms, bytes) => Change::Job(Box::new(JobEvent {
                terms: self.terms.get(terms as usize).ok_or_else(garbled)?.clone(),
                change: match rmp_serde::from_slice(bytes)? {
                    JobChange::Submitted(spec) => JobChange::Submitted(self.complete(spec)),
                    change => change,
                },
            })),
            Entry::Other(bytes) => rmp_serde::from_slice(bytes)?,
            _ => return Err(ReplayError::Decode("a part of a snapshot is among the events".to_owned())),
        })
    }
}

fn garbled() -> ReplayError {
    ReplayError::Decode("an allocation is garbled".to_owned())
}

/// Of a batch or a piece.
pub fn is_format_1(bytes: &[u8]) -> bool {
    bytes.first() != Some(&FORMAT)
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
            Entry::Terms(terms) => context.terms.push(rmp_serde::from_slice(terms)?),
            Entry::Environment(bytes) => context.environment = Arc::new(bytes.to_owned()),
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
pub struct DecodedBatch {
    pub(crate) steps: Vec<ReplayEntry>,
    pub(crate) is_format_1: bool,
}

impl DecodedBatch {
    pub fn decode(bytes: &[u8]) -> Result<Self, ReplayError> {
        let steps = decode(bytes, |context, entry| {
            let Entry::Changed(AllocationChange::Ended(reason), (_, bytes)) = entry else {
                return Ok(ReplayEntry::Whole(context.event(context.change(entry)?)));
            };
            let Moment { seq, time, unix_ms, .. } = context.moment;
            Ok(ReplayEntry::Ending {
                seq,
                time,
                unix_ms,
                id: Allocation::read_id(bytes).ok_or_else(garbled)?,
                reason,
            })
        })?;
        let old = || v1::events(bytes).map(|events| events.into_iter().map(ReplayEntry::Whole).collect());
        Ok(Self { steps: steps.map_or_else(old, Ok)?, is_format_1: is_format_1(bytes) })
    }
}

/// The same, for a piece of a snapshot.
pub struct DecodedPiece {
    pub(crate) records: Vec<Record>,
    pub(crate) is_format_1: bool,
}

impl DecodedPiece {
    pub fn decode(bytes: &[u8]) -> Result<Self, ReplayError> {
        let records = decode(bytes, |context, entry| {
            Ok(match entry {
                Entry::Live(stored) => Record::Allocation(context.live(stored, None)?),
                Entry::EndedProfiled(stored) => Record::EndedProfiled(context.live(stored, None)?),
                Entry::EndedKeys(tenant, keys) => Record::EndedKeys(tenant.into(), keys.into()),
                Entry::Other(bytes) => match rmp_serde::from_slice(bytes)? {
                    Record::Job(spec, status) => Record::Job(context.complete(spec), status),
                    record => record,
                },
                _ => return Err(ReplayError::Decode("an event is in a snapshot".to_owned())),
            })
        })?;
        Ok(Self { records: records.map_or_else(|| v1::records(bytes), Ok)?, is_format_1: is_format_1(bytes) })
    }

    /// How many nodes it has.
    pub fn nodes(&self) -> usize {
        self.records.iter().filter(|record| matches!(record, Record::Node(_))).count()
    }

    /// How many live allocations it has.
    pub fn allocations(&self) -> usize {
        self.records.iter().filter(|record| matches!(record, Record::Allocation(_))).count()
    }
}
