//! The conversation with the brokers: one stream at a time, and one beat in flight on it.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use allotment_api::pb::{self, agent_service_client::AgentServiceClient};
use allotment_client::{Brokers, Channel, Endpoint};
use allotment_resources::text::printable;
use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, Streaming};

use crate::Error;
use crate::holders::Holders;
use crate::report::describe;

/// How long any client waits at a silent address.
const PATIENCE: Duration = Duration::from_secs(2);
/// For a first answer, from the second round on, so that a broker on a slow disk is reached at all.
const LONG_PATIENCE: Duration = Duration::from_secs(6);

/// A broker that restarts is usually back within a few of these.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// Jitter may double it, which is still a fifth of the default time after which a node is suspect.
const LONGEST_PAUSE: Duration = Duration::from_millis(1500);

/// Between beats while the broker finds out whether the name is free.
const CLAIM_PERIOD: Duration = Duration::from_millis(500);

/// How long shutting down may take. A broker that misses the farewell notices the silence.
const FAREWELL: Duration = Duration::from_secs(2);

/// A period that the broker set, within bounds, so that a wrong one neither spins nor overflows.
pub(crate) fn bounded_period(ms: i64) -> Duration {
    const SHORTEST: Duration = Duration::from_millis(5);
    const LONGEST: Duration = Duration::from_secs(24 * 3600);
    Duration::from_millis(ms.try_into().unwrap_or(0)).clamp(SHORTEST, LONGEST)
}

/// `connection` is given the connection on which a broker has accepted the node, for as long as that lasts.
pub async fn run(
    brokers: watch::Receiver<Brokers>,
    reports: watch::Receiver<pb::NodeCapacity>,
    holders: Holders,
    connection: watch::Sender<Option<Channel>>,
    state_dir: &Path,
    shutdown: &CancellationToken,
) -> Result<(), Error> {
    let mut heart = Heart {
        reports,
        holders,
        connection,
        state_dir,
        shutdown,
        standing: Standing::Starting,
        answered: false,
    };
    let overdue = async {
        shutdown.cancelled().await;
        sleep(FAREWELL).await;
    };
    tokio::select! {
        outcome = heart.go_round(brokers) => outcome,
        () = overdue => Ok(()),
    }
}

/// What the log said last. Only a change is worth a line.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Standing {
    Starting,
    Unheard,
    Claiming,
    Accepted,
}

/// Why a stream is over.
enum End {
    /// This address is of no use at the moment.
    Lost(String),
    /// The broker does not accept the agent's credential.
    Denied(String),
    Shutdown,
    Fatal(Error),
}

impl End {
    /// With the root cause, since the outer layers say only "transport error".
    fn broken(error: impl Into<anyhow::Error>) -> Self {
        Self::Lost(allotment_api::broken_because(error.into().root_cause()))
    }
}

impl From<Status> for End {
    fn from(status: Status) -> Self {
        match status.code() {
            Code::InvalidArgument => Self::Fatal(Error::Unacceptable(status.message().to_owned())),
            Code::Unauthenticated | Code::PermissionDenied => Self::Denied(status.message().to_owned()),
            _ if std::error::Error::source(&status).is_some() => Self::broken(status),
            code if status.message().is_empty() => Self::Lost(code.description().to_owned()),
            _ => Self::Lost(status.message().to_owned()),
        }
    }
}

struct Heart<'a> {
    reports: watch::Receiver<pb::NodeCapacity>,
    holders: Holders,
    connection: watch::Sender<Option<Channel>>,
    state_dir: &'a Path,
    shutdown: &'a CancellationToken,
    standing: Standing,
    /// Whether the current stream has had an answer.
    answered: bool,
}

