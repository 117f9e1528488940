//! Brings sessions' verdicts to the ledger, and sees the sessions of ended allocations out.
//!
//! Nothing is tried again here. After a failed write, every session is queued anew.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use allotment_engine::{Permit, Unavailable};
use allotment_ledger::{AllocationId, Ledger};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::Profiling;
use super::session::Session;

/// Allocations to a turn at the ledger: about a millisecond's work.
const TURN: usize = 128;
/// For one batch of the queue. A long one gets longer turns, so that no number of pipelines can outrun it.
const MOST_TURNS: usize = 16;
/// Reports that are written at once after endings, which leaves the disk to the journal.
const WRITERS: usize = 4;

enum Case {
    Session(Arc<Session>),
    /// There was no room for its session.
    TurnedAway(AllocationId),
}

#[derive(Default)]
pub(super) struct JudgeQueue {
    cases: Mutex<Vec<Case>>,
    filled: Notify,
}

impl JudgeQueue {
    fn push(&self, case: Case) {
        self.cases.lock().push(case);
        self.filled.notify_one();
    }

    pub fn add(&self, session: &Arc<Session>) {
        if !session.queued.swap(true, Ordering::AcqRel) {
            self.push(Case::Session(session.clone()));
        }
    }

    pub fn turn_away(&self, id: AllocationId) {
        self.push(Case::TurnedAway(id));
    }
}

impl Profiling {
    pub(super) async fn keep_judging(self: &Arc<Self>) -> Infallible {
        let writers = Arc::new(Semaphore::new(WRITERS));
        loop {
            self.judge_queue.filled.notified().await;
            let (cases, mut ended) = (std::mem::take(&mut *self.judge_queue.cases.lock()), Vec::new());
            for case in &cases {
                if let Case::Session(session) = case {
                    session.queued.store(false, Ordering::Release);
                    if session.state().settle() {
                        ended.push(session.clone());
                    }
                    tokio::task::coop::consume_budget().await;
                }
            }
            if self.record(&cases).await.is_ok() {
                ended.into_iter().for_each(|session| self.see_out(session, &writers));
            }
        }
    }

    async fn record(&self, cases: &[Case]) -> Result<(), Unavailable> {
        let mut tickets = Vec::new();
        for some in cases.chunks(TURN.max(cases.len().div_ceil(MOST_TURNS))) {
            let record = |ledger: &mut Ledger| {
                for case in some {
                    match case {
                        Case::Session(session) => session.state().record(ledger),
                        Case::TurnedAway(id) => self.stop_rules(ledger, *id),
                    }
                }
            };
            tickets.push(self.engine.decide(Permit::default(), record).await?.1);
        }
        for ticket in tickets {
            ticket.durable().await?;
        }
        Ok(())
    }

    fn stop_rules(&self, ledger: &mut Ledger, id: AllocationId) {
        let Ok(allocation) = ledger.profiled(id).map(|(allocation, _)| allocation.clone()) else { return };
        let most = self.settings().max_profiled;
        let why = format!("The broker was at its limit of {most} profiled allocation(s).");
        for (at, rule) in allocation.details.rules.iter().enumerate() {
            ledger.judge(
                id.number,
                at,
                rule.verdict.stopped(&why, "Ask the operator to raise `max_profiled`."),
            );
        }
    }

    fn see_out(self: &Arc<Self>, session: Arc<Session>, writers: &Arc<Semaphore>) {
        if session.stored.initialized() || !self.has_files(&session) {
            return self.retire(&session);
        }
        let (profiling, writers) = (self.clone(), writers.clone());
        tokio::spawn(async move {
            let _turn = writers.acquire().await;
            profiling.store(&session).await;
            profiling.retire(&session);
        });
    }
}
