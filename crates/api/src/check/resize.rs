//! Checks a `ResizeRequest`.

use allotment_ledger::{MAX_PLACEMENTS, PlacementChange, Resize};
use allotment_resources::limits::{MAX_GPUS, MAX_GPUS_ASKED, MAX_PROCESSES};
use allotment_resources::{Amounts, GpuMillis, Need, Parts};

use super::{
    Checked, Invalid, Within, at_most, counts_or_zeros, each, gang, hash_of_encoding, names, optional,
    optional_name,
};
use crate::{HasAmounts, pb};

pub fn resize(resize: &pb::ResizeRequest) -> Checked<Resize> {
    at_most("placements", resize.placements.len(), MAX_PLACEMENTS)?;
    let add = resize.add.as_ref().map(|part| gang::bare_part(part, None)).transpose().within("add")?;
    if add.is_some() && !resize.placements.is_empty() {
        return Err(Invalid::new("add", "does not go with placements; resize twice"));
    }
    if add.is_none()
        && resize.placements.is_empty()
        && resize.pools.is_empty()
        && resize.walltime_ms.is_none()
    {
        return Err(Invalid::new(
            "placements",
            "is empty, as are pools, add and walltime_ms; say what is to change",
        ));
    }
    Ok(Resize {
        memory_in_use: Vec::new(),
        revision: resize.revision,
        placements: each("placements", &resize.placements, |one, _| change(one))?,
        pools: counts_or_zeros("pools", &resize.pools)?,
        add: add
            .map_or(Need::NoNode, |part| Need::Parts(Box::new(Parts { parts: vec![part], within: None }))),
        walltime: super::duration("walltime_ms", resize.walltime_ms)?,
        fingerprint: hash_of_encoding(resize),
    })
}

fn change(change: &pb::PlacementChange) -> Checked<PlacementChange> {
    let card = GpuMillis::CARD.0;
    let which = PlacementChange {
        node: optional_name("node", &change.node)?,
        part: optional("part", change.part, 0..=i32::MAX as u64)?.map(|part| part as u32),
        release: change.release,
        ..PlacementChange::default()
    };
    let checked = PlacementChange {
        processes: optional("processes", change.processes, 1..=MAX_PROCESSES)?.map(|count| count as u32),
        amounts: Amounts::try_from_fn(|it| optional(it.field(), change.amount(it), 0..=it.most()))?,
        gpu: optional("gpu_millis", change.gpu_millis, 0..=MAX_GPUS_ASKED * card)?.map(GpuMillis),
        release_gpus: names("release_gpus", &change.release_gpus, MAX_GPUS)?,
        resources: counts_or_zeros("resources", &change.resources)?,
        ..which.clone()
    };
    if checked.release && checked != which {
        return Err(Invalid::new("release", "does not go with an amount; set one of them"));
    }
    match checked.gpu {
        Some(_) if !checked.release_gpus.is_empty() => {
            Err(Invalid::new("gpu_millis", "does not go with release_gpus; set one of them"))
        }
        Some(GpuMillis(millis)) if millis > card && !millis.is_multiple_of(card) => {
            Err(Invalid::new("gpu_millis", format_args!("is {millis}; give whole cards, or a part of one")))
        }
        _ => Ok(checked),
    }
}
