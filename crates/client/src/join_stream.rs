//! The stream by which the broker knows that a command runs in an allocation that it did not ask for.

use std::time::Duration;

use allotment_proto::pb::{self, launcher_service_client::LauncherServiceClient as Stub};
use tokio::{task::AbortHandle, time::sleep};
use tonic::Streaming;

use crate::{Client, Error, message::message, retry::reopen_pause};

/// Keeps the stream open, also across a restart of the broker, until it is dropped.
#[doc(hidden)]
#[derive(Debug)]
pub struct JoinStream(AbortHandle);

impl Drop for JoinStream {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Client {
    /// Says that work runs in this allocation, so that a release revokes it and waits.
    #[doc(hidden)]
    pub async fn attend(&self, id: &str) -> Result<JoinStream, Error> {
        let mut stream = self.open_attend_stream(id, self.timeout()).await?;
        let (client, id) = (self.clone(), id.to_owned());
        let keep_open = async move {
            loop {
                while let Ok(Some(_)) = stream.message().await {}
                sleep(reopen_pause()).await;
                let Ok(reopened) = client.open_attend_stream(&id, Duration::MAX).await else { return };
                stream = reopened;
            }
        };
        Ok(JoinStream(tokio::spawn(keep_open).abort_handle()))
    }

    pub(crate) async fn open_attend_stream(
        &self,
        id: &str,
        total: Duration,
    ) -> Result<Streaming<pb::AttendResponse>, Error> {
        let open = |channel| {
            let call = message!(AttendRequest { id: id.to_owned() });
            async move { Ok(Stub::new(channel).attend(call).await?.into_inner()) }
        };
        self.retry(total, open).await
    }
}
