//! Reads a CSV file as people and spreadsheets save it.
//!
//! The header is the first row that names every required column, and the separator is whichever
//! makes it so. What cannot be read in exactly one way is refused, with its line and column.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use allotment_input::{FileError, nearest, short, text};
use csv::StringRecord;

/// A hundred times the largest published list.
const MAX_FILE_MIB: u64 = 64;
/// A thousand times a published row. Each cell takes memory, even an empty one.
const MAX_ROW_KIB: u64 = 128;
/// Room for a title and some notes above the header.
const MAX_ROWS_ABOVE_HEADER: usize = 50;
const SEPARATORS: [u8; 4] = *b",;\t|";

/// The columns of one kind of file.
pub(crate) struct Layout {
    pub what: &'static str,
    pub required: &'static [&'static str],
    pub optional: &'static str,
}

/// Calls `each` with every row of data. Gives a warning of whatever looks like data and is left out.
/// `other` is the kind of file that may have been given in its place.
pub(crate) fn for_each_row(
    path: &Path,
    layout: &Layout,
    other: &Layout,
    mut each: impl FnMut(&Row) -> Result<(), FileError>,
) -> Result<Vec<String>, FileError> {
    let text = text::read(path, MAX_FILE_MIB)
        .map_err(|cause| FileError::new(path, format_args!("cannot be read: {cause}")))?;
    let header = Header::find(path, &text, layout).map_err(|error| {
        let swapped = format!("is a {}, not a {}; are --nodes and --pods swapped?", other.what, layout.what);
        Header::find(path, &text, other).map_or(error, |_| FileError::new(path, swapped))
    })?;
    let needed = layout.required.iter().map(|name| header.columns[name] + 1).max().unwrap_or(0);
    let mut skipped = RowWarning::default();
    for record in records(path, &text, header.separator) {
        let (line, cells) = record?;
        let row = Row { path, line, header: &header, cells: &cells };
        let Some(last) = (0..cells.len()).rfind(|&at| !cells[at].trim().is_empty()) else { continue };
        if line <= header.line
            || cells.iter().zip(&header.names).all(|(cell, name)| column_name(cell) == *name)
        {
            continue;
        }
        if cells[0].trim_start().starts_with('#') {
            // A spreadsheet's #N/A starts so too.
            if last + 1 >= needed {
                skipped.add(|| row.error("the row starts with #, and is skipped".to_owned()));
            }
        } else if last >= header.names.len() || cells.len() < needed {
            let counts =
                format!("the header has {} cells and this row has {}", header.names.len(), cells.len());
            return Err(row.error(format!("{counts}; mend it, or start it with # to skip it")));
        } else {
            each(&row)?;
        }
    }
    Ok(header.misnamed(path, layout.optional).into_iter().chain(skipped.warning()).collect())
}

/// Each record with its first line.
fn records(
    path: &Path,
    text: &str,
    separator: u8,
) -> impl Iterator<Item = Result<(u64, StringRecord), FileError>> {
    let mut builder = csv::ReaderBuilder::new();
    let mut reader =
        builder.delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes().take(0));
    std::iter::from_fn(move || {
        // The reader stands before any blank lines.
        let rest = text.get(reader.position().byte() as usize..)?.trim_start_matches('\n');
        let start = (text.len() - rest.len()) as u64;
        let blank = start - reader.position().byte();
        let (line, mut cells) = (reader.position().line() + blank, StringRecord::new());
        // The reader has no limit of its own, so it is given just enough to pass this one.
        reader.get_mut().set_limit(blank + (MAX_ROW_KIB << 10) + 1);
        let (read, end) = (reader.read_record(&mut cells), reader.position().byte());
        // An open quote takes all that follows it into one cell, so only the last row can have one.
        let is_open = || {
            end == text.len() as u64 && cells.as_slice().contains('\n') && rest.matches('"').count() % 2 == 1
        };
        let problem = match read {
            Ok(false) => return None,
            Ok(true) if is_open() => "a double quote is never closed".to_owned(),
            Ok(true) if end - start <= MAX_ROW_KIB << 10 => return Some(Ok((line, cells))),
            _ => format!(
                "the row is longer than {MAX_ROW_KIB} KiB, the limit; is a double quote never closed?"
            ),
        };
        Some(Err(FileError::on_line(path, line, problem)))
    })
}

struct Header {
    separator: u8,
    line: u64,
    names: Vec<String>,
    /// Where those of the layout are.
    columns: HashMap<&'static str, usize>,
}

impl Header {
    fn find(path: &Path, text: &str, layout: &Layout) -> Result<Self, FileError> {
        let known = || layout.required.iter().copied().chain([layout.optional]);
        let candidates = SEPARATORS.into_iter().flat_map(|separator| {
            let first = records(path, text, separator).map_while(Result::ok).take(MAX_ROWS_ABOVE_HEADER + 1);
            first.map(move |(line, cells)| {
                let names: Vec<_> = cells.iter().map(column_name).collect();
                let columns =
                    known().filter_map(|name| Some((name, names.iter().position(|it| it == name)?)));
                Self { separator, line, columns: columns.collect(), names }
            })
        });
        let missing = |it: &Self| {
            Vec::from_iter(layout.required.iter().copied().filter(|name| !it.columns.contains_key(name)))
        };
        let expected =
            format!("a {} is a CSV file with the columns {}", layout.what, layout.required.join(", "));
        let best = candidates.min_by_key(|header| (missing(header).len(), header.line));
        let Some(header) = best.filter(|header| missing(header) != layout.required) else {
            records(path, text, SEPARATORS[0]).next().transpose()?;
            return Err(FileError::new(path, format!("has no header; {expected}")));
        };
        let repeated = known().find(|name| header.names.iter().filter(|it| it == name).count() > 1);
        let problem = match (&missing(&header)[..], repeated) {
            ([], None) => return Ok(header),
            ([], Some(name)) => format!("two columns are called {name}; remove or rename one"),
            (missing, _) => format!("the header lacks {}; {expected}", missing.join(", ")),
        };
        Err(FileError::on_line(path, header.line, problem))
    }

