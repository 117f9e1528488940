//! What a run has really met, so that the model test cannot pass by never getting anywhere.

use std::{collections::BTreeSet, fmt::Debug};

use allotment_ledger::*;
use allotment_resources::{Amount, Need};

use super::command::{Answer, Command};

const EVENTS: &str = "Granted Revoked LeaseExtended Alerted Ended(Released) Ended(LeaseExpired) \
    Ended(WalltimeOver) Ended(Forced) Ended(NodeRemoved) Ended(ProcessesEnded) Ended(Revoked) Resized \
    Joined Updated Rebooted Ready Suspect Lost Drained \
    Undrained Removed PoolSet PoolRemoved MassSilence(true) MassSilence(false)";
const ANSWERS: &str = "Repeated NotNow Never dry-run release:Now release:Already release:Stopping renew:Renewed renew:Revoked \
    renew:WalltimeOver renew:Unknown revoke:Revoked revoke:Ended NameTaken Contested KeyConflict AlreadyEnded \
    UnknownAllocation UnknownNode UnknownPool NodeInUse PoolInUse TooManyAllocations StaleRevision Unfit";
const SITUATIONS: &str = "NodeLost NodeRebooted GpuMissing GpuUnhealthy deficit departed pool-short \
    pools-alone exclusive-grant whole-cards part-of-a-card";
const GANGS: &str = "Pack-on-many Spread-on-many PerNode-on-many within-on-many exclusive-on-many cards-on-many \
    parts-on-one-node NotNow:Processes Never:Processes NotNow:Together Never:Together";
const RESIZES: &str = "resize:Granted resize:Repeated resize:NotNow resize:Never resize:Revoked resize:added \
    resized-in-deficit resized-while-drained resized-while-revoked resized-with-alerts";
const PROFILING: &str = "Judged judged-after-ending Idle companion companion-beside-job companion-of-gang \
    companion-of-pools companion-of-exclusive resized-with-companion companions:NotNow:Alone \
    companions:Never:Alone companions:NotNow:Together companions:Never:Together intrusion";
const CONSTRAINTS: &str = "selector image evaluator instance_type \
    gpu_model performance gpu_card_memory ready undrained not_held \
    exclusive gpus gpu_millis gpu_shares gpu_memory resource:fpga";

#[derive(Default)]
pub struct Coverage(BTreeSet<String>);

impl Coverage {
    pub fn note(&mut self, command: &Command, answer: &Answer, events: &[Event], ledger: &Ledger) {
        match (command, answer) {
            (Command::Request { request, .. }, Answer::Decision(Decision::Granted(allocation))) => {
                self.note_gang(&request.need, allocation)
            }
            (Command::Resize(_, resize), _) => self.note_resize(resize, answer, ledger),
            _ => {}
        }
        match answer {
            Answer::Decision(Decision::Rejected(rejection)) => {
                self.0.insert(variant(rejection.kind));
                self.0
                    .extend(rejection.set.iter().map(|set| format!("{:?}:{}", rejection.kind, variant(set))));
                let companions = rejection.companions.iter();
                self.0
                    .extend(companions.map(|it| format!("companions:{:?}:{}", rejection.kind, variant(it))));
                self.note_if(!rejection.intrusions.is_empty(), "intrusion");
                self.note_if(!rejection.pools.is_empty(), "pool-short");
                let failed = rejection.constraints.iter().filter(|count| count.nodes_failing > 0);
                self.0.extend(failed.map(|count| count.constraint.name().into_owned()));
            }
            Answer::Decision(Decision::Granted(_)) => self.note_if(events.is_empty(), "dry-run"),
            Answer::Decision(Decision::Repeated(..)) => self.0.extend(["Repeated".to_owned()]),
            Answer::Released(released) => self.0.extend([format!("release:{}", variant(released))]),
            Answer::Renewal(renewal) => self.0.extend([format!("renew:{}", variant(renewal))]),
            Answer::Revocation(revocation) => self.0.extend([format!("revoke:{}", variant(revocation))]),
            Answer::Refused(refusal) => self.0.extend([variant(refusal)]),
            Answer::Failed(error) => self.0.extend([variant(error)]),
            Answer::Done
            | Answer::Removed { .. }
            | Answer::Cancelled(_)
            | Answer::Booking(_)
            | Answer::Decision(Decision::Waiting(..)) => {}
        }
        for event in events {
            match &event.change {
                Change::Allocation(change, allocation) => {
                    self.0.insert(format!("{change:?}"));
                    self.note_allocation(allocation);
                }
                Change::Node(change, record) => {
                    self.0.insert(variant(change));
                    self.note_if(record.departed, "departed");
                    let deficit = ledger.node(record.name()).map(|node| AmountSums::deficit(&node.available));
                    self.note_if(deficit.unwrap_or_default() != AmountSums::default(), "deficit");
                }
                Change::Judged(_, judged) => {
                    let is_live = ledger.allocation(judged.id).is_some();
                    self.0.insert(if is_live { "Judged" } else { "judged-after-ending" }.to_owned());
                }
                change @ Change::MassSilence(_) => self.0.extend([format!("{change:?}")]),
                change => self.0.extend([variant(change)]),
            }
        }
    }

