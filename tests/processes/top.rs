//! `allot top`, in a real terminal: tmux, on a socket of the test's own.

use std::fs;
use std::process::Command;

use allotment_tests::*;
use rustix::process::{Pid, kill_process};

/// Runs its arguments, and says how they ended and whether the terminal's modes are as they were.
const SCRIPT: &str = r#"
before=$(stty -g)
sh -c 'echo $$ > pid; exec "$@"' sh "$@"
echo "exit $?, modes $([ "$before" = "$(stty -g)" ] && echo kept || echo changed)"
read -r _
"#;

struct Top(Sandbox);

impl Top {
    async fn start(broker: &Broker) -> Self {
        let top = Self::of(&broker.command("top"));
        top.shows(&["live"]).await;
        top
    }

    fn of(command: &Command) -> Self {
        let top = Self(Sandbox::logged_in());
        let dir = top.0.path("");
        let session = ["new-session", "-d", "-x", "150", "-y", "24", "-c", dir.to_str().unwrap()];
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        let words: Vec<_> = words.map(|word| word.to_str().unwrap()).collect();
        top.tmux(&[&session[..], &["sh", "-c", SCRIPT, "sh"], &words].concat());
        top
    }

    fn client(&self) -> Command {
        let mut tmux = Command::new("tmux");
        tmux.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("LANG", "C.UTF-8");
        tmux.env("HOME", self.0.path("home")).args(["-u", "-f", "/dev/null", "-S"]).arg(self.0.path("tmux"));
        tmux
    }

