//! The answer to a request, written straight from the ledger's types.
//!
//! Building a `pb::Allocation` first costs more than finding the node. A test holds the bytes to those
//! of the generated code.

use allotment_ledger::{Allocation, AllocationId, Decision};
use allotment_resources::{Amount, Count, Name, NameMap, ResourceAllocated, Terms};

use super::millis;
use crate::field::{self, allocation::tags_entry};
use crate::{Fields, FromInternal, pb};

impl Fields {
    /// The fields of a `RequestResourcesResponse`.
    pub fn decision(&mut self, decision: &Decision) {
        match decision {
            Decision::Granted(grant) if is_new(grant) => {
                self.nested(field::request_resources_response::ALLOCATION, |fields| fields.grant(grant))
            }
            _ => self.all_of(&pb::RequestResourcesResponse::from_internal(decision)),
        }
    }

    /// The fields of an `Allocation`.
    pub fn allocation(&mut self, allocation: &Allocation) {
        if is_new(allocation) {
            self.grant(allocation)
        } else {
            self.all_of(&pb::Allocation::from_internal(allocation))
        }
    }

    pub(super) fn grant(&mut self, grant: &Allocation) {
        use field::allocation::*;
        // By name, so that a new one cannot be forgotten here.
        let Terms {
            tenant,
            user,
            ttl,
            walltime,
            tags,
            priority,
            holder,
            preemptible,
            supervised,
            booking,
            grace,
            job,
        } = &*grant.terms;
        self.nested(ID, |fields| fields.id(grant.id));
        grant
            .placements
            .iter()
            .for_each(|placement| self.nested(PLACEMENTS, |fields| fields.placement(placement)));
        self.counts(POOLS, &grant.details.pools);
        self.number(FENCING_TOKEN, grant.id.number);
        self.text(KEY, &grant.key);
        self.text(TENANT, tenant);
        self.text(USER, user);
        for (key, value) in tags.iter() {
            self.nested(TAGS, |entry| {
                entry.text(tags_entry::KEY, key);
                entry.text(tags_entry::VALUE, value);
            });
        }
        self.number(PRIORITY, *priority as u64);
        self.number(GRANTED_UNIX_MS, grant.granted_unix_ms as u64);
        self.optional(TTL_MS, ttl.map(|ttl| millis(ttl) as u64));
        self.optional(WALLTIME_MS, walltime.map(|walltime| millis(walltime) as u64));
        self.number(NOTICE_MS, grant.notice_ms);
        self.message(COST, &pb::Cost::from_internal(grant.cost()));
        holder.iter().for_each(|holder| self.message(HOLDER, &pb::Holder::from_internal(&**holder)));
        self.number(PREEMPTIBLE, (*preemptible).into());
        self.number(BORROWED, grant.details.borrowed.into());
        self.number(SUPERVISED, (*supervised).into());
        self.number(PORT, grant.port().map_or(0, u64::from));
        self.text(BOOKING, booking);
        self.optional(GRACE_MS, grace.map(|grace| millis(grace) as u64));
        self.number(JOB_ID, (*job).into());
    }

    /// As its `Display` does.
    fn id(&mut self, id: AllocationId) {
        self.0.extend([20, 16, 12, 8, 4, 0].map(|bits| b"0123456789abcdef"[id.ledger as usize >> bits & 15]));
        self.0.push(b'-');
        self.0.extend_from_slice(itoa::Buffer::new().format(id.number).as_bytes());
    }

    fn placement(&mut self, placement: &ResourceAllocated) {
        use field::resource_allocated::*;
        let ResourceAllocated { node, address, processes, amounts, gpus, resources, image, exclusive, part } =
            placement;
        self.text(NODE, node);
        self.text(ADDRESS, address);
        self.number(PROCESSES, (*processes).into());
        Amount::ALL.into_iter().zip(AMOUNTS).for_each(|(amount, field)| self.number(field, amounts[amount]));
        gpus.iter().for_each(|gpu| self.message(GPUS, &pb::GpuAllocated::from_internal(gpu)));
        self.counts(RESOURCES, resources);
        self.text(IMAGE, image.as_deref().map_or("", Name::as_str));
        self.number(EXCLUSIVE, (*exclusive).into());
        self.number(PART, (*part).into());
    }

