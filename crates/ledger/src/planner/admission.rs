//! Whether a request may start now: within its tenant's quota, where there is room, and delaying nobody
//! who is ahead of it.

use std::borrow::Cow;
use std::sync::Arc;

use allotment_resources::{Amount, Need, ResourceAllocated, ResourceAvailable, ResourceRequest, Terms};

use super::companions::accompany;
use super::{Cluster, Planner, placement};
use crate::RejectionKind::{Never, NotNow};
use crate::records::NodeId;
use crate::schedule::{Misfit, QueuePosition};
use crate::{
    Ahead, Error, Excess, Holdings, OverQuota, Placements, Quota, Rejection, Resource, Rule, Waiting,
};

/// What a request can have. It is not taken yet.
pub(crate) struct Offer {
    pub placements: Placements,
    pub rules: Box<[Rule]>,
    pub borrowed: bool,
    /// In place of the request's, where a booking's end sets the walltime.
    pub terms: Option<Arc<Terms>>,
}

impl Offer {
    pub fn all_placements(&self) -> impl Iterator<Item = &ResourceAllocated> {
        self.placements.iter().chain(self.rules.iter().filter_map(|rule| rule.companion.as_deref()))
    }
}

/// Why it cannot start. Putting that in words costs more than finding it out.
pub(crate) enum Miss {
    Room,
    /// The same, for want of nodes alone. With the node at which the search goes on, if it met its limit.
    Searched(Option<NodeId>),
    /// With what it would take, where the request alone does not tell.
    Quota(Vec<Excess>, Option<Box<Holdings>>),
    Behind(Ahead),
    /// One that is rare, and so is put in words at once.
    Explained(Box<Rejection>),
    /// It depends on reservations that have yet to be made. Make them, and ask again.
    Unplanned,
}

