//! Draws waits by job size, as an SVG file that needs nothing else.

use maud::{Markup, html};

use super::{Figures, Waits};

const MINUTE: f64 = 60.0;
const HOUR: f64 = 60.0 * MINUTE;
const DAY: f64 = 24.0 * HOUR;
/// Waits span seconds to days, so the axis is logarithmic. These are about evenly spread on it.
const TICKS: [(f64, &str); 10] = [
    (0.0, "0"),
    (10.0, "10s"),
    (MINUTE, "1m"),
    (10.0 * MINUTE, "10m"),
    (HOUR, "1h"),
    (6.0 * HOUR, "6h"),
    (DAY, "1d"),
    (7.0 * DAY, "7d"),
    (30.0 * DAY, "30d"),
    (365.0 * DAY, "1y"),
];
/// A size is a row, so that its label fits however many there are. These are in pixels.
const ROW: f64 = 30.0;
const WIDTH: f64 = 760.0;
const TOP: f64 = 104.0;
const BOTTOM: f64 = 56.0;
const MARGIN: f64 = 16.0;
/// The axis lies between the labels of the sizes and the counts of jobs.
const AXIS: (f64, f64) = (140.0, 670.0);
const INK: &str = "#1f2328";
const FAINT: &str = "#59636e";
const GRID: &str = "#d8dee4";

/// A figure of each size. Each has a shape of its own, for readers who cannot tell the colours apart.
struct Series {
    name: &'static str,
    colour: &'static str,
    shape: &'static str,
    seconds: fn(&Waits) -> f64,
}

const SERIES: [Series; 4] = [
    Series {
        name: "median",
        colour: "#0072b2",
        shape: "M-5 0a5 5 0 0 0 10 0a5 5 0 0 0-10 0",
        seconds: |it| it.median_wait_seconds,
    },
    Series {
        name: "mean",
        colour: "#009e73",
        shape: "M-6 0l6-6 6 6-6 6z",
        seconds: |it| it.mean_wait_seconds,
    },
    Series {
        name: "95th percentile",
        colour: "#e69f00",
        shape: "M-5 5h10l-5-11z",
        seconds: |it| it.p95_wait_seconds,
    },
    Series {
        name: "longest",
        colour: "#d55e00",
        shape: "M-1.5-8h3v16h-3z",
        seconds: |it| it.max_wait_seconds,
    },
];

impl Series {
    fn mark(&self, x: f64, y: f64) -> Markup {
        html! { path d=(self.shape) fill=(self.colour) transform=(format!("translate({x} {y})")) {} }
    }
}

/// `subject` names the log and the policy.
pub fn plot(figures: &Figures, subject: &str) -> String {
    let Waits { jobs, mean_bounded_slowdown, max_wait_seconds, .. } = figures.all;
    let enough = TICKS.iter().map(|&(at, _)| at).find(|&at| at >= max_wait_seconds.max(MINUTE));
    let longest = enough.unwrap_or(max_wait_seconds);
    let x = |seconds: f64| (AXIS.0 + (AXIS.1 - AXIS.0) * seconds.ln_1p() / longest.ln_1p()).round();
    let floor = TOP + ROW * figures.by_size.len() as f64;
    let height = floor + BOTTOM;
    let svg = html! {
        svg xmlns="http://www.w3.org/2000/svg" width=(WIDTH) height=(height) viewBox={ "0 0 " (WIDTH) " " (height) }
            role="img" font-family="system-ui, sans-serif" font-size="13" fill=(INK) {
            title { "Waits by job size: " (subject) }
            rect width="100%" height="100%" fill="white" {}
            text x=(MARGIN) y="26" font-size="17" font-weight="600" { "Waits by job size" }
            text x=(MARGIN) y="46" fill=(FAINT) {
                (subject) ": " (jobs) " jobs, mean bounded slowdown " (format!("{mean_bounded_slowdown:.1}"))
            }
            @for (at, series) in SERIES.iter().enumerate() {
                @let left = AXIS.0 + (AXIS.1 - AXIS.0) * at as f64 / SERIES.len() as f64;
                (series.mark(left, TOP - 24.0))
                text x=(left + 12.0) y=(TOP - 20.0) { (series.name) }
            }
            g fill=(FAINT) text-anchor="end" {
                text x=(AXIS.0 - MARGIN) y=(TOP - 4.0) { "Processors" }
                text x=(WIDTH - MARGIN) y=(TOP - 4.0) { "Jobs" }
            }
            g fill=(FAINT) text-anchor="middle" {
                @for (seconds, label) in TICKS.into_iter().filter(|&(at, _)| at <= longest) {
                    line x1=(x(seconds)) x2=(x(seconds)) y1=(TOP) y2=(floor) stroke=(GRID) {}
                    text x=(x(seconds)) y=(floor + 18.0) { (label) }
                }
                text x=(AXIS.0.midpoint(AXIS.1)) y=(floor + 40.0) { "Wait (logarithmic)" }
            }
            @for (row, class) in figures.by_size.iter().enumerate() {
                @let (y, waits) = (TOP + ROW * (row as f64 + 0.5), &class.waits);
                text x=(AXIS.0 - MARGIN) y=(y + 4.0) text-anchor="end" { (class.label()) }
                text x=(WIDTH - MARGIN) y=(y + 4.0) text-anchor="end" fill=(FAINT) { (waits.jobs) }
                line x1=(x(waits.median_wait_seconds)) x2=(x(waits.max_wait_seconds)) y1=(y) y2=(y) stroke=(FAINT) {}
                @for series in &SERIES {
                    (series.mark(x((series.seconds)(waits)), y))
                }
            }
        }
    };
    svg.into_string() + "\n"
}
