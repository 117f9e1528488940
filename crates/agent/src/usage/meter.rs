//! One allocation's passes, gathered into a sample.

use std::time::Duration;

use allotment_api::{int, pb};

use super::cards::Share;
use super::totals::{Counts, ProcessTotals};

/// Rates are means over the passes since the last sample, and amounts are the latest.
#[derive(Debug, Default)]
pub struct Meter {
    pub span: Duration,
    latest: ProcessTotals,
    /// Until it has, its work may be in a virtual machine or in its launcher's own process.
    has_shown_work: bool,
    used: Counts,
    waited: Duration,
    /// In some pass, work may have gone unseen.
    unseen: bool,
    storage_hidden: bool,
    cards: Vec<CardMeter>,
}

#[derive(Debug, Default)]
struct CardMeter {
    id: String,
    busy_sum: u64,
    readings: u64,
    memory_bytes: Option<u64>,
}

impl Meter {
    pub fn has_processes(&self) -> bool {
        self.latest.processes > 0
    }

    pub fn add(&mut self, span: Duration, tally: ProcessTotals, unseen: bool, shares: &[(&str, Share)]) {
        let own = Counts { cpu_ns: tally.own_cpu.as_nanos() as u64, ..Counts::default() };
        self.used = self.used.plus(own).plus(tally.gained);
        self.span += span;
        self.waited += span * u32::from(tally.waits_for_disk);
        self.has_shown_work |= tally.processes > 0 || tally.gained.cpu_ns > 0;
        self.unseen |= unseen || !self.has_shown_work;
        self.storage_hidden |= tally.storage_hidden;
        self.latest = tally;
        for (id, share) in shares {
            let place = self.cards.iter().position(|card| card.id == *id).unwrap_or_else(|| {
                self.cards.push(CardMeter { id: (*id).to_owned(), ..CardMeter::default() });
                self.cards.len() - 1
            });
            let card = &mut self.cards[place];
            card.busy_sum += u64::from(share.busy.unwrap_or(0));
            card.readings += u64::from(share.busy.is_some());
            card.memory_bytes = share.memory_bytes;
        }
    }

    pub fn take(&mut self, unix_ms: i64) -> pb::Sample {
        let next = Self { latest: self.latest, has_shown_work: self.has_shown_work, ..Self::default() };
        let Self { span, latest, used, waited, unseen, storage_hidden, cards, .. } =
            std::mem::replace(self, next);
        let rate = |amount: f64| (amount / span.as_secs_f64()).round() as i64;
        let sees_storage = !unseen && !storage_hidden;
        let gpu = |card: CardMeter| pb::GpuSample {
            id: card.id,
            millis: card.busy_sum.checked_div(card.readings).map(|millis| millis as i32),
            memory_bytes: card.memory_bytes.map(int),
        };
        pb::Sample {
            unix_ms,
            cpu_millis: (!unseen).then(|| rate(used.cpu_ns as f64 / 1e6)),
            memory_bytes: (!unseen).then(|| int(latest.memory_bytes)),
            read_bytes_per_second: sees_storage.then(|| rate(used.read as f64)),
            write_bytes_per_second: sees_storage.then(|| rate(used.written as f64)),
            io_wait_permille: (!unseen).then(|| rate(1000.0 * waited.as_secs_f64()) as i32),
            processes: latest.processes.try_into().ok(),
            scratch_bytes: None,
            gpus: cards.into_iter().map(gpu).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HALF: Duration = Duration::from_millis(500);

    #[test]
    fn rates_are_means_and_amounts_are_the_latest() {
        let gained = Counts { cpu_ns: 250_000_000, read: 4000, written: 10 };
        let busy = ProcessTotals {
            own_cpu: HALF,
            gained,
            processes: 3,
            waits_for_disk: true,
            ..ProcessTotals::default()
        };
        let card = |busy, memory_bytes| [("a", Share { busy, memory_bytes })];
        let mut meter = Meter::default();
        meter.add(HALF, busy, false, &card(Some(800), Some(1)));
        meter.add(
            HALF,
            ProcessTotals { processes: 1, memory_bytes: 7, ..ProcessTotals::default() },
            false,
            &card(None, Some(2)),
        );
        let expected = pb::Sample {
            unix_ms: 9,
            cpu_millis: Some(750),
            memory_bytes: Some(7),
            read_bytes_per_second: Some(4000),
            write_bytes_per_second: Some(10),
            io_wait_permille: Some(500),
            processes: Some(1),
            scratch_bytes: None,
            gpus: vec![pb::GpuSample { id: "a".into(), millis: Some(800), memory_bytes: Some(2) }],
        };
        assert_eq!(meter.take(9), expected);
    }

    #[test]
    fn unseen_work_does_not_pass_for_idle() {
        let (mut meter, unmeasured) =
            (Meter::default(), pb::Sample { processes: Some(0), ..Default::default() });
        meter.add(HALF, ProcessTotals::default(), false, &[]);
        assert_eq!(meter.take(0), unmeasured);
        meter.add(HALF, ProcessTotals { processes: 1, ..ProcessTotals::default() }, true, &[]);
        meter.add(HALF, ProcessTotals::default(), false, &[]);
        assert_eq!(meter.take(0), unmeasured);
        meter.add(HALF, ProcessTotals { storage_hidden: true, ..ProcessTotals::default() }, false, &[]);
        let sample = meter.take(0);
        assert_eq!((sample.cpu_millis, sample.read_bytes_per_second), (Some(0), None));
    }
}
