//! Reads a built-in rule's configuration, and says what is wrong with one.
//!
//! Names match in any letter case, with or without `_` and `-`.

use allotment_resources::text::clip;
use allotment_resources::{BUILTIN, Name, ProfilerRuleConfiguration};

use crate::parameters::{Kind, Values};
use crate::rules::{ALL, Spec, profiler_report};
use crate::words::list;

const RULE_TO_INVOKE: &str = "rule_to_invoke";
/// In bytes: enough of a user's text to recognise it by.
const MAX_QUOTED: usize = 80;

/// Why a rule is refused. `problem` names the valid choices.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct RuleError {
    pub field: String,
    pub problem: String,
}

impl RuleError {
    fn of_parameter(key: &str, problem: String) -> Self {
        Self { field: format!("rule_parameters[{}]", quoted(key)), problem }
    }
}

/// What a configuration asks for.
#[derive(Debug)]
pub(crate) struct Plan {
    /// `None` for ProfilerReport.
    pub rule: Option<&'static Spec>,
    settings: Vec<Setting>,
}

#[derive(Debug)]
struct Setting {
    /// As the manual spells it.
    key: String,
    /// The one rule that it is for, among those of a ProfilerReport.
    part: Option<&'static str>,
    parameter: &'static str,
    value: f64,
    text: Name,
}

impl Plan {
    pub fn of(rule: &ProfilerRuleConfiguration) -> Result<Self, RuleError> {
        let parameters: Vec<_> = rule.rule_parameters.iter().map(|(k, v)| (k.as_str(), v.as_str())).collect();
        Self::read(&rule.rule_configuration_name, &parameters)
    }

    fn read(name: &str, parameters: &[(&str, &str)]) -> Result<Self, RuleError> {
        let twice = |key| RuleError::of_parameter(key, "it is given twice; keep one".to_owned());
        let (invoked, rest): (Vec<_>, Vec<_>) =
            parameters.iter().partition(|(key, _)| same(key, RULE_TO_INVOKE));
        let rule = match invoked[..] {
            [] => find_rule(name)
                .map_err(|problem| RuleError { field: "rule_configuration_name".to_owned(), problem })?,
            [(key, name)] => find_rule(name).map_err(|problem| RuleError::of_parameter(key, problem))?,
            [_, (key, _), ..] => return Err(twice(key)),
        };
        let mut plan = Self { rule, settings: Vec::new() };
        for (key, text) in rest {
            let setting = plan.setting(key, text).map_err(|problem| RuleError::of_parameter(key, problem))?;
            if plan.settings.iter().any(|other| other.key == setting.key) {
                return Err(twice(key));
            }
            plan.settings.push(setting);
        }
        Ok(plan)
    }

    fn setting(&self, key: &str, text: &str) -> Result<Setting, String> {
        let (part, parameter, kind) = match self.rule {
            Some(spec) => find_parameter(spec, "", key).map(|(name, kind)| (None, name, kind))?,
            None if same(key, "patience") => (None, "patience", Kind::Patience),
            None => {
                let spec =
                    ALL.iter().find(|spec| plain(key).starts_with(&plain(spec.name))).ok_or_else(|| {
                        format!(
                            "{} has no such parameter; it takes patience, and RULE_PARAMETER (such as \
                         IdleAllocation_patience) where RULE is {}",
                            profiler_report::NAME,
                            list(ALL.map(|spec| spec.name), "or"),
                        )
                    })?;
                let (name, kind) = find_parameter(spec, &format!("{}_", spec.name), key)?;
                (Some(spec.name), name, kind)
            }
        };
        let value = kind.parse(text).ok_or_else(|| format!("{} is not {}", quoted(text), kind.range()))?;
        let key = part.map_or(parameter.to_owned(), |part| format!("{part}_{parameter}"));
        Ok(Setting { key, part, parameter, value, text: text.into() })
    }

    /// Whether leaving it out would change nothing.
    fn is_default(&self, setting: &Setting) -> bool {
        let overrides = |other: &Setting| other.part.is_none() && other.parameter == setting.parameter;
        let spec = self.rule.or(ALL.into_iter().find(|spec| setting.part == Some(spec.name)));
        let has_it = |spec: &Spec| {
            spec.parameters.iter().any(|it| (it.name, it.default) == (setting.parameter, setting.value))
        };
        spec.is_some_and(has_it) && (setting.part.is_none() || !self.settings.iter().any(overrides))
    }

