//! The operator's file: groups of machines, and the commands that start, list and stop them.

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use allotment_input::{Document, Entry, FileError, Value, nearest, present};
use allotment_resources::limits::{MAX_GROUPS, MAX_MACHINES};
use allotment_resources::text::parse_duration;

use crate::template::Template;

/// With a hyphen and a number, it fits a host name.
const LONGEST_NAME: usize = 40;
/// Each round calls the broker several times, and runs every `list`.
const SHORTEST_TIME: Duration = Duration::from_millis(100);
/// The broker forgets the groups after an hour.
const LONGEST_PERIOD: Duration = Duration::from_mins(30);

pub struct Config {
    /// Between rounds.
    pub(crate) period: Duration,
    pub(crate) groups: Vec<GroupConfig>,
}

#[derive(Clone)]
pub(crate) struct GroupConfig {
    pub name: String,
    pub min: usize,
    pub max: usize,
    pub cost: f64,
    pub start: String,
    pub list: String,
    pub stop: String,
    pub times: Times,
    pub template: Template,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Times {
    pub idle_after: Duration,
    pub boot_timeout: Duration,
    pub command_timeout: Duration,
    /// After a group's first failure. It doubles with each further one.
    pub backoff: Duration,
}

impl Default for Times {
    fn default() -> Self {
        let minutes = Duration::from_mins;
        Self {
            idle_after: minutes(5),
            boot_timeout: minutes(10),
            command_timeout: minutes(2),
            backoff: minutes(1),
        }
    }
}

/// The entries of one table. It remembers which keys were asked for, so that it can name any other.
pub(crate) struct Table<'a> {
    pub file: &'a Document,
    entries: Vec<&'a Entry>,
    known: Vec<&'static str>,
}

impl<'a> Table<'a> {
    pub fn of(file: &'a Document, entry: &'a Entry) -> Result<Self, FileError> {
        Ok(Self { file, entries: file.table(entry)?, known: Vec::new() })
    }

    pub fn entry(&mut self, key: &'static str) -> Result<Option<&'a Entry>, FileError> {
        self.known.push(key);
        let mut found = self.entries.iter().filter(|entry| entry.is(key));
        match (found.next(), found.next()) {
            (Some(first), Some(second)) => Err(self.file.twice(first, second)),
            (first, _) => Ok(first.copied()),
        }
    }

    pub fn text(&mut self, key: &'static str) -> Result<Option<String>, FileError> {
        self.entry(key)?.map(|entry| self.file.text(entry).map(|text| text.trim().to_owned())).transpose()
    }

    pub fn switch(&mut self, key: &'static str) -> Result<Option<bool>, FileError> {
        self.entry(key)?.map(|entry| self.file.switch(entry)).transpose()
    }

    pub fn parsed<T, E: Display>(
        &mut self,
        key: &'static str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, FileError> {
        let Some(entry) = self.entry(key)? else { return Ok(None) };
        let text = self.file.number(entry)?;
        parse(&text).map(Some).map_err(|cause| self.file.refuse(entry, &text, cause))
    }

    fn time(&mut self, key: &'static str, usual: Duration) -> Result<Duration, FileError> {
        let parse = |text: &str| match parse_duration(text) {
            Ok(time) if time < SHORTEST_TIME => Err("the least is 100ms".to_owned()),
            parsed => parsed.map_err(|cause| cause.to_string()),
        };
        Ok(self.parsed(key, parse)?.unwrap_or(usual))
    }

    fn times(&mut self, usual: Times) -> Result<Times, FileError> {
        Ok(Times {
            idle_after: self.time("idle_after", usual.idle_after)?,
            boot_timeout: self.time("boot_timeout", usual.boot_timeout)?,
            command_timeout: self.time("command_timeout", usual.command_timeout)?,
            backoff: self.time("backoff", usual.backoff)?,
        })
    }

    /// Refuses any key that has not been asked for.
    pub fn finish(self) -> Result<(), FileError> {
        let Some(stray) = self.entries.iter().find(|entry| !self.known.iter().any(|key| entry.is(key)))
        else {
            return Ok(());
        };
        let advice = match nearest(&stray.key, self.known.iter().copied()) {
            Some(key) => format!("did you mean {key}?"),
            None => format!("the keys here are {}", self.known.join(", ")),
        };
        Err(self.file.error(stray, format_args!("is unknown here; {advice}")))
    }
}

pub(crate) fn whole(most: u64) -> impl Fn(&str) -> Result<u64, String> {
    move |text| {
        text.parse()
            .ok()
            .filter(|&it| it <= most)
            .ok_or_else(|| format!("expected a whole number up to {most}"))
    }
}

pub(crate) fn above_zero(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|it: &f64| it.is_normal() && *it > 0.0)
        .ok_or("expected a number above 0, such as 0.35")
}

