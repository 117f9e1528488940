//! The cluster's figures, from one walk over a frozen copy of the ledger.

use std::fmt;
use std::ops::AddAssign;
use std::time::Duration;

use allotment_ledger::{Allocation, Booking, JobState, Node, NodeState, Resource, Standing, View, Wanted};
use allotment_resources::{
    Amount, Card, GpuDevice, Name, Quantity, ResourceAllocated, ResourceAvailable, Stock,
};

use super::labels::{Labels, Sums};
use crate::counters::Page;
use crate::profiling::Profiling;

/// GPUs, and then each [`Amount`]. Those that are sampled come first.
const RESOURCES: usize = 1 + Amount::ALL.len();
const SAMPLED: usize = 3;

/// Of [`RESOURCES`], in the ledger's units. Floats cannot overflow, and are exact up to 8 PiB.
#[derive(Default, Clone, Copy)]
struct Amounts([f64; RESOURCES]);

#[derive(Default, Clone, Copy)]
struct Account {
    capacity: f64,
    granted: f64,
}

#[derive(Default)]
struct Holding {
    allocations: f64,
    waiting: f64,
    granted: Amounts,
}

#[derive(Default)]
pub(super) struct Names {
    gpu_models: Labels,
    named_resources: Labels,
    pools: Labels,
    tenants: Labels,
    shapes: Labels,
}

#[derive(Default)]
pub(super) struct Cluster {
    mass_silence: bool,
    ready: f64,
    suspect: f64,
    lost: f64,
    drained: f64,
    capacity: Amounts,
    granted: Amounts,
    available: Amounts,
    unhealthy_gpus: f64,
    intruded_gpus: f64,
    allocations: f64,
    idle: f64,
    waiting: f64,
    longest_wait: Duration,
    /// Of bookings and then of drains: those that have yet to start, and those that have.
    bookings: [[f64; 2]; 2],
    warned_bookings: f64,
    booked: Amounts,
    /// Those that are pending, and those that run.
    jobs: [f64; 2],
    tasks: [f64; 2],
    used: Amounts,
    sampled: Amounts,
    gpu_models: Vec<(Name, Account)>,
    named_resources: Vec<(Name, Account)>,
    pools: Vec<(Name, Account)>,
    tenants: Vec<(Name, Holding)>,
    demand: Vec<(Name, f64)>,
    demanded: Amounts,
}

impl Cluster {
    pub fn of(view: &View, profiling: &Profiling, names: &mut Names) -> Self {
        let mut cluster = Self { mass_silence: view.mass_silence, ..Self::default() };
        let (mut models, mut named) = (names.gpu_models.sums(), names.named_resources.sums());
        for node in view.nodes() {
            cluster.add_node(node);
            cluster.add_cards(&node.available, &mut models);
            node.available.resources().iter().for_each(|(name, &stock)| named.add(name, stock.into()));
        }
        let (mut pools, mut tenants) = (names.pools.sums(), names.tenants.sums());
        view.pools().for_each(|pool| pools.add(&pool.name, pool.stock.into()));
        for Standing { tenant, held, .. } in view.tenants_after(Name::default()) {
            let allocations = held.get(&Resource::Allocations) as f64;
            if allocations > 0.0 {
                let granted =
                    Amounts::new(held.get(&Resource::Gpu) as f64, |it| held.get(&Resource::Amount(it)));
                tenants.add(&tenant, Holding { allocations, waiting: 0.0, granted });
                cluster.allocations += allocations;
            }
        }
        for allocation in profiling.sampled().into_iter().filter_map(|number| view.allocation(number)) {
            cluster.add_usage(&allocation, profiling);
        }
        for waiting in view.waiting_after(0) {
            tenants.add(&waiting.request.tenant, Holding { waiting: 1.0, ..Holding::default() });
            cluster.waiting += 1.0;
            cluster.longest_wait = cluster.longest_wait.max(waiting.queued_at.until(view.now));
        }
        view.bookings_after(Name::default()).for_each(|booking| cluster.add_booking(booking));
        for job in view.jobs.after(0) {
            for (at, state) in [JobState::Pending, JobState::Running].into_iter().enumerate() {
                cluster.jobs[at] += f64::from(job.state() == state);
                cluster.tasks[at] += f64::from(job.count(state));
            }
        }
        let mut shapes = names.shapes.sums();
        for Wanted { need, count, .. } in allotment_jobs::demand(view, crate::unix_ms(), |_| true) {
            shapes.add(&super::labels::shape(&need), count as f64);
            for (demand, processes) in need.demands() {
                let gpu =
                    demand.gpu.as_ref().and_then(|gpu| gpu.amount.millis()).map_or(0, |millis| millis.0);
                let each = Amounts::new(gpu as f64, |amount| demand.amounts[amount]);
                cluster.demanded += Amounts(each.0.map(|amount| amount * processes as f64 * count as f64));
            }
        }
        Self {
            demand: shapes.finish(),
            gpu_models: models.finish(),
            named_resources: named.finish(),
            pools: pools.finish(),
            tenants: tenants.finish(),
            ..cluster
        }
    }

