//! Request keys. One is known in full while its allocation lives and among the newest `ended` ones. After
//! that it is `recent` for as long as a client may retry, and then forgotten.

mod ended;
mod places;
mod recent;

use std::sync::Arc;

use allotment_resources::Name;

use serde::{Deserialize, Serialize};

use self::ended::{EndedKeys, Queues};
use self::places::{Place, Places, Stage};
pub use self::recent::RETRY_WINDOW;
pub(crate) use self::recent::RecentBatch;
use self::recent::RecentKeys;
use super::Allocations;
use crate::records::KeyDigest;
use crate::{Allocation, Time};

/// What a key was used for. Packed, since millions of them each lie beside a digest of ten bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C, packed(2))]
pub(crate) struct KeyUse {
    pub number: u64,
    #[serde(with = "postcard::fixint::le")]
    pub fingerprint: u64,
}

impl KeyUse {
    pub fn of(allocation: &Allocation) -> Option<(KeyDigest, Self)> {
        let used = Self { number: allocation.id.number, fingerprint: allocation.key.fingerprint };
        Some((allocation.key.digest()?, used))
    }
}

/// The keys of ended allocations, frozen for a snapshot.
#[derive(Debug, Clone, Default)]
pub(crate) struct StoredKeys {
    pub ended: Queues,
    pub recent: imbl::Vector<Arc<RecentBatch>>,
}

/// How much is known of a key.
#[derive(Debug, PartialEq)]
pub(crate) enum Known {
    Whole(KeyUse),
    Recent,
}

pub(crate) struct Keys {
    places: Places,
    /// From and to, in order. They have yet to be made in `places`, which is quicker for many at once.
    moves: Vec<(KeyDigest, [Place; 2])>,
    ended: EndedKeys,
    recent: RecentKeys,
    /// A replay leaves the places alone, and builds them once at its end.
    is_deferred: bool,
}

impl Keys {
    pub fn new(keep: u64) -> Self {
        let (places, ended, recent) = (Places::with_room_for(0), EndedKeys::new(keep), RecentKeys::default());
        Self { places, moves: Vec::new(), ended, recent, is_deferred: false }
    }

    /// `tenant` is the one that the digest was made with.
    #[inline]
    pub fn get(&self, tenant: &Name, digest: KeyDigest, live: &Allocations) -> Option<Known> {
        let found = self.places.of(digest).filter_map(|place| self.look_in(place, tenant, digest, live));
        // History that was written under a smaller `keep` may have used the key again.
        found.max_by_key(|known| if let Known::Whole(used) = known { used.number } else { 0 })
    }

    #[cold]
    fn look_in(&self, place: Place, tenant: &Name, digest: KeyDigest, live: &Allocations) -> Option<Known> {
        let moves = self.moves.iter().filter(|(moved, _)| *moved == digest);
        let place = moves.fold(place, |place, &(_, [from, to])| if from == place { to } else { place });
        let mut number = place.after(Stage::Live, 0);
        // The numbers of a restored ledger lie far apart, so several may end in the same bits.
        while let Some(next) = number.and_then(|number| live.after(number.saturating_sub(1)).next()) {
            if let Some((_, used)) = KeyUse::of(&next).filter(|(its, _)| *its == digest) {
                return Some(Known::Whole(used));
            }
            let later = next.id.number.checked_add(1)?;
            number = later.checked_add(place.after(Stage::Live, later)?);
        }
        // Format 1 did not say whose a key was.
        let ended =
            [tenant, &Name::default()].into_iter().find_map(|tenant| self.ended.get(tenant, place, digest));
        ended.map(Known::Whole).or_else(|| self.recent.has(place, digest).then_some(Known::Recent))
    }

    pub fn prefetch(&self, digest: KeyDigest) {
        self.places.prefetch(digest);
    }

    pub(super) fn prefetch_queues<'a>(&self, tenants: impl Iterator<Item = &'a Name>) {
        self.ended.prefetch(tenants);
    }

    /// Whether a tenant may use a new key, if at most `most` can be recent. A key is never forgotten early, so
    /// new ones must wait: first those of the tenants that use most.
    pub fn has_room_for(&self, tenant: &Name, most: u64) -> bool {
        let recent = self.recent.len() as u64;
        recent < most / 4 * 3 || (recent < most && !self.ended.is_heavy(tenant))
    }

    pub fn next_due(&self) -> Option<Time> {
        self.recent.next_due()
    }

    pub(super) fn stored(&self) -> StoredKeys {
        StoredKeys { ended: self.ended.queues().clone(), recent: self.recent.batches().clone() }
    }

    /// Their weight in a snapshot, where four recent keys take the room of one that is known in full.
    pub(super) fn records(&self) -> usize {
        self.ended.len() + self.recent.len() / 4
    }

    pub(super) fn admit(&mut self, allocation: &Allocation) {
        if let Some(digest) = allocation.key.digest().filter(|_| !self.is_deferred) {
            self.places.insert(digest, Place::new(Stage::Live, allocation.id.number));
        }
    }

    pub(super) fn end(&mut self, allocation: &Allocation, now: Time) {
        if let Some(entry) = KeyUse::of(allocation) {
            self.push_ended(&allocation.tenant, entry, now);
        }
    }

    pub(super) fn push_ended(&mut self, tenant: &Name, entry: (KeyDigest, KeyUse), now: Time) {
        let live = Place::new(Stage::Live, entry.1.number);
        self.ended.push(tenant, entry, |digest, place, has_left| {
            let from_to = if has_left { [place, self.recent.push(digest, now)] } else { [live, place] };
            self.moves.extend((!self.is_deferred).then_some((digest, from_to)));
        });
        // A replay has no ticks.
        while self.is_deferred && self.recent.pop_due(now).is_some() {}
    }

    pub(super) fn restore_recent(&mut self, batch: Arc<RecentBatch>) {
        self.recent.restore(batch);
    }

    /// Makes the moves, and forgets one batch of recent keys if one is due.
    pub(super) fn tidy(&mut self, now: Time) {
        self.places
            .each(self.moves.drain(..), |places, digest, [from, to]| places.shift(digest, from, Some(to)));
        if let Some((place, batch)) = self.recent.pop_due(now) {
            let digests = batch.digests().map(|digest| (digest, place));
            self.places.each(digests, |places, digest, place| places.shift(digest, place, None));
        }
    }

    pub(super) fn defer_places(&mut self) {
        self.is_deferred = true;
    }

    /// With the `live` allocations, of which there are so `many`.
    pub(super) fn build_places(&mut self, live: impl Iterator<Item = Arc<Allocation>>, many: usize) {
        self.places = Places::with_room_for(many + self.ended.len() + self.recent.len());
        let live = live.filter_map(|it| Some((it.key.digest()?, Place::new(Stage::Live, it.id.number))));
        self.places.each(live, Places::insert);
        self.places.each(self.ended.places(), Places::insert);
        self.places.each(self.recent.places(), Places::insert);
        self.is_deferred = false;
    }
}
