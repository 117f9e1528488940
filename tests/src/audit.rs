//! The whole ledger as a client sees it, and a check of its sums that shares no code with the broker.

use std::collections::BTreeMap;

use crate::Rpc;
use crate::pb::{self, EventType, event::Subject};

/// By name or id.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Picture {
    pub nodes: BTreeMap<String, pb::Node>,
    pub pools: BTreeMap<String, pb::Pool>,
    pub allocations: BTreeMap<String, pb::Allocation>,
    /// These three come from snapshots and events alone.
    pub waiting: BTreeMap<String, pb::WaitingRequest>,
    pub quotas: BTreeMap<String, pb::Tenant>,
    pub bookings: BTreeMap<String, pb::Booking>,
}

impl Rpc {
    pub async fn node_pages(&self, mut request: pb::ListNodesRequest) -> Vec<Vec<pb::Node>> {
        let mut pages = Vec::new();
        while pages.is_empty() || !request.page_token.is_empty() {
            let page = self.operator().list_nodes(request.clone()).await.unwrap().into_inner();
            request.page_token = page.next_page_token;
            pages.push(page.nodes);
        }
        pages
    }

    pub async fn allocation_pages(
        &self,
        mut request: pb::ListAllocationsRequest,
    ) -> Vec<Vec<pb::Allocation>> {
        let mut pages = Vec::new();
        while pages.is_empty() || !request.page_token.is_empty() {
            let page = self.operator().list_allocations(request.clone()).await.unwrap().into_inner();
            request.page_token = page.next_page_token;
            pages.push(page.allocations);
        }
        pages
    }

    /// Lists everything on a quiet broker, and checks that available = capacity − live grants.
    pub async fn audit(&self) -> Picture {
        let mut picture = Picture::default();
        picture.add(
            self.node_pages(Default::default()).await.concat(),
            self.operator().list_pools(pb::ListPoolsRequest::default()).await.unwrap().into_inner().pools,
            self.allocation_pages(Default::default()).await.concat(),
        );
        picture.nodes.values().for_each(|node| picture.check_node(node));
        for pool in picture.pools.values() {
            let granted = picture.allocations.values().filter_map(|held| held.pools.get(&pool.name)).sum();
            if pool.drained {
                assert_eq!(pool.available, 0, "available of the drained {}", pool.name);
            } else {
                check(&pool.name, pool.capacity, granted, pool.available, pool.deficit);
            }
        }
        picture
    }
}

#[track_caller]
fn check(what: &str, capacity: i64, granted: i64, available: i64, deficit: i64) {
    let left = capacity - granted;
    assert_eq!((available, deficit), (left.max(0), (-left).max(0)), "available and deficit of {what}");
}

impl Picture {
    pub fn from_snapshot(parts: &[pb::SnapshotPart]) -> Self {
        let mut picture = Self::default();
        for part in parts.iter().cloned() {
            picture.add(part.nodes, part.pools, part.allocations);
            picture.waiting.extend(part.waiting.into_iter().map(|request| (request.id.clone(), request)));
            picture.quotas.extend(part.quotas.into_iter().map(|tenant| (tenant.name.clone(), tenant)));
            picture.bookings.extend(part.bookings.into_iter().map(|booking| (booking.name.clone(), booking)));
        }
        picture
    }

    fn add(&mut self, nodes: Vec<pb::Node>, pools: Vec<pb::Pool>, allocations: Vec<pb::Allocation>) {
        self.nodes.extend(nodes.into_iter().map(|node| (node.name.clone(), node)));
        self.pools.extend(pools.into_iter().map(|pool| (pool.name.clone(), pool)));
        self.allocations.extend(allocations.into_iter().map(|held| (held.id.clone(), held)));
    }

    /// Does what the proto tells a watcher to do with an event.
    pub fn apply(&mut self, event: pb::Event) {
        match (event.r#type(), event.subject) {
            (EventType::NodeRemoved, Some(Subject::Node(node))) => {
                assert!(self.nodes.remove(&node.name).is_some())
            }
            (EventType::PoolRemoved, Some(Subject::Pool(pool))) => {
                assert!(self.pools.remove(&pool.name).is_some())
            }
            (EventType::Ended, Some(Subject::Allocation(held))) => {
                assert!(self.allocations.remove(&held.id).is_some())
            }
            (EventType::BookingEnded, Some(Subject::Booking(booking))) => {
                assert!(self.bookings.remove(&booking.name).is_some())
            }
            (_, Some(Subject::Booking(booking))) => _ = self.bookings.insert(booking.name.clone(), booking),
            (_, Some(Subject::Node(node))) => self.add(vec![node], vec![], vec![]),
            (_, Some(Subject::Pool(pool))) => self.add(vec![], vec![pool], vec![]),
            (_, Some(Subject::Allocation(held))) => {
                self.waiting.remove(&held.waiting_id);
                self.add(vec![], vec![], vec![held]);
            }
            (EventType::Dequeued, Some(Subject::Waiting(request))) => {
                assert!(self.waiting.remove(&request.id).is_some())
            }
            (EventType::QuotaRemoved, Some(Subject::Tenant(tenant))) => {
                assert!(self.quotas.remove(&tenant.name).is_some())
            }
            (_, Some(Subject::Waiting(request))) => _ = self.waiting.insert(request.id.clone(), request),
            (_, Some(Subject::Tenant(tenant))) => _ = self.quotas.insert(tenant.name.clone(), tenant),
            _ => {}
        }
    }

    /// Clears the fields that events leave out.
    pub fn without_sums(mut self) -> Self {
        for node in self.nodes.values_mut() {
            (node.available, node.deficit, node.allocations) = (None, None, 0);
        }
        for pool in self.pools.values_mut() {
            (pool.available, pool.deficit) = (0, 0);
        }
        self.bookings.values_mut().for_each(|booking| booking.used = false);
        self
    }

    fn check_node(&self, node: &pb::Node) {
        let placements = self.allocations.values().flat_map(|held| &held.placements);
        let here: Vec<_> = placements.filter(|placement| placement.node == node.name).collect();
        let is_here = |held: &&pb::Allocation| {
            held.placements.iter().any(|at| at.node == node.name)
                || held.holder.as_ref().is_some_and(|at| at.node == node.name)
        };
        let holders = self.allocations.values().filter(is_here).count();
        assert_eq!(node.allocations, holders as i64, "allocations on {}", node.name);

        let (capacity, available) = (node.capacity.as_ref().unwrap(), node.available.as_ref().unwrap());
        let deficit = node.deficit.clone().unwrap_or_default();
        macro_rules! check_amounts {
            ($($field:ident),*) => {$(
                let what = format!("{} on {}", stringify!($field), node.name);
                let granted = here.iter().map(|placement| placement.$field).sum();
                check(&what, capacity.$field, granted, available.$field, deficit.$field);
            )*};
        }
        check_amounts!(cpu_millis, memory_bytes, scratch_bytes, bandwidth_mbps);
        for (name, &count) in &capacity.resources {
            let of = |counts: &BTreeMap<String, i64>| counts.get(name).copied().unwrap_or(0);
            let granted = here.iter().map(|placement| of(&placement.resources)).sum();
            check(name, count, granted, of(&available.resources), of(&deficit.resources));
        }
        for device in &node.gpus {
            let parts = here.iter().flat_map(|placement| &placement.gpus).filter(|part| part.id == device.id);
            let card = available.gpus.iter().find(|card| card.id == device.id).expect("every card is listed");
            check(&device.id, 1000, parts.map(|part| i64::from(part.millis)).sum(), card.millis.into(), 0);
        }
    }
}
