//! Profiles as the broker drives them: placements and samples in, verdicts and reports out.

mod configuration;
mod gangs;
mod gpu_rules;
mod grant_rules;
mod reports;

use std::time::Duration;

use allotment_profiler::{Profile, Report, Subject, parse_rule};
use allotment_resources::{
    Amount, Amounts, Bytes, GpuAllocated, GpuMillis, GpuSample, Millicores, ResourceAllocated, RuleStatus,
    Sample, Verdict,
};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const PERIOD: Duration = Duration::from_millis(500);

/// One process on the node `a`, with so many thousandths of each of some 100 GiB cards.
fn grant(cpu: u64, memory: u64, cards: &[u64]) -> ResourceAllocated {
    let card = |(index, &millis): (u32, &u64)| GpuAllocated {
        id: index.to_string().into(),
        index,
        millis: GpuMillis(millis),
        memory: Bytes(100 * GIB * millis / 1000),
        ..GpuAllocated::default()
    };
    ResourceAllocated {
        node: "a".into(),
        processes: 1,
        amounts: Amounts::default().with(Amount::Cpu, cpu).with(Amount::Memory, memory),
        gpus: (0..).zip(cards).map(card).collect(),
        ..ResourceAllocated::default()
    }
}

/// Each card is its busy thousandths and its memory.
fn using(cpu: u64, memory: u64, cards: &[(u64, u64)]) -> Sample {
    let card = |(index, &(busy, memory)): (usize, &(u64, u64))| GpuSample {
        id: index.to_string().into(),
        busy: Some(GpuMillis(busy)),
        memory: Some(Bytes(memory)),
    };
    Sample {
        cpu: Some(Millicores(cpu)),
        memory: Some(Bytes(memory)),
        gpus: cards.iter().enumerate().map(card).collect(),
        ..Sample::default()
    }
}

fn times(count: usize, sample: Sample) -> Vec<Sample> {
    vec![sample; count]
}

/// A profile of one rule, and its verdict as a ledger would hold it.
struct Run {
    profile: Profile,
    verdict: Verdict,
}

impl Run {
    fn new(rule: &str, placements: &[ResourceAllocated]) -> Self {
        Self {
            profile: Profile::new([&parse_rule(rule).unwrap()], placements, PERIOD),
            verdict: Verdict::default(),
        }
    }

    fn status(&mut self) -> RuleStatus {
        for (_, verdict) in self.profile.take_verdicts() {
            assert!(!self.verdict.status.is_final() || verdict.status == self.verdict.status, "{verdict:?}");
            self.verdict = verdict;
        }
        self.verdict.status
    }

    fn push(&mut self, node: &str, samples: impl IntoIterator<Item = Sample>) -> RuleStatus {
        for sample in samples {
            self.profile.push(&node.into(), sample);
        }
        self.status()
    }

    fn finish(&mut self) -> Verdict {
        self.profile.finish();
        assert!(self.status().is_final());
        self.verdict.clone()
    }

    fn report(&mut self) -> Report {
        let verdict = self.finish();
        self.profile.report(Subject::default(), vec![verdict])
    }
}

fn judged(rule: &str, placement: &ResourceAllocated, samples: impl IntoIterator<Item = Sample>) -> Verdict {
    let mut run = Run::new(rule, std::slice::from_ref(placement));
    run.push("a", samples);
    run.finish()
}

/// `text` is somewhere in its message or its advice.
#[track_caller]
fn expect(verdict: Verdict, status: RuleStatus, text: &str) {
    assert_eq!(verdict.status, status, "{verdict:?}");
    assert!(verdict.message.contains(text) || verdict.advice.contains(text), "no {text:?} in {verdict:?}");
}
