//! A run inside another. It uses what it asks for out of the outer run's share, as far as that has it, and gets
//! the rest from the broker. What it does not ask for, it sees as the outer run does.

mod amounts;
mod claim;
mod scope;

use std::{collections::BTreeSet, net::TcpListener, path::PathBuf, time::Duration};

use allotment_api::{HasAmounts, check, pb};
use allotment_client::{Answer, Client, Request};
use allotment_resources::{Amount, Demand, GpuAmount, INSIDE_TAG, is_instance};
use anyhow::Context;

use self::amounts::{Amounts, CPU};
pub use self::{claim::Claim, scope::Scope};
use crate::print::human;
use allotment_supervisor::share::{Share, summed};

/// Keeps an inner run's walltime within the outer one's, though it is granted a moment later.
const MARGIN: Duration = Duration::from_secs(1);

pub struct Inner {
    pub outer: Scope,
    path: PathBuf,
    request: Request,
    pub walltime: Option<Duration>,
    /// What all of its processes need of this node.
    demand: Option<Demand>,
    processes: i32,
    asked: Amounts,
    /// It names no amount, and takes one CPU only so that such runs take turns.
    is_bare: bool,
    /// It needs an allocation for all that it asks for.
    is_separate: bool,
    devices: Vec<pb::GpuDevice>,
}

impl Inner {
    /// `node` is the one that the request is pinned to.
    pub async fn new(
        (outer, path): (Scope, PathBuf),
        request: Request,
        node: Option<&str>,
        client: &Client,
    ) -> anyhow::Result<Self> {
        let given = request.as_pb();
        let checked = check::request(given)?;
        let first = checked.need.demands().next();
        let demand = first.map(|(demand, processes)| demand.times(processes));
        let processes = first.map_or(1, |(_, processes)| processes as i32);
        let is_elsewhere =
            demand.is_some() && (node.is_none() || outer.share.node().is_some_and(|it| Some(it) != node));
        let is_separate = is_elsewhere
            || (given.exclusive && !outer.share.placements().any(|placement| placement.exclusive))
            || !(given.parts.is_empty() && given.key.is_empty() && given.profiler_rules.is_empty())
            || !(given.tenant.is_empty() || given.tenant == outer.share.allocation.tenant);

        let mut asked = Amounts::of_request(demand.as_ref(), given);
        let gpu = demand.as_ref().and_then(|demand| demand.gpu.as_ref());
        let outer_cpu = outer.amounts().get(&CPU);
        let implies_cpu = demand.is_some() && checked.omits_cpu != 0 && processes == 1 && outer_cpu > 0;
        let is_bare = implies_cpu && asked.0.len() == 1 && gpu.is_none();
        if given.exclusive && !is_separate {
            // All of the CPUs, so that no other inner run has any.
            asked.add(&CPU, (outer_cpu - asked.get(&CPU)).max(0));
        } else if implies_cpu {
            let one = asked.get(&CPU);
            asked.add(&CPU, if is_bare { one.min(outer_cpu) } else { 0 } - one);
        }
        let devices = match node.filter(|_| gpu.is_some() && !outer.share.gpus.is_empty()) {
            Some(node) => client.node(node).await?.gpus,
            None => Vec::new(),
        };
        let walltime = checked.walltime;
        Ok(Self { outer, path, request, walltime, demand, processes, asked, is_bare, is_separate, devices })
    }

