//! Gives a running part a command, and waits for the answer.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use rowbus_model::Fault;
use rowbus_net::{Answer, Command, Remote, State};

use crate::console::{self, CopyBar};
use crate::failure::Failure;

/// A part that is starting answers within moments, and scripts wait on that. One that stays away is asked less often.
const PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(500));

/// With no `--timeout`, how long a command may keep failing while the part is not busy with a copy.
const PATIENCE: Duration = Duration::from_secs(60);
/// The same when the part is not even there, for all commands but those that wait for it by their nature.
const PATIENCE_WITH_ABSENCE: Duration = Duration::from_secs(5);

/// For commands whose only answer is that they are done.
pub async fn order(part: &Remote, command: Command, timeout: Option<Duration>) -> Result<(), Failure> {
    ask(part, command, timeout).await.map(drop)
}

pub async fn ask(part: &Remote, command: Command, timeout: Option<Duration>) -> Result<Answer, Failure> {
    let mut setback = None;
    let limit = timeout.unwrap_or(Duration::MAX);
    let answer = tokio::select! {
        answer = tokio::time::timeout(limit, keep_trying(part, &command, timeout.is_none(), &mut setback)) => answer,
        never = show_copy(part) => match never {},
    };
    let ending = match answer {
        Ok(Some(answer)) => return answer.map_err(|halt| Failure::no(halt.during(part.part()))),
        Ok(None) => "gave up".into(),
        Err(_) => format!("timed out after {}", humantime::format_duration(limit)),
    };
    let status = part.status().await;
    let position = status.position.map(|position| format!(" at {position}")).unwrap_or_default();
    let reason = status.error.or(setback).map(|why| format!(": {why}")).unwrap_or_default();
    Err(Failure::No(format!("{ending}; {} is {}{position}{reason}", part.part(), status.state)))
}

/// None if it gives up. `setback` is left with the reason for the last failed try.
async fn keep_trying(
    part: &Remote,
    command: &Command,
    may_give_up: bool,
    setback: &mut Option<String>,
) -> Option<Result<Answer, Fault>> {
    let mut failing_since = None;
    loop {
        match part.command(command).await {
            Err(Fault::Retry(why)) => *setback = Some(why),
            outcome => return Some(outcome),
        }
        let failing_for = failing_since.get_or_insert_with(Instant::now).elapsed();
        if may_give_up && failing_for > PATIENCE_WITH_ABSENCE {
            match part.status().await.state {
                State::Copying | State::Reconciling => failing_since = None,
                State::Unreachable if *command != Command::Compact => return None,
                _ if failing_for > PATIENCE => return None,
                _ => {}
            }
        }
        tokio::time::sleep((failing_for / 20).clamp(PAUSES.0, PAUSES.1)).await;
    }
}

async fn show_copy(part: &Remote) -> Infallible {
    if !console::is_terminal() {
        return std::future::pending().await;
    }
    let mut bar = CopyBar::new(part.part());
    loop {
        tokio::time::sleep(console::REDRAW_EVERY).await;
        bar.show(&part.status().await);
    }
}
