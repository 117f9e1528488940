//! Where reports go: directories under the report root, S3, and the broker's own copy.
//!
//! The copy and a record of its deliveries are written first, so a restart goes on with whatever was not
//! delivered. No failure here reaches a caller: it shows in the delivery that it spoiled.

mod archive;
mod local;
mod record;
mod root_probe;
mod s3;
mod uploads;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use allotment_api::{Invalid, pb};
use allotment_ledger::{Allocation, AllocationId};
use allotment_profiler::Report;
use allotment_resources::ProfilerRuleConfiguration;
use archive::Archive;
use record::{Delivery, Destination, Record, State};
use root_probe::RootProbe;
use s3::S3;
pub use s3::S3Settings;
use tokio::task::spawn_blocking;
use uploads::Schedule;

/// The default report root, in the data directory.
const DEFAULT_ROOT: &str = "reports";
/// Reports that wait for a delivery. They stay on disk beyond `keep`, so an outage could else fill it.
const MAX_BACKLOG: usize = 10_000;

/// How long a stop waits for a report that is being written. The next start finishes one that is cut off.
const LAST_WRITE: Duration = Duration::from_secs(2);

/// One of the files that make a report.
struct File {
    name: &'static str,
    content_type: &'static str,
    render: fn(&Report) -> String,
}

/// The JSON comes last, so a program that waits for it finds the page too.
const FILES: [File; 2] = [
    File { name: "report.html", content_type: "text/html; charset=utf-8", render: Report::html },
    File { name: "report.json", content_type: "application/json", render: Report::json },
];
/// What follows a rule's path at most: the longest allocation id, and a file's name.
const LONGEST_TAIL: usize = "/ffffff-18446744073709551615/report.html".len();

#[derive(Debug, thiserror::Error)]
pub enum ReportsError {
    #[error("{key} {problem}")]
    Setting { key: &'static str, problem: String },
    #[error(
        "s3_prefixes is set, and there are no credentials; set s3_access_key_id and s3_secret_access_key, or \
         AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or s3_instance_credentials = true to use the role of this \
         cloud machine"
    )]
    NoCredentials,
    #[error(
        "cannot set up uploads to S3: {0}; check the s3_ settings, and that CA certificates are installed"
    )]
    Client(String),
    #[error("cannot read the reports in {path:?}: {cause}; mend that, or move the directory away")]
    Archive { path: PathBuf, cause: std::io::Error },
    #[error("cannot start a thread: {0}; raise the limit on processes")]
    Thread(std::io::Error),
}

impl ReportsError {
    /// Whether the fault is in the settings, and not in the machine or the data.
    pub fn is_bad_input(&self) -> bool {
        matches!(self, Self::Setting { .. } | Self::NoCredentials)
    }
}

pub(crate) struct Reports {
    data_dir: PathBuf,
    root: PathBuf,
    root_probe: RootProbe,
    s3: S3,
    archive: Arc<Archive>,
    /// Held for each change on disk. A directory is then never removed as another report moves in, and a
    /// slow disk ties up one thread.
    writing: Arc<tokio::sync::Mutex<()>>,
    schedule: Schedule,
}

