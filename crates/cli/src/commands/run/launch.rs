//! Gets a grant or joins one, and runs the command in it. Whatever interrupts that leaves nothing granted.

use std::{cell::OnceCell, ffi::OsString, io::Write, process::ExitCode, time::Duration};

use allotment_api::pb;
use allotment_client::{Answer, Client, Request};
use allotment_supervisor::{
    Exit, Grant, Machine, Mark, Moment, Share, Warning, Work, Wrapper,
    confinement::{OpenOptions, Opened, Run},
    variables::{SCOPE_VARIABLE, text_of},
};
use anyhow::Context;
use prost::Message;
use tempfile::TempPath;

use super::{
    ask::Granted,
    confine,
    container::{self, Runtime},
    nested::{Claim, Inner, Scope},
    place::{self, Here},
    summary::Summary,
    variables,
};
use crate::{
    args::{connect::ClientArgs, flags},
    exit::bad_input,
    print::output,
};

/// How often a run that waits for others inside the same run looks at the outer share, and asks the broker.
const CLAIM_EVERY: Duration = Duration::from_millis(100);
const ASK_EVERY: Duration = Duration::from_secs(2);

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
    pub stop_leftovers: bool,
    pub pin: bool,
    /// It is not to run unconfined.
    pub insists: bool,
    pub warning: Option<Warning>,
    pub mark: OnceCell<Option<Mark>>,
}

impl Launch {
    /// Puts one on this process at the first call. There is none under a hard limit on file locks.
    pub fn mark(&self) -> Option<Mark> {
        *self.mark.get_or_init(|| Mark::take(&self.machine).ok())
    }

    pub async fn join(&self, id: &str, node: Option<&str>, part: Option<u16>) -> Result<Exit, Halt> {
        let found = self.interruptible(self.client.allocation(id)).await??;
        let allocation = found.allocation.context("the broker's answer has no allocation")?;
        let share = place::find_share(&allocation, &self.client, &self.machine, node, part);
        let share = self.interruptible(share).await??;
        let scope = Scope::new(share.clone(), Some(&share), None, &self.client);
        let here = self.interruptible(Here::find(&self.client, &self.machine)).await??;
        let grant = Grant::joined(self.client.clone(), allocation, None);
        self.run(&scope, &here, Some(&share), grant, Moment::now(), None).await
    }

    pub async fn own(&self, mut request: Request, wish: &Wish) -> Result<Exit, Halt> {
        let here = self.interruptible(Here::find(&self.client, &self.machine)).await??;
        let enclosing = self.interruptible(Scope::enclosing(&self.client)).await?;
        let outer_node = enclosing.as_ref().and_then(|(outer, _)| outer.share.node());
        let pinned = match outer_node.filter(|_| wish.nodes.is_empty()) {
            _ if wish.any_node || place::is_for_pools_alone(request.as_pb()) => None,
            Some(node) => Some(node.to_owned()),
            None => Some(here.own_node(&wish.nodes)?),
        };
        let (pinned, given) = (pinned.as_deref(), request.as_pb());
        let has_conditions = given.selector != flags::combined_selector(Vec::new(), &wish.nodes)
            || !given.image.is_empty()
            || given.min_performance > 0.0;
        if self.pin {
            confine::ask_for_cores(request.as_pb_mut(), pinned.and_then(|name| here.node(name)));
        }
        if let Some(node) = pinned {
            place::pin(request.as_pb_mut(), node);
            if pinned != outer_node && self.interruptible(here.is_elsewhere(&self.client, node)).await? {
                output::tell(&format!(
                    "the node {node} is another machine, and the command runs on this one"
                ));
            }
        }
        let agent = here.answerer(pinned.or(wish.nodes.first().map(String::as_str)));
        let rejected = async |rejection| Err(self.rejected(&rejection, &request, wish).await);
        let Some(enclosing) = enclosing else {
            let granted = match self.ask(&request, wish, agent).await? {
                Ok(granted) => granted,
                Err(rejection) => return rejected(rejection).await,
            };
            let (share, grant) = self.accept(&granted, &here, pinned);
            let scope = Scope::new(share.clone(), Some(&share), None, &self.client);
            return self.run(&scope, &here, Some(&share), grant, granted.1, None).await;
        };

        // The outer run's node may have room, and not be of the kind that this run is for.
        if has_conditions
            && let Answer::Rejected(rejection) = self.interruptible(self.client.dry_run(&request)).await??
            && rejection.kind() == pb::RejectionKind::Never
        {
            return rejected(rejection).await;
        }
        let inner =
            self.interruptible(Inner::new(enclosing, request.clone(), pinned, &self.client)).await??;
        let (claim, granted) = match self.ask_inside(&inner, &request, wish, agent).await? {
            Ok(granted) => granted,
            Err(rejection) => return rejected(rejection).await,
        };
        let outer = &inner.outer.share.allocation;
        let (added, grant, sent) = match granted {
            Some(granted) => {
                let (added, grant) = self.accept(&granted, &here, pinned);
                (Some(added), grant, granted.1)
            }
            None if wish.dry_run => {
                return Err(wish.would(&format!("It would share {}", outer.id), outer, false));
            }
            None => (None, Grant::joined(self.client.clone(), outer.clone(), inner.walltime), Moment::now()),
        };
        let share = inner.share(&claim, added.as_ref());
        let scope = Scope::new(share, added.as_ref(), Some(&inner.outer), &self.client);
        self.run(&scope, &here, added.as_ref(), grant, sent, Some(&claim)).await
    }

