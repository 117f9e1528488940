//! A tenant's limits and defaults, and how a request fares under them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use allotment_resources::text::{format_duration, format_millis, printable};
use allotment_resources::{Amount, Bytes, GpuMillis, Millicores, Name, ResourceRequest};
use serde::{Deserialize, Serialize};

use super::{Holdings, Resource};
use crate::{Booking, WaitingId};

/// The tenant whose quota gives every tenant what its own leaves unset.
pub const EVERY_TENANT: &str = "*";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    pub limits: BTreeMap<Resource, u64>,
    pub max_waiting: Option<u64>,
    pub max_priority: Option<i32>,
    pub default_walltime: Option<Duration>,
    pub max_walltime: Option<Duration>,
    pub cpu_per_gpu: Option<Millicores>,
    pub memory_per_gpu: Option<Bytes>,
    /// In thousandths, and not zero.
    pub weight: Option<u64>,
    pub borrow: Option<bool>,
    /// The most that each one user of the tenant may hold.
    #[serde(default)]
    pub user_limits: BTreeMap<Resource, u64>,
    /// The most that its bookings may hold in sum, whatever their times. Each counts as one allocation.
    #[serde(default)]
    pub booked_limits: BTreeMap<Resource, u64>,
    #[serde(default)]
    pub max_booking: Option<Duration>,
}

impl Quota {
    /// With what it leaves unset taken from `other`.
    #[must_use]
    pub fn or(&self, other: &Self) -> Self {
        let over = |own: &BTreeMap<Resource, u64>, other: &BTreeMap<Resource, u64>| {
            other.iter().chain(own).map(|(resource, &most)| (resource.clone(), most)).collect()
        };
        Self {
            limits: over(&self.limits, &other.limits),
            max_waiting: self.max_waiting.or(other.max_waiting),
            max_priority: self.max_priority.or(other.max_priority),
            default_walltime: self.default_walltime.or(other.default_walltime),
            max_walltime: self.max_walltime.or(other.max_walltime),
            cpu_per_gpu: self.cpu_per_gpu.or(other.cpu_per_gpu),
            memory_per_gpu: self.memory_per_gpu.or(other.memory_per_gpu),
            weight: self.weight.or(other.weight),
            borrow: self.borrow.or(other.borrow),
            user_limits: over(&self.user_limits, &other.user_limits),
            booked_limits: over(&self.booked_limits, &other.booked_limits),
            max_booking: self.max_booking.or(other.max_booking),
        }
    }

