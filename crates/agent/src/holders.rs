//! The allocations that this agent answers for: it ends work that has lost its supervisors, and says when
//! none is left.
//!
//! All that it knows comes from the broker's list and from /proc, so a restart loses nothing.

use std::collections::{BTreeMap, HashMap};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use allotment_api::pb;
use allotment_resources::text::printable;
use allotment_supervisor::{
    ALLOCATION_LABEL, Census, Containers, Machine, Mark, Process, Sweep, runtime_program,
};
use tokio::sync::watch;

use crate::{Error, spawn};

/// Soon enough that nobody waits for the resources, and a look at a supervised holder is mostly a clock.
const PERIOD: Duration = Duration::from_millis(500);

/// The heartbeat's end of the thread that looks, which stops when this is dropped.
pub struct Holders {
    held: mpsc::SyncSender<Vec<pb::Held>>,
    /// Each with whether its work was killed. It is marked as changed only when it gains an id.
    pub ended: watch::Receiver<BTreeMap<String, bool>>,
}

impl Holders {
    pub fn watch(machine: Machine) -> Result<Self, Error> {
        let (held, lists) = mpsc::sync_channel(1);
        let (endings, ended) = watch::channel(BTreeMap::new());
        let mut monitor = HolderMonitor { machine, cases: HashMap::new(), blind: false };
        let look = move || {
            loop {
                match lists.recv_timeout(PERIOD) {
                    Ok(held) => monitor.adopt(held),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                let now = monitor.look();
                endings.send_if_modified(|before| {
                    let gained = now.keys().any(|id| !before.contains_key(id));
                    *before = now;
                    gained
                });
            }
        };
        spawn("holders", look)?;
        Ok(Self { held, ended })
    }

    /// A list that finds the thread busy is dropped; the next beat brings another.
    pub fn answer_for(&self, held: Vec<pb::Held>) {
        let _ = self.held.try_send(held);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    /// In another pid namespace, of which this agent can say nothing.
    Invisible,
    /// In another container, whose supervisors announce themselves.
    Elsewhere,
    /// Not yet looked at, or its work is being stopped.
    Unsupervised,
    /// With its CPU time when it was last found to be a supervisor.
    Supervised(Process, Option<Duration>),
    Ended {
        killed: bool,
    },
}

struct Case {
    mark: Mark,
    sweep: Sweep,
    state: State,
    told_of_stop: bool,
    told_of_refusal: bool,
}

struct HolderMonitor {
    machine: Machine,
    cases: HashMap<String, Case>,
    /// Whether the last census failed.
    blind: bool,
}

impl HolderMonitor {
    fn adopt(&mut self, held: Vec<pb::Held>) {
        let mut before = std::mem::take(&mut self.cases);
        for pb::Held { allocation_id: id, holder, notice_ms, grace_ms } in held {
            let grace = Duration::from_millis(grace_ms.unwrap_or(notice_ms / 2).try_into().unwrap_or(0));
            let case = before.remove(&id).or_else(|| Some(self.open(&id, &holder?, grace)));
            self.cases.extend(case.map(|case| (id, case)));
        }
    }

    fn open(&self, id: &str, holder: &pb::Holder, grace: Duration) -> Case {
        let Machine { boot_id, pid_namespace, .. } = &self.machine;
        let state = if !boot_id.is_empty() && holder.boot_id != *boot_id {
            tracing::info!("{} was held before this boot, and is released", printable(id));
            State::Ended { killed: true }
        } else if *pid_namespace != 0 && holder.pid_namespace == *pid_namespace {
            State::Unsupervised
        } else if Mark(holder.mark).is_announced().is_some() {
            State::Elsewhere
        } else {
            tracing::warn!("cannot see the processes that hold {}, so it is left alone", printable(id));
            State::Invisible
        };
        let program = runtime_program(holder.container_runtime());
        let containers = program.map(|program| Containers::new(program, ALLOCATION_LABEL, id));
        let mark = Mark(holder.mark);
        let sweep = Sweep::new(mark, containers, grace);
        Case { mark, sweep, state, told_of_stop: false, told_of_refusal: false }
    }

    /// Gives the allocations of which nothing is left.
    fn look(&mut self) -> BTreeMap<String, bool> {
        let doubtful: Vec<_> =
            self.cases.iter_mut().filter_map(|(id, case)| case.is_in_doubt().then_some((id, case))).collect();
        if !doubtful.is_empty() {
            let passes = Census::take_twice();
            match &passes {
                Ok(passes) => doubtful.into_iter().for_each(|(id, case)| case.settle(id, passes)),
                Err(error) if !self.blind => {
                    tracing::warn!("cannot read this machine's processes, so nothing is released: {error}");
                }
                Err(_) => {}
            }
            self.blind = passes.is_err();
        }
        let ended = |(id, case): (&String, &Case)| match case.state {
            State::Ended { killed } => Some((id.clone(), killed)),
            _ => None,
        };
        self.cases.iter().filter_map(ended).collect()
    }
}

impl Case {
    fn is_in_doubt(&mut self) -> bool {
        match self.state {
            State::Invisible | State::Ended { .. } => false,
            State::Elsewhere => {
                if self.mark.is_announced() == Some(false) {
                    self.state = State::Ended { killed: true };
                }
                false
            }
            State::Supervised(supervisor, checked) => {
                // It can neither exit nor change its mark without running.
                let cpu = supervisor.cpu_time();
                let stands = (cpu.is_some() && cpu == checked) || self.mark.has_supervisor(supervisor);
                self.state = State::Supervised(supervisor, cpu.filter(|_| stands));
                !stands
            }
            State::Unsupervised => true,
        }
    }

    fn settle(&mut self, id: &str, passes: &[Census; 2]) {
        let [first, second] = passes;
        // The keeper, since the wrapper keeps waking for its connection, and a look at it then costs more. The
        // witness would sleep through a call for help.
        let supervisors = [second, first].map(|pass| pass.supervisors(self.mark)).concat();
        if let Some(&supervisor) = supervisors.iter().find(|it| it.is_keeper()).or(supervisors.first()) {
            self.state = State::Supervised(supervisor, None);
            return;
        }
        let (remains, id) = (self.sweep.step(passes), printable(id));
        let is_asked = passes.iter().any(|pass| !pass.asking_for_help(self.mark).is_empty());
        self.state = if remains.any || is_asked {
            State::Unsupervised
        } else {
            State::Ended { killed: self.told_of_stop }
        };
        if remains.any && !std::mem::replace(&mut self.told_of_stop, true) {
            let why = if is_asked { "may not be signalled by" } else { "has lost" };
            tracing::warn!("the work of {id} {why} its supervisors, and is stopped");
        }
        if let Some(refusal) = remains.refusal
            && !std::mem::replace(&mut self.told_of_refusal, true)
        {
            tracing::error!(
                "{id} is kept until its work has ended: {}; stop it as root. This agent needs CAP_KILL, and \
                 an AppArmor profile that lets it signal the host's processes, such as Unconfined",
                printable(&refusal)
            );
        }
    }
}