impl Reports {
    /// It blocks, and writes nothing: directories are made with the first report.
    pub fn open(
        data_dir: &Path,
        report_root: Option<&Path>,
        s3: &S3Settings,
        keep: u64,
    ) -> Result<Arc<Self>, ReportsError> {
        let s3 = S3::new(s3)?;
        let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path));
        let data_dir =
            real(data_dir).map_err(|cause| ReportsError::Archive { path: data_dir.to_owned(), cause })?;
        let bad_root = |problem| ReportsError::Setting { key: "report_root", problem };
        let root = real(report_root.unwrap_or(&data_dir.join(DEFAULT_ROOT)))
            .map_err(|cause| bad_root(format!("cannot be used: {cause}")))?;
        if root.exists() && !root.is_dir() {
            return Err(bad_root(format!("is {root:?}, which is not a directory; name one")));
        }
        let own = data_dir.join(archive::DIRECTORY);
        if own.starts_with(&root) || root.starts_with(&own) {
            return Err(bad_root(format!(
                "is {root:?}, from where requests could write among the broker's own files in {data_dir:?}; \
                 give reports a directory of their own"
            )));
        }
        let archive = Archive::open(data_dir.clone(), keep)
            .map_err(|cause| ReportsError::Archive { path: own, cause })?;
        let schedule = Schedule::default();
        archive.pending().into_iter().for_each(|(id, index)| schedule.add(id, index));
        let root_probe = RootProbe::start(root.clone()).map_err(ReportsError::Thread)?;
        Ok(Arc::new(Self {
            data_dir,
            root,
            root_probe,
            s3,
            archive: archive.into(),
            writing: Arc::default(),
            schedule,
        }))
    }

    /// Refuses a rule whose report could not go where it says.
    pub fn check(&self, rule: &ProfilerRuleConfiguration) -> Result<(), Invalid> {
        if !rule.s3_output_path.is_empty() {
            self.s3.check(&rule.s3_output_path).map_err(|problem| Invalid::new("s3_output_path", problem))?;
        }
        if !rule.local_path.is_empty() {
            local::check(&self.root, &rule.local_path, &self.root_probe)
                .map_err(|problem| Invalid::new("local_path", problem))?;
        }
        Ok(())
    }

    /// Returns when the local files have been tried. Uploads and further tries go on in [`Self::run`].
    pub async fn store(&self, allocation: &Allocation, report: Report) {
        let id = allocation.id;
        let mut record = Record { stored: SystemTime::now(), deliveries: self.plan(allocation) };
        let uploads = self.change(move |archive| {
            let mut can_wait = archive.backlog() < MAX_BACKLOG;
            if !can_wait {
                record.fail_uploads(&format!("{MAX_BACKLOG} reports are waiting to be uploaded already"));
            }
            if let Err(error) = archive.add(id, &report, &record) {
                tracing::warn!(%id, "cannot keep a report: {error}");
                record.fail_uploads(&format!("the broker cannot keep the report for an upload: {error}"));
                can_wait = false;
            }
            for delivery in &mut record.deliveries {
                if let Destination::Local { root, directory } = &delivery.place {
                    match local::write(root, directory, &report.only(&delivery.rules), &archive.made) {
                        // It stays pending, and is tried again like an upload.
                        Err(error) if can_wait && local::may_pass(&error) => {}
                        outcome => delivery.settle(id, outcome),
                    }
                }
            }
            let uploads: Vec<_> = record.pending().collect();
            archive.update(id, record);
            uploads
        });
        uploads.await.into_iter().flatten().for_each(|index| self.schedule.add(id, index));
    }

    pub async fn load(&self, id: AllocationId) -> Option<Report> {
        let archive = self.archive.clone();
        spawn_blocking(move || archive.report(id).ok()).await.ok()?
    }

    /// Those of a report that is not stored yet are pending.
    pub async fn deliveries(&self, allocation: &Allocation) -> Vec<pb::Delivery> {
        let (archive, id) = (self.archive.clone(), allocation.id);
        let record = spawn_blocking(move || archive.record(id)).await.ok().flatten();
        let deliveries = record.map_or_else(|| self.plan(allocation), |record| record.deliveries);
        deliveries.iter().map(|delivery| delivery.show(&self.data_dir)).collect()
    }

    /// Waits for the change in progress, and lets no other begin.
    pub async fn close(&self) {
        std::mem::forget(tokio::time::timeout(LAST_WRITE, self.writing.lock()).await);
    }

    /// One delivery for each distinct place, with the rules that name it.
    fn plan(&self, allocation: &Allocation) -> Vec<Delivery> {
        let mut deliveries: Vec<Delivery> = Vec::new();
        let root = self.root.strip_prefix(&self.data_dir).unwrap_or(&self.root);
        for rule in allocation.details.rules.iter().map(|rule| &rule.configuration) {
            let directory = local::directory(&rule.local_path).join(allocation.id.to_string());
            let local = Destination::Local { root: root.to_owned(), directory };
            let upload = (!rule.s3_output_path.is_empty())
                .then(|| Destination::S3(format!("{}/{}", s3::tidy(&rule.s3_output_path), allocation.id)));
            for place in std::iter::once(local).chain(upload) {
                let name = rule.rule_configuration_name.clone();
                match deliveries.iter_mut().find(|delivery| delivery.place == place) {
                    Some(delivery) => delivery.rules.push(name),
                    None => {
                        let error = String::new();
                        deliveries.push(Delivery { place, rules: vec![name], state: State::Pending, error });
                    }
                }
            }
        }
        deliveries
    }

    /// Runs `work` as the only writer, and to its end even if the caller goes away. `None` at shutdown.
    async fn change<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Archive) -> T + Send + 'static,
    ) -> Option<T> {
        let (turn, archive) = (self.writing.clone().lock_owned().await, self.archive.clone());
        let change = move || {
            let _turn = turn;
            work(&archive)
        };
        spawn_blocking(change).await.ok()
    }
}
