//! The variables that tell a command what it was granted.

use std::{env, fs, path::Path};

use allotment_client::{Client, pb};
use allotment_resources::GpuDevice;
use allotment_supervisor::{ALLOCATION_VARIABLE, Machine, confinement::Opened};
use anyhow::Context;
use rustix::fs::{Access, access};

use super::{
    place::Here,
    share::{Share, processes},
};
use crate::{
    args::connect::{BROKER_VARIABLE, ClientArgs},
    print::human,
};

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

/// The user's own value: one that no enclosing allocation has set.
pub fn users(name: &str) -> Option<String> {
    let value = env::var(name).ok().filter(|value| !value.is_empty())?;
    let (defaults, pair) = (env::var(DEFAULTS_VARIABLE).unwrap_or_default(), format!("{name}={value}"));
    defaults.split(',').all(|default| default != pair).then_some(value)
}

#[derive(Default)]
struct Builder {
    variables: Variables,
    defaults: Vec<String>,
}

impl Builder {
    fn set(&mut self, name: &str, value: Option<impl ToString>) {
        self.variables.push((name.to_owned(), value.map(|value| value.to_string())));
    }

    /// The user's own value stays.
    fn suggest(&mut self, name: &str, value: Option<impl ToString>) {
        match (users(name), value.map(|value| value.to_string())) {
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
        let value = value.map(|value| users(name).or(users(&twin)).unwrap_or(value.to_string()));
        self.suggest(&twin, value.as_ref());
        self.suggest(name, value);
    }
}

/// The numbers by which CUDA knows the share's cards, where they are sure.
pub async fn cuda_indexes(
    share: &Share,
    cgroup: &Opened,
    client: &Client,
    machine: &Machine,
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
    let has_other_order = users(ORDER_VARIABLE).is_some_and(|order| order != PCI_ORDER);
    if share.gpus.is_empty() || has_other_order || env::var_os(MPS_DIRECTORY_VARIABLE).is_some() {
        return None;
    }
    // Asked anew, since a card that comes or goes moves the others.
    let here = Here::find(client, machine).await.ok()?;
    let ids: Vec<_> = share.gpus.iter().map(|gpu| gpu.id.as_str()).collect();
    let has_them = |node: &&pb::Node| share.node().is_none_or(|name| node.name == name);
    let node = here.beside().find(has_them)?;
    // An MPS server numbers the cards in its own way, and so does MIG.
    let is_renumbered = |gpu: &pb::GpuDevice| {
        gpu.id.starts_with("MIG-")
            || gpu
                .sharing
                .is_some_and(|sharing| sharing.gpu_sharing_strategy() == pb::GpuSharingStrategy::Mps)
    };
    if node.labels.get("gpu.order")? != "pci"
        || node.gpus.iter().any(is_renumbered)
        || (cgroup.cards.is_none() && is_denied_a_card())
    {
        return None;
    }
    ids.iter().map(|&id| number(node.gpus.iter().find(|gpu| gpu.id == id)?.index)).collect()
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
    share: &Share,
    cgroup: &Opened,
    indexes: Option<Vec<i32>>,
    client: &Client,
    hostfile: Option<&Path>,
) -> anyhow::Result<Variables> {
    let Share { allocation, gpus, .. } = share;
    let (all, first) = (&allocation.placements, share.own.first().map(|&index| index as usize));
    let own_processes = first.map(|_| processes(share.placements()));
    let mut builder = Builder::default();
    builder.set(ALLOCATION_VARIABLE, Some(&allocation.id));
    builder.set("ALLOT_FENCING_TOKEN", Some(allocation.fencing_token));
    builder.set(BROKER_VARIABLE, Some(client.brokers()));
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

    let ids = human::join(",", gpus.iter().map(|gpu| gpu.id.clone()));
    let numbers = indexes.map(|indexes| human::join(",", indexes.iter().map(i32::to_string)));
    builder.suggest(ORDER_VARIABLE, numbers.is_some().then_some(PCI_ORDER));
    builder.set(DEVICES_VARIABLE, Some(numbers.as_ref().unwrap_or(&ids)));
    builder.set("ALLOT_GPUS", Some(ids));
    let under_mps = gpus.iter().enumerate().filter(|(_, gpu)| gpu.sharing() == pb::GpuSharingStrategy::Mps);
    let percentage = under_mps.clone().map(|(_, gpu)| (gpu.millis / 10).max(1)).min();
    builder.set("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", percentage);
    let limits = under_mps.filter(|(_, gpu)| gpu.memory_bytes > 0);
    let limits = limits.map(|(device, gpu)| format!("{device}={}M", (gpu.memory_bytes >> 20).max(1)));
    builder
        .set("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", Some(human::join(",", limits)).filter(|it| !it.is_empty()));

    let hostfile = hostfile.map(text_of).transpose()?;
    HOSTFILE_VARIABLES.into_iter().for_each(|name| builder.set(name, hostfile));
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

/// Inside another allocation, those that do not apply are that one's and must go. Elsewhere they are the user's.
pub fn changes(mut variables: Variables, connection: &ClientArgs) -> Variables {
    let nested = env::var_os(ALLOCATION_VARIABLE).is_some();
    variables.retain(|(name, value)| value.is_some() || (nested && env::var_os(name).is_some()));
    variables.extend(connection.variables().into_iter().map(|(name, value)| (name.to_owned(), value)));
    variables
}
