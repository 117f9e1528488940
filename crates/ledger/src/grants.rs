//! Granting requests, and ending or revoking the grants.

use std::sync::Arc;

use allotment_resources::{Name, ResourceRequest};

use crate::{
    Alert, AlertKind, Allocation, AllocationChange, AllocationId, Change, EndReason, Error, Extra, KeyDigest,
    Ledger, NodeState, Rejection, Renewal,
};

/// The answer to a request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Decision {
    Granted(Arc<Allocation>),
    /// The call was made before, so this is its earlier result, with how the allocation stands now.
    Repeated(Arc<Allocation>, Renewal),
    Rejected(Box<Rejection>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Released {
    Now,
    Already,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Revocation {
    /// It holds its resources until it ends.
    Revoked(Arc<Allocation>),
    Ended(Released),
}

impl Ledger {
    /// Grants all of `request` or none. A dry run changes nothing, and its grant has the number 0.
    pub fn request(&mut self, request: &ResourceRequest, dry_run: bool) -> Result<Decision, Error> {
        let digest = (!request.key.is_empty()).then(|| KeyDigest::new(&request.tenant, &request.key));
        if let Some(id) = self.earlier_grant(request, digest)? {
            // The holder counts its lease from this call, as it cannot tell which try was granted.
            let renewal = if dry_run { self.standing(id) } else { self.renew(id, None) };
            return Ok(Decision::Repeated(self.allocations[id.number].clone(), renewal));
        }
        if self.allocations.len() as u64 >= self.settings.max_allocations {
            return Err(Error::TooManyAllocations(self.settings.max_allocations));
        }
        let holder_node = request.holder.as_ref().map(|holder| self.known_node(&holder.node)).transpose()?;
        let (mut met, mut rules) = (self.meet(&request.need, &request.pools), Box::default());
        if !request.rules.is_empty() {
            rules = self.start_rules(&request.rules)?;
            met = self.accompany(&request.need, met, &mut rules);
        }
        if !dry_run {
            self.learn(&request.need, &met);
        }
        let mut placements = match met {
            Ok(placements) => placements,
            Err(rejection) => return Ok(Decision::Rejected(rejection)),
        };
        placements.shrink_to_fit();
        // Placements go only to ready nodes, but a holder's node may be lost.
        let lost = holder_node.filter(|&id| self.nodes[id].record.state == NodeState::Lost);
        let alert = |id| Alert {
            node: self.nodes[id].record.name().clone(),
            kind: AlertKind::NodeLost,
            gpu: Name::default(),
        };
        let extra = Extra {
            pools: request.pools.clone(),
            tags: request.tags.clone(),
            priority: request.priority,
            alerts: lost.map_or_else(Box::default, |id| [alert(id)].into()),
            holder: request.holder.clone(),
            rules,
            ..Extra::default()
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
            extra: extra.into(),
        });
        allocation.check_size()?;
        if !dry_run {
            self.emit(Change::Allocation(AllocationChange::Granted, allocation.clone()));
            // That node may be an ephemeral one whose other holders have been told to stop.
            if let Some(id) = lost {
                self.silence.look_again(id, self.now);
            }
        }
        Ok(Decision::Granted(allocation))
    }

    fn earlier_grant(
        &self,
        request: &ResourceRequest,
        digest: Option<KeyDigest>,
    ) -> Result<Option<AllocationId>, Error> {
        let Some(used) = digest.and_then(|digest| self.keys.get(digest)) else { return Ok(None) };
        let live = self.allocations.get(used.number).map(|allocation| allocation.id);
        let (key, id) = (request.key.clone(), self.id_of(used.number).unwrap_or_default());
        if used.fingerprint != request.fingerprint {
            return Err(Error::KeyConflict { key, id });
        }
        live.map(Some).ok_or(Error::AlreadyEnded { key, id })
    }

    /// Adds an allocation back.
    pub fn release(&mut self, id: AllocationId) -> Result<Released, Error> {
        self.end_by_id(id, EndReason::Released)
    }

    /// Adds back an allocation whose processes an agent saw end, if it `speaks_for` their node.
    pub fn processes_ended(&mut self, id: AllocationId, speaks_for: impl Fn(&Name) -> bool) {
        let held = self
            .allocation(id)
            .filter(|live| live.extra.holder.as_ref().is_some_and(|holder| speaks_for(&holder.node)));
        if let Some(allocation) = held.cloned() {
            self.end(allocation, EndReason::ProcessesEnded);
        }
    }

    /// Tells the holder to stop and refuses its renewals or, with `force`, ends the allocation now.
    pub fn revoke(&mut self, id: AllocationId, reason: &Name, force: bool) -> Result<Revocation, Error> {
        if force || self.allocation(id).is_none() {
            return self.end_by_id(id, EndReason::Forced).map(Revocation::Ended);
        }
        self.mark_revoked(id.number, reason);
        Ok(Revocation::Revoked(self.allocations[id.number].clone()))
    }

    pub(crate) fn mark_revoked(&mut self, number: u64, reason: &Name) {
        let live = &self.allocations[number];
        if live.extra.revoked.is_none() {
            let revoked = live.with(|extra| extra.revoked = Some(reason.clone()));
            self.emit(Change::Allocation(AllocationChange::Revoked, Arc::new(revoked)));
        }
    }

    fn end_by_id(&mut self, id: AllocationId, reason: EndReason) -> Result<Released, Error> {
        if let Some(allocation) = self.allocation(id).cloned() {
            self.end(allocation, reason);
            Ok(Released::Now)
        } else if self.id_of(id.number) == Some(id) {
            Ok(Released::Already)
        } else {
            Err(Error::UnknownAllocation(id.to_string().into()))
        }
    }

    pub(crate) fn end(&mut self, allocation: Arc<Allocation>, reason: EndReason) {
        self.emit(Change::Allocation(AllocationChange::Ended(reason), allocation.clone()));
        // A departed node is lost, and so every allocation on it has an alert.
        for alert in &allocation.extra.alerts {
            self.remove_if_departed(&alert.node);
        }
    }
}
