//! Granting requests.

use std::borrow::Cow;
use std::sync::Arc;

use allotment_resources::{Name, Need, ResourceRequest};

use crate::admission::{Offer, QueuePosition};
use crate::{
    Alert, AlertKind, Allocation, AllocationChange, AllocationDetails, AllocationId, Change, Error,
    KeyDigest, Ledger, NodeState, Rejection, RejectionKind, Renewal, Wait, Waited, Waiting,
};

/// The answer to a request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Decision {
    Granted(Arc<Allocation>),
    /// The call was made before, so this is its earlier result, with how the allocation stands now.
    Repeated(Arc<Allocation>, Renewal),
    Rejected(Box<Rejection>),
    /// With why, unless it is about to be granted.
    Waiting(Arc<Waiting>, Option<Box<Rejection>>),
}

impl Ledger {
    /// Grants all of `request` or none. A dry run changes nothing, and its grant has the number 0.
    pub fn request(&mut self, request: &ResourceRequest, dry_run: bool) -> Result<Decision, Error> {
        self.ask(request, dry_run, None)
    }

    /// Like `request`, but what cannot start now joins the queue. Without a key, a retry would wait twice.
    pub fn request_or_wait(&mut self, request: &ResourceRequest, wait: Wait) -> Result<Decision, Error> {
        self.meet_user(request);
        self.ask(request, false, Some(wait))
    }

    fn ask(
        &mut self,
        request: &ResourceRequest,
        dry_run: bool,
        wait: Option<Wait>,
    ) -> Result<Decision, Error> {
        self.settle();
        let digest = (!request.key.is_empty()).then(|| KeyDigest::new(&request.tenant, &request.key));
        if let Some(id) = self.earlier_grant(request, digest)? {
            return Ok(self.repeat(id, dry_run));
        }
        if let Some(waiting) =
            digest.filter(|_| !self.queue.is_empty()).and_then(|digest| self.queue.with_key(digest)).cloned()
        {
            return match waiting.request.fingerprint == request.fingerprint {
                true if dry_run => Ok(self.still_waits(waiting)),
                true => self.collect(waiting.id),
                false => Err(Error::KeyWaits { key: request.key.clone(), id: waiting.id }),
            };
        }
        if digest.is_some() && !self.keys.has_room_for(&request.tenant, self.settings.max_recent_keys) {
            return Err(Error::TooManyKeys);
        }
        let quota = self.tenants.quota(&request.tenant);
        let request = quota.map_or(Cow::Borrowed(request), |quota| quota.complete(request));
        if let (Some(pid), Need::Node(demand)) = (request.claim_pid, &request.need) {
            return self.claim(&request, demand, pid, dry_run);
        }
        let rejection = match self.admit_request(&request, QueuePosition::Last, true)? {
            Ok(offer) => return self.grant(&request, offer, None, dry_run).map(Decision::Granted),
            Err(miss) => self.explain_miss(&request, miss),
        };
        match wait.filter(|wait| {
            rejection.kind == RejectionKind::NotNow || (wait.for_nodes && rejection.quota.is_none())
        }) {
            Some(wait) => self.enqueue(request.into_owned(), wait),
            None => {
                if !dry_run {
                    self.learn(&request.need, Err(&rejection));
                }
                Ok(Decision::Rejected(rejection))
            }
        }
    }

    /// The holder counts its lease from this call, as it cannot tell which try was granted.
    pub(crate) fn repeat(&mut self, id: AllocationId, dry_run: bool) -> Decision {
        let renewal = if dry_run { self.standing(id) } else { self.renew(id, None) };
        Decision::Repeated(self.allocations[id.number].clone(), renewal)
    }

    pub(crate) fn grant(
        &mut self,
        request: &ResourceRequest,
        offer: Offer,
        waiting: Option<&Arc<Waiting>>,
        dry_run: bool,
    ) -> Result<Arc<Allocation>, Error> {
        let Offer { mut placements, rules, borrowed } = offer;
        if !dry_run {
            self.learn(&request.need, Ok(&placements));
        }
        placements.shrink_to_fit();
        let holder_node = request.holder.as_ref().and_then(|holder| self.nodes.find(&holder.node));
        // Placements go only to ready nodes, but a holder's node may be lost.
        let lost = holder_node.filter(|&id| self.nodes[id].record.state == NodeState::Lost);
        let alert = |id| Alert {
            node: self.nodes[id].record.name().clone(),
            kind: AlertKind::NodeLost,
            gpu: Name::default(),
        };
        let details = AllocationDetails {
            pools: request.pools.clone(),
            tags: request.tags.clone(),
            priority: request.priority,
            alerts: lost.map_or_else(Box::default, |id| [alert(id)].into()),
            holder: request.holder.clone(),
            rules,
            preemptible: request.preemptible,
            supervised: request.supervised,
            spare_port: placements.first().and_then(|first| self.spare_port(&first.node, self.granted + 1)),
            borrowed,
            waited: waiting.map(|it| Waited { id: it.id, queued_at: it.queued_at, collected: false }),
            ..AllocationDetails::default()
        };
        let allocation = Arc::new(Allocation {
            id: AllocationId::new(self.id, if dry_run { 0 } else { self.granted + 1 }),
            placements,
            key: request.key.clone(),
            fingerprint: request.fingerprint,
            tenant: request.tenant.clone(),
            user: request.user.clone(),
            granted_at: self.now,
            granted_unix_ms: self.unix_ms,
            ttl: request.ttl,
            walltime: request.walltime,
            notice_ms: self.settings.notice.as_millis() as u64,
            details: details.into(),
        });
        allocation.check_size()?;
        if !dry_run {
            self.emit(Change::Allocation(AllocationChange::Granted, allocation.clone()));
            // That node may be an ephemeral one whose other holders have been told to stop.
            if let Some(id) = lost {
                self.silence.look_again(id, self.now);
            }
        }
        Ok(allocation)
    }

    fn earlier_grant(
        &self,
        request: &ResourceRequest,
        digest: Option<KeyDigest>,
    ) -> Result<Option<AllocationId>, Error> {
        let Some(digest) = digest else { return Ok(None) };
        let Some(used) = self.keys.get(digest) else {
            let is_recent = self.keys.is_recent(digest);
            return if is_recent { Err(Error::KeyUsed(request.key.clone())) } else { Ok(None) };
        };
        let live = self.allocations.get(used.number).map(|allocation| allocation.id);
        let (key, id) = (request.key.clone(), self.id_of(used.number).unwrap_or_default());
        if used.fingerprint != request.fingerprint {
            return Err(Error::KeyConflict { key, id });
        }
        live.map(Some).ok_or(Error::AlreadyEnded { key, id })
    }
}
