//! The part of an allocation that most do without. It takes no memory and one stored byte until it is used.

use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;

use allotment_resources::{Count, Holder, Name, NameMap};
use serde::{Deserialize, Serialize};

use crate::{Alert, LastResize, Rule, Waited};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AllocationDetails {
    pub pools: NameMap<Count>,
    pub tags: NameMap<Name>,
    pub priority: i32,
    /// The reason, once it is revoked.
    pub revoked: Option<Name>,
    /// Sorted.
    pub alerts: Box<[Alert]>,
    pub holder: Option<Box<Holder>>,
    pub last_resize: Option<Box<LastResize>>,
    pub rules: Box<[Rule]>,
    /// These two have a lease, and may be revoked for a waiting request.
    pub preemptible: bool,
    /// It is beyond its tenant's quota.
    pub borrowed: bool,
    pub waited: Option<Waited>,
    /// Its launcher stops the work when it is revoked, and says when that is done.
    #[serde(default)]
    pub supervised: bool,
    /// Set where the usual port was taken.
    #[serde(default)]
    pub spare_port: Option<u16>,
}

static NONE: LazyLock<AllocationDetails> = LazyLock::new(AllocationDetails::default);

/// Reads and writes as an [`AllocationDetails`].
#[derive(Debug, Clone, Default, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SparseDetails(Option<Box<AllocationDetails>>);

impl SparseDetails {
    pub(crate) fn weight(&self) -> usize {
        self.0.as_ref().map_or(0, |details| {
            let alerts = details.alerts.iter().map(|it| size_of::<Alert>() + it.node.len() + it.gpu.len());
            size_of::<AllocationDetails>()
                + alerts.sum::<usize>()
                + details.revoked.as_ref().map_or(0, Name::len)
                + details.tags.weight(Name::len)
                + details.pools.weight(|_| 0)
                + details.rules.iter().map(Rule::weight).sum::<usize>()
        })
    }
}

impl From<AllocationDetails> for SparseDetails {
    fn from(details: AllocationDetails) -> Self {
        let AllocationDetails {
            pools,
            tags,
            priority,
            revoked,
            alerts,
            holder,
            last_resize,
            rules,
            preemptible,
            borrowed,
            waited,
            supervised,
            spare_port,
        } = &details;
        let is_used = !(pools.is_empty() && tags.is_empty() && alerts.is_empty() && rules.is_empty())
            || (*priority != 0 || revoked.is_some() || holder.is_some() || last_resize.is_some())
            || (*preemptible || *borrowed || waited.is_some() || *supervised || spare_port.is_some());
        Self(is_used.then(|| Box::new(details)))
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
