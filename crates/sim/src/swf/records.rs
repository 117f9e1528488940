//! The lines of a log, as they are written. What cannot be read in exactly one way is refused.

use std::io::{self, Read};
use std::time::Duration;

use allotment_resources::limits::MAX_DURATION;
use allotment_resources::text::{clip, printable};
use flate2::read::MultiGzDecoder;

/// Of the file, and of what it unpacks to. A job's line has about 100 bytes.
const MAX_MIB: u64 = 512;
/// About half a gibibyte of memory, and some minutes to replay.
const MAX_JOBS: usize = 5_000_000;
/// Ten times the cores of the largest supercomputers.
pub const MAX_PROCESSORS: u64 = 100_000_000;
/// Three centuries, which leaves room for Unix times.
const MAX_SUBMIT_SECONDS: f64 = 1e10;
/// The format has 18. The last that is used is the user.
const LEAST_FIELDS: usize = 12;
/// Enough of a field to recognise it in a message.
const QUOTED_CHARS: usize = 40;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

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
    /// What follows each `MaxProcs:` in the comments.
    max_procs: Vec<String>,
}

impl Records {
    pub fn read(source: impl Read) -> Result<Self, String> {
        let mut bytes = read_bounded(source, "cannot be read")?;
        if bytes.starts_with(&GZIP_MAGIC) {
            bytes = read_bounded(MultiGzDecoder::new(&*bytes), "is gzipped, and damaged or cut short")?;
        }
        let text = encoding_rs::UTF_8.decode(&bytes).0;
        let (mut records, mut first) = (Self::default(), None);
        let lines = text.lines().flat_map(|line| line.split('\r'));
        for (number, line) in (1..).zip(lines) {
            let (data, comment) = line.split_once([';', '#']).unwrap_or((line, ""));
            let fields: Vec<&str> = data.split_whitespace().collect();
            if fields.is_empty() {
                records.note_comment(comment);
                continue;
            }
            let record = record(&fields, *first.get_or_insert((number, fields.len())));
            records.jobs.push(record.map_err(|problem| format!("line {number} {problem}"))?);
            if records.jobs.len() > MAX_JOBS {
                return Err(format!("has more than {MAX_JOBS} jobs, the limit; replay a part of it"));
            }
        }
        Ok(records)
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

fn read_bounded(source: impl Read, failure: &str) -> Result<Vec<u8>, String> {
    let (mut bytes, limit) = (Vec::new(), MAX_MIB << 20);
    source
        .take(limit + 1)
        .read_to_end(&mut bytes)
        .map_err(|error: io::Error| format!("{failure}: {error}"))?;
    if bytes.len() as u64 > limit {
        return Err(format!("holds more than {MAX_MIB} MiB, the limit; replay a part of it"));
    }
    Ok(bytes)
}

/// The first job is on `first_line`, with `expected` fields. A line with another count has lost or gained
/// one somewhere, so none of its fields can be trusted.
fn record(fields: &[&str], (first_line, expected): (u64, usize)) -> Result<Record, String> {
    let found = fields.len();
    if found < LEAST_FIELDS || found != expected {
        let rule = match expected {
            LEAST_FIELDS.. => format!("line {first_line} has {expected}"),
            _ => "a job in the Standard Workload Format has 18 numbers with spaces between them".to_owned(),
        };
        let start = quoted(&fields[..found.min(LEAST_FIELDS)].join(" "));
        return Err(format!(
            "({start}) has {found} field(s), and {rule}; mend it, or start it with ; to skip it"
        ));
    }
    let refuse = |field: usize, name: &str, problem: &str| {
        format!("has {} as its {name} (field {field}), which {problem}", quoted(fields[field - 1]))
    };
    let number = |field: usize, name: &str| {
        let number = fields[field - 1].parse::<f64>().ok().filter(|number| number.is_finite());
        let remedy = "is not a number; write plain digits, -1 if it is unknown, or start the line with ;";
        number.ok_or_else(|| refuse(field, name, remedy))
    };
    let whole = |field, name| match number(field, name)? {
        number if number.fract() == 0.0 => Ok(number as i64),
        _ => Err(refuse(field, name, "is not a whole number")),
    };
    let time = |field, name, most: f64| match number(field, name)? {
        seconds if seconds > most => {
            Err(refuse(field, name, &format!("is more than {most} seconds, the limit")))
        }
        // The ledger counts milliseconds.
        seconds => Ok((seconds >= 0.0).then(|| Duration::from_millis((1000.0 * seconds).round() as u64))),
    };
    let length = |field, name| {
        time(field, name, MAX_DURATION.as_secs_f64()).map(|length| length.filter(|length| !length.is_zero()))
    };
    let (submit, run) = (time(2, "submit time", MAX_SUBMIT_SECONDS)?, length(4, "run time")?);
    let counts = [whole(8, "requested processors")?, whole(5, "processors")?];
    Ok(Record {
        submit,
        run,
        processors: counts.into_iter().find(|&count| count > 0).map(i64::unsigned_abs),
        asked: length(9, "requested time")?,
        user: whole(12, "user")?,
    })
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", printable(&clip(text, QUOTED_CHARS)))
}
