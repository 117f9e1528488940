//! Ties a process tree to an allocation.
//!
//! Internal to Allotment: any release may change it. Use the `allotment` binary or `allotment-client`.
//!
//! ```text
//! wrapper ─┬─ keeper ── command ── …
//!          └─ witness
//! ```
//!
//! The wrapper is the process that the user started, and it talks to the broker. The keeper is the
//! command's parent, and enforces deadlines from a session of its own, where job control does not reach
//! it. Both are subreapers, so no descendant can leave, and each ends the tree if the other dies. The
//! command stays in the wrapper's process group, as it would be without one. If both are killed, the witness
//! finds what is left by its [`Mark`], and so does a node's agent.
//!
//! The commands of [`jobs`] have a keeper too, whose parent is the agent. They get the same [`variables`], and their
//! trees end in the same way.

mod clock;
pub mod confinement;
mod connection;
mod containers;
mod grant;
pub mod jobs;
mod keeper;
mod link;
mod locks;
mod machine;
mod mark;
mod part;
mod processes;
pub mod share;
mod signals;
mod sweep;
mod sys;
mod tree;
pub mod variables;
mod witness;
mod wrapper;

use std::{env, io, process::ExitCode};

pub use clock::{Moment, jittered};
pub use connection::Connection;
pub use containers::{ALLOCATION_LABEL, ContainerError, Containers, call_runtime, runtime_program};
pub use grant::Grant;
pub use link::{Warning, Work};
pub use locks::lock_free_bytes;
pub use machine::Machine;
pub use mark::{Census, Mark};
pub use part::Part;
pub use processes::{CpuClock, Process, runs};
pub use share::Share;
pub use signals::Exit;
pub use sweep::{Remains, Sweep};
pub use sys::urgent_readiness;
pub use wrapper::{ALLOCATION_VARIABLE, Wrapper};

/// Why a command was not started.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot supervise a command: {0}")]
    System(#[from] io::Error),

    #[error("cannot supervise a command, because /proc does not show this pid namespace; mount it")]
    NoProc,

    #[error("cannot start {program:?}: {cause}")]
    NotStarted { program: String, cause: io::Error },

    #[error(
        "the node's agent did not put the command in its cgroup, so it has not run; the agent's log says why"
    )]
    NotConfined,

    #[error("the command's keeper died, and how the command ended is not known")]
    KeeperDied,

    #[error("cannot run in {id}: {reason}")]
    Over { id: String, reason: &'static str },
}

/// Call it first in `main`. The wrapper starts this program again as its keeper and its witness, and in
/// those this does their work and gives the status to exit with.
pub fn run_helper_process() -> Option<ExitCode> {
    let played = match env::args_os().next()?.to_str()? {
        keeper::NAME => keeper::main(),
        witness::NAME => witness::main(),
        jobs::KEEPER_NAME => jobs::keeper::main(),
        _ => return None,
    };
    Some(if played.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
