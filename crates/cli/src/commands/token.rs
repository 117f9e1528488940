//! `allot token`: makes, lists and revokes tokens.

use allotment_client::{Client, pb};
use allotment_resources::text::printable;
use anyhow::bail;
use serde_json::{Value, json};

use crate::args::connect::ClientArgs;
use crate::args::rights::{self, RightsArgs};
use crate::{
    args::flags,
    print::{human, output, table},
};

const HEADER: [&str; 6] = ["NAME", "ROLE", "TENANT", "USER", "NODE", "EXPIRES"];

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a token, and print it once
    #[command(after_help = "Examples:
  allot token create ci --role launcher --tenant ci
  allot token create alice --role launcher --tenant lab --user alice --lifetime 90d
  allot token create prometheus --role viewer > prometheus.token
  allot token create autoscaler --role join --node 'spot-*'")]
    Create {
        /// Its name in listings and events
        #[arg(value_parser = flags::text)]
        name: String,
        #[command(flatten)]
        rights: RightsArgs,
    },
    /// List the tokens, without their secrets
    #[command(after_help = "Examples:\n  allot token list")]
    List,
    /// Refuse a token from now on, and end its open streams
    #[command(after_help = "Examples:\n  allot token revoke ci")]
    Revoke {
        /// Its name, as `allot token list` shows it
        #[arg(value_parser = flags::text)]
        name: String,
    },
}

pub async fn run(Args { action, connection }: Args) -> anyhow::Result<()> {
    let client = connection.client();
    match action {
        Action::Create { name, rights } => {
            let created = client.create_token(&name, rights.rights(&name)?, rights.lifetime).await?;
            let token = created.token.unwrap_or_default();
            if connection.json {
                output::print_json(&json!({ "token": to_json(&token), "secret": created.secret }))?;
            } else {
                output::print_line(printable(&created.secret))?;
                let role = rights::describe(token.rights.as_ref());
                output::note(printable(&format!("token:{name} is {role}. It is not shown again.")));
                note_if_unlimited(&client, &token.rights.unwrap_or_default().tenant).await;
            }
        }
        Action::List => match client.tokens().await? {
            tokens if connection.json => output::print_json(&tokens.iter().map(to_json).collect::<Vec<_>>())?,
            tokens if tokens.is_empty() => output::note("There are no tokens."),
            tokens => output::print_line(table::columns(HEADER, tokens.into_iter().map(row)))?,
        },
        Action::Revoke { name } => {
            // A misspelt name must not pass for a revocation.
            if !client.revoke_token(&name).await? {
                bail!("no token has that name; `allot token list` shows the names");
            }
            connection.print(&json!({ "name": name }), printable(&format!("Revoked token:{name}.")))?;
        }
    }
    Ok(())
}

fn to_json(token: &pb::Token) -> Value {
    rights::to_json(&token.name, token.rights.as_ref(), token.expires_unix_ms)
}

fn row(token: pb::Token) -> [String; HEADER.len()] {
    let rights = token.rights.unwrap_or_default();
    let expires = token.expires_unix_ms.map(human::time).unwrap_or_default();
    [token.name, rights::role(&rights).to_owned(), rights.tenant, rights.user, rights.node, expires]
}

/// A misspelt tenant would otherwise pass for one that may take everything.
async fn note_if_unlimited(client: &Client, tenant: &str) {
    let tenants = if tenant.is_empty() { Vec::new() } else { client.tenants().await.unwrap_or_default() };
    let has_own = |it: &&pb::Tenant| it.quota.is_some() && it.name != "*";
    if tenants.iter().any(|it| has_own(&it)) && !tenants.iter().filter(has_own).any(|it| it.name == tenant) {
        let note =
            format!("Unlike others, tenant {tenant:?} has no quota of its own; see `allot quota list`.");
        output::note(printable(&note));
    }
}
