//! The TOML file of settings: its keys, and how each value is read.

use std::collections::HashMap;
use std::fmt::Display;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use allotment_input::{Document, Entry, FileError, Value, nearest};
use allotment_profiler::parse_rule;
use allotment_resources::text::parse_duration;

use super::Config;

type Setter = fn(&mut Config, Setting) -> Result<(), FileError>;

/// Any text is a valid secret, so no refusal shows one.
const KEYS: &[(&str, Setter)] = &[
    ("listen", |config, value| value.parsed().map(|it| config.listen = it)),
    ("data_dir", |config, value| value.parsed().map(|it| config.data_dir = Some(it))),
    ("suspect_after", |config, value| value.duration().map(|it| config.suspect_after = it)),
    ("lost_after", |config, value| value.duration().map(|it| config.lost_after = Some(it))),
    ("remove_ephemeral_after", |config, value| value.duration().map(|it| config.remove_ephemeral_after = it)),
    ("max_grace", |config, value| value.duration().map(|it| config.max_grace = it)),
    ("notice", |config, value| value.duration().map(|it| config.notice = it)),
    ("keep_events", |config, value| value.count().map(|it| config.keep_events = it)),
    ("keep_keys", |config, value| value.count().map(|it| config.keep_keys = it)),
    ("max_allocations", |config, value| value.count().map(|it| config.max_allocations = it)),
    ("policy", |config, value| value.parsed().map(|it| config.policy = it)),
    ("queue_policy", |config, value| value.parsed().map(|it| config.queue_policy = it)),
    ("queue_patience", |config, value| value.duration().map(|it| config.queue_patience = it)),
    ("wait_grace", |config, value| value.duration().map(|it| config.wait_grace = it)),
    ("max_waiting", |config, value| value.count().map(|it| config.max_waiting = it)),
    ("share_half_life", |config, value| value.duration().map(|it| config.share_half_life = it)),
    ("max_jobs", |config, value| value.count().map(|it| config.max_jobs = it)),
    ("keep_jobs", |config, value| value.count().map(|it| config.keep_jobs = it)),
    ("keep_jobs_for", |config, value| value.duration().map(|it| config.keep_jobs_for = it)),
    ("log_format", |config, value| value.parsed().map(|it| config.log_format = it)),
    ("sample_period", |config, value| value.duration().map(|it| config.sample_period = it)),
    ("default_rules", |config, value| value.list(parse_rule).map(|it| config.default_rules = it)),
    ("max_profiled", |config, value| value.count().map(|it| config.max_profiled = it)),
    ("revoke_idle_after", |config, value| value.duration().map(|it| config.revoke_idle_after = Some(it))),
    ("idle_warning", |config, value| value.duration().map(|it| config.idle_warning = Some(it))),
    ("report_root", |config, value| value.parsed().map(|it| config.report_root = Some(it))),
    ("keep_reports", |config, value| value.count().map(|it| config.keep_reports = it)),
    ("s3_prefixes", |config, value| value.list(str::parse).map(|it| config.s3.prefixes = it)),
    ("s3_endpoint", |config, value| value.parsed().map(|it| config.s3.endpoint = Some(it))),
    ("s3_region", |config, value| value.parsed().map(|it| config.s3.region = Some(it))),
    ("s3_access_key_id", |config, value| value.parsed().map(|it| config.s3.access_key_id = Some(it))),
    ("s3_secret_access_key", |config, value| value.parsed().map(|it| config.s3.secret_access_key = Some(it))),
    ("s3_instance_credentials", |config, value| value.switch().map(|it| config.s3.instance_credentials = it)),
    ("tls_cert", |config, value| value.parsed().map(|it| config.access.tls_cert = Some(it))),
    ("tls_key", |config, value| value.parsed().map(|it| config.access.tls_key = Some(it))),
    ("tls_ca", |config, value| value.parsed().map(|it| config.access.tls_ca = Some(it))),
    ("client_ca", |config, value| value.parsed().map(|it| config.access.client_ca = Some(it))),
    ("client_ca_key", |config, value| value.parsed().map(|it| config.access.client_ca_key = Some(it))),
    ("credentials", |config, value| value.parsed().map(|it| config.access.credentials = Some(it))),
    ("socket", |config, value| value.parsed().map(|it| config.access.socket = Some(it))),
    ("socket_operators", |config, value| value.names().map(|it| config.access.socket_operators = it)),
    ("socket_tenant", |config, value| value.parsed().map(|it| config.access.socket_tenant = it)),
    ("insecure", |config, value| value.switch().map(|it| config.access.insecure = it)),
    ("allowed_hosts", |config, value| value.names().map(|it| config.access.allowed_hosts = it)),
    ("max_connections", |config, value| value.count().map(|it| config.access.max_connections = it)),
    ("max_connections_per_peer", |config, value| {
        value.count().map(|it| config.access.max_connections_per_peer = it)
    }),
    ("handshake_timeout", |config, value| value.duration().map(|it| config.access.handshake_timeout = it)),
    ("rate_limit", |config, value| value.rate().map(|it| config.access.rate_limit = Some(it))),
    ("etcd", |config, value| value.list(str::parse).map(|it| config.etcd.urls = it)),
    ("etcd_prefix", |config, value| value.parsed().map(|it| config.etcd.prefix = it)),
    ("etcd_ca", |config, value| value.parsed().map(|it| config.etcd.ca = Some(it))),
    ("etcd_cert", |config, value| value.parsed().map(|it| config.etcd.cert = Some(it))),
    ("etcd_key", |config, value| value.parsed().map(|it| config.etcd.key = Some(it))),
    ("etcd_user", |config, value| value.parsed().map(|it| config.etcd.user = Some(it))),
    ("etcd_password", |config, value| value.written().map(|it| config.etcd.password = Some(it))),
    ("etcd_lease", |config, value| value.duration().map(|it| config.etcd.lease = it)),
    ("etcd_compact", |config, value| value.switch().map(|it| config.etcd.compact = it)),
];

