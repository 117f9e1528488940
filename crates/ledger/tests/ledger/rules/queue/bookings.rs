//! Bookings. The wall clock starts at zero, so a time in seconds is the same on both clocks until one steps.

use super::*;

impl Hall {
    pub(super) fn try_book(
        &mut self,
        name: &str,
        request: ResourceRequest,
        from: u64,
        seconds: u64,
    ) -> Result<BookingDecision, Error> {
        let booking =
            Booking { name: name.into(), request, unused_after: secs(100 * HOUR), ..Booking::default() };
        self.book_as(booking, from, seconds)
    }

    fn book_as(&mut self, booking: Booking, from: u64, seconds: u64) -> Result<BookingDecision, Error> {
        let mut search = self.begin_booking(booking, Some(from as i64 * 1000), secs(seconds))?;
        loop {
            let decision = self.ledger.book(&mut search, false)?;
            self.turn();
            if let Some(decision) = decision {
                return Ok(decision);
            }
        }
    }

    /// Gives its nodes.
    #[track_caller]
    pub(super) fn booked(&mut self, name: &str, request: ResourceRequest, from: u64, seconds: u64) -> String {
        match self.try_book(name, request, from, seconds) {
            Ok(BookingDecision::Booked(_)) => self.nodes_of(name),
            other => panic!("not booked: {other:?}"),
        }
    }

    #[track_caller]
    fn not_booked(&mut self, request: ResourceRequest, from: u64, seconds: u64) -> Rejection {
        match self.try_book("refused", request, from, seconds) {
            Ok(BookingDecision::Rejected(rejection)) => *rejection,
            other => panic!("not rejected: {other:?}"),
        }
    }

    /// In seconds.
    #[track_caller]
    pub(super) fn earliest(&mut self, request: ResourceRequest, from: u64, seconds: u64) -> Option<u64> {
        match self.not_booked(request, from, seconds).booked.map(|it| it.cause) {
            Some(BookedCause::NoRoom { earliest_unix_ms }) => earliest_unix_ms.map(|ms| ms as u64 / 1000),
            other => panic!("{other:?}"),
        }
    }

    pub(super) fn nodes_of(&self, booking: &str) -> String {
        self.booking(booking).unwrap().nodes().map(Name::as_str).collect::<Vec<_>>().join(",")
    }

    pub(super) fn warning(&self, booking: &str) -> String {
        self.booking(booking).unwrap().warning.clone().unwrap_or_default().into()
    }

    #[track_caller]
    pub(super) fn node_for(&mut self, request: ResourceRequest) -> Name {
        let id = self.grant(request);
        self.allocation(id).unwrap().placements[0].node.clone()
    }

    /// The booking in the way, and the longest walltime that would fit, in seconds.
    #[track_caller]
    pub(super) fn kept_for(&mut self, request: ResourceRequest) -> (String, Option<u64>) {
        let rejection = self.reject(request);
        match rejection.booked {
            Some(Booked { name, cause: BookedCause::InTheWay { longest_walltime, .. } }) => {
                (name.into(), longest_walltime.map(|it| it.as_secs()))
            }
            _ => panic!("{rejection}"),
        }
    }

    fn booking_changes(&self) -> Vec<BookingChange> {
        let change =
            |it: &Event| if let Change::Booking(change, _) = it.change { Some(change) } else { None };
        self.journal.iter().filter_map(change).collect()
    }

    pub(super) fn step_clock(&mut self, seconds: i64) {
        self.offset_ms += seconds * 1000;
        self.wait(0);
    }
}

pub(super) fn from(booking: &str, request: ResourceRequest) -> ResourceRequest {
    request.with(|it| it.terms_mut().booking = booking.into())
}

fn by(user: &str, request: ResourceRequest) -> ResourceRequest {
    request.with(|it| it.terms_mut().user = user.into())
}

