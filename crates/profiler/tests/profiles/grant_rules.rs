//! IdleAllocation, OverRequested and OverUse, each on both sides of its thresholds.

use allotment_profiler::is_idle;

use super::RuleStatus::*;
use super::*;

#[test]
fn idle_allocation_fires_after_its_patience_in_a_row_and_tells_the_longest_stretch() {
    let (idle, busy) = (using(0, MIB, &[]), using(1000, MIB, &[]));
    let mut run = Run::new("IdleAllocation", &[grant(2000, 0, &[])]);
    assert_eq!(
        run.push("a", [times(119, idle.clone()), vec![busy], times(119, idle.clone())].concat()),
        InProgress
    );
    assert_eq!(run.push("a", [Sample::default()]), InProgress);
    assert_eq!(run.push("a", [idle.clone()]), IssuesFound);
    run.push("a", times(120, idle));
    expect(run.finish(), IssuesFound, "2 CPUs idle for 2m (240 samples in a row)");
}

#[test]
fn cards_decide_what_is_idle_and_without_them_the_cpu_and_io_do() {
    let (host, cards) = (grant(64_000, 0, &[]), grant(1000, 0, &[1000, 1000]));
    let writing = |kib: u64| Sample { written: Some(Bytes(kib << 10)), ..using(0, 0, &[]) };
    for (placement, sample, idle) in [
        (&host, using(49, GIB, &[]), Some(true)),
        (&host, using(50, GIB, &[]), Some(false)),
        (&grant(100, 0, &[]), using(5, 0, &[]), Some(false)),
        (&host, writing(100), Some(true)),
        (&host, writing(101), Some(false)),
        (&host, Sample { io_wait: Some(900), ..writing(0) }, Some(false)),
        (&host, Sample::default(), None),
        (&cards, using(1000, 0, &[(10, 90 * GIB), (0, 0)]), Some(true)),
        (&cards, using(0, 0, &[(0, 0), (20, 0)]), Some(false)),
        (&cards, using(0, 0, &[(0, 0), (0, 0), (900, 0)]), Some(true)),
        (&cards, using(0, 0, &[(0, 0)]), None),
        (&cards, using(0, 0, &[(900, 0)]), Some(false)),
    ] {
        assert_eq!(is_idle(&sample, std::slice::from_ref(placement)), idle, "{sample:?}");
        let status = idle.map_or(Stopped, |idle| if idle { IssuesFound } else { NoIssuesFound });
        expect(judged("IdleAllocation:patience=3", placement, times(3, sample)), status, "");
    }
}

#[test]
fn over_requested_waits_for_the_end_and_advises_the_peak_with_headroom() {
    let mut run = Run::new("OverRequested", &[grant(2000, 4 * GIB, &[])]);
    let samples = [times(20, using(3, MIB, &[])), vec![using(3, 500 * MIB, &[])]].concat();
    assert_eq!(run.push("a", samples), InProgress);
    assert_eq!(run.finish().advice, "Next time, ask for `--cpus 1 --memory 600M`.");
}

#[test]
fn over_requested_judges_each_granted_resource_and_no_other() {
    let (card, four) = (grant(1000, 0, &[1000]), grant(1000, 0, &[1000; 4]));
    for (placement, sample, advice) in [
        (&grant(1000, 0, &[]), using(1000, MIB, &[]), None),
        (&grant(1000, 0, &[]), using(300, MIB, &[]), None),
        (&grant(2000, 0, &[]), using(1020, MIB, &[]), Some("`--cpus 1.5`")),
        (&grant(20_000, 0, &[]), using(11_999, MIB, &[]), Some("`--cpus 15`")),
        (&grant(20_000, 0, &[]), using(12_000, MIB, &[]), None),
        (&grant(1000, 10 * GIB, &[]), using(1000, 2 * GIB, &[]), Some("`--memory 2.5G`")),
        (&grant(1000, 10 * GIB, &[]), using(1000, 6 * GIB, &[]), None),
        (&grant(1000, 40 * MIB, &[]), using(1000, MIB, &[]), None),
        (&card, using(1000, 0, &[(50, 20 * GIB)]), Some("`--gpus 0.25`")),
        (&card, using(1000, 0, &[(50, 70 * GIB)]), None),
        (&card, using(1000, 0, &[(0, 0)]), Some("no GPU")),
        (&grant(1000, 0, &[500]), using(1000, 0, &[(100, GIB)]), Some("`--gpus 0.15`")),
        (&grant(1000, 0, &[250]), using(1000, 0, &[(250, GIB)]), None),
        (&four, using(1000, 0, &[(900, GIB), (0, GIB), (0, 50 * GIB), (0, 0)]), Some("`--gpus 2`")),
    ] {
        let verdict = judged("OverRequested", placement, times(10, sample));
        expect(verdict, if advice.is_some() { IssuesFound } else { NoIssuesFound }, advice.unwrap_or(""));
    }
    expect(judged("OverRequested", &card, times(10, using(1000, 0, &[]))), Stopped, "GPU use");
    let generous = judged("OverRequested:headroom=300", &grant(8000, 0, &[]), times(10, using(3000, 0, &[])));
    expect(generous, NoIssuesFound, "");
}