    /// Fills in what the request leaves open.
    pub(crate) fn complete<'a>(&self, request: &'a ResourceRequest) -> Cow<'a, ResourceRequest> {
        let mut request = Cow::Borrowed(request);
        if let Some(walltime) = self.walltime_to_add(&request) {
            request.to_mut().terms_mut().walltime = Some(walltime);
        }
        if (self.cpu_per_gpu.is_some() || self.memory_per_gpu.is_some())
            && request.need.demands().any(|(it, _)| it.gpu.is_some())
        {
            let omits_cpu = request.omits_cpu;
            for (at, demand) in request.to_mut().need.demands_mut().enumerate() {
                let Some(GpuMillis(millis)) = demand.gpu.as_ref().and_then(|gpu| gpu.amount.millis()) else {
                    continue;
                };
                let scaled = |per_card: u64| per_card.saturating_mul(millis).div_ceil(GpuMillis::CARD.0);
                if let Some(cpu) = self.cpu_per_gpu.filter(|_| omits_cpu >> at & 1 == 1) {
                    demand.amounts[Amount::Cpu] = scaled(cpu.0);
                }
                if let Some(memory) = self.memory_per_gpu.filter(|_| demand.amounts[Amount::Memory] == 0) {
                    demand.amounts[Amount::Memory] = scaled(memory.0);
                }
            }
        }
        request
    }

    /// The terms that it does not allow, whatever is free.
    pub(crate) fn forbids(&self, priority: i32, walltime: Option<Duration>) -> Vec<Excess> {
        let priority = self
            .max_priority
            .filter(|&most| priority > most)
            .map(|most| Excess::Priority { asked: priority, most });
        let walltime = walltime.zip(self.max_walltime).filter(|(asked, most)| asked > most);
        priority.into_iter().chain(walltime.map(|(asked, most)| Excess::Walltime { asked, most })).collect()
    }

    /// The limits that `more` would pass. `own` is the tenant's and the user's, without what is borrowed.
    pub(crate) fn excesses(&self, user: &Name, own: &[Holdings; 2], more: &Holdings) -> Vec<Excess> {
        let mut all = excesses(&self.limits, None, &own[0], more);
        all.extend(excesses(&self.user_limits, Some(user), &own[1], more));
        all
    }

    /// The limits that a booking of `more` would pass, beside the tenant's `others`. Where the quota says nothing of
    /// bookings, its other limits hold for them, or a booking would be a way round those.
    pub(crate) fn booking_excesses<'a>(
        &self,
        booking: &Booking,
        others: impl Iterator<Item = &'a Booking>,
        more: &Holdings,
    ) -> Vec<Excess> {
        let is_for_one = |it: &Booking| it.users.is_empty() && !it.whole_tenant;
        let (user, mut booked, mut meanwhile) =
            (&booking.request.user, Holdings::default(), Holdings::default());
        for other in others {
            let holdings = other.holdings();
            booked.add(&holdings);
            let overlaps =
                other.from_unix_ms < booking.until_unix_ms && booking.from_unix_ms < other.until_unix_ms;
            if overlaps && is_for_one(other) && other.request.user == *user {
                meanwhile.add(&holdings);
            }
        }
        let mut all = self.excesses(user, &Default::default(), more);
        all.retain(|it| is_for_one(booking) || matches!(it, Excess::Amount { user: None, .. }));
        let of_user = self.user_limits.iter().filter(|_| all.is_empty() && is_for_one(booking));
        let usual =
            self.limits.iter().filter(|(it, _)| all.is_empty() && !self.booked_limits.contains_key(it));
        let of_tenant = self.booked_limits.iter().chain(usual).map(|limit| (limit, &booked, false));
        let limits = of_tenant.chain(of_user.map(|limit| (limit, &meanwhile, true)));
        let in_sum = limits.filter_map(|((resource, &most), had, is_of_user)| {
            let (resource, asked, held) = (resource.clone(), more.get(resource), had.get(resource));
            (asked > most.saturating_sub(held)).then_some(Excess::Booked {
                resource,
                asked,
                held,
                most,
                is_of_user,
            })
        });
        let (asked, in_sum) = (booking.length(), in_sum.collect::<Vec<_>>());
        let too_long = self.max_booking.or(self.max_walltime).filter(|&most| asked > most);
        all.extend(in_sum.into_iter().chain(too_long.map(|most| Excess::BookingLength { asked, most })));
        all
    }

    /// A request that names a booking gets its walltime when it is granted, since the booking may end sooner.
    pub(crate) fn walltime_to_add(&self, request: &ResourceRequest) -> Option<Duration> {
        self.usual_walltime().filter(|_| request.walltime.is_none() && request.booking.is_empty())
    }

    /// For a request that has none.
    pub(crate) fn usual_walltime(&self) -> Option<Duration> {
        self.default_walltime.into_iter().chain(self.max_walltime).min()
    }

    /// By the tenant's holdings, and the user's.
    pub(crate) fn cpu_left(&self, own: &[Holdings; 2]) -> Option<u64> {
        let (cpu, both) =
            (Resource::Amount(Amount::Cpu), [&self.limits, &self.user_limits].into_iter().zip(own));
        both.filter_map(|(limits, own)| Some(limits.get(&cpu)?.saturating_sub(own.get(&cpu)))).min()
    }

    pub(crate) fn has_limits(&self) -> bool {
        !self.limits.is_empty() || !self.user_limits.is_empty()
    }

    pub(crate) fn lends(&self) -> bool {
        self.borrow == Some(true)
    }
}

fn excesses(
    limits: &BTreeMap<Resource, u64>,
    user: Option<&Name>,
    own: &Holdings,
    more: &Holdings,
) -> Vec<Excess> {
    let excesses = limits.iter().filter_map(|(resource, &most)| {
        let (asked, held) = (more.get(resource), own.get(resource));
        (asked > most.saturating_sub(held)).then(|| Excess::Amount {
            resource: resource.clone(),
            asked,
            held,
            most,
            user: user.cloned(),
        })
    });
    excesses.collect()
}

