//! What profiling has for each node's agent: the evaluations that are to run there, and a bell for news.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use allotment_api::pb;
use allotment_ledger::{Allocation, AllocationId};
use allotment_resources::{Name, Verdict};
use dashmap::DashMap;
use prost::Message;
use tokio::sync::Notify;

use super::Profiling;
use super::session::{Session, State};

/// On one node. Their names alone fill under a tenth of a message. Later ones wait their turn.
const MAX_EVALUATIONS: usize = 1024;

/// The evaluations that a stream has listed, by allocation number and rule.
pub(crate) type Introduced = HashSet<(u64, usize)>;

#[derive(Default)]
pub(super) struct Companions {
    /// By the node of a companion, then by number.
    sessions: DashMap<Name, BTreeMap<u64, Arc<Session>>>,
    /// Of each node's newest stream.
    bells: DashMap<Name, Arc<Notify>>,
}

fn companion_nodes(allocation: &Allocation) -> impl Iterator<Item = &Name> {
    allocation.companions().map(|companion| &companion.node)
}

impl Companions {
    pub fn add(&self, allocation: &Allocation, session: &Arc<Session>) {
        for node in companion_nodes(allocation) {
            self.sessions.entry(node.clone()).or_default().insert(allocation.id.number, session.clone());
        }
    }

    pub fn remove(&self, allocation: &Allocation) {
        for node in companion_nodes(allocation) {
            self.sessions.remove_if_mut(node, |_, here| {
                here.remove(&allocation.id.number);
                here.is_empty()
            });
        }
    }

    fn wake(&self, node: &Name) {
        if let Some(bell) = self.bells.get(node) {
            bell.notify_one();
        }
    }

    pub fn wake_evaluators(&self, allocation: &Allocation) {
        companion_nodes(allocation).for_each(|node| self.wake(node));
    }

    pub fn wake_nodes(&self, allocation: &Allocation) {
        let nodes = allocation.placements.iter().map(|placement| &placement.node);
        nodes.chain(allocation.vacated()).for_each(|node| self.wake(node));
        self.wake_evaluators(allocation);
    }

    pub fn wake_all(&self) {
        self.bells.iter().for_each(|bell| bell.notify_one());
    }
}

/// One stream's hold on a node's bell, until it is dropped or a newer stream takes it.
pub(crate) struct Line {
    pub node: Name,
    profiling: Arc<Profiling>,
    bell: Arc<Notify>,
}

impl Line {
    pub fn open(profiling: Arc<Profiling>, node: Name) -> Self {
        let bell = Arc::new(Notify::new());
        if let Some(older) = profiling.companions.bells.insert(node.clone(), bell.clone()) {
            older.notify_one();
        }
        Self { node, profiling, bell }
    }

    pub fn is_newest(&self) -> bool {
        self.profiling.companions.bells.get(&self.node).is_some_and(|bell| Arc::ptr_eq(&bell, &self.bell))
    }

    pub async fn woken(&self) {
        self.bell.notified().await;
    }

    pub fn take_result(&self, id: AllocationId, verdict: Verdict, exited: bool) {
        let Some(session) = self.profiling.sessions.get(id) else { return };
        if session.state().hear(&self.node, verdict, exited) {
            self.profiling.judge_queue.add(&session);
        }
    }

    /// All that are to run on the node. Once rules and samples have filled `room`, in bytes, the rest of
    /// them wait, and the bell rings for another message.
    pub fn evaluations(&self, introduced: &mut Introduced, mut room: usize) -> Vec<pb::Evaluation> {
        let here = self.profiling.companions.sessions.get(&self.node).map(|here| here.clone());
        let (mut evaluations, known) = (Vec::new(), std::mem::take(introduced));
        for (number, session) in here.unwrap_or_default() {
            let State { allocation, evaluations: all, .. } = &mut *session.state();
            let ours = all.iter_mut().filter(|evaluation| evaluation.node == self.node);
            for evaluation in ours.take(MAX_EVALUATIONS - evaluations.len()) {
                let (key, id) = ((number, evaluation.rule), session.id.to_string());
                let is_new = !known.contains(&key);
                let has_news = is_new || evaluation.has_samples();
                if has_news && room > 0 {
                    let listed = evaluation.take(id, is_new.then_some(&*allocation.placements));
                    room = room.saturating_sub(listed.encoded_len());
                    evaluations.push(listed);
                } else {
                    if has_news {
                        self.bell.notify_one();
                    }
                    if is_new {
                        continue;
                    }
                    evaluations.push(evaluation.mention(id));
                }
                introduced.insert(key);
            }
        }
        evaluations
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.profiling.companions.bells.remove_if(&self.node, |_, bell| Arc::ptr_eq(bell, &self.bell));
    }
}
