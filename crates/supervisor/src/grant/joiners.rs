//! Commands that have joined an allocation, which its owner outlasts before it adds the allocation back.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use tokio::time::{sleep, timeout};

use super::Grant;
use crate::{ALLOCATION_VARIABLE, Moment, locks::Namespace, processes};

const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Above every mark, and a valid offset.
fn byte(id: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    hasher.finish() >> 3 | 1 << 61
}

pub(super) fn announce(id: &str) {
    // In another user namespace this command is only stopped, and not waited for.
    let _ = Namespace::User.announce(byte(id));
}

impl Grant {
    /// `told` is when the grant ran out or was revoked. Those who joined it were told at about the same moment,
    /// and have their own grace. Those on other nodes cannot be seen, so they get all of it.
    pub(crate) async fn outlast_joiners(&self, told: Option<Moment>) {
        let id = &self.allocation.id;
        let is_joined = || Namespace::User.is_announced(byte(id)).unwrap_or(false);
        if !self.owned || (told.is_none() && !is_joined()) {
            return;
        }
        let patience = self.grace() * 3 / 2;
        if told.is_none() {
            // It revokes the allocation, and frees nothing. After a failure they stop when it has ended.
            let _ = timeout(patience, self.client.release(id)).await;
        }
        let killed = told.unwrap_or_else(Moment::now) + patience;
        let may_run = || self.reaches_elsewhere || processes::any_with_variable(ALLOCATION_VARIABLE, id);
        while !killed.has_passed() && (is_joined() || (told.is_some() && may_run())) {
            sleep(LOOK_EVERY).await;
        }
    }
}
