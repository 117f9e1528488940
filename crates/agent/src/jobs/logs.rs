//! The tasks' logs: sending one to its reader, and deleting the oldest.

use std::collections::{BinaryHeap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use allotment_api::pb;
use allotment_supervisor::jobs::log;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Runner;

const USUAL_BYTES: u64 = 4 << 30;
/// As long as the broker remembers a job by default.
const LONGEST_KEPT: Duration = Duration::from_secs(30 * 24 * 3600);
const FOLLOW_EVERY: Duration = Duration::from_millis(50);
/// At least. With many logs, tidying takes one part in a hundred of the time.
const TIDY_EVERY: Duration = Duration::from_secs(10);
/// In a user's directory. Its time is that of the newest log that was deleted.
const DELETED_UP_TO: &str = "deleted";

impl Runner {
    /// `running` is cancelled when the attempt that it is to follow has ended.
    pub(super) async fn send_log(&self, dial: &pb::Dial, running: Option<CancellationToken>) {
        let (dir, name) = (self.logs.join(&dial.user), &dial.log);
        if !name.starts_with(|it: char| it.is_ascii_digit()) || name.contains('/') {
            return self.refuse(dial.ticket, "that is no name of a log".into(), false).await;
        }
        let (path, mut offset) = (Arc::new(dir.join(name)), dial.offset);
        if dial.last_bytes > 0 {
            offset =
                offset.max(fs::metadata(&*path).map_or(0, |it| it.len().saturating_sub(dial.last_bytes)));
        }
        // A task that has printed nothing has no file either.
        let started = name.rsplit('-').next().and_then(|ms| ms.parse().ok()).map(Duration::from_millis);
        let deleted_up_to = fs::metadata(dir.join(DELETED_UP_TO)).and_then(|it| it.modified()).ok();
        if running.is_none()
            && !path.exists()
            && started.map(|it| SystemTime::UNIX_EPOCH + it) <= deleted_up_to
        {
            let why = "the log is deleted, or was empty; --output keeps a task's output in a file of yours";
            return self.refuse(dial.ticket, why.into(), false).await;
        }
        let Some((requests, mut closed)) = self.call_back(dial.ticket).await else { return };
        let last = loop {
            let (is_whole, path) =
                (running.as_ref().is_none_or(CancellationToken::is_cancelled), path.clone());
            let read =
                spawn_blocking(move || File::open(&*path).and_then(|file| log::read(&file, offset))).await;
            match read.unwrap_or_else(|error| Err(error.into())) {
                Ok((number, data)) if !data.is_empty() => {
                    offset = number + data.len() as u64;
                    let frame = Some(pb::Frame { number, data, ..Default::default() });
                    if requests.send(pb::RelayRequest { frame, ..Default::default() }).await.is_err() {
                        return;
                    }
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    break pb::RelayRequest {
                        refusal: format!("cannot read the log: {error}"),
                        ..Default::default()
                    };
                }
                _ if is_whole => break pb::RelayRequest { done: true, ..Default::default() },
                _ if timeout(FOLLOW_EVERY, closed.message()).await.is_ok() => return,
                _ => {}
            }
        };
        _ = requests.send(last).await;
        _ = closed.message().await;
    }

    pub(super) async fn tidy_logs(&self, most_bytes: Option<u64>) {
        loop {
            let live = self.allocations.lock().by_id.values().filter_map(|local| local.log.clone()).collect();
            let (logs, began) = (self.logs.clone(), Instant::now());
            _ = spawn_blocking(move || tidy(&logs, &live, most_bytes.unwrap_or(USUAL_BYTES))).await;
            sleep(TIDY_EVERY.max(began.elapsed() * 100)).await;
        }
    }
}

/// One user's bytes, and the logs that may go, newest first.
type Usage = (u64, Vec<(SystemTime, u64, PathBuf)>);

/// The user who has most gives way first, so one who prints without end deletes nobody else's logs.
fn tidy(logs: &Path, live: &HashSet<String>, most_bytes: u64) {
    let (mut users, began) = (BinaryHeap::<Usage>::new(), SystemTime::now());
    for user in fs::read_dir(logs).into_iter().flatten().flatten() {
        let (mut bytes, mut ended) = Usage::default();
        for entry in fs::read_dir(user.path())
            .into_iter()
            .flatten()
            .flatten()
            .filter(|it| it.file_name() != DELETED_UP_TO)
        {
            let Ok((size, written)) = entry.metadata().and_then(|it| Ok((it.blocks() * 512, it.modified()?)))
            else {
                continue;
            };
            bytes += size;
            if written < began && !entry.file_name().to_str().is_some_and(|name| live.contains(name)) {
                ended.push((written, size, entry.path()));
            }
        }
        ended.sort_by(|one, other| other.cmp(one));
        while let Some(old) = ended.pop_if(|(written, ..)| *written + LONGEST_KEPT < began) {
            bytes -= delete(old);
        }
        users.push((bytes, ended));
    }
    let mut total: u64 = users.iter().map(|(bytes, _)| bytes).sum();
    while total > most_bytes
        && let Some((bytes, mut ended)) = users.pop()
    {
        // What a user's running tasks print counts against nobody else.
        let freed = ended.pop().map_or(bytes, delete);
        total -= freed;
        users.extend((freed < bytes).then_some((bytes - freed, ended)));
    }
}

fn delete((written, size, path): (SystemTime, u64, PathBuf)) -> u64 {
    _ = fs::remove_file(&path);
    _ = File::create(path.with_file_name(DELETED_UP_TO)).and_then(|mark| mark.set_modified(written));
    size
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_who_has_most_loses_the_oldest_ended_logs() {
        let logs = tempfile::tempdir().unwrap();
        let all = [
            ("ann/1", 8, 9),
            ("ann/2", 8, 31 * 24),
            ("bob/3", 64, 8),
            ("bob/4", 64, 7),
            ("bob/5", 64, 6),
            ("bob/6", 64, 5),
        ];
        for (name, kib, hours) in all {
            let path = logs.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, Vec::from_iter((0..kib << 10).map(|_| rand::random::<u8>()))).unwrap();
            let file = File::open(path).unwrap();
            file.sync_all()
                .and(file.set_modified(SystemTime::now() - Duration::from_secs(hours * 3600)))
                .unwrap();
        }
        tidy(logs.path(), &["3".to_owned()].into(), 160 << 10);
        let kept = all.map(|(name, ..)| name).into_iter().filter(|name| logs.path().join(name).exists());
        assert_eq!(Vec::from_iter(kept), ["ann/1", "bob/3", "bob/6"]);
    }
}
