//! What `run` says of its allocation's rules when the command has ended.

use std::time::Duration;

use allotment_client::{Client, Error, pb};
use allotment_supervisor::Grant;
use tokio::time::{Instant, sleep};

use crate::{
    commands::report::ReportJson,
    print::{output, verdicts},
};

/// A release makes the verdicts final before it answers. After another ending they follow in a moment.
const PATIENCE: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Summary {
    /// Only what was found and has not been said.
    Findings,
    Text,
    Json,
}

impl Summary {
    /// It goes to standard error, and a failure leaves the command's status alone.
    pub async fn print(self, client: &Client, grant: &Grant) {
        let id = &grant.allocation().id;
        if self == Self::Findings && (grant.allocation().verdicts.is_empty() || !grant.is_owned()) {
            return;
        }
        match (settled(client, id).await, self) {
            (Ok(report), Self::Findings) => {
                for finding in grant.untold(verdicts::of(&report)) {
                    output::tell(&format!("{id}: {finding}"));
                }
            }
            (Ok(report), Self::Text) => {
                output::note(format_args!("allot: {}", verdicts::describe(&report, verdicts::is_finding)));
            }
            (Ok(report), Self::Json) => output::note(serde_json::json!(ReportJson::from(&report))),
            (Err(error), _) => output::tell(&format!("no verdicts for {id}: {error}")),
        }
    }
}

async fn settled(client: &Client, id: &str) -> Result<pb::GetReportResponse, Error> {
    let is_open = |verdict: &pb::Verdict| {
        matches!(verdict.status(), pb::RuleStatus::InProgress | pb::RuleStatus::Stopping)
    };
    let client = Client::builder(client.brokers().clone()).timeout(PATIENCE).build();
    let end = Instant::now() + PATIENCE;
    loop {
        let report = client.report(id).await?;
        if !report.ended || !verdicts::of(&report).iter().any(is_open) || Instant::now() > end {
            return Ok(report);
        }
        sleep(LOOK_EVERY).await;
    }
}
