//! Syncs and trims the log, and removes the runs that nothing holds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rowbus_model::{Fault, Result};
use tokio::sync::{Notify, oneshot};

use crate::log::Log;
use crate::session::Session;

/// What a crash loses of the log is fetched again, so it need not be synced often.
const PERIOD: Duration = Duration::from_secs(1);
/// A lease that is not used for this long lapses when it keeps the log from being trimmed.
const IDLE_LEASE: Duration = Duration::from_mins(10);

/// The callers who wait for a sweep.
#[derive(Default)]
pub struct Sweeps {
    wanted: Notify,
    waiting: Mutex<Vec<oneshot::Sender<()>>>,
}

impl Sweeps {
    /// Has one start now, and waits for its end. A halted Snapshot does not sweep, so it gives up in the end.
    pub async fn sweep(&self) {
        let (caller, done) = oneshot::channel();
        self.waiting.lock().push(caller);
        self.wanted.notify_one();
        tokio::time::timeout(10 * PERIOD, done).await.ok();
    }
}

/// Returns only if the store fails.
pub async fn run(session: &Session, log: &Arc<Log>) -> Fault {
    let sweeps = &session.part.sweeps;
    loop {
        tokio::time::timeout(PERIOD, sweeps.wanted.notified()).await.ok();
        let waiting = std::mem::take(&mut *sweeps.waiting.lock());
        let (ours, log) = (session.clone(), log.clone());
        if let Err(fault) = session.blocking(move || sweep(&ours, &log)).await {
            return fault;
        }
        waiting.into_iter().for_each(|caller| _ = caller.send(()));
    }
}

fn sweep(session: &Session, log: &Log) -> Result<()> {
    let part = &session.part;
    if log.save()? {
        part.store.sync()?;
    }
    if let Some(blocked_at) = log.trim(part.limits, &part.shelf.positions())? {
        part.shelf.press(blocked_at, IDLE_LEASE);
    }
    let started = Instant::now();
    while part.store.collect()? && started.elapsed() < PERIOD && !session.stop.is_cancelled() {}
    Ok(())
}