    /// A part's own values come before the one that is for all parts.
    pub fn values(&self, spec: &Spec) -> Values {
        let of = |part| self.settings.iter().filter(move |setting| setting.part == part);
        Values(
            of(Some(spec.name)).chain(of(None)).map(|setting| (setting.parameter, setting.value)).collect(),
        )
    }
}

fn find_rule(name: &str) -> Result<Option<&'static Spec>, String> {
    if same(name, profiler_report::NAME) {
        return Ok(None);
    }
    ALL.into_iter().find(|spec| same(name, spec.name)).map(Some).ok_or_else(|| {
        let names = ALL.iter().map(|spec| spec.name).chain([profiler_report::NAME]);
        format!("{} is not a built-in rule; choose {}", quoted(name), list(names, "or"))
    })
}

fn find_parameter(spec: &Spec, prefix: &str, key: &str) -> Result<(&'static str, Kind), String> {
    let keys = || spec.parameters.iter().map(|parameter| format!("{prefix}{}", parameter.name));
    let at = keys().position(|known| same(key, &known));
    at.map(|at| (spec.parameters[at].name, spec.parameters[at].kind))
        .ok_or_else(|| format!("{} has no such parameter; it takes {}", spec.name, list(keys(), "and")))
}

fn plain(name: &str) -> String {
    name.trim().replace(['_', '-', ' '], "").to_ascii_lowercase()
}

fn same(a: &str, b: &str) -> bool {
    plain(a) == plain(b)
}

/// `Debug` escapes what could steer a terminal.
fn quoted(text: &str) -> String {
    format!("{:?}", clip(text, MAX_QUOTED))
}

/// Checks a built-in rule's name and parameters. It runs in the broker, so it has no use for
/// `instance_type` and `volume_size_in_gb`, and ignores them.
pub fn check_builtin(rule: &ProfilerRuleConfiguration) -> Result<(), RuleError> {
    Plan::of(rule).map(drop)
}

/// One form for every spelling of a checked rule, for comparing them.
pub fn normalized(rule: &ProfilerRuleConfiguration) -> ProfilerRuleConfiguration {
    let Some(plan) = Plan::of(rule).ok().filter(|_| rule.is_builtin()) else { return rule.clone() };
    let (name, invoked) =
        (&rule.rule_configuration_name, plan.rule.map_or(profiler_report::NAME, |spec| spec.name));
    let settings = plan.settings.iter().filter(|it| !plan.is_default(it));
    let settings = settings.map(|it| (it.key.as_str().into(), it.value.to_string().into()));
    ProfilerRuleConfiguration {
        rule_configuration_name: if same(name, invoked) { invoked.into() } else { name.clone() },
        rule_parameters: settings.chain([(RULE_TO_INVOKE.into(), invoked.into())]).collect(),
        ..rule.clone()
    }
}

/// Reads `NAME[:K=V,…]`. With a `rule_to_invoke` among the parameters, `NAME` is the user's own.
pub fn parse_rule(text: &str) -> Result<ProfilerRuleConfiguration, RuleError> {
    let (name, rest) = text.split_once(':').unwrap_or((text, ""));
    let mut parameters = Vec::new();
    for pair in rest.split([',', ';']).map(str::trim).filter(|pair| !pair.is_empty()) {
        let (key, value) = pair.split_once('=').ok_or_else(|| RuleError {
            field: "rule_parameters".to_owned(),
            problem: format!("{} is not KEY=VALUE; write a rule as IdleAllocation:patience=20", quoted(pair)),
        })?;
        parameters.push((key.trim(), value.trim()));
    }
    let plan = Plan::read(name, &parameters)?;
    let invoked = plan.rule.map_or(profiler_report::NAME, |spec| spec.name);
    let name = if same(name, invoked) || name.trim().is_empty() { invoked } else { name.trim() };
    let settings = plan.settings.into_iter().map(|setting| (setting.key.into(), setting.text));
    Ok(ProfilerRuleConfiguration {
        rule_configuration_name: name.into(),
        rule_evaluator_image: BUILTIN.into(),
        rule_parameters: settings.chain([(RULE_TO_INVOKE.into(), invoked.into())]).collect(),
        ..ProfilerRuleConfiguration::default()
    })
}