    /// Takes what is free of the outer share, and gives the request for the rest, if there is any.
    pub fn claim(&self) -> anyhow::Result<(Claim, Option<Request>)> {
        let take = || {
            let mut claim = Claim::open(&self.path)?;
            if !self.is_separate {
                let most_cpu = self.request.as_pb().max_cpu_millis.unwrap_or(0);
                claim.take_amounts(&self.outer.amounts(), &self.asked, most_cpu)?;
                if let Some(gpu) = self.demand.as_ref().and_then(|demand| demand.gpu.as_ref()) {
                    claim.take_gpus(&self.outer.share.gpus, gpu, &self.devices)?;
                }
            }
            std::io::Result::Ok(claim)
        };
        let claim = take().context("cannot share the enclosing run's grant")?;
        let rest = if self.is_separate { Some(self.request.as_pb().clone()) } else { self.rest(&claim) };
        let outer = &self.outer.share.allocation;
        let rest = rest.map(|mut rest| {
            if rest.tenant.is_empty() {
                rest.tenant.clone_from(&outer.tenant);
            }
            if rest.booking.is_empty() && rest.tenant == outer.tenant {
                rest.booking.clone_from(&outer.booking);
            }
            // It ends with the outer run, so it gives way to what that gives way to.
            if outer.preemptible && !rest.preemptible {
                (rest.preemptible, rest.priority) = (true, outer.priority);
                rest.ttl_ms = rest.ttl_ms.or(outer.ttl_ms);
            }
            let mut request = self.request.clone();
            *request.as_pb_mut() = rest;
            request
        });
        Ok((claim, rest))
    }

    fn rest(&self, claim: &Claim) -> Option<pb::ResourceRequest> {
        let (given, mut amounts) = (self.request.as_pb(), self.asked.clone());
        claim.amounts.0.iter().for_each(|(resource, amount)| amounts.add(resource, -amount));
        let asked = self.demand.as_ref().and_then(|demand| demand.gpu.as_ref());
        let gpu = asked.filter(|&asked| claim.gpus.len() < claim::count(asked)).map(|asked| {
            let mut gpu = given.gpu.clone().unwrap_or_default();
            if matches!(asked.amount, GpuAmount::Cards { .. }) {
                gpu.count = (claim::count(asked) - claim.gpus.len()) as i32;
            }
            // Asked for alone, the last card could be a MIG instance.
            if asked.no_instances
                && gpu.models.is_empty()
                && self.devices.iter().any(|it| is_instance(&it.id))
            {
                let cards = self.devices.iter().filter(|it| !is_instance(&it.id) && !it.model.is_empty());
                gpu.models = cards.map(|it| it.model.clone()).collect::<BTreeSet<_>>().into_iter().collect();
            }
            gpu
        });
        if amounts.0.is_empty() && gpu.is_none() {
            return None;
        }
        let counted = amounts.to_request();
        let (units, mut rest) = (counted.amounts(), check::split_terms(given).0);
        (rest.pools, rest.walltime_ms) = (counted.pools, self.walltime.map(|it| it.as_millis() as i64));
        if !amounts.concerns_a_node() && gpu.is_none() {
            return Some(rest);
        }
        // With no CPU shared, the broker has the range or the tenant's default to apply.
        let is_cpu_as_given = self.processes == 1
            && given.job.is_none()
            && claim.amounts.get(&CPU) == 0
            && amounts.get(&CPU) > 0;
        let mut rest = pb::ResourceRequest {
            resources: counted.resources,
            gpu,
            image: given.image.clone(),
            selector: given.selector.clone(),
            min_performance: given.min_performance,
            ..rest.with_amounts(|amount| units[amount])
        };
        if is_cpu_as_given {
            (rest.cpu_millis, rest.max_cpu_millis) = (given.cpu_millis, given.max_cpu_millis);
        }
        Some(rest)
    }

    /// The rejection of a request that would wait for an enclosing run to end, which waits for this one.
    pub async fn deadlock(&self, rest: &Request, client: &Client) -> Option<pb::Rejection> {
        rest.waits().filter(|wait| !wait.for_nodes)?;
        let mut both = Request::new();
        *both.as_pb_mut() = self.outer.beside(rest.as_pb());
        let Ok(Answer::Rejected(rejection)) = client.dry_run(&both).await else { return None };
        // Another tenant's quota does not count what the outer run holds.
        let is_sure = !rejection.search_limit_reached
            && (rejection.quota.is_empty() || rest.as_pb().tenant == self.outer.share.allocation.tenant);
        (rejection.kind() == pb::RejectionKind::Never && is_sure).then(|| pb::Rejection {
            kind: rejection.kind,
            message: format!(
                "it can never fit beside {}, the grant of the run that it is inside; ask for less, or start it \
                 outside that run",
                self.outer.share.allocation.id
            ),
            ..Default::default()
        })
    }

