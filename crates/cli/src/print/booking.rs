//! Bookings and scheduled drains in words.

use allotment_client::pb;
use jiff::Timestamp;

use crate::print::human;

/// `in 2h`, `started` or `in use`.
pub fn state(booking: &pb::Booking) -> String {
    match (booking.started, booking.used) {
        (false, _) => format!("in {}", human::age(booking.from_unix_ms - Timestamp::now().as_millisecond())),
        (true, false) => "started".to_owned(),
        (true, true) => "used".to_owned(),
    }
}

pub fn until(booking: &pb::Booking) -> String {
    booking.until_unix_ms.map_or_else(|| "undrained".to_owned(), human::zoned_time)
}

/// `8 GPUs, pool matlab=1`, or `drain (new disks)`.
pub fn holds(booking: &pb::Booking) -> String {
    if booking.drain {
        return human::with_aside("drain", &booking.drain_reason);
    }
    let amounts = human::amounts_and_pools(Some(&human::sum(&booking.placements)), &booking.pools);
    human::with_aside(&amounts, &human::when(booking.placements.iter().any(|it| it.exclusive), "exclusive"))
}

pub fn nodes(booking: &pb::Booking) -> String {
    let mut nodes: Vec<_> = booking.placements.iter().map(|placement| placement.node.as_str()).collect();
    nodes.dedup();
    human::some_of(nodes.into_iter())
}

/// `vision/ada,bob`, with its owner first, or `vision/*`.
pub fn users(booking: &pb::Booking) -> String {
    let named = [&booking.user].into_iter().chain(booking.users.iter().filter(|it| **it != booking.user));
    let named = human::some_of(named.map(String::as_str).collect::<Vec<_>>().into_iter());
    human::join("/", [booking.tenant.clone(), if booking.whole_tenant { "*".to_owned() } else { named }])
}

/// In one line.
pub fn summary(booking: &pb::Booking, end: pb::BookingEnd) -> String {
    use crate::args::words::Word;
    let parts = [
        end.word().unwrap_or_default(),
        human::join(" on ", [holds(booking), nodes(booking)]),
        format!("from {} until {}", human::zoned_time(booking.from_unix_ms), until(booking)),
        human::when(!booking.drain, &format!("for {}", users(booking))),
        human::pairs(&booking.tags),
        booking.warning.clone(),
    ];
    format!("{}: {}", booking.name, human::join("; ", parts))
}