impl Heart<'_> {
    /// Tries each address in turn. It pauses after a round of failures, and after losing a broker,
    /// so that a whole cluster does not arrive at the next one at once.
    async fn go_round(&mut self, mut latest: watch::Receiver<Brokers>) -> Result<(), Error> {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(FIRST_PAUSE)
            .with_max_delay(LONGEST_PAUSE)
            .without_max_times()
            .with_jitter();
        let mut endpoints = latest.borrow_and_update().endpoints();
        let (mut pauses, mut failures) = (backoff.build(), 0);
        let mut ever_answered = false;
        for turn in 0.. {
            if latest.has_changed().unwrap_or(false) {
                endpoints = latest.borrow_and_update().endpoints();
            }
            let endpoint = &endpoints[turn % endpoints.len()];
            let patience = if failures < endpoints.len() { PATIENCE } else { LONG_PATIENCE };
            let Err(end) = self.converse(endpoint, patience).await;
            self.connection.send_replace(None);
            ever_answered |= self.answered;
            let cause = match end {
                End::Denied(cause) if !ever_answered => return Err(Error::Denied(cause)),
                // A working agent holds on, since the fault may be a file that its operator is about to mend.
                End::Lost(cause) | End::Denied(cause) if !self.shutdown.is_cancelled() => cause,
                End::Lost(_) | End::Denied(_) | End::Shutdown => break,
                End::Fatal(error) => return Err(error),
            };
            failures += 1;
            if std::mem::take(&mut self.answered) {
                tracing::warn!(
                    "lost the broker at {}, and will keep trying: {}",
                    endpoint.address(),
                    printable(&cause)
                );
                self.standing = Standing::Unheard;
                (pauses, failures) = (backoff.build(), 0);
            } else if self.standing == Standing::Starting && failures == endpoints.len() {
                tracing::warn!("waiting for a broker at {}: {}", *latest.borrow(), printable(&cause));
                self.standing = Standing::Unheard;
            }
            if failures.is_multiple_of(endpoints.len()) {
                self.shutdown.run_until_cancelled(sleep(pauses.next().unwrap_or(LONGEST_PAUSE))).await;
            }
        }
        Ok(())
    }

    /// A beat that has been sent is seen through even at shutdown, because its answer says whether
    /// this agent speaks for the node, and so whether it may say that the node is leaving.
    async fn converse(&mut self, endpoint: &Endpoint, patience: Duration) -> Result<Infallible, End> {
        let channel = self.shutdown.run_until_cancelled(within(patience, endpoint.connect())).await;
        let channel = channel.ok_or(End::Shutdown)??.map_err(End::broken)?;
        let (beats, outgoing) = mpsc::channel(1);
        let mut sent = Instant::now();
        // Queued first, since a broker may hold back its headers until it has something to say.
        send(&beats, self.beat())?;
        let (mut answers, mut answer) = within(patience, async {
            let call =
                AgentServiceClient::new(channel.clone()).heartbeat(ReceiverStream::new(outgoing)).await;
            let mut answers = call?.into_inner();
            next(&mut answers).await.map(|answer| (answers, answer))
        })
        .await??;
        self.answered = true;

        loop {
            let period = self.heed(endpoint, &answer)?;
            if self.standing == Standing::Accepted && self.connection.borrow().is_none() {
                self.connection.send_replace(Some(channel.clone()));
            }
            self.holders.answer_for(answer.held);
            // A little early, to be within the period, and unevenly, to spread a cluster's beats.
            let due = sent + period.mul_f64(rand::random_range(0.9..1.0));
            tokio::select! {
                biased;
                () = self.shutdown.cancelled() => return Err(self.leave(&beats, &mut answers).await),
                unasked = next(&mut answers) => {
                    unasked?;
                    return Err(End::Lost("it answered a beat twice".to_owned()));
                }
                () = sleep_until(due) => {}
                Ok(()) = self.reports.changed() => {}
                Ok(()) = self.holders.ended.changed() => {}
            }
            sent = Instant::now();
            send(&beats, self.beat())?;
            // That leaves a third period to find another broker before the node is suspect.
            answer = within(period.max(PATIENCE), next(&mut answers)).await??;
        }
    }

    fn beat(&mut self) -> pb::HeartbeatRequest {
        let all = self.holders.ended.borrow_and_update().clone();
        let [ended, killed] = [false, true]
            .map(|killed| all.iter().filter(|(_, is)| **is == killed).map(|(id, _)| id.clone()).collect());
        pb::HeartbeatRequest {
            nodes: vec![self.reports.borrow_and_update().clone()],
            ended,
            killed,
            ..blank_beat()
        }
    }

    /// Returns the time until the next beat.
    fn heed(&mut self, endpoint: &Endpoint, answer: &pb::HeartbeatResponse) -> Result<Duration, End> {
        let period = bounded_period(answer.period_ms);
        let report = self.reports.borrow();
        let node = printable(&report.name);
        match answer.refusals.first() {
            None => {
                if std::mem::replace(&mut self.standing, Standing::Accepted) != Standing::Accepted {
                    let broker = endpoint.address();
                    tracing::info!("reporting {node} to the broker at {broker}: {}", describe(&report));
                }
                Ok(period)
            }
            Some(refusal) if refusal.retry => {
                if std::mem::replace(&mut self.standing, Standing::Claiming) != Standing::Claiming {
                    tracing::warn!("waiting for the name {node}: {}", printable(&refusal.message));
                }
                Ok(period.min(CLAIM_PERIOD))
            }
            Some(refusal) => {
                let (message, state_dir) = (refusal.message.clone(), self.state_dir.to_owned());
                Err(End::Fatal(Error::Refused { message, state_dir }))
            }
        }
    }

    async fn leave(
        &self,
        beats: &mpsc::Sender<pb::HeartbeatRequest>,
        answers: &mut Streaming<pb::HeartbeatResponse>,
    ) -> End {
        let name = self.reports.borrow().name.clone();
        let farewell = pb::HeartbeatRequest { leaving: vec![name.clone()], ..blank_beat() };
        if self.standing == Standing::Accepted && send(beats, farewell).is_ok() && next(answers).await.is_ok()
        {
            tracing::info!("{} has left, and gets no new grants", printable(&name));
        }
        End::Shutdown
    }
}

fn blank_beat() -> pb::HeartbeatRequest {
    pb::HeartbeatRequest { version: env!("CARGO_PKG_VERSION").to_owned(), ..Default::default() }
}

fn send(beats: &mpsc::Sender<pb::HeartbeatRequest>, beat: pb::HeartbeatRequest) -> Result<(), End> {
    beats.try_send(beat).map_err(|_| End::Lost("it takes no more beats".to_owned()))
}

async fn next(answers: &mut Streaming<pb::HeartbeatResponse>) -> Result<pb::HeartbeatResponse, End> {
    answers.message().await?.ok_or_else(|| End::Lost("it ended the stream".to_owned()))
}

async fn within<T>(patience: Duration, work: impl Future<Output = T>) -> Result<T, End> {
    timeout(patience, work).await.map_err(|_| End::Lost(format!("no answer within {patience:?}")))
}
