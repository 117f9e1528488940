//! Sizes, CPUs, GPUs, bandwidth, durations and times. What is accepted and then written reads back the same.
#![no_main]

use allotment_resources::limits::MAX_DURATION;
use allotment_resources::text::*;
use jiff::{Timestamp, tz::TimeZone};

libfuzzer_sys::fuzz_target!(|text: &str| {
    for parse in [parse_size, parse_cpus, parse_gpus, parse_bandwidth] {
        _ = parse(text).map_err(|error| error.to_string());
    }
    if let Ok(millis) = parse_cpus(text) {
        assert_eq!(parse_cpus(&format_millis(millis)), Ok(millis));
    }
    // These two round.
    _ = (parse_size(text).map(format_size), parse_bandwidth(text).map(format_bandwidth));
    if let Ok(duration) = parse_duration(text).map_err(|error| error.to_string())
        && duration <= MAX_DURATION
    {
        let again = parse_duration(&format_duration(duration));
        assert_eq!(again.map(|it| it.as_millis()), Ok(duration.as_millis()));
    }
    let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
    let time = |text: &str| parse_time(text, Timestamp::UNIX_EPOCH, &zone).map_err(|error| error.to_string());
    // An offset can take a time out of the years of four digits, which alone are read.
    if let Ok(Some(unix_ms @ 0..)) = time(text).map(|it| it.map(Timestamp::as_millisecond)) {
        assert_eq!(time(&format_time(unix_ms)), Ok(Timestamp::from_millisecond(unix_ms).ok()));
    }
});
