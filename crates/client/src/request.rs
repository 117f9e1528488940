//! The builder for a request for resources.

use std::{sync::LazyLock, time::Duration};

use allotment_proto::pb;

use crate::{
    Gang, Job, Rule,
    message::{amount_setters, message, millis, owner_setters, setters, signed, small},
};

/// Outlasts a restart of the broker, and frees a dead launcher's resources in about a minute.
const DEFAULT_TTL: Duration = Duration::from_secs(60);

/// A container's user may have no name. Agents and brokers then know it by its number.
#[doc(hidden)]
pub static LOGIN: LazyLock<String> =
    LazyLock::new(|| whoami::username().unwrap_or_else(|_| rustix::process::geteuid().as_raw().to_string()));

/// What to ask for. An omitted amount is one CPU and none of the rest, and the user is your login name.
///
/// The broker checks the values, and refuses a bad one with [`Error::Invalid`](crate::Error::Invalid).
///
/// ```
/// use std::time::Duration;
///
/// let request = allotment_client::Request::new()
///     .cpu_millis_range(2000, 8000)
///     .gpus(1)
///     .selector("zone=a and not spot")
///     .tag("job", "train-17")
///     .ttl(Duration::from_secs(60));
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct Request(pub(crate) pb::ResourceRequest, Option<pb::Wait>);

impl Request {
    /// Asks for one CPU on any node.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whole cores.
    pub fn cpus(self, cores: u32) -> Self {
        self.cpu_millis(u64::from(cores) * 1000)
    }

    /// Thousandths of a core.
    pub fn cpu_millis(mut self, millis: u64) -> Self {
        (self.0.cpu_millis, self.0.max_cpu_millis) = (Some(signed(millis)), None);
        self
    }

    /// At least `least` thousandths of a core, and as much of `most` as the chosen node has free.
    pub fn cpu_millis_range(mut self, least: u64, most: u64) -> Self {
        (self.0.cpu_millis, self.0.max_cpu_millis) = (Some(signed(least)), Some(signed(most)));
        self
    }

    amount_setters!();

    /// Whole, distinct cards. Use at most one of this, [`gpu_millis`](Self::gpu_millis) and
    /// [`gpu_shares`](Self::gpu_shares).
    pub fn gpus(mut self, count: u32) -> Self {
        self.gpu().count = small(count);
        self
    }

    /// From 1 to 999 thousandths of one card that has sharing on.
    pub fn gpu_millis(mut self, millis: u32) -> Self {
        self.gpu().millis = small(millis);
        self
    }

    /// This many of the shares of one card that has sharing on.
    pub fn gpu_shares(mut self, shares: u32) -> Self {
        self.gpu().shares = small(shares);
        self
    }

    /// With [`gpus`](Self::gpus), the least memory of each card. Alone, this much of one shared card.
    pub fn gpu_memory_bytes(mut self, bytes: u64) -> Self {
        self.gpu().memory_bytes = signed(bytes);
        self
    }

    /// Adds a GPU model that will do, or several between commas. With none, any will.
    pub fn gpu_model(mut self, model: impl Into<String>) -> Self {
        self.gpu().models.extend(model.into().split(',').map(|model| model.trim().to_owned()));
        self
    }

    setters! {
        /// Takes the cards that your process `pid` is using without a grant, in place of any other GPUs.
        pub fn claim(pid: u32) => claim_pid;
        /// Only nodes that list this image.
        pub fn image(image: impl Into<String>) => image;
        /// Only nodes whose labels match, such as `zone=a and not spot`.
        pub fn selector(selector: impl Into<String>) => selector;
        /// Only nodes with at least this relative performance, where 1.0 is the reference node.
        pub fn min_performance(performance: f64) => min_performance;
        /// Takes the whole of a node that has no grants. The amounts are then the least it must have.
        pub fn exclusive(exclusive: bool) => exclusive;
        /// What the gang's amounts for each directory multiply by. It defaults to 1.
        pub fn directories(count: u64) => directories through signed;
        /// Within a tenant, the same key gives the same allocation. Without one, each call of
        /// [`Client::request`](crate::Client::request) makes up its own, which covers its retries. Give
        /// one to cover a restart of your program too.
        pub fn key(key: impl Into<String>) => key;
        /// Takes a lease, which ends unless [`Client::renew`](crate::Client::renew) is called within each
        /// period. A [`Lease`](crate::Lease) does that for you. Without one, a grant from
        /// [`Client::request`](crate::Client::request) holds until it is released or its walltime is over.
        pub fn ttl(period: Duration) => ttl_ms through millis;
        /// How long the grant may last, whatever its renewals.
        pub fn walltime(walltime: Duration) => walltime_ms through millis;
        /// The higher goes first in the queue. It defaults to 0.
        pub fn priority(priority: i32) => priority;
        /// Lets it be revoked for a waiting request of a higher priority. That needs a lease, which is of 60 s
        /// unless it has a [`ttl`](Self::ttl).
        pub fn preemptible(preemptible: bool) => preemptible;
        /// Promises that you stop the work when the allocation is revoked, and then call
        /// [`finish`](crate::Client::finish). A release by anyone else then revokes it, and frees nothing yet.
        pub fn supervised(supervised: bool) => supervised;
        /// Takes from the [booking](crate::Book) of this name. Its walltime is cut to the booking's end.
        pub fn booking(name: impl Into<String>) => booking;
        /// Asks for this long from SIGTERM to SIGKILL, within the broker's `max_grace`. The notice grows by it.
        pub fn grace(grace: Duration) => grace_ms through millis;
    }

