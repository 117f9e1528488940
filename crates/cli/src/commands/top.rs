//! `allot top`: the cluster, live, in the terminal.
//!
//! The [`feed`] keeps a [`model`] current. The [`screen`] draws it, as one of the [`tabs`], each of which is
//! a [`sheet`]. All of them take turns on one thread.

mod feed;
mod header;
mod model;
mod screen;
mod sheet;
mod tabs;
mod terminal;

use std::cell::RefCell;
use std::io::{IsTerminal, stdin, stdout};
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, timeout};

use self::{model::Model, screen::Screen, terminal::Terminal};
use crate::{args::connect::ClientArgs, exit::bad_input, process::signals};

const EXAMPLES: &str = "\
It shows nodes, allocations, events, the queue, bookings and jobs as they change. Press ? for the keys, and q to quit.

Examples:
  allot top
  allot top --broker head:7411";

/// Looks live, and leaves a changing row readable. A key is answered at once.
const FRAME: Duration = Duration::from_millis(250);
/// Work that repeats rests this many times as long as it took, so a huge cluster is shown less often.
const REST: u32 = 5;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_arg("json", |json| json.hide(true)))]
pub struct Args {
    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(Args { connection }: Args) -> anyhow::Result<()> {
    if connection.json || !stdin().is_terminal() || !stdout().is_terminal() {
        return Err(bad_input(
            "`allot top` needs a terminal, and has no JSON; for a pipe or a script, use `allot status`, \
             `allot nodes`, `allot allocations` or `allot watch --snapshot --json`",
        ));
    }
    let client = connection.client();
    // A wrong address or credential is told here, as by any other command.
    let model = RefCell::new(Model::new(&connection.brokers, client.caller().await?, client.status().await?));
    let ended = signals::shutdown()?;
    let (mut hangup, mut quit) = (signal(SignalKind::hangup())?, signal(SignalKind::quit())?);
    let mut terminal = Terminal::take().context("cannot use the terminal")?;
    tokio::select! {
        biased;
        () = ended.cancelled() => {}
        _ = hangup.recv() => {}
        _ = quit.recv() => {}
        shown = show(&mut terminal, &model) => shown.context("cannot use the terminal")?,
        refused = feed::run(&client, &model) => return Err(refused.into()),
    }
    Ok(())
}

/// Until the user quits.
async fn show(terminal: &mut Terminal, model: &RefCell<Model>) -> std::io::Result<()> {
    let mut screen = Screen::new(tabs::all());
    loop {
        let began = Instant::now();
        terminal.draw(|frame| {
            let in_view = screen.draw(frame, &model.borrow());
            model.borrow_mut().in_view = in_view;
        })?;
        let Ok(inputs) = timeout(rest(FRAME, began), terminal.inputs()).await else { continue };
        for key in inputs?.iter().filter_map(|input| input.as_key_press_event()) {
            if screen.press(key) == ControlFlow::Break(()) {
                return Ok(());
            }
        }
    }
}

/// The pause after work that `began` then.
fn rest(least: Duration, began: Instant) -> Duration {
    least.max(began.elapsed() * REST)
}
