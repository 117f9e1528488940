//! `allot env`: print the variables that `allot run` would set inside an allocation.

use std::{collections::BTreeMap, fs, io::Write, path::PathBuf, time::Duration};

use allotment_client::Client;
use allotment_supervisor::{ALLOCATION_VARIABLE, Machine, Share, confinement::Opened};
use anyhow::Context;
use etcetera::base_strategy::{BaseStrategy, Xdg};

use super::run::{
    confine,
    place::{self, Here},
    variables,
};
use crate::{
    args::{connect::ClientArgs, flags},
    print::{human, output},
};

const EXAMPLES: &str = "\
Use it as `eval \"$(allot env ID)\"`. Unlike `allot run --allocation`, it renews no lease and stops nothing.

Examples:
  allot env ID
  allot env ID --node gpu-7 --json";

/// Nothing tells when a hostfile is done with, and few jobs start processes for longer than this.
const HOSTFILE_LIFE: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The allocation
    #[arg(env = ALLOCATION_VARIABLE, value_parser = flags::text)]
    id: String,

    /// Whose share to print [default: this machine's node]
    #[arg(long, value_name = "NAME", value_parser = flags::text)]
    node: Option<String>,

    /// Which of the allocation's parts, where the node has several; they count from 0
    #[arg(long, value_name = "N")]
    part: Option<u16>,

    #[command(flatten)]
    pub connection: ClientArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (client, machine) = (args.connection.client(), Machine::this());
    let share = args.find(&client, &machine).await?;
    // Inside the allocation's cgroup, CUDA counts only the cards that it can open.
    let cgroup = match std::env::var(ALLOCATION_VARIABLE) {
        Ok(own) if own == share.allocation.id => {
            confine::look(&Here::find(&client, &machine).await?, share.node()).await
        }
        _ => None,
    };
    args.print(&share, &cgroup.unwrap_or_default(), &client, &machine).await
}

impl Args {
    pub async fn find(&self, client: &Client, machine: &Machine) -> anyhow::Result<Share> {
        let allocation =
            client.allocation(&self.id).await?.allocation.context("the broker's answer has no allocation")?;
        place::find_share(&allocation, client, machine, self.node.as_deref(), self.part).await
    }

    pub async fn print(
        &self,
        share: &Share,
        cgroup: &Opened,
        client: &Client,
        machine: &Machine,
    ) -> anyhow::Result<()> {
        let hostfile = share.hostfile()?.map(|text| keep(&share.allocation.id, &text)).transpose();
        let hostfile = hostfile.context("cannot write the hostfile (XDG_CACHE_HOME names its place)")?;
        let indexes = variables::cuda_indexes(share, cgroup, client, machine).await;
        let variables = variables::of(share, cgroup, indexes, client, hostfile.as_deref())?;
        if self.connection.json {
            let set = variables.into_iter().filter_map(|(name, value)| Some((name, value?)));
            return output::print_json(&set.collect::<BTreeMap<_, _>>());
        }
        let line = |(name, value): (String, Option<String>)| match value {
            Some(value) => Ok(format!("export {name}={}", shlex::try_quote(&value)?)),
            None => Ok(format!("unset {name}")),
        };
        let lines = variables::changes(variables, &self.connection).into_iter().map(line);
        output::print_line(human::join("\n", lines.collect::<anyhow::Result<Vec<_>>>()?))
    }
}

/// Writes `~/.cache/allotment/hostfiles/ID`, and clears out old ones.
fn keep(id: &str, text: &str) -> anyhow::Result<PathBuf> {
    let dir = Xdg::new()?.cache_dir().join("allotment/hostfiles");
    fs::create_dir_all(&dir)?;
    for entry in fs::read_dir(&dir)?.flatten() {
        let age = entry.metadata().and_then(|file| file.modified()).ok().and_then(|at| at.elapsed().ok());
        if age > Some(HOSTFILE_LIFE) {
            // Another process may have been first.
            let _ = fs::remove_file(entry.path());
        }
    }
    // Renamed into place, because the allocation's other nodes may share this directory.
    let mut file = tempfile::NamedTempFile::new_in(&dir)?;
    file.write_all(text.as_bytes())?;
    let path = dir.join(id.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_"));
    file.persist(&path)?;
    Ok(path)
}
