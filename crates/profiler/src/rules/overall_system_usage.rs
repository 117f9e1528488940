//! OverallSystemUsage: says what was used, and never finds an issue.

use allotment_resources::text::{format_millis, format_size};

use super::{Context, LONG_PATIENCE, Outcome, Rule, Spec};
use crate::history::Resource;
use crate::reading::Reading;

pub const SPEC: Spec = Spec {
    name: "OverallSystemUsage",
    parameters: &[LONG_PATIENCE],
    start: |values| Box::new(OverallSystemUsage { patience: values.whole(LONG_PATIENCE) }),
};

#[derive(Debug)]
struct OverallSystemUsage {
    patience: u64,
}

impl Rule for OverallSystemUsage {
    fn observe(&mut self, _: &Reading, _: Context) -> bool {
        false
    }

    fn judge(&self, context: Context) -> Outcome {
        let resources = [
            (Resource::Cpu, "CPUs", format_millis as fn(u64) -> String),
            (Resource::Memory, "Memory", format_size),
            (Resource::Gpu, "GPUs", format_millis),
            (Resource::GpuMemory, "GPU memory", format_size),
        ];
        let have = resources.iter().map(|entry| context.history.measured(entry.0)).max().unwrap_or(0);
        if have < self.patience {
            return context.shortfall("CPU, memory or GPU use", have, self.patience);
        }
        let sentences = resources.into_iter().filter_map(|(resource, name, show)| {
            let used = context.history.summary(resource, context.grant)?;
            let of = if used.granted > 0 { format!(", of {}", show(used.granted)) } else { String::new() };
            Some(format!("{name}: mean {}, peak {}{of}.", show(used.mean), show(used.peak)))
        });
        Outcome::Fine(sentences.collect::<Vec<_>>().join(" "))
    }
}
