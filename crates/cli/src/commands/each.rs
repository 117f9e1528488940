//! What `release`, `renew`, `cancel` and the like share: one call for each id, where a failure does not stop the rest.

use std::process::ExitCode;

use allotment_client::Error;
use allotment_resources::text::printable;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use crate::{exit, print::output};

/// Calls in flight share a sync of the journal, so a long list goes quickly.
const IN_FLIGHT: usize = 64;

/// How the call for one id went.
#[derive(Serialize)]
pub struct Report<T> {
    pub id: String,
    /// A word for programs.
    pub status: String,
    /// Why it failed, if it did.
    pub error: Option<String>,
    #[serde(flatten)]
    pub more: T,
    /// For people, if it did not fail.
    #[serde(skip)]
    pub done: String,
}

impl<T> Report<T> {
    /// `outcome` is what people read, of a success or of a failure.
    pub fn new(id: &str, status: &str, outcome: Result<String, String>, more: T) -> Self {
        let (done, error) = (outcome.clone().unwrap_or_default(), outcome.err());
        Self { id: id.to_owned(), status: status.to_owned(), error, more, done }
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Report<U> {
        let Self { id, status, error, more, done } = self;
        Report { id, status, error, more: change(more), done }
    }
}

pub async fn run<T: Serialize + Default>(
    ids: &[String],
    json: bool,
    call: impl AsyncFn(&str) -> Result<Report<T>, Error>,
) -> anyhow::Result<ExitCode> {
    let calls = stream::iter(ids).map(async |id| match call(id).await {
        // The other ids would only wait as long for the same result.
        Err(error @ Error::Unreachable { .. }) => Err(error),
        result => Ok(result),
    });
    let results: Vec<_> = calls.buffered(IN_FLIGHT).try_collect().await?;
    let all_invalid =
        !ids.is_empty() && results.iter().all(|result| matches!(result, Err(Error::Invalid(_))));
    let reports: Vec<_> = ids
        .iter()
        .zip(results)
        .map(|(id, result)| result.unwrap_or_else(|error| failed(id, &error)))
        .collect();

    for report in &reports {
        match &report.error {
            Some(error) => output::note(format_args!("error: {}", printable(error))),
            None if json => {}
            None => output::even_if_closed(output::print_line(printable(&report.done)))?,
        }
    }
    if json {
        output::even_if_closed(output::print_json(&reports))?;
    }
    Ok(if all_invalid {
        ExitCode::from(exit::BAD_INPUT)
    } else if reports.iter().any(|report| report.error.is_some()) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

fn failed<T: Default>(id: &str, error: &Error) -> Report<T> {
    let (status, message) = match error {
        Error::UnknownAllocation(_) | Error::NotWaiting(_) | Error::Abandoned(_) | Error::UnknownJob(_) => {
            ("unknown", error.to_string())
        }
        _ => ("failed", format!("{id}: {error}")),
    };
    Report::new(id, status, Err(message), T::default())
}
