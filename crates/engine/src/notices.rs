//! The events that an operator would want in the log. Grants and releases are too many for it.

use allotment_ledger::{AllocationChange, BookingChange, Change, EndReason, Event, NodeChange};
use tracing::{info, warn};

pub(crate) fn log(event: &Event) {
    match &event.change {
        Change::Node(change, record) => {
            let node = record.name().as_str();
            match change {
                NodeChange::Joined => info!(node, "a node joined"),
                NodeChange::Updated => info!(node, "a node changed its capacity"),
                NodeChange::Rebooted => info!(node, "a node rebooted"),
                NodeChange::Ready => info!(node, "a node is back"),
                NodeChange::Suspect => info!(node, "a node is silent, and gets no new grants"),
                NodeChange::Lost => warn!(node, "a node is lost"),
                NodeChange::Drained => info!(node, "a node is drained"),
                NodeChange::Undrained => info!(node, "a node is undrained"),
                NodeChange::Removed => info!(node, "a node is removed"),
            }
        }
        Change::Allocation(AllocationChange::Ended(reason), allocation) if *reason != EndReason::Released => {
            info!(allocation = %allocation.id, ?reason, "an allocation was cut off or abandoned");
        }
        Change::MassSilence(true) => {
            warn!("most nodes are silent, so none is declared lost; check the broker's network");
        }
        Change::MassSilence(false) => info!("most nodes are heard again"),
        Change::Quota(tenant, _) => {
            info!(tenant = tenant.as_str(), by = event.actor.as_str(), "a quota is changed")
        }
        Change::Booking(change, booking) => match &booking.warning {
            Some(warning) if !matches!(change, BookingChange::Ended(_)) => warn!(
                booking = booking.name.as_str(),
                ?change,
                warning = warning.as_str(),
                "a booking may not be kept"
            ),
            _ => info!(booking = booking.name.as_str(), ?change, "a booking has changed"),
        },
        Change::Queued(_) | Change::Dequeued(..) | Change::Used(..) | Change::Job(_) => {}
        Change::Allocation(..) | Change::Judged(..) | Change::PoolSet(..) | Change::PoolRemoved(..) => {}
    }
}

pub(crate) fn log_retired([tenants, users]: [usize; 2]) {
    if users > 0 {
        warn!(
            "there are too many idle users, so the accounts of the {users} that used least are merged into \
             that of the user {} of their tenants",
            allotment_ledger::RETIRED_TENANTS
        );
    }
    if tenants > 0 {
        warn!(
            "there are too many idle tenants, so the accounts of the {tenants} that used least are merged into \
             that of {}; a tenant with a quota always keeps its own",
            allotment_ledger::RETIRED_TENANTS
        );
    }
}
