//! `allot unbook`: cancel a booking or a scheduled drain.

use allotment_resources::text::printable;
use serde_json::json;

use crate::{
    args::{connect::ClientArgs, flags},
    print::{human, json::Json},
};

const EXAMPLES: &str = "\
Requests that wait for it leave the queue. What was granted out of it stands until its walltime ends.

Examples:
  allot unbook demo
  allot unbook drain:gpu-01:2031-03-07T08:00:00Z";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Its name, as `allot bookings` shows it
    #[arg(value_parser = flags::text)]
    name: String,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(Args { name, connection }: Args) -> anyhow::Result<()> {
    let booking = connection.client().unbook(&name).await?;
    let stands = human::when(booking.used, "; what was granted out of it stands");
    connection
        .print(&json!({ "booking": Json(&booking) }), format_args!("Cancelled {}{stands}", printable(&name)))
}
