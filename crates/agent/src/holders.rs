//! The allocations that this agent answers for: it ends work that has lost its supervisors, and says when
//! none is left.
//!
//! All that it knows comes from the broker's list and from /proc, so a restart loses nothing.

use std::collections::{BTreeSet, HashMap};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use allotment_api::pb;
use allotment_resources::text::printable;
use allotment_supervisor::{
    ALLOCATION_LABEL, Census, Containers, Machine, Mark, Moment, Process, runtime_program,
};
use tokio::sync::watch;

use crate::Error;

/// Soon enough that nobody waits for the resources, and a look at a supervised holder is mostly a clock.
const PERIOD: Duration = Duration::from_millis(500);

/// The heartbeat's end of the thread that looks, which stops when this is dropped.
pub struct Holders {
    held: mpsc::SyncSender<Vec<pb::Held>>,
    /// It is marked as changed only when it gains an id.
    pub ended: watch::Receiver<BTreeSet<String>>,
}

impl Holders {
    pub fn watch(machine: Machine) -> Result<Self, Error> {
        let (held, lists) = mpsc::sync_channel(1);
        let (endings, ended) = watch::channel(BTreeSet::new());
        let mut lookout = Lookout { machine, cases: HashMap::new(), blind: false };
        let look = move || {
            loop {
                match lists.recv_timeout(PERIOD) {
                    Ok(held) => lookout.adopt(held),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                let now = lookout.look();
                endings.send_if_modified(|before| {
                    let gained = !now.is_subset(before);
                    *before = now;
                    gained
                });
            }
        };
        std::thread::Builder::new().name("holders".to_owned()).spawn(look).map_err(Error::Thread)?;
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
    Unknown,
    /// With its CPU time when it was last found to be a supervisor.
    Supervised(Process, Option<Duration>),
    /// Its work has had SIGTERM, and gets SIGKILL from this moment on.
    Abandoned(Moment),
    Ended,
}

struct Case {
    mark: Mark,
    containers: Option<Containers>,
    grace: Duration,
    state: State,
    warned: bool,
}

struct Lookout {
    machine: Machine,
    cases: HashMap<String, Case>,
    /// Whether the last census failed.
    blind: bool,
}

impl Lookout {
    fn adopt(&mut self, held: Vec<pb::Held>) {
        let mut before = std::mem::take(&mut self.cases);
        for pb::Held { allocation_id: id, holder, notice_ms } in held {
            let case = before.remove(&id).or_else(|| Some(self.open(&id, &holder?, notice_ms)));
            self.cases.extend(case.map(|case| (id, case)));
        }
    }

    fn open(&self, id: &str, holder: &pb::Holder, notice_ms: i64) -> Case {
        let Machine { boot_id, pid_namespace, .. } = &self.machine;
        let state = if !boot_id.is_empty() && holder.boot_id != *boot_id {
            tracing::info!("{} was held before this boot, and is added back", printable(id));
            State::Ended
        } else if *pid_namespace != 0 && holder.pid_namespace == *pid_namespace {
            State::Unknown
        } else {
            tracing::warn!("cannot see the processes that hold {}, so it is left alone", printable(id));
            State::Invisible
        };
        let program = runtime_program(holder.container_runtime());
        Case {
            mark: Mark(holder.mark),
            containers: program.map(|program| Containers::new(program, ALLOCATION_LABEL, id)),
            grace: Duration::from_millis(notice_ms.try_into().unwrap_or(0)) / 2,
            state,
            warned: false,
        }
    }

    /// Gives the allocations of which nothing is left.
    fn look(&mut self) -> BTreeSet<String> {
        let doubtful: Vec<_> =
            self.cases.iter_mut().filter_map(|(id, case)| case.is_in_doubt().then_some((id, case))).collect();
        if !doubtful.is_empty() {
            // Twice, because one pass misses a process that forks and exits as the pass goes by.
            let passes = Census::take().and_then(|first| Ok([first, Census::take()?]));
            match &passes {
                Ok(passes) => doubtful.into_iter().for_each(|(id, case)| case.settle(id, passes)),
                Err(error) if !self.blind => {
                    tracing::warn!("cannot read this machine's processes, so nothing is added back: {error}");
                }
                Err(_) => {}
            }
            self.blind = passes.is_err();
        }
        self.cases.iter().filter(|(_, case)| case.state == State::Ended).map(|(id, _)| id.clone()).collect()
    }
}

impl Case {
    fn is_in_doubt(&mut self) -> bool {
        match self.state {
            State::Invisible | State::Ended => false,
            State::Supervised(witness, checked) => {
                // It can neither exit nor change its mark without running.
                let cpu = witness.cpu_time();
                let stands = (cpu.is_some() && cpu == checked) || self.mark.has_supervisor(witness);
                self.state = State::Supervised(witness, cpu.filter(|_| stands));
                !stands
            }
            State::Unknown | State::Abandoned(_) => true,
        }
    }

    fn settle(&mut self, id: &str, [first, second]: &[Census; 2]) {
        // The youngest, since the wrapper keeps waking for its connection, and a look at it then costs more.
        if let Some(&witness) = second.supervisors(self.mark).last().or(first.supervisors(self.mark).last()) {
            self.state = State::Supervised(witness, None);
            return;
        }
        let work = second.work(self.mark);
        let (kill_at, fresh) = match self.state {
            State::Abandoned(kill_at) => (kill_at, false),
            _ => (Moment::now() + self.grace, true),
        };
        let containers = if fresh {
            work.iter().for_each(|process| process.terminate());
            self.has_containers(id, Some("TERM"))
        } else if kill_at.has_passed() {
            work.iter().for_each(|process| process.kill());
            self.has_containers(id, Some("KILL"))
        } else {
            self.has_containers(id, None)
        };
        if containers || !work.is_empty() || !first.work(self.mark).is_empty() {
            if fresh {
                tracing::warn!("the work of {} has lost its supervisors, and is stopped", printable(id));
            }
            self.state = State::Abandoned(kill_at);
        } else {
            self.state = State::Ended;
        }
    }

    /// Containers that cannot be listed may be running.
    fn has_containers(&mut self, id: &str, signal: Option<&str>) -> bool {
        let Some(containers) = &self.containers else { return false };
        let found = match signal {
            Some(signal) => containers.signal(signal, None),
            None => containers.list(None).map(|ids| !ids.is_empty()),
        };
        found.unwrap_or_else(|error| {
            if !std::mem::replace(&mut self.warned, true) {
                let (id, error) = (printable(id), error.to_string());
                tracing::warn!(
                    "{id} is kept, since its containers may be running: {}; give this agent access to the \
                     runtime, or stop them and run `allot release {id}`",
                    printable(&error)
                );
            }
            true
        })
    }
}
