//! How a gRPC status carries the reason of an error, and why a connection broke.

use std::collections::HashMap;

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::Invalid;
use crate::pb::ErrorReason;

const DOMAIN: &str = "allot.v1";
const REASON_PREFIX: &str = "ERROR_REASON_";

pub fn status(code: Code, reason: ErrorReason, message: String, invalid: Option<Invalid>) -> Status {
    let reason = reason.as_str_name().trim_start_matches(REASON_PREFIX);
    let mut details = ErrorDetails::with_error_info(reason, DOMAIN, HashMap::new());
    if let Some(Invalid { field, problem }) = invalid {
        details.add_bad_request_violation(field, problem);
    }
    Status::with_error_details(code, message, details)
}

impl From<Invalid> for Status {
    fn from(invalid: Invalid) -> Self {
        status(Code::InvalidArgument, ErrorReason::InvalidField, invalid.to_string(), Some(invalid))
    }
}

/// Unspecified for an error that the broker did not raise, or whose reason is newer than this release.
pub fn error_reason(status: &Status) -> ErrorReason {
    let info = status.get_details_error_info();
    info.and_then(|info| ErrorReason::from_str_name(&format!("{REASON_PREFIX}{}", info.reason)))
        .unwrap_or_default()
}

/// Words for the root cause of a broken connection. Those of the TLS library would send the reader to its manual.
pub fn broken_because(root: &dyn std::error::Error) -> String {
    // HTTP/2 passes on only the words.
    let words = root.to_string();
    if words.contains("without sending TLS close_notify") {
        "the connection was closed".to_owned()
    } else {
        words
    }
}
