//! Custom evaluators under a real agent. Jobs sit on a node that is only a report, and push their samples.

use std::{fs, ops::Deref, path::Path};

use allotment_tests::pb::NodeState;
use serde_json::{Value, json};
use tonic::Code;

use super::*;

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/evaluator/memory_leak.py");
const MIB: i64 = 1 << 20;

/// `say NAME TEXT` leaves a file for the test. Each script first starts a child that ignores SIGTERM, and says
/// both process ids under its own name. `hold` ends with the sandbox, whatever becomes of the test.
const PRELUDE: &str = r#"
out=$(dirname "$0")
say() { echo "$2" > "$out/$1.tmp" && mv "$out/$1.tmp" "$out/$1"; }
hold() { while [ -e "$0" ]; do sleep 0.2; done; }
(trap '' TERM; hold) &
say "$(basename "$0" .sh).pids" "$$ $!"
"#;

struct Site {
    agents: Vec<Process>,
    broker: Broker,
}

impl Site {
    async fn start() -> Self {
        let broker = Broker::start("").await;
        broker.report([pb::NodeCapacity { gpus: gpus(1), ..node("worker", 64) }]).await;
        Self { agents: Vec::new(), broker }
    }

    /// Its image is `name`.
    fn script(&self, name: &str, body: &str) -> String {
        self.sandbox.write(&format!("{name}.sh"), format!("{PRELUDE}{body}\n"));
        format!("{name}=sh '{}'", self.sandbox.path(&format!("{name}.sh")).display())
    }

    async fn agent(&mut self, name: &str, flags: &str, mappings: &[String]) {
        let sizes = "--cpus 2 --memory 1G --scratch 10G --gpus 0";
        let mut command = self.command(&format!("agent --name {name} --state-dir {name} {sizes} {flags}"));
        command.args(mappings.iter().flat_map(|mapping| ["--evaluator", mapping]));
        command.env("PATH", std::env::var_os("PATH").unwrap()).env("DOCKER_CONTEXT", "mine");
        command.env("AWS_SECRET_ACCESS_KEY", "hush").env("ALLOT_ALLOCATION", "000000-1");
        self.agents.push(Process::spawn(&mut command));
        self.node_becomes(name, NodeState::Ready).await;
    }

    async fn verdict_becomes(&self, id: &str, status: RuleStatus) -> pb::Verdict {
        let probe = async || {
            Some(verdicts(self, id).await.remove(0)).filter(|it| it.status() != RuleStatus::InProgress)
        };
        let verdict = eventually("a verdict", probe).await;
        assert_eq!(verdict.status(), status, "{verdict:?}");
        verdict
    }

    async fn said(&self, name: &str) -> String {
        eventually(&format!("the file {name}"), async || fs::read_to_string(self.sandbox.path(name)).ok())
            .await
    }

    /// Waits until the script and its child are gone.
    async fn ended(&self, name: &str) {
        for pid in self.said(&format!("{name}.pids")).await.split_whitespace() {
            // An orphan stays a zombie where nothing reaps it.
            let lives =
                || fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
            eventually(&format!("a process of {name} to end"), async || (!lives()).then_some(())).await;
        }
    }

    async fn free_on(&self, node: &str) -> (i64, i64) {
        let available = self.node(node).await.unwrap().available.unwrap();
        (available.cpu_millis, available.scratch_bytes)
    }
}

impl Deref for Site {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.broker
    }
}

fn running(image: &str) -> pb::ProfilerRuleConfiguration {
    custom(image, image)
}

/// Too large for the agents' nodes.
fn job(rules: impl Into<Vec<pb::ProfilerRuleConfiguration>>) -> pb::ResourceRequest {
    pb::ResourceRequest { profiler_rules: rules.into(), memory_bytes: 2 * GIB, ..cores(3) }
}

/// A second apart.
fn holding(mebibytes: impl IntoIterator<Item = i64>) -> Vec<pb::Sample> {
    let sample = |(mebibytes, second): (i64, i64)| pb::Sample {
        unix_ms: second * 1000,
        memory_bytes: Some(mebibytes * MIB),
        ..Default::default()
    };
    mebibytes.into_iter().zip(1..).map(sample).collect()
}

