//! `allot resize`: release a part of an allocation, grow it, or extend its walltime.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use allotment_client::{Answer, Details, Error, Grant, PlacementChange, Resize, pb};
use allotment_resources::text::{parse_bandwidth, parse_cpus, parse_gpus, parse_size, printable};
use allotment_supervisor::ALLOCATION_VARIABLE;
use anyhow::Context;
use serde::Serialize;

use crate::{
    args::{connect::ClientArgs, flags, request_args},
    exit::{self, bad_input},
    print::{grant, human, json::Json, output},
};

const AMOUNTS: &str = "Amounts to hold afterwards, in total on the node";
const WHOLE: &str = "The whole allocation";

const EXAMPLES: &str = "\
What is not named stays as it is. All of the change is made, or none of it.

Examples:
  allot resize ID --cpus 2 --memory 4G
  allot resize ID --node gpu-01 --processes 2    # each process keeps its share
  allot resize ID --walltime 6h                  # in all, counted from the grant
  allot resize ID --release-gpu GPU-5f2c
  allot resize ID --release-node gpu-02 --pool matlab=0
  allot resize ID --add workers.toml --revision 3

Exit status: 0 resized, 1 failure, 2 bad input, 3 rejected for now, 4 rejected for good.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The allocation
    #[arg(value_parser = flags::text)]
    id: String,

    /// The node whose amounts change, if the allocation has several; repeat for the same change on each
    #[arg(long, value_name = "NAME", value_parser = flags::text)]
    node: Vec<String>,

    /// Which part's placement, from 0, if several parts share the node
    #[arg(long, value_name = "N", value_parser = flags::small, allow_hyphen_values = true)]
    part: Option<u32>,

    /// Resize only from this revision, which makes the command safe to repeat [default: the present one]
    #[arg(long, value_name = "N", value_parser = flags::count, allow_hyphen_values = true)]
    revision: Option<u64>,

    #[command(flatten)]
    amounts: Amounts,

    /// Release all that is held on this node, or by --part there; repeatable
    #[arg(long, value_name = "NAME", value_parser = flags::text, help_heading = WHOLE)]
    release_node: Vec<String>,

    /// Grow by a new part, from a file with the keys of one of a request file's parts
    #[arg(long, value_name = "FILE", conflicts_with_all = ["Amounts", "release_node"], help_heading = WHOLE)]
    add: Option<PathBuf>,

    /// The count to hold of a cluster-wide pool; repeatable
    #[arg(long, value_name = "NAME=N", value_parser = flags::counted, help_heading = WHOLE)]
    pool: Vec<(String, u64)>,

    /// A longer walltime, in all, counted from the grant
    #[arg(long, value_name = "DURATION", value_parser = flags::period)]
    #[arg(allow_hyphen_values = true, help_heading = WHOLE)]
    walltime: Option<Duration>,

    /// Take cards, nodes or licences from a running command, which is known to have stopped using them
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    connection: ClientArgs,
}

#[derive(Default, PartialEq, clap::Args)]
#[command(next_help_heading = AMOUNTS)]
struct Amounts {
    /// Processes; each amount that is left out scales with them
    #[arg(long, value_name = "N", value_parser = flags::small_positive, allow_hyphen_values = true)]
    processes: Option<u32>,

    /// Cores, such as 4, 0.5 or 500m
    #[arg(long, value_name = "N", value_parser = parse_cpus, allow_hyphen_values = true)]
    cpus: Option<u64>,

    /// Memory, such as 512MiB or 16G
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    memory: Option<u64>,

    /// Scratch disk, such as 100G
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    scratch: Option<u64>,

    /// Network bandwidth, such as 500Mbps or 10Gbps
    #[arg(long, value_name = "RATE", value_parser = parse_bandwidth, allow_hyphen_values = true)]
    bandwidth: Option<u64>,

    /// Whole GPUs, of which the first stay; or a fraction of one shared card
    #[arg(long, value_name = "N", value_parser = parse_gpus, allow_hyphen_values = true)]
    gpus: Option<u64>,

    /// Release this card, by its id; repeatable
    #[arg(long, value_name = "ID", value_parser = flags::text, conflicts_with = "gpus")]
    release_gpu: Vec<String>,

