//! The broker's settings, and the bounds on each.

mod etcd;
mod file;

use std::collections::HashSet;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use allotment_ledger::{Policy, QueuePolicy, Settings};
use allotment_resources::ProfilerRuleConfiguration;
use allotment_resources::limits::MAX_DURATION;
use allotment_resources::text::format_duration;
pub use etcd::{EtcdError, EtcdSettings};

use crate::access::AccessSettings;
use crate::profiling::{self, IdlePolicy};
use crate::reports::S3Settings;

/// Any less, and the delays of a healthy machine would pass for silence.
const MIN_SUSPECT_AFTER: Duration = Duration::from_millis(100);
/// The kernel counts CPU time in ticks of 10 ms, so a shorter sample would be mostly noise.
const MIN_SAMPLE_PERIOD: Duration = Duration::from_millis(20);
/// Rules wait for hundreds of samples, so with a longer period they would hardly ever judge.
const MAX_SAMPLE_PERIOD: Duration = Duration::from_secs(3600);
/// Agents report usage with the period of their heartbeats, but this often at least, to keep listings fresh.
const LONGEST_REPORT_PERIOD: Duration = Duration::from_secs(5);
/// Any less, and a holder could hardly hear the warning.
const MIN_IDLE_WARNING: Duration = Duration::from_millis(100);
/// Time for a person to see the warning and act.
const USUAL_IDLE_WARNING: Duration = Duration::from_secs(600);
/// Shares are looked at once a second.
const MIN_HALF_LIFE: Duration = Duration::from_secs(1);
/// Any less, and a busy machine could not connect.
const MIN_HANDSHAKE: Duration = Duration::from_millis(100);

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
    pub max_grace: Duration,
    /// The newest events that stay on disk, whatever the snapshots. A watcher that falls further behind
    /// must start again from a snapshot.
    pub keep_events: u64,
    pub keep_keys: u64,
    pub max_allocations: u64,
    pub policy: Policy,
    pub queue_policy: QueuePolicy,
    pub queue_patience: Duration,
    pub wait_grace: Duration,
    pub max_waiting: u64,
    pub share_half_life: Duration,
    pub max_jobs: u64,
    pub keep_jobs: u64,
    pub keep_jobs_for: Duration,
    pub log_format: LogFormat,
    /// Between the samples of an allocation that has rules.
    pub sample_period: Duration,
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
    pub access: AccessSettings,
    pub etcd: EtcdSettings,
    /// The cluster is made up. It is no key of the file.
    pub demo: bool,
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
            max_grace: settings.max_grace,
            keep_events: 1_000_000,
            keep_keys: settings.keep_keys,
            max_allocations: settings.max_allocations,
            policy: settings.policy,
            queue_policy: settings.queue_policy,
            queue_patience: settings.queue_patience,
            wait_grace: settings.wait_grace,
            max_waiting: settings.max_waiting,
            share_half_life: settings.share_half_life,
            max_jobs: settings.max_jobs,
            keep_jobs: settings.keep_jobs,
            keep_jobs_for: settings.keep_jobs_for,
            log_format: LogFormat::Text,
            sample_period: Duration::from_millis(500),
            default_rules: Vec::new(),
            max_profiled: 10_000,
            revoke_idle_after: None,
            idle_warning: None,
            report_root: None,
            keep_reports: settings.keep_reports,
            s3: S3Settings::default(),
            access: AccessSettings::default(),
            etcd: EtcdSettings::default(),
            demo: false,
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
    #[error("{key} is {value}, and must be {must_be}")]
    Range { key: &'static str, value: String, must_be: String },
    #[error("default_rules has {0} more than once; keep one")]
    RepeatedRule(String),
    #[error("{0}")]
    Etcd(String),
}

impl Config {
    pub(crate) fn settings(&self) -> Result<Settings, ConfigError> {
        let lost_after = self.lost_after.unwrap_or(Settings::default().lost_after.max(self.suspect_after));
        for (key, value, least, named) in [
            ("suspect_after", self.suspect_after, MIN_SUSPECT_AFTER, ""),
            ("lost_after", lost_after, self.suspect_after, " (suspect_after)"),
            ("remove_ephemeral_after", self.remove_ephemeral_after, Duration::ZERO, ""),
            ("notice", self.notice, Duration::ZERO, ""),
            ("max_grace", self.max_grace, Duration::ZERO, ""),
            ("queue_patience", self.queue_patience, Duration::ZERO, ""),
            ("wait_grace", self.wait_grace, MIN_SUSPECT_AFTER, ""),
            ("share_half_life", self.share_half_life, MIN_HALF_LIFE, ""),
            ("keep_jobs_for", self.keep_jobs_for, Duration::from_secs(1), ""),
            ("handshake_timeout", self.access.handshake_timeout, MIN_HANDSHAKE, ""),
        ] {
            in_range(key, value, (least, named), (MAX_DURATION, ""))?;
        }
        for (key, value) in [
            ("keep_events", self.keep_events),
            ("max_allocations", self.max_allocations),
            ("max_profiled", self.max_profiled),
            ("keep_reports", self.keep_reports),
            ("max_connections", self.access.max_connections),
            ("max_connections_per_peer", self.access.max_connections_per_peer),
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
            max_grace: self.max_grace,
            keep_keys: self.keep_keys,
            max_allocations: self.max_allocations,
            policy: self.policy,
            queue_policy: self.queue_policy,
            queue_patience: self.queue_patience,
            wait_grace: self.wait_grace,
            max_waiting: self.max_waiting,
            share_half_life: self.share_half_life,
            keep_reports: self.keep_reports,
            max_jobs: self.max_jobs,
            keep_jobs: self.keep_jobs,
            keep_jobs_for: self.keep_jobs_for,
            ..Settings::default()
        })
    }

    /// The keys that cannot change while a broker runs, and differ in `other`.
    pub(crate) fn fixed_keys_changed_in(&self, other: &Self) -> Vec<&'static str> {
        let keys = [
            ("listen", self.listen != other.listen),
            ("data_dir", self.data_dir != other.data_dir),
            ("socket", self.access.socket != other.access.socket),
            ("log_format", self.log_format != other.log_format),
            ("keep_events", self.keep_events != other.keep_events),
            ("keep_keys", self.keep_keys != other.keep_keys),
            ("keep_reports", self.keep_reports != other.keep_reports),
            ("sample_period", self.sample_period != other.sample_period),
            ("report_root", self.report_root != other.report_root),
            ("s3_*", self.s3 != other.s3),
            ("etcd*", self.etcd != other.etcd),
        ];
        keys.into_iter().filter_map(|(key, changed)| changed.then_some(key)).collect()
    }

    pub(crate) fn profiling(&self, heartbeat_period: Duration) -> Result<profiling::Settings, ConfigError> {
        in_range("sample_period", self.sample_period, (MIN_SAMPLE_PERIOD, ""), (MAX_SAMPLE_PERIOD, ""))?;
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
            sample_period: self.sample_period,
            report_period: heartbeat_period.min(LONGEST_REPORT_PERIOD).max(self.sample_period),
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
