//! Aligned tables with no borders, which `grep` and `awk` can still read.

use std::iter::repeat_n;

use allotment_resources::text::printable;
use unicode_width::UnicodeWidthStr;

/// The spaces between two columns, which set a cell such as `16 GiB` apart from its neighbours.
const GAP: usize = 2;

/// A header and its rows. A column that is empty in every row is left out, and another empty cell is `-`.
/// Without rows there is no table, and the text is empty.
pub fn columns<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    named_columns(rows.into_iter().map(|row| header.into_iter().zip(row).collect()))
}

/// The same, where each cell has the name of its column. Later rows may be shorter than the first.
pub fn named_columns<S: AsRef<str>>(rows: impl IntoIterator<Item = Vec<(S, String)>>) -> String {
    let (mut rows, mut body) = (rows.into_iter().peekable(), Cells::default());
    let Some(first) = rows.peek() else { return String::new() };
    let names = Vec::from_iter(first.iter().map(|(name, _)| name.as_ref().to_uppercase()));
    rows.for_each(|row| body.push(row.iter().map(|(_, text)| text)));
    let mut header = Cells::default();
    header.push(&names);
    for (width, name) in body.widths.iter_mut().zip(header.widths).filter(|(width, _)| **width > 0) {
        *width = name.max(*width);
    }
    body.text.insert_str(0, &header.text);
    body.render()
}

/// One name and its value to a line. A name with no value is left out.
pub fn fields(fields: &[(&str, String)]) -> String {
    let mut cells = Cells::default();
    fields.iter().filter(|(_, value)| !value.is_empty()).for_each(|(name, value)| cells.push([*name, value]));
    cells.render()
}

/// One text with tabs and line ends, which no printable cell has. A million rows would take gigabytes as separate strings.
#[derive(Default)]
struct Cells {
    text: String,
    /// 0 for a column that is left out.
    widths: Vec<usize>,
}

impl Cells {
    fn push(&mut self, row: impl IntoIterator<Item: AsRef<str>>) {
        for (at, cell) in row.into_iter().enumerate() {
            let cell = printable(cell.as_ref());
            self.widths.resize(self.widths.len().max(at + 1), 0);
            self.widths[at] = self.widths[at].max(cell.width()).max((!cell.is_empty()).into());
            self.text.extend([&cell, "\t"]);
        }
        self.text.push('\n');
    }

    fn render(&self) -> String {
        let mut table = String::new();
        for row in self.text.lines() {
            let mut padding = 0;
            let cells = row.split('\t').chain(std::iter::repeat("")).zip(&self.widths);
            for (cell, width) in cells.filter(|(_, width)| **width > 0) {
                let cell = if cell.is_empty() { "-" } else { cell };
                table.extend(repeat_n(' ', padding));
                table.push_str(cell);
                padding = width + GAP - cell.width();
            }
            table.truncate(table.trim_end_matches(' ').len());
            table.push('\n');
        }
        table.pop();
        table
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_by_width_and_show_only_what_is_there() {
        let rows = [["節点", "", "a\n\tb"], ["n", "", ""]].map(|row| row.map(str::to_owned));
        assert_eq!(columns(["A", "B", "C"], rows), "A     C\n節点  a\\n\\tb\nn     -");
    }
}
