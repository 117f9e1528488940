//! The release of an allocation that has rules, which makes its verdicts final first.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use allotment_api::{Failure, pb};
use allotment_engine::Unavailable;
use allotment_ledger::Ledger;
use allotment_resources::text::format_duration;
use allotment_resources::{Name, RuleStatus};
use tokio::time::timeout_at;

use super::Profiling;
use super::session::Session;
use crate::access::Caller;
use crate::release::Release;

/// For the last word of custom evaluators. It is half of the time after which a client gives up.
const LAST_WORD: Duration = Duration::from_secs(15);

type Outcome = Result<Result<pb::ReleaseResponse, Failure>, Unavailable>;

impl Profiling {
    /// Whether [`release`](Self::release) may have to wait, for rules or for joined commands.
    pub fn may_delay(&self, release: Release) -> bool {
        self.joiners.any_in(release.id) || self.sessions.get(release.id).is_some()
    }

    pub async fn release(self: &Arc<Self>, caller: &Caller, release: Release) -> Outcome {
        let is_joined = release.heeds_joiners() && self.joiners.stay_in(release.id).await;
        // Work that is only told to stop is still being judged.
        let ends = |session: &Arc<Session>| {
            !is_joined && (release.reason.is_some() || !session.state().allocation.supervised)
        };
        match self.sessions.get(release.id).filter(ends) {
            None => self.engine.call(|ledger| self.decide(ledger, caller, release)).await,
            // Boxed, so that other releases do not carry its state.
            Some(session) => Box::pin(self.release_judged(caller.clone(), session, release)).await,
        }
    }

    async fn release_judged(
        self: &Arc<Self>,
        caller: Caller,
        session: Arc<Session>,
        release: Release,
    ) -> Outcome {
        if let Err(failure) = caller.may_change(&session.state().allocation) {
            return Ok(Err(failure));
        }
        if session.releasing.swap(true, Ordering::AcqRel) {
            return self.conclude(&caller, &session, release).await;
        }
        // It goes on if the caller gives up, or the allocation would be left live with its rules ended.
        let profiling = self.clone();
        let releasing = tokio::spawn(async move {
            let outcome = profiling.conclude(&caller, &session, release).await;
            session.releasing.store(false, Ordering::Release);
            outcome
        });
        releasing.await.map_err(|_| Unavailable::Stopping)?
    }

    /// Each step is safe to repeat, and to take in several calls at once.
    async fn conclude(&self, caller: &Caller, session: &Session, release: Release) -> Outcome {
        let (closed, evaluated, allocation) = {
            let mut state = session.state();
            (state.close(), state.evaluated.clone(), state.allocation.clone())
        };
        if !evaluated.is_cancelled() {
            self.companions.wake_evaluators(&allocation);
            self.engine.call(|ledger| session.state().record(ledger)).await?;
            if timeout_at((closed + LAST_WORD).into(), evaluated.cancelled()).await.is_err() {
                let limit = format_duration(LAST_WORD);
                let silent = |node: &Name| format!("The evaluator on {node} did not answer within {limit}.");
                session.state().dismiss_evaluators(
                    RuleStatus::Error,
                    silent,
                    "See the log of that node's agent.",
                );
            }
        }
        self.engine.call(|ledger| session.state().record(ledger)).await?;
        self.store(session).await;
        let outcome = self.engine.call(|ledger| self.decide(ledger, caller, release)).await?;
        // So that the caller's next grant finds its room.
        self.retire(session);
        Ok(outcome)
    }

    fn decide(
        &self,
        ledger: &mut Ledger,
        caller: &Caller,
        release: Release,
    ) -> Result<pb::ReleaseResponse, Failure> {
        ledger.act_for(&caller.name);
        release.decide(ledger, caller, &self.joiners)
    }
}
