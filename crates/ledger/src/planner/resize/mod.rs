//! Releases a part of an allocation, or grows it.

mod growth;
mod target;
mod turn;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use allotment_resources::text::format_size;
use allotment_resources::{Amount, Amounts, Count, GpuMillis, Name, NameMap, Need, ResourceAllocated};

use super::{Cluster, Planner};
use crate::RejectionKind::NotNow;
use crate::{AlertKind, Allocation, AllocationId, Decision, Error, LastResize};
use growth::grow;
use target::Target;

/// What an allocation is to become.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Resize {
    /// The revision that the caller saw.
    pub revision: u64,
    /// Tells a retry from another change of the same revision.
    pub fingerprint: u64,
    /// Empty if `add` needs nodes.
    pub placements: Vec<PlacementChange>,
    /// The counts to hold afterwards, which may be zero.
    pub pools: NameMap<Count>,
    pub add: Need,
    /// In all, counted from the grant.
    pub walltime: Option<Duration>,
    /// What its work uses on the nodes that confine it, and would be killed for if it had less.
    pub memory_in_use: Vec<(Name, u64)>,
}

/// The amounts to hold afterwards on one node. What is left out stays, or scales with `processes`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PlacementChange {
    /// Empty for any.
    pub node: Name,
    pub part: Option<u32>,
    pub release: bool,
    /// Not zero.
    pub processes: Option<u32>,
    pub amounts: Amounts<Option<u64>>,
    /// Whole cards, or less than one.
    pub gpu: Option<GpuMillis>,
    pub release_gpus: Vec<Name>,
    pub resources: NameMap<Count>,
}

impl Planner<'_> {
    /// What it grants is the allocation as it would be after the change. The reservations must be up to date.
    pub fn resize(&self, id: AllocationId, resize: &Resize) -> Result<Decision, Error> {
        let old = self.state.allocation(id).ok_or_else(|| Error::UnknownAllocation(id.to_string().into()))?;
        let last = old.details.last_resize.as_ref().map(|last| (last.revision - 1, last.fingerprint));
        if last == Some((resize.revision, resize.fingerprint)) {
            return Ok(Decision::Repeated(old, self.standing(id)));
        }
        if old.revision() != resize.revision {
            return Err(Error::StaleRevision { id, revision: old.revision() });
        }
        let (targets, removed) = self.targets(&old, &resize.placements)?;
        let more_pools = excess(&resize.pools, &old.details.pools);
        let grows = targets.iter().any(|target| target.grows(&old.placements[target.at]));
        let grows = grows || !more_pools.is_empty() || resize.add != Need::NoNode;
        if old.job != 0 && (!removed.is_empty() || resize.add != Need::NoNode) {
            return Err(unfit(
                "placements",
                "of a job's allocation cannot come or go; change their amounts, or cancel the job",
            ));
        }
        let walltime = resize.walltime.or(old.walltime);
        if old.details.revoked.is_some() && (grows || walltime != old.walltime) {
            return Err(Error::Revoked(id));
        }
        if let Some(rejection) =
            resize.walltime.map(|walltime| self.check_extension(&old, walltime)).transpose()?.flatten()
        {
            return Ok(Decision::Rejected(rejection));
        }
        let pools = overlay(&old.details.pools, &resize.pools);
        let window = self.window_of(&old).filter(|_| grows);
        let own = window.and_then(|window| window.within);
        let add =
            own.map_or(Cow::Borrowed(&resize.add), |own| Cow::Owned(self.need_within(own, &resize.add)));
        let fit = |cluster: &Cluster<'_>| {
            grow(cluster, &old, &targets, &removed, NotNow).ok().zip(self.place(cluster, &add, &more_pools))
        };
        let cluster =
            window.map_or_else(|| self.cluster(), |window| self.cluster().within(window, &more_pools));
        let Some(mut fitted) = fit(&cluster) else {
            if let Some((grown, added)) = window.and_then(|_| fit(&self.cluster())) {
                let placements = grown.iter().chain(&added);
                return Ok(Decision::Rejected(match own {
                    Some(own) => self.full(own),
                    None => self.kept_for_booking(placements, &more_pools, None),
                }));
            }
            let short_node = |kind| grow(&self.cluster(), &old, &targets, &removed, kind).err();
            return Ok(Decision::Rejected(Box::new(self.explain_growth(&old, resize, short_node))));
        };
        let extended = old.with_terms(|terms| terms.walltime = walltime);
        if grows && !self.waitlist.is_empty() && own.is_none_or(|own| own.placements.is_empty()) {
            match self.grow_in_turn(&extended, cluster, fit) {
                Ok(in_turn) => fitted = in_turn,
                Err(rejection) => return Ok(Decision::Rejected(rejection)),
            }
        }
        let (mut placements, added) = fitted;
        let part = old.placements.last().map_or(0, |last| last.part + 1);
        placements.extend(added.into_iter().map(|placement| ResourceAllocated { part, ..placement }));
        if pools.is_empty() && placements.iter().all(ResourceAllocated::is_nothing) {
            return Err(unfit("placements", "would leave nothing; release the allocation instead"));
        }
        resize.memory_in_use.iter().try_for_each(|it| check_memory(&old.placements, &placements, it))?;
        if *placements == *old.placements && pools == old.details.pools && walltime == old.walltime {
            return Ok(Decision::Granted(old));
        }
        let alerts = old.details.alerts.iter().filter(|alert| {
            let of_holder =
                alert.gpu.is_empty() && old.holder.as_ref().is_some_and(|holder| holder.node == alert.node);
            of_holder
                || alert.kind == AlertKind::Idle
                || placements.iter().chain(old.companions()).any(|placement| alert.concerns(placement))
        });
        let last_resize = LastResize {
            revision: old.revision() + 1,
            fingerprint: resize.fingerprint,
            vacated: removed.iter().map(|&at| old.placements[at].node.clone()).collect(),
        };
        let changed = extended.with(|details| {
            (details.alerts, details.pools) = (alerts.cloned().collect(), pools);
            details.last_resize = Some(Box::new(last_resize));
        });
        let new = Arc::new(Allocation { placements: placements.into(), ..changed });
        if let Some(rejection) = self.growth_over_quota(&old, &new) {
            return Ok(Decision::Rejected(rejection));
        }
        if let Some(rejection) = self.resize_beside_bookings(&old, &new) {
            return Ok(Decision::Rejected(rejection));
        }
        if walltime != old.walltime
            && self.booking_of(&old).is_none()
            && let Some(ahead) = self.delayed_by_extension(&old, &new)
        {
            return Ok(Decision::Rejected(self.behind(ahead)));
        }
        new.check_size()?;
        Ok(Decision::Granted(new))
    }

    /// With the positions of the placements that go.
    fn targets(
        &self,
        old: &Allocation,
        changes: &[PlacementChange],
    ) -> Result<(Vec<Target>, Vec<usize>), Error> {
        let (mut targets, mut removed, mut named) =
            (Vec::new(), Vec::new(), vec![false; old.placements.len()]);
        for (number, change) in changes.iter().enumerate() {
            let unfit =
                |field: &str, problem: String| unfit(&format!("placements[{number}].{field}"), &problem);
            let mut matches = old.placements.iter().enumerate().filter(|(_, placement)| {
                (change.node.is_empty() || change.node == placement.node)
                    && change.part.is_none_or(|part| part == placement.part)
            });
            let (at, placement) = match (matches.next(), matches.next()) {
                (Some((at, _)), None) if named[at] => {
                    return Err(unfit("node", "names a placement twice".into()));
                }
                (Some(only), None) => only,
                (None, _) => return Err(unfit("node", format!("matches no placement of {}", old.id))),
                _ => {
                    return Err(unfit(
                        "node",
                        format!("matches several placements of {}; name the node and the part", old.id),
                    ));
                }
            };
            named[at] = true;
            if change.release {
                removed.push(at);
                continue;
            }
            let node = self.nodes.known_to_caller(&placement.node)?;
            let target = Target::new(at, node, placement, change, &self.nodes[node].available);
            targets.push(target.map_err(|(field, problem)| unfit(field, problem.to_owned()))?);
        }
        removed.sort_unstable();
        Ok((targets, removed))
    }
}

