//! The builders for a gang's shape, and for how its processes lie on the nodes.

use std::time::Duration;

use allotment_proto::pb::{self, processes::Count, walltime::Length};

use crate::message::{message, millis, setters, signed, small};

/// A gang's shape, for [`Request::job`](crate::Request::job), and not a submitted [`pb::Job`](crate::pb::Job).
///
/// By default it is one process with one thread.
///
/// ```
/// use allotment_client::{Gang, Job, Request};
///
/// let job = Job::new().processes(16).threads_per_process(4).memory_per_cpu_mb(2048);
/// let request = Request::new().job(job).gang(Gang::new().processes_per_node(4).within("rack"));
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct Job(pub(crate) pb::Resources);

impl Job {
    /// One process with one thread.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many processes there are in all.
    pub fn processes(self, count: u64) -> Self {
        self.count(Count::PerSubmission(signed(count)))
    }

    /// How many processes there are for each of the request's [`directories`](crate::Request::directories).
    pub fn processes_per_directory(self, count: u64) -> Self {
        self.count(Count::PerDirectory(signed(count)))
    }

    setters! {
        /// Each thread takes a CPU.
        pub fn threads_per_process(threads: u64) => threads_per_process through signed;
        /// Whole cards.
        pub fn gpus_per_process(gpus: u64) => gpus_per_process through signed;
        /// In MiB, for each thread. It applies unless [`gpus_per_process`](Self::gpus_per_process) is set.
        pub fn memory_per_cpu_mb(mib: u64) => memory_per_cpu_mb through signed;
        /// In MiB. It applies if [`gpus_per_process`](Self::gpus_per_process) is set.
        pub fn memory_per_gpu_mb(mib: u64) => memory_per_gpu_mb through signed;
    }

    /// How long the gang may take in all.
    pub fn walltime(self, walltime: Duration) -> Self {
        self.length(Length::PerSubmissionMs(millis(walltime)))
    }

    /// How long it may take for each of the request's [`directories`](crate::Request::directories).
    pub fn walltime_per_directory(self, walltime: Duration) -> Self {
        self.length(Length::PerDirectoryMs(millis(walltime)))
    }

    fn count(mut self, count: Count) -> Self {
        self.0.processes = Some(message!(Processes { count: Some(count) }));
        self
    }

    fn length(mut self, length: Length) -> Self {
        self.0.walltime = Some(message!(Walltime { length: Some(length) }));
        self
    }
}

/// Where a gang's processes lie, for [`Request::gang`](crate::Request::gang): on few nodes by default.
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct Gang(pub(crate) pb::Gang);

impl Gang {
    /// Packed on few nodes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Packed on few nodes, or spread evenly. It never decides whether the gang is granted.
    pub fn layout(mut self, layout: pb::Layout) -> Self {
        self.0.set_layout(layout);
        self
    }

    setters! {
        /// This many on each node, and the remainder on one more. It does not go with [`layout`](Self::layout).
        pub fn processes_per_node(count: u32) => processes_per_node through small;
        /// Only nodes that all have one value of this label, such as `rack`.
        pub fn within(label: impl Into<String>) => within;
    }
}
