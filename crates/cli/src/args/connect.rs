//! The flags of every command that talks to a broker.

use std::{env, fmt::Display, path::PathBuf};

use allotment_access::files;
use allotment_client::{Brokers, Client, Settings};
pub use allotment_supervisor::variables::BROKER_VARIABLE;
use clap::error::ErrorKind;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use serde::Serialize;

use crate::{exit::bad_input, print::output};

// The client library reads the other variables, so that a flag wins over each way of giving a credential.
#[derive(Args)]
#[command(next_help_heading = "Connection and output")]
pub struct Flags {
    /// The broker's address, or several to try in turn [default: that of `allot login`, or else 127.0.0.1:7411]
    #[arg(long, env = BROKER_VARIABLE, value_name = "ADDR[,ADDR…]", global = true)]
    broker: Option<Brokers>,

    /// A file that holds a token. ALLOT_TOKEN may hold the token itself
    #[arg(long, value_name = "FILE", global = true)]
    token_file: Option<PathBuf>,

    /// The authority of the broker's certificate, if no token names it
    #[arg(long, value_name = "FILE", global = true)]
    tls_ca: Option<PathBuf>,

    /// A client certificate, in place of a token
    #[arg(long, value_name = "FILE", global = true)]
    tls_cert: Option<PathBuf>,

    /// Its key [default: in the same file]
    #[arg(long, value_name = "FILE", global = true)]
    tls_key: Option<PathBuf>,

    /// Print JSON, for programs
    #[arg(long, global = true)]
    pub json: bool,
}

impl Flags {
    pub fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        (settings.broker, settings.token_file) = (self.broker.clone(), self.token_file.clone());
        (settings.tls_ca, settings.tls_cert) = (self.tls_ca.clone(), self.tls_cert.clone());
        settings.tls_key.clone_from(&self.tls_key);
        settings
    }
}

/// The flags, with the environment and the files taken in.
pub struct ClientArgs {
    pub brokers: Brokers,
    pub json: bool,
    /// What the flags alone say.
    pub flags: Settings,
}

impl ClientArgs {
    /// The variables to set or remove so that another `allot` finds the files that the flags named. They hold
    /// no more than the command line shows to everyone.
    pub fn variables(&self) -> Vec<(&'static str, Option<String>)> {
        let Settings { token_file, tls_ca, tls_cert, tls_key, .. } = &self.flags;
        let file = |path: &Option<PathBuf>| {
            let path = path.as_ref().filter(|path| path.is_file())?;
            std::path::absolute(path).ok()?.into_os_string().into_string().ok()
        };
        let mut variables = Vec::from_iter(file(tls_ca).map(|path| ("ALLOT_TLS_CA", Some(path))));
        let proof = [
            ("ALLOT_TOKEN", None),
            ("ALLOT_TOKEN_FILE", file(token_file)),
            ("ALLOT_TLS_CERT", file(tls_cert)),
            ("ALLOT_TLS_KEY", file(tls_key)),
        ];
        // The flags' proof replaces all of the environment's.
        if proof.iter().any(|(_, path)| path.is_some()) {
            variables.extend(
                proof.into_iter().filter(|(name, path)| path.is_some() || env::var_os(name).is_some()),
            );
        }
        variables
    }

    /// Prints a result: the first form with `--json`, and else the second.
    pub fn print(&self, json: &impl Serialize, text: impl Display) -> anyhow::Result<()> {
        if self.json { output::print_json(json) } else { output::print_line(text) }
    }

    pub fn client(&self) -> Client {
        Client::new(self.brokers.clone())
    }
}

/// These addresses, with the credentials that the environment and the files have for them.
pub fn with_credentials(brokers: &Brokers) -> anyhow::Result<Brokers> {
    let mut settings = Settings::default();
    settings.broker = Some(brokers.clone());
    settings.resolve().map_err(bad_input)
}

impl FromArgMatches for ClientArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let flags = Flags::from_arg_matches(matches)?;
        let warn = |warning| output::note(format_args!("warning: {warning}"));
        let mut settings = flags.settings();
        // A pipe, as in `--token-file <(…)`, can be read only once, and `run` needs the token again.
        if let Some(pipe) = settings.token_file.take_if(|path| !path.is_file()) {
            settings.token =
                Some(files::read(&pipe).map_err(|error| clap::Error::raw(ErrorKind::Io, error))?);
        }
        let brokers = settings.resolve_warning(Settings::user_file().as_deref(), warn);
        Ok(Self {
            brokers: brokers.map_err(|error| clap::Error::raw(ErrorKind::Io, error))?,
            json: flags.json,
            flags: settings,
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| *self = updated)
    }
}

impl Args for ClientArgs {
    fn augment_args(command: Command) -> Command {
        Flags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Flags::augment_args_for_update(command)
    }
}
