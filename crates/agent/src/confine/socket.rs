//! The socket on which this machine's users ask to enter their allocations. The kernel says who is calling.

use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use allotment_api::pb;
use allotment_supervisor::confinement::{self, Call, OpenOptions, Opened, Reply, Run};
use anyhow::{Context, ensure};
use rustix::process::geteuid;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::cgroup::Cgroup;
use super::limits::Grant;
use super::stream::{self, Stream};
use super::tree::Tree;
use super::{Confinement, await_empty};

const LONGEST_CALL: u64 = 4096;
/// For a caller to speak, and for ended work to go.
const PATIENCE: Duration = Duration::from_secs(5);
/// As many as a large node starts at once. Past it, a user's connections are closed, and `allot run` tries again.
const CALLS_PER_USER: usize = 1024;

/// Where only the agent's user can write, so that nobody else can stand in for it.
pub fn bind(tag: &str) -> anyhow::Result<(std::os::unix::net::UnixListener, PathBuf)> {
    let of_root = geteuid().is_root().then(|| "/run/allot-agent".into());
    let dir = env::var_os("RUNTIME_DIRECTORY").or(of_root).or_else(|| env::var_os("XDG_RUNTIME_DIR"));
    let dir = dir.context("it has no directory for its socket; give its unit a RuntimeDirectory=")?;
    let path = Path::new(&dir).join(format!("allot-{tag}.sock"));
    let bind = || {
        if !Path::new(&dir).exists() {
            fs::create_dir(&dir)?;
            fs::set_permissions(&dir, fs::Permissions::from_mode(0o755))?;
        }
        _ = fs::remove_file(&path);
        let listener = std::os::unix::net::UnixListener::bind(&path)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o666))?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    Ok((bind().with_context(|| format!("cannot listen at {}", path.display()))?, path))
}

pub async fn serve(confinement: Arc<Confinement>, listener: UnixListener) {
    let mut slots = crate::UserSlots::default();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok((uid, Some(pid))) = socket.peer_cred().map(|peer| (peer.uid(), peer.pid())) else { continue };
        let slot = slots.take(uid, CALLS_PER_USER);
        let caller = Caller { confinement: confinement.clone(), uid, pid };
        _ = slot.map(|slot| tokio::spawn(async move { (caller.converse(socket).await, slot) }));
    }
}

impl Confinement {
    /// Opens a run for a job's keeper. While the broker is away, it waits.
    pub async fn open_for_job(
        self: &Arc<Self>,
        run: Run,
        uid: u32,
        pin: bool,
    ) -> anyhow::Result<(confinement::Confinement, Opened)> {
        let (caller, wishes) = (
            Caller { confinement: self.clone(), uid, pid: 0 },
            OpenOptions { pin, ..OpenOptions::default() },
        );
        loop {
            if let Reply::Opened(opened) = caller.clone().open(run.clone(), None, wishes).await? {
                return Ok((
                    confinement::Confinement { socket: self.socket.clone(), run, leaf: opened.leaf.clone() },
                    opened,
                ));
            }
            sleep(confinement::PAUSE).await;
        }
    }
}

#[derive(Clone)]
struct Caller {
    confinement: Arc<Confinement>,
    uid: u32,
    pid: i32,
}

impl Caller {
    async fn converse(self, mut socket: UnixStream) -> io::Result<()> {
        let mut line = Vec::new();
        timeout(PATIENCE, BufReader::new((&mut socket).take(LONGEST_CALL)).read_until(b'\n', &mut line))
            .await??;
        let reply = self.answer(&line).await.unwrap_or_else(|error| Reply::Refused(format!("{error:#}")));
        socket.write_all(&serde_json::to_vec(&reply)?).await
    }

    async fn answer(self, line: &[u8]) -> anyhow::Result<Reply> {
        let call = serde_json::from_slice(line).context("the agent does not know this call; upgrade it")?;
        let (confinement, uid, pid) = (self.confinement.clone(), self.uid, self.pid);
        if !confinement.delegation.is_privileged && uid != geteuid().as_raw() {
            return Ok(Reply::Unconfined(
                "its agent has no privilege, and confines only its own user's work".into(),
            ));
        }
        match call {
            Call::Open { run, proof, wishes } => self.open(run, Some(proof), wishes).await,
            Call::Look => {
                let look = move |tree: &mut Tree| tree.member_of(pid).map(|it| tree.describe(it, uid));
                Ok(confinement.with_tree(look).await.map_or(Reply::Done, Reply::Opened))
            }
            Call::Enter { run, pid: other } => {
                let (leaf, pid) = (self.leaf(&run).await?, other.unwrap_or(pid));
                let entered = confinement.attach(pid, Some(uid), leaf).await;
                // A command that is about to start hears only yes or no.
                entered.inspect_err(|error| {
                    tracing::warn!("process {pid} cannot enter {}: {error:#}", run.allocation)
                })?;
                Ok(Reply::Done)
            }
            Call::Kill { run } => self.leaf(&run).await.map(|leaf| leaf.kill()).map(|()| Reply::Done),
            Call::Close { run, is_owner } => self.close(run, is_owner).await,
        }
    }

