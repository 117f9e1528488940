//! What grants cost over a walltime.

use std::time::Duration;

use allotment_resources::{Amount, Cost};
use proptest::prelude::*;

use crate::strategies::busy_node;

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn cost_is_gpu_hours_alone_or_else_cpu_hours((_, grants) in busy_node(), minutes in 0..100_000u64) {
        let cpu: u64 = grants.iter().map(|grant| grant.amounts[Amount::Cpu]).sum();
        let gpu: u64 = grants.iter().flat_map(|grant| &grant.gpus).map(|gpu| gpu.millis.0).sum();
        let cost = Cost::of(&grants, Duration::from_secs(60 * minutes));
        // In thousandths times minutes, where the right answer is a whole number.
        let exact = |hours: f64| (hours * 60_000.0).round() as u64;
        let expected = if gpu > 0 { (0, gpu * minutes) } else { (cpu * minutes, 0) };
        prop_assert_eq!((exact(cost.cpu_hours), exact(cost.gpu_hours)), expected);
    }
}
