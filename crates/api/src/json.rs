//! The API's messages as `--json` prints them and the dashboard reads them.
//! The keys are the proto's field names.
//!
//! It differs from protobuf's own JSON so that scripts stay simple: every key is always there, 64-bit
//! numbers are numbers, enums are words, and whatever is unset is `null`.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer, ser::SerializeMap};

use crate::pb::{self, event::Subject};
use crate::words::Word;

pub trait ToJson {
    fn write<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error>;
}

/// Hands a message to serde.
pub struct Json<'a, T>(pub &'a T);

impl<T: ToJson> Serialize for Json<'_, T> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.0.write(out)
    }
}

impl<T: ToJson> ToJson for Vec<T> {
    fn write<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.iter().map(Json))
    }
}

impl<T: ToJson> ToJson for Option<T> {
    fn write<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.as_ref().map(Json).serialize(out)
    }
}

impl<W: Word> ToJson for W {
    fn write<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.word().serialize(out)
    }
}

macro_rules! plain {
    ($($plain:ty),*) => {$(
        impl ToJson for $plain {
            fn write<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                self.serialize(out)
            }
        }
    )*};
}

plain!(bool, i32, i64, u32, u64, f64, String, BTreeMap<String, String>, BTreeMap<String, i64>);

/// `field()` names an enum, which is read through its accessor.
macro_rules! objects {
    ($($message:ident { $($field:ident $(($($none:tt)?))?),* })*) => {$(
        impl ToJson for pb::$message {
            fn write<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                // Fails to compile when the message has a field that is not listed.
                let Self { $($field: _),* } = self;
                let mut object = out.serialize_map(None)?;
                $(object.serialize_entry(stringify!($field), &Json(&self.$field $(($($none)?))?))?;)*
                object.end()
            }
        }
    )*};
}

objects! {
    Allocation {
        id, placements, pools, fencing_token, key, tenant, user, tags, priority, granted_unix_ms, ttl_ms,
        walltime_ms, notice_ms, cost, revoked, revoke_reason, alerts, holder, revision, profiler_rules, verdicts,
        companions, used, preemptible, borrowed, waiting_id, waited_ms, uncollected, supervised, port
    }
    Holder { node, boot_id, pid_namespace, mark, container_runtime() }
    ResourceAllocated {
        node, address, processes, cpu_millis, memory_bytes, scratch_bytes, bandwidth_mbps, gpus, resources,
        image, exclusive, part
    }
    GpuAllocated { id, index, millis, slots, memory_bytes, sharing() }
    Cost { cpu_hours, gpu_hours }
    Alert { kind(), node, gpu_id }
    Renewal { id, status(), ttl_ms, walltime_left_ms }

    ProfilerRuleConfiguration {
        rule_configuration_name, rule_evaluator_image, rule_parameters, instance_type, volume_size_in_gb,
        local_path, s3_output_path
    }
    Verdict { name, status(), message, advice, parts }
    Judgement { allocation_id, verdict }
    Companion { rule, placement }
    Used {
        cpu_millis, memory_bytes, gpu_millis, gpu_memory_bytes, read_bytes_per_second, write_bytes_per_second,
        idle_ms
    }
    UsageSummary { name, granted, mean, p95, peak }
    Delivery { location, state(), error }

    Rejection {
        kind(), message, nodes, constraints, near_miss, pools, processes, part, search_limit_reached, rule,
        intrusions, quota, behind, timed_out
    }
    Intrusion { node, gpu_id, intruder }
    Constraint { name, nodes_failing, need, best }
    NearMiss { node, shortfalls }
    Shortfall { name, need, offered }

    Node {
        name, state(), drained, drain_reason, ephemeral, incarnation, address, capacity, available, deficit,
        allocations, gpus, relative_performance, images, labels, machine, evaluator_images
    }
    Machine { host, boot_id, pid_namespace }
    Amounts { cpu_millis, memory_bytes, scratch_bytes, bandwidth_mbps, gpu_millis, resources }
    ResourceAvailable {
        cpu_millis, memory_bytes, scratch_bytes, bandwidth_mbps, gpu_millis, resources, gpus, held_exclusively
    }
    GpuAvailable { id, millis, slots_taken, missing }
    GpuDevice { id, index, model, memory_bytes, unhealthy, links, sharing, intruders }
    Intruder { pid, user, command }
    GpuSharingConfig { gpu_sharing_strategy(), max_shared_clients_per_gpu }
    Pool { name, capacity, available, deficit, drained }

    WaitingRequest {
        id, key, tenant, user, tags, priority, queued_unix_ms, wait, walltime_ms, preemptible, asked, pools,
        processes, exclusive, reason(), rejection, place, estimated_start_unix_ms, reserved_nodes
    }
    Wait { timeout_ms, for_nodes }
    Quota {
        cpu_millis, memory_bytes, scratch_bytes, bandwidth_mbps, gpu_millis, resources, pools, allocations, waiting,
        max_priority, default_walltime_ms, max_walltime_ms, cpu_millis_per_gpu, memory_bytes_per_gpu, weight, borrow
    }
    Tenant { name, quota, in_force, held, borrowed, share }
    Holdings { amounts, pools, allocations }
    UsageRecord { tenant, period, cpu_hours_granted, gpu_hours_granted, cpu_hours_used, gpu_hours_used, grants }

    GetStatusResponse {
        seq, role(), ledger_id, oldest_seq, version, policy, nodes, nodes_ready, nodes_suspect, nodes_lost,
        nodes_drained, allocations, capacity, granted, mass_silence, waiting, queue_policy, leader
    }
    GetCallerResponse { name, rights, expires_unix_ms }
    Rights { role(), tenant, user, node }
    SnapshotPart { seq, last, nodes, pools, allocations, waiting, quotas }
    RemoveNodeResponse { allocations_ended }
    RevokeResponse { allocation, already_ended }
}

