//! Drives the real ledger with random commands, while an auditor checks every answer and event.
//!
//! A failure names its seed and step. `ALLOT_MODEL_SEEDS=17` runs that seed alone, and
//! `ALLOT_MODEL_SEEDS=1-5000` searches further than the usual run.

mod auditor;
mod bookings;
mod command;
mod coverage;
mod crowd;
mod faults;
mod generate;
mod store;
mod waiting;
mod world;

use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use allotment_ledger::{Ledger, Policy, Settings};

use auditor::Auditor;
use command::Command;
use coverage::Coverage;
use store::Store;
use world::World;

const LEDGER_ID: u64 = 0xabcd_ef01_2345_6789;

struct Shape {
    nodes: usize,
    steps: usize,
    /// The checks that read the whole ledger run at every this many steps.
    inspect_every: usize,
}

#[test]
fn small_clusters_keep_every_promise() {
    let (mut coverage, chosen) = (Coverage::default(), chosen_seeds());
    for seed in chosen.clone().unwrap_or(1..=32) {
        // The policy goes round with each seed, and the size with each round.
        let nodes = [1, 3, 6, 10][seed as usize / Policy::ALL.len() % 4];
        run(seed, &Shape { nodes, steps: 400, inspect_every: 1 }, &mut coverage, |_| None).unwrap();
    }
    if chosen.is_none() {
        coverage.assert_complete();
    }
}

/// Large enough that the index uses bitmaps for labels, and more than one cache line of each.
#[test]
fn large_clusters_keep_every_promise() {
    let (mut coverage, chosen) = (Coverage::default(), chosen_seeds());
    for seed in chosen.clone().unwrap_or(1..=Policy::ALL.len() as u64) {
        run(seed, &Shape { nodes: 600, steps: 1400, inspect_every: 200 }, &mut coverage, |_| None).unwrap();
    }
    if chosen.is_none() {
        coverage.assert_has(["Granted", "NotNow", "Never", "Ended(Released)", "Suspect", "Removed"]);
    }
}

fn chosen_seeds() -> Option<RangeInclusive<u64>> {
    let seeds = std::env::var("ALLOT_MODEL_SEEDS").ok()?;
    let (first, last) = seeds.split_once('-').unwrap_or((&seeds, &seeds));
    let number = |text: &str| text.parse().expect("ALLOT_MODEL_SEEDS is N or FIRST-LAST");
    Some(number(first)..=number(last))
}

/// Gives the ledger another command than the auditor is told of, to stand for a bug.
type Fault = fn(&Command) -> Option<Command>;

fn run(seed: u64, shape: &Shape, coverage: &mut Coverage, fault: Fault) -> Result<(), String> {
    let settings = Settings {
        suspect_after: Duration::from_secs(3),
        lost_after: Duration::from_secs(8),
        remove_ephemeral_after: Duration::from_secs(6),
        notice: Duration::from_secs(seed % 3),
        keep_keys: 5,
        keep_reports: 3,
        max_allocations: if seed % 7 == 6 { 6 } else { 10_000 },
        policy: Policy::ALL[seed as usize % Policy::ALL.len()],
        ..Settings::default()
    };
    let mut world = World::new(seed, shape.nodes);
    let mut ledger = Ledger::new(LEDGER_ID, settings.clone());
    let mut store = Store::new(settings.clone());
    let mut auditor = Auditor::new(settings);
    for step in 1..=shape.steps {
        let command = world.next(&auditor);
        let checked = catch_unwind(AssertUnwindSafe(|| {
            match command {
                Command::Snapshot => store.snapshot(&ledger),
                Command::Restart { from_snapshot } => ledger = store.recover(from_snapshot, ledger.now()),
                _ => {}
            }
            let answer = fault(&command).as_ref().unwrap_or(&command).perform(&mut ledger, &world.liveness);
            let events = ledger.take_events();
            coverage.note(&command, &answer, &events, &ledger);
            auditor.audit(&command, &answer, &events);
            store.append(&events);
            if step % shape.inspect_every == 0 {
                auditor.inspect(&ledger.view());
                store.assert_equals(&ledger);
                ledger.cross_check();
            }
            if step == shape.steps {
                store.assert_replays_at_any_cut(&ledger);
            }
        }));
        checked.map_err(|_| format!("ALLOT_MODEL_SEEDS={seed} fails at step {step}: {command:?}"))?;
    }
    Ok(())
}
