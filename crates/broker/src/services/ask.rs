//! A launcher's request, which unary calls and the pipeline share: checked, and decided.
//!
//! Most requests differ from an earlier one only in their key. So each thread remembers the checked form of
//! those that it has lately seen more than once, by their bytes.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::sync::Arc;

use allotment_api::check::{self, Within};
use allotment_api::field::{request_resources_request as call_field, resource_request};
use allotment_api::{Failure, Fields, Invalid, next_field, pb};
use allotment_engine::{Engine, Permit};
use allotment_ledger::{Decision, Error, Ledger, RequestKey, Wait, prefetch};
use allotment_resources::{Name, Need, ResourceRequest, Terms};
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use prost::{DecodeError, Message};
use smallvec::SmallVec;

use crate::access::Caller;
use crate::counters::Counters;
use crate::profiling::Profiling;

/// The usual size of an answer that grants.
pub(super) const GRANT_BYTES: usize = 192;
/// With the next, some megabytes for a thread at most. Past it, all are forgotten.
const MOST_REMEMBERED: usize = 4096;
const LONGEST_REMEMBERED: usize = 256;
/// A longer call may list thousands of nodes.
const LONGEST_CHEAP: usize = 4096;

/// A checked call, but for its key.
struct Shape {
    request: ResourceRequest,
    fingerprint: u64,
    dry_run: bool,
    wait: Option<Wait>,
    /// Who signs for the call, and then its bytes from `start` on.
    bytes: SmallVec<[u8; 128]>,
    start: usize,
}

struct Remembered {
    /// Each with the hash of its bytes.
    shapes: HashTable<(u64, Arc<Shape>)>,
    hasher: RandomState,
    /// Unlike requests mostly have like terms, which their allocations then share.
    terms: [Arc<Terms>; 64],
    /// Parts of the hashes of calls that were not remembered. Each place has the last that fell on it.
    seen: Vec<u16>,
    scratch: Fields,
}

thread_local! {
    static REMEMBERED: RefCell<Remembered> = RefCell::new(Remembered {
        shapes: HashTable::new(),
        hasher: RandomState::default(),
        terms: std::array::from_fn(|_| Arc::default()),
        seen: vec![0; MOST_REMEMBERED],
        scratch: Fields::default(),
    });
}

pub(super) struct Ask {
    shape: Arc<Shape>,
    /// Set where the operator's default rules are added.
    with_rules: Option<Box<ResourceRequest>>,
    key: RequestKey,
}

impl Ask {
    /// `call` is an encoded `RequestResourcesRequest`.
    pub fn check(call: &[u8], caller: &Caller, profiling: &Profiling) -> Result<Self, Failure> {
        check::decoded_size::<pb::RequestResourcesRequest>(call)?;
        let (shape, key) = REMEMBERED.with_borrow_mut(|remembered| remembered.shape(call, caller))?;
        let key =
            RequestKey::new(&shape.request.tenant, check::key(key, shape.wait.is_some())?, shape.fingerprint);
        Ok(Self { with_rules: profiling.admit(&shape.request).within("request")?, shape, key })
    }

    pub fn tenant(&self) -> &Name {
        &self.shape.request.tenant
    }

    /// `None` for a short call.
    pub fn long_need(&self) -> Option<&Need> {
        (self.shape.bytes.len() > LONGEST_CHEAP).then_some(&self.shape.request.need)
    }

    /// Whether deciding it can take a millisecond on a large cluster.
    pub fn is_costly(&self) -> bool {
        matches!(self.shape.request.need, Need::Parts(_)) || self.long_need().is_some()
    }

    pub fn prefetch(&self, ledger: &Ledger) {
        ledger.prefetch_key(&self.key);
        prefetch(&*self.shape);
    }

    pub fn decide(
        &self,
        ledger: &mut Ledger,
        caller: &Caller,
        counters: &Counters,
    ) -> Result<Decision, Error> {
        let Shape { request, dry_run, wait, .. } = &*self.shape;
        let request = self.with_rules.as_deref().unwrap_or(request);
        let mut ask = |key: &RequestKey| match *wait {
            Some(wait) => ledger.request_or_wait(request, key, wait),
            None => ledger.request(request, key, *dry_run),
        };
        let decision = match ask(&self.key) {
            Err(Error::KeyConflict { fingerprint, .. } | Error::KeyWaits { fingerprint, .. })
                if self
                    .as_signed(caller)
                    .is_some_and(|message| check::had_fingerprint(message, fingerprint)) =>
            {
                ask(&RequestKey::new(&request.tenant, Name::clone(&self.key), fingerprint))
            }
            decision => decision,
        };
        decision.inspect(|decision| counters.decided(decision, *dry_run))
    }

