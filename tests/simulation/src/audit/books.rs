//! The state that the events lead to, with its sums worked out afresh.

use std::collections::{BTreeMap, HashMap, HashSet};

use allotment_api::pb::{self, EventType, event::Subject};

use super::{Verdict, require};

const WHOLE_CARD: i64 = 1000;

/// A thing that can be counted.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Stock {
    Cpu(String),
    Memory(String),
    /// Of a node's card.
    Gpu(String, String),
    Slots(String, String),
    Pool(String),
}

impl Stock {
    pub fn node(&self) -> Option<&String> {
        match self {
            Self::Cpu(node) | Self::Memory(node) | Self::Gpu(node, _) | Self::Slots(node, _) => Some(node),
            Self::Pool(_) => None,
        }
    }
}

/// It has no zeros.
pub(super) type Takings = BTreeMap<Stock, i64>;

pub(super) fn takings(placements: &[pb::ResourceAllocated], pools: &BTreeMap<String, i64>) -> Takings {
    let mut sums: Takings = pools.iter().map(|(pool, &count)| (Stock::Pool(pool.clone()), count)).collect();
    for placement @ pb::ResourceAllocated { node, .. } in placements {
        *sums.entry(Stock::Cpu(node.clone())).or_default() += placement.cpu_millis;
        *sums.entry(Stock::Memory(node.clone())).or_default() += placement.memory_bytes;
        for card in &placement.gpus {
            *sums.entry(Stock::Gpu(node.clone(), card.id.clone())).or_default() += i64::from(card.millis);
            *sums.entry(Stock::Slots(node.clone(), card.id.clone())).or_default() += i64::from(card.slots);
        }
    }
    sums.retain(|_, sum| *sum > 0);
    sums
}

/// What each process of a request needs.
pub(super) struct Shape {
    pub processes: i64,
    pub cpu: i64,
    pub most_cpu: i64,
    pub memory: i64,
    pub cards: i64,
    pub fraction: i64,
}

impl Shape {
    pub fn of(request: &pb::ResourceRequest) -> Self {
        let (gpu, job) = (request.gpu.clone().unwrap_or_default(), request.job.unwrap_or_default());
        let cpu = request.cpu_millis.unwrap_or(1000 * job.threads_per_process.unwrap_or(1));
        Self {
            processes: match job.processes.and_then(|it| it.count) {
                Some(pb::processes::Count::PerSubmission(count)) => count,
                _ => 1,
            },
            cpu,
            most_cpu: request.max_cpu_millis.unwrap_or(cpu),
            memory: request.memory_bytes,
            cards: job.gpus_per_process.unwrap_or(gpu.count.into()),
            fraction: gpu.millis.into(),
        }
    }

    pub fn is_met_by(&self, placements: &[pb::ResourceAllocated]) -> bool {
        let has_its_share = |placement: &pb::ResourceAllocated| {
            let (count, cards) =
                (i64::from(placement.processes), placement.gpus.iter().map(|it| i64::from(it.millis)));
            (count * self.cpu..=count * self.most_cpu).contains(&placement.cpu_millis)
                && placement.memory_bytes == count * self.memory
                && cards.sum::<i64>() == count * (WHOLE_CARD * self.cards + self.fraction)
        };
        placements.iter().map(|it| i64::from(it.processes)).sum::<i64>() == self.processes
            && placements.iter().all(has_its_share)
    }
}

#[derive(Default)]
pub(super) struct Books {
    pub seq: u64,
    pub nodes: BTreeMap<String, pb::Node>,
    pub pools: BTreeMap<String, i64>,
    pub live: BTreeMap<String, pb::Allocation>,
    pub waiting: BTreeMap<String, pb::WaitingRequest>,
    pub quotas: BTreeMap<String, pb::Tenant>,
    pub bookings: BTreeMap<String, pb::Booking>,
    /// What each of those keeps.
    pub booked: HashMap<String, Takings>,
    /// The allocation of each key, live or not.
    pub keys: HashMap<String, String>,
    pub ended: HashSet<String>,
    held: HashMap<Stock, i64>,
    last_token: u64,
}

