//! Profiler rules: a built-in one from `--rule`, and any kind from a request file's tables.

use allotment_client::pb::ProfilerRuleConfiguration;
use allotment_input::{Document, Entry, FileError, Value, nearest};
use allotment_profiler::{RuleError, parse_rule};
use allotment_resources::BUILTIN;

use crate::args::flags;
use allotment_api::IntoProto;

const KEYS: [&str; 7] = [
    "rule_configuration_name",
    "rule_evaluator_image",
    "rule_parameters",
    "instance_type",
    "volume_size_in_gb",
    "local_path",
    "s3_output_path",
];

pub fn builtin(text: &str) -> Result<ProfilerRuleConfiguration, RuleError> {
    Ok((&parse_rule(text)?).into_proto())
}

pub fn tables(document: &Document, entry: &Entry) -> Result<Vec<ProfilerRuleConfiguration>, FileError> {
    match &entry.value {
        Value::List(rules) => rules.iter().map(|rule| table(document, rule)).collect(),
        Value::Table(_) | Value::Text(_) => Ok(vec![table(document, entry)?]),
        _ => Err(document.error(entry, "takes a list; in TOML, start each rule with [[profiler_rules]]")),
    }
}

fn table(document: &Document, entry: &Entry) -> Result<ProfilerRuleConfiguration, FileError> {
    if let Value::Text(text) = &entry.value {
        return builtin(text).map_err(|cause| document.refuse(entry, text, cause));
    }
    let entries = document.table(entry)?;
    if let Some(unknown) = entries.iter().find(|entry| !KEYS.iter().any(|key| entry.is(key))) {
        let advice = nearest(&unknown.key, KEYS).map_or_else(
            || format!("a rule's keys are {}", KEYS.join(", ")),
            |key| format!("did you mean {key}?"),
        );
        return Err(document.error(unknown, format_args!("is an unknown key; {advice}")));
    }
    let text = |key| match document.find(&entries, key)? {
        Some(entry) => document.text(entry).map(|text| text.trim().to_owned()),
        None => Ok(String::new()),
    };
    let mut rule = ProfilerRuleConfiguration {
        rule_configuration_name: text("rule_configuration_name")?,
        rule_evaluator_image: text("rule_evaluator_image")?,
        instance_type: text("instance_type")?,
        local_path: text("local_path")?,
        s3_output_path: text("s3_output_path")?,
        ..Default::default()
    };
    if rule.rule_evaluator_image.is_empty() {
        rule.rule_evaluator_image = BUILTIN.to_owned();
    }
    if let Some(size) = document.find(&entries, "volume_size_in_gb")? {
        let text = document.number(size)?;
        let gibibytes = flags::count(&text).and_then(|size| size.try_into().map_err(|_| "it is too large"));
        rule.volume_size_in_gb = gibibytes.map_err(|cause| document.refuse(size, &text, cause))?;
    }
    if let Some(parameters) = document.find(&entries, "rule_parameters")? {
        for parameter in document.table(parameters)? {
            let value = match &parameter.value {
                Value::Number { decimal, .. } => decimal,
                _ => document.text(parameter)?,
            };
            if rule.rule_parameters.insert(document.key(parameter)?.to_owned(), value.to_owned()).is_some() {
                return Err(document.error(parameter, "is set twice; keep one"));
            }
        }
    }
    Ok(rule)
}
