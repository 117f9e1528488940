//! Request files and row workflows, as people write and save them.

use allotment_tests::*;
use serde_json::{Value, json};

use crate::gangs::{granted, unequal_cluster};

const HOUR_MS: i64 = 3_600_000;

/// What does not depend on the time of the request.
async fn outcome(broker: &Broker, flags: &str) -> Value {
    let mut allocation = granted(broker, &format!("request --dry-run {flags}")).await;
    allocation["granted_unix_ms"].take();
    allocation
}

/// Processes, cores, MiB and hours.
async fn totals(broker: &Broker, flags: &str) -> (i64, i64, i64, i64) {
    let allocation = outcome(broker, flags).await;
    let sum = |field| -> i64 {
        allocation["placements"]
            .as_array()
            .unwrap()
            .iter()
            .map(|at: &Value| at[field].as_i64().unwrap())
            .sum()
    };
    let hours = allocation["walltime_ms"].as_i64().unwrap_or(0) / HOUR_MS;
    (sum("processes"), sum("cpu_millis") / 1000, sum("memory_bytes") >> 20, hours)
}

#[tokio::test]
async fn every_spelling_of_a_request_file_gives_what_its_flags_give() {
    let broker = unequal_cluster().await;
    let flags = "--processes 4 --threads-per-process 2 --memory-per-cpu 1G --spread --walltime 90m \
                 --node a --node b --tag version=1.10";
    let toml = "processes = 4\nthreads-per-process = 2\nmemory-per-cpu = '1 GiB'\nspread = true\n\
                walltime = '1h30m'\nnode = ['a', 'b']\ntag = ['version=1.10']\n";
    let row = "spread = true\nnode = ['a', 'b']\ndirectories = 2\ntag.version = 1.10\n[resources]\n\
               processes.per_directory = 2\nthreads_per_process = 2\nmemory_per_cpu_mb = 1_024\n\
               walltime.per_directory = 00:45:00\n";
    let json = r#"/* A job. */ {"Processes": {"per_submission": 4.0}, "threadsPerProcess": "2", "memory_per_cpu": "1G",
                   "gpus": null, "spread": true, "exclusive": false, "walltime": "PT90M", // all in all
                   "node": ["a", " b"], "tag": {"version": "1.10"},}"#;
    let windows = format!("\u{feff}{}", toml.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = outcome(&broker, flags).await;
    for content in [toml.into(), row.into(), json.into(), windows.into_bytes(), utf16] {
        broker.sandbox.write("job", &content);
        assert_eq!(outcome(&broker, "--file job").await, expected, "{}", String::from_utf8_lossy(&content));
    }
}

#[tokio::test]
async fn flags_win_over_a_file_also_where_they_say_it_in_another_way() {
    let broker = unequal_cluster().await;
    let file =
        "processes = 2\nthreads_per_process = 2\nmemory = '1G'\nwalltime = '1h'\ntag = {a = 1, b = 2}\n";
    broker.sandbox.write("job.toml", file);
    assert_eq!(totals(&broker, "--file job.toml").await, (2, 4, 2048, 1));
    assert_eq!(totals(&broker, "--file job.toml --processes 3 --walltime 2h").await, (3, 6, 3072, 2));
    assert_eq!(totals(&broker, "--file job.toml --cpus 3 --memory-per-cpu 1M").await, (2, 6, 6, 1));
    assert_eq!(outcome(&broker, "--file job.toml --tag b=3").await["tags"], json!({"a": "1", "b": "3"}));
}

#[tokio::test]
async fn a_tag_stays_as_it_was_written() {
    let broker = unequal_cluster().await;
    broker.sandbox.write("job.toml", b"# Andr\xe9's\n[tag]\nmask = 0x10\nday = 2024_03_01\nversion = 1.10\n");
    let tags = json!({"mask": "0x10", "day": "2024_03_01", "version": "1.10"});
    assert_eq!(outcome(&broker, "--file job.toml").await["tags"], tags);
}

