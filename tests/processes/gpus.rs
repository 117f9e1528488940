//! GPUs, from detection to grants, with `gpus/nvml.c` in the place of NVIDIA's library.

mod detection;
mod grants;
mod health;
mod identity;
mod intruders;
mod script;
mod usage;

use std::hash::{BuildHasher, RandomState};
use std::{fs, os::unix::process::CommandExt, path::Path, process::Command};

use allotment_tests::*;

/// Under the name that the loader looks for.
const LIBRARY: &str = "libnvidia-ml.so.1";

const QUARTERS: &str = "--gpu-sharing time-sharing --max-clients-per-gpu 4";

/// A broker, and a machine whose cards the test describes in the language of the stand-in.
struct Rig {
    broker: Broker,
}

impl Rig {
    async fn new(machine: &str) -> Self {
        let rig =
            Self { broker: Broker::start("--suspect-after 3s --lost-after 1h --sample-period 50ms").await };
        compile("nvml.c", &rig.broker.sandbox.path(LIBRARY));
        rig.broker.sandbox.write("rounds", "");
        rig.set(machine);
        rig
    }

    /// Replaces the machine at one stroke. Its lines are separated by semicolons.
    fn set(&self, machine: &str) {
        let sandbox = &self.broker.sandbox;
        sandbox
            .write("next", machine.split(';').map(|line| format!("{} \n", line.trim())).collect::<String>());
        fs::rename(sandbox.path("next"), sandbox.path("machine")).unwrap();
    }

    /// An agent that does not know where the stand-in is.
    fn bare_command(&self, name: &str, flags: &str) -> Command {
        let mut command = self.broker.command(&format!(
            "agent --name {name} --state-dir {name} --cpus 64 --memory 64G --scratch 0 \
             --gpu-probe-period 20ms {flags}"
        ));
        command.env("NVML_MACHINE", "machine").env("NVML_ROUNDS", "rounds");
        command
    }

    fn command(&self, name: &str, flags: &str) -> Command {
        self.bare_command(name, &format!("--nvml-library {LIBRARY} {flags}"))
    }

    async fn join(&self, command: &mut Command) -> Process {
        let mut agent = Process::spawn(command);
        agent.says("reporting").await;
        agent
    }

    /// Starts the agent of the node `a`.
    async fn agent(&self, flags: &str) -> Process {
        self.join(&mut self.command("a", flags)).await
    }

    async fn gpus(&self, node: &str) -> Vec<pb::GpuDevice> {
        self.broker.node(node).await.unwrap().gpus
    }

    /// Waits until the node `a` has these cards, of which those in `unhealthy` are so.
    async fn shows(&self, cards: &[u32], unhealthy: &[u32]) -> Vec<pb::GpuDevice> {
        let expected = Vec::from_iter(cards.iter().map(|card| (uuid(*card), unhealthy.contains(card))));
        eventually(&format!("the cards {expected:?}"), async || {
            let gpus = self.gpus("a").await;
            gpus.iter().map(|gpu| (gpu.id.clone(), gpu.unhealthy)).eq(expected.clone()).then_some(gpus)
        })
        .await
    }

    /// Waits for several whole probes.
    async fn probed(&self) {
        let rounds = || fs::metadata(self.broker.sandbox.path("rounds")).unwrap().len();
        let enough = rounds() + 5;
        eventually("more probes", async || (rounds() >= enough).then_some(())).await;
    }

    async fn alerts(&self, held: &pb::Allocation) -> Vec<(pb::AlertKind, String)> {
        let alerts = self.broker.allocation(&held.id).await.unwrap().alerts;
        alerts.into_iter().map(|alert| (alert.kind(), alert.gpu_id)).collect()
    }
}

/// A process for a card to list, which waits under the name `program` until it is dropped.
struct Client {
    pid: u32,
    _process: Process,
}

impl Client {
    fn start(program: &str, allocation: Option<&pb::Allocation>) -> Self {
        let mut command = Command::new("sleep");
        command
            .arg0(program)
            .arg("600")
            .env_clear()
            .envs(allocation.map(|held| ("ALLOT_ALLOCATION", &held.id)));
        let process = Process::spawn(&mut command);
        Self { pid: process.id(), _process: process }
    }
}

fn compile(stand_in: &str, library: &Path) {
    let source = format!("{}/processes/gpus/{stand_in}", env!("CARGO_MANIFEST_DIR"));
    let built = Command::new("cc").args(["-shared", "-fPIC", &source, "-o"]).arg(library).status();
    assert!(built.expect("cc runs").success());
}

/// For UUIDs that no other test on this machine has.
fn fresh_serial() -> u32 {
    RandomState::new().hash_one(0) as u32 | 1
}

fn uuid(card: u32) -> String {
    format!("GPU-ab{card}-5f2c")
}

/// That of a card on a machine with `driver serial=SERIAL`.
fn long_uuid(serial: u32, card: u32) -> String {
    format!("GPU-{serial:08x}-5f2c-77aa-0000-{card:012x}")
}

fn plain_cards(cards: impl IntoIterator<Item = u32>) -> String {
    cards.into_iter().map(|card| format!("card {card};")).collect()
}

fn granted(allocation: &pb::Allocation) -> Vec<String> {
    allocation.placements.iter().flat_map(|placement| &placement.gpus).map(|gpu| gpu.id.clone()).collect()
}

fn ids(gpus: &[pb::GpuDevice]) -> Vec<String> {
    gpus.iter().map(|gpu| gpu.id.clone()).collect()
}
