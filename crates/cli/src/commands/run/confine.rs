//! Has a node's agent prepare an allocation's cgroup for a command.

use std::{io, path::PathBuf};

use allotment_api::{check, pb};
use allotment_client::Client;
use allotment_resources::text::printable;
use allotment_supervisor::{
    Moment,
    confinement::{
        Call, Confinement, Enforced, LABEL_PREFIX, OpenOptions, Opened, PATIENCE, PAUSE, Reply, Run,
        SOCKET_LABEL,
    },
};
use anyhow::{anyhow, bail};
use rustix::process::geteuid;

use super::place::Here;
use crate::{args::flags, print::output};

/// Whether it asks for a node that confines, and so is not to run unconfined.
pub fn insists(request: &pb::ResourceRequest) -> bool {
    request.selector.contains(LABEL_PREFIX) || request.parts.iter().any(insists)
}

/// Keeps a request to nodes that can pin, and rounds its CPUs up to whole cores of `node`, which it then pays for.
pub fn ask_for_cores(request: &mut pb::ResourceRequest, node: Option<&pb::Node>) {
    fn only_where_pinned(request: &mut pb::ResourceRequest) {
        request.parts.iter_mut().for_each(only_where_pinned);
        if request.parts.is_empty() {
            let given = Some(std::mem::take(&mut request.selector)).filter(|it| !it.is_empty());
            request.selector =
                flags::combined_selector(given.into_iter().chain([Enforced::Pin.label()]).collect(), &[]);
        }
    }
    only_where_pinned(request);
    let threads = node.and_then(|it| it.labels.get("cpu.threads_per_core")?.parse().ok());
    check::round_up_to_cores(request, threads.unwrap_or(1));
}

/// `None` if the command is to run unconfined: on a node that does not confine or, with a warning, out of its agent's reach.
pub async fn open(
    client: &Client,
    here: &Here,
    node: Option<&str>,
    run: Run,
    wishes: OpenOptions,
    insists: bool,
) -> anyhow::Result<Option<(Confinement, Opened)>> {
    let (id, name) = (run.allocation.clone(), printable(node.unwrap_or_default()));
    let unconfined = |why: String, is_news: bool| match insists || wishes.pin {
        true => Err(anyhow!("{id} cannot be confined: {why}")),
        false => {
            Ok(is_news.then(|| output::tell(&format!("{id} is not held to its grant: {why}"))).and(None))
        }
    };
    let Some(node) = node else { return unconfined("it has nothing on this machine".into(), false) };
    let Some(socket) = here.node(node).and_then(socket_of) else {
        return unconfined(
            format!("{name} does not confine this machine; `allot nodes` shows what each enforces"),
            false,
        );
    };
    if here.beside().all(|it| it.name != node) {
        return unconfined(format!("the agent of {name} does not see this process, as in a container"), true);
    }
    let give_up = Moment::now() + PATIENCE;
    loop {
        let proof = client.pass(&id, node, geteuid().as_raw()).await?.proof;
        let call = Call::Open { run: run.clone(), proof, wishes };
        let why = match tokio::time::timeout(PATIENCE, call.send(&socket)).await {
            Ok(Ok(Reply::Opened(opened))) => {
                return Ok(Some((Confinement { socket, run, leaf: opened.leaf.clone() }, opened)));
            }
            Ok(Ok(Reply::Unconfined(why))) => return unconfined(format!("on {name}, {why}"), true),
            Ok(Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
                return unconfined(format!("the agent of {name} confines only its own user's work"), true);
            }
            Ok(Ok(Reply::Later(why))) => why,
            Ok(Ok(reply)) => return Err(refusal(&id, reply)),
            Ok(Err(error)) => format!("{}: {error}", socket.display()),
            Err(_) => "it does not answer".to_owned(),
        };
        if give_up.has_passed() {
            bail!(
                "{name} confines its work, and its agent cannot be asked to: {}; start the agent",
                printable(&why)
            );
        }
        tokio::time::sleep(PAUSE).await;
    }
}

/// For a run that stays in the cgroup of the run around it.
pub async fn look(here: &Here, node: Option<&str>) -> Option<Opened> {
    let socket = socket_of(here.node(node?)?)?;
    match tokio::time::timeout(PATIENCE, Call::Look.send(&socket)).await {
        Ok(Ok(Reply::Opened(opened))) => Some(opened),
        _ => None,
    }
}

pub fn refusal(id: &str, reply: Reply) -> anyhow::Error {
    let why = if let Reply::Refused(why) = reply { why } else { format!("{reply:?}") };
    anyhow!("the node's agent cannot confine {id}: {}", printable(&why))
}

fn socket_of(node: &pb::Node) -> Option<PathBuf> {
    node.labels.get(SOCKET_LABEL).map(PathBuf::from)
}