/// `old`, with the counts that `new` names, and without zeros.
fn overlay(old: &NameMap<Count>, new: &NameMap<Count>) -> NameMap<Count> {
    let all = new.iter().chain(old.iter().filter(|(name, _)| new.get(name).is_none()));
    all.filter(|(_, count)| count.0 > 0).map(|(name, &count)| (name.clone(), count)).collect()
}

/// By how much `new` exceeds `old`, where it does.
fn excess(new: &NameMap<Count>, old: &NameMap<Count>) -> NameMap<Count> {
    let more = new.iter().map(|(name, count)| {
        (name.clone(), Count(count.0.saturating_sub(old.get(name).map_or(0, |old| old.0))))
    });
    more.filter(|(_, count)| count.0 > 0).collect()
}

fn unfit(field: &str, problem: &str) -> Error {
    Error::Unfit { field: field.to_owned(), problem: problem.to_owned() }
}

fn check_memory(
    old: &[ResourceAllocated],
    new: &[ResourceAllocated],
    (node, used): &(Name, u64),
) -> Result<(), Error> {
    let memory = |placements: &[ResourceAllocated]| {
        placements
            .iter()
            .filter(|it| it.node == *node)
            .map(|it| it.amounts[Amount::Memory])
            .reduce(u64::saturating_add)
    };
    let left = memory(new).unwrap_or(0);
    if memory(new) == memory(old) || left >= *used {
        return Ok(());
    }
    let (left, used) = (format_size(left), format_size(*used));
    Err(unfit(
        "placements",
        &format!(
            "would leave {left} of memory on {node}, where the work uses {used}; have it use less first"
        ),
    ))
}
