//! The JSON and the page.

use allotment_resources::ProfilerRuleConfiguration;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::*;

#[test]
fn json_has_its_promised_keys_and_reads_back_the_same() {
    let mut run = Run::new("IdleAllocation:patience=2", &[grant(2000, 0, &[])]);
    run.push("a", [using(10, 100, &[]), using(30, 100, &[])]);
    let report = run.report();
    let value: Value = serde_json::from_str(&report.json()).unwrap();
    assert_eq!(value["rules"][0]["name"], "IdleAllocation");
    assert_eq!(value["rules"][0]["status"], "IssuesFound");
    assert_eq!(value["configurations"][0]["rule_parameters"]["patience"], "2");
    assert_eq!(
        value["usage"][0],
        json!({"name": "cpu_millis", "granted": 2000, "mean": 20, "p95": 30, "peak": 30})
    );
    assert_eq!(
        value["series"][0]["points"][1],
        json!({"elapsed_ms": 1000, "mean": 30, "peak": 30, "granted": 2000})
    );
    assert_eq!(Report::from_json(&report.json()).unwrap(), report);
    assert!(Report::from_json("{}").is_err());

    assert_eq!(report.only(&["IdleAllocation".into()]), report);
    assert!(!report.only(&["other".into()]).json().contains("IdleAllocation"));
}

#[test]
fn a_long_history_is_thinned_and_keeps_its_peak_and_its_percentile() {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let mut cpus: Vec<u64> = (0..20_001).map(|_| rng.random_range(0..4000)).collect();
    cpus[7777] = 9000;
    let mut run = Run::new("OverallSystemUsage", &[grant(4000, 0, &[])]);
    run.push("a", cpus.iter().map(|&cpu| using(cpu, 0, &[])));
    let report = run.report();

    let value: Value = serde_json::from_str(&report.json()).unwrap();
    let points = value["series"][0]["points"].as_array().unwrap();
    assert!((128..=256).contains(&points.len()), "{}", points.len());
    let spike = points.iter().find(|point| point["elapsed_ms"].as_u64() >= Some(7778 * 500)).unwrap();
    assert_eq!(spike["peak"], 9000);
    assert_eq!(points.last().unwrap()["elapsed_ms"], 20_001 * 500);

    cpus.sort_unstable();
    let (used, p95) = (&report.usage[0], cpus[19_000]);
    assert_eq!((used.mean, used.peak), (cpus.iter().sum::<u64>() / 20_001, 9000));
    assert!((p95..=p95 + p95 / 32).contains(&used.p95), "{} for {p95}", used.p95);
}

#[test]
fn markup_in_any_text_stays_text() {
    let page = |text: &str| {
        let rule = ProfilerRuleConfiguration {
            rule_configuration_name: text.into(),
            rule_evaluator_image: text.into(),
            rule_parameters: [(text.into(), text.into())].into_iter().collect(),
            ..ProfilerRuleConfiguration::default()
        };
        let part = Verdict {
            name: text.into(),
            status: RuleStatus::Error,
            message: text.into(),
            advice: format!("`{text}`").into(),
            parts: Box::default(),
        };
        let subject =
            Subject { allocation: text.into(), tenant: text.into(), user: text.into(), ..Subject::default() };
        let verdict = Verdict { parts: Box::new([part.clone()]), ..part };
        Profile::new([&rule], &[], PERIOD).report(subject, vec![verdict]).html()
    };
    let plain = page("PLAIN");
    assert_eq!(plain.matches("PLAIN").count(), 14);
    let escaped = "&lt;/title&gt;&lt;script&gt;&quot;&amp;\\u{202e}";
    assert_eq!(page("</title><script>\"&\u{202e}"), plain.replace("PLAIN", escaped));
}

#[test]
fn the_page_leads_with_the_advice_plots_what_was_measured_and_loads_nothing() {
    let mut run = Run::new("ProfilerReport", &[grant(2000, 0, &[1000])]);
    run.push("a", times(10, Sample { memory: None, ..using(0, 0, &[(50, GIB)]) }));
    let html = run.report().html();
    assert!(html.find("<code>--cpus 1 --gpus 0.1</code>").unwrap() < html.find("<svg").unwrap());
    for (title, is_plotted) in
        [("CPU", true), ("Memory", false), ("GPU", true), ("GPU memory", true), ("I/O", false)]
    {
        assert_eq!(html.contains(&format!("\"{title} over time\"")), is_plotted, "{title}");
    }
    assert!(html.contains("<b>5%</b> of the grant") && html.contains("default-src 'none'"));
    for outside in ["<script", "src=", "href=", "url(", "@import"] {
        assert!(!html.contains(outside), "{outside}");
    }
}

#[test]
fn the_headline_claims_no_more_than_the_rules_judged() {
    for (cpu, samples, headline) in [
        (2000, 0, "No rule could judge"),
        (2000, 10, "No issues found, but not every rule could judge"),
        (2000, 120, "No issues found"),
        (0, 120, "2 issues found"),
    ] {
        let mut run = Run::new("ProfilerReport", &[grant(2000, 0, &[])]);
        run.push("a", times(samples, using(cpu, 0, &[])));
        let html = run.report().html();
        assert!(html.contains(&format!("<h1>{headline}</h1>")), "{headline}");
        assert_eq!(html.contains("Nothing was measured"), samples == 0);
    }
}
