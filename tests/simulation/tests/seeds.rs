//! `ALLOT_SEEDS=FIRST-LAST` or `ALLOT_SEEDS=N` chooses the seeds. `tests/simulate` sets it.

use std::sync::Mutex;

use allotment_simulation::{Coverage, simulate};

const QUICK: &str = "1-24";
/// Any longer run meets each of these.
const MET: &str = "a crash, a pause, a failover, a snapshot, a clock jumping, a sync failed, a write lost, a write torn, \
    a call repeated, a reply lost, a call to etcd late, an answer of etcd lost, etcd cut off one way, \
    etcd without a quorum, a watcher told that events are gone, granted gang, granted fraction, granted waited, \
    granted borrowed, preempted, Resized, NodeSuspect, NodeLost, ended Released, ended LeaseExpired, \
    ended WalltimeOver, ended Forced, ended NotCollected, dequeued Cancelled, dequeued TimedOut, dequeued Abandoned, \
    answered again, answered never, answered not now, answered already ended, answered limit reached, \
    answered with a listing, answered with usage, answered with a user's limit, \
    Booked, BookingStarted, BookingMoved, BookingWarned, a booking started undisturbed, booking ended Over, \
    booking ended Cancelled, booking ended Unused, drain BookingStarted, drain BookingWarned, drain ended Over, \
    drain ended Cancelled, granted out of a booking, preempted for a booking, answered not booked, \
    dequeued BookingEnded, answered booked again, answered name taken, answered booked for another, \
    answered with a booking in the way, \
    JobHeld, JobResumed, JobClosed, JobRetried, JobForgotten, TaskChanged, attempt Succeeded, attempt Failed, \
    attempt Cancelled, attempt TimedOut, attempt Preempted, attempt NodeFailed, attempt given up, a task tried again, \
    a task requeued, started after Success, started after Any, started after Failure, started after Each, \
    started on several nodes, started up to a cap, answered key in use, answered with tasks, jobs replayed, \
    a stream broken, a node cut off, an agent restarted, a node rebooted, a node that starts nothing";

#[test]
fn no_seed_breaks_a_promise() {
    let range = std::env::var("ALLOT_SEEDS").unwrap_or(QUICK.to_owned());
    let (first, last) = range.split_once('-').unwrap_or((&range, &range));
    let [first, last] =
        [first, last].map(|it| it.trim().parse::<u64>().expect("ALLOT_SEEDS is N or FIRST-LAST"));
    let (seeds, coverage, failures) =
        (Mutex::new(first..=last), Mutex::new(Coverage::new()), Mutex::new(Vec::new()));
    let next = || seeds.lock().unwrap().next().filter(|_| failures.lock().unwrap().is_empty());
    let work = || {
        while let Some(seed) = next() {
            match std::panic::catch_unwind(|| simulate(seed).1.map_err(|violation| violation.to_string())) {
                Ok(Ok(met)) => met
                    .into_iter()
                    .for_each(|(name, n)| *coverage.lock().unwrap().entry(name).or_default() += n),
                Ok(Err(violation)) => failures.lock().unwrap().push((seed, violation)),
                Err(_) => failures.lock().unwrap().push((seed, "a panic, whose message is above".to_owned())),
            }
        }
    };
    let threads = std::thread::available_parallelism().unwrap().get();
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    if let Some((seed, what)) = failures.into_inner().unwrap().into_iter().min() {
        panic!("seed {seed}: {what}\n`tests/simulate {seed}` runs it again");
    }
    let coverage = coverage.into_inner().unwrap();
    println!("{} seeds kept every promise, through {coverage:#?}", last + 1 - first);
    let missed: Vec<_> = MET.split(", ").filter(|name| !coverage.contains_key(*name)).collect();
    assert!(missed.is_empty() || (range != QUICK && last - first < 100), "no seed met {missed:?}");
}

#[test]
fn a_seed_gives_the_same_history_each_time() {
    for seed in [2, 3] {
        let [first, again, other] = [seed, seed, seed + 3].map(|seed| format!("{:?}", simulate(seed)));
        assert!(first == again && first != other, "seed {seed}");
    }
}
