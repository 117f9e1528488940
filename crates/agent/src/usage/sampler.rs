//! The thread that samples: it passes over the cards and the processes, and hands on what is due.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use allotment_api::pb;
use allotment_supervisor::Machine;
use foldhash::{HashMap, HashSet};
use procfs::CurrentSI;
use tokio::sync::{mpsc, watch};

use super::confined::Confined;
use super::gpus::Gpus;
use super::meter::Meter;
use super::orders::Orders;
use super::table::{Pass, Table};
use super::totals::{Claim, ProcessTotals};
use crate::confine::Confinement;
use crate::gpu::Driver;

/// One pass finds a command and the next measures it, so its usage shows within a second.
const LONGEST_INTERVAL: Duration = Duration::from_millis(500);
/// Linux gives the host's pid namespace this number.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub struct Sampler {
    table: Table,
    confined: Confined,
    gpus: Gpus,
    /// Whether /proc shows every process of the machine.
    sees_all: bool,
    cores: u32,
    /// By allocation.
    meters: HashMap<String, Meter>,
    /// The claims that the list lacked at the last pass.
    unlisted: HashSet<Claim>,
    /// Unset before the first pass, and after one that failed.
    passed: Option<Instant>,
    reported: Instant,
}

impl Sampler {
    pub fn new(
        node: &str,
        machine: &Machine,
        driver: Driver,
        daemons: Vec<String>,
        report: watch::Sender<pb::NodeCapacity>,
        confinement: Option<Arc<Confinement>>,
    ) -> Self {
        let on_host = Machine::this().pid_namespace == HOST_PID_NAMESPACE;
        Self {
            table: Table::new(node),
            confined: Confined::new(confinement),
            gpus: Gpus::new(driver, daemons, on_host, report),
            sees_all: machine.pid_namespace == HOST_PID_NAMESPACE,
            cores: procfs::KernelStats::current().map_or(u32::MAX, |stats| stats.cpu_time.len() as u32),
            meters: HashMap::default(),
            unlisted: HashSet::default(),
            passed: None,
            reported: Instant::now(),
        }
    }

    /// Does nothing until a broker has given orders, and returns when the link is gone.
    pub fn run(mut self, orders: &watch::Receiver<Option<Orders>>, batches: &mpsc::Sender<Vec<pb::Samples>>) {
        let (mut last, mut failing) = (None::<Instant>, false);
        while !batches.is_closed() {
            let Some(orders) = orders.borrow().clone() else {
                thread::park_timeout(LONGEST_INTERVAL);
                continue;
            };
            let (now, interval) = (Instant::now(), interval(&orders));
            let due = last.map_or(now, |last| last + interval);
            if due > now {
                thread::park_timeout(due - now);
                continue;
            }
            // It keeps the beat, but does not make up for passes that it missed.
            last = Some(if now - due < interval / 2 { due } else { now });
            let batch = self.pass(&orders, interval);
            if let (Err(error), false) = (&batch, failing) {
                tracing::warn!("cannot list this machine's processes, so no usage is sampled: {error}");
            }
            failing = batch.is_err();
            if let Ok(Some(batch)) = batch {
                _ = batches.try_send(batch);
            }
        }
    }

    /// Gives what to send, if a message is due.
    fn pass(&mut self, orders: &Orders, interval: Duration) -> std::io::Result<Option<Vec<pb::Samples>>> {
        let (grants, last) = (&orders.grants, self.passed.take());
        // The cards first, so that the table has the processes that they name.
        self.gpus.look(grants);
        let now = Instant::now();
        let mut unlisted = HashSet::from_iter(self.confined.look(grants, now));
        let needs_table = !self.confined.covers(grants) || self.gpus.has_clients();
        let pass = if needs_table { self.table.pass(now)? } else { Pass::default() };
        self.passed = Some(now);
        let shares = self.gpus.judge(&self.table, &self.confined, orders, now);
        let Some(span) = last.map(|last| now - last) else { return Ok(None) };

        let mut tallies = vec![ProcessTotals::default(); grants.list.len()];
        for (claim, tally) in pass.tallies {
            match grants.find(&claim) {
                Some(grant) => tallies[grant].add(&tally),
                None => _ = unlisted.insert(claim),
            }
        }
        // Before the period is over, so that the link has no need for a message of its own.
        let is_report = now + interval * 3 / 2 >= self.reported + orders.report_period;
        let is_blind = pass.has_opaque || !self.sees_all;
        let unix_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
        let (mut before, mut batch) = (std::mem::take(&mut self.meters), Vec::new());
        for ((grant, mut tally), shares) in grants.list.iter().zip(tallies).zip(shares) {
            let known = before.remove_entry(&grant.allocation_id);
            let (id, mut meter) = known.unwrap_or_else(|| (grant.allocation_id.clone(), Meter::default()));
            // More than the machine could give was inherited from children that were counted elsewhere.
            tally.gained.cpu_ns =
                tally.gained.cpu_ns.min((span.as_nanos() as u64).saturating_mul(self.cores.into()));
            // A cgroup's first pass is only a baseline.
            let passes = self.confined.passes(&id);
            let has_begun = !grant.has_rules
                && passes.map_or(tally.processes > 0 && !meter.has_processes(), |it| it == 2);
            if has_begun {
                meter = Meter::default();
            }
            meter.add(span, tally, is_blind && may_have_more(grant, &tally), &shares);
            let is_due =
                if grant.has_rules { meter.span + interval / 2 >= orders.sample_period } else { is_report };
            if (is_due || has_begun) && passes != Some(1) {
                let mut sample = meter.take(unix_ms);
                self.confined.fill(&id, &mut sample, now);
                batch.push(pb::Samples { allocation_id: id.clone(), samples: vec![sample] });
            }
            self.meters.insert(id, meter);
        }
        if is_report {
            self.reported = now;
        }
        let wants_list = !unlisted.is_subset(&self.unlisted) || self.gpus.await_list();
        self.unlisted = unlisted;
        Ok((wants_list || !batch.is_empty()).then_some(batch))
    }
}

/// A whole number of them makes a sample period.
fn interval(orders: &Orders) -> Duration {
    if !orders.grants.list.iter().any(|grant| grant.has_rules) {
        return LONGEST_INTERVAL;
    }
    orders.sample_period / orders.sample_period.div_duration_f64(LONGEST_INTERVAL).ceil() as u32
}

/// Whether its work is likely to be among the processes that the agent cannot read, if there are any.
fn may_have_more(grant: &pb::Sampled, tally: &ProcessTotals) -> bool {
    let runtime = grant.holder.as_ref().map(pb::Holder::container_runtime).unwrap_or_default();
    tally.processes == 0 || tally.starts_containers || runtime != pb::ContainerRuntime::Unspecified
}
