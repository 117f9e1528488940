//! The broker's own copies of the newest reports, where no request can name a path.
//!
//! A report has two files, `SERIAL.ID.report` and its record. The record is `SERIAL.ID.pending` until every
//! delivery has settled, and `SERIAL.ID.settled` from then on, so a start reads the names and few contents.
//! Every method may block, and those that write need the turn of `Reports::change`.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::{fs, io};

use allotment_ledger::AllocationId;
use allotment_profiler::Report;
use cap_std::ambient_authority;
use cap_std::fs::Dir;
use parking_lot::Mutex;

use super::local::{self, Made};
use super::record::{Destination, Record};

/// In the data directory.
pub const DIRECTORY: &str = "kept-reports";
const REPORT: &str = "report";
const PENDING: &str = "pending";
const SETTLED: &str = "settled";

pub struct Archive {
    path: PathBuf,
    keep: usize,
    pub made: Made,
    /// Never held while the disk is used.
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    /// By serial number, which counts reports as they are stored.
    ids: BTreeMap<u64, AllocationId>,
    serials: HashMap<AllocationId, u64>,
    pending: HashMap<AllocationId, Record>,
    /// Settled records that the disk did not take.
    unsaved: HashMap<AllocationId, Record>,
}

impl Archive {
    pub fn open(data_dir: PathBuf, keep: u64) -> io::Result<Self> {
        let path = data_dir.join(DIRECTORY);
        let entries = match fs::read_dir(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            entries => entries?.collect::<io::Result<_>>()?,
        };
        let mut index = Index::default();
        for entry in entries {
            let name = entry.file_name();
            let Some((serial, id, kind)) = name.to_str().and_then(parse_name) else { continue };
            index.ids.insert(serial, id);
            index.serials.insert(id, serial);
            if kind == PENDING && !entry.path().with_extension(SETTLED).exists() {
                match read_record(entry.path()) {
                    Ok(record) => drop(index.pending.insert(id, record)),
                    Err(error) => tracing::warn!(%id, "cannot go on delivering a report: {name:?}: {error}"),
                }
            }
        }
        let (keep, made) =
            (keep.try_into().unwrap_or(usize::MAX), Made { notes: path.join("directories"), data_dir });
        Ok(Self { path, keep, made, index: index.into() })
    }

    /// How many reports have a pending delivery.
    pub fn backlog(&self) -> usize {
        self.index.lock().pending.len()
    }

    /// Each pending delivery by its report and its index there, oldest first.
    pub fn pending(&self) -> Vec<(AllocationId, usize)> {
        let index = self.index.lock();
        let records = index.ids.values().filter_map(|id| index.pending.get_key_value(id));
        records.flat_map(|(&id, record)| record.pending().map(move |at| (id, at))).collect()
    }

    /// The report has its place among the newest even if this fails.
    pub fn add(&self, id: AllocationId, report: &Report, record: &Record) -> io::Result<()> {
        {
            let mut index = self.index.lock();
            let next = index.ids.last_key_value().map_or(0, |(serial, _)| serial + 1);
            let serial = *index.serials.entry(id).or_insert(next);
            index.ids.insert(serial, id);
        }
        self.write(id, REPORT, report.json().as_bytes())?;
        self.write(id, PENDING, &serde_json::to_vec(record)?)
    }

    /// Saves a record in which some delivery has settled, and deletes the reports that are too old.
    pub fn update(&self, id: AllocationId, record: Record) {
        let kind = if record.is_settled() { SETTLED } else { PENDING };
        let saved =
            serde_json::to_vec(&record).map_err(io::Error::from).and_then(|json| self.write(id, kind, &json));
        if let Err(error) = &saved {
            tracing::warn!(%id, "cannot note a report's deliveries: {error}");
        }
        if kind == PENDING {
            self.index.lock().pending.insert(id, record);
        } else if saved.is_ok() {
            self.index.lock().pending.remove(&id);
            self.remove(id, PENDING);
        } else {
            let mut index = self.index.lock();
            index.pending.remove(&id);
            index.unsaved.insert(id, record);
        }
        self.prune();
    }

    /// Notes why a delivery is still pending. That is not worth a write, since a start tries at once.
    pub fn note_failure(&self, id: AllocationId, delivery: usize, error: String) {
        if let Some(record) = self.index.lock().pending.get_mut(&id) {
            record.deliveries[delivery].error = error;
        }
    }

    pub fn report(&self, id: AllocationId) -> io::Result<Report> {
        let text = fs::read_to_string(self.path.join(self.name(id, REPORT)?))?;
        Report::from_json(&text).map_err(|error| io::Error::other(error.to_string()))
    }

    pub fn record(&self, id: AllocationId) -> Option<Record> {
        let in_memory = {
            let index = self.index.lock();
            index.pending.get(&id).or_else(|| index.unsaved.get(&id)).cloned()
        };
        in_memory.or_else(|| read_record(self.path.join(self.name(id, SETTLED).ok()?)).ok())
    }

    /// Spares a report that is still to be uploaded.
    fn prune(&self) {
        let old: Vec<_> = {
            let index = self.index.lock();
            let old = index.ids.iter().take(index.ids.len().saturating_sub(self.keep));
            old.filter(|(_, id)| !index.pending.contains_key(id)).map(|(&serial, &id)| (serial, id)).collect()
        };
        for (serial, id) in old {
            for delivery in self.record(id).into_iter().flat_map(|record| record.deliveries) {
                if let Destination::Local { root, directory } = &delivery.place {
                    local::remove(root, directory, &self.made);
                }
            }
            [PENDING, SETTLED, REPORT].into_iter().for_each(|kind| self.remove(id, kind));
            let mut index = self.index.lock();
            index.ids.remove(&serial);
            index.serials.remove(&id);
            index.unsaved.remove(&id);
        }
    }

    fn write(&self, id: AllocationId, kind: &str, bytes: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.path)?;
        local::replace(&Dir::open_ambient_dir(&self.path, ambient_authority())?, &self.name(id, kind)?, bytes)
    }

    fn remove(&self, id: AllocationId, kind: &str) {
        // A file that stays is found at the next start, and removed in its turn.
        let _ = self.name(id, kind).and_then(|name| fs::remove_file(self.path.join(name)));
    }

    fn name(&self, id: AllocationId, kind: &str) -> io::Result<String> {
        let serial = *self.index.lock().serials.get(&id).ok_or(io::ErrorKind::NotFound)?;
        Ok(format!("{serial}.{id}.{kind}"))
    }
}

fn parse_name(name: &str) -> Option<(u64, AllocationId, &str)> {
    let (serial, rest) = name.split_once('.')?;
    let (id, kind) = rest.split_once('.')?;
    Some((serial.parse().ok()?, id.parse().ok()?, kind))
}

fn read_record(path: PathBuf) -> io::Result<Record> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}
