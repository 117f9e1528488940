//! The calls about usage: samples in, and verdicts out.

use allotment_proto::pb::{self, launcher_service_client::LauncherServiceClient as Stub};

use crate::{
    Client, Error,
    message::{call, message},
};

/// The most that the API takes in one call.
const SAMPLES_PER_CALL: usize = 1000;

impl Client {
    /// Tells what an allocation uses on `node`, for work that the node's agent cannot see. `node` may be
    /// empty if the allocation has only one. Samples whose call had to be repeated may count twice.
    pub async fn push_samples(&self, id: &str, node: &str, samples: &[pb::Sample]) -> Result<(), Error> {
        for some in samples.chunks(SAMPLES_PER_CALL) {
            let (id, node, samples) = (id.to_owned(), node.to_owned(), some.to_vec());
            call!(self, push_samples, PushSamplesRequest { id, node, samples }).await?;
        }
        Ok(())
    }

    /// The verdicts and the usage of an allocation that has rules. After [`release`](Self::release)
    /// they are final.
    pub async fn report(&self, id: &str) -> Result<pb::GetReportResponse, Error> {
        self.get_report(id, false).await
    }

    /// The same, with the report as JSON and as a page.
    pub async fn report_with_files(&self, id: &str) -> Result<pb::GetReportResponse, Error> {
        self.get_report(id, true).await
    }

    async fn get_report(&self, id: &str, with_files: bool) -> Result<pb::GetReportResponse, Error> {
        call!(self, get_report, GetReportRequest { id: id.to_owned(), with_files }).await
    }
}