#[test]
fn until_its_start_the_hardware_serves_what_ends_in_time_and_other_work_goes_elsewhere() {
    let mut hall = Hall::new([node("a", 8), node("b", 4)]);
    assert_eq!(hall.booked("demo", cores(6), 2 * HOUR, HOUR), "a");
    assert_eq!(hall.node_for(cores(4)), "b");
    assert_eq!(hall.node_for(cores(2)), "a");
    assert_eq!(hall.kept_for(cores(1)), ("demo".to_owned(), Some(2 * HOUR - 1)));
    assert_eq!(hall.kept_for(cores(1).lasting(2 * HOUR)).1, Some(2 * HOUR - 1));
    hall.grant(cores(6).lasting(2 * HOUR - 1));
    assert_eq!(hall.reject(from("demo", cores(6))).kind, NotNow);

    hall.wait(2 * HOUR);
    assert_eq!(hall.kept_for(cores(1).lasting(1)), ("demo".to_owned(), None));
    let own = hall.grant(from("demo", cores(6)));
    assert_eq!(hall.allocation(own).unwrap().walltime, Some(secs(HOUR)));
    hall.wait(HOUR);
    assert_eq!(hall.node_for(cores(6)), "a");
    use BookingChange::*;
    assert_eq!(hall.booking_changes(), [Booked, Started, Ended(BookingEnd::Over)]);
    hall.cross_check();
}

#[test]
fn the_longest_walltime_is_that_of_the_best_node_and_allows_for_the_notice() {
    let mut hall =
        Hall::with(Settings { notice: secs(10), ..usual() }, ["a", "b", "c"].map(|it| node(it, 4)));
    for (name, hours) in [("a", 1), ("b", 5), ("c", 3)] {
        hall.booked(name, cores(4).on(name), hours * HOUR, HOUR);
    }
    assert_eq!(hall.kept_for(cores(4)), ("b".to_owned(), Some(5 * HOUR - 11)));
    assert_eq!(hall.kept_for(gang_of(2, cores(4))), ("c".to_owned(), Some(3 * HOUR - 11)));
    hall.grant(gang_of(2, cores(4)).lasting(3 * HOUR - 11));
}

#[test]
fn nothing_is_booked_twice_and_a_refusal_gives_the_earliest_time_that_would_do() {
    let mut hall = Hall::new([node("a", 4), node("b", 4)]);
    hall.grant(cores(3).on("a").lasting(3 * HOUR - 1));
    hall.booked("first", cores(4).on("b"), HOUR, HOUR);
    hall.booked("second", cores(1).on("b"), 4 * HOUR, HOUR);
    assert_eq!(hall.earliest(cores(4), HOUR, HOUR), Some(2 * HOUR));
    assert_eq!(hall.earliest(gang_of(2, cores(4)), HOUR, HOUR), Some(3 * HOUR));
    // The gap before the second is too short for this one.
    assert_eq!(hall.earliest(gang_of(2, cores(4)), HOUR, HOUR + 1), Some(5 * HOUR));
    assert_eq!(hall.booked("both", gang_of(2, cores(4)), 3 * HOUR, HOUR), "a,b");

    assert_eq!(hall.not_booked(cores(5), HOUR, HOUR).kind, Never);
    hall.unbook(&"both".into()).unwrap();
    hall.grant(cores(1).on("a"));
    assert_eq!(hall.earliest(cores(4).on("a"), HOUR, HOUR), None);
}

#[test]
fn a_booking_keeps_its_very_cards_and_its_users_get_no_others() {
    let mut hall = Hall::new([gpu_node(4, None)]);
    let two = || cards(2).needing(Cpu, 1000).with(|it| it.omits_cpu = 1);
    hall.booked("demo", two(), HOUR, HOUR);
    let booked = hall.booking("demo").unwrap().placements[0].gpus.clone();
    let other = hall.grant(cards(1));
    assert!(!booked.contains(&hall.allocation(other).unwrap().placements[0].gpus[0]));
    hall.kept_for(two());

    hall.wait(HOUR);
    assert_eq!(hall.reject(from("demo", cards(3))).kind, Never);
    // It named no CPUs, so its users get those that are free.
    let own = hall.grant(from("demo", two().needing(Cpu, 3000)));
    assert_eq!(hall.allocation(own).unwrap().placements[0].gpus, booked);
    assert_eq!(hall.reject(from("demo", cards(1))).kind, NotNow);
    hall.grant(cards(1));
}

