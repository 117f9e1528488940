//! A rejection, as data and in words.

mod booked;
mod counts;

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use allotment_resources::text::{format_duration, format_millis, format_size, printable};
use allotment_resources::{Amount, Intruder, Name};
pub use booked::{Booked, BookedCause};
pub(crate) use counts::{Counts, Named, Narrowed};

use crate::{OverQuota, WaitingId};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RejectionKind {
    NotNow,
    /// It would not fit even if every registered node were empty, ready and undrained.
    Never,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rejection {
    pub kind: RejectionKind,
    /// How many are registered.
    pub nodes: usize,
    /// For `Never`, these and the near miss are judged against empty nodes.
    pub constraints: Counts,
    /// `None` when some node would do, or there is none.
    pub near_miss: Option<NearMiss>,
    pub pools: Vec<Shortfall<Name>>,
    /// Whether one of those is short because a restore has drained it.
    pub drained_pool: bool,
    pub set: Option<SetShortfall>,
    /// Set where the job would be granted, or not be `Never`, without its custom rules.
    pub companions: Option<CompanionShortfall>,
    /// Some of those that keep cards from it. `Never` has none.
    pub intrusions: Vec<Intrusion>,
    /// Where one of these three is set, it is the cause, and the nodes are not described.
    pub quota: Option<OverQuota>,
    pub behind: Option<Ahead>,
    pub booked: Option<Booked>,
    /// It waited this long, which was its timeout.
    pub waited: Option<Duration>,
}

/// The waiting request that another would delay.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ahead {
    pub id: WaitingId,
    /// It has no reservation: nothing at all goes before it.
    pub is_strict: bool,
    /// A request that is over within this time could go first.
    pub gap: Option<Duration>,
}

impl fmt::Display for Ahead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, is_strict, gap } = self;
        if *is_strict {
            return write!(f, "the request stands behind the waiting request {id}");
        }
        write!(
            f,
            "the request would delay the waiting request {id}, for which the free resources are reserved"
        )?;
        match gap.map(|gap| gap.as_secs()) {
            None | Some(0) => Ok(()),
            Some(seconds) => write!(
                f,
                "; one with a walltime under {} could go first",
                format_duration(Duration::from_secs(seconds))
            ),
        }
    }
}

/// What keeps the companions of custom rules from fitting.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CompanionShortfall {
    /// That of this rule does not fit even alone. The constraints and the near miss are its.
    Alone(Name),
    Together,
    SearchLimit,
}

impl fmt::Display for CompanionShortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const EACH: &str = "the job and the evaluator of each custom rule fit alone";
        match self {
            Self::Alone(rule) => write!(f, "the evaluator of rule {} does not fit", printable(rule)),
            Self::Together => write!(
                f,
                "{EACH}, but not together (an evaluator takes some CPU and its volume, and shares no node \
                 that is held whole)"
            ),
            Self::SearchLimit => {
                write!(f, "{EACH}, and the search for a way to fit them together stopped at its limit")
            }
        }
    }
}

/// A process on a card for which it has no grant.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Intrusion {
    pub node: Name,
    pub gpu: Name,
    pub intruder: Intruder,
}

impl fmt::Display for Intrusion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Intruder { pid, user, command } = &self.intruder;
        write!(f, "GPU {} of {} by process {pid}", printable(&self.gpu), printable(&self.node))?;
        if !command.is_empty() {
            write!(f, " ({})", printable(command))?;
        }
        if user.is_empty() { Ok(()) } else { write!(f, " of user {}", printable(user)) }
    }
}

/// What keeps a gang or a set of parts from fitting.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SetShortfall {
    /// Only the `most` of a gang's processes fit, even alone. It has a number if it is one of several.
    Processes { part: Option<usize>, need: u64, most: u64, within: Option<Name> },
    /// Each part fits alone, and there is no way to fit them together.
    Together,
    /// Each part fits alone, and the search stopped before it had tried every way.
    SearchLimit,
}

impl fmt::Display for SetShortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Processes { part, need, most, within } = self else {
            return f.write_str(match self {
                Self::Together => "each part fits alone, but not all of them together",
                _ => {
                    "each part fits alone, and the search for a way to fit them together stopped at its limit"
                }
            });
        };
        let whose = part.map_or_else(|| "the".to_owned(), |part| format!("part {part}'s"));
        match (most, need) {
            (_, 1) => write!(f, "{whose} process does not fit"),
            (0, _) => write!(f, "none of {whose} {need} processes fits"),
            _ => write!(f, "there is room for only {most} of {whose} {need} processes"),
        }?;
        within.iter().try_for_each(|label| write!(f, " within one value of the label {label}"))
    }
}

