//! Lays the window out, and answers keys.

use std::ops::ControlFlow;

use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Text};
use ratatui::widgets::Tabs;

use super::header;
use super::model::Model;
use super::sheet::{Tab, View, text};

/// A lower window leaves the totals out, to have room for rows.
const TALL: u16 = 14;
/// In bytes: more than a line shows.
const LONGEST_FILTER: usize = 256;

const HINTS: &str = "? help  q quit  ←→ tabs  s sort  / filter";
const HELP: [(&str, &str); 13] = [
    ("← → Tab 1 to 6", "Change the tab"),
    ("↑ ↓ j k", "Scroll a row"),
    ("PgUp PgDn Space", "Scroll a page"),
    ("Home End g G", "Go to the start or the end"),
    ("s r", "Sort by the next column; reverse the order"),
    ("/", "Filter by words; Enter keeps them, Esc clears them"),
    ("q Ctrl-C", "Quit"),
    ("", ""),
    ("Nodes", "Amounts read granted/capacity"),
    ("○ ◐ ● x !", "A GPU: free, shared, full, unhealthy, used without a grant"),
    ("Allocations", "Amounts read used/granted; - means no recent sample"),
    ("UNUSED", "Of its GPUs if it has any, and else of its CPUs"),
    ("Queue", "The first 1,000, in the order in which they are served"),
];

#[derive(PartialEq, Eq)]
enum Mode {
    Looking,
    Typing,
    Help,
}

pub struct Screen {
    tabs: Vec<(Box<dyn Tab>, View)>,
    current: usize,
    mode: Mode,
    /// The rows that the last frame had room for.
    page: usize,
}

impl Screen {
    pub fn new(tabs: Vec<Box<dyn Tab>>) -> Self {
        let tabs = tabs.into_iter().map(|tab| (tab, View::default())).collect();
        Self { tabs, current: 0, mode: Mode::Looking, page: 0 }
    }

    /// Gives the ids of the allocations in view.
    pub fn draw(&mut self, frame: &mut Frame<'_>, model: &Model) -> Vec<String> {
        let mut above = vec![header::link(model)];
        if frame.area().height >= TALL && self.mode != Mode::Help {
            above.extend(header::totals(model, frame.area().width));
            above.push(Line::default());
        }
        let heights = [above.len() as u16, 1, 0, 1]
            .map(|height| if height == 0 { Constraint::Fill(1) } else { Constraint::Length(height) });
        let [top, titles, body, bottom] = Layout::vertical(heights).areas(frame.area());
        frame.render_widget(Text::from(above), top);
        let numbered = (1..).zip(&self.tabs).map(|(number, (tab, _))| format!(" {number} {} ", tab.title()));
        let tabs = Tabs::new(numbered).select(self.current).padding("", "").divider(" ");
        frame.render_widget(tabs.highlight_style(Style::new().reversed().bold()), titles);

        if self.mode == Mode::Help {
            let line = |(keys, meaning): (&str, &'static str)| format!("{keys:<17}").bold() + text(meaning);
            frame.render_widget(Text::from_iter(HELP.map(line)), body);
            frame.render_widget(Line::raw("Any key goes back.").dim(), bottom);
            return Vec::new();
        }
        let (tab, view) = &mut self.tabs[self.current];
        let drawn = tab.draw(frame, body, model, view);
        self.page = body.height.saturating_sub(1).into();
        if model.lost.is_some() {
            // What is left on the screen is old.
            frame.buffer_mut().set_style(body, Style::new().dim());
        }

        let (first, last) = (view.first_row + 1, drawn.passing.min(view.first_row + self.page));
        let place = text(format!("{}-{last} of {}  ", first.min(last), drawn.passing));
        let filter = text(format!("/{}", view.filter)).yellow();
        let footer = match self.mode {
            Mode::Typing => place + filter + " ".reversed() + "  Enter keeps it, Esc clears it".dim(),
            _ if view.filter.is_empty() => place + HINTS.dim(),
            _ => place + filter + text("  ") + HINTS.dim(),
        };
        frame.render_widget(footer, bottom);
        drawn.allocation_ids
    }

    /// Breaks to quit.
    pub fn press(&mut self, KeyEvent { code, modifiers, .. }: KeyEvent) -> ControlFlow<()> {
        let control = modifiers.contains(KeyModifiers::CONTROL);
        match (&self.mode, code) {
            (_, KeyCode::Char('c')) if control => return ControlFlow::Break(()),
            _ if control => {}
            (Mode::Typing, _) => self.type_filter(code),
            (Mode::Help, _) => self.mode = Mode::Looking,
            (Mode::Looking, KeyCode::Char('q')) => return ControlFlow::Break(()),
            (Mode::Looking, _) => self.look(code),
        }
        ControlFlow::Continue(())
    }

    fn type_filter(&mut self, code: KeyCode) {
        let (_, view) = &mut self.tabs[self.current];
        view.first_row = 0;
        match code {
            KeyCode::Char(letter) if view.filter.len() < LONGEST_FILTER => view.filter.push(letter),
            KeyCode::Backspace => _ = view.filter.pop(),
            KeyCode::Enter => self.mode = Mode::Looking,
            KeyCode::Esc => (view.filter, self.mode) = (String::new(), Mode::Looking),
            _ => {}
        }
    }

    /// Drawing brings a row that is past the end back to it.
    fn look(&mut self, code: KeyCode) {
        use KeyCode::*;
        let count = self.tabs.len();
        let (_, View { filter, sort, reversed, first_row }) = &mut self.tabs[self.current];
        match code {
            Right | Tab => self.current = (self.current + 1) % count,
            Left | BackTab => self.current = (self.current + count - 1) % count,
            Char(digit @ '1'..='9') => {
                self.current =
                    Some(digit as usize - '1' as usize).filter(|&at| at < count).unwrap_or(self.current)
            }
            Down | Char('j') => *first_row = first_row.saturating_add(1),
            Up | Char('k') => *first_row = first_row.saturating_sub(1),
            PageDown | Char(' ') => *first_row = first_row.saturating_add(self.page),
            PageUp => *first_row = first_row.saturating_sub(self.page),
            Home | Char('g') => *first_row = 0,
            End | Char('G') => *first_row = usize::MAX,
            Char('s') => (*sort, *reversed, *first_row) = (*sort + 1, false, 0),
            Char('r') => (*reversed, *first_row) = (!*reversed, 0),
            Char('/') => self.mode = Mode::Typing,
            Esc => filter.clear(),
            Char('?' | 'h') | F(1) => self.mode = Mode::Help,
            _ => {}
        }
    }
}
