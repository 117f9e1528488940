//! A request with its key, as a caller has it.

use allotment_ledger::RequestKey;
use allotment_resources::{Name, ResourceRequest};

/// It reads as its request.
#[derive(Debug, Clone, Default)]
pub struct Keyed {
    pub request: ResourceRequest,
    /// Empty for none.
    pub key: Name,
    pub fingerprint: u64,
}

impl Keyed {
    pub fn request_key(&self) -> RequestKey {
        RequestKey::new(&self.tenant, self.key.clone(), self.fingerprint)
    }
}

impl std::ops::Deref for Keyed {
    type Target = ResourceRequest;

    fn deref(&self) -> &ResourceRequest {
        &self.request
    }
}

impl From<ResourceRequest> for Keyed {
    fn from(request: ResourceRequest) -> Self {
        Self { request, ..Self::default() }
    }
}

impl From<&ResourceRequest> for Keyed {
    fn from(request: &ResourceRequest) -> Self {
        request.clone().into()
    }
}
