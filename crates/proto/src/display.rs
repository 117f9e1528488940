//! Amounts and shapes in words, as the command line, the metrics and the autoscaler's log give them.

use std::fmt::{self, Display};

use allotment_resources::Amount;
use allotment_resources::text::{clip, format_millis, format_size};

use crate::{HasAmounts, pb};

/// A selector may list thousands of nodes.
const SELECTOR_BYTES: usize = 200;

fn join(parts: impl IntoIterator<Item = Option<String>>) -> String {
    Vec::from_iter(parts.into_iter().flatten().filter(|part| !part.is_empty())).join(", ")
}

fn plural(count: String, noun: &str) -> String {
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// `2 CPUs, 4 GiB memory, fpga=1`, without the amounts that are zero.
impl Display for pb::Amounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = self.amounts();
        let mut parts = Vec::from(Amount::ALL.map(|amount| {
            (units[amount] > 0).then(|| amount.format(units[amount])).map(|text| match amount {
                Amount::Cpu => plural(text, "CPU"),
                Amount::Bandwidth => text,
                _ => format!("{text} {}", amount.name()),
            })
        }));
        parts.insert(
            2,
            (self.gpu_millis != 0).then(|| plural(format_millis(self.gpu_millis.unsigned_abs()), "GPU")),
        );
        parts.extend(
            self.resources.iter().map(|(name, &count)| (count != 0).then(|| format!("{name}={count}"))),
        );
        f.write_str(&join(parts))
    }
}

/// `4 processes, each 2 CPUs, 1 GPU (A100 or H100, zone=a, 2 on each node)`.
impl Display for pb::Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let within = (!self.within.is_empty()).then(|| format!("within one {}", self.within));
        if !self.parts.is_empty() {
            let parts = Vec::from_iter(self.parts.iter().map(Self::to_string)).join(" and ");
            return f.write_str(&join([Some(parts), within]));
        }
        if self.processes > 1 {
            write!(f, "{} processes, each ", self.processes)?;
        }
        let shares = (self.gpu_shares > 0).then(|| plural(self.gpu_shares.to_string(), "GPU share"));
        f.write_str(&join([self.amounts.as_ref().map(ToString::to_string), shares]))?;
        let details = join([
            self.max_cpu_millis.map(|most| format!("up to {} CPUs", format_millis(most.unsigned_abs()))),
            Some(self.gpu_models.join(" or ")),
            (self.gpu_memory_bytes > 0)
                .then(|| format!("{} GPU memory", format_size(self.gpu_memory_bytes.unsigned_abs()))),
            (!self.image.is_empty()).then(|| format!("image {}", self.image)),
            (self.min_performance > 0.0).then(|| format!("performance {}", self.min_performance)),
            Some(clip(&self.selector, SELECTOR_BYTES)),
            self.exclusive.then(|| "exclusive".to_owned()),
            self.spread.then(|| "spread".to_owned()),
            (self.processes_per_node > 0).then(|| format!("{} on each node", self.processes_per_node)),
            within,
        ]);
        if details.is_empty() { Ok(()) } else { write!(f, " ({details})") }
    }
}
