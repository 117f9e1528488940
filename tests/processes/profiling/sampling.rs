//! What a real agent measures of real processes.
//!
//! A command writes its process id to a file, and lasts while the file `hold` exists, or until its wrapper
//! is dropped.

use std::{fs, process::Command};

use super::*;

const AGENT: &str = "agent --state-dir state --cpus 4 --memory 8G --gpus 0 --address 127.0.0.1";
const BUSY: &str = "while [ -e hold ]; do :; done";
const ASLEEP: &str = "exec sleep 600";

struct Site {
    agents: Vec<Process>,
    broker: Broker,
}

impl Site {
    async fn bare(period: &str) -> Self {
        let broker = Broker::start(&format!("--sample-period {period}")).await;
        broker.sandbox.write("hold", "");
        Self { agents: Vec::new(), broker }
    }

    async fn start(period: &str, flags: &str) -> Self {
        let mut site = Self::bare(period).await;
        site.join(site.broker.command(&format!("{AGENT} --name a {flags}"))).await;
        site
    }

    async fn join(&mut self, mut agent: Command) {
        let mut agent = Process::spawn(&mut agent);
        agent.says("reporting").await;
        self.agents.push(agent);
    }

    /// Runs `script`, in which `$ALLOT` is the program, and waits for the id of its allocation.
    async fn run(&self, name: &str, flags: &str, script: &str) -> (Process, String) {
        let mut command = self.broker.sandbox.command(&format!("run {flags} -- sh -c"));
        command.arg(format!("echo $ALLOT_ALLOCATION $$ > {name}; {script}")).env("PATH", "/usr/bin:/bin");
        command
            .env("ALLOT_BROKER", self.broker.address())
            .env("ALLOT", self.broker.command("").get_program());
        (Process::spawn(&mut command), self.said(name).await.0)
    }

    /// The allocation and the process.
    async fn said(&self, name: &str) -> (String, u32) {
        eventually(&format!("the file `{name}`"), async || {
            let line = fs::read_to_string(self.broker.sandbox.path(name)).ok()?;
            let (id, pid) = line.strip_suffix('\n')?.split_once(' ')?;
            Some((id.to_owned(), pid.parse().unwrap()))
        })
        .await
    }

    async fn uses(&self, id: &str, what: &str, is_it: impl Fn(&pb::Used) -> bool) -> pb::Used {
        let probe = async || self.broker.allocation(id).await.unwrap().used.filter(&is_it);
        eventually(&format!("{id} to use {what}"), probe).await
    }

    /// Waits until the allocation's memory is that of one process.
    async fn has_only(&self, id: &str, pid: u32) {
        let resident = || {
            let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
            let pages: i64 = stat.split(' ').nth(23).unwrap().parse().unwrap();
            pages * rustix::param::page_size() as i64
        };
        self.uses(id, "one process's memory", |used| used.memory_bytes == Some(resident())).await;
    }

    /// Waits for this many more samples.
    async fn sampled(&self, id: &str, more: i64) -> pb::GetReportResponse {
        let enough = report(&self.broker, id).await.samples + more;
        eventually("more samples", async || {
            Some(report(&self.broker, id).await).filter(|it| it.samples >= enough)
        })
        .await
    }
}

fn cpu(report: &pb::GetReportResponse) -> &pb::UsageSummary {
    report.usage.iter().find(|usage| usage.name == "cpu_millis").unwrap()
}

#[tokio::test]
async fn a_sleep_on_two_cpus_is_flagged_and_a_busy_loop_on_one_is_not() {
    let site = Site::start("100ms", "").await;
    // The thresholds leave room for a loop that has a small part of a loaded core.
    let rules =
        "--rule IdleAllocation:patience=10,cpu_threshold=2 --rule OverRequested:patience=10,threshold=5";
    let (sleeper, asleep) = site.run("asleep", &format!("--cpus 2 {rules}"), ASLEEP).await;
    let (worker, busy) = site.run("busy", &format!("--cpus 1 {rules}"), BUSY).await;
    for (process, id, status) in [(worker, busy, "NoIssuesFound"), (sleeper, asleep, "IssuesFound")] {
        site.sampled(&id, 25).await;
        process.terminate().await;
        let report = site.broker.run(&format!("report {id} --json")).await.json();
        assert_eq!([&report["rules"][0]["status"], &report["rules"][1]["status"]], [status; 2], "{report:#}");
    }
}

#[tokio::test]
async fn a_command_without_rules_is_measured_before_a_report_is_due() {
    let site = Site::start("1m", "").await;
    // Two reports take longer than the harness waits.
    soon("two commands to be measured in turn", async {
        let (_earlier, id) = site.run("earlier", "", ASLEEP).await;
        site.uses(&id, "memory", |used| used.memory_bytes > Some(0)).await;
        let (_later, id) = site.run("later", "", BUSY).await;
        site.uses(&id, "a CPU", |used| used.cpu_millis > Some(0)).await;
    })
    .await;
}

#[tokio::test]
async fn work_without_the_variable_is_found_under_a_holder_and_on_a_lease() {
    let site = Site::start("100ms", "").await;
    for (name, flags) in [("held", ""), ("leased", "--ttl 1m")] {
        let (_run, id) =
            site.run(name, &format!("{flags} --rule OverallSystemUsage"), "exec env -i sleep 600").await;
        site.has_only(&id, site.said(name).await.1).await;
    }
}

