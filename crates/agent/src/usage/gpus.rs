//! The node's cards, each looked at as often as its use calls for.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use allotment_api::pb;
use allotment_resources::text::printable;
use tokio::sync::watch;

use super::cards::{Card, Share, Who};
use super::confined::Confined;
use super::intruders::Cases;
use super::orders::{Grants, Orders};
use super::proc;
use super::table::{Entry, Table};
use crate::gpu::{Driver, Gauge, Load};

/// Programs that keep a context on a card for the machine's sake.
const DAEMONS: [&str; 15] = [
    "X",
    "Xorg",
    "Xwayland",
    "gnome-shell",
    "kwin_wayland",
    "kwin_x11",
    "plasmashell",
    "sddm-greeter",
    "dcgm-exporter",
    "nv-fabricmanager",
    "nv-hostengine",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-persistenced",
    "nvidia-powerd",
];

/// Between looks at a card that is in use and that no rule watches. The driver's figures span up to this.
const IN_USE_PERIOD: Duration = Duration::from_secs(1);
/// A sound card answers in a few milliseconds. A later answer serves the next pass.
const PATIENCE: Duration = Duration::from_millis(50);
/// An older look says nothing of the present: the card has missed two.
const STALE: Duration = Duration::from_secs(3);
/// A process chooses its own name, and one past the limit on names would have the node's report refused.
const NAME_CHARS: usize = 60;
/// Deeper than any tree of processes, and an end to a circle of ids that were reused.
const ANCESTORS: usize = 64;

#[derive(Debug, Default)]
struct Watched {
    gauge: Gauge,
    cases: Cases,
    under_mps: bool,
    in_use: bool,
    is_whole: bool,
}

pub struct Gpus {
    driver: Driver,
    daemons: Vec<String>,
    /// Whether the ids that NVML gives are surely those of this agent's /proc.
    same_pids: bool,
    report: watch::Sender<pb::NodeCapacity>,
    cards: BTreeMap<String, Watched>,
}

impl Gpus {
    pub fn new(
        driver: Driver,
        mut daemons: Vec<String>,
        same_pids: bool,
        report: watch::Sender<pb::NodeCapacity>,
    ) -> Self {
        daemons.extend(DAEMONS.map(str::to_owned));
        Self { driver, daemons, same_pids, report, cards: BTreeMap::new() }
    }

    pub fn look(&mut self, grants: &Grants) {
        let devices = {
            let report = self.report.borrow();
            let rule = |device: &pb::GpuDevice| device.sharing.or(report.gpu_sharing).unwrap_or_default();
            Vec::from_iter(report.gpus.iter().map(|device| (device.clone(), rule(device))))
        };
        self.cards.retain(|id, _| devices.iter().any(|(device, _)| device.id == *id));
        for (device, sharing) in &devices {
            let (card, holders) =
                (self.cards.entry(device.id.clone()).or_default(), grants.holders(&device.id));
            card.under_mps = sharing.gpu_sharing_strategy() == pb::GpuSharingStrategy::Mps;
            let period = if holders.iter().any(|(grant, _)| grants.list[*grant].has_rules) {
                Duration::ZERO
            } else if card.in_use || !holders.is_empty() {
                IN_USE_PERIOD.min(self.driver.probe_period)
            } else {
                self.driver.probe_period
            };
            card.gauge.ask(&self.driver, device, period);
        }
        let deadline = Instant::now() + PATIENCE;
        self.cards.values_mut().for_each(|card| card.gauge.collect(deadline));
    }