impl Config {
    /// From TOML or JSON.
    pub fn read(path: &Path) -> Result<Self, FileError> {
        let file = Document::open(path)?;
        let entries = file.parse_toml_or_json()?;
        let mut top = Table { file: &file, entries: present(&entries), known: Vec::new() };
        let (period, times) = (top.time("period", Duration::from_secs(5))?, top.times(Times::default())?);
        if period > LONGEST_PERIOD {
            return Err(file.unfit("has a `period` over 30m; shorten it"));
        }
        let all = top.entry("groups")?;
        top.finish()?;
        let all = match all.map(|entry| &entry.value) {
            Some(Value::Table(all) | Value::List(all)) if (1..=MAX_GROUPS).contains(&all.len()) => all,
            _ => {
                return Err(file.unfit(format_args!(
                    "needs 1 to {MAX_GROUPS} groups, each a table such as [groups.cpu]"
                )));
            }
        };
        let mut groups = Vec::<GroupConfig>::new();
        for entry in all {
            let group = GroupConfig::read(&file, entry, times)?;
            if groups.iter().any(|earlier| earlier.name == group.name) {
                return Err(file.error(entry, format_args!("is a second group {}; rename one", group.name)));
            }
            groups.push(group);
        }
        if groups.iter().map(|group| group.max).sum::<usize>() > MAX_MACHINES {
            return Err(file.unfit(format_args!("allows over {MAX_MACHINES} machines in all; lower a `max`")));
        }
        Ok(Self { period, groups })
    }
}

impl GroupConfig {
    fn read(file: &Document, entry: &Entry, times: Times) -> Result<Self, FileError> {
        let mut table = Table::of(file, entry)?;
        let name = table.text("name")?.map_or_else(|| file.key(entry).map(str::to_owned), Ok)?.to_lowercase();
        let (min, max) = (
            table.parsed("min", whole(MAX_MACHINES as u64))?,
            table.parsed("max", whole(MAX_MACHINES as u64))?,
        );
        let (cost, times, node) =
            (table.parsed("cost", above_zero)?, table.times(times)?, table.entry("node")?);
        let [start, list, stop] = [table.text("start")?, table.text("list")?, table.text("stop")?];
        table.finish()?;

        let is_host_name = name.starts_with(|it: char| it.is_ascii_lowercase())
            && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '-');
        if !is_host_name || name.len() > LONGEST_NAME {
            let problem = format_args!(
                "is no name for a group's machines; start with a letter, and use up to {LONGEST_NAME} letters, digits and hyphens"
            );
            return Err(file.error(entry, problem));
        }
        let lacks = |what: &str| file.error(entry, format_args!("needs {what}"));
        let command =
            |given: Option<String>, what| given.filter(|it| !it.is_empty()).ok_or_else(|| lacks(what));
        let max = max.ok_or_else(|| lacks("`max`, the number of machines that it may never exceed"))?;
        if min > Some(max) {
            return Err(file.error(entry, "has a `min` above its `max`; swap them"));
        }
        let node =
            node.ok_or_else(|| lacks("a table `node` that says what a machine has, such as cpus = 16"))?;
        Ok(Self {
            min: min.unwrap_or(0) as usize,
            max: max as usize,
            cost: cost.unwrap_or(1.0),
            start: command(start, "`start`, a command that starts the machine $ALLOT_MACHINE")?,
            list: command(list, "`list`, a command that prints the names of the group's machines")?,
            stop: command(stop, "`stop`, a command that stops the machine $ALLOT_MACHINE")?,
            times,
            template: Template::read(file, node, &name)?,
            name,
        })
    }
}

/// The group that a machine's name belongs to.
pub(crate) fn group_of(machine: &str) -> Option<&str> {
    let (group, number) = machine.rsplit_once('-')?;
    (number.bytes().all(|it| it.is_ascii_digit()) && number.parse::<u64>().is_ok()).then_some(group)
}
