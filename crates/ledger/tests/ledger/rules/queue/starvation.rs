//! Small requests never starve a large one.

use super::*;

/// Small requests arrive each second, and each runs for `LENGTH`.
#[derive(Debug, Clone, Copy)]
struct Stream {
    policy: QueuePolicy,
    waits: bool,
    is_timed: bool,
}

const LENGTH: u64 = 5;

fn streams() -> impl Iterator<Item = Stream> {
    let kinds = [(false, false), (false, true), (true, false), (true, true)];
    QueuePolicy::ALL
        .into_iter()
        .flat_map(move |policy| kinds.map(|(waits, is_timed)| Stream { policy, waits, is_timed }))
}

impl Stream {
    fn hall(self, nodes: impl IntoIterator<Item = NodeCapacity>) -> Hall {
        Hall::with(Settings { queue_patience: secs(60), ..under(self.policy) }, nodes)
    }

    fn flow(self, hall: &mut Hall, tenant: &str) {
        let small = cores(1).of(tenant).with(|it| it.terms_mut().user = "small".into());
        let small = if self.is_timed { small.lasting(LENGTH + 1) } else { small };
        _ = if self.waits { hall.offer(small, Wait::default()) } else { hall.ask(small) };
        hall.wait(1);
        let view = hall.view();
        let done =
            view.allocations().filter(|it| it.user == "small" && it.granted_at + secs(LENGTH) <= view.now);
        done.for_each(|it| hall.end(it.id));
    }

    #[track_caller]
    fn lets_start(self, hall: &mut Hall, tenant: &str, large: ResourceRequest) {
        (0..2 * LENGTH).for_each(|_| self.flow(hall, tenant));
        let id = hall.queue(large);
        let started = (0..200).any(|_| {
            self.flow(hall, tenant);
            hall.start(id).is_some()
        });
        assert!(started, "{self:?}");
    }
}

#[test]
fn a_whole_node_request_starts() {
    for stream in streams() {
        for large in [cores(4), cores(4).lasting(HOUR), cores(1).whole()] {
            stream.lets_start(&mut stream.hall([node("a", 4)]), "", large);
        }
    }
}

#[test]
fn a_gang_starts() {
    for stream in streams() {
        stream.lets_start(&mut stream.hall([node("a", 2), node("b", 2)]), "", gang_of(2, cores(2)));
    }
}

#[test]
fn a_request_for_all_of_its_tenants_quota_starts() {
    for stream in streams() {
        let mut hall = stream.hall([node("a", 64)]);
        hall.limit("lab", cores_at_most(4));
        stream.lets_start(&mut hall, "lab", cores(4).of("lab"));
    }
}

#[test]
fn a_whole_node_request_that_takes_all_of_its_tenants_quota_starts() {
    for stream in streams() {
        let mut hall = stream.hall([node("a", 4)]);
        hall.limit("lab", cores_at_most(4));
        stream.lets_start(&mut hall, "lab", cores(1).whole().of("lab"));
    }
}

#[test]
fn a_large_request_starts_though_one_node_is_held_for_ever() {
    for stream in streams() {
        for held in ["a", "b"] {
            let mut hall = stream.hall([node("a", 3), node("b", 3)]);
            hall.grant(cores(1).on(held));
            stream.lets_start(&mut hall, "", cores(3));
        }
    }
}

#[test]
fn a_reservation_leaves_a_node_whose_youngest_allocation_never_ends() {
    let mut hall = Hall::new([node("a", 2), node("b", 2)]);
    let old = hall.grant(cores(1).on("b"));
    hall.grant(cores(1).on("a"));
    let large = hall.queue(cores(2));
    assert_eq!(hall.behind(cores(1).on("a")), large);
    hall.grant(cores(1).on("b"));
    hall.end(old);
    hall.wait(30);
    assert_eq!(hall.behind(cores(1).on("b")), large);
}

#[test]
fn a_large_request_starts_behind_many_that_wait_for_ever() {
    for stream in streams().filter(|stream| stream.policy != QueuePolicy::Fifo) {
        let mut hall = stream.hall([gpu_node(1, None), node("b", 4)].map(|it| having(Cpu, 4000, it)));
        hall.grant(cards(1).needing(Cpu, 4000));
        (0..40).for_each(|_| _ = hall.queue(cards(1)));
        stream.lets_start(&mut hall, "", cores(4));
    }
}

#[test]
fn a_large_request_starts_on_the_nodes_of_a_first_that_waits_for_ever() {
    for stream in streams().filter(|stream| stream.policy != QueuePolicy::Fifo && stream.is_timed) {
        let mut hall = stream.hall([node("a", 4), node("b", 4)]);
        hall.grant(cores(4).on("a"));
        hall.queue(gang_of(2, cores(4)));
        stream.lets_start(&mut hall, "", cores(4).lasting(HOUR));
    }
}

#[test]
fn a_large_request_starts_though_its_tenant_always_has_the_greater_share() {
    for stream in streams() {
        let mut hall = stream.hall([node("a", 4), node("b", 32)]);
        hall.grant(cores(32).of("rich"));
        stream.lets_start(&mut hall, "poor", cores(4).of("rich"));
    }
}
