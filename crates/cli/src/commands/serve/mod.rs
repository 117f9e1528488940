//! `allot serve`: run a broker. `allot up` shares its flags and its start.

mod access;
pub mod etcd;
mod queue;

use std::{path::PathBuf, time::Duration};

use allotment_broker::{Broker, Config, LogFormat, StartError};
use allotment_ledger::Policy;
use allotment_profiler::parse_rule;
use allotment_resources::{ProfilerRuleConfiguration, text::parse_duration};
use tokio_util::sync::CancellationToken;

use self::{access::AccessArgs, etcd::EtcdArgs, queue::QueueArgs};
use crate::{
    args::flags,
    exit::bad_input,
    process::{
        dirs, logging,
        signals::{self, Hangups},
        systemd,
    },
};

const EXAMPLES: &str = "\
Each flag is also a key of the configuration file, as in `suspect_after = \"30s\"`, and flags win. Secrets \
have no flag: set s3_secret_access_key and etcd_password in the file, or AWS_SECRET_ACCESS_KEY and \
ALLOT_ETCD_PASSWORD. RUST_LOG filters the \
log. SIGTERM or Ctrl-C stops the broker cleanly, and SIGHUP reloads its files.

Examples:
  allot serve
  allot serve --config /etc/allot/broker/allot.toml                  # on a network, after `allot init`
  allot serve --socket /run/allot/allot.sock                         # for the users of this machine
  allot serve --etcd http://127.0.0.1:2379                           # one of several that take over
  allot serve --default-rules IdleAllocation --revoke-idle-after 2h  # flag idle grants, then take them back";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    broker: BrokerArgs,
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Broker")]
pub struct BrokerArgs {
    /// The address to serve on; port 0 takes a free one [default: 127.0.0.1:7411]
    #[arg(long, value_name = "ADDR", value_parser = flags::text)]
    listen: Option<String>,

    /// Where the journal is kept [default: ~/.local/share/allotment/broker]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,

    /// A TOML file of these settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// A node that is silent this long gets no new grants [default: 15s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    suspect_after: Option<Duration>,

    /// A node that is silent this long is lost, and its holders are told [default: 2m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    lost_after: Option<Duration>,

    /// An ephemeral node that has been lost this long is removed [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    remove_ephemeral_after: Option<Duration>,

    /// Resources return this long after their lease or walltime runs out [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    notice: Option<Duration>,

    /// The longest --grace that a request may have [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    max_grace: Option<Duration>,

    /// How many events are kept for watchers [default: 1000000]
    #[arg(long, value_name = "N", value_parser = flags::count, allow_hyphen_values = true)]
    keep_events: Option<u64>,

    /// How many keys of ended allocations are kept [default: 1000000]
    #[arg(long, value_name = "N", value_parser = flags::count, allow_hyphen_values = true)]
    keep_keys: Option<u64>,

    /// The most live allocations [default: 10000000]
    #[arg(long, value_name = "N", value_parser = flags::count, allow_hyphen_values = true)]
    max_allocations: Option<u64>,

    /// How a node is chosen: pack, tight, first-fit, best-fit or spread [default: pack]
    #[arg(long, value_name = "NAME")]
    policy: Option<Policy>,

    /// The log's format: text or json [default: text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,

    #[command(flatten)]
    etcd: EtcdArgs,

    /// A standby takes over once the leader has been silent this long [default: 3s]
    #[arg(long, help_heading = "High availability", value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    etcd_lease: Option<Duration>,

    /// Compact etcd, which drops the old revisions of everyone's keys [default: true]
    #[arg(long, help_heading = "High availability", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    etcd_compact: Option<bool>,

    #[command(flatten)]
    queue: QueueArgs,

    #[command(flatten)]
    access: AccessArgs,

    #[command(flatten)]
    profiling: ProfilingArgs,
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Usage and reports")]
struct ProfilingArgs {
    /// The time between samples of an allocation that has rules [default: 500ms]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    sample_period: Option<Duration>,

    /// A built-in rule for every allocation; repeat for several
    #[arg(long, value_name = "NAME[:K=V,…]", value_parser = parse_rule)]
    default_rules: Vec<ProfilerRuleConfiguration>,

    /// The most allocations whose rules are judged at one time [default: 10000]
    #[arg(long, value_name = "N", value_parser = flags::count, allow_hyphen_values = true)]
    max_profiled: Option<u64>,

    /// Revoke an allocation that stays idle this long; without it, none is
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    revoke_idle_after: Option<Duration>,

    /// Warn its holder this long before [default: 10m, or half of that time if shorter]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    idle_warning: Option<Duration>,

    /// The directory that holds every report [default: reports, in the data directory]
    #[arg(long, value_name = "DIR")]
    report_root: Option<PathBuf>,

    /// How many ended allocations keep their verdicts and reports [default: 10000]
    #[arg(long, value_name = "N", value_parser = flags::count, allow_hyphen_values = true)]
    keep_reports: Option<u64>,

    /// Allow uploads of reports under this s3://BUCKET/PREFIX; repeat for several
    #[arg(long, value_name = "URL", value_parser = flags::text)]
    s3_prefixes: Vec<String>,

