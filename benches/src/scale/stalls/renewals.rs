//! A client with a thread and a connection of its own, which renews one lease on a fixed schedule.

use std::ops::Range;
use std::time::{Duration, Instant};

use allotment_api::pb::launcher_service_client::LauncherServiceClient;
use allotment_api::pb::{self, RenewalStatus, operator_service_client::OperatorServiceClient};
use allotment_client::Endpoint;
use anyhow::{Context, Result, bail, ensure};
use tokio::{sync::mpsc, task::JoinHandle};

use crate::scale::apart;
use crate::scale::cluster::{ask, granted};

const PERIOD: Duration = Duration::from_millis(10);
/// Outlasts any stall, which is to show as a time and not as a lost lease.
const TTL_MS: i64 = 3_600_000;
/// The lease is on a pool, which leaves the nodes just as the case has them.
const POOL: &str = "renewals";

/// When a renewal was due, and how long after that it was answered.
type Timed = (Instant, Duration);

/// The client ends once this is dropped, or its broker has ended.
pub struct Renewals {
    answers: mpsc::UnboundedReceiver<Timed>,
    client: JoinHandle<Result<()>>,
    answered: Vec<Timed>,
    /// When the oldest unanswered one is due.
    next_due: Instant,
}

impl Renewals {
    /// Returns once the first is answered.
    pub async fn start(endpoint: Endpoint) -> Result<Self> {
        let (sender, answers) = mpsc::unbounded_channel();
        let client = tokio::spawn(apart(async move || renew(endpoint, sender).await));
        let mut renewals = Self { answers, client, answered: Vec::new(), next_due: Instant::now() };
        renewals.catch_up(renewals.next_due).await?;
        Ok(renewals)
    }

    /// Waits for the answers to all that were due by `moment`.
    pub async fn catch_up(&mut self, moment: Instant) -> Result<()> {
        while self.next_due <= moment {
            let Some(answer) = self.answers.recv().await else {
                (&mut self.client).await??;
                bail!("the renewals have ended");
            };
            self.record(answer);
        }
        Ok(())
    }

    /// The times of those that were due in `span`. An unanswered one counts with what it has waited so far.
    pub fn times(&mut self, span: Range<Instant>) -> Vec<Duration> {
        while let Ok(answer) = self.answers.try_recv() {
            self.record(answer);
        }
        let unanswered = schedule(self.next_due).take_while(|&due| due < span.end);
        let all = self.answered.iter().copied().chain(unanswered.map(|due| (due, due.elapsed())));
        all.filter(|(due, _)| span.contains(due)).map(|(_, took)| took).collect()
    }

    fn record(&mut self, answer: Timed) {
        self.next_due = answer.0 + PERIOD;
        self.answered.push(answer);
    }
}

fn schedule(first: Instant) -> impl Iterator<Item = Instant> {
    (0..).map(move |number| first + PERIOD * number)
}

async fn renew(endpoint: Endpoint, answers: mpsc::UnboundedSender<Timed>) -> Result<()> {
    let channel = endpoint.connect().await?;
    let pool = pb::SetPoolRequest { name: POOL.to_owned(), capacity: 1 };
    OperatorServiceClient::new(channel.clone()).set_pool(pool).await?;
    let pools = [(POOL.to_owned(), 1)].into();
    let request = pb::ResourceRequest { pools, ttl_ms: Some(TTL_MS), ..Default::default() };
    let id = granted(ask(&channel, request).await?).context("the lease is rejected")?;
    let mut launcher = LauncherServiceClient::new(channel);
    for due in schedule(Instant::now()) {
        // Tokio's timer would add up to a millisecond, which is more than a quiet renewal takes.
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        let response = launcher.renew(pb::RenewRequest { ids: vec![id.clone()], ttl_ms: None }).await?;
        let status = response.get_ref().renewals.first().map(pb::Renewal::status);
        ensure!(status == Some(RenewalStatus::Renewed), "a renewal was answered with {status:?}");
        answers.send((due, due.elapsed()))?;
    }
    Ok(())
}