    /// Nothing else would show a slip in the name of the optional column.
    fn misnamed(&self, path: &Path, name: &str) -> Option<String> {
        let others = || self.names.iter().map(String::as_str).filter(|it| !self.columns.contains_key(it));
        let slip = others().find(|other| other.contains(name)).or_else(|| nearest(name, others()))?;
        let problem = format!("the column {} is ignored; did you mean {name}?", short(slip));
        (!self.columns.contains_key(name)).then(|| FileError::on_line(path, self.line, problem).to_string())
    }
}

/// `CPU Milli` and `# cpu-milli` both name `cpu_milli`.
fn column_name(cell: &str) -> String {
    let words = cell.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_").to_lowercase()
}

/// Counts the rows of which one warning holds.
#[derive(Default)]
pub(crate) struct RowWarning(Option<(FileError, usize)>);

impl RowWarning {
    pub fn add(&mut self, warning: impl FnOnce() -> FileError) {
        self.0.get_or_insert_with(|| (warning(), 0)).1 += 1;
    }

    pub fn warning(self) -> Option<String> {
        self.0.map(|(first, rows)| format!("{first} ({rows} such row(s))"))
    }
}

/// One row of data.
pub(crate) struct Row<'a> {
    path: &'a Path,
    pub line: u64,
    header: &'a Header,
    cells: &'a StringRecord,
}

impl Row<'_> {
    fn cell(&self, column: &str) -> &str {
        let cell =
            self.header.columns.get(column).and_then(|&at| self.cells.get(at)).unwrap_or_default().trim();
        // The parser leaves the quotes on a cell that has a space after the separator.
        cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).unwrap_or(cell)
    }

    /// Empty for an empty cell or an absent column.
    pub fn text(&self, column: &str) -> Result<&str, FileError> {
        let problem = match self.cell(column) {
            cell if text::is_garbled(cell) => "is not UTF-8; save the file as CSV UTF-8",
            cell if cell.contains(char::is_control) => "has a control character; remove it",
            cell => return Ok(cell),
        };
        Err(self.refuse(column, problem))
    }

    /// A whole number from 0 to `max`, or `None` for an empty cell.
    pub fn number(&self, column: &str, max: u64) -> Result<Option<u64>, FileError> {
        let cell = self.text(column)?;
        match whole_number(cell, self.header.separator) {
            _ if cell.is_empty() => Ok(None),
            Ok(number) if number <= max => Ok(Some(number)),
            Ok(_) => Err(self.refuse(column, &format!("is more than {max}, the limit"))),
            Err(problem) => Err(self.refuse(column, problem)),
        }
    }

    /// An error that quotes the cell and goes on with `problem`.
    pub fn refuse(&self, column: &str, problem: &str) -> FileError {
        let (place, cell) = (format!("{}, column {column}", self.line), short(self.cell(column)));
        FileError::on_line(self.path, place, format_args!("\"{cell}\" {problem}"))
    }

    pub fn error(&self, problem: String) -> FileError {
        FileError::on_line(self.path, self.line, problem)
    }
}

/// A spreadsheet may have grouped its digits, or given it decimal zeros or an exponent.
fn whole_number(cell: &str, separator: u8) -> Result<u64, &'static str> {
    let cell = cell.strip_prefix('+').unwrap_or(cell);
    let mark = cell.chars().find(|&c| c.is_whitespace() || ",.'’_".contains(c));
    let groups: Vec<&str> = cell.split(|c| Some(c) == mark).collect();
    let are_thousands = groups[0].len() <= 3
        && groups[0].parse().is_ok_and(|first: u16| first > 0)
        && !cell.contains(['e', 'E'])
        && groups[1..].iter().all(|group| group.bytes().take_while(u8::is_ascii_digit).count() == 3);
    // Where commas separate cells, they are no decimal mark.
    let may_be_decimal = mark == Some('.') || mark == Some(',') && separator != b',';
    if are_thousands && may_be_decimal && matches!(groups[..], [_, last] if last.len() == 3) {
        return Err("could have decimals or a thousands mark; write plain digits");
    }
    let ungrouped = if are_thousands { groups.concat() } else { cell.to_owned() };
    // A double holds every whole number that is within a limit.
    match ungrouped.replace(',', ".").parse::<f64>() {
        Ok(number) if number.is_sign_positive() && number.fract() == 0.0 => Ok(number as u64),
        _ => Err("is not a whole number of zero or more; write plain digits"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_in_one_way_or_refused() {
        for cell in
            "64000|+64000|6.4E+04|6.400E+04|64000.0|64000.000|64,000|64,000.00|64\u{a0}000|64'000".split('|')
        {
            assert_eq!(whole_number(cell, b','), Ok(64_000), "{cell}");
        }
        assert_eq!(["1.048.000", "8,0"].map(|cell| whole_number(cell, b';')), [Ok(1_048_000), Ok(8)]);
        for cell in "64.000|64,000|262.144|0.5|1,5|-1|6.45E+01|-1e3|1e999|NaN|inf|12 34|.".split('|') {
            assert!(whole_number(cell, b';').is_err(), "{cell}");
        }
    }
}
