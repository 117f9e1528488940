//! The connections of a client's waiting requests.
//!
//! Each holds a stream open, and a broker takes 4,096 on one connection. So they have connections of their
//! own, where they cannot hold up a renewal or a release.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::Client;

/// Half of a broker's limit, since a stream that has ended counts until both ends know it.
const WAITS_PER_LANE: usize = 2048;

/// A lane closes with its last request.
#[derive(Debug, Default)]
pub(crate) struct Lanes(Mutex<Vec<Weak<Client>>>);

impl Lanes {
    pub(super) fn join(&self, client: &Client) -> Arc<Client> {
        let mut lanes = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        lanes.retain(|lane| lane.strong_count() > 0);
        let roomy = lanes.iter().filter(|lane| lane.strong_count() < WAITS_PER_LANE).find_map(Weak::upgrade);
        roomy.unwrap_or_else(|| {
            let lane = Arc::new(client.twin());
            lanes.push(Arc::downgrade(&lane));
            lane
        })
    }
}
