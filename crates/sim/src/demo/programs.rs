//! What the demo's jobs pretend to run. An attempt's fate and log follow from its numbers, so nothing is stored.

use std::fmt::Write;
use std::ops::Range;

use allotment_api::pb::{self, JobState};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub(super) const SIGKILL: i32 = 9;
/// An attempt that fails does so early, so that a visitor soon has one to look at.
const FAILS_AFTER_MS: Range<i64> = 1000..2500;

#[derive(Clone, Copy)]
enum Fault {
    /// With what it prints.
    Error(&'static str),
    OutOfMemory,
}

pub(super) struct Program {
    /// That of its jobs.
    pub name: &'static str,
    pub command: &'static str,
    seconds: Range<i64>,
    ms_per_line: i64,
    /// From the line's number, the part of the work that is done, and noise of about 1.
    line: fn(i64, f64, f64) -> String,
    last_line: &'static str,
    /// From the task's index and the attempt's number. Most pass when they are retried.
    fault: fn(u32, u32) -> Option<Fault>,
}

const BAD_READS: &str =
    "[E::read_fastq] record 48211 has 151 bases and 97 qualities\nerror: the input is truncated";
const DIVERGED: &str = "\
Traceback (most recent call last):
  File \"train.py\", line 212, in <module>
    trainer.fit(model, loader)
  File \"trainer.py\", line 88, in fit
    check_finite(loss)
FloatingPointError: the loss is nan; lower the learning rate";
const NO_CHECKPOINT: &str = "\
Traceback (most recent call last):
  File \"export.py\", line 41, in <module>
    weights = load_checkpoint(args.checkpoint)
  File \"checkpoints.py\", line 17, in load_checkpoint
    with open(path, \"rb\") as file:
FileNotFoundError: [Errno 2] No such file or directory: 'runs/latest/shard-07.pt'";

/// For a visitor's job.
const OTHER: Program = Program {
    name: "",
    command: "",
    seconds: 10..25,
    ms_per_line: 500,
    line: |number, done, _| format!("part {number} is done ({:.0}%)", done * 100.0),
    last_line: "finished",
    fault: |_, _| None,
};

pub(super) const TRAIN: Program = Program {
    name: "train-llm",
    command: "torchrun --nproc-per-node 8 train.py --config 7b.toml",
    seconds: 4 * 3600..5 * 3600,
    ms_per_line: 1500,
    line: |number, done, noise| {
        let loss = 1.7 + 9.0 / (number as f64 + 1.0).powf(0.4) * noise;
        let (rate, tokens) = (3e-4 * (1.0 - 0.9 * done), 91_000.0 / noise);
        format!("step {:>6}  loss {loss:.4}  lr {rate:.2e}  {tokens:.0} tokens/s", number * 10)
    },
    last_line: "saved runs/latest/model.pt",
    ..OTHER
};

pub(super) const EVALUATE: Program =
    Program { name: "evaluate-llm", command: "python evaluate.py runs/latest", seconds: 60..120, ..OTHER };

pub(super) const SWEEP: Program = Program {
    name: "lr-sweep",
    command: "python train.py --sweep rates.toml",
    seconds: 15..40,
    line: |number, done, noise| {
        let loss = 0.2 + 2.1 * (-3.0 * done).exp() * noise;
        format!("epoch {number:>2}  loss {loss:.4}  accuracy {:.1}%", 100.0 - 35.0 * loss)
    },
    last_line: "saved the best epoch",
    fault: |index, attempt| {
        (attempt <= index % 4).then_some(if attempt == 2 {
            Fault::OutOfMemory
        } else {
            Fault::Error(DIVERGED)
        })
    },
    ..OTHER
};

pub(super) const ALIGN: Program = Program {
    name: "align-reads",
    command: "./align.sh GRCh38.fa",
    seconds: 2..9,
    line: |number, _, noise| format!("[align] {} reads, {:.1}% mapped", number * 50_000, 93.0 * noise),
    last_line: "[align] wrote the sorted alignments",
    fault: |index, attempt| match (index % 300, attempt) {
        (5 | 131, 1) => Some(Fault::Error(BAD_READS)),
        (212, 1) => Some(Fault::OutOfMemory),
        _ => None,
    },
    ..OTHER
};

pub(super) const TEST: Program = Program {
    name: "unit-tests",
    command: "pytest --verbose tests",
    seconds: 2..4,
    ms_per_line: 150,
    line: |number, done, _| {
        let file = ["api", "loader", "model", "tokenizer", "trainer"][(done * 4.0) as usize];
        format!("tests/test_{file}.py::test_case_{number} PASSED [{:3.0}%]", done * 100.0)
    },
    last_line: "===== all passed =====",
    ..OTHER
};

pub(super) const EXPORT: Program = Program {
    name: "export-model",
    command: "python export.py --checkpoint runs/latest",
    fault: |_, attempt| (attempt == 1).then_some(Fault::Error(NO_CHECKPOINT)),
    ..OTHER
};

pub(super) const MERGE: Program = Program {
    name: "merge-variants",
    command: "python merge.py cohort/",
    fault: |_, _| Some(Fault::OutOfMemory),
    ..OTHER
};

pub(super) const SOLVE: Program = Program {
    name: "solve-mesh",
    command: "./solver wing.msh --tolerance 1e-9",
    seconds: 45..75,
    line: |number, done, noise| format!("iteration {number:>3}  residual {:.3e}", 1e-9f64.powf(done) * noise),
    last_line: "converged",
    ..OTHER
};

pub(super) const PUBLISH: Program = Program { name: "publish-dataset", command: "./publish.sh v3", ..OTHER };

const ALL: [&Program; 9] = [&TRAIN, &EVALUATE, &SWEEP, &ALIGN, &TEST, &EXPORT, &MERGE, &SOLVE, &PUBLISH];

/// One attempt, as it goes unless it is stopped.
pub(super) struct Run {
    program: &'static Program,
    rng: ChaCha8Rng,
    fault: Option<Fault>,
    /// How long it would take without its fault.
    whole_ms: i64,
    pub takes_ms: i64,
    /// The part of its grant that it keeps busy.
    pub effort: f64,
}

impl Run {
    pub fn new(name: &str, job: u32, index: u32, attempt: u32) -> Self {
        let program = ALL.into_iter().find(|it| it.name == name).unwrap_or(&OTHER);
        let mut rng = ChaCha8Rng::seed_from_u64(u64::from(job) << 32 | u64::from(index));
        rng.set_stream(attempt.into());
        let whole_ms = rng.random_range(program.seconds.start * 1000..program.seconds.end * 1000);
        let fault = (program.fault)(index, attempt);
        let takes_ms = fault.map_or(whole_ms, |_| rng.random_range(FAILS_AFTER_MS));
        Self { program, fault, whole_ms, takes_ms, effort: rng.random_range(0.6..0.92), rng }
    }

    /// Without its times and its memory.
    pub fn ending(&self) -> pb::Ending {
        let (state, exit_code, signal) = match self.fault {
            None => (JobState::Succeeded, Some(0), None),
            Some(Fault::Error(_)) => (JobState::Failed, Some(1), None),
            Some(Fault::OutOfMemory) => (JobState::OutOfMemory, None, Some(SIGKILL)),
        };
        pb::Ending { state: state.into(), exit_code, signal, ..Default::default() }
    }

    /// All that it has printed. That of a later moment begins with that of an earlier one.
    pub fn log(mut self, elapsed_ms: i64, ending: Option<&pb::Ending>) -> String {
        let Program { ms_per_line, line, last_line, .. } = *self.program;
        let mut log = "This log is simulated: the demo runs nothing.\n".to_owned();
        for number in 1..=ending.map_or(elapsed_ms, |it| it.took_ms).min(self.takes_ms) / ms_per_line {
            let done = (number * ms_per_line) as f64 / self.whole_ms as f64;
            _ = writeln!(log, "{}", line(number, done, self.rng.random_range(0.95..1.05)));
        }
        let last = match (ending.map(pb::Ending::state), self.fault) {
            (None, _) => return log,
            (Some(JobState::Succeeded), _) => last_line,
            (Some(JobState::Failed), Some(Fault::Error(complaint))) => complaint,
            (Some(JobState::OutOfMemory), _) => "Killed: out of memory",
            _ => "Terminated",
        };
        log + last + "\n"
    }
}
