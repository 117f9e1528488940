//! A caller that has passed the gate, and what it may touch.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use allotment_access::Rights;
use allotment_access::token::Digest;
use allotment_api::{Failure, Filter, pb};
use allotment_ledger::{Allocation, AllocationId, Booking, Ledger};
use allotment_resources::limits::AUTOSCALER_POOL;
use allotment_resources::{Name, Terms};
use jiff::Timestamp;

use super::{Gate, Lane, Peer, denied};

/// Timers do not follow a step of the wall clock, so an expiry is looked at this often.
const EXPIRY_CHECK: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    /// As events give it.
    pub name: Name,
    /// None for a stranger, on a path that needs nothing.
    pub rights: Option<Rights>,
    pub expires: Option<Timestamp>,
}

impl Identity {
    pub fn new(name: impl Display, rights: Option<Rights>, expires: Option<Timestamp>) -> Arc<Self> {
        Arc::new(Self { name: name.to_string().into(), rights, expires })
    }

    pub fn denied(&self, why: impl Display) -> Failure {
        let role = self.rights.as_ref().map_or_else(|| "a stranger".to_owned(), Rights::to_string);
        let remedy = match self.rights {
            Some(Rights::LocalUser { .. }) => {
                "the operators are root, the broker's user, and those in its `socket_operators`"
            }
            _ => "ask an operator, or use another credential",
        };
        denied(format!("{} is {role}, {why}; {remedy}", self.name))
    }
}

/// Each request carries one among its extensions.
#[derive(Clone)]
pub(crate) struct Caller {
    identity: Arc<Identity>,
    gate: Arc<Gate>,
    peer: Arc<Peer>,
    token: Option<Digest>,
    /// That of the trust which admitted it.
    version: u64,
}

impl std::ops::Deref for Caller {
    type Target = Identity;

    fn deref(&self) -> &Identity {
        &self.identity
    }
}

impl Caller {
    pub(super) fn new(
        identity: Arc<Identity>,
        gate: &Arc<Gate>,
        peer: &Arc<Peer>,
        token: Option<Digest>,
        version: u64,
    ) -> Self {
        Self { identity, gate: gate.clone(), peer: peer.clone(), token, version }
    }

    pub fn of<T>(call: tonic::Request<T>) -> (Self, T) {
        let (_, mut extensions, message) = call.into_parts();
        (extensions.remove().expect("every request passes the gate"), message)
    }

    /// Fails when its credential has expired, is revoked, or stands for something else.
    pub(super) fn still_stands(&self) -> Result<(), Failure> {
        let trust = self.gate.trust.load();
        if trust.version == self.version && self.expires.is_none_or(|end| Timestamp::now() < end) {
            return Ok(());
        }
        if trust.identify(&self.peer, self.token.as_ref())? == self.identity {
            return Ok(());
        }
        let message = "the caller's rights have changed; call again".to_owned();
        Err(Failure::new(tonic::Code::Unavailable, pb::ErrorReason::Unspecified, message))
    }

    /// Resolves when it no longer stands.
    pub async fn dismissed(&self) -> Failure {
        let mut changed = self.gate.changed.subscribe();
        loop {
            if let Err(failure) = self.still_stands() {
                return failure;
            }
            match self.expires {
                None => _ = changed.changed().await,
                Some(expires) => {
                    let left =
                        Duration::try_from(Timestamp::now().duration_until(expires)).unwrap_or_default();
                    _ = tokio::time::timeout(left.min(EXPIRY_CHECK), changed.changed()).await;
                }
            }
        }
    }

    /// For each operation of a batch.
    pub fn count_call(&self) -> Result<(), Failure> {
        self.gate.trust.load().rates.take(&self.identity, Lane::Calls)
    }

    /// For the messages of a stream, which wait where calls are refused.
    pub async fn pace(&self, lane: Lane, operations: usize) {
        let rates = self.gate.trust.load().rates.clone();
        rates.wait(&self.identity, lane, operations).await;
    }

    /// The only tenant that it may name and see.
    fn own_tenant(&self) -> Option<&Name> {
        if let Some(Rights::Launcher { tenant, .. }) = &self.rights { Some(tenant) } else { None }
    }

    /// The only user for whom it may act.
    fn own_user(&self) -> Option<&Name> {
        match &self.rights {
            Some(Rights::Launcher { user, .. }) if !user.is_empty() => Some(user),
            Some(Rights::LocalUser { user }) => Some(user),
            _ => None,
        }
    }

    /// The Unix user that its credential proves: by the kernel's word, or by that of the operator who made it.
    pub fn unix_user(&self) -> Result<Name, Failure> {
        let proven = self.own_user().cloned().or_else(|| self.name.strip_prefix("unix:").map(Name::from));
        proven.ok_or_else(|| {
            let insecure = ". A broker that is started with --insecure knows users only on that socket";
            denied(format!(
                "{} proves no Unix user, and a job runs only as one that is proven; use a token from `allot token \
                 create NAME --role launcher --user USER`, or the broker's Unix socket{}",
                self.name,
                if self.name.starts_with("anonymous") { insecure } else { "" }
            ))
        })
    }

