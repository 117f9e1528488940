//! The calls that a launcher makes: ask, renew and release.

use std::time::{Duration, Instant};

use allotment_proto::pb::{
    self, launcher_service_client::LauncherServiceClient as Stub, request_resources_response,
};

use crate::{
    Client, Error, Rejected, Request, Stop,
    error::required,
    message::{call, message, millis},
};

/// The most ids that the API takes in one renewal.
const RENEWALS_PER_CALL: usize = 10_000;

/// What a broker says to a request.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
#[must_use = "a grant holds its resources until it is released"]
#[allow(clippy::large_enum_variant, reason = "the larger variant is the usual one")]
pub enum Answer<G = Grant> {
    /// The resources are yours.
    Granted(G),
    /// Nothing was taken. Its kind says whether asking again can help.
    Rejected(pb::Rejection),
}

impl<G> Answer<G> {
    /// The grant, or the rejection as an error for `?`.
    pub fn into_result(self) -> Result<G, Rejected> {
        match self {
            Self::Granted(grant) => Ok(grant),
            Self::Rejected(rejection) => Err(rejection.into()),
        }
    }
}

/// A granted request, or a resize that was made.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Grant {
    /// What was granted, and where.
    pub allocation: pb::Allocation,
    /// The broker knew the key that you gave, or this very resize, so this is its earlier answer.
    pub repeated: bool,
    /// How the lease of a request's earlier grant was renewed, with what is left of its walltime.
    pub renewal: Option<pb::Renewal>,
}

impl Grant {
    /// Set for an earlier grant that is revoked or out of walltime. Start no work on it.
    pub fn must_stop(&self) -> Option<Stop> {
        Stop::of(self.renewal.as_ref()?)
    }
}

impl Client {
    /// Asks for resources. However often it is sent, it takes them at most once.
    ///
    /// One that [waits](Request::wait) outlasts any outage of the broker, and is cancelled if this future is
    /// dropped: see [`Ticket`](crate::Ticket).
    pub async fn request(&self, request: &Request) -> Result<Answer, Error> {
        if request.waits().is_some() {
            return self.submit(request)?.answer().await;
        }
        Ok(self.ask(request.clone(), false).await?.1)
    }

    /// Gives the answer that [`request`](Self::request) would get at once, and takes nothing. A new
    /// allocation has no id.
    pub async fn dry_run(&self, request: &Request) -> Result<Answer, Error> {
        Ok(self.ask(request.clone(), true).await?.1)
    }

    /// Never waits. It also gives the time at which the attempt that was answered was sent.
    pub(crate) async fn ask(&self, request: Request, dry_run: bool) -> Result<(Instant, Answer), Error> {
        let is_keyed = !request.as_pb().key.is_empty();
        let (sent, response) = self.send_request(request.into_call(dry_run), self.timeout()).await?;
        let answer = read(response, is_keyed)?.map_err(|waiting| {
            Error::KeyConflict(format!("the key is that of the waiting request {}", waiting.id).into())
        })?;
        Ok((sent, answer))
    }

    pub(crate) async fn send_request(
        &self,
        call: pb::RequestResourcesRequest,
        total: Duration,
    ) -> Result<(Instant, pb::RequestResourcesResponse), Error> {
        self.retry(total, async |to| Ok((Instant::now(), to.request(&call).await?))).await
    }

    /// Takes a request out of the queue, by the id that it has there, and releases a grant that its client
    /// has not collected. One that is collected stands, and the answer names it. Repeating it changes nothing.
    pub async fn cancel(&self, waiting_id: &str) -> Result<pb::CancelResponse, Error> {
        call!(self, cancel, CancelRequest { id: waiting_id.to_owned() }).await
    }

    /// Releases an allocation. Repeating it changes nothing.
    ///
    /// The work in a [supervised](Request::supervised) one, such as that of `allot run`, is told to stop first,
    /// and the answer is then `stopping`.
    pub async fn release(&self, id: &str) -> Result<pb::ReleaseResponse, Error> {
        self.finish(id, pb::EndReason::Unspecified).await
    }

