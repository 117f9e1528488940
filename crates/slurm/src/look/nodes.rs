//! Slurm's view of nodes and partitions.

use allotment_client::pb::{self, NodeState};
use allotment_client::{Client, Error, NodeFilter, ROOT_LABEL, USER_LABEL};
use itertools::Itertools;

use crate::text::table::{Field, printable};
use crate::text::{hostlist, time, values};
use crate::{CLUSTER, DEFAULT_PARTITION, SLURM_VERSION};

/// Some nodes of one partition. A field that is not a sum is that of the first.
#[derive(Clone)]
pub struct Group<'a> {
    pub partition: &'a str,
    pub nodes: Vec<&'a pb::Node>,
    /// The caller's.
    pub quota: &'a pb::Quota,
}

pub struct Cluster {
    pub nodes: Vec<pb::Node>,
    quota: pb::Quota,
}

impl Cluster {
    /// Of the nodes that run jobs.
    pub async fn load(client: &Client) -> Result<Self, Error> {
        let filter = NodeFilter::new().selector(format!("{USER_LABEL} or {ROOT_LABEL}"));
        let (mut nodes, caller, tenants) =
            tokio::try_join!(client.nodes(&filter), client.caller(), client.tenants())?;
        nodes.sort_by(|one, other| hostlist::key(&one.name).cmp(&hostlist::key(&other.name)));
        let own = caller
            .rights
            .map(|it| it.tenant)
            .filter(|it| !it.is_empty())
            .unwrap_or_else(|| "default".to_owned());
        let quota =
            [&*own, "*"].iter().find_map(|name| tenants.iter().find(|it| it.name == *name)?.in_force.clone());
        Ok(Self { nodes, quota: quota.unwrap_or_default() })
    }

    pub fn partitions(&self) -> Vec<Group<'_>> {
        let named = self.nodes.iter().filter_map(|node| {
            Some((&**node.labels.get("partition").filter(|&it| it != DEFAULT_PARTITION)?, node))
        });
        let all = [(DEFAULT_PARTITION, self.nodes.iter().collect())]
            .into_iter()
            .chain(named.into_group_map().into_iter().sorted_by_key(|it| it.0));
        all.map(|(partition, nodes)| Group { partition, nodes, quota: &self.quota }).collect()
    }
}

fn total(node: &pb::Node) -> pb::Amounts {
    node.capacity.clone().unwrap_or_default()
}

fn cpus(node: &pb::Node) -> i64 {
    total(node).cpu_millis / 1000
}

fn free_cpus(node: &pb::Node) -> i64 {
    node.available.as_ref().filter(|it| !it.held_exclusively).map_or(0, |it| it.cpu_millis / 1000)
}

fn free_mib(node: &pb::Node) -> i64 {
    node.available.as_ref().map_or(0, |it| it.memory_bytes >> 20)
}

/// In full, and in short.
pub fn state(node: &pb::Node) -> (&'static str, &'static str) {
    match (node.state() == NodeState::Lost, node.drained, node.allocations > 0) {
        (_, true, true) => ("draining", "drng"),
        (_, true, false) => ("drained", "drain"),
        (true, ..) => ("down", "down"),
        (.., false) => ("idle", "idle"),
        _ if free_cpus(node) == 0 => ("allocated", "alloc"),
        _ => ("mixed", "mix"),
    }
}

fn silence(node: &pb::Node) -> &'static str {
    if node.state() == NodeState::Ready { "" } else { "*" }
}

pub fn reason(node: &pb::Node) -> Option<&str> {
    let drained =
        node.drained.then(|| Some(&*node.drain_reason).filter(|it| !it.is_empty()).unwrap_or("drained"));
    drained.or((node.state() == NodeState::Lost).then_some("Not responding"))
}

fn or_null(text: String) -> String {
    if text.is_empty() { "(null)".to_owned() } else { text }
}

fn features(node: &pb::Node) -> String {
    let own = node
        .labels
        .iter()
        .filter(|(key, _)| !["name", "partition"].contains(&key.as_str()) && !key.starts_with("jobs."));
    or_null(
        own.map(
            |(key, value)| {
                if ["", "true"].contains(&&**value) { key.clone() } else { format!("{key}={value}") }
            },
        )
        .join(","),
    )
}

fn gres(node: &pb::Node, is_used: bool) -> String {
    let left = node.available.clone().unwrap_or_default();
    let counts = |id: &str| !is_used || left.gpus.iter().any(|it| it.id == id && it.millis < 1000);
    let models = node.gpus.iter().into_group_map_by(|it| &it.model).into_iter().sorted_by_key(|it| it.0);
    let gpus = models.map(|(model, cards)| {
        let count = cards.iter().filter(|it| counts(&it.id)).count().to_string();
        ["gpu", model, &count].into_iter().filter(|it| !it.is_empty()).join(":")
    });
    let unused = |name: &str| left.resources.get(name).copied().filter(|_| is_used).unwrap_or(0);
    or_null(
        gpus.chain(
            total(node).resources.iter().map(|(name, count)| format!("{name}:{}", count - unused(name))),
        )
        .join(","),
    )
}