    /// Reports intruders, and gives what each allocation in the list uses of each card.
    pub fn judge(
        &mut self,
        table: &Table,
        confined: &Confined,
        orders: &Orders,
        now: Instant,
    ) -> Vec<Vec<(&str, Share)>> {
        let (grants, unknown) = (&orders.grants, Load::default());
        let mut shares = vec![Vec::new(); grants.list.len()];
        let mut intruders = Vec::new();
        for (id, Watched { gauge, cases, under_mps, in_use, is_whole }) in &mut self.cards {
            let see = |load: &Load| {
                let clients = load
                    .clients
                    .iter()
                    .flatten()
                    .map(|&client| (client, who(table, confined, client.pid, id, grants, &self.daemons)));
                Card {
                    load: load.clone(),
                    clients: clients.collect(),
                    holders: grants.holders(id),
                    under_mps: *under_mps,
                }
            };
            let mut present = see(&unknown);
            if std::mem::replace(is_whole, present.is_granted_whole()) != *is_whole {
                cases.set_granted(*is_whole);
            }
            if let Some((looked, load)) = &gauge.latest {
                let (card, heard) = (see(load), grants.is_complete().then_some(orders.heard));
                cases.review(&card.suspects(self.same_pids), *looked, heard, now, |pid| identify(pid, table));
                *in_use =
                    !cases.is_empty() || card.clients.iter().any(|(_, who)| matches!(who, Who::Grant(_)));
                if now.saturating_duration_since(*looked) < STALE {
                    present = card;
                }
            }
            present.shares().into_iter().for_each(|(grant, share)| shares[grant].push((id.as_str(), share)));
            intruders.push((id.as_str(), cases.intruders()));
        }
        publish(&self.report, intruders);
        shares
    }

    /// Whether some process uses a card, so that the table must say whose it is.
    pub fn has_clients(&self) -> bool {
        let mut loads = self.cards.values().flat_map(|card| &card.gauge.latest);
        loads.any(|(_, load)| load.clients.iter().flatten().next().is_some())
    }

    pub fn await_list(&self) -> bool {
        self.cards.values().any(|card| card.cases.await_list())
    }
}

fn who(table: &Table, confined: &Confined, pid: u32, card: &str, grants: &Grants, daemons: &[String]) -> Who {
    let Some(entry) = table.get(pid) else { return Who::Unseen };
    let grant_of = |entry: &Entry| entry.kind.claim.as_ref().and_then(|claim| grants.find(claim));
    // A run inside a run may use the cards of the outer one.
    let line = std::iter::successors(Some(entry), |child| table.get(child.stat.ppid.unsigned_abs()));
    let by_cgroup = confined.claims_of(pid).into_iter().filter_map(|claim| grants.find(&claim));
    let mut enclosing = by_cgroup.chain(line.take(ANCESTORS).filter_map(grant_of));
    if let Some(grant) =
        enclosing.find(|grant| grants.holders(card).iter().any(|(holder, _)| holder == grant))
    {
        return Who::Grant(grant);
    }
    match grant_of(entry) {
        // A job may have started it, as one does the MPS server, which then opens every card.
        _ if daemons.iter().any(|name| *name == entry.kind.program || *name == entry.stat.comm) => {
            Who::Daemon
        }
        Some(grant) => Who::Grant(grant),
        None if entry.kind.opaque => Who::Opaque,
        None => Who::Stranger,
    }
}

fn identify(pid: u32, table: &Table) -> pb::Intruder {
    let name = |text: &str| printable(text).chars().take(NAME_CHARS).collect::<String>();
    let Some(entry) = table.get(pid) else { return pb::Intruder { pid, ..Default::default() } };
    let user = proc::user(entry.stat.pid).unwrap_or_default();
    pb::Intruder { pid, user: name(&user), command: name(&entry.kind.program) }
}

/// Logs only after the report is let go of, which the heartbeats need.
fn publish(report: &watch::Sender<pb::NodeCapacity>, cards: Vec<(&str, Vec<pb::Intruder>)>) {
    for (id, intruders) in cards {
        let mut before = None;
        report.send_if_modified(|report| {
            let device =
                report.gpus.iter_mut().find(|device| device.id == id && device.intruders != intruders);
            before = device.map(|device| std::mem::replace(&mut device.intruders, intruders.clone()));
            before.is_some()
        });
        let (Some(before), id) = (before, printable(id)) else { continue };
        for pb::Intruder { pid, user, command } in intruders.iter().filter(|each| !before.contains(each)) {
            let who = if command.is_empty() {
                "not visible here".to_owned()
            } else {
                format!("{command} of {user}")
            };
            tracing::warn!(
                "the process {pid} ({who}) uses {id} without a grant, so that gets no new grants; if nobody holds \
                 it, the process's owner can, with `allot request --claim {pid}`"
            );
        }
        if intruders.is_empty() {
            tracing::info!("{id} has no intruder any more");
        }
    }
}
