//! Calls with messages of the caller's choosing, so that a generator which shares its cores with the
//! broker encodes once what it repeats and decodes only what it reads.

use allotment_client::Channel;
use futures_util::Stream;
use prost::Message;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::{Request, Streaming, client::Grpc};
use tonic_prost::ProstCodec;

use super::LiveError;

/// `path` is the method's, such as `/allot.v1.LauncherService/Release`.
pub async fn unary<Q, A>(channel: Channel, path: &'static str, request: Q) -> Result<A, LiveError>
where
    Q: Message + 'static,
    A: Message + Default + 'static,
{
    let (mut grpc, path) = (ready(channel).await?, PathAndQuery::from_static(path));
    Ok(grpc.unary(Request::new(request), path, ProstCodec::default()).await?.into_inner())
}

/// `requests` is polled only as fast as the broker reads.
pub async fn streaming<Q, A>(
    channel: Channel,
    path: &'static str,
    requests: impl Stream<Item = Q> + Send + 'static,
) -> Result<Streaming<A>, LiveError>
where
    Q: Message + 'static,
    A: Message + Default + 'static,
{
    let (mut grpc, path) = (ready(channel).await?, PathAndQuery::from_static(path));
    Ok(grpc.streaming(Request::new(requests), path, ProstCodec::default()).await?.into_inner())
}

async fn ready(channel: Channel) -> Result<Grpc<Channel>, LiveError> {
    let mut grpc = Grpc::new(channel);
    grpc.ready().await.map_err(|error| LiveError::Call(error.to_string()))?;
    Ok(grpc)
}
