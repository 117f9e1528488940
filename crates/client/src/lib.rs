//! Ask an Allotment broker for resources, release them, and watch its ledger.
//!
//! ```no_run
//! use allotment_client::{Client, Request};
//!
//! # async fn work(_: &str) {}
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::from_env()?;
//! let lease = client.acquire(&Request::new().cpus(4).memory_bytes(8 << 30)).await?.into_result()?;
//! let allocation = lease.allocation();
//! tokio::select! {
//!     () = work(&allocation.placements[0].address) => {}
//!     stop = lease.stopped() => println!("{stop}"),
//! }
//! lease.release().await?;
//! # Ok(())
//! # }
//! ```
//!
//! The [`Lease`] renews itself. [`Client::request`] gives a grant with no guard. Either stands in the queue
//! for a request that [waits](Request::wait).
//!
//! [`Client::submit_job`] has the cluster run a command, and needs no process here while it does.
//!
//! [`Client::from_env`] finds the broker and the credentials as the command line does: see [`Settings`].
//! [`Client::new`] takes [`Brokers`] and their [`Credentials`] from the program alone.
//!
//! # Retries
//!
//! Every call is safe to repeat, so the client repeats it until a broker answers. It leaves a silent
//! address after 2 s, goes round its [`Brokers`] with a jittered back-off, and gives up after 30 s.
//! It waits twice as long each time that a round meets silence, so a slow answer still arrives. A
//! [`Watcher`] never gives up on a broker that it has reached. [`ClientBuilder`] sets these limits.
//!
//! Calls need a Tokio runtime with I/O and time enabled.
//!
//! # Compatibility
//!
//! A program that uses what these pages show compiles and works with every later release. Options come as new
//! methods. Answers, errors and the messages in [`pb`] gain fields and variants, so they are `#[non_exhaustive]`:
//! match them with `..` and `_`, and make a message from its `default()`.
//!
//! ```
//! let mut sample = allotment_client::pb::Sample::default();
//! sample.cpu_millis = Some(1500);
//! ```
//!
//! These are not promised:
//!
//! - Items that are hidden from these pages. They serve Allotment's own crates.
//! - The other `allotment-*` crates. A build that includes one may lose `#[non_exhaustive]`.
//! - What a type of [`pb`] implements for prost or for those crates. A message stays `Clone`, `Debug`, `Default`,
//!   `PartialEq`, `Send` and `Sync`. It may lose `Copy`, `Eq` and `Hash` when it gains a field.
//! - The words of messages and of `Debug`, and which errors are [`Error::Unexpected`].
//! - The oldest Rust that builds it.

#![warn(missing_docs)]

mod access;
mod batcher;
mod bookings;
mod brokers;
mod channel;
mod client;
mod credentials;
mod error;
mod filter;
mod job;
mod jobs;
mod join_stream;
mod launcher;
mod lease;
mod message;
mod operator;
pub mod pb;
mod pipeline;
mod profile;
mod request;
mod resize;
mod retry;
mod rule;
mod settings;
mod tenants;
mod verify;
mod waiting;
mod watch;

// For the autoscaler and Slurm's commands, which must agree with the broker.
#[doc(hidden)]
pub use allotment_proto::jobs::{ANY_USER, ROOT_LABEL, USER_LABEL};
#[doc(hidden)]
pub use allotment_resources::{limits::FIRST_TASK_NUMBER, text::steers};
pub use bookings::{Book, Booked};
pub use brokers::{Brokers, BrokersError};
#[doc(hidden)]
pub use channel::{Channel, Endpoint};
pub use client::{Client, ClientBuilder};
pub use credentials::{Credentials, SettingsError};
pub use error::{Details, Error, Rejected};
pub use filter::{Filter, NodeFilter};
pub use job::{Gang, Job};
#[doc(hidden)]
pub use jobs::Interactive;
pub use jobs::{JobAction, JobFilter, Log, Submission, Submitted, TaskFilter};
#[doc(hidden)]
pub use join_stream::JoinStream;
pub use launcher::{Answer, Grant};
pub use lease::{Lease, Stop};
pub use operator::Backup;
pub use pipeline::{Operation, PipelineReceiver, PipelineSender};
#[doc(hidden)]
pub use request::LOGIN;
pub use request::Request;
pub use resize::{PlacementChange, Resize};
pub use rule::Rule;
pub use settings::Settings;
pub use tenants::{QuotaChange, UsageQuery};
pub use waiting::Ticket;
pub use watch::{Position, Snapshot, Update, Watch, Watcher};
