//! `allot enter`: move a process that a launcher has started into its allocation's cgroup.

use allotment_supervisor::{
    Machine,
    confinement::{Call, ENTERED, OpenOptions, Reply, Run},
};
use anyhow::Context;

use super::{
    env,
    run::{confine, place::Here},
};
use crate::args::flags;

const EXAMPLES: &str = "\
It prints the variables of `allot env`, so use it as `vars=$(allot enter ID --pid $$) && eval \"$vars\"` before the work
starts. What the process has started before stays outside. It renews no lease. A release stops the process and all that
it starts from now on, and waits for them. On a node that does not confine, it only prints.

Examples:
  allot enter ID --pid 4711
  allot enter ID --pid 4711 --pin --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    share: env::Args,

    /// A process of yours
    #[arg(long, value_parser = flags::small_positive, allow_hyphen_values = true)]
    pid: u32,

    /// Give the allocation whole cores of its own on this node
    #[arg(long)]
    pin: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (client, machine) = (args.share.connection.client(), Machine::this());
    let (share, here) = (args.share.find(&client, &machine).await?, Here::find(&client, &machine).await?);
    let run = Run { allocation: share.allocation.id.clone(), name: ENTERED.to_owned() };
    let wishes = OpenOptions { pin: args.pin, ..OpenOptions::default() };
    let (confinement, opened) =
        confine::open(&client, &here, share.node(), run, wishes, false).await?.unzip();
    if let Some(it) = confinement {
        let call = Call::Enter { run: it.run, pid: Some(args.pid.cast_signed()) };
        match call.send(&it.socket).await.context("the node's agent does not answer")? {
            Reply::Done => {}
            reply => return Err(confine::refusal(&share.allocation.id, reply)),
        }
    }
    args.share.print(&share, &opened.unwrap_or_default(), &client, &machine).await
}