impl Books {
    pub fn apply(&mut self, event: &pb::Event) -> Verdict {
        self.seq = event.seq;
        match (event.r#type(), event.subject.clone()) {
            (EventType::Granted, Some(Subject::Allocation(new))) => self.grant(new)?,
            (kind, Some(Subject::Allocation(new))) => {
                let old = self.live.remove(&new.id);
                require!("Once", old.is_some(), "{event:?} is of no live allocation");
                let old = old.unwrap_or_default();
                let is_same = (&old.placements, &old.pools) == (&new.placements, &new.pools);
                require!("Conserved", is_same || kind == EventType::Resized, "{event:?} changes {old:?}");
                if kind == EventType::Ended {
                    self.ended.insert(new.id);
                    return self.exchange(&old, &pb::Allocation::default());
                }
                self.exchange(&old, &new)?;
                self.live.insert(new.id.clone(), new);
            }
            (EventType::Dequeued, Some(Subject::Waiting(request))) => {
                require!(
                    "Once",
                    self.waiting.remove(&request.id).is_some(),
                    "{event:?} is of none that waits"
                );
            }
            (_, Some(Subject::Waiting(request))) => {
                let is_new = self.waiting.values().all(|it| it.key != request.key)
                    && !self.keys.contains_key(&request.key);
                require!("Once", is_new || request.job_id != 0, "{event:?} is of a key in use");
                self.waiting.insert(request.id.clone(), request);
            }
            (_, Some(Subject::Booking(new))) => self.book(event, new)?,
            (_, Some(Subject::Node(node))) => _ = self.nodes.insert(node.name.clone(), node),
            (_, Some(Subject::Pool(pool))) => _ = self.pools.insert(pool.name, pool.capacity),
            (_, Some(Subject::Tenant(tenant))) => _ = self.quotas.insert(tenant.name.clone(), tenant),
            _ => {}
        }
        Ok(())
    }

