//! Pools, quotas, accounts, verdicts, and the start of a restored ledger.

use std::sync::Arc;

use allotment_resources::{Count, Name, Verdict};

use crate::state::RETIRED;
use crate::{
    Change, Error, Hours, JobChange, Ledger, MAX_POOLS, MAX_TENANTS, MeasuredUse, NodeChange, NodeRecord,
    Pool, Quota, Rule, View,
};

/// The reason of each node that a restore drains.
pub const RESTORED: &str = "restored from a backup, which knows no later grants";

impl Ledger {
    /// Creates a pool or changes its capacity, also to less than is granted. It opens one that is drained.
    pub fn set_pool(&mut self, name: &Name, capacity: Count) -> Result<Pool, Error> {
        match self.pools().find(name) {
            None if self.pools().len() >= MAX_POOLS => return Err(Error::TooManyPools),
            Some(pool) if pool.stock.capacity == capacity && !pool.drained => {}
            _ => self.emit(Change::PoolSet(name.clone(), capacity)),
        }
        Ok(self.pools().get(name))
    }

    pub fn remove_pool(&mut self, name: &Name) -> Result<(), Error> {
        let stock = self.pools().find(name).ok_or_else(|| Error::UnknownPool(name.clone()))?.stock;
        if stock.granted().0 > 0 {
            return Err(Error::PoolInUse { pool: name.clone(), granted: stock.granted().0 });
        }
        self.emit(Change::PoolRemoved(name.clone(), stock.capacity));
        Ok(())
    }

    /// An empty quota is removed. Allocations that a new one would not have allowed stand.
    pub fn set_quota(&mut self, tenant: &Name, quota: Quota) -> Result<(), Error> {
        let quota = (quota != Quota::default()).then(|| Arc::new(quota));
        match self.quota(tenant) {
            old if old == quota.as_ref() => {}
            None if self.tenants().quotas() >= MAX_TENANTS => return Err(Error::TooManyTenants),
            _ => self.emit(Change::Quota(tenant.clone(), quota)),
        }
        Ok(())
    }

    /// Accounts learn the date from events. After an outage, this makes one before a day is mistaken.
    pub(super) fn note_date(&mut self) {
        if self.tenants().mistakes_date(self.now(), self.unix_ms) {
            let Some(live) = self.allocations().after(0).next() else { return };
            let nothing = MeasuredUse { user: live.user.clone(), hours: Hours::default() };
            self.emit(Change::Used(live.tenant.clone(), Box::new(nothing)));
        }
    }

    /// Adds what the allocations of a tenant's user were measured to use.
    pub fn record_use(&mut self, tenant: &Name, user: &Name, hours: Hours) {
        // Either may have been retired since the samples were taken.
        let user = if self.tenants().user_account(tenant, user).is_some() { user } else { &RETIRED };
        let account = self.tenants().account(tenant).or_else(|| self.tenants().account(&RETIRED));
        if let Some(account) = account.filter(|_| hours != Hours::default()) {
            self.emit(Change::Used(
                account.tenant.clone(),
                Box::new(MeasuredUse { user: user.clone(), hours }),
            ));
        }
    }

    /// Gives the rule at that position a verdict, under the rule's name. A final status stands: only a
    /// verdict with the same status replaces its words.
    pub fn judge(&mut self, number: u64, rule: usize, verdict: Verdict) {
        let Some((allocation, _)) = self.state.live_or_ended(number) else { return };
        let (Some(Rule { verdict: old, .. }), Ok(at)) =
            (allocation.details.rules.get(rule), u8::try_from(rule))
        else {
            return;
        };
        let verdict = Verdict { name: old.name.clone(), ..verdict };
        if verdict != *old && (!old.status.is_final() || verdict.status == old.status) {
            let judged = allocation.with(|details| details.rules[rule].verdict = verdict);
            self.emit(Change::Judged(at, Arc::new(judged)));
        }
    }

    /// Becomes the ledger `id`, whose grants and events count on from `floor`, drains its nodes and pools, and
    /// holds its jobs, whose tasks may have run since the backup.
    /// It gives the state that the events of those drains follow.
    ///
    /// # Panics
    /// If `floor` is below [`highest_number`](crate::State::highest_number).
    pub fn start_over(&mut self, id: u64, floor: u64) -> View {
        self.state.start_over(id, floor);
        let start = self.view();
        self.act_for(&"restore".into());
        // An operator's own drain keeps its reason, and so outlasts the undraining of these.
        for node in start.nodes().filter(|node| node.record.drained.is_none()) {
            let drained = NodeRecord { drained: Some(RESTORED.into()), ..NodeRecord::clone(&node.record) };
            self.emit_node(NodeChange::Drained, drained);
        }
        for job in start.jobs.after(0).filter(|job| !job.state().has_ended()) {
            self.record_job(job.spec.request.terms.clone(), JobChange::Held(true));
        }
        start
    }

    /// A node that turns up soon after a restore may have joined the old ledger after the backup, and have
    /// grants of it. After a longer silence, the old ledger too would have given the node up.
    pub(super) fn newcomers_drain(&self) -> Option<Name> {
        self.restored_at().filter(|&at| self.now() < at + self.settings.lost_after).map(|_| RESTORED.into())
    }
}
