//! Ids of tasks, arrays and the patterns of output files, and the broker's checks of a submission and a booking.
#![no_main]

#[path = "../../crates/cli/src/args/job/tasks.rs"]
mod tasks;

use allotment_api::{check, pb};
use allotment_supervisor::jobs::output_path;
use prost::Message;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = pb::SubmitRequest::decode(bytes).map(check::submission);
    _ = pb::BookRequest::decode(bytes).map(|call| check::booking(&call));

    let Ok(text) = str::from_utf8(bytes) else { return };
    if let Ok(target) = text.parse::<tasks::Target>() {
        assert_eq!(target.to_string().parse(), Ok(target));
        assert_eq!(tasks::job_id(text).is_ok(), target.index.is_none());
    }
    if let Ok(tasks::Array { ranges: array, .. }) = tasks::array(text) {
        let work = Some(pb::Work { command: vec!["true".to_owned()], ..Default::default() });
        _ = check::submission(pb::SubmitRequest { array, work, ..Default::default() });
    }
    let path = |pattern: &str| output_path(pattern, &pb::Assignment::default(), "node");
    path(text);
    assert_eq!(path(&text.replace('%', "%%")), text);
});