    fn book(&mut self, event: &pb::Event, new: pb::Booking) -> Verdict {
        let (kind, old) = (event.r#type(), self.bookings.remove(&new.name));
        let expected = old.clone().map(|old| pb::Booking {
            started: old.started || kind == EventType::BookingStarted,
            placements: if kind == EventType::BookingMoved { new.placements.clone() } else { old.placements },
            warning: new.warning.clone(),
            ..old
        });
        let follows = if kind == EventType::Booked { old.is_none() } else { expected.as_ref() == Some(&new) };
        require!("Booked", follows, "{event:?} does not follow from {old:?}");
        self.booked.remove(&new.name);
        if kind != EventType::BookingEnded {
            self.booked.insert(new.name.clone(), takings(&new.placements, &new.pools));
            self.bookings.insert(new.name.clone(), new);
        }
        Ok(())
    }

    /// Whether a scheduled drain of the node has started.
    pub fn is_in_drain(&self, node: &str) -> bool {
        self.bookings.values().any(|it| it.drain && it.started && it.placements[0].node == node)
    }

    fn grant(&mut self, new: pb::Allocation) -> Verdict {
        let is_new = !self.live.contains_key(&new.id) && !self.ended.contains(&new.id);
        require!(
            "Once",
            is_new && new.fencing_token > self.last_token,
            "the id or token of {new:?} is not new"
        );
        let earlier = self.keys.insert(new.key.clone(), new.id.clone()).filter(|_| new.job_id == 0);
        require!("Once", earlier.is_none(), "the key of {new:?} already gave {earlier:?}");
        let has_waited = self.waiting.remove(&new.waiting_id).is_some();
        require!("Once", has_waited != new.waiting_id.is_empty(), "{new:?} is for none that waits");
        let is_open =
            |placement: &pb::ResourceAllocated| self.nodes.get(&placement.node).is_some_and(is_open);
        require!(
            "Conserved",
            new.placements.iter().all(is_open),
            "{new:?} is on a node that takes no grants"
        );
        let booking = self.bookings.get_mut(&new.booking).filter(|it| it.started);
        require!(
            "Booked",
            booking.is_some() != new.booking.is_empty(),
            "{new:?} is of no booking that has started"
        );
        booking.into_iter().for_each(|booking| booking.used = true);
        self.last_token = new.fencing_token;
        self.exchange(&pb::Allocation::default(), &new)?;
        self.live.insert(new.id.clone(), new);
        Ok(())
    }

    fn exchange(&mut self, old: &pb::Allocation, new: &pb::Allocation) -> Verdict {
        let before = takings(&old.placements, &old.pools);
        before.iter().for_each(|(stock, amount)| *self.held.entry(stock.clone()).or_default() -= amount);
        for (stock, amount) in takings(&new.placements, &new.pools) {
            *self.held.entry(stock.clone()).or_default() += amount;
            let grows = amount > before.get(&stock).copied().unwrap_or(0);
            require!(
                "Conserved",
                !grows || self.left(&stock, false) >= 0,
                "event {} books {stock:?} twice: {new:?}",
                self.seq
            );
        }
        Ok(())
    }

    /// Below zero for a deficit.
    pub fn left(&self, stock: &Stock, if_empty: bool) -> i64 {
        let amounts = |node: &String| self.nodes.get(node).and_then(|node| node.capacity.as_ref());
        let card = |node: &String, id: &String| self.nodes.get(node)?.gpus.iter().find(|card| card.id == *id);
        let capacity = match stock {
            Stock::Cpu(node) => amounts(node).map(|it| it.cpu_millis),
            Stock::Memory(node) => amounts(node).map(|it| it.memory_bytes),
            Stock::Gpu(node, id) => card(node, id).map(|_| WHOLE_CARD),
            Stock::Slots(node, id) => {
                card(node, id).map(|it| it.sharing.map_or(1, |it| it.max_shared_clients_per_gpu.into()))
            }
            Stock::Pool(pool) => self.pools.get(pool).copied(),
        };
        capacity.unwrap_or(0) - self.held.get(stock).filter(|_| !if_empty).unwrap_or(&0)
    }

    /// Now, or if every node were empty, ready and undrained.
    pub fn fits(&self, request: &pb::ResourceRequest, if_empty: bool) -> bool {
        let (shape, left) = (Shape::of(request), |stock| self.left(&stock, if_empty).max(0));
        let room = |node: &pb::Node| {
            let name = || node.name.clone();
            let free = |card: &pb::GpuDevice| left(Stock::Gpu(name(), card.id.clone()));
            let takes_fraction = |card: &pb::GpuDevice| {
                card.sharing.is_some()
                    && free(card) >= shape.fraction
                    && left(Stock::Slots(name(), card.id.clone())) > 0
            };
            let whole = node.gpus.iter().filter(|card| free(card) == WHOLE_CARD).count() as i64;
            let shared = i64::from(node.gpus.iter().any(takes_fraction));
            let (cpu, memory) = (left(Stock::Cpu(name())), left(Stock::Memory(name())));
            let each = [
                (cpu, shape.cpu),
                (memory, shape.memory),
                (whole, shape.cards),
                (shared, shape.fraction.min(1)),
            ];
            each.into_iter().filter_map(|(has, needs)| has.checked_div(needs)).min().unwrap_or(0)
        };
        let room: i64 = self.nodes.values().filter(|node| if_empty || is_open(node)).map(room).sum();
        room >= shape.processes
            && request.pools.iter().all(|(pool, &count)| left(Stock::Pool(pool.clone())) >= count)
    }

    /// It is as of the same event.
    pub fn compare(&self, listed: &pb::SnapshotPart) -> Verdict {
        fn same<T: PartialEq>(ours: &BTreeMap<String, T>, theirs: &[T]) -> bool {
            ours.len() == theirs.len() && ours.values().all(|it| theirs.contains(it))
        }
        let bare =
            |node: &pb::Node| pb::Node { available: None, deficit: None, allocations: 0, ..node.clone() };
        let is_same = same(&self.live, &listed.allocations)
            && same(&self.waiting, &listed.waiting)
            && same(&self.quotas, &listed.quotas)
            && same(&self.nodes, &listed.nodes.iter().map(bare).collect::<Vec<_>>())
            && self.pools.len() == listed.pools.len();
        require!("Gapless", is_same, "the events up to {} do not lead to {listed:?}", self.seq);
        require!(
            "Booked",
            same(&self.bookings, &listed.bookings),
            "{:?} are not as in {listed:?}",
            self.bookings
        );
        let mut shown: Vec<_> =
            listed.pools.iter().map(|it| (Stock::Pool(it.name.clone()), it.available - it.deficit)).collect();
        for node @ pb::Node { name, .. } in &listed.nodes {
            let (free, deficit) =
                (node.available.clone().unwrap_or_default(), node.deficit.clone().unwrap_or_default());
            shown.push((Stock::Cpu(name.clone()), free.cpu_millis - deficit.cpu_millis));
            shown.push((Stock::Memory(name.clone()), free.memory_bytes - deficit.memory_bytes));
            shown.extend(
                free.gpus.iter().map(|card| (Stock::Gpu(name.clone(), card.id.clone()), card.millis.into())),
            );
        }
        for (stock, shown) in shown {
            let left = self.left(&stock, false);
            require!(
                "Conserved",
                shown == left,
                "at event {}, {stock:?} shows {shown} free, and has {left}",
                self.seq
            );
        }
        Ok(())
    }
}

fn is_open(node: &pb::Node) -> bool {
    node.state() == pb::NodeState::Ready && !node.drained
}