/// One thing that a request asks of a node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Constraint {
    Selector,
    Image,
    /// This and the next are a companion's: its agent maps the rule's image, and it has the rule's label.
    Evaluator,
    InstanceType,
    /// It has a card of one of the models.
    GpuModel,
    Performance,
    /// The memory of its largest healthy card.
    GpuCardMemory,
    Ready,
    Undrained,
    /// No allocation holds all of it.
    NotHeld,
    /// It has no grants.
    Exclusive,
    /// Whole cards.
    Gpus,
    /// This and the next two are the most that any one card can give.
    GpuMillis,
    GpuShares,
    GpuMemory,
    Resource(Name),
    Amount(Amount),
}

/// How the nodes do against one constraint, taken alone. One that is no amount counts 1 for "holds".
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConstraintCount {
    pub constraint: Constraint,
    pub nodes_failing: usize,
    pub need: u64,
    pub best: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NearMiss {
    pub node: Name,
    pub shortfalls: Vec<Shortfall<Constraint>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Shortfall<T> {
    pub of: T,
    pub need: u64,
    pub offered: u64,
}

/// How a constraint is put into words.
enum Wording {
    /// What is said of one node that fails it, and of several.
    Flag(Cow<'static, str>, Cow<'static, str>),
    /// An amount with its unit, and with the resource's name.
    Amount(String, String),
}

impl Constraint {
    /// Its name in the API.
    pub fn name(&self) -> Cow<'static, str> {
        Cow::Borrowed(match self {
            Self::Selector => "selector",
            Self::Image => "image",
            Self::Evaluator => "evaluator",
            Self::InstanceType => "instance_type",
            Self::GpuModel => "gpu_model",
            Self::Performance => "performance",
            Self::GpuCardMemory => "gpu_card_memory",
            Self::Ready => "ready",
            Self::Undrained => "undrained",
            Self::NotHeld => "not_held",
            Self::Exclusive => "exclusive",
            Self::Gpus => "gpus",
            Self::GpuMillis => "gpu_millis",
            Self::GpuShares => "gpu_shares",
            Self::GpuMemory => "gpu_memory",
            Self::Resource(name) => return Cow::Owned(format!("resource:{name}")),
            Self::Amount(amount) => amount.name(),
        })
    }

    fn wording(&self, amount: u64) -> Wording {
        let flag = |one: &'static str, several: &'static str| Wording::Flag(one.into(), several.into());
        let named = |amount: String, name: &str| Wording::Amount(amount.clone(), format!("{amount} {name}"));
        match self {
            Self::Selector => flag("does not match the selector", "do not match the selector"),
            Self::Image => flag("lacks the image", "lack the image"),
            Self::Evaluator => flag("does not map its image", "do not map its image"),
            Self::InstanceType => flag("lacks its instance_type label", "lack its instance_type label"),
            Self::GpuModel => flag("has no GPU of that model", "have no GPU of that model"),
            Self::Ready => flag("is silent", "are silent"),
            Self::Undrained => flag("is drained", "are drained"),
            Self::NotHeld => flag("is held whole", "are held whole"),
            Self::Exclusive => flag("is in use", "are in use"),
            Self::Performance => named(format_millis(amount), "times the reference performance"),
            Self::GpuCardMemory => named(format_size(amount), "of memory on a GPU"),
            Self::Gpus => named(amount.to_string(), if amount == 1 { "whole GPU" } else { "whole GPUs" }),
            Self::GpuMillis => named(format_millis(amount), "GPU"),
            Self::GpuShares => named(amount.to_string(), "GPU share(s)"),
            Self::GpuMemory => named(format_size(amount), "of GPU memory"),
            Self::Resource(name) => named(amount.to_string(), &format!("of the resource {name}")),
            Self::Amount(Amount::Cpu) => {
                named(format_millis(amount), if amount == 1000 { "CPU" } else { "CPUs" })
            }
            Self::Amount(kind) => named(kind.format(amount), &format!("of {}", kind.name())),
        }
    }

    fn bare(&self, amount: u64) -> String {
        match self.wording(amount) {
            Wording::Amount(bare, _) => bare,
            Wording::Flag(..) => amount.to_string(),
        }
    }

    fn place(&self) -> &'static str {
        let on_one_card = matches!(self, Self::GpuMillis | Self::GpuShares | Self::GpuMemory);
        if on_one_card { " on a single shared card" } else { "" }
    }

    pub(crate) fn is_used_up_by_grants(&self) -> bool {
        !matches!(self, Self::Performance | Self::GpuCardMemory)
    }
}

impl Rejection {
    pub(crate) fn new(kind: RejectionKind, nodes: usize) -> Self {
        Self {
            kind,
            nodes,
            constraints: Counts::default(),
            near_miss: None,
            pools: Vec::new(),
            drained_pool: false,
            set: None,
            companions: None,
            intrusions: Vec::new(),
            quota: None,
            behind: None,
            booked: None,
            waited: None,
        }
    }