    /// A request before it in the queue may be waiting for the outer run. So one that has to wait gets the outer
    /// run's walltime, which it cannot outlast, or names that run if it has none.
    pub async fn able_to_pass(&self, rest: Request, client: &Client) -> Request {
        let must_wait = rest.waits().is_some()
            && matches!(client.dry_run(&rest).await, Ok(Answer::Rejected(why)) if why.kind() == pb::RejectionKind::NotNow);
        if !must_wait {
            return rest;
        }
        let id = &self.outer.share.allocation.id;
        let outer = client.allocation(id).await;
        let left =
            outer.ok().and_then(|outer| outer.walltime_left_ms?.try_into().ok()).map(Duration::from_millis);
        let able = match left {
            None => rest.clone().tag(INSIDE_TAG, id),
            Some(_) if self.walltime.is_some() => return rest,
            Some(left) => rest.clone().walltime(left.saturating_sub(MARGIN).max(MARGIN)),
        };
        // Its tenant's quota may forbid that walltime, or it may have no room for another tag.
        match client.dry_run(&able).await {
            Ok(Answer::Rejected(why)) if why.kind() == pb::RejectionKind::Never => rest,
            Ok(_) => able,
            Err(_) => rest,
        }
    }

    /// What the command has: the outer share, with what was asked for replaced by what was claimed and `added`.
    pub fn share(&self, claim: &Claim, added: Option<&Share>) -> Share {
        let outer = &self.outer.share;
        let mut got = if self.is_bare { Amounts::default() } else { claim.amounts.clone() };
        added
            .iter()
            .flat_map(|added| Amounts::of_share(added).0)
            .for_each(|(it, amount)| got.add(&it, amount));
        let gpus = summed(claim.gpus.iter().chain(added.iter().flat_map(|added| &added.gpus)));
        let is_placed = got.concerns_a_node() || !gpus.is_empty();

        let mut share = match added.filter(|added| !added.allocation.placements.is_empty()) {
            Some(added) => added.clone(),
            None if is_placed => {
                let placements = outer.placements().take(1).cloned().collect();
                // Runs side by side in one allocation must not meet at its port.
                let port = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr());
                let port = port.map_or(outer.allocation.port, |address| address.port().into());
                Share::of_node(&pb::Allocation { placements, port, ..outer.allocation.clone() }, outer.node())
            }
            None => outer.clone(),
        };
        share.gpus = if gpus.is_empty() { outer.gpus.clone() } else { gpus };
        let mut amounts = self.outer.amounts();
        amounts.0.extend(got.0);
        let amounts = amounts.to_request();
        if let (&[index], true) = (&share.own[..], is_placed) {
            let placement = &mut share.allocation.placements[index as usize];
            Amount::ALL.into_iter().for_each(|amount| placement.set_amount(amount, amounts.amount(amount)));
            placement.resources = amounts.resources;
            if !self.is_separate {
                placement.processes = self.processes;
            }
        }
        share.allocation.pools = amounts.pools;

        // The agent counts the command's use under this id, so it is that of the cards, or else of the CPUs.
        let is_main = |added: &&Share| {
            let has_cpu = human::total(&added.allocation).cpu_millis > 0;
            self.is_separate
                || outer.own.is_empty()
                || !added.gpus.is_empty()
                || (has_cpu && share.gpus.is_empty())
        };
        let pb::Allocation { id, fencing_token, tenant, .. } =
            added.filter(is_main).unwrap_or(outer).allocation.clone();
        Share { allocation: pb::Allocation { id, fencing_token, tenant, ..share.allocation }, ..share }
    }
}
