//! A request from amounts as people type them, for forms.

use std::fmt::Display;

use allotment_resources::limits::{MAX_BYTES, MAX_CPU_MILLIS, MAX_DURATION, MAX_TEXT};
use allotment_resources::text::{
    format_duration, format_millis, format_size, parse_cpus, parse_duration, parse_gpus, parse_size,
};

use super::Invalid;
use crate::pb;

pub fn typed_request(form: &pb::ParseRequestRequest) -> Result<pb::ResourceRequest, Invalid> {
    let (least, most) = match form.cpus.trim().split_once('-') {
        Some((least, most)) if !least.is_empty() && !most.is_empty() => (least, most),
        _ => (form.cpus.as_str(), ""),
    };
    let count = |text: &str| text.parse().map_err(|_| "expected a whole number");
    let processes = amount("processes", &form.processes, count)?
        .map(|count| pb::Processes { count: Some(pb::processes::Count::PerSubmission(count)) });
    let walltime = |text: &str| parse_duration(text).map(|it| it.as_millis().try_into().unwrap_or(u64::MAX));
    let priority = match form.priority.trim() {
        "" => 0,
        text => text.parse().map_err(|_| Invalid::new("priority", "is invalid: expected a whole number"))?,
    };
    let request = pb::ResourceRequest {
        tenant: form.tenant.trim().to_owned(),
        walltime_ms: amount("walltime", &form.walltime, walltime)?,
        priority,
        cpu_millis: amount("cpus", least, parse_cpus)?,
        max_cpu_millis: amount("cpus", most, parse_cpus)?,
        memory_bytes: amount("memory", &form.memory, parse_size)?.unwrap_or(0),
        gpu: gpu(form)?,
        selector: form.select.trim().to_owned(),
        job: processes.map(|count| pb::Resources { processes: Some(count), ..Default::default() }),
        ..Default::default()
    };
    super::request(&request).map_err(in_form)?;
    Ok(request)
}

/// The same fault, in the form's names and units.
fn in_form(Invalid { field, problem }: Invalid) -> Invalid {
    let (field, problem) = match field.as_str() {
        "cpu_millis" => ("cpus", format!("must be over 0 and at most {}", format_millis(MAX_CPU_MILLIS))),
        "max_cpu_millis" => {
            ("cpus", "may be a range only for one process, and from the least to the most".into())
        }
        "memory_bytes" => ("memory", format!("must be at most {}", format_size(MAX_BYTES))),
        "walltime_ms" => {
            ("walltime", format!("must be over 0 and at most {}", format_duration(MAX_DURATION)))
        }
        "selector" => ("select", problem),
        "gpu" | "gpu.count" => ("gpus", problem),
        models if models.starts_with("gpu.") => ("gpu_model", problem),
        gang if gang.starts_with("job.") => ("processes", problem),
        same => (same, problem),
    };
    Invalid::new(field, problem)
}

fn gpu(form: &pb::ParseRequestRequest) -> Result<Option<pb::GpuRequest>, Invalid> {
    let millis: i32 = amount("gpus", &form.gpus, parse_gpus)?.unwrap_or(0);
    let models = form.gpu_model.split(',').map(str::trim).filter(|model| !model.is_empty());
    let models: Vec<_> = models.map(str::to_owned).collect();
    match (millis / 1000, millis % 1000) {
        (0, 0) if models.is_empty() => Ok(None),
        (0, 0) => Err(Invalid::new("gpu_model", "needs an amount of GPU; add one, such as 1")),
        (1.., 1..) => Err(Invalid::new("gpus", "must be whole, or less than 1: a fraction sits on one card")),
        (count, millis) => Ok(Some(pb::GpuRequest { count, millis, models, ..Default::default() })),
    }
}

fn amount<T: TryFrom<u64>, E: Display>(
    field: &str,
    text: &str,
    parse: impl Fn(&str) -> Result<u64, E>,
) -> Result<Option<T>, Invalid> {
    if text.trim().is_empty() {
        return Ok(None);
    }
    if text.len() > MAX_TEXT {
        return Err(Invalid::new(field, format_args!("is over {MAX_TEXT} bytes long")));
    }
    let amount =
        parse(text.trim()).map_err(|cause| Invalid::new(field, format_args!("is invalid: {cause}")))?;
    amount.try_into().map(Some).map_err(|_| Invalid::new(field, "is too large"))
}
