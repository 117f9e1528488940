//! Whether a request may start now: within its tenant's quota, where there is room, and delaying nobody
//! who is ahead of it.

use std::borrow::Cow;

use allotment_resources::{Need, ResourceAllocated, ResourceRequest};

use crate::RejectionKind::{Never, NotNow};
use crate::tenants::Tally;
use crate::{Ahead, Error, Excess, Ledger, OverQuota, Placements, Quota, Rejection, Rule, Waiting};

/// Where a request stands among those of its priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Last,
    Waiting(u64),
}

impl Place {
    /// For one of those that are not after it in the order.
    pub fn is_behind(self, waiting: &Waiting, priority: i32) -> bool {
        self != Self::Waiting(waiting.id.number()) && waiting.request.priority >= priority
    }
}

/// What a request can have. It is not taken yet.
pub(crate) struct Offer {
    pub placements: Placements,
    pub rules: Box<[Rule]>,
    pub borrowed: bool,
}

impl Offer {
    pub fn all_placements(&self) -> impl Iterator<Item = &ResourceAllocated> {
        self.placements.iter().chain(self.rules.iter().filter_map(|rule| rule.companion.as_deref()))
    }
}

/// Why it cannot start. Putting that in words costs more than finding it out.
pub(crate) enum Miss {
    Room,
    Quota(Vec<Excess>),
    Behind(Ahead),
}

impl Ledger {
    /// It takes nothing.
    pub(crate) fn admit_request(
        &mut self,
        request: &ResourceRequest,
        place: Place,
        may_borrow: bool,
    ) -> Result<Result<Offer, Miss>, Error> {
        if self.allocations.len() as u64 >= self.settings.max_allocations {
            return Err(Error::TooManyAllocations(self.settings.max_allocations));
        }
        self.tenants.check_room_for(&request.tenant)?;
        request.holder.as_ref().map(|holder| self.known_node(&holder.node)).transpose()?;
        let Some(quota) =
            self.tenants.quota(&request.tenant).filter(|quota| !quota.limits.is_empty()).cloned()
        else {
            return self.fit_in_turn(request, &request.need, place, request.priority);
        };
        let mut excesses = self.excesses(&quota, request, place, &Tally::least(request));
        if excesses.is_empty() {
            let left = quota.cpu_left(self.tenants.account(&request.tenant));
            let need = left.map_or(Cow::Borrowed(&request.need), |left| request.need.with_cpu_at_most(left));
            let offer = match self.fit_in_turn(request, &need, place, request.priority)? {
                Ok(offer) => offer,
                miss => return Ok(miss),
            };
            // A whole node, a card's shares and a companion are known only now.
            excesses = self.excesses(
                &quota,
                request,
                place,
                &Tally::of_parts(offer.all_placements(), &request.pools),
            );
            if excesses.is_empty() {
                return Ok(Ok(offer));
            }
        }
        if may_borrow && self.can_borrow(request) {
            // Only what nobody waits for is idle.
            if let Ok(offer) = self.fit_in_turn(request, &request.need, Place::Last, i32::MIN)? {
                return Ok(Ok(Offer { borrowed: true, ..offer }));
            }
        }
        Ok(Err(Miss::Quota(excesses)))
    }

    pub(crate) fn can_borrow(&self, request: &ResourceRequest) -> bool {
        request.ttl.is_some() && self.tenants.quota(&request.tenant).is_some_and(|quota| quota.lends())
    }

    /// Also where an earlier request of the tenant waits for the quota, or small ones would starve it.
    fn excesses(&self, quota: &Quota, request: &ResourceRequest, place: Place, more: &Tally) -> Vec<Excess> {
        let account = self.tenants.account(&request.tenant);
        let own = quota.excesses(account, more);
        if !own.is_empty() {
            return own;
        }
        let line = self.queue.line(&request.tenant);
        let mut ahead = line.take_while(|it| {
            place != Place::Waiting(it.id.number()) && it.request.priority >= request.priority
        });
        let kept = ahead.find_map(|waiting| {
            let short = quota.excesses(account, &Tally::least(&waiting.request));
            short.iter().take_while(|_| !short.iter().any(Excess::is_final)).find_map(|excess| match excess {
                Excess::Amount { resource, .. } if more.get(resource) > 0 => {
                    Some(Excess::Kept { resource: resource.clone(), by: waiting.id })
                }
                _ => None,
            })
        });
        kept.into_iter().collect()
    }

    fn fit_in_turn(
        &mut self,
        request: &ResourceRequest,
        need: &Need,
        place: Place,
        priority: i32,
    ) -> Result<Result<Offer, Miss>, Error> {
        let Some(offer) = self.fit(request, need)? else { return Ok(Err(Miss::Room)) };
        if self.queue.is_empty() {
            return Ok(Ok(offer));
        }
        if let Some(ahead) = self.strictly_ahead(place, priority) {
            return Ok(Err(Miss::Behind(ahead)));
        }
        let binding = self.binding(
            place,
            priority,
            request.walltime.map(|walltime| self.now + walltime + self.settings.notice),
        );
        let Some(&(ahead, _)) =
            binding.iter().find(|(_, withheld)| withheld.concerns(offer.all_placements(), &request.pools))
        else {
            return Ok(Ok(offer));
        };
        let offer = self.withholding(binding.iter().map(|(_, withheld)| &**withheld), |ledger| {
            ledger.fit(request, need)
        })?;
        Ok(offer.ok_or(Miss::Behind(ahead)))
    }

    /// In what is free, with `need` in place of the request's own.
    pub(crate) fn fit(&self, request: &ResourceRequest, need: &Need) -> Result<Option<Offer>, Error> {
        let mut rules =
            if request.rules.is_empty() { Box::default() } else { self.start_rules(&request.rules)? };
        let mut placements =
            self.pools.shortfalls(&request.pools, NotNow).is_empty().then(|| self.place(need)).flatten();
        if !rules.is_empty() {
            placements = placements.and_then(|alone| self.accompany(need, Ok(alone), &mut rules).ok());
        }
        Ok(placements.map(|placements| Offer { placements, rules, borrowed: false }))
    }

    /// `None` if it could start.
    pub(crate) fn why_not(&mut self, request: &ResourceRequest, place: Place) -> Option<Box<Rejection>> {
        let miss = self.admit_request(request, place, true).unwrap_or(Err(Miss::Room)).err()?;
        Some(self.explain_miss(request, miss))
    }

    pub(crate) fn explain_miss(&self, request: &ResourceRequest, miss: Miss) -> Box<Rejection> {
        let of_room = || match self.start_rules(&request.rules) {
            Ok(mut rules) if !rules.is_empty() => {
                self.accompany(&request.need, self.meet(&request.need, &request.pools), &mut rules).err()
            }
            _ => Some(Box::new(self.explain(&request.need, &request.pools))),
        };
        match miss {
            Miss::Room => of_room().unwrap_or_else(|| self.not_now()),
            Miss::Behind(ahead) => self.behind(ahead),
            Miss::Quota(excesses) => {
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
