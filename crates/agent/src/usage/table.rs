//! The machine's processes, pass after pass, and whose work each is.
//!
//! A process is classified when it is first seen and when it starts another program. One whose CPU clock
//! stands still has done nothing, so a pass reads no file of it.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use allotment_supervisor::{CpuClock, Mark, Part};
use foldhash::{HashMap, HashSet};
use procfs::process::{Stat, StatFlags};

use super::proc;
use super::totals::{Claim, Counts, ProcessTotals};

/// A sleeping process can still lose memory to the kernel, and a kernel thread its id to a process.
const REREAD: Duration = Duration::from_secs(30);
/// Between looks at what a process shares.
const SHARES_PERIOD: Duration = Duration::from_secs(2);
/// Those looks take one part in this many of the time, at most.
const SHARES_TIME_PART: u32 = 50;
/// Its containers are not its descendants.
const ENGINE_CLIENT: &str = "docker";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Role {
    #[default]
    Ordinary,
    /// What it reaps counts, and it does not.
    Keeper,
    /// A wrapper or a witness.
    Supervisor,
    Kernel,
}

#[derive(Debug, Clone, Default)]
pub struct Kind {
    pub claim: Option<Claim>,
    /// It has no claim that the agent may read, and could have one.
    pub opaque: bool,
    /// Its name, without its directory and its arguments.
    pub program: String,
    role: Role,
    /// Its keeper runs it for another node of this machine.
    elsewhere: bool,
}

#[derive(Debug)]
pub struct Entry {
    pub kind: Kind,
    pub stat: Stat,
    clock: CpuClock,
    cpu: Duration,
    storage: Option<[u64; 2]>,
    waits_for_disk: bool,
    read_at: Instant,
    /// The resident bytes that fall to other processes, and when they were read.
    others_share: Option<(Instant, u64)>,
}

impl Entry {
    /// The claim under which it is counted.
    fn account(&self) -> Option<&Claim> {
        self.kind.claim.as_ref().filter(|_| !self.kind.elsewhere && self.kind.role != Role::Supervisor)
    }

    fn counts(&self) -> Counts {
        let ticks = u64::try_from(self.stat.cutime + self.stat.cstime).unwrap_or(0);
        let [read, written] = self.storage.unwrap_or_default();
        Counts { cpu_ns: ticks * (1_000_000_000 / procfs::ticks_per_second()), read, written }
    }

    fn is_at_work(&self) -> bool {
        self.kind.role == Role::Ordinary && allotment_supervisor::runs(&self.stat)
    }

    fn resident_bytes(&self) -> u64 {
        self.stat.rss * procfs::page_size()
    }

    fn read_storage(&mut self) {
        // A zombie's may be closed to all but root.
        let storage = self.kind.claim.as_ref().and_then(|_| proc::storage(self.stat.pid)).or(self.storage);
        let moved = std::mem::replace(&mut self.storage, storage) != storage;
        self.waits_for_disk = self.stat.state == 'D'
            || (moved && self.stat.num_threads > 1 && proc::a_thread_waits(self.stat.pid));
    }

    /// Counts what it has used since it had these totals.
    fn credit(&self, tallies: &mut HashMap<Claim, ProcessTotals>, cpu: Duration, counts: Counts) {
        let Some(claim) = self.account() else { return };
        let tally = tallies.entry(claim.clone()).or_default();
        tally.gained = tally.gained.plus(self.counts().minus(counts));
        if self.kind.role == Role::Ordinary {
            tally.own_cpu += self.cpu.saturating_sub(cpu);
        }
    }
}

/// What one pass found.
#[derive(Debug, Default)]
pub struct Pass {
    pub tallies: HashMap<Claim, ProcessTotals>,
    /// Some process may belong to any allocation.
    pub has_opaque: bool,
}

#[derive(Debug)]
pub struct Table {
    node: String,
    entries: HashMap<i32, Entry>,
    arrears: HashMap<Claim, Counts>,
    /// When the time that went into reading shares is paid off.
    shares_paid: Instant,
}

impl Table {
    pub fn new(node: &str) -> Self {
        Self {
            node: node.to_owned(),
            entries: HashMap::default(),
            arrears: HashMap::default(),
            shares_paid: Instant::now(),
        }
    }

    pub fn get(&self, pid: u32) -> Option<&Entry> {
        self.entries.get(&pid.try_into().ok()?)
    }

