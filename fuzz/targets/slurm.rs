//! Batch scripts, and Slurm's spellings. What is accepted and then written reads back the same.
#![no_main]

use allotment_slurm::text::options::{Options, Table};
use allotment_slurm::text::table::{self, Field, Layout};
use allotment_slurm::text::{hostlist, pattern, time, values};
use allotment_slurm::{Plan, directives};
use allotment_supervisor::jobs::output_path;
use jiff::{Timestamp, tz::TimeZone};

const FORMATS: Table =
    Table { operands: "", honoured: &["o,format= O,Format="], advisory: &[], refused: &[], status: 1 };
static FIELDS: [Field<()>; 2] = [Field('i', "JobID|Id", "JOBID", ()), Field(' ', "Name", "NAME", ())];

libfuzzer_sys::fuzz_target!(|text: &str| {
    // A list of nodes that has a slash names a file, which would be read.
    if let Ok(options) = directives(text.as_bytes(), &Options::default())
        && !options.has("nodefile")
        && !["nodelist", "exclude"].iter().any(|name| options.get(name).is_some_and(|it| it.contains('/')))
    {
        _ = Plan::new(&options, "script").map_err(|error| error.to_string());
    }

    if let Some(Some(seconds)) = time::limit(text).filter(|it| *it < Some(u32::MAX.into())) {
        assert_eq!(
            [time::long, time::short].map(|show| time::limit(&show(seconds))),
            [Some(Some(seconds)); 2]
        );
    }
    let now = Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::UTC);
    _ = [true, false].map(|looks_ahead| time::date(text, &now, looks_ahead));
    if let Some(bytes) = values::size(text).and_then(|it| i64::try_from(it).ok()) {
        assert_eq!(values::size(&values::show_size(bytes, 'M', None)), Some(bytes as u64));
    }
    _ = (values::signal(text), values::gres(text), values::gpus(text));
    if let Ok((ranges, most)) = values::array(text) {
        let shown = values::show_array(&ranges, most);
        let (ranges, most) = values::array(&shown).unwrap();
        assert_eq!(values::show_array(&ranges, most), shown);
    }
    // Names in brackets have a limit, which others may pass.
    if let Some(names) = hostlist::expand(text).ok().filter(|names| names.len() < 1000) {
        assert_eq!(hostlist::expand(&hostlist::compress(names.iter().map(|it| &**it))).unwrap(), names);
    }
    let path = output_path(&pattern::for_job(text, true), &Default::default(), "node");
    assert!(!text.contains('\\') || path == text.replace('\\', ""));

    let (mut rows, value) = ([text, "7"], |(): &(), row: &&str| row.to_string());
    for flag in ["-o", "-O"] {
        let (options, _) = FORMATS.read(vec![flag.into(), text.into()], false).unwrap();
        _ = Layout::of(&options, "", &FIELDS, "job").map(|mut layout| layout.render(&rows, true, value));
    }
    _ = table::sort(&mut rows, text, &FIELDS, value);
});
