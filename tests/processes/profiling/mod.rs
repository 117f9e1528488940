//! Usage, and the rules that judge it.

mod broker;
mod broker_agents;
mod broker_idle;
mod broker_settings;
mod commands;
mod evaluators;
mod reports;
mod sampling;

use allotment_tests::pb::RuleStatus;
use allotment_tests::*;
use tonic::Status;

/// A built-in rule, under its own name.
fn builtin(name: &str, parameters: &[(&str, &str)]) -> pb::ProfilerRuleConfiguration {
    pb::ProfilerRuleConfiguration {
        rule_parameters: parameters.iter().map(|&(key, value)| (key.into(), value.into())).collect(),
        ..custom(name, "builtin")
    }
}

fn custom(name: &str, image: &str) -> pb::ProfilerRuleConfiguration {
    pb::ProfilerRuleConfiguration {
        rule_configuration_name: name.into(),
        rule_evaluator_image: image.into(),
        ..Default::default()
    }
}

fn ruled(
    request: pb::ResourceRequest,
    rules: impl Into<Vec<pb::ProfilerRuleConfiguration>>,
) -> pb::ResourceRequest {
    pb::ResourceRequest { profiler_rules: rules.into(), ..request }
}

/// One process that uses this much CPU, and a GiB of memory.
fn using(cpu_millis: i64) -> pb::Sample {
    pb::Sample {
        cpu_millis: Some(cpu_millis),
        memory_bytes: Some(GIB),
        processes: Some(1),
        ..Default::default()
    }
}

async fn push_on(rpc: &Rpc, id: &str, node: &str, samples: Vec<pb::Sample>) -> Result<(), Status> {
    let request = pb::PushSamplesRequest { id: id.into(), node: node.into(), samples };
    rpc.launcher().push_samples(request).await.map(drop)
}

/// For an allocation on one node.
async fn push(rpc: &Rpc, id: &str, samples: Vec<pb::Sample>) {
    push_on(rpc, id, "", samples).await.unwrap();
}

async fn try_report(rpc: &Rpc, id: &str) -> Result<pb::GetReportResponse, Status> {
    let request = pb::GetReportRequest { id: id.into(), with_files: true };
    Ok(rpc.launcher().get_report(request).await?.into_inner())
}

async fn report(rpc: &Rpc, id: &str) -> pb::GetReportResponse {
    try_report(rpc, id).await.unwrap()
}

/// Of an allocation that is live or has ended.
async fn verdicts(rpc: &Rpc, id: &str) -> Vec<pb::Verdict> {
    report(rpc, id).await.allocation.unwrap().verdicts
}

async fn statuses(rpc: &Rpc, id: &str) -> Vec<RuleStatus> {
    verdicts(rpc, id).await.iter().map(pb::Verdict::status).collect()
}

async fn statuses_become(rpc: &Rpc, id: &str, expected: &[RuleStatus]) {
    let probe = async || (statuses(rpc, id).await == expected).then_some(());
    eventually(&format!("the verdicts of {id} to be {expected:?}"), probe).await;
}
