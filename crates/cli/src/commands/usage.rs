//! `allot usage`: CPU-hours and GPU-hours, granted and used, by tenant or user, and by period.

use allotment_client::{UsageQuery, pb};
use jiff::civil::Date;

use crate::{
    args::{connect::ClientArgs, flags, words},
    exit::bad_input,
    print::{json, output, table},
};

const EXAMPLES: &str = "\
Granted is what was held, for as long as it was; live allocations count up to now. Used is what samples showed.
Days are in UTC, and weeks start on Monday. The user (unknown) has the requests that name no user.

Examples:
  allot usage
  allot usage --tenant vision --period week
  allot usage --by user
  allot usage --period month --from 2030-01-01 --to 2030-06-30 --csv > usage.csv";

const HEADER: [&str; 8] = [
    "TENANT",
    "USER",
    "PERIOD",
    "CPU-HOURS GRANTED",
    "CPU-HOURS USED",
    "GPU-HOURS GRANTED",
    "GPU-HOURS USED",
    "GRANTS",
];
/// Those after the names, as the keys of the JSON.
const CSV_HEADER: &str = "period,cpu_hours_granted,cpu_hours_used,gpu_hours_granted,gpu_hours_used,grants";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum By {
    Tenant,
    User,
}

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A line for each tenant, or for each user of each tenant [default: tenant]
    #[arg(long, value_name = "WHOM", ignore_case = true)]
    by: Option<By>,

    /// A line for each such period [default: total]
    #[arg(long, value_name = "PERIOD", value_parser = words::parser::<pb::Period>(), ignore_case = true)]
    period: Option<pb::Period>,

    /// The first day that counts
    #[arg(long, value_name = "YYYY-MM-DD", value_parser = day)]
    from: Option<Date>,

    /// The last day that counts
    #[arg(long, value_name = "YYYY-MM-DD", value_parser = day)]
    to: Option<Date>,

    /// Only this tenant
    #[arg(long, value_name = "NAME", value_parser = flags::text)]
    tenant: Option<String>,

    /// Only this user; implies --by user
    #[arg(long, value_name = "NAME", value_parser = flags::text)]
    user: Option<String>,

    /// Print CSV, for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,

    #[command(flatten)]
    connection: ClientArgs,
}

/// A time of day is refused, since it would be dropped.
fn day(text: &str) -> Result<Date, &'static str> {
    Date::strptime("%F", text.trim()).map_err(|_| "expected a day such as 2030-01-31")
}

pub async fn run(Args { by, period, from, to, tenant, user, csv, connection }: Args) -> anyhow::Result<()> {
    if from.zip(to).is_some_and(|(from, to)| from > to) {
        return Err(bad_input("--to is before --from; both days count"));
    }
    if by == Some(By::Tenant) && user.is_some() {
        return Err(bad_input("--user does not go with --by tenant; leave --by out"));
    }
    let by_user = by == Some(By::User) || user.is_some();
    let mut query = period.into_iter().fold(UsageQuery::new().by_user(by_user), UsageQuery::period);
    query = user.into_iter().fold(query, UsageQuery::user);
    query = from.iter().map(Date::to_string).fold(query, UsageQuery::from_day);
    query = to.iter().map(Date::to_string).fold(query, UsageQuery::to_day);
    let records = connection.client().usage(&tenant.into_iter().fold(query, UsageQuery::tenant)).await?;
    if connection.json {
        json::print(&records)?;
    } else if csv {
        output::print_line(as_csv(&records, by_user)?.trim_end())?;
    } else if records.is_empty() {
        output::note("Nothing was granted or used in that time.");
    } else {
        let rows = records.iter().map(|record| row(record, |hours| format!("{hours:.3}")));
        output::print_line(table::columns(HEADER, rows))?;
    }
    Ok(())
}

fn row(record: &pb::UsageRecord, hours: fn(f64) -> String) -> [String; HEADER.len()] {
    [
        record.tenant.clone(),
        record.user.clone(),
        record.period.clone(),
        hours(record.cpu_hours_granted),
        hours(record.cpu_hours_used),
        hours(record.gpu_hours_granted),
        hours(record.gpu_hours_used),
        record.grants.to_string(),
    ]
}

fn as_csv(records: &[pb::UsageRecord], by_user: bool) -> anyhow::Result<String> {
    let names = if by_user { &["tenant", "user"][..] } else { &["tenant"] };
    let header = format!("{},{CSV_HEADER}\n", names.join(","));
    // Some spreadsheets split at a semicolon that is not in quotes.
    let mut builder = csv::WriterBuilder::new();
    let mut out = builder.quote_style(csv::QuoteStyle::NonNumeric).from_writer(header.into_bytes());
    for record in records {
        let [tenant, user, rest @ ..] = row(record, |hours| hours.to_string());
        out.write_record([as_text(&tenant), as_text(&user)].into_iter().take(names.len()).chain(rest))?;
    }
    Ok(String::from_utf8(out.into_inner()?)?)
}

/// An apostrophe goes before whatever a spreadsheet could take for a formula, a number or a date.
fn as_text(name: &str) -> String {
    if name.starts_with(char::is_alphabetic) && name.parse::<f64>().is_err() {
        name.to_owned()
    } else {
        format!("'{name}")
    }
}