    fn as_signed(&self, caller: &Caller) -> Option<pb::ResourceRequest> {
        let call = signed(&self.shape.bytes[self.shape.start..], caller).ok()?;
        Some(pb::ResourceRequest { key: self.key.to_string(), ..call.request? })
    }
}

/// A long list of nodes takes milliseconds to look up, so each part's selector gets a turn before the decision.
pub(super) async fn look_up(engine: &Engine, need: &Need) {
    for selector in need.demands().filter_map(|(demand, _)| demand.selector.as_ref()) {
        // The decision reports a ledger that is unavailable.
        _ = engine.decide(Permit::default(), |ledger| ledger.look_up(selector)).await;
        tokio::task::yield_now().await;
    }
}

impl Remembered {
    /// With the call's key.
    fn shape<'a>(&mut self, call: &'a [u8], caller: &Caller) -> Result<(Arc<Shape>, &'a [u8]), Failure> {
        let is_short = call.len() <= LONGEST_REMEMBERED;
        let scratch = if is_short { &mut self.scratch } else { &mut Fields::default() };
        scratch.0.clear();
        caller.describe_signature(&mut scratch.0);
        let start = scratch.bytes();
        let key = copy_without_key(call, scratch).map_err(garbled)?;
        let hash = self.hasher.hash_one(&scratch.0);
        if let Some((_, shape)) =
            self.shapes.find(hash, |(its, shape)| *its == hash && shape.bytes[..] == scratch.0)
        {
            return Ok((shape.clone(), key));
        }
        let mut shape = Shape::check(&scratch.0, start, caller)?;
        if !is_short {
            return Ok((Arc::new(shape), key));
        }
        let like = &mut self.terms[self.hasher.hash_one(&shape.request.terms) as usize % self.terms.len()];
        if *like == shape.request.terms {
            shape.request.terms = like.clone()
        } else {
            *like = shape.request.terms.clone()
        }
        let (shape, part) = (Arc::new(shape), (hash >> 48) as u16);
        if std::mem::replace(&mut self.seen[hash as usize % MOST_REMEMBERED], part) == part {
            if self.shapes.len() == MOST_REMEMBERED {
                self.shapes.clear();
            }
            self.shapes.insert_unique(hash, (hash, shape.clone()), |(hash, _)| *hash);
        }
        Ok((shape, key))
    }
}

impl Shape {
    fn check(bytes: &[u8], start: usize, caller: &Caller) -> Result<Self, Failure> {
        let pb::RequestResourcesRequest { request, dry_run, wait } = &signed(&bytes[start..], caller)?;
        let missing = || Invalid::new("request", "must be set; {} asks for one CPU");
        let request = check::request(request.as_ref().ok_or_else(missing)?).within("request")?;
        let wait = wait.as_ref().filter(|_| !dry_run).map(|wait| check::wait(wait, &request)).transpose()?;
        let (fingerprint, bytes) = (check::fingerprint(&request), SmallVec::from_slice(bytes));
        Ok(Self { request, fingerprint, dry_run: *dry_run, wait, bytes, start })
    }
}

#[inline]
fn signed(call: &[u8], caller: &Caller) -> Result<pb::RequestResourcesRequest, Failure> {
    let mut call = pb::RequestResourcesRequest::decode(call).map_err(garbled)?;
    call.request.iter_mut().try_for_each(|request| caller.sign(request, call.dry_run))?;
    Ok(call)
}

fn garbled(error: DecodeError) -> Invalid {
    Invalid::new("request", error)
}

/// Returns the key.
fn copy_without_key<'a>(mut call: &'a [u8], copy: &mut Fields) -> Result<&'a [u8], DecodeError> {
    let mut key = Ok(&[][..]);
    while let Some(field) = next_field(&mut call)? {
        if field.number != call_field::REQUEST {
            copy.0.extend_from_slice(field.whole);
            continue;
        }
        let mut request = field.bytes()?;
        copy.nested(field.number, |copy| {
            while key.is_ok() {
                match next_field(&mut request) {
                    Ok(Some(field)) if field.number == resource_request::KEY => key = field.bytes(),
                    Ok(Some(field)) => copy.0.extend_from_slice(field.whole),
                    Ok(None) => break,
                    Err(error) => key = Err(error),
                }
            }
        });
    }
    key
}
