//! Ask an Allotment broker for resources, add them back, and watch its ledger.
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

#![warn(missing_docs)]

mod access;
mod brokers;
mod channel;
mod client;
mod credentials;
mod error;
mod filter;
mod job;
mod launcher;
mod lease;
mod operator;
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

pub use allotment_api::pb;
pub use brokers::{Brokers, BrokersError};
pub use channel::{Channel, Endpoint};
pub use client::{Client, ClientBuilder};
pub use credentials::{Credentials, SettingsError};
pub use error::{Error, Rejected};
pub use filter::{Filter, NodeFilter};
pub use job::{Gang, Job};
pub use launcher::{Answer, Grant};
pub use lease::{Lease, Stop};
pub use operator::Backup;
pub use pipeline::{PipelineReceiver, PipelineSender};
pub use request::Request;
pub use resize::{Placement, Resize};
pub use rule::Rule;
pub use settings::Settings;
pub use tenants::{QuotaChange, UsageQuery};
pub use waiting::Ticket;
pub use watch::{Position, Snapshot, Update, Watch, Watcher};
