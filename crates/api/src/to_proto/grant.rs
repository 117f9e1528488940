//! The answer to a request, written straight from the ledger's types.
//!
//! Building a `pb::Allocation` first costs more than finding the node. The bytes are the same, and the
//! numbers here are those of `allocation.proto` and `launcher.proto`.

use allotment_ledger::{Allocation, AllocationDetails, AllocationId, Decision};
use allotment_resources::{Count, Name, NameMap, ResourceAllocated};

use super::millis;
use crate::{Fields, FromInternal, pb};

impl Fields {
    /// The fields of a `RequestResourcesResponse`.
    pub fn decision(&mut self, decision: &Decision) {
        match decision {
            Decision::Granted(grant) if is_new(grant) => self.nested(1, |fields| fields.grant(grant)),
            _ => self.all_of(&pb::RequestResourcesResponse::from_internal(decision)),
        }
    }

    pub(super) fn grant(&mut self, grant: &Allocation) {
        // By name, so that a new field cannot be forgotten here.
        let Allocation {
            id,
            placements,
            key,
            tenant,
            user,
            granted_unix_ms,
            ttl,
            walltime,
            notice_ms,
            details,
            fingerprint: _,
            granted_at: _,
        } = grant;
        let AllocationDetails {
            pools,
            tags,
            priority,
            holder,
            revoked: _,
            alerts: _,
            last_resize: _,
            rules: _,
            preemptible,
            borrowed,
            waited: _,
            supervised,
            spare_port: _,
        } = &**details;
        self.nested(1, |fields| fields.id(*id));
        placements.iter().for_each(|placement| self.nested(2, |fields| fields.placement(placement)));
        self.counts(3, pools);
        self.number(4, id.number);
        self.text(5, key);
        self.text(6, tenant);
        self.text(7, user);
        for (key, value) in tags.iter() {
            self.nested(8, |entry| {
                [(1, key), (2, value)].into_iter().for_each(|(at, it)| entry.text(at, it))
            });
        }
        self.number(9, *priority as u64);
        self.number(10, *granted_unix_ms as u64);
        self.optional(11, ttl.map(|ttl| millis(ttl) as u64));
        self.optional(12, walltime.map(|walltime| millis(walltime) as u64));
        self.number(13, *notice_ms);
        self.message(14, &pb::Cost::from_internal(grant.cost()));
        holder.iter().for_each(|holder| self.message(18, &pb::Holder::from_internal(&**holder)));
        self.number(24, (*preemptible).into());
        self.number(25, (*borrowed).into());
        self.number(29, (*supervised).into());
        self.number(30, grant.port().map_or(0, u64::from));
    }

    /// As its `Display` does.
    fn id(&mut self, id: AllocationId) {
        self.0.extend([20, 16, 12, 8, 4, 0].map(|bits| b"0123456789abcdef"[id.ledger as usize >> bits & 15]));
        self.0.push(b'-');
        self.0.extend_from_slice(itoa::Buffer::new().format(id.number).as_bytes());
    }

    fn placement(&mut self, placement: &ResourceAllocated) {
        let ResourceAllocated {
            node,
            address,
            processes,
            cpu,
            memory,
            scratch,
            bandwidth,
            gpus,
            resources,
            image,
            exclusive,
            part,
        } = placement;
        self.text(1, node);
        self.text(2, address);
        self.number(3, (*processes).into());
        self.number(4, cpu.0);
        self.number(5, memory.0);
        self.number(6, scratch.0);
        self.number(7, bandwidth.0);
        gpus.iter().for_each(|gpu| self.message(8, &pb::GpuAllocated::from_internal(gpu)));
        self.counts(9, resources);
        self.text(10, image.as_deref().map_or("", Name::as_str));
        self.number(11, (*exclusive).into());
        self.number(12, (*part).into());
    }

    fn counts(&mut self, field: u32, counts: &NameMap<Count>) {
        for (name, count) in counts.iter() {
            self.nested(field, |entry| {
                entry.text(1, name);
                entry.number(2, count.0);
            });
        }
    }
}

/// Whether it is a real grant without rules, to which nothing has happened yet.
pub(super) fn is_new(grant: &Allocation) -> bool {
    grant.id.number > 0
        && grant.details.revoked.is_none()
        && grant.details.alerts.is_empty()
        && grant.details.last_resize.is_none()
        && grant.details.rules.is_empty()
        && grant.details.waited.is_none()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use allotment_ledger::AllocationChange::{Ended, Granted};
    use allotment_ledger::{Change, EndReason, Event, Time};
    use allotment_resources::{Bytes, GpuAllocated, GpuMillis, Holder, Mbps, Millicores};
    use prost::Message;

    use super::*;
    use crate::encode_event;

    #[test]
    fn the_bytes_are_those_of_the_generated_code() {
        let counts: NameMap<Count> = [("a".into(), Count(2)), ("b".into(), Count(0))].into_iter().collect();
        let placement = ResourceAllocated {
            node: "n".into(),
            address: "10.0.0.1".into(),
            processes: 3,
            cpu: Millicores(1500),
            memory: Bytes(1 << 40),
            scratch: Bytes(128),
            bandwidth: Mbps(127),
            gpus: [GpuAllocated { id: "g".into(), millis: GpuMillis(250), ..Default::default() }].into(),
            resources: counts.clone(),
            image: Some(Box::new("image".into())),
            exclusive: true,
            part: 4,
        };
        let holder = Holder {
            node: "n".into(),
            boot_id: "b".into(),
            pid_namespace: 1,
            mark: 2,
            container_runtime: None,
        };
        let details = AllocationDetails {
            pools: counts,
            tags: [("t".into(), "v".into()), ("u".into(), "".into())].into_iter().collect(),
            priority: -5,
            holder: Some(Box::new(holder)),
            ..AllocationDetails::default()
        };
        // The counts give lengths of one, two and three bytes.
        for placements in [0, 1, 500] {
            let full = Allocation {
                id: AllocationId { ledger: 0x0a_b0c1, number: 1 << 33 },
                placements: vec![placement.clone(); placements].into(),
                key: "key".into(),
                fingerprint: 7,
                tenant: "tenant".into(),
                user: "user".into(),
                granted_at: Time(9),
                granted_unix_ms: 1 << 41,
                ttl: Some(Duration::from_secs(60)),
                walltime: Some(Duration::from_secs(3600)),
                notice_ms: 10_000,
                details: details.clone().into(),
            };
            let plain = Allocation {
                placements: vec![ResourceAllocated::default(); placements].into(),
                ttl: None,
                walltime: None,
                details: AllocationDetails::default().into(),
                ..full.clone()
            };
            for grant in [full, plain].map(Arc::new) {
                assert!(is_new(&grant));
                let (decision, mut fields) = (Decision::Granted(grant.clone()), Fields::default());
                fields.decision(&decision);
                assert_eq!(fields.0, pb::RequestResourcesResponse::from_internal(&decision).encode_to_vec());
                for (what, actor) in [(Granted, "ada"), (Ended(EndReason::LeaseExpired), "")] {
                    let change = Change::Allocation(what, grant.clone());
                    let event =
                        Event { seq: 5, time: Time(9), unix_ms: 1 << 41, change, actor: actor.into() };
                    assert_eq!(encode_event(&event), pb::Event::from_internal(&event).encode_to_vec());
                }
            }
        }
    }
}
