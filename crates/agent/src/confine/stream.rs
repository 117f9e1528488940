//! Follows one allocation for as long as it has a cgroup: applies its resizes, keeps a release waiting while it has
//! processes, and kills those when it has ended.

use std::convert::Infallible;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use allotment_api::int;
use allotment_api::pb::{self, agent_service_client::AgentServiceClient};
use allotment_supervisor::confinement::ENTERED;
use allotment_supervisor::jittered;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{Interest, unix::AsyncFd};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use super::Confinement;
use super::cgroup::Cgroup;
use super::limits::Grant;
use super::tree::{Member, Tree};

/// For the broker's first answer.
const PATIENCE: Duration = Duration::from_secs(5);
/// Between calls. Jitter may double it.
const PAUSE: Duration = Duration::from_millis(500);

pub struct Stream {
    requests: mpsc::Sender<pb::ConfineRequest>,
    responses: Streaming<pb::ConfineResponse>,
    pub latest: pb::ConfineResponse,
}

impl Stream {
    pub async fn open(confinement: &Confinement, id: &str, pass: Option<pb::Pass>) -> Result<Self, Status> {
        let opening = async {
            let mut connections = confinement.connections.subscribe();
            let channel = connections.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
            let mut client = AgentServiceClient::new(channel.expect("the sender is at hand"));
            let (node, allocation_id) = (confinement.node.clone(), id.to_owned());
            let (requests, outgoing) = mpsc::channel(1);
            _ = requests.try_send(pb::ConfineRequest { node, allocation_id, pass, ..Default::default() });
            let mut responses = client.confine(ReceiverStream::new(outgoing)).await?.into_inner();
            Ok(Self { requests, latest: next(&mut responses).await?, responses })
        };
        timeout(PATIENCE, opening).await.map_err(|_| Status::unavailable("it does not reach its broker"))?
    }
}

async fn next(responses: &mut Streaming<pb::ConfineResponse>) -> Result<pb::ConfineResponse, Status> {
    responses.message().await?.ok_or_else(|| Status::unavailable("the broker ended the stream"))
}

struct Follower {
    confinement: Arc<Confinement>,
    id: String,
    cgroup: Cgroup,
    /// `cgroup.events`, which wakes its reader when the first process comes or the last goes.
    events: AsyncFd<File>,
    is_populated: Arc<AtomicBool>,
    /// Set once a release waits for the work.
    kill_at: Option<Instant>,
}

/// Until the member leaves the tree.
pub fn follow(
    confinement: &Arc<Confinement>,
    member: &Member,
    stream: Option<Stream>,
) -> std::io::Result<()> {
    let events = allotment_supervisor::urgent_readiness(File::open(member.cgroup.0.join("cgroup.events"))?)?;
    let (id, cgroup, gone) = (member.cgroup.name().to_owned(), member.cgroup.clone(), member.gone.clone());
    let mut follower = Follower {
        confinement: confinement.clone(),
        id,
        cgroup,
        events,
        is_populated: member.is_populated.clone(),
        kill_at: None,
    };
    tokio::spawn(async move {
        if gone.run_until_cancelled(follower.until_ended(stream)).await.is_some() {
            follower.confinement.clear(&follower.id).await;
        }
    });
    Ok(())
}

impl Follower {
    async fn until_ended(&mut self, mut first: Option<Stream>) {
        loop {
            let Err(status) = self.converse(first.take()).await;
            if status.code() == Code::NotFound {
                return;
            }
            sleep(jittered(PAUSE)).await;
        }
    }

    async fn converse(&mut self, first: Option<Stream>) -> Result<Infallible, Status> {
        let Stream { requests, mut responses, latest } = match first {
            Some(stream) => stream,
            None => Stream::open(&self.confinement, &self.id, None).await?,
        };
        let mut response = Some(latest);
        loop {
            let mut request = pb::ConfineRequest { answers: response.is_some(), ..Default::default() };
            if let Some(response) = response.take() {
                self.heed(response).await;
            }
            let mut events = [0; 64];
            _ = self.events.get_ref().read_at(&mut events, 0);
            request.occupied = events.starts_with(b"populated 1");
            self.is_populated.store(request.occupied, Relaxed);
            if request.occupied {
                request.memory_in_use_bytes = int(self.cgroup.memory_in_use().unwrap_or(0));
            } else {
                request.revoke_reason = self.entered_out_of_memory().await.unwrap_or_default();
            }
            // If it fails, the responses say why.
            _ = requests.send(request).await;
            tokio::select! {
                next = next(&mut responses) => response = Some(next?),
                Ok(mut ready) = self.events.ready(Interest::PRIORITY) => ready.clear_ready(),
                () = sleep_until(self.kill_at.unwrap_or_else(Instant::now)), if self.kill_at.is_some() => {
                    self.cgroup.kill();
                    self.kill_at = Some(Instant::now() + PAUSE);
                }
            }
        }
    }

    async fn heed(&mut self, response: pb::ConfineResponse) {
        let (id, grant) = (self.id.clone(), Grant::of(&response.placements));
        let is_released = response.released && self.kill_at.is_none();
        let heed = move |tree: &mut Tree| {
            tree.regrant(&id, grant).unwrap_or_else(|error| tracing::error!("cannot resize {id}: {error}"));
            // A run's own supervisors send its SIGTERM, and a second would cut many a checkpoint short.
            let entered =
                tree.members.get(&id).filter(|_| is_released).into_iter().flat_map(|it| it.leaves(ENTERED));
            entered
                .flat_map(|it| it.processes())
                .filter_map(Pid::from_raw)
                .for_each(|it| _ = kill_process(it, Signal::TERM));
        };
        self.confinement.with_tree(heed).await;
        if is_released {
            self.kill_at = Some(Instant::now() + Duration::from_millis(response.grace_ms.unsigned_abs()));
        }
    }

    /// Work that came by `allot enter` has no supervisor to tell its owner.
    async fn entered_out_of_memory(&self) -> Option<String> {
        let id = self.id.clone();
        let find = move |tree: &mut Tree| {
            let member = tree.members.get(&id)?;
            member.leaves(ENTERED).iter().find_map(|leaf| member.out_of_memory(leaf))
        };
        self.confinement.with_tree(find).await
    }
}
