//! The cases: the cluster of each, and its steps.

use std::iter::{once, repeat_n};
use std::time::{Duration, Instant};

use allotment_api::pb;
use anyhow::{Result, ensure};
use tokio::time::{sleep, timeout};

use super::Figures;
use super::client::Client;
use super::shapes::{self, Filling};
use super::steps::{DEADLINE, PHASE, Steps};
use crate::scale::usage::Usage;

const SECOND: Duration = Duration::from_secs(1);
/// A caller drops its listing after half of the time that a first page took, and at the latest after this.
const LISTING_PATIENCE: Duration = Duration::from_millis(100);
/// A gang has at most 4,096 placements.
const MAX_GANG_NODES: usize = 4000;
/// These go one by one again, so that the renewals count while the gang starts.
const LAST_RELEASES: usize = 100;
/// So many pipelined releases have one deadline.
const RELEASES_PER_STEP: usize = 100_000;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Case {
    /// 300 sets wait for a rack
    Sets,
    /// 300 gangs wait for a rack, and the queue is listed
    Listing,
    /// One set of 16 parts waits, whose selectors exclude 1,000 names
    Selectors,
    /// One gang preempts 100,000 allocations
    Preemption,
    /// One request waits for a node that has 100,000 allocations
    OneNode,
    /// Every node is booked, a gang cannot be, and 300 gangs wait
    Bookings,
}

impl Case {
    /// Every node keeps a CPU free for the trickle.
    pub fn cluster(self, scale: usize) -> (Vec<pb::NodeCapacity>, Filling) {
        let five_cpus = Filling { per_node: 1, cpus: 5, preemptible: false };
        let crowded = |nodes: usize, preemptible| {
            let per_node = 100_000 * scale / nodes;
            (shapes::nodes(nodes, per_node + 1, 32), Filling { per_node, cpus: 1, preemptible })
        };
        match self {
            Self::Sets | Self::Listing | Self::Bookings => (shapes::nodes(1000 * scale, 8, 32), five_cpus),
            Self::Selectors => (shapes::nodes(10_000 * scale, 8, 4), five_cpus),
            Self::Preemption => crowded((1000 * scale).min(MAX_GANG_NODES), true),
            Self::OneNode => crowded(1, false),
        }
    }
}

/// A filled cluster, and what has been measured on it.
pub struct Run<'a> {
    pub client: &'a Client,
    pub nodes: &'a [pb::NodeCapacity],
    /// The allocations that fill it.
    pub held: &'a [String],
    pub usage: &'a Usage,
    pub steps: Steps,
    pub figures: Figures,
}

