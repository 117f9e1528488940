//! Reads options as `getopt_long` does, against a table that says what becomes of each.

use std::ffi::OsString;

use anyhow::{Context, anyhow, bail};
use itertools::Itertools;
use lexopt::Arg;

use crate::{CLUSTER, Exit, SLURM_VERSION, name, print, tell};

/// Each is a list of options between spaces. One is written `[LETTER,]NAME[|OTHER_NAME]`, and then `=` if it has a value or `?`
/// if it may.
pub struct Table {
    pub operands: &'static str,
    pub honoured: &'static [&'static str],
    /// They cannot change what runs or where, and get a warning.
    pub advisory: &'static [&'static str],
    pub refused: &'static [&'static str],
    /// For a command line that cannot be read.
    pub status: u8,
}

const ALWAYS: &str = "help|usage V,version v,verbose";

#[derive(Clone, Copy)]
struct Spec(&'static str);

impl Spec {
    fn letter(self) -> Option<char> {
        self.0.split_once(',')?.0.chars().next()
    }

    fn names(self) -> impl Iterator<Item = &'static str> {
        self.0.rsplit(',').next().unwrap_or_default().trim_end_matches(['=', '?']).split('|')
    }

    fn name(self) -> &'static str {
        self.names().next().unwrap_or_default()
    }
}

fn specs(lists: &'static [&'static str]) -> impl Iterator<Item = Spec> + Clone {
    lists.iter().flat_map(|list| list.split_ascii_whitespace()).map(Spec)
}

