//! The tables of the commands that list, whose columns the user chooses.

use std::borrow::Cow;
use std::fmt::Write;

use allotment_client::steers;
use anyhow::Context;

use super::options::Options;

/// Far wider than any client asks for.
pub const WIDEST: usize = 4096;

/// Its letter for `--format`, or a space; its names for `--Format`, between bars; its header; and its value.
pub struct Field<V>(pub char, pub &'static str, pub &'static str, pub V);

impl<V> Field<V> {
    pub fn is_named(&self, name: &str) -> bool {
        self.1.split('|').any(|it| it.eq_ignore_ascii_case(name))
    }
}

pub struct Column<V: 'static> {
    pub field: &'static Field<V>,
    /// 0 for as much as each value needs.
    pub width: usize,
    /// It grows to its widest value.
    is_fitted: bool,
    is_right: bool,
    suffix: String,
}

pub struct Layout<V: 'static> {
    prefix: String,
    pub columns: Vec<Column<V>>,
}

/// Users' text must not steer a terminal, or pass for another row.
pub fn printable(text: &str) -> Cow<'_, str> {
    if text.contains(steers) { text.replace(steers, "?").into() } else { text.into() }
}

impl<V> Layout<V> {
    pub fn of(
        options: &Options,
        usual: &str,
        fields: &'static [Field<V>],
        kind: &str,
    ) -> anyhow::Result<Self> {
        let invalid = |name: &str| format!("Invalid {kind} format specification: {name}");
        let column = |field, spec: &str, width: usize| {
            let (is_right, spec) = spec.strip_prefix('.').map_or((false, spec), |rest| (true, rest));
            let suffix = spec.trim_start_matches(|it: char| it.is_ascii_digit());
            let width = spec[..spec.len() - suffix.len()].parse().unwrap_or(width).min(WIDEST);
            Column { field, width, is_fitted: false, is_right, suffix: suffix.to_owned() }
        };
        if let Some(list) = options.get("Format").filter(|_| !options.has("format")) {
            let named = |item: &str| {
                let (name, spec) = item.split_once(':').unwrap_or((item, "20"));
                let field =
                    fields.iter().find(|it| it.is_named(name.trim())).with_context(|| invalid(name))?;
                Ok(column(field, spec, 0))
            };
            let columns =
                list.split(',').filter(|it| !it.is_empty()).map(named).collect::<anyhow::Result<_>>()?;
            return Ok(Self { prefix: String::new(), columns });
        }
        let format = options.get("format").unwrap_or(usual);
        if format == "%all" {
            let mut columns =
                Vec::from_iter(fields.iter().filter(|it| it.0 != ' ').map(|field| column(field, "|", 0)));
            columns.last_mut().into_iter().for_each(|last| last.suffix.clear());
            return Ok(Self { prefix: String::new(), columns });
        }
        let mut pieces = format.split('%');
        let prefix = pieces.next().unwrap_or_default().to_owned();
        let lettered = |piece: &str| {
            let mut rest =
                piece.trim_start_matches(|it: char| it.is_ascii_digit() || ".#-".contains(it)).chars();
            let (spec, letter) =
                (&piece[..piece.len() - rest.as_str().len()], rest.next().filter(|&it| it != ' '));
            let field = fields
                .iter()
                .find(|it| Some(it.0) == letter)
                .with_context(|| invalid(&String::from_iter(letter)))?;
            let sized = column(field, spec.trim_start_matches('-'), 0);
            Ok(Column { suffix: rest.collect(), is_fitted: spec.contains('#'), ..sized })
        };
        Ok(Self { prefix, columns: pieces.map(lettered).collect::<anyhow::Result<_>>()? })
    }

