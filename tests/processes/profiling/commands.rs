//! `--rule`, rules in request files, `run --profile`, `report`, and usage in listings.

use serde_json::{Value, json};

use super::*;

const FILE: &str = r#"
cpus = 2
rule = ["OverUse:patience=3"]

[[profiler_rules]]
rule_configuration_name = "<b>dozing</b>"
local_path = "team/a"
rule_parameters = { rule_to_invoke = "IdleAllocation", patience = 3 }
"#;

fn rules(report: &Value) -> Value {
    report["rules"].as_array().unwrap().iter().map(|rule| json!([rule["name"], rule["status"]])).collect()
}

#[tokio::test]
async fn rules_from_flags_and_a_file_show_in_listings_watches_and_reports() {
    let broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [node("a", 4)]).await;
    broker.sandbox.write("job.toml", FILE);
    let id = broker.run("request --file job.toml --quiet").await.exits(0).stdout.trim().to_owned();
    push(&broker, &id, vec![using(7); 5]).await;
    statuses_become(&broker, &id, &[RuleStatus::IssuesFound, RuleStatus::InProgress]).await;

    let listed = ["USED CPUS", "0.007", "USED MEMORY", "1 GiB", "<b>dozing</b>: IssuesFound"];
    broker.run("allocations").await.exits(0).prints(&listed);
    assert_eq!(broker.run("allocations --json").await.json()[0]["used"]["cpu_millis"], 7);
    broker.run(&format!("report {id}")).await.exits(0).prints(&["is live", "OverUse: InProgress"]);

    broker.run(&format!("release {id}")).await.exits(0);
    let report = broker.run(&format!("report {id} --json --html page.html")).await.exits(0).json();
    assert_eq!(rules(&report), json!([["<b>dozing</b>", "IssuesFound"], ["OverUse", "NoIssuesFound"]]));
    assert_eq!((&report["ended"], &report["samples"]), (&json!(true), &json!(5)));
    let page = std::fs::read_to_string(broker.sandbox.path("page.html")).unwrap();
    assert!(page.contains("&lt;b&gt;dozing") && !page.contains("<b>dozing"));
    broker.run(&format!("report {id}")).await.prints(&["has ended", "The report is in", "team/a"]);

    let events = broker.run("watch --from 1 --no-follow --type judged --json").await.json_lines();
    let seen: Vec<_> = events.iter().map(|event| &event["judgement"]["verdict"]["status"]).collect();
    assert_eq!((seen[0], seen[seen.len() - 1]), (&json!("IssuesFound"), &json!("NoIssuesFound")));
}

#[tokio::test]
async fn bad_rules_are_refused_with_their_place_and_the_choices() {
    let broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [node("a", 4)]).await;
    broker.run("request --rule Lazy").await.exits(2).complains(&["Lazy", "LowGPUUtilization"]);
    broker.run("run --rule OverUse:patients=3 -- true").await.exits(2).complains(&["patients", "patience"]);
    for (from, to, complaint) in [
        ("local_path", "locale_path", &["line 7", "did you mean local_path?"][..]),
        ("team/a", "../a", &["job.toml", "local_path"]),
        ("<b>dozing</b>", "OverUse", &["job.toml", "OverUse"]),
        ("local_path", "rule_evaluator_image", &["team/a", "builtin"]),
    ] {
        broker.sandbox.write("job.toml", FILE.replace(from, to));
        broker.run("request --file job.toml").await.exits(2).complains(complaint);
    }
    let plain = broker.grant(cores(1)).await.id;
    broker.run(&format!("report {plain}")).await.exits(1).complains(&[&plain]);
    assert_eq!(broker.status().await.allocations, 1);
}

#[tokio::test]
async fn profiling_a_run_for_pools_alone_takes_no_node() {
    let broker = Broker::start("").await;
    broker.set_pool("licence", 1).await;
    let mut command = broker.sandbox.command("run --pool licence=1 --profile -- /bin/true");
    let run = Process::spawn(command.env("ALLOT_BROKER", broker.address()));
    run.finish().await.exits(0).complains(&["ProfilerReport: Stopped"]);
}

#[tokio::test]
async fn run_tells_the_holder_of_findings_and_keeps_the_commands_status_and_output() {
    let broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [node("a", 4)]).await;
    let wait = "echo out; while [ -e hold ]; do sleep 0.05; done; exit 7";
    for (flags, told_live, at_the_end) in [
        (
            "--rule IdleAllocation:patience=3 --rule OverRequested",
            true,
            &["OverRequested has found", "--cpus"][..],
        ),
        (
            "--profile",
            false,
            &["has ended, with 20 samples", "GRANTED", "OverRequested: IssuesFound", "--cpus"],
        ),
        ("--profile --json", false, &[r#""status":"IssuesFound""#]),
    ] {
        broker.sandbox.write("hold", "");
        let mut command = broker.sandbox.command(&format!("run --any-node --cpus 2 {flags} -- /bin/sh -c"));
        let mut run = Process::spawn(
            command.arg(wait).env("PATH", "/usr/bin:/bin").env("ALLOT_BROKER", broker.address()),
        );
        let live = async || broker.allocation_pages(Default::default()).await.concat().pop();
        let id = eventually("the grant", live).await.id;
        push(&broker, &id, vec![using(0); 20]).await;
        if told_live {
            run.says("the rule IdleAllocation has found an issue").await;
        }
        std::fs::remove_file(broker.sandbox.path("hold")).unwrap();
        let output = run.finish().await.exits(7).complains(at_the_end);
        assert_eq!(output.stdout, "out\n");
        assert_eq!(output.stderr.matches("IdleAllocation has found").count(), usize::from(told_live));
    }
}