    fn add_node(&mut self, Node { record, available, .. }: &Node) {
        *match record.state {
            NodeState::Ready => &mut self.ready,
            NodeState::Suspect => &mut self.suspect,
            NodeState::Lost => &mut self.lost,
        } += 1.0;
        self.drained += f64::from(record.drained.is_some());
        let mut gpu = Account::default();
        available.gpu().iter().for_each(|card| gpu += card.millis.into());
        self.capacity += Amounts::new(gpu.capacity, |amount| available.amounts[amount].capacity);
        self.granted += Amounts::new(gpu.granted, |amount| available.amounts[amount].granted());
        if record.state == NodeState::Ready && record.drained.is_none() && !available.is_held_exclusively() {
            let usable = devices(available).filter(|(_, device)| {
                device.is_some_and(|device| !device.unhealthy && device.intruders.is_empty())
            });
            let gpu: u64 = usable.map(|(card, _)| card.millis.free().0).sum();
            self.available += Amounts::new(gpu as f64, |amount| available.free(amount));
        }
    }

    fn add_cards(&mut self, available: &ResourceAvailable, models: &mut Sums<Account>) {
        for (card, device) in devices(available) {
            // What is granted of a card that has gone counts under no model.
            models.add(device.map_or(&Name::default(), |device| &device.model), card.millis.into());
            self.unhealthy_gpus += f64::from(device.is_some_and(|device| device.unhealthy));
            self.intruded_gpus += f64::from(device.is_some_and(|device| !device.intruders.is_empty()));
        }
    }

    fn add_booking(&mut self, booking: &Booking) {
        self.bookings[usize::from(booking.drain.is_some())][usize::from(booking.started_at.is_some())] += 1.0;
        self.warned_bookings += f64::from(booking.warning.is_some());
        self.booked += Amounts::of(booking.placements.iter().filter(|_| booking.started_at.is_some()));
    }

    fn add_usage(&mut self, allocation: &Allocation, profiling: &Profiling) {
        let Some(usage) = profiling.used(allocation.id.number) else { return };
        let granted = Amounts::of(allocation.all_placements());
        self.idle += f64::from(usage.idle_ms > 0);
        for (at, used) in [usage.gpu_millis, usage.cpu_millis, usage.memory_bytes].into_iter().enumerate() {
            if let Some(used) = used {
                self.used.0[at] += used as f64;
                self.sampled.0[at] += granted.0[at];
            }
        }
    }

