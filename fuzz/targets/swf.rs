//! Logs in the Standard Workload Format. One that is accepted can be replayed.
#![no_main]

use allotment_ledger::QueuePolicy;
use allotment_sim::swf::{Log, Reading, replay};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(log) = Log::read(bytes, "log".as_ref(), Reading::default()).map_err(|error| error.to_string()) {
        assert_eq!(replay(&log, QueuePolicy::default(), || ()).all.jobs, log.jobs());
    }
});
