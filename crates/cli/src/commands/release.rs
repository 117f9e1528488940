//! `allot release`: add allocations back.

use std::process::ExitCode;

use super::{
    cancel,
    each::{self, Report},
};
use crate::{connect::ClientArgs, flags};

const EXAMPLES: &str = "\
Repeating it changes nothing. It tries every id, and exits with 1 if any failed.
The id of a waiting request is cancelled, as by `allot cancel`.

Examples:
  allot release ID
  allot add-back ID1 ID2 --json
  allot allocations --tag job=build-17 --quiet | xargs -r allot release";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The allocations, as `allot request` and `allot allocations` show them
    #[arg(value_name = "ID", required = true, value_parser = flags::text)]
    ids: Vec<String>,

    #[command(flatten)]
    connection: ClientArgs,
}

#[derive(Default, serde::Serialize)]
struct Released {
    already_ended: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let client = args.connection.client();
    each::run(&args.ids, args.connection.json, async |id| {
        if cancel::is_waiting_id(id) {
            let Report { id, status, error, more, done } = cancel::one(&client, id).await?;
            let more = Released { already_ended: more.already_left && error.is_none() };
            return Ok(Report { id, status, error, more, done });
        }
        let already_ended = client.release(id).await?.already_ended;
        let (status, done) = if already_ended {
            ("already_ended", format!("{id} has already ended"))
        } else {
            ("released", format!("Released {id}"))
        };
        Ok(Report {
            id: id.to_owned(),
            status: status.to_owned(),
            error: None,
            more: Released { already_ended },
            done,
        })
    })
    .await
}