    /// The S3 server [default: Amazon's]
    #[arg(long, value_name = "URL", value_parser = flags::text)]
    s3_endpoint: Option<String>,

    /// The region of the buckets
    #[arg(long, value_name = "NAME", value_parser = flags::text)]
    s3_region: Option<String>,

    /// The key that signs uploads [default: AWS_ACCESS_KEY_ID]
    #[arg(long, value_name = "ID", value_parser = flags::text)]
    s3_access_key_id: Option<String>,

    /// Get credentials from the cloud's metadata service [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    s3_instance_credentials: Option<bool>,
}

impl ProfilingArgs {
    /// A repeated flag replaces the file's whole list.
    fn apply(self, config: &mut Config) {
        config.sample_period = self.sample_period.unwrap_or(config.sample_period);
        if !self.default_rules.is_empty() {
            config.default_rules = self.default_rules;
        }
        config.max_profiled = self.max_profiled.unwrap_or(config.max_profiled);
        config.revoke_idle_after = self.revoke_idle_after.or(config.revoke_idle_after);
        config.idle_warning = self.idle_warning.or(config.idle_warning);
        config.report_root = self.report_root.or(config.report_root.take());
        config.keep_reports = self.keep_reports.unwrap_or(config.keep_reports);
        let s3 = &mut config.s3;
        if !self.s3_prefixes.is_empty() {
            s3.prefixes = self.s3_prefixes;
        }
        s3.endpoint = self.s3_endpoint.or(s3.endpoint.take());
        s3.region = self.s3_region.or(s3.region.take());
        s3.access_key_id = self.s3_access_key_id.or(s3.access_key_id.take());
        s3.instance_credentials = self.s3_instance_credentials.unwrap_or(s3.instance_credentials);
    }
}

impl BrokerArgs {
    /// The defaults, then the file, then the flags.
    pub fn into_config(self) -> anyhow::Result<Config> {
        let mut config = match &self.config {
            Some(path) => Config::load(path).map_err(bad_input)?,
            None => Config::default(),
        };
        config.data_dir = self.data_dir.or(config.data_dir);
        config.listen = self.listen.unwrap_or(config.listen);
        config.suspect_after = self.suspect_after.unwrap_or(config.suspect_after);
        config.lost_after = self.lost_after.or(config.lost_after);
        config.remove_ephemeral_after = self.remove_ephemeral_after.unwrap_or(config.remove_ephemeral_after);
        config.notice = self.notice.unwrap_or(config.notice);
        config.max_grace = self.max_grace.unwrap_or(config.max_grace);
        config.keep_events = self.keep_events.unwrap_or(config.keep_events);
        config.keep_keys = self.keep_keys.unwrap_or(config.keep_keys);
        config.max_allocations = self.max_allocations.unwrap_or(config.max_allocations);
        config.policy = self.policy.unwrap_or(config.policy);
        config.log_format = self.log_format.unwrap_or(config.log_format);
        config.access = self.access.over(config.access);
        config.etcd = self.etcd.over(config.etcd);
        config.etcd.lease = self.etcd_lease.unwrap_or(config.etcd.lease);
        config.etcd.compact = self.etcd_compact.unwrap_or(config.etcd.compact);
        self.queue.apply(&mut config);
        self.profiling.apply(&mut config);
        Ok(config)
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (config, hangups) = (args.broker.clone().into_config()?, Hangups::catch()?);
    logging::init(config.log_format);
    let broker = start(&config).await?;
    // Until here a signal simply ends the program, so that a long replay can be interrupted.
    let shutdown = signals::shutdown()?;
    keep_reloading(args.broker, &broker, hangups, shutdown.clone());
    logging::announce(config.log_format, broker.local_addr());
    systemd::ready();
    Ok(broker.run(shutdown).await?)
}

/// Whichever of the two ends first stops the other. `work` must end at `shutdown`, and the broker outlasts it.
pub async fn run_beside<T>(
    broker: Broker,
    shutdown: &CancellationToken,
    work: impl Future<Output = T>,
) -> anyhow::Result<T> {
    let stop_broker = CancellationToken::new();
    let (served, done) = tokio::join!(
        async {
            let _then = shutdown.clone().drop_guard();
            broker.run(stop_broker.clone()).await
        },
        async {
            let _then = stop_broker.clone().drop_guard();
            work.await
        },
    );
    served?;
    Ok(done)
}

pub fn keep_reloading(args: BrokerArgs, broker: &Broker, mut hangups: Hangups, shutdown: CancellationToken) {
    let reloader = broker.reloader();
    tokio::spawn(async move {
        while hangups.next(&shutdown).await.is_some() {
            systemd::reloading(async { Ok(reloader.reload(&args.clone().into_config()?).await?) }).await;
        }
    });
}

pub async fn start(config: &Config) -> anyhow::Result<Broker> {
    let data_dir = config.data_dir.clone().map_or_else(dirs::data_dir, Ok)?;
    Broker::start(config, &data_dir).await.map_err(failure)
}

pub fn failure(error: StartError) -> anyhow::Error {
    if error.is_bad_input() { bad_input(error) } else { error.into() }
}
