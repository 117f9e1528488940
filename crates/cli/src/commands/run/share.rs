//! One machine's share of an allocation, as environment variables and a hostfile.

use std::{env, net::IpAddr, path::Path};

use allotment_client::{Brokers, Client, pb};
use allotment_resources::text::printable;
use allotment_supervisor::Machine;
use anyhow::Context;

use super::place::Here;
use crate::{
    connect::{BROKER_VARIABLE, ClientArgs},
    exit::bad_input,
    human,
};

pub use allotment_supervisor::ALLOCATION_VARIABLE;
pub const DEVICES_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";
/// Ours, Open MPI 4's and Open MPI 5's.
pub const HOSTFILE_VARIABLES: [&str; 3] =
    ["ALLOT_HOSTFILE", "OMPI_MCA_orte_default_hostfile", "PRTE_MCA_prte_default_hostfile"];

/// Open MPI 4's and 5's. It binds ranks from core 0 up, so grants on one node would all share those cores.
const BINDING_VARIABLES: [&str; 2] =
    ["OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"];

/// For `MASTER_PORT`: above the well-known services, and below the ports that Linux hands out.
const FIRST_PORT: u64 = 20_000;
const PORTS: u64 = 10_000;

/// Linux starts no program that has a variable of 128 KiB.
const LONGEST_VALUE: usize = 127 * 1024;

/// Each with its value, or with none if it does not apply.
pub type Variables = Vec<(String, Option<String>)>;

pub struct Share<'a> {
    allocation: &'a pb::Allocation,
    /// Indexes of the placements that are this machine's.
    own: Vec<usize>,
}

impl<'a> Share<'a> {
    /// All that the allocation has on `node`.
    pub fn of_node(allocation: &'a pb::Allocation, node: Option<&str>) -> Self {
        let on_node = |&index: &usize| Some(allocation.placements[index].node.as_str()) == node;
        Self { allocation, own: (0..allocation.placements.len()).filter(on_node).collect() }
    }

    /// The one placement that is meant by `--node` and `--part`, or that is on this machine.
    pub async fn find(
        allocation: &'a pb::Allocation,
        client: &Client,
        machine: &Machine,
        node: Option<&str>,
        part: Option<u16>,
    ) -> anyhow::Result<Self> {
        let (id, placements) = (printable(&allocation.id), &allocation.placements);
        if placements.is_empty() && node.is_none() && part.is_none() {
            return Ok(Self::of_node(allocation, None));
        }
        let in_part =
            |placement: &pb::ResourceAllocated| part.is_none_or(|part| placement.part == i32::from(part));
        let placed =
            |name: &str| placements.iter().any(|placement| placement.node == name && in_part(placement));
        let mut share = match node {
            Some(_) => Self::of_node(allocation, node),
            None => Self::of_node(allocation, Here::find(client, machine).await?.choose(placed)?),
        };
        share.own.retain(|&index| in_part(&placements[index]));
        match share.own[..] {
            [_] => Ok(share),
            [] => Err(bad_input(format_args!(
                "{id} has nothing{} on {}; its nodes are [{}]: run there, or name one with --node",
                part.map(|part| format!(" of part {part}")).unwrap_or_default(),
                printable(node.unwrap_or("this machine")),
                printable(&node_names(allocation).join(", ")),
            ))),
            _ => Err(bad_input(format_args!(
                "{id} has several parts on this node ({}); choose one with --part",
                human::join(", ", share.placements().map(|placement| placement.part.to_string()))
            ))),
        }
    }