impl Group<'_> {
    fn first(&self, value: impl Fn(&pb::Node) -> String) -> String {
        self.nodes.first().map_or_else(|| "n/a".to_owned(), |node| value(node))
    }

    /// Allocated, idle, other and all, of what `count` says that a node has and has free.
    fn by_use(&self, count: impl Fn(&pb::Node) -> (i64, i64)) -> [i64; 4] {
        self.nodes.iter().fold([0; 4], |[allocated, idle, other, all], node| match count(node) {
            (has, free) if reason(node).is_some() => [allocated + has - free, idle, other + free, all + has],
            (has, free) => [allocated + has - free, idle + free, other, all + has],
        })
    }

    fn nodes_by_use(&self) -> [i64; 4] {
        self.by_use(|node| (1, (node.allocations == 0).into()))
    }

    fn names(&self) -> String {
        hostlist::compress(self.nodes.iter().map(|it| &*it.name))
    }

    /// As `scontrol show partition` has it.
    pub fn record(&self) -> String {
        let limit = |ms: Option<i64>, none: &str| {
            ms.map_or(none.to_owned(), |ms| time::long(ms.unsigned_abs() / 1000))
        };
        let (cpus, memory) = self.nodes.iter().fold((0, 0), |(all, memory), node| {
            (all + cpus(node), memory + (total(node).memory_bytes >> 20 << 20))
        });
        let (gpus, count) = (self.nodes.iter().map(|it| it.gpus.len()).sum::<usize>(), self.nodes.len());
        format!(
            "PartitionName={}\nAllowGroups=ALL AllowAccounts=ALL AllowQos=ALL\nAllocNodes=ALL Default={} QoS=N/A\n\
             DefaultTime={} DisableRootJobs=NO ExclusiveUser=NO GraceTime=0 Hidden=NO\n\
             MaxNodes=UNLIMITED MaxTime={} MinNodes=0 LLN=NO MaxCPUsPerNode=UNLIMITED\nNodes={}\n\
             State=UP TotalCPUs={cpus} TotalNodes={count} SelectTypeParameters=NONE\nDefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED\n\
             TRES=cpu={cpus},mem={},node={count},billing={cpus}{}",
            printable(self.partition),
            if self.partition == DEFAULT_PARTITION { "YES" } else { "NO" },
            limit(self.quota.default_walltime_ms, "NONE"),
            limit(self.quota.max_walltime_ms, "UNLIMITED"),
            or_null(self.names()),
            values::show_size(memory, 'M', None),
            if gpus > 0 { format!(",gres/gpu={gpus}") } else { String::new() },
        )
    }
}

/// As `scontrol show node` has it.
pub fn record(node: &pb::Node) -> String {
    let (all, left) = (total(node), node.available.clone().unwrap_or_default());
    let (cpus, used, mib, gpus) =
        (cpus(node), cpus(node) - free_cpus(node), all.memory_bytes >> 20, all.gpu_millis / 1000);
    let tres = |cpus, mib: i64, billing, gpus| {
        let all = [
            (cpus, format!("cpu={cpus}")),
            (mib, format!("mem={}", values::show_size(mib << 20, 'M', None))),
            (billing, format!("billing={billing}")),
            (gpus, format!("gres/gpu={gpus}")),
        ];
        all.into_iter().filter(|it| it.0 > 0).map(|it| it.1).join(",")
    };
    let base = match (node.state(), node.allocations) {
        (NodeState::Lost, _) => "DOWN",
        (_, 0) => "IDLE",
        _ if used == cpus => "ALLOCATED",
        _ => "MIXED",
    };
    let flags = [
        Some(base),
        node.drained.then_some("DRAIN"),
        (node.state() != NodeState::Ready).then_some("NOT_RESPONDING"),
    ];
    let lines = [
        format!("NodeName={} CoresPerSocket=1", node.name),
        format!("CPUAlloc={used} CPUEfctv={cpus} CPUTot={cpus} CPULoad=N/A"),
        format!("AvailableFeatures={}", features(node)),
        format!("ActiveFeatures={}", features(node)),
        format!("Gres={}", gres(node, false)),
        format!("NodeAddr={} NodeHostName={} Version={SLURM_VERSION}", node.address, node.name),
        format!(
            "RealMemory={mib} AllocMem={} FreeMem={} Sockets={cpus} Boards=1",
            mib - free_mib(node),
            free_mib(node)
        ),
        format!(
            "State={} ThreadsPerCore=1 TmpDisk={} Weight=1 Owner=N/A MCS_label=N/A",
            flags.iter().flatten().join("+"),
            all.scratch_bytes >> 20
        ),
        format!(
            "Partitions={}",
            [DEFAULT_PARTITION]
                .into_iter()
                .chain(node.labels.get("partition").map(|it| &**it))
                .unique()
                .join(",")
        ),
        format!("CfgTRES={}", tres(cpus, mib, cpus, gpus)),
        format!("AllocTRES={}", tres(used, mib - free_mib(node), 0, gpus - left.gpu_millis / 1000)),
    ];
    lines
        .into_iter()
        .chain(reason(node).map(|it| format!("Reason={it}")))
        .map(|it| printable(&it).into_owned())
        .join("\n")
}

