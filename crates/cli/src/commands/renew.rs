//! `allot renew`: renew leases.

use std::{process::ExitCode, time::Duration};

use allotment_client::pb::{self, RenewalStatus};

use super::each::{self, Report};
use crate::{
    args::{connect::ClientArgs, flags, words::Word},
    print::human,
};

const EXAMPLES: &str = "\
It tries every id, and exits with 1 if any was not renewed, which means: stop that work.

Examples:
  allot renew ID
  allot renew ID1 ID2 --ttl 10m";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The allocations, as `allot request` and `allot allocations` show them
    #[arg(value_name = "ID", required = true, value_parser = flags::text)]
    ids: Vec<String>,

    /// Renew for this long, in place of the lease's period. A longer time becomes the period
    #[arg(long, value_name = "DURATION", value_parser = flags::period, allow_hyphen_values = true)]
    ttl: Option<Duration>,

    #[command(flatten)]
    connection: ClientArgs,
}

#[derive(Default, serde::Serialize)]
struct TimeLeft {
    ttl_ms: Option<i64>,
    walltime_left_ms: Option<i64>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let client = args.connection.client();
    each::run(&args.ids, args.connection.json, async |id| Ok(report(client.renew(id, args.ttl).await?))).await
}

fn report(renewal: pb::Renewal) -> Report<TimeLeft> {
    let pb::Renewal { ref id, ttl_ms, walltime_left_ms, .. } = renewal;
    let cause = match renewal.status() {
        RenewalStatus::Renewed => None,
        RenewalStatus::Revoked => Some("it is revoked; stop its work, then release it"),
        RenewalStatus::WalltimeOver => Some("its walltime is over; stop its work, then release it"),
        RenewalStatus::Unknown => Some("it has ended, never was, or is another's; stop its work"),
        RenewalStatus::Unspecified => Some("the broker refuses; stop its work"),
    };
    let lease = match ttl_ms {
        Some(ms) => format!("Renewed {id} for {}", human::duration(ms)),
        None => format!("{id} is live, and has no lease to renew"),
    };
    let walltime = walltime_left_ms.map(|ms| format!("{} of walltime left", human::duration(ms - ms % 1000)));
    let done = human::with_aside(&lease, &walltime.unwrap_or_default());
    let outcome = cause.map_or(Ok(done), |cause| Err(format!("cannot renew {id}: {cause}")));
    Report::new(id, &renewal.status().word_or_unknown(), outcome, TimeLeft { ttl_ms, walltime_left_ms })
}