#[tokio::test]
async fn orphans_that_no_pass_sees_are_counted() {
    let site = Site::start("500ms", "").await;
    // The keeper reaps the inner shell, and `cat` waits for that shell's end.
    let orphan = "( (i=0; while [ $i -lt 3000 ]; do i=$((i+1)); done) & ) | cat";
    let script = format!("while [ -e hold ]; do {orphan}; done");
    let (run, id) = site.run("orphans", "--rule OverallSystemUsage", &script).await;
    site.sampled(&id, 2).await;
    let keeper_ticks = |pid: u32| {
        let field = |pid: &str, place| {
            fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().split(' ').nth(place).unwrap().to_owned()
        };
        field(&field(&pid.to_string(), 3), 15).parse::<f64>().unwrap()
    };
    let report = site.sampled(&id, 6).await;
    let reaped = keeper_ticks(site.said("orphans").await.1) / rustix::param::clock_ticks_per_second() as f64;
    let counted = (cpu(&report).mean * report.samples) as f64 / 2000.0;
    assert!(counted > reaped / 2.0, "{counted} s of {reaped} s");
    drop(run);
}

#[tokio::test]
async fn a_nested_run_counts_for_its_own_allocation_also_once_it_has_ended() {
    let site = Site::start("200ms", "").await;
    let inner =
        format!("$ALLOT run --rule OverallSystemUsage -- sh -c 'echo $ALLOT_ALLOCATION $$ > inner; {BUSY}'");
    let (_run, outer) = site.run("outer", "--rule OverallSystemUsage", &format!("{inner}; {ASLEEP}")).await;
    let (inner, _) = site.said("inner").await;
    site.has_only(&outer, site.said("outer").await.1).await;
    site.sampled(&inner, 15).await;
    fs::remove_file(site.broker.sandbox.path("hold")).unwrap();
    eventually("the inner run's end", async || site.broker.allocation(&inner).await.is_none().then_some(()))
        .await;

    let reports = [site.sampled(&outer, 4).await, report(&site.broker, &inner).await];
    let [outer, inner] = reports.each_ref().map(|report| cpu(report).mean * report.samples);
    assert!(outer * 4 < inner, "{outer} and {inner}");
}

#[tokio::test]
async fn a_process_that_only_carries_the_variable_counts_with_its_writes() {
    let site = Site::start("100ms", "").await;
    let held = site.broker.grant(ruled(cores(1), [builtin("OverallSystemUsage", &[])])).await;
    // The sandbox may be in memory, where nothing is written to storage.
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let script = r#"while [ -e "$0" ]; do dd if=/dev/zero of="$0" bs=64k count=4 conv=nocreat,fsync status=none; done"#;
    let _writer = Process::spawn(
        Command::new("sh").args(["-c", script]).arg(file.path()).env("ALLOT_ALLOCATION", &held.id),
    );
    site.uses(&held.id, "a disk", |used| used.write_bytes_per_second > Some(64 << 10)).await;
}

#[tokio::test]
async fn two_agents_of_one_machine_each_count_their_own_part_of_a_gang() {
    let mut site = Site::start("100ms", "").await;
    site.join(site.broker.command(&format!("{AGENT} --name b"))).await;
    let gang = "--processes 2 --threads-per-process 4 --any-node --rule OverallSystemUsage";
    let (_run, id) = site.run("gang", gang, ASLEEP).await;
    site.sampled(&id, 10).await;
    site.has_only(&id, site.said("gang").await.1).await;
}

#[tokio::test]
async fn an_agent_without_privilege_measures_runs_and_takes_nothing_else_for_idle() {
    let mut site = Site::bare("100ms").await;
    let agent = site.broker.command(&format!("{AGENT} --name a"));
    let mut confined = Command::new("setpriv");
    confined.args(rustix::process::geteuid().is_root().then_some("--bounding-set=-all"));
    confined.arg(agent.get_program()).args(agent.get_args()).current_dir(site.broker.sandbox.path(""));
    confined.env("ALLOT_JOIN_TOKEN", shared_token("join"));
    site.join(confined).await;

    let (_run, id) = site.run("leased", "--ttl 1m --rule OverallSystemUsage", ASLEEP).await;
    site.has_only(&id, site.said("leased").await.1).await;
    let unseen = site.broker.grant(ruled(cores(1), [builtin("IdleAllocation", &[("patience", "2")])])).await;
    site.sampled(&id, 10).await;
    site.broker.release(&unseen.id).await.unwrap();
    assert_eq!(statuses(&site.broker, &unseen.id).await, [RuleStatus::Stopped]);
}

#[tokio::test]
async fn sampling_goes_on_after_a_restart_of_the_broker() {
    let mut site = Site::start("100ms", "").await;
    let (_run, id) = site.run("job", "--rule OverallSystemUsage", ASLEEP).await;
    site.sampled(&id, 2).await;
    site.broker.kill_and_boot().await;
    site.has_only(&id, site.said("job").await.1).await;
}

#[tokio::test]
async fn an_agent_told_not_to_sample_sends_nothing() {
    let site = Site::start("50ms", "--no-sampling").await;
    let (run, id) = site.run("job", "--rule IdleAllocation:patience=1", "sleep 1").await;
    run.finish().await.exits(0);
    let report = report(&site.broker, &id).await;
    assert_eq!((report.samples, report.allocation.unwrap().verdicts[0].status()), (0, RuleStatus::Stopped));
}
