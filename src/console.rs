//! All that the user sees. Results go to standard output; logs, complaints and progress bars share standard error.

use std::convert::Infallible;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanDuration, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use rowbus_net::{Address, CopyProgress, Reporter, Status};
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
    watch: Option<Watch>,
}

/// A copy, since it was first seen. Earlier rows do not count towards the rate.
struct Watch {
    bar: ProgressBar,
    since: Instant,
    first_rows: u64,
    logged_at: Instant,
}

impl CopyBar {
    pub fn new(part: &str) -> Self {
        Self { part: part.into(), watch: None }
    }

    pub fn show(&mut self, status: &Status) {
        // Fewer rows than before belong to another copy.
        self.watch.take_if(|watch| status.copy.is_none_or(|copy| copy.rows < watch.bar.position()));
        let Some(CopyProgress { rows, estimated_rows }) = status.copy else { return };
        let watch = self.watch.get_or_insert_with(|| Watch::new(&self.part, rows));
        let rate = (rows.saturating_sub(watch.first_rows) as f64 / watch.since.elapsed().as_secs_f64()) as u64;
        let pace = estimated_rows.saturating_sub(rows).checked_div(rate).map(|seconds| {
            format!(", {} rows/s, {:#} left", HumanCount(rate), HumanDuration(Duration::from_secs(seconds)))
        });
        watch.bar.update(|bar| {
            bar.set_len(estimated_rows);
            bar.set_pos(rows);
        });
        watch.bar.set_message(pace.unwrap_or_default());
        if !is_terminal() && watch.logged_at.elapsed() >= LOG_PROGRESS_EVERY {
            watch.logged_at = Instant::now();
            tracing::info!(part = %self.part, rows, estimated_rows, rows_per_second = rate, "{}", status.state);
        }
    }
}

impl Watch {
    fn new(part: &str, first_rows: u64) -> Self {
        let style = ProgressStyle::with_template("{prefix:10} {wide_bar} {human_pos} of about {human_len}{msg}");
        let bar = ProgressBar::hidden().with_style(style.expect("the template is valid")).with_prefix(part.to_owned());
        let now = Instant::now();
        Self { bar: BARS.add(bar.with_finish(ProgressFinish::AndClear)), since: now, first_rows, logged_at: now }
    }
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
