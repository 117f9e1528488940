//! Which of a job's nodes, CPUs and GPUs a step gets.

use anyhow::{bail, ensure};
use itertools::Itertools;

use super::context::Context;
use super::shape::{Counts, node_names};
use super::slots::{Free, Share};
use crate::text::options::Options;

/// What a step needs, with the job's own counts for those that it leaves out.
pub struct Need {
    /// Positions among the job's.
    usable: Vec<usize>,
    nodes: usize,
    pub tasks: u32,
    /// For each node of the job.
    most_tasks: Vec<u32>,
    cpus_per_task: u32,
    pub gpus_per_task: u32,
    gpus_per_node: u32,
}

impl Need {
    pub fn new(context: &Context, counts: &Counts, options: &Options) -> anyhow::Result<Self> {
        let (all, excluded) = (&context.nodes, node_names(options, "exclude")?);
        if let Some(stray) = counts.node_list.iter().find(|&name| all.iter().all(|it| it.0 != *name)) {
            bail!("Requested node configuration is not available: {stray} is no node of the job");
        }
        let is_usable = |&at: &usize| {
            (counts.node_list.is_empty() || counts.node_list.contains(&all[at].0))
                && !excluded.contains(&all[at].0)
        };
        let usable = (options.read("relative", |it| it.parse().ok())?.unwrap_or(0)..all.len())
            .filter(is_usable)
            .collect_vec();
        let (least, most) =
            counts.nodes.map_or((1, usable.len()), |(least, most)| (least as usize, most as usize));
        ensure!(least <= usable.len(), "Only allocated {} nodes asked for {least}", usable.len());
        let by_node = counts.tasks.zip(counts.tasks_per_node).filter(|_| counts.nodes.is_none());
        let nodes = by_node.map_or(most, |(all, each)| all.div_ceil(each) as usize).min(usable.len());
        let of_job = context.tasks.map(|_| usable.iter().take(nodes).map(|&at| all[at].2).sum());
        let tasks = counts
            .tasks
            .or(counts.tasks_per_node.map(|it| it.saturating_mul(nodes as u32)))
            .or(of_job)
            .unwrap_or(nodes as u32);
        let nodes = nodes.min(tasks as usize);
        let gpus_per_node =
            counts.gpus_per_node.or(counts.gpus.map(|it| it.div_ceil(nodes as u32))).unwrap_or(0);
        // What the job has for each task holds only as long as the step has no more tasks.
        let inherits = context.tasks.map_or(tasks as usize <= all.len(), |own| tasks <= own);
        let has_own_tasks =
            context.tasks == Some(tasks) && counts.tasks_per_node.is_none() && nodes == all.len();
        let cpus_per_task = counts.cpus_per_task.or(context.cpus_per_task.filter(|_| inherits)).unwrap_or(1);
        Ok(Self {
            most_tasks: all
                .iter()
                .map(|it| if has_own_tasks { it.2 } else { counts.tasks_per_node.unwrap_or(u32::MAX) })
                .collect(),
            cpus_per_task: if options.has("overcommit") { 0 } else { cpus_per_task },
            gpus_per_task: counts
                .gpus_per_task
                .or(context.gpus_per_task.filter(|_| inherits && gpus_per_node == 0))
                .unwrap_or(0),
            usable,
            nodes,
            tasks,
            gpus_per_node,
        })
    }

    /// On the nodes with the most room, as evenly as that allows.
    pub fn place(&self, free: &[Free]) -> Option<Vec<Share>> {
        let room = |at: usize| {
            let (cpus, gpus) = (free[at].cpus, free[at].gpus.len() as u32);
            let limits = [
                cpus.checked_div(self.cpus_per_task),
                gpus.checked_div(self.gpus_per_task),
                (gpus < self.gpus_per_node).then_some(0),
            ];
            limits.into_iter().flatten().fold(self.most_tasks[at], u32::min)
        };
        let even = self.tasks.div_ceil(self.nodes as u32);
        let chosen = self
            .usable
            .iter()
            .copied()
            .filter(|&at| room(at) > 0)
            .sorted_by_key(|&at| even.saturating_sub(room(at)));
        let mut shares =
            chosen.take(self.nodes).sorted().map(|node| Share { node, ..Share::default() }).collect_vec();
        (shares.len() == self.nodes
            && shares.iter().map(|it| u64::from(room(it.node))).sum::<u64>() >= self.tasks.into())
        .then_some(())?;
        let mut left = self.tasks;
        while left > 0 {
            for share in shares.iter_mut().filter(|it| it.tasks < room(it.node)).take(left as usize) {
                (share.tasks, left) = (share.tasks + 1, left - 1);
            }
        }
        for share in &mut shares {
            share.cpus = share.tasks * self.cpus_per_task;
            share.gpus = free[share.node].gpus
                [..self.gpus_per_node.max(share.tasks * self.gpus_per_task) as usize]
                .to_vec();
        }
        Some(shares)
    }
}
