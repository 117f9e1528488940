//! The broker's settings, and the TOML file that holds them.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use allotment_ledger::{Policy, Settings};
use allotment_profiler::parse_rule;
use allotment_resources::ProfilerRuleConfiguration;
use allotment_resources::limits::MAX_DURATION;
use allotment_resources::text::{format_duration, parse_duration};
use toml::{Spanned, Value};

use crate::profiling::{self, IdlePolicy};
use crate::reports::S3Settings;

/// A thousand times a file with every key and its comment.
const MAX_FILE_BYTES: u64 = 1 << 20;
/// Any less, and the delays of a healthy machine would pass for silence.
const MIN_SUSPECT_AFTER: Duration = Duration::from_millis(100);
/// The kernel counts CPU time in ticks of 10 ms, so a shorter sample would be mostly noise.
const MIN_SAMPLE_EVERY: Duration = Duration::from_millis(20);
/// Rules wait for hundreds of samples, so with a longer period they would hardly ever judge.
const MAX_SAMPLE_EVERY: Duration = Duration::from_secs(3600);
/// Agents report usage with the period of their heartbeats, but this often at least, to keep listings fresh.
const LONGEST_REPORT_PERIOD: Duration = Duration::from_secs(5);
/// Any less, and a holder could hardly hear the warning.
const MIN_IDLE_WARNING: Duration = Duration::from_millis(100);
/// Time for a person to see the warning and act.
const USUAL_IDLE_WARNING: Duration = Duration::from_secs(600);
/// The key whose value no message may show.
const SECRET: &str = "s3_secret_access_key";

/// See [`Settings`] for what most of these risk.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Config {
    pub listen: String,
    pub data_dir: Option<PathBuf>,
    pub suspect_after: Duration,
    /// By default two minutes, or `suspect_after` if that is longer.
    pub lost_after: Option<Duration>,
    pub remove_ephemeral_after: Duration,
    pub notice: Duration,
    /// The newest events that stay on disk, whatever the snapshots. A watcher that falls further behind
    /// must start again from a snapshot.
    pub keep_events: u64,
    pub keep_keys: u64,
    pub max_allocations: u64,
    pub policy: Policy,
    pub log_format: LogFormat,
    /// Between the samples of an allocation that has rules.
    pub sample_every: Duration,
    /// Added to every request that takes a node.
    pub default_rules: Vec<ProfilerRuleConfiguration>,
    /// Allocations whose rules are judged at one time. Each keeps its history in memory.
    pub max_profiled: u64,
    pub revoke_idle_after: Option<Duration>,
    /// By default ten minutes, or half of `revoke_idle_after` if that is shorter.
    pub idle_warning: Option<Duration>,
    /// By default `reports` in the data directory.
    pub report_root: Option<PathBuf>,
    pub keep_reports: u64,
    pub s3: S3Settings,
}

