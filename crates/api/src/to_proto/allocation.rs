//! Allocations, rejections and renewals.

use allotment_ledger::{
    Alert, Allocation, BookedCause, CompanionShortfall, Decision, Rejection, Renewal, SetShortfall,
};
use allotment_resources::{Cost, GpuAllocated, Holder, ResourceAllocated};

use super::{counts, int, millis, strategy, string, texts};
use crate::pb::{self, request_resources_response::Result as Answer};
use crate::{FromInternal, HasAmounts, IntoProto};

impl FromInternal<&Allocation> for pb::Allocation {
    fn from_internal(allocation: &Allocation) -> Self {
        let rules = &allocation.details.rules;
        let companions = rules.iter().filter_map(|rule| {
            let placement = Some(rule.companion.as_deref()?.into_proto());
            Some(pb::Companion { rule: string(&rule.configuration.rule_configuration_name), placement })
        });
        Self {
            id: if allocation.id.number == 0 { String::new() } else { allocation.id.to_string() },
            placements: allocation.placements.iter().map(IntoProto::into_proto).collect(),
            pools: counts(&allocation.details.pools),
            fencing_token: allocation.id.number,
            key: string(&allocation.key),
            tenant: string(&allocation.tenant),
            user: string(&allocation.user),
            tags: texts(&allocation.tags),
            priority: allocation.priority,
            granted_unix_ms: allocation.granted_unix_ms,
            ttl_ms: allocation.ttl.map(millis),
            walltime_ms: allocation.walltime.map(millis),
            notice_ms: int(allocation.notice_ms),
            cost: Some(allocation.cost().into_proto()),
            revoked: allocation.details.revoked.is_some(),
            revoke_reason: allocation.details.revoked.as_ref().map(string).unwrap_or_default(),
            alerts: allocation.details.alerts.iter().map(IntoProto::into_proto).collect(),
            holder: allocation.holder.as_deref().map(IntoProto::into_proto),
            revision: allocation.revision(),
            profiler_rules: rules.iter().map(|rule| rule.configuration.as_ref().into_proto()).collect(),
            verdicts: rules.iter().map(|rule| (&rule.verdict).into_proto()).collect(),
            companions: companions.collect(),
            used: None,
            preemptible: allocation.preemptible,
            borrowed: allocation.details.borrowed,
            waiting_id: allocation.details.waited.map(|waited| waited.id.to_string()).unwrap_or_default(),
            waited_ms: allocation
                .details
                .waited
                .map_or(0, |waited| millis(waited.queued_at.until(allocation.granted_at))),
            uncollected: allocation.is_uncollected(),
            supervised: allocation.supervised,
            port: allocation.port().map_or(0, u32::from),
            booking: string(&allocation.booking),
            grace_ms: allocation.grace.map(millis),
            job_id: allocation.job,
        }
    }
}

impl FromInternal<Cost> for pb::Cost {
    fn from_internal(Cost { cpu_hours, gpu_hours }: Cost) -> Self {
        Self { cpu_hours, gpu_hours }
    }
}

impl FromInternal<&Holder> for pb::Holder {
    fn from_internal(holder: &Holder) -> Self {
        Self {
            node: string(&holder.node),
            boot_id: string(&holder.boot_id),
            pid_namespace: holder.pid_namespace,
            mark: holder.mark,
            container_runtime: holder
                .container_runtime
                .map_or(0, |it| pb::ContainerRuntime::from_internal(it).into()),
        }
    }
}

impl FromInternal<&Allocation> for pb::Held {
    fn from_internal(allocation: &Allocation) -> Self {
        let holder = allocation.holder.as_deref().map(IntoProto::into_proto);
        let (notice_ms, grace_ms) = (int(allocation.notice_ms), allocation.grace.map(millis));
        Self { allocation_id: allocation.id.to_string(), holder, notice_ms, grace_ms }
    }
}

impl FromInternal<&ResourceAllocated> for pb::ResourceAllocated {
    fn from_internal(placement: &ResourceAllocated) -> Self {
        Self {
            node: string(&placement.node),
            address: string(&placement.address),
            processes: placement.processes as i32,
            gpus: placement.gpus.iter().map(IntoProto::into_proto).collect(),
            resources: counts(&placement.resources),
            image: placement.image.as_deref().map(string).unwrap_or_default(),
            exclusive: placement.exclusive,
            part: placement.part as i32,
            ..Self::default()
        }
        .with_amounts(|amount| placement.amounts[amount])
    }
}

impl FromInternal<&GpuAllocated> for pb::GpuAllocated {
    fn from_internal(gpu: &GpuAllocated) -> Self {
        Self {
            id: string(&gpu.id),
            index: gpu.index as i32,
            millis: gpu.millis.0 as i32,
            slots: gpu.slots.into(),
            memory_bytes: int(gpu.memory.0),
            sharing: gpu.sharing.map_or(0, strategy),
        }
    }
}