/// In the order in which they were given. One without a value has an empty one.
#[derive(Default, Clone)]
pub struct Options(Vec<(&'static str, String)>);

/// Of each set, one from a later source replaces the others.
const RIVALS: [&[&str]; 3] =
    [&["mem", "mem-per-cpu", "mem-per-gpu"], &["requeue", "no-requeue"], &["cpus-per-task", "cpus-per-gpu"]];

impl Table {
    fn all(&self) -> impl Iterator<Item = Spec> + Clone {
        specs(self.honoured).chain(specs(self.advisory)).chain(specs(self.refused)).chain(specs(&[ALWAYS]))
    }

    fn misuse(&self, words: String) -> anyhow::Error {
        Exit(format!("{0}: {words}\nTry \"{0} --help\" for more information", name()), self.status).into()
    }

    fn find_long(&self, given: &str) -> anyhow::Result<Spec> {
        let begins = |spec: &Spec| spec.names().any(|name| name.starts_with(given));
        let exact = self.all().find(|spec| spec.names().any(|name| name == given));
        match exact.map_or_else(|| self.all().filter(begins).collect(), |spec| vec![spec])[..] {
            [spec] => Ok(spec),
            [] => Err(self.misuse(format!("unrecognized option '--{given}'"))),
            ref several => {
                let names = several.iter().map(|spec| format!("'--{}'", spec.name())).join(" ");
                Err(self.misuse(format!("option '--{given}' is ambiguous; possibilities: {names}")))
            }
        }
    }

    /// With the operands. If the first `ends_options`, as a command does, all that follows it is operands.
    pub fn read(&self, words: Vec<OsString>, ends_options: bool) -> anyhow::Result<(Options, Vec<String>)> {
        let (mut parser, mut options, mut operands) =
            (lexopt::Parser::from_args(words), Options::default(), Vec::new());
        parser.set_short_equals(false);
        while let Some(arg) = parser.next().map_err(|error| self.misuse(error.to_string()))? {
            let (spec, shown) = match arg {
                Arg::Value(word) => {
                    operands.push(word);
                    if ends_options {
                        operands.extend(parser.raw_args()?);
                    }
                    continue;
                }
                Arg::Long(given) => self
                    .find_long(given)
                    .map(|it| (it, format!("option '--{}' requires an argument", it.name())))?,
                Arg::Short(letter) => {
                    let spec = self.all().find(|spec| spec.letter() == Some(letter));
                    let spec = spec.ok_or_else(|| self.misuse(format!("invalid option -- '{letter}'")))?;
                    (spec, format!("option requires an argument -- '{letter}'"))
                }
            };
            let value = match spec.0.chars().last() {
                Some('=') => parser.value().map_err(|_| self.misuse(shown))?,
                Some('?') => parser.optional_value().unwrap_or_default(),
                _ => OsString::new(),
            };
            options.0.push((spec.name(), text(value)?));
        }
        Ok((options, operands.into_iter().map(text).try_collect()?))
    }

    /// For a command that has only options. Those of the `variables` come first.
    pub fn read_all(&self, variables: &str, words: Vec<OsString>) -> anyhow::Result<(Options, Vec<String>)> {
        let (given, operands) = self.read(words, false)?;
        let options = self.read_variables(variables).then(given);
        self.check(&options).map(|()| (options, operands))
    }

    /// Of a list of `VARIABLE:OPTION` between spaces.
    pub fn read_variables(&self, pairs: &str) -> Options {
        let read = |pair: &str| {
            let (variable, option) = pair.split_once(':')?;
            let value = std::env::var(variable).ok().filter(|it| !it.is_empty())?;
            let spec = self.all().find(|spec| spec.name() == option)?;
            let is_off = !spec.0.ends_with('=') && ["0", "no"].contains(&&*value.to_lowercase());
            (!is_off).then(|| (spec.name(), if spec.0.ends_with('=') { value } else { String::new() }))
        };
        Options(pairs.split_ascii_whitespace().filter_map(read).collect())
    }

    /// Answers `--help` and `--version`, and sees to the options that are not honoured.
    pub fn check(&self, options: &Options) -> anyhow::Result<()> {
        let given = |lists| {
            specs(lists).filter(|it| options.has(it.name())).map(|it| format!("--{}", it.name())).join(", ")
        };
        if options.has("help") {
            print(&self.help())?;
        } else if options.has("version") {
            print(&format!("slurm {SLURM_VERSION}\n"))?;
        } else {
            let (refused, advisory) = (given(self.refused), given(self.advisory));
            if !refused.is_empty() {
                bail!("Allotment cannot honour {refused}; leave that out");
            }
            if let Some(other) =
                options.list("clusters").into_iter().find(|it| !["all", "-1", CLUSTER].contains(it))
            {
                bail!(
                    "No cluster '{other}' known by database. The only one is '{CLUSTER}'; leave --clusters out"
                );
            }
            warn_of(&advisory);
            return Ok(());
        }
        Err(Exit(String::new(), 0).into())
    }

    fn help(&self) -> String {
        let show = |spec: Spec| {
            let value = if spec.0.ends_with('=') {
                "=VALUE"
            } else if spec.0.ends_with('?') {
                "[=VALUE]"
            } else {
                ""
            };
            format!(
                "  {:4}--{}{value}\n",
                spec.letter().map(|it| format!("-{it},")).unwrap_or_default(),
                spec.name()
            )
        };
        let section = |title: &str, lists| {
            let lines = specs(lists).sorted_by_key(|it| it.name()).map(show).join("");
            if lines.is_empty() { lines } else { format!("\n{title}:\n{lines}") }
        };
        format!(
            "Usage: {0} [OPTIONS...] {1}\n\nThis is Allotment {2}, which follows the manual page of Slurm's {0}.\n{3}{4}{5}",
            name(),
            self.operands,
            env!("CARGO_PKG_VERSION"),
            section("Options", self.honoured),
            section("These have no effect, and get a warning", self.advisory),
            section("These are refused", self.refused),
        )
    }
}

/// The commands that start work have a status of their own for an option that they cannot read.
pub fn unreadable(words: String) -> anyhow::Error {
    let status = if ["sbatch", "srun", "salloc"].contains(&name()) { 255 } else { 1 };
    Exit(format!("{}: error: {words}", name()), status).into()
}

pub fn warn_of(options: &str) {
    if !options.is_empty() {
        tell(&format!("warning: in Allotment this has no effect: {options}"));
    }
}

fn text(word: OsString) -> anyhow::Result<String> {
    word.into_string().map_err(|word| anyhow!("{word:?} is not UTF-8; put it in a script"))
}

impl Options {
    /// With those of a source that wins over it.
    pub fn then(mut self, later: Self) -> Self {
        let is_rival = |name: &str, other: &str| {
            name == other || RIVALS.iter().any(|it| it.contains(&name) && it.contains(&other))
        };
        self.0.retain(|(name, _)| !later.0.iter().any(|(other, _)| is_rival(name, other)));
        self.0.extend(later.0);
        self
    }

    pub fn extend(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.all(name).last()
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |it| it.0 == name).map(|it| &*it.1)
    }

    /// What stands between commas, each time that it is given.
    pub fn list(&self, name: &str) -> Vec<&str> {
        self.all(name).flat_map(|it| it.split(',')).map(str::trim).filter(|it| !it.is_empty()).collect()
    }

    /// Whether the value is in that list, or there is no list.
    pub fn passes(&self, name: &str, value: &str) -> bool {
        !self.has(name) || self.all(name).flat_map(|it| it.split(',')).any(|it| it.trim() == value)
    }

    pub fn read<T>(&self, name: &str, read: impl Fn(&str) -> Option<T>) -> anyhow::Result<Option<T>> {
        let invalid = |text| move || unreadable(format!("Invalid --{name} specification: {text:?}"));
        self.get(name).map(|text| read(text.trim()).ok_or_else(invalid(text))).transpose()
    }

    /// At least 1.
    pub fn count(&self, name: &str) -> anyhow::Result<Option<u32>> {
        let read = |text: &str| {
            let count = text.trim().parse().ok().filter(|&count| count > 0);
            count.with_context(|| format!("Invalid numeric value \"{text}\" for --{name}."))
        };
        self.get(name).map(read).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: Table = Table {
        operands: "",
        honoured: &["n,noheader u,user= j,jobs= job-name= mem= mem-per-cpu= nice?"],
        advisory: &[],
        refused: &[],
        status: 1,
    };

    fn read(line: &str, ends_options: bool) -> anyhow::Result<(Options, Vec<String>)> {
        TABLE.read(line.split(' ').map(OsString::from).collect(), ends_options)
    }

    #[test]
    fn options_are_read_as_getopt_reads_them() {
        let (options, operands) =
            read("7 -nu ann -j1,2 --jobs 3, --job-n=-x --nice 5 --mem=1", false).unwrap();
        assert_eq!(
            (options.get("user"), options.get("job-name"), options.get("nice")),
            (Some("ann"), Some("-x"), Some(""))
        );
        assert_eq!((options.list("jobs"), options.has("noheader")), (vec!["1", "2", "3"], true));
        assert_eq!(operands, ["7", "5"]);
        assert_eq!(read("-n script -u x", true).unwrap().1, ["script", "-u", "x"]);
        assert!(!options.then(read("--mem-per-cpu 2", false).unwrap().0).has("mem"));
        for (line, words) in
            [("--job 1", "ambiguous"), ("--zz", "unrecognized"), ("-z", "invalid"), ("-u", "requires")]
        {
            assert!(read(line, false).err().unwrap().to_string().contains(words), "{line}");
        }
    }
}
