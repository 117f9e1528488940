//! Keeps a job from a node that fails its every task at once, as one with a missing mount does. Such a node is always
//! free, and would swallow a whole array.
//!
//! A bad command fails in the same way, and so does a run of bad inputs. So the job only avoids the node, and only while
//! its tasks fare better elsewhere. The node is drained for all, for a while, if tasks could not even start there.

use std::collections::BTreeMap;
use std::time::Duration;

use allotment_ledger::{Ending, JobSpec, JobState, Ledger, Time};
use allotment_resources::{NAME_LABEL, Name, ResourceRequest, Selector};

use crate::Dispatcher;

const IN_A_ROW: u32 = 5;
const AT_ONCE: Duration = Duration::from_secs(2);
/// Of the avoiding and of the drain. Any user can bring that about, so it ends by itself.
const A_WHILE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Streaks {
    by_node: BTreeMap<Name, Streak>,
    /// A job drains one node at most, since the fault may be its own: a directory that only one machine has.
    has_drained: bool,
}

#[derive(Default)]
struct Streak {
    failures: u32,
    /// Why the last could not start, if none could.
    refusal: Option<String>,
    avoided_until: Time,
}

impl Dispatcher {
    pub(crate) fn watch_for_black_hole(
        &mut self,
        ledger: &mut Ledger,
        spec: &JobSpec,
        node: &Name,
        ending: &Ending,
    ) {
        let id = spec.request.job;
        let Some((job, active)) = ledger.jobs().get(id).zip(self.active.get_mut(&id)) else { return };
        let is_sudden = matches!(ending.state, JobState::Failed | JobState::NodeFailed)
            && u128::from(ending.took_ms) < AT_ONCE.as_millis();
        if !is_sudden && active.streaks.is_none() {
            return;
        }
        let (streaks, now) = (active.streaks.get_or_insert_default(), ledger.now());
        let mut is_narrowed = false;
        if is_sudden {
            let streak = streaks.by_node.entry(node.clone()).or_default();
            let never_ran = ending.exit_code.is_none() && ending.signal == 0;
            let has_streak = streak.failures == 0 || streak.refusal.is_some();
            streak.refusal = ending.reason.as_deref().filter(|_| never_ran && has_streak).cloned();
            streak.failures += 1;
            let host = |number: &u64| ledger.jobs().attempt(*number).map(|live| &live.hosts[0].node);
            if streak.failures >= IN_A_ROW && streak.avoided_until <= now {
                is_narrowed = active.live.iter().filter_map(host).any(|other| other != node);
                streak.avoided_until = if is_narrowed { now + A_WHILE } else { now };
            }
        } else {
            streaks.by_node.remove(node);
        }
        let is_proven =
            |(_, streak): &(&Name, &Streak)| streak.avoided_until > now && streak.refusal.is_some();
        let culprit = streaks.by_node.iter().find(is_proven);
        if let Some((node, Streak { refusal: Some(why), .. })) = culprit
            && job.count(JobState::Succeeded) > 0
            && !streaks.has_drained
        {
            // Others see this, and after a quote or a colon the keeper's words may be the job's.
            let what = why.split(['"', ':']).next().unwrap_or_default().trim();
            let reason = format!("tasks of job {id} run elsewhere, and fail to start here: {what}");
            _ = ledger.schedule_drain(node, &reason.into(), None, Some(A_WHILE));
            streaks.has_drained = true;
        }
        if is_narrowed {
            self.withdraw(ledger, id, 0);
        }
    }

    /// A request that leaves out the nodes that the job avoids, if there are any and the others could serve it.
    pub(crate) fn away_from_black_holes(
        &self,
        ledger: &mut Ledger,
        spec: &JobSpec,
    ) -> Option<ResourceRequest> {
        let streaks = self.active.get(&spec.request.job)?.streaks.as_ref()?;
        let avoided = streaks.by_node.iter().filter(|(_, streak)| streak.avoided_until > ledger.now());
        let avoided: std::sync::Arc<[Name]> = avoided.map(|(node, _)| node.clone()).collect();
        let others =
            (!avoided.is_empty()).then(|| Selector::Not(Selector::In(NAME_LABEL.into(), avoided).into()))?;
        let narrowed =
            ResourceRequest { need: spec.request.need.only_where(&others), ..spec.request.clone() };
        ledger.could_serve(&narrowed).then_some(narrowed)
    }
}