/// Nothing listens at the broker's address, so each refusal is the command's own.
async fn assert_refusals(flags: &str, cases: &[(&str, &[&str])]) {
    let broker = Broker::stopped("");
    for (content, said) in cases {
        broker.sandbox.write("in.toml", content);
        broker.run(&format!("request {flags}")).await.exits(2).complains(&["in.toml"]).complains(said);
    }
}

#[tokio::test]
async fn a_bad_request_file_is_refused_with_its_line_and_key() {
    let deep = format!("tag = {}{}", "[".repeat(40), "]".repeat(40));
    let deeper = format!("{{\"tag\": {}", "[".repeat(100_000));
    let cases: &[(&str, &[&str])] = &[
        ("cpus = 1\nmemory = 4G\n", &["line 2", "memory"]),
        ("cpus = 1\n\nmemory = 4\n", &["line 3", "memory", "needs a unit"]),
        ("{\"cpus\": 1,\n \"memroy\": \"1G\"}", &["line 2", "memroy", "did you mean memory?"]),
        ("{\"cpus\": 1\n \"memory\": \"1G\"}", &["line 1", "cpus", "comma"]),
        ("{\"cpus\": 1,\n \"CPUs\": 2}", &["line 2", "line 1 too"]),
        ("processes = 1\n[resources]\nprocesses = 2", &["line 3", "line 1 too"]),
        ("[resources]\nfpga = 1", &["line 2", "fpga", "[resource]"]),
        ("[resources]\nports = 1", &["line 2", "ports", "[resource]"]),
        ("resources = ['fpga=1']", &["line 1", "[resource]"]),
        ("select = 'a'\nselector = 'b'", &["line 2", "line 1 too"]),
        ("[[parts]]\npools.matlab = 1", &["line 2", "whole allocation"]),
        (
            "[resources]\nwalltime.per_submission = '30:00'",
            &["line 2", "walltime.per_submission", "30m00s", "30h00m"],
        ),
        ("[pool]\na = 1\nb = -1", &["line 3", "negative"]),
        ("cpus = [1, 2]", &["line 1", "cpus", "one value"]),
        ("exclusive = 'perhaps'", &["true or false"]),
        ("cpus = 2\nthreads_per_process = 2", &["line 1", "does not go with", "line 2"]),
        ("[[parts]]\ncpus = 1\nttl = '1m'", &["line 3", "ttl", "whole allocation"]),
        ("[[parts]]\ncpus = 1\n[[parts]]\nmemory = '7E'", &["line 4", "memory"]),
        ("cpus = 1\n[[parts]]\ncpus = 1", &["line 1", "each part"]),
        ("[parts]\ncpus = 1", &["[[parts]]"]),
        ("[[action]]\nname = 'a'", &["--workflow"]),
        ("cpus =\u{a0}1", &["no-break space"]),
        ("memory = “1G”", &["curly quotes"]),
        ("c\0p\0u\0s\0", &["save the file as UTF-8"]),
        ("memory_per_cpu_mb = 4.000", &["line 1", "\"4.000\"", "whole number"]),
        ("walltime = '3,600s'", &["line 1", "decimals", "thousands"]),
        ("```toml\ncpus = 1\n```", &["Markdown"]),
        ("\"\\u001b[2J\" = 1", &["\\u{1b}[2J"]),
        ("", &["no keys"]),
        (&"[[parts]]\ncpus = 1\n".repeat(17), &["16"]),
        (&"#\n".repeat(600_000), &["1 MiB"]),
        (&deep, &["nested more than 32"]),
        (&deeper, &["nesting"]),
    ];
    assert_refusals("--file in.toml", cases).await;
    Broker::stopped("")
        .run("request --file absent.toml")
        .await
        .exits(2)
        .complains(&["absent.toml: cannot be read"]);
}

const WORKFLOW: &str = r#"
[workspace]
value_file = "point.json"

[default.action]
command = "python steps.py {directories}"
submit_options.big.account = "physics"
resources.memory_per_cpu_mb = 100