#[track_caller]
fn assert_says(verdict: &pb::Verdict, status: RuleStatus, text: &str) {
    assert!(
        verdict.status() == status && verdict.message.contains(text),
        "no {status:?} `{text}`: {verdict:?}"
    );
}

#[tokio::test]
async fn the_example_runs_on_a_second_agent_of_the_asked_type() {
    let mut site = Site::start().await;
    site.agent("first", "--label instance_type=small", &["leak=false".to_owned()]).await;
    site.agent("second", "--label instance_type=large", &[format!("leak=python3 '{EXAMPLE}'")]).await;
    let idle = site.free_on("second").await;
    let rule = |patience: &str| pb::ProfilerRuleConfiguration {
        rule_parameters: entry("patience", patience),
        instance_type: "large".into(),
        volume_size_in_gb: 3,
        ..running("leak")
    };

    let leaking = site.grant(job([rule("20")])).await;
    assert_eq!(leaking.companions[0].placement.as_ref().unwrap().node, "second");
    assert_eq!(site.free_on("second").await, (idle.0 - 100, idle.1 - 3 * GIB));
    push(&site, &leaking.id, holding((0..20).map(|step| 100 + 10 * step))).await;
    let verdict = site.verdict_becomes(&leaking.id, RuleStatus::IssuesFound).await;
    assert_says(
        &verdict,
        RuleStatus::IssuesFound,
        "from 100 MiB to 260 MiB in 16 s, and at that rate fills the 2048 MiB",
    );
    assert!(!verdict.advice.is_empty());
    site.release(&leaking.id).await.unwrap();

    // One step up, and passing peaks.
    let sound = || holding((0..40).map(|step| if step < 10 { 100 } else { 500 + step % 2 * step }));
    for (patience, status, text) in [
        ("20", RuleStatus::NoIssuesFound, "in 40 samples"),
        ("41", RuleStatus::Stopped, "40 samples, and patience is 41"),
        ("many", RuleStatus::Error, "patience must be a whole number"),
    ] {
        let id = site.grant(job([rule(patience)])).await.id;
        push(&site, &id, sound()).await;
        site.release(&id).await.unwrap();
        assert_says(&verdicts(&site, &id).await[0], status, text);
    }
    assert_eq!(site.free_on("second").await, idle);
}

#[tokio::test]
async fn a_request_reaches_an_evaluator_only_as_its_input() {
    let mut site = Site::start().await;
    let script = r#"say env "$(env)"; say place "$# $(ls -A | wc -l) $PWD"; touch litter; say input "$(cat)"
        printf '{"status": "no_issues_found", "message": "fine", "advice": "none"}'"#;
    let mapping = site.script("probe", script);
    site.agent("judge", "", &[mapping]).await;

    let rule = pb::ProfilerRuleConfiguration {
        rule_configuration_name: "../$(marker)".into(),
        rule_parameters: entry("MARKER", "; marker"),
        ..running("probe")
    };
    let id = site.grant(pb::ResourceRequest { gpu: cards(1).gpu, ..job([rule]) }).await.id;
    let gpus = vec![pb::GpuSample { id: "GPU-0".into(), millis: Some(50), memory_bytes: None }];
    push(&site, &id, vec![pb::Sample { unix_ms: 7, cpu_millis: Some(1500), gpus, ..Default::default() }])
        .await;
    site.release(&id).await.unwrap();
    let verdict = verdicts(&site, &id).await.remove(0);
    assert_eq!(
        (verdict.status(), &*verdict.message, &*verdict.advice),
        (RuleStatus::NoIssuesFound, "fine", "none")
    );

    let input: Vec<Value> = site.said("input").await.lines().map(|line| line.parse().unwrap()).collect();
    let opening = json!({
        "allocation_id": id, "rule_configuration_name": "../$(marker)", "rule_parameters": {"MARKER": "; marker"},
        "volume_size_in_gb": 0,
        "granted": {
            "cpu_millis": 3000, "memory_bytes": 2 * GIB, "scratch_bytes": 0, "bandwidth_mbps": 0, "gpu_millis": 1000,
            "resources": {},
        },
    });
    let sample = json!({
        "unix_ms": 7, "cpu_millis": 1500, "memory_bytes": null, "read_bytes_per_second": null,
        "write_bytes_per_second": null, "io_wait_permille": null, "processes": null, "scratch_bytes": null,
        "gpus": [{"id": "GPU-0", "millis": 50, "memory_bytes": null}],
    });
    assert_eq!(input, [opening, sample]);

    let env = site.said("env").await;
    assert!(env.contains("DOCKER_CONTEXT=mine"), "{env}");
    assert!(!["hush", "ALLOT_", "marker", &id].iter().any(|text| env.contains(text)), "{env}");
    let place = site.said("place").await;
    let scratch = Path::new(place.trim().strip_prefix("0 0 ").expect("no arguments, and an empty directory"));
    assert!(scratch.starts_with(site.sandbox.path("judge").canonicalize().unwrap()) && !scratch.exists());
    site.ended("probe").await;
}

