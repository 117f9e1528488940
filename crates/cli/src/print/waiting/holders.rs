//! Who holds what a blocked request lacks. The broker lists only what the caller's role may see.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use allotment_api::{HasAmounts, pb};
use allotment_client::{Client, Error, Filter, NodeFilter};
use allotment_resources::Amount;
use jiff::Timestamp;

use crate::print::{human, output, table};

/// The rejection is the answer, and this must not hold it up for long.
const PATIENCE: Duration = Duration::from_secs(2);
/// With more nodes or allocations than one page, only the nearest node's holders are fetched.
const SMALL: i64 = 1000;
/// With more allocations, none are: the broker goes through them all to apply a filter.
const LARGE: i64 = 100_000;
const SHOWN: usize = 8;
const HEADER: [&str; 7] = ["ID", "USER", "TENANT", "NODES", "HOLDS", "AGE", "ENDS"];

/// Something that allocations hold.
enum Resource<'a> {
    /// Any part of a node, where it is wanted or held whole; or a place among a quota's allocations.
    Anything,
    Amount(Amount),
    Gpu,
    Named(&'a str),
    Pool(&'a str),
}

impl<'a> Resource<'a> {
    /// By the name of a constraint, or of a quota's field.
    fn of(name: &'a str) -> Option<Self> {
        let amount = Amount::ALL.into_iter().find(|amount| name == amount.name() || name == amount.field());
        Some(match name {
            _ if let Some(amount) = amount => Self::Amount(amount),
            "exclusive" | "not_held" | "allocations" => Self::Anything,
            "gpus" | "gpu_millis" | "gpu_shares" | "gpu_memory" => Self::Gpu,
            _ => match name.split_once([':', '.'])? {
                ("resource" | "resources", name) => Self::Named(name),
                ("pools", name) => Self::Pool(name),
                _ => return None,
            },
        })
    }

    fn held(&self, amounts: &pb::Amounts, allocation: &pb::Allocation) -> i64 {
        match self {
            Self::Anything => i64::from(*amounts != pb::Amounts::default()),
            Self::Amount(amount) => amounts.amount(*amount).unwrap_or(0),
            Self::Gpu => amounts.gpu_millis,
            Self::Named(name) => amounts.resources.get(*name).copied().unwrap_or(0),
            Self::Pool(name) => allocation.pools.get(*name).copied().unwrap_or(0),
        }
    }
}

/// Says nothing if no allocation is in the way, or the broker does not tell.
pub async fn note(client: &Client, request: &pb::ResourceRequest, rejection: &pb::Rejection) {
    if let Ok(Ok(Some(text))) = tokio::time::timeout(PATIENCE, describe(client, request, rejection)).await {
        output::note(text);
    }
}

async fn describe(
    client: &Client,
    request: &pb::ResourceRequest,
    rejection: &pb::Rejection,
) -> Result<Option<String>, Error> {
    let short = short(rejection);
    if rejection.kind() != pb::RejectionKind::NotNow || short.is_empty() {
        return Ok(None);
    }
    let status = client.status().await?;
    if status.allocations > LARGE {
        return Ok(Some("`allot allocations` lists who holds what.".to_owned()));
    }
    let nearest = rejection.near_miss.as_ref().map(|miss| &miss.node);
    let (filter, nodes) = match nearest {
        _ if !rejection.quota.is_empty() => (Filter::new().tenant(tenant(client, request).await?), None),
        None => (Filter::new(), None),
        Some(node) if status.allocations.max(status.nodes) > SMALL => {
            let filter = if rejection.pools.is_empty() { Filter::new().node(node) } else { Filter::new() };
            (filter, Some([node.clone()].into()))
        }
        Some(node) => {
            let part = rejection.part.and_then(|at| request.parts.get(at as usize));
            let mut nodes = suitable_nodes(client, part.unwrap_or(request)).await?;
            nodes.insert(node.clone());
            (Filter::new(), Some(nodes))
        }
    };
    let visible = client.allocations(&filter).await?;
    let mut holders = Vec::new();
    for allocation in &visible {
        let mut placements = allocation.placements.clone();
        placements.extend(allocation.companions.iter().filter_map(|it| it.placement.clone()));
        placements.retain(|it| nodes.as_ref().is_none_or(|nodes| nodes.contains(&it.node)));
        let amounts = human::sum(&placements);
        let held: Vec<_> = short.iter().map(|resource| resource.held(&amounts, allocation)).collect();
        if held.iter().any(|&amount| amount > 0) {
            let is_nearest = placements.iter().any(|it| Some(&it.node) == nearest);
            holders.push((Reverse((is_nearest, held)), allocation, placements));
        }
    }
    if holders.is_empty() {
        let is_hidden = filter == Filter::new() && status.allocations > visible.len() as i64;
        let hidden = "Your role does not show other tenants' allocations, which may hold it.";
        return Ok(is_hidden.then(|| hidden.to_owned()));
    }
    holders.sort_by(|a, b| a.0.cmp(&b.0));
    let rows = holders.iter().take(SHOWN).map(|(_, allocation, held)| row(allocation, held));
    let more = human::when(holders.len() > SHOWN, &format!("and {} more", holders.len() - rows.len()));
    Ok(Some(human::section("Held by:", &human::join("\n", [table::columns(HEADER, rows), more]))))
}

fn short(rejection: &pb::Rejection) -> Vec<Resource<'_>> {
    let of_nodes = rejection.near_miss.iter().flat_map(|miss| &miss.shortfalls);
    let named = of_nodes.chain(&rejection.quota).filter_map(|shortfall| Resource::of(&shortfall.name));
    named.chain(rejection.pools.iter().map(|pool| Resource::Pool(&pool.name))).collect()
}

