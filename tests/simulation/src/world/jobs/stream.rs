//! An agent's stream to a broker, and the broker's end of it, which does as `RunnerService` does.
//!
//! Its messages arrive in order, or not at all once it has broken.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use allotment_api::{check, pb};
use allotment_engine::{Permit, Ticket};
use allotment_jobs::{Dispatcher, Order, SessionId};
use allotment_ledger::{AllocationId, Ledger};
use allotment_resources::Name;
use futures_util::FutureExt;

use super::super::World;
use super::super::broker::Process;
use super::super::clients::delay;
use super::agent;
use crate::{Answer, Ms, node_name};

/// By how much the two clocks may drift apart before walltimes are told again.
const DRIFT: u64 = 1000;

#[derive(Default)]
pub struct Request {
    /// In the first, the agent's instance and the allocations in which work runs.
    pub greeting: Option<(Name, Vec<AllocationId>)>,
    pub vacated: Vec<(AllocationId, Option<pb::Ending>)>,
    pub clock: Ms,
    pub renews: bool,
}

pub struct Response {
    pub settled: Vec<AllocationId>,
    pub orders: Vec<Order>,
    /// Added to a ledger time, it gives one on the agent's clock.
    pub offset: Ms,
}

#[derive(Default)]
pub struct Stream {
    pub turn: usize,
    pub is_broken: Cell<bool>,
    node: usize,
    session: SessionId,
    process: Weak<Process>,
    /// When the last message arrives, at the broker and at the agent.
    arrivals: [Cell<Ms>; 2],
    /// The rest is the broker's. `None` is the end of the stream.
    inbox: RefCell<VecDeque<Option<Request>>>,
    is_woken: Arc<AtomicBool>,
    awaits_commit: Cell<bool>,
    is_refused: Cell<bool>,
    offset: Cell<Ms>,
    told_offset: Cell<Ms>,
}

impl Stream {
    pub fn open(world: &World, node: usize, turn: usize) -> Option<Rc<Self>> {
        let process = world.machines[turn % world.machines.len()].running()?;
        let session = world.between(0..Ms::MAX) as SessionId;
        let stream =
            Rc::new(Self { turn, node, session, process: Rc::downgrade(&process), ..Self::default() });
        process.streams.borrow_mut().push(stream.clone());
        Some(stream)
    }

    pub fn send(self: &Rc<Self>, world: &World, request: Request) {
        self.carry(world, 0, |stream, _| stream.inbox.borrow_mut().push_back(Some(request)));
    }

    /// The broker may learn of it much later, and still gets what was on its way.
    pub fn close(self: Rc<Self>, world: &World) {
        let after = (self.arrivals[0].get() - world.now()).max(delay(world));
        world.after(after, move |_| self.inbox.borrow_mut().push_back(None));
    }

    fn carry(
        self: &Rc<Self>,
        world: &World,
        way: usize,
        arrive: impl FnOnce(&Rc<Self>, &Rc<World>) + 'static,
    ) {
        let (stream, at) = (self.clone(), self.arrivals[way].get().max(world.now() + delay(world)));
        self.arrivals[way].set(at);
        world.after(at - world.now(), move |world| {
            let passes = stream.process.upgrade().is_some_and(|it| it.life.goes_on())
                && world.machines[stream.turn % world.machines.len()].is_visible()
                && !world.agents[stream.node].is_away(world)
                && !world.mishap(100, "a stream broken");
            stream.is_broken.set(stream.is_broken.get() || !passes);
            if !stream.is_broken.get() {
                arrive(&stream, world);
            }
        });
    }

    /// Answers the next message, or gives new orders. It says whether the stream goes on.
    pub fn step(self: &Rc<Self>, process: &Rc<Process>, world: &World) -> bool {
        if self.awaits_commit.get() {
            return true;
        }
        let next = self.inbox.borrow_mut().pop_front();
        let goes_on = match next {
            _ if self.is_refused.get() => false,
            Some(None) => false,
            None if !self.is_woken.load(Relaxed) => return true,
            request => self.answer(process, request.flatten()).is_some(),
        };
        if !goes_on {
            dispatch(process, |_, jobs| jobs.close_session(self.session));
            self.carry(world, 1, |stream, _| stream.is_broken.set(true));
        }
        process.wake_writer(world);
        goes_on
    }

    fn answer(self: &Rc<Self>, process: &Process, request: Option<Request>) -> Option<()> {
        let node = Name::from(node_name(self.node));
        let vacated = request.as_ref().map_or(&[][..], |it| &it.vacated);
        let settled: Vec<_> = vacated.iter().map(|(id, _)| *id).collect();
        if let Some((instance, occupied)) = request.as_ref().and_then(|it| it.greeting.as_ref()) {
            process.engine.liveness.is_agent(&node, instance).then_some(())?;
            let held: Vec<_> = occupied.iter().chain(&settled).map(|&id| (node.clone(), id)).collect();
            let is_woken = self.is_woken.clone();
            let wake = Box::new(move || is_woken.store(true, Relaxed));
            _ = dispatch(process, |ledger, jobs| {
                jobs.open_session(ledger, self.session, vec![node.clone()], &held, wake)
            })?;
        }
        let (orders, ticket) = dispatch(process, |ledger, jobs| {
            for (id, ending) in vacated {
                jobs.vacated(ledger, self.session, &node, *id, ending.as_ref().map(check::ending));
            }
            if let Some(request) = &request {
                self.offset.set(request.clock - ledger.now().0 as Ms);
                let has_drifted = self.offset.get().abs_diff(self.told_offset.get()) > DRIFT;
                if has_drifted {
                    self.told_offset.set(self.offset.get());
                }
                if request.renews || has_drifted {
                    jobs.renew(ledger, self.session, has_drifted);
                }
            }
            jobs.settle(ledger);
            let orders = jobs.take_orders(ledger, self.session);
            self.is_woken.store(false, Relaxed);
            orders
        })?;
        let (stream, response) =
            (self.clone(), Response { settled, orders: orders?, offset: self.offset.get() });
        let reply = move |world: &Rc<World>, answer: Option<Answer>| {
            stream.awaits_commit.set(false);
            match answer {
                Some(_) => {
                    stream.carry(world, 1, |stream, world| agent::heed(world, stream.node, stream, response))
                }
                None => stream.is_refused.set(true),
            }
        };
        self.awaits_commit.set(true);
        let durable = ticket.durable().map(|durable| durable.map(|()| Answer::Done));
        process.pending.borrow_mut().push((durable.boxed_local(), Box::new(reply)));
        Some(())
    }

    /// As the agent's pings would find.
    pub fn has_lost_its_broker(&self) -> bool {
        self.is_broken.get() || !self.process.upgrade().is_some_and(|it| it.life.goes_on())
    }
}

fn dispatch<T>(
    process: &Process,
    job: impl FnOnce(&mut Ledger, &mut Dispatcher) -> T,
) -> Option<(T, Ticket)> {
    process.engine.dispatch(Permit::default(), job).now_or_never().expect("nobody holds the lock").ok()
}
