//! What is known of one machine, and what to do next with it. It does no I/O and reads no clock.

use std::time::{Duration, Instant};

use allotment_client::pb::{self, NodeState};
use allotment_resources::text::format_duration;

use crate::config::Times;

/// By it, a restarted autoscaler knows the nodes that it was about to stop.
pub(crate) const DRAIN_REASON: &str = "idle, and being stopped by the autoscaler";

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Phase {
    /// Its `start` or its `stop` is running.
    InCommand {
        is_start: bool,
    },
    Up,
    /// It is to be stopped then, after a command that has failed.
    StopAt(Instant),
    Stopped(Instant),
}

#[derive(Debug, Clone)]
pub(crate) struct Machine {
    pub phase: Phase,
    /// When it was asked for or found.
    pub since: Instant,
    /// Its record's id.
    pub record: Option<String>,
    pub has_joined: bool,
    pub was_listed: bool,
    pub idle_since: Option<Instant>,
}

/// What the broker and the cloud say of a machine.
#[derive(Clone, Copy)]
pub(crate) struct Observation<'a> {
    pub node: Option<&'a pb::Node>,
    /// Whether the last good listing has it, and when that began.
    pub listed: Option<(bool, Instant)>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Action {
    Wait,
    /// With why. If it is a failure, the group backs off.
    Stop {
        why: String,
        is_failure: bool,
    },
    /// It may be drained, unless something needs it.
    Idle,
    /// Work came just before its drain.
    Undrain,
    Forget,
}

impl Machine {
    pub fn new(phase: Phase, since: Instant, record: Option<String>) -> Self {
        Self { phase, since, record, has_joined: false, was_listed: false, idle_since: None }
    }

    /// Whether it serves, or is expected to.
    pub fn is_wanted(&self) -> bool {
        matches!(self.phase, Phase::Up | Phase::InCommand { is_start: true })
    }