#[test]
fn over_use_fires_above_its_tolerance() {
    let (host, quarter) = (grant(1000, 1000 * MIB, &[]), grant(1000, 0, &[250]));
    for (placement, sample, found) in [
        (&host, using(1100, 1100 * MIB, &[]), None),
        (&host, using(1101, 0, &[]), Some("1.101 CPUs with 1 CPU granted")),
        (&host, using(0, 1101 * MIB, &[]), Some("--memory")),
        (&host, using(0, 0, &[(0, 0)]), None),
        (&host, using(0, 0, &[(0, GIB)]), Some("not granted")),
        (&quarter, using(0, 99 * GIB, &[(275, 27 * GIB)]), None),
        (&quarter, using(0, 0, &[(280, 0)]), Some("28% of the time of GPU 0 with 25% granted")),
        (&quarter, using(0, 0, &[(0, 28 * GIB)]), Some("28 GiB of the memory of GPU 0")),
    ] {
        let verdict = judged("OverUse", placement, times(10, sample));
        expect(verdict, if found.is_some() { IssuesFound } else { NoIssuesFound }, found.unwrap_or(""));
    }
    let bursts = (0..100).map(|at| using(if at % 10 == 0 { 1000 } else { 4000 }, 0, &[]));
    expect(judged("OverUse", &host, bursts), NoIssuesFound, "");
    expect(judged("OverUse", &quarter, times(10, using(0, 0, &[]))), Stopped, "shared GPU");
}

#[test]
fn a_resize_moves_the_limits_and_keeps_what_is_known_of_the_cards_that_stay() {
    let mut run = Run::new("OverUse", &[grant(4000, 0, &[])]);
    assert_eq!(run.push("a", times(20, using(4000, 0, &[]))), InProgress);
    run.profile.resize(&[grant(1000, 0, &[])]);
    assert_eq!(run.push("a", times(10, using(4000, 0, &[]))), IssuesFound);

    let mut placement = grant(1000, 0, &[1000; 3]);
    let mut run = Run::new("OverRequested", std::slice::from_ref(&placement));
    run.push("a", times(10, using(1000, 0, &[(0, 0), (0, 0), (900, 0)])));
    placement.gpus = placement.gpus[1..].into();
    run.profile.resize(&[placement]);
    expect(run.finish(), IssuesFound, "1 of 2 GPUs");
}

#[test]
fn a_long_gap_voids_claims_about_the_peak_and_a_short_one_is_mentioned() {
    let judge = |rule, cpu, unseen| {
        let mut run = Run::new(rule, &[grant(4000, GIB, &[])]);
        run.push("a", times(200, using(cpu, MIB, &[])));
        run.profile.set_unseen(Duration::from_secs(unseen));
        run.finish()
    };
    expect(judge("OverRequested", 10, 10), IssuesFound, "No sample covers 10s of its 1m50s");
    expect(judge("OverRequested", 10, 20), Stopped, "peak is unknown");
    expect(judge("OverUse", 10, 20), Stopped, "peak is unknown");
    expect(judge("OverUse", 8000, 20), IssuesFound, "No sample covers");
    expect(judge("IdleAllocation", 2000, 20), NoIssuesFound, "No sample covers");
}

#[test]
fn a_rule_that_finds_nothing_says_only_what_it_saw() {
    let (core, card) = (grant(1000, 0, &[]), grant(1000, 0, &[1000]));
    let start_up = [times(10, using(0, 0, &[(0, 0)])), times(40, using(0, 0, &[(0, 90 * GIB)]))].concat();
    for (rule, placement, samples, words) in [
        ("OverRequested", &core, times(10, using(2, 0, &[])), "used 0.002 of 1 CPU. Much was unused"),
        (
            "OverRequested",
            &grant(1000, 40 * MIB, &[]),
            times(10, using(900, MIB, &[])),
            "40 MiB of memory. Much",
        ),
        (
            "OverRequested",
            &card,
            times(10, using(900, 0, &[(50, 70 * GIB)])),
            "at most 5% busy and 70% full.",
        ),
        ("OverUse", &core, times(10, using(1090, 0, &[])), "never more than 10% over"),
        ("OverUse", &core, times(10, using(0, 99 * GIB, &[])), "memory was not judged"),
        ("OverUse", &grant(10, 0, &[]), times(10, using(40, 0, &[])), "0.05 CPUs do not count"),
        ("GPUMemoryIncrease:patience=40", &card, start_up, "From sample 40 on"),
        (
            "BatchSize:patience=5",
            &card,
            times(5, using(4000, 0, &[(0, 0)])),
            "100% or more of the granted CPU",
        ),
    ] {
        expect(judged(rule, placement, samples), NoIssuesFound, words);
    }
    let busy = judged("OverRequested", &core, times(10, using(990, 0, &[])));
    assert_eq!(busy.message, "At most, it used 0.99 of 1 CPU.");
}
