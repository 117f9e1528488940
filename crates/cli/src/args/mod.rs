//! Flags that several commands share, and the requests, quotas and credentials that they stand for.

pub mod connect;
pub mod flags;
pub mod habits;
pub mod job;
pub mod quota;
pub mod request_args;
pub mod rights;
pub mod stored;
pub mod words;
