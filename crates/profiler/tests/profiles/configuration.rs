//! Rules as people type them, the refusal of bad ones, and what all rules have in common.

use allotment_profiler::check_builtin;
use allotment_resources::{BUILTIN, ProfilerRuleConfiguration};

use super::RuleStatus::*;
use super::*;

const PATIENCES: [(&str, usize); 11] = [
    ("IdleAllocation", 120),
    ("OverRequested", 10),
    ("OverUse", 10),
    ("LowGPUUtilization", 1000),
    ("CPUBottleneck", 1000),
    ("IOBottleneck", 1000),
    ("GPUMemoryIncrease", 1000),
    ("LoadBalancing", 1000),
    ("BatchSize", 1000),
    ("OverallSystemUsage", 1000),
    ("ProfilerReport", 1000),
];

#[test]
fn every_rule_is_stopped_one_sample_short_of_its_patience_and_says_why() {
    let placement = grant(2000, GIB, &[1000, 1000]);
    let healthy = Sample { io_wait: Some(0), ..using(1800, 900 * MIB, &[(950, 80 * GIB); 2]) };
    for (name, default) in PATIENCES {
        for (rule, patience) in [(name.to_owned(), default), (format!("{name}:patience=5"), 5)] {
            expect(judged(&rule, &placement, []), Stopped, "Too few samples");
            let short = judged(&rule, &placement, times(patience - 1, healthy.clone()));
            expect(short, Stopped, &format!("it got {}, and its patience is {patience}", patience - 1));
            expect(judged(&rule, &placement, times(patience, healthy.clone())), NoIssuesFound, "");
        }
    }
}

#[test]
fn every_rule_is_stopped_by_samples_that_measure_nothing_and_by_a_grant_of_no_node() {
    for (name, _) in PATIENCES {
        let rule = format!("{name}:patience=3");
        let verdict = judged(&rule, &grant(1000, GIB, &[1000, 1000]), times(9, Sample::default()));
        expect(verdict, Stopped, "No sample measured");
        let mut run = Run::new(&rule, &[]);
        run.push("a", times(9, using(0, 0, &[])));
        assert_eq!(run.finish().status, Stopped, "{name}");
    }
}

#[test]
fn names_and_values_are_read_as_people_type_them() {
    let clean = parse_rule("LowGPUUtilization:threshold_p95=70,patience=5").unwrap();
    assert_eq!(parse_rule(" low_gpu_utilization : Patience = 5; THRESHOLD-P95=70, ").unwrap(), clean);
    assert_eq!((clean.rule_configuration_name.as_str(), clean.is_builtin()), ("LowGPUUtilization", true));
    assert_eq!(check_builtin(&clean), Ok(()));
    for value in ["60", "60.0", "60%", "60 %", "+6e1"] {
        let rule = format!("LowGPUUtilization:patience=5.0,threshold_p95={value}");
        for (busy, status) in [(590, IssuesFound), (600, NoIssuesFound)] {
            expect(judged(&rule, &grant(1000, 0, &[1000]), times(5, using(0, 0, &[(busy, 0)]))), status, "");
        }
    }
    let named =
        judged("nap:rule_to_invoke=idleallocation,patience=1", &grant(1000, 0, &[]), [using(0, 0, &[])]);
    assert_eq!((named.name.as_str(), named.status), ("nap", IssuesFound));
}