[[action]]
name = "prepare"
a_key_of_a_later_release = true

[[action]]
from = "simulate"
name = "analyse"
resources.threads_per_process = 1
resources.walltime.per_directory = "1 days, 02:00:00"

[[action]]
name = "simulate"
[action.resources]
processes.per_directory = 2
threads_per_process = 2
walltime.per_submission = "30:00"
[[action.group.include]]
all = [["/size", "<=", 4096]]

[[action]]
from = "simulate"
resources.processes.per_submission = 5
[[action.group.include]]
condition = ["/size", ">", 4096]

[[action]]
from = "prepare"
group.maximum_size = 8
"#;

#[tokio::test]
async fn an_action_inherits_field_by_field_and_is_read_by_rows_rules() {
    let broker = unequal_cluster().await;
    broker.sandbox.write("workflow.toml", WORKFLOW);
    for (flags, expected) in [
        ("prepare", (1, 1, 100, 1)),
        ("prepare --directories 3", (1, 1, 100, 3)),
        ("analyse --directories 3", (6, 6, 600, 78)),
        ("simulate --directories 3 --action-variant 1", (6, 12, 1200, 30)),
        ("simulate --directories 3 --action-variant 2", (5, 10, 1000, 30)),
        ("analyse --directories 3 --processes 2 --walltime 4h", (2, 2, 200, 4)),
    ] {
        assert_eq!(
            totals(&broker, &format!("--workflow workflow.toml --action {flags}")).await,
            expected,
            "{flags}"
        );
    }
    assert_eq!(totals(&broker, "--workflow . --action prepare").await, (1, 1, 100, 1));

    broker.sandbox.write("slip.toml", "[[action]]\nname = 'a'\nresources.thread_per_process = 2\n");
    let output = broker.run("request --workflow slip.toml").await.exits(0);
    output.complains(&["slip.toml, line 3", "did you mean threads_per_process?"]);
}

#[tokio::test]
async fn an_unknown_or_ambiguous_action_is_refused_with_the_choices() {
    for (flags, said) in [
        ("--action analyze", &["did you mean analyse?", "prepare, analyse, simulate"][..]),
        ("", &["--action", "prepare, analyse, simulate"]),
        ("--action simulate", &["line 20, 29", "--action-variant from 1 to 2"]),
        ("--action simulate --action-variant 3", &["from 1 to 2"]),
        ("--action analyse --directories 9000000000000000000", &["line 18", "walltime", "too large"]),
    ] {
        assert_refusals(&format!("--workflow in.toml {flags}"), &[(WORKFLOW, said)]).await;
    }
}

#[tokio::test]
async fn a_bad_workflow_is_refused_with_its_line_and_key() {
    let action = |rest: &str| format!("[[action]]\nname = 'a'\n{rest}");
    let cases: &[(&str, &[&str])] = &[
        (&action("resources.processes.per_directory = many"), &["line 3", "per_directory"]),
        (
            &action("resources.processes.per_directory = 0"),
            &["line 3", "processes.per_directory", "at least 1"],
        ),
        (&action("resources.processes = 4"), &["line 3", "processes", "per_submission"]),
        (&action("resources.processes = {per_submission = 1, per_directory = 1}"), &["exactly one"]),
        (&action("resources.walltime.per_directory = 'unlimited'"), &["line 3", "walltime", "HH:MM:SS"]),
        (&action("resources.walltime.per_directory = '-01:00'"), &["longer than zero"]),
        (&action("resources.threads_per_process = 1.5"), &["line 3", "threads_per_process", "whole number"]),
        (&action("from = 'b'"), &["line 3", "from", "it has a"]),
        (&action("from = 'a'"), &["line 3", "of its own"]),
        ("[default.action]\nfrom = 'a'", &["line 2", "from"]),
        ("[action]\nname = 'a'", &["[[action]]"]),
        ("cpus = 1", &["no [[action]]"]),
    ];
    assert_refusals("--workflow in.toml --action a", cases).await;
}
