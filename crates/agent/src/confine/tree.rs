//! The cgroups of this node's allocations, kept as [`limits`] has them. Everything here blocks.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use allotment_resources::text::{format_millis, format_size};
use allotment_supervisor::confinement::{Opened, has_run_out};
use anyhow::{Context, ensure};
use tokio_util::sync::CancellationToken;

use super::cgroup::Cgroup;
use super::cores::{self, Cores, Cpus};
use super::devices::{self, Rule};
use super::limits::{self, CgroupNote, Grant};
use super::scratch::Scratch;
use crate::detect::{self, parse_list};
use crate::gpu::Wiring;

/// Of runs and of what they make themselves, in one allocation. Each takes some of the kernel's memory.
const MAX_BENEATH: &str = "4096";

#[derive(Default)]
pub struct Member {
    pub cgroup: Cgroup,
    pub record: CgroupNote,
    /// Cancelled when it leaves the tree.
    pub gone: CancellationToken,
    /// As its follower last saw it.
    pub is_populated: Arc<AtomicBool>,
    rules: Option<Vec<Rule>>,
}

pub struct Tree {
    work: Cgroup,
    shared: Cgroup,
    controllers: Vec<&'static str>,
    cores: Cores,
    pub scratch: Scratch,
    pub node: limits::Node,
    /// `None` if the agent may not restrict devices.
    pub wiring: Option<Wiring>,
    /// By the allocation's id, which is the cgroup's name.
    pub members: BTreeMap<String, Member>,
    written: HashMap<(Cgroup, &'static str), String>,
}

impl Tree {
    /// With the members that an earlier agent has left.
    pub fn adopt(root: &Cgroup, controllers: &[&'static str], scratch: Scratch) -> io::Result<Self> {
        let (work, enable) = (root.child("work"), format!("+{}", controllers.join(" +")));
        let shared = work.child("shared");
        for cgroup in [&work, &shared] {
            cgroup.create()?;
            cgroup.write("cgroup.subtree_control", &enable)?;
        }
        let (mut members, mut unseen) = (BTreeMap::new(), [work.children(), shared.children()].concat());
        while let Some(cgroup) = unseen.pop() {
            // A user may write notes only within a leaf, which is not searched.
            let is_member = cgroup != shared && !cgroup.name().starts_with(LEAF);
            if is_member {
                let record =
                    cgroup.note().and_then(|note| serde_json::from_slice(&note).ok()).unwrap_or_default();
                unseen.extend(cgroup.children());
                let member = Member { cgroup, record, ..Member::default() };
                members.insert(member.cgroup.name().to_owned(), member);
            }
        }
        let usable = detect::usable_cpus().unwrap_or_default();
        let allowed = work.read("cpuset.cpus.effective").ok().and_then(|list| parse_list(&list));
        let cores = Cores::read(
            Path::new("/sys/devices/system"),
            &allowed.map_or(usable.clone(), |it| &it & &usable),
        );
        let most =
            |name| std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok();
        let tasks = ["threads-max", "pid_max"].into_iter().filter_map(most).min().unwrap_or(i16::MAX as u64);
        let node = limits::Node { cpu_millis: 0, memory: 0, cpus: cores.all(), tasks };
        let wiring = devices::restrict(&work, &[]).ok().map(|()| Wiring::default());
        let (controllers, written) = (controllers.to_vec(), HashMap::new());
        Ok(Self { work, shared, controllers, cores, scratch, node, wiring, members, written })
    }

    /// The innermost that holds the process.
    pub fn member_of(&self, pid: i32) -> Option<&Member> {
        self.around(&Cgroup::of_process(pid).ok()?).next()
    }

    /// The innermost first.
    pub fn around<'a>(&'a self, cgroup: &Cgroup) -> impl Iterator<Item = &'a Member> + use<'a> {
        let member =
            |dir: &Path| self.members.get(dir.file_name()?.to_str()?).filter(|it| it.cgroup.0 == dir);
        Vec::from_iter(cgroup.0.ancestors().filter_map(member)).into_iter()
    }

