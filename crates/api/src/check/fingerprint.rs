//! Tells whether a request is the one for which a key was stored.

use std::sync::Arc;

use allotment_resources::{BUILTIN, ResourceRequest};

use super::hash_of_encoding;
use crate::pb::{self, walltime::Length};

/// Of what a checked request means, however it was written.
pub fn fingerprint(request: &ResourceRequest) -> u64 {
    if request.rules.is_empty() {
        return request.fingerprint();
    }
    let rules = request.rules.iter().map(|rule| Arc::new(allotment_profiler::normalized(rule))).collect();
    ResourceRequest { rules, ..request.clone() }.fingerprint()
}

/// Whether format 1 stored this fingerprint for the request. It hashed the encoding, after the client had made
/// some changes, in which Rust's and Python's differed.
pub fn had_fingerprint(mut request: pb::ResourceRequest, stored: u64) -> bool {
    let as_sent = hash_of_encoding(&request);
    if let Some(job) = request.job.as_mut().filter(|_| request.walltime_ms.is_none()) {
        request.walltime_ms = job.walltime.take().and_then(|walltime| match walltime.length? {
            Length::PerSubmissionMs(total) => Some(total),
            Length::PerDirectoryMs(each) => each.checked_mul(request.directories.max(1)),
        });
    }
    drop_defaults(&mut request);
    request.parts.iter_mut().for_each(drop_defaults);
    for rule in request.profiler_rules.iter_mut().filter(|rule| rule.rule_evaluator_image == BUILTIN) {
        let picks = |key: &String| key.replace(['_', '-', ' '], "").eq_ignore_ascii_case("ruletoinvoke");
        if !rule.rule_parameters.keys().any(picks) {
            rule.rule_parameters.insert("rule_to_invoke".to_owned(), rule.rule_configuration_name.clone());
        }
    }
    let from_rust = hash_of_encoding(&request);
    if request.job.take_if(|job| *job == pb::Resources::default()).is_some() {
        request.directories = 0;
    }
    [as_sent, from_rust, hash_of_encoding(&request)].contains(&stored)
}

fn drop_defaults(request: &mut pb::ResourceRequest) {
    request.gpu.take_if(|gpu| *gpu == pb::GpuRequest::default());
    request.job.iter_mut().for_each(|job| _ = job.gpus_per_process.take_if(|cards| *cards == 0));
    if let Some(gang) =
        request.gang.as_mut().filter(|it| it.layout() == pb::Layout::Pack && it.processes_per_node == 0)
    {
        gang.set_layout(pb::Layout::Unspecified);
    }
    request.gang.take_if(|gang| *gang == pb::Gang::default());
}
