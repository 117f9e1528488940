//! Launchers, agents and watchers, and the network between them and the brokers.

use std::cell::Cell;
use std::rc::Rc;

use allotment_api::pb;
use allotment_engine::{Clocks, ReadError};
use allotment_journal::Error;

use super::broker::Reply;
use super::clock::SOME_DAY;
use super::{CALM, World};
use crate::{Answer, Call, Launcher, Ms, NODES, node_name};

const LAUNCHERS: usize = 5;
const WATCHERS: usize = 2;

pub(super) fn start(world: &Rc<World>) {
    (0..NODES).for_each(|number| beat(world, number, node(world, number), 0));
    // A ledger without bookings takes other paths.
    let bookers = if world.one_in(4) { 0 } else { world.between(2..LAUNCHERS as Ms + 1) as usize };
    for number in 0..LAUNCHERS {
        let mut launcher =
            Launcher::new(world.between(0..Ms::MAX) as u64, format!("l{number}"), number < bookers);
        let call = launcher.next_call(unix_ms(world, number));
        launch(world, launcher, call, number);
    }
    (0..WATCHERS).for_each(|number| watch(world, 1, number));
}

/// Sends one attempt to the broker at `turn`. `then` gets the answer, if one comes in time.
pub(super) fn send(
    world: &Rc<World>,
    call: &Call,
    turn: usize,
    then: impl FnOnce(&Rc<World>, Option<Answer>) + 'static,
) {
    if world.now() >= world.calls_end.get() {
        return;
    }
    let exchange = world.history.borrow_mut().send(world.now(), call.clone());
    let then: Rc<Cell<Option<Reply>>> = Rc::new(Cell::new(Some(Box::new(then))));
    let finish = move |world: &Rc<World>, answer: Option<Answer>| {
        let Some(then) = then.take() else { return };
        if let Some(answer) = answer.clone() {
            world.history.borrow_mut().answer(exchange, world.now(), answer);
            world.last_answer.set(world.now());
        }
        then(world, answer);
    };
    // Some clients sit out a long pause.
    let (patience, gives_up) = (if world.one_in(3) { 6000 } else { 500 }, finish.clone());
    world.after(if world.now() < super::STORM { patience } else { 500 }, move |world| gives_up(world, None));
    // A stream has one beat in flight.
    let is_repeated = !matches!(call, Call::Beat(_)) && world.mishap(30, "a call repeated");
    let copies = usize::from(!world.mishap(100, "a call lost")) + usize::from(is_repeated);
    for _ in 0..copies {
        let (call, finish) = (call.clone(), finish.clone());
        let reply = move |world: &Rc<World>, answer| {
            if !world.mishap(60, "a reply lost") {
                world.after(delay(world), move |world| finish(world, answer));
            }
        };
        world.after(delay(world), move |world| deliver(world, turn, call, Box::new(reply)));
    }
}

pub(super) fn delay(world: &World) -> Ms {
    if world.mishap(80, "a message late") { world.between(50..2000) } else { world.between(1..5) }
}

fn deliver(world: &Rc<World>, turn: usize, call: Call, reply: Reply) {
    let machine = turn % world.machines.len();
    match world.machines[machine].running() {
        _ if !world.machines[machine].is_visible() => {}
        None => reply(world, None),
        Some(process) => process.after(world, 0, move |process, world| match process.serve(&call, turn) {
            Ok(answering) => {
                process.pending.borrow_mut().push((answering, reply));
                process.wake_writer(world);
            }
            Err(_) => reply(world, None),
        }),
    }
}

/// Mostly a launcher's clock agrees with its broker's. With the true time, it books what a later step may bring near.
fn unix_ms(world: &World, turn: usize) -> Ms {
    let process = world.machines[turn % world.machines.len()].running().filter(|_| !world.one_in(10));
    process.map_or(SOME_DAY + world.now(), |process| process.life.unix_ms())
}

/// Without an answer it moves to the next broker, and mostly repeats the call.
fn launch(world: &Rc<World>, mut launcher: Launcher, call: Call, turn: usize) {
    if world.now() >= CALM {
        return;
    }
    send(world, &call.clone(), turn, move |world, answer| {
        answer.iter().for_each(|answer| launcher.learn(&call, answer));
        let call = if answer.is_some() || world.one_in(10) {
            launcher.next_call(unix_ms(world, turn))
        } else {
            call
        };
        // Now and then it starts elsewhere, as a new client would, and so meets a leader that has been deposed.
        let turn = turn + usize::from(answer.is_none() || world.one_in(15));
        world.after(world.between(1..120), move |world| launch(world, launcher, call, turn));
    });
}

fn node(world: &World, number: usize) -> pb::NodeCapacity {
    let card = |index| pb::GpuDevice {
        id: format!("GPU-{number}-{index}"),
        index,
        memory_bytes: 1 << 34,
        ..Default::default()
    };
    let sharing = pb::GpuSharingConfig {
        gpu_sharing_strategy: pb::GpuSharingStrategy::TimeSharing.into(),
        max_shared_clients_per_gpu: 3,
    };
    pb::NodeCapacity {
        name: node_name(number),
        cpu_cores: world.between(3..9) as i32,
        memory_gb: world.between(4..12) as f64,
        gpus: (0..[2, 2, 1, 0, 0][number]).map(card).collect(),
        gpu_sharing: (number < 2).then_some(sharing),
        ..Default::default()
    }
}

fn beat(world: &Rc<World>, number: usize, mut report: pb::NodeCapacity, turn: usize) {
    if let Some(agent) = world.agents.get(number) {
        if agent.is_away(world) {
            return world.after(50, move |world| beat(world, number, report, turn));
        }
        agent.describe(number, &mut report);
    }
    if world.now() >= CALM {
        // Whatever job was once taken then fits again.
        report.cpu_cores = 8;
    }
    send(world, &Call::Beat(Box::new(report.clone())), turn, move |world, answer| {
        if let Some(agent) = world.agents.get(number).filter(|_| answer == Some(Answer::Done)) {
            agent.turn.set(Some(turn));
        }
        if world.mishap(40, "a node changed") {
            (report.cpu_cores, report.memory_gb) = (world.between(2..9) as i32, world.between(2..12) as f64);
        }
        let rest = match answer {
            None => world.between(10..100),
            Some(_) if world.mishap(60, "an agent silent") => world.between(1000..5000),
            Some(_) => 450,
        };
        world.after(rest, move |world| beat(world, number, report, turn + usize::from(answer.is_none())));
    });
}

fn watch(world: &Rc<World>, mut cursor: u64, mut turn: usize) {
    let machine = &world.machines[turn % world.machines.len()];
    let process =
        machine.running().filter(|it| machine.is_visible() && it.life.frozen_for() == 0 && it.engine.leads());
    match process.map(|process| process.show_events(world, &mut cursor)) {
        None => turn += 1,
        Some(Ok(())) => {}
        Some(Err(ReadError::Journal(Error::Gone { oldest_seq }))) if oldest_seq > cursor => {
            world.count("a watcher told that events are gone");
            cursor = oldest_seq;
        }
        Some(Err(error)) => {
            world.history.borrow_mut().blame("Gapless", format!("event {cursor} cannot be read: {error}"))
        }
    }
    let rest = if world.one_in(30) { world.between(1000..6000) } else { world.between(10..200) };
    world.after(rest, move |world| watch(world, cursor, turn));
}