    pub fn write(&self, page: &mut Page) -> fmt::Result {
        let states = [(["ready"], self.ready), (["suspect"], self.suspect), (["lost"], self.lost)];
        page.gauges("allot_nodes", ["state"], "Registered nodes.", states)?;
        page.gauge("allot_nodes_drained", "Nodes that an operator has drained, in any state.", self.drained)?;
        let help = "1 while most nodes are silent, so that none is declared lost.";
        page.gauge("allot_mass_silence", help, self.mass_silence)?;
        page.gauge("allot_gpus_unhealthy", "Cards that fail their probe.", self.unhealthy_gpus)?;
        page.gauge("allot_gpus_intruded", "Cards that a process uses without a grant.", self.intruded_gpus)?;
        page.gauge("allot_allocations", "Live allocations.", self.allocations)?;
        page.gauge("allot_allocations_idle", "Allocations whose samples show them idle.", self.idle)?;
        page.gauge("allot_waiting", "Requests in the queue.", self.waiting)?;
        let help = "How long the oldest request in the queue has waited, or 0.";
        page.gauge("allot_waiting_oldest_age_seconds", help, self.longest_wait.as_secs_f64())?;
        let kinds = ["booking", "drain"].into_iter().zip(self.bookings);
        let rows = kinds.flat_map(|(kind, [upcoming, started])| {
            [([kind, "upcoming"], upcoming), ([kind, "started"], started)]
        });
        page.gauges("allot_bookings", ["kind", "state"], "Bookings and scheduled drains.", rows)?;
        page.gauge(
            "allot_bookings_warned",
            "Bookings and scheduled drains that may not be kept.",
            self.warned_bookings,
        )?;
        let by_state = |counts: [f64; 2]| [["pending"], ["running"]].into_iter().zip(counts);
        page.gauges("allot_jobs", ["state"], "Jobs that have not ended.", by_state(self.jobs))?;
        page.gauges("allot_tasks", ["state"], "Tasks of jobs that have not ended.", by_state(self.tasks))?;
        let counts = self.demand.iter().map(|(shape, count)| ([shape.as_str()], *count));
        page.gauges("allot_demand", ["shape"], "Requests and tasks that wait for nodes.", counts)?;
        let all = RESOURCES;
        for (name, help, amounts, kinds) in [
            ("allot_capacity", "What all nodes have", self.capacity, all),
            ("allot_granted", "What is granted", self.granted, all),
            ("allot_available", "What is free on nodes that take grants", self.available, all),
            ("allot_demanded", "What waits for nodes", self.demanded, all),
            ("allot_booked", "What the bookings that have started keep, used or not", self.booked, all),
            ("allot_used", "What the sampled allocations use", self.used, SAMPLED),
            ("allot_sampled", "What is granted to the sampled allocations", self.sampled, SAMPLED),
        ] {
            let rows = amounts.in_base_units().take(kinds).map(|(resource, amount)| ([resource], amount));
            let help = format!("{help}, in cores, bytes, cards or bytes a second.");
            page.gauges(name, ["resource"], &help, rows)?;
        }
        for (stem, label, what, accounts, parts) in [
            ("allot_gpu", "model", "Cards", &self.gpu_models, 1000.0),
            (
                "allot_named_resource",
                "name",
                "Units of the nodes' named resources",
                &self.named_resources,
                1.0,
            ),
            ("allot_pool", "pool", "Units of pools", &self.pools, 1.0),
        ] {
            let rows = |amount: fn(&Account) -> f64| {
                accounts.iter().map(move |(name, account)| ([name.as_str()], amount(account) / parts))
            };
            page.gauges(&format!("{stem}_capacity"), [label], &format!("{what}."), rows(|it| it.capacity))?;
            let help = format!("{what} that are granted.");
            page.gauges(&format!("{stem}_granted"), [label], &help, rows(|it| it.granted))?;
        }
        let counts = self.tenants.iter().map(|(tenant, held)| ([tenant.as_str()], held.allocations));
        page.gauges("allot_tenant_allocations", ["tenant"], "A tenant's live allocations.", counts)?;
        let counts = self.tenants.iter().map(|(tenant, held)| ([tenant.as_str()], held.waiting));
        page.gauges("allot_tenant_waiting", ["tenant"], "A tenant's requests in the queue.", counts)?;
        let amounts = self.tenants.iter().flat_map(|(tenant, held)| {
            held.granted.in_base_units().map(|(resource, amount)| ([tenant.as_str(), resource], amount))
        });
        let help = "What a tenant is granted, in cores, bytes, cards or bytes a second.";
        page.gauges("allot_tenant_granted", ["tenant", "resource"], help, amounts)
    }
}

/// Each card, with what its node reports of it. The two lists nearly always have one order.
fn devices(available: &ResourceAvailable) -> impl Iterator<Item = (&Card, Option<&GpuDevice>)> {
    let node = available.capacity();
    available.gpu().iter().enumerate().map(|(at, card)| {
        (card, node.gpus.get(at).filter(|device| device.id == card.id).or_else(|| node.gpu(&card.id)))
    })
}

impl Amounts {
    fn new(gpu: f64, units: impl Fn(Amount) -> u64) -> Self {
        Self(std::array::from_fn(|at| at.checked_sub(1).map_or(gpu, |at| units(Amount::ALL[at]) as f64)))
    }

    fn of<'a>(placements: impl Iterator<Item = &'a ResourceAllocated>) -> Self {
        let mut sum = Self::default();
        placements.for_each(|it| sum += Self::new(it.gpu_millis().0 as f64, |amount| it.amounts[amount]));
        sum
    }

    /// With the values of the label `resource`.
    fn in_base_units(self) -> impl Iterator<Item = (&'static str, f64)> {
        let [gpu_millis, amounts @ ..] = self.0;
        let in_base_unit = |(amount, units): (Amount, f64)| match amount {
            Amount::Cpu => (amount.name(), units / 1000.0),
            Amount::Bandwidth => (amount.name(), units * 1e6 / 8.0),
            Amount::Memory | Amount::Scratch => (amount.name(), units),
        };
        [("gpu", gpu_millis / 1000.0)]
            .into_iter()
            .chain(Amount::ALL.into_iter().zip(amounts).map(in_base_unit))
    }
}

impl<Q: Quantity> From<Stock<Q>> for Account {
    fn from(stock: Stock<Q>) -> Self {
        Self { capacity: stock.capacity.units() as f64, granted: stock.granted().units() as f64 }
    }
}

impl AddAssign for Amounts {
    fn add_assign(&mut self, more: Self) {
        self.0.iter_mut().zip(more.0).for_each(|(sum, more)| *sum += more);
    }
}

impl AddAssign for Account {
    fn add_assign(&mut self, more: Self) {
        self.capacity += more.capacity;
        self.granted += more.granted;
    }
}

impl AddAssign for Holding {
    fn add_assign(&mut self, more: Self) {
        self.allocations += more.allocations;
        self.waiting += more.waiting;
        self.granted += more.granted;
    }
}