impl FromInternal<&Alert> for pb::Alert {
    fn from_internal(alert: &Alert) -> Self {
        let kind = pb::AlertKind::from_internal(alert.kind);
        Self { kind: kind.into(), node: string(&alert.node), gpu_id: string(&alert.gpu) }
    }
}

impl FromInternal<&Rejection> for pb::Rejection {
    fn from_internal(rejection: &Rejection) -> Self {
        let shortfall =
            |name, need: u64, offered: u64| pb::Shortfall { name, need: int(need), offered: int(offered) };
        let constraints = rejection.constraints.iter().map(|count| pb::Constraint {
            name: count.constraint.name().into(),
            nodes_failing: int(count.nodes_failing),
            need: int(count.need),
            best: int(count.best),
        });
        let near_miss = rejection.near_miss.as_ref().map(|miss| pb::NearMiss {
            node: string(&miss.node),
            shortfalls: miss
                .shortfalls
                .iter()
                .map(|it| shortfall(it.of.name().into(), it.need, it.offered))
                .collect(),
        });
        let (processes, part) = match rejection.set {
            Some(SetShortfall::Processes { part, need, most, .. }) => {
                (Some(shortfall("processes".to_owned(), need, most)), part.map(|part| part as i32))
            }
            _ => (None, None),
        };
        let intrusions = rejection.intrusions.iter().map(|it| pb::Intrusion {
            node: string(&it.node),
            gpu_id: string(&it.gpu),
            intruder: Some((&it.intruder).into_proto()),
        });
        let (longest_walltime_ms, earliest_unix_ms) = match rejection.booked.as_ref().map(|it| &it.cause) {
            Some(BookedCause::InTheWay { longest_walltime, .. }) => (longest_walltime.map(millis), None),
            Some(BookedCause::NoRoom { earliest_unix_ms }) => (None, *earliest_unix_ms),
            _ => (None, None),
        };
        Self {
            booking: rejection.booked.as_ref().map(|it| string(&it.name)).unwrap_or_default(),
            longest_walltime_ms,
            earliest_unix_ms,
            processes,
            part,
            search_limit_reached: rejection.set == Some(SetShortfall::SearchLimit)
                || rejection.companions == Some(CompanionShortfall::SearchLimit),
            rule: match &rejection.companions {
                Some(CompanionShortfall::Alone(rule)) => string(rule),
                _ => String::new(),
            },
            intrusions: intrusions.collect(),
            quota: rejection
                .quota
                .iter()
                .flat_map(|quota| &quota.excesses)
                .map(IntoProto::into_proto)
                .collect(),
            behind: rejection.behind.map(|ahead| ahead.id.to_string()).unwrap_or_default(),
            timed_out: rejection.waited.is_some(),
            kind: pb::RejectionKind::from_internal(rejection.kind).into(),
            message: rejection.to_string(),
            nodes: int(rejection.nodes),
            constraints: constraints.collect(),
            near_miss,
            pools: rejection.pools.iter().map(|it| shortfall(string(&it.of), it.need, it.offered)).collect(),
        }
    }
}

impl FromInternal<&Decision> for pb::RequestResourcesResponse {
    fn from_internal(decision: &Decision) -> Self {
        let answer = match decision {
            Decision::Granted(grant) | Decision::Repeated(grant, _) => {
                Answer::Allocation(grant.as_ref().into_proto())
            }
            Decision::Rejected(rejection) => Answer::Rejection(rejection.as_ref().into_proto()),
            Decision::Waiting(waiting, why) => {
                Answer::Waiting(super::waiting_request(waiting, why.as_deref(), false))
            }
        };
        let renewal = match decision {
            Decision::Repeated(grant, renewal) => Some((grant.id.to_string(), *renewal).into_proto()),
            _ => None,
        };
        Self { result: Some(answer), repeated: renewal.is_some(), renewal }
    }
}

impl FromInternal<&Decision> for pb::ResizeResponse {
    fn from_internal(decision: &Decision) -> Self {
        let pb::RequestResourcesResponse { result, repeated, .. } = decision.into_proto();
        let result = result.and_then(|answer| match answer {
            Answer::Allocation(allocation) => Some(pb::resize_response::Result::Allocation(allocation)),
            Answer::Rejection(rejection) => Some(pb::resize_response::Result::Rejection(rejection)),
            Answer::Waiting(_) => None,
        });
        Self { result, repeated }
    }
}

impl FromInternal<(String, Renewal)> for pb::Renewal {
    fn from_internal((id, renewal): (String, Renewal)) -> Self {
        let (status, ttl, walltime_left) = match renewal {
            Renewal::Renewed { ttl, walltime_left } => (pb::RenewalStatus::Renewed, ttl, walltime_left),
            Renewal::Revoked => (pb::RenewalStatus::Revoked, None, None),
            Renewal::WalltimeOver => (pb::RenewalStatus::WalltimeOver, None, None),
            Renewal::Unknown => (pb::RenewalStatus::Unknown, None, None),
        };
        Self {
            id,
            status: status.into(),
            ttl_ms: ttl.map(millis),
            walltime_left_ms: walltime_left.map(millis),
        }
    }
}
