//! `allot restore`: a new ledger, in a data directory or in etcd, from a backup.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::path::{Path, PathBuf};

use allotment_broker::{Config, IN_ETCD};
use allotment_journal::backup::{Header, Refusal};
use allotment_journal::{EtcdJournal, Journal, Seed, SqliteJournal};
use allotment_ledger::{Change, Ledger, Replay, Settings, Time};
use anyhow::Context;
use jiff::Timestamp;
use serde_json::json;

use super::backup::{Checker, Contents, STANDARD};
use super::serve::{self, etcd::EtcdArgs};
use crate::{
    args::flags,
    exit::bad_input,
    print::{hint, human, output},
    process::dirs,
};

const EXAMPLES: &str = "\
Stop the old broker first, and run this as the user that runs the broker. The new ledger knows nothing of
later grants, so its nodes and pools start drained: `allot undrain --restored` opens them again.

Examples:
  allot restore ledger.backup --data-dir /var/lib/allot-broker
  allot restore ledger.backup --etcd http://127.0.0.1:2379
  allot restore - --json";

/// Leaves 10^15 numbers below 2^53, up to which JSON's are exact. A clock reaches it in the year 2223.
const HIGHEST_FLOOR: u64 = 8_000_000_000_000_000;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// What `allot backup` wrote, or - for standard input
    file: PathBuf,

    /// The broker's data directory, which must hold no ledger [default: ~/.local/share/allotment/broker]
    #[arg(long, value_name = "DIR", conflicts_with = "etcd")]
    data_dir: Option<PathBuf>,

    /// The broker's configuration, for its data_dir or its etcd
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Number new grants and events above this, which must be more than any fencing token or event number
    /// so far [default: the time, in microseconds since 1970]
    #[arg(long, value_name = "N", value_parser = flags::count, allow_hyphen_values = true)]
    numbers_above: Option<u64>,

    /// Print JSON, for programs
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    etcd: EtcdArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let config = args.config.as_deref().map(Config::load).transpose().map_err(bad_input)?.unwrap_or_default();
    let etcd =
        args.etcd.over(config.etcd).connect(&config.listen).map_err(|error| serve::failure(error.into()))?;
    if etcd.is_some() && args.data_dir.is_some() {
        return Err(bad_input("the configuration names an etcd; leave out either --config or --data-dir"));
    }
    let (mut ledger, header, contents) = load(&args.file)?;
    let now = Timestamp::now();
    let floor = floor(args.numbers_above, now, &header, ledger.highest_number()).map_err(bad_input)?;
    ledger.advance(Time(header.time_ms), now.as_millisecond());
    let fill = |journal: &mut dyn Journal| seed(journal, &mut ledger, floor);
    let (drained, place) = match etcd {
        Some((space, options)) => {
            // Its calls block, which no thread of the runtime may.
            let creating = move || EtcdJournal::create(space, options, rand::random(), fill);
            let created = std::thread::scope(|scope| scope.spawn(creating).join());
            (created.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?, "--etcd URL".to_owned())
        }
        None => {
            let dir = args.data_dir.or(config.data_dir).map_or_else(dirs::data_dir, Ok)?;
            let drained = SqliteJournal::create(&dir, fill)?;
            if let Some(marker) = Some(dir.join(IN_ETCD)).filter(|marker| marker.exists()) {
                std::fs::remove_file(&marker)
                    .with_context(|| format!("it is restored; now delete {marker:?}"))?;
            }
            (drained, format!("--data-dir {}", hint::quoted(&dir.to_string_lossy())))
        }
    };

    let ledger_id = format!("{:016x}", ledger.id());
    if args.json {
        return output::print_json(&json!({
            "ledger_id": ledger_id, "numbers_above": floor, "nodes_drained": drained, "backup": contents,
        }));
    }
    output::print_line(format_args!("Restored {}", contents.describe()))?;
    let allot = hint::program();
    output::note(format_args!(
        "It is now ledger {ledger_id}, with {} and any pools drained, since it knows no later grants.\n\
         Start the broker, with its usual settings:  {allot} serve {place}\n\
         Once the work of those grants has stopped:  {allot} undrain --restored",
        human::plural(drained, "node")
    ));
    Ok(())
}

