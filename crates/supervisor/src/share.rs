//! One machine's share of an allocation, and its hostfile.

use std::net::IpAddr;

use allotment_proto::pb;
use allotment_resources::text::printable;

/// A message, so that a run can hand it to the runs inside it.
#[derive(Clone, prost::Message)]
pub struct Share {
    #[prost(message, required, tag = 1)]
    pub allocation: pb::Allocation,
    /// Indexes of the placements that are this machine's.
    #[prost(uint32, repeated)]
    pub own: Vec<u32>,
    /// The cards that the command may use here.
    #[prost(message, repeated)]
    pub gpus: Vec<pb::GpuAllocated>,
}

impl Share {
    pub fn new(allocation: &pb::Allocation, is_own: impl Fn(&pb::ResourceAllocated) -> bool) -> Self {
        let own = (0..).zip(&allocation.placements).filter(|(_, placement)| is_own(placement));
        Self {
            allocation: allocation.clone(),
            own: own.clone().map(|(index, _)| index).collect(),
            gpus: summed(own.flat_map(|(_, placement)| &placement.gpus)),
        }
    }

    /// One placement.
    pub fn of_placement(allocation: &pb::Allocation, index: usize) -> Self {
        Self::new(allocation, |it| allocation.placements.get(index).is_some_and(|own| std::ptr::eq(own, it)))
    }

    /// All that the allocation has on `node`.
    pub fn of_node(allocation: &pb::Allocation, node: Option<&str>) -> Self {
        Self::new(allocation, |placement| Some(placement.node.as_str()) == node)
    }

    pub fn placements(&self) -> impl Iterator<Item = &pb::ResourceAllocated> + Clone {
        self.own.iter().filter_map(|&index| self.allocation.placements.get(index as usize))
    }

    pub fn node(&self) -> Option<&str> {
        self.placements().next().map(|placement| placement.node.as_str())
    }

    pub fn node_names(&self) -> Vec<&str> {
        let mut seen = std::collections::HashSet::new();
        let names = self.allocation.placements.iter().map(|placement| placement.node.as_str());
        names.filter(|&name| seen.insert(name)).collect()
    }

    /// Each placement runs a torchrun of its own, but for those of this machine that are taken together.
    pub fn launchers(&self) -> usize {
        self.allocation.placements.len() - self.own.len().saturating_sub(1)
    }

    /// The first placement's address, if it is fit for a command.
    pub fn master(&self) -> Option<&str> {
        let first = self.allocation.placements.first();
        first.map(|master| master.address.as_str()).filter(|address| is_plain_host(address))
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
}

/// A card of which there are several fractions comes once, with their sum.
pub fn summed<'a>(parts: impl Iterator<Item = &'a pb::GpuAllocated>) -> Vec<pb::GpuAllocated> {
    let mut gpus = Vec::<pb::GpuAllocated>::new();
    for gpu in parts {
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

pub fn processes<'a>(placements: impl IntoIterator<Item = &'a pb::ResourceAllocated>) -> i64 {
    placements.into_iter().map(|placement| i64::from(placement.processes.max(1))).sum()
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
