//! `allot whoami`: whom the broker takes this caller for.

use allotment_client::{Brokers, pb};
use allotment_resources::text::printable;

use crate::args::connect::ClientArgs;
use crate::{
    args::rights,
    print::{human, output},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  allot whoami
  allot whoami --token-file ci.token --json")]
pub struct Args {
    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(Args { connection }: Args) -> anyhow::Result<()> {
    print(&connection.client().caller().await?, &connection.brokers, connection.json)
}

pub fn print(caller: &pb::GetCallerResponse, brokers: &Brokers, json: bool) -> anyhow::Result<()> {
    if json {
        let rights = caller.rights.as_ref();
        return output::print_json(&rights::to_json(&caller.name, rights, caller.expires_unix_ms));
    }
    let until = caller.expires_unix_ms.map(|end| format!(", until {}", human::time(end))).unwrap_or_default();
    let role = rights::describe(caller.rights.as_ref());
    output::print_line(printable(&format!("At {brokers}, {} is {role}{until}.", caller.name)))
}
