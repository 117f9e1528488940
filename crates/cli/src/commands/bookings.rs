//! `allot bookings`: the bookings and scheduled drains that have not ended.

use allotment_client::{Filter, pb};

use crate::{
    args::{
        connect::ClientArgs,
        flags::{self, OwnerArgs},
    },
    print::{booking, human, json, output, table},
};

const EXAMPLES: &str = "\
They come in the order of their starts, in local time. A WARNING says why one may not get all that it has booked.

Examples:
  allot bookings
  allot bookings --node gpu-01 --json";

const HEADER: [&str; 9] = ["NAME", "STATE", "FROM", "UNTIL", "HOLDS", "NODES", "FOR", "TAGS", "WARNING"];

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Only on this node; repeat for any of several
    #[arg(long, value_name = "NAME", value_parser = flags::text, help_heading = "Filters")]
    node: Vec<String>,

    #[command(flatten)]
    owner: OwnerArgs,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(Args { node, owner, connection }: Args) -> anyhow::Result<()> {
    let filter = node.into_iter().fold(owner.into_filter()?, Filter::node);
    let mut bookings = connection.client().bookings(&filter).await?;
    bookings.sort_by_key(|booking| booking.from_unix_ms);
    match &bookings[..] {
        _ if connection.json => json::print(&bookings)?,
        [] if filter == Filter::new() => output::note("There are no bookings. `allot book` makes one."),
        [] => output::note("No booking passes the filters."),
        _ => output::print_line(table::columns(HEADER, bookings.iter().map(row)))?,
    }
    Ok(())
}

fn row(it: &pb::Booking) -> [String; HEADER.len()] {
    [
        it.name.clone(),
        booking::state(it),
        human::zoned_time(it.from_unix_ms),
        booking::until(it),
        booking::holds(it),
        booking::nodes(it),
        booking::users(it),
        human::pairs(&it.tags),
        it.warning.clone(),
    ]
}
