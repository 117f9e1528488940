//! `allot login`: checks a credential with the broker, and keeps it for later commands.

use std::io::{IsTerminal, Read, read_to_string, stdin};
use std::path::{Path, PathBuf};

use allotment_access::files::{self, Readers};
use allotment_client::{Client, Settings, pb};
use allotment_input::text;
use allotment_resources::text::printable;
use anyhow::Context;

use crate::args::connect::Flags;
use crate::exit::bad_input;
use crate::{args::stored, print::output};

const EXAMPLES: &str = "\
It writes ~/.config/allotment/client.toml, which the command line and both client libraries read.

Examples:
  allot login --broker head:7411 TOKEN
  allot login --broker head:7411 -                 # the token from standard input, where `ps` cannot show it
  allot login --broker head:7411 --system TOKEN    # the address and the authority, for every user
  allot login --broker unix:/run/allot/allot.sock --system";

/// More than any token, so that a wrong file is refused as one.
const MAX_INPUT: u64 = 8192;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The token, or - to read it from standard input
    #[arg(conflicts_with_all = ["token_file", "tls_cert"])]
    token: Option<String>,
    /// Write /etc/allot/client.toml instead, with the broker's address and authority and no credential
    #[arg(long)]
    system: bool,
    /// Replace a file that holds another token, or keys of a later release
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    connection: Flags,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut settings = args.connection.settings();
    let from_env = || std::env::var("ALLOT_TOKEN").ok().filter(|token| !token.is_empty());
    settings.token = match args.token.as_deref() {
        Some("-") => Some(read_token()?),
        None if settings.token_file.is_none() && settings.tls_cert.is_none() => from_env(),
        _ => args.token,
    };
    let path = match args.system {
        true => PathBuf::from(Settings::SYSTEM_FILE),
        false => {
            Settings::user_file().context("there is no home directory; set ALLOT_CLIENT_CONFIG to a file")?
        }
    };
    // A file that cannot be read may hold a token too, and so may a key that is unknown.
    let mut unknown = None;
    let old = match Settings::from_file_warning(&path, |warning| unknown = Some(warning)) {
        Err(error) if !args.force => {
            return Err(bad_input(format_args!("{error}; mend it, or replace it with --force")));
        }
        old => old.unwrap_or_default(),
    };
    if let Some(warning) = unknown.filter(|_| !args.force) {
        return Err(bad_input(format_args!(
            "{warning}\nLogging in would drop that key; mend the file, or replace it with --force"
        )));
    }
    settings.broker = settings.broker.or(old.broker);
    let client = Client::new(settings.resolve_with(None).map_err(bad_input)?);
    let caller = client.caller().await?;
    if args.system {
        stored::save(&path, &client, settings.tls_ca.as_deref(), None).await?;
    } else {
        if caller.rights.as_ref().is_some_and(|rights| rights.role() == pb::CallerRole::Join) {
            return Err(bad_input("that is a join token; give it to `allot agent --join`"));
        }
        if old.token.is_some_and(|old| Some(old.trim()) != settings.token.as_deref().map(str::trim))
            && !args.force
        {
            return Err(bad_input(format_args!(
                "{} holds another token, perhaps its only copy; replace it with --force, or keep both by setting ALLOT_CLIENT_CONFIG to another file",
                path.display()
            )));
        }
        settings.broker = Some(client.brokers().clone());
        save(&path, settings)?;
    }
    output::note(format_args!("Saved {}.", printable(&path.to_string_lossy())));
    super::whoami::print(&caller, client.brokers(), args.connection.json)
}

fn read_token() -> anyhow::Result<String> {
    let token = if stdin().is_terminal() {
        output::note("Paste the token:");
        stdin().lines().next().unwrap_or(Ok(String::new()))
    } else {
        read_to_string(text::decoded(stdin().take(MAX_INPUT)))
    };
    let token =
        token.map_err(|error| bad_input(format_args!("cannot read a token from standard input: {error}")))?;
    Ok(token.trim().to_owned())
}

fn save(path: &Path, mut settings: Settings) -> anyhow::Result<()> {
    for path in
        [&mut settings.tls_ca, &mut settings.tls_cert, &mut settings.tls_key, &mut settings.token_file]
    {
        *path = path.take().map(std::path::absolute).transpose()?;
    }
    let path = std::path::absolute(path)?;
    path.parent().map_or(Ok(()), |dir| files::create_dir(dir, Readers::Owner))?;
    Ok(files::write(&path, &settings.to_toml(), Readers::Owner)?)
}
