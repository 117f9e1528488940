//! Making and using bookings, and what may get in their way.

use std::sync::Arc;
use std::time::Duration;

use allotment_ledger::*;
use allotment_resources::Amount::Cpu;
use allotment_resources::*;

use super::{Command, Crowd, POOLS, QueueAuditor, TENANTS, USERS};

/// Few, so that a name is often in use, or was lately.
const NAMES: [&str; 6] = ["b0", "b1", "b2", "b3", "b4", "b5"];

impl Crowd {
    pub(super) fn about_bookings(&mut self, auditor: &QueueAuditor) -> Command {
        let all: Vec<_> = auditor.bookings.values().map(|it| &it.booking).collect();
        let some = all.get(self.dice.below(all.len().max(1))).copied();
        match (self.dice.below(100), some) {
            (0..38, Some(booking)) => self.member(booking, auditor),
            (38..41, Some(booking)) => Command::Unbook(booking.name.clone()),
            (41, _) => Command::Unbook(self.dice.pick(&NAMES).into()),
            (42..45, _) => self.scheduled_drain(),
            (45..48, _) => {
                self.offset_ms += self.dice.pick(&[-8000, -1500, -60, 60, 1500, 4000, 8000]);
                self.advance(0)
            }
            (48..58, _) => self.hardware(auditor),
            (58..64, _) => {
                let live: Vec<_> =
                    auditor.books.live.values().map(|it| it.id).chain([AllocationId::default()]).collect();
                Command::Renew(self.dice.pick(&live), Some(2 * self.dice.duration()))
            }
            _ => self.book(),
        }
    }

    /// A booking is kept only if the ticks come on time, so `next` goes from one to another.
    pub(super) fn pass_time(&mut self, auditor: &QueueAuditor) -> Command {
        self.until = Time(self.now.0 + self.dice.pick(&[1, 999, 1000, 1000, 2000, 4000]));
        // Or little work would last until it has to be preempted.
        let leased = auditor.books.live.values().filter(|it| it.preemptible && !it.is_uncollected());
        self.planned.extend(leased.map(|it| Command::Renew(it.id, None)));
        self.planned.push_back(Command::TickQueue);
        Command::Tick
    }

    /// A broker ticks ten times a second.
    pub(super) fn advance_to_tick(&mut self, next_tick: Option<Time>) -> Command {
        let next = next_tick.map_or(self.until.0, |next| next.0 + self.dice.pick(&[0, 99]));
        self.planned.extend([Command::Tick, Command::TickQueue]);
        self.advance(next.clamp(self.now.0 + 1, self.until.0) - self.now.0)
    }

    /// Mostly a multiple of five seconds, so that one booking often follows another at once.
    fn start(&mut self) -> Option<i64> {
        let later = self.offset_ms + self.now.0 as i64 + self.dice.pick(&[1, 3, 5, 8, 12, 20, 30]) * 1000;
        match self.dice.below(10) {
            0 | 1 => None,
            2 => Some(later),
            _ => Some(later / 5000 * 5000),
        }
    }

    fn length(&mut self) -> Duration {
        Duration::from_secs(self.dice.pick(&[5, 5, 10, 15, 30]))
    }

    fn book(&mut self) -> Command {
        let mut request = self.request().request;
        let (tenant, user) = (request.tenant.clone(), request.user.clone());
        (request.terms, request.rules) =
            (Arc::new(Terms { tenant, user, ..Terms::default() }), Box::default());
        request.omits_cpu = self.dice.percent(15).into();
        if self.dice.percent(15) {
            let cpu = Amounts::default().with(Cpu, self.dice.pick(&[1000, 3000]));
            let demand = Demand { exclusive: self.dice.percent(25), ..Demand::of(cpu) };
            let part =
                Part { demand, processes: self.dice.pick(&[1, 2, 3]), layout: Layout::Spread, within: None };
            request.need = Need::Parts(Box::new(Parts { parts: [part].into(), within: None }));
        }
        let booking = Booking {
            name: self.dice.pick(&NAMES).into(),
            request,
            users: self.dice.percent(30).then(|| self.dice.pick(&USERS[1..]).into()).into_iter().collect(),
            whole_tenant: self.dice.percent(20),
            unused_after: Duration::from_secs(self.dice.pick(&[3, 60, 60])),
            ..Booking::default()
        };
        Command::Book {
            booking: Box::new(booking),
            from: self.start(),
            length: self.length(),
            dry_run: self.dice.percent(5),
        }
    }

