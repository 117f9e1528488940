//! What commands print: for people, as tables and as JSON.

pub mod booking;
pub mod grant;
pub mod hint;
pub mod human;
pub mod job;
pub mod json;
pub mod output;
pub mod table;
pub mod verdicts;
pub mod waiting;
