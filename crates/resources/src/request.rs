//! What a launcher asks for.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Amount::Cpu;
use crate::fingerprint::fingerprinted;
use crate::{
    Amounts, Bytes, Count, GpuDevice, GpuMillis, Millicores, NAME_LABEL, Name, NameMap, Parts, Performance,
    ProfilerRuleConfiguration, Quantity, Selector,
};

/// A checked request, but for its key, so that requests which ask for the same can share one. It reads as
/// its [`Terms`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceRequest {
    pub need: Need,
    pub pools: NameMap<Count>,
    pub terms: Arc<Terms>,
    /// With distinct names.
    pub rules: Box<[Arc<ProfilerRuleConfiguration>]>,
    /// A bit for each part, set where it states no CPU, so that a tenant's default may apply.
    pub omits_cpu: u16,
    /// Adds the cards that this process uses without a grant. Such a request never waits, so it is not stored.
    #[serde(skip)]
    pub claim_pid: Option<u32>,
}

fingerprinted! {
    /// On what terms a request holds what it gets. Its allocation shares them, so a field that is added here is
    /// stored, queued, granted and fingerprinted with no further code.
    #[derive(Hash)]
pub struct Terms {
        pub tenant: Name,
        pub user: Name,
        /// The lease's period.
        pub ttl: Option<Duration>,
        pub walltime: Option<Duration>,
        pub tags: NameMap<Name>,
        pub priority: i32,
        pub holder: Option<Box<Holder>>,
        /// It has a lease, and may be revoked for a waiting request.
        pub preemptible: bool,
        /// Its launcher stops the work when it is revoked, and says when that is done.
        pub supervised: bool,
        /// The booking whose resources it takes. Empty for none.
        pub booking: Name,
        /// From SIGTERM to SIGKILL.
        pub grace: Option<Duration>,
        /// The job whose task it is for. 0 for none, and no caller can set it.
        pub job: u32,
    }
}

/// A request with this tag is for work that the allocation with that id waits for.
pub const INSIDE_TAG: &str = "allot.inside";

impl Terms {
    /// How long after its lease or walltime the resources return. Half of the `usual` notice is for killed processes to go.
    pub fn notice_beside(&self, usual: Duration) -> Duration {
        self.grace.map_or(usual, |grace| grace + usual / 2)
    }

    /// About how many bytes its texts take.
    pub fn weight(&self) -> usize {
        self.tenant.len() + self.user.len() + self.booking.len() + self.tags.weight(Name::len)
    }
}

impl std::ops::Deref for ResourceRequest {
    type Target = Terms;

    fn deref(&self) -> &Terms {
        &self.terms
    }
}

impl ResourceRequest {
    pub fn terms_mut(&mut self) -> &mut Terms {
        Arc::make_mut(&mut self.terms)
    }
}

/// What a request needs of nodes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Need {
    /// It is for pools alone.
    #[default]
    NoNode,
    Node(Demand),
    Parts(Box<Parts>),
}

impl Need {
    /// Each with its number of processes.
    pub fn demands(&self) -> impl Iterator<Item = (&Demand, u64)> {
        let (single, parts) = match self {
            Self::NoNode => (None, &[][..]),
            Self::Node(demand) => (Some((demand, 1)), &[][..]),
            Self::Parts(set) => (None, &set.parts[..]),
        };
        single.into_iter().chain(parts.iter().map(|part| (&part.demand, part.processes)))
    }

    pub fn demands_mut(&mut self) -> impl Iterator<Item = &mut Demand> {
        let (single, parts) = match self {
            Self::NoNode => (None, &mut [][..]),
            Self::Node(demand) => (Some(demand), &mut [][..]),
            Self::Parts(set) => (None, &mut set.parts[..]),
        };
        single.into_iter().chain(parts.iter_mut().map(|part| &mut part.demand))
    }

    /// Kept to these nodes, whose names are sorted.
    pub fn only_on(&self, nodes: Arc<[Name]>) -> Self {
        self.only_where(&Selector::In(NAME_LABEL.into(), nodes))
    }

    pub fn only_where(&self, only: &Selector) -> Self {
        let mut need = self.clone();
        for demand in need.demands_mut() {
            let both = demand.selector.take().map(|own| Selector::And([only.clone(), own].into()));
            demand.selector = Some(both.unwrap_or_else(|| only.clone()));
        }
        need
    }

    /// With its CPU ranges cut to this much in all, beyond their least.
    pub fn with_more_cpu_at_most(&self, mut spare: u64) -> Cow<'_, Self> {
        if self.demands().all(|(demand, _)| demand.more_cpu == 0) {
            return Cow::Borrowed(self);
        }
        let mut cut = self.clone();
        for demand in cut.demands_mut() {
            demand.more_cpu = demand.more_cpu.min(spare);
            spare -= demand.more_cpu;
        }
        Cow::Owned(cut)
    }
}

