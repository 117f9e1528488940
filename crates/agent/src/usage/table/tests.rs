//! The table against real shells. Each script waits for a line at its `read`s, and ends with its input.

use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;

use super::*;

/// A minute of them turns a hang into a failure.
const PAUSE: Duration = Duration::from_millis(40);
const PASSES: usize = 1500;

struct Script {
    table: Table,
    claim: Claim,
    shell: Child,
    lines: mpsc::Receiver<String>,
    latest: ProcessTotals,
    cpu: Duration,
}

impl Script {
    /// `$ID` is an allocation of its own, which it has from the start if it `is_claimed`.
    fn start(is_claimed: bool, script: &str) -> Self {
        let (mut table, id) = (Table::new("a"), format!("test-{}", rand::random::<u64>()));
        table.pass(Instant::now()).unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", script]).env("ID", &id).envs(is_claimed.then_some(("ALLOT_ALLOCATION", &id)));
        let mut shell = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (said, lines)) = (io::BufReader::new(shell.stdout.take().unwrap()), mpsc::channel());
        std::thread::spawn(move || io::BufRead::lines(output).try_for_each(|line| said.send(line.unwrap())));
        Self {
            table,
            claim: Claim::Id(id.into()),
            shell,
            lines,
            latest: ProcessTotals::default(),
            cpu: Duration::ZERO,
        }
    }

    fn pass(&mut self) {
        self.latest =
            self.table.pass(Instant::now()).unwrap().tallies.remove(&self.claim).unwrap_or_default();
        self.cpu += self.latest.own_cpu + Duration::from_nanos(self.latest.gained.cpu_ns);
    }

    /// Passes until it has written a line, and once more.
    fn follow(&mut self) {
        let said = (0..PASSES).any(|_| {
            let said = self.lines.recv_timeout(PAUSE).is_ok();
            self.pass();
            said
        });
        assert!(said, "the script is stuck");
    }

    fn go_on(&mut self) {
        self.shell.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        _ = self.shell.wait();
    }
}

#[test]
fn children_count_once_whether_or_not_a_pass_sees_them() {
    let burn = "burn() { i=0; while [ $i -lt $1 ]; do i=$((i+1)); done; }";
    for work in ["( (burn 300000); burn 1 )", "for n in $(seq 150); do (burn 2000); done"] {
        let mut script = Script::start(true, &format!("{burn}; {work}; echo; read _"));
        script.follow();
        let stat = proc::stat(script.shell.id() as i32).unwrap();
        let ticks = (stat.utime + stat.stime) as f64 + (stat.cutime + stat.cstime) as f64;
        let ratio = script.cpu.as_secs_f64() * procfs::ticks_per_second() as f64 / ticks;
        assert!((0.75..1.25).contains(&ratio), "{work}: {ratio} times the kernel's {ticks} ticks");
    }
}

#[test]
fn a_descendant_stays_when_it_clears_its_environment_and_loses_its_parent() {
    let child = "env -i sh -c 'echo; read _; kill $PPID; read _; echo; read _'";
    let mut script = Script::start(true, &format!("{child}; :"));
    script.follow();
    assert_eq!(script.latest.processes, 2);
    script.go_on();
    // Waiting would close it.
    let input = script.shell.stdin.take();
    script.shell.wait().unwrap();
    script.shell.stdin = input;
    script.go_on();
    script.follow();
    assert_eq!(script.latest.processes, 1);
}

#[test]
fn a_process_joins_when_it_starts_a_program_with_the_variable() {
    let mut script = Script::start(false, "echo; read _; ALLOT_ALLOCATION=$ID exec sh -c 'echo; read _'");
    script.follow();
    assert_eq!(script.latest.processes, 0);
    script.go_on();
    script.follow();
    assert!(script.latest.processes == 1 && script.latest.memory_bytes > 0, "{:?}", script.latest);
}

#[test]
fn an_id_that_passes_to_another_process_loses_its_claim() {
    let mut script = Script::start(false, "echo; read _");
    script.follow();
    // As if the shell had the id of an earlier process of the allocation.
    let entry = script.table.entries.get_mut(&(script.shell.id() as i32)).unwrap();
    (entry.kind.claim, entry.cpu) = (Some(script.claim.clone()), Duration::ZERO);
    entry.stat.starttime -= 1;
    script.pass();
    assert_eq!((script.latest.processes, script.cpu), (0, Duration::ZERO));
}
