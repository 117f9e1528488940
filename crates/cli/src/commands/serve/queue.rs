//! The flags of a broker's queue and jobs.

use std::time::Duration;

use allotment_broker::Config;
use allotment_ledger::QueuePolicy;
use allotment_resources::text::parse_duration;

use crate::args::flags;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Queue")]
pub struct QueueArgs {
    /// The order within a priority and a tenant: short, easy or fifo [default: short]
    #[arg(long, value_name = "NAME")]
    queue_policy: Option<QueuePolicy>,

    /// The longest that later requests of its tenant go before one that waits [default: 48h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    queue_patience: Option<Duration>,

    /// How long a waiting request outlasts its client [default: 15s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    wait_grace: Option<Duration>,

    /// The most waiting requests [default: 250000]
    #[arg(long, value_name = "N", value_parser = flags::count, allow_hyphen_values = true)]
    max_waiting: Option<u64>,

    /// After this long, past usage counts half in a tenant's fair share [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    share_half_life: Option<Duration>,

    /// The most jobs that may wait or run; an array is one [default: 1000000]
    #[arg(long, value_name = "N", value_parser = flags::count, allow_hyphen_values = true)]
    max_jobs: Option<u64>,

    /// How many ended jobs are remembered [default: 200000]
    #[arg(long, value_name = "N", value_parser = flags::count, allow_hyphen_values = true)]
    keep_jobs: Option<u64>,

    /// How long an ended job is remembered [default: 30d]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    keep_jobs_for: Option<Duration>,
}

impl QueueArgs {
    pub fn apply(self, config: &mut Config) {
        config.queue_policy = self.queue_policy.unwrap_or(config.queue_policy);
        config.queue_patience = self.queue_patience.unwrap_or(config.queue_patience);
        config.wait_grace = self.wait_grace.unwrap_or(config.wait_grace);
        config.max_waiting = self.max_waiting.unwrap_or(config.max_waiting);
        config.share_half_life = self.share_half_life.unwrap_or(config.share_half_life);
        config.max_jobs = self.max_jobs.unwrap_or(config.max_jobs);
        config.keep_jobs = self.keep_jobs.unwrap_or(config.keep_jobs);
        config.keep_jobs_for = self.keep_jobs_for.unwrap_or(config.keep_jobs_for);
    }
}
