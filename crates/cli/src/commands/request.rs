//! `allot request`: ask for resources, and show the grant or the rejection.

use std::process::ExitCode;

use allotment_client::{Answer, Brokers, Error, Grant, pb};
use allotment_resources::text::printable;
use anyhow::Context;
use serde::Serialize;

use crate::{
    connect::ClientArgs, exit, grant, hint, human, json::Json, output, request_args::RequestArgs, signals,
    table, waiting,
};

const EXAMPLES: &str = "\
Without --ttl or --walltime, a grant holds until `allot release`.

Examples:
  allot request --cpus 4 --memory 16G --walltime 2h
  allot request --cpus 2-8 --select 'zone=a and not spot' --tag job=build-17
  allot request --gpus 2 --gpu-model A100,H100 --ttl 60s --key train-17 --json
  allot request --processes 16 --threads-per-process 4 --memory-per-cpu 2G --within rack
  allot request --file job.toml --walltime 4h
  allot request --workflow workflow.toml --action simulate --directories 8
  allot request --pool matlab=1               # a licence, and no node
  allot request --gpus 8 --walltime 4h --wait=30m
  allot request --gpus 0.25 --dry-run         # would it fit?

Exit status: 0 granted, 1 failure, 2 bad input, 3 rejected for now or timed out, 4 rejected for good.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Give the answer, and take nothing
    #[arg(long)]
    dry_run: bool,

    /// Print only the allocation's id
    #[arg(long, short, conflicts_with_all = ["json", "dry_run"])]
    quiet: bool,

    #[command(flatten)]
    request: RequestArgs,

    #[command(flatten)]
    connection: ClientArgs,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Printed<'a> {
    Granted { allocation: Json<'a, pb::Allocation>, repeated: bool, dry_run: bool },
    Rejected { rejection: Json<'a, pb::Rejection>, dry_run: bool },
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args { dry_run, quiet, request, connection } = args;
    let request = request.into_request()?;
    let client = connection.client();
    let answer = if dry_run {
        client.dry_run(&request).await
    } else if request.waits().is_some() {
        let interruption = signals::interruption()?;
        let mut ticket = client.submit(&request)?;
        tokio::select! {
            biased;
            code = interruption => {
                waiting::cancel(ticket).await;
                return Ok(code);
            }
            () = waiting::announce(&mut ticket) => ticket.answer().await,
        }
    } else {
        client.request(&request).await
    };
    match answer {
        Ok(Answer::Granted(grant)) => {
            let Grant { allocation, repeated, .. } = &grant;
            if let Some(stop) = grant.must_stop() {
                let id = printable(&allocation.id);
                anyhow::bail!("the key belongs to {id}, and {stop}; release it, and ask with another key");
            }
            let printed = if connection.json {
                output::print_json(&Printed::Granted {
                    allocation: Json(allocation),
                    repeated: *repeated,
                    dry_run,
                })
            } else if quiet {
                output::print_line(printable(&allocation.id))
            } else {
                output::print_line(describe(&grant, dry_run, &connection.brokers))
            };
            if dry_run { printed } else { printed.context(format!("{} is granted", allocation.id)) }?;
            Ok(ExitCode::SUCCESS)
        }
        Ok(Answer::Rejected(rejection)) => {
            if connection.json {
                let printed = Printed::Rejected { rejection: Json(&rejection), dry_run };
                output::even_if_closed(output::print_json(&printed))?;
            } else if quiet {
                output::note(grant::rejected(&rejection));
            } else {
                output::even_if_closed(output::print_line(grant::rejected(&rejection)))?;
            }
            if !connection.json {
                waiting::advise(&rejection, &request);
            }
            Ok(exit::of_rejection(&rejection))
        }
        Ok(other) => anyhow::bail!("unexpected answer from the broker: {other:?}"),
        Err(error @ Error::Unreachable { outcome_unknown: true, .. }) if !dry_run => {
            Err(error).context("the request may or may not be granted (`allot allocations` will tell)")
        }
        Err(error) => Err(error.into()),
    }
}

fn describe(grant: &Grant, dry_run: bool, brokers: &Brokers) -> String {
    let allocation = &grant.allocation;
    let (id, details) = (printable(&allocation.id), grant::details(allocation));
    if dry_run && !grant.repeated {
        return format!("It would be granted (dry run: nothing is taken)\n{details}");
    }
    let earlier = human::when(grant.repeated, " (earlier, under the same key)");
    let next = |verb| hint::command(&format!("{verb} {}", hint::quoted(&allocation.id)), brokers);
    let renewable = allocation.ttl_ms.is_some() && !allocation.revoked;
    let steps = table::fields(&[
        ("Renew it with:", human::when(renewable, &next("renew"))),
        ("Add it back with:", next("release")),
    ]);
    format!("Granted {id}{earlier}\n{details}\n{steps}")
}
