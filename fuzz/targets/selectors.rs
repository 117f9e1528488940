//! Label selectors.
#![no_main]

use allotment_resources::{NodeCapacity, Selector};

libfuzzer_sys::fuzz_target!(|text: &str| {
    _ = text
        .parse::<Selector>()
        .map(|selector| selector.matches(&NodeCapacity::default()))
        .map_err(|error| error.to_string());
});
