//! Reads a CSV file as people and spreadsheets save it.
//!
//! The header is the first row that names every required column, and the separator is whichever
//! makes it so. What cannot be read in exactly one way is refused, with its line and column.

mod number;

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
    pub optional: &'static [&'static str],
}

impl Layout {
    fn columns(&self) -> impl Iterator<Item = &'static str> {
        self.required.iter().chain(self.optional).copied()
    }
}

pub(crate) struct Table<'a> {
    path: &'a Path,
    text: String,
}

struct Header {
    separator: u8,
    line: u64,
    names: Vec<String>,
    /// Where those of the layout are.
    columns: Vec<(&'static str, usize)>,
}

impl<'a> Table<'a> {
    pub fn open(path: &'a Path) -> Result<Self, FileError> {
        let text = text::read(path, MAX_FILE_MIB)
            .map_err(|cause| FileError::new(path, format_args!("cannot be read: {cause}")))?;
        Ok(Self { path, text })
    }

    pub fn has(&self, layout: &Layout) -> bool {
        self.header(layout).is_ok()
    }

    /// Calls `each` with every row of data. Gives a warning of whatever looks like data and is left out.
    pub fn for_each_row(
        &self,
        layout: &Layout,
        mut each: impl FnMut(&Row) -> Result<(), FileError>,
    ) -> Result<Vec<String>, FileError> {
        let header = self.header(layout)?;
        let needed =
            layout.required.iter().filter_map(|name| header.column(name)).max().map_or(0, |at| at + 1);
        let mut skipped = RowWarning::default();
        let mut records = self.records(header.separator).peekable();
        while let Some(record) = records.next() {
            let (line, cells, rest) = record?;
            if line <= header.line {
                continue;
            }
            let refuse = |problem| Err(FileError::on_line(self.path, line, problem));
            // An open quote takes all that follows it into one cell, so only the last row can have one.
            if records.peek().is_none()
                && cells.as_slice().contains('\n')
                && rest.matches('"').count() % 2 == 1
            {
                return refuse("a double quote is never closed".to_owned());
            }
            let filled = cells.iter().enumerate().filter(|(_, cell)| !cell.trim().is_empty()).last();
            let Some((last, _)) = filled else { continue };
            if cells.iter().zip(&header.names).all(|(cell, name)| column_name(cell) == *name) {
                continue;
            }
            let row = Row { path: self.path, line, header: &header, cells };
            if row.cells[0].trim_start().starts_with('#') {
                // A spreadsheet's #N/A starts so too.
                if last + 1 >= needed {
                    skipped.add(|| row.error("the row starts with #, and is skipped".to_owned()));
                }
                continue;
            }
            if last >= header.names.len() || row.cells.len() < needed {
                let (found, columns) = (row.cells.len(), header.names.len());
                return refuse(format!(
                    "the header has {columns} cells and this row has {found}; mend it, or start it with # to skip it"
                ));
            }
            each(&row)?;
        }
        Ok(self.misnamed(layout, &header).chain(skipped.warning()).collect())
    }

    /// Nothing else would show a slip in the name of an optional column.
    fn misnamed(&self, layout: &Layout, header: &Header) -> impl Iterator<Item = String> {
        layout.optional.iter().filter(|name| header.column(name).is_none()).filter_map(|name| {
            let others =
                || header.names.iter().map(String::as_str).filter(|other| header.column(other).is_none());
            let slip = others().find(|other| other.contains(name)).or_else(|| nearest(name, others()))?;
            let problem = format!("the column {} is ignored; did you mean {name}?", short(slip));
            Some(FileError::on_line(self.path, header.line, problem).to_string())
        })
    }

    /// Each record with its first line, and the text from there on.
    fn records(&self, separator: u8) -> impl Iterator<Item = Result<(u64, StringRecord, &str), FileError>> {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(separator).has_headers(false).flexible(true);
        let mut reader = builder.from_reader(self.text.as_bytes().take(0));
        std::iter::from_fn(move || {
            // The reader stands before any blank lines.
            let from_here = self.text.get(reader.position().byte() as usize..)?;
            let rest = from_here.trim_start_matches('\n');
            let blank = (from_here.len() - rest.len()) as u64;
            let (line, start) = (reader.position().line() + blank, reader.position().byte() + blank);
            // The reader has no limit of its own, so it is given just enough to pass this one.
            let most = MAX_ROW_KIB << 10;
            reader.get_mut().set_limit(blank + most + 1);
            let mut cells = StringRecord::new();
            match reader.read_record(&mut cells) {
                Ok(false) => None,
                Ok(true) if reader.position().byte() - start <= most => Some(Ok((line, cells, rest))),
                _ => {
                    let problem = format!(
                        "the row is longer than {MAX_ROW_KIB} KiB, the limit; is a double quote never closed?"
                    );
                    Some(Err(FileError::on_line(self.path, line, problem)))
                }
            }
        })
    }