/// The one that the broker gives the request.
async fn tenant(client: &Client, request: &pb::ResourceRequest) -> Result<String, Error> {
    let own = client.caller().await?.rights.unwrap_or_default().tenant;
    let named = [request.tenant.clone(), own].into_iter().find(|tenant| !tenant.is_empty());
    Ok(named.unwrap_or_else(|| "default".to_owned()))
}

/// Those of the right kind and state, whatever they have free.
async fn suitable_nodes(client: &Client, request: &pb::ResourceRequest) -> Result<BTreeSet<String>, Error> {
    let filter = NodeFilter::new().selector(&request.selector).state(pb::NodeState::Ready);
    let has_cards = |node: &pb::Node| {
        request.gpu.as_ref().is_none_or(|wanted| {
            let is_wanted = |model: &str| wanted.models.iter().any(|it| it.eq_ignore_ascii_case(model));
            node.gpus.iter().any(|card| wanted.models.is_empty() || is_wanted(&card.model))
        })
    };
    let has_image = |node: &pb::Node| request.image.is_empty() || node.images.contains(&request.image);
    let nodes = client.nodes(&filter).await?.into_iter();
    Ok(nodes
        .filter(|node| !node.drained && has_cards(node) && has_image(node))
        .map(|node| node.name)
        .collect())
}

fn row(allocation: &pb::Allocation, placements: &[pb::ResourceAllocated]) -> [String; HEADER.len()] {
    let age = Timestamp::now().as_millisecond() - allocation.granted_unix_ms;
    let ends = match allocation.walltime_ms {
        _ if allocation.revoked => "once it has stopped (revoked)".to_owned(),
        Some(walltime) => format!("within {}", human::age(walltime - age)),
        None if allocation.holder.is_some() => "with its command".to_owned(),
        None if allocation.ttl_ms.is_some() => "when no longer renewed".to_owned(),
        None => "only when released".to_owned(),
    };
    let nodes: BTreeSet<_> = placements.iter().map(|it| it.node.as_str()).collect();
    [
        allocation.id.clone(),
        allocation.user.clone(),
        allocation.tenant.clone(),
        human::some_of(nodes.into_iter()),
        human::amounts_and_pools(Some(&human::sum(placements)), &allocation.pools),
        human::age(age),
        ends,
    ]
}
