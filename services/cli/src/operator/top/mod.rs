//! `hearth top`: the pool, live. It outlasts a gateway that goes away, and says so meanwhile.

mod nodes;
mod screen;

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use hearth_proto::v1::{GetPoolRequest, GetPoolResponse};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, timeout};

use self::screen::Screen;
use super::{Admin, ReportOptions, connect, pool, units};
use crate::client::explain;
use crate::output;

/// On top of the time that the gateway waits for its workers.
const PATIENCE: Duration = Duration::from_secs(5);
const PAGE_ROWS: isize = 10;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    report: ReportOptions,
    /// The time between two reports
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = units::parse_time)]
    interval: Duration,
}

enum Input {
    Report(anyhow::Result<GetPoolResponse>),
    Terminal(io::Result<Event>),
}

pub async fn run(Args { report: options, interval }: Args) -> anyhow::Result<()> {
    ensure!(
        options.json || io::stdout().is_terminal(),
        "`hearth top` needs a terminal. Use --json for a stream, or `hearth pool` for a table"
    );
    // A wrong address or key is an error, not a screen.
    let first = options.pool().await?;
    let (sender, mut inputs) = mpsc::channel(16);
    tokio::spawn(poll(
        connect(&options.server).await?,
        options.wait_ms(),
        interval,
        sender.clone(),
    ));
    if options.json {
        output::print_json(&pool::to_json(&first))?;
        while let Some(Input::Report(report)) = inputs.recv().await {
            output::print_json(&pool::to_json(&report?))?;
        }
        return Ok(());
    }

    let signal = hearth_cluster::shutdown_on_signal()?;
    let mut terminal = ratatui::try_init()?;
    std::thread::spawn(
        move || while sender.blocking_send(Input::Terminal(event::read())).is_ok() {},
    );
    let screen = Screen::new(options.server.endpoint.clone(), first, Instant::now());
    let shown = signal.run_until_cancelled(show(&mut terminal, screen, inputs)).await;
    ratatui::restore();
    shown.unwrap_or(Ok(()))
}

async fn poll(mut admin: Admin, wait_ms: u32, interval: Duration, inputs: mpsc::Sender<Input>) {
    let mut ticks = tokio::time::interval(interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks.reset();
    let patience = PATIENCE + Duration::from_millis(wait_ms.into());
    loop {
        ticks.tick().await;
        let report = match timeout(patience, admin.get_pool(GetPoolRequest { wait_ms })).await {
            Ok(answer) => answer.map(tonic::Response::into_inner).map_err(explain),
            Err(_) => Err(anyhow!("the gateway does not answer")),
        };
        if inputs.send(Input::Report(report)).await.is_err() {
            return;
        }
    }
}

async fn show(
    terminal: &mut DefaultTerminal,
    mut screen: Screen,
    mut inputs: mpsc::Receiver<Input>,
) -> anyhow::Result<()> {
    loop {
        terminal.draw(|frame| screen.draw(frame))?;
        match inputs.recv().await {
            Some(Input::Report(report)) => screen.update(report, Instant::now()),
            Some(Input::Terminal(event)) => {
                if event?.as_key_press_event().is_some_and(|key| !press(&mut screen, key)) {
                    return Ok(());
                }
            }
            None => return Ok(()),
        }
    }
}

/// Returns whether to go on.
fn press(screen: &mut Screen, key: KeyEvent) -> bool {
    match key.code {
        KeyCode::Char('q') | KeyCode::Esc => return false,
        KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
        KeyCode::Tab | KeyCode::Right => screen.switch(1),
        KeyCode::BackTab | KeyCode::Left => screen.switch(-1),
        KeyCode::Down | KeyCode::Char('j') => screen.scroll(1),
        KeyCode::Up | KeyCode::Char('k') => screen.scroll(-1),
        KeyCode::PageDown => screen.scroll(PAGE_ROWS),
        KeyCode::PageUp => screen.scroll(-PAGE_ROWS),
        _ => {}
    }
    true
}
