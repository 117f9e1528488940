//! The variables of a command that this process starts.

use std::path::Path;

use allotment_client::{Client, pb};
use allotment_supervisor::{
    Machine, Share,
    confinement::Opened,
    variables::{self, Environment, Surroundings, Variables},
};

use super::place::Here;
use crate::args::connect::ClientArgs;

pub async fn cuda_indexes(
    share: &Share,
    cgroup: &Opened,
    client: &Client,
    machine: &Machine,
) -> Option<Vec<i32>> {
    if share.gpus.is_empty() {
        return None;
    }
    // Asked anew, since a card that comes or goes moves the others.
    let here = Here::find(client, machine).await.ok();
    let has_them = |node: &&pb::Node| share.node().is_none_or(|name| node.name == name);
    let node = here.as_ref().and_then(|here| here.beside().find(has_them));
    let cards = node.filter(|node| variables::lists_cards_by_bus(&node.labels)).map(|node| &node.gpus[..]);
    variables::cuda_indexes(&Environment::own(), share, cgroup, cards)
}

pub fn of(
    share: &Share,
    cgroup: &Opened,
    indexes: Option<Vec<i32>>,
    client: &Client,
    hostfile: Option<&Path>,
) -> anyhow::Result<Variables> {
    let brokers = Some(client.brokers().to_string());
    variables::of(
        &Environment::own(),
        share,
        cgroup,
        Surroundings { indexes, brokers, hostfile, remote_shell: None },
    )
}

pub fn changes(variables: Variables, connection: &ClientArgs) -> Variables {
    let mut changes = Environment::own().changes(variables);
    changes.extend(connection.variables().into_iter().map(|(name, value)| (name.to_owned(), value)));
    changes
}
