//! The lines above the tabs: whether the broker is heard, and the cluster's totals.

use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use super::model::Model;
use super::sheet::text;
use crate::{commands::status, print::human};

/// From here on, a bar warns that little is left.
const NEARLY_FULL: f64 = 0.9;
/// Beside a bar: its name, its percentage and two sizes.
const BESIDE_BAR: usize = 44;
/// A longer bar says no more.
const LONGEST_BAR: usize = 50;

/// The one line that even the smallest window has.
pub fn link(model: &Model) -> Line<'static> {
    if let Some((since, cause)) = &model.lost {
        let age = human::age(since.elapsed().as_millis() as i64);
        let words = format!(" Lost the broker {age} ago, and trying again. {}: {cause}", model.brokers);
        return Line::from(text(words)).red().reversed().bold();
    }
    let state = if model.loading { "loading".yellow() } else { "live".green() };
    let mut line = "allot top  ".bold() + state + text(format!("  {}", model.brokers));
    let warnings = [
        human::when(model.status.mass_silence, "most nodes are silent"),
        human::when(model.replaced, "history has changed: this is another ledger"),
        model
            .tenant
            .as_ref()
            .map(|tenant| format!("allocations of tenant {tenant} only"))
            .unwrap_or_default(),
    ];
    line.extend(warnings.iter().filter(|it| !it.is_empty()).map(|it| text(format!("  {it}")).yellow()));
    line + text(format!("  ledger {}, event {}", model.status.ledger_id, model.status.seq)).dim()
}

pub fn totals(model: &Model, width: u16) -> Vec<Line<'static>> {
    let status = &model.status;
    let name = |name: &str| Span::raw(format!("{name:<8}")).bold();
    let mut lines = vec![
        name("Nodes")
            + text(status::nodes(status))
            + "   Allocations ".bold()
            + text(status.allocations.to_string())
            + "   Waiting ".bold()
            + text(status.waiting.to_string()),
    ];
    let (Some(granted), Some(capacity)) = (&status.granted, &status.capacity) else { return lines };
    let length = usize::from(width).saturating_sub(BESIDE_BAR).min(LONGEST_BAR);
    let mut add = |title, granted: i64, capacity: i64, show: fn(i64) -> String| {
        if capacity > 0 {
            let percent = 100.0 * granted as f64 / capacity as f64;
            let mut line = Line::from(name(title));
            line.extend(bar(granted, capacity, length));
            lines.push(
                line + text(format!(" {percent:3.0}%  {} of {} granted", show(granted), show(capacity))),
            );
        }
    };
    add("CPUs", granted.cpu_millis, capacity.cpu_millis, human::millis);
    add("Memory", granted.memory_bytes, capacity.memory_bytes, human::size);
    add("GPUs", granted.gpu_millis, capacity.gpu_millis, human::millis);
    lines
}

/// Any part at all shows, and the two ends differ in shape as well as in colour.
pub fn bar(part: i64, whole: i64, length: usize) -> Line<'static> {
    let share = part as f64 / whole.max(1) as f64;
    let filled = ((share * length as f64).round() as usize).max(usize::from(part > 0)).min(length);
    let colour = match share {
        ..NEARLY_FULL => Color::Cyan,
        ..=1.0 => Color::Yellow,
        _ => Color::Red,
    };
    "━".repeat(filled).fg(colour) + "┄".repeat(length - filled).dim()
}
