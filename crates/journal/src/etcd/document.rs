//! A text that the brokers of a ledger share, and that is no part of the ledger.

use super::store::{Condition, Operation, Transaction};
use super::{REQUEST_BYTES, Space};
use crate::Error;

pub struct Document {
    space: Space,
    key: String,
}

/// The default stands for no document.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Version {
    changed_at: i64,
    pub text: Option<String>,
}

impl Document {
    pub const MAX_BYTES: usize = REQUEST_BYTES;

    pub fn new(space: Space, name: &str) -> Self {
        Self { key: space.key(&format!("document/{name}")), space }
    }

    /// `None` if it is still as `known`.
    pub fn newer_than(&self, known: &Version) -> Result<Option<Version>, Error> {
        self.unless_changed(known, Vec::new()).map(Result::err)
    }

    /// Writes `text` if the document is still as `known`. It gives what is there afterwards.
    pub fn replace(&self, known: &Version, text: &str) -> Result<Version, Error> {
        let written = self.unless_changed(known, vec![Operation::put(self.key.clone(), text.into())])?;
        Ok(written
            .map_or_else(|found| found, |changed_at| Version { changed_at, text: Some(text.to_owned()) }))
    }

    pub fn unusable(&self, problem: impl std::fmt::Display) -> Error {
        self.space.unusable(format_args!("cannot use the document {:?}: {problem}", self.key))
    }

    fn unless_changed(&self, known: &Version, then: Vec<Operation>) -> Result<Result<i64, Version>, Error> {
        let conditions = vec![Condition::ChangedAt(self.key.clone(), known.changed_at)];
        let outcome = self.space.transact(&Transaction {
            conditions,
            then,
            otherwise: vec![Operation::get(self.key.clone())],
        })?;
        let found = outcome.all(0).first().map(|entry| Version {
            changed_at: entry.changed_at,
            text: Some(String::from_utf8_lossy(&entry.value).into()),
        });
        Ok(if outcome.succeeded { Ok(outcome.revision) } else { Err(found.unwrap_or_default()) })
    }
}
