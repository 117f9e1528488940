//! Lines up the samples of an allocation's nodes in rounds, of one sample from each.
//!
//! Rounds go by order of arrival, since the nodes' clocks need not agree. They wait for a node until
//! another is a backlog ahead of it, and then go on without it until it is heard again.

use std::collections::VecDeque;

use allotment_resources::Sample;

/// Half a minute at the default period, which outlasts a reconnection and holds a modest batch.
const MAX_BACKLOG: usize = 64;
/// Agents that send on time are never this far apart.
const MIN_BACKLOG: usize = 4;
/// Samples that may wait over all nodes, so that a large gang has a short backlog.
const BACKLOG_BUDGET: usize = 2048;

/// Each sample, with the position of its node.
pub type NodeSamples = Vec<(usize, Sample)>;

#[derive(Debug)]
pub struct Gather {
    /// `None` for a silent node.
    queues: Vec<Option<VecDeque<Sample>>>,
    /// The nodes that have a queue. Listing them keeps the silent ones from costing any time.
    heard: Vec<usize>,
    /// How many queues are empty.
    awaited: usize,
}

impl Gather {
    pub fn new(nodes: usize) -> Self {
        Self { queues: vec![Some(VecDeque::new()); nodes], heard: (0..nodes).collect(), awaited: nodes }
    }

    pub fn push(&mut self, node: usize, sample: Sample) {
        let backlog = (BACKLOG_BUDGET / self.queues.len()).clamp(MIN_BACKLOG, MAX_BACKLOG);
        match &self.queues[node] {
            None => self.heard.push(node),
            Some(queue) if queue.is_empty() => self.awaited -= 1,
            Some(_) => {}
        }
        let queue = self.queues[node].get_or_insert_default();
        queue.push_back(sample);
        if queue.len() > backlog {
            self.stop_waiting();
        }
    }

    /// The oldest round, if it is complete.
    pub fn pop(&mut self) -> Option<NodeSamples> {
        if self.awaited > 0 || self.heard.is_empty() {
            return None;
        }
        let mut round = Vec::with_capacity(self.heard.len());
        for &node in &self.heard {
            if let Some(queue) = &mut self.queues[node] {
                round.extend(queue.pop_front().map(|sample| (node, sample)));
                self.awaited += usize::from(queue.is_empty());
            }
        }
        Some(round)
    }

    /// Whether some node is further behind than chance would leave it.
    pub fn is_held_up(&self) -> bool {
        self.queues.iter().flatten().any(|queue| queue.len() >= MIN_BACKLOG)
    }

    /// How many rounds a node with nothing queued is behind the others, apart from the one that is under way.
    pub fn lag(&self, node: usize) -> usize {
        if self.queues[node].as_ref().is_none_or(|queue| !queue.is_empty())
            || self.awaited == self.heard.len()
        {
            return 0;
        }
        // They all wait for the same round, so the first that has any stands for them.
        let ahead =
            self.heard.iter().filter_map(|&other| self.queues[other].as_ref()?.len().checked_sub(1)).next();
        ahead.filter(|&rounds| rounds >= MIN_BACKLOG).unwrap_or(0)
    }

    /// Takes the nodes that have nothing queued for silent.
    pub fn stop_waiting(&mut self) {
        self.heard.retain(|&node| self.queues[node].take_if(|queue| queue.is_empty()).is_none());
        self.awaited = 0;
    }
}
