//! A harness for testing real `allot` processes.
//!
//! Each process runs in a directory of its own with a clean environment, listens on loopback only, and
//! is killed when its handle is dropped; a failing test prints what its processes wrote. Calls go
//! through bare gRPC clients, so that no retry hides what the broker answered.
//!
//! A [`Broker`] has TLS and asks for credentials, as a deployed one does, unless a test asks for a plain one.
//!
//! The tests hold on a slow machine: they poll for what must happen, and assert only lower bounds on time.
//! Set `ALLOT_BIN` to test another build than the workspace's.

mod agent;
mod audit;
mod binary;
mod broker;
mod etcd;
mod faults;
mod keys;
mod network;
mod pipeline;
mod process;
mod queue;
mod rpc;
mod s3;
mod samples;
mod sandbox;
mod secured;
mod wait;
mod watcher;
mod web;

pub use agent::{FakeAgent, Heartbeats};
pub use allotment_api::pb;
pub use audit::Picture;
pub use binary::{binary, example};
pub use broker::{Broker, Port};
pub use etcd::Etcd;
pub use faults::{Disk, Faults};
pub use keys::{operating, shared_token};
pub use network::{HEAD, Machine};
pub use pipeline::{Pipeline, release_call, request_call};
pub use process::{Output, Process};
pub use queue::{waiting_call, waits};
pub use rpc::{Answer, Rpc, assert_refused};
pub use rustix::process::Signal;
pub use s3::S3Server;
pub use samples::*;
pub use sandbox::{Sandbox, can_change_user, files_under};
pub use secured::Secured;
pub use wait::{eventually, soon};
pub use watcher::Watcher;
pub use web::web_client;
