//! The other agents of this machine, whichever users run them and whichever brokers they report to.
//!
//! Each says what it offers in the names of abstract Unix sockets, `allotment/AGENT/FACT`. Those need no
//! directory that all users may write, end with their process, and can be listed while it is suspended.

use std::collections::BTreeMap;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use allotment_api::pb;
use allotment_client::Brokers;
use allotment_resources::GpuDevice;
use allotment_resources::text::printable;
use tokio::sync::watch;

use crate::Error;

const PREFIX: &str = "allotment/";

/// What this agent tells the others, for as long as it is kept.
#[derive(Debug)]
pub struct Notice {
    agent: String,
    /// Whether cards count whose ids mean something only on their node.
    lists_every_gpu: bool,
    /// By fact.
    sockets: BTreeMap<String, UnixDatagram>,
}

impl Notice {
    pub fn post(report: &pb::NodeCapacity, lists_every_gpu: bool) -> Self {
        let agent = format!("{:08x}", rand::random::<u32>());
        let mut notice = Self { agent, lists_every_gpu, sockets: BTreeMap::new() };
        notice.add(cpus_fact());
        notice.list_gpus(report);
        notice
    }

    /// A list that is too long for a socket's name gives way to its first address.
    pub fn name_brokers(&mut self, brokers: &Brokers) {
        let mut lists = std::iter::once(brokers.clone()).chain(brokers.each());
        lists.any(|brokers| self.add(format!("broker/{brokers}")));
    }

    /// Keeps the list of cards current, since a driver may come up after the agent.
    pub async fn follow(mut self, mut reports: watch::Receiver<pb::NodeCapacity>) {
        while reports.changed().await.is_ok() {
            self.list_gpus(&reports.borrow_and_update());
        }
    }

    /// Fails if another agent offers one of the report's cards or, where this one offers `all_cpus`, any CPU.
    /// The notice is posted first, so of two agents that start together at least one sees the other.
    pub fn check(&self, report: &pb::NodeCapacity, all_cpus: bool) -> Result<(), Error> {
        let table = std::fs::read("/proc/net/unix").unwrap_or_default();
        let table = String::from_utf8_lossy(&table);
        let names = table.lines().filter_map(|line| line.split_once(" @")?.1.strip_prefix(PREFIX));
        let facts: Vec<_> =
            names.filter_map(|name| name.split_once('/')).filter(|(agent, _)| *agent != self.agent).collect();
        let shared_gpu = facts.iter().find_map(|&(agent, fact)| {
            let (index, id) = fact.strip_prefix("gpu/")?.split_once('/')?;
            let is_it = |gpu: &&pb::GpuDevice| {
                let has_only_index = GpuDevice::is_index(id) || GpuDevice::is_index(&gpu.id);
                gpu.id == id || (has_only_index && index.parse() == Ok(gpu.index))
            };
            Some((agent, format!("GPU {}", self.listed(report).find(is_it)?.index)))
        });
        let cpus = all_cpus.then(cpus_fact);
        let shared_cpus = facts.iter().find(|(_, fact)| Some(*fact) == cpus.as_deref());
        let Some((other, what)) = shared_gpu.or(shared_cpus.map(|&(agent, _)| (agent, "CPUs".to_owned())))
        else {
            return Ok(());
        };
        let mut own_facts = facts.iter().filter(|(agent, _)| *agent == other);
        let brokers = own_facts.find_map(|(_, fact)| printable(fact.strip_prefix("broker/")?).parse().ok());
        Err(Error::Offered { what, brokers })
    }

    fn listed<'a>(&self, report: &'a pb::NodeCapacity) -> impl Iterator<Item = &'a pb::GpuDevice> + use<'a> {
        let every = self.lists_every_gpu;
        report.gpus.iter().filter(move |gpu| every || GpuDevice::uuid(&gpu.id).is_some())
    }

    fn list_gpus(&mut self, report: &pb::NodeCapacity) {
        let facts: Vec<_> = self.listed(report).map(|gpu| format!("gpu/{}/{}", gpu.index, gpu.id)).collect();
        self.sockets.retain(|fact, _| !fact.starts_with("gpu/") || facts.contains(fact));
        facts.into_iter().for_each(|fact| _ = self.add(fact));
    }

    /// Says whether the fact is now posted.
    fn add(&mut self, fact: String) -> bool {
        let name = SocketAddr::from_abstract_name(format!("{PREFIX}{}/{fact}", self.agent));
        let socket = name.and_then(|name| UnixDatagram::bind_addr(&name));
        socket.map(|socket| self.sockets.insert(fact, socket)).is_ok()
    }
}

/// CPUs have no ids, and throwaway brokers share them without harm. So agents that have different temporary
/// directories, as those of two tests do, are compared only by their cards.
fn cpus_fact() -> String {
    let dir: std::path::PathBuf = std::env::temp_dir().components().collect();
    format!("cpus/{:.16}", blake3::hash(dir.as_os_str().as_bytes()).to_hex().as_str())
}
