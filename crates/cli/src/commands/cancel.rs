//! `allot cancel`: take requests out of the queue.

use std::process::ExitCode;

use allotment_client::{Client, Error, pb};
use allotment_ledger::{AllocationId, WaitingId};

use super::each::{self, Report};
use crate::{
    args::{connect::ClientArgs, flags},
    print::hint,
};

const EXAMPLES: &str = "\
A grant that the request's client has not collected is added back. One that it has collected stands, since its
work may be running. It tries every id, and exits with 1 if any failed or came too late.

Examples:
  allot cancel 3fa9c1-q42
  allot queue --user ada --quiet | xargs -r allot cancel";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The waiting requests, as `allot queue` shows them
    #[arg(value_name = "ID", required = true, value_parser = flags::text)]
    ids: Vec<String>,

    #[command(flatten)]
    connection: ClientArgs,
}

#[derive(Default, serde::Serialize)]
pub(super) struct Cancelled {
    pub already_left: bool,
    allocation_id: Option<String>,
}

pub async fn run(Args { ids, connection }: Args) -> anyhow::Result<ExitCode> {
    let client = connection.client();
    each::run(&ids, connection.json, async |id| one(&client, id).await).await
}

pub(super) fn is_waiting_id(id: &str) -> bool {
    id.parse::<WaitingId>().is_ok()
}

pub(super) async fn one(client: &Client, id: &str) -> Result<Report<Cancelled>, Error> {
    if id.parse::<AllocationId>().is_ok() {
        return Err(Error::Invalid(
            "it is an allocation's id; use `allot release` or `allot revoke`".to_owned().into(),
        ));
    }
    let pb::CancelResponse { already_left, allocation_id } = client.cancel(id).await?;
    let allocation_id = Some(allocation_id).filter(|granted| !granted.is_empty());
    let (status, outcome) = match &allocation_id {
        Some(granted) => {
            let revoke = hint::command(&format!("revoke {}", hint::quoted(granted)), client.brokers());
            let error = format!("{id} was already collected as {granted}, which stands");
            ("collected", Err(format!("{error}; tell its holder to stop with: {revoke}")))
        }
        None if already_left => ("already_left", Ok(format!("{id} has already left the queue"))),
        None => ("cancelled", Ok(format!("Cancelled {id}"))),
    };
    Ok(Report::new(id, status, outcome, Cancelled { already_left, allocation_id }))
}
