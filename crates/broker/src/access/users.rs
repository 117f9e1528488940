//! The Unix users behind the connections of this machine.

use std::collections::HashMap;
use std::ffi::CString;
use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::unistd::{Group, Uid, getgrouplist};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;

use super::owners::Owners;

/// Names may come from a directory server, which thousands of connections at once must not each ask.
const NAMES_LAST: Duration = Duration::from_secs(5);
/// The kernel's default, for where `/proc/sys` is hidden.
const OVERFLOW_UID: u32 = 65_534;

pub(crate) struct User {
    pub uid: u32,
    /// The uid in digits, if it has no name.
    pub name: String,
    pub groups: Vec<String>,
}

impl User {
    /// It blocks.
    fn look_up(uid: u32) -> Self {
        let Ok(Some(user)) = nix::unistd::User::from_uid(Uid::from_raw(uid)) else {
            return Self { uid, name: uid.to_string(), groups: Vec::new() };
        };
        let ids = CString::new(&*user.name).ok().and_then(|name| getgrouplist(&name, user.gid).ok());
        let groups =
            ids.into_iter().flatten().filter_map(|id| Some(Group::from_gid(id).ok()??.name)).collect();
        Self { uid, name: user.name, groups }
    }
}

/// The user, or why the broker cannot tell.
pub(crate) type FoundUser = Result<Arc<User>, String>;

/// When it began, and its result, which the connections of one user share.
type Lookup = (Instant, Arc<OnceCell<FoundUser>>);

pub(crate) struct Users {
    owners: Owners,
    unmapped: Option<u32>,
    recent: Mutex<HashMap<u32, Lookup>>,
}

impl Users {
    pub fn new(listener: SocketAddr) -> Self {
        Self { owners: Owners::new(listener), unmapped: unmapped_uid(), recent: Mutex::default() }
    }

    pub async fn behind(&self, stream: &TcpStream) -> FoundUser {
        match self.owners.of(stream).await {
            Ok(Some(uid)) => self.with_uid(uid).await,
            Ok(None) => Err("no process of its machine has the connection open".to_owned()),
            Err(error) => Err(format!("it cannot look the connection up: {error}")),
        }
    }

    pub async fn with_uid(&self, uid: u32) -> FoundUser {
        if Some(uid) == self.unmapped {
            return Err(format!("every user outside its user namespace looks like uid {uid}"));
        }
        let cell = {
            let mut recent = self.recent.lock();
            recent.retain(|_, (since, _)| since.elapsed() < NAMES_LAST);
            recent.entry(uid).or_insert_with(|| (Instant::now(), Arc::default())).1.clone()
        };
        let look_up = async || {
            let user = tokio::task::spawn_blocking(move || User::look_up(uid)).await;
            user.map(Arc::new).map_err(|error| error.to_string())
        };
        cell.get_or_init(look_up).await.clone()
    }
}

/// What the kernel shows for every user whom this process's user namespace does not map, if there are any.
fn unmapped_uid() -> Option<u32> {
    let map = fs::read_to_string("/proc/self/uid_map").ok()?;
    let mapped: u64 =
        map.lines().filter_map(|line| line.split_whitespace().nth(2)?.parse::<u64>().ok()).sum();
    let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid").ok();
    (mapped < u32::MAX.into())
        .then(|| overflow.and_then(|uid| uid.trim().parse().ok()).unwrap_or(OVERFLOW_UID))
}
