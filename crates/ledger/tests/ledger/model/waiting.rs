//! The model with a queue: a busy little cluster, in which clients wait and operators change quotas.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use allotment_ledger::*;

use super::auditor::QueueAuditor;
use super::crowd::{Crowd, Scene};
use super::{Command, Fault, LEDGER_ID, Store, chosen_seeds};

#[test]
fn a_queue_keeps_every_promise() {
    let judged = "granted-from-queue borrowed Cancelled TimedOut Abandoned NotCollected too-late preempted \
        several-victims backfilled grew-beside-first extended-beside-first behind over-quota over-user-limit \
        first-waits others-wait no-victims midnight outage colleagues";
    run_seeds(Scene::Queue, 1..=48, judged, 1);
}

#[test]
fn colleagues_take_their_turns() {
    let judged = "turn-by-arrival turn-by-share turn-by-walltime turn-when-due turn-between-due";
    run_seeds(Scene::Colleagues, 1..=12, judged, 2);
}

/// With the `usual` seeds, the auditor must have had to judge each of the `cases` under at least so many of them.
pub fn run_seeds(scene: Scene, usual: RangeInclusive<u64>, cases: &str, least: usize) {
    let (mut counts, chosen) = (BTreeMap::<_, usize>::new(), chosen_seeds());
    for seed in chosen.clone().unwrap_or(usual) {
        run(seed, scene, |_| None)
            .unwrap()
            .into_iter()
            .for_each(|case| *counts.entry(case).or_default() += 1);
    }
    let rare: Vec<_> = cases.split_whitespace().filter(|case| counts.get(case) < Some(&least)).collect();
    assert!(chosen.is_some() || rare.is_empty(), "too few seeds met {rare:?}: {counts:?}");
}

#[test]
fn the_auditor_of_the_queue_notices_each_fault() {
    let faults: [(&str, Fault); 6] = [
        ("quotas have no limits", |command| match command {
            Command::SetQuota(tenant, quota) => {
                Some(Command::SetQuota(tenant.clone(), Quota { limits: BTreeMap::new(), ..quota.clone() }))
            }
            _ => None,
        }),
        ("users have no limits", |command| match command {
            Command::SetQuota(tenant, quota) => Some(Command::SetQuota(
                tenant.clone(),
                Quota { user_limits: BTreeMap::new(), ..quota.clone() },
            )),
            _ => None,
        }),
        ("cancellations are dropped", |command| {
            matches!(command, Command::Cancel(_)).then_some(Command::Snapshot)
        }),
        ("waits never end", |command| matches!(command, Command::TickQueue).then_some(Command::Snapshot)),
        ("use is not counted", |command| matches!(command, Command::Use(..)).then_some(Command::Snapshot)),
        ("use is another user's", |command| match command {
            Command::Use(tenant, _, used) => Some(Command::Use(tenant.clone(), "ada".into(), *used)),
            _ => None,
        }),
    ];
    for (name, fault) in faults {
        assert!((1..=20).any(|seed| run(seed, Scene::Queue, fault).is_err()), "unnoticed: {name}");
    }
}

/// Gives the names of what the auditor has had to judge.
pub fn run(seed: u64, scene: Scene, fault: Fault) -> Result<Vec<&'static str>, String> {
    let for_ever = Duration::from_secs(1 << 30);
    let settings = Settings {
        suspect_after: for_ever,
        lost_after: for_ever,
        notice: Duration::from_secs(seed % 2),
        wait_grace: Duration::from_secs(6),
        // Under the shorter one, requests are soon due.
        queue_patience: Duration::from_secs(if scene == Scene::Colleagues && seed % 2 == 1 { 5 } else { 30 }),
        share_half_life: Duration::from_secs(20),
        policy: Policy::ALL[seed as usize % Policy::ALL.len()],
        queue_policy: [QueuePolicy::Easy, QueuePolicy::Short, QueuePolicy::Easy, QueuePolicy::Fifo]
            [seed as usize / 3 % 4],
        ..Settings::default()
    };
    let (mut crowd, mut store) = (Crowd::new(seed, scene), Store::new(settings.clone()));
    let (mut ledger, mut auditor) = (Ledger::new(LEDGER_ID, settings.clone()), QueueAuditor::new(settings));
    // With bookings, most steps are ticks in which nothing happens.
    let steps = if scene == Scene::Bookings { 1500 } else { 400 };
    for step in 1..=steps {
        let command = crowd.next(&auditor, ledger.next_tick());
        let checked = catch_unwind(AssertUnwindSafe(|| {
            match command {
                Command::Snapshot => store.snapshot(&ledger),
                Command::Restart { from_snapshot } => ledger = store.recover(from_snapshot, ledger.now()),
                _ => {}
            }
            let before = ledger.steps();
            let answer = fault(&command).as_ref().unwrap_or(&command).perform(&mut ledger, &BTreeMap::new());
            // A broker that starts has read the clock before it ends a call.
            if !matches!(command, Command::Restart { .. }) {
                ledger.settle();
            }
            assert!(
                ledger.steps() - before <= crate::MOST_STEPS,
                "Prompt: {} steps",
                ledger.steps() - before
            );
            let events = ledger.take_events();
            auditor.audit(&command, &answer, &events);
            store.append(&events);
            if scene == Scene::Queue || !events.is_empty() || matches!(command, Command::Restart { .. }) {
                auditor.inspect(&ledger.view());
                store.assert_equals(&ledger);
                ledger.cross_check();
            }
            if step == steps {
                store.assert_replays_at_any_cut(&ledger);
            }
        }));
        checked.map_err(|_| format!("ALLOT_MODEL_SEEDS={seed} fails at step {step}: {command:?}"))?;
    }
    Ok(auditor.judged.into_iter().collect())
}
