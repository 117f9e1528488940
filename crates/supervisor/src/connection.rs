//! How the keeper reaches the broker as the wrapper did. It goes over their socket, so no other process sees it.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use allotment_client::{Brokers, Client, Settings};
use serde::{Deserialize, Serialize};

/// What the command line said. The keeper has the same variables and files as the wrapper for the rest.
#[derive(Clone, Serialize, Deserialize)]
pub struct Connection {
    brokers: String,
    token: Option<String>,
    /// Not paths, which JSON takes only as UTF-8.
    files: [Option<OsString>; 4],
}

impl Connection {
    pub fn new(brokers: &Brokers, flags: &Settings) -> Self {
        let files = [&flags.token_file, &flags.tls_ca, &flags.tls_cert, &flags.tls_key];
        let files = files.map(|path| path.clone().map(Into::into));
        Self { brokers: brokers.to_string(), token: flags.token.clone(), files }
    }

    /// It reads the files now, so a credential that was renewed during a long run is found.
    pub(crate) fn client(self) -> Result<Client, String> {
        let mut settings = Settings::default();
        settings.broker = Some(self.brokers.parse().map_err(|error| format!("{error}"))?);
        settings.token = self.token;
        [settings.token_file, settings.tls_ca, settings.tls_cert, settings.tls_key] =
            self.files.map(|path| path.map(PathBuf::from));
        let brokers = settings.resolve().map_err(|error| error.to_string())?;
        Ok(Client::builder(brokers).first_contact_timeout(Duration::MAX).build())
    }
}