    /// One that this user has opened.
    async fn leaf(&self, run: &Run) -> anyhow::Result<Cgroup> {
        let (run, uid) = (checked(run.clone())?, self.uid);
        let find = move |tree: &mut Tree| tree.members.get(&run.allocation).map(|it| it.leaf(uid, &run.name));
        self.confinement
            .with_tree(find)
            .await
            .filter(|it| it.0.exists())
            .context("it has no such run of yours")
    }

    /// Only the agent itself does without the `proof` of a pass.
    async fn open(self, run: Run, proof: Option<Vec<u8>>, wishes: OpenOptions) -> anyhow::Result<Reply> {
        let (Self { confinement, uid, pid }, run) = (self, checked(run)?);
        let stream =
            match Stream::open(&confinement, &run.allocation, proof.map(|proof| pb::Pass { uid, proof }))
                .await
            {
                Err(status) if status.code() == Code::NotFound => {
                    anyhow::bail!("it has ended, or has nothing on this node")
                }
                Err(status) => return Ok(Reply::Later(status.message().to_owned())),
                Ok(stream) => stream,
            };
        ensure!(
            stream.latest.allocation_id == run.allocation,
            "its id is spelled {}",
            stream.latest.allocation_id
        );
        // What has just ended may still hold what this was granted.
        _ = timeout(PATIENCE, confinement.clearing.write()).await;
        let following = confinement.clone();
        let open = move |tree: &mut Tree| {
            let id = &run.allocation;
            if !tree.members.contains_key(id) {
                let outer = tree.member_of(pid).filter(|_| wishes.is_inner).map(|it| it.cgroup.clone());
                let added = tree.add(id, Grant::of(&stream.latest.placements), outer).map(drop);
                // Also after a failure, so that it is removed.
                tree.members
                    .get(id)
                    .map(|member| stream::follow(&following, member, Some(stream)))
                    .transpose()?;
                added?;
            }
            if wishes.has_containers {
                tree.change(id, |record| record.has_containers = true)?;
            }
            if wishes.pin {
                tree.pin(id).context("cannot pin it")?;
            }
            tree.make_scratch(id, uid)?;
            tree.apply()?;
            let leaf = tree.members[id].leaf(uid, &run.name);
            leaf.create()?;
            // Only the directory, which gives no right to leave it. Podman moves out of one that its user does not own.
            chown(&leaf.0, Some(uid), None)?;
            Ok(Reply::Opened(Opened { leaf: leaf.0, ..tree.describe(&tree.members[id], uid) }))
        };
        confinement.with_tree(open).await
    }

    async fn close(self, run: Run, is_owner: bool) -> anyhow::Result<Reply> {
        let leaf = self.leaf(&run).await?;
        leaf.kill();
        await_empty(&leaf).await;
        let close = move |tree: &mut Tree| -> io::Result<_> {
            let Some(member) = tree.members.get(&run.allocation) else { return Ok(Default::default()) };
            let out_of_memory = member.out_of_memory(&leaf);
            leaf.remove()?;
            let is_last = is_owner && member.cgroup.children().is_empty();
            Ok((out_of_memory, if is_last { tree.remove(&run.allocation)? } else { Vec::new() }))
        };
        let (out_of_memory, scratch) = self.confinement.with_tree(close).await?;
        super::remove_scratch(scratch).await;
        Ok(out_of_memory.map_or(Reply::Done, Reply::OutOfMemory))
    }
}

/// Its name becomes a part of a path.
fn checked(run: Run) -> anyhow::Result<Run> {
    ensure!(
        run.name.len() <= 32 && run.name.bytes().all(|it| it.is_ascii_alphanumeric()),
        "that is no name of a run"
    );
    Ok(run)
}
