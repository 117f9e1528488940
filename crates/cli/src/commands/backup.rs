//! `allot backup`: the ledger of a live broker, into a file.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use allotment_client::Client;
use allotment_journal::backup::{Header, Refusal, Unpacker};
use allotment_ledger::DecodedPiece;
use allotment_resources::text::printable;
use anyhow::{Context, anyhow};
use serde::Serialize;

use crate::{
    args::connect::ClientArgs,
    exit::bad_input,
    print::{human, output},
    process::signals,
};

const EXAMPLES: &str = "\
It holds nodes, pools, allocations, keys, the queue, quotas and accounts. It holds no events, credentials or report files.

Examples:
  allot backup ledger.backup
  allot backup /srv/backups/latest --force
  allot backup - | gzip > ledger.backup.gz";

/// As a file's name, it means standard input or output.
pub(super) const STANDARD: &str = "-";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Where it goes, or - for standard output
    file: PathBuf,

    /// Replace the file if it exists, once the new one is whole
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    connection: ClientArgs,
}

/// What a backup holds.
#[derive(Default, Serialize)]
pub(super) struct Contents {
    ledger_id: String,
    seq: u64,
    unix_ms: i64,
    nodes: usize,
    allocations: usize,
    bytes: usize,
}

impl Contents {
    pub fn describe(&self) -> String {
        let Self { ledger_id, seq, .. } = self;
        let (nodes, allocations) =
            (human::plural(self.nodes, "node"), human::plural(self.allocations, "allocation"));
        format!("ledger {ledger_id} as of event {seq}, {}: {nodes}, {allocations}", human::time(self.unix_ms))
    }
}

/// Checks and decodes every record of a backup as it passes.
#[derive(Default)]
pub(super) struct Checker {
    unpacker: Unpacker,
    contents: Contents,
}

impl Checker {
    pub fn feed(
        &mut self,
        bytes: &[u8],
        mut take: impl FnMut(&Header, DecodedPiece) -> Result<(), allotment_ledger::ReplayError>,
    ) -> Result<(), Refusal> {
        self.contents.bytes += bytes.len();
        self.unpacker.feed(bytes, |header, piece| {
            let taken = DecodedPiece::decode(piece).and_then(|piece| {
                self.contents.nodes += piece.nodes();
                self.contents.allocations += piece.allocations();
                take(header, piece)
            });
            taken.map_err(|error| Refusal::Damaged(error.to_string()))
        })
    }

    pub fn finish(self) -> Result<(Header, Contents), Refusal> {
        let header @ Header { seq, unix_ms, .. } = self.unpacker.finish()?;
        let ledger_id = format!("{:016x}", header.ledger_id);
        Ok((header, Contents { ledger_id, seq, unix_ms, ..self.contents }))
    }
}

pub async fn run(Args { file, force, connection }: Args) -> anyhow::Result<()> {
    let client = connection.client();
    if file.as_os_str() == STANDARD {
        if connection.json {
            return Err(bad_input("--json does not go with -, which takes standard output for the backup"));
        }
        if io::stdout().is_terminal() {
            return Err(bad_input("a backup is not text; give a file, or redirect standard output"));
        }
        let contents = copy(&client, &mut io::stdout(), "standard output").await?;
        output::note(format_args!("Backed up {}", contents.describe()));
        return Ok(());
    }
    // Ending by a return deletes the draft, which a signal's default action would not.
    let interrupted = signals::shutdown()?;
    let saved = interrupted.run_until_cancelled(save(&client, &file, force)).await;
    let contents = saved.context("interrupted; no backup was written")??;
    let (file, size) = (file.to_string_lossy(), human::size(contents.bytes as i64));
    connection.print(&contents, printable(&format!("{file} ({size}) holds {}", contents.describe())))
}

/// The file appears whole or not at all, is for its owner alone, and is on disk when this returns.
async fn save(client: &Client, file: &Path, force: bool) -> anyhow::Result<Contents> {
    match fs::symlink_metadata(file) {
        Ok(found) if !found.is_file() => {
            return Err(bad_input(format_args!("{file:?} is not a plain file; name one, or - for a pipe")));
        }
        Ok(_) if !force => {
            return Err(bad_input(format_args!(
                "{file:?} exists; give another name, or --force to replace it"
            )));
        }
        _ => {}
    }
    let (name, path) = (format!("{file:?}"), std::path::absolute(file)?);
    let dir = path.parent().unwrap_or(&path);
    let unwritable = |error: io::Error| unwritable(&name, &error);
    let mut draft = tempfile::Builder::new().prefix(".allot-backup-").tempfile_in(dir).map_err(unwritable)?;
    let contents = copy(client, draft.as_file_mut(), &name).await?;
    draft.as_file().sync_all().map_err(unwritable)?;
    let placed = if force { draft.persist(&path) } else { draft.persist_noclobber(&path) };
    placed.map_err(|failure| unwritable(failure.error))?;
    File::open(dir).and_then(|dir| dir.sync_all()).map_err(unwritable)?;
    Ok(contents)
}

async fn copy(client: &Client, out: &mut impl Write, name: &str) -> anyhow::Result<Contents> {
    let refused = |refusal| anyhow!("what the broker sent {refusal}");
    let (mut backup, mut checker) = (client.backup().await?, Checker::default());
    while let Some(bytes) = backup.next().await.context("the backup broke off")? {
        checker.feed(&bytes, |_, _| Ok(())).map_err(refused)?;
        out.write_all(&bytes).and_then(|()| out.flush()).map_err(|error| unwritable(name, &error))?;
    }
    Ok(checker.finish().map_err(refused)?.1)
}

fn unwritable(name: &str, error: &io::Error) -> anyhow::Error {
    anyhow!("cannot write the backup to {name}: {}; check that it has room and may be written", error.kind())
}
