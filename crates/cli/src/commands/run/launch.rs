//! Gets a grant or joins one, and runs the command in it. Whatever interrupts that leaves nothing granted.

use std::{ffi::OsString, io::Write, pin::pin, process::ExitCode, time::Duration};

use allotment_api::pb;
use allotment_client::{Answer, Client, Error as ClientError, Request};
use allotment_resources::text::printable;
use allotment_supervisor::{Exit, Grant, Machine, Mark, Moment, Work, Wrapper};
use anyhow::Context;
use tempfile::TempPath;

use super::{
    container::{self, Runtime},
    place::{self, Here},
    share::{self, Share},
    summary::Summary,
};
use crate::{connect::ClientArgs, exit, grant, human, json::Json, output, waiting};

/// The lease where no agent answers for the command, or it is preemptible.
pub const LEASE: Duration = Duration::from_secs(60);
/// Makes a keyed request this run's alone, so that two runs never get one grant.
const RUN_TAG: &str = "allot.run";

/// Why no command runs.
pub enum Halt {
    Signalled(Exit),
    Answered(ExitCode),
    Failed(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Halt {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// How a request is to be made.
pub struct Wish {
    pub nodes: Vec<String>,
    pub any_node: bool,
    pub dry_run: bool,
    pub json: bool,
}

pub struct Launch {
    pub wrapper: Wrapper,
    pub client: Client,
    pub connection: ClientArgs,
    pub machine: Machine,
    pub runtime: Option<Runtime>,
    /// Random.
    pub name: String,
    pub command: Vec<OsString>,
    pub summary: Summary,
}

impl Launch {
    async fn run(&self, work: Work, grant: Grant) -> Result<Exit, Halt> {
        let exit = self.wrapper.run(work, grant.clone()).await?;
        // A signal cuts only the summary short, and the status stays the command's.
        let _ = self.wrapper.unless_signalled(self.summary.print(&self.client, &grant)).await;
        Ok(exit)
    }

    pub async fn join(&self, id: &str, node: Option<&str>, part: Option<u16>) -> Result<Exit, Halt> {
        let found = self.interruptible(self.client.allocation(id)).await??;
        let allocation = found.allocation.context("the broker's answer has no allocation")?;
        let share = Share::find(&allocation, &self.client, &self.machine, node, part);
        let share = self.interruptible(share).await??;
        let mut grant = Grant::joined(self.client.clone(), allocation.clone());
        self.interruptible(grant.confirm(Moment::now())).await???;
        let (mut work, _hostfile) = self.work(&allocation.id, &share)?;
        work.containers = self.runtime.as_ref().map(Runtime::containers_of_run);
        self.run(work, grant).await
    }

    pub async fn own(&self, mut request: Request, wish: &Wish) -> Result<Exit, Halt> {
        let here = self.interruptible(Here::find(&self.client, &self.machine)).await??;
        let anywhere = wish.any_node || place::is_for_pools_alone(request.as_pb());
        let pinned = if anywhere { None } else { Some(here.own_node(&wish.nodes)?) };
        if let Some(node) = &pinned {
            place::pin(request.as_pb_mut(), node);
            if self.interruptible(here.is_elsewhere(&self.client, node)).await? {
                let node = printable(node);
                output::note(format_args!(
                    "allot: the node {node} is another machine, and the command runs on this one"
                ));
            }
        }
        let mark = self.hold(request.as_pb_mut(), here.answerer(pinned.as_deref()));

        let sent = Moment::now();
        let allocation = self.ask(&request, wish, pinned.as_deref()).await?;
        if allocation.borrowed {
            output::note(format_args!(
                "allot: {} is borrowed beyond the tenant's quota, and may be preempted",
                printable(&allocation.id)
            ));
        }
        let placed = |name: &str| allocation.placements.iter().any(|placement| placement.node == name);
        let node = pinned.as_deref().or_else(|| here.any(placed));
        let share = Share::of_node(&allocation, node);
        let mut grant = Grant::owned(self.client.clone(), allocation.clone(), sent, node);
        let prepared = async {
            self.interruptible(grant.confirm(sent)).await???;
            Ok(self.work(&allocation.id, &share)?)
        };
        match prepared.await {
            Ok((work, _hostfile)) => self.run(Work { mark, ..work }, grant).await,
            Err(halt) => {
                self.wrapper.add_back(&grant).await;
                Err(halt)
            }
        }
    }

    /// Has the agent of `node` answer for the request, or else gives it a lease. The mark is on this
    /// process before the agent can hear of it.
    fn hold(&self, request: &mut pb::ResourceRequest, node: Option<&str>) -> Option<Mark> {
        if !request.key.is_empty() {
            request.tags.insert(RUN_TAG.to_owned(), self.name.clone());
        }
        let held =
            node.filter(|_| request.ttl_ms.is_none()).and_then(|node| Some((node, Mark::take().ok()?)));
        let Some((node, mark)) = held else {
            request.ttl_ms.get_or_insert(LEASE.as_millis() as i64);
            return None;
        };
        let runtime = self.runtime.as_ref().map(|runtime| pb::ContainerRuntime::from(runtime.kind));
        request.holder = Some(pb::Holder {
            node: node.to_owned(),
            boot_id: self.machine.boot_id.clone(),
            pid_namespace: self.machine.pid_namespace,
            mark: mark.0,
            container_runtime: runtime.unwrap_or_default().into(),
        });
        Some(mark)
    }

    /// A signal leaves nothing granted or waiting.
    async fn answer(&self, request: &Request, dry_run: bool) -> Result<Result<Answer, ClientError>, Halt> {
        if dry_run {
            return self.interruptible(self.client.dry_run(request)).await;
        }
        if request.waits().is_some() {
            let mut ticket = self.client.submit(request)?;
            return match self.interruptible(waiting::announce(&mut ticket)).await {
                Ok(()) => Ok(ticket.answer().await),
                Err(halt) => {
                    waiting::cancel(ticket).await;
                    Err(halt)
                }
            };
        }
        let (sent, mut asking) = (Moment::now(), pin!(self.client.request(request)));
        let answer = self.interruptible(&mut asking).await;
        if answer.is_err()
            && let Ok(Ok(Answer::Granted(grant))) = tokio::time::timeout(waiting::LAST_CHANCE, asking).await
        {
            self.wrapper.add_back(&Grant::owned(self.client.clone(), grant.allocation, sent, None)).await;
        }
        answer
    }

    async fn ask(
        &self,
        request: &Request,
        wish: &Wish,
        pinned: Option<&str>,
    ) -> Result<pb::Allocation, Halt> {
        let is_gang = request.as_pb().job.is_some() || !request.as_pb().parts.is_empty();
        let answer = match self.answer(request, wish.dry_run).await? {
            Err(ClientError::KeyConflict(_)) => {
                return Err(anyhow::anyhow!(
                    "that --key has been used, and a key admits one run; give a new one"
                )
                .into());
            }
            answer => answer?,
        };
        match answer {
            Answer::Granted(grant) if wish.dry_run => {
                let (amounts, nodes) = (human::total(&grant.allocation), human::nodes_of(&grant.allocation));
                let what = human::with_aside(
                    "It would be granted",
                    &human::join(" on ", [human::amounts(&amounts), nodes]),
                );
                say(
                    wish,
                    &printable(&what),
                    serde_json::json!({ "allocation": Json(&grant.allocation), "repeated": grant.repeated, "dry_run": true }),
                )?;
                Err(Halt::Answered(ExitCode::SUCCESS))
            }
            Answer::Granted(grant) => Ok(grant.allocation),
            Answer::Rejected(rejection) => {
                let json = serde_json::json!({ "rejection": Json(&rejection), "dry_run": wish.dry_run });
                say(wish, &grant::rejected(&rejection), json)?;
                if !wish.json {
                    waiting::advise(&rejection, request);
                }
                if let Some(node) = pinned.filter(|_| is_gang && !wish.json) {
                    output::note(format_args!(
                        "The job must fit this machine's node, {}. If the command starts its own remote work, \
                         as mpirun does, give --any-node.",
                        printable(node)
                    ));
                }
                Err(Halt::Answered(exit::of_rejection(&rejection)))
            }
            other => Err(anyhow::anyhow!("unexpected answer from the broker: {other:?}").into()),
        }
    }

    /// The work, with no mark, and its hostfile, which goes when it is dropped.
    fn work(&self, id: &str, share: &Share) -> anyhow::Result<(Work, Option<TempPath>)> {
        let write = |text: String| {
            let mut file = tempfile::NamedTempFile::with_prefix("allot-hostfile-")?;
            file.write_all(text.as_bytes()).map(|()| file.into_temp_path())
        };
        let hostfile = share.hostfile()?.map(write).transpose();
        let hostfile = hostfile.context("cannot write the hostfile (TMPDIR names its directory)")?;
        let mut variables = share.variables(self.client.brokers(), hostfile.as_deref())?;
        let mut command = self.command.clone();
        let inserted = self.runtime.as_ref().map(|runtime| {
            let arguments = runtime.arguments(id, share, &variables);
            if let Some(at) = runtime.insert_at {
                command.splice(at..at, arguments.iter().map(OsString::from));
            }
            arguments.join(" ")
        });
        variables.push((container::ARGUMENTS_VARIABLE.to_owned(), inserted));
        let work = Work {
            program: command.remove(0),
            arguments: command,
            variables: share::changes(variables, &self.connection),
            containers: self.runtime.as_ref().map(|runtime| runtime.containers_of_allocation(id)),
            mark: None,
            temporary: hostfile.as_deref().map(Into::into),
        };
        Ok((work, hostfile))
    }

    async fn interruptible<T>(&self, work: impl Future<Output = T>) -> Result<T, Halt> {
        self.wrapper.unless_signalled(work).await.map_err(Halt::Signalled)
    }
}

/// Standard output is the command's, unless none is to run.
fn say(wish: &Wish, text: &str, json: serde_json::Value) -> anyhow::Result<()> {
    let said = if wish.json { json.to_string() } else { text.to_owned() };
    if wish.dry_run {
        return output::even_if_closed(output::print_line(said));
    }
    output::note(said);
    Ok(())
}
