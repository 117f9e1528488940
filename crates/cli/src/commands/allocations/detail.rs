//! `allot allocations ID`: one allocation in full, with its history.

use allotment_client::{
    Error, Filter,
    pb::{self, EventType, event::Subject},
};
use allotment_resources::text::printable;
use anyhow::bail;
use jiff::Timestamp;
use serde_json::json;

use super::history;
use crate::{
    args::{connect::ClientArgs, words::Word},
    print::{grant, human, json::Json, output, table},
};

pub async fn show(id: &str, history: &history::Args, connection: &ClientArgs) -> anyhow::Result<()> {
    let client = connection.client();
    let live = match client.allocation(id).await {
        Err(Error::UnknownAllocation(_)) => pb::GetAllocationResponse::default(),
        found => found?,
    };
    let history = history.read(&client, &Filter::new().allocation_id(id), &[]).await?;
    let ending = history.last.as_ref().filter(|last| last.r#type() == EventType::Ended);
    let allocation = match (&live.allocation, history.last.as_ref().and_then(|last| last.subject.as_ref())) {
        (Some(allocation), _) if ending.is_none() => allocation,
        (_, Some(Subject::Allocation(allocation))) => allocation,
        _ => {
            let searched = history.searched();
            bail!("there is no allocation {id:?}, {searched}; `allot allocations` lists the live ones");
        }
    };
    let walltime_left_ms = live.walltime_left_ms.filter(|_| ending.is_none());

    if connection.json {
        return output::print_json(&json!({
            "allocation": Json(allocation),
            "ended": ending.is_some(),
            "end_reason": ending.and_then(|event| event.end_reason().word()),
            "walltime_left_ms": walltime_left_ms,
            "history": history.json(),
        }));
    }
    let state = ending.map_or("is live".to_owned(), |event| {
        let reason = event.end_reason();
        // Those are reported by the holder, who did not cause them.
        let by = match reason {
            pb::EndReason::Revoked if !allocation.revoked && allocation.job_id != 0 => {
                format!(", as its task of job {} was cancelled or requeued", allocation.job_id)
            }
            pb::EndReason::Revoked | pb::EndReason::Preempted => {
                human::with_aside("", &allocation.revoke_reason)
            }
            pb::EndReason::WalltimeOver
            | pb::EndReason::LeaseExpired
            | pb::EndReason::Killed
            | pb::EndReason::OutOfMemory => String::new(),
            _ => format!(", by {}", event.actor),
        };
        format!("has ended: {}{by}", reason.word_or_unknown())
    });
    let fields = fields(allocation, ending.map(|event| event.unix_ms), walltime_left_ms);
    let sections = [
        human::section(&printable(&format!("{} {state}", allocation.id)), &fields),
        format!("Granted\n{}", grant::details(allocation)),
        // Verdicts may change after the ending, which then has old ones.
        human::section("Verdicts", &human::when(ending.is_none(), &verdicts(allocation))),
        history.describe(),
    ];
    output::print_line(human::join("\n\n", sections))
}

fn fields(allocation: &pb::Allocation, ended_ms: Option<i64>, walltime_left_ms: Option<i64>) -> String {
    let held = human::age(ended_ms.unwrap_or(Timestamp::now().as_millisecond()) - allocation.granted_unix_ms);
    let used = allocation.used.unwrap_or_default();
    let uses = [
        used.cpu_millis.map(|n| human::plural(human::millis(n), "CPU")),
        used.memory_bytes.map(|n| human::size(n) + " memory"),
        used.gpu_millis.map(|n| human::plural(human::millis(n), "GPU")),
        used.gpu_memory_bytes.map(|n| human::size(n) + " GPU memory"),
    ];
    table::fields(&[
        ("tenant", allocation.tenant.clone()),
        ("user", allocation.user.clone()),
        ("key", allocation.key.clone()),
        ("priority", human::nonzero(allocation.priority.into(), |n| n.to_string())),
        ("fencing token", allocation.fencing_token.to_string()),
        ("processes on", allocation.holder.as_ref().map(|holder| holder.node.clone()).unwrap_or_default()),
        ("granted", human::time(allocation.granted_unix_ms)),
        ("ended", ended_ms.map(human::time).unwrap_or_default()),
        ("held for", held),
        ("walltime left", walltime_left_ms.map(human::age).unwrap_or_default()),
        ("uses", human::join(", ", uses.into_iter().flatten())),
        ("idle for", human::nonzero(used.idle_ms, human::age)),
    ])
}

fn verdicts(allocation: &pb::Allocation) -> String {
    let words = |verdict: &pb::Verdict| {
        human::join(": ", [verdict.status().word_or_unknown(), verdict.message.clone()])
    };
    let rows: Vec<_> = allocation.verdicts.iter().map(|verdict| (&*verdict.name, words(verdict))).collect();
    human::when(!rows.is_empty(), &table::fields(&rows))
}
