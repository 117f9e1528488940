//! Profiler rules as a request carries them, and their verdicts.

use serde::{Deserialize, Serialize};

use crate::{Amount, Amounts, Demand, Name, NameMap, Selector};

/// The `rule_evaluator_image` of the rules that the broker runs itself.
pub const BUILTIN: &str = "builtin";

/// The label that a rule's `instance_type` is held against.
const INSTANCE_TYPE_LABEL: Name = Name::new_inline("instance_type");
/// An evaluator reads a few lines a second.
pub const COMPANION_CPU: u64 = 100;
const GIB: u64 = 1 << 30;

/// A checked rule. An empty field was left out.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProfilerRuleConfiguration {
    pub rule_configuration_name: Name,
    pub rule_evaluator_image: Name,
    pub rule_parameters: NameMap<Name>,
    pub instance_type: Name,
    pub volume_size_in_gb: u32,
    pub local_path: Name,
    pub s3_output_path: Name,
}

impl ProfilerRuleConfiguration {
    pub fn is_builtin(&self) -> bool {
        self.rule_evaluator_image == BUILTIN
    }

    /// What its evaluator needs of a node. A built-in rule needs none.
    pub fn companion(&self) -> Option<Demand> {
        let of_type = || Selector::In(INSTANCE_TYPE_LABEL, [self.instance_type.clone()].into());
        (!self.is_builtin()).then(|| Demand {
            amounts: Amounts::default()
                .with(Amount::Cpu, COMPANION_CPU)
                .with(Amount::Scratch, u64::from(self.volume_size_in_gb) * GIB),
            evaluator: Some(Box::new(self.rule_evaluator_image.clone())),
            selector: (!self.instance_type.is_empty()).then(of_type),
            ..Demand::default()
        })
    }

    /// About how many bytes it takes.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + self.rule_configuration_name.len()
            + self.rule_evaluator_image.len()
            + self.rule_parameters.weight(Name::len)
            + self.instance_type.len()
            + self.local_path.len()
            + self.s3_output_path.len()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RuleStatus {
    #[default]
    InProgress,
    NoIssuesFound,
    IssuesFound,
    Error,
    Stopping,
    Stopped,
}

impl RuleStatus {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::InProgress | Self::Stopping)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub name: Name,
    pub status: RuleStatus,
    pub message: Name,
    /// Empty if there is nothing to do.
    pub advice: Name,
    /// Those of the rules that a `ProfilerReport` runs.
    pub parts: Box<[Verdict]>,
}

impl Verdict {
    /// About how many bytes it takes.
    pub fn weight(&self) -> usize {
        let parts: usize = self.parts.iter().map(Self::weight).sum();
        size_of::<Self>() + self.name.len() + self.message.len() + self.advice.len() + parts
    }
}

impl Verdict {
    /// Whether it is final, and so is each of its parts.
    pub fn is_complete(&self) -> bool {
        self.status.is_final() && self.parts.iter().all(Self::is_complete)
    }

    /// The same, with whatever is not final in it `Stopped`.
    #[must_use]
    pub fn stopped(&self, why: &str, advice: &str) -> Self {
        if self.status.is_final() {
            return Self {
                parts: self.parts.iter().map(|part| part.stopped(why, advice)).collect(),
                ..self.clone()
            };
        }
        let (name, status) = (self.name.clone(), RuleStatus::Stopped);
        Self { name, status, message: why.into(), advice: advice.into(), parts: Box::default() }
    }
}