    /// A run that lacks what others inside the same run use does not stand in the queue. It would keep its place
    /// there for resources that only its own parent can free.
    async fn ask_inside(
        &self,
        inner: &Inner,
        request: &Request,
        wish: &Wish,
        agent: Option<&pb::Node>,
    ) -> Result<Result<(Claim, Option<Granted>), pb::Rejection>, Halt> {
        let wait = request.waits().filter(|_| !wish.dry_run);
        let timeout =
            wait.and_then(|wait| wait.timeout_ms).map(|ms| Duration::from_millis(ms.unsigned_abs()));
        let (give_up, mut next_ask) = (timeout.map(|timeout| Moment::now() + timeout), None::<Moment>);
        let why = format!("other runs inside {} use what it needs", inner.outer.share.allocation.id);
        loop {
            let (claim, rest) = inner.claim()?;
            let Some(rest) = rest else { return Ok(Ok((claim, None))) };
            if !claim.is_contended {
                if let Some(rejection) = self.interruptible(inner.deadlock(&rest, &self.client)).await? {
                    return Ok(Err(rejection));
                }
                let rest = self.interruptible(inner.able_to_pass(rest, &self.client)).await?;
                return Ok(self.ask(&rest, wish, agent).await?.map(|granted| (claim, Some(granted))));
            }
            if next_ask.is_none_or(Moment::has_passed) {
                let mut at_once = Request::new();
                at_once.as_pb_mut().clone_from(rest.as_pb());
                if let Ok(granted) = self.ask(&at_once, wish, agent).await? {
                    return Ok(Ok((claim, Some(granted))));
                }
                if next_ask.replace(Moment::now() + ASK_EVERY).is_none() && wait.is_some() {
                    output::tell(&format!("waiting: {why}"));
                }
            }
            drop(claim);
            let timed_out = give_up.is_some_and(Moment::has_passed);
            if wait.is_none() || timed_out {
                let (kind, message) =
                    (pb::RejectionKind::NotNow.into(), format!("{why}, and no more is free"));
                return Ok(Err(pb::Rejection { kind, message, timed_out, ..Default::default() }));
            }
            self.interruptible(tokio::time::sleep(CLAIM_EVERY)).await?;
        }
    }

    fn accept(
        &self,
        Granted(allocation, sent): &Granted,
        here: &Here,
        pinned: Option<&str>,
    ) -> (Share, Grant) {
        if allocation.borrowed {
            let id = &allocation.id;
            output::tell(&format!("{id} is borrowed beyond the tenant's quota, and may be preempted"));
        }
        let placed = |name: &str| allocation.placements.iter().any(|placement| placement.node == name);
        let node = pinned.or_else(|| here.any(placed));
        (Share::of_node(allocation, node), Grant::owned(self.client.clone(), allocation.clone(), *sent))
    }