    /// A request that names the booking: for all of it, for a piece, or for anything.
    fn member(&mut self, booking: &Booking, auditor: &QueueAuditor) -> Command {
        let (mut request, own) = (self.request().request, &booking.request);
        let piece = Demand::of(Amounts::default().with(Cpu, self.dice.pick(&[500, 1000, 2000])));
        match self.dice.below(10) {
            _ if booking.drain.is_some() => {}
            0..3 => request = ResourceRequest { terms: request.terms, ..own.clone() },
            3..6 => {
                request =
                    ResourceRequest { terms: request.terms, need: Need::Node(piece), ..Default::default() }
            }
            6 => request.need = Need::Node(Demand { gpu: Some(self.dice.gpu_request()), ..piece }),
            7 => (request.need, request.pools) = (Need::Node(piece), own.pools.clone()),
            _ => {}
        }
        let terms = request.terms_mut();
        terms.booking =
            if self.dice.percent(3) { self.dice.pick(&NAMES).into() } else { booking.name.clone() };
        terms.tenant = if booking.drain.is_some() || self.dice.percent(5) {
            self.dice.pick(&TENANTS).into()
        } else {
            own.tenant.clone()
        };
        if self.dice.percent(70) {
            terms.user = own.user.clone();
        }
        terms.walltime = self.dice.percent(50).then(|| self.dice.duration());
        if auditor.waiting.len() < 10 && self.dice.percent(50) {
            return self.wait_for(request);
        }
        Command::Request { request: Box::new(request.into()), dry_run: false }
    }

    fn scheduled_drain(&mut self) -> Command {
        let (reason, length) =
            if self.dice.percent(85) { ("fan", Some(self.length())) } else { ("sold", None) };
        Command::ScheduleDrain {
            node: self.dice.node_name(),
            reason: reason.into(),
            from: self.start(),
            length,
        }
    }

    /// A node that has failed mostly comes back the next time.
    fn hardware(&mut self, auditor: &QueueAuditor) -> Command {
        let (at, dice) = (self.dice.below(self.nodes), &mut self.dice);
        let name = Name::from(format!("n{at}"));
        let Some(record) = auditor.books.nodes.get(&name).map(|node| &node.record) else {
            return self.report(at);
        };
        let mut capacity = NodeCapacity::clone(&record.capacity);
        match dice.below(10) {
            _ if record.state != NodeState::Ready => {}
            _ if record.drained.is_some() => return Command::Undrain(name),
            0 | 1 => return Command::Leave(name),
            2 => return Command::RemoveNode { name, force: true },
            3 => capacity.amounts[Cpu] = capacity.amounts[Cpu].div_ceil(2),
            4 => capacity.gpus = capacity.gpus[capacity.gpus.len() / 2..].into(),
            5 | 6 => capacity.gpus.iter_mut().for_each(|gpu| gpu.unhealthy = dice.percent(40)),
            7 => capacity.gpus.iter_mut().for_each(|gpu| gpu.intruders = dice.intruders(40)),
            _ => return Command::SetPool(dice.pick(&POOLS).into(), dice.pick(&[1, 6])),
        }
        Command::Report(NodeReport {
            capacity: Arc::new(capacity),
            ephemeral: record.ephemeral,
            ..NodeReport::default()
        })
    }
}