    /// A job's command, environment and output are for its user and for operators, who alone may also set it going.
    pub fn may_see_work(&self, job: &Terms) -> Result<(), Failure> {
        let is_own = self.sees_tenant(&job.tenant) && self.unix_user().is_ok_and(|user| user == job.user);
        if is_own || self.rights == Some(Rights::Operator) {
            return Ok(());
        }
        Err(self.denied(format_args!("and job {} belongs to user {:?}", job.job, job.user)))
    }

    /// Puts the request in the caller's name. A user that is only claimed, such as a login name, gives way.
    ///
    /// The user is then part of the request's fingerprint, so a key never repeats another user's grant.
    pub fn sign(&self, request: &mut pb::ResourceRequest, dry_run: bool) -> Result<(), Failure> {
        if !dry_run && self.rights == Some(Rights::Viewer) {
            return Err(self.denied("and can make only dry runs"));
        }
        self.check_tenant(&request.tenant)?;
        self.may_take(request.pools.keys())?;
        if let Some(tenant) = self.own_tenant().filter(|_| request.tenant.is_empty()) {
            request.tenant.push_str(tenant);
        }
        if let Some(user) = self.own_user() {
            request.user = user.to_string();
        }
        Ok(())
    }

    /// Writes all that [`sign`](Self::sign) goes by. No text holds the bytes that end its parts.
    pub fn describe_signature(&self, bytes: &mut Vec<u8>) {
        for name in [self.own_tenant(), self.own_user()] {
            bytes.extend_from_slice(name.map_or(&[0xfe], |name| name.as_bytes()));
            bytes.push(0xff);
        }
        bytes.extend([Rights::Viewer, Rights::Operator].map(|role| u8::from(self.rights == Some(role))));
    }

    /// Whoever held the autoscaler's pools could keep it from starting machines.
    pub fn may_take<'a>(&self, mut pools: impl Iterator<Item = &'a String>) -> Result<(), Failure> {
        match pools.find(|pool| pool.split('.').next() == Some(AUTOSCALER_POOL)) {
            Some(pool) if self.rights != Some(Rights::Operator) => {
                Err(self.denied(format_args!("and the pool {pool:?} is the autoscaler's")))
            }
            _ => Ok(()),
        }
    }

    /// Checks a filter, and keeps other tenants' allocations from passing it.
    pub fn filter(&self, filter: Option<&pb::Filter>) -> Result<Filter, Failure> {
        let checked = Filter::new(filter)?;
        let Some(tenant) = self.own_tenant() else { return Ok(checked) };
        self.check_tenant(filter.map_or("", |filter| &filter.tenant))?;
        Ok(checked.confined_to(tenant.clone()))
    }

    pub fn sees_tenant(&self, tenant: &str) -> bool {
        self.own_tenant().is_none_or(|own| own == tenant)
    }

    /// It may be empty.
    pub fn check_tenant(&self, named: &str) -> Result<(), Failure> {
        if named.is_empty() || self.sees_tenant(named) {
            Ok(())
        } else {
            Err(self.denied("and cannot name another tenant"))
        }
    }

    pub fn may_read(&self, allocation: &Allocation) -> Result<(), Failure> {
        self.may_read_of(&allocation.id, &allocation.tenant)
    }

    pub fn may_read_of(&self, id: &dyn Display, tenant: &str) -> Result<(), Failure> {
        if self.sees_tenant(tenant) {
            Ok(())
        } else {
            Err(self.denied(format_args!("and {id} is another tenant's")))
        }
    }

    pub fn may_change(&self, allocation: &Allocation) -> Result<(), Failure> {
        self.may_change_as(allocation.id, &allocation.tenant, &allocation.user)
    }

    /// For an allocation or a waiting request.
    pub fn may_change_as(&self, id: impl Display, tenant: &str, owner: &Name) -> Result<(), Failure> {
        self.may_read_of(&id, tenant)?;
        match self.own_user() {
            Some(user) if user != owner => {
                Err(self.denied(format_args!("and {id} belongs to user {owner:?}")))
            }
            _ => Ok(()),
        }
    }

    pub fn may_unbook(&self, Booking { name, request, drain, .. }: &Booking) -> Result<(), Failure> {
        match drain {
            Some(_) if self.rights != Some(Rights::Operator) => {
                Err(self.denied("and only operators cancel a drain"))
            }
            _ => self.may_change_as(format_args!("the booking {name:?}"), &request.tenant, &request.user),
        }
    }

    /// Call it in the turn that makes the change. An id that is not live can come to no harm.
    pub fn may_change_live(&self, ledger: &Ledger, id: AllocationId) -> Result<(), Failure> {
        self.own_tenant()
            .or(self.own_user())
            .and_then(|_| ledger.allocation(id))
            .map_or(Ok(()), |live| self.may_change(&live))
    }

    pub fn may_speak_for(&self, node: &str) -> Result<(), Failure> {
        match &self.rights {
            Some(rights) if rights.may_speak_for(node) => Ok(()),
            _ => Err(self.denied(format_args!(
                "and cannot speak for node {:?}",
                allotment_resources::text::clip(node, NAME_SHOWN)
            ))),
        }
    }
}

/// Of a name that has not been checked.
const NAME_SHOWN: usize = allotment_resources::limits::MAX_NAME;
