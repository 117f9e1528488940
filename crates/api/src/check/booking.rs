//! Checks a call for a booking.

use std::time::Duration;

use allotment_ledger::{Booking, DRAIN_PREFIX};
use allotment_resources::Name;
use allotment_resources::limits::{MAX_BOOKING_USERS, MAX_NAME};

use super::request::terms_set;
use super::{Checked, Invalid, Within, duration, fingerprint, name, names, optional_name, request, required};
use crate::pb;

/// Long enough for somebody who is late, and short beside a booking of some hours.
const UNUSED_AFTER: Duration = Duration::from_secs(30 * 60);
const TERMS: [&str; 5] = ["pools", "key", "tenant", "user", "tags"];

/// The booking without its times and its place, and its length.
pub fn booking(call: &pb::BookRequest) -> Checked<(Booking, Duration)> {
    let name = name("name", &call.name)?;
    if name.starts_with(DRAIN_PREFIX) {
        return Err(Invalid::new(
            "name",
            format_args!("starts with {DRAIN_PREFIX:?}, as only drains do; choose another"),
        ));
    }
    let asked =
        call.request.as_ref().ok_or_else(|| Invalid::new("request", "must be set; {} books one CPU"))?;
    let job_walltime = asked.job.as_ref().is_some_and(|job| job.walltime.is_some());
    let mut terms =
        terms_set(asked).chain([("claim_pid", asked.claim_pid != 0), ("job.walltime", job_walltime)]);
    if let Some((field, _)) = terms.find(|(field, is_set)| *is_set && !TERMS.contains(field)) {
        let problem = "does not go with a booking; give it to the requests that use the booking";
        return Err(Invalid::new(format_args!("request.{field}"), problem));
    }
    let mut users = names("users", &call.users, MAX_BOOKING_USERS)?;
    users.sort_unstable();
    users.dedup();
    let request = request(asked).within("request")?;
    // Without the start, since a repeat of "in two hours" gives another.
    let whole = blake3::Hasher::new()
        .update(&fingerprint(&request).to_le_bytes())
        .update(&call.length_ms.to_le_bytes())
        .update(&[call.whole_tenant.into()])
        .update(users.join("\n").as_bytes())
        .finalize();
    let booking = Booking {
        name,
        request,
        fingerprint: u64::from_le_bytes(whole.as_bytes().as_chunks().0[0]),
        users: users.into(),
        whole_tenant: call.whole_tenant,
        unused_after: duration("unused_after_ms", call.unused_after_ms)?.unwrap_or(UNUSED_AFTER),
        key: optional_name("request.key", &asked.key)?,
        ..Booking::default()
    };
    Ok((booking, duration("length_ms", Some(call.length_ms))?.unwrap_or_default()))
}

/// That of a drain holds the name of a node, and a time.
pub fn booking_name(field: &str, text: &str) -> Checked<Name> {
    required(field, text, 2 * MAX_NAME)
}
