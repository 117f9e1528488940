//! The lines of a log, as they are written. What cannot be read in exactly one way is refused.
//! A number that no job can have costs only its own job, since real logs have a few.

use std::io::{self, BufRead, BufReader, Read};
use std::time::Duration;

use allotment_input::{short, text};
use allotment_resources::limits::MAX_DURATION;
use flate2::bufread::MultiGzDecoder;

/// Of the file, and of what it unpacks to. A job's line has about 100 bytes.
const MAX_MIB: u64 = 512;
/// About half a gibibyte of memory, and some minutes to replay.
const MAX_JOBS: usize = 5_000_000;
/// With comments and blank lines, of which a small gzipped file can hold hundreds of millions.
const MAX_LINES: usize = 3 * MAX_JOBS;
/// Far more than any comment.
const MAX_LINE_MIB: u64 = 1;
/// Ten times the cores of the largest supercomputers.
pub const MAX_PROCESSORS: u64 = 100_000_000;
/// Three centuries, which leaves room for Unix times.
const MAX_SUBMIT_SECONDS: f64 = 1e10;
/// A line with another count has lost or gained one somewhere, so none of its fields can be trusted.
const FIELDS: usize = 18;

/// One job's line. `None` stands for an amount that is unknown or zero.
pub(super) struct Record {
    /// `None` only if it is negative.
    pub submit: Option<Duration>,
    pub run: Option<Duration>,
    pub processors: Option<u64>,
    pub asked: Option<Duration>,
    pub user: i64,
}

#[derive(Default)]
pub(super) struct Records {
    pub jobs: Vec<Record>,
    /// How many lines have a number that no job can have, and what is wrong with the first.
    pub impossible: usize,
    pub first_impossible: Option<String>,
    /// What follows each `MaxProcs:` in the comments.
    max_procs: Vec<String>,
}

impl Records {
    pub fn read(source: impl Read) -> Result<Self, String> {
        let mut source = BufReader::new(text::bounded(source, MAX_MIB));
        let start = source.fill_buf().map_err(|cause| format!("cannot be read: {cause}"))?;
        if MultiGzDecoder::new(start).header().is_some() {
            let unpacked = text::bounded(MultiGzDecoder::new(source), MAX_MIB);
            Self::read_lines(unpacked, "is gzipped, and damaged or cut short")
        } else {
            Self::read_lines(source, "cannot be read")
        }
    }

    fn read_lines(source: impl Read, failure: &str) -> Result<Self, String> {
        let refusal = |cause: io::Error| match cause.kind() {
            io::ErrorKind::FileTooLarge => over(format_args!("{MAX_MIB} MiB")),
            _ => format!("{failure}: {cause}"),
        };
        let (mut source, most) = (BufReader::new(text::decoded(source)), MAX_LINE_MIB << 20);
        let (mut records, mut number, mut bytes) = (Self::default(), 0, Vec::new());
        while (&mut source).take(most + 1).read_until(b'\n', &mut bytes).map_err(refusal)? > 0 {
            if bytes.len() as u64 > most {
                return Err(format!(
                    "line {} is longer than {MAX_LINE_MIB} MiB, the limit; a log is text with LF or CRLF line ends",
                    number + 1
                ));
            }
            let lines = str::from_utf8(&bytes).expect("decoded text is whole at the end of a line");
            for line in lines.lines().flat_map(|line| line.split('\r')) {
                number += 1;
                records.add(number, line).map_err(|problem| format!("line {number} {problem}"))?;
            }
            if records.jobs.len() > MAX_JOBS {
                return Err(over(format_args!("{MAX_JOBS} jobs")));
            }
            if number > MAX_LINES {
                return Err(over(format_args!("{MAX_LINES} lines")));
            }
            bytes.clear();
        }
        Ok(records)
    }

