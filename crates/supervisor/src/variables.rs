//! The variables that tell a command what it was granted.

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    fs,
    path::Path,
};

use allotment_proto::pb;
use allotment_resources::GpuDevice;
use anyhow::Context;
use itertools::Itertools;
use rustix::fs::{Access, access};

use crate::{
    ALLOCATION_VARIABLE,
    confinement::Opened,
    share::{Share, processes},
};

/// It stands in for `--broker`.
pub const BROKER_VARIABLE: &str = "ALLOT_BROKER";
/// Names the file that tells a run inside a run what it may share.
pub const SCOPE_VARIABLE: &str = "ALLOT_RUN_FILE";
/// What Open MPI 4 and 5 call in place of `ssh`.
const REMOTE_SHELL_VARIABLES: [&str; 2] = ["OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"];
pub const DEVICES_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";
pub const MPS_DIRECTORY_VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";
pub const SCRATCH_VARIABLE: &str = "TMPDIR";
const ORDER_VARIABLE: &str = "CUDA_DEVICE_ORDER";
const PCI_ORDER: &str = "PCI_BUS_ID";
/// Ours, Open MPI 4's and Open MPI 5's.
pub const HOSTFILE_VARIABLES: [&str; 3] =
    ["ALLOT_HOSTFILE", "OMPI_MCA_orte_default_hostfile", "PRTE_MCA_prte_default_hostfile"];
/// Open MPI 4's and 5's. It binds ranks from core 0 up, so grants on one node would all share those cores.
const BINDING_VARIABLES: [&str; 2] =
    ["OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"];
/// Lists `NAME=VALUE` for each default that was set, so that the next run does not take it for the user's.
pub const DEFAULTS_VARIABLE: &str = "ALLOT_DEFAULTS";

/// Linux starts no program that has a variable of 128 KiB.
const LONGEST_VALUE: usize = 127 * 1024;

/// Each with its value, or with none if it does not apply.
pub type Variables = Vec<(String, Option<String>)>;

/// That which a command would have without its grant.
#[derive(Debug, Clone, Default)]
pub struct Environment(pub BTreeMap<OsString, OsString>);

impl Environment {
    pub fn own() -> Self {
        Self(env::vars_os().collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(OsStr::new(name))?.to_str()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(OsStr::new(name))
    }

    /// The user's own value: one that no enclosing allocation has set.
    pub fn users(&self, name: &str) -> Option<String> {
        let value = self.get(name).filter(|value| !value.is_empty())?;
        let (defaults, pair) = (self.get(DEFAULTS_VARIABLE).unwrap_or_default(), format!("{name}={value}"));
        defaults.split(',').all(|default| default != pair).then(|| value.to_owned())
    }

    /// Inside another allocation, those that do not apply are that one's and must go. Elsewhere they are the user's.
    pub fn changes(&self, mut variables: Variables) -> Variables {
        let nested = self.has(ALLOCATION_VARIABLE);
        variables.retain(|(name, value)| value.is_some() || (nested && self.has(name)));
        variables
    }
}

/// What a command is told beside its share.
#[derive(Default)]
pub struct Surroundings<'a> {
    /// As [`cuda_indexes`] gives them.
    pub indexes: Option<Vec<i32>>,
    /// `None` leaves the variable as it is.
    pub brokers: Option<String>,
    pub hostfile: Option<&'a Path>,
    /// The command by which `mpirun` reaches the other nodes.
    pub remote_shell: Option<String>,
}

struct Builder<'a> {
    environment: &'a Environment,
    variables: Variables,
    defaults: Vec<String>,
}

