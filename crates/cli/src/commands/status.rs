//! `allot status`: the broker and its cluster, in a few lines.

use std::time::Duration;

use allotment_client::{Client, pb};
use futures_util::future::join_all;

use crate::{
    args::{connect::ClientArgs, words::Word},
    print::{hint, human, json, output, table},
};

const EXAMPLES: &str = "\
Examples:
  allot status
  allot status --broker head:7411 --json";

/// For each of several brokers: as long as any client waits at a silent address.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(Args { connection }: Args) -> anyhow::Result<()> {
    let (status, brokers) = ask(&connection).await?;
    if connection.json {
        return json::print(&status);
    }
    output::print_line(describe(&status, brokers))?;
    if status.nodes == 0 {
        output::note(format_args!(
            "Add a node by running this on it: {}",
            hint::command("agent", &connection.brokers)
        ));
    }
    Ok(())
}

/// Of several brokers, the leader's, or else a standby's; and a few words on each.
async fn ask(connection: &ClientArgs) -> anyhow::Result<(pb::GetStatusResponse, String)> {
    let all: Vec<_> = connection.brokers.each().collect();
    // Only people are shown the others, so a program need not wait for them.
    if all.len() > 1 && !connection.json {
        let clients: Vec<_> =
            all.iter().map(|one| Client::builder(one.clone()).timeout(PATIENCE).build()).collect();
        let answers = join_all(clients.iter().map(Client::status)).await;
        let words = all.iter().zip(&answers).map(|(address, answer)| match answer {
            Ok(status) => format!("{address} {} at event {}", status.role().word_or_unknown(), status.seq),
            Err(_) => format!("{address} unavailable"),
        });
        let words = words.collect::<Vec<_>>().join(", ");
        if let Some(best) = answers.into_iter().flatten().min_by_key(|it| it.role() != pb::BrokerRole::Leader)
        {
            return Ok((best, words));
        }
    }
    Ok((connection.client().status().await?, String::new()))
}

/// `12 (11 ready, 1 lost)`.
pub(super) fn nodes(status: &pb::GetStatusResponse) -> String {
    let states = [
        (status.nodes_ready, "ready"),
        (status.nodes_suspect, "suspect"),
        (status.nodes_lost, "lost"),
        (status.nodes_drained, "drained"),
    ];
    let states =
        human::join(", ", states.map(|(count, state)| human::nonzero(count, |n| format!("{n} {state}"))));
    human::with_aside(&status.nodes.to_string(), &states)
}

fn describe(status: &pb::GetStatusResponse, brokers: String) -> String {
    let events = match status.seq {
        seq if seq < status.oldest_seq => "no events".to_owned(),
        seq => format!("events {} to {seq}", status.oldest_seq),
    };
    let capacity = status.capacity.clone().unwrap_or_default();
    let granted = status.granted.clone().unwrap_or_default();
    let share = |granted, capacity| format!("{granted} of {capacity} granted");
    let role = status.role().word_or_unknown();
    let mut fields = vec![
        ("broker", format!("{role}, version {}, policy {}", status.version, status.policy)),
        ("leader", status.leader.clone()),
        ("brokers", brokers),
        ("ledger", format!("{}, {events}", status.ledger_id)),
        ("nodes", nodes(status)),
        ("allocations", status.allocations.to_string()),
        ("waiting", format!("{}, queue policy {}", status.waiting, status.queue_policy)),
    ];
    fields.extend(human::portions(&granted, granted.gpu_millis, &capacity, share));
    for (name, &count) in &capacity.resources {
        let held = granted.resources.get(name).copied().unwrap_or(0);
        fields
            .push((name, human::when(held != 0 || count != 0, &share(held.to_string(), count.to_string()))));
    }
    let silence = "most nodes are silent, so none is declared lost; check the broker's network";
    fields.push(("warning", human::when(status.mass_silence, silence)));
    table::fields(&fields)
}