    fn note_gang(&mut self, need: &Need, allocation: &Allocation) {
        let (Need::Parts(set), [first, second, ..]) = (need, &*allocation.placements) else { return };
        self.note_if(first.node == second.node, "parts-on-one-node");
        if let [part] = &set.parts[..] {
            self.0.insert(format!("{}-on-many", variant(part.layout)));
            self.note_if(part.within.is_some(), "within-on-many");
            self.note_if(part.demand.exclusive, "exclusive-on-many");
            self.note_if(part.demand.gpu.is_some(), "cards-on-many");
        }
    }

    fn note_resize(&mut self, resize: &Resize, answer: &Answer, ledger: &Ledger) {
        let outcome = match answer {
            Answer::Decision(Decision::Rejected(rejection)) => variant(rejection.kind),
            Answer::Decision(decision) => variant(decision),
            Answer::Failed(error) => variant(error),
            _ => return,
        };
        self.0.insert(format!("resize:{outcome}"));
        let Answer::Decision(Decision::Granted(new)) = answer else { return };
        let has_changed = new.revision() > resize.revision;
        self.note_if(resize.add != Need::NoNode, "resize:added");
        self.note_if(has_changed && new.details.revoked.is_some(), "resized-while-revoked");
        self.note_if(has_changed && !new.details.alerts.is_empty(), "resized-with-alerts");
        for node in resize.placements.iter().filter_map(|change| ledger.node(&change.node)) {
            self.note_if(
                has_changed && AmountSums::deficit(&node.available) != AmountSums::default(),
                "resized-in-deficit",
            );
            self.note_if(has_changed && node.record.drained.is_some(), "resized-while-drained");
        }
    }

    fn note_allocation(&mut self, allocation: &Allocation) {
        self.0.extend(allocation.details.alerts.iter().map(|alert| variant(alert.kind)));
        self.note_if(allocation.placements.is_empty(), "pools-alone");
        for companion in allocation.companions() {
            let placements = &allocation.placements;
            self.0.insert("companion".to_owned());
            self.note_if(allocation.is_placed_on(&companion.node), "companion-beside-job");
            self.note_if(placements.len() > 1, "companion-of-gang");
            self.note_if(placements.is_empty(), "companion-of-pools");
            self.note_if(placements.iter().any(|placed| placed.exclusive), "companion-of-exclusive");
            self.note_if(allocation.revision() > 0, "resized-with-companion");
        }
        for placement in &allocation.placements {
            self.note_if(placement.exclusive, "exclusive-grant");
            self.note_if(!placement.exclusive && placement.gpus.len() > 1, "whole-cards");
            self.note_if(placement.gpus.iter().any(|gpu| gpu.millis.0 < 1000), "part-of-a-card");
        }
    }

    fn note_if(&mut self, met: bool, name: &str) {
        self.0.extend(met.then(|| name.to_owned()));
    }

    pub fn assert_complete(&self) {
        self.assert_has(
            [EVENTS, ANSWERS, SITUATIONS, GANGS, RESIZES, PROFILING, CONSTRAINTS]
                .into_iter()
                .flat_map(str::split_whitespace)
                .chain(Amount::ALL.map(Amount::name)),
        );
    }

    pub fn assert_has<'a>(&self, names: impl IntoIterator<Item = &'a str>) {
        let missed: Vec<_> = names.into_iter().filter(|&name| !self.0.contains(name)).collect();
        assert!(missed.is_empty(), "the run never met {missed:?}");
    }
}

/// The name of an enum's variant, without its fields.
fn variant(value: impl Debug) -> String {
    format!("{value:?}").chars().take_while(char::is_ascii_alphabetic).collect()
}
