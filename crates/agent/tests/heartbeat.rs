//! The agent against a scripted broker.

use std::time::Duration;

use allotment_agent::{Agent, Error, Options};
use allotment_api::pb::agent_service_server::{AgentService, AgentServiceServer};
use allotment_api::pb::{self, HeartbeatRequest, HeartbeatResponse};
use tempfile::TempDir;
use tokio::net::TcpSocket;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::{TcpListenerStream, UnboundedReceiverStream};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

/// A period after which no test is still running.
const NEVER_MS: i64 = 3_600_000;

/// Turns a hang into a failure.
async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("it never happened")
}

/// The broker's end of one stream.
struct Call {
    beats: Streaming<HeartbeatRequest>,
    answers: mpsc::UnboundedSender<Result<HeartbeatResponse, Status>>,
}

impl Call {
    async fn beat(&mut self) -> Option<HeartbeatRequest> {
        soon(self.beats.message()).await.ok().flatten()
    }

    /// Answers the next beat, with a refusal if `retry` is given, and returns the beat.
    async fn answer(&mut self, period_ms: i64, retry: Option<bool>) -> HeartbeatRequest {
        let beat = self.beat().await.unwrap();
        let mut answer = HeartbeatResponse::default();
        answer.refusals.extend(retry.map(|_| pb::Refusal::default()));
        answer.period_ms = period_ms;
        for refusal in &mut answer.refusals {
            (refusal.retry, refusal.message) = (retry == Some(true), "taken\x1b[2J".to_owned());
        }
        self.answers.send(Ok(answer)).unwrap();
        beat
    }
}

struct Script(mpsc::UnboundedSender<Call>);

#[tonic::async_trait]
impl AgentService for Script {
    type HeartbeatStream = UnboundedReceiverStream<Result<HeartbeatResponse, Status>>;

    async fn heartbeat(
        &self,
        request: Request<Streaming<HeartbeatRequest>>,
    ) -> Result<Response<Self::HeartbeatStream>, Status> {
        let (answers, stream) = mpsc::unbounded_channel();
        self.0
            .send(Call { beats: request.into_inner(), answers })
            .map_err(|_| Status::unavailable("over"))?;
        Ok(Response::new(stream.into()))
    }

    type ProfileStream = UnboundedReceiverStream<Result<pb::ProfileResponse, Status>>;

    /// A failure of this call must not disturb the heartbeats.
    async fn profile(
        &self,
        _: Request<Streaming<pb::ProfileRequest>>,
    ) -> Result<Response<Self::ProfileStream>, Status> {
        Err(Status::unimplemented(""))
    }

    type ConfineStream = UnboundedReceiverStream<Result<pb::ConfineResponse, Status>>;

    async fn confine(
        &self,
        _: Request<Streaming<pb::ConfineRequest>>,
    ) -> Result<Response<Self::ConfineStream>, Status> {
        panic!("an agent that does not confine has called Confine")
    }
}

/// A port of our own, which refuses connections until it is served.
fn port() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    socket
}

struct Broker(mpsc::UnboundedReceiver<Call>);

impl Broker {
    fn serve(port: TcpSocket) -> Self {
        let (script, calls) = mpsc::unbounded_channel();
        let incoming = TcpListenerStream::new(port.listen(8).unwrap());
        let service = AgentServiceServer::new(Script(script));
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
        Self(calls)
    }

    async fn call(&mut self) -> Call {
        soon(self.0.recv()).await.unwrap()
    }
}

struct Running {
    task: JoinHandle<Result<(), Error>>,
    shutdown: CancellationToken,
    report: pb::NodeCapacity,
    state_dir: TempDir,
}

impl Running {
    fn start(ports: &[&TcpSocket]) -> Self {
        let addresses: Vec<_> = ports.iter().map(|port| port.local_addr().unwrap().to_string()).collect();
        let (state_dir, shutdown) = (TempDir::new().unwrap(), CancellationToken::new());
        let options =
            Options { name: Some("n1".into()), state_dir: state_dir.path().into(), ..Default::default() };
        let agent = Agent::new(options).unwrap();
        let report = agent.capacity().clone();
        let task = tokio::spawn(
            agent.run(tokio::sync::watch::channel(addresses.join(",").parse().unwrap()).1, shutdown.clone()),
        );
        Self { task, shutdown, report, state_dir }
    }

