//! Values and flags that several commands share: counts, `K=V` pairs, selectors and filters.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use allotment_api::pb;
use allotment_client::{Error, Filter};
use allotment_resources::{
    NAME_LABEL, Selector,
    text::{TimeError, parse_duration, parse_time, printable},
};
use allotment_supervisor::Warning;
use jiff::{Timestamp, tz::TimeZone};
use nix::sys::signal::Signal;

use crate::exit::bad_input;

/// Refuses an empty value, which the API would read as "not given", and which is usually an unset variable.
pub fn text(text: &str) -> Result<String, &'static str> {
    if text.is_empty() { Err("it cannot be empty") } else { Ok(text.to_owned()) }
}

/// A whole number that fits the API's `int64`.
pub fn count(text: &str) -> Result<u64, &'static str> {
    use std::num::IntErrorKind::{NegOverflow, PosOverflow};
    match text.trim().parse::<i64>().map_err(|error| *error.kind()) {
        Ok(count @ 0..) => Ok(count.unsigned_abs()),
        Ok(_) | Err(NegOverflow) => Err("it cannot be negative"),
        Err(PosOverflow) => Err("it is too large"),
        Err(_) => Err("expected a whole number"),
    }
}

pub fn positive(text: &str) -> Result<u64, &'static str> {
    count(text).and_then(|count| if count == 0 { Err("it must be at least 1") } else { Ok(count) })
}

/// A whole number that fits the API's `int32`.
pub fn small(text: &str) -> Result<u32, &'static str> {
    i32::try_from(count(text)?).map(i32::unsigned_abs).map_err(|_| "it is too large")
}

pub fn small_positive(text: &str) -> Result<u32, &'static str> {
    positive(text).and_then(|_| small(text))
}

/// A lease or a walltime.
pub fn period(text: &str) -> Result<Duration, String> {
    match parse_duration(text) {
        Ok(Duration::ZERO) => Err("it must be longer than zero".to_owned()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

/// When something is to start. `None` is now.
#[derive(Clone, Copy)]
pub struct Start(pub Option<SystemTime>);

pub fn start(text: &str) -> Result<Start, TimeError> {
    // A time that is counted from now then has whole seconds, and is no earlier than was asked.
    let now = Timestamp::from_second(Timestamp::now().as_second() + 1).unwrap_or_default();
    let since_1970 = |time: Timestamp| Duration::from_millis(time.as_millisecond().max(0) as u64);
    Ok(Start(parse_time(text, now, &TimeZone::system())?.map(|it| SystemTime::UNIX_EPOCH + since_1970(it))))
}

/// A time, or a duration before now.
pub fn past(text: &str) -> Result<SystemTime, TimeError> {
    let ago = parse_duration(text.trim().trim_start_matches('-').trim_end_matches("ago")).ok();
    match start(text) {
        Ok(Start(time)) => Ok(time.unwrap_or_else(SystemTime::now)),
        Err(error) => ago.and_then(|ago| SystemTime::now().checked_sub(ago)).ok_or(error),
    }
}

/// By its name, with or without `SIG`, or its number.
pub fn signal(name: &str) -> Result<Signal, String> {
    let name = name.trim().to_uppercase();
    let named = || format!("SIG{}", name.trim_start_matches("SIG")).parse();
    let signal = name.parse::<i32>().map_or_else(|_| named(), Signal::try_from);
    signal.map_err(|_| format!("{name:?} is no signal; `kill -l` lists them"))
}

/// `SIG@DURATION`.
pub fn warning(text: &str) -> Result<Warning, String> {
    let (name, ahead) = text.split_once('@').ok_or("expected a signal and a time, such as USR1@2m")?;
    match signal(name)? {
        fatal @ (Signal::SIGKILL | Signal::SIGSTOP) => {
            Err(format!("a command cannot catch {fatal}; choose one such as USR1"))
        }
        signal => Ok(Warning { signal: signal as i32, ahead: period(ahead)? }),
    }
}

pub fn check_warning(warning: Warning, request: &pb::ResourceRequest) -> anyhow::Result<()> {
    if request.walltime_ms.is_some_and(|walltime| warning.ahead.as_millis() >= walltime.unsigned_abs().into())
    {
        return Err(bad_input(
            "--signal would come as the command starts; give it a time shorter than the walltime",
        ));
    }
    Ok(())
}

/// Names `--from` or `--for`, where the broker finds fault with its field.
pub fn blame_times(error: Error) -> anyhow::Error {
    let message = error.to_string();
    match (&error, message.split_once(' ')) {
        (Error::Invalid(_), Some(("from_unix_ms", problem))) => {
            bad_input(format_args!("--from {}", printable(problem)))
        }
        (Error::Invalid(_), Some(("length_ms", _))) => bad_input("--for may be at most ten years"),
        _ => error.into(),
    }
}

/// `KEY=VALUE`, split at the first `=`.
pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.to_owned(), value.to_owned())),
        _ => Err("expected KEY=VALUE"),
    }
}