    /// A process that is new counts with its whole life, so the first pass is only a baseline.
    ///
    /// The listing follows the reading, so that a child whose totals a parent shows is known to be gone.
    pub fn pass(&mut self, now: Instant) -> io::Result<Pass> {
        let mut pass = Pass::default();
        let replaced = self.read_known(now, &mut pass.tallies);
        let listed = proc::pids()?;
        let kept: HashSet<_> = listed.iter().filter(|pid| !replaced.contains(pid)).collect();
        let gone = self.entries.extract_if(|pid, _| !kept.contains(pid)).collect();
        self.bury(&gone, &mut pass.tallies);
        self.admit(&listed, now, &mut pass);

        for entry in self.entries.values().filter(|entry| entry.is_at_work()) {
            pass.has_opaque |= entry.kind.opaque;
            if let Some(claim) = entry.account() {
                let tally = pass.tallies.entry(claim.clone()).or_default();
                tally.processes += 1;
                tally.memory_bytes += entry.resident_bytes();
                tally.waits_for_disk |= entry.waits_for_disk;
                tally.storage_hidden |= entry.storage.is_none();
                tally.starts_containers |= entry.stat.comm == ENGINE_CLIENT;
            }
        }
        self.divide_shared_pages(now, &mut pass.tallies);
        let arrears = std::mem::take(&mut self.arrears);
        for (claim, tally) in &mut pass.tallies {
            let left = tally.settle(arrears.get(claim).copied().unwrap_or_default());
            self.arrears.extend((left != Counts::default()).then(|| (claim.clone(), left)));
        }
        Ok(pass)
    }

    /// Forked workers share most of their pages, which must count once. The longest unread go first.
    fn divide_shared_pages(&mut self, now: Instant, tallies: &mut HashMap<Claim, ProcessTotals>) {
        let mut counted: Vec<_> = self
            .entries
            .values_mut()
            .filter(|entry| entry.account().is_some() && entry.is_at_work())
            .collect();
        counted.sort_by_key(|entry| entry.others_share);
        for entry in counted {
            let tally = entry.account().and_then(|claim| tallies.get_mut(claim));
            let Some(tally) = tally.filter(|tally| tally.processes > 1) else { continue };
            let is_due = entry.others_share.is_none_or(|(read, _)| now - read >= SHARES_PERIOD);
            if is_due && self.shares_paid < now + SHARES_PERIOD {
                let began = Instant::now();
                entry.others_share = Some((now, proc::others_share(entry.stat.pid).unwrap_or(0)));
                self.shares_paid = self.shares_paid.max(now) + began.elapsed() * SHARES_TIME_PART;
            }
            tally.memory_bytes -=
                entry.others_share.map_or(0, |(_, bytes)| bytes.min(entry.resident_bytes()));
        }
    }

    /// Returns the ids that have passed to other processes.
    fn read_known(&mut self, now: Instant, tallies: &mut HashMap<Claim, ProcessTotals>) -> HashSet<i32> {
        let (mut replaced, mut wrappers) = (HashSet::default(), Vec::new());
        for (&pid, entry) in &mut self.entries {
            let is_due = now - entry.read_at >= REREAD;
            if entry.kind.role == Role::Kernel && !is_due {
                continue;
            }
            let Some(cpu) = entry.clock.read().filter(|cpu| is_due || *cpu != entry.cpu) else { continue };
            let Some(stat) = proc::stat(pid) else { continue };
            if stat.starttime != entry.stat.starttime {
                replaced.insert(pid);
                continue;
            }
            if entry.kind.role != Role::Kernel && !is_same_program(&stat, &entry.stat) {
                entry.kind = classify(&stat, Some(&entry.kind), &self.node);
                entry.others_share = None;
                wrappers.extend((entry.kind.role == Role::Keeper).then_some(stat.ppid));
                // What it moved before it had a claim is nobody's.
                entry.storage =
                    entry.storage.or_else(|| entry.kind.claim.as_ref().and_then(|_| proc::storage(pid)));
            }
            let before = (entry.cpu, entry.counts());
            (entry.stat, entry.cpu, entry.read_at) = (stat, cpu, now);
            entry.read_storage();
            entry.credit(tallies, before.0, before.1);
        }
        wrappers.into_iter().for_each(|pid| self.note_wrapper(pid));
        replaced
    }

