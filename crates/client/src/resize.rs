//! Releasing a part of an allocation, or growing it.

use std::time::Duration;

use allotment_proto::pb::{self, launcher_service_client::LauncherServiceClient as Stub, resize_response};

use crate::{
    Answer, Client, Error, Grant, Request,
    message::{amount_setters, call, message, millis, setters, signed, small},
};

/// What an allocation is to become. What is left out stays as it is.
///
/// ```
/// use allotment_client::{PlacementChange, Resize};
///
/// let resize = Resize::new()
///     .placement(PlacementChange::on("a").processes(2))
///     .placement(PlacementChange::on("b").release());
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct Resize(pb::ResizeRequest);

impl Resize {
    /// Names no change yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a change to one of the allocation's placements.
    pub fn placement(mut self, placement: PlacementChange) -> Self {
        self.0.placements.push(placement.0);
        self
    }

    /// The count to hold of a pool afterwards.
    pub fn pool(mut self, name: impl Into<String>, count: u64) -> Self {
        self.0.pools.insert(name.into(), signed(count));
        self
    }

    /// A longer walltime, counted from the grant. It is rejected past the tenant's longest, or if it would
    /// delay a waiting request.
    pub fn walltime(mut self, walltime: Duration) -> Self {
        self.0.walltime_ms = Some(millis(walltime));
        self
    }

    /// More placements, like a [`part`](Request::part). It does not go with [`placement`](Self::placement).
    #[allow(clippy::should_implement_trait, reason = "the API and the flag have this name")]
    pub fn add(mut self, part: Request) -> Self {
        self.0.add = Some(part.0);
        self
    }
}

/// The amounts to hold afterwards on one node, in total.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct PlacementChange(pb::PlacementChange);

impl PlacementChange {
    /// The placement of an allocation that has only one.
    pub fn only() -> Self {
        Self(pb::PlacementChange::default())
    }

    /// The placement on this node.
    pub fn on(node: impl Into<String>) -> Self {
        Self(message!(PlacementChange { node: node.into() }))
    }

    setters! {
        /// Which part's, from 0, if several parts have a placement on the node.
        pub fn part(part: u32) => part through small;
        /// Scales each amount that is left out, so that every process keeps its share.
        pub fn processes(count: u32) => processes through small;
        /// Thousandths of a core.
        pub fn cpu_millis(millis: u64) => cpu_millis through signed;
        /// Thousandths of a GPU: a multiple of 1000, or less than 1000 of one shared card.
        pub fn gpu_millis(millis: u64) => gpu_millis through signed;
    }

    /// Releases all of it. It goes with no amount.
    pub fn release(mut self) -> Self {
        self.0.release = true;
        self
    }

    /// Whole cores.
    pub fn cpus(self, cores: u32) -> Self {
        self.cpu_millis(u64::from(cores) * 1000)
    }

    amount_setters!();

    /// Whole cards. The first ones that it holds stay, and new ones are of their models.
    pub fn gpus(self, count: u32) -> Self {
        self.gpu_millis(u64::from(count) * 1000)
    }

    /// Releases this card. It does not go with an amount of GPU.
    pub fn release_gpu(mut self, id: impl Into<String>) -> Self {
        self.0.release_gpus.push(id.into());
        self
    }

    /// The count of one of the node's named resources.
    pub fn resource(mut self, name: impl Into<String>, count: u64) -> Self {
        self.0.resources.insert(name.into(), signed(count));
        self
    }
}

impl Client {
    /// Makes all of a change or none of it, at most once however often it is sent.
    ///
    /// `revision` is the allocation's, as you last saw it. If another resize came between, this fails
    /// with [`Error::StaleRevision`]. Growth that does not fit is rejected.
    pub async fn resize(&self, id: &str, revision: u64, resize: &Resize) -> Result<Answer, Error> {
        let response =
            call!(self, resize, ResizeRequest { id: id.to_owned(), revision, ..resize.0.clone() }).await?;
        match response.result {
            Some(resize_response::Result::Allocation(allocation)) => {
                Ok(Answer::Granted(Grant { allocation, repeated: response.repeated, renewal: None }))
            }
            Some(resize_response::Result::Rejection(rejection)) => Ok(Answer::Rejected(rejection)),
            _ => Err(Error::lacks("allocation or rejection")),
        }
    }
}
