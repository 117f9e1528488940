//! Writes one family of metrics at a time. The library escapes the labels' values.

use std::fmt;

use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

pub(crate) struct Page<'a>(pub DescriptorEncoder<'a>);

impl Page<'_> {
    /// A counter's name gets `_total`.
    pub fn metric(&mut self, name: &str, help: &str, metric: &impl EncodeMetric) -> fmt::Result {
        metric.encode(self.0.encode_descriptor(name, help, None, metric.metric_type())?)
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: impl Into<f64>) -> fmt::Result {
        self.metric(name, help, &ConstGauge::new(value.into()))
    }

    pub fn counter(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.metric(name, help, &ConstCounter::new(value))
    }

    /// Each row has a value for each of `labels`.
    pub fn gauges<'v, const N: usize>(
        &mut self,
        name: &str,
        labels: [&str; N],
        help: &str,
        rows: impl IntoIterator<Item = ([&'v str; N], f64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        rows.into_iter().try_for_each(|(values, value)| {
            let labels: [_; N] = std::array::from_fn(|at| (labels[at], values[at]));
            family.encode_family(&labels)?.encode_gauge(&value)
        })
    }

    pub fn counters(
        &mut self,
        name: &str,
        label: &str,
        help: &str,
        rows: impl IntoIterator<Item = (impl AsRef<str>, u64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        rows.into_iter().try_for_each(|(value, count)| {
            ConstCounter::new(count).encode(family.encode_family(&[(label, value.as_ref())])?)
        })
    }
}