impl Builder<'_> {
    fn set(&mut self, name: &str, value: Option<impl ToString>) {
        self.variables.push((name.to_owned(), value.map(|value| value.to_string())));
    }

    /// The user's own value stays.
    fn suggest(&mut self, name: &str, value: Option<impl ToString>) {
        match (self.environment.users(name), value.map(|value| value.to_string())) {
            (Some(_), None) => {}
            (Some(own), Some(_)) => self.set(name, Some(own)),
            (None, value) => {
                self.defaults.extend(value.iter().map(|value| format!("{name}={value}")));
                self.set(name, value);
            }
        }
    }

    /// `torchrun` reads it with `PET_` in front, so the user's value of either goes for both.
    fn suggest_to_torchrun(&mut self, name: &str, value: Option<impl ToString>) {
        let twin = format!("PET_{name}");
        let users = |name| self.environment.users(name);
        let value = value.map(|value| users(name).or(users(&twin)).unwrap_or(value.to_string()));
        self.suggest(&twin, value.as_ref());
        self.suggest(name, value);
    }
}

/// The numbers by which CUDA knows the share's cards, where they are sure. `cards` are all of its node's, if that lists
/// them in the order of the bus.
pub fn cuda_indexes(
    environment: &Environment,
    share: &Share,
    cgroup: &Opened,
    cards: Option<&[pb::GpuDevice]>,
) -> Option<Vec<i32>> {
    // CUDA counts only the cards that it can open.
    let number = |index: i32| {
        cgroup.cards.as_ref().map_or(Some(index), |it| Some(it.binary_search(&index).ok()? as i32))
    };
    if cgroup.cards.is_some()
        && !share.gpus.is_empty()
        && share.gpus.iter().all(|gpu| GpuDevice::is_index(&gpu.id))
    {
        return share.gpus.iter().map(|gpu| number(gpu.index)).collect();
    }
    let has_other_order = environment.users(ORDER_VARIABLE).is_some_and(|order| order != PCI_ORDER);
    if share.gpus.is_empty() || has_other_order || environment.has(MPS_DIRECTORY_VARIABLE) {
        return None;
    }
    // An MPS server numbers the cards in its own way, and so does MIG.
    let is_renumbered = |gpu: &pb::GpuDevice| {
        gpu.id.starts_with("MIG-")
            || gpu
                .sharing
                .is_some_and(|sharing| sharing.gpu_sharing_strategy() == pb::GpuSharingStrategy::Mps)
    };
    let cards = cards.filter(|cards| !cards.iter().any(is_renumbered))?;
    if cgroup.cards.is_none() && is_denied_a_card() {
        return None;
    }
    share.gpus.iter().map(|own| number(cards.iter().find(|card| card.id == own.id)?.index)).collect()
}

/// Whether a node with these labels lists its cards in the order of the bus.
pub fn lists_cards_by_bus(labels: &BTreeMap<String, String>) -> bool {
    labels.get("gpu.order").is_some_and(|order| order == "pci")
}

/// CUDA does not count a card that a cgroup or a file's mode keeps from this process.
fn is_denied_a_card() -> bool {
    fs::read_dir("/dev").into_iter().flatten().flatten().any(|entry| {
        let name = entry.file_name();
        let number = name.to_str().and_then(|name| name.strip_prefix("nvidia")?.parse::<u8>().ok());
        number.is_some() && access(entry.path(), Access::READ_OK | Access::WRITE_OK).is_err()
    })
}

