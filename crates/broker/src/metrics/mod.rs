//! `/metrics`.

use std::sync::Arc;

use axum::Router;

use crate::services::Services;

pub(crate) fn router(_services: &Arc<Services>) -> Router {
    Router::new()
}
