//! The newest generation, those that are leased, and the callers who wait for another.
//!
//! A waiting caller gets its lease in the same step that publishes a generation which suits it. So it cannot miss a
//! table that is fresh for one generation only.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use foldhash::HashMap;
use parking_lot::Mutex;
use rowbus_model::{Fault, Patterns, Position, Result, Selection};
use tokio::sync::{Notify, oneshot};

use crate::generation::Generation;

#[derive(Clone)]
pub struct Need {
    pub tables: Selection,
    pub at_least: Option<Position>,
}

impl Need {
    fn is_met_by(&self, generation: &Generation) -> bool {
        generation.serves(&self.tables, self.at_least.as_ref())
    }
}

/// An operator's order to copy some tables again, or all.
pub struct Resync {
    pub tables: Option<Patterns>,
    /// Once no generation offers their old rows.
    pub accepted: oneshot::Sender<()>,
}

#[derive(Default)]
struct State {
    newest: Option<Arc<Generation>>,
    /// With the time of their last use.
    leases: HashMap<u64, (Arc<Generation>, Instant)>,
    last_lease: u64,
    waiting: Vec<(Need, oneshot::Sender<Lease>)>,
    resyncs: Vec<Resync>,
    /// The log is at a limit, and cannot be trimmed until a generation covers this.
    pressed_to: Option<Position>,
}

#[derive(Default)]
pub struct Shelf {
    state: Mutex<State>,
    /// There may be new work for the compactor or, during a halt, for the session.
    pub work: Notify,
}

/// Keeps a generation, and the log after it, until it is dropped or lapses.
pub struct Lease {
    shelf: Arc<Shelf>,
    pub id: u64,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shelf.state.lock().leases.remove(&self.id);
    }
}

impl Shelf {
    pub fn newest(&self) -> Option<Arc<Generation>> {
        self.state.lock().newest.clone()
    }

    /// It must have been saved.
    pub fn publish(self: &Arc<Self>, generation: Generation) -> Arc<Generation> {
        let generation = Arc::new(generation);
        self.state.lock().newest = Some(generation.clone());
        self.hand_out();
        generation
    }

    /// For a start from nothing. Callers go on waiting.
    pub fn clear(&self) {
        let mut state = self.state.lock();
        (state.newest, state.pressed_to) = (None, None);
        state.leases.clear();
    }

    pub async fn lease(self: &Arc<Self>, need: Need) -> Result<Lease> {
        let (sender, lease) = oneshot::channel();
        self.state.lock().waiting.push((need, sender));
        self.hand_out();
        self.work.notify_one();
        lease.await.map_err(|_| Fault::retry("the Snapshot is stopping"))
    }

    fn hand_out(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.waiting.retain(|(_, sender)| !sender.is_closed());
        let Some(newest) = state.newest.clone() else { return };
        let served: Vec<_> = state.waiting.extract_if(.., |(need, _)| need.is_met_by(&newest)).collect();
        // Numbers follow the clock, so that a lease from before a restart never names another generation.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let first = now.max(state.last_lease + 1);
        for id in (first..).take(served.len()) {
            state.leases.insert(id, (newest.clone(), Instant::now()));
            state.last_lease = id;
        }
        drop(state);
        for (id, (_, sender)) in (first..).zip(served) {
            sender.send(Lease { shelf: self.clone(), id }).ok();
        }
    }

    /// Counts as a use of the lease.
    pub fn leased(&self, lease: u64) -> Result<Arc<Generation>> {
        let mut state = self.state.lock();
        let (generation, used) = state.leases.get_mut(&lease).ok_or_else(|| Fault::retry("the lease has ended"))?;
        *used = Instant::now();
        Ok(generation.clone())
    }

    pub fn needs(&self) -> Vec<Need> {
        let state = self.state.lock();
        state.waiting.iter().filter(|(_, sender)| !sender.is_closed()).map(|(need, _)| need.clone()).collect()
    }

    /// The positions from which the log must be kept.
    pub fn positions(&self) -> Vec<Position> {
        let state = self.state.lock();
        let generations = state.newest.iter().chain(state.leases.values().map(|(generation, _)| generation));
        generations.map(|generation| generation.position.clone()).collect()
    }

    /// Clears the way for trimming the log up to a position: asks for a compaction, and ends the idle leases.
    pub fn press(&self, to: Position, idle: Duration) {
        let mut state = self.state.lock();
        state.leases.retain(|_, (generation, used)| used.elapsed() < idle || generation.position.covers(&to));
        state.pressed_to = Some(to);
        self.work.notify_one();
    }

    pub fn pressed_to(&self) -> Option<Position> {
        self.state.lock().pressed_to.clone()
    }

    pub fn order(&self, resync: Resync) {
        self.state.lock().resyncs.push(resync);
        self.work.notify_one();
    }

    pub fn take_orders(&self) -> Vec<Resync> {
        std::mem::take(&mut self.state.lock().resyncs)
    }
}
