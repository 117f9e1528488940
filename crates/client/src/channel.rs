//! Connections for the generated clients, which send the token with each call.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tonic::body::Body;
use tonic::codegen::Service;
use tonic::codegen::http::{HeaderValue, Request, header::AUTHORIZATION};
use tonic::transport;

use crate::batcher::Batchers;

/// One broker, and how to reach it. See [`Brokers::endpoints`](crate::Brokers::endpoints).
#[derive(Debug, Clone)]
pub struct Endpoint {
    pub(crate) address: String,
    pub(crate) inner: transport::Endpoint,
    pub(crate) authorization: Option<HeaderValue>,
}

/// A connection, for the generated clients of `allotment-api`. Clones share it.
#[derive(Debug, Clone)]
pub struct Channel {
    inner: transport::Channel,
    authorization: Option<HeaderValue>,
    pub(crate) batchers: Arc<Batchers>,
}

impl Endpoint {
    /// As it was written.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Connects now.
    pub async fn connect(&self) -> Result<Channel, transport::Error> {
        Ok(self.channel(self.inner.connect().await?))
    }

    /// Connects at the first call.
    pub fn connect_lazy(&self) -> Channel {
        self.channel(self.inner.connect_lazy())
    }

    fn channel(&self, inner: transport::Channel) -> Channel {
        Channel { inner, authorization: self.authorization.clone(), batchers: Arc::default() }
    }

    /// Pings after this much quiet, and waits as long for the answer.
    #[must_use]
    pub fn keep_alive(self, period: Duration) -> Self {
        Self { inner: self.inner.http2_keep_alive_interval(period).keep_alive_timeout(period), ..self }
    }

    /// Changes the transport's other settings.
    #[must_use]
    pub fn configure(self, change: impl FnOnce(transport::Endpoint) -> transport::Endpoint) -> Self {
        Self { inner: change(self.inner), ..self }
    }
}

impl Channel {
    /// For a batcher's task, which must not keep its own batcher alive.
    pub(crate) fn without_batchers(&self) -> Self {
        Self { batchers: Arc::default(), ..self.clone() }
    }
}

impl Service<Request<Body>> for Channel {
    type Response = <transport::Channel as Service<Request<Body>>>::Response;
    type Error = transport::Error;
    type Future = transport::channel::ResponseFuture;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        if let Some(value) = &self.authorization {
            request.headers_mut().insert(AUTHORIZATION, value.clone());
        }
        self.inner.call(request)
    }
}
