//! `allot demand`: what waits for nodes.

use allotment_client::pb;
use jiff::Timestamp;
use serde::Serialize;

use crate::args::connect::ClientArgs;
use crate::print::json::Json;
use crate::print::{human, output, table};

const EXAMPLES: &str = "\
It counts waiting requests and the pending tasks of jobs. It leaves out what more nodes would not help: what a quota, a
pool, a booking, a dependency, a hold, a start time or an array's limit holds back.

Examples:
  allot demand
  allot demand --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    connection: ClientArgs,
}

#[derive(Serialize)]
struct Row<'a> {
    count: i64,
    tasks: i64,
    oldest_unix_ms: i64,
    #[serde(flatten)]
    shape: Json<'a, Option<pb::Shape>>,
}

pub async fn run(Args { connection }: Args) -> anyhow::Result<()> {
    let pb::GetDemandResponse { demand, shapes_left_out } = connection.client().demand().await?;
    if shapes_left_out > 0 {
        output::tell(&format!("{} are left out", human::plural(shapes_left_out, "later shape")));
    }
    if connection.json {
        let rows = demand.iter().map(|it| Row {
            count: it.count,
            tasks: it.tasks,
            oldest_unix_ms: it.oldest_unix_ms,
            shape: Json(&it.shape),
        });
        return output::print_json(&Vec::from_iter(rows));
    }
    if demand.is_empty() {
        output::note("Nothing waits for nodes.");
        return Ok(());
    }
    let row = |it: &pb::Demand| {
        [
            it.count.to_string(),
            human::nonzero(it.tasks, |tasks| tasks.to_string()),
            human::age(Timestamp::now().as_millisecond() - it.oldest_unix_ms),
            it.shape.as_ref().map(ToString::to_string).unwrap_or_default(),
        ]
    };
    output::print_line(table::columns(["COUNT", "TASKS", "OLDEST", "EACH ASKS"], demand.iter().map(row)))
}