impl Config {
    /// The defaults, overridden by a file. A relative path starts at the file's directory.
    pub fn load(path: &Path) -> Result<Self, FileError> {
        let document = &Document::open(path)?.with_secrets(r#"notice = "10s""#);
        let (entries, mut config, mut seen) = (document.parse_toml()?, Self::default(), HashMap::new());
        for entry in &entries {
            if matches!(entry.value, Value::Table(_)) {
                return Err(document.error(
                    entry,
                    "is a section, and the file has none; write each key in full, as in s3_region",
                ));
            }
            let (key, set) =
                KEYS.iter().find(|(key, _)| entry.is(key)).ok_or_else(|| unknown(document, entry))?;
            if let Some(first) = seen.insert(key, entry) {
                return Err(document.twice(first, entry));
            }
            set(&mut config, Setting { document, entry })?;
        }
        let resolve = |dir: PathBuf| match (dir.strip_prefix("~"), std::env::home_dir()) {
            (Ok(inside), Some(home)) => home.join(inside),
            _ => path.parent().unwrap_or(path).join(dir),
        };
        let Self { access, data_dir, report_root, etcd, .. } = &mut config;
        let others = [data_dir, report_root, &mut etcd.ca, &mut etcd.cert, &mut etcd.key];
        for path in access.paths().into_iter().chain(others) {
            *path = path.take().map(resolve);
        }
        Ok(config)
    }
}

fn unknown(document: &Document, entry: &Entry) -> FileError {
    let keys: Vec<&str> = KEYS.iter().map(|&(key, _)| key).collect();
    let advice = match nearest(&entry.key, keys.iter().copied()) {
        Some(key) => format!("did you mean {key}?"),
        None => format!("the keys are {}", keys.join(", ")),
    };
    document.error(entry, format_args!("is an unknown key; {advice}"))
}

/// One key's value.
#[derive(Clone, Copy)]
struct Setting<'a> {
    document: &'a Document,
    entry: &'a Entry,
}

impl Setting<'_> {
    /// With any spaces at its ends, which a password may have.
    fn written(self) -> Result<String, FileError> {
        let text = self.document.text(self.entry)?;
        // Neither `credentials = false` nor `credentials = ""` means a file of that name.
        if text.trim().is_empty() || matches!(self.entry.value, Value::Switch(_)) {
            return Err(self.document.error(
                self.entry,
                "takes a value in quotes that is not empty; give one, or remove the line for the default",
            ));
        }
        Ok(text.to_owned())
    }

    fn read<T, E: Display>(self, parse: impl Fn(&str) -> Result<T, E>) -> Result<T, FileError> {
        let text = self.written()?;
        parse(text.trim()).map_err(|cause| self.document.refuse(self.entry, &text, cause))
    }

    fn parsed<T: FromStr<Err: Display>>(self) -> Result<T, FileError> {
        self.read(str::parse)
    }

    fn duration(self) -> Result<Duration, FileError> {
        self.read(parse_duration)
    }

    fn switch(self) -> Result<bool, FileError> {
        self.document.switch(self.entry)
    }

    fn number<T: FromStr>(self, expected: &str) -> Result<T, FileError> {
        let text = self.document.number(self.entry)?;
        text.parse().map_err(|_| self.document.refuse(self.entry, &text, expected))
    }

    fn count(self) -> Result<u64, FileError> {
        self.number("expected a whole number, such as 1000000")
    }

    fn rate(self) -> Result<NonZeroU32, FileError> {
        self.number("expected a whole number from 1 to 4294967295")
    }

    /// One item needs no brackets.
    fn list<T, E: Display>(self, parse: impl Fn(&str) -> Result<T, E>) -> Result<Vec<T>, FileError> {
        let items = match &self.entry.value {
            Value::List(items) => items,
            _ => std::slice::from_ref(self.entry),
        };
        let item = |entry: &Entry| match entry.value {
            Value::Text(_) => Setting { document: self.document, entry }.read(&parse),
            _ => Err(self.document.error(entry, "takes a list of texts in quotes")),
        };
        items.iter().map(item).collect()
    }

    /// No user or host has a comma in its name, so `"alice, bob"` is two.
    fn names(self) -> Result<Vec<String>, FileError> {
        let items: Vec<String> = self.list(str::parse)?;
        let names = items.iter().flat_map(|item| item.split(',')).map(str::trim);
        Ok(names.filter(|name| !name.is_empty()).map(str::to_owned).collect())
    }
}
