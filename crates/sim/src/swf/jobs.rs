//! The jobs of a log that can be replayed, and a count of those that cannot.

use std::io::Read;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use allotment_input::FileError;
use allotment_resources::limits::MAX_DURATION;
use allotment_resources::text::parse_duration;

use super::records::{Record, Records};

/// The walltime of a job that has no requested time.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Assumed {
    /// So many times its run time. The policy then knows more than it would in life.
    TimesRun(f64),
    /// A site's default. Longer jobs are cut to it.
    Fixed(Duration),
}

impl FromStr for Assumed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let forms =
            "give a multiple of the run time that is 1 or more, such as 3x, or a duration, such as 12h";
        let assumed = match text.trim().strip_suffix(['x', 'X', '×']) {
            Some(factor) => {
                factor.trim().parse().ok().filter(|it| (1.0..f64::MAX).contains(it)).map(Self::TimesRun)
            }
            None => {
                let length = parse_duration(text).map_err(|error| format!("{error}; {forms}"))?;
                (Duration::from_millis(1)..=MAX_DURATION).contains(&length).then_some(Self::Fixed(length))
            }
        };
        assumed.ok_or_else(|| forms.to_owned())
    }
}

impl Assumed {
    fn walltime(self, run: Duration) -> Duration {
        match self {
            Self::TimesRun(factor) => {
                Duration::from_millis((run.as_millis() as f64 * factor).ceil() as u64).min(MAX_DURATION)
            }
            Self::Fixed(walltime) => walltime,
        }
    }
}

/// What a log may lack.
#[derive(Debug, Clone, Copy, Default)]
pub struct Reading {
    /// In place of the header's `MaxProcs`. From 1 to [`MAX_PROCESSORS`](super::MAX_PROCESSORS).
    pub processors: Option<u64>,
    pub assumed: Option<Assumed>,
}

/// Each job counts under the first of these that applies.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
pub struct Dropped {
    /// Such as a run time of a century, or half a processor.
    pub impossible_value: usize,
    pub no_processors: usize,
    pub too_many_processors: usize,
    pub no_run_time: usize,
    pub negative_submit_time: usize,
    pub no_requested_time: usize,
}

impl Dropped {
    fn causes(&self) -> [(usize, &'static str); 6] {
        [
            (self.impossible_value, "an impossible value"),
            (self.no_processors, "no processors"),
            (self.too_many_processors, "more processors than the machine has"),
            (self.no_run_time, "no run time"),
            (self.negative_submit_time, "a negative submit time"),
            (self.no_requested_time, "no requested time"),
        ]
    }

    pub fn total(&self) -> usize {
        self.causes().iter().map(|(count, _)| count).sum()
    }

    /// Such as "2 with no processors, 8 with no run time".
    pub fn why(&self) -> String {
        let causes = self.causes().into_iter().filter(|&(count, _)| count > 0);
        causes.map(|(count, cause)| format!("{count} with {cause}")).collect::<Vec<_>>().join(", ")
    }
}

pub(super) struct Job {
    pub submit: Duration,
    /// Not zero, and at most the walltime.
    pub run: Duration,
    pub walltime: Duration,
    pub processors: u64,
    pub user: i64,
}

/// It has at least one job.
pub struct Log {
    /// By submit time, and then as in the file.
    pub(super) jobs: Vec<Job>,
    pub processors: u64,
    pub dropped: Dropped,
    /// The line and the value of the first job that has an impossible one.
    pub first_impossible: Option<String>,
    /// How many jobs got an assumed walltime.
    pub assumed: usize,
    /// How many ran for longer than their walltime, and end with it here.
    pub cut: usize,
}

impl Log {
    /// `source` is plain or gzipped, and `name` stands for it in messages.
    pub fn read(source: impl Read, name: &Path, reading: Reading) -> Result<Self, FileError> {
        let refuse = |problem: String| FileError::new(name, problem);
        let records = Records::read(source).map_err(refuse)?;
        if records.jobs.is_empty() && records.impossible == 0 {
            return Err(refuse("has no jobs; each is a line of 18 numbers".to_owned()));
        }
        let processors = reading.processors.map_or_else(|| records.max_procs(), Ok).map_err(refuse)?;
        let dropped = Dropped { impossible_value: records.impossible, ..Dropped::default() };
        let first_impossible = records.first_impossible;
        let mut log = Self { jobs: Vec::new(), processors, dropped, first_impossible, assumed: 0, cut: 0 };
        records.jobs.into_iter().for_each(|record| log.add(record, reading.assumed));
        log.jobs.sort_by_key(|job| job.submit);
        match log.dropped {
            _ if !log.jobs.is_empty() => Ok(log),
            Dropped { no_requested_time: 1.., .. } => Err(refuse(
                "has no requested times (field 9), which backfilling needs; assume them with \
                 --assume-walltime 3x (times each job's run time) or --assume-walltime 24h (the same for all)"
                    .to_owned(),
            )),
            dropped => {
                let first = log.first_impossible.map(|first| format!("; {first}")).unwrap_or_default();
                Err(refuse(format!("has no job that can be replayed: {}{first}", dropped.why())))
            }
        }
    }

    pub fn jobs(&self) -> usize {
        self.jobs.len()
    }

    fn add(&mut self, record: Record, assumed: Option<Assumed>) {
        let dropped = &mut self.dropped;
        let walltime = record.asked.or_else(|| Some(assumed?.walltime(record.run?)));
        match (record.processors, record.run, record.submit, walltime) {
            (None, ..) => dropped.no_processors += 1,
            (Some(processors), ..) if processors > self.processors => dropped.too_many_processors += 1,
            (_, None, ..) => dropped.no_run_time += 1,
            (.., None, _) => dropped.negative_submit_time += 1,
            (.., None) => dropped.no_requested_time += 1,
            (Some(processors), Some(run), Some(submit), Some(walltime)) => {
                self.assumed += usize::from(record.asked.is_none());
                self.cut += usize::from(run > walltime);
                self.jobs.push(Job {
                    submit,
                    run: run.min(walltime),
                    walltime,
                    processors,
                    user: record.user,
                });
            }
        }
    }
}
