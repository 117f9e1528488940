//! The node agent, which finds out what a machine has and keeps a broker told.
//!
//! Internal to Allotment: any release may change it. Use the `allotment` binary or `allotment-client`.

mod confine;
mod detect;
mod error;
mod evaluators;
mod gpu;
mod heartbeat;
mod holders;
mod identity;
mod jobs;
mod neighbours;
mod options;
mod report;
mod usage;
mod user_slots;

use std::sync::Arc;
use std::thread::{self, Thread};

use allotment_api::pb;
use allotment_client::Brokers;
use allotment_supervisor::Machine;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub use confine::{Confine, ConfineOptions};
pub use error::Error;
pub use evaluators::{EvaluatorError, EvaluatorOptions, Mapping};
pub use gpu::GpuOptions;
pub use jobs::{JobOptions, RunJobs};
pub use options::Options;
pub use usage::SamplingOptions;

use confine::Confinement;
use evaluators::Evaluators;
use holders::Holders;
use identity::{Identity, Names};
use neighbours::Notice;
use report::Reporter;
use usage::Profiling;
use user_slots::UserSlots;

/// An agent that knows its node and holds its identity, and has not spoken to a broker yet.
#[derive(Debug)]
pub struct Agent {
    reporter: Reporter,
    identity: Identity,
    machine: Machine,
    notice: Notice,
    confinement: Option<Arc<Confinement>>,
    jobs: Option<jobs::Policy>,
}

impl Agent {
    /// Looks at the machine, checks the report, and only then touches the state directory. It blocks.
    pub fn new(options: Options) -> Result<Self, Error> {
        options.evaluators.check()?;
        // The agent keeps its capabilities, and its evaluators get none. It fails only on a kernel that has no such set.
        _ = rustix::thread::clear_ambient_capability_set();
        let machine = Machine::for_agent();
        let names = Names::choose(&options.state_dir, options.name.clone(), &machine);
        let mut reporter = Reporter::new(Options { name: Some(names.own().to_owned()), ..options })?;
        let Options { state_dir, has_own_broker, cpu_millis, .. } = &reporter.options;
        let notice = Notice::post(&reporter.report, *has_own_broker);
        match notice.check(&reporter.report, *has_own_broker && cpu_millis.is_none()) {
            // Any user can post a notice, and that must not keep a cluster's node away.
            Err(error) if !has_own_broker => tracing::warn!("{error}; stop one of the two"),
            checked => checked?,
        }
        let identity = Identity::claim(state_dir, names.own())?;
        identity.note(&names)?;
        reporter.report.other_names = names.others().to_vec();
        reporter.report.agent = Some(identity.to_report(&machine));
        let confinement = Confinement::start(
            &reporter.options,
            &identity.tag(),
            reporter.gpus.wiring(),
            &mut reporter.report,
        )?;
        let jobs = jobs::Policy::of(&reporter.options.jobs);
        reporter.report.labels.extend(jobs.iter().flat_map(jobs::Policy::labels));
        Ok(Self { reporter, identity, machine, notice, confinement, jobs })
    }

    /// Tells this machine's other agents where its users find the broker.
    pub fn announce(&mut self, brokers: &Brokers) {
        self.notice.name_brokers(brokers);
    }

    pub fn name(&self) -> &str {
        &self.capacity().name
    }

    /// Where the node keeps what it gets by joining.
    pub fn credentials_dir(&self) -> std::path::PathBuf {
        self.identity.credentials_dir(self.name())
    }

    /// The first report.
    pub fn capacity(&self) -> &pb::NodeCapacity {
        &self.reporter.report
    }

    /// Reports until `shutdown`, and then says that it is leaving. It waits for a broker for as long
    /// as that takes, and fails only when one refuses the node for good. Each new connection is to the
    /// `brokers` of that moment.
    pub async fn run(
        self,
        brokers: watch::Receiver<Brokers>,
        shutdown: CancellationToken,
    ) -> Result<(), Error> {
        let Options { sampling, evaluators, jobs: JobOptions { log_bytes, .. }, .. } =
            self.reporter.options.clone();
        let (driver, scratch) = (self.reporter.gpus.driver(), self.identity.evaluators_dir(self.name()));
        let (jobs_dir, tag) = (self.identity.jobs_dir(self.name()), self.identity.tag());
        let (report, reports) = self.reporter.keep_current()?;
        let _notice = AbortOnDropHandle::new(tokio::spawn(self.notice.follow(reports.clone())));
        if self.machine.pid_namespace == 0 {
            tracing::warn!("/proc hides other users' processes, so `allot run` takes leases on this node");
        }
        let confinement = self.confinement;
        let connection = confinement.as_ref().map(|it| it.connections.clone()).unwrap_or_default();
        let _confining =
            confinement.clone().map(|it| AbortOnDropHandle::new(tokio::spawn(it.run(report.clone()))));
        let start = |policy| {
            jobs::Runner::start(policy, jobs_dir, &tag, reports.clone(), brokers.clone(), confinement.clone())
        };
        let runner = self.jobs.map(start).transpose()?;
        let _running =
            runner.map(|it| AbortOnDropHandle::new(tokio::spawn(it.run(connection.subscribe(), log_bytes))));
        let (evaluators, connections) =
            (Evaluators::new(evaluators, scratch, confinement.clone()), connection.subscribe());
        let profiling = Profiling::start(
            sampling,
            &self.machine,
            driver,
            report,
            evaluators,
            connections,
            confinement.clone(),
        )?;
        let holders = Holders::watch(self.machine)?;
        let state_dir = self.identity.state_dir();
        let outcome = heartbeat::run(brokers, reports, holders, connection, state_dir, &shutdown).await;
        profiling.stop().await;
        confinement.inspect(|it| it.stop());
        outcome
    }
}

/// Nothing joins the thread.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<Thread, Error> {
    let started = thread::Builder::new().name(name.to_owned()).spawn(work).map_err(Error::Thread)?;
    Ok(started.thread().clone())
}