    pub fn next(&mut self, Observation { node, listed }: Observation, times: Times, now: Instant) -> Action {
        let is_listed = listed.is_some_and(|(is_listed, _)| is_listed);
        let is_unlisted_since =
            |time: Instant| listed.is_some_and(|(is_listed, began)| !is_listed && began > time);
        let (state, is_busy) = (node.map(pb::Node::state), node.is_some_and(|node| node.allocations > 0));
        self.has_joined |= node.is_some();
        self.was_listed |= is_listed;
        self.idle_since =
            (state == Some(NodeState::Ready) && !is_busy).then(|| self.idle_since.unwrap_or(now));
        let stop = |why: &str, is_failure| Action::Stop { why: why.to_owned(), is_failure };
        let within = |words: &str, time: Duration| format!("{words} within {}", format_duration(time));
        let is_leaving = node.is_some_and(|node| node.drain_reason == DRAIN_REASON);
        let age = now.saturating_duration_since(self.since);

        match (&self.phase, state) {
            (Phase::InCommand { .. }, _) => Action::Wait,
            // Its `start` has failed, yet it works.
            (Phase::StopAt(_), Some(NodeState::Ready)) if !is_leaving => {
                self.phase = Phase::Up;
                Action::Wait
            }
            (&Phase::StopAt(time), _) if time <= now && !is_busy => {
                stop("its last command has failed", false)
            }
            (Phase::StopAt(_), _) => Action::Wait,
            // Once it is known to be off, whatever ran there has ended.
            (&Phase::Stopped(time), None | Some(NodeState::Suspect | NodeState::Lost))
                if is_unlisted_since(time) =>
            {
                if is_busy && state != Some(NodeState::Lost) {
                    Action::Wait
                } else {
                    Action::Forget
                }
            }
            (&Phase::Stopped(time), _) if now > time + times.boot_timeout && !is_busy => {
                stop(&within("it has not gone", times.boot_timeout), false)
            }
            (Phase::Stopped(_), _) => Action::Wait,

            (Phase::Up, Some(_)) if is_leaving => {
                if is_busy {
                    Action::Undrain
                } else {
                    stop("it is drained and empty", false)
                }
            }
            (Phase::Up, Some(NodeState::Ready)) => {
                if self.idle_since.is_some_and(|since| now >= since + times.idle_after) {
                    Action::Idle
                } else {
                    Action::Wait
                }
            }
            (Phase::Up, Some(NodeState::Lost)) if !is_busy || is_unlisted_since(self.since) => {
                stop("its node is lost", false)
            }
            (Phase::Up, Some(_)) => Action::Wait,
            (Phase::Up, None) if self.has_joined => stop("its node has left", false),
            (Phase::Up, None) if age >= times.boot_timeout => {
                stop(&within("it has not joined", times.boot_timeout), true)
            }
            // An autoscaler that was killed before it ran `start` leaves such a record.
            (Phase::Up, None) if is_unlisted_since(self.since + 2 * times.command_timeout) => {
                stop("`list` does not print it", true)
            }
            (Phase::Up, None) if self.was_listed && is_unlisted_since(self.since) => {
                stop("it went away while it booted", true)
            }
            (Phase::Up, None) => Action::Wait,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(state: NodeState, allocations: i64) -> pb::Node {
        let mut node = pb::Node::default();
        (node.state, node.allocations) = (state.into(), allocations);
        node
    }

    /// The step at each of these minutes.
    fn steps(
        phase: fn(Instant) -> Phase,
        observations: &[(u64, Option<pb::Node>, Option<bool>)],
    ) -> Vec<String> {
        let start = Instant::now();
        let mut machine = Machine::new(phase(start), start, None);
        let step = |(minute, node, listed): &(u64, Option<pb::Node>, Option<bool>)| {
            let now = start + Duration::from_mins(*minute);
            match machine.next(
                Observation { node: node.as_ref(), listed: listed.map(|it| (it, now)) },
                Times::default(),
                now,
            ) {
                Action::Stop { why, .. } => why,
                other => format!("{other:?}"),
            }
        };
        observations.iter().map(step).collect()
    }

    #[test]
    fn work_starts_the_idle_time_again() {
        let ready = |minute, allocations| (minute, Some(node(NodeState::Ready, allocations)), Some(true));
        let observations = [ready(1, 0), ready(5, 1), ready(6, 0), ready(10, 0), ready(11, 0)];
        assert_eq!(steps(|_| Phase::Up, &observations), ["Wait", "Wait", "Wait", "Wait", "Idle"]);
    }

    #[test]
    fn a_silent_node_that_has_work_is_stopped_only_when_it_is_lost_and_unlisted() {
        let busy = |state, listed| (60, Some(node(state, 1)), listed);
        let observations = [
            busy(NodeState::Ready, Some(false)),
            busy(NodeState::Suspect, Some(false)),
            busy(NodeState::Lost, Some(true)),
            busy(NodeState::Lost, None),
            busy(NodeState::Lost, Some(false)),
        ];
        assert_eq!(steps(|_| Phase::Up, &observations), ["Wait", "Wait", "Wait", "Wait", "its node is lost"]);
    }

    #[test]
    fn a_stopped_machine_counts_until_it_is_unlisted_and_silent() {
        let observations = [
            (1, None, Some(true)),
            (2, None, None),
            (3, Some(node(NodeState::Ready, 0)), Some(false)),
            (4, None, Some(false)),
        ];
        assert_eq!(steps(Phase::Stopped, &observations), ["Wait", "Wait", "Wait", "Forget"]);
    }

    #[test]
    fn a_stop_that_has_failed_is_tried_again_only_at_its_time() {
        let mut drained = node(NodeState::Ready, 0);
        drained.drain_reason = DRAIN_REASON.into();
        let observations = [0, 1, 2].map(|minute| (minute, Some(drained.clone()), Some(true)));
        let later = |start| Phase::StopAt(start + Duration::from_mins(2));
        assert_eq!(steps(later, &observations), ["Wait", "Wait", "its last command has failed"]);
    }

    #[test]
    fn a_record_of_a_machine_that_was_never_started_is_given_up() {
        let observations = [(3, None, Some(false)), (5, None, None), (5, None, Some(false))];
        assert_eq!(steps(|_| Phase::Up, &observations), ["Wait", "Wait", "`list` does not print it"]);
    }
}
