//! Replays seeds on ledgers in this process.

use std::thread;

use allotment_ledger::{Decision, Ledger, Policy, RequestKey, Settings};

use super::{Arrivals, Load, LoadError, Outcome, Trace};

/// Replays the seeds from 1 to `seeds`, and calls `progress` for each pod. Each seed has a ledger of
/// its own, so the outcomes do not depend on how many cores share the work.
pub fn replay_seeds(
    trace: &Trace,
    load: Load,
    seeds: u64,
    policy: Policy,
    progress: impl Fn() + Sync,
) -> Result<Vec<Outcome>, LoadError> {
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let one = &|seed| Arrivals::new(trace, load, seed).map(|arrivals| replay(&arrivals, policy, &progress));
    let mut outcomes = thread::scope(|scope| {
        let share =
            |first| scope.spawn(move || (first..=seeds).step_by(threads).map(one).collect::<Vec<_>>());
        let workers: Vec<_> = (1..=seeds.min(threads as u64)).map(share).collect();
        let shares = workers.into_iter().map(|worker| worker.join().expect("a replay does not panic"));
        shares.flatten().collect::<Result<Vec<_>, _>>()
    })?;
    outcomes.sort_by_key(|outcome| outcome.seed);
    Ok(outcomes)
}

fn replay(arrivals: &Arrivals, policy: Policy, progress: impl Fn()) -> Outcome {
    let mut ledger =
        Ledger::new(arrivals.seed, Settings { policy, max_allocations: u64::MAX, ..Settings::default() });
    for report in &arrivals.trace.reports {
        ledger.report(report.clone()).expect("a trace's nodes are distinct, and within the ledger's limits");
    }
    let mut outcome = Outcome::before(arrivals);
    for pod in &arrivals.pods {
        let decision = ledger
            .request(&pod.request, &RequestKey::default(), false)
            .expect("only a key or a limit fails a request");
        if let Decision::Granted(allocation) = decision {
            outcome.place(allocation.placements.iter().map(|placement| placement.gpu_millis().0).sum());
        }
        // Nothing stores them.
        ledger.take_events();
        progress();
    }
    outcome
}
