//! The bench does real cycles, and leaves another's broker as it found it.

use std::time::Duration;

use allotment_ledger::Policy;
use allotment_sim::LiveError;
use allotment_sim::bench::queue::{Service, Waiting};
use allotment_sim::bench::{Mode, Options, Phase, Target, run};
use tokio_util::sync::CancellationToken;

use crate::TestBroker;

fn options(nodes: usize, mode: Mode, concurrency: usize) -> Options {
    Options {
        nodes,
        mode,
        concurrency,
        duration: Duration::from_millis(300),
        rate: None,
        waiting: None,
        unlike: false,
    }
}

#[tokio::test]
async fn every_mode_balances_and_can_follow_another_on_one_broker() {
    let broker = TestBroker::start(Policy::default()).await;
    for options in [
        options(70, Mode::Stream, 4096),
        options(1, Mode::Stream, 1),
        options(1, Mode::Unary, 1),
        options(30, Mode::Unary, 150),
        Options { unlike: true, ..options(30, Mode::Stream, 64) },
        Options { rate: Some(100), ..options(30, Mode::Stream, 4096) },
    ] {
        let before = broker.status().await.seq;
        let report =
            run(&options, Target::Other(&broker.brokers), &CancellationToken::new(), |_| ()).await.unwrap();
        let after = broker.status().await;
        assert_eq!((after.nodes, after.allocations), (0, 0), "{options:?}");
        let grants = report.cycles + report.live_allocations as u64;
        assert!(report.live_allocations > 0 && after.seq - before >= 2 * grants, "{options:?}: {report:?}");
        assert!(options.nodes == 1 || (60.0..80.0).contains(&report.cpu_fill_percent), "{report:?}");
        assert!(options.rate.is_none() || report.cycles <= 31, "{report:?}");
    }
}

#[tokio::test]
async fn a_queue_keeps_its_length_and_is_gone_afterwards() {
    for (nodes, service) in [(10, Service::Served), (1, Service::Served), (10, Service::Blocked)] {
        let broker = TestBroker::start(Policy::default()).await;
        let options =
            Options { waiting: Some(Waiting { count: 200, service }), ..options(nodes, Mode::Stream, 64) };
        let report =
            run(&options, Target::Other(&broker.brokers), &CancellationToken::new(), |_| ()).await.unwrap();
        let (queue, after) = (report.queue.unwrap(), broker.status().await);
        assert_eq!((after.nodes, after.allocations, after.waiting), (0, 0, 0), "{options:?}");
        assert!(report.cycles > 0 && (150.0..250.0).contains(&queue.mean_waiting), "{report:?}");
        assert_eq!(queue.started > 0, service == Service::Served, "{report:?}");
    }
}

#[tokio::test]
async fn an_interrupted_run_removes_its_nodes_and_grants() {
    let (broker, interrupt) = (TestBroker::start(Policy::default()).await, CancellationToken::new());
    let options = Options { duration: Duration::from_secs(60), ..options(20, Mode::Stream, 64) };
    let on_phase = |phase| {
        if phase == Phase::Measuring {
            interrupt.cancel();
        }
    };
    let result = run(&options, Target::Other(&broker.brokers), &interrupt, on_phase).await;
    assert!(matches!(result, Err(LiveError::Interrupted)), "{result:?}");
    let status = broker.status().await;
    assert_eq!((status.nodes, status.allocations), (0, 0));
}
