//! Runs the steps of a case, each with a deadline, and gathers the times of the renewals beside them.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::renewals::Renewals;

/// Has 300 renewals, for a p99.
pub const PHASE: Duration = Duration::from_secs(3);
pub const DEADLINE: Duration = Duration::from_secs(10);

/// The step that passed its deadline.
#[derive(Debug)]
pub struct Stalled(pub &'static str);

impl std::fmt::Display for Stalled {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} took over {} s", self.0, DEADLINE.as_secs())
    }
}

impl std::error::Error for Stalled {}

pub struct Steps {
    renewals: Renewals,
    /// Of the renewals that were due during the timed steps.
    pub times: Vec<Duration>,
}

impl Steps {
    pub fn new(renewals: Renewals) -> Self {
        Self { renewals, times: Vec::new() }
    }

    /// Fails with [`Stalled`] unless both `work` and the renewals that were due meanwhile end in time.
    pub async fn timed<T>(&mut self, name: &'static str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let (start, mut end) = (Instant::now(), None);
        let step = async {
            let value = work.await?;
            self.renewals.catch_up(*end.insert(Instant::now())).await?;
            Ok(value)
        };
        let result = tokio::time::timeout(DEADLINE, step).await;
        self.times.extend(self.renewals.times(start..end.unwrap_or_else(Instant::now)));
        result.map_err(|_| Stalled(name))?
    }

    /// For load that is no part of the case. Its renewals count only if it stalls.
    pub async fn untimed<T>(
        &mut self,
        name: &'static str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let before = self.times.len();
        let value = self.timed(name, work).await?;
        self.times.truncate(before);
        Ok(value)
    }
}
