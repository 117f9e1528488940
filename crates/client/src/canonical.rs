//! One message for the several ways of saying a request.
//!
//! A broker knows the repeat of a key by the request's encoding. So the Python library does the same as
//! this, and neither may change what it sends for a request that it can already express.

use std::sync::LazyLock;

use allotment_proto::pb::{self, walltime::Length};
use allotment_resources::BUILTIN;

pub(crate) const RULE_TO_INVOKE: &str = "rule_to_invoke";

/// A container's user may have no name. Agents and brokers then know it by its number.
#[doc(hidden)]
pub static LOGIN: LazyLock<String> =
    LazyLock::new(|| whoami::username().unwrap_or_else(|_| rustix::process::geteuid().as_raw().to_string()));

/// What the broker would refuse stays as it is, so that the refusal names the field that was set.
pub(crate) fn settle(request: &mut pb::ResourceRequest) {
    if request.user.is_empty() {
        request.user.clone_from(&LOGIN);
    }
    total_walltime(request);
    drop_defaults(request);
    request.parts.iter_mut().for_each(drop_defaults);
    request.profiler_rules.iter_mut().for_each(name_builtin);
}

fn total_walltime(request: &mut pb::ResourceRequest) {
    let Some(job) = request.job.as_mut().filter(|_| request.walltime_ms.is_none()) else { return };
    request.walltime_ms = match job.walltime.as_ref().and_then(|walltime| walltime.length.as_ref()) {
        Some(Length::PerSubmissionMs(total)) => Some(*total),
        Some(Length::PerDirectoryMs(each)) => each.checked_mul(request.directories.max(1)),
        _ => None,
    };
    job.walltime.take_if(|_| request.walltime_ms.is_some());
}

fn drop_defaults(request: &mut pb::ResourceRequest) {
    request.gpu.take_if(|gpu| *gpu == pb::GpuRequest::default());
    if let Some(job) = &mut request.job {
        job.gpus_per_process.take_if(|cards| *cards == 0);
    }
    if let Some(gang) = &mut request.gang
        && gang.layout() == pb::Layout::Pack
        && gang.processes_per_node == 0
    {
        gang.set_layout(pb::Layout::Unspecified);
    }
    request.gang.take_if(|gang| *gang == pb::Gang::default());
}

fn name_builtin(rule: &mut pb::ProfilerRuleConfiguration) {
    // The broker reads a parameter's name in any letter case, with or without `_` and `-`.
    let picks = |key: &String| key.replace(['_', '-', ' '], "").eq_ignore_ascii_case("ruletoinvoke");
    if rule.rule_evaluator_image == BUILTIN && !rule.rule_parameters.keys().any(picks) {
        rule.rule_parameters.insert(RULE_TO_INVOKE.to_owned(), rule.rule_configuration_name.clone());
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::{Gang, Job, Request, Rule, pb};

    #[test]
    fn each_way_of_saying_a_request_gives_the_message_of_the_command_line() {
        let (new, hour) = (Request::new, Duration::from_secs(3600));
        let (job, packed) = (|| Job::new().processes(2), || Gang::new().layout(pb::Layout::Pack));
        let user = super::LOGIN.clone();
        for (said, sent) in [
            (new().gpus(0), new()),
            (new().gpus(1).gpu_model("a, b"), new().gpus(1).gpu_model("a").gpu_model("b")),
            (new().job(job().gpus_per_process(0)).gang(packed()), new().job(job())),
            (new().part(new().job(job()).gang(packed())), new().part(new().job(job()))),
            (new().job(job().walltime(hour)), new().job(job()).walltime(hour)),
            (
                new().job(job().walltime_per_directory(hour)).directories(3),
                new().job(job()).directories(3).walltime(3 * hour),
            ),
            (new().rule(Rule::custom("OverUse", "builtin")), new().rule(Rule::builtin("OverUse"))),
        ] {
            assert_eq!(said.to_call(true).request, Some(sent.user(&user).0));
        }
    }
}
