//! A gRPC status as the protocol's error: an HTTP status, and JSON with the code, the message and the details.

use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use hyper::StatusCode;
use hyper::header::{ALLOW, RETRY_AFTER, WWW_AUTHENTICATE};
use prost::Message;
use prost_reflect::DynamicMessage;
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::POOL;

pub(crate) struct Refusal(StatusCode, Status);

fn name_and_status(code: Code) -> (&'static str, u16) {
    match code {
        Code::Cancelled => ("canceled", 499),
        Code::InvalidArgument => ("invalid_argument", 400),
        Code::DeadlineExceeded => ("deadline_exceeded", 504),
        Code::NotFound => ("not_found", 404),
        Code::AlreadyExists => ("already_exists", 409),
        Code::PermissionDenied => ("permission_denied", 403),
        Code::ResourceExhausted => ("resource_exhausted", 429),
        Code::FailedPrecondition => ("failed_precondition", 400),
        Code::Aborted => ("aborted", 409),
        Code::OutOfRange => ("out_of_range", 400),
        Code::Unimplemented => ("unimplemented", 501),
        Code::Internal => ("internal", 500),
        Code::Unavailable => ("unavailable", 503),
        Code::DataLoss => ("data_loss", 500),
        Code::Unauthenticated => ("unauthenticated", 401),
        Code::Ok | Code::Unknown => ("unknown", 500),
    }
}

/// In the order in which a person wants them.
#[derive(serde::Serialize)]
pub(super) struct ErrorBody<'a> {
    code: &'static str,
    message: &'a str,
    details: Vec<Value>,
}

/// Each detail is there twice: encoded for generated clients, and as `debug` for those who read the JSON.
pub(super) fn json(status: &Status) -> ErrorBody<'_> {
    let details = tonic_types::pb::Status::decode(status.details()).unwrap_or_default().details;
    let details = details.iter().map(|detail| {
        let kind = detail.type_url.rsplit('/').next().unwrap_or_default();
        let debug =
            POOL.get_message_by_name(kind).and_then(|kind| DynamicMessage::decode(kind, &*detail.value).ok());
        json!({ "type": kind, "value": BASE64_STANDARD_NO_PAD.encode(&detail.value), "debug": debug })
    });
    ErrorBody {
        code: name_and_status(status.code()).0,
        message: status.message(),
        details: details.collect(),
    }
}

impl Refusal {
    /// For a fault in the HTTP around a call.
    pub fn with(http: StatusCode, status: Status) -> Self {
        Self(http, status)
    }

    /// With the header that its HTTP status calls for.
    pub fn with_body(&self, body: impl IntoResponse) -> Response {
        let header = match self.0 {
            StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::METHOD_NOT_ALLOWED => Some([(ALLOW, "POST")]),
            StatusCode::TOO_MANY_REQUESTS => Some([(RETRY_AFTER, "1")]),
            _ => None,
        };
        (self.0, header, body).into_response()
    }
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self(StatusCode::from_u16(name_and_status(status.code()).1).unwrap_or_default(), status)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        self.with_body(axum::Json(json(&self.1)))
    }
}
