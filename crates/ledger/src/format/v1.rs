//! Reads format 1, in which a batch or a piece is one MessagePack array, with structs as arrays.
//!
//! Only the types that have changed since are here. Their fields are in the stored order.

#![allow(clippy::needless_update, reason = "a field that is added later needs no change here")]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allotment_resources::{
    Amount, Amounts, Bytes, Count, Demand, GpuAllocated, GpuDevice, GpuRequest, Holder, Layout, Millicores,
    Name, NameMap, Need, NodeCapacity, Part, Parts, Performance, ProfilerRuleConfiguration,
    ResourceAllocated, ResourceRequest, Selector, Terms, Verdict,
};
use serde::Deserialize;

use crate::records::KeyDigest;
use crate::state::{Account, KeyUse, Pace, RecentBatch, Record, Restore};
use crate::{
    AgentIdentity, Alert, Allocation, AllocationChange, AllocationDetails, AllocationId, Change,
    DequeueReason, Event, Hours, LastResize, MeasuredUse, NodeChange, NodeRecord, NodeState, Quota,
    ReplayError, RequestKey, Resource, Rule, Time, Wait, Waited, Waiting, WaitingId,
};

/// Declares a stored struct, and `now`, which gives what it has become. The expression has the fields as variables.
macro_rules! stored {
    ($($old:ident { $($(#[$meta:meta])* $field:ident: $kind:ty),* } => $new:ty = $body:expr;)*) => {$(
        #[derive(Deserialize)]
        struct $old { $($(#[$meta])* $field: $kind),* }

        impl $old {
            fn now(self) -> $new {
                let Self { $($field),* } = self;
                $body
            }
        }
    )*};
}

stored! {
    OldCapacity {
        name: Name, address: Name, cpu: u64, memory: u64, scratch: u64, bandwidth: u64, performance: Performance,
        gpus: Box<[GpuDevice]>, images: Box<[Name]>, labels: NameMap<Name>, resources: NameMap<Count>,
        evaluator_images: Box<[Name]>
    } => Arc<NodeCapacity> = Arc::new(NodeCapacity {
        amounts: Amounts::leading(&[cpu, memory, scratch, bandwidth]),
        name, address, performance, gpus, images, labels, resources, evaluator_images,
    });

    OldNode {
        capacity: OldCapacity, agent: AgentIdentity, incarnation: u64, state: NodeState, drained: Option<Name>,
        ephemeral: bool, departed: bool, #[serde(default)] stopped: bool,
        #[serde(default)] renamed_gpus: Box<[(Name, Box<[u8]>)]>
    } => Arc<NodeRecord> = Arc::new(NodeRecord {
        capacity: capacity.now(), agent, incarnation, state, drained, ephemeral, departed, stopped, renamed_gpus,
    });

    OldPlacement {
        node: Name, address: Name, processes: u32, cpu: u64, memory: u64, scratch: u64, bandwidth: u64,
        gpus: Box<[GpuAllocated]>, resources: NameMap<Count>, image: Option<Box<Name>>, exclusive: bool, part: u32
    } => ResourceAllocated = ResourceAllocated {
        amounts: Amounts::leading(&[cpu, memory, scratch, bandwidth]),
        node, address, processes, gpus, resources, image, exclusive, part,
    };

    OldRule {
        configuration: Arc<ProfilerRuleConfiguration>, verdict: Verdict, companion: Option<OldPlacement>
    } => Rule = Rule { configuration, verdict, companion: companion.map(|it| Box::new(it.now())) };

    OldDetails {
        pools: NameMap<Count>, tags: NameMap<Name>, priority: i32, revoked: Option<Name>, alerts: Box<[Alert]>,
        holder: Option<Box<Holder>>, last_resize: Option<Box<LastResize>>, rules: Vec<OldRule>, preemptible: bool,
        borrowed: bool, waited: Option<Waited>, #[serde(default)] supervised: bool,
        #[serde(default)] spare_port: Option<u16>
    } => (Terms, AllocationDetails) = (
        Terms { tags, priority, holder, preemptible, supervised, ..Terms::default() },
        AllocationDetails {
            preempted_for: revoked.as_deref().and_then(preempted_for),
            rules: rules.into_iter().map(OldRule::now).collect(),
            pools, revoked, alerts, last_resize, borrowed, waited, spare_port,
        },
    );

    OldAllocation {
        id: AllocationId, placements: Vec<OldPlacement>, key: Name, fingerprint: u64, tenant: Name, user: Name,
        granted_at: Time, granted_unix_ms: i64, ttl: Option<Duration>, walltime: Option<Duration>, notice_ms: u64,
        details: Option<OldDetails>
    } => Arc<Allocation> = {
        let (terms, details) = details.map(OldDetails::now).unwrap_or_default();
        Arc::new(Allocation {
            placements: placements.into_iter().map(OldPlacement::now).collect(),
            key: RequestKey::new(&tenant, key, fingerprint),
            terms: Arc::new(Terms { tenant, user, ttl, walltime, ..terms }),
            details: details.into(),
            id, granted_at, granted_unix_ms, notice_ms,
        })
    };

    OldDemand {
        cpu: (u64, u64), memory: u64, scratch: u64, bandwidth: u64, gpu: Option<GpuRequest>,
        resources: NameMap<Count>, image: Option<Name>, evaluator: Option<Box<Name>>, selector: Option<Selector>,
        min_performance: Performance, exclusive: bool, preferred_nodes: Box<[Name]>
    } => Demand = Demand {
        amounts: Amounts::leading(&[cpu.0, memory, scratch, bandwidth]),
        more_cpu: cpu.1.saturating_sub(cpu.0),
        gpu, resources, image, evaluator, selector, min_performance, exclusive, preferred_nodes,
    };

    OldPart { demand: OldDemand, processes: u64, layout: Layout, within: Option<Name> }
        => Part = Part { demand: demand.now(), processes, layout, within };

    OldRequest {
        need: OldNeed, pools: NameMap<Count>, key: Name, fingerprint: u64, ttl: Option<Duration>,
        walltime: Option<Duration>, tenant: Name, user: Name, tags: NameMap<Name>, priority: i32,
        holder: Option<Box<Holder>>, rules: Box<[Arc<ProfilerRuleConfiguration>]>, preemptible: bool, omits_cpu: u16,
        #[serde(default)] supervised: bool
    } => (RequestKey, ResourceRequest) = (RequestKey::new(&tenant, key, fingerprint), ResourceRequest {
        terms: Arc::new(Terms { tenant, user, ttl, walltime, tags, priority, holder, preemptible, supervised, ..Terms::default() }),
        need: need.now(), pools, rules, omits_cpu, claim_pid: None,
    });

    OldWaiting {
        id: WaitingId, request: OldRequest, wait: Wait, queued_at: Time, queued_unix_ms: i64, actor: Name,
        _outlook: serde::de::IgnoredAny
    } => Arc<Waiting> = {
        let (key, request) = request.now();
        Arc::new(Waiting { id, request, key, wait, queued_at, queued_unix_ms, actor })
    };

    OldQuota {
        limits: BTreeMap<OldResource, u64>, max_waiting: Option<u64>, max_priority: Option<i32>,
        default_walltime: Option<Duration>, max_walltime: Option<Duration>, cpu_per_gpu: Option<Millicores>,
        memory_per_gpu: Option<Bytes>, weight: Option<u64>, borrow: Option<bool>
    } => Arc<Quota> = Arc::new(Quota {
        limits: limits.into_iter().map(|(resource, most)| (resource.now(), most)).collect(),
        max_waiting, max_priority, default_walltime, max_walltime, cpu_per_gpu, memory_per_gpu, weight, borrow,
        ..Quota::default()
    });

    OldDigest { low: u64, high: u64 }
        => KeyDigest = KeyDigest::cut_from([low.to_le_bytes(), high.to_le_bytes()].as_flattened());

    OldKeyUse { number: u64, fingerprint: u64 } => KeyUse = KeyUse { number, fingerprint };

    OldEvent { seq: u64, time: Time, unix_ms: i64, change: OldChange, actor: Name }
        => Event = Event { seq, time, unix_ms, change: change.now(), actor };
}

/// Format 1 tells a preemption only by the words of its reason.
fn preempted_for(reason: &str) -> Option<WaitingId> {
    reason.strip_prefix("preempted for the waiting request ")?.parse().ok()
}

#[derive(Deserialize)]
enum OldNeed {
    NoNode,
    Node(Box<OldDemand>),
    Parts(Vec<OldPart>, Option<Name>),
}

impl OldNeed {
    fn now(self) -> Need {
        match self {
            Self::NoNode => Need::NoNode,
            Self::Node(demand) => Need::Node(demand.now()),
            Self::Parts(parts, within) => {
                Need::Parts(Box::new(Parts { parts: parts.into_iter().map(OldPart::now).collect(), within }))
            }
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
enum OldResource {
    Gpu,
    Allocations,
    Named(Name),
    Pool(Name),
    #[serde(untagged)]
    Amount(Amount),
}

impl OldResource {
    fn now(self) -> Resource {
        match self {
            Self::Gpu => Resource::Gpu,
            Self::Allocations => Resource::Allocations,
            Self::Named(name) => Resource::Named(name),
            Self::Pool(name) => Resource::Pool(name),
            Self::Amount(amount) => Resource::Amount(amount),
        }
    }
}

#[derive(Deserialize)]
enum OldChange {
    #[serde(rename = "a")]
    Allocation(AllocationChange, Box<OldAllocation>),
    Node(NodeChange, Box<OldNode>),
    PoolSet(Name, Count),
    PoolRemoved(Name, Count),
    MassSilence(bool),
    Judged(u8, Box<OldAllocation>),
    Queued(Box<OldWaiting>),
    Dequeued(DequeueReason, Box<OldWaiting>),
    Quota(Name, Option<Box<OldQuota>>),
    Used(Name, Hours),
}

impl OldChange {
    fn now(self) -> Change {
        match self {
            Self::Allocation(change, allocation) => Change::Allocation(change, allocation.now()),
            Self::Node(change, node) => Change::Node(change, node.now()),
            Self::PoolSet(name, capacity) => Change::PoolSet(name, capacity),
            Self::PoolRemoved(name, capacity) => Change::PoolRemoved(name, capacity),
            Self::MassSilence(began) => Change::MassSilence(began),
            Self::Judged(rule, allocation) => Change::Judged(rule, allocation.now()),
            Self::Queued(waiting) => Change::Queued(waiting.now()),
            Self::Dequeued(why, waiting) => Change::Dequeued(why, waiting.now()),
            Self::Quota(tenant, quota) => Change::Quota(tenant, quota.map(|it| it.now())),
            Self::Used(tenant, hours) => {
                Change::Used(tenant, Box::new(MeasuredUse { user: Name::default(), hours }))
            }
        }
    }
}

#[derive(Deserialize)]
enum OldRecord {
    Head(u64, Time, u64, bool),
    Pool(Name, Count),
    DrainedPool(Name),
    Node(Box<OldNode>),
    /// It does not say whose it is.
    #[serde(rename = "k")]
    Key(OldDigest, OldKeyUse),
    TenantKeys(Name, Vec<(OldDigest, OldKeyUse)>),
    RecentKeys(Arc<RecentBatch>),
    #[serde(rename = "a")]
    Allocation(Box<OldAllocation>),
    EndedProfiled(Box<OldAllocation>),
    Restore(Restore),
    Clocks(i64, Pace),
    Quota(Name, Box<OldQuota>),
    Account(Box<Account>),
    Waiting(Box<OldWaiting>),
}

impl OldRecord {
    fn now(self) -> Record {
        match self {
            Self::Head(seq, now, granted, mass_silence) => Record::Head { seq, now, granted, mass_silence },
            Self::Pool(name, capacity) => Record::Pool(name, capacity),
            Self::DrainedPool(name) => Record::DrainedPool(name),
            Self::Node(node) => Record::Node(node.now()),
            Self::Key(digest, used) => Self::TenantKeys(Name::default(), vec![(digest, used)]).now(),
            Self::TenantKeys(tenant, keys) => Record::EndedKeys(
                tenant,
                keys.into_iter().map(|(digest, used)| (digest.now(), used.now())).collect(),
            ),
            Self::RecentKeys(batch) => Record::RecentKeys(batch),
            Self::Allocation(allocation) => Record::Allocation(allocation.now()),
            Self::EndedProfiled(allocation) => Record::EndedProfiled(allocation.now()),
            Self::Restore(restore) => Record::Restore(restore),
            Self::Clocks(offset_ms, pace) => Record::Clocks { offset_ms, pace },
            Self::Quota(tenant, quota) => Record::Quota(tenant, quota.now()),
            Self::Account(account) => Record::Account(account),
            Self::Waiting(waiting) => Record::Waiting(waiting.now()),
        }
    }
}

pub(super) fn events(bytes: &[u8]) -> Result<Vec<Event>, ReplayError> {
    Ok(rmp_serde::from_slice::<Vec<OldEvent>>(bytes)?.into_iter().map(OldEvent::now).collect())
}

pub(super) fn records(bytes: &[u8]) -> Result<Vec<Record>, ReplayError> {
    Ok(rmp_serde::from_slice::<Vec<OldRecord>>(bytes)?.into_iter().map(OldRecord::now).collect())
}
