//! Logs in the Standard Workload Format: how they are read, and waits that can be worked out by hand.

use std::io::Write;

use allotment_ledger::QueuePolicy::{self, Easy, Fifo, Short};
use allotment_sim::swf::{Dropped, Figures, Log, Reading, plot, replay};
use flate2::{Compression, write::GzEncoder};

/// A job is its submit time, run time, processors, requested time and user.
fn text(processors: u64, jobs: &[[i64; 5]]) -> String {
    let line = |(number, [submit, run, size, asked, user]): (u32, &[i64; 5])| {
        format!("{number} {submit} -1 {run} {size} -1 -1 {size} {asked} -1 1 {user} 1 -1 -1 -1 -1 -1\n")
    };
    format!("; Version: 2.2\n; MaxProcs: {processors}\n") + &String::from_iter((1..).zip(jobs).map(line))
}

fn read(bytes: impl AsRef<[u8]>, reading: Reading) -> Result<Log, String> {
    Log::read(bytes.as_ref(), "log".as_ref(), reading).map_err(|error| error.to_string())
}

fn figures(bytes: impl AsRef<[u8]>, policy: QueuePolicy) -> Figures {
    replay(&read(bytes, Reading::default()).unwrap(), policy, || ())
}

/// Where each class of sizes has one job, these are the jobs' waits.
fn longest_by_size(figures: &Figures) -> Vec<f64> {
    figures.by_size.iter().map(|class| class.waits.max_wait_seconds).collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// On ten processors. The second job needs them all, and is promised them at 100. The third is over by then,
/// and the fourth asks for a second too much, though it would have been over too.
const BACKFILL: [[i64; 5]; 4] =
    [[0, 100, 6, 100, 1], [10, 50, 10, 60, 2], [20, 5, 2, 80, 3], [30, 20, 1, 71, 4]];

#[test]
fn easy_backfills_by_requested_time_and_fifo_never() {
    let easy = figures(text(10, &BACKFILL), Easy);
    assert_eq!(longest_by_size(&easy), [120.0, 0.0, 0.0, 90.0]);
    assert_eq!((easy.all.jobs, easy.all.mean_wait_seconds, easy.all.max_wait_seconds), (4, 52.5, 120.0));
    assert_eq!((easy.all.median_wait_seconds, easy.all.p95_wait_seconds), (0.0, 120.0));
    // The job of 5 s counts as 1, not as a half.
    assert_eq!(easy.all.mean_bounded_slowdown, (1.0 + 1.0 + 140.0 / 50.0 + 140.0 / 20.0) / 4.0);
    assert_eq!(easy.utilization_percent, 100.0 * 1130.0 / 1700.0);

    let fifo = figures(text(10, &BACKFILL), Fifo);
    assert_eq!(longest_by_size(&fifo), [120.0, 130.0, 0.0, 90.0]);
    assert_eq!(fifo.by_size[1].waits.mean_bounded_slowdown, 135.0 / 10.0);
}

#[test]
fn a_long_job_may_have_what_the_reservation_leaves_over() {
    let jobs = [[0, 100, 6, 100, 1], [10, 50, 9, 50, 2], [20, 500, 2, 500, 3], [30, 500, 1, 500, 4]];
    assert_eq!(longest_by_size(&figures(text(10, &jobs), Easy)), [0.0, 130.0, 0.0, 90.0]);
}

#[test]
fn an_early_ending_starts_the_next_and_an_overrun_is_cut() {
    let log = text(4, &[[0, 30, 4, 1000, 1], [0, 900, 3, 40, 1], [0, 10, 2, 10, 1]]);
    assert_eq!(longest_by_size(&figures(&log, Easy)), [70.0, 30.0]);
    assert_eq!(read(log, Reading::default()).unwrap().cut, 1);
}

#[test]
fn short_puts_short_work_first_and_still_starts_a_long_job_that_it_keeps_passing() {
    let jobs = [[0, 100, 4, 100, 1], [1, 50_000, 3, 50_000, 2], [2, 60, 2, 60, 3]];
    assert_eq!(longest_by_size(&figures(text(4, &jobs), Easy)), [50_098.0, 99.0]);
    assert_eq!(longest_by_size(&figures(text(4, &jobs), Short)), [98.0, 159.0]);

    // One of these always runs, so the whole machine is never free by chance.
    let stream = (0..500).map(|number| [60 * number, 100, 1, 100, 1]);
    let jobs: Vec<_> = stream.chain([[1, 50_000, 4, 50_000, 2]]).collect();
    assert!(longest_by_size(&figures(text(4, &jobs), Short))[1] < 1000.0);
}

#[test]
fn more_jobs_than_one_pass_grants_all_start_at_once() {
    let jobs: Vec<_> = [[0, 10, 1500, 10, 1]].into_iter().chain([[1, 10, 1, 10, 2]; 1500]).collect();
    assert_eq!(longest_by_size(&figures(text(1500, &jobs), Easy)), [9.0, 0.0]);
}

#[test]
fn each_dropped_job_counts_under_one_cause() {
    let bad = [
        [0, -1, -1, -1, 1],
        [0, 5, 11, 5, 1],
        [0, 0, 1, 5, 1],
        [0, -1, 1, -1, 1],
        [-1, 5, 1, 5, 1],
        [0, 5, 1, -1, 1],
        [0, 4_294_967_295, 1, 5, 1],
        [0, 5, 1, 2_147_483_647, 1],
        [i64::MAX, 5, 1, 5, 1],
    ];
    let log = read(text(10, &[&bad[..], &BACKFILL].concat()), Reading::default()).unwrap();
    let dropped = Dropped {
        impossible_value: 3,
        no_processors: 1,
        too_many_processors: 1,
        no_run_time: 2,
        negative_submit_time: 1,
        no_requested_time: 1,
    };
    assert_eq!((log.jobs(), log.dropped), (4, dropped));
    assert_eq!(replay(&log, Easy, || ()), figures(text(10, &BACKFILL), Easy));
    assert!(read(text(10, &bad[..3]), Reading::default()).err().unwrap().contains("1 with no run time"));
}

#[test]
fn requested_processors_come_before_those_given() {
    let log =
        "; MaxProcs: 8\n1 0 -1 5 8 -1 -1 1 5 -1 1 1 1 1 1 1 1 1\n2 0 -1 5 4 -1 -1 -1 5 -1 1 1 1 1 1 1 1 1\n";
    assert_eq!(figures(log, Easy).by_size.iter().map(|it| it.label()).collect::<Vec<_>>(), ["1", "3–4"]);
}

#[test]
fn walltimes_are_assumed_only_where_they_are_missing() {
    let mut jobs = BACKFILL;
    jobs[3][3] = -1;
    let wait = |assumed: &str| {
        let log =
            read(text(10, &jobs), Reading { assumed: Some(assumed.parse().unwrap()), processors: None })
                .unwrap();
        assert_eq!((log.jobs(), log.assumed), (4, 1));
        longest_by_size(&replay(&log, Easy, || ()))[0]
    };
    assert_eq!(["3.5x", "3.6x", "70s", "71s"].map(wait), [0.0, 120.0, 0.0, 120.0]);
}

#[test]
fn a_log_reads_the_same_however_it_was_saved() {
    let clean = text(10, &BACKFILL);
    let (head, tail) = clean.split_at(clean.len() / 2);
    let reversed: Vec<_> = clean.lines().rev().collect();
    let forms = [
        gzip(&clean),
        [gzip(head), gzip(tail)].concat(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n")).into(),
        clean.replace('\n', "\r").replace(' ', "\t").into(),
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        [b"; Acknowledge: Andr\xe9\n", clean.as_bytes()].concat(),
        clean.replace("; MaxProcs: 10", " ;maxprocs :10 (batch only)").replace(" 100 ", " 100.00 ").into(),
        reversed.join("\n").into(),
        clean.replace("; MaxProcs: 10", "\"; Note: a, b\"\t\t\n\"; MaxProcs: 10\"\t\t").into(),
        clean.replace("; MaxProcs", "\u{feff}; MaxProcs").into(),
    ];
    for (at, form) in forms.iter().enumerate() {
        assert_eq!(figures(form, Easy), figures(&clean, Easy), "form {at}");
    }
}

#[test]
fn what_cannot_be_read_in_one_way_is_refused_with_its_place() {
    let clean = text(10, &BACKFILL);
    let with = |from, to| clean.replacen(from, to, 1).into_bytes();
    let packed = gzip(&clean);
    for (log, expected) in [
        (with(" 50 ", " 5O "), "line 4 has \"5O\" as its run time"),
        (with(" 50 ", " NaN "), "is not a number"),
        (with(" 50 ", " 1 050 "), "has 19 field(s)"),
        // A column of row numbers, and one that is empty all the way down.
        (
            clean.lines().flat_map(|line| ["7 ", line, "\n"]).skip(6).collect::<String>().into(),
            "has 19 field(s)",
        ),
        (clean.replace(" -1 1 ", "\t\t1 ").into(), "has 17 field(s)"),
        (with("1 0 -1 100 6 -1 -1 6 100 ", "1,0,-1,100,6,-1,-1,6,100,"), "18 numbers with spaces"),
        (with("MaxProcs", "MaxNodes"), "--processors"),
        (with("MaxProcs: 10", "MaxProcs: 1 024"), "MaxProcs \"1 024\""),
        (with("Version: 2.2", "MaxProcs: 12"), "\"12\" and also \"10\""),
        (packed[..packed.len() - 5].to_vec(), "cut short"),
        (Vec::new(), "has no jobs"),
    ] {
        let error = read(log, Reading::default()).err().unwrap();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_small_file_that_unpacks_past_the_limit_is_refused() {
    let bomb = gzip(&format!(";{}\n", " ".repeat((1 << 20) - 2))).repeat(513);
    assert!(read(bomb, Reading::default()).err().unwrap().contains("more than 512 MiB"));
}

#[test]
fn an_endless_line_is_refused() {
    let error = Log::read(std::io::repeat(b'1'), "log".as_ref(), Reading::default()).err().unwrap();
    assert!(error.to_string().contains("line 1 is longer than 1 MiB"), "{error}");
}

#[test]
fn a_plot_has_each_size_and_keeps_its_subject_as_text() {
    let svg = plot(&figures(text(10, &BACKFILL), Easy), "<script>");
    assert!([">1<", ">2<", ">5–8<", ">9–10<", "&lt;script&gt;"].iter().all(|it| svg.contains(it)), "{svg}");
    // No job waits here, which a logarithmic axis has to bear.
    assert!(!plot(&figures(text(10, &BACKFILL[..1]), Easy), "").contains("NaN"));
}
