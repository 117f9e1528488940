//! Words that people type to find a job or an event.

use std::fmt::Display;

use allotment_api::pb::{self, event::Subject};
use allotment_api::words::Word;
use allotment_api::{FromInternal, Invalid, check};
use allotment_ledger::Job;

/// Each costs a pass over the text of all that is looked at.
const MAX_WORDS: usize = 32;

/// In lower case.
pub(super) struct Search(Vec<String>);

fn tags<K: Display, V: Display>(tags: impl IntoIterator<Item = (K, V)>) -> String {
    tags.into_iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}

fn nodes(placements: &[pb::ResourceAllocated]) -> String {
    Vec::from_iter(placements.iter().map(|it| it.node.as_str())).join(" ")
}

fn subject_text(subject: &Subject) -> String {
    match subject {
        Subject::Allocation(it) => {
            let alerts = Vec::from_iter(it.alerts.iter().filter_map(|it| it.kind().word())).join(" ");
            let (tags, nodes) = (tags(&it.tags), nodes(&it.placements));
            let reason = &it.revoke_reason;
            [&it.id, &it.waiting_id, &it.tenant, &it.user, &it.booking, reason, &alerts, &tags, &nodes]
                .map(String::as_str)
                .join(" ")
        }
        Subject::Waiting(it) => {
            format!("{} {} {} {} {}", it.id, it.tenant, it.user, it.booking, tags(&it.tags))
        }
        Subject::Booking(it) => {
            let (tags, nodes) = (tags(&it.tags), nodes(&it.placements));
            format!("{} {} {} {} {tags} {nodes}", it.name, it.tenant, it.user, it.drain_reason)
        }
        Subject::Job(it) => {
            let index = it.index.map(|index| format!("_{index}")).unwrap_or_default();
            let (node, ending) = it.attempt.as_ref().map_or(("", None), |it| (&it.node, it.ending.as_ref()));
            let state = ending.map_or(it.state(), pb::Ending::state).word().unwrap_or_default();
            format!("{}{index} {} {} {} {state} {node}", it.id, it.name, it.tenant, it.user)
        }
        Subject::Judgement(it) => {
            format!("{} {}", it.allocation_id, it.verdict.as_ref().map_or("", |it| &it.name))
        }
        Subject::Node(it) => format!("{} {}", it.name, it.drain_reason),
        Subject::Usage(it) => format!("{} {}", it.tenant, it.user),
        Subject::Tenant(it) => it.name.clone(),
        Subject::Pool(it) => it.name.clone(),
    }
}

impl Search {
    pub fn new(text: &str) -> Result<Self, Invalid> {
        let words = Vec::from_iter(check::text("search", text)?.split_whitespace().map(str::to_lowercase));
        check::at_most("search", words.len(), MAX_WORDS)?;
        Ok(Self(words))
    }

    fn finds(&self, text: impl FnOnce() -> String) -> bool {
        self.0.is_empty() || {
            let text = text().to_lowercase();
            self.0.iter().all(|word| text.contains(word))
        }
    }

    pub fn finds_job(&self, job: &Job) -> bool {
        let (terms, state) =
            (&job.spec.request, || pb::JobState::from_internal(job.state()).word_or_unknown());
        let (id, name) = (job.id(), &job.spec.name);
        self.finds(|| {
            format!("{id} {name} {} {} {} {}", state(), terms.tenant, terms.user, tags(terms.tags.iter()))
        })
    }

    pub fn finds_event(&self, event: &pb::Event) -> bool {
        self.finds(|| {
            let reason = event.end_reason().word().or(event.dequeue_reason().word());
            let reason = reason.or(event.booking_end().word()).unwrap_or_default();
            let subject = event.subject.as_ref().map(subject_text).unwrap_or_default();
            format!("{} {} {reason} {subject}", event.r#type().word_or_unknown(), event.actor)
        })
    }
}