impl Run<'_> {
    pub async fn case(&mut self, case: Case, scale: usize) -> Result<()> {
        match case {
            Case::Sets => self.standing(shapes::driver_and_workers(), 300 * scale).await,
            Case::Listing => self.listing(300 * scale).await,
            Case::Selectors => {
                self.standing(shapes::set_with_selectors(self.nodes.len(), 1000 * scale), 1).await
            }
            Case::Preemption => self.preemption().await,
            Case::OneNode => self.one_node().await,
            Case::Bookings => self.bookings(300 * scale).await,
        }
    }

    async fn standing(&mut self, request: pb::ResourceRequest, count: usize) -> Result<()> {
        self.steps.timed("joining the queue", self.client.enqueue(repeat_n(request, count))).await?;
        self.steps.timed("the trickle", self.client.trickle(PHASE)).await?;
        self.still_waiting(count).await
    }

    async fn listing(&mut self, count: usize) -> Result<()> {
        let (client, usage) = (self.client, self.usage);
        self.steps.timed("joining the queue", client.enqueue(repeat_n(shapes::gang_of_128(), count))).await?;
        let usual = self.steps.timed("the trickle", beside_trickle(client, cpu_in_a_second(usage))).await?;
        self.note("usual_cpu_ms", millis(usual));

        let (start, mut pages) = (Instant::now(), Vec::new());
        let listing = beside_trickle(client, client.list_queue(|| pages.push(start.elapsed())));
        let listed = self.steps.timed("the listing", listing).await;
        if let Some(&first) = pages.first() {
            self.note("first_page_ms", millis(first));
        }
        if listed.is_err() {
            // The deadline has dropped this one.
            self.note("dropped_cpu_ms", millis(cpu_in_a_second(usage).await?));
        }
        ensure!(listed? == count, "the listing does not have the {count} requests that wait");
        self.note("all_pages_ms", millis(pages[pages.len() - 1]));

        // The broker may keep a listing for some seconds, and the next would then be no work.
        self.steps.timed("the trickle", client.trickle(2 * PHASE)).await?;
        let dropping = async {
            _ = timeout(LISTING_PATIENCE.min(pages[0] / 2), client.list_queue(|| ())).await;
            cpu_in_a_second(usage).await
        };
        let dropped = self.steps.timed("a dropped listing", beside_trickle(client, dropping)).await?;
        self.note("dropped_cpu_ms", millis(dropped));
        self.still_waiting(count).await
    }

    async fn preemption(&mut self) -> Result<()> {
        let (client, held) = (self.client, self.held);
        self.note("gang_started", false);
        let preempting = async {
            client.enqueue(once(shapes::whole_cluster(self.nodes, 10))).await?;
            client.until_revoked(&held[0]).await?;
            client.until_revoked(&held[held.len() - 1]).await
        };
        self.steps.timed("preempting", preempting).await?;

        let (mut most, mut last) = held.split_at(held.len() - LAST_RELEASES);
        let rate = self.steps.timed("single releases", client.release_one_by_one(&mut most, PHASE)).await?;
        self.note("releases_per_second", rate);
        // With a sync for each, the others would take minutes.
        for some in most.chunks(RELEASES_PER_STEP) {
            self.steps.untimed("pipelined releases", client.release_all(some)).await?;
        }
        let starting = async {
            client.release_one_by_one(&mut last, DEADLINE).await?;
            client.until_none_waits().await
        };
        let status = self.steps.timed("the gang's start", starting).await?;
        let cpus = |amounts: Option<pb::Amounts>| amounts.map(|it| it.cpu_millis);
        ensure!(
            cpus(status.granted) == cpus(status.capacity),
            "the gang has left the queue without its CPUs"
        );
        self.note("gang_started", true);
        Ok(())
    }

    async fn one_node(&mut self) -> Result<()> {
        let client = self.client;
        let without = self.steps.untimed("cycles with no queue", client.cycle(PHASE, None)).await?;
        self.note("plain_cycles_per_second", without);
        self.steps
            .timed("joining the queue", client.enqueue(once(shapes::whole_cluster(self.nodes, 0))))
            .await?;
        let with = self.steps.timed("cycles", client.cycle(PHASE, None)).await?;
        self.note("cycles_per_second", with);
        self.still_waiting(1).await
    }

    async fn bookings(&mut self, waiting: usize) -> Result<()> {
        let client = self.client;
        self.steps.timed("booking", client.book_all(shapes::bookings(self.nodes.len()))).await?;
        let start = Instant::now();
        let refusal = beside_trickle(client, client.book(shapes::booking_of_a_gang()));
        let refusal = self.steps.timed("a refused booking", refusal).await?;
        ensure!(refusal.is_some_and(|it| it.earliest_unix_ms.is_some()), "the gang gets no later start");
        self.note("refusal_ms", millis(start.elapsed()));
        self.standing(shapes::gang_of_128(), waiting).await
    }

    /// A queue that had shrunk, or nodes that had gone silent, would have made the case easy.
    async fn still_waiting(&mut self, count: usize) -> Result<()> {
        let status = async { Ok(self.client.broker.status().await?) };
        let pb::GetStatusResponse { waiting, nodes, nodes_ready, .. } =
            self.steps.untimed("the status", status).await?;
        ensure!(waiting == count as i64, "{waiting} of the {count} requests still wait");
        ensure!(nodes_ready == nodes, "{nodes_ready} of the {nodes} nodes are still ready");
        Ok(())
    }

    pub fn note(&mut self, name: &str, figure: impl Into<serde_json::Value>) {
        self.figures.insert(name.to_owned(), figure.into());
    }
}

/// The trickle's last grant may stay, until its walltime ends.
async fn beside_trickle<T>(client: &Client, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        done = work => done,
        Err(error) = client.trickle(Duration::MAX) => Err(error),
    }
}

async fn cpu_in_a_second(usage: &Usage) -> Result<Duration> {
    let before = usage.cpu_time()?;
    sleep(SECOND).await;
    Ok(usage.cpu_time()? - before)
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}
