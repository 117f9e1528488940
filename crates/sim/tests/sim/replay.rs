//! The replay's protocol, in this process and through a broker.

use allotment_ledger::Policy;
use allotment_sim::LiveError;
use allotment_sim::live::EmptyBroker;
use allotment_sim::openb::{Arrivals, Load, LoadError, replay_live, replay_seeds};

use crate::{NODES, PODS, TestBroker, read};

const POD_HEADER: &str = "name,cpu_milli,memory_mib,num_gpu,gpu_milli\n";

fn load(text: &str) -> Load {
    text.parse().unwrap()
}

#[test]
fn pods_are_repeated_or_dropped_until_the_load_is_reached() {
    for listed in [1, 100] {
        let trace = read(NODES, POD_HEADER.to_owned() + &"p,100,1,1,400\n".repeat(listed)).unwrap();
        let outcome = &replay_seeds(&trace, load("1.3"), 1, Policy::default(), || ()).unwrap()[0];
        // 130% of eight cards is 26 such pods, and each card holds two.
        assert_eq!((outcome.pods_offered, outcome.pods_placed), (26, 16));
        assert_eq!(outcome.gpu_allocation_percent(), 80.0);
    }
}

#[test]
fn seeds_run_from_one_and_each_gives_its_own_repeatable_outcome() {
    let trace = read(NODES, PODS).unwrap();
    let run = |seeds| replay_seeds(&trace, load("1.3"), seeds, Policy::default(), || ()).unwrap();
    let outcomes = run(7);
    assert!(outcomes.iter().map(|outcome| outcome.seed).eq(1..=7));
    assert!(outcomes.iter().any(|outcome| outcome.gpu_millis_granted != outcomes[0].gpu_millis_granted));
    assert_eq!(run(3), outcomes[..3]);
}

#[test]
fn an_absurd_load_is_refused() {
    for text in ["NaN", "inf", "0", "-1", "130", "130%", "1,3", ""] {
        assert_eq!(text.parse::<Load>(), Err(LoadError::OutOfRange), "{text}");
    }
    let trace = read(NODES, POD_HEADER.to_owned() + "p,1,1,1,1\n" + &"p,1,1,0,0\n".repeat(99)).unwrap();
    assert_eq!(Arrivals::new(&trace, load("10"), 1).err(), Some(LoadError::TooManyPods));
}

#[tokio::test]
async fn a_live_broker_gives_the_same_outcome_and_keeps_the_grants() {
    let more_nodes = (0..200).map(|number| format!("n{number},{},65536,4,T4\n", 8000 + 100 * number));
    let trace = read(NODES.to_owned() + &more_nodes.collect::<String>(), PODS).unwrap();
    let arrivals = Arrivals::new(&trace, load("3"), 1).unwrap();
    for &policy in Policy::ALL {
        let broker = TestBroker::start(policy).await;
        let live = EmptyBroker::connect(&broker.brokers).await.unwrap();
        assert_eq!(live.policy, policy.name());
        let outcome = replay_live(live, &arrivals, || ()).await.unwrap();
        assert_eq!(outcome, replay_seeds(&trace, load("3"), 1, policy, || ()).unwrap()[0], "{policy}");

        let status = broker.status().await;
        assert_eq!(status.allocations as u64, outcome.pods_placed);
        assert_eq!(status.granted.unwrap().gpu_millis as u64, outcome.gpu_millis_granted);
        assert!(matches!(EmptyBroker::connect(&broker.brokers).await, Err(LiveError::HasNodes(204))));
    }
}