    /// `grant` was asked for at `sent`, and `share` is this machine's part of it. An inner run may have none.
    async fn run(
        &self,
        scope: &Scope,
        here: &Here,
        share: Option<&Share>,
        mut grant: Grant,
        sent: Moment,
        claim: Option<&Claim>,
    ) -> Result<Exit, Halt> {
        let prepared = async {
            let (node, is_inner) = (share.and_then(Share::node), claim.is_some());
            let (confinement, cgroup) = if is_inner && node.is_none() {
                let cgroup = self.interruptible(confine::look(here, scope.share.node())).await?;
                if self.pin && !cgroup.as_ref().is_some_and(|it| it.is_pinned) {
                    return Err(
                        bad_input("a run inside a run has the outer one's CPUs; give --pin to that").into()
                    );
                }
                (None, cgroup)
            } else {
                let run = Run { allocation: grant.allocation().id.clone(), name: self.name.clone() };
                let has_containers =
                    self.runtime.as_ref().is_some_and(|it| it.kind == container::Kind::Podman);
                let wishes = OpenOptions { pin: self.pin, is_inner, has_containers };
                let opening = confine::open(&self.client, here, node, run, wishes, self.insists);
                self.interruptible(opening).await??.unzip()
            };
            let unconfined = Opened::default();
            let indexes = variables::cuda_indexes(
                &scope.share,
                cgroup.as_ref().unwrap_or(&unconfined),
                &self.client,
                &self.machine,
            );
            let indexes = self.interruptible(indexes).await?;
            let is_owner = grant.is_owned() && grant.allocation().id == scope.share.allocation.id;
            let (work, files) = self.work(scope, cgroup, indexes, is_owner)?;
            self.interruptible(grant.confirm(sent)).await???;
            Ok((Work { locks: claim.map(Claim::for_keeper).transpose()?, confinement, ..work }, files))
        };
        let (work, _files) = match prepared.await {
            Ok(prepared) => prepared,
            Err(halt) => {
                self.wrapper.release(&grant).await;
                return Err(halt);
            }
        };
        let exit = self.wrapper.run(work, grant.clone()).await?;
        // A signal cuts only the summary short, and the status stays the command's.
        let _ = self.wrapper.unless_signalled(self.summary.print(&self.client, &grant)).await;
        Ok(exit)
    }

    /// With its files, which go when they are dropped.
    fn work(
        &self,
        scope: &Scope,
        cgroup: Option<Opened>,
        indexes: Option<Vec<i32>>,
        is_owner: bool,
    ) -> anyhow::Result<(Work, Vec<TempPath>)> {
        let (share, is_confined) = (&scope.share, cgroup.is_some());
        let hostfile = share.hostfile()?.map(|text| temporary("hostfile", text.as_bytes())).transpose()?;
        let scope_file = temporary("run", &scope.encode_to_vec())?;
        let mut variables =
            variables::of(share, &cgroup.unwrap_or_default(), indexes, &self.client, hostfile.as_deref())?;
        // A run with no grant of its own stays part of the work that it is in, for that one's agent to find.
        let inherited = Mark::of_work(std::process::id().cast_signed());
        let mark = if inherited.is_some() { None } else { self.mark() };
        let mut command = self.command.clone();
        let inserted = self.runtime.as_ref().map(|runtime| {
            let arguments = runtime.arguments(share, &variables, mark.or(inherited), is_confined);
            if let Some(at) = runtime.insert_at {
                command.splice(at..at, arguments.iter().map(OsString::from));
            }
            arguments.join(" ")
        });
        variables.push((container::ARGUMENTS_VARIABLE.to_owned(), inserted));
        variables.push((SCOPE_VARIABLE.to_owned(), Some(text_of(&scope_file)?.to_owned())));
        let containers = self.runtime.as_ref().map(|runtime| {
            if is_owner {
                runtime.containers_of_allocation(&share.allocation.id)
            } else {
                runtime.containers_of_run()
            }
        });
        let files: Vec<_> = hostfile.into_iter().chain([scope_file]).collect();
        let work = Work {
            program: command.remove(0),
            arguments: command,
            variables: variables::changes(variables, &self.connection),
            containers,
            mark,
            stop_leftovers: self.stop_leftovers,
            temporary: files.iter().map(|file| file.to_path_buf()).collect(),
            locks: None,
            confinement: None,
            warning: self.warning,
        };
        Ok((work, files))
    }

    pub async fn interruptible<T>(&self, work: impl Future<Output = T>) -> Result<T, Halt> {
        self.wrapper.unless_signalled(work).await.map_err(Halt::Signalled)
    }
}

fn temporary(kind: &str, content: &[u8]) -> anyhow::Result<TempPath> {
    let write = || {
        let mut file = tempfile::NamedTempFile::with_prefix(format!("allot-{kind}-"))?;
        file.write_all(content).map(|()| file.into_temp_path())
    };
    write().context("cannot write a temporary file (TMPDIR names its directory)")
}