#[test]
fn pools_are_booked_like_nodes() {
    let mut hall = Hall::new([node("a", 4)]);
    hall.set_pool(&"licence".into(), Count(10)).unwrap();
    hall.booked("class", licences(6), HOUR, HOUR);
    assert_eq!(hall.earliest(licences(5), HOUR, HOUR), Some(2 * HOUR));
    assert_eq!(hall.kept_for(licences(5)), ("class".to_owned(), Some(HOUR - 1)));
    hall.grant(licences(4));
    hall.wait(HOUR);
    hall.grant(from("class", ResourceRequest { pools: counted("licence", 6), ..cores(2) }));
    assert_eq!(hall.reject(from("class", licences(1))).kind, NotNow);
    hall.set_pool(&"licence".into(), Count(9)).unwrap();
    hall.wait(1);
    assert_eq!(hall.warning("class"), "work on pool licence may run into its time");
}

#[test]
fn only_the_preemptible_work_that_is_in_the_way_is_revoked_and_no_sooner_than_it_must_be() {
    let mut hall = Hall::with(Settings { notice: secs(10), ..usual() }, [node("a", 8)]);
    let valued = hall.grant(cores(4).preemptible().at(5));
    hall.booked("demo", cores(4), HOUR, HOUR);
    let victim = hall.grant(cores(4).preemptible());
    for _ in 0..(HOUR - 120) / 30 {
        hall.wait(30);
    }
    hall.wait(45);
    assert_eq!(hall.revoked(), []);
    // A lease of an hour could not be ended in time.
    assert!(
        matches!(hall.renew(victim, Some(secs(HOUR))), Renewal::Renewed { ttl, .. } if ttl == Some(secs(60)))
    );
    hall.wait(75);
    assert_eq!((hall.revoked(), hall.warning("demo")), (vec![victim], String::new()));
    assert!(hall.allocation(valued).is_some());
    hall.grant(from("demo", cores(4)));
}

#[test]
fn requests_that_wait_for_a_booking_start_with_it_whatever_else_waits_and_leave_with_it() {
    for policy in QueuePolicy::ALL {
        let mut hall = Hall::with(under(policy), [node("a", 8)]);
        hall.booked("demo", cores(4), HOUR, HOUR);
        hall.grant(cores(4));
        let others: Vec<_> = (0..40).map(|_| hall.queue(cores(2).at(9))).collect();
        let own = [1, 2, 1].map(|priority| hall.queue(from("demo", cores(3).at(priority).lasting(HOUR / 2))));
        hall.wait(2 * HOUR);
        assert_eq!(own.map(|id| hall.start(id)), [Some(3 * HOUR / 2), Some(HOUR), None], "{policy}");
        assert!(matches!(hall.collect(own[2]), Err(Error::BookingEnded { .. })));
        assert_eq!(others.iter().filter_map(|&id| hall.start(id)).collect::<Vec<_>>(), [2 * HOUR; 2]);
    }
}

#[test]
fn a_request_that_a_booking_keeps_out_blocks_nobody_and_has_an_estimate() {
    for policy in QueuePolicy::ALL {
        let mut hall = Hall::with(under(policy), [node("a", 8)]);
        hall.booked("demo", cores(4), 10 * HOUR, HOUR);
        let large = hall.queue(cores(8));
        hall.grant(cores(8).lasting(HOUR));
        let mut listing = hall.list_queue();
        listing.forecast(|| true);
        assert_eq!(listing.entries[0].start, Some(Time(11 * HOUR * 1000)));
        hall.wait(11 * HOUR);
        assert_eq!(hall.start(large), Some(11 * HOUR), "{policy}");
    }
}

