//! An allocation's report: stored once its verdicts are final, and shown at any time.

use allotment_api::{Failure, IntoProto, int, pb};
use allotment_ledger::{AllocationId, Ledger};
use allotment_profiler::UsageSummary;
use tonic::Status;

use super::Profiling;
use super::session::{Session, new_profile, subject};
use crate::access::Caller;
use crate::status::unavailable;
use allotment_engine::Unavailable;

impl Profiling {
    /// Not if nobody asked for a report and there is nothing to tell, as with most grants of a busy pipeline.
    pub(super) fn has_files(&self, session: &Session) -> bool {
        let (state, defaults) = (session.state(), &self.settings().default_rules);
        state.sampled || state.allocation.details.rules.iter().any(|it| !defaults.contains(&it.configuration))
    }

    /// Call it once the verdicts are final and durable.
    pub(super) async fn store(&self, session: &Session) {
        let store = || async {
            let inherited = session.state().inherited;
            if !self.has_files(session) || (inherited && self.reports.load(session.id).await.is_some()) {
                return;
            }
            let (report, allocation) = {
                let mut state = session.state();
                (state.report(), state.allocation.clone())
            };
            self.reports.store(&allocation, report).await;
        };
        session.stored.get_or_init(store).await;
    }

    pub async fn report(
        &self,
        caller: &Caller,
        id: AllocationId,
        with_files: bool,
    ) -> Result<pb::GetReportResponse, Status> {
        let session = self.sessions.get(id);
        if let Some(session) = &session {
            session.state().settle();
        }
        let look = |ledger: &mut Ledger| {
            // So that the answer covers every sample, and the ending, that were acknowledged before the call.
            if let Some(session) = &session {
                session.state().record(ledger);
            }
            ledger.profiled(id).map(|(allocation, ended)| (allocation.clone(), ended))
        };
        let (allocation, ended) =
            self.engine.call(look).await.map_err(unavailable)?.map_err(Failure::from)?;
        caller.may_read(&allocation)?;
        let known = match session.as_ref().map(|session| session.state().report()) {
            Some(report) if report.samples > 0 => Some(report),
            unsampled => self.reports.load(id).await.or(unsampled),
        };
        let mut deliveries = self.reports.deliveries(&allocation).await;
        // With neither a session nor files, nothing is on its way.
        deliveries.retain(|delivery| known.is_some() || delivery.state() != pb::DeliveryState::Pending);
        let mut report = known.unwrap_or_else(|| {
            new_profile(&allocation, self.settings().sample_period)
                .report(subject(&allocation, None), Vec::new())
        });
        report.rules = allocation.details.rules.iter().map(|rule| rule.verdict.clone()).collect();
        let mut response = pb::GetReportResponse {
            allocation: Some(allocation.as_ref().into_proto()),
            ended,
            samples: int(report.samples),
            usage: report.usage.iter().map(summary).collect(),
            deliveries,
            ..Default::default()
        };
        if with_files {
            (response.json, response.html) =
                tokio::task::spawn_blocking(move || (report.json(), report.html()))
                    .await
                    .map_err(|_| unavailable(Unavailable::Stopping))?;
        }
        Ok(response)
    }
}

fn summary(usage: &UsageSummary) -> pb::UsageSummary {
    pb::UsageSummary {
        name: usage.name.clone(),
        granted: int(usage.granted),
        mean: int(usage.mean),
        p95: int(usage.p95),
        peak: int(usage.peak),
    }
}
