//! The broker at scale and under stress. Each measure starts a broker of its own, with the default
//! configuration, and most give it the fleet and the workload of `allot bench`.

mod acquire;
mod agents;
mod cluster;
mod commands;
mod flood;
mod jobs;
mod kinds;
mod large;
mod latencies;
mod overload;
mod readers;
mod sampling;
mod sizes;
mod soak;
mod stalls;
mod tails;
mod usage;

use anyhow::{Context, Result};
use serde_json::Value;

#[derive(clap::Subcommand)]
pub enum Command {
    /// What selectors, GPU models and gangs cost on a cluster of some size
    Sizes(sizes::Args),
    /// Memory, recovery and rejections with very many nodes and allocations
    Large(large::Args),
    /// The p99 of a grant when quiet, during snapshots and listings, and with watchers
    Tails(tails::Args),
    /// Many agents, each on its own connection, through a restart of the broker
    Agents(agents::Args),
    /// Leases a second through a client library, from many tasks
    Acquire(acquire::Args),
    /// Memory and disk at the peak rate
    Soak(soak::Args),
    /// Memory, heartbeats and renewals when far more is offered than the broker can take
    Overload(overload::Args),
    /// What sampling many allocations costs a real agent
    Sampling(sampling::Args),
    /// Renewals beside queues and requests that are costly to plan
    Stalls(stalls::Args),
    /// Tasks a second on a real agent, and the time until a single task has run
    Tasks(jobs::tasks::Args),
    /// Submitting a large array beside submitting one task
    ArraySubmission(jobs::arrays::Args),
    /// The broker's memory for each ended task of an array
    ArrayMemory(jobs::arrays::Args),
    /// Many separate jobs in chains, on made-up nodes
    Chains(jobs::chains::Args),
}

pub async fn run(command: Command) -> Result<Value> {
    apart(async move || match command {
        Command::Sizes(args) => sizes::run(args).await,
        Command::Large(args) => large::run(args).await,
        Command::Tails(args) => tails::run(args).await,
        Command::Agents(args) => agents::run(args).await,
        Command::Acquire(args) => acquire::run(args).await,
        Command::Soak(args) => soak::run(args).await,
        Command::Overload(args) => overload::run(args).await,
        Command::Sampling(args) => sampling::run(args).await,
        Command::Stalls(args) => stalls::run(args).await,
        Command::Tasks(args) => jobs::tasks::run(args).await,
        Command::ArraySubmission(args) => jobs::arrays::time_submissions(args).await,
        Command::ArrayMemory(args) => jobs::arrays::measure_memory(args).await,
        Command::Chains(args) => jobs::chains::run(args).await,
    })
    .await
}

/// Runs `work` and its connections on one thread of their own. Wake-ups within it cost the broker no
/// core, and it holds up no other thread's clock.
async fn apart<T: Send + 'static>(work: impl AsyncFnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (done, result) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let _ = done.send(runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(work())));
    });
    result.await.context("a thread of the generator panicked")?
}
