//! When a suspect on a card becomes an intruder.
//!
//! The list of grants may lag behind a job's start, and a look at a card behind its end. So a suspect must
//! outlast a fresh list, and then be on the card at a later look.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use allotment_api::pb;
use allotment_resources::limits::MAX_INTRUDERS;

/// A list that arrives sooner after the suspect may have left the broker before its grant was made.
const SETTLE: Duration = Duration::from_secs(1);

#[derive(Debug)]
enum Case {
    AwaitsList {
        since: Instant,
    },
    AwaitsLook {
        since: Instant,
    },
    Proven(pb::Intruder),
    /// Its card was granted while it was an intruder, which only its owner's claim can do.
    Claimed,
}

/// Those of one card, by process id.
#[derive(Debug, Default)]
pub struct Cases(BTreeMap<u32, Case>);

impl Cases {
    /// `suspects` come from the look at `looked` and the list that was `heard`, if that is a whole one.
    pub fn review(
        &mut self,
        suspects: &[u32],
        looked: Instant,
        heard: Option<Instant>,
        now: Instant,
        mut identify: impl FnMut(u32) -> pb::Intruder,
    ) {
        self.0.retain(|pid, _| suspects.contains(pid));
        for &pid in suspects {
            let case = self.0.entry(pid).or_insert(Case::AwaitsList { since: now });
            match *case {
                Case::AwaitsList { since } if heard.is_some_and(|heard| heard >= since + SETTLE) => {
                    *case = Case::AwaitsLook { since: now };
                }
                Case::AwaitsLook { since } if looked > since => *case = Case::Proven(identify(pid)),
                _ => {}
            }
        }
    }

    /// Follows whether the card is granted whole, at each change.
    pub fn set_granted(&mut self, is_granted: bool) {
        self.0.retain(|_, case| !matches!(case, Case::Claimed));
        let proven = self.0.values_mut().filter(|case| is_granted && matches!(case, Case::Proven(_)));
        proven.for_each(|case| *case = Case::Claimed);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn await_list(&self) -> bool {
        self.0.values().any(|case| matches!(case, Case::AwaitsList { .. }))
    }

    pub fn intruders(&self) -> Vec<pb::Intruder> {
        let proven = self.0.values().filter_map(|case| match case {
            Case::Proven(intruder) => Some(intruder.clone()),
            _ => None,
        });
        proven.take(MAX_INTRUDERS).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suspect_must_outlast_a_fresh_list_and_a_later_look() {
        let (start, mut cases) = (Instant::now(), Cases::default());
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut named = |suspects: &[u32], looked, heard: Option<u64>, now| {
            let identify = |pid| pb::Intruder { pid, ..Default::default() };
            cases.review(suspects, at(looked), heard.map(at), at(now), identify);
            Vec::from_iter(cases.intruders().iter().map(|intruder| intruder.pid))
        };
        let all = [1, 2, 3, 4, 5, 6];
        for (looked, heard, now) in
            [(1, Some(0), 1), (5, Some(1), 5), (6, None, 6), (7, Some(7), 7), (7, Some(9), 9)]
        {
            assert_eq!(named(&all, looked, heard, now), [0; 0], "at {now}");
        }
        assert_eq!(named(&all[1..], 10, Some(9), 10), [2, 3, 4, 5]);
        assert_eq!(named(&[1, 6], 11, Some(9), 11), [6]);
        assert_eq!(named(&[], 12, Some(9), 12), [0; 0]);
    }
}
