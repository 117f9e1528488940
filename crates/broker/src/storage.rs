//! Opens the journal that the settings name, and starts no empty ledger in place of one that is elsewhere.

use std::path::Path;
use std::time::{Duration, Instant};

use allotment_access::files::{self, Readers};
use allotment_journal::etcd::{Options, Space, store::StoreError};
use allotment_journal::{Error, EtcdJournal, Journal, SqliteJournal};

use crate::{Config, StartError};

/// In the data directory of a broker that has used etcd.
const IN_ETCD: &str = "in-etcd";
/// As long as any client tries. etcd may be starting too.
const PATIENCE: Duration = Duration::from_secs(30);

/// It blocks. With the place in etcd, if that is used.
pub(crate) fn open(config: &Config, dir: &Path) -> Result<(Box<dyn Journal>, Option<Space>), StartError> {
    let (marker, etcd) = (dir.join(IN_ETCD), config.etcd.connect(&config.listen)?);
    let Some((space, options)) = etcd else {
        if marker.exists() && !SqliteJournal::is_in(dir)? {
            return Err(StartError::from(Error::Elsewhere(format!(
                "the ledger of the data directory {dir:?} is in etcd; give --etcd, or move it here with `allot \
                 backup` and `allot restore`, or give another --data-dir for an empty one"
            ))));
        }
        return Ok((Box::new(SqliteJournal::open(dir)?), None));
    };
    let new_id = || match (SqliteJournal::is_in(dir)?, marker.exists()) {
        (false, false) => Ok(rand::random()),
        (_, true) => Err(Error::Elsewhere(format!(
            "etcd has no ledger, though this broker has served one from it; check --etcd and --etcd-prefix, or \
             `allot restore` a backup, or delete {marker:?} for an empty one"
        ))),
        (true, false) => Err(Error::Elsewhere(format!(
            "etcd has no ledger, and the data directory {dir:?} has one; move it with `allot backup` and `allot \
             restore --etcd`, or give another --data-dir for an empty one"
        ))),
    };
    let journal = open_patiently(&space, &options, new_id)?;
    let note = format!("Ledger {:016x} is kept in etcd.\n", journal.head().ledger_id);
    files::create_dir(dir, Readers::Owner).and_then(|()| files::write(&marker, &note, Readers::Owner))?;
    Ok((Box::new(journal), Some(space)))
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