/// One limit of a quota that a request would pass.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Excess {
    Amount {
        resource: Resource,
        asked: u64,
        held: u64,
        most: u64,
        /// Who holds `held`, if the limit is on each user.
        user: Option<Name>,
    },
    /// There is room, and an earlier request of the tenant waits for it.
    Kept {
        resource: Resource,
        by: WaitingId,
    },
    Priority {
        asked: i32,
        most: i32,
    },
    Walltime {
        asked: Duration,
        most: Duration,
    },
    Waiting {
        most: u64,
    },
    /// As `Amount`, of the tenant's bookings.
    Booked {
        resource: Resource,
        asked: u64,
        held: u64,
        most: u64,
        /// The limit is on each user, and `held` is of that user's own bookings at the same time.
        is_of_user: bool,
    },
    BookingLength {
        asked: Duration,
        most: Duration,
    },
}

impl Excess {
    /// Whether it stands however little the tenant holds.
    pub(crate) fn is_final(&self) -> bool {
        match self {
            Self::Amount { asked, most, .. } | Self::Booked { asked, most, .. } => asked > most,
            Self::Priority { .. } | Self::Walltime { .. } | Self::BookingLength { .. } => true,
            Self::Kept { .. } | Self::Waiting { .. } => false,
        }
    }
}

/// Why a quota refuses a request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OverQuota {
    pub tenant: Name,
    /// At least one.
    pub excesses: Vec<Excess>,
    /// The tenant may borrow, and the request lacks the lease for that.
    pub could_borrow: bool,
}

impl Resource {
    fn in_words(&self, amount: u64) -> String {
        match self {
            Self::Amount(Amount::Cpu) => format!("{} CPU", format_millis(amount)),
            Self::Amount(kind) => format!("{} of {}", kind.format(amount), kind.name()),
            Self::Gpu => format!("{} GPU", format_millis(amount)),
            Self::Allocations => format!("{amount} allocation(s)"),
            Self::Named(name) => format!("{amount} {}", printable(name)),
            Self::Pool(name) => format!("{amount} of pool {}", printable(name)),
        }
    }
}

impl fmt::Display for Excess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Amount { resource, asked, held, most, user } => {
                let [asked, held, most] = [asked, held, most].map(|&amount| resource.in_words(amount));
                match user.as_deref() {
                    None => write!(f, "it allows {most}, the tenant holds"),
                    Some("") => write!(f, "it allows each user {most}, requests without a user hold"),
                    Some(user) => write!(f, "it allows each user {most}, user {} holds", printable(user)),
                }?;
                write!(f, " {held}, and this needs {asked}")
            }
            Self::Kept { by, .. } => {
                write!(f, "what is left of it is kept for the tenant's waiting request {by}")
            }
            Self::Priority { asked, most } => {
                write!(f, "it allows a priority of {most}, and this has {asked}")
            }
            Self::Walltime { asked, most } => {
                write!(
                    f,
                    "it allows a walltime of {}, and this asks for {}",
                    format_duration(*most),
                    format_duration(*asked)
                )
            }
            Self::Booked { resource, asked, held, most, is_of_user: true } => {
                let [asked, held, most] = [asked, held, most].map(|&amount| resource.in_words(amount));
                write!(
                    f,
                    "it allows each user {most}, this one has booked {held} then, and this needs {asked}"
                )
            }
            Self::Booked { resource: Resource::Allocations, held, most, .. } => {
                write!(f, "it allows {most} booking(s), and the tenant has {held}")
            }
            Self::Booked { resource, asked, held, most, .. } => {
                let [asked, held, most] = [asked, held, most].map(|&amount| resource.in_words(amount));
                write!(f, "it allows {most} in bookings, the tenant's have {held}, and this needs {asked}")
            }
            Self::BookingLength { asked, most } => {
                let [asked, most] = [*asked, *most].map(format_duration);
                write!(f, "it allows a booking of {most}, and this is for {asked}")
            }
            Self::Waiting { most } => write!(f, "it allows {most} waiting request(s), and there are as many"),
        }
    }
}

impl fmt::Display for OverQuota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let excesses: Vec<_> = self.excesses.iter().map(ToString::to_string).collect();
        write!(
            f,
            "the request is over the quota of tenant {}: {}",
            printable(&self.tenant),
            excesses.join("; ")
        )?;
        if self.could_borrow { write!(f, ". With a lease, it could borrow idle capacity") } else { Ok(()) }
    }
}