    fn counts(&mut self, field: u32, counts: &NameMap<Count>) {
        for (name, count) in counts.iter() {
            self.nested(field, |entry| {
                entry.text(tags_entry::KEY, name);
                entry.number(tags_entry::VALUE, count.0);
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
    use allotment_ledger::{
        AllocationDetails, Change, EndReason, Event, RequestKey, Time, decode_events, encode_some_events,
    };
    use allotment_resources::GpuSharingStrategy::{Mps, TimeSharing};
    use allotment_resources::{Amounts, Bytes, GpuAllocated, GpuMillis, Holder};
    use prost::Message;
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    /// Zero as often as not, and otherwise of any length.
    fn number(rng: &mut ChaCha8Rng, bits: u32) -> u64 {
        if rng.random() { 0 } else { rng.random::<u64>() >> rng.random_range(64 - bits..64) }
    }

    fn text(rng: &mut ChaCha8Rng) -> Name {
        "é".repeat(number(rng, 7) as usize).into()
    }

    fn map<V>(rng: &mut ChaCha8Rng, value: fn(&mut ChaCha8Rng) -> V) -> NameMap<V> {
        (0..number(rng, 2)).map(|_| (text(rng), value(rng))).collect()
    }

    fn placement(rng: &mut ChaCha8Rng) -> ResourceAllocated {
        let gpu = |rng: &mut _| GpuAllocated {
            id: text(rng),
            index: number(rng, 31) as u32,
            millis: GpuMillis(number(rng, 10)),
            slots: number(rng, 16) as u16,
            memory: Bytes(number(rng, 63)),
            sharing: [None, Some(TimeSharing), Some(Mps)][rng.random_range(0..3)],
        };
        ResourceAllocated {
            node: text(rng),
            address: text(rng),
            processes: number(rng, 20) as u32,
            amounts: Amounts::from_fn(|_| number(rng, 52)),
            gpus: (0..number(rng, 2)).map(|_| gpu(rng)).collect(),
            resources: map(rng, |rng| Count(number(rng, 50))),
            image: rng.random::<bool>().then(|| Box::new(text(rng))),
            exclusive: rng.random(),
            part: number(rng, 8) as u32,
        }
    }

    fn grant(rng: &mut ChaCha8Rng) -> Allocation {
        let duration =
            |rng: &mut ChaCha8Rng| rng.random::<bool>().then(|| Duration::from_millis(number(rng, 38)));
        let holder = Holder {
            node: text(rng),
            boot_id: text(rng),
            pid_namespace: 1,
            mark: 2,
            container_runtime: None,
        };
        let terms = Terms {
            tenant: text(rng),
            user: text(rng),
            ttl: duration(rng),
            walltime: duration(rng),
            tags: map(rng, text),
            priority: number(rng, 32) as i32,
            holder: rng.random::<bool>().then(|| Box::new(holder)),
            preemptible: rng.random(),
            grace: rng.random::<bool>().then(|| std::time::Duration::from_millis(number(rng, 38))),
            supervised: rng.random(),
            booking: text(rng),
            job: number(rng, 32) as u32,
        };
        let (pools, spare_port) =
            (map(rng, |rng| Count(number(rng, 50))), rng.random::<bool>().then(|| rng.random()));
        Allocation {
            id: AllocationId { ledger: number(rng, 24) as u32, number: 1 + number(rng, 62) },
            placements: (0..number(rng, 7)).map(|_| placement(rng)).collect(),
            key: RequestKey::new(&terms.tenant, text(rng), number(rng, 64)),
            terms: Arc::new(terms),
            granted_at: Time(number(rng, 64)),
            granted_unix_ms: number(rng, 64) as i64,
            notice_ms: number(rng, 38),
            details: AllocationDetails { pools, spare_port, borrowed: rng.random(), ..Default::default() }
                .into(),
        }
    }

    #[test]
    fn any_grant_comes_back_from_the_journal_and_no_damage_to_it_panics() {
        let rng = &mut ChaCha8Rng::seed_from_u64(1);
        for _ in 0..500 {
            let (change, time) = (Change::Allocation(Granted, Arc::new(grant(rng))), Time(number(rng, 64)));
            let events = vec![Event { seq: 1, time, unix_ms: 1 << 41, change, actor: text(rng) }];
            let (_, mut bytes) = encode_some_events(&events, usize::MAX);
            assert_eq!(decode_events(&bytes).unwrap(), events);
            let at = rng.random_range(0..bytes.len());
            bytes[at] = rng.random();
            _ = decode_events(&bytes);
        }
    }

    #[test]
    fn the_bytes_are_those_of_the_generated_code() {
        let rng = &mut ChaCha8Rng::seed_from_u64(1);
        for _ in 0..500 {
            let grant = Arc::new(grant(rng));
            assert!(is_new(&grant));
            let (decision, mut fields) = (Decision::Granted(grant.clone()), Fields::default());
            fields.decision(&decision);
            assert_eq!(fields.0, pb::RequestResourcesResponse::from_internal(&decision).encode_to_vec());
            let change =
                Change::Allocation(if rng.random() { Granted } else { Ended(EndReason::Forced) }, grant);
            let event =
                Event { seq: number(rng, 64), time: Time(9), unix_ms: 1 << 41, change, actor: text(rng) };
            fields.0.clear();
            fields.event(&event);
            assert_eq!(fields.0, pb::Event::from_internal(&event).encode_to_vec());
        }
    }
}
