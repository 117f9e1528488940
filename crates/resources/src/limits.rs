//! The limits on what a node reports and a request asks.
//!
//! Each is far above real use. Together they keep a sum over every node inside 128 bits, an amount
//! inside a double's exact range where that is practical, and a record small enough to page.

use std::time::Duration;

/// A billion cores, so that one node can stand for a whole machine room in a simulation.
pub const MAX_CPU_MILLIS: u64 = 1_000_000_000_000;
/// 4 PiB, which a double still counts to the byte.
pub const MAX_BYTES: u64 = 1 << 52;
/// A petabit a second.
pub const MAX_MBPS: u64 = 1_000_000_000;
/// Of a named resource or a pool.
pub const MAX_COUNT: u64 = 1_000_000_000_000_000;
/// A million times the reference node, in thousandths.
pub const MAX_PERFORMANCE: u64 = 1_000_000_000;
/// Sixteen cards split seven ways by MIG fit, and a card's links fit one 128-bit mask.
pub const MAX_GPUS: usize = 128;
/// Far more than a node can have, so that asking for too many is explained like any other shortage.
pub const MAX_GPUS_ASKED: u64 = 1_000_000;
/// A share is at least a thousandth of a card.
pub const MAX_CLIENTS_PER_GPU: u64 = 1000;

/// In bytes; the length of a DNS name. It holds for names, keys, ids, addresses and images.
pub const MAX_NAME: usize = 253;
/// In bytes, for the values of labels and tags, and for reasons.
pub const MAX_TEXT: usize = 1024;
/// Feature discovery tools put a hundred or two on a node.
pub const MAX_LABELS: usize = 512;
pub const MAX_IMAGES: usize = 1024;
/// Tags, named resources, pools, GPU models or preferred nodes, in one request or report.
pub const MAX_ENTRIES: usize = 64;
/// Of one job, and so also its directories.
pub const MAX_PROCESSES: u64 = 1_000_000;
/// Unlike requests in one set. The search for a way to fit them grows steeply with their number.
pub const MAX_PARTS: usize = 16;
/// Ids or node names in one renewal or filter.
pub const MAX_IDS: usize = 10_000;
/// In bytes, for one node's encoded report, so that a page with it fits a gRPC message.
pub const MAX_REPORT: usize = 1 << 20;

/// Of one card. A few names are enough to find whom to ask.
pub const MAX_INTRUDERS: usize = 4;

/// Of one request. This and the next six are SageMaker's, so that its configurations carry over.
pub const MAX_RULES: usize = 20;
/// In bytes, as are the next three.
pub const MAX_RULE_NAME: usize = 256;
pub const MAX_EVALUATOR_IMAGE: usize = 255;
pub const MAX_LOCAL_PATH: usize = 4096;
pub const MAX_S3_PATH: usize = 1024;
pub const MAX_RULE_PARAMETERS: usize = 100;
/// In bytes, for a parameter's key or value.
pub const MAX_RULE_PARAMETER: usize = 256;
/// In bytes, for the encoded rules of one request, which every event of its allocation repeats.
pub const MAX_RULES_BYTES: usize = 128 * 1024;
/// Of one verdict: room for each built-in rule.
pub const MAX_VERDICT_PARTS: usize = 16;
/// Of one allocation in one message: over eight minutes, at the default period.
pub const MAX_SAMPLES: usize = 1000;

/// In bytes; room for a list of some thousand node names.
pub const MAX_SELECTOR: usize = 64 * 1024;
/// Tests in one selector. Each costs a pass over a bitmap of the nodes; a list counts once.
pub const MAX_SELECTOR_TESTS: usize = 64;
/// Nesting in a selector, which is evaluated by recursion.
pub const MAX_SELECTOR_DEPTH: usize = 16;

/// Who are named in one booking: a large class.
pub const MAX_BOOKING_USERS: usize = 1024;

/// Ten years, for a lease, a walltime, a booking's length and how far ahead it starts.
pub const MAX_DURATION: Duration = Duration::from_secs(3650 * 24 * 3600);

/// Only operators may take from the pool of this name, and from those that have it before a dot.
pub const AUTOSCALER_POOL: &str = "autoscale";
/// In one plan of machines.
pub const MAX_GROUPS: usize = 64;
pub const MAX_MACHINES: usize = 100_000;

/// Of the tasks of arrays, far above the jobs' ids. Twice this still fits a signed 32-bit number.
pub const FIRST_TASK_NUMBER: u32 = 1_000_000_000;
