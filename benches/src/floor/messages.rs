//! Calls and answers as long as the broker's, which the floor carries without looking inside.

use allotment_api::pb;
use prost::{Message, bytes::Bytes};

/// About as long as the broker's ids and the keys of `allot bench`.
const ID: &str = "0123456789abcdef";

pub struct Exchange {
    pub call: Bytes,
    pub answer: Bytes,
}

/// The plainest request of `allot bench`, and its allocation.
pub fn grant() -> Exchange {
    let (cpu_millis, memory_bytes) = (2000, 4 << 30);
    let request = pb::ResourceRequest {
        cpu_millis: Some(cpu_millis),
        memory_bytes,
        key: ID.to_owned(),
        ..Default::default()
    };
    let node = "bench-000000".to_owned();
    let placement = pb::ResourceAllocated { node, cpu_millis, memory_bytes, ..Default::default() };
    let allocation = pb::Allocation {
        id: ID.to_owned(),
        key: ID.to_owned(),
        placements: vec![placement],
        fencing_token: 1_000_000,
        granted_unix_ms: 1 << 40,
        cost: Some(pb::Cost { cpu_hours: 2.0, ..Default::default() }),
        ..Default::default()
    };
    Exchange { call: request.encode_to_vec().into(), answer: allocation.encode_to_vec().into() }
}

pub fn release() -> Exchange {
    Exchange {
        call: pb::ReleaseRequest { id: ID.to_owned(), ..Default::default() }.encode_to_vec().into(),
        answer: pb::ReleaseResponse::default().encode_to_vec().into(),
    }
}
