//! The past events of one node or allocation, for `allot nodes NAME` and `allot allocations ID`.

use std::collections::VecDeque;

use allotment_client::{
    Client, Error, Position, Update, Watch,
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
/// So many are searched before all are. A million take a second.
const NEWEST_EVENTS: [u64; 2] = [2_000, 50_000];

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

    /// An allocation's history begins once, so the search ends there. A node may have joined several times.
    pub async fn read(&self, client: &Client, watch: Watch, begins_once: bool) -> Result<History, Error> {
        let most = self.history.unwrap_or(Self::USUAL).into();
        let start = |ledger_id, from| History { ledger_id, from, ..History::default() };
        fold(
            client,
            watch,
            start,
            |history, event| history.push(event, most),
            begins_once.then_some(|it: &History| it.complete),
        )
        .await
    }
}

/// Goes through the kept events that pass `watch`: all of them, unless the newest give what `is_enough`. `start` gets the
/// ledger's id and the first number.
pub async fn fold<T>(
    client: &Client,
    watch: Watch,
    start: impl Fn(String, u64) -> T,
    add: impl Fn(&mut T, pb::Event),
    is_enough: Option<impl Fn(&T) -> bool>,
) -> Result<T, Error> {
    let (mut misses, mut newest) = (0, NEWEST_EVENTS.into_iter().filter(|_| is_enough.is_some()));
    loop {
        // A busy broker deletes its oldest events while they are being asked for. After a second miss,
        // each try starts further ahead of that.
        let head_start = 2_u64.saturating_pow(misses) / 4;
        let status = client.status().await?;
        let oldest = (status.oldest_seq + head_start).min(status.seq + 1);
        let from = newest.next().map_or(oldest, |count| oldest.max(status.seq.saturating_sub(count)));
        let read = async {
            let position = Position::new(&status.ledger_id, from);
            let mut watcher = client.watch(watch.clone().resume(position).follow(false)).await?;
            let mut all = start(status.ledger_id, from);
            while let Some(Update::Event(event)) = watcher.next().await? {
                add(&mut all, event);
            }
            Ok(all)
        };
        match read.await {
            Err(Error::SeqGone(_)) => misses += 1,
            Ok(some) if from > oldest && !is_enough.as_ref().is_some_and(|it| it(&some)) => {}
            read => return read,
        }
    }
}

#[derive(Default)]
pub struct History {
    ledger_id: String,
    /// The first event that was looked at.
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
    fn push(&mut self, event: pb::Event, most: usize) {
        if self.last.is_none() {
            self.complete = matches!(event.r#type(), EventType::Granted | EventType::NodeJoined);
        }
        if !matches!(event.subject, Some(Subject::Judgement(_) | Subject::Booking(_))) {
            self.last = Some(event.clone());
        }
        self.newest.push_back(event);
        if self.newest.len() > most {
            self.newest.pop_front();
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
