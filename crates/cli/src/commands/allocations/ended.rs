//! `allot allocations --ended`: the newest endings in the broker's history.

use std::collections::VecDeque;

use allotment_client::{
    Filter,
    pb::{self, EventType, event::Subject},
};
use allotment_resources::text::printable;
use serde_json::json;

use super::history;
use crate::{
    args::{connect::ClientArgs, words::Word},
    print::{human, json::Json, output, table},
};

const HEADER: [&str; 10] = ["ID", "JOB", "NODE", "HELD", "TENANT", "USER", "ENDED", "AFTER", "WHY", "TAGS"];

pub async fn list(filter: Filter, most: usize, quiet: bool, connection: &ClientArgs) -> anyhow::Result<()> {
    let mut newest = VecDeque::new();
    let take = |event: pb::Event| {
        let (reason, unix_ms) = (event.end_reason(), event.unix_ms);
        if let Some(Subject::Allocation(allocation)) = event.subject.filter(|_| newest.len() < most) {
            newest.push_front((allocation, reason, unix_ms));
        }
        newest.len() < most
    };
    history::go_back(&connection.client(), &filter, &[EventType::Ended], take).await?;
    let row = |(it, reason, unix_ms): &(pb::Allocation, pb::EndReason, i64)| {
        [
            it.id.clone(),
            human::nonzero(it.job_id.into(), |id| id.to_string()),
            human::nodes_of(it),
            human::amounts_and_pools(Some(&human::total(it)), &it.pools),
            it.tenant.clone(),
            it.user.clone(),
            human::time(*unix_ms),
            human::age(unix_ms - it.granted_unix_ms),
            reason.word_or_unknown(),
            human::pairs(&it.tags),
        ]
    };
    if connection.json {
        let object = |(it, reason, unix_ms): &_| json!({ "allocation": Json(it), "end_reason": Json(reason), "ended_unix_ms": unix_ms });
        output::print_json(&Vec::from_iter(newest.iter().map(object)))
    } else if quiet {
        newest.iter().try_for_each(|(it, ..)| output::print_line(printable(&it.id)))
    } else if newest.is_empty() {
        output::note("The broker's history has no ending that passes the filters.");
        Ok(())
    } else {
        output::print_line(table::columns(HEADER, newest.iter().map(row)))
    }
}
