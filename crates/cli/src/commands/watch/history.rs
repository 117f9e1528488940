//! The past events of one node or allocation, for `allot nodes NAME` and `allot allocations ID`.

use std::collections::VecDeque;

use allotment_client::{
    Client, Error, Filter,
    pb::{self, EventType, event::Subject},
};
use serde::Serialize;

use super::{EventJson, subject};
use crate::{
    args::words::Word,
    print::{human, table},
};

/// What clap calls the argument that names the node or the allocation.
pub const SUBJECT: &str = "subject";
/// They are all held in memory. `allot watch` has no limit.
const MOST_SHOWN: i64 = 10_000;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Show at most this many of its events, the newest [default: 20]
    #[arg(long, value_name = "N", requires = SUBJECT)]
    #[arg(value_parser = clap::value_parser!(u16).range(0..=MOST_SHOWN))]
    history: Option<u16>,
}

impl Args {
    /// With the detail above them, they fit a tall window.
    const USUAL: u16 = 20;

    /// An allocation is granted once, so the search ends there. A node may have joined several times.
    pub async fn read(
        &self,
        client: &Client,
        filter: &Filter,
        types: &[EventType],
    ) -> Result<History, Error> {
        let (most, mut history) = (self.history.unwrap_or(Self::USUAL).into(), History::default());
        let take = |event: pb::Event| {
            let is_first = event.r#type() == EventType::Granted;
            history.push_earlier(event, most);
            !is_first
        };
        (history.ledger_id, history.from) = go_back(client, filter, types, take).await?;
        Ok(history)
    }
}

/// Gives `take` the kept events, newest first, until it returns false. Returns the ledger's id and its oldest kept event.
pub async fn go_back(
    client: &Client,
    filter: &Filter,
    types: &[EventType],
    mut take: impl FnMut(pb::Event) -> bool,
) -> Result<(String, u64), Error> {
    let mut token = String::new();
    loop {
        let page = client.events(filter, types, token).await?;
        token = page.next_page_token;
        if !page.events.into_iter().all(&mut take) || token.is_empty() {
            return Ok((page.ledger_id, page.oldest_seq));
        }
    }
}

#[derive(Default)]
pub struct History {
    ledger_id: String,
    /// The oldest event that is kept.
    from: u64,
    /// Whether it goes back to the grant or the joining.
    complete: bool,
    omitted: u64,
    newest: VecDeque<pb::Event>,
    /// The last event that carries the node or the allocation.
    pub last: Option<pb::Event>,
}

#[derive(Serialize)]
pub struct HistoryJson<'a> {
    complete: bool,
    from_seq: u64,
    omitted: u64,
    events: Vec<EventJson<'a>>,
}

impl History {
    fn push_earlier(&mut self, event: pb::Event, most: usize) {
        if !matches!(event.subject, Some(Subject::Judgement(_) | Subject::Booking(_))) {
            self.complete = matches!(event.r#type(), EventType::Granted | EventType::NodeJoined);
            self.last.get_or_insert_with(|| event.clone());
        }
        if self.newest.len() < most {
            self.newest.push_front(event);
        } else {
            self.omitted += 1;
        }
    }

    /// For a subject of which nothing was found.
    pub fn searched(&self) -> String {
        match self.from {
            1 => "now or in the history".to_owned(),
            from => format!("now or in the history that is kept, from event {from} on"),
        }
    }

    pub fn json(&self) -> HistoryJson<'_> {
        let events = self.newest.iter().map(|event| EventJson::new(event, &self.ledger_id)).collect();
        HistoryJson { complete: self.complete, from_seq: self.from, omitted: self.omitted, events }
    }

    pub fn describe(&self) -> String {
        let row = |event: &pb::Event| {
            let (seq, kind) = (event.seq.to_string(), event.r#type().word_or_unknown());
            [seq, human::time(event.unix_ms), kind, event.actor.clone(), subject(event)]
        };
        let lost =
            format!("Its start is no longer kept: the broker's history begins at event {}.", self.from);
        let omitted = format!("{} not shown; raise --history.", human::plural(self.omitted, "earlier event"));
        let lines = [
            human::when(!self.complete, &lost),
            human::when(self.omitted > 0, &omitted),
            table::columns(["SEQ", "TIME", "EVENT", "BY", "WHAT"], self.newest.iter().map(row)),
        ];
        human::section("History", &human::join("\n", lines))
    }
}
