//! Jobs in the simulated world: their users, the agents that run them, and the streams between those and the brokers.

mod agent;
mod serve;
mod stream;

use std::rc::Rc;

pub(super) use agent::Agent;
use allotment_ledger::{DecodedBatch, DecodedPiece, Replay, ReplayError, View, encode_some_events};
pub(super) use stream::Stream;

use super::clients::send;
use super::{CALM, STORM, World};
use crate::{Answer, Call, Ms, NODES, Submitter, clear_the_way};

const USERS: [&str; 3] = ["ada", "bob", "root"];
/// Several times as long as the jobs that are left at the calm take.
const TO_FINISH: Ms = 120_000;

pub(super) fn start(world: &Rc<World>) {
    world.calls_end.set(CALM + TO_FINISH);
    for (turn, user) in USERS.into_iter().enumerate() {
        let mut submitter = Submitter::new(world.between(0..Ms::MAX) as u64, user, vec!["work".into()]);
        let call = submitter.next_call();
        world.after(300, move |world| submit(world, submitter, call, turn));
    }
    (0..NODES).for_each(|number| agent::attend(world, number));
    let (gap, mut at) = (world.between(1000..8000), 1000);
    while at < STORM {
        world.after(at, agent::strike);
        at += world.between(1..gap);
    }
    // By then every launcher has had its last answer.
    world.after(CALM + 500, |world| finish(world, Vec::new(), 0));
}

fn submit(world: &Rc<World>, mut submitter: Submitter, call: Call, turn: usize) {
    if world.now() >= CALM {
        return;
    }
    send(world, &call.clone(), turn, move |world, answer| {
        answer.iter().for_each(|answer| submitter.learn(&call, answer));
        let call = if answer.is_some() || world.one_in(10) { submitter.next_call() } else { call };
        let turn = turn + usize::from(answer.is_none() || world.one_in(15));
        world.after(world.between(1..400), move |world| submit(world, submitter, call, turn));
    });
}

/// An operator clears the way until every job has ended, and then looks at each.
fn finish(world: &Rc<World>, mut calls: Vec<Call>, turn: usize) {
    let Some(call) = calls.last().cloned() else {
        return world.after(300, move |world| finish(world, vec![Call::ListJobs, Call::List], turn));
    };
    send(world, &call.clone(), turn, move |world, answer| {
        let Some(answer) = answer else { return finish(world, calls, turn + 1) };
        calls.pop();
        match &answer {
            Answer::Jobs(all) if all.iter().all(|job| job.ended_unix_ms.is_some()) => {
                all.iter().for_each(|job| send(world, &Call::GetJob(job.id), turn, |_, _| {}));
                return world.calls_end.set(world.now());
            }
            listing => calls.extend(clear_the_way(listing)),
        }
        finish(world, calls, turn);
    });
}

/// A snapshot of each view that was served, and the events after it, must lead to the jobs of the next.
pub(super) fn compare_replays(world: &World) {
    let (views, events) = (world.views.take(), world.stored_events.take());
    for (old, new) in views.values().zip(views.values().skip(1)) {
        let events: Vec<_> = events.range(old.seq + 1..=new.seq).map(|(_, event)| event.clone()).collect();
        let replay = || -> Result<View, ReplayError> {
            let mut replay = Replay::new(old.id, world.settings.clone());
            old.clone().snapshot().try_for_each(|piece| replay.restore(DecodedPiece::decode(&piece)?))?;
            replay.apply(&DecodedBatch::decode(&encode_some_events(&events, usize::MAX).1)?, old.seq + 1)?;
            Ok(replay.finish()?.view())
        };
        let replayed = replay().map(|view| view.jobs);
        if replayed.as_ref().ok() != Some(&new.jobs) {
            let what = format!(
                "a replay from event {} to {} gives {replayed:?}, not {:?}",
                old.seq, new.seq, new.jobs
            );
            return world.history.borrow_mut().blame("Kept", what);
        }
        world.count("jobs replayed");
    }
}
