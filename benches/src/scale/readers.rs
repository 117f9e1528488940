//! Listings and watches. Every byte is received, and the items stay encoded, since a real reader
//! decodes them on another machine's cores.

use allotment_api::{field, pb};
use allotment_client::Channel;
use allotment_sim::live::wire;
use anyhow::{Context, Result};
use prost::{Message, bytes::Bytes};
use tonic::Streaming;

pub const NODES: &str = "/allot.v1.OperatorService/ListNodes";
pub const ALLOCATIONS: &str = "/allot.v1.OperatorService/ListAllocations";

/// A `ListNodesRequest` or a `ListAllocationsRequest`.
#[derive(Message)]
struct PageRequest {
    #[prost(string, tag = "2")]
    page_token: String,
}

/// A `ListNodesResponse` or a `ListAllocationsResponse`.
#[derive(Message)]
struct Page {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    items: Vec<Bytes>,
    #[prost(string, tag = "2")]
    next_page_token: String,
}

/// A `WatchResponse`.
#[derive(Message)]
pub struct Progress {
    #[prost(uint64, tag = "2")]
    pub next_seq: u64,
}

// The derive takes only literal numbers.
const _: () = assert!(
    matches!([field::list_nodes_request::PAGE_TOKEN, field::list_allocations_request::PAGE_TOKEN], [2, 2])
        && matches!(
            [field::list_nodes_response::NODES, field::list_allocations_response::ALLOCATIONS],
            [1, 1]
        )
        && matches!(
            [field::list_nodes_response::NEXT_PAGE_TOKEN, field::list_allocations_response::NEXT_PAGE_TOKEN],
            [2, 2]
        )
        && field::watch_response::NEXT_SEQ == 2
);

/// Hands `each` every item of a full listing.
pub async fn list(
    channel: &Channel,
    path: &'static str,
    mut each: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut page_token = String::new();
    loop {
        let page: Page = wire::unary(channel.clone(), path, PageRequest { page_token }).await?;
        page.items.iter().try_for_each(|item| each(item))?;
        page_token = page.next_page_token;
        if page_token.is_empty() {
            return Ok(());
        }
    }
}

/// Follows these nodes, or everything if there are none. Returns once the watch has begun.
pub async fn watch(channel: Channel, nodes: Vec<String>) -> Result<Streaming<Progress>> {
    let request =
        pb::WatchRequest { filter: Some(pb::Filter { nodes, ..Default::default() }), ..Default::default() };
    let path = "/allot.v1.OperatorService/Watch";
    let mut responses = wire::streaming(channel, path, tokio_stream::once(request)).await?;
    responses.message().await?.context("the broker ended a watch")?;
    Ok(responses)
}
