//! The dashboard.

use std::sync::Arc;

use axum::Router;

use crate::access::table::Need;
use crate::services::Services;

pub(crate) const PATHS: &[(&str, Need)] = &[];

pub(crate) fn router(_services: &Arc<Services>) -> Router {
    Router::new()
}