pub type Value = fn(&Group) -> String;

/// The letters of the fields that sum nodes up. The others set them apart.
pub const SUMS: &str = "ACDFN";

#[rustfmt::skip]
pub static FIELDS: &[Field<Value>] = &[
    Field('a', "Available", "AVAIL", |_| "up".into()),
    Field('A', "NodeAI", "NODES(A/I)", |it| it.nodes_by_use()[..2].iter().join("/")),
    Field('b', "features_act", "ACTIVE_FEATURES", |it| it.first(features)),
    Field('B', "MaxCPUsPerNode", "MAX_CPUS_PER_NODE", |_| "UNLIMITED".into()),
    Field('c', "CPUs", "CPUS", |it| it.first(|node| cpus(node).to_string())),
    Field('C', "CPUsState", "CPUS(A/I/O/T)", |it| it.by_use(|node| (cpus(node), free_cpus(node))).iter().join("/")),
    Field('d', "Disk", "TMP_DISK", |it| it.first(|node| (total(node).scratch_bytes >> 20).to_string())),
    Field('D', "Nodes", "NODES", |it| it.nodes.len().to_string()),
    Field('e', "FreeMem", "FREE_MEM", |it| it.first(|node| free_mib(node).to_string())),
    Field('E', "Reason", "REASON", |it| it.first(|node| reason(node).unwrap_or("none").into())),
    Field('f', "Features", "AVAIL_FEATURES", |it| it.first(features)),
    Field('F', "NodeAIOT", "NODES(A/I/O/T)", |it| it.nodes_by_use().iter().join("/")),
    Field('g', "Groups", "GROUPS", |_| "all".into()),
    Field('G', "Gres", "GRES", |it| it.first(|node| gres(node, false))),
    Field('h', "OverSubscribe", "OVERSUBSCRIBE", |_| "NO".into()),
    Field('H', "TimeStamp", "TIMESTAMP", |_| "Unknown".into()),
    Field('l', "Time", "TIMELIMIT", |it| it.quota.max_walltime_ms.map_or("infinite".into(), |ms| time::short(ms.unsigned_abs() / 1000))),
    Field('L', "DefaultTime", "DEFAULTTIME", |it| it.quota.default_walltime_ms.map_or("n/a".into(), |ms| time::short(ms.unsigned_abs() / 1000))),
    Field('m', "Memory", "MEMORY", |it| it.first(|node| (total(node).memory_bytes >> 20).to_string())),
    Field('n', "NodeHost", "HOSTNAMES", |it| it.first(|node| node.name.clone())),
    Field('N', "NodeList", "NODELIST", |it| it.names()),
    Field('o', "NodeAddr", "NODE_ADDR", |it| it.first(|node| node.address.clone())),
    Field('O', "CPUsLoad", "CPU_LOAD", |_| "N/A".into()),
    Field('P', "Partition", "PARTITION", |it| format!("{}{}", it.partition, if it.partition == DEFAULT_PARTITION { "*" } else { "" })),
    Field('r', "Root", "ROOT", |_| "no".into()),
    Field('R', "PartitionName", "PARTITION", |it| it.partition.into()),
    Field('s', "Size", "JOB_SIZE", |_| "1-infinite".into()),
    Field('t', "StateCompact", "STATE", |it| it.first(|node| format!("{}{}", state(node).1, silence(node)))),
    Field('T', "StateLong|StateComplete", "STATE", |it| it.first(|node| format!("{}{}", state(node).0, silence(node)))),
    Field('u', "User", "USER", |_| "Unknown".into()),
    Field('U', "UserLong", "USER", |_| "Unknown".into()),
    Field('v', "Version", "VERSION", |_| SLURM_VERSION.into()),
    Field('V', "Cluster", "CLUSTER", |_| CLUSTER.into()),
    Field('w', "Weight", "WEIGHT", |_| "1".into()),
    Field('X', "Sockets", "SOCKETS", |it| it.first(|node| cpus(node).to_string())),
    Field('Y', "Cores", "CORES", |_| "1".into()),
    Field('Z', "Threads", "THREADS", |_| "1".into()),
    Field('z', "SocketCoreThread", "S:C:T", |it| it.first(|node| format!("{}:1:1", cpus(node)))),
    Field(' ', "AllocMem", "ALLOCMEM", |it| it.first(|node| ((total(node).memory_bytes >> 20) - free_mib(node)).to_string())),
    Field(' ', "GresUsed", "GRES_USED", |it| it.first(|node| gres(node, true))),
];
