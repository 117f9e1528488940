//! A request for resources, from flags, a request file and a row workflow. They win in that order.

mod build;
mod file;
mod row;
mod rules;
mod spec;
mod workflow;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use allotment_client::Request;

use crate::{args::flags, exit::bad_input};
use spec::Spec;

const FILES: &str = "Files";
/// The flags that are for the requests which use a booking, and not for the booking.
pub const NOT_OF_BOOKINGS: [&str; 10] = [
    "claim",
    "ttl",
    "walltime",
    "priority",
    "wait",
    "wait_for_nodes",
    "preemptible",
    "rule",
    "booking",
    "grace",
];

/// Some flags mean something else for a job, or nothing.
pub fn help_of_jobs(arg: clap::Arg) -> clap::Arg {
    match arg.get_id().as_str() {
        "claim" | "user" => arg.hide(true),
        "key" => arg.help("Make the command safe to repeat: the same key gives the same job"),
        "ttl" => {
            arg.help("Have a node stop the work once it has been out of touch for this long, such as 60s")
        }
        "wait" => arg.help("Give up after so long in the queue, as in --wait=10m [default: never]"),
        "preemptible" => {
            arg.help("Let it be stopped, with notice, for a waiting request of a higher priority")
        }
        _ => arg,
    }
}

#[derive(clap::Args)]
pub struct RequestArgs {
    #[command(flatten)]
    spec: Spec,

    /// Read the request from a TOML or JSON file whose keys are these flags' names; flags win over it
    #[arg(long, value_name = "FILE", help_heading = FILES)]
    file: Option<PathBuf>,

    /// Read the gang from a row workflow.toml, or from the one in this directory
    #[arg(long, value_name = "FILE", help_heading = FILES)]
    workflow: Option<PathBuf>,

    /// The workflow's action, unless it has only one
    #[arg(long, value_name = "NAME", value_parser = flags::text, requires = "workflow", help_heading = FILES)]
    action: Option<String>,

    /// Which of several actions that share the name, from 1
    #[arg(long, value_name = "N", value_parser = flags::small_positive)]
    #[arg(requires = "workflow", help_heading = FILES)]
    action_variant: Option<u32>,
}

impl RequestArgs {
    /// The `--node` flags or, after [`load`](Self::load), a file's in their place.
    pub fn nodes(&self) -> &[String] {
        &self.spec.node
    }

    /// Reads the files, unless they have been read.
    pub fn load(&mut self) -> anyhow::Result<()> {
        if let Some(path) = self.file.take() {
            self.spec.win_over(file::request(&path).map_err(bad_input)?);
        }
        if let Some(path) = self.workflow.take() {
            let action = workflow::action(&path, self.action.as_deref(), self.action_variant);
            self.spec.win_over(action.map_err(bad_input)?);
        }
        Ok(())
    }

    /// For a command that renews by itself. Call it after [`load`](Self::load).
    pub fn lease_if_preemptible(&mut self, ttl: Duration) {
        self.spec.ttl = self.spec.ttl.or(self.spec.preemptible.then_some(ttl));
    }

    /// What a booking is to hold. A file's other terms are left out, so that one file serves a booking and its requests.
    pub fn into_booked(mut self) -> anyhow::Result<Request> {
        let given = self.spec.take_terms();
        if let Some((field, _)) = NOT_OF_BOOKINGS.iter().zip(given).find(|(_, is_given)| *is_given) {
            let flag = self.spec.name(field);
            return Err(bad_input(format_args!(
                "{flag} is for the requests that use a booking; --for gives its length"
            )));
        }
        self.load()?;
        self.spec.take_terms();
        self.into_request()
    }

    /// For a job, whose node keeps the lease that a preemptible one needs.
    pub fn into_job_request(mut self) -> anyhow::Result<Request> {
        self.load()?;
        if self.spec.user.is_some() {
            let flag = self.spec.name("user");
            return Err(bad_input(format_args!(
                "a job runs as the Unix user that your credential proves; drop {flag}"
            )));
        }
        let has_ttl = self.spec.ttl.is_some();
        self.lease_if_preemptible(Duration::from_secs(1));
        let mut request = self.into_request()?;
        request.as_pb_mut().ttl_ms.take_if(|_| !has_ttl);
        Ok(request)
    }