    /// Releases an allocation at once, and records why its work ended: `Released` if by itself, else
    /// `WalltimeOver`, `LeaseExpired` or `Revoked`. With `Forced`, the work may still run.
    pub async fn finish(&self, id: &str, reason: pb::EndReason) -> Result<pb::ReleaseResponse, Error> {
        let call = message!(ReleaseRequest { id: id.to_owned(), end_reason: reason.into() });
        self.retry(self.timeout(), |to| to.release(&call)).await
    }

    /// Renews a lease, for its own period unless `ttl` gives another. Count the time from before this
    /// call. Any status but `Renewed` means: stop the work.
    pub async fn renew(&self, id: &str, ttl: Option<Duration>) -> Result<pb::Renewal, Error> {
        required(self.renew_all(&[id], ttl).await?.pop(), "renewal")
    }

    /// Renews many leases, each on its own, and gives their renewals in the same order.
    pub async fn renew_all(
        &self,
        ids: &[impl AsRef<str>],
        ttl: Option<Duration>,
    ) -> Result<Vec<pb::Renewal>, Error> {
        Ok(self.renew_timed(ids, ttl).await?.into_iter().map(|(_, renewal)| renewal).collect())
    }

    /// Gives each renewal with the time that it counts from.
    pub(crate) async fn renew_timed(
        &self,
        ids: &[impl AsRef<str>],
        ttl: Option<Duration>,
    ) -> Result<Vec<(Instant, pb::Renewal)>, Error> {
        let mut renewals = Vec::with_capacity(ids.len());
        for chunk in ids.chunks(RENEWALS_PER_CALL) {
            let ids = chunk.iter().map(|id| id.as_ref().to_owned()).collect();
            let message = message!(RenewRequest { ids, ttl_ms: ttl.map(millis) });
            let (sent, response) =
                self.timed(self.timeout(), message, async |to, m| Stub::new(to).renew(m).await).await?;
            renewals.extend(response.renewals.into_iter().map(|renewal| (sent, renewal)));
        }
        Ok(renewals)
    }

    /// A live allocation, and what is left of its walltime.
    pub async fn allocation(&self, id: &str) -> Result<pb::GetAllocationResponse, Error> {
        call!(self, get_allocation, GetAllocationRequest { id: id.to_owned() }).await
    }

    /// The nodes whose agent runs in this boot of a machine, or else the one that has the host's name.
    pub async fn find_nodes(&self, boot_id: &str, host: &str) -> Result<Vec<pb::Node>, Error> {
        let (boot_id, host) = (boot_id.to_owned(), host.to_owned());
        Ok(call!(self, find_nodes, FindNodesRequest { boot_id, host }).await?.nodes)
    }

    /// What lets this Unix user enter the allocation's cgroup on that node.
    #[doc(hidden)]
    pub async fn pass(&self, id: &str, node: &str, uid: u32) -> Result<pb::Pass, Error> {
        let (id, node) = (id.to_owned(), node.to_owned());
        call!(self, get_pass, GetPassRequest { id, node, uid })
            .await?
            .pass
            .ok_or_else(|| Error::lacks("pass"))
    }
}

/// The answer, or else the request's place. Only a key of the caller's own makes a grant an earlier one.
pub(crate) fn read(
    response: pb::RequestResourcesResponse,
    keyed: bool,
) -> Result<Result<Answer, Box<pb::WaitingRequest>>, Error> {
    use request_resources_response::Result::{Allocation, Rejection, Waiting};
    let (repeated, renewal) = (keyed && response.repeated, response.renewal);
    Ok(match response.result {
        Some(Allocation(allocation)) => Ok(Answer::Granted(Grant { allocation, repeated, renewal })),
        Some(Rejection(rejection)) => Ok(Answer::Rejected(rejection)),
        Some(Waiting(waiting)) => Err(waiting.into()),
        _ => return Err(Error::lacks("allocation or rejection")),
    })
}
