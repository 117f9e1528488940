//! As much of `sacctmgr` and `sshare` as tells a user which account to name. Snakemake stops without them.

use std::ffi::OsString;

use anyhow::{bail, ensure};
use itertools::Itertools;

use crate::text::options::Table;
use crate::text::table::render;
use crate::{CLUSTER, client, explain, name, print};

const TABLE: Table = Table {
    operands: "[list user|association|account [format=FIELDS]]",
    honoured: &["s,associations i,immediate o,format= n,noheader p,parsable P,parsable2 U,Users"],
    advisory: &[],
    refused: &[],
    status: 1,
};

pub async fn run(words: Vec<OsString>) -> anyhow::Result<()> {
    let (options, operands) = TABLE.read_all("", words)?;
    let operands = operands.iter().map(|it| it.to_lowercase()).collect_vec();
    let is_listing = matches!(&operands[..], [verb, kind, ..] if ["list", "show"].contains(&&**verb) && ["user", "assoc", "acc"].iter().any(|it| kind.starts_with(it)));
    ensure!(
        is_listing || name() == "sshare",
        "Allotment only lists your account here; see `allot quota`, `allot token` and `allot usage`"
    );
    let rights = client()?
        .caller()
        .await
        .map_err(|error| anyhow::anyhow!(explain(&error)))?
        .rights
        .unwrap_or_default();
    let format = operands
        .iter()
        .find_map(|it| it.strip_prefix("format="))
        .or(options.get("format"))
        .unwrap_or("cluster,account,user");
    let (mut columns, mut cells) = (Vec::new(), Vec::new());
    for (field, width) in format.split(',').map(|it| it.split_once('%').unwrap_or((it, ""))) {
        let (header, cell) = match &*field.to_lowercase() {
            "account" | "defaultaccount" => ("Account", rights.tenant.clone()),
            "cluster" => ("Cluster", CLUSTER.to_owned()),
            "user" => {
                ("User", Some(rights.user.clone()).filter(|it| !it.is_empty()).unwrap_or_else(super::login))
            }
            _ => bail!("Unknown field '{field}'; there are Account, Cluster and User"),
        };
        columns.push((header, width.parse::<i16>().unwrap_or(10).into()));
        cells.push(cell);
    }
    // A caller with no tenant may name any, which clients gather from an empty list.
    print(&render(&options, &columns, (!rights.tenant.is_empty()).then_some(cells).into_iter()))
}
