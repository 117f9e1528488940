//! A table that sorts, filters, scrolls and fits its width. Only the rows in view become text.

use std::cmp::Reverse;

use allotment_resources::text::printable;
use ratatui::Frame;
use ratatui::layout::{Constraint, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Row, Table};

use super::model::Model;

const GAP: usize = 2;
/// Of any column but the last, so that one long name does not push the others out.
const WIDEST: usize = 32;
/// The last column takes what is left, and is worth keeping with this much.
const LEAST_OF_LAST: usize = 16;

/// Every text on the screen that a user or a broker wrote comes through here.
pub fn text(text: impl AsRef<str>) -> Span<'static> {
    Span::raw(printable(text.as_ref()).into_owned())
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Key<'a> {
    Rising(&'a str, &'a str),
    /// The largest first.
    Falling(Reverse<i64>),
}

pub struct Column<R> {
    title: &'static str,
    cell: fn(&R) -> Line<'static>,
    key: Option<fn(&R) -> Key<'_>>,
    /// In a narrow window, the highest goes first.
    spare: u8,
    /// Of the widest cell so far, so that columns stay put as rows change. At 0 the column is left out.
    width: usize,
}

impl<R> Column<R> {
    pub fn new(title: &'static str, spare: u8, cell: fn(&R) -> Line<'static>) -> Self {
        Self { title, cell, key: None, spare, width: 0 }
    }

    pub fn sorted_by(self, key: fn(&R) -> Key<'_>) -> Self {
        Self { key: Some(key), ..self }
    }
}

/// What the user has chosen to see of a tab.
#[derive(Default)]
pub struct View {
    /// Words that a row must all have.
    pub filter: String,
    /// Counts the columns that sort from 1, round and round. At 0 the rows keep the model's order.
    pub sort: usize,
    pub reversed: bool,
    pub first_row: usize,
}

/// What a tab has drawn.
pub struct Drawn {
    /// The rows that pass the filter.
    pub passing: usize,
    /// Of the allocations in view, whose usage is then polled.
    pub allocation_ids: Vec<String>,
}

pub trait Tab {
    fn title(&self) -> &'static str;
    fn draw(&mut self, frame: &mut Frame<'_>, area: Rect, model: &Model, view: &mut View) -> Drawn;
}

pub struct Sheet<R> {
    pub title: &'static str,
    /// What to say in place of no rows.
    pub empty: &'static str,
    pub rows: fn(&Model) -> Vec<&R>,
    /// What a filter looks through.
    pub words: fn(&R) -> String,
    pub allocation_id: fn(&R) -> Option<&str>,
    pub columns: Vec<Column<R>>,
}

impl<R> Sheet<R> {
    fn sort_column(&self, view: &View) -> Option<usize> {
        let sorting: Vec<_> = (0..self.columns.len()).filter(|&at| self.columns[at].key.is_some()).collect();
        (view.sort % (sorting.len() + 1)).checked_sub(1).map(|nth| sorting[nth])
    }

    fn arrange<'a>(&self, model: &'a Model, view: &View) -> Vec<&'a R> {
        let (mut rows, filter) = ((self.rows)(model), view.filter.to_lowercase());
        if !filter.trim().is_empty() {
            rows.retain(|row| {
                let words = (self.words)(row).to_lowercase();
                filter.split_whitespace().all(|word| words.contains(word))
            });
        }
        if let Some(key) = self.sort_column(view).and_then(|at| self.columns[at].key) {
            rows.sort_by_cached_key(|&row| key(row));
        }
        if view.reversed {
            rows.reverse();
        }
        rows
    }

    /// The columns that fit, each with its width. The one that sorts always stays.
    fn fit(&self, room: usize, sorted: Option<usize>) -> Vec<(usize, usize)> {
        let last = self.columns.len() - 1;
        let width = |(at, column): (usize, &Column<R>)| {
            let title = column.title.len() + usize::from(Some(at) == sorted);
            let most = if at == last { LEAST_OF_LAST } else { WIDEST };
            (column.width > 0 || Some(at) == sorted).then(|| (at, column.width.min(most).max(title)))
        };
        let mut shown: Vec<_> = self.columns.iter().enumerate().filter_map(width).collect();
        while shown.len() > 1 && shown.iter().map(|(_, width)| width + GAP).sum::<usize>() > room + GAP {
            let spare = |&(at, _): &(usize, usize)| (Some(at) != sorted, self.columns[at].spare, at);
            let least_needed = shown.iter().copied().max_by_key(spare);
            shown.retain(|&column| Some(column) != least_needed);
        }
        shown
    }
}

impl<R> Tab for Sheet<R> {
    fn title(&self) -> &'static str {
        self.title
    }

    fn draw(&mut self, frame: &mut Frame<'_>, area: Rect, model: &Model, view: &mut View) -> Drawn {
        let rows = self.arrange(model, view);
        let height = usize::from(area.height.saturating_sub(1));
        view.first_row = view.first_row.min(rows.len().saturating_sub(height));
        let in_view = &rows[view.first_row..rows.len().min(view.first_row + height)];
        let ids = in_view.iter().filter_map(|row| (self.allocation_id)(row)).map(str::to_owned);
        let drawn = Drawn { passing: rows.len(), allocation_ids: ids.collect() };
        if rows.is_empty() {
            let why = match view.filter.trim() {
                _ if model.loading => "Loading…",
                "" => self.empty,
                _ => "Nothing passes the filter. Esc clears it.",
            };
            frame.render_widget(Line::raw(why).dim(), area);
            return drawn;
        }

        let mut cell = |row: &R| -> Vec<_> {
            let measure = |column: &mut Column<R>| {
                let cell = (column.cell)(row);
                column.width = column.width.max(cell.width());
                cell
            };
            self.columns.iter_mut().map(measure).collect()
        };
        let cells: Vec<_> = in_view.iter().map(|row| cell(row)).collect();
        let sorted = self.sort_column(view);
        let shown = self.fit(area.width.into(), sorted);
        let title = |&(at, _): &(usize, usize)| {
            let column = &self.columns[at];
            let rising =
                column.key.is_some_and(|key| matches!(key(rows[0]), Key::Rising(..))) != view.reversed;
            let arrow = if rising { "▲" } else { "▼" };
            format!("{}{}", column.title, if Some(at) == sorted { arrow } else { "" })
        };
        let header = Row::new(shown.iter().map(title)).style(Style::new().bold().underlined());
        let widths = shown.iter().enumerate().map(|(nth, &(_, width))| {
            if nth + 1 == shown.len() { Constraint::Fill(1) } else { Constraint::Length(width as u16) }
        });
        let rows = cells
            .into_iter()
            .map(|mut row| Row::new(shown.iter().map(|&(at, _)| std::mem::take(&mut row[at]))));
        frame.render_widget(Table::new(rows, widths).header(header).column_spacing(GAP as u16), area);
        drawn
    }
}
