//! Granting requests, and resizing what is granted.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use allotment_resources::text::format_duration;
use allotment_resources::{Demand, Name, Need, ResourceAllocated, ResourceRequest, Selector};

use crate::RejectionKind::NotNow;
use crate::planner::{Cluster, Miss, Offer, placement};
use crate::schedule::QueuePosition;
use crate::state::Known;
use crate::{
    Alert, AlertKind, Allocation, AllocationChange, AllocationDetails, AllocationId, Change, Decision, Error,
    Ledger, NodeState, Placements, Rejection, RequestKey, Resize, SparseDetails, Wait, Waited, Waiting,
};

impl Ledger {
    /// Grants all of `request` or none. A dry run changes nothing, and its grant has the number 0.
    pub fn request(
        &mut self,
        request: &ResourceRequest,
        key: &RequestKey,
        dry_run: bool,
    ) -> Result<Decision, Error> {
        self.ask(request, key, dry_run, None)
    }

    /// Like `request`, but what cannot start now joins the queue. Without a key, a retry would wait twice.
    pub fn request_or_wait(
        &mut self,
        request: &ResourceRequest,
        key: &RequestKey,
        wait: Wait,
    ) -> Result<Decision, Error> {
        self.schedule.habits.meet(request);
        self.ask(request, key, false, Some(wait))
    }

    /// Finds the nodes of the selector's long lists, so that a request with several can be decided in a short turn.
    pub fn look_up(&self, selector: &Selector) {
        placement::select(&Cluster::new(self.nodes(), self.pools(), &self.schedule), selector);
    }

    fn ask(
        &mut self,
        request: &ResourceRequest,
        key: &RequestKey,
        dry_run: bool,
        wait: Option<Wait>,
    ) -> Result<Decision, Error> {
        if !request.booking.is_empty() {
            self.start_and_end_bookings();
        }
        self.settle();
        if let Some(answer) = self.answer_known(&request.tenant, key, dry_run)? {
            return Ok(answer);
        }
        if request.grace > Some(self.settings.max_grace) {
            let most = format_duration(self.settings.max_grace);
            let problem = format!("is longer than the broker's max_grace; ask for at most {most}");
            return Err(Error::Unfit { field: "request.grace_ms".into(), problem });
        }
        let quota = self.tenants().quota(&request.tenant);
        let mut request = quota.map_or(Cow::Borrowed(request), |quota| quota.complete(request));
        let admitted = if let (Some(pid), Need::Node(demand)) = (request.claim_pid, &request.need) {
            // The rest takes its turn as any request does. The cards do not, since nobody else could have them.
            let (cards, rest) = self.planner().claim(&request, demand, pid)?;
            request = Cow::Owned(rest);
            self.admit(&request, QueuePosition::Last, false)?.and_then(|mut offer| {
                offer.placements[0].gpus = cards;
                self.planner().keep_to_limits(&request, offer)
            })
        } else {
            self.admit(&request, QueuePosition::Last, true)?
        };
        let rejection = match admitted {
            Ok(offer) => return self.grant(&request, key, offer, None, dry_run).map(Decision::Granted),
            Err(miss) => match wait.filter(|_| self.planner().surely_may_wait(&request, &miss)) {
                Some(wait) => return self.enqueue(request.into_owned(), key.clone(), wait, Some(miss)),
                None => self.planner().explain_miss(&request, miss),
            },
        };
        match wait.filter(|&wait| self.may_wait(&request, wait, &rejection)) {
            Some(wait) => self.enqueue(request.into_owned(), key.clone(), wait, None),
            None => {
                if !dry_run {
                    self.learn(&request.need, Err(&rejection));
                }
                Ok(Decision::Rejected(rejection))
            }
        }
    }

    /// Asks the planner, and makes the reservations first if its answer depends on them.
    pub(super) fn admit(
        &mut self,
        request: &ResourceRequest,
        place: QueuePosition,
        may_borrow: bool,
    ) -> Result<Result<Offer, Miss>, Error> {
        let mut admitted = self.planner().admit(request, place, may_borrow);
        if let Ok(Err(Miss::Unplanned)) = admitted {
            self.reserve();
            admitted = self.planner().admit(request, place, may_borrow);
        }
        if let Ok(Err(Miss::Quota(_, takes))) = &mut admitted
            && let Some(takes) = takes.take()
        {
            self.schedule.note_takes(place, *takes);
        }
        if let Ok(Err(Miss::Searched(resume_at))) = admitted {
            self.schedule.note_misfit(place, resume_at);
        }
        admitted
    }