    fn free(&self, used_up_by_grants: bool) -> &'static str {
        if self.kind == RejectionKind::NotNow && used_up_by_grants { " free" } else { "" }
    }

    fn shortfall_in_words(&self, Shortfall { of, need, offered }: &Shortfall<Constraint>) -> String {
        match self.wording(of, *need) {
            Wording::Flag(one, _) => one.into_owned(),
            Wording::Amount(_, need) => {
                format!(
                    "has {}{} of the {need} needed",
                    of.bare(*offered),
                    self.free(of.is_used_up_by_grants())
                )
            }
        }
    }

    /// All that the near miss lacks.
    fn lacks_in_words(&self, NearMiss { shortfalls, .. }: &NearMiss) -> String {
        // A node with no card of the kind has none free, which goes without saying.
        let wrong_cards =
            shortfalls.iter().any(|it| matches!(it.of, Constraint::GpuModel | Constraint::GpuCardMemory));
        let worth_saying = shortfalls.iter().filter(|it| !(wrong_cards && it.of == Constraint::Gpus));
        worth_saying.map(|short| self.shortfall_in_words(short)).collect::<Vec<_>>().join(" and ")
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.waited.iter().try_for_each(|&time| write!(f, "after waiting {}, ", format_duration(time)))?;
        if let Some(quota) = &self.quota {
            return quota.fmt(f);
        }
        if let Some(ahead) = &self.behind {
            return ahead.fmt(f);
        }
        if let Some(booked) = &self.booked {
            return booked.fmt(f);
        }
        let verdict = match (self.kind, self.named_nodes()) {
            (RejectionKind::NotNow, _) => "does not fit now",
            (RejectionKind::Never, None) => "cannot fit in this cluster, even when it is empty",
            (RejectionKind::Never, Some(0)) => "cannot fit in this cluster",
            (RejectionKind::Never, Some(1)) => "cannot fit on its node, even when that is empty",
            (RejectionKind::Never, Some(_)) => "cannot fit on its nodes, even when they are empty",
        };
        write!(f, "the request {verdict}: ")?;
        self.write_causes(f, " (start one with `allot agent`)")
    }
}

impl Rejection {
    /// What the pools and the nodes lack, without a verdict or advice.
    pub fn causes(&self) -> impl fmt::Display {
        fmt::from_fn(|f| self.write_causes(f, ""))
    }

    fn is_of_nodes(&self) -> bool {
        self.near_miss.is_some() || self.set.is_some()
    }

    /// How many of the nodes that the request names are known.
    fn named_nodes(&self) -> Option<usize> {
        self.named().filter(|_| self.is_of_nodes()).map(|named| named.known)
    }

    fn write_causes(&self, f: &mut fmt::Formatter<'_>, without_nodes: &str) -> fmt::Result {
        let pool_in_words = |Shortfall { of, need, offered }: &Shortfall<Name>| match (self.kind, offered) {
            (RejectionKind::Never, 0) => {
                format!("pool {of} is empty or not set (`allot pool set` creates it)")
            }
            _ => format!("pool {of} has {offered}{} of the {need} needed", self.free(true)),
        };
        let mut causes: Vec<String> = self.pools.iter().map(pool_in_words).collect();
        if self.drained_pool {
            causes.push("pools are drained by a restore until `allot undrain --restored`".to_owned());
        }
        causes.extend(self.set.iter().map(ToString::to_string));
        causes.extend(self.companions.iter().map(ToString::to_string));
        let (is_of_nodes, named) = (self.is_of_nodes(), self.named_nodes());
        let mut near_miss = self.near_miss.as_ref();
        causes.extend(self.unknown_in_words().filter(|_| is_of_nodes));
        if self.nodes == 0 && !self.constraints.is_empty() {
            causes.push(format!("no node is registered{without_nodes}"));
        } else if near_miss.is_some() && self.constraints.is_empty() {
            causes.push("its node cannot add that much".to_owned());
        } else if named == Some(0) {
            near_miss = None;
        } else if let Some(only) = near_miss.take_if(|_| named == Some(1) && self.set.is_none()) {
            causes.push(format!("node {} {}", printable(&only.node), self.lacks_in_words(only)));
        } else if is_of_nodes {
            causes.extend(self.counts_in_words());
        }
        if causes.is_empty() {
            causes.push("others were served first".to_owned());
        }
        f.write_str(&causes.join("; "))?;
        if let Some(miss @ NearMiss { node, shortfalls }) = near_miss {
            // Where some of a gang's processes fit, the near miss is of all of them on one node.
            let whole = shortfalls.iter().any(|short| {
                self.constraints.iter().any(|it| it.constraint == short.of && it.need < short.need)
            });
            let nearest = if whole { "Nearest to holding them all" } else { "Nearest" };
            write!(f, ". {nearest}: {node}, which {}", self.lacks_in_words(miss))?;
        }
        if self.constraints.narrowed.as_ref().is_some_and(|narrowed| narrowed.passed_over_instances) {
            f.write_str(
                ". A process can use only one MIG instance; name their model with --gpu-model to get several",
            )?;
        }
        if !self.intrusions.is_empty() {
            let uses: Vec<String> = self.intrusions.iter().map(ToString::to_string).collect();
            write!(f, ". In use without a grant: {}", uses.join("; "))?;
        }
        Ok(())
    }
}
