//! Runs the node's jobs and steps. The agent starts no command itself: it passes each to a keeper, which outlives it.

mod allocations;
mod inside;
mod keepers;
mod logs;
mod relay;
mod stream;

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;

use allotment_api::jobs::{ANY_USER, ROOT_LABEL, USER_LABEL};
use allotment_api::pb;
use allotment_client::{Brokers, Channel, Client};
use nix::unistd::{Uid, User};
use parking_lot::Mutex;
use tokio::sync::watch;

use self::allocations::NodeAllocations;
use self::keepers::Keepers;
use crate::Error;
use crate::confine::Confinement;

/// Whose jobs a node runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum RunJobs {
    #[default]
    None,
    OwnUsers,
    /// Every user's if the agent is root, and otherwise its own user's.
    All,
}

/// What the operator says about jobs.
#[derive(Debug, Clone, Default)]
pub struct JobOptions {
    pub run: RunJobs,
    pub allows_root: bool,
    /// Of the logs of all tasks together. Defaults to 4 GiB.
    pub log_bytes: Option<u64>,
}

/// Whose work the node accepts. The agent checks it too, so that a stolen broker gets no further.
#[derive(Debug, Clone)]
pub struct Policy {
    only_user: Option<String>,
    allows_root: bool,
}

impl Policy {
    /// `None` if it runs nobody's. It blocks.
    pub fn of(options: &JobOptions) -> Option<Self> {
        let own = Uid::effective();
        let name = || User::from_uid(own).ok().flatten().map_or_else(|| own.to_string(), |user| user.name);
        let only_user = (options.run == RunJobs::OwnUsers || !own.is_root()).then(name);
        let policy = Self { only_user, allows_root: options.allows_root && own.is_root() };
        let runs_none = options.run == RunJobs::OwnUsers && own.is_root() && !options.allows_root;
        (options.run != RunJobs::None && !runs_none).then_some(policy)
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        let users = (USER_LABEL.to_owned(), self.only_user.as_deref().unwrap_or(ANY_USER).to_owned());
        self.allows_root
            .then(|| (ROOT_LABEL.to_owned(), "yes".to_owned()))
            .into_iter()
            .chain([users])
            .collect()
    }

    fn check(&self, user: &str) -> Result<(), String> {
        // Its name becomes that of a directory.
        let is_plain = !user.is_empty() && !user.starts_with('.') && !user.contains(['/', '\0']);
        let is_allowed =
            self.only_user.as_ref().is_none_or(|only| only == user) && (user != "root" || self.allows_root);
        if is_plain && is_allowed {
            Ok(())
        } else {
            Err(format!("the node does not run the work of the user {user:?}"))
        }
    }
}

pub struct Runner {
    policy: Policy,
    report: watch::Receiver<pb::NodeCapacity>,
    brokers: watch::Receiver<Brokers>,
    confinement: Option<Arc<Confinement>>,
    logs: PathBuf,
    /// The name of an abstract socket.
    step_socket: String,
    program: String,
    keepers: Keepers,
    allocations: Mutex<NodeAllocations>,
}

impl Runner {
    /// Adopts what an earlier agent has left in `dir`.
    pub fn start(
        policy: Policy,
        dir: PathBuf,
        tag: &str,
        report: watch::Receiver<pb::NodeCapacity>,
        brokers: watch::Receiver<Brokers>,
        confinement: Option<Arc<Confinement>>,
    ) -> Result<Arc<Self>, Error> {
        let unusable = |cause| Error::StateDir { dir: dir.clone(), cause };
        let (logs, keepers) = (dir.join("logs"), dir.join("keepers"));
        [&logs, &keepers]
            .iter()
            .try_for_each(|it| DirBuilder::new().recursive(true).mode(0o700).create(it))
            .map_err(unusable)?;
        let boot_id = report.borrow().agent.as_ref().map(|agent| agent.boot_id.clone()).unwrap_or_default();
        let keepers = Keepers::open(keepers, logs.clone(), boot_id, policy.allows_root).map_err(unusable)?;
        let runner = Arc::new(Self {
            policy,
            report,
            brokers,
            confinement,
            logs,
            step_socket: format!("allot-steps-{tag}"),
            program: std::env::current_exe()
                .map_or_else(|_| "allot".to_owned(), |path| path.display().to_string()),
            keepers,
            allocations: Mutex::default(),
        });
        runner.keepers.left().map_err(unusable)?.into_iter().for_each(|keeper| runner.adopt(keeper));
        Ok(runner)
    }

    /// Until it is dropped. `connections` has that on which a broker has accepted the node.
    pub async fn run(self: Arc<Self>, connections: watch::Receiver<Option<Channel>>, log_bytes: Option<u64>) {
        tokio::join!(
            self.converse(connections),
            self.serve_steps(),
            self.tidy_logs(log_bytes),
            self.keepers.retire_idle()
        );
    }

    fn node(&self) -> String {
        self.report.borrow().name.clone()
    }

    /// With a connection of its own, so that a stream whose reader is slow holds no other up.
    fn client(&self) -> Client {
        Client::new(self.brokers.borrow().clone())
    }
}

/// Of a user whose work the node accepts. An agent without root has only its own, who may have no name.
async fn uid_of(user: &str) -> Option<u32> {
    let (own, user) = (Uid::effective(), user.to_owned());
    if !own.is_root() {
        return Some(own.as_raw());
    }
    Some(tokio::task::spawn_blocking(move || User::from_name(&user)).await.ok()?.ok()??.uid.as_raw())
}