/// Builds the whole ledger before anything is written.
fn load(file: &Path) -> anyhow::Result<(Ledger, Header, Contents)> {
    let standard = file.as_os_str() == STANDARD;
    let name = if standard { "standard input".to_owned() } else { format!("{file:?}") };
    let unreadable = |error| bad_input(format_args!("cannot read {name}: {error}"));
    let refused = |refusal| bad_input(format_args!("{name} {refusal}"));
    let source: Box<dyn Read> = match standard {
        true if io::stdin().is_terminal() => return Err(bad_input("give a file, or pipe a backup in")),
        true => Box::new(io::stdin()),
        false => Box::new(File::open(file).map_err(unreadable)?),
    };
    // The broker applies its own limits when it starts.
    let settings = Settings { keep_keys: u64::MAX, keep_reports: u64::MAX, ..Settings::default() };
    let (mut source, mut checker, mut replay) = (BufReader::new(source), Checker::default(), None);
    while let bytes @ [_, ..] = source.fill_buf().map_err(unreadable)? {
        let fed = checker.feed(bytes, |header, piece| {
            replay.get_or_insert_with(|| Replay::new(header.ledger_id, settings.clone())).restore(piece)
        });
        let length = fed.map(|()| bytes.len()).map_err(refused)?;
        source.consume(length);
    }
    let (header, contents) = checker.finish().map_err(refused)?;
    let ledger = replay.expect("a whole backup has a piece").finish();
    Ok((ledger.map_err(|cause| refused(Refusal::Damaged(cause.to_string())))?, header, contents))
}

/// A number above all that any ledger of this line has used, which the backup alone cannot tell.
///
/// No ledger makes a million events in each second of its life, so none catches up with the clock.
fn floor(given: Option<u64>, now: Timestamp, header: &Header, highest: u64) -> Result<u64, String> {
    let allowed = highest.max(header.epoch + 1)..=HIGHEST_FLOOR;
    if let Some(given) = given {
        let problem = || format!("--numbers-above must be from {} to {HIGHEST_FLOOR}", allowed.start());
        return allowed.contains(&given).then_some(given).ok_or_else(problem);
    }
    let floor = u64::try_from(now.as_microsecond()).ok();
    floor.filter(|floor| allowed.contains(floor) && now.as_millisecond() >= header.unix_ms).ok_or_else(|| {
        format!(
            "the clock says {}, which cannot be right for a backup of {} with numbers up to {highest}, so \
             fencing tokens could repeat; set the clock, or give --numbers-above",
            human::time(now.as_millisecond()),
            human::time(header.unix_ms)
        )
    })
}

/// Makes the ledger the journal's, and says how many nodes that drained.
fn seed(
    journal: &mut dyn Journal,
    ledger: &mut Ledger,
    floor: u64,
) -> Result<usize, allotment_journal::Error> {
    let start = ledger.start_over(journal.head().ledger_id, floor);
    let events = ledger.take_events();
    let batches = allotment_engine::batches(&events);
    let (seq, time_ms) = (start.seq, start.now.0);
    journal.seed(Seed { seq, epoch: floor, time_ms, pieces: &mut start.snapshot(), batches: &batches })?;
    Ok(events.iter().filter(|event| matches!(event.change, Change::Node(..))).count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_cannot_be_right_gives_no_floor() {
        let header = Header { ledger_id: 1, epoch: 3, seq: 9, time_ms: 0, unix_ms: 5000 };
        let at = |ms, highest| floor(None, Timestamp::from_millisecond(ms).unwrap(), &header, highest).ok();
        assert_eq!(at(6000, 9), Some(6_000_000));
        assert_eq!([at(4999, 9), at(6000, 6_000_001), at(9_000_000_000_000, 9), at(-1, 9)], [None; 4]);
    }
}
