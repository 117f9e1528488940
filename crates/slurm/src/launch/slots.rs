//! Lets the steps of one job take turns at its CPUs and GPUs, as when a script starts a hundred with `&`.
//!
//! Each `srun` writes what it has taken in one file. What a process that is gone has written does not count.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::OpenOptionsExt;

use serde::{Deserialize, Serialize};

use super::context::Node;

/// A step's part of one node.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Share {
    /// Its position among the job's.
    pub node: usize,
    pub tasks: u32,
    pub cpus: u32,
    /// Positions among the job's cards there. Empty if it has asked for none, and so sees all.
    pub gpus: Vec<u32>,
}

/// What is left of one node.
pub struct Free {
    pub cpus: u32,
    pub gpus: Vec<u32>,
}

#[derive(Default, Serialize, Deserialize)]
struct SlotFile {
    next_step: u32,
    /// By process.
    held: Vec<(i32, Vec<Share>)>,
}

fn edit<T>(path: &str, change: impl FnOnce(&mut SlotFile) -> T) -> io::Result<T> {
    let mut file =
        File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
    file.lock()?;
    let mut book: SlotFile = serde_json::from_str(&io::read_to_string(&file)?).unwrap_or_default();
    let is_alive = |pid| nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), None).is_ok();
    book.held.retain(|&(pid, _)| pid != std::process::id() as i32 && is_alive(pid));
    let result = change(&mut book);
    file.set_len(0).and_then(|()| file.rewind())?;
    io::Write::write_all(&mut file, &serde_json::to_vec(&book)?).map(|()| result)
}

pub fn all_free(nodes: &[Node]) -> Vec<Free> {
    nodes.iter().map(|&Node(_, cpus, _, gpus)| Free { cpus, gpus: (0..gpus).collect() }).collect()
}

/// The step's number and shares, if `place` finds room. One that `overlaps` neither minds the others nor holds them up.
pub fn take(
    path: &str,
    nodes: &[Node],
    overlaps: bool,
    place: impl Fn(&[Free]) -> Option<Vec<Share>>,
) -> io::Result<Option<(u32, Vec<Share>)>> {
    let mut free = all_free(nodes);
    if path.is_empty() {
        return Ok(place(&free).map(|shares| (0, shares)));
    }
    edit(path, |book| {
        for share in book.held.iter().filter(|_| !overlaps).flat_map(|it| &it.1) {
            let Some(node) = free.get_mut(share.node) else { continue };
            node.cpus = node.cpus.saturating_sub(share.cpus);
            node.gpus.retain(|it| !share.gpus.contains(it));
        }
        let shares = place(&free)?;
        book.held.extend((!overlaps).then(|| (std::process::id() as i32, shares.clone())));
        book.next_step += 1;
        Some((book.next_step - 1, shares))
    })
}

/// A process that has exited counts as alive until its parent has waited for it.
pub fn give_back(path: &str) {
    _ = (!path.is_empty()).then(|| edit(path, |_| {}));
}
