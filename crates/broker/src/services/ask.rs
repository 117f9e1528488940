//! A launcher's request, which unary calls and the pipeline share: checked, and decided.
//!
//! Most requests differ from an earlier one only in their key. So each thread remembers the checked form of
//! those that it has lately seen, by their bytes.

use std::cell::RefCell;
use std::sync::Arc;

use allotment_api::check::{self, Within};
use allotment_api::field::{request_resources_request as call_field, resource_request};
use allotment_api::{Failure, Fields, Invalid, next_field, pb};
use allotment_ledger::{Decision, Error, Ledger, RequestKey, Wait};
use allotment_resources::{Name, ResourceRequest, Terms};
use foldhash::{HashMap, HashSet};
use prost::{DecodeError, Message};

use crate::access::Caller;
use crate::counters::Counters;
use crate::profiling::Profiling;

/// The usual size of an answer that grants.
pub(super) const GRANT_BYTES: usize = 192;
/// With the next, a few megabytes for a thread at most. Past it, all are forgotten.
const MOST_REMEMBERED: usize = 512;
const LONGEST_REMEMBERED: usize = 512;

/// A checked call, but for its key.
struct Shape {
    request: ResourceRequest,
    fingerprint: u64,
    dry_run: bool,
    wait: Option<Wait>,
    /// For the keys that format 1 stored.
    message: Box<pb::ResourceRequest>,
}

#[derive(Default)]
struct Remembered {
    /// By who signs for the call, and its bytes.
    shapes: HashMap<Box<[u8]>, Arc<Shape>>,
    /// Unlike requests mostly have like terms, which their allocations then share.
    terms: HashSet<Arc<Terms>>,
    scratch: Fields,
}

thread_local! {
    static REMEMBERED: RefCell<Remembered> = RefCell::default();
}

pub(super) struct Ask {
    shape: Arc<Shape>,
    /// Set where the operator's default rules are added.
    with_rules: Option<Box<ResourceRequest>>,
    pub key: RequestKey,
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

    pub fn decide(&self, ledger: &mut Ledger, counters: &Counters) -> Result<Decision, Error> {
        let Shape { request, dry_run, wait, message, .. } = &*self.shape;
        let request = self.with_rules.as_deref().unwrap_or(request);
        let mut ask = |key: &RequestKey| match *wait {
            Some(wait) => ledger.request_or_wait(request, key, wait),
            None => ledger.request(request, key, *dry_run),
        };
        let as_sent =
            || pb::ResourceRequest { key: self.key.to_string(), ..pb::ResourceRequest::clone(message) };
        let decision = match ask(&self.key) {
            Err(Error::KeyConflict { fingerprint, .. } | Error::KeyWaits { fingerprint, .. })
                if check::had_fingerprint(as_sent(), fingerprint) =>
            {
                ask(&RequestKey::new(&request.tenant, Name::clone(&self.key), fingerprint))
            }
            decision => decision,
        };
        decision.inspect(|decision| counters.decided(decision, *dry_run))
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
        if let Some(shape) = self.shapes.get(&scratch.0[..]) {
            return Ok((shape.clone(), key));
        }
        let mut shape = Shape::check(&scratch.0[start..], caller)?;
        if !is_short {
            return Ok((Arc::new(shape), key));
        }
        if self.shapes.len() == MOST_REMEMBERED {
            self.shapes.clear();
            self.terms.clear();
        }
        match self.terms.get(&shape.request.terms) {
            Some(like) => shape.request.terms = like.clone(),
            None => _ = self.terms.insert(shape.request.terms.clone()),
        }
        Ok((self.shapes.entry(scratch.0[..].into()).or_insert(Arc::new(shape)).clone(), key))
    }
}

impl Shape {
    fn check(call: &[u8], caller: &Caller) -> Result<Self, Failure> {
        let pb::RequestResourcesRequest { request, dry_run, wait } =
            Message::decode(call).map_err(garbled)?;
        let missing = || Invalid::new("request", "must be set; {} asks for one CPU");
        let mut message = Box::new(request.ok_or_else(missing)?);
        caller.sign(&mut message, dry_run)?;
        let request = check::request(&message).within("request")?;
        let wait = wait.filter(|_| !dry_run).map(|wait| check::wait(&wait, &request)).transpose()?;
        Ok(Self { fingerprint: check::fingerprint(&request), request, dry_run, wait, message })
    }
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