/// Processes that a node's agent can see, and at whose end it releases the allocation.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Holder {
    pub node: Name,
    pub boot_id: Name,
    pub pid_namespace: u64,
    pub mark: u64,
    pub container_runtime: Option<ContainerRuntime>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ContainerRuntime {
    Docker,
    Podman,
}

fingerprinted! {
    /// What a request needs of one node.
    pub struct Demand {
        /// With the least CPU that it accepts.
        pub amounts: Amounts,
        /// It takes this much more CPU, as far as that is free.
        pub more_cpu: u64,
        pub gpu: Option<GpuRequest>,
        /// No count is zero.
        pub resources: NameMap<Count>,
        pub image: Option<Name>,
        /// For a companion: the image that the node's agent must have mapped. Boxed, as jobs have none.
        pub evaluator: Option<Box<Name>>,
        pub selector: Option<Selector>,
        pub min_performance: Performance,
        /// Takes all of an idle node; the amounts are then the least that it must have.
        pub exclusive: bool,
        pub preferred_nodes: Box<[Name]>,
    }
}

impl Demand {
    /// What a request that names no amount gets.
    pub fn one_core() -> Self {
        Self::of(Amounts::default().with(Cpu, Millicores::CORE.0))
    }

    pub fn of(amounts: Amounts) -> Self {
        Self { amounts, ..Self::default() }
    }

    /// About how many bytes its texts take.
    pub fn weight(&self) -> usize {
        let names =
            self.gpu.iter().flat_map(|gpu| &gpu.models).chain(&self.preferred_nodes).chain(&self.image);
        names.map(|name| name.len() + 4).sum::<usize>()
            + self.resources.weight(|_| 0)
            + self.selector.as_ref().map_or(0, Selector::weight)
    }

    /// The top of its CPU range.
    pub fn most_cpu(&self) -> u64 {
        self.amounts[Cpu].saturating_add(self.more_cpu)
    }

    /// What so many processes need together.
    pub fn times(&self, processes: u64) -> Self {
        Self {
            selector: self.selector.clone(),
            preferred_nodes: self.preferred_nodes.clone(),
            ..self.share(processes)
        }
    }

    /// Like `times`, for a node that is known to match. A selector can be too large to copy for each node.
    pub fn share(&self, processes: u64) -> Self {
        let mut gpu = self.gpu.clone();
        if let Some(GpuRequest { amount: GpuAmount::Cards { count, .. }, .. }) = &mut gpu {
            *count = count.saturating_mul(processes);
        }
        Self {
            amounts: Amounts::from_fn(|amount| self.amounts[amount].saturating_mul(processes)),
            more_cpu: self.more_cpu.saturating_mul(processes),
            gpu,
            resources: self.resources.map(|count| count.times(processes)),
            image: self.image.clone(),
            evaluator: self.evaluator.clone(),
            selector: None,
            min_performance: self.min_performance,
            exclusive: self.exclusive,
            preferred_nodes: Box::default(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuRequest {
    pub amount: GpuAmount,
    /// Any of these; empty means any model.
    pub models: Box<[Name]>,
    /// Set where one process is to use several cards, which it cannot do with MIG instances.
    #[serde(default)]
    pub no_instances: bool,
}

/// No amount is zero. All but the first are a part of one card, which must have sharing on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum GpuAmount {
    /// Distinct cards, each with at least `min_memory`.
    Cards {
        count: u64,
        min_memory: Bytes,
    },
    Fraction(GpuMillis),
    /// This many of the card's client slots, and that share of it.
    Shares(u64),
    Memory(Bytes),
}

impl GpuAmount {
    /// `None` where it depends on the card.
    pub fn millis(self) -> Option<GpuMillis> {
        match self {
            Self::Cards { count, .. } => Some(GpuMillis::CARD.times(count)),
            Self::Fraction(millis) => Some(millis),
            Self::Shares(_) | Self::Memory(_) => None,
        }
    }
}

/// Whether a GPU's id is that of a MIG instance.
pub fn is_instance(id: &str) -> bool {
    id.starts_with("MIG-")
}

impl GpuRequest {
    /// Whether it cares only for how much of a card is free.
    #[inline]
    pub fn takes_any_card(&self) -> bool {
        self.models.is_empty()
            && !self.no_instances
            && !matches!(self.amount, GpuAmount::Cards { min_memory: Bytes(1..), .. })
    }

    pub fn accepts_model(&self, device: &GpuDevice) -> bool {
        self.accepts(&device.id, &device.model)
    }

    /// Whoever names the model of an instance wants instances.
    pub fn accepts(&self, id: &str, model: &str) -> bool {
        match &*self.models {
            [] => !(self.no_instances && is_instance(id)),
            models => models.iter().any(|wanted| wanted.eq_ignore_ascii_case(model)),
        }
    }
}
