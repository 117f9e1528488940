//! A node that runs jobs: its agent, and the keepers that outlive that and honour deadlines by themselves.
//!
//! It runs whatever work it is given, for whichever user, so that only the broker keeps the promises.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use allotment_api::jobs::{ANY_USER, ROOT_LABEL, USER_LABEL};
use allotment_api::pb::{self, JobState};
use allotment_jobs::{Order, Stop};
use allotment_ledger::AllocationId;
use prost::Message;

use super::super::{STORM, World};
use super::stream::{Request, Response, Stream};
use crate::{Ms, NODES, Run, node_name};

/// Between messages, when no lease needs them sooner.
const QUIET: Ms = 5000;
const TERMINATED: i32 = 15;

#[derive(Default)]
pub struct Agent {
    /// Where its heartbeats were last taken.
    pub turn: Cell<Option<usize>>,
    boots: Cell<Ms>,
    instance: Cell<u32>,
    /// Until then it is down or cut off.
    away_until: Cell<Ms>,
    /// Until then no command can start there.
    faulty_until: Cell<Ms>,
    stream: RefCell<Option<Rc<Stream>>>,
    renew_at: Cell<Ms>,
    /// By the allocation's number.
    places: RefCell<BTreeMap<u64, Place>>,
}

/// An allocation on the node.
struct Place {
    id: AllocationId,
    is_stopped: bool,
    keeper: Option<Keeper>,
    is_reported: bool,
}

/// Its times are true ones.
#[derive(Default)]
struct Keeper {
    /// Its number in the history, if it has started.
    run: Option<usize>,
    /// When the command would exit by itself, and with what.
    exit: (Ms, i32),
    /// When it must be stopped, as what, and its grace.
    deadline: Option<(Ms, JobState, Ms)>,
    ending: Option<pb::Ending>,
}

impl Agent {
    pub fn is_away(&self, world: &World) -> bool {
        world.now() < self.away_until.get()
    }

    /// Each boot has a clock of its own.
    fn clock_ahead(&self) -> Ms {
        1_000_000 - 70_000 * self.boots.get()
    }

    pub fn describe(&self, number: usize, report: &mut pb::NodeCapacity) {
        let (id, boot_id) = (report.name.clone(), self.boots.get().to_string());
        report.agent = Some(pb::AgentIdentity {
            id,
            boot_id,
            instance: self.instance.get().to_string(),
            ..Default::default()
        });
        let user = [ANY_USER, ANY_USER, ANY_USER, "ada"].get(number).map(|&user| (USER_LABEL, user));
        let labels = user.into_iter().chain((number < 2).then_some((ROOT_LABEL, "yes")));
        report.labels = labels.map(|(key, value)| (key.into(), value.into())).collect();
    }

    fn send(&self, world: &World, request: Request) {
        let request = Request { clock: world.now() + self.clock_ahead(), ..request };
        self.stream.borrow().as_ref().inspect(|stream| stream.send(world, request));
    }

    fn connect(&self, world: &World, number: usize, turn: usize) {
        self.stream.replace(Stream::open(world, number, turn));
        let mut places = self.places.borrow_mut();
        places.retain(|_, place| place.keeper.is_some());
        places.values_mut().for_each(|place| place.is_reported = place.is_done());
        let occupied = places.values().filter(|it| !it.is_reported).map(|it| it.id).collect();
        let vacated = places.values().filter(|it| it.is_reported).map(Place::report).collect();
        let greeting = Some((self.instance.get().to_string().into(), occupied));
        self.renew_at.set(world.now() + QUIET);
        self.send(world, Request { greeting, vacated, renews: true, ..Request::default() });
    }
}

impl Place {
    fn is_done(&self) -> bool {
        self.keeper.as_ref().map_or(self.is_stopped, |keeper| keeper.ending.is_some())
    }

    fn report(&self) -> (AllocationId, Option<pb::Ending>) {
        (self.id, self.keeper.as_ref().and_then(|keeper| keeper.ending.clone()))
    }
}

fn ending(state: JobState) -> pb::Ending {
    pb::Ending { state: state.into(), ..Default::default() }
}

impl Keeper {
    /// When its command is gone, and how. One in two ignores the signal, and uses up its grace.
    fn end(&self) -> (Ms, pb::Ending) {
        let (at, code) = self.exit;
        match self.deadline.filter(|&(deadline, ..)| deadline < at) {
            Some((deadline, state, grace)) => (
                at.min(deadline + grace * (at % 2)),
                pb::Ending { signal: Some(TERMINATED), ..ending(state) },
            ),
            None => {
                let state = if code == 0 { JobState::Succeeded } else { JobState::Failed };
                (at, pb::Ending { exit_code: Some(code), ..ending(state) })
            }
        }
    }

    fn finish(&mut self, world: &World, ending: pb::Ending) {
        let history = &mut *world.history.borrow_mut();
        let run = &mut history.runs[self.run.expect("it has started")];
        (run.last_alive, run.exit_code) = (world.now(), ending.exit_code);
        self.ending = Some(pb::Ending { took_ms: (world.now() - run.started).max(1), ..ending });
    }