impl Planner<'_> {
    pub fn admit(
        &self,
        request: &ResourceRequest,
        place: QueuePosition,
        may_borrow: bool,
    ) -> Result<Result<Offer, Miss>, Error> {
        if self.allocations.len() as u64 >= self.settings.max_allocations {
            return Err(Error::TooManyAllocations(self.settings.max_allocations));
        }
        self.tenants.check_room_for(&request.tenant)?;
        request.holder.as_ref().map(|holder| self.nodes.known_to_caller(&holder.node)).transpose()?;
        let quota = self.tenants.quota(&request.tenant);
        // Also for one that waits, since the quota may have changed.
        let forbidden = quota.map(|quota| quota.forbids(request.priority, request.walltime));
        if let Some(forbidden) = forbidden.filter(|forbidden| !forbidden.is_empty()) {
            return Ok(Err(Miss::Quota(forbidden, None)));
        }
        if !request.booking.is_empty() {
            return self.admit_within_booking(request);
        }
        let Some(quota) = quota.filter(|quota| quota.has_limits()) else {
            return self.fit_in_turn(request, &request.need, place, request.priority);
        };
        let fitted = self.fit_in_quota(quota, request, place)?;
        if matches!(fitted, Err(Miss::Quota(..))) && may_borrow && self.can_borrow(request) {
            // Only what nobody waits for is idle.
            match self.fit_in_turn(request, &request.need, QueuePosition::Last, i32::MIN)? {
                Ok(offer) => return Ok(Ok(Offer { borrowed: true, ..offer })),
                Err(Miss::Unplanned) => return Ok(Err(Miss::Unplanned)),
                Err(_) => {}
            }
        }
        Ok(fitted)
    }

    pub(crate) fn can_borrow(&self, request: &ResourceRequest) -> bool {
        request.ttl.is_some()
            && request.booking.is_empty()
            && self.tenants.quota(&request.tenant).is_some_and(|quota| quota.lends())
    }

    fn fit_in_quota(
        &self,
        quota: &Quota,
        request: &ResourceRequest,
        place: QueuePosition,
    ) -> Result<Result<Offer, Miss>, Error> {
        let (tenant, priority, least) = (&request.tenant, request.priority, Holdings::least(request));
        if self.lacks_plans_of(tenant) {
            return Ok(Err(Miss::Unplanned));
        }
        let excesses = self.excesses(quota, request, place, &least);
        if !excesses.is_empty() {
            return Ok(Err(Miss::Quota(excesses, None)));
        }
        let cpu = Resource::Amount(Amount::Cpu);
        let need = quota.cpu_left(&self.own(request)).map_or(Cow::Borrowed(&request.need), |left| {
            let promised = self.promised(tenant, place, priority).map(|(_, it)| it.get(&cpu));
            let spare = promised.chain([least.get(&cpu)]).fold(left, u64::saturating_sub);
            request.need.with_more_cpu_at_most(spare)
        });
        let fitted = self.fit_in_turn(request, &need, place, priority)?;
        // A whole node and a card's shares are known only now, or from an earlier try.
        let takes = match &fitted {
            Ok(offer) => Some(Holdings::of_parts(offer.all_placements(), &request.pools)),
            Err(Miss::Unplanned) => None,
            Err(_) => self.schedule.takes(place).cloned().or_else(|| self.whole_node_beyond(quota, request)),
        };
        let Some(takes) = takes else { return Ok(fitted) };
        let excesses = self.excesses(quota, request, place, &takes);
        if excesses.is_empty() {
            return Ok(fitted);
        }
        Ok(Err(Miss::Quota(excesses, Some(Box::new(takes)))))
    }

    /// What a request for one whole node would take, if the quota is too small for every ready node
    /// that could serve it.
    fn whole_node_beyond(&self, quota: &Quota, request: &ResourceRequest) -> Option<Holdings> {
        if !request.rules.is_empty()
            || request.need.demands().count() != 1
            || !request.need.demands().all(|(demand, count)| demand.exclusive && count == 1)
        {
            return None;
        }
        let mut beyond = None;
        placement::each_possible_node(&self.cluster(), request, |id| {
            let whole = ResourceAvailable::new(self.nodes[id].record.capacity.clone()).all();
            let takes = Holdings::of_parts([&whole].into_iter(), &request.pools);
            beyond = Some(takes)
                .filter(|takes| !quota.excesses(&request.user, &Default::default(), takes).is_empty());
            beyond.is_some()
        });
        beyond
    }

    /// What counts against the quota: the tenant's holdings, and the user's.
    pub(super) fn own(&self, terms: &Terms) -> [Holdings; 2] {
        [self.tenants.own(&terms.tenant), self.tenants.own_of_user(&terms.tenant, &terms.user)]
    }

    pub(crate) fn excesses(
        &self,
        quota: &Quota,
        request: &ResourceRequest,
        place: QueuePosition,
        more: &Holdings,
    ) -> Vec<Excess> {
        let own = quota.excesses(&request.user, &self.own(request), more);
        if !own.is_empty() {
            return own;
        }
        self.kept(quota, request, place, request.priority, more).into_iter().collect()
    }

    /// What is left of a quota is kept for an earlier request that waits for it, which small ones would
    /// starve; and for one with a reservation, which it would lose by going over the quota.
    pub(crate) fn kept(
        &self,
        quota: &Quota,
        terms: &Terms,
        place: QueuePosition,
        priority: i32,
        more: &Holdings,
    ) -> Option<Excess> {
        let (tenant, is_of_user) =
            (&terms.tenant, |it: &Excess| matches!(it, Excess::Amount { user: Some(_), .. }));
        let kept_by = |by, short: Vec<Excess>| {
            short.into_iter().find_map(|excess| match excess {
                Excess::Amount { resource, .. } if more.get(&resource) > 0 => {
                    Some(Excess::Kept { resource, by })
                }
                _ => None,
            })
        };
        let mut ahead = self.schedule.line(tenant).take_while(|it| place.is_behind(it, priority));
        let for_quota = ahead.find_map(|Waiting { id, request, .. }| {
            let takes = self.schedule.takes(QueuePosition::Waiting(id.number()));
            let takes = takes.map_or_else(|| Cow::Owned(Holdings::least(request)), Cow::Borrowed);
            let mut short = quota.excesses(&request.user, &self.own(request), &takes);
            short.extend(quota.forbids(request.priority, request.walltime));
            // While a colleague's own limit holds its request back, nothing is kept for it.
            let is_moot = |it: &Excess| it.is_final() || (is_of_user(it) && request.user != terms.user);
            kept_by(*id, Some(short).filter(|short| !short.iter().any(is_moot))?)
        });
        let mut own = self.own(terms);
        for_quota.or_else(|| {
            self.promised(tenant, place, priority).find_map(|(waiting, takes)| {
                let owners = if waiting.request.user == terms.user { 2 } else { 1 };
                own[..owners].iter_mut().for_each(|own| own.add(takes));
                kept_by(waiting.id, quota.excesses(&terms.user, &own, more))
            })
        })
    }

    fn fit_in_turn(
        &self,
        request: &ResourceRequest,
        need: &Need,
        place: QueuePosition,
        priority: i32,
    ) -> Result<Result<Offer, Miss>, Error> {
        let mut cluster = self.cluster_for(request);
        let is_of_nodes =
            |cluster: &Cluster<'_>| request.rules.is_empty() && cluster.pools.have(&request.pools);
        if let Some(Misfit { gains, resume_at }) = self.schedule.misfit(place) {
            let is_of_use =
                |id: NodeId| need.demands().any(|(demand, _)| self.nodes[id].available.can_fulfill(demand));
            if resume_at.is_none()
                && self.schedule.gains.since(gains).is_some_and(|mut nodes| !nodes.any(is_of_use))
            {
                return Ok(Err(Miss::Searched(None)));
            }
            cluster.resume_at = resume_at;
        }
        let Some(offer) = self.fit(&cluster, request, need)? else {
            return Ok(Err(if is_of_nodes(&cluster) {
                Miss::Searched(cluster.stopped_at.get())
            } else {
                Miss::Room
            }));
        };
        if self.waitlist.is_empty() {
            return Ok(Ok(offer));
        }
        if let Some(ahead) = self.strictly_ahead(place, priority) {
            return Ok(Err(Miss::Behind(ahead)));
        }
        if self.lacks_plans_before(place, priority) {
            return Ok(Err(Miss::Unplanned));
        }
        let claim = self.claim_from(self.now, request, priority);
        let binding = || self.binding(place, claim).filter(|plan| !self.awaits_outer(plan, request));
        let Some(plan) = binding().find(|plan| plan.concerns(offer.all_placements(), &request.pools)) else {
            return Ok(Ok(offer));
        };
        cluster.withhold(&binding().collect::<Vec<_>>());
        Ok(self.fit(&cluster, request, need)?.ok_or(Miss::Behind(self.ahead(plan, request))))
    }

    /// Whether `takes` would be within the request's quota once so much is `freed` of the tenant's and the user's holdings.
    pub(super) fn is_within_quota(
        &self,
        request: &ResourceRequest,
        takes: &Holdings,
        freed: &[Holdings; 2],
    ) -> bool {
        let mut own = self.own(request);
        own.iter_mut().zip(freed).for_each(|(own, freed)| own.subtract(freed));
        self.tenants
            .quota(&request.tenant)
            .is_none_or(|quota| quota.excesses(&request.user, &own, takes).is_empty())
    }

    /// Whether preempting its tenant's own work might take a request within its quota.
    pub fn may_preempt_for_quota(&self, request: &ResourceRequest, excesses: &[Excess]) -> bool {
        excesses.iter().all(|excess| matches!(excess, Excess::Amount { .. }) && !excess.is_final())
            && self.waitlist.has_own_below(&request.tenant, request.priority)
            // Borrowing what is idle costs nobody anything.
            && !(self.can_borrow(request) && self.place(&self.cluster(), &request.need, &request.pools).is_some())
    }

    /// Whether its rejection would be for now. That is far quicker to know than the rejection.
    pub fn surely_may_wait(&self, request: &ResourceRequest, miss: &Miss) -> bool {
        match miss {
            Miss::Behind(_) => true,
            Miss::Room | Miss::Searched(_) => request.rules.is_empty() && self.could_fit(request),
            Miss::Quota(..) | Miss::Explained(_) | Miss::Unplanned => false,
        }
    }

    /// In what is free, with `need` in place of the request's own.
    pub(crate) fn fit(
        &self,
        cluster: &Cluster<'_>,
        request: &ResourceRequest,
        need: &Need,
    ) -> Result<Option<Offer>, Error> {
        let mut rules =
            if request.rules.is_empty() { Box::default() } else { self.start_rules(&request.rules)? };
        let mut placements = self.place(cluster, need, &request.pools);
        if !rules.is_empty() {
            placements = placements.and_then(|alone| accompany(cluster, need, Ok(alone), &mut rules).ok());
        }
        Ok(placements.map(|placements| Offer { placements, rules, borrowed: false, terms: None }))
    }

    pub(crate) fn explain_miss(&self, request: &ResourceRequest, miss: Miss) -> Box<Rejection> {
        let of_room = || match self.start_rules(&request.rules) {
            Ok(mut rules) if !rules.is_empty() => accompany(
                &self.cluster(),
                &request.need,
                self.meet(&request.need, &request.pools),
                &mut rules,
            )
            .err(),
            _ => Some(Box::new(self.explain(&request.need, &request.pools))),
        };
        match miss {
            Miss::Room | Miss::Searched(_) | Miss::Unplanned => {
                let of_bookings =
                    self.explain_bookings(request).or_else(|| self.kept_out_by_booking(request));
                of_bookings.or_else(of_room).unwrap_or_else(|| self.not_now())
            }
            Miss::Explained(rejection) => rejection,
            Miss::Behind(ahead) => self.behind(ahead),
            Miss::Quota(excesses, _) => {
                let of_quota = self.over_quota(request, excesses);
                // It should not be told to wait for its quota, if no node could serve it then.
                of_room()
                    .filter(|of_room| of_room.kind == Never && of_quota.kind == NotNow)
                    .unwrap_or(of_quota)
            }
        }
    }

    pub(crate) fn over_quota(&self, request: &ResourceRequest, excesses: Vec<Excess>) -> Box<Rejection> {
        let lends = self.tenants.quota(&request.tenant).is_some_and(|quota| quota.lends())
            && excesses.iter().all(|excess| matches!(excess, Excess::Amount { .. } | Excess::Kept { .. }));
        let lends = lends && request.booking.is_empty();
        let is_final = excesses.iter().any(Excess::is_final) && !(lends && request.ttl.is_some());
        let quota = OverQuota {
            tenant: request.tenant.clone(),
            excesses,
            could_borrow: lends && request.ttl.is_none(),
        };
        Box::new(Rejection {
            quota: Some(quota),
            ..Rejection::new(if is_final { Never } else { NotNow }, self.nodes.len())
        })
    }

    pub(crate) fn behind(&self, ahead: Ahead) -> Box<Rejection> {
        Box::new(Rejection { behind: Some(ahead), ..*self.not_now() })
    }

    pub(crate) fn not_now(&self) -> Box<Rejection> {
        Box::new(Rejection::new(NotNow, self.nodes.len()))
    }
}
