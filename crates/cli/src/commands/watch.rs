//! `allot watch`: the ledger's events, one to a line.

pub(super) mod history;

use allotment_client::{
    Position, Snapshot, Update, Watch, Watcher,
    pb::{self, EventType, event::Subject},
};
use allotment_resources::text::printable;
use serde::Serialize;

use crate::{
    args::{
        connect::ClientArgs,
        flags::{self, FilterArgs},
        quota,
        words::{self, Word},
    },
    print::{
        booking, human,
        json::{EventJson, Json},
        output, waiting,
    },
    process::logging,
};

const EXAMPLES: &str = "\
A line has the event's number, time and type, who caused it, and its subject.
It starts with the next event. It waits out a restart of the broker, and resumes with no gap and no repeat.

Examples:
  allot watch
  allot watch --from 1 --no-follow            # the history so far
  allot watch --snapshot --json               # the present state, then each change
  allot watch --type granted,ended --tag job=build-17";

/// The `type` of a snapshot's lines.
const SNAPSHOT: &str = "snapshot";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Start with the event of this number; the first is 1
    #[arg(long, value_name = "SEQ", value_parser = flags::count, allow_hyphen_values = true)]
    from: Option<u64>,

    /// Fail unless the broker holds this ledger, the one that --from came from
    #[arg(long, value_name = "ID", value_parser = flags::text, requires = "from")]
    ledger: Option<String>,

    /// Start with the present state
    #[arg(long, conflicts_with = "from")]
    snapshot: bool,

    /// End after the events that there are now
    #[arg(long)]
    no_follow: bool,

    #[command(flatten)]
    filter: FilterArgs,

    /// Only events of this type, or of any in a list
    #[arg(long = "type", value_name = "TYPE", value_parser = words::parser::<EventType>())]
    #[arg(value_delimiter = ',', ignore_case = true, help_heading = "Filters")]
    types: Vec<EventType>,

    #[command(flatten)]
    connection: ClientArgs,
}

#[derive(Serialize)]
struct SnapshotJson<'a> {
    seq: u64,
    r#type: &'a str,
    ledger_id: &'a str,
    nodes: Json<'a, Vec<pb::Node>>,
    pools: Json<'a, Vec<pb::Pool>>,
    allocations: Json<'a, Vec<pb::Allocation>>,
    waiting: Json<'a, Vec<pb::WaitingRequest>>,
    quotas: Json<'a, Vec<pb::Tenant>>,
    bookings: Json<'a, Vec<pb::Booking>>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    // The client logs when it loses the broker and when it is back.
    logging::init(allotment_broker::LogFormat::Text);
    let mut watch =
        Watch::new().snapshot(args.snapshot).follow(!args.no_follow).filter(args.filter.into_filter()?);
    watch = args.types.into_iter().fold(watch, Watch::event_type);
    if let Some(seq) = args.from {
        // To the API 0 means "from now", but whoever types it wants everything.
        watch = watch.resume(Position::new(args.ledger.unwrap_or_default(), seq.max(1)));
    }
    let watcher = args.connection.client().watch(watch).await?;
    if args.from.is_none() && !args.snapshot && !args.connection.json {
        output::note(if args.no_follow {
            "--no-follow ends at the present, so give it a start: --from 1 or --snapshot."
        } else {
            "Watching for new events. Add --from 1 for the earlier ones. Ctrl-C ends it."
        });
    }
    tokio::select! {
        printed = print_all(watcher, args.connection.json) => printed,
        () = output::closed() => Ok(()),
    }
}

async fn print_all(mut watcher: Watcher, json: bool) -> anyhow::Result<()> {
    while let Some(update) = watcher.next().await? {
        let ledger_id = || watcher.position().map(|position| position.ledger_id).unwrap_or_default();
        match update {
            Update::Event(event) if json => output::print_json(&EventJson::new(&event, &ledger_id()))?,
            Update::Event(event) => print_event(&event)?,
            Update::Snapshot(snapshot) if json => {
                output::print_json(&snapshot_json(&snapshot, &ledger_id()))?
            }
            Update::Snapshot(snapshot) => print_snapshot(&snapshot)?,
            _ => {}
        }
    }
    Ok(())
}

fn snapshot_json<'a>(snapshot: &'a Snapshot, ledger_id: &'a str) -> SnapshotJson<'a> {
    SnapshotJson {
        seq: snapshot.seq,
        r#type: SNAPSHOT,
        ledger_id,
        nodes: Json(&snapshot.nodes),
        pools: Json(&snapshot.pools),
        allocations: Json(&snapshot.allocations),
        waiting: Json(&snapshot.waiting),
        quotas: Json(&snapshot.quotas),
        bookings: Json(&snapshot.bookings),
    }
}