    pub fn render<R>(&mut self, rows: &[R], has_header: bool, value: impl Fn(&V, &R) -> String) -> String {
        for column in self.columns.iter_mut().filter(|it| it.is_fitted) {
            let widths = rows.iter().map(|row| value(&column.field.3, row).chars().count());
            column.width = widths.fold(column.width.max(column.field.2.len()), usize::max);
        }
        let mut text = String::new();
        for row in has_header.then_some(None).into_iter().chain(rows.iter().map(Some)) {
            text += &self.prefix;
            for Column { field, width, is_right, suffix, .. } in &self.columns {
                let cell = row.map_or(Cow::from(field.2), |row| value(&field.3, row).into());
                let cell = printable(&cell);
                _ = match (width, is_right) {
                    (0, _) => text.write_str(&cell),
                    (_, true) => write!(text, "{cell:>width$.width$}"),
                    (_, false) => write!(text, "{cell:width$.width$}"),
                };
                text += suffix;
            }
            text.push('\n');
        }
        text
    }
}

/// As `sacct`, `sacctmgr` and `sshare` print. Each column has a header and a width.
pub fn render(
    options: &Options,
    columns: &[(&str, isize)],
    rows: impl Iterator<Item = Vec<String>>,
) -> String {
    let (is_parsable, delimiter) =
        (options.has("parsable") || options.has("parsable2"), options.get("delimiter").unwrap_or("|"));
    let headers = columns.iter().map(|it| {
        it.0.chars().take(if is_parsable || it.1 == 0 { usize::MAX } else { it.1.unsigned_abs() }).collect()
    });
    let dashes = (!is_parsable).then(|| columns.iter().map(|it| "-".repeat(it.1.unsigned_abs())).collect());
    let mut text = String::new();
    for cells in [Some(headers.collect()), dashes]
        .into_iter()
        .flatten()
        .filter(|_| !options.has("noheader"))
        .chain(rows)
    {
        for (cell, &(_, signed)) in cells.iter().map(|it: &String| printable(it)).zip(columns) {
            let width = signed.unsigned_abs();
            _ = match () {
                () if is_parsable => write!(text, "{cell}{delimiter}"),
                () if width > 0 && cell.chars().count() > width => write!(text, "{cell:.*}+ ", width - 1),
                () if signed < 0 => write!(text, "{cell:width$} "),
                () => write!(text, "{cell:>width$} "),
            };
        }
        if options.has("parsable2") && !columns.is_empty() {
            text.truncate(text.len() - delimiter.len());
        }
        text.push('\n');
    }
    text
}

/// By `--sort`: letters between commas, each after `-` if it is to descend.
pub fn sort<V, R>(
    rows: &mut [R],
    order: &str,
    fields: &[Field<V>],
    value: impl Fn(&V, &R) -> String,
) -> anyhow::Result<()> {
    for item in order.rsplit(',').filter(|it| !it.is_empty()) {
        let name = item.trim_start_matches(['+', '-', '#']);
        let field = fields.iter().find(|it| name.chars().eq([it.0]) || it.is_named(name));
        let field = field.with_context(|| format!("Invalid sort specification: {item}"))?;
        let key = |row: &R| natural(&value(&field.3, row));
        match item.starts_with('-') {
            true => rows.sort_by_cached_key(|row| std::cmp::Reverse(key(row))),
            false => rows.sort_by_cached_key(key),
        }
    }
    Ok(())
}

/// Numbers count by their value, and a length of time with more parts is the longer.
fn natural(text: &str) -> (usize, Vec<(i64, String)>) {
    let parts = if text.contains(':') { text.matches([':', '-']).count() } else { 0 };
    let chunks = text.as_bytes().chunk_by(|one, next| one.is_ascii_digit() == next.is_ascii_digit());
    let chunk = |bytes| {
        let text = String::from_utf8_lossy(bytes);
        text.parse().map_or_else(|_| (i64::MAX, text.to_string()), |number| (number, String::new()))
    };
    (parts, text.parse().map_or_else(|_| chunks.map(chunk).collect(), |number| vec![(number, String::new())]))
}