#[test]
fn a_bad_rule_is_refused_with_the_valid_choices() {
    for (text, field, choices) in [
        ("Idle", "rule_configuration_name", "IdleAllocation, OverRequested,"),
        ("", "rule_configuration_name", "or ProfilerReport"),
        ("x:rule_to_invoke=y", "[\"rule_to_invoke\"]", "LoadBalancing"),
        ("OverUse:window=3", "[\"window\"]", "tolerance and patience"),
        ("OverUse:patience", "rule_parameters", "KEY=VALUE"),
        ("OverUse:patience=1,PATIENCE=2", "[\"PATIENCE\"]", "twice"),
        ("OverUse:patience=0", "[\"patience\"]", "from 1 to 1000000000"),
        ("OverUse:patience=1.5", "[\"patience\"]", "whole number"),
        ("OverUse:patience=1e30", "[\"patience\"]", "from 1 to"),
        ("OverUse:tolerance=NaN", "[\"tolerance\"]", "from 0 to 1000"),
        ("BatchSize:window=10001", "[\"window\"]", "from 1 to 10000"),
        ("BatchSize:cpu_threshold_p95=-1", "[\"cpu_threshold_p95\"]", "from 0 to 100"),
        ("CPUBottleneck:threshold=inf", "[\"threshold\"]", "from 0 to 100"),
        ("LoadBalancing:threshold=50", "[\"threshold\"]", "from 0 to 1"),
        ("IdleAllocation:io_per_second=5", "[\"io_per_second\"]", "100KiB"),
        ("ProfilerReport:window=5", "[\"window\"]", "IdleAllocation_patience"),
        ("ProfilerReport:OverUse_window=5", "[\"OverUse_window\"]", "OverUse_tolerance"),
        ("OverUse:\x1b[2J=1", "[\"\\u{1b}[2J\"]", "tolerance"),
    ] {
        let error = parse_rule(text).unwrap_err();
        assert!(error.field.ends_with(field) && error.problem.contains(choices), "{text}: {error}");
    }
}

#[test]
fn custom_rules_keep_their_index_and_an_unchecked_rule_is_an_error() {
    let rule = |image: &str| ProfilerRuleConfiguration {
        rule_configuration_name: "mine".into(),
        rule_evaluator_image: image.into(),
        ..ProfilerRuleConfiguration::default()
    };
    let rules = [rule("custom"), parse_rule("OverUse").unwrap(), rule(BUILTIN)];
    let mut profile = Profile::new(&rules, &[grant(1000, 0, &[])], PERIOD);
    profile.finish();
    let statuses: Vec<_> =
        profile.take_verdicts().into_iter().map(|(at, verdict)| (at, verdict.status)).collect();
    assert_eq!(statuses, [(1, Stopped), (2, Error)]);
    profile.finish();
    assert_eq!(profile.take_verdicts(), []);
}

#[test]
fn profiler_report_passes_over_rules_that_do_not_apply() {
    let busy = times(5, using(1000, MIB, &[]));
    let verdict = judged("ProfilerReport:patience=5", &grant(1000, 0, &[]), busy.clone());
    assert_eq!(verdict.parts.iter().filter(|part| part.message == "No GPU is granted.").count(), 6);
    expect(verdict, NoIssuesFound, "IdleAllocation, OverRequested, OverUse and OverallSystemUsage found no");

    let one_gpu = grant(1000, 0, &[1000]);
    let verdict = judged("ProfilerReport:patience=5", &one_gpu, times(5, using(500, 0, &[(900, 90 * GIB)])));
    expect(verdict, NoIssuesFound, "IOBottleneck lacked");
    expect(judged("ProfilerReport:patience=5", &one_gpu, busy), Stopped, "No sample measured GPU use");
}

#[test]
fn profiler_report_takes_overrides_and_tells_of_each_finding_as_it_comes() {
    let rule = "ProfilerReport:patience=8,idleallocation_patience=3,BatchSize_gpu_threshold_p95=0";
    let mut run = Run::new(rule, &[grant(1000, 0, &[1000])]);
    let idle = using(0, 0, &[(0, 0)]);
    assert_eq!(run.push("a", times(2, idle.clone())), InProgress);
    run.push("a", [idle.clone()]);
    expect(run.verdict.clone(), IssuesFound, "IdleAllocation found");
    run.push("a", times(5, idle));
    expect(run.verdict.clone(), IssuesFound, "IdleAllocation and LowGPUUtilization found");
    let verdict = run.finish();
    assert!(verdict.parts.len() == 10 && verdict.parts.iter().all(|part| part.status.is_final()));
    expect(verdict, IssuesFound, "ask for no GPU");
}

#[test]
fn a_default_counts_as_given_only_where_it_overrides_another_value() {
    let form = |text| allotment_profiler::normalized(&allotment_profiler::parse_rule(text).unwrap());
    assert_eq!(form("OverUse:patience=10"), form("OverUse"));
    assert_ne!(form("OverUse:patience=11"), form("OverUse"));
    assert_ne!(form("ProfilerReport:patience=10"), form("ProfilerReport"));
    assert_ne!(form("ProfilerReport:patience=3,OverUse_patience=10"), form("ProfilerReport:patience=3"));
}