    /// Adds a member, inside `outer` if that is given. It has no limits until the next [`apply`](Self::apply).
    pub fn add(&mut self, id: &str, grant: Grant, outer: Option<Cgroup>) -> io::Result<&Member> {
        let top = if grant.memory > 0 { &self.work } else { &self.shared };
        let cgroup = outer.as_ref().unwrap_or(top).child(id);
        cgroup.create()?;
        let member = Member { cgroup, ..Member::default() };
        let cgroup = &self.members.entry(id.to_owned()).or_insert(member).cgroup;
        // So that each run has its own count of kills for want of memory, and an inner one its own disk traffic.
        cgroup.write(
            "cgroup.subtree_control",
            if self.controllers.contains(&"io") { "+memory +io" } else { "+memory" },
        )?;
        cgroup.write("cgroup.max.descendants", MAX_BENEATH)?;
        self.change(id, |record| record.grant = grant)?;
        Ok(&self.members[id])
    }

    pub fn change(&mut self, id: &str, change: impl FnOnce(&mut CgroupNote)) -> io::Result<()> {
        let member = self.members.get_mut(id).ok_or(io::ErrorKind::NotFound)?;
        change(&mut member.record);
        member.cgroup.set_note(&serde_json::to_vec(&member.record)?)
    }

    /// After a resize. Pinned work keeps its CPUs if it cannot have as many as it should.
    pub fn regrant(&mut self, id: &str, grant: Grant) -> io::Result<()> {
        let Some(old) = self.members.get(id).map(|it| it.record.clone()).filter(|it| it.grant != grant)
        else {
            return Ok(());
        };
        let is_repinned = !old.cpus.is_empty() && old.grant.cpu_millis != grant.cpu_millis;
        self.change(id, |record| record.grant = grant)?;
        if is_repinned && let Err(error) = self.pin(id) {
            tracing::warn!("{id} stays on the CPUs {}: {error}", cores::list(&old.cpus));
        }
        self.apply()
    }

    pub fn pin(&mut self, id: &str) -> anyhow::Result<()> {
        ensure!(
            self.can_pin(),
            "this node's agent has no cpuset controller, which systemd gives only to system services"
        );
        let Member { cgroup, record: CgroupNote { grant, cpus: had, .. }, .. } = &self.members[id];
        ensure!(
            self.around(cgroup).count() == 1,
            "a run inside a run has the outer one's CPUs; give --pin to that"
        );
        let count = (grant.cpu_millis / 1000) as usize;
        ensure!(count > 0, "it has {} of a CPU; --pin takes whole ones", format_millis(grant.cpu_millis));
        if had.len() == count {
            return Ok(());
        }
        let taken: Cpus = self.members.values().flat_map(|it| &it.record.cpus - had).collect();
        let cards =
            self.wiring.iter().flat_map(|it| grant.gpus.iter().filter_map(|(_, id)| it.cards.get(id)));
        let mut near: Vec<_> =
            cards.filter_map(|card| card.numa_node).chain(self.cores.nodes_of(had)).collect();
        near.sort_unstable();
        near.dedup();
        let short =
            || format!("the node offers more CPUs than it has, and fewer than {count} are not pinned");
        let cpus = self.cores.pick(count, &taken, &near).with_context(short)?;
        Ok(self.change(id, |record| record.cpus = cpus)?)
    }

    pub fn can_pin(&self) -> bool {
        self.controllers.contains(&"cpuset") && !self.node.cpus.is_empty()
    }

    /// If it was granted scratch, and this user has no directory yet.
    pub fn make_scratch(&mut self, id: &str, uid: u32) -> anyhow::Result<()> {
        let record = &self.members[id].record;
        if record.grant.has_scratch && !record.scratch.contains_key(&uid) {
            let failed = || {
                format!(
                    "the agent cannot make scratch in {}; see its --scratch-dir",
                    self.scratch.dir.display()
                )
            };
            let dir = self.scratch.create(id, uid).with_context(failed)?;
            self.change(id, |record| _ = record.scratch.insert(uid, dir))?;
        }
        Ok(())
    }