/// `NAME=N`.
pub fn counted(text: &str) -> Result<(String, u64), &'static str> {
    let (name, number) = pair(text).map_err(|_| "expected NAME=N, such as matlab=2")?;
    Ok((name, count(&number)?))
}

/// The pairs of a repeated flag, of which no two may have one key.
pub fn distinct<V>(flag: &str, pairs: Vec<(String, V)>) -> anyhow::Result<BTreeMap<String, V>> {
    let mut map = BTreeMap::new();
    for (key, value) in pairs {
        if map.contains_key(&key) {
            return Err(bad_input(format_args!("{flag} gives {key:?} more than once; keep one")));
        }
        map.insert(key, value);
    }
    Ok(map)
}

/// Checks a selector as it was typed, so that a mistake's place counts from its start.
pub fn selector(text: &str) -> Result<String, String> {
    text.parse::<Selector>().map(|_| text.to_owned()).map_err(|error| error.to_string())
}

/// One selector that needs all of `selectors` and, if there are `nodes`, any of those.
pub fn combined_selector(mut selectors: Vec<String>, nodes: &[String]) -> String {
    if !nodes.is_empty() {
        let quote = |name: &String| format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\""));
        selectors
            .push(format!("{NAME_LABEL} in ({})", nodes.iter().map(quote).collect::<Vec<_>>().join(", ")));
    }
    if selectors.len() > 1 { format!("({})", selectors.join(") and (")) } else { selectors.concat() }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct FilterArgs {
    /// Only on this node; repeat for any of several
    #[arg(long, value_name = "NAME", value_parser = text)]
    node: Vec<String>,

    /// Only this allocation; repeat for any of several
    #[arg(long, value_parser = text)]
    id: Vec<String>,

    #[command(flatten)]
    owner: OwnerArgs,
}

impl FilterArgs {
    pub fn into_filter(self) -> anyhow::Result<Filter> {
        let filter = self.node.into_iter().fold(self.owner.into_filter()?, Filter::node);
        Ok(self.id.into_iter().fold(filter, Filter::allocation_id))
    }
}

/// The filters that allocations and waiting requests share.
#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct OwnerArgs {
    /// Only those with this tag; repeat for all of several
    #[arg(long, value_name = "K=V", value_parser = pair)]
    tag: Vec<(String, String)>,

    /// Only this tenant's
    #[arg(long, value_name = "NAME", value_parser = text)]
    tenant: Option<String>,

    /// Only this user's
    #[arg(long, value_name = "NAME", value_parser = text)]
    user: Option<String>,
}

impl OwnerArgs {
    pub fn into_filter(self) -> anyhow::Result<Filter> {
        let mut filter = Filter::new();
        filter = self.tenant.into_iter().fold(filter, Filter::tenant);
        filter = self.user.into_iter().fold(filter, Filter::user);
        Ok(distinct("--tag", self.tag)?
            .into_iter()
            .fold(filter, |filter, (key, value)| filter.tag(key, value)))
    }
}

#[cfg(test)]
mod tests {
    use allotment_resources::NodeCapacity;

    use super::*;

    #[test]
    fn a_bad_count_is_refused_with_its_cause() {
        assert_eq!(counted("a=7"), Ok(("a".to_owned(), 7)));
        for (text, cause) in [
            ("a=-1", "negative"),
            ("a=9223372036854775808", "too large"),
            ("a=1.5", "whole number"),
            ("=1", "NAME=N"),
            ("a", "NAME=N"),
        ] {
            assert!(counted(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn a_node_name_stays_a_name_inside_a_selector() {
        let odd = r#"a") or ("b\"#;
        let holds = |selectors: &[&str], name: &str| {
            let text = combined_selector(selectors.iter().map(|&text| text.into()).collect(), &[odd.into()]);
            let node = NodeCapacity { name: name.into(), ..NodeCapacity::default() };
            text.parse::<Selector>().unwrap().matches(&node)
        };
        assert!(holds(&[], odd) && holds(&["not spot"], odd));
        assert!(!holds(&[], "a") && !holds(&["name=a or spot"], "a") && !holds(&["spot"], odd));
    }
}
