//! SageMaker's rules, each on both sides of its thresholds.

use super::RuleStatus::*;
use super::*;

fn busy(millis: u64) -> Sample {
    using(0, 0, &[(millis, 0)])
}

#[test]
fn low_gpu_utilization_fires_below_its_p95_as_soon_as_its_patience_is_up() {
    let mut run = Run::new("LowGPUUtilization:patience=5", &[grant(1000, 0, &[1000])]);
    assert_eq!(run.push("a", times(4, busy(690))), InProgress);
    assert_eq!(run.push("a", [busy(690)]), IssuesFound);
    run.push("a", times(600, busy(1000)));
    expect(run.finish(), IssuesFound, "69%");
    expect(
        judged("LowGPUUtilization:patience=5", &grant(1000, 0, &[1000]), times(50, busy(700))),
        NoIssuesFound,
        "",
    );
}

#[test]
fn low_gpu_utilization_finds_stalls_and_forgives_a_slow_start() {
    let card = grant(1000, 0, &[1000]);
    let bursts = |low| (0..1000).map(move |at| busy(if at % 10 == 0 { low } else { 950 }));
    expect(judged("LowGPUUtilization", &card, bursts(90)), IssuesFound, "stalls");
    expect(judged("LowGPUUtilization", &card, bursts(100)), NoIssuesFound, "");
    expect(
        judged("LowGPUUtilization", &card, [times(500, busy(0)), times(500, busy(950))].concat()),
        NoIssuesFound,
        "",
    );
    let first_is_zero = [vec![busy(0)], times(9, busy(950))].concat();
    expect(judged("LowGPUUtilization:patience=5", &card, first_is_zero), NoIssuesFound, "");
}

#[test]
fn low_gpu_utilization_measures_a_part_of_a_card_against_that_part() {
    let quarter = grant(1000, 0, &[250]);
    expect(judged("LowGPUUtilization:patience=5", &quarter, times(5, busy(250))), NoIssuesFound, "100%");
    expect(judged("LowGPUUtilization:patience=5", &quarter, times(5, busy(50))), IssuesFound, "20%");
    expect(
        judged("LowGPUUtilization:patience=5", &grant(1000, 0, &[]), times(5, busy(0))),
        Stopped,
        "No GPU",
    );
}

#[test]
fn a_bottleneck_needs_a_high_cause_and_a_low_gpu_for_more_than_half_the_time() {
    for (rule, cpu, io_wait, gpu, held_up, status) in [
        ("CPUBottleneck", 3640, 0, 90, 6, IssuesFound),
        ("CPUBottleneck", 3640, 0, 90, 5, NoIssuesFound),
        ("CPUBottleneck", 3600, 900, 90, 10, NoIssuesFound),
        ("CPUBottleneck", 3640, 0, 100, 10, NoIssuesFound),
        ("IOBottleneck", 0, 510, 90, 6, IssuesFound),
        ("IOBottleneck", 0, 510, 90, 5, NoIssuesFound),
        ("IOBottleneck", 4000, 500, 90, 10, NoIssuesFound),
        ("IOBottleneck", 0, 510, 100, 10, NoIssuesFound),
    ] {
        let waiting = Sample { io_wait: Some(io_wait), ..using(cpu, 0, &[(gpu, 0)]) };
        let samples =
            [times(held_up, waiting), times(10 - held_up, Sample { io_wait: Some(0), ..busy(900) })];
        expect(
            judged(&format!("{rule}:patience=10"), &grant(4000, 0, &[1000]), samples.concat()),
            status,
            "",
        );
    }
}

#[test]
fn gpu_memory_increase_fires_on_a_jump_after_its_patience() {
    let step = |from, to| {
        [times(30, using(0, 0, &[(0, from * GIB)])), times(30, using(0, 0, &[(0, to * GIB)]))].concat()
    };
    let mut card = grant(1000, 0, &[1000]);
    expect(
        judged("GPUMemoryIncrease:patience=5", &card, step(20, 26)),
        IssuesFound,
        "from 20 GiB to 26 GiB, by 6%",
    );
    expect(judged("GPUMemoryIncrease:patience=5", &card, step(20, 25)), NoIssuesFound, "");
    expect(judged("GPUMemoryIncrease:patience=1", &card, step(60, 20)), NoIssuesFound, "");
    expect(judged("GPUMemoryIncrease:patience=50", &card, step(0, 60)), NoIssuesFound, "");
    expect(judged("GPUMemoryIncrease:patience=5,window=500", &card, step(20, 30)), IssuesFound, "");
    card.gpus[0].memory = Bytes(0);
    expect(judged("GPUMemoryIncrease:patience=5", &card, step(20, 22)), IssuesFound, "10% of what it held");
}

#[test]
fn load_balancing_finds_the_two_cards_that_differ_most() {
    let cards = grant(1000, 0, &[1000; 3]);
    let steady = |a, b, c| times(5, using(0, 0, &[(a, 0), (b, 0), (c, 0)]));
    let verdict = judged("LoadBalancing:patience=5", &cards, steady(900, 870, 1000));
    expect(verdict, IssuesFound, "GPU 2 was 100% busy on average and GPU 1 was 87%");
    expect(judged("LoadBalancing:patience=5", &cards, steady(900, 880, 1000)), NoIssuesFound, "0.48");
    expect(judged("LoadBalancing:patience=5", &cards, steady(740, 750, 760)), NoIssuesFound, "");
    expect(
        judged("LoadBalancing:patience=5,threshold=100%", &cards, steady(0, 500, 1000)),
        NoIssuesFound,
        "",
    );
    let same_mean = (0..10).map(|at| using(0, 0, &[(500, 0), (500, 0), (at % 2 * 1000, 0)]));
    expect(judged("LoadBalancing:patience=10", &cards, same_mean), IssuesFound, "GPU 2");
    expect(
        judged("LoadBalancing:patience=5", &grant(1000, 0, &[1000]), times(5, busy(0))),
        Stopped,
        "One GPU",
    );
}

#[test]
fn batch_size_fires_only_when_all_three_are_low() {
    for (cpu, gpu, memory, status) in [
        (690, 690, 69, IssuesFound),
        (700, 690, 69, NoIssuesFound),
        (690, 700, 69, NoIssuesFound),
        (690, 690, 70, NoIssuesFound),
    ] {
        let samples = times(5, using(cpu, 0, &[(gpu, memory * GIB), (0, 0)]));
        expect(judged("BatchSize:patience=5", &grant(1000, 0, &[1000, 1000]), samples), status, "");
    }
}

#[test]
fn overall_system_usage_only_reports() {
    let verdict = judged(
        "OverallSystemUsage:patience=2",
        &grant(8000, 0, &[]),
        [using(0, MIB, &[]), using(500, MIB, &[])],
    );
    expect(verdict, NoIssuesFound, "CPUs: mean 0.25, peak 0.5, of 8. Memory: mean 1 MiB, peak 1 MiB.");
}
