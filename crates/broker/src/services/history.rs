//! The cluster's totals over the last day, in memory, so that a page opens with its charts drawn.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use allotment_api::pb::HistoryPoint as Point;
use allotment_api::{int, pb};
use allotment_ledger::{AmountSums, View};
use allotment_resources::Amount;
use parking_lot::Mutex;

use super::Services;
use crate::profiling::Profiling;

use crate::unix_ms;

const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
/// A point walks the nodes and some allocations, so the next waits this long for each: under 1% of a core. It does not
/// go by how long the walk took, since the page takes an uneven step for an outage.
const REST_FOR_EACH: Duration = Duration::from_micros(40);
/// Ten minutes, at the shortest period.
const RECENT_POINTS: usize = 600;
/// Of the points before those, one a minute is kept, for a day.
const OLD_POINTS: usize = 24 * 60;
const OLD_STEP_MS: i64 = 60_000;
/// Past it, usage is not summed, since the ledger copies the pages that it changes while a view is held.
const MAX_SUMMED: usize = 50_000;

/// With about how many records it has walked.
fn point(view: &View, profiling: &Profiling) -> (Point, usize) {
    let (summary, mut used) = (view.summary(), pb::ClusterTotals::default());
    let add = |sum: Option<i64>, more| sum.into_iter().chain(more).reduce(i64::saturating_add);
    if summary.allocations <= MAX_SUMMED {
        for usage in view.allocations().filter_map(|live| profiling.used(live.id.number)) {
            used.cpu_millis = add(used.cpu_millis, usage.cpu_millis);
            used.memory_bytes = add(used.memory_bytes, usage.memory_bytes);
            used.gpu_millis = add(used.gpu_millis, usage.gpu_millis);
        }
    }
    let totals = |sums: AmountSums| pb::ClusterTotals {
        cpu_millis: Some(int(sums.amounts[Amount::Cpu])),
        memory_bytes: Some(int(sums.amounts[Amount::Memory])),
        gpu_millis: Some(int(sums.gpu)),
    };
    let (capacity, granted) = (Some(totals(summary.capacity)), Some(totals(summary.granted)));
    let walked = summary.ready + summary.suspect + summary.lost + summary.allocations.min(MAX_SUMMED);
    (Point { unix_ms: unix_ms(), capacity, granted, used: Some(used) }, walked)
}

/// Both are oldest first.
#[derive(Default)]
struct Points {
    old: VecDeque<Point>,
    recent: VecDeque<Point>,
}

impl Points {
    fn push(&mut self, point: Point) {
        // After the clock has stepped back, the points from its future would never be passed.
        for points in [&mut self.recent, &mut self.old] {
            points.truncate(points.partition_point(|earlier| earlier.unix_ms < point.unix_ms));
        }
        self.recent.push_back(point);
        if self.recent.len() > RECENT_POINTS
            && let Some(aged) = self.recent.pop_front()
            && self.old.back().is_none_or(|last| aged.unix_ms - last.unix_ms >= OLD_STEP_MS)
        {
            self.old.push_back(aged);
            self.old.drain(..self.old.len().saturating_sub(OLD_POINTS));
        }
    }

    fn after(&self, unix_ms: i64) -> Vec<Point> {
        self.old.iter().chain(&self.recent).filter(|point| point.unix_ms > unix_ms).copied().collect()
    }
}

#[derive(Clone, Default)]
pub(crate) struct History(Arc<Mutex<Points>>);

impl History {
    pub fn after(&self, unix_ms: i64) -> Vec<Point> {
        self.0.lock().after(unix_ms)
    }

    /// It never returns.
    pub async fn keep(self, services: Arc<Services>) {
        loop {
            let (history, profiling) = (self.clone(), services.profiling.clone());
            let walk = services.read(move |view| {
                let (point, walked) = point(view, &profiling);
                history.0.lock().push(point);
                walked as u32
            });
            tokio::time::sleep(SHORTEST_PERIOD.max(REST_FOR_EACH * walk.await.unwrap_or_default())).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY_MS: i64 = 24 * 3_600_000;

    fn two_days() -> Points {
        let mut points = Points::default();
        (1000..=2 * DAY_MS)
            .step_by(1000)
            .for_each(|unix_ms| points.push(Point { unix_ms, ..Point::default() }));
        points
    }

    #[test]
    fn a_day_is_kept_and_its_last_minutes_by_the_second() {
        let points = two_days();
        let all = points.after(0);
        assert_eq!(all.len(), OLD_POINTS + RECENT_POINTS);
        assert!((DAY_MS - 660_000..DAY_MS).contains(&all[0].unix_ms));
        assert_eq!(points.after(2 * DAY_MS - 60_000).len(), 60);
    }

    #[test]
    fn points_stay_in_order_when_the_clock_steps_back() {
        let (mut points, unix_ms) = (two_days(), 2 * DAY_MS - 3_600_000);
        points.push(Point { unix_ms, ..Point::default() });
        let all = points.after(0);
        assert!(all.is_sorted_by_key(|point| point.unix_ms));
        assert_eq!(all.last().unwrap().unix_ms, unix_ms);
    }
}