#[test]
fn a_reservation_is_made_around_the_bookings_and_kept_beside_them() {
    let mut hall = Hall::new([node("a", 8), node("b", 8)]);
    hall.grant(cores(8).on("a").lasting(HOUR));
    hall.grant(cores(8).on("b").lasting(2 * HOUR));
    hall.booked("demo", cores(8).on("a"), 2 * HOUR, HOUR);
    hall.queue(cores(8).lasting(3 * HOUR));
    let listed = hall.list_queue().entries.remove(0);
    assert_eq!((listed.reserved_nodes, listed.start), (vec!["b".into()], Some(Time(2 * HOUR * 1000))));

    let mut hall = Hall::new([node("a", 8)]);
    hall.grant(cores(6).lasting(HOUR));
    hall.booked("demo", cores(4), 2 * HOUR, HOUR);
    let waiter = hall.queue(cores(4).lasting(3 * HOUR));
    assert_eq!(hall.behind(cores(2).lasting(5 * HOUR)), waiter);
    hall.wait(HOUR);
    assert_eq!(hall.start(waiter), Some(HOUR));
}

#[test]
fn one_booking_can_follow_another_at_once() {
    let mut hall = Hall::with(Settings { notice: secs(10), ..usual() }, [node("a", 4)]);
    hall.booked("first", cores(4).whole(), HOUR, HOUR);
    hall.booked("second", cores(4), 2 * HOUR, HOUR);
    hall.wait(HOUR);
    assert_eq!(hall.reject(from("first", cores(1).lasting(HOUR + 1))).kind, Never);
    let own = hall.grant(from("first", cores(1).whole().lasting(HOUR)));
    assert_eq!(hall.allocation(own).unwrap().walltime, Some(secs(HOUR - 11)));
    assert_eq!(rejection(hall.change(own, to_last(HOUR))).booked.unwrap().name, "second");
    hall.wait(HOUR);
    hall.grant(from("second", cores(4)));
}

#[test]
fn no_resize_takes_what_is_booked() {
    let mut hall = Hall::new([node("a", 8)]);
    let (long, short) = (hall.grant(cores(2)), hall.grant(cores(3).lasting(60)));
    hall.booked("demo", cores(4), HOUR, HOUR);
    assert!(is_granted(hall.change(short, to_last(HOUR - 1))));
    let rejected = rejection(hall.change(short, to_last(HOUR))).to_string();
    assert!(rejected.ends_with("the longest walltime that would fit is 59m59s"), "{rejected}");
    assert_eq!(rejection(hall.change(long, to_cores(5))).booked.unwrap().name, "demo");
    assert!(is_granted(hall.change(long, to_cores(3))));

    hall.wait(HOUR);
    let own = hall.grant(from("demo", cores(1).lasting(60)));
    assert!(is_granted(hall.change(own, to_cores(4))) && is_granted(hall.change(own, to_last(HOUR))));
    assert!(!is_granted(hall.change(own, to_cores(5))) && !is_granted(hall.change(own, to_last(HOUR + 1))));
    hall.cross_check();
}

#[test]
fn it_moves_off_a_failed_node_if_it_can_and_warns_until_then() {
    let mut hall = Hall::new(["a", "b", "c"].map(|it| node(it, 4)));
    assert_eq!(hall.booked("demo", gang_of(2, cores(4)), HOUR, HOUR), "a,b");
    let blocker = hall.grant(cores(1));
    hall.ledger.leave("a");
    hall.wait(1);
    assert_eq!((hall.nodes_of("demo"), hall.warning("demo")), ("a,b".into(), "node a is silent".into()));
    hall.end(blocker);
    hall.wait(3);
    assert_eq!((hall.nodes_of("demo"), hall.warning("demo")), ("b,c".into(), String::new()));

    hall.remove_node(&"b".into(), false).unwrap();
    hall.wait(1);
    assert_eq!(hall.warning("demo"), "node b is gone");
    hall.report(report(node("b", 4))).unwrap();
    hall.wait(1);
    use BookingChange::*;
    assert_eq!(hall.booking_changes(), [Booked, Warned, Moved, Warned, Warned]);
    hall.cross_check();
}

#[test]
fn it_moves_off_an_unhealthy_card() {
    let mut hall = Hall::new([gpu_node(2, None)]);
    hall.booked("demo", cards(1), HOUR, HOUR);
    let card = |hall: &Hall| hall.booking("demo").unwrap().placements[0].gpus[0].id.clone();
    let (first, mut failed) = (card(&hall), gpu_node(2, None));
    failed.gpus.iter_mut().for_each(|gpu| gpu.unhealthy = gpu.id == first);
    hall.report(report(failed)).unwrap();
    hall.wait(1);
    assert_ne!(card(&hall), first);
}

