//! The part of a launcher that books, schedules drains and uses what it has booked. It minds one booking at a time.

use allotment_api::pb::{self, book_response::Result as Decision};
use rand::RngExt;

use crate::launcher::{POOL, USERS, job, owner};
use crate::{Answer, Call, Dice, Ms, NODES, node_name};

/// Events show a booking's tags and not its key, so this tag repeats the key.
pub(crate) const KEY_TAG: &str = "key";
/// All launchers want it, so it is often taken, and often used again.
const POPULAR_NAME: &str = "demo";

#[derive(Default)]
pub(crate) struct Booker {
    own: Option<pb::Booking>,
}

impl Booker {
    /// `request` is an ordinary one, with a new key.
    pub fn next_call(&mut self, dice: &mut Dice, unix_ms: Ms, request: pb::RequestResourcesRequest) -> Call {
        self.own.take_if(|own| own.until_unix_ms.unwrap_or(own.from_unix_ms) < unix_ms - 200);
        match (dice.random_range(0..30), &self.own) {
            (0, None) => drain(dice, unix_ms),
            (_, None) => book(dice, unix_ms, request.request.unwrap_or_default().key),
            (0, Some(own)) => Call::Unbook(own.name.clone()),
            (turn, Some(own)) if !own.drain && (turn < 6 || own.from_unix_ms < unix_ms) => {
                ask_within(dice, own, request)
            }
            _ => Call::Ask(Box::new(request)),
        }
    }

    pub fn learn(&mut self, dice: &mut Dice, call: &Call, answer: &Answer) {
        match (call, answer) {
            // It forgets some of those that are soon given up.
            (_, Answer::Booked(response)) => {
                if let Some(Decision::Booking(booking)) = &response.result
                    && (!(1..2000).contains(&booking.unused_after_ms) || dice.random())
                {
                    self.own = Some(booking.clone());
                }
            }
            (Call::Unbook(_), _) | (_, Answer::Refused(pb::ErrorReason::UnknownBooking)) => self.own = None,
            _ => {}
        }
    }
}

/// Now, or up to a few leases ahead.
fn start(dice: &mut Dice, unix_ms: Ms) -> Option<Ms> {
    dice.random_ratio(3, 4).then(|| unix_ms + dice.random_range(100..5000))
}

fn drain(dice: &mut Dice, unix_ms: Ms) -> Call {
    Call::ScheduleDrain(pb::ScheduleDrainRequest {
        node: node_name(dice.random_range(0..NODES)),
        reason: "a new fan".into(),
        from_unix_ms: start(dice, unix_ms),
        length_ms: dice.random_ratio(5, 6).then(|| dice.random_range(300..2000)),
    })
}

fn book(dice: &mut Dice, unix_ms: Ms, key: String) -> Call {
    let (tenant, user) = owner(dice);
    let name = if dice.random_ratio(1, 3) { POPULAR_NAME.into() } else { key.clone() };
    let tags = [(KEY_TAG.into(), key.clone())].into();
    let mut request = pb::ResourceRequest { key, tenant, user, tags, ..Default::default() };
    if dice.random_ratio(1, 5) {
        request.job = Some(job(dice.random_range(2..=4), dice.random_range(1..=2), false));
    } else {
        request.cpu_millis = Some(1000 * dice.random_range(1..=3));
        request.memory_bytes = dice.random_range(0..3) << 30;
        request.gpu = match dice.random_range(0..4) {
            0 => Some(pb::GpuRequest { count: 1, ..Default::default() }),
            1 => Some(pb::GpuRequest { millis: 100 * dice.random_range(3..=7), ..Default::default() }),
            _ => None,
        };
    }
    if dice.random_ratio(1, 5) {
        request.pools.insert(POOL.into(), dice.random_range(1..=2));
    }
    Call::Book(Box::new(pb::BookRequest {
        name,
        request: Some(request),
        from_unix_ms: start(dice, unix_ms),
        length_ms: dice.random_range(1000..4000),
        users: dice.random_ratio(1, 3).then(|| USERS[0].into()).into_iter().collect(),
        whole_tenant: dice.random_ratio(1, 4),
        unused_after_ms: dice.random_ratio(1, 4).then(|| dice.random_range(200..1000)),
        dry_run: false,
    }))
}

/// Mostly by its owner, and small enough that a few fill the booking.
fn ask_within(dice: &mut Dice, booking: &pb::Booking, mut ask: pb::RequestResourcesRequest) -> Call {
    let request = ask.request.as_mut().expect("launchers set it");
    request.booking.clone_from(&booking.name);
    if dice.random_ratio(9, 10) {
        request.tenant.clone_from(&booking.tenant);
    }
    if dice.random_ratio(3, 4) {
        request.user.clone_from(&booking.user);
    }
    if dice.random_ratio(5, 6) {
        let cpu = 500 * dice.random_range(1..=3);
        (request.job, request.cpu_millis) = (None, Some(cpu));
        request.max_cpu_millis = request.max_cpu_millis.map(|_| cpu + 1500);
        request.memory_bytes = request.memory_bytes.min(1 << 30);
        request.gpu.take_if(|_| booking.placements[0].gpus.is_empty());
        request.pools.retain(|pool, _| booking.pools.contains_key(pool));
        request.walltime_ms = request.walltime_ms.map(|it| it / 2);
    }
    Call::Ask(Box::new(ask))
}
