//! `--export`: which variables go with the work.

use allotment_client::{Client, Submission};
use anyhow::bail;

use super::context::VARIABLE;
use crate::text::options::Options;

/// With whether that is all of them. A step stays in its job, and so keeps what describes that.
pub fn apply(
    options: &Options,
    client: &Client,
    mut work: Submission,
    is_step: bool,
) -> anyhow::Result<(Submission, bool)> {
    let text = options.get("export").unwrap_or("ALL");
    // A comma between quotes is part of a value.
    let mut quote = None;
    let ends_item = |it: char| {
        quote = if quote == Some(it) { None } else { quote.or(Some(it).filter(|it| "'\"".contains(*it))) };
        it == ',' && quote.is_none()
    };
    let items = Vec::from_iter(text.split(ends_item).map(str::trim_start).filter(|it| !it.is_empty()));
    let has = |word: &str| items.iter().any(|it| it.eq_ignore_ascii_case(word));
    if (has("none") || has("nil")) && items.len() > 1 {
        bail!("Invalid --export specification: NONE goes with no variables");
    }
    let (has_all, is_in_job) = (has("all"), std::env::var_os(VARIABLE).is_some());
    work = work.retain_env(|name| match name {
        // They are of the job in which this one is submitted.
        _ if name.starts_with(b"SLURM_") => is_step || !is_in_job,
        _ if name == VARIABLE.as_bytes() => is_step,
        _ => has_all || name.starts_with(b"ALLOT_") || items.iter().any(|it| it.as_bytes() == name),
    });
    for (name, value) in items.iter().filter_map(|it| it.split_once('=')) {
        let unquoted = ['"', '\''].into_iter().find_map(|it| value.strip_prefix(it)?.strip_suffix(it));
        work = work.env(name, unquoted.unwrap_or(value));
    }
    Ok((work.env("ALLOT_BROKER", &client.brokers().to_string()), has_all))
}
