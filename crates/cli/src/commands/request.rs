//! `allot request`: ask for resources, and show the grant or the rejection.
//!
//! A grant may have no lease, so however the command ends, it has printed the id or released the grant.

use std::{pin::pin, process::ExitCode};

use allotment_client::{Answer, Brokers, Client, Error, Grant, pb};
use allotment_resources::text::printable;
use anyhow::{Context, anyhow};
use serde::Serialize;

use crate::{
    args::{connect::ClientArgs, request_args::RequestArgs},
    exit,
    print::{grant, hint, human, json::Json, output, table, waiting},
    process::signals,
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

Exit status: 0 granted, 1 failure, 2 bad input, 3 rejected for now or timed out, 4 rejected for good,
128 plus its number after a signal. A grant whose id could not be printed is released.";

const UNKNOWN: &str = "the request may or may not be granted (`allot allocations` will tell)";
const ENDLESS: &str = "only when released: it has no lease (--ttl) or --walltime";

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
    anyhow::ensure!(
        dry_run || !output::was_closed(),
        "standard output is closed, so the grant's id would be lost"
    );
    let mut signal = pin!(signals::interruption_or_hangup()?);
    let answer = if dry_run {
        tokio::select! {
            code = &mut signal => return Ok(code),
            answer = client.dry_run(&request) => answer,
        }
    } else if request.waits().is_some() {
        let mut ticket = client.submit(&request)?;
        tokio::select! {
            biased;
            code = &mut signal => {
                waiting::note_cancelled(see_through(ticket.cancel()).await);
                return Ok(code);
            }
            () = waiting::announce(&mut ticket, &client, &request) => ticket.answer().await,
        }
    } else {
        let mut asking = pin!(client.request(&request));
        tokio::select! {
            biased;
            code = &mut signal => {
                match see_through(asking).await {
                    Some(Ok(Answer::Granted(grant))) => output::tell(&release(&client, &grant).await),
                    None | Some(Err(Error::Unreachable { outcome_unknown: true, .. })) => {
                        output::tell(UNKNOWN);
                    }
                    Some(_) => {}
                }
                return Ok(code);
            }
            answer = &mut asking => answer,
        }
    };
    match answer {
        Ok(Answer::Granted(grant)) => {
            let Grant { allocation, repeated, .. } = &grant;
            let id = printable(&allocation.id);
            if let Some(stop) = grant.must_stop() {
                anyhow::bail!("the key belongs to {id}, and {stop}; release it, and ask with another key");
            }
            let text = if connection.json {
                let allocation = Json(allocation);
                serde_json::to_string(&Printed::Granted { allocation, repeated: *repeated, dry_run })?
            } else if quiet {
                id.to_string()
            } else {
                describe(&grant, dry_run, &connection.brokers)
            };
            // On a thread, since a pipe that is full blocks the write.
            let printing = tokio::task::spawn_blocking(|| output::print_line(text));
            tokio::select! {
                biased;
                printed = printing => match printed? {
                    // Anew, since a closed pipe would otherwise pass for success.
                    Err(error) if !dry_run => return Err(anyhow!("{error:#}; {}", release(&client, &grant).await)),
                    printed => printed?,
                },
                code = &mut signal => {
                    if !dry_run {
                        output::tell(&release(&client, &grant).await);
                    }
                    return Ok(code);
                }
            }
            if (quiet || connection.json) && !dry_run && is_endless(allocation) {
                output::tell(&format!("{id} ends {ENDLESS}"));
            }
            Ok(ExitCode::SUCCESS)
        }
        Ok(Answer::Rejected(rejection)) => {
            if quiet && !connection.json {
                output::note(grant::rejected(&rejection));
            } else {
                let json = Printed::Rejected { rejection: Json(&rejection), dry_run };
                output::even_if_closed(connection.print(&json, grant::rejected(&rejection)))?;
            }
            if !connection.json {
                tokio::select! {
                    code = signal => return Ok(code),
                    () = waiting::advise(&rejection, &client, &request) => {}
                }
            }
            Ok(exit::of_rejection(&rejection))
        }
        Ok(other) => anyhow::bail!("unexpected answer from the broker: {other:?}"),
        Err(error @ Error::Unreachable { outcome_unknown: true, .. }) if !dry_run => {
            Err(error).context(UNKNOWN)
        }
        Err(error) => Err(error.into()),
    }
}

/// Finishes a call on which a grant may depend. Signals often come in pairs, so only a later one cuts it short.
async fn see_through<T>(call: impl Future<Output = T>) -> Option<T> {
    let mut call = pin!(call);
    if let Ok(done) = tokio::time::timeout(waiting::LAST_CHANCE, &mut call).await {
        return Some(done);
    }
    let again = signals::interruption().ok()?;
    output::tell("waiting for the broker, so as to leave nothing granted; interrupt again to give up");
    tokio::select! {
        done = call => Some(done),
        _ = again => None,
    }
}

/// For a grant that nobody has been told of. It says what became of it.
async fn release(client: &Client, Grant { allocation, repeated, .. }: &Grant) -> String {
    let id = &allocation.id;
    if *repeated {
        return format!("the key belongs to {id}, which stands");
    }
    match see_through(client.release(id)).await {
        Some(Ok(_)) => format!("{id} was granted, and is released"),
        _ => {
            let release = hint::command(&format!("release {}", hint::quoted(id)), client.brokers());
            format!("{id} is granted, and could not be released; do that with: {release}")
        }
    }
}

fn is_endless(allocation: &pb::Allocation) -> bool {
    allocation.ttl_ms.is_none() && allocation.walltime_ms.is_none()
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
        ("Release it with:", next("release")),
    ]);
    let endless = human::when(is_endless(allocation), &format!("It ends {ENDLESS}.\n"));
    format!("Granted {id}{earlier}\n{details}\n{endless}{steps}")
}
