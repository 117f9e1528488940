//! Allocations on several nodes, and samples that no honest node would send.

use allotment_profiler::is_idle;
use allotment_resources::limits::MAX_TEXT;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::RuleStatus::*;
use super::*;

/// Two processes on each of the nodes `n0`, `n1` and so on.
fn gang(nodes: usize, each: &ResourceAllocated) -> Vec<ResourceAllocated> {
    (0..nodes)
        .map(|at| ResourceAllocated { node: format!("n{at}").into(), processes: 2, ..each.clone() })
        .collect()
}

#[test]
fn a_sample_of_the_whole_is_the_sum_of_one_from_each_node() {
    let placements = gang(4096, &grant(2000, 0, &[1000]));
    let mut run = Run::new("ProfilerReport:patience=1", &placements);
    assert_eq!(run.profile.push(&"stranger".into(), using(1, 1, &[])), None);
    let mut sums =
        placements.iter().map(|placement| run.profile.push(&placement.node, using(10, MIB, &[(0, 0)])));
    let sum = sums.nth(4095).unwrap().unwrap();
    assert_eq!((sum.cpu, sum.memory, sum.gpus.len()), (Some(Millicores(40_960)), Some(Bytes(4 * GIB)), 4096));
    assert_eq!((is_idle(&sum, &placements), run.report().samples), (Some(true), 1));
}

#[test]
fn batches_from_one_node_after_another_line_up() {
    let mut run = Run::new("IdleAllocation:patience=60", &gang(2, &grant(2000, 0, &[])));
    assert_eq!(run.push("n0", times(60, using(0, 0, &[]))), InProgress);
    assert_eq!(run.push("n1", times(60, using(0, 0, &[]))), IssuesFound);
}

#[test]
fn a_node_that_returns_from_an_outage_joins_the_present_round() {
    let mut run = Run::new("OverallSystemUsage", &gang(2, &grant(2000, 0, &[])));
    run.push("n0", (1..=30).map(|cpu| using(cpu, 0, &[])));
    run.profile.catch_up(&"n1".into());
    assert_eq!(run.profile.push(&"n1".into(), using(1000, 0, &[])).unwrap().cpu, Some(Millicores(1030)));
    assert_eq!(run.report().samples, 30);
}

#[test]
fn a_silent_node_neither_stalls_the_others_nor_passes_for_idle() {
    let placements = gang(2, &grant(2000, 0, &[]));
    assert_eq!(Run::new("OverUse", &placements).push("n0", times(65, using(3000, 0, &[]))), IssuesFound);
    for rule in ["IdleAllocation:patience=5", "OverRequested"] {
        for samples in [20, 200] {
            let mut run = Run::new(rule, &placements);
            run.push("n0", times(samples, using(0, 0, &[])));
            assert_eq!(run.report().samples, samples as u64);
            expect(run.finish(), Stopped, "on every node");
        }
    }

    let mut run = Run::new("IdleAllocation:patience=5", &placements);
    run.push("n0", times(100, using(0, 0, &[])));
    let partial = run.profile.push(&"n0".into(), using(0, 0, &[])).unwrap();
    assert_eq!(is_idle(&partial, &placements), None);
    run.push("n1", times(5, using(0, 0, &[])));
    assert_eq!(run.push("n0", times(5, using(0, 0, &[]))), IssuesFound);
}

#[test]
fn advice_for_a_gang_is_for_each_process_and_fits_the_neediest_node() {
    let mut placements = gang(2, &grant(16_000, 16 * GIB, &[1000; 4]));
    let advice = |placements: &[ResourceAllocated]| {
        let mut run = Run::new("OverRequested", placements);
        run.push("n0", times(10, using(3000, 100 * MIB, &[(50, 0), (50, 0), (0, 0), (0, 0)])));
        run.push("n1", times(10, using(1000, 1000 * MIB, &[(50, 0), (0, 0), (0, 0), (0, 0)])));
        run.finish().advice
    };
    assert_eq!(
        advice(&placements),
        "Next time, ask for `--cpus 2 --memory 600M --gpus 1` for each of the 4 processes."
    );
    placements[1].part = 1;
    assert_eq!(
        advice(&placements),
        "Next time, ask for `--cpus 5 --memory 1.5G --gpus 3` over all of its parts."
    );
}

#[test]
fn extreme_samples_and_resizes_still_give_a_report_that_the_api_can_carry() {
    for seed in 0..40 {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut pick = |choices: &[u64]| choices[rng.random_range(0..choices.len())];
        let amounts = [0, 1, 999, GIB, i64::MAX as u64, u64::MAX];
        let mut run = Run::new(&format!("ProfilerReport:patience={}", pick(&[1, 3])), &[]);
        for step in 0..200 {
            if step % 70 == 0 {
                let cards = vec![pick(&[0, 1, 250, 1000]); pick(&[0, 1, 3]) as usize];
                let each = grant(pick(&amounts), pick(&amounts), &cards);
                run.profile.resize(&gang(pick(&[1, 2, 3]) as usize, &each));
            }
            let cards = vec![(pick(&amounts), pick(&amounts)); pick(&[0, 1, 3, 200]) as usize];
            let sample = Sample {
                unix_ms: pick(&amounts) as i64 ^ -(pick(&[0, 1]) as i64),
                read: Some(Bytes(pick(&amounts))),
                io_wait: Some(pick(&amounts) as u16),
                processes: Some(pick(&amounts) as u32),
                ..using(pick(&amounts), pick(&amounts), &cards)
            };
            run.push(&format!("n{}", pick(&[0, 0, 1, 2])), [sample]);
        }
        let report = run.report();
        for used in &report.usage {
            assert!(used.mean.max(used.p95) <= used.peak, "seed {seed}: {used:?}");
            assert!(i64::try_from(used.peak.max(used.granted)).is_ok(), "seed {seed}: {used:?}");
        }
        assert!(run.verdict.message.len().max(run.verdict.advice.len()) <= MAX_TEXT, "seed {seed}");
        let html = report.html();
        assert!(!html.contains("NaN") && !html.contains("inf%"), "seed {seed}");
    }
}
