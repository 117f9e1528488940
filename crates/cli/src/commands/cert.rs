//! `allot cert`: client certificates, for mutual TLS.

use std::path::PathBuf;

use allotment_access::NewKey;
use allotment_resources::text::printable;
use serde_json::json;

use crate::args::connect::ClientArgs;
use crate::args::rights::{self, RightsArgs};
use crate::exit::bad_input;
use crate::{
    args::{flags, stored},
    print::{hint, human},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a key, have the broker sign it, and put all that a client needs into a directory
    #[command(after_help = "Examples:
  allot cert create ci --role launcher --tenant ci --out ci-credentials
  allot cert create node7 --role agent --out node7 --lifetime 365d")]
    Create {
        /// Its name in events. An agent's is the name of its node
        #[arg(value_parser = flags::text)]
        name: String,
        #[command(flatten)]
        rights: RightsArgs,
        /// The directory for client.toml, client.pem and ca.crt
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// Replace the files that are there
        #[arg(long)]
        force: bool,
    },
    /// Refuse every certificate of a name so far, and end their open streams
    #[command(after_help = "Examples:\n  allot cert revoke node7    # also one that the node got by joining")]
    Revoke {
        /// The name, as events show it after `cert:`
        #[arg(value_parser = flags::text)]
        name: String,
    },
}

pub async fn run(Args { action, connection }: Args) -> anyhow::Result<()> {
    let client = connection.client();
    let (json, text) = match action {
        Action::Create { name, rights: asked, out, force } => {
            let (rights, path) = (asked.rights(&name)?, out.join(stored::SETTINGS));
            if !force && out.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
                return Err(bad_input(format_args!(
                    "{} is not empty; choose another --out, or add --force",
                    out.display()
                )));
            }
            let NewKey { key, signing_request } = NewKey::generate()?;
            let issued =
                client.issue_certificate(&name, rights.clone(), asked.lifetime, &signing_request).await?;
            stored::save(&path, &client, None, Some(issued.certificate + &key)).await?;
            let text = format!(
                "cert:{name} is {}, until {}. To use it, set ALLOT_CLIENT_CONFIG={}",
                rights::describe(Some(&rights)),
                human::time(issued.expires_unix_ms),
                hint::quoted(&path.to_string_lossy())
            );
            (rights::to_json(&name, Some(&rights), Some(issued.expires_unix_ms)), text)
        }
        Action::Revoke { name } => {
            client.revoke_certificates(&name).await?;
            (json!({ "name": name }), format!("Every certificate named {name:?} so far is revoked."))
        }
    };
    connection.print(&json, printable(&text))
}