pub fn of(
    environment: &Environment,
    share: &Share,
    cgroup: &Opened,
    Surroundings { indexes, brokers, hostfile, remote_shell }: Surroundings<'_>,
) -> anyhow::Result<Variables> {
    let Share { allocation, gpus, .. } = share;
    let (all, first) = (&allocation.placements, share.own.first().map(|&index| index as usize));
    let own_processes = first.map(|_| processes(share.placements()));
    let mut builder = Builder { environment, variables: Vec::new(), defaults: Vec::new() };
    builder.set(ALLOCATION_VARIABLE, Some(&allocation.id));
    builder.set("ALLOT_FENCING_TOKEN", Some(allocation.fencing_token));
    brokers.into_iter().for_each(|brokers| builder.set(BROKER_VARIABLE, Some(brokers)));
    builder.set("ALLOT_NODES", Some(share.node_names().join(",")).filter(|it| it.len() <= LONGEST_VALUE));
    builder.set("ALLOT_NODE", share.node());
    builder.set("ALLOT_PROCESSES", own_processes);
    builder.set("ALLOT_FIRST_RANK", first.map(|index| processes(all.iter().take(index))));
    // With no share here, the threads are for the processes that the command starts elsewhere.
    let counted: Vec<_> = if first.is_some() { share.placements().collect() } else { all.iter().collect() };
    let threads = counted.iter().map(|&own| (own.cpu_millis / processes([own]) / 1000).max(1)).min();
    builder.suggest("OMP_NUM_THREADS", threads);
    // Several processes would each bind from the first core up, unless `mpirun` has given each its own.
    builder.suggest("OMP_PROC_BIND", (cgroup.is_pinned && own_processes == Some(1)).then_some("close"));
    if let Some(scratch) = &cgroup.scratch {
        builder.set(SCRATCH_VARIABLE, Some(text_of(scratch)?));
    }

    let ids = gpus.iter().map(|gpu| &gpu.id).join(",");
    let numbers = indexes.map(|indexes| indexes.iter().join(","));
    builder.suggest(ORDER_VARIABLE, numbers.is_some().then_some(PCI_ORDER));
    builder.set(DEVICES_VARIABLE, Some(numbers.as_ref().unwrap_or(&ids)));
    builder.set("ALLOT_GPUS", Some(ids));
    let under_mps = gpus.iter().enumerate().filter(|(_, gpu)| gpu.sharing() == pb::GpuSharingStrategy::Mps);
    let percentage = under_mps.clone().map(|(_, gpu)| (gpu.millis / 10).max(1)).min();
    builder.set("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", percentage);
    let limits = under_mps.filter(|(_, gpu)| gpu.memory_bytes > 0);
    let mut limits = limits.map(|(device, gpu)| format!("{device}={}M", (gpu.memory_bytes >> 20).max(1)));
    builder.set("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", Some(limits.join(",")).filter(|it| !it.is_empty()));

    let hostfile = hostfile.map(text_of).transpose()?;
    HOSTFILE_VARIABLES.into_iter().for_each(|name| builder.set(name, hostfile));
    if remote_shell.is_some() {
        REMOTE_SHELL_VARIABLES.into_iter().for_each(|name| builder.suggest(name, remote_shell.as_ref()));
    }
    let has_own_cores = cgroup.is_pinned && share.node_names().len() == 1;
    let is_unbound = hostfile.is_some() && !has_own_cores && !all.iter().all(|placement| placement.exclusive);
    BINDING_VARIABLES.into_iter().for_each(|name| builder.suggest(name, is_unbound.then_some("none")));

    builder.suggest_to_torchrun(
        "MASTER_PORT",
        share.master().map(|_| allocation.port).filter(|&port| port != 0),
    );
    builder.suggest_to_torchrun("MASTER_ADDR", share.master());
    builder.suggest_to_torchrun("NNODES", Some(share.launchers()).filter(|&launchers| launchers > 0));
    builder.suggest_to_torchrun("NODE_RANK", first);
    // One process with several cards is a launcher, which starts a worker for each.
    let workers = own_processes.map(|count| if count == 1 { gpus.len().max(1) as i64 } else { count });
    builder.suggest_to_torchrun("NPROC_PER_NODE", workers);

    let defaults = builder.defaults.join(",");
    builder.set(DEFAULTS_VARIABLE, Some(defaults).filter(|defaults| !defaults.is_empty()));
    Ok(builder.variables)
}

pub fn text_of(path: &Path) -> anyhow::Result<&str> {
    path.to_str().with_context(|| format!("the path {path:?} is not UTF-8"))
}