    pub fn into_request(mut self) -> anyhow::Result<Request> {
        self.load()?;
        self.spec.user.get_or_insert_with(|| allotment_client::LOGIN.clone());
        self.spec.checked_request()
    }
}

/// A file with the keys of one of a request file's `parts`.
pub fn part_from(path: &Path) -> anyhow::Result<Request> {
    file::part(path).map_err(bad_input)?.checked_request()
}

#[cfg(test)]
mod tests {
    use allotment_client::Job;
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        args: RequestArgs,
    }

    fn parse(line: &str) -> anyhow::Result<Request> {
        Line::try_parse_from(format!("request --user u {line}").split_whitespace())?.args.into_request()
    }

    #[test]
    fn flags_become_the_request_that_they_describe() {
        let base = || Request::new().user("u");
        for (line, request) in [
            ("", base()),
            ("--gpus 0", base()),
            ("--wait=no", base()),
            ("--wait", base().wait(None)),
            ("--wait=2m --wait-for-nodes", base().wait(Duration::from_secs(120)).wait_for_nodes()),
            ("--preemptible --ttl 9s", base().preemptible(true).ttl(Duration::from_secs(9))),
            ("--cpus 500m-8 --memory 1G", base().cpu_millis_range(500, 8000).memory_bytes(1 << 30)),
            ("--gpus 0.25 --priority -3", base().gpu_millis(250).priority(-3)),
            ("--gpus 2 --gpu-model a,b", base().gpus(2).gpu_model("a").gpu_model("b")),
            ("--processes 4 --cpus 0.5", base().job(Job::new().processes(4)).cpu_millis(500)),
            ("--cpus 4 --memory-per-cpu 1G", base().cpus(4).job(Job::new().memory_per_cpu_mb(1024))),
            (
                "--gpus-per-process 2 --memory-per-gpu 1.5M",
                base().job(Job::new().gpus_per_process(2).memory_per_gpu_mb(2)),
            ),
            ("--pool p=2 --resource r=3 --tag k=a=b", base().pool("p", 2).resource("r", 3).tag("k", "a=b")),
        ] {
            assert_eq!(parse(line).unwrap(), request, "{line}");
        }
    }

    #[test]
    fn contradictions_and_bad_values_are_refused_with_the_cause() {
        for (line, cause) in [
            ("--cpus -1", "negative"),
            ("--memory -1G", "negative"),
            ("--ttl -5s", "negative"),
            ("--cpus 8-2", "from the least"),
            ("--gpus 1.5", "one card"),
            ("--gpus 1 --gpu-shares 1", "cannot be used with"),
            ("--gpus 0 --gpu-memory 1G", "contradicts"),
            ("--gpus 0.5 --gpu-memory 1G", "drop one"),
            ("--gpu-model a", "--gpus 1"),
            ("--min-performance NaN", "expected a number"),
            ("--walltime 0", "longer than zero"),
            ("--pool p=1 --pool p=2", "more than once"),
            ("--processes 0", "at least 1"),
            ("--spread", "--spread needs --processes"),
            (
                "--processes 2 --spread --processes-per-node 1",
                "--spread does not go with --processes-per-node",
            ),
            ("--cpus 2 --threads-per-process 2", "--cpus does not go with --threads-per-process"),
            ("--processes 2 --cpus 1-2", "invalid --cpus"),
            ("--processes 2 --gpus 0.5", "invalid --gpus"),
            ("--directories 2", "--workflow"),
            ("--rule Idle", "IdleAllocation"),
            ("--rule OverUse:window=3", "patience"),
            ("--rule OverUse --rule overuse", "invalid --rule"),
            ("--key=", "empty"),
            ("--wait=0", "longer than zero"),
            ("--wait=no --wait-for-nodes", "--wait does not go with --wait-for-nodes"),
            ("--preemptible", "add --ttl"),
            ("--memory 7E", "invalid --memory"),
            ("--pool p=0", "invalid --pool"),
        ] {
            let message = parse(line).unwrap_err().to_string();
            assert!(message.contains(cause), "{line} gave {message}");
        }
    }
}
