//! The ways in which the trust changes: an operator's call, a reload, and another broker.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use allotment_access::{Credentials, CredentialsFile, FileError};
use allotment_api::Failure;
use allotment_api::pb::ErrorReason;
use allotment_journal::Error;
use tonic::Code;

use super::shared::Shared;
use super::{AccessError, Gate, Trust, not_configured};

/// How late a broker learns of credentials that another has changed.
const REFRESH_EVERY: Duration = Duration::from_millis(250);

impl Gate {
    /// Every open stream then checks its credential again.
    fn put_in_force(&self, trust: Trust) {
        self.trust.store(Arc::new(trust));
        self.changed.send_replace(());
    }

    /// Takes up the credentials in etcd. It blocks.
    pub fn refresh(&self) -> Result<(), Error> {
        self.changing.lock().as_mut().map_or(Ok(()), |shared| self.take_up(shared))
    }

    fn take_up(&self, shared: &mut Shared) -> Result<(), Error> {
        let trust = self.trust();
        if trust.authenticates()
            && let Some(credentials) = shared.fetch(trust.credentials_path(), || trust.credentials_file())?
        {
            self.put_in_force(trust.with_credentials(credentials));
        }
        Ok(())
    }

    pub async fn keep_refreshing(self: &Arc<Self>) -> Infallible {
        if !self.is_shared {
            return std::future::pending().await;
        }
        loop {
            tokio::time::sleep(REFRESH_EVERY).await;
            let gate = self.clone();
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || gate.refresh()).await {
                tracing::debug!(%error, "cannot read the credentials in etcd");
            }
        }
    }

    /// Puts in force what `load` reads. A file that an operator has edited goes to every broker. It blocks.
    pub fn reload(&self, load: impl FnOnce() -> Result<Trust, AccessError>) -> Result<(), AccessError> {
        let (mut turn, mut trust) = (self.changing.lock(), load()?);
        // One that has not asked for credentials so far takes etcd's, as at a start.
        if let Some(shared) = turn.as_mut().filter(|_| trust.authenticates() && self.trust().authenticates())
        {
            let mut share = || {
                let file = trust.credentials_file()?;
                if shared.is_edited(&file) {
                    file.credentials().and(Shared::check_size(&file)).and(shared.check_was_current(&file))?;
                    shared.publish(&file)?;
                }
                shared.file(trust.credentials_path())?.credentials()
            };
            let credentials = share().map_err(|cause| AccessError::File { key: "credentials", cause })?;
            trust = trust.with_credentials(credentials);
        }
        self.put_in_force(trust);
        Ok(())
    }

    /// Edits the credentials as they are stored, and puts the result in force once that is saved.
    pub async fn edit<T: Send + 'static>(
        self: &Arc<Self>,
        edit: impl FnOnce(&mut CredentialsFile, &Credentials) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let (gate, unavailable) =
            (self.clone(), |why| Failure::new(Code::Unavailable, ErrorReason::Unspecified, why));
        // It goes on if the caller gives up, so that what is stored is also in force.
        let editing = tokio::task::spawn_blocking(move || {
            let mut turn = gate.changing.lock();
            turn.iter_mut()
                .try_for_each(|shared| gate.take_up(shared))
                .map_err(|error| unavailable(error.to_string()))?;
            let trust = gate.trust();
            let unusable =
                |error: FileError| not_configured(format!("the broker's credentials are unchanged: {error}"));
            let file = turn
                .as_ref()
                .map_or_else(|| trust.credentials_file(), |it| it.file(trust.credentials_path()));
            let mut file = file.map_err(unusable)?;
            let before = file.credentials().map_err(unusable)?;
            let result = edit(&mut file, &before)?;
            let over = |problem| Failure::new(Code::ResourceExhausted, ErrorReason::LimitReached, problem);
            let credentials = file.credentials().map_err(|error| over(error.problem))?;
            match turn.as_mut() {
                Some(shared) => {
                    Shared::check_size(&file).map_err(|error| over(error.to_string()))?;
                    shared.publish(&file).map_err(|error| unavailable(error.to_string()))?;
                }
                None => file.save().map_err(unusable)?,
            }
            gate.put_in_force(trust.with_credentials(credentials));
            Ok(result)
        });
        editing.await.map_err(|_| unavailable("the broker is stopping".into()))?
    }
}
