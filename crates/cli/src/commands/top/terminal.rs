//! Borrows the terminal, and gives it back as it was, however the program ends.

use std::io;
use std::mem::ManuallyDrop;

use ratatui::crossterm::event::{self, Event};
use ratatui::{DefaultTerminal, Frame};
use tokio::sync::mpsc;

/// A paste or a held key is taken this many at a time, with one frame after them.
const INPUTS: usize = 256;

pub struct Terminal {
    /// Its own `Drop` panics when the terminal has gone.
    screen: ManuallyDrop<DefaultTerminal>,
    inputs: mpsc::Receiver<io::Result<Event>>,
}

impl Terminal {
    pub fn take() -> io::Result<Self> {
        // It also sets a hook that leaves the screen before a panic's message is printed.
        let screen = ratatui::try_init().inspect_err(|_| _ = ratatui::try_restore())?;
        let (sender, inputs) = mpsc::channel(INPUTS);
        let terminal = Self { screen: ManuallyDrop::new(screen), inputs };
        std::thread::Builder::new().spawn(move || while sender.blocking_send(event::read()).is_ok() {})?;
        Ok(terminal)
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame<'_>)) -> io::Result<()> {
        self.screen.draw(draw).map(|_| ())
    }

    /// Waits for keys, or a new size. It is cancel safe.
    pub async fn inputs(&mut self) -> io::Result<Vec<Event>> {
        let mut inputs = Vec::new();
        match self.inputs.recv_many(&mut inputs, INPUTS).await {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => inputs.into_iter().collect(),
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // Either fails only if there is no terminal left.
        let _ = self.screen.show_cursor();
        if !std::thread::panicking() {
            let _ = ratatui::try_restore();
        }
    }
}
