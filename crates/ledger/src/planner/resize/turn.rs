//! Holds a resize to the tenant's quota and to the reservations of those who wait.

use std::time::Duration;

use allotment_resources::ResourceRequest;
use allotment_resources::text::format_duration;

use super::unfit;
use crate::planner::{Cluster, Planner};
use crate::schedule::QueuePosition;
use crate::{Allocation, Error, Excess, Holdings, Rejection};

impl Planner<'_> {
    /// Why the walltime may not become this long whoever waits, if it may not.
    pub(super) fn check_extension(
        &self,
        old: &Allocation,
        walltime: Duration,
    ) -> Result<Option<Box<Rejection>>, Error> {
        match old.walltime {
            None => {
                return Err(unfit(
                    "walltime_ms",
                    "is for an allocation that has a walltime, and this one has no end",
                ));
            }
            Some(had) if walltime == had => return Ok(None),
            Some(had) if walltime < had => {
                return Err(unfit(
                    "walltime_ms",
                    &format!(
                        "is less than the {} that it has; it counts from the grant",
                        format_duration(had)
                    ),
                ));
            }
            // Its holder has been told to stop.
            Some(_) if old.walltime_left(self.now) == Some(Duration::ZERO) => {
                return Err(unfit("walltime_ms", "comes too late, as the walltime is over"));
            }
            Some(_) => {}
        }
        let forbidden = self.tenants.quota(&old.tenant).map(|quota| quota.forbids(i32::MIN, Some(walltime)));
        Ok(forbidden
            .filter(|excesses| !excesses.is_empty())
            .map(|excesses| self.refuse_by_quota(old, excesses)))
    }

    /// Runs `fit` on what the reservations leave to the allocation.
    pub(super) fn grow_in_turn<T>(
        &self,
        allocation: &Allocation,
        mut cluster: Cluster<'_>,
        fit: impl FnOnce(&Cluster<'_>) -> Option<T>,
    ) -> Result<T, Box<Rejection>> {
        if let Some(ahead) = self.strictly_ahead(QueuePosition::Last, allocation.rank()) {
            return Err(self.behind(ahead));
        }
        let binding: Vec<_> = self.binding(QueuePosition::Last, self.claim_of(allocation)).collect();
        cluster.withhold(&binding);
        fit(&cluster).ok_or_else(|| {
            binding.first().map_or_else(|| self.not_now(), |plan| self.behind(self.ahead(plan, allocation)))
        })
    }

    pub(super) fn growth_over_quota(&self, old: &Allocation, new: &Allocation) -> Option<Box<Rejection>> {
        let quota =
            self.tenants.quota(&old.tenant).filter(|quota| !(old.details.borrowed && quota.lends()))?;
        let (mut others, had, wanted) = (self.own(old), Holdings::of(old), Holdings::of(new));
        if !old.details.borrowed {
            others.iter_mut().for_each(|own| own.subtract(&had));
        }
        let mut excesses = quota.excesses(&old.user, &others, &wanted);
        // Under a quota that has been lowered, it may keep or shrink what it has.
        excesses.retain(
            |excess| matches!(excess, Excess::Amount { resource, asked, .. } if *asked > had.get(resource)),
        );
        if excesses.is_empty() && !old.details.borrowed {
            let mut more = wanted;
            more.subtract(&had);

            excesses.extend(self.kept(quota, old, QueuePosition::Last, old.rank(), &more));
        }
        (!excesses.is_empty()).then(|| self.refuse_by_quota(old, excesses))
    }

    fn refuse_by_quota(&self, allocation: &Allocation, excesses: Vec<Excess>) -> Box<Rejection> {
        let mut rejection = self.over_quota(
            &ResourceRequest {
                terms: allocation.with_terms(|terms| terms.ttl = None).terms,
                ..Default::default()
            },
            excesses,
        );
        rejection.quota.iter_mut().for_each(|quota| quota.could_borrow = false);
        rejection
    }
}
