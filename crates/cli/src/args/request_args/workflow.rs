//! The job of one action of a row `workflow.toml`.
//!
//! Each field comes from the action, else from the action that its `from` names, else from
//! `[default.action]`. Only names and resources are read, and the other keys are row's business.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use allotment_input::{Document, Entry, FileError, Value, nearest, present, short};
use allotment_resources::{Resources, Scaled};

use super::{
    row::{self, Dialect},
    spec::Spec,
};
use crate::print::output;

/// Far above a real workflow. It bounds the search for each action's `from`.
const MAX_ACTIONS: usize = 4096;
/// As many names as a message lists.
const LISTED: usize = 50;

/// An action's own keys.
#[derive(Clone, Copy, Default)]
struct Action<'a> {
    name: Option<&'a str>,
    from: Option<&'a Entry>,
    resources: Option<&'a Entry>,
    /// A key that looks like a slip for `resources`.
    stray: Option<&'a Entry>,
    line: usize,
}

/// An action, and then those that it inherits from.
type Lineage<'a> = [Action<'a>; 3];

/// The `resources` tables that have been read, since thousands of actions may inherit one.
type Tables = HashMap<*const Entry, Spec>;

pub fn action(path: &Path, name: Option<&str>, variant: Option<u32>) -> Result<Spec, FileError> {
    let document = Document::open(&if path.is_dir() { path.join("workflow.toml") } else { path.to_owned() })?;
    let entries = document.parse_toml()?;
    let actions = actions(&document, &present(&entries))?;
    let named = choose(&document, &actions, name)?;
    let lines = || listed(named.iter().map(|lineage| lineage[0].line.to_string()).collect());
    let choice = |what: &str| {
        let (name, most) = (short(name_of(named[0]).unwrap_or_default()), named.len());
        document
            .unfit(format_args!("{name} {what} (line {}); give --action-variant from 1 to {most}", lines()))
    };
    let chosen = named.get(variant.map_or(0, |variant| variant as usize - 1));
    let chosen = chosen.ok_or_else(|| choice("has no such variant"))?;
    let mut tables = Tables::new();
    let spec = job(&document, chosen, &mut tables)?;
    if variant.is_none() {
        for other in &named[1..] {
            if shape(&job(&document, other, &mut tables)?) != shape(&spec) {
                return Err(choice("is the name of several actions with different resources"));
            }
        }
    }
    chosen.iter().try_for_each(|action| warn_of_slips(&document, action))?;
    Ok(spec)
}

fn actions<'a>(document: &Document, top: &[&'a Entry]) -> Result<Vec<Lineage<'a>>, FileError> {
    let defaults = document.find(top, "default")?.map(|table| document.table(table)).transpose()?;
    let default = document.find(&defaults.unwrap_or_default(), "action")?;
    let default = default.map(|table| own_keys(document, table)).transpose()?.unwrap_or_default();
    if let Some(from) = default.from {
        return Err(document.error(from, "cannot be set in [default.action]; set it in each action"));
    }
    let own: Vec<Action> = match document.find(top, "action")? {
        None => Vec::new(),
        Some(Entry { value: Value::List(tables), .. }) if tables.len() <= MAX_ACTIONS => {
            tables.iter().map(|table| own_keys(document, table)).collect::<Result<_, _>>()?
        }
        Some(other) => {
            return Err(document.error(
                other,
                format_args!("takes a list of at most {MAX_ACTIONS}; start each with [[action]]"),
            ));
        }
    };
    let lineage = |action: &Action<'a>| {
        let Some(from) = action.from else { return Ok([*action, Action::default(), default]) };
        let name = document.text(from)?;
        match own.iter().find(|source| source.name == Some(name)) {
            Some(source) if source.from.is_none() => Ok([*action, *source, default]),
            Some(_) => {
                Err(document.refuse(from, name, "that action has a `from` of its own, which row refuses"))
            }
            None => {
                let names = distinct(own.iter().filter_map(|action| action.name));
                Err(document.refuse(
                    from,
                    name,
                    format_args!("no action has that name; {}", offer(name, &names)),
                ))
            }
        }
    };
    own.iter().map(lineage).collect()
}

