//! The journal in etcd, which several brokers share.
//!
//! A lease only says when to try for the lead. What fences a writer is that each of its writes compares the
//! head, which a new leader replaces.

mod client;
mod cluster;
mod document;
mod failure;
mod lead;
mod link;
mod reader;
mod seed;
mod space;
mod state;
pub mod store;
pub mod wire;
mod write;

use std::time::Duration;

pub use client::Client;
pub use document::{Document, Version};
use lead::Term;
pub use link::Connection;
pub use space::Space;
use state::State;
use store::{Condition, Operation, Transaction};

use crate::error::Fault;
use crate::{Commit, Error, Head, Journal, Reader, Seed};

/// Leaves a third of etcd's usual 1.5 MiB for keys and framing.
const REQUEST_BYTES: usize = 1 << 20;

#[derive(Debug, Clone)]
pub struct Options {
    /// What others are told of this broker while it leads.
    pub name: String,
    /// After a leader has been silent for this long, another takes over.
    pub lease: Duration,
    pub compacts: bool,
    /// The most that one transaction stores.
    pub request_bytes: usize,
}

impl Options {
    pub fn new(name: String, lease: Duration, compacts: bool) -> Self {
        Self { name, lease, compacts, request_bytes: REQUEST_BYTES }
    }
}

pub struct EtcdJournal {
    space: Space,
    options: Options,
    state: State,
    /// Who had the lease when the head was last read.
    leader: Option<String>,
    /// From asking for a lease until giving it up.
    term: Option<Term>,
    /// The head is this writer's, as far as it knows.
    writes: bool,
    /// The event of the snapshot that is being written, and its next piece.
    unfinished: Option<(u64, u32)>,
    untrimmed: bool,
    on_progress: Box<dyn Fn(Head) + Send>,
}

impl EtcdJournal {
    /// Opens the ledger there, without leading. If there is none, `new_id` names a new one, or refuses to.
    pub fn open(
        space: Space,
        options: Options,
        new_id: impl FnOnce() -> Result<u64, Error>,
    ) -> Result<Self, Error> {
        let state = match space.find()? {
            Some(state) => state,
            None => space.begin(State::new(new_id()?))?,
        };
        let mut journal = Self::at(space, options, state);
        journal.recover().map(|()| journal)
    }

    fn at(space: Space, options: Options, state: State) -> Self {
        Self {
            space,
            options,
            state,
            leader: None,
            term: None,
            writes: false,
            unfinished: None,
            untrimmed: false,
            on_progress: Box::new(drop),
        }
    }

    /// Calls `note` with each later event that is known to be in etcd, before anyone is told of it.
    pub fn on_progress(&mut self, note: impl Fn(Head) + Send + 'static) {
        self.on_progress = Box::new(note);
    }

    fn note_progress_since(&self, last_seq: u64) {
        if self.state.last_seq > last_seq {
            (self.on_progress)(self.head());
        }
    }

    /// Whatever goes wrong in `act` ends the right to write.
    fn as_writer(&mut self, act: impl FnOnce(&mut Self) -> Result<(), Error>) -> Result<(), Error> {
        if !std::mem::take(&mut self.writes) {
            return Err(Error::Unsettled);
        }
        self.keep_up()?;
        act(self).map(|()| self.writes = true)
    }
}

impl Space {
    fn find(&self) -> Result<Option<State>, Error> {
        let any = |keys| Operation::Get { keys, limit: 1 };
        let outcome = self.read([
            Operation::get(self.head()),
            any(self.batches(0..u64::MAX)),
            any(self.snapshots(0..u64::MAX)),
        ])?;
        match outcome.value(0) {
            None if outcome.found.iter().all(Vec::is_empty) => Ok(None),
            None => Err(self.faulty(Fault::Damaged("its head is missing".to_owned()))),
            head => self.state_in(head).map(Some),
        }
    }

    /// Gives the head that is there afterwards, which is another's if that came first.
    fn begin(&self, state: State) -> Result<State, Error> {
        let outcome = self.transact(&Transaction {
            conditions: vec![Condition::ChangedAt(self.head(), 0)],
            then: vec![Operation::put(self.head(), state.encode())],
            otherwise: vec![Operation::get(self.head())],
        })?;
        if outcome.succeeded { Ok(state) } else { self.state_in(outcome.value(0)) }
    }
}

impl Journal for EtcdJournal {
    fn head(&self) -> Head {
        self.state.head(self.untrimmed)
    }

    fn commit(&mut self, commit: &Commit<'_>) -> Result<(), Error> {
        self.check(commit)?;
        let before = self.state.last_seq;
        self.as_writer(|journal| journal.write(commit)).map(|()| self.note_progress_since(before))
    }

    fn seed(&mut self, seed: Seed<'_>) -> Result<(), Error> {
        self.write_seed(seed)
    }

    fn recover(&mut self) -> Result<(), Error> {
        self.resign();
        let space = &self.space;
        self.leader = None;
        let outcome = space.read([Operation::get(space.head()), Operation::get(space.leader())])?;
        let (old, new) = (self.state, space.state_in(outcome.value(0))?);
        if new.is_draft {
            return Err(space.unusable("is of a restore that has not ended; wait for it, or run it again"));
        } else if new.ledger_id != old.ledger_id {
            return Err(space.unusable("has been replaced by another; start this broker again to serve that"));
        } else if new.writes < old.writes {
            return Err(space.faulty(Fault::Damaged(format!(
                "it has gone back from event {} to {}, as when etcd is restored from its own snapshot",
                old.last_seq, new.last_seq
            ))));
        }
        (self.state, self.leader) = (new, outcome.value(1).map(|name| String::from_utf8_lossy(name).into()));
        self.note_progress_since(old.last_seq);
        Ok(())
    }

    fn reader(&self) -> Result<Box<dyn Reader>, Error> {
        Ok(Box::new(self.space.clone()))
    }

    fn damaged(&self, cause: String) -> Error {
        self.space.faulty(Fault::Damaged(cause))
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn leader(&self) -> Option<&str> {
        self.leader.as_deref()
    }

    fn claim(&mut self) -> Result<bool, Error> {
        self.take_lead()
    }

    fn confirm(&mut self) -> Result<(), Error> {
        self.as_writer(|journal| {
            let outcome = journal.space.read([Operation::get(journal.space.head())])?;
            if outcome.value(0) == Some(&journal.state.encode()) { Ok(()) } else { Err(Error::Deposed) }
        })
    }

    fn resign(&mut self) {
        (self.writes, self.unfinished, self.untrimmed) = (false, None, false);
        if let Some(term) = self.term.take() {
            // Otherwise it runs out by itself.
            _ = self.space.store.revoke_lease(term.lease);
        }
    }
}
