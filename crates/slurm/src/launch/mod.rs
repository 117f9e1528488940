//! Starting work.
//!
//! ```text
//! sbatch ─▶ job ─▶ shim ─▶ script ─▶ srun ─▶ step ─▶ shim ─▶ task
//! salloc ─▶ interactive job, and a shell here ─▶ srun …
//! ```
//!
//! The shim is `allot` on the node. It sets what only the node knows, and then becomes the program.

mod context;
mod export;
mod need;
mod request;
pub mod salloc;
pub mod sbatch;
mod shape;
pub mod shim;
mod slots;
pub mod srun;

use std::io::Read;

use allotment_client::{Client, Submission, pb};
use anyhow::{Context as _, ensure};
pub use context::{Context, TAG};
pub use request::{GRACE, Plan};

use crate::text::options::Options;

/// With the environment, it must fit a job's 2 MiB.
const LONGEST_FILE: u64 = 3 << 19;

/// Processes that start together in an allocation.
pub struct Step {
    pub allocation: String,
    /// The node of each, and what it runs.
    pub ranks: Vec<(String, Submission)>,
    pub has_labels: bool,
    /// For the first.
    pub has_terminal: bool,
    /// The ranks that get standard input.
    pub fed: std::ops::Range<usize>,
}

/// Joins a step to this process's streams, terminal and signals, as `allot exec` does.
pub trait Steps {
    /// `failed` gets the rank of each process that does, and says whether to stop the others.
    fn run(
        &self,
        client: &Client,
        step: Step,
        failed: impl FnMut(usize, &pb::Ending) -> bool,
    ) -> impl Future<Output = anyhow::Result<pb::Ending>>;
}

/// What `sbatch`, `salloc` and `srun` have in common.
const HONOURED: &str = "A,account= b,begin= D,chdir= M,clusters|cluster= comment= C,constraint= cpus-per-gpu= c,cpus-per-task=
    d,dependency= x,exclude= exclusive? G,gpus= gpus-per-node= gpus-per-task= gres= H,hold J,job-name= L,licenses= mem=
    mem-per-cpu= mem-per-gpu= mincpus= nice? F,nodefile= w,nodelist= N,nodes= n,ntasks= ntasks-per-gpu=
    ntasks-per-node|tasks-per-node= O,overcommit p,partition= priority= Q,quiet reservation= signal= spread-job t,time= tmp=
    tres-per-task= use-min-nodes wait-all-nodes= wckey=";
const ADVISORY: &str = "acctg-freq= cluster-constraint= cpu-freq= delay-boot= gpu-bind= gpu-freq= gres-flags= hint= mail-type=
    mail-user= mem-bind= network= k,no-kill? ntasks-per-core= ntasks-per-socket= s,oversubscribe|share power= prefer= profile=
    propagate? q,qos= switches= threads-per-core= time-min= m,distribution=";
const REFUSED: &str = "bb= bbf= container= container-id= contiguous S,core-spec= cores-per-socket= deadline= B,extra-node-info= gid=
    gpus-per-socket= mcs-label= reboot sockets-per-node= thread-spec= uid=";

/// The options that a variable may give, after the command's own prefix.
const VARIABLES: &str = "ACCOUNT:account CLUSTERS:clusters CONSTRAINT:constraint CONTAINER:container CORE_SPEC:core-spec
    CPUS_PER_GPU:cpus-per-gpu EXCLUSIVE:exclusive GPUS:gpus GPUS_PER_NODE:gpus-per-node GPUS_PER_TASK:gpus-per-task GRES:gres
    JOB_NAME:job-name MEM_PER_CPU:mem-per-cpu MEM_PER_GPU:mem-per-gpu MEM_PER_NODE:mem OVERCOMMIT:overcommit PARTITION:partition
    QOS:qos RESERVATION:reservation SIGNAL:signal SPREAD_JOB:spread-job THREAD_SPEC:thread-spec TIMELIMIT:time WCKEY:wckey
    DISTRIBUTION:distribution GPU_BIND:gpu-bind GPU_FREQ:gpu-freq GRES_FLAGS:gres-flags HINT:hint MEM_BIND:mem-bind
    THREADS_PER_CORE:threads-per-core";

fn variables(prefix: &str, own: &str) -> String {
    let all = [VARIABLES, own].into_iter().flat_map(str::split_ascii_whitespace);
    all.map(|pair| format!("{prefix}_{pair} ")).collect()
}

fn read(path: &str) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut read = |source: &mut dyn Read| source.take(LONGEST_FILE + 1).read_to_end(&mut bytes);
    // Its standard input may be a socket, which cannot be opened again.
    let result = if path == "/dev/stdin" {
        read(&mut std::io::stdin())
    } else {
        std::fs::File::open(path).and_then(|mut it| read(&mut it))
    };
    result.with_context(|| format!("Unable to open file {path}"))?;
    ensure!(
        bytes.len() as u64 <= LONGEST_FILE,
        "{path} is over {LONGEST_FILE} bytes; keep data in another file"
    );
    Ok(bytes)
}

/// Where work starts.
fn directory(options: &Options) -> anyhow::Result<String> {
    let absolute = |path: &str| std::path::absolute(path).ok()?.into_os_string().into_string().ok();
    let directory = options.read("chdir", absolute)?.or_else(|| absolute("."));
    directory.context("the current directory is deleted, or its name is not UTF-8; give --chdir")
}
