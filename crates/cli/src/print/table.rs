//! Aligned tables with no borders, which `grep` and `awk` can still read.

use allotment_resources::text::printable;
use comfy_table::{Table, presets::NOTHING};

/// The spaces between two columns, which set a cell such as `16 GiB` apart from its neighbours.
const GAP: u16 = 2;

/// A header and its rows. A column that is empty in every row is left out, and another empty cell is `-`.
/// Without rows there is no table, and the text is empty.
pub fn columns<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| header.into_iter().zip(row).collect()).collect();
    if rows.is_empty() { String::new() } else { named_columns(&rows) }
}

/// The same, where each cell has the name of its column. Later rows may be shorter than the first.
pub fn named_columns(rows: &[Vec<(impl AsRef<str>, String)>]) -> String {
    let cell =
        |row: usize, at: usize| rows[row].get(at).map(|(_, text)| &**text).filter(|text| !text.is_empty());
    let is_used = |&at: &usize| (0..rows.len()).any(|row| cell(row, at).is_some());
    let used: Vec<_> = (0..rows.first().map_or(0, Vec::len)).filter(is_used).collect();
    let header: Vec<_> = used.iter().map(|&at| rows[0][at].0.as_ref().to_uppercase()).collect();
    let rows = (0..rows.len()).map(|row| used.iter().map(|&at| cell(row, at).unwrap_or("-")).collect());
    render(std::iter::once(header.iter().map(String::as_str).collect()).chain(rows))
}

/// One name and its value to a line. A name with no value is left out.
pub fn fields(fields: &[(&str, String)]) -> String {
    render(fields.iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| vec![*name, value]))
}

fn render<'a>(rows: impl Iterator<Item = Vec<&'a str>>) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).add_rows(rows.map(|row| row.into_iter().map(printable)));
    for column in table.column_iter_mut() {
        column.set_padding((0, GAP));
    }
    table.trim_fmt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_by_width_and_show_only_what_is_there() {
        let rows = [["節点", "", "a\nb"], ["n", "", ""]].map(|row| row.map(str::to_owned));
        assert_eq!(columns(["A", "B", "C"], rows), "A     C\n節点  a\\nb\nn     -");
    }
}
