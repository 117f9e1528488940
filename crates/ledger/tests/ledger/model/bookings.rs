//! The model with a queue, and with bookings, scheduled drains, failing nodes and a wall clock that steps.

use std::collections::BTreeMap;

use allotment_ledger::{Booking, Quota};

use super::crowd::Scene;
use super::waiting::{run, run_seeds};
use super::{Command, Fault};

/// What the auditor must have had to judge, each under several seeds.
const JUDGED: &str = "booked-cards booked-gang booked-pools booked-whole-node booked-beside-another started \
    moved warned warning-cleared booking-over booking-cancelled booking-unused booking-over-quota no-room \
    member member-from-queue member-resized member-not-owner not-permitted BookingEnded kept-out \
    ends-before-booking preempted-for-booking late-for-booking kept-when-started drain-started drain-warned \
    drain-undone";

#[test]
fn bookings_keep_every_promise() {
    run_seeds(Scene::Bookings, 1..=24, JUDGED, 2);
}

#[test]
fn the_auditor_of_bookings_notices_each_fault() {
    let faults: [(&str, Fault); 4] = [
        ("bookings have no limits", |command| match command {
            Command::SetQuota(tenant, quota) => Some(Command::SetQuota(
                tenant.clone(),
                Quota { booked_limits: BTreeMap::new(), ..quota.clone() },
            )),
            _ => None,
        }),
        ("a booking is for everyone", |command| match *command {
            Command::Book { ref booking, from, length, dry_run } => {
                let booking = Box::new(Booking { whole_tenant: true, ..Booking::clone(booking) });
                Some(Command::Book { booking, from, length, dry_run })
            }
            _ => None,
        }),
        ("unbooking is dropped", |command| {
            matches!(command, Command::Unbook(_)).then_some(Command::Snapshot)
        }),
        ("drains are dropped", |command| {
            matches!(command, Command::ScheduleDrain { .. }).then_some(Command::Snapshot)
        }),
    ];
    for (name, fault) in faults {
        assert!((1..=40).any(|seed| run(seed, Scene::Bookings, fault).is_err()), "unnoticed: {name}");
    }
}