    fn tmux(&self, args: &[&str]) -> String {
        let output = self.client().args(args).output().expect("tmux is installed");
        assert!(output.status.success(), "{output:?}");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    fn press(&self, keys: &str) {
        self.tmux(&[&["send-keys"], &keys.split(' ').collect::<Vec<_>>()[..]].concat());
    }

    fn screen(&self) -> String {
        self.tmux(&["capture-pane", "-p"])
    }

    /// Waits until the screen has these texts, in this order.
    async fn shows(&self, texts: &[&str]) -> String {
        eventually(&format!("the screen to show {texts:?}"), async || {
            let screen = self.screen();
            let found = texts.iter().try_fold(&screen[..], |rest, text| Some(rest.split_once(text)?.1));
            found.is_some().then_some(screen)
        })
        .await
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(fs::read_to_string(self.0.path("pid")).unwrap().trim().parse().unwrap()).unwrap()
    }

    async fn has_left(&self, status: u8) {
        self.shows(&[&format!("exit {status}, modes kept")]).await;
        assert_eq!(self.tmux(&["display-message", "-p", "#{alternate_on} #{cursor_flag}"]), "0 1\n");
    }
}

impl Drop for Top {
    fn drop(&mut self) {
        if std::thread::panicking()
            && let Ok(screen) = self.client().args(["capture-pane", "-p"]).output()
        {
            eprintln!("{}", String::from_utf8_lossy(&screen.stdout));
        }
        _ = self.client().arg("kill-server").output();
    }
}

#[tokio::test]
async fn it_follows_grants_usage_and_events_and_shows_text_as_text() {
    let broker = Broker::start("").await;
    let shared = pb::NodeCapacity { gpus: gpus(3), gpu_sharing: Some(time_sharing(4)), ..node("a", 8) };
    broker.report([shared]).await;
    let whole = broker.grant(cards(1)).await;
    let top = Top::start(&broker).await;
    top.shows(&["1 (1 ready)", "1 of 8 granted", "1/8", "●○○ 1/3", "T4"]).await;

    let (user, tags) = ("ada".to_owned(), entry("note", "a\x1b[2J\n"));
    let part =
        broker.grant(pb::ResourceRequest { user, tags, ttl_ms: Some(600_000), ..card_fraction(250) }).await;
    broker.release(&whole.id).await.unwrap();
    broker.drain("a").await;
    top.shows(&["ready,drained", "○◐○ 0.25/3", "drained: repair"]).await;
    top.press("2");
    top.shows(&[&part.id, "default/ada", "10m", "-/1", "note=a\\u{1b}[2J\\n", "1-1 of 1"]).await;
    let sample = pb::Sample { cpu_millis: Some(400), processes: Some(1), ..Default::default() };
    let push = pb::PushSamplesRequest { id: part.id.clone(), node: "a".into(), samples: vec![sample] };
    broker.launcher().push_samples(push).await.unwrap();
    top.shows(&["0.4/1"]).await;
    top.press("Right");
    top.shows(&["node_drained", "token:operator", "ended", &whole.id, "granted", "node_joined"]).await;
    top.press("?");
    top.shows(&["Scroll a page"]).await;
    top.press("Space q");
    top.has_left(0).await;
}

#[tokio::test]
async fn the_queue_tab_shows_who_waits_and_why() {
    let broker = Broker::start("--wait-grace 1h").await;
    broker.report([node("a", 2)]).await;
    broker.grant(pb::ResourceRequest { walltime_ms: Some(7_200_000), ..cores(2) }).await;
    let waiting = broker.enqueue("k", pb::ResourceRequest { user: "ada".into(), ..cores(2) }).await;
    let top = Top::start(&broker).await;
    top.press("4");
    top.shows(&["Waiting 1", "STARTS", &waiting.id, "default/ada", "2 CPUs", "in ", "resources: "]).await;
    broker.cancel(&waiting.id).await.unwrap();
    top.shows(&["Waiting 0", "No request is waiting."]).await;
}

#[tokio::test]
async fn it_scrolls_sorts_and_filters_ten_thousand_nodes_in_any_window() {
    let broker = Broker::start("").await;
    for some in nodes(10_000, 4).chunks(2500) {
        broker.report(some).await;
    }
    broker.grant(pb::ResourceRequest { preferred_nodes: vec!["n7777".into()], ..cores(3) }).await;
    let top = Top::start(&broker).await;
    top.shows(&["n0000", "n0001", "1-16 of 10000"]).await;
    top.press("NPage Down");
    top.shows(&["n0017", "18-33 of 10000"]).await;
    top.press("End");
    top.shows(&["n9999", "9985-10000 of 10000"]).await;
    top.press("s s s");
    top.shows(&["CPUS▼", "n7777", "3/4", "n0000"]).await;
    top.press("/ N 1 2 3 q BSpace Enter r");
    top.shows(&["CPUS▲", "n1239", "n1230", "1-10 of 10  /N123"]).await;

    for (width, height) in [(1, 1), (200, 2), (3, 50), (44, 14), (30, 5)] {
        top.tmux(&["resize-window", "-x", &width.to_string(), "-y", &height.to_string()]);
        top.press("Tab Tab Tab Tab Tab Tab");
        top.shows(&[&"allot top"[..width.min(9)]]).await;
    }
    assert!(!top.shows(&["NAME", "CPUS▲", "n1239"]).await.contains("MEMORY"));
    top.press("C-c");
    top.has_left(0).await;
}

#[tokio::test]
async fn it_says_when_the_broker_is_lost_and_recovers_also_onto_another_ledger() {
    let mut broker = Broker::start("").await;
    broker.report([node("first", 8)]).await;
    let top = Top::start(&broker).await;
    broker.process().signal(Signal::STOP);
    top.shows(&["Lost the broker", "first"]).await;
    broker.kill_and_boot().await;
    broker.report([node("second", 8)]).await;
    top.shows(&["live", "first", "second"]).await;

    broker.kill();
    fs::remove_dir_all(broker.data_dir()).unwrap();
    broker.boot().await;
    broker.report([node("third", 8)]).await;
    assert!(!top.shows(&["live", "history has changed", "third"]).await.contains("second"));
}

#[tokio::test]
async fn a_launcher_sees_full_nodes_but_only_its_own_allocations_until_its_token_is_revoked() {
    let sandbox = Sandbox::default();
    let setup = sandbox.run("init --dir etc --host 127.0.0.1 --json").await.exits(0).json();
    let config = setup["config"].as_str().unwrap();
    let mut broker = sandbox.spawn(&format!("serve --config {config} --listen 127.0.0.1:0 --data-dir data"));
    let address = broker.listening().await;
    let [operator, launcher] = ["operator", "launcher"].map(|role| {
        sandbox.write(role, setup["tokens"][role].as_str().unwrap());
        format!("--broker {address} --token-file {}", sandbox.path(role).display())
    });
    let _agent = sandbox.spawn(&format!("agent --name a --cpus 8 {operator}"));
    let top = Top::of(&sandbox.command(&format!("top {launcher}")));
    top.shows(&["tenant default only", "0/8"]).await;

    sandbox.run(&format!("request --cpus 2 --tenant other {operator}")).await.exits(0);
    let own = sandbox.run(&format!("request --cpus 1 --quiet {launcher}")).await.exits(0).stdout;
    top.shows(&["3/8"]).await;
    top.press("2");
    top.shows(&[own.trim(), "1-1 of 1"]).await;
    sandbox.run(&format!("token revoke launcher {operator}")).await.exits(0);
    top.shows(&["error:", "revoked"]).await;
    top.has_left(1).await;
}

#[tokio::test]
async fn a_signal_leaves_the_terminal_as_it_was() {
    let broker = Broker::start("").await;
    for signal in [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT] {
        let top = Top::start(&broker).await;
        kill_process(top.pid(), signal).unwrap();
        top.has_left(0).await;
    }
}

#[tokio::test]
async fn without_a_terminal_or_a_broker_it_says_so() {
    let broker = Broker::stopped("");
    broker.run("top").await.exits(2).complains(&["needs a terminal", "allot watch"]);
    let top = Top::of(&broker.command("top"));
    top.shows(&["cannot reach a broker"]).await;
    top.has_left(1).await;
}
