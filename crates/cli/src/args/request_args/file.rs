//! Request files. A key is a flag's name, and its value goes through that flag's own parser.

use std::{collections::BTreeMap, error::Error, path::Path};

use allotment_input::{Document, Entry, FileError, Value, nearest, present};
use allotment_resources::limits::MAX_IDS;
use clap::{Arg, ArgAction, Args, Command, FromArgMatches};

use super::{
    row::{self, Dialect},
    rules,
    spec::{Spec, TERMS},
};

/// As in the API.
const MAX_PARTS: usize = 16;
/// Beside the terms, the keys that speak of a whole allocation, and so have no place in a part.
const WHOLE: [&str; 3] = ["claim", "pool", "profiler_rules"];
/// The libraries' name for each flag that has another. Their `resources` is row's table here.
const ALIASES: [(&str, &str); 5] = [
    ("selector", "select"),
    ("tags", "tag"),
    ("pools", "pool"),
    ("gpu_models", "gpu_model"),
    ("preferred_nodes", "prefer"),
];
const NOT_COUNTED: &str =
    "`resources` holds a gang's keys, as in row, and a counted resource goes under [resource]";

pub fn request(path: &Path) -> Result<Spec, FileError> {
    read(path, false)
}

pub fn part(path: &Path) -> Result<Spec, FileError> {
    read(path, true)
}

fn read(path: &Path, is_part: bool) -> Result<Spec, FileError> {
    let document = Document::open(path)?;
    let entries = document.parse_toml_or_json()?;
    if entries.is_empty() {
        return Err(document.unfit("has no keys; a request looks like cpus = 4"));
    }
    let flags = Spec::augment_args(Command::new("file").no_binary_name(true));
    Reader { document: &document, flags }.spec(present(&entries), is_part)
}

struct Reader<'a> {
    document: &'a Document,
    flags: Command,
}