impl Default for Config {
    fn default() -> Self {
        let settings = Settings::default();
        Self {
            listen: "127.0.0.1:7411".to_owned(),
            data_dir: None,
            suspect_after: settings.suspect_after,
            lost_after: None,
            remove_ephemeral_after: settings.remove_ephemeral_after,
            notice: settings.notice,
            keep_events: 1_000_000,
            keep_keys: settings.keep_keys,
            max_allocations: settings.max_allocations,
            policy: settings.policy,
            log_format: LogFormat::Text,
            sample_every: Duration::from_millis(500),
            default_rules: Vec::new(),
            max_profiled: 10_000,
            revoke_idle_after: None,
            idle_warning: None,
            report_root: None,
            keep_reports: settings.keep_reports,
            s3: S3Settings::default(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

impl FromStr for LogFormat {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err("expected text or json"),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read the configuration file {path:?}: {cause}; it should be a TOML file, saved as UTF-8")]
    Read { path: PathBuf, cause: std::io::Error },
    #[error("the configuration file {0:?} is larger than {MAX_FILE_BYTES} bytes; is it the right file?")]
    TooLarge(PathBuf),
    #[error("{}, line {line}: {problem}", path.display())]
    Line { path: PathBuf, line: usize, problem: String },
    #[error("{key} is {value}, and must be {must_be}")]
    Range { key: &'static str, value: String, must_be: String },
    #[error("default_rules has {0} more than once; keep one")]
    RepeatedRule(String),
}

type Setter = fn(&mut Config, &str) -> Result<(), String>;

fn parsed<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.trim().parse().map_err(|error: T::Err| error.to_string())
}

fn count(text: &str) -> Result<u64, String> {
    parsed(text).map_err(|_| "expected a whole number, such as 1000000".to_owned())
}

fn duration(text: &str) -> Result<Duration, String> {
    parse_duration(text).map_err(|error| error.to_string())
}

fn rule(text: &str) -> Result<ProfilerRuleConfiguration, String> {
    parse_rule(text).map_err(|error| error.to_string())
}

const KEYS: &[(&str, Setter)] = &[
    ("listen", |config, text| parsed(text).map(|value| config.listen = value)),
    ("data_dir", |config, text| parsed(text).map(|value| config.data_dir = Some(value))),
    ("suspect_after", |config, text| duration(text).map(|value| config.suspect_after = value)),
    ("lost_after", |config, text| duration(text).map(|value| config.lost_after = Some(value))),
    ("remove_ephemeral_after", |config, text| {
        duration(text).map(|value| config.remove_ephemeral_after = value)
    }),
    ("notice", |config, text| duration(text).map(|value| config.notice = value)),
    ("keep_events", |config, text| count(text).map(|value| config.keep_events = value)),
    ("keep_keys", |config, text| count(text).map(|value| config.keep_keys = value)),
    ("max_allocations", |config, text| count(text).map(|value| config.max_allocations = value)),
    ("policy", |config, text| parsed(text).map(|value| config.policy = value)),
    ("log_format", |config, text| parsed(text).map(|value| config.log_format = value)),
    ("sample_every", |config, text| duration(text).map(|value| config.sample_every = value)),
    ("default_rules", |config, text| rule(text).map(|value| config.default_rules.push(value))),
    ("max_profiled", |config, text| count(text).map(|value| config.max_profiled = value)),
    ("revoke_idle_after", |config, text| duration(text).map(|value| config.revoke_idle_after = Some(value))),
    ("idle_warning", |config, text| duration(text).map(|value| config.idle_warning = Some(value))),
    ("report_root", |config, text| parsed(text).map(|value| config.report_root = Some(value))),
    ("keep_reports", |config, text| count(text).map(|value| config.keep_reports = value)),
    ("s3_prefixes", |config, text| parsed(text).map(|value| config.s3.prefixes.push(value))),
    ("s3_endpoint", |config, text| parsed(text).map(|value| config.s3.endpoint = Some(value))),
    ("s3_region", |config, text| parsed(text).map(|value| config.s3.region = Some(value))),
    ("s3_access_key_id", |config, text| parsed(text).map(|value| config.s3.access_key_id = Some(value))),
    (SECRET, |config, text| parsed(text).map(|value| config.s3.secret_access_key = Some(value))),
    ("s3_instance_credentials", |config, text| {
        parsed(&text.to_ascii_lowercase()).map(|value| config.s3.instance_credentials = value)
    }),
];
/// The keys that take a list. Their setters are given one item at a time.
const LISTS: &[&str] = &["default_rules", "s3_prefixes"];
/// The keys that take true or false.
const SWITCHES: &[&str] = &["s3_instance_credentials"];

impl Config {
    /// The defaults, overridden by a file. A relative path starts at the file's directory.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let mut text = String::new();
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
        if read.map_err(|cause| ConfigError::Read { path: path.to_owned(), cause })? as u64 > MAX_FILE_BYTES {
            return Err(ConfigError::TooLarge(path.to_owned()));
        }
        let mut config = Self::parse(&text).map_err(|(at, problem)| {
            let line = text.bytes().take(at).filter(|&byte| byte == b'\n').count() + 1;
            ConfigError::Line { path: path.to_owned(), line, problem }
        })?;
        let resolve = |dir: PathBuf| match (dir.strip_prefix("~"), std::env::home_dir()) {
            (Ok(inside), Some(home)) => home.join(inside),
            _ => path.parent().unwrap_or(path).join(dir),
        };
        (config.data_dir, config.report_root) =
            (config.data_dir.map(resolve), config.report_root.map(resolve));
        Ok(config)
    }

    /// An error comes with its place in `text`.
    fn parse(text: &str) -> Result<Self, (usize, String)> {
        let entries: BTreeMap<Spanned<String>, Value> = toml::from_str(text).map_err(|error| {
            let problem = format!("{}; a setting looks like notice = \"10s\"", error.message().trim());
            (error.span().map_or(0, |span| span.start), problem)
        })?;
        let (mut config, mut seen) = (Self::default(), Vec::new());
        for (key, value) in &entries {
            let name = key.get_ref().to_ascii_lowercase().replace('-', "_");
            let result = if seen.contains(&name) {
                Err(format!("{name} is set twice"))
            } else {
                config.set(&name, value)
            };
            result.map_err(|problem| (key.span().start, problem))?;
            seen.push(name);
        }
        Ok(config)
    }

    fn set(&mut self, key: &str, value: &Value) -> Result<(), String> {
        match value {
            Value::Array(items) if LISTS.contains(&key) => items.iter().try_for_each(|item| match item {
                Value::String(_) => self.set_one(key, item),
                _ => Err(format!("{key} holds {item}; each of its items is a text in quotes")),
            }),
            _ => self.set_one(key, value),
        }
    }

    fn set_one(&mut self, key: &str, value: &Value) -> Result<(), String> {
        let text = match value {
            Value::Table(_) => {
                return Err(format!(
                    "[{}] is a section, and the file has none; remove that line",
                    key.escape_debug()
                ));
            }
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let (_, set) = KEYS.iter().find(|(name, _)| *name == key).ok_or_else(|| unknown_key(key))?;
        let shown = if key == SECRET { "not one text".to_owned() } else { format!("{text:?}") };
        if value.is_array() || (value.is_bool() && !SWITCHES.contains(&key)) || text.trim().is_empty() {
            return Err(format!("{key} is {shown}; give it one value, or remove the line for the default"));
        }
        set(self, &text).map_err(|problem| format!("{key} cannot be {shown}: {problem}"))
    }

    pub(crate) fn settings(&self) -> Result<Settings, ConfigError> {
        let lost_after = self.lost_after.unwrap_or(Settings::default().lost_after.max(self.suspect_after));
        for (key, value, least, named) in [
            ("suspect_after", self.suspect_after, MIN_SUSPECT_AFTER, ""),
            ("lost_after", lost_after, self.suspect_after, " (suspect_after)"),
            ("remove_ephemeral_after", self.remove_ephemeral_after, Duration::ZERO, ""),
            ("notice", self.notice, Duration::ZERO, ""),
        ] {
            in_range(key, value, (least, named), (MAX_DURATION, ""))?;
        }
        for (key, value) in [
            ("keep_events", self.keep_events),
            ("max_allocations", self.max_allocations),
            ("max_profiled", self.max_profiled),
            ("keep_reports", self.keep_reports),
        ] {
            if value == 0 {
                return Err(ConfigError::Range {
                    key,
                    value: value.to_string(),
                    must_be: "at least 1".to_owned(),
                });
            }
        }
        Ok(Settings {
            suspect_after: self.suspect_after,
            lost_after,
            remove_ephemeral_after: self.remove_ephemeral_after,
            notice: self.notice,
            keep_keys: self.keep_keys,
            max_allocations: self.max_allocations,
            policy: self.policy,
            keep_reports: self.keep_reports,
        })
    }

    pub(crate) fn profiling(&self, heartbeat_period: Duration) -> Result<profiling::Settings, ConfigError> {
        in_range("sample_every", self.sample_every, (MIN_SAMPLE_EVERY, ""), (MAX_SAMPLE_EVERY, ""))?;
        let mut names = HashSet::new();
        if let Some(rule) =
            self.default_rules.iter().find(|rule| !names.insert(&rule.rule_configuration_name))
        {
            return Err(ConfigError::RepeatedRule(rule.rule_configuration_name.to_string()));
        }
        let idle = self.revoke_idle_after.map(|revoke_after| {
            in_range("revoke_idle_after", revoke_after, (2 * MIN_IDLE_WARNING, ""), (MAX_DURATION, ""))?;
            let warning = self.idle_warning.unwrap_or(USUAL_IDLE_WARNING.min(revoke_after / 2));
            in_range(
                "idle_warning",
                warning,
                (MIN_IDLE_WARNING, ""),
                (revoke_after, " (revoke_idle_after)"),
            )?;
            Ok(IdlePolicy { revoke_after, warning })
        });
        Ok(profiling::Settings {
            sample_period: self.sample_every,
            report_period: heartbeat_period.min(LONGEST_REPORT_PERIOD).max(self.sample_every),
            default_rules: self.default_rules.iter().cloned().map(Arc::new).collect(),
            max_profiled: self.max_profiled.try_into().unwrap_or(usize::MAX),
            idle: idle.transpose()?,
        })
    }
}

/// Each bound comes with the words that say where it is from.
fn in_range(
    key: &'static str,
    value: Duration,
    (least, of_least): (Duration, &str),
    (most, of_most): (Duration, &str),
) -> Result<(), ConfigError> {
    if (least..=most).contains(&value) {
        return Ok(());
    }
    let must_be = format!("from {}{of_least} to {}{of_most}", format_duration(least), format_duration(most));
    Err(ConfigError::Range { key, value: format_duration(value), must_be })
}

fn unknown_key(key: &str) -> String {
    /// Below this Jaro-Winkler likeness, a suggestion misleads more than it helps.
    const ALIKE: f64 = 0.75;
    let names = || KEYS.iter().map(|&(name, _)| name);
    let likeness = names().map(|name| (strsim::jaro_winkler(key, name), name));
    match likeness.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|&(likeness, _)| likeness >= ALIKE) {
        Some((_, name)) => format!("unknown key {key:?}; did you mean {name}?"),
        None => format!("unknown key {key:?}; the keys are {}", names().collect::<Vec<_>>().join(", ")),
    }
}