#[test]
fn one_that_goes_unused_is_given_up_and_an_outage_does_not_count() {
    let mut hall = Hall::new([node("a", 4)]);
    for name in ["used", "unused"] {
        let booking =
            Booking { name: name.into(), request: cores(2), unused_after: secs(600), ..Booking::default() };
        hall.book_as(booking, HOUR, 5 * HOUR).unwrap();
    }
    hall.step_clock(2 * HOUR as i64);
    hall.restart(true);
    hall.wait(599);
    let own = hall.grant(from("used", cores(1)));
    hall.end(own);
    assert!(hall.booking("unused").is_some());
    hall.restart(false);
    hall.wait(HOUR);
    assert_eq!(["used", "unused"].map(|name| hall.booking(name).is_some()), [true, false]);
    assert_eq!(hall.booking_changes().last(), Some(&BookingChange::Ended(BookingEnd::Unused)));
}

#[test]
fn after_an_outage_or_a_step_of_the_clock_it_moves_or_stops_the_work_that_was_to_be_over() {
    for has_spare in [true, false] {
        let mut hall = Hall::new([node("a", 4)]);
        let late = hall.grant(cores(4).leased().lasting(HOUR));
        hall.booked("demo", cores(4), 2 * HOUR, HOUR);
        if has_spare {
            hall.report(report(node("b", 4))).unwrap();
        }
        hall.step_clock(2 * HOUR as i64 - 120);
        let expected = if has_spare { ("b", "") } else { ("a", "work on node a may run into its time") };
        assert_eq!((&*hall.nodes_of("demo"), &*hall.warning("demo")), expected);
        hall.wait(50);
        assert_eq!(hall.revoked(), []);
        hall.wait(75);
        assert_eq!(hall.revoked(), if has_spare { vec![] } else { vec![late] });
        hall.grant(from("demo", cores(2)));
        // A step back does not undo the start.
        hall.step_clock(-(HOUR as i64));
        hall.grant(from("demo", cores(2)));
        hall.cross_check();
    }
}

#[test]
fn it_is_for_its_owner_and_those_whom_it_names() {
    let mut hall = Hall::new([node("a", 8)]);
    let named = Booking {
        name: "named".into(),
        request: by("ada", cores(4)),
        users: ["bob".into()].into(),
        unused_after: secs(60),
        ..Booking::default()
    };
    hall.book_as(Booking { name: "open".into(), whole_tenant: true, ..named.clone() }, 0, HOUR).unwrap();
    hall.book_as(named, 0, HOUR).unwrap();
    let mut may = |booking, tenant, user| match hall.request(
        &from(booking, by(user, cores(1)).of(tenant)),
        &RequestKey::default(),
        true,
    ) {
        Ok(decision) => is_granted(decision),
        Err(error) => !matches!(error, Error::NotBookedFor { .. }) && panic!("{error}"),
    };
    assert_eq!([may("named", "", "ada"), may("named", "", "bob"), may("open", "", "eve")], [true; 3]);
    assert_eq!(
        [may("named", "", "eve"), may("named", "other", "ada"), may("open", "other", "ada")],
        [false; 3]
    );
}

#[test]
fn what_was_granted_out_of_a_cancelled_booking_is_no_part_of_a_later_one_of_that_name() {
    let mut hall = Hall::new([node("a", 8)]);
    hall.booked("demo", cores(4), 0, HOUR);
    hall.grant(from("demo", cores(4)));
    hall.unbook(&"demo".into()).unwrap();
    assert_eq!(hall.earliest(cores(5), 0, HOUR), Some(HOUR + 1));
    hall.booked("demo", cores(4), 0, HOUR);
    hall.grant(from("demo", cores(4)));
}

