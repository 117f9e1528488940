//! The clock under turns that each take longer than a pause, on a runtime that they block entirely.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allotment_engine::{Engine, Follower, Permit, Session, SystemClocks};
use allotment_journal::{Error, SqliteJournal};
use allotment_ledger::{
    Change, Decision, Event, Ledger, NodeChange, NodeReport, RequestKey, Settings, View, Wait,
};
use allotment_resources::{Count, Name, Need, NodeCapacity, ResourceRequest, Terms};
use tokio::time::sleep;

/// Longer than any gap that counts as no pause, so that a loaded machine cannot use it up.
const PERIOD: Duration = Duration::from_millis(700);
const LONG_TURN: Duration = Duration::from_millis(900);
const OFTEN: Duration = Duration::from_millis(10);

struct NoSilence;

impl Follower for NoSilence {
    fn lead(&self, _: &View) -> Result<(), Error> {
        Ok(())
    }

    fn follow(&self, events: &[Event], _: usize, _: Duration) {
        assert!(events.iter().all(|event| !matches!(event.change, Change::Node(NodeChange::Suspect, _))));
    }
}

async fn decide<T>(engine: &Engine, job: impl FnOnce(&mut Ledger) -> T) -> T {
    engine.decide(Permit::default(), job).await.expect("the node was never suspect").0
}

fn licence(ttl: Option<Duration>, walltime: Option<Duration>) -> ResourceRequest {
    let pools = [(Name::from("licence"), Count(1))].into_iter().collect();
    let terms = Arc::new(Terms { ttl, walltime, ..Terms::default() });
    ResourceRequest { need: Need::NoNode, pools, terms, ..ResourceRequest::default() }
}

#[tokio::test]
async fn long_turns_stop_no_timer_and_cost_no_live_caller_anything() {
    let dir = tempfile::tempdir().unwrap();
    let settings =
        Settings { suspect_after: PERIOD, wait_grace: PERIOD, notice: Duration::ZERO, ..Settings::default() };
    let journal = Box::new(SqliteJournal::open(dir.path()).unwrap());
    let (engine, mut writer) = Engine::new(journal, settings, 1000, Arc::new(SystemClocks)).unwrap();
    let writer = tokio::task::spawn_blocking(move || writer.start(&NoSilence).map(|()| writer));
    let writer = writer.await.unwrap().unwrap();
    let (_closing, _writing) = (engine.close_on_drop(), std::thread::spawn(|| writer.run(&NoSilence)));

    let (session, digest) = (Session::default(), blake3::hash(b""));
    let start = |ledger: &mut Ledger| {
        let capacity = NodeCapacity { name: "a".into(), ..NodeCapacity::default() };
        ledger.report(NodeReport { capacity: capacity.into(), ..NodeReport::default() }).unwrap();
        engine.liveness.accept("a".into(), &session, Name::default(), digest);
        ledger.set_pool(&"licence".into(), Count(3)).unwrap();
        let no_key = RequestKey::default();
        let terms = [(Some(PERIOD), None), (Some(PERIOD), None), (None, Some(PERIOD))];
        let [renewed, ..] =
            terms.map(|(ttl, walltime)| ledger.request(&licence(ttl, walltime), &no_key, false));
        // They want all three, and so wait for as long as the renewed lease lasts.
        let all = ResourceRequest {
            pools: [("licence".into(), Count(3))].into_iter().collect(),
            ..licence(None, None)
        };
        let [attended, _] = [(); 2].map(|()| ledger.request_or_wait(&all, &no_key, Wait::default()));
        match (renewed, attended) {
            (Ok(Decision::Granted(renewed)), Ok(Decision::Waiting(attended, _))) => (renewed.id, attended.id),
            other => panic!("{other:?}"),
        }
    };
    let (renewed, attended) = decide(&engine, start).await;

    let hog = async {
        loop {
            decide(&engine, |_| std::thread::sleep(LONG_TURN)).await;
            tokio::task::yield_now().await;
        }
    };
    let beat = async {
        while engine.liveness.beat("a", &session, digest) {
            sleep(OFTEN).await;
        }
    };
    let (began, mut turns_since_ended) = (Instant::now(), 0);
    let renew = async {
        // It goes on for a while, since it is the later ticks that could wrong it.
        while turns_since_ended < 3 {
            let renew = |ledger: &mut Ledger| {
                ledger.renew(renewed, None);
                assert!(ledger.allocation(renewed).is_some(), "a renewed lease ran out");
                assert!(matches!(ledger.collect(attended), Ok(Decision::Waiting(..))), "a place was lost");
                ledger.view()
            };
            let view = decide(&engine, renew).await;
            turns_since_ended +=
                u32::from((view.allocations().count(), view.waiting_after(0).count()) == (1, 1));
            assert!(began.elapsed() < Duration::from_secs(60), "nothing runs out");
            sleep(OFTEN).await;
        }
    };
    tokio::select! {
        () = renew => {}
        () = beat => panic!("a node that beats was taken to be silent"),
        _ = hog => {}
        never = engine.keep_time() => match never {},
    }
}
