//! Opens the journal that the settings name, and serves no ledger in place of a later one that is elsewhere.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use allotment_access::FileError;
use allotment_access::files::{self, Readers};
use allotment_journal::etcd::{Options, Space, store::StoreError};
use allotment_journal::{Error, EtcdJournal, Head, Journal, Lock, SqliteJournal};

use crate::config::Config;
use crate::error::StartError;

/// In the data directory of a broker that has used etcd: the ledger's id, its epoch and its last event.
pub const IN_ETCD: &str = "in-etcd";
/// As long as any client tries. etcd may be starting too.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Storage {
    pub journal: Box<dyn Journal>,
    /// The place in etcd, if that is used.
    pub etcd: Option<Space>,
    /// On the data directory, which has reports even then. A journal in the directory holds the lock itself.
    pub lock: Option<Lock>,
}

/// How far a ledger had come when a data directory was last used for it.
#[derive(Clone, Copy)]
struct Seen {
    ledger_id: u64,
    epoch: u64,
    last_seq: u64,
}

impl From<Head> for Seen {
    fn from(Head { ledger_id, epoch, last_seq, .. }: Head) -> Self {
        Self { ledger_id, epoch, last_seq }
    }
}

impl Seen {
    /// Always of one length, so that it can be overwritten in place.
    fn line(self) -> String {
        format!("{:016x} {:020} {:020}\n", self.ledger_id, self.epoch, self.last_seq)
    }

    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split_whitespace();
        Some(Self {
            ledger_id: u64::from_str_radix(fields.next()?, 16).ok()?,
            epoch: fields.next()?.parse().ok()?,
            // Release 0.1.0 wrote none.
            last_seq: fields.next().unwrap_or("0").parse().ok()?,
        })
    }
}

/// It blocks.
pub(crate) fn open(config: &Config, dir: &Path) -> Result<Storage, StartError> {
    let marker = dir.join(IN_ETCD);
    let Some((space, options)) = config.etcd.connect(&config.listen)? else {
        if marker.exists() {
            return Err(StartError::from(Error::Elsewhere(format!(
                "the ledger of the data directory {dir:?} is in etcd; give --etcd, or move it back with `allot \
                 backup` and `allot restore`, or give another --data-dir for an empty one"
            ))));
        }
        return Ok(Storage { journal: Box::new(SqliteJournal::open(dir)?), etcd: None, lock: None });
    };
    let earlier = earlier_ledger(dir, &marker)?;
    files::create_dir(dir, Readers::Owner)?;
    let lock = Lock::take(dir)?;
    let refusal = |has: &str| {
        Error::Elsewhere(match marker.exists() {
            true => format!(
                "etcd has {has}, and not the one that this broker has served from it; check --etcd and --etcd-prefix, \
                 or `allot restore` a backup, or delete {marker:?} to forget the old one"
            ),
            false => format!(
                "etcd has {has}, and the data directory {dir:?} has one of its own; leave out --etcd, or move it with \
                 `allot backup` and `allot restore --etcd`, or give another --data-dir"
            ),
        })
    };
    let new_id = || if earlier.is_none() { Ok(rand::random()) } else { Err(refusal("no ledger")) };
    let mut journal = open_patiently(&space, &options, new_id)?;
    let now @ Head { ledger_id, epoch, oldest_seq, last_seq, .. } = journal.head();
    if let Some(then) = earlier {
        // A restore raises the epoch above every earlier ledger's, and skips their events.
        if then.ledger_id != ledger_id && (epoch <= then.epoch || oldest_seq == 1) {
            return Err(refusal("another ledger").into());
        }
        if then.ledger_id == ledger_id && last_seq < then.last_seq {
            let older = format!(
                "an older copy of the ledger, which ends at event {last_seq} of {}, as when etcd is restored \
                 from its own snapshot",
                then.last_seq
            );
            return Err(refusal(&older).into());
        }
    }
    files::write(&marker, &Seen::from(now).line(), Readers::Owner)?;
    let file = File::options().write(true).open(&marker).map_err(|error| FileError::new(&marker, error))?;
    // It is not synced, and a failure is passed over: a mark that lags refuses nothing that is sound.
    journal.on_progress(move |head| _ = file.write_all_at(Seen::from(head).line().as_bytes(), 0));
    Ok(Storage { journal: Box::new(journal), etcd: Some(space), lock: Some(lock) })
}

/// The one that this directory was last used for.
fn earlier_ledger(dir: &Path, marker: &Path) -> Result<Option<Seen>, StartError> {
    if marker.exists() {
        let read = Seen::parse(&files::read(marker)?);
        return Ok(Some(
            read.ok_or_else(|| FileError::new(marker, "is damaged; check --etcd, and delete it"))?,
        ));
    }
    let local = SqliteJournal::is_in(dir)?.then(|| SqliteJournal::open(dir)).transpose()?;
    Ok(local.map(|journal| journal.head().into()))
}

fn open_patiently(
    space: &Space,
    options: &Options,
    new_id: impl Fn() -> Result<u64, Error>,
) -> Result<EtcdJournal, Error> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match EtcdJournal::open(space.clone(), options.clone(), &new_id) {
            Err(error @ Error::Etcd(StoreError::Unanswered(_))) if Instant::now() < deadline => {
                tracing::warn!(
                    "{error}; check --etcd, its certificates, and that most members run; trying again"
                );
            }
            opened => return opened,
        }
    }
}