    fn start(&mut self, world: &World, agent: &Agent, order: &Order) {
        let ((live, spec), now) = (order.attempt.as_ref().expect("it is a job's"), world.now());
        let work =
            pb::Work::decode(&[&spec.work[..], &spec.environment[..]].concat()[..]).expect("it is work");
        if let Some((_, state, _)) = self.deadline.filter(|&(at, ..)| at <= now) {
            self.ending = Some(ending(state));
            return;
        }
        if now < agent.faulty_until.get() {
            let reason = format!("cannot start the program {:?}", work.command);
            self.ending = Some(pb::Ending { reason, took_ms: 1, ..ending(JobState::Failed) });
            return;
        }
        let length = world.between(1..if now < STORM && world.one_in(5) { 9000 } else { 600 });
        self.exit = (now + length, if world.one_in(5) { 3 } else { 0 });
        let variable = String::from_utf8_lossy(&work.environment).replace("SECRET=", "").replace('\0', "");
        let runs = &mut world.history.borrow_mut().runs;
        self.run = Some(runs.len());
        runs.push(Run {
            allocation_id: order.id.to_string(),
            node: order.node.to_string(),
            user: spec.request.user.to_string(),
            job: live.job,
            index: live.index,
            attempt: live.number,
            secrets: [work.command.last().cloned().unwrap_or_default(), variable],
            started: now,
            last_alive: Ms::MAX,
            exit_code: None,
            is_exact: true,
        });
    }
}

/// Keeps a stream to the broker that takes its heartbeats, and has its leases renewed.
pub(super) fn attend(world: &Rc<World>, number: usize) {
    let agent = &world.agents[number];
    let turn = agent.turn.get().filter(|_| !agent.is_away(world));
    let stale = agent.stream.borrow_mut().take_if(|it| it.has_lost_its_broker() || Some(it.turn) != turn);
    let is_connected = agent.stream.borrow().is_some();
    match (stale, turn) {
        (Some(stale), _) => stale.close(world),
        (_, Some(turn)) if !is_connected => agent.connect(world, number, turn),
        _ if world.now() >= agent.renew_at.get() => {
            agent.renew_at.set(world.now() + QUIET);
            agent.send(world, Request { renews: true, ..Request::default() });
        }
        _ => {}
    }
    world.after(world.between(20..120), move |world| attend(world, number));
}

pub(super) fn heed(world: &Rc<World>, number: usize, stream: &Rc<Stream>, response: Response) {
    let (agent, now) = (&world.agents[number], world.now());
    if !agent.stream.borrow().as_ref().is_some_and(|own| Rc::ptr_eq(own, stream)) {
        return;
    }
    let mut places = agent.places.borrow_mut();
    response.settled.iter().for_each(|id| _ = places.remove(&id.number));
    for order in &response.orders {
        let [walltime, lease] = [order.walltime_end, order.lease_end]
            .map(|end| end.map(|end| end.0 as Ms + response.offset - agent.clock_ahead()));
        if let Some(end) = lease.filter(|&end| end > now) {
            agent.renew_at.set(agent.renew_at.get().min(now + (end - now) / 4));
        }
        if order.is_brief && order.stop.is_none() && !places.contains_key(&order.id.number) {
            continue;
        }
        let new = Place { id: order.id, is_stopped: false, keeper: None, is_reported: false };
        let place = places.entry(order.id.number).or_insert(new);
        place.is_stopped = order.stop.is_some();
        let starts = order.starts && place.keeper.is_none() && !place.is_reported;
        place.keeper = place.keeper.take().or(starts.then(Keeper::default));
        let Some(keeper) = place.keeper.as_mut().filter(|it| it.ending.is_none()) else { continue };
        // A keeper that has begun to stop its command hears nothing more.
        if keeper.deadline.is_none_or(|(at, ..)| at > now) {
            let grace = order.allocation.as_ref().filter(|_| order.stop != Some(Stop::Gone));
            let grace = grace.map_or(0, |it| it.grace().as_millis() as Ms);
            let lapsed = if place.is_stopped { JobState::Cancelled } else { JobState::NodeFailed };
            let causes = [
                (walltime, JobState::TimedOut),
                (lease, lapsed),
                (order.stop.map(|_| now), JobState::Cancelled),
            ];
            keeper.deadline = causes.into_iter().filter_map(|(at, state)| Some((at?, state, grace))).min();
        }
        if starts {
            keeper.start(world, agent, order);
        }
        world.after((keeper.end().0 - now).max(0), move |world| report_endings(world, number));
    }
    drop(places);
    report_endings(world, number);
}

fn report_endings(world: &Rc<World>, number: usize) {
    let agent = &world.agents[number];
    for place in agent.places.borrow_mut().values_mut() {
        if let Some(keeper) =
            place.keeper.as_mut().filter(|it| it.ending.is_none() && it.end().0 <= world.now())
        {
            keeper.finish(world, keeper.end().1);
        }
        if place.is_done() && !std::mem::replace(&mut place.is_reported, true) {
            agent.send(world, Request { vacated: vec![place.report()], ..Request::default() });
        }
    }
}

/// A fault of one node, which is over by the end of the storm.
pub(super) fn strike(world: &Rc<World>) {
    let number = world.between(0..NODES as Ms) as usize;
    let (agent, until) = (&world.agents[number], STORM.min(world.now() + world.between(1..7000)));
    let kind = world.between(0..7);
    if kind == 0 {
        agent.faulty_until.set(until);
        return world.count("a node that starts nothing");
    }
    agent.away_until.set(until.max(agent.away_until.get()));
    agent.stream.take().into_iter().for_each(|stream| stream.close(world));
    if kind < 3 {
        return world.count("a node cut off");
    }
    agent.instance.set(agent.instance.get() + 1);
    agent.turn.set(None);
    if kind < 5 {
        return world.count("an agent restarted");
    }
    agent.boots.set(agent.boots.get() + 1);
    let reason = format!("its node {} rebooted", node_name(number));
    agent.places.borrow_mut().retain(|_, place| {
        let Some(keeper) = place.keeper.as_mut() else { return false };
        if keeper.ending.is_some() {
            return true;
        }
        keeper.finish(world, pb::Ending { reason: reason.clone(), ..ending(JobState::NodeFailed) });
        // The record of its start may not have reached the disk.
        world.one_in(2)
    });
    world.count("a node rebooted");
}