    pub fn placements(&self) -> impl Iterator<Item = &'a pb::ResourceAllocated> {
        self.own.iter().map(|&index| &self.allocation.placements[index])
    }

    /// A card of which several parts have a fraction comes once, with their sum.
    pub fn gpus(&self) -> Vec<pb::GpuAllocated> {
        let mut gpus = Vec::<pb::GpuAllocated>::new();
        for gpu in self.placements().flat_map(|placement| &placement.gpus) {
            match gpus.iter_mut().find(|known| known.id == gpu.id) {
                Some(known) => {
                    known.millis += gpu.millis;
                    known.memory_bytes += gpu.memory_bytes;
                }
                None => gpus.push(gpu.clone()),
            }
        }
        gpus
    }

    /// In Open MPI's format, which takes each host once. One process does without a hostfile if its
    /// address cannot go in one; for more, that is an error.
    pub fn hostfile(&self) -> anyhow::Result<Option<String>> {
        let mut hosts = Vec::<(&str, i64)>::new();
        for placement in &self.allocation.placements {
            if !is_plain_host(&placement.address) {
                anyhow::ensure!(
                    processes(&self.allocation.placements) == 1,
                    "the node {} has the address {:?}, which is neither a host name nor an IP address and so \
                     cannot go in a hostfile; give its agent another --address",
                    printable(&placement.node),
                    placement.address
                );
                return Ok(None);
            }
            match hosts.iter_mut().find(|(address, _)| *address == placement.address) {
                Some((_, slots)) => *slots += processes([placement]),
                None => hosts.push((&placement.address, processes([placement]))),
            }
        }
        let lines = hosts.iter().map(|(address, slots)| format!("{address} slots={slots}\n"));
        Ok((!hosts.is_empty()).then(|| lines.collect()))
    }

    pub fn variables(&self, brokers: &Brokers, hostfile: Option<&Path>) -> anyhow::Result<Variables> {
        let (allocation, first) = (self.allocation, self.own.first().copied());
        let (all, gpus) = (&allocation.placements, self.gpus());
        // With no share here, the threads are for the processes that the command starts elsewhere.
        let counted: Vec<_> =
            if first.is_some() { self.placements().collect() } else { all.iter().collect() };
        let threads = counted.iter().map(|&own| (own.cpu_millis / processes([own]) / 1000).max(1)).min();
        let under_mps =
            || gpus.iter().enumerate().filter(|(_, gpu)| gpu.sharing() == pb::GpuSharingStrategy::Mps);
        let memory_limits = under_mps().filter(|(_, gpu)| gpu.memory_bytes > 0);
        let memory_limits =
            memory_limits.map(|(device, gpu)| format!("{device}={}M", (gpu.memory_bytes >> 20).max(1)));
        let own_processes = first.map(|_| processes(self.placements()).to_string());
        let hostfile =
            hostfile.map(|path| path.to_str().context("the hostfile's path is not UTF-8")).transpose()?;

        let mut variables = Variables::new();
        let mut set = |name: &str, value: Option<String>| variables.push((name.to_owned(), value));
        set(ALLOCATION_VARIABLE, Some(allocation.id.clone()));
        set("ALLOT_FENCING_TOKEN", Some(allocation.fencing_token.to_string()));
        set(BROKER_VARIABLE, Some(brokers.to_string()));
        set(
            "ALLOT_NODES",
            Some(node_names(allocation).join(",")).filter(|nodes| nodes.len() <= LONGEST_VALUE),
        );
        set("ALLOT_NODE", first.map(|index| all[index].node.clone()));
        set("ALLOT_PROCESSES", own_processes.clone());
        set("ALLOT_FIRST_RANK", first.map(|index| processes(&all[..index]).to_string()));
        set("OMP_NUM_THREADS", threads.map(|threads| threads.to_string()));
        set(DEVICES_VARIABLE, Some(human::join(",", gpus.iter().map(|gpu| gpu.id.clone()))));
        let percentage = under_mps().map(|(_, gpu)| (gpu.millis / 10).max(1)).min();
        set("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", percentage.map(|percentage| percentage.to_string()));
        let memory_limits = Some(human::join(",", memory_limits)).filter(|limits| !limits.is_empty());
        set("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", memory_limits);
        for name in HOSTFILE_VARIABLES {
            set(name, hostfile.map(str::to_owned));
        }
        if hostfile.is_some() && !all.iter().all(|placement| placement.exclusive) {
            for name in BINDING_VARIABLES {
                set(name, Some(std::env::var(name).unwrap_or_else(|_| "none".to_owned())));
            }
        }

        // Each placement runs a torchrun of its own, but for those of this machine that are taken together.
        let launchers = all.len() - self.own.len().saturating_sub(1);
        let master =
            all.first().map(|master| master.address.clone()).filter(|address| is_plain_host(address));
        for (name, value) in [
            // Grants that are close in time get different ports.
            (
                "MASTER_PORT",
                master.is_some().then(|| (FIRST_PORT + allocation.fencing_token % PORTS).to_string()),
            ),
            ("MASTER_ADDR", master),
            ("NNODES", (launchers > 0).then(|| launchers.to_string())),
            ("NODE_RANK", first.map(|index| index.to_string())),
            ("NPROC_PER_NODE", own_processes),
        ] {
            set(&format!("PET_{name}"), value.clone());
            set(name, value);
        }
        Ok(variables)
    }
}

/// Inside another allocation, those that do not apply are that one's and must go. Elsewhere they are the user's.
pub fn changes(mut variables: Variables, connection: &ClientArgs) -> Variables {
    let nested = env::var_os(ALLOCATION_VARIABLE).is_some();
    variables.retain(|(name, value)| value.is_some() || (nested && env::var_os(name).is_some()));
    variables.extend(connection.variables().into_iter().map(|(name, value)| (name.to_owned(), value)));
    variables
}

fn processes<'a>(placements: impl IntoIterator<Item = &'a pb::ResourceAllocated>) -> i64 {
    placements.into_iter().map(|placement| i64::from(placement.processes.max(1))).sum()
}

fn node_names(allocation: &pb::Allocation) -> Vec<&str> {
    let mut seen = std::collections::HashSet::new();
    let names = allocation.placements.iter().map(|placement| placement.node.as_str());
    names.filter(|&name| seen.insert(name)).collect()
}

/// `mpirun` hands it to `ssh`, so it must not read as an option, a user, or more than one word.
fn is_plain_host(address: &str) -> bool {
    address.parse::<IpAddr>().is_ok()
        || (address.starts_with(|c: char| c.is_ascii_alphanumeric())
            && address.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_and_addresses_are_plain() {
        for address in ["n1", "gpu-7.example.org", "192.0.2.1", "2001:db8::1", "my_node"] {
            assert!(is_plain_host(address), "{address}");
        }
        for address in ["", "-oProxyCommand=x", "a slots=9", "root@a", "a:22", "^a", "+n1", "a;b", "ü"] {
            assert!(!is_plain_host(address), "{address}");
        }
    }
}