    /// A counted resource of the node, such as fpga=1; repeatable
    #[arg(long, value_name = "NAME=N", value_parser = flags::counted)]
    resource: Vec<(String, u64)>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Printed<'a> {
    Resized { allocation: Json<'a, pb::Allocation>, repeated: bool },
    Rejected { rejection: Json<'a, pb::Rejection> },
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let resize = args.resize()?;
    let (client, id) = (args.connection.client(), &args.id);
    let live = client.allocation(id).await?.allocation.unwrap_or_default();
    let revision = args.revision.unwrap_or(live.revision);
    let is_inside = std::env::var(ALLOCATION_VARIABLE).is_ok_and(|own| own == *id);
    if live.supervised && !is_inside && !args.force && args.takes_devices_from(&live) {
        anyhow::bail!(
            "a command runs in {}, and would go on using the cards, nodes or licences that this frees; have it \
             resize itself, or give --force if it no longer uses them",
            printable(id)
        );
    }
    match client.resize(id, revision, &resize).await {
        Ok(Answer::Granted(Grant { allocation, repeated, .. })) => {
            let (earlier, details) = (human::when(repeated, " (earlier)"), grant::details(&allocation));
            let (id, revision) = (printable(id), allocation.revision);
            let text = format!("Resized {id} to revision {revision}{earlier}\n{details}");
            args.connection.print(&Printed::Resized { allocation: Json(&allocation), repeated }, text)?;
            Ok(ExitCode::SUCCESS)
        }
        Ok(Answer::Rejected(rejection)) => {
            let json = Printed::Rejected { rejection: Json(&rejection) };
            output::even_if_closed(args.connection.print(&json, grant::rejected(&rejection)))?;
            Ok(exit::of_rejection(&rejection))
        }
        Ok(other) => anyhow::bail!("unexpected answer from the broker: {other:?}"),
        Err(error @ Error::Unreachable { outcome_unknown: true, .. }) => Err(error)
            .context(format!("it may or may not be resized (repeat the command with --revision {revision})")),
        Err(Error::Invalid(Details { message, .. })) => {
            Err(bad_input(printable(&args.in_flags(&message).unwrap_or(message))))
        }
        Err(error) => Err(error.into()),
    }
}

impl Args {
    /// Whether it gives up something that only one holder can use at a time.
    fn takes_devices_from(&self, live: &pb::Allocation) -> bool {
        let loses_cards = |placement: &pb::ResourceAllocated| {
            let held: i64 = placement.gpus.iter().map(|gpu| i64::from(gpu.millis)).sum();
            let fewer =
                self.amounts.processes.is_some_and(|count| i64::from(count) < placement.processes.into());
            self.amounts.gpus.map_or(fewer && held > 0, |millis| millis < held.unsigned_abs())
        };
        let mut changed =
            live.placements.iter().filter(|it| self.node.is_empty() || self.node.contains(&it.node));
        let lowers = |(pool, count): &(String, u64)| {
            live.pools.get(pool).is_some_and(|held| *count < held.unsigned_abs())
        };
        !(self.release_node.is_empty() && self.amounts.release_gpu.is_empty())
            || changed.any(loses_cards)
            || self.pool.iter().any(lowers)
    }

    /// Rewords a message of the broker's that starts with a field, such as `placements[1].node`.
    fn in_flags(&self, message: &str) -> Option<String> {
        if let Some(problem) = message.strip_prefix("walltime_ms ") {
            return Some(format!("--walltime {problem}"));
        }
        let (index, rest) = message.strip_prefix("placements[")?.split_once("].")?;
        let (index, (field, problem)) = (index.parse::<usize>().ok()?, rest.split_once(' ')?);
        let changed = if self.amounts == Amounts::default() { 0 } else { self.node.len().max(1) };
        let flag = match field {
            "node" => match (index.checked_sub(changed), self.node.get(index)) {
                (Some(released), _) => format!("--release-node {}", self.release_node.get(released)?),
                (None, Some(node)) => format!("--node {node}"),
                (None, None) => "a change with no --node".to_owned(),
            },
            "release_gpus" => "--release-gpu".to_owned(),
            _ => return None,
        };
        Some(format!("{flag} {problem}"))
    }

    fn resize(&self) -> anyhow::Result<Resize> {
        let has_amounts = self.amounts != Amounts::default();
        if !has_amounts && (!self.node.is_empty() || (self.part.is_some() && self.release_node.is_empty())) {
            return Err(bad_input("--node and --part need an amount to hold there, such as --cpus 2"));
        }
        let mut changed: Vec<_> = self.node.iter().map(PlacementChange::on).collect();
        if has_amounts && changed.is_empty() {
            changed.push(PlacementChange::only());
        }
        let changed = changed.into_iter().map(|placement| self.amounts.set(placement));
        let released = self.release_node.iter().map(|node| Ok(PlacementChange::on(node).release()));
        let mut resize = Resize::new();
        for placement in changed.chain(released) {
            resize = resize.placement(self.part.into_iter().fold(placement?, PlacementChange::part));
        }
        for (name, count) in flags::distinct("--pool", self.pool.clone())? {
            resize = resize.pool(name, count);
        }
        if let Some(path) = &self.add {
            resize = resize.add(request_args::part_from(path)?);
        }
        resize = self.walltime.into_iter().fold(resize, Resize::walltime);
        if resize == Resize::new() {
            return Err(bad_input(
                "nothing is to change; give an amount such as --cpus 2, --walltime, --release-node or --add",
            ));
        }
        Ok(resize)
    }
}

impl Amounts {
    fn set(&self, mut placement: PlacementChange) -> anyhow::Result<PlacementChange> {
        placement = self.processes.into_iter().fold(placement, PlacementChange::processes);
        placement = self.cpus.into_iter().fold(placement, PlacementChange::cpu_millis);
        placement = self.memory.into_iter().fold(placement, PlacementChange::memory_bytes);
        placement = self.scratch.into_iter().fold(placement, PlacementChange::scratch_bytes);
        placement = self.bandwidth.into_iter().fold(placement, PlacementChange::bandwidth_mbps);
        placement = self.gpus.into_iter().fold(placement, PlacementChange::gpu_millis);
        placement = self.release_gpu.iter().fold(placement, PlacementChange::release_gpu);
        let resources = flags::distinct("--resource", self.resource.clone())?;
        Ok(resources.into_iter().fold(placement, |placement, (name, count)| placement.resource(name, count)))
    }
}
