//! "Would this fit?": a dry run, with amounts as the command line spells them.

use std::fmt::Display;

use allotment_api::json::Json;
use allotment_api::pb::request_resources_response::Result as Decision;
use allotment_api::raw_messages::{Encoded, launcher_service_server::LauncherService};
use allotment_api::{Invalid, pb};
use allotment_resources::text::{parse_cpus, parse_duration, parse_gpus, parse_size};
use prost::Message;
use serde::Deserialize;
use serde_json::json;
use tonic::Status;

use super::{Answer, Broker, Who, call, json};

/// Each is named after a flag of `allot request`, and is not set if it is empty.
#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Form {
    cpus: String,
    memory: String,
    gpus: String,
    gpu_model: String,
    select: String,
    /// The amounts are then those of each process.
    processes: String,
    tenant: String,
    walltime: String,
    priority: String,
}

impl Form {
    fn request(&self) -> Result<pb::ResourceRequest, Invalid> {
        let (least, most) = match self.cpus.trim().split_once('-') {
            Some((least, most)) if !least.is_empty() && !most.is_empty() => (least, most),
            _ => (self.cpus.as_str(), ""),
        };
        let count = |text: &str| text.parse().map_err(|_| "expected a whole number");
        let processes = amount("processes", &self.processes, count)?
            .map(|count| pb::Processes { count: Some(pb::processes::Count::PerSubmission(count)) });
        let walltime =
            |text: &str| parse_duration(text).map(|it| it.as_millis().try_into().unwrap_or(u64::MAX));
        let priority = match self.priority.trim() {
            "" => 0,
            text => {
                text.parse().map_err(|_| Invalid::new("priority", "is invalid: expected a whole number"))?
            }
        };
        Ok(pb::ResourceRequest {
            tenant: self.tenant.trim().to_owned(),
            walltime_ms: amount("walltime", &self.walltime, walltime)?,
            priority,
            cpu_millis: amount("cpus", least, parse_cpus)?,
            max_cpu_millis: amount("cpus", most, parse_cpus)?,
            memory_bytes: amount("memory", &self.memory, parse_size)?.unwrap_or(0),
            gpu: self.gpu()?,
            selector: self.select.trim().to_owned(),
            job: processes.map(|count| pb::Resources { processes: Some(count), ..Default::default() }),
            ..Default::default()
        })
    }

    fn gpu(&self) -> Result<Option<pb::GpuRequest>, Invalid> {
        let millis: i32 = amount("gpus", &self.gpus, parse_gpus)?.unwrap_or(0);
        let models = self.gpu_model.split(',').map(str::trim).filter(|model| !model.is_empty());
        let models: Vec<_> = models.map(str::to_owned).collect();
        match (millis / 1000, millis % 1000) {
            (0, 0) if models.is_empty() => Ok(None),
            (0, 0) => Err(Invalid::new("gpu_model", "needs an amount of GPU; add one, such as 1")),
            (1.., 1..) => {
                Err(Invalid::new("gpus", "must be whole, or less than 1: a fraction sits on one card"))
            }
            (count, millis) => Ok(Some(pb::GpuRequest { count, millis, models, ..Default::default() })),
        }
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
    let amount =
        parse(text.trim()).map_err(|cause| Invalid::new(field, format_args!("is invalid: {cause}")))?;
    amount.try_into().map(Some).map_err(|_| Invalid::new(field, "is too large"))
}

pub(super) async fn ask(services: Broker, caller: Who, form: axum::Json<Form>) -> Answer {
    let request = pb::RequestResourcesRequest { request: Some(form.request()?), dry_run: true, wait: None };
    let response = services.request_resources(call(caller, Encoded(request.encode_to_vec().into()))).await?;
    match pb::RequestResourcesResponse::decode(response.into_inner().0).ok().and_then(|it| it.result) {
        Some(Decision::Allocation(allocation)) => json(json!({ "allocation": Json(&allocation) })),
        Some(Decision::Rejection(rejection)) => json(json!({ "rejection": Json(&rejection) })),
        _ => Err(Status::internal("the decision cannot be read").into()),
    }
}
