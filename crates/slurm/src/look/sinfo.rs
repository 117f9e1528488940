//! `sinfo`: partitions and their nodes.

use std::collections::HashMap;
use std::ffi::OsString;

use allotment_client::pb::{self, NodeState};
use allotment_client::{Client, Filter};
use anyhow::{bail, ensure};
use itertools::Itertools;

use super::nodes::{self, Cluster, FIELDS, Group, SUMS, Value};
use crate::text::options::Table;
use crate::text::table::{self, Layout, printable};
use crate::text::{hostlist, time};
use crate::{client, load_failure, print};

const TABLE: Table = Table {
    operands: "",
    honoured: &["a,all M,clusters|cluster= d,dead e,exact o,format= O,Format= hide i,iterate= R,list-reasons local l,long noconvert N,Node n,nodes=
        h,noheader p,partition= T,reservation r,responding S,sort= t,states= s,summarize"],
    advisory: &["federation"],
    refused: &["json yaml"],
    status: 1,
};
const STATES: &str = "all alloc allocated cloud comp completing down drain drained draining drng fail future futr idle maint mix mixed no_respond npc
    perfctrs planned power_down powering_down powered_down powering_up reboot_issued reboot_requested resv reserved unk unknown";

fn is_in(node: &pb::Node, word: &str) -> bool {
    let (long, short) = nodes::state(node);
    match word {
        "drain" => node.drained,
        "no_respond" => node.state() != NodeState::Ready,
        "alloc" | "allocated" => node.allocations > 0,
        _ => ["all", long, short].contains(&word),
    }
}

/// Slurm lists the states of a partition in this order.
fn usual_place(node: &pb::Node) -> (bool, Option<usize>) {
    let order = ["drng", "drain", "mix", "alloc", "idle", "down"];
    (node.state() == NodeState::Ready, order.iter().position(|&it| it == nodes::state(node).1))
}

pub async fn run(words: Vec<OsString>) -> anyhow::Result<()> {
    let (options, operands) = TABLE.read_all(
        "SINFO_FORMAT:format SINFO_PARTITION:partition SINFO_SORT:sort SLURM_CLUSTERS:clusters",
        words,
    )?;
    if let Some(stray) = operands.first() {
        bail!("Unrecognized option: {stray}");
    }
    let (client, [is_by_node, is_long, lists_reasons]) =
        (client()?, ["Node", "long", "list-reasons"].map(|it| options.has(it)));
    if options.has("reservation") {
        return reservations(&client, options.has("noheader")).await;
    }
    let usual = match (is_by_node, is_long) {
        _ if options.has("summarize") => "%#P %.5a %.10l %.16F %N",
        (true, false) => "%9#N %.6D %.#P %6t",
        (true, true) => "%9#N %.6D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
        (_, false) if lists_reasons => "%20E %9u %19H %N",
        (_, true) if lists_reasons => "%20E %12U %19H %6t %N",
        (_, false) => "%#P %.5a %.10l %.6D %.6t %N",
        (_, true) => "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
    };
    let (mut layout, named) = (
        Layout::of(&options, usual, FIELDS, "node")?,
        hostlist::expand(options.get("nodes").unwrap_or_default())?,
    );
    let states = options.list("states").into_iter().map(str::to_lowercase).collect_vec();
    for word in &states {
        ensure!(STATES.split_ascii_whitespace().contains(&&**word), "Bad state string: {word:?}");
    }
    let passes = |node: &&pb::Node| {
        (named.is_empty() || named.contains(&node.name))
            && (states.is_empty() || states.iter().any(|word| is_in(node, word)))
            && (!lists_reasons || nodes::reason(node).is_some())
            && !options.has(if node.state() == NodeState::Ready { "dead" } else { "responding" })
    };
    let shows_partitions = layout.columns.iter().any(|it| "PR".contains(it.field.0));
    let list = async || {
        let cluster = Cluster::load(&client).await.map_err(load_failure("slurm_load_partitions"))?;
        let (mut groups, mut by_key) = (Vec::<Group>::new(), HashMap::new());
        let partitions =
            cluster.partitions().into_iter().filter(|it| options.passes("partition", it.partition));
        // The first has every node.
        for partition in
            partitions.take(if shows_partitions || options.has("partition") { usize::MAX } else { 1 })
        {
            let empty = Group { nodes: Vec::new(), ..partition };
            for node in partition.nodes.iter().copied().filter(passes) {
                let alone = Group { nodes: vec![node], ..empty };
                let apart = layout
                    .columns
                    .iter()
                    .filter(|it| !SUMS.contains(it.field.0))
                    .map(|it| it.field.3(&alone));
                let at = *by_key
                    .entry((apart.collect_vec(), is_by_node.then_some(&node.name)))
                    .or_insert(groups.len());
                groups.extend((at == groups.len()).then(|| empty.clone()));
                groups[at].nodes.push(node);
            }
            if shows_partitions
                && !is_by_node
                && groups.last().is_none_or(|it| it.partition != empty.partition)
            {
                groups.push(empty);
            }
        }
        for partition in groups.chunk_by_mut(|one, next| one.partition == next.partition) {
            partition.sort_by_key(|it| it.nodes.first().copied().map(usual_place));
        }
        let order = options.get("sort").unwrap_or(if is_by_node { "N" } else { "" });
        table::sort(&mut groups, order, FIELDS, |value: &Value, group| value(group))?;
        Ok(layout.render(&groups, !options.has("noheader"), |value, group| value(group)))
    };
    super::repeat(&options, list).await
}

async fn reservations(client: &Client, is_bare: bool) -> anyhow::Result<()> {
    let bookings = client.bookings(&Filter::new()).await.map_err(load_failure("slurm_load_reservations"))?;
    let width = bookings.iter().map(|it| it.name.len()).fold(9, usize::max);
    let line = |[name, state, from, until, length, nodes]: [&str; 6]| {
        format!("{name:width$}  {state:>8}  {from:>19}  {until:>19}  {length:>11}  {nodes}\n")
    };
    let show = |it: &pb::Booking| {
        let length = it.until_unix_ms.map_or("UNLIMITED".to_owned(), |until| {
            time::long((until - it.from_unix_ms).unsigned_abs() / 1000)
        });
        let (from, until) = (time::show(Some(it.from_unix_ms), ""), time::show(it.until_unix_ms, "Unknown"));
        let nodes = hostlist::compress(it.placements.iter().map(|it| &*it.node).unique());
        line([
            &printable(&it.name),
            if it.started { "ACTIVE" } else { "INACTIVE" },
            &from,
            &until,
            &length,
            &nodes,
        ])
    };
    let header =
        (!is_bare).then(|| line(["RESV_NAME", "STATE", "START_TIME", "END_TIME", "DURATION", "NODELIST"]));
    print(&header.into_iter().chain(bookings.iter().map(show)).join(""))
}
