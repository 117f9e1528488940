//! The Connect protocol: the gRPC services for `curl`, browsers and generated clients, in JSON or binary.
//!
//! Each call that has passed the gate is made again as a gRPC call inside this process, so it meets the same checks.

mod codec;
mod error;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use allotment_api::raw_messages::Encoded;
use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use axum::{BoxError, Router};
pub(crate) use codec::POOL;
use codec::{Codec, Framing};
pub(crate) use error::Refusal;
use futures_util::stream;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::header::{CACHE_CONTROL, CONTENT_ENCODING, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use prost_reflect::{MessageDescriptor, MethodDescriptor};
use tonic::{Status, Streaming};

use crate::access::Checked;
use crate::services::Services;

/// As for most gRPC calls.
const MAX_BODY_BYTES: usize = 4 << 20;
/// More takes over a millisecond to convert, so it is left to other threads.
const LONG: usize = 16 << 10;

/// Whether a path is that of a gRPC method.
pub(crate) fn is_call(path: &str) -> bool {
    path.starts_with("/allot.") || path.starts_with("/grpc.")
}

fn method(path: &str) -> Option<MethodDescriptor> {
    let (service, name) = path.strip_prefix('/')?.split_once('/')?;
    POOL.get_service_by_name(service)?.methods().find(|it| it.name() == name && !it.is_client_streaming())
}

pub(crate) async fn serve(services: Arc<Services>, grpc: Router, head: Parts, body: Checked) -> Response {
    let body = read(body).await;
    let response = async { Call::new(services, &head)?.answer(grpc, head, body?).await }.await;
    // The last keeps nginx from holding a stream's lines back.
    let headers = [
        (CACHE_CONTROL.as_str(), "no-store"),
        (X_CONTENT_TYPE_OPTIONS.as_str(), "nosniff"),
        ("x-accel-buffering", "no"),
    ];
    (headers, response).into_response()
}

/// The protocol has a stream of envelopes always begin with 200, and end with its error.
pub(crate) fn refuse(head: &Parts, status: Status) -> Response {
    match head.headers.get(CONTENT_TYPE).filter(|kind| kind.as_bytes().starts_with(b"application/connect+")) {
        Some(kind) => ([(CONTENT_TYPE, kind)], Framing::Envelopes.end(Some(&status))).into_response(),
        None => Refusal::from(status).into_response(),
    }
}

struct Call {
    services: Arc<Services>,
    method: MethodDescriptor,
    codec: Codec,
    framing: Framing,
}

impl Call {
    fn new(services: Arc<Services>, head: &Parts) -> Result<Self, Refusal> {
        let unsupported =
            |why: &str| Refusal::with(StatusCode::UNSUPPORTED_MEDIA_TYPE, Status::invalid_argument(why));
        if head.method != Method::POST {
            let why = "a call is a POST; send {} as application/json if it takes nothing";
            return Err(Refusal::with(StatusCode::METHOD_NOT_ALLOWED, Status::invalid_argument(why)));
        }
        let method = method(head.uri.path())
            .ok_or_else(|| unsupported("this call takes a stream; make it over gRPC"))?;
        let kind = head.headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        // A page of another site can send none of these without asking first.
        let (codec, framing) = match (
            &*kind.split(';').next().unwrap_or(kind).trim().to_lowercase(),
            method.is_server_streaming(),
        ) {
            ("application/json", false) => (Codec::Json, Framing::Whole),
            ("application/proto", false) => (Codec::Binary, Framing::Whole),
            ("application/json", true) => (Codec::Json, Framing::Lines),
            ("application/connect+json", true) => (Codec::Json, Framing::Envelopes),
            ("application/connect+proto", true) => (Codec::Binary, Framing::Envelopes),
            _ => return Err(unsupported("the Content-Type must be application/json; with curl, use --json")),
        };
        if head.headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            return Err(unsupported("the broker takes no compressed calls; drop the Content-Encoding"));
        }
        Ok(Self { services, method, codec, framing })
    }

    async fn answer(self, grpc: Router, head: Parts, body: Bytes) -> Result<Response, Refusal> {
        let opening = async {
            let message = self.convert(self.framing.unwrap(body)?, self.method.input(), Codec::read).await?;
            let call =
                tonic::Request::from_parts(Default::default(), head.extensions.clone(), Encoded(message));
            let path = head.uri.path().parse().map_err(|_| Status::not_found("there is no such call"))?;
            let mut inner = tonic::client::Grpc::new(grpc).max_decoding_message_size(usize::MAX);
            Ok::<_, Status>(
                inner.server_streaming(call, path, tonic_prost::ProstCodec::default()).await?.into_inner(),
            )
        };
        let (opened, kind) = (opening.await, self.framing.content_type(self.codec));
        let body = match (opened, self.framing) {
            (Ok(mut answers), Framing::Whole) => self
                .next(&mut answers)
                .await?
                .ok_or_else(|| Status::internal("the call has no answer"))?
                .into(),
            (Ok(answers), _) => self.stream(answers),
            (Err(status), _) => return Ok(refuse(&head, status)),
        };
        Ok(([(CONTENT_TYPE, kind)], body).into_response())
    }

    async fn next(&self, answers: &mut Streaming<Encoded>) -> Result<Option<Bytes>, Status> {
        let Some(Encoded(message)) = answers.message().await? else { return Ok(None) };
        self.convert(message, self.method.output(), Codec::write).await.map(Some)
    }

    fn stream(self, answers: Streaming<Encoded>) -> Body {
        let frames = stream::unfold(Some((self, answers)), async |open| {
            let (call, mut answers) = open?;
            Some(match call.next(&mut answers).await {
                Ok(Some(message)) => {
                    (Ok::<_, Infallible>(call.framing.wrap(&message)), Some((call, answers)))
                }
                ended => (Ok(call.framing.end(ended.err().as_ref())), None),
            })
        });
        Body::from_stream(frames)
    }

    async fn convert(
        &self,
        bytes: Bytes,
        kind: MessageDescriptor,
        how: fn(Codec, Bytes, MessageDescriptor) -> Result<Bytes, Status>,
    ) -> Result<Bytes, Status> {
        let (codec, is_long) = (self.codec, bytes.len() > LONG);
        let work = move || how(codec, bytes, kind);
        if is_long { self.services.threads.read(work).await? } else { work() }
    }
}

async fn read(mut body: Checked) -> Result<Bytes, Refusal> {
    let too_large = || {
        let why = format!("the body of a call may have {} MiB; shorten its lists", MAX_BODY_BYTES >> 20);
        Refusal::with(StatusCode::PAYLOAD_TOO_LARGE, Status::resource_exhausted(why))
    };
    match Limited::new(&mut body, MAX_BODY_BYTES).collect().await {
        Ok(whole) => return Ok(whole.to_bytes()),
        Err(error) if !error.is::<LengthLimitError>() => return Err(Status::from_error(error).into()),
        Err(_) => {}
    }
    discard(body, 16 * MAX_BODY_BYTES).await;
    Err(too_large())
}

/// A client whose call is cut off while it still writes reports that, and not the refusal.
pub(crate) async fn discard<B: hyper::body::Body<Error: Into<BoxError>> + Unpin>(body: B, most_bytes: usize) {
    const PATIENCE: Duration = Duration::from_secs(2);
    let mut body = Limited::new(body, most_bytes);
    _ = tokio::time::timeout(PATIENCE, async { while body.frame().await.is_some_and(|it| it.is_ok()) {} })
        .await;
}
