//! Each request's place, why it waits, and when it may start.

use super::*;

#[test]
fn a_listing_says_why_each_waits_and_where_room_is_kept() {
    let mut hall = Hall::new([node("a", 4)]);
    hall.limit("lab", cores_at_most(2));
    hall.grant(cores(2).of("lab").lasting(100));
    let parked = hall.queue_on(cores(9), Wait { timeout: None, for_nodes: true });
    let [first, behind, over] = [cores(4), cores(1), cores(1).of("lab")].map(|it| hall.queue(it));
    assert_eq!(hall.order(), [first, behind, over, parked]);

    let entries = hall.list_queue().entries;
    let why = |at: usize| entries[at].why.as_deref().unwrap();
    assert!(why(0).near_miss.is_some() && why(1).behind.unwrap().id == first && why(2).quota.is_some());
    assert_eq!((why(3).kind, entries[3].is_parked), (Never, true));
    assert_eq!((&entries[0].reserved_nodes[..], entries[0].start), (&["a".into()][..], Some(Time(100_000))));
    assert!(entries[1..].iter().all(|entry| entry.reserved_nodes.is_empty()));
}

#[test]
fn a_forecast_comes_true_and_gives_no_start_behind_an_endless_request() {
    for policy in QueuePolicy::ALL {
        let mut hall = Hall::with(Settings { notice: secs(10), ..under(policy) }, [node("a", 4)]);
        hall.grant(cores(3).leased().lasting(100));
        let requests =
            [cores(4).lasting(50), cores(2).lasting(300), cores(2).lasting(200), cores(4), cores(4)];
        requests.into_iter().for_each(|request| _ = hall.queue(request));
        let (before, mut listing) = (hall.view(), hall.list_queue());
        listing.forecast(|| true);
        assert_eq!(hall.view(), before);

        hall.wait(HOUR);
        let starts: Vec<_> = listing.entries.iter().map(|entry| entry.start.map(|it| it.0 / 1000)).collect();
        assert_eq!(starts, [Some(110), Some(170), Some(170), Some(480), None], "{policy}");
        assert!(listing.entries.iter().map(|entry| hall.start(entry.waiting.id)).eq(starts));
    }
}

fn forecast(hall: &mut Hall) -> Vec<Option<u64>> {
    let mut listing = hall.list_queue();
    listing.forecast(|| true);
    listing.entries.iter().map(|entry| entry.start.map(|it| it.0 / 1000)).collect()
}

#[test]
fn a_forecast_knows_of_quotas() {
    let mut hall = Hall::new([node("a", 8)]);
    hall.limit("lab", cores_at_most(2));
    hall.grant(cores(2).of("lab").lasting(100));
    for _ in 0..3 {
        hall.queue(cores(2).of("lab").lasting(50));
    }
    assert_eq!(forecast(&mut hall), [Some(100), Some(150), Some(200)]);
}

#[test]
fn a_forecast_knows_of_timeouts() {
    let mut hall = Hall::with(under(QueuePolicy::Easy), [node("a", 2)]);
    hall.grant(cores(2).lasting(100));
    hall.queue(cores(2).lasting(50));
    hall.queue_on(cores(2).lasting(500), Wait { timeout: Some(secs(120)), for_nodes: false });
    hall.queue(cores(2).lasting(50));
    assert_eq!(forecast(&mut hall), [Some(100), None, Some(150)]);
}
