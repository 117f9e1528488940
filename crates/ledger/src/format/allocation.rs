//! An allocation as it is stored. It borrows its texts, so an ending is read without building one.

use std::borrow::Cow;
use std::sync::Arc;

use allotment_resources::{Amounts, Count, GpuAllocated, Name, NameMap, ResourceAllocated, Terms};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Context, Moment, message_pack};
use crate::{Allocation, AllocationDetails, AllocationId, ReplayError, RequestKey, SparseDetails, Time};

/// What many allocations have in common. It is stored once in each batch or piece.
#[derive(Serialize, Deserialize)]
pub(super) struct Shared {
    ledger: u32,
    notice_ms: u64,
    terms: Arc<Terms>,
}

impl Shared {
    pub fn of(allocation: &Allocation) -> Self {
        Self {
            ledger: allocation.id.ledger,
            notice_ms: allocation.notice_ms,
            terms: allocation.terms.clone(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredAllocation<'a> {
    number: u64,
    shared: u32,
    key: &'a str,
    #[serde(with = "postcard::fixint::le")]
    fingerprint: u64,
    /// How long before the entry's moment it was granted, by each clock.
    age_ms: u64,
    unix_age_ms: i64,
    #[serde(borrow)]
    placements: SmallVec<[StoredPlacement<'a>; 1]>,
    /// Its [`AllocationDetails`], if it has any.
    details: Option<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
struct StoredPlacement<'a> {
    node: &'a str,
    /// Unless that is the node's name.
    address: Option<&'a str>,
    amounts: Amounts,
    gpus: Cow<'a, [GpuAllocated]>,
    /// Its [`Unusual`], unless that is the default.
    unusual: Option<Vec<u8>>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Unusual {
    /// Unless there is one.
    processes: Option<u32>,
    part: u32,
    exclusive: bool,
    image: Option<Box<Name>>,
    resources: NameMap<Count>,
}

impl<'a> StoredAllocation<'a> {
    #[inline]
    pub fn new(allocation: &'a Allocation, shared: u32, moment: &Moment<'_>) -> Self {
        let Allocation { id, placements, key, granted_at, granted_unix_ms, details, terms: _, notice_ms: _ } =
            allocation;
        Self {
            number: id.number,
            shared,
            key,
            fingerprint: key.fingerprint,
            age_ms: moment.time.0.wrapping_sub(granted_at.0),
            unix_age_ms: moment.unix_ms.wrapping_sub(*granted_unix_ms),
            placements: match &placements[..] {
                [only] => [StoredPlacement::new(only)].into(),
                all => all.iter().map(StoredPlacement::new).collect(),
            },
            details: details.get().map(message_pack),
        }
    }

    fn shared<'c>(&self, context: &'c Context<'_>) -> Result<&'c Shared, ReplayError> {
        let missing = || ReplayError::Decode("an allocation comes before its terms".to_owned());
        context.shared.get(self.shared as usize).ok_or_else(missing)
    }

    pub fn id(&self, context: &Context<'_>) -> Result<AllocationId, ReplayError> {
        Ok(AllocationId { ledger: self.shared(context)?.ledger, number: self.number })
    }

    pub fn into_live(self, context: &Context<'_>) -> Result<Arc<Allocation>, ReplayError> {
        let (id, Shared { notice_ms, terms, .. }) = (self.id(context)?, self.shared(context)?);
        let details = self.details.as_deref().map(rmp_serde::from_slice::<AllocationDetails>).transpose()?;
        Ok(Arc::new(Allocation {
            id,
            placements: self
                .placements
                .into_iter()
                .map(StoredPlacement::into_live)
                .collect::<Result<_, _>>()?,
            key: RequestKey::new(&terms.tenant, self.key.into(), self.fingerprint),
            terms: terms.clone(),
            granted_at: Time(context.moment.time.0.wrapping_sub(self.age_ms)),
            granted_unix_ms: context.moment.unix_ms.wrapping_sub(self.unix_age_ms),
            notice_ms: *notice_ms,
            details: details.map_or_else(SparseDetails::default, Into::into),
        }))
    }
}

impl<'a> StoredPlacement<'a> {
    #[inline]
    fn new(placement: &'a ResourceAllocated) -> Self {
        let ResourceAllocated { node, address, processes, amounts, gpus, resources, image, exclusive, part } =
            placement;
        let is_usual =
            (*processes, *part, *exclusive) == (1, 0, false) && image.is_none() && resources.is_empty();
        let unusual = || {
            let processes = Some(*processes).filter(|&count| count != 1);
            Unusual {
                processes,
                part: *part,
                exclusive: *exclusive,
                image: image.clone(),
                resources: resources.clone(),
            }
        };
        Self {
            node,
            address: (address != node).then_some(address),
            amounts: *amounts,
            gpus: Cow::Borrowed(gpus),
            unusual: (!is_usual).then(|| message_pack(&unusual())),
        }
    }

    fn into_live(self) -> Result<ResourceAllocated, ReplayError> {
        let Unusual { processes, part, exclusive, image, resources } =
            self.unusual.as_deref().map(rmp_serde::from_slice).transpose()?.unwrap_or_default();
        let node = Name::from(self.node);
        let address = self.address.map_or_else(|| node.clone(), Into::into);
        let (processes, amounts, gpus) = (processes.unwrap_or(1), self.amounts, self.gpus.into());
        Ok(ResourceAllocated { node, address, processes, amounts, gpus, resources, image, exclusive, part })
    }
}