fn own_keys<'a>(document: &Document, table: &'a Entry) -> Result<Action<'a>, FileError> {
    let keys = document.table(table)?;
    let stray = |key: &&Entry| !key.is("resources") && nearest(&key.key, ["resources"]).is_some();
    Ok(Action {
        name: document.find(&keys, "name")?.map(|name| document.text(name)).transpose()?,
        from: document.find(&keys, "from")?,
        resources: document.find(&keys, "resources")?,
        stray: keys.iter().copied().find(|key| stray(key) || row::field(key).is_some()),
        line: document.line(table),
    })
}

fn name_of<'a>(lineage: &Lineage<'a>) -> Option<&'a str> {
    lineage.iter().find_map(|action| action.name)
}

/// The actions that have the name, of which there is at least one.
fn choose<'a, 'b>(
    document: &Document,
    actions: &'b [Lineage<'a>],
    name: Option<&str>,
) -> Result<Vec<&'b Lineage<'a>>, FileError> {
    let names = distinct(actions.iter().filter_map(name_of));
    let name = match (name, &names[..]) {
        (_, []) => return Err(document.unfit("has no [[action]] with a name; is it a row workflow?")),
        (None, [only]) => only,
        (None, _) => return Err(document.unfit(format_args!("needs --action; {}", offer("", &names)))),
        (Some(name), _) if names.contains(&name) => name,
        (Some(name), _) => {
            return Err(document.unfit(format_args!(
                "has no action \"{}\"; {}",
                short(name),
                offer(name, &names)
            )));
        }
    };
    Ok(actions.iter().filter(|lineage| name_of(lineage) == Some(name)).collect())
}

fn job(document: &Document, lineage: &Lineage, tables: &mut Tables) -> Result<Spec, FileError> {
    let mut spec = Spec::default();
    for table in lineage.iter().filter_map(|action| action.resources) {
        let address = std::ptr::from_ref(table);
        let read = tables.remove(&address).map_or_else(|| amounts(document, table), Ok)?;
        spec.fill(read.clone());
        tables.insert(address, read);
    }
    let (processes, walltime) = (Some(Scaled::PerSubmission(1)), Some(Resources::DEFAULT_WALLTIME));
    let origin = |field: &str| (field.to_owned(), format!("{field} ({}, by row's default)", document.name()));
    spec.fill(Spec {
        processes,
        walltime,
        origins: ["processes", "walltime"].map(origin).into(),
        ..Spec::default()
    });
    Ok(spec)
}

fn amounts(document: &Document, table: &Entry) -> Result<Spec, FileError> {
    let (mut spec, entries) = (Spec::default(), document.table(table)?);
    for (key, field) in row::KEYS {
        if let Some(entry) = document.find(&entries, key)? {
            spec.fill(row::read(document, entry, field, Dialect::Row)?);
        }
    }
    Ok(spec)
}

fn shape(spec: &Spec) -> Resources {
    Resources {
        processes: spec.processes,
        threads_per_process: spec.threads_per_process,
        gpus_per_process: spec.gpus_per_process,
        walltime: spec.walltime,
        memory_per_cpu_mb: spec.memory_per_cpu,
        memory_per_gpu_mb: spec.memory_per_gpu,
    }
}

/// A later release of row may know more keys, so these are not refused.
fn warn_of_slips(document: &Document, action: &Action) -> Result<(), FileError> {
    let warn = |entry, advice: String| {
        output::note(format_args!("warning: {}", document.error(entry, format_args!("is ignored{advice}"))));
    };
    if let Some(entry) = action.stray {
        warn(entry, "; an action's amounts go under `resources`".to_owned());
    }
    let entries = action.resources.map(|table| document.table(table)).transpose()?.unwrap_or_default();
    for entry in entries.into_iter().filter(|entry| row::field(entry).is_none()).take(LISTED) {
        let meant = nearest(&entry.key, row::KEYS.map(|(key, _)| key));
        warn(entry, meant.map(|key| format!("; did you mean {key}?")).unwrap_or_default());
    }
    Ok(())
}

fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = HashSet::new();
    names.filter(|name| seen.insert(*name)).collect()
}

fn offer(typed: &str, names: &[&str]) -> String {
    let meant = nearest(typed, names.iter().copied()).map(|name| format!("did you mean {}? It", short(name)));
    format!(
        "{} has {}",
        meant.as_deref().unwrap_or("it"),
        listed(names.iter().map(|name| short(name)).collect())
    )
}

fn listed(items: Vec<String>) -> String {
    match items.split_at_checked(LISTED) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => items.join(", "),
    }
}
