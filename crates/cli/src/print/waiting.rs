//! Waiting requests in words, and what `request` and `run` say and do while theirs waits.

mod holders;

use std::{collections::BTreeMap, time::Duration};

use allotment_client::{Client, Error, Request, Ticket, pb};
use jiff::Timestamp;

use crate::{
    args::words::Word,
    print::{human, output},
};

/// How long Ctrl-C waits for the broker. After that, `wait_grace`, the agent or the lease sees to what is left.
pub const LAST_CHANCE: Duration = Duration::from_secs(2);

/// `8 CPUs, 1 GPU (A100) for 2h`.
pub fn asks(request: &pb::WaitingRequest) -> String {
    in_words(request.shape.as_deref(), &request.asked, &request.pools, request.walltime_ms)
}

pub fn in_words(
    shape: Option<&pb::Shape>,
    asked: &Option<pb::Amounts>,
    pools: &BTreeMap<String, i64>,
    walltime_ms: Option<i64>,
) -> String {
    let of_nodes = shape.map(ToString::to_string).or_else(|| asked.as_ref().map(ToString::to_string));
    let walltime = walltime_ms.map(human::duration).unwrap_or_default();
    human::join(" for ", [human::join(", ", [of_nodes.unwrap_or_default(), human::pools(pools)]), walltime])
}

/// The reason's word, and the broker's explanation where it gives one.
pub fn why(request: &pb::WaitingRequest) -> String {
    let explanation = request.rejection.as_ref().map(|why| why.message.clone()).unwrap_or_default();
    human::join(": ", [request.reason().word_or_unknown(), explanation])
}

pub fn waited(request: &pb::WaitingRequest) -> String {
    human::age(Timestamp::now().as_millisecond() - request.queued_unix_ms)
}

/// `in 12m`, or nothing without an estimate.
pub fn start(request: &pb::WaitingRequest) -> String {
    let words = |at| format!("in {}", human::age(at - Timestamp::now().as_millisecond()));
    request.estimated_start_unix_ms.map(words).unwrap_or_default()
}

/// Says that the request waits, why and for whom, until its answer is ready. It is cancel safe.
pub async fn announce(ticket: &mut Ticket, client: &Client, request: &Request) {
    let mut again = "";
    while let Some(waiting) = ticket.queued().await {
        let why = waiting.rejection.as_ref().map_or("others are before it", |why| &why.message);
        output::tell(&format!("waiting{again} as {}: {why}", waiting.id));
        again = " again, as its place was lost,";
        if let Some(rejection) = &waiting.rejection {
            holders::note(client, request.as_pb(), rejection).await;
        }
    }
}

/// After a rejection: says who holds what is short, and points to `--wait` where that would help.
pub async fn advise(rejection: &pb::Rejection, client: &Client, request: &Request) {
    holders::note(client, request.as_pb(), rejection).await;
    if rejection.kind() == pb::RejectionKind::NotNow && request.waits().is_none() {
        output::note("Add --wait to stand in the queue for it.");
    }
}

/// For a command that is interrupted.
pub async fn cancel(ticket: Ticket) {
    note_cancelled(tokio::time::timeout(LAST_CHANCE, ticket.cancel()).await.ok());
}

/// Says how [`Ticket::cancel`] went, or with `None` that it had no answer.
pub fn note_cancelled(outcome: Option<Result<Option<String>, Error>>) {
    let cause = match outcome {
        Some(Ok(None)) => return output::tell("the request is cancelled"),
        Some(Ok(Some(id))) => return output::tell(&format!("its key belongs to {id}, which stands")),
        Some(Err(error)) => error.to_string(),
        None => "the broker does not answer".to_owned(),
    };
    output::tell(&format!(
        "cannot cancel the request ({cause}); if it still waits, it leaves the queue by itself, and \
         `allot allocations` will tell if it was granted"
    ));
}
