//! When to try a call again, and when to give up. It reads no clock: the caller passes the time spent.

use std::{error::Error as StdError, io, iter, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tonic::{Code, Status};

use crate::{pb::ErrorReason, verify};

/// How long an address may stay silent at first. A healthy broker answers in milliseconds.
pub(crate) const SILENCE: Duration = Duration::from_secs(2);
/// Patience stops doubling here, so that a watcher still finds a broker that comes back.
const LONGEST_SILENCE: Duration = Duration::from_secs(32);
/// Jitter may double each. The first is then about the time that a small broker takes to restart. The longest is
/// short enough that a lease outlives a failover, and long enough to spread a crowd of clients.
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(25))
    .with_max_delay(Duration::from_millis(500))
    .without_max_times()
    .with_jitter();

/// An attempt that got no answer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Miss {
    /// No connection was made, so nothing was sent.
    Refused(String),
    /// The same, for a failed TLS handshake.
    Untrusted(String),
    /// The caller is over its rate, and the call did nothing.
    Busy(String),
    /// The broker does not lead, and the call did nothing.
    Standby(String),
    /// Nothing came back in time.
    Silent,
    /// The connection broke, or the broker cannot serve.
    Broken(String),
}

impl Miss {
    /// `None` if the status is a broker's answer, which another attempt would only repeat.
    pub fn of(status: &Status) -> Option<Self> {
        // Only a status that the transport made has a source.
        let causes = || iter::successors(status.source(), |&cause| cause.source());
        let Some(root) = causes().last() else {
            let miss = match (allotment_proto::error_reason(status), status.code()) {
                (ErrorReason::RateLimited, _) => Self::Busy,
                (ErrorReason::NotLeader, _) => Self::Standby,
                (_, Code::Unavailable | Code::Cancelled) => Self::Broken,
                _ => return None,
            };
            return Some(miss(status.message().to_owned()));
        };
        let timed_out = |cause: &(dyn StdError + 'static)| {
            cause.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::TimedOut)
        };
        Some(if causes().any(timed_out) {
            Self::Silent
        } else if causes().any(|cause| cause.is::<tonic::ConnectError>()) {
            causes()
                .find_map(verify::explain)
                .map_or_else(|| Self::Refused(root.to_string()), Self::Untrusted)
        } else {
            Self::Broken(allotment_proto::broken_because(root))
        })
    }

    pub fn cause(&self) -> &str {
        match self {
            Self::Refused(cause)
            | Self::Untrusted(cause)
            | Self::Busy(cause)
            | Self::Standby(cause)
            | Self::Broken(cause) => cause,
            Self::Silent => "it does not answer",
        }
    }
}

/// How long a call may go on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Limits {
    pub total: Duration,
    /// Applies while every attempt has been refused.
    pub refused: Duration,
}

/// The attempts of one call.
pub(crate) struct Schedule {
    limits: Limits,
    addresses: usize,
    misses: usize,
    patience: Duration,
    pauses: ExponentialBackoff,
    silence_this_round: bool,
    only_refused: bool,
    may_have_arrived: bool,
}

impl Schedule {
    pub fn new(limits: Limits, addresses: usize) -> Self {
        Self {
            limits,
            addresses,
            misses: 0,
            patience: SILENCE,
            pauses: PAUSES.build(),
            silence_this_round: false,
            only_refused: true,
            may_have_arrived: false,
        }
    }

    /// How long the next attempt may take.
    pub fn patience(&self, spent: Duration) -> Duration {
        self.patience.min(self.limits.total.saturating_sub(spent))
    }

    /// The pause before the next attempt, or `None` to give up.
    pub fn after(&mut self, miss: &Miss, spent: Duration) -> Option<Duration> {
        self.misses += 1;
        self.silence_this_round |= *miss == Miss::Silent;
        self.only_refused &= matches!(miss, Miss::Refused(_) | Miss::Untrusted(_));
        self.may_have_arrived |= matches!(miss, Miss::Silent | Miss::Broken(_));
        let mut pause = Duration::ZERO;
        if self.misses.is_multiple_of(self.addresses) {
            pause = self.pauses.next()?;
            if std::mem::take(&mut self.silence_this_round) {
                self.patience = (self.patience * 2).min(LONGEST_SILENCE);
            }
            if self.only_refused && spent + pause >= self.limits.refused {
                return None;
            }
        }
        (spent + pause < self.limits.total).then_some(pause)
    }

    pub fn may_have_arrived(&self) -> bool {
        self.may_have_arrived
    }
}

/// The pause before a broken stream is opened again.
pub(crate) fn reopen_pause() -> Duration {
    PAUSES.build().next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { total: Duration::from_secs(30), refused: Duration::from_secs(1) };

    /// Fails every attempt, and gives the patience of each and the time spent in all.
    fn exhaust(addresses: usize, miss: impl Fn(usize) -> Miss) -> (Vec<u64>, Duration) {
        let mut schedule = Schedule::new(LIMITS, addresses);
        let (mut patiences, mut spent) = (Vec::new(), Duration::ZERO);
        loop {
            let (patience, miss) = (schedule.patience(spent), miss(patiences.len()));
            patiences.push(patience.as_secs());
            if miss == Miss::Silent {
                spent += patience;
            }
            match schedule.after(&miss, spent) {
                Some(pause) => spent += pause,
                None => return (patiences, spent),
            }
        }
    }

    #[test]
    fn each_silent_round_doubles_the_patience_until_the_limit() {
        let (patiences, spent) = exhaust(2, |_| Miss::Silent);
        assert_eq!(patiences, [2, 2, 4, 4, 8, 8, 1]);
        assert_eq!(spent, LIMITS.total);
    }

    #[test]
    fn refusals_alone_end_early_after_whole_rounds() {
        let (patiences, spent) = exhaust(3, |_| Miss::Refused(String::new()));
        assert!(patiences.len() > 3 && patiences.len().is_multiple_of(3));
        assert!(spent < LIMITS.refused);
    }

    #[test]
    fn a_call_that_may_have_arrived_outlasts_refusals() {
        let miss = |attempt| if attempt == 0 { Miss::Broken } else { Miss::Refused }(String::new());
        let (_, spent) = exhaust(1, miss);
        assert!(spent >= LIMITS.total - Duration::from_secs(1) && spent < LIMITS.total);
    }

    #[test]
    fn only_answers_are_final() {
        assert_eq!(Miss::of(&Status::invalid_argument("bad")), None);
        assert_eq!(Miss::of(&Status::unavailable("full")), Some(Miss::Broken("full".to_owned())));
        let connect = |kind: io::ErrorKind| {
            Miss::of(&Status::from_error(tonic::ConnectError(io::Error::from(kind).into()).into()))
        };
        assert!(matches!(connect(io::ErrorKind::ConnectionRefused), Some(Miss::Refused(_))));
        assert_eq!(connect(io::ErrorKind::TimedOut), Some(Miss::Silent));
    }
}
