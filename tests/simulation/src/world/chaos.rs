//! The faults that strike a whole machine. Each is over by the end of the storm.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use super::{STORM, Storage, World, broker, lock};
use crate::Ms;

/// The engine takes anything longer than half a second for a pause.
const SURE_PAUSE: Ms = 600;

pub(super) fn start(world: &Rc<World>) {
    // Some runs are stormy, and others leave time for leases and queues to play out.
    let (gap, mut at) = (world.between(1500..8000), 0);
    while at < STORM {
        world.after(at, |world| strike(world, world.between(0..50)));
        at += world.between(1..gap);
    }
}

/// It waits so many steps for the middle of a commit, where there is most to lose.
fn strike(world: &Rc<World>, patience: Ms) {
    let leader =
        world.machines.iter().position(|it| it.running().is_some_and(|process| process.engine.leads()));
    let at = leader
        .filter(|_| !world.one_in(4))
        .unwrap_or_else(|| world.between(0..world.machines.len() as Ms) as usize);
    let (machine, now) = (&world.machines[at], world.now());
    let (Some(process), length) = (machine.running(), world.between(1..5000).min(STORM - now)) else {
        return;
    };
    if patience > 0 && process.engine.commit_age().is_zero() && now + 2 < STORM {
        return world.after(2, move |world| strike(world, patience - 1));
    }
    let name = match (world.between(0..13), &world.storage) {
        (0..3, _) => {
            machine.crash();
            world.after(length / 4, move |world| broker::boot(world, at));
            "a crash"
        }
        (3 | 4 | 11 | 12, _) if process.life.frozen_for() == 0 => {
            process.life.frozen_until.store(now + length, Relaxed);
            process.after(world, 0, move |process, world| {
                if length >= SURE_PAUSE
                    && process.engine.leads()
                    && process.engine.feed.head().epoch == world.epoch.get()
                {
                    // Not the present, since a short pause may have followed, after a moment in which it served.
                    world.history.borrow_mut().note_outage(now + length - 1, now + length);
                }
            });
            "a pause"
        }
        (5, _) => {
            machine.mute_until.set(now + length);
            "the storage cut off"
        }
        (6, Storage::Etcd(_)) => {
            machine.deaf_until.set(now + length);
            "etcd cut off one way"
        }
        (7, Storage::Etcd(_)) => {
            world.machines.iter().for_each(|machine| machine.mute_until.set(now + length));
            "etcd without a quorum"
        }
        (8, Storage::Etcd(etcd)) => {
            lock(etcd).expire_leases(Ms::MAX);
            "etcd's clock jumping"
        }
        (9, _) => {
            machine.hidden_until.set(now + length);
            "the clients cut off"
        }
        _ => {
            process.life.hours_off.store(world.between(-60..60), Relaxed);
            "a clock jumping"
        }
    };
    world.count(name);
}
