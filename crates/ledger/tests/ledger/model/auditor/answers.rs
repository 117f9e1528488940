//! The answer and the effect that each command other than a request or a resize must have.

use std::time::Duration;

use allotment_ledger::*;
use allotment_resources::Name;

use super::{Answer, Auditor, Command, clocks::ms, is_working};

impl Auditor {
    /// Judges by the books as they were before the command.
    pub(super) fn check_answer(&self, command: &Command, answer: &Answer) {
        let unknown_node = |name: &Name| Answer::Failed(Error::UnknownNode(name.clone()));
        let expected = match command {
            Command::Release(id) if self.live(*id).is_some_and(|live| is_working(live)) => {
                Answer::Released(Released::Stopping)
            }
            Command::Release(id) => self.ending(*id).map_or_else(Answer::Failed, Answer::Released),
            Command::Revoke { id, force } => match self.live(*id) {
                Some(live) if !force => {
                    let revoked = live.details.revoked.clone().or(Some("maintenance".into()));
                    Answer::Revocation(Revocation::Revoked(
                        live.with(|details| details.revoked = revoked).into(),
                    ))
                }
                _ => self.ending(*id).map(Revocation::Ended).map_or_else(Answer::Failed, Answer::Revocation),
            },
            Command::Renew(id, ttl) => Answer::Renewal(self.renewal(*id, *ttl)),
            Command::Report(report) => self.refusal(report).map_or(Answer::Done, Answer::Refused),
            Command::Drain(name) | Command::Undrain(name) if !self.nodes.contains_key(name) => {
                unknown_node(name)
            }
            Command::RemoveNode { name, force } => match self.nodes.get(name).map(|node| node.grants.len()) {
                None => unknown_node(name),
                Some(allocations @ 1..) if !force => {
                    Answer::Failed(Error::NodeInUse { node: name.clone(), allocations })
                }
                Some(ended) => Answer::Removed { ended },
            },
            Command::RemovePool(name) => match (self.pools.get(name), self.pool_granted(name)) {
                (None, _) => Answer::Failed(Error::UnknownPool(name.clone())),
                (_, granted @ 1..) => Answer::Failed(Error::PoolInUse { pool: name.clone(), granted }),
                _ => Answer::Done,
            },
            _ => Answer::Done,
        };
        assert_eq!(*answer, expected);
    }

    fn ending(&self, id: AllocationId) -> Result<Released, Error> {
        match self.live(id) {
            Some(_) => Ok(Released::Now),
            None if id == Self::id(id.number) && id.number > 0 && id.number <= self.last_number => {
                Ok(Released::Already)
            }
            None => Err(Error::UnknownAllocation(id.to_string().into())),
        }
    }

    pub(super) fn renewal(&self, id: AllocationId, asked: Option<Duration>) -> Renewal {
        let Some(live) = self.live(id) else { return Renewal::Unknown };
        let left = live.walltime.map(|walltime| (live.granted_at.0 + ms(walltime)).saturating_sub(self.now));
        match left {
            _ if live.details.revoked.is_some() => Renewal::Revoked,
            Some(0) => Renewal::WalltimeOver,
            _ => Renewal::Renewed {
                ttl: live.ttl.map(|period| asked.unwrap_or(period)),
                walltime_left: left.map(Duration::from_millis),
            },
        }
    }

    fn refusal(&self, report: &NodeReport) -> Option<Refusal> {
        let known = &self.nodes.get(&report.capacity.name)?.record;
        let holder = known.agent.describe(&known.capacity);
        match known.state {
            NodeState::Lost => None,
            _ if report.agent.id != known.agent.id => Some(Refusal::NameTaken { holder }),
            NodeState::Ready if report.agent != known.agent => Some(Refusal::Contested { holder }),
            _ => None,
        }
    }

    /// Judges by the books as the command's events have left them.
    pub(super) fn check_effect(&self, command: &Command, answer: &Answer) {
        let record = |name: &Name| self.nodes.get(name).map(|node| &*node.record);
        let has_effect = match command {
            _ if matches!(answer, Answer::Failed(_) | Answer::Refused(_)) => true,
            Command::Release(id) if *answer == Answer::Released(Released::Stopping) => {
                self.live[&id.number].details.revoked.is_some()
            }
            Command::Release(id) | Command::Revoke { id, force: true } => self.live(*id).is_none(),
            Command::ProcessesEnded { id, node } => !self.is_held_on(*id, node),
            Command::Revoke { id, .. } => self.live(*id).is_none_or(|live| live.details.revoked.is_some()),
            Command::Renew(id, _) => match answer {
                Answer::Renewal(Renewal::Renewed { ttl, .. }) => self.live[&id.number].ttl >= *ttl,
                _ => true,
            },
            Command::Report(report) => record(&report.capacity.name).is_some_and(|node| {
                (&node.capacity, &node.agent, node.ephemeral)
                    == (&report.capacity, &report.agent, report.ephemeral)
                    && (node.state, node.departed) == (NodeState::Ready, false)
            }),
            Command::SetIdle(id, _) => {
                self.live(*id).is_none_or(|live| *live.details.alerts == self.alerts(live))
            }
            Command::Leave(name) => record(name)
                .is_none_or(|node| node.state != NodeState::Ready && node.departed == node.ephemeral),
            Command::Drain(name) => record(name).is_some_and(|node| node.drained.is_some()),
            Command::Undrain(name) => record(name).is_some_and(|node| node.drained.is_none()),
            Command::RemoveNode { name, .. } => record(name).is_none(),
            Command::SetPool(name, capacity) => self.pools.get(name) == Some(capacity),
            Command::RemovePool(name) => !self.pools.contains_key(name),
            Command::Tick => return self.assert_nothing_is_overdue(),
            _ => true,
        };
        assert!(has_effect, "the command was answered {answer:?}, and did not take effect");
    }
}
