//! What a run tells the runs inside it, in a file that lasts as long as it does.

use std::{env, fs, path::PathBuf};

use allotment_api::{HasAmounts, check, pb};
use allotment_client::Client;
use allotment_resources::limits::MAX_PARTS;
use allotment_supervisor::ALLOCATION_VARIABLE;
use prost::Message;

use super::amounts::Amounts;
use allotment_supervisor::{Share, variables::SCOPE_VARIABLE};

use crate::commands::run::place;

#[derive(Clone, Message)]
pub struct Scope {
    #[prost(message, required, tag = 1)]
    pub share: Share,
    /// What this run and those around it hold, as a request with parts. None of it comes free for a run inside.
    #[prost(message, required)]
    pub held: pb::ResourceRequest,
    #[prost(string)]
    brokers: String,
}

impl Scope {
    /// `granted` is the run's own allocation or the one that it joins, and `outer` the scope that it is in.
    pub fn new(share: Share, granted: Option<&Share>, outer: Option<&Self>, client: &Client) -> Self {
        let mut held = outer.map(|outer| outer.held.clone()).unwrap_or_default();
        if let Some(granted) = granted {
            let others = granted.allocation.placements.iter().filter(|it| Some(&*it.node) != granted.node());
            held.parts.extend(granted.placements().chain(others).take(MAX_PARTS).map(as_part));
            add_pools(&mut held, granted.allocation.pools.clone());
        }
        Self { share, held, brokers: client.brokers().to_string() }
    }

    /// That of the run around this process, if it is on the same cluster.
    pub async fn enclosing(client: &Client) -> Option<(Self, PathBuf)> {
        let path = PathBuf::from(env::var_os(SCOPE_VARIABLE)?);
        let scope = Self::decode(&*fs::read(Some(&path).filter(|path| path.is_file())?).ok()?).ok()?;
        let id = &scope.share.allocation.id;
        let is_current = env::var(ALLOCATION_VARIABLE).is_ok_and(|current| current == *id);
        // Another address may lead to the same broker.
        let is_ours = scope.brokers == client.brokers().to_string() || client.allocation(id).await.is_ok();
        (is_current && is_ours).then_some((scope, path))
    }

    pub fn amounts(&self) -> Amounts {
        Amounts::of_share(&self.share)
    }

    /// A request that fits only if `request` can be granted while all of the enclosing runs go on.
    pub fn beside(&self, request: &pb::ResourceRequest) -> pb::ResourceRequest {
        let (terms, part) = check::split_terms(request);
        let mut both = pb::ResourceRequest { key: String::new(), ..terms };
        if !request.parts.is_empty() {
            both.parts.clone_from(&request.parts);
        } else if !place::is_for_pools_alone(request) {
            both.parts.push(part);
        }
        both.parts.extend(self.held.parts.iter().cloned());
        both.parts.truncate(MAX_PARTS);
        add_pools(&mut both, self.held.pools.clone());
        both
    }
}

fn add_pools(request: &mut pb::ResourceRequest, pools: impl IntoIterator<Item = (String, i64)>) {
    for (name, count) in pools {
        let total = request.pools.entry(name).or_default();
        *total = total.saturating_add(count);
    }
}

fn as_part(placement: &pb::ResourceAllocated) -> pb::ResourceRequest {
    let gpu = placement.gpus.first().map(|first| match first.millis {
        1000 => pb::GpuRequest { count: placement.gpus.len() as i32, ..Default::default() },
        millis => pb::GpuRequest { millis, ..Default::default() },
    });
    let (exclusive, resources, units) =
        (placement.exclusive, placement.resources.clone(), placement.amounts());
    let mut part =
        pb::ResourceRequest { exclusive, gpu, resources, ..Default::default() }.with_amounts(|it| units[it]);
    place::pin(&mut part, &placement.node);
    part
}
