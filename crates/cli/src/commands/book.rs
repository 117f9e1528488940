//! `allot book`: keep resources for a span of time.

use std::{process::ExitCode, time::Duration};

use allotment_client::{Answer, Book, Booked, Brokers, Error, pb};
use allotment_resources::text::printable;
use serde_json::json;

use crate::{
    args::{
        connect::ClientArgs,
        flags::{self, Start},
        request_args::{NOT_OF_BOOKINGS, RequestArgs},
    },
    exit::{self, bad_input},
    print::{booking, grant, hint, human, json::Json, output, table},
};

const EXAMPLES: &str = "\
Until it starts, its hardware serves work that ends in time or is preemptible. A request takes from it with
--booking NAME. It is for you alone, unless you give --users or --whole-tenant.

Examples:
  allot book demo --gpus 8 --cpus 32 --from '2031-03-06 09:00' --for 4h
  allot book class --processes 30 --threads-per-process 2 --from +2d --for 3h --whole-tenant
  allot book licences --pool matlab=10 --from 2031-03-06T09:00Z --for 1h --users ada,bob
  allot book try --gpus 8 --from now --for 8h --dry-run    # when would it fit?

Exit status: 0 booked, 1 failure, 2 bad input, 3 rejected for that time, 4 rejected for good.";

const BOOKING: &str = "Booking";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_args(|arg| { let hide = NOT_OF_BOOKINGS.contains(&arg.get_id().as_str()); arg.hide(hide) }))]
#[command(mut_arg("key", |arg| arg.help("Make the command safe to repeat: the same key gives the same booking")))]
pub struct Args {
    /// A name for requests to give with --booking
    #[arg(value_parser = flags::text)]
    name: String,

    /// When it starts: a local date and time, one with its offset (RFC 3339), +DURATION or now
    #[arg(long, value_name = "TIME", value_parser = flags::start, allow_hyphen_values = true, help_heading = BOOKING)]
    from: Start,

    /// How long it lasts, such as 4h
    #[arg(long = "for", value_name = "DURATION", value_parser = flags::period)]
    #[arg(allow_hyphen_values = true, help_heading = BOOKING)]
    length: Duration,

    /// Who of the tenant may use it beside you, such as ada,bob
    #[arg(long, value_name = "NAME", value_parser = flags::text, value_delimiter = ',', help_heading = BOOKING)]
    users: Vec<String>,

    /// Let every user of the tenant use it
    #[arg(long, conflicts_with = "users", help_heading = BOOKING)]
    whole_tenant: bool,

    /// Give it up if nothing has used it this long after its start [default: 30m]
    #[arg(long, value_name = "DURATION", value_parser = flags::period)]
    #[arg(allow_hyphen_values = true, help_heading = BOOKING)]
    unused_after: Option<Duration>,

    /// Give the answer, and book nothing
    #[arg(long, help_heading = BOOKING)]
    dry_run: bool,

    #[command(flatten)]
    request: RequestArgs,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args { name, from, length, users, whole_tenant, unused_after, dry_run, request, connection } = args;
    let mut book =
        Book::new(name, request.into_booked()?, length).whole_tenant(whole_tenant).dry_run(dry_run);
    book = book.users(users.iter().map(|user| user.trim()));
    book = from.0.into_iter().fold(book, Book::start);
    book = unused_after.into_iter().fold(book, Book::unused_after);
    match connection.client().book(&book).await {
        Ok(Answer::Granted(Booked { booking, repeated, .. })) => {
            let json = json!({ "booking": Json(&booking), "repeated": repeated, "dry_run": dry_run });
            connection.print(&json, describe(&booking, repeated, dry_run, &connection.brokers))?;
            Ok(ExitCode::SUCCESS)
        }
        Ok(Answer::Rejected(rejection)) => {
            let json = json!({ "rejection": Json(&rejection), "dry_run": dry_run });
            let local = rejection.earliest_unix_ms.map(|it| format!(" ({} here)", human::zoned_time(it)));
            output::even_if_closed(
                connection.print(&json, grant::rejected(&rejection) + &local.unwrap_or_default()),
            )?;
            Ok(exit::of_rejection(&rejection))
        }
        Ok(other) => anyhow::bail!("unexpected answer from the broker: {other:?}"),
        Err(Error::NameTaken(taken)) => Err(bad_input(printable(&taken.message))),
        Err(error) => Err(flags::blame_times(error)),
    }
}

fn describe(booked: &pb::Booking, repeated: bool, dry_run: bool, brokers: &Brokers) -> String {
    let fields = table::fields(&[
        ("from", human::zoned_time(booked.from_unix_ms)),
        ("until", booking::until(booked)),
        ("holds", booking::holds(booked)),
        ("on", booking::nodes(booked)),
        ("for", booking::users(booked)),
        ("given up", format!("if unused {} after its start", human::duration(booked.unused_after_ms))),
    ]);
    if dry_run {
        return human::section("It would be booked (dry run: nothing is kept)", &fields);
    }
    let command = |verb| hint::command(&format!("{verb} {}", hint::quoted(&booked.name)), brokers);
    let steps = table::fields(&[
        ("Use it with:", command("request --booking")),
        ("Cancel it with:", command("unbook")),
    ]);
    let verb = if repeated { "Already booked" } else { "Booked" };
    format!("{}\n{steps}", human::section(&format!("{verb} {}", printable(&booked.name)), &fields))
}