    /// Sets the count of one of the node's named resources.
    pub fn resource(mut self, name: impl Into<String>, count: u64) -> Self {
        self.0.resources.insert(name.into(), signed(count));
        self
    }

    /// Sets the count to take from a cluster-wide pool. A request for pools alone takes no node.
    pub fn pool(mut self, name: impl Into<String>, count: u64) -> Self {
        self.0.pools.insert(name.into(), signed(count));
        self
    }

    /// Adds a node to try before all others, after those that were added earlier.
    pub fn preferred_node(mut self, node: impl Into<String>) -> Self {
        self.0.preferred_nodes.push(node.into());
        self
    }

    /// Makes it a gang: whole processes, on one node or many, all or none. The other amounts are then
    /// those of each process.
    pub fn job(mut self, job: Job) -> Self {
        self.0.job = Some(job.0);
        self
    }

    /// How the gang's processes lie on the nodes. Beside parts, only [`Gang::within`] may be set.
    pub fn gang(mut self, gang: Gang) -> Self {
        self.0.gang = Some(gang.0);
        self
    }

    /// Adds one of up to 16 unlike requests that are granted as one allocation, or not at all. The parts
    /// have the amounts and the choice of nodes; this request has the pools, the key and the other terms.
    pub fn part(mut self, part: Self) -> Self {
        self.0.parts.push(part.0);
        self
    }

    owner_setters!();

    /// What cannot start now joins the queue: for at most `timeout` or, with `None`, for as long as it takes.
    /// What could never fit is still rejected at once.
    pub fn wait(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.1.get_or_insert_default().timeout_ms = timeout.into().map(millis);
        self
    }

    /// [Waits](Self::wait), even if no registered node could serve it.
    pub fn wait_for_nodes(mut self) -> Self {
        self.1.get_or_insert_default().for_nodes = true;
        self
    }

    /// Adds a profiler rule.
    pub fn rule(mut self, rule: Rule) -> Self {
        self.0.profiler_rules.push(rule.into());
        self
    }

    /// The message that is sent.
    #[doc(hidden)]
    pub fn as_pb(&self) -> &pb::ResourceRequest {
        &self.0
    }

    /// The same, to change.
    #[doc(hidden)]
    pub fn as_pb_mut(&mut self) -> &mut pb::ResourceRequest {
        &mut self.0
    }

    /// The terms on which it waits, if it does.
    #[doc(hidden)]
    pub fn waits(&self) -> Option<&pb::Wait> {
        self.1.as_ref()
    }

    pub(crate) fn leased(&self) -> Self {
        if self.0.ttl_ms.is_some() { self.clone() } else { self.clone().ttl(DEFAULT_TTL) }
    }

    /// With a key of its own if it has none, unless it is a dry run.
    pub(crate) fn into_call(self, dry_run: bool) -> pb::RequestResourcesRequest {
        let Self(mut request, wait) = if self.0.preemptible { self.leased() } else { self };
        if request.user.is_empty() {
            request.user.clone_from(&LOGIN);
        }
        if request.key.is_empty() && !dry_run {
            request.key = format!("{:032x}", rand::random::<u128>());
        }
        message!(RequestResourcesRequest { request: Some(request), dry_run, wait })
    }

    fn gpu(&mut self) -> &mut pb::GpuRequest {
        self.0.gpu.get_or_insert_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_saturate_and_durations_round_up() {
        let request = Request::new().memory_bytes(u64::MAX).gpus(u32::MAX);
        let request = request.ttl(Duration::from_micros(1001)).walltime(Duration::MAX).0;
        assert_eq!((request.memory_bytes, request.gpu.unwrap().count), (i64::MAX, i32::MAX));
        assert_eq!((request.ttl_ms, request.walltime_ms), (Some(2), Some(i64::MAX)));
    }

    #[test]
    fn an_exact_amount_of_cpu_replaces_a_range() {
        assert_eq!(Request::new().cpu_millis_range(1, 2).cpus(3), Request::new().cpu_millis(3000));
    }
}
