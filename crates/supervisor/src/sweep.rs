//! Stops work that is not this process's to reap, as the witness and a node's agent do. It is found by its mark.

use std::time::Duration;

use crate::{
    Census, Containers, Mark, Moment, Process,
    containers::Found,
    processes::{self, with_descendants},
};

pub struct Sweep {
    mark: Mark,
    containers: Option<Containers>,
    grace: Duration,
    /// Set once the work has had SIGTERM.
    kill_at: Option<Moment>,
    /// What the last step found, since a descendant may have lost both the mark and its parent.
    known: Vec<Process>,
}

/// What a step leaves.
pub struct Remains {
    pub any: bool,
    /// Why something could not be signalled.
    pub refusal: Option<String>,
}

impl Sweep {
    pub fn new(mark: Mark, containers: Option<Containers>, grace: Duration) -> Self {
        Self { mark, containers, grace, kill_at: None, known: Vec::new() }
    }

    /// The first sends SIGTERM, and those after the grace send SIGKILL.
    pub fn step(&mut self, [first, second]: &[Census; 2]) -> Remains {
        let keepers: Vec<_> =
            second.asking_for_help(self.mark).iter().copied().filter(|it| it.is_keeper()).collect();
        self.known = with_descendants(&[&self.known, second.work(self.mark), &keepers].concat());
        self.known.retain(|process| !keepers.contains(process));
        let (signal, refusal) = match self.kill_at {
            None => (Some("TERM"), processes::terminate(&self.known)),
            Some(at) if at.has_passed() => (Some("KILL"), processes::kill(&self.known, at)),
            Some(_) => (None, None),
        };
        self.kill_at.get_or_insert(Moment::now() + self.grace);
        let found = self.containers.as_ref().map(|containers| match signal {
            Some(signal) => containers.signal(signal, None),
            None => containers.find(None),
        });
        let found = found.and_then(Result::ok).unwrap_or_else(|| {
            // Another user's runtime cannot be called. Its containers' processes carry the mark too.
            self.containers = None;
            Found::Nothing
        });
        let any = found.any() || !self.known.is_empty() || !first.work(self.mark).is_empty();
        Remains { any, refusal: found.refusal().or(refusal) }
    }
}