    /// Writes what has changed. One failure keeps nothing else from being written.
    pub fn apply(&mut self) -> io::Result<()> {
        let records = self.members.values().map(|it| (&it.cgroup, &it.record)).collect();
        let (mut before, mut outcome) = (std::mem::take(&mut self.written), Ok(()));
        for (cgroup, file, value) in limits::limits(&records, &self.work, &self.shared, &self.node) {
            let key = (cgroup, file);
            let is_written = before.remove(&key).is_some_and(|it| it == value);
            match if is_written { Ok(()) } else { key.0.write(file, &value) } {
                // A controller that is not delegated has no files, and a kernel without swap none for that.
                Err(error) if error.kind() != io::ErrorKind::NotFound => outcome = Err(error),
                _ => _ = self.written.insert(key, value),
            }
        }
        let rules: Vec<_> = self.members.values().map(|member| self.rules(member)).collect();
        for (member, rules) in self.members.values_mut().zip(rules) {
            if let Some(rules) = rules.filter(|it| !it.is_empty() && Some(it) != member.rules.as_ref()) {
                outcome = devices::restrict(&member.cgroup, &rules)
                    .map(|()| member.rules = Some(rules))
                    .and(outcome);
            }
        }
        outcome
    }

    /// A run inside a run keeps the outer one's cards.
    fn cards<'a>(&'a self, member: &Member) -> Vec<&'a (i32, String)> {
        self.around(&member.cgroup).flat_map(|it| &it.record.grant.gpus).collect()
    }

    fn rules(&self, member: &Member) -> Option<Vec<Rule>> {
        let wiring = self.wiring.as_ref().filter(|it| !it.cards.is_empty() || !it.ranges.is_empty())?;
        devices::rules(wiring, &Vec::from_iter(self.cards(member).into_iter().map(|it| it.1.as_str())))
    }

    pub fn describe(&self, member: &Member, uid: u32) -> Opened {
        let mut cards: Vec<_> = self.cards(member).into_iter().map(|it| it.0).collect();
        cards.sort_unstable();
        cards.dedup();
        Opened {
            leaf: PathBuf::new(),
            scratch: self.around(&member.cgroup).find_map(|it| it.record.scratch.get(&uid)).cloned(),
            is_pinned: self.around(&member.cgroup).any(|it| !it.record.cpus.is_empty()),
            cards: member.rules.is_some().then_some(cards),
        }
    }

    /// Removes one that has no processes, with those inside it, and gives their scratch.
    pub fn remove(&mut self, id: &str) -> io::Result<Vec<PathBuf>> {
        let Some(cgroup) = self.members.get(id).map(|it| it.cgroup.clone()) else { return Ok(Vec::new()) };
        cgroup.remove()?;
        let removed: Vec<_> =
            self.members.extract_if(.., |_, it| cgroup.contains(&it.cgroup)).map(|it| it.1).collect();
        removed.iter().for_each(|it| it.gone.cancel());
        self.apply().unwrap_or_else(|error| tracing::warn!("cannot set a limit: {error}"));
        Ok(removed.into_iter().flat_map(|it| it.record.scratch.into_values()).collect())
    }
}

const LEAF: &str = "run-";

impl Member {
    /// Its name has the user, which is all the right that later calls need.
    pub fn leaf(&self, uid: u32, run: &str) -> Cgroup {
        self.cgroup.child(&format!("{LEAF}{uid}-{run}"))
    }

    /// Every user's of that name.
    pub fn leaves(&self, run: &str) -> Vec<Cgroup> {
        let is_it = |it: &Cgroup| it.name().starts_with(LEAF) && it.name().rsplit('-').next() == Some(run);
        self.cgroup.children().into_iter().filter(is_it).collect()
    }

    /// What to tell the owner, if the kernel has killed some of this leaf for want of memory.
    pub fn out_of_memory(&self, leaf: &Cgroup) -> Option<String> {
        has_run_out(&leaf.0).then_some(())?;
        // Linux tells the peak from 5.19 on.
        let (granted, peak) = (self.record.grant.memory, self.cgroup.number("memory.peak"));
        let reached = peak.map(|peak| format!(", and reached {}", format_size(peak))).unwrap_or_default();
        let more = format_size((2 * granted.max(peak.unwrap_or(0))).next_multiple_of(64 << 20).max(64 << 20))
            .replace(' ', "");
        let met_limit = self.cgroup.field("memory.events.local", "oom").is_some_and(|times| times > 0);
        Some(match (granted, format_size(granted)) {
            (0, _) => format!(
                "out of memory: it had no grant of memory, and so only what other work left{reached}. Ask for some, such as --memory {more}"
            ),
            (_, granted) if met_limit => {
                format!(
                    "out of memory: it was granted {granted}{reached}. Ask for more, such as --memory {more}"
                )
            }
            (_, granted) => format!(
                "out of memory: it was granted {granted}{reached}. What ran out is the node's memory, or that of a run around it"
            ),
        })
    }
}
