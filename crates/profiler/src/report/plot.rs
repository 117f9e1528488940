//! Draws use against the grant over time, in SVG.
//!
//! Only the curves stretch with the page. Labels are placed by percentages, and keep their size on a phone.

use maud::{Markup, html};

use super::Point;
use super::axis::{Unit, time_ticks};

/// The side of the square in which the curves are drawn, before it is stretched.
const SIDE: f64 = 1000.0;
/// A step this many times the usual one is a time without samples, and breaks the curve.
const GAP: u64 = 4;

/// One series, with the class that colours it.
pub struct Curve<'a> {
    pub class: &'static str,
    pub points: &'a [Point],
}

struct Frame {
    end_ms: u64,
    top: u64,
}

impl Frame {
    /// This and the next run from 0 to 1, from the top left.
    fn x(&self, ms: u64) -> f64 {
        ms as f64 / self.end_ms as f64
    }

    fn y(&self, amount: u64) -> f64 {
        1.0 - amount as f64 / self.top as f64
    }

    /// The line through one amount of each point, and the area below it. A grant is `stepped`; slopes read
    /// better for an amount that changes at every point.
    fn paths(&self, points: &[Point], amount: fn(&Point) -> u64, stepped: bool) -> (String, String) {
        let step = |a: &Point, b: &Point| b.elapsed_ms.saturating_sub(a.elapsed_ms);
        let mut steps: Vec<u64> = points.windows(2).map(|pair| step(&pair[0], &pair[1])).collect();
        steps.sort_unstable();
        let usual = steps.get(steps.len() / 2).copied().unwrap_or(self.end_ms);
        let (mut line, mut area) = (String::new(), String::new());
        for run in points.chunk_by(|a, b| step(a, b) <= usual.saturating_mul(GAP)) {
            let start = SIDE * self.x(run[0].elapsed_ms.saturating_sub(usual));
            let mut path = format!("M{start:.1} {:.0}", SIDE * self.y(amount(&run[0])));
            for point in run {
                let (x, y) = (SIDE * self.x(point.elapsed_ms), SIDE * self.y(amount(point)));
                path += &if stepped { format!("V{y:.0}H{x:.1}") } else { format!("L{x:.1} {y:.0}") };
            }
            area += &format!("{path}V{SIDE}H{start:.1}Z");
            line += &path;
        }
        (line, area)
    }
}

/// `end_ms` is the same for every plot of a page, so that they line up.
pub fn plot(label: &str, unit: Unit, curves: &[Curve], end_ms: u64) -> Markup {
    let points = || curves.iter().flat_map(|curve| curve.points);
    let ticks = unit.ticks(points().map(|point| point.peak.max(point.granted)).max().unwrap_or(0));
    let frame = Frame { end_ms: end_ms.max(1), top: ticks.last().copied().unwrap_or(1) };
    let at = |part: f64| format!("{:.2}%", 100.0 * part);
    let grants: Vec<_> = curves
        .iter()
        .filter(|curve| curve.points.iter().any(|point| point.granted > 0))
        .map(|curve| frame.paths(curve.points, |point| point.granted, true))
        .collect();
    html! {
        svg.plot role="img" aria-label=(label) {
            @for &tick in &ticks {
                @let y = at(frame.y(tick));
                line.grid x1="0" x2="100%" y1=(y) y2=(y) {}
                text.y x="-8" y=(y) dy="4" { (unit.show(tick)) }
            }
            @for (ms, label) in time_ticks(frame.end_ms) {
                @let x = at(frame.x(ms));
                line.tick x1=(x) x2=(x) y1="100%" y2="103%" {}
                text.x x=(x) y="100%" dy="19" { (label) }
            }
            svg viewBox={ "0 0 " (SIDE) " " (SIDE) } preserveAspectRatio="none" {
                @for (_, area) in &grants {
                    path.granted-area d=(area) {}
                }
                @for curve in curves {
                    @let (line, area) = frame.paths(curve.points, |point| point.mean, false);
                    g class=(curve.class) {
                        @if curve.points.iter().any(|point| point.peak > point.mean) {
                            path.peak d=(frame.paths(curve.points, |point| point.peak, false).1) {}
                        }
                        path.area d=(area) {}
                        path.mean d=(line) {}
                    }
                }
                @for (line, _) in &grants {
                    path.granted d=(line) {}
                }
            }
        }
    }
}