    async fn outcome(&mut self) -> Result<(), Error> {
        soon(&mut self.task).await.unwrap()
    }
}

async fn connected() -> (Running, Broker, Call) {
    let port = port();
    let agent = Running::start(&[&port]);
    let mut broker = Broker::serve(port);
    let call = broker.call().await;
    (agent, broker, call)
}

#[tokio::test]
async fn it_repeats_its_report_and_says_when_it_leaves() {
    let (mut agent, _broker, mut call) = connected().await;
    for period_ms in [10, -1, i64::MAX] {
        let beat = call.answer(period_ms, None).await;
        assert_eq!((beat.nodes, beat.leaving), (vec![agent.report.clone()], vec![]));
        assert_eq!(beat.version, env!("CARGO_PKG_VERSION"));
    }
    agent.shutdown.cancel();
    assert_eq!(call.answer(NEVER_MS, None).await.leaving, ["n1"]);
    agent.outcome().await.unwrap();
}

#[tokio::test]
async fn it_starts_before_the_broker_and_comes_back_when_a_stream_ends() {
    let (dead, late) = (port(), port());
    let agent = Running::start(&[&dead, &late]);
    tokio::time::sleep(Duration::from_millis(200)).await;
    let mut broker = Broker::serve(late);
    for error in [None, Some(Status::unavailable("cannot commit")), None] {
        let mut call = broker.call().await;
        assert_eq!(call.answer(NEVER_MS, None).await.nodes[0], agent.report);
        error.into_iter().for_each(|error| call.answers.send(Err(error)).unwrap());
    }
}

#[tokio::test]
async fn it_leaves_a_broker_that_stops_answering() {
    let (first, second) = (port(), port());
    let agent = Running::start(&[&first, &second]);
    let (mut first, mut second) = (Broker::serve(first), Broker::serve(second));
    let mut stalled = first.call().await;
    stalled.answer(10, None).await;
    assert_eq!(second.call().await.answer(NEVER_MS, None).await.nodes[0], agent.report);
}

#[tokio::test]
async fn it_keeps_claiming_a_name_until_the_refusal_is_final() {
    let (mut agent, _broker, mut call) = connected().await;
    call.answer(NEVER_MS, Some(true)).await;
    call.answer(NEVER_MS, Some(false)).await;
    let error = agent.outcome().await.unwrap_err();
    let message = error.to_string();
    assert!(message.ends_with("taken\\u{1b}[2J") && !error.is_bad_input(), "{message}");
    assert!(message.contains(agent.state_dir.path().to_str().unwrap()), "{message}");
}

#[tokio::test]
async fn it_does_not_take_leave_for_a_name_that_it_does_not_have() {
    let (mut agent, _broker, mut call) = connected().await;
    call.answer(NEVER_MS, Some(true)).await;
    agent.shutdown.cancel();
    agent.outcome().await.unwrap();
    assert_eq!(call.beat().await, None);
}

#[tokio::test]
async fn an_invalid_report_is_final() {
    let (mut agent, _broker, call) = connected().await;
    call.answers.send(Err(Status::invalid_argument("labels: too many"))).unwrap();
    let error = agent.outcome().await.unwrap_err();
    assert!(error.to_string().ends_with("labels: too many") && error.is_bad_input(), "{error}");
}

#[tokio::test]
async fn it_shuts_down_without_a_broker_and_without_an_answer() {
    let dead = port();
    let mut agent = Running::start(&[&dead]);
    agent.shutdown.cancel();
    agent.outcome().await.unwrap();

    let (mut agent, _broker, mut call) = connected().await;
    call.answer(NEVER_MS, None).await;
    agent.shutdown.cancel();
    assert_eq!(call.beat().await.unwrap().leaving, ["n1"]);
    agent.outcome().await.unwrap();
}