impl Reader<'_> {
    fn spec(&self, mut entries: Vec<&Entry>, is_part: bool) -> Result<Spec, FileError> {
        let document = self.document;
        if let Some(table) = document.find(&entries, "resources")? {
            let Value::Table(keys) = &table.value else {
                return Err(document.error(table, format_args!("takes a table; {NOT_COUNTED}")));
            };
            let keys = present(keys);
            let is_known = |key: &Entry| {
                row::field(key).is_some()
                    || self.flag_of(key).is_some()
                    || key.is("parts")
                    || key.is("profiler_rules")
            };
            if let Some(key) = keys.iter().find(|key| !is_known(key)) {
                let meant = nearest(&key.key, row::KEYS.map(|(key, _)| key));
                let meant = meant.map(|key| format!("did you mean {key}? ")).unwrap_or_default();
                return Err(document.error(key, format_args!("is an unknown key; {meant}{NOT_COUNTED}")));
            }
            entries.retain(|entry| !entry.is("resources"));
            entries.extend(keys);
        }
        let (mut spec, mut seen) = (Spec::default(), BTreeMap::new());
        for entry in entries {
            let (field, one) = match (row::field(entry), self.flag_of(entry)) {
                (Some(field), _) => (field, row::read(document, entry, field, Dialect::Flags)?),
                (None, Some(flag)) => (flag.get_id().as_str(), self.flag(entry, flag)?),
                (None, None) if entry.is("parts") && !is_part => ("parts", self.parts(entry)?),
                (None, None) if entry.is("profiler_rules") => (
                    "profiler_rules",
                    Spec { profiler_rules: rules::tables(document, entry)?, ..Spec::default() },
                ),
                (None, None) => return Err(self.unknown(entry)),
            };
            let is_term = |flag: &Arg| flag.get_id() == field && flag.get_help_heading() == Some(TERMS);
            if is_part && (WHOLE.contains(&field) || self.flags.get_arguments().any(is_term)) {
                let problem =
                    "is for a whole allocation, not a part; in a request file, put it above the first part";
                return Err(document.error(entry, problem));
            }
            if let Some(first) = seen.insert(field, entry) {
                return Err(document.twice(first, entry));
            }
            spec.fill(Spec { origins: [(field.to_owned(), document.origin(entry))].into(), ..one });
        }
        Ok(spec)
    }

    fn flag_of(&self, entry: &Entry) -> Option<&Arg> {
        let aliased = ALIASES.iter().find(|(alias, _)| entry.is(alias)).map(|&(_, flag)| flag);
        let is_its = |id: &str| entry.is(id) || aliased == Some(id);
        self.flags.get_arguments().find(|flag| is_its(flag.get_id().as_str()))
    }

    fn parts(&self, entry: &Entry) -> Result<Spec, FileError> {
        let parts = match &entry.value {
            Value::List(parts) if parts.len() <= MAX_PARTS => parts,
            Value::List(_) => {
                return Err(self.document.error(entry, format_args!("may be {MAX_PARTS} at most")));
            }
            _ => {
                return Err(self
                    .document
                    .error(entry, "takes a list; in TOML, start each part with [[parts]]"));
            }
        };
        let parts = parts.iter().map(|part| self.spec(self.document.table(part)?, true));
        Ok(Spec { parts: parts.collect::<Result<_, _>>()?, ..Spec::default() })
    }

    fn flag<'e>(&self, entry: &'e Entry, flag: &Arg) -> Result<Spec, FileError> {
        let document = self.document;
        let long = flag.get_long().unwrap_or_default();
        let shape = flag.get_value_names().and_then(<[_]>::first).map_or("", |name| name.as_str());
        let text = |entry| match shape {
            "N" | "X" | "NAME=N" => document.number(entry),
            "K=V" => document.text(entry).map(str::to_owned),
            _ => document.text(entry).map(|text| text.trim().to_owned()),
        };
        let values: Vec<(&Entry, String)> = match (flag.get_action(), &entry.value) {
            (ArgAction::SetTrue, _) => {
                let given = document.switch(entry)?.then(|| format!("--{long}"));
                return self.parse(given).map_err(|cause| document.error(entry, cause));
            }
            (ArgAction::Append, Value::List(items) | Value::Table(items)) if items.len() > MAX_IDS => {
                return Err(document.error(entry, format_args!("may have {MAX_IDS} values at most")));
            }
            (ArgAction::Append, Value::List(items)) => {
                items.iter().map(|item| Ok((item, text(item)?))).collect::<Result<_, _>>()?
            }
            (ArgAction::Append, Value::Table(pairs)) if matches!(shape, "NAME=N" | "K=V") => {
                let pair = |pair: &'e Entry| match document.key(pair)? {
                    key if key.contains('=') => {
                        Err(document.error(pair, "cannot be a name, since it has `=`"))
                    }
                    key => Ok((pair, format!("{key}={}", text(pair)?))),
                };
                present(pairs).into_iter().map(pair).collect::<Result<_, _>>()?
            }
            _ => vec![(entry, text(entry)?)],
        };
        let argument = |text: &String| format!("--{long}={text}");
        self.parse(values.iter().map(|(_, text)| argument(text))).map_err(|cause| {
            // The first value that fails alone is the one that the cause speaks of.
            match values.iter().find(|(_, text)| self.parse([argument(text)]).is_err()) {
                Some((entry, text)) => document.refuse(entry, text, cause),
                None => document.error(entry, cause),
            }
        })
    }

    fn parse(&self, arguments: impl IntoIterator<Item = String>) -> Result<Spec, String> {
        let matches = self.flags.clone().try_get_matches_from(arguments);
        matches
            .and_then(|matches| Spec::from_arg_matches(&matches))
            .map_err(|error| error.source().map_or_else(|| error.kind().to_string(), ToString::to_string))
    }

    fn unknown(&self, entry: &Entry) -> FileError {
        let flags = self.flags.get_arguments().map(|flag| flag.get_id().as_str());
        let known =
            flags.chain(["memory_per_cpu_mb", "memory_per_gpu_mb", "resources", "parts", "profiler_rules"]);
        let advice = match nearest(&entry.key, known) {
            _ if entry.is("parts") => "a part has no parts".to_owned(),
            _ if entry.is("action") || entry.is("default") => {
                "give a row workflow with --workflow".to_owned()
            }
            Some(key) => format!("did you mean {key}?"),
            None => "the keys are the flags of `allot request`, and a counted resource goes under [resource]"
                .to_owned(),
        };
        self.document.error(entry, format_args!("is an unknown key; {advice}"))
    }
}