/// An event, with the ledger that numbers it.
#[derive(Serialize)]
pub struct EventJson<'a> {
    seq: u64,
    r#type: String,
    ledger_id: &'a str,
    unix_ms: i64,
    actor: &'a str,
    end_reason: Option<String>,
    node: Option<Json<'a, pb::Node>>,
    allocation: Option<Json<'a, pb::Allocation>>,
    pool: Option<Json<'a, pb::Pool>>,
    judgement: Option<Json<'a, pb::Judgement>>,
    dequeue_reason: Option<String>,
    waiting: Option<Json<'a, pb::WaitingRequest>>,
    tenant: Option<Json<'a, pb::Tenant>>,
    usage: Option<Json<'a, pb::UsageRecord>>,
}

impl<'a> EventJson<'a> {
    pub fn new(event: &'a pb::Event, ledger_id: &'a str) -> Self {
        let mut json = Self {
            seq: event.seq,
            r#type: event.r#type().word_or_unknown(),
            ledger_id,
            unix_ms: event.unix_ms,
            actor: &event.actor,
            end_reason: event.end_reason().word(),
            node: None,
            allocation: None,
            pool: None,
            judgement: None,
            dequeue_reason: event.dequeue_reason().word(),
            waiting: None,
            tenant: None,
            usage: None,
        };
        match &event.subject {
            Some(Subject::Node(node)) => json.node = Some(Json(node)),
            Some(Subject::Allocation(allocation)) => json.allocation = Some(Json(allocation)),
            Some(Subject::Pool(pool)) => json.pool = Some(Json(pool)),
            Some(Subject::Judgement(judgement)) => json.judgement = Some(Json(judgement)),
            Some(Subject::Waiting(waiting)) => json.waiting = Some(Json(waiting)),
            Some(Subject::Tenant(tenant)) => json.tenant = Some(Json(tenant)),
            Some(Subject::Usage(usage)) => json.usage = Some(Json(usage)),
            None => {}
        }
        json
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_numbers_enums_are_words_and_unset_is_null() {
        let mut renewal = pb::Renewal { ttl_ms: Some(i64::MAX), ..Default::default() };
        renewal.set_status(pb::RenewalStatus::WalltimeOver);
        assert_eq!(
            serde_json::to_string(&Json(&renewal)).unwrap(),
            r#"{"id":"","status":"walltime_over","ttl_ms":9223372036854775807,"walltime_left_ms":null}"#
        );
    }
}
