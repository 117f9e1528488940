//! The way to a step's keeper: through the broker or, from inside a job, through the node's agent.

use std::cell::Cell;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use allotment_api::pb::{self, job_service_client::JobServiceClient};
use allotment_client::{Client, Error};
use allotment_supervisor::jobs::{Conversation, Link, STEP_SOCKET_VARIABLE, messages};
use allotment_supervisor::{ALLOCATION_VARIABLE, jittered};
use anyhow::{Context, anyhow};
use futures_util::{Sink, SinkExt, Stream, StreamExt, future::ready, stream};
use prost::Message;
use rustix::process::geteuid;
use tokio::time::{Instant, sleep};
use tokio_util::sync::PollSender;

use crate::print::output;

/// Between tries. Jitter may double it.
const PAUSE: Duration = Duration::from_millis(100);
/// Without a link, after which the user is told.
const NOTICE: Duration = Duration::from_secs(5);
/// The same, after which a client outside a job gives up. By default its step has been stopped by then.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub enum Route {
    Broker(Client),
    /// The name of its abstract socket.
    Agent(String),
}

/// Why there is no link.
struct Miss {
    cause: anyhow::Error,
    is_final: bool,
}

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        Self {
            is_final: !matches!(error, Error::Unreachable { .. } | Error::RateLimited(_)),
            cause: error.into(),
        }
    }
}

impl From<std::io::Error> for Miss {
    fn from(error: std::io::Error) -> Self {
        Self { cause: anyhow!("the node's agent does not answer: {error}"), is_final: false }
    }
}

fn frame_of(answer: pb::RelayRequest) -> Result<pb::Frame, Miss> {
    answer.frame.ok_or_else(|| Miss { cause: anyhow::Error::msg(answer.refusal), is_final: !answer.retry })
}

async fn ask_agent(
    name: &str,
    step: pb::Step,
) -> std::io::Result<(
    impl Sink<pb::AttachRequest, Error = std::io::Error> + Unpin + use<>,
    impl Stream<Item = pb::RelayRequest> + Unpin + use<>,
)> {
    let socket = tokio::net::UnixStream::connect(format!("\0{name}")).await?;
    // Anyone may take the name while the agent restarts.
    if ![0, geteuid().as_raw()].contains(&socket.peer_cred()?.uid()) {
        return Err(std::io::Error::other("another user has its socket"));
    }
    let (mut calls, answers) = messages(socket);
    calls.send(pb::AttachRequest { step: Some(step), frame: None }).await?;
    Ok((calls, answers))
}

/// Counts how long there has been no link.
struct Outage(Instant, bool);

impl Outage {
    async fn bear(&mut self, Miss { cause, is_final }: Miss, route: &Route) -> anyhow::Result<()> {
        if is_final || (matches!(route, Route::Broker(_)) && self.0.elapsed() > PATIENCE) {
            return Err(cause);
        }
        if self.0.elapsed() > NOTICE && !std::mem::replace(&mut self.1, true) {
            let cause = match cause.downcast_ref() {
                Some(Error::Unreachable { cause, .. }) => cause.clone(),
                _ => format!("{cause:#}"),
            };
            output::tell(&format!("still trying to reach the step: {cause}"));
        }
        sleep(jittered(PAUSE * if self.1 { 5 } else { 1 })).await;
        Ok(())
    }
}

impl Route {
    /// With the allocation of the job that this process is in.
    pub fn of_enclosing_job() -> Option<(Self, String)> {
        Some((
            Self::Agent(std::env::var(STEP_SOCKET_VARIABLE).ok()?),
            std::env::var(ALLOCATION_VARIABLE).ok()?,
        ))
    }

    pub async fn allocation(&self, id: &str) -> anyhow::Result<pb::Allocation> {
        let name = match self {
            Self::Broker(client) => {
                return client
                    .allocation(id)
                    .await?
                    .allocation
                    .context("the broker's answer has no allocation");
            }
            Self::Agent(name) => name,
        };
        let ask = async || -> Result<_, Miss> {
            let (_calls, mut answers) =
                ask_agent(name, pb::Step { allocation_id: id.to_owned(), ..Default::default() }).await?;
            frame_of(answers.next().await.ok_or(std::io::Error::from(std::io::ErrorKind::UnexpectedEof))?)
        };
        let mut outage = Outage(Instant::now(), false);
        loop {
            match ask().await {
                Ok(frame) => return Ok(pb::Allocation::decode(&frame.data[..])?),
                Err(miss) => outage.bear(miss, self).await?,
            }
        }
    }

    /// `miss` gets whether a frame has come, and why the link has ended.
    async fn link(&self, step: pb::Step, miss: Arc<Mutex<(bool, Option<Miss>)>>) -> Result<Link, Miss> {
        let note = move |_: &mut (), item: Result<pb::Frame, Miss>| {
            let mut noted = miss.lock().expect("nothing panics with it");
            noted.0 |= item.is_ok();
            ready(item.map_err(|it| noted.1 = Some(it)).ok())
        };
        let wrap = |frame| pb::AttachRequest { step: None, frame: Some(frame) };
        Ok(match self {
            Self::Agent(name) => {
                let (calls, answers) = ask_agent(name, step).await?;
                Link::new(
                    calls.with(move |frame| ready(std::io::Result::Ok(wrap(frame)))),
                    answers.map(frame_of).scan((), note).boxed(),
                )
            }
            Self::Broker(client) => {
                let call = async |to, requests| JobServiceClient::new(to).attach(requests).await;
                let (calls, frames) =
                    client.open_streams(pb::AttachRequest { step: Some(step), frame: None }, call).await?;
                let client = client.clone();
                let frames = stream::TryStreamExt::map_err(frames, move |status| {
                    Miss::from(client.stream_error(&status))
                });
                let calls = PollSender::new(calls)
                    .sink_map_err(drop)
                    .with(move |frame| ready(Ok::<_, ()>(wrap(frame))));
                Link::new(calls, frames.scan((), note).boxed())
            }
        })
    }

    /// Starts a step, and keeps its conversation going until `has_ended`, or until it cannot.
    pub async fn converse(
        &self,
        step: pb::Step,
        mut conversation: Conversation,
        has_ended: &Cell<bool>,
    ) -> anyhow::Result<()> {
        let mut outage = Outage(Instant::now(), false);
        while !has_ended.get() {
            let noted = Arc::<Mutex<_>>::default();
            let miss = match self
                .link(pb::Step { resumes: conversation.has_heard, ..step.clone() }, noted.clone())
                .await
            {
                Ok(link) => {
                    conversation.over(link).await;
                    let (has_worked, miss) =
                        std::mem::take(&mut *noted.lock().expect("nothing panics with it"));
                    if has_worked {
                        outage = Outage(Instant::now(), false);
                    }
                    miss.unwrap_or_else(|| Miss {
                        cause: anyhow!("the connection has closed"),
                        is_final: false,
                    })
                }
                Err(miss) => miss,
            };
            if !has_ended.get() {
                outage.bear(miss, self).await?;
            }
        }
        Ok(())
    }
}