/// The event's subject in one line, which is yet to be made printable.
pub(super) fn subject(event: &pb::Event) -> String {
    match &event.subject {
        Some(Subject::Node(subject)) => node(subject),
        Some(Subject::Allocation(subject)) => allocation(subject, event.end_reason()),
        Some(Subject::Pool(subject)) => pool(subject),
        Some(Subject::Judgement(subject)) => judgement(subject),
        Some(Subject::Waiting(subject)) => request(subject, event.dequeue_reason()),
        Some(Subject::Tenant(subject)) => tenant(subject),
        Some(Subject::Usage(subject)) => usage(subject),
        Some(Subject::Booking(subject)) => booking::summary(subject, event.booking_end()),
        Some(Subject::Job(subject)) => crate::print::job::event(subject),
        None => String::new(),
    }
}

fn print_event(event: &pb::Event) -> anyhow::Result<()> {
    let (time, kind) = (human::time(event.unix_ms), event.r#type().word_or_unknown());
    print_columns(event.seq, &time, &kind, &event.actor, &subject(event))
}

fn print_snapshot(snapshot: &Snapshot) -> anyhow::Result<()> {
    let print = |kind, subject: String| print_columns(snapshot.seq, SNAPSHOT, kind, "-", &subject);
    snapshot.nodes.iter().try_for_each(|subject| print("node", node(subject)))?;
    snapshot.pools.iter().try_for_each(|subject| print("pool", pool(subject)))?;
    let live = |subject| print("allocation", allocation(subject, pb::EndReason::Unspecified));
    snapshot.allocations.iter().try_for_each(live)?;
    snapshot.quotas.iter().try_for_each(|subject| print("quota", tenant(subject)))?;
    let booked = |subject| print("booking", booking::summary(subject, pb::BookingEnd::Unspecified));
    snapshot.bookings.iter().try_for_each(booked)?;
    snapshot
        .waiting
        .iter()
        .try_for_each(|subject| print("waiting", request(subject, pb::DequeueReason::Unspecified)))
}

/// A stream cannot be measured first, so the widths are those of a time and of the usual types and actors.
fn print_columns(seq: u64, time: &str, kind: &str, actor: &str, subject: &str) -> anyhow::Result<()> {
    let (actor, subject) = (printable(actor), printable(subject));
    output::print_line(format!("{seq:<6} {time:<19}  {kind:<14}  {actor:<14}  {subject}").trim_end())
}

fn node(node: &pb::Node) -> String {
    let drained = human::when(node.drained, &human::with_aside("drained", &node.drain_reason));
    let capacity = node.capacity.as_ref().map(ToString::to_string).unwrap_or_default();
    format!("{}: {}", node.name, human::join("; ", [node.state().word_or_unknown(), drained, capacity]))
}

fn allocation(allocation: &pb::Allocation, end: pb::EndReason) -> String {
    let taken = [human::total(allocation).to_string(), human::nodes_of(allocation)];
    let parts = [
        end.word().unwrap_or_default(),
        human::join(" on ", taken),
        human::pools(&allocation.pools),
        human::when(!allocation.user.is_empty(), &format!("for {}", allocation.user)),
        allocation.ttl_ms.map(|ms| format!("lease {}", human::duration(ms))).unwrap_or_default(),
        human::when(!allocation.waiting_id.is_empty(), &format!("waited {}", human::waited(allocation))),
        human::standing(allocation),
        human::pairs(&allocation.tags),
        human::troubles(allocation),
    ];
    format!("{}: {}", allocation.id, human::join("; ", parts))
}

fn request(request: &pb::WaitingRequest, dequeue_reason: pb::DequeueReason) -> String {
    let parts = [
        dequeue_reason.word().unwrap_or_default(),
        waiting::asks(request),
        human::when(!request.user.is_empty(), &format!("for {}", request.user)),
        human::nonzero(request.priority.into(), |priority| format!("priority {priority}")),
        human::pairs(&request.tags),
    ];
    format!("{}: {}", request.id, human::join("; ", parts))
}

fn tenant(tenant: &pb::Tenant) -> String {
    human::join(": ", [tenant.name.clone(), tenant.quota.as_ref().map(quota::in_a_line).unwrap_or_default()])
}

fn usage(usage: &pb::UsageRecord) -> String {
    let used = format!("used {:.6} CPU-hours, {:.6} GPU-hours", usage.cpu_hours_used, usage.gpu_hours_used);
    let user = human::when(!usage.user.is_empty(), &format!("for {}", usage.user));
    format!("{}: {}", usage.tenant, human::join("; ", [used, user]))
}

fn pool(pool: &pb::Pool) -> String {
    format!("{}: capacity {}", pool.name, pool.capacity)
}

fn judgement(judgement: &pb::Judgement) -> String {
    let verdict = judgement.verdict.clone().unwrap_or_default();
    let rule = format!("{} {}", verdict.name, verdict.status().word_or_unknown());
    format!("{}: {}", judgement.allocation_id, human::join("; ", [rule, verdict.message]))
}
