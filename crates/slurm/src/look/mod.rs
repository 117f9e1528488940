//! The commands that only look.

pub mod accounts;
pub mod fields;
pub mod nodes;
pub mod rows;
pub mod sacct;
pub mod sinfo;
pub mod squeue;

use std::time::Duration;

use nix::unistd::{Uid, User, getuid};

use crate::text::options::Options;

/// A user may be named by number.
fn user_name(text: &str) -> String {
    let user = text.parse().ok().and_then(|uid| User::from_uid(Uid::from_raw(uid)).ok()?);
    user.map_or_else(|| text.to_owned(), |user| user.name)
}

pub fn login() -> String {
    user_name(&getuid().to_string())
}

/// Those of `--user` and `--me`.
pub fn users(options: &Options) -> Vec<String> {
    options.list("user").into_iter().map(user_name).chain(options.has("me").then(login)).collect()
}

/// Prints a listing once, or every `--iterate` seconds after the date.
async fn repeat(
    options: &Options,
    mut list: impl AsyncFnMut() -> anyhow::Result<String>,
) -> anyhow::Result<()> {
    let every = options.count("iterate")?;
    loop {
        let is_dated = (every.is_some() || options.has("long")) && !options.has("noheader");
        let date = if is_dated {
            jiff::ZonedDateTime::now().strftime("%a %b %d %H:%M:%S %Y\n").to_string()
        } else {
            String::new()
        };
        crate::print(&(date + &list().await?))?;
        let Some(seconds) = every else { return Ok(()) };
        crate::print("\n")?;
        tokio::time::sleep(Duration::from_secs(seconds.into())).await;
    }
}
