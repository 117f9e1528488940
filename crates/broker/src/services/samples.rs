//! Checks that the samples which a launcher pushes fit their allocation.

use std::collections::BTreeSet;
use std::sync::Arc;

use allotment_api::{Invalid, check, pb};
use allotment_ledger::Allocation;
use allotment_resources::{Name, Sample};

use crate::profiling::Share;

/// In a message, so that it stays readable for a large gang.
const CHOICES_SHOWN: usize = 16;

/// With the node, which may be empty.
pub(super) fn check_call(call: &pb::PushSamplesRequest) -> Result<(Name, Vec<Sample>), Invalid> {
    if call.samples.is_empty() {
        return Err(Invalid::new("samples", "must hold at least one sample"));
    }
    Ok((check::optional_name("node", &call.node)?, check::samples("samples", &call.samples)?))
}

pub(super) fn share(allocation: Arc<Allocation>, node: Name, samples: &[Sample]) -> Result<Share, Invalid> {
    let nodes: BTreeSet<&Name> = allocation.placements.iter().map(|placement| &placement.node).collect();
    let node = match nodes.first() {
        None => return Err(Invalid::new("id", "names an allocation of pools alone, which has no usage")),
        Some(&only) if nodes.len() == 1 && node.is_empty() => only.clone(),
        Some(_) if nodes.contains(&node) => node,
        Some(_) => {
            let problem =
                format_args!("is {node:?}, and must be a node of the allocation: {}", choices(&nodes));
            return Err(Invalid::new("node", problem));
        }
    };
    let share = Share::new(allocation, node);
    let cards: BTreeSet<&Name> = share.placements.iter().flat_map(|it| &it.gpus).map(|gpu| &gpu.id).collect();
    for (at, sample) in samples.iter().enumerate() {
        if let Some(card) = sample.gpus.iter().position(|gpu| !cards.contains(&gpu.id)) {
            let (id, held) = (&sample.gpus[card].id, choices(&cards));
            let problem =
                format_args!("is {id:?}, and must be a card that it holds on {}: {held}", share.node);
            return Err(Invalid::new(format_args!("samples[{at}].gpus[{card}].id"), problem));
        }
    }
    Ok(share)
}

fn choices(names: &BTreeSet<&Name>) -> String {
    let shown = names.iter().take(CHOICES_SHOWN).map(|name| name.as_str()).collect::<Vec<_>>().join(", ");
    match names.len() {
        0 => "there is none".to_owned(),
        1..=CHOICES_SHOWN => shown,
        count => format!("{shown} and {} more", count - CHOICES_SHOWN),
    }
}
