//! All that the user sees. Results go to standard output; logs, complaints and progress bars share standard error.

use std::convert::Infallible;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressState, ProgressStyle};
use rowbus_net::{Address, Reporter, Status};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub const REDRAW_EVERY: Duration = Duration::from_millis(200);
/// Away from a terminal.
const LOG_PROGRESS_EVERY: Duration = Duration::from_secs(10);

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub fn is_terminal() -> bool {
    io::stderr().is_terminal()
}

/// A reader that has gone, as `head` does, is no failure.
pub fn print(text: &str) {
    writeln!(io::stdout(), "{text}").ok();
}

pub fn print_json(value: &impl serde::Serialize) {
    print(&serde_json::to_string_pretty(value).expect("documents have only text for keys"));
}

pub fn tell(text: &str) {
    writeln!(AboveBars, "{text}").ok();
}

/// `ROWBUS_LOG` replaces the filter, as in `rowbus=debug`.
pub fn start_logging() {
    let chosen = std::env::var("ROWBUS_LOG").ok().and_then(|filter| filter.parse().ok());
    let filter = chosen.unwrap_or_else(|| Targets::new().with_default(Level::ERROR).with_target("rowbus", Level::INFO));
    let colour = is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_ansi(colour).with_writer(|| AboveBars);
    tracing_subscriber::registry().with(lines.log_internal_errors(false)).with(filter).init();
}

struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        BARS.suspend(|| io::stderr().write_all(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub async fn show_copies(parts: &[(Reporter, Address)]) -> Infallible {
    let mut bars: Vec<_> = parts.iter().map(|(reporter, _)| (reporter, CopyBar::new(reporter.part()))).collect();
    loop {
        tokio::time::sleep(REDRAW_EVERY).await;
        bars.iter_mut().for_each(|(reporter, bar)| bar.show(&reporter.status()));
    }
}

/// One part's copy: a bar on a terminal, and elsewhere a line in the log now and then.
pub struct CopyBar {
    part: String,
    /// With the time of its last log line.
    bar: Option<(ProgressBar, Instant)>,
}

impl CopyBar {
    pub fn new(part: &str) -> Self {
        Self { part: part.into(), bar: None }
    }

    pub fn show(&mut self, status: &Status) {
        let Some(copy) = status.copy else { return self.bar = None };
        let (bar, logged_at) = self.bar.get_or_insert_with(|| (new_bar(&self.part, copy.rows), Instant::now()));
        bar.set_length(copy.estimated_rows);
        bar.set_position(copy.rows);
        if !is_terminal() && logged_at.elapsed() >= LOG_PROGRESS_EVERY {
            *logged_at = Instant::now();
            let (rows, of_about, rows_per_second) = (copy.rows, copy.estimated_rows, bar.per_sec() as u64);
            tracing::info!(part = %self.part, rows, of_about, rows_per_second, "{}", status.state);
        }
    }
}

fn new_bar(part: &str, rows: u64) -> ProgressBar {
    let rate = |state: &ProgressState, out: &mut dyn std::fmt::Write| {
        write!(out, "{}", indicatif::HumanCount(state.per_sec() as u64)).ok();
    };
    let style =
        ProgressStyle::with_template("{prefix:10} {wide_bar} {human_pos}/~{human_len} rows, {rate}/s, {eta} left");
    let style = style.expect("the template is valid").with_key("rate", rate);
    let bar = BARS.add(ProgressBar::no_length().with_style(style).with_prefix(part.to_owned()).with_position(rows));
    // Rows that were copied before the bar appeared do not count towards the rate.
    bar.reset_eta();
    bar.with_finish(ProgressFinish::AndClear)
}

/// Lines of left-aligned columns.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.chars().count()))
            .collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
