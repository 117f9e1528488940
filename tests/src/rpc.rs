//! One connection to a broker, with short forms of its calls. None of them retries.

use allotment_api::error_reason;
use allotment_client::{Brokers, Channel};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tonic::{Code, Status};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::pb::{
    self, launcher_service_client::LauncherServiceClient, operator_service_client::OperatorServiceClient,
    request_resources_response::Result as Decision,
};
use crate::{eventually, soon, wait::PATIENCE};

/// HTTP/2's own default, and far below the client library's, so that a stream which is not read soon
/// pushes back on the broker.
const STREAM_WINDOW: u32 = 65_535;

/// Clones share the connection.
#[derive(Clone)]
pub struct Rpc {
    brokers: Brokers,
    address: String,
    channel: Channel,
}

impl Rpc {
    /// With no TLS and no credentials.
    pub fn connect(address: &str) -> Self {
        Self::over(address.parse().unwrap())
    }

    /// To the first of them, with their credentials.
    pub fn over(brokers: Brokers) -> Self {
        let endpoint = brokers.endpoints().remove(0).keep_alive(PATIENCE).configure(|transport| {
            transport.connect_timeout(PATIENCE).timeout(PATIENCE).initial_stream_window_size(STREAM_WINDOW)
        });
        Self { address: brokers.to_string(), channel: endpoint.connect_lazy(), brokers }
    }

    /// A connection of its own.
    pub fn another(&self) -> Self {
        Self::over(self.brokers.clone())
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Its address and credentials, for the client library.
    pub fn brokers(&self) -> Brokers {
        self.brokers.clone()
    }

    pub fn channel(&self) -> Channel {
        self.channel.clone()
    }

    pub fn launcher(&self) -> LauncherServiceClient<Channel> {
        LauncherServiceClient::new(self.channel())
    }

    pub fn operator(&self) -> OperatorServiceClient<Channel> {
        OperatorServiceClient::new(self.channel())
    }

    pub async fn request(
        &self,
        request: pb::ResourceRequest,
    ) -> Result<pb::RequestResourcesResponse, Status> {
        let request = pb::RequestResourcesRequest { request: Some(request), ..Default::default() };
        Ok(self.launcher().request_resources(request).await?.into_inner())
    }

    pub async fn grant(&self, request: pb::ResourceRequest) -> pb::Allocation {
        self.request(request).await.unwrap().granted()
    }

    pub async fn rejection(&self, request: pb::ResourceRequest) -> pb::Rejection {
        self.request(request).await.unwrap().rejected()
    }

    pub async fn release(&self, id: &str) -> Result<pb::ReleaseResponse, Status> {
        Ok(self
            .launcher()
            .release(pb::ReleaseRequest { id: id.into(), ..Default::default() })
            .await?
            .into_inner())
    }

    pub async fn renew(&self, id: &str, ttl_ms: Option<i64>) -> pb::Renewal {
        let request = pb::RenewRequest { ids: vec![id.into()], ttl_ms };
        self.launcher().renew(request).await.unwrap().into_inner().renewals.remove(0)
    }

    /// `None` unless it is live.
    pub async fn allocation(&self, id: &str) -> Option<pb::Allocation> {
        found(self.launcher().get_allocation(pb::GetAllocationRequest { id: id.into() }).await)?.allocation
    }

    pub async fn node(&self, name: &str) -> Option<pb::Node> {
        found(self.operator().get_node(pb::GetNodeRequest { node: name.into() }).await)?.node
    }

    /// Waits for the node to be in `state`.
    pub async fn node_becomes(&self, name: &str, state: pb::NodeState) -> pb::Node {
        let probe = async || self.node(name).await.filter(|node| node.state() == state);
        eventually(&format!("{name} to be {state:?}"), probe).await
    }

    pub async fn status(&self) -> pb::GetStatusResponse {
        self.operator().get_status(pb::GetStatusRequest::default()).await.unwrap().into_inner()
    }

    pub async fn set_pool(&self, name: &str, capacity: i64) {
        self.operator().set_pool(pb::SetPoolRequest { name: name.into(), capacity }).await.unwrap();
    }

    pub async fn drain(&self, node: &str) {
        self.operator().drain(pb::DrainRequest { node: node.into(), reason: "repair".into() }).await.unwrap();
    }

    pub async fn revoke(&self, id: &str, force: bool) -> pb::RevokeResponse {
        let request = pb::RevokeRequest { id: id.into(), reason: "maintenance".into(), force };
        self.operator().revoke(request).await.unwrap().into_inner()
    }

    /// The status of `GET /healthz`, and whether the gRPC health service says that it is serving.
    pub async fn health(&self) -> (u16, bool) {
        let mut socket = TcpStream::connect(&self.address).await.unwrap();
        socket
            .write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
            .await
            .unwrap();
        let mut response = String::new();
        soon("/healthz", socket.read_to_string(&mut response)).await.unwrap();
        let grpc = HealthClient::new(self.channel()).check(HealthCheckRequest::default()).await.unwrap();
        let status = response.split(' ').nth(1).expect("a status line").parse().unwrap();
        (status, grpc.into_inner().status() == ServingStatus::Serving)
    }

    /// Waits for both health checks to pass, or for both to fail.
    pub async fn health_becomes(&self, healthy: bool) {
        let expected = if healthy { (200, true) } else { (503, false) };
        let probe = async || (self.health().await == expected).then_some(());
        eventually(&format!("health to be {expected:?}"), probe).await;
    }
}

fn found<T>(result: Result<tonic::Response<T>, Status>) -> Option<T> {
    match result {
        Err(status) if status.code() == Code::NotFound => None,
        result => Some(result.unwrap().into_inner()),
    }
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T, Status>, code: Code, reason: pb::ErrorReason) {
    let status = result.unwrap_err();
    assert_eq!((status.code(), error_reason(&status)), (code, reason), "{status:?}");
}

/// The two answers to a request.
pub trait Answer: Sized {
    fn decision(self) -> Result<pb::Allocation, Box<pb::Rejection>>;

    #[track_caller]
    fn granted(self) -> pb::Allocation {
        self.decision().expect("a grant")
    }

    #[track_caller]
    fn rejected(self) -> pb::Rejection {
        *self.decision().expect_err("a rejection")
    }
}

impl Answer for pb::RequestResourcesResponse {
    fn decision(self) -> Result<pb::Allocation, Box<pb::Rejection>> {
        match self.result {
            Some(Decision::Allocation(allocation)) => Ok(allocation),
            Some(Decision::Rejection(rejection)) => Err(rejection.into()),
            other => panic!("neither a grant nor a rejection: {other:?}"),
        }
    }
}

impl Answer for pb::Outcome {
    fn decision(self) -> Result<pb::Allocation, Box<pb::Rejection>> {
        match self.result {
            Some(pb::outcome::Result::Request(response)) => response.decision(),
            other => panic!("not the answer to a request: {other:?}"),
        }
    }
}
