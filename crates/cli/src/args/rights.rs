//! The flags that say what a new credential may do, and how rights are shown.

use std::time::Duration;

use allotment_access::Rights;
use allotment_client::pb;
use serde_json::{Value, json};

use crate::args::flags;
use crate::exit::bad_input;

#[derive(clap::Args)]
pub struct RightsArgs {
    /// What it may do: operator, viewer, launcher, agent or, for a token, join
    #[arg(long)]
    role: String,
    /// A launcher's tenant [default: default]
    #[arg(long, value_name = "NAME", value_parser = flags::text)]
    tenant: Option<String>,
    /// Confine a launcher to this user's allocations
    #[arg(long, value_name = "NAME", value_parser = flags::text)]
    user: Option<String>,
    /// An agent's node [default: the credential's name], or a join token's pattern, such as 'gpu-*'
    #[arg(long, value_name = "NAME", value_parser = flags::text)]
    node: Option<String>,
    /// How long it lasts, such as 90d [default: a token until it is revoked, a certificate ten years]
    #[arg(long, value_name = "DURATION", value_parser = flags::period)]
    pub lifetime: Option<Duration>,
}

impl RightsArgs {
    pub fn rights(&self, name: &str) -> anyhow::Result<pb::Rights> {
        let [tenant, user] = [&self.tenant, &self.user].map(|text| text.as_deref().unwrap_or_default());
        let node = match (&self.node, self.role.trim().to_ascii_lowercase().as_str()) {
            (Some(node), _) => node,
            (None, "agent") => name,
            (None, "join") => {
                return Err(bad_input("a join token needs --node, a pattern such as 'gpu-*' or '*'"));
            }
            (None, _) => "",
        };
        let rights = Rights::from_words(&self.role, tenant, user, node);
        Ok((&rights.map_err(|invalid| bad_input(format_args!("--{invalid}")))?).into())
    }
}

/// The role as a word, also one that is newer than this program.
pub fn role(rights: &pb::Rights) -> &'static str {
    Rights::check(rights).map_or("unknown", |known| known.role())
}

/// As in "is a viewer".
pub fn describe(rights: Option<&pb::Rights>) -> String {
    rights
        .and_then(|rights| Rights::reported(rights).ok())
        .map_or_else(|| "of an unknown role".to_owned(), |known| known.to_string())
}

pub fn to_json(name: &str, rights: Option<&pb::Rights>, expires_unix_ms: Option<i64>) -> Value {
    let rights = rights.cloned().unwrap_or_default();
    json!({
        "name": name,
        "rights": { "role": role(&rights), "tenant": rights.tenant, "user": rights.user, "node": rights.node },
        "expires_unix_ms": expires_unix_ms,
    })
}
