//! `allot report`: what an allocation's rules have found.

use std::path::PathBuf;

use allotment_client::pb;
use anyhow::Context;
use serde::Serialize;

use crate::{
    args::{connect::ClientArgs, flags},
    print::{json::Json, verdicts},
};

const EXAMPLES: &str = "\
It works while the allocation is live and after it has ended. A verdict does not change the exit status.

Examples:
  allot report ID
  allot report ID --html report.html          # with plots of used against granted
  allot report ID --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// An allocation that has rules, from --rule, --profile or the broker's defaults
    #[arg(value_parser = flags::text)]
    id: String,

    /// Also save the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    #[command(flatten)]
    connection: ClientArgs,
}

#[derive(Serialize)]
pub struct ReportJson<'a> {
    rules: Vec<Json<'a, pb::Verdict>>,
    ended: bool,
    samples: i64,
    usage: Json<'a, Vec<pb::UsageSummary>>,
    deliveries: Json<'a, Vec<pb::Delivery>>,
    allocation: Json<'a, Option<pb::Allocation>>,
}

impl<'a> From<&'a pb::GetReportResponse> for ReportJson<'a> {
    fn from(report: &'a pb::GetReportResponse) -> Self {
        Self {
            rules: verdicts::of(report).iter().map(Json).collect(),
            ended: report.ended,
            samples: report.samples,
            usage: Json(&report.usage),
            deliveries: Json(&report.deliveries),
            allocation: Json(&report.allocation),
        }
    }
}

pub async fn run(Args { id, html, connection }: Args) -> anyhow::Result<()> {
    let client = connection.client();
    let report = if html.is_some() { client.report_with_files(&id).await } else { client.report(&id).await }?;
    if let Some(path) = html {
        std::fs::write(&path, &report.html).with_context(|| format!("cannot write the page to {path:?}"))?;
    }
    connection.print(&ReportJson::from(&report), verdicts::describe(&report, |_| true))
}
