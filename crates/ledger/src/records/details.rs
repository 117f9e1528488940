//! The part of an allocation that most do without. It takes no memory until it is used.

use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;

use allotment_resources::{Count, Name, NameMap};
use serde::{Deserialize, Serialize};

use crate::{Alert, LastResize, Rule, Waited, WaitingId};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AllocationDetails {
    pub pools: NameMap<Count>,
    /// The reason, once it is revoked.
    pub revoked: Option<Name>,
    /// Sorted.
    pub alerts: Box<[Alert]>,
    pub last_resize: Option<Box<LastResize>>,
    pub rules: Box<[Rule]>,
    /// It is beyond its tenant's quota, so it has a lease and may be revoked for a waiting request.
    pub borrowed: bool,
    pub waited: Option<Waited>,
    /// Set where the usual port was taken.
    pub spare_port: Option<u16>,
    /// Set where that is why it is revoked. The default id stands for a booking.
    pub preempted_for: Option<WaitingId>,
}

static NONE: LazyLock<AllocationDetails> = LazyLock::new(AllocationDetails::default);

/// Reads and writes as an [`AllocationDetails`].
#[derive(Debug, Clone, Default, Eq)]
pub struct SparseDetails(Option<Box<AllocationDetails>>);

impl SparseDetails {
    pub(crate) fn get(&self) -> Option<&AllocationDetails> {
        self.0.as_deref()
    }

    pub(crate) fn weight(&self) -> usize {
        self.0.as_ref().map_or(0, |details| {
            let alerts = details.alerts.iter().map(|it| size_of::<Alert>() + it.node.len() + it.gpu.len());
            size_of::<AllocationDetails>()
                + alerts.sum::<usize>()
                + details.revoked.as_ref().map_or(0, Name::len)
                + details.pools.weight(|_| 0)
                + details.rules.iter().map(Rule::weight).sum::<usize>()
        })
    }
}

impl From<AllocationDetails> for SparseDetails {
    fn from(details: AllocationDetails) -> Self {
        Self((details != *NONE).then(|| Box::new(details)))
    }
}

impl Deref for SparseDetails {
    type Target = AllocationDetails;

    fn deref(&self) -> &AllocationDetails {
        self.0.as_deref().unwrap_or(&NONE)
    }
}

impl DerefMut for SparseDetails {
    fn deref_mut(&mut self) -> &mut AllocationDetails {
        self.0.get_or_insert_default()
    }
}

impl PartialEq for SparseDetails {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}
