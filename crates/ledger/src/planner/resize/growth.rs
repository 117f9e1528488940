//! Fits what a resize takes into what its nodes have left, or says why it cannot.

use allotment_resources::{Name, NameMap, ResourceAllocated, ResourceAvailable};
use foldhash::HashMap;

use super::{Resize, Target, excess};
use crate::RejectionKind::{self, Never, NotNow};
use crate::planner::{Cluster, Planner, placement};
use crate::{Allocation, Constraint, NearMiss, Rejection, Shortfall};

impl Planner<'_> {
    /// What can never fit or, if there is nothing of the kind, what does not fit now.
    pub(super) fn explain_growth(
        &self,
        old: &Allocation,
        resize: &Resize,
        short_node: impl Fn(RejectionKind) -> Option<Box<Rejection>>,
    ) -> Rejection {
        let more_pools = excess(&resize.pools, &old.details.pools);
        // The total can exceed a pool, though the difference alone would not.
        let mut never_pools = self.pools.shortfalls(&resize.pools, Never);
        never_pools.retain(|short| more_pools.get(&short.of).is_some());
        let added = self.meet(&resize.add, &NameMap::default()).err();
        let is_never = !never_pools.is_empty()
            || short_node(Never).is_some()
            || added.as_ref().is_some_and(|added| added.kind == Never);
        let (kind, pools) = if is_never {
            (Never, never_pools)
        } else {
            (NotNow, self.pools.shortfalls(&more_pools, NotNow))
        };
        let of_nodes = added.filter(|added| added.kind == kind).or_else(|| short_node(kind));
        Rejection { pools, ..of_nodes.map_or_else(|| Rejection::new(kind, self.nodes.len()), |it| *it) }
    }
}

/// All of the placements afterwards. What the change releases counts towards what it takes.
/// For `Never`, the nodes are ready and undrained, and hold nothing but this allocation.
pub(super) fn grow(
    cluster: &Cluster<'_>,
    old: &Allocation,
    targets: &[Target],
    removed: &[usize],
    kind: RejectionKind,
) -> Result<Vec<ResourceAllocated>, Box<Rejection>> {
    let start = |Target { node, .. }: &Target| {
        let node = &cluster[*node];
        let mut available = node.offer(kind).into_owned();
        if kind == Never {
            let here = old.companions().filter(|companion| companion.node == *node.record.name());
            here.for_each(|companion| available.restore(companion));
        }
        (node.record.name(), available)
    };
    let growing = || targets.iter().filter(|target| target.grows(&old.placements[target.at]));
    let mut left: HashMap<&Name, ResourceAvailable> = growing().map(start).collect();
    let mut placements: Vec<_> = old.placements.iter().cloned().map(Some).collect();
    removed.iter().for_each(|&at| placements[at] = None);
    targets.iter().for_each(|target| placements[target.at] = Some(target.kept(&old.placements[target.at])));
    for (was, kept) in old.placements.iter().zip(&placements) {
        let Some(left) = left.get_mut(&was.node) else { continue };
        // That fails only where a booking has the whole node.
        if kind == NotNow && left.add_back(was).is_err() {
            return Err(Box::new(Rejection::new(kind, cluster.len())));
        }
        kept.iter().for_each(|kept| left.restore(kept));
    }
    for target in growing() {
        let was = &old.placements[target.at];
        let left = left.get_mut(&was.node).expect("each target has an entry");
        placements[target.at] = Some(grow_on(cluster, left, was, target, kind)?);
    }
    Ok(placements.into_iter().flatten().collect())
}

fn grow_on(
    cluster: &Cluster<'_>,
    left: &mut ResourceAvailable,
    old: &ResourceAllocated,
    target: &Target,
    kind: RejectionKind,
) -> Result<ResourceAllocated, Box<Rejection>> {
    let (kept, more) = (target.kept(old), target.more(old));
    let mut shortfalls = placement::shortfalls(cluster, target.node, &more, kind, left);
    let mut intrusions = Vec::new();
    if let Some(gpu) = more.gpu.as_ref().filter(|_| shortfalls.iter().any(is_of_cards)) {
        placement::note_intrusions(&mut intrusions, &old.node, left.withheld(gpu));
    }
    if let ([part], [was]) = (&*target.placement.gpus, &*kept.gpus) {
        let (need, offered) = (part.millis.0 - was.millis.0, left.growth_on_card(&part.id).0);
        if offered < need {
            shortfalls.push(Shortfall { of: Constraint::GpuMillis, need, offered });
            placement::note_intrusions(&mut intrusions, &old.node, left.capacity().gpu(&part.id).into_iter());
        }
    }
    let Some(added) = left.minimum(&more).filter(|_| shortfalls.is_empty()) else {
        let near_miss = Some(NearMiss { node: old.node.clone(), shortfalls });
        return Err(Box::new(Rejection { near_miss, intrusions, ..Rejection::new(kind, cluster.len()) }));
    };
    let gpus = target.placement.gpus.iter().chain(&added.gpus).cloned().collect();
    let grown = ResourceAllocated { gpus, ..target.placement.clone() };
    left.add_back(&kept).expect("it was restored");
    left.restore(&grown);
    Ok(grown)
}

/// A resize asks for whole cards or a fraction of one.
fn is_of_cards(shortfall: &Shortfall<Constraint>) -> bool {
    matches!(shortfall.of, Constraint::Gpus | Constraint::GpuMillis)
}