    fn add(&mut self, number: usize, line: &str) -> Result<(), String> {
        // A spreadsheet puts a comment in quotes, and logs that were joined keep their byte order marks.
        let line = line.trim_start_matches('\u{feff}').trim_matches(['"', '\t']);
        let (data, comment) = line.split_once([';', '#']).unwrap_or((line, ""));
        match &*data.split_whitespace().collect::<Vec<_>>() {
            [] => self.note_comment(comment),
            fields => match record(line, fields)? {
                Ok(record) => self.jobs.push(record),
                Err(problem) => {
                    self.impossible += 1;
                    self.first_impossible.get_or_insert_with(|| format!("line {number} {problem}"));
                }
            },
        }
        Ok(())
    }

    fn note_comment(&mut self, comment: &str) {
        if let Some((key, value)) = comment.trim_start_matches([';', '#']).split_once(':')
            && key.trim().eq_ignore_ascii_case("MaxProcs")
        {
            // A remark may follow in brackets.
            let value = value.split(['(', ';']).next().unwrap_or_default().trim();
            // Two that differ are enough to refuse the log.
            if self.max_procs.len() < 2 && !self.max_procs.iter().any(|earlier| earlier == value) {
                self.max_procs.push(value.to_owned());
            }
        }
    }

    /// The size of the machine, by the header.
    pub fn max_procs(&self) -> Result<u64, String> {
        let problem = match &*self.max_procs {
            [] => "has no `; MaxProcs: N` line".to_owned(),
            [value] => match value.parse() {
                Ok(processors @ 1..=MAX_PROCESSORS) => return Ok(processors),
                _ => format!("has MaxProcs {}, which is not from 1 to {MAX_PROCESSORS}", quoted(value)),
            },
            [one, other, ..] => format!("has MaxProcs {} and also {}", quoted(one), quoted(other)),
        };
        Err(format!("{problem}; give the size of the machine with --processors N"))
    }
}

fn over(limit: std::fmt::Arguments) -> String {
    format!("holds more than {limit}, the limit; replay a part of it")
}

/// The outer error is of a line that cannot be read, and the inner one of a job that cannot be.
fn record(line: &str, fields: &[&str]) -> Result<Result<Record, String>, String> {
    if fields.len() != FIELDS {
        return Err(format!(
            "({}) has {} field(s), and a job in the Standard Workload Format has {FIELDS} numbers with spaces \
             between them, -1 for each that is unknown; mend it, or start it with ; to skip it",
            quoted(line),
            fields.len()
        ));
    }
    let refuse = |field: usize, name: &str, problem: &str| {
        format!("has {} as its {name} (field {field}), which {problem}", quoted(fields[field - 1]))
    };
    let number = |field: usize, name: &'static str| {
        let number = fields[field - 1].parse::<f64>().ok().filter(|number| !number.is_nan());
        let remedy = "is not a number; write plain digits, -1 if it is unknown, or start the line with ;";
        number.map(|number| (number, field, name)).ok_or_else(|| refuse(field, name, remedy))
    };
    let (submit, run) = (number(2, "submit time")?, number(4, "run time")?);
    let counts = [number(8, "requested processors")?, number(5, "processors")?];
    let (asked, user) = (number(9, "requested time")?, number(12, "user")?);

    let whole = |(number, field, name): (f64, _, _)| match number.fract() == 0.0 {
        true => Ok(number as i64),
        false => Err(refuse(field, name, "is not a whole number")),
    };
    let time = |(seconds, field, name): (f64, _, _), most: f64| match seconds > most {
        true => Err(refuse(field, name, &format!("is more than {most} seconds, the limit"))),
        // The ledger counts milliseconds.
        false => Ok((seconds >= 0.0).then(|| Duration::from_millis((1000.0 * seconds).round() as u64))),
    };
    let length = |field| {
        time(field, MAX_DURATION.as_secs_f64()).map(|length| length.filter(|length| !length.is_zero()))
    };
    let job = || {
        let processors = counts.into_iter().find(|count| count.0 > 0.0).map(whole).transpose()?;
        Ok(Record {
            submit: time(submit, MAX_SUBMIT_SECONDS)?,
            run: length(run)?,
            processors: processors.map(i64::unsigned_abs),
            asked: length(asked)?,
            user: whole(user)?,
        })
    };
    Ok(job())
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", short(text))
}