#[test]
fn a_quota_limits_the_sum_the_count_and_the_length_of_bookings() {
    let mut hall = Hall::new([node("a", 16)]);
    let booked_limits = [(Resource::Amount(Cpu), 6000), (Resource::Allocations, 2)].into();
    hall.limit("t", Quota { booked_limits, max_booking: Some(secs(HOUR)), ..cores_at_most(5) });
    hall.booked("one", cores(4).of("t"), HOUR, HOUR);
    let mut refusal = |count, seconds| {
        let rejection = hall.not_booked(cores(count).of("t"), 5 * HOUR, seconds);
        (rejection.kind, rejection.quota.unwrap().excesses[0].to_string())
    };
    assert_eq!(
        refusal(3, HOUR),
        (NotNow, "it allows 6 CPU in bookings, the tenant's have 4 CPU, and this needs 3 CPU".into())
    );
    assert_eq!(refusal(1, 2 * HOUR), (Never, "it allows a booking of 1h, and this is for 2h".into()));
    assert_eq!(refusal(6, HOUR).0, Never);
    hall.booked("two", cores(1).of("t"), HOUR, HOUR);
    assert!(hall.not_booked(cores(1).of("t"), HOUR, HOUR).to_string().contains("allows 2 booking(s)"));
}

#[test]
fn a_booking_is_no_way_round_a_quota_that_says_nothing_of_bookings() {
    let mut hall = Hall::new([node("a", 16)]);
    let user_limits = [(Resource::Amount(Cpu), 3000)].into();
    hall.limit("t", Quota { user_limits, max_walltime: Some(secs(HOUR)), ..cores_at_most(5) });
    assert_eq!(hall.not_booked(cores(4).of("t"), HOUR, HOUR).kind, Never);
    assert_eq!(hall.not_booked(cores(3).of("t"), HOUR, HOUR + 1).kind, Never);
    hall.booked("one", cores(3).of("t"), HOUR, HOUR);
    assert!(hall.not_booked(cores(3).of("t"), HOUR, HOUR).quota.is_some());
}

#[test]
fn a_start_in_the_past_or_a_name_in_use_changes_nothing_and_a_retry_gets_its_booking() {
    let mut hall = Hall::new([node("a", 8)]);
    let keyed = Booking {
        name: "demo".into(),
        request: cores(1),
        key: "k".into(),
        unused_after: secs(HOUR),
        ..Booking::default()
    };
    hall.book_as(keyed.clone(), 10, HOUR).unwrap();
    hall.wait(60);
    let before = hall.view();
    assert!(hall.try_book("late", cores(1), 59, HOUR).unwrap_err().to_string().contains("in the past"));
    assert_eq!(hall.try_book("demo", cores(1), 2 * HOUR, HOUR), Err(Error::BookingExists("demo".into())));
    assert!(matches!(hall.book_as(keyed, 10, HOUR), Ok(BookingDecision::Repeated(_))));
    assert!(hall.view() == before);
}

#[test]
fn a_search_among_many_busy_nodes_takes_many_short_turns_and_sees_what_changed_between_them() {
    let mut hall = Hall::new((0..2000).map(|at| node(&format!("n{at}"), 4)));
    for at in 0..2000 {
        hall.grant(cores(3).on(&format!("n{at}")).lasting(HOUR + at));
    }
    assert_eq!(hall.earliest(gang_of(1000, cores(4)), 60, HOUR), Some(HOUR + 1000));

    let booking = Booking { name: "demo".into(), request: gang_of(1000, cores(4)), ..Booking::default() };
    let mut search = hall.begin_booking(booking, Some(3 * HOUR as i64 * 1000), secs(HOUR)).unwrap();
    let mut turns = 0;
    let booked = loop {
        let before = hall.steps();
        if let Some(decision) = hall.ledger.book(&mut search, false).unwrap() {
            break decision;
        }
        assert!(hall.steps() - before < 60_000, "{} steps in one turn", hall.steps() - before);
        if turns == 0 {
            hall.grant(cores(1).on("n0"));
        }
        turns += 1;
    };
    assert!(
        turns > 2 && matches!(booked, BookingDecision::Booked(it) if it.nodes().all(|node| node != "n0"))
    );
}