    /// Each leaves a debt with its nearest living ancestor, who has inherited its totals.
    fn bury(&mut self, gone: &HashMap<i32, Entry>, tallies: &mut HashMap<Claim, ProcessTotals>) {
        for entry in gone.values() {
            let line = std::iter::successors(Some(entry), |child| gone.get(&child.stat.ppid));
            // Bounded, since ids that were reused can close a circle.
            let heir = line.take(gone.len()).last().and_then(|last| self.entries.get(&last.stat.ppid));
            if let Some(claim) = heir.and_then(Entry::account) {
                let own = Counts { cpu_ns: entry.cpu.as_nanos() as u64, ..Counts::default() };
                let tally = tallies.entry(claim.clone()).or_default();
                tally.owed = tally.owed.plus(entry.counts()).plus(own);
            }
        }
        for orphan in self.entries.values_mut().filter(|entry| gone.contains_key(&entry.stat.ppid)) {
            orphan.stat.ppid = proc::stat(orphan.stat.pid).map_or(0, |stat| stat.ppid);
        }
    }

    fn admit(&mut self, listed: &[i32], now: Instant, pass: &mut Pass) {
        let mut born = Vec::new();
        for &pid in listed.iter().filter(|pid| !self.entries.contains_key(pid)) {
            let Some((clock, cpu)) = CpuClock::of(pid).and_then(|clock| Some((clock, clock.read()?))) else {
                continue;
            };
            match proc::stat(pid) {
                Some(stat) => born.push((stat, clock, cpu)),
                None => pass.has_opaque |= clock.read().is_some(),
            }
        }
        // Parents first.
        born.sort_by_key(|(stat, ..)| (stat.starttime, stat.pid));
        for (stat, clock, cpu) in born {
            let kind = classify(&stat, self.entries.get(&stat.ppid).map(|parent| &parent.kind), &self.node);
            if kind.role == Role::Keeper {
                self.note_wrapper(stat.ppid);
            }
            let mut entry = Entry {
                kind,
                stat,
                clock,
                cpu,
                storage: None,
                waits_for_disk: false,
                read_at: now,
                others_share: None,
            };
            entry.read_storage();
            entry.credit(&mut pass.tallies, Duration::ZERO, Counts::default());
            self.entries.insert(entry.stat.pid, entry);
        }
    }

    /// A keeper's child looks like a keeper until it has started its program.
    fn note_wrapper(&mut self, pid: i32) {
        if let Some(entry) = self.entries.get_mut(&pid).filter(|entry| entry.kind.role == Role::Ordinary) {
            entry.kind.role = Role::Supervisor;
        }
    }
}

/// Where the environment's place is hidden, the name and the flag still tell of most execs.
fn is_same_program(one: &Stat, other: &Stat) -> bool {
    let signs = |stat: &Stat| (stat.env_start, stat.env_end, stat.flags & StatFlags::PF_FORKNOEXEC.bits());
    signs(one) == signs(other) && one.comm == other.comm
}

/// `before` is its parent's kind, or its own before an exec.
fn classify(stat: &Stat, before: Option<&Kind>, own_node: &str) -> Kind {
    if stat.flags & StatFlags::PF_KTHREAD.bits() != 0 {
        return Kind { role: Role::Kernel, ..Kind::default() };
    }
    let arguments = proc::arguments(stat.pid);
    // A program may write anything over its first argument.
    let program = arguments.split(['\0', ' ']).next().and_then(|path| path.rsplit('/').next());
    let mut kind = Kind {
        program: program.filter(|name| !name.is_empty()).unwrap_or(&stat.comm).to_owned(),
        claim: before.and_then(|before| before.claim.clone()),
        elsewhere: before.is_some_and(|before| before.elsewhere),
        ..Kind::default()
    };
    match Part::of(arguments.split_terminator('\0')) {
        Some(Part::Keeper { allocation, node }) => {
            (kind.role, kind.claim) = (Role::Keeper, allocation.map(|id| Claim::Id(id.into())));
            kind.elsewhere = node.is_some_and(|node| node != own_node);
        }
        Some(Part::Witness) => kind.role = Role::Supervisor,
        None => {
            let named = proc::allocation(stat.pid);
            let is_hidden = named.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
            let named = named.ok().flatten().map(|id| Claim::Id(id.into()));
            if named.is_some() && named != kind.claim {
                (kind.claim, kind.elsewhere) = (named, false);
            }
            kind.claim = kind.claim.or_else(|| Mark::of_work(stat.pid).map(|mark| Claim::Mark(mark.0)));
            kind.opaque = is_hidden && kind.claim.is_none();
        }
    }
    kind
}

#[cfg(test)]
mod tests;