#[tokio::test]
async fn an_evaluator_that_misbehaves_is_an_error_and_leaves_the_job_alone() {
    let fine = r#"echo '{"status": "NoIssuesFound"}'"#;
    let cases = [
        (
            "crash",
            "echo 'no such model' >&2; exit 3",
            "exit status: 3; its standard error ends: no such model",
        ),
        ("killed", "kill -s KILL $$", "SIGKILL"),
        ("unclean", &format!("{fine}; exit 1"), "exit status: 1"),
        ("silent", "true", "without a verdict"),
        ("nonsense", "echo hello; hold", "wrote `hello`"),
        ("status", r#"echo '{"status": "good"}'; hold"#, "the status `good`"),
        ("verdicts", &format!("yes \"$({fine})\""), "more than 1 MiB to standard output"),
        ("endless", "cat /dev/zero", "more than 1 MiB to standard output"),
        ("noisy", "yes oops >&2", "more than 1 MiB to standard error"),
    ];
    let mut site = Site::start().await;
    let mut mappings: Vec<_> = cases.iter().map(|(name, body, _)| site.script(name, body)).collect();
    mappings.push("absent=./no-such-program".to_owned());
    site.agent("judge", "", &mappings).await;

    for (name, _, text) in cases {
        let id = site.grant(job([running(name)])).await.id;
        assert_says(&site.verdict_becomes(&id, RuleStatus::Error).await, RuleStatus::Error, text);
        site.ended(name).await;
        let held = site.allocation(&id).await.expect("the job is live");
        assert_eq!((held.revoked, held.alerts), (false, vec![]));
    }
    let id = site.grant(job([running("absent")])).await.id;
    assert_says(&site.verdict_becomes(&id, RuleStatus::Error).await, RuleStatus::Error, "cannot start");
}

#[tokio::test]
async fn an_evaluator_that_hangs_is_an_error() {
    let mut site = Site::start().await;
    let stubborn = r#"trap '' TERM; cat >/dev/null; echo '{"status": "NoIssuesFound"}'; hold"#;
    let mappings = [site.script("deaf", "hold"), site.script("stubborn", stubborn)];
    site.agent("judge", "--evaluator-timeout 1s", &mappings).await;

    let id = site.grant(job([running("deaf")])).await.id;
    site.said("deaf.pids").await;
    // More than a pipe holds.
    push(&site, &id, holding(0..1000)).await;
    let verdict = site.verdict_becomes(&id, RuleStatus::Error).await;
    assert_says(&verdict, RuleStatus::Error, "did not read its input for 1s");
    site.ended("deaf").await;

    let id = site.grant(job([running("stubborn")])).await.id;
    site.said("stubborn.pids").await;
    site.release(&id).await.unwrap();
    assert_says(&verdicts(&site, &id).await[0], RuleStatus::Error, "did not exit within 1s");
    site.ended("stubborn").await;
}

#[tokio::test]
async fn issues_found_may_come_early_and_stands() {
    let mut site = Site::start().await;
    let script = r#"echo '{"status": "IssuesFound", "message": "early"}'; cat >/dev/null
        echo '{"status": "IssuesFound", "message": "late"}'; echo '{"status": "NoIssuesFound"}'"#;
    let mapping = site.script("eager", script);
    site.agent("judge", "", &[mapping]).await;

    let id = site.grant(job([running("eager")])).await.id;
    assert_eq!(site.verdict_becomes(&id, RuleStatus::IssuesFound).await.message, "early");
    site.release(&id).await.unwrap();
    assert_says(&verdicts(&site, &id).await[0], RuleStatus::IssuesFound, "late");
}

#[tokio::test]
async fn an_evaluator_goes_on_across_a_restart_of_the_broker() {
    let mut site = Site::start().await;
    let script = r#"read -r opening; read -r sample; say first ""
        echo "{\"status\": \"NoIssuesFound\", \"message\": \"$$ saw $(wc -l) more\"}""#;
    let mapping = site.script("count", script);
    site.agent("judge", "", &[mapping]).await;
    let id = site.grant(job([running("count")])).await.id;
    push(&site, &id, holding([1])).await;
    site.said("first").await;
    let pids = site.said("count.pids").await;

    site.broker.kill_and_boot().await;
    push(&site, &id, holding([2, 3])).await;
    site.release(&id).await.unwrap();
    let text = format!("{} saw 2 more", pids.split(' ').next().unwrap());
    assert_says(&verdicts(&site, &id).await[0], RuleStatus::NoIssuesFound, &text);
}

#[tokio::test]
async fn an_evaluator_ends_with_its_allocation_or_its_agent() {
    let mut site = Site::start().await;
    let names = ["revoked", "terminated", "killed"];
    let mappings = names.map(|name| site.script(name, "trap '' TERM; touch litter; say started ''; hold"));

    for (name, signal) in names.into_iter().zip([None, Some(Signal::TERM), Some(Signal::KILL)]) {
        if site.agents.is_empty() {
            site.agent("judge", "", &mappings).await;
        }
        let id = site.grant(job([running(name)])).await.id;
        site.said("started").await;
        fs::remove_file(site.sandbox.path("started")).unwrap();
        if let Some(signal) = signal {
            let mut agent = site.agents.remove(0);
            agent.signal(signal);
            agent.finish().await;
            site.ended(name).await;
        }
        site.revoke(&id, true).await;
        site.ended(name).await;
    }
    let litter = files_under(&site.sandbox.path("judge")).into_iter().find(|file| file.ends_with("litter"));
    let litter = litter.expect("a killed agent leaves its scratch");
    let _agent = site.spawn("agent --name judge --state-dir judge --gpus 0");
    eventually("the next agent to clear the scratch", async || (!litter.exists()).then_some(())).await;
}

#[tokio::test]
async fn an_unmapped_image_is_refused_with_the_mapped_ones() {
    let mut site = Site::start().await;
    site.agent("judge", "", &["leak=true".to_owned(), "stall=true".to_owned()]).await;
    for image in ["leek", "true", "/bin/true"] {
        let status = site.request(job([running(image)])).await.unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument);
        assert!(["leak", "stall"].iter().all(|image| status.message().contains(image)), "{status:?}");
    }
    assert_eq!(site.audit().await.allocations.len(), 0);
}

#[tokio::test]
async fn bad_flags_keep_the_agent_from_starting() {
    let broker = Broker::stopped("");
    for (flags, text) in [
        ("--evaluator judge.py", "IMAGE=COMMAND"),
        ("--evaluator a=true --evaluator a=false", "twice"),
        ("--evaluator a=true --evaluator-timeout 15s", "at most 12s"),
    ] {
        broker.run(&format!("agent --state-dir state --gpus 0 {flags}")).await.exits(2).complains(&[text]);
    }
}