    fn header(&self, layout: &Layout) -> Result<Header, FileError> {
        let missing = |header: &Header| -> Vec<&str> {
            layout.required.iter().copied().filter(|name| header.column(name).is_none()).collect()
        };
        let candidates = SEPARATORS.into_iter().flat_map(|separator| {
            let records = self.records(separator).map_while(Result::ok).take(MAX_ROWS_ABOVE_HEADER + 1);
            records.map(move |(line, cells, _)| Header::new(layout, separator, line, &cells))
        });
        let expected =
            format!("a {} is a CSV file with the columns {}", layout.what, layout.required.join(", "));
        let header = candidates
            .min_by_key(|header| (missing(header).len(), header.line))
            .filter(|header| missing(header).len() < layout.required.len())
            .ok_or_else(|| {
                let too_long = self.records(SEPARATORS[0]).next().and_then(Result::err);
                too_long.unwrap_or_else(|| FileError::new(self.path, format!("has no header; {expected}")))
            })?;
        let refuse = |problem| Err(FileError::on_line(self.path, header.line, problem));
        if !missing(&header).is_empty() {
            return refuse(format!("the header lacks {}; {expected}", missing(&header).join(", ")));
        }
        let is_repeated = |name: &&str| header.names.iter().filter(|other| other == name).count() > 1;
        if let Some(name) = layout.columns().find(is_repeated) {
            return refuse(format!("two columns are called {name}; remove or rename one"));
        }
        Ok(header)
    }
}

impl Header {
    fn new(layout: &Layout, separator: u8, line: u64, cells: &StringRecord) -> Self {
        let names: Vec<String> = cells.iter().map(column_name).collect();
        let find = |column| Some((column, names.iter().position(|name| name == column)?));
        let columns = layout.columns().filter_map(find).collect();
        Self { separator, line, names, columns }
    }

    fn column(&self, name: &str) -> Option<usize> {
        self.columns.iter().find(|(column, _)| *column == name).map(|&(_, at)| at)
    }
}

/// `CPU Milli` and `# cpu-milli` both name `cpu_milli`.
fn column_name(cell: &str) -> String {
    let words = cell.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_").to_lowercase()
}

/// Counts the rows of which one warning holds.
#[derive(Default)]
pub(crate) struct RowWarning {
    first: Option<FileError>,
    rows: usize,
}

impl RowWarning {
    pub fn add(&mut self, warning: impl FnOnce() -> FileError) {
        self.first.get_or_insert_with(warning);
        self.rows += 1;
    }

    pub fn warning(self) -> Option<String> {
        Some(format!("{} ({} such row(s))", self.first?, self.rows))
    }
}

/// One row of data.
pub(crate) struct Row<'a> {
    path: &'a Path,
    pub line: u64,
    header: &'a Header,
    cells: StringRecord,
}

impl Row<'_> {
    fn cell(&self, column: &str) -> &str {
        let cell = self.header.column(column).and_then(|at| self.cells.get(at)).unwrap_or_default().trim();
        // The parser leaves the quotes on a cell that has a space after the separator.
        cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).unwrap_or(cell)
    }

    /// Empty for an empty cell or an absent column.
    pub fn text(&self, column: &str) -> Result<&str, FileError> {
        let cell = self.cell(column);
        if text::is_garbled(cell) {
            return Err(self.refuse(column, "is not UTF-8; save the file as CSV UTF-8"));
        }
        if cell.contains(char::is_control) {
            return Err(self.refuse(column, "has a control character; remove it"));
        }
        Ok(cell)
    }

    /// A whole number from 0 to `max`, or `None` for an empty cell.
    pub fn number(&self, column: &str, max: u64) -> Result<Option<u64>, FileError> {
        let cell = self.text(column)?;
        if cell.is_empty() {
            return Ok(None);
        }
        let digits =
            number::digits(cell, self.header.separator).map_err(|problem| self.refuse(column, problem))?;
        let number = digits.parse().ok().filter(|&number| number <= max);
        number.map(Some).ok_or_else(|| self.refuse(column, &format!("is more than {max}, the limit")))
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