    /// The answer to a key that has been used. `None` for a new one.
    fn answer_known(
        &mut self,
        tenant: &Name,
        key: &RequestKey,
        dry_run: bool,
    ) -> Result<Option<Decision>, Error> {
        let Some(digest) = key.digest() else { return Ok(None) };
        let text = || Name::clone(key);
        let known = self.keys().get(tenant, digest, self.allocations());
        if let Some(Known::Whole(used)) = known {
            let (id, fingerprint) = (self.id_of(used.number).unwrap_or_default(), used.fingerprint);
            return match self.allocation(id) {
                _ if fingerprint != key.fingerprint => {
                    Err(Error::KeyConflict { key: text(), id, fingerprint })
                }
                Some(_) => Ok(Some(self.repeat(id, dry_run))),
                None => Err(Error::AlreadyEnded { key: text(), id }),
            };
        }
        if known.is_some() {
            return Err(Error::KeyUsed(text()));
        }
        if let Some(waiting) = self.waitlist().with_key(digest).cloned() {
            return match waiting.key.fingerprint {
                fingerprint if fingerprint != key.fingerprint => {
                    Err(Error::KeyWaits { key: text(), id: waiting.id, fingerprint })
                }
                _ if dry_run => Ok(Some(self.still_waits(waiting))),
                _ => self.collect(waiting.id).map(Some),
            };
        }
        if self.keys().has_room_for(tenant, self.settings.max_recent_keys) {
            Ok(None)
        } else {
            Err(Error::TooManyKeys)
        }
    }

    /// The holder counts its lease from this call, as it cannot tell which try was granted.
    pub(super) fn repeat(&mut self, id: AllocationId, dry_run: bool) -> Decision {
        let renewal = if dry_run { self.planner().standing(id) } else { self.renew(id, None) };
        Decision::Repeated(self.allocations().live(id.number), renewal)
    }

    pub(super) fn grant(
        &mut self,
        request: &ResourceRequest,
        key: &RequestKey,
        offer: Offer,
        waiting: Option<&Waiting>,
        dry_run: bool,
    ) -> Result<Arc<Allocation>, Error> {
        let (Offer { mut placements, rules, borrowed, terms }, number) = (offer, self.next_grant());
        if !dry_run {
            self.learn(&request.need, Ok(&placements));
        }
        placements.shrink_to_fit();
        // Placements go only to ready nodes, but a holder's node may be lost.
        let lost = request.holder.as_ref().and_then(|holder| {
            let id = self.nodes().find(&holder.node)?;
            (self.nodes()[id].record.state == NodeState::Lost).then(|| (id, holder.node.clone()))
        });
        let spare_port = placements.first().and_then(|first| self.planner().spare_port(&first.node, number));
        let is_plain = request.pools.is_empty() && rules.is_empty() && lost.is_none() && !borrowed;
        let details = if is_plain && spare_port.is_none() && waiting.is_none() {
            SparseDetails::default()
        } else {
            let alert = |(_, node): &(_, Name)| Alert {
                node: node.clone(),
                kind: AlertKind::NodeLost,
                gpu: Name::default(),
            };
            SparseDetails::from(AllocationDetails {
                pools: request.pools.clone(),
                alerts: lost.iter().map(alert).collect(),
                rules,
                spare_port,
                borrowed,
                // A job's grant starts its attempt in the same turn.
                waited: waiting.map(|it| Waited {
                    id: it.id,
                    queued_at: it.queued_at,
                    collected: request.job != 0,
                }),
                ..AllocationDetails::default()
            })
        };
        let allocation = Arc::new(Allocation {
            id: AllocationId::new(self.id(), if dry_run { 0 } else { number }),
            placements,
            key: key.clone(),
            terms: terms.unwrap_or_else(|| request.terms.clone()),
            granted_at: self.now(),
            granted_unix_ms: self.unix_ms,
            notice_ms: request.notice_beside(self.settings.notice).as_millis() as u64,
            details,
        });
        allocation.check_size()?;
        if !dry_run {
            self.emit(Change::Allocation(AllocationChange::Granted, allocation.clone()));
            // That node may be an ephemeral one whose other holders have been told to stop.
            if let Some((id, _)) = lost {
                self.silence.look_again(id, self.state.now());
            }
        }
        Ok(allocation)
    }

    /// Lets the policies learn from a request for GPUs that some node could serve.
    fn learn(&mut self, need: &Need, met: Result<&Placements, &Rejection>) {
        let Need::Node(demand @ Demand { gpu: Some(gpu), exclusive: false, .. }) = need else { return };
        let millis = match met {
            Ok(placements) => placements.first().map(ResourceAllocated::gpu_millis),
            Err(rejection) => gpu.amount.millis().filter(|_| rejection.kind == NotNow),
        };
        if let Some(millis) = millis {
            self.mix.observe(demand, millis, self.state.nodes().index());
        }
    }

    /// Makes all of the change or none.
    pub fn resize(&mut self, id: AllocationId, resize: &Resize) -> Result<Decision, Error> {
        self.settle();
        self.reserve();
        let decision = self.planner().resize(id, resize)?;
        let old = self.allocations().live(id.number);
        if let Decision::Granted(new) = &decision
            && new.revision() != old.revision()
        {
            let nodes = |it: &Allocation| BTreeSet::from_iter(it.placements.iter().map(|it| it.node.clone()));
            if old.job != 0 && nodes(&old) != nodes(new) {
                let problem =
                    format!("would change the nodes of a task of job {}; resize within them", old.job);
                return Err(Error::Unfit { field: "placements".into(), problem });
            }
            self.emit(Change::Allocation(AllocationChange::Resized, new.clone()));
            old.details.alerts.iter().for_each(|alert| self.remove_if_departed(&alert.node));
        }
        Ok(decision)
    }
}
