//! Decides when to make a generation, and what to copy for it.
//!
//! A round folds the log to its head, which shows what is stale. If some of that is due, it copies it and folds on,
//! just as far as the copies need. The exact copy is taken last, so the second fold ends at its very position: even a
//! table that goes stale all the time is fresh in that generation.

mod copier;
mod pacing;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use copier::Copier;
use pacing::Pacing;
use rowbus_model::{Fault, Position, Result, Selection, TableName};
use rowbus_net::{Backoff, Copy};

use crate::bench::{Bench, Budget};
use crate::fold::{Graft, fold};
use crate::generation::Generation;
use crate::log::Log;
use crate::session::{End, Session};
use crate::shelf::{Need, Resync};

/// Unasked, it compacts late, so as not to compete with a replicator that is catching up: when the unfolded log has
/// this size and a quarter of the rows', or this age.
const UNFOLDED_BYTES: u64 = 256 << 20;
const UNFOLDED_AGE: Duration = Duration::from_mins(10);
/// Log that came in faster than this was a backlog, which replicators are still applying.
const BURST: Duration = Duration::from_secs(30);

/// Why a round did not finish.
enum Stop {
    Fault(Fault),
    LogLost,
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

pub struct Compactor<'a> {
    session: &'a Session,
    log: &'a Arc<Log>,
    pacing: Pacing,
    /// When the log was first seen to be ahead of the newest generation.
    behind_since: Option<Instant>,
}

impl<'a> Compactor<'a> {
    pub fn new(session: &'a Session, log: &'a Arc<Log>) -> Self {
        Self { session, log, pacing: Pacing::default(), behind_since: None }
    }

    pub async fn run(mut self, mut first_copy: Option<(Selection, Copy)>) -> End {
        let part = &self.session.part;
        let mut backoff = Backoff::default();
        loop {
            let outcome = match first_copy.take() {
                Some((selection, copy)) => self.copy(selection, Some(copy)).await.map(|()| true),
                None => self.round().await,
            };
            let fault = match outcome {
                Ok(_) => None,
                Err(Stop::LogLost) => return End::StartOver("the log store is damaged"),
                Err(Stop::Fault(ref fault)) => Some(part.unless_upstream_halted(fault.clone()).await),
            };
            if let Some(halt) = fault.as_ref().filter(|fault| fault.is_halt()) {
                return End::Halt(Fault::halt(format!("{halt}. Then restart it, or run `rowbus resync snapshot`")));
            }
            part.report(|activity| (activity.copying, activity.compactor_fault) = (false, fault));
            if let Ok(false) = outcome {
                backoff.reset();
                // A waiting caller's tables may come due at any moment.
                let pause = Duration::from_millis(if part.shelf.needs().is_empty() { 1000 } else { 25 });
                tokio::time::timeout(pause, part.shelf.work.notified()).await.ok();
            } else {
                backoff.wait().await;
            }
        }
    }

    fn newest(&self) -> Result<Arc<Generation>, Stop> {
        self.session.part.shelf.newest().ok_or(Stop::LogLost)
    }

    /// False if there was nothing to do.
    async fn round(&mut self) -> Result<bool, Stop> {
        let shelf = &self.session.part.shelf;
        let (orders, newest) = (shelf.take_orders(), self.newest()?);
        if orders.is_empty() && !self.is_time_to_fold(&newest) && self.due(&newest).is_none() {
            return Ok(false);
        }
        let newest = self.fold_all(&newest, &orders).await?;
        orders.into_iter().for_each(|order| _ = order.accepted.send(()));
        if let Some(selection) = self.due(&newest) {
            self.copy(selection, None).await?;
        }
        Ok(true)
    }

    fn is_time_to_fold(&mut self, newest: &Generation) -> bool {
        let (shelf, head) = (&self.session.part.shelf, self.log.head());
        let is_narrowed = newest.known.as_ref().is_some_and(|known| !self.log.scope().covers(known));
        if newest.position.covers(&head) {
            self.behind_since = None;
            return is_narrowed;
        }
        let mut wanted = shelf.needs().into_iter().filter_map(|need| need.at_least).chain(shelf.pressed_to());
        let behind_for = self.behind_since.get_or_insert_with(Instant::now).elapsed();
        let unfolded = self.log.total_bytes().saturating_sub(newest.folded_bytes);
        is_narrowed
            || wanted.any(|position| head.covers(&position) && !newest.position.covers(&position))
            || (unfolded > UNFOLDED_BYTES.max(newest.bytes() / 4) && behind_for > BURST)
            || behind_for > UNFOLDED_AGE
    }

    /// What to ask the source for now, if anything. It always reaches every database, and the tables not yet known.
    fn due(&self, newest: &Generation) -> Option<Selection> {
        let (scope, head) = (self.log.scope(), self.log.head());
        let unfit: Vec<&TableName> = newest.unfit().collect();
        let mut names: BTreeSet<_> = unfit.iter().copied().filter(|name| self.pacing.is_due(name)).collect();
        let is_in_reach = |need: &Need| need.at_least.as_ref().is_none_or(|position| head.covers(position));
        for need in self.session.part.shelf.needs().into_iter().filter(is_in_reach) {
            // They must be fresh at one position, so they are copied together.
            let wanted = unfit.iter().copied().filter(|name| need.tables.matches(name));
            if wanted.clone().all(|name| self.pacing.is_allowed(name)) {
                names.extend(wanted);
            }
        }
        (!names.is_empty() || !newest.knows(&scope)).then(|| Selection {
            names: names.into_iter().cloned().collect(),
            scope: Some(scope),
            but_not: newest.known.clone(),
        })
    }

    async fn fold_all(&mut self, newest: &Arc<Generation>, orders: &[Resync]) -> Result<Arc<Generation>, Stop> {
        let (folded_bytes, head) = (self.log.total_bytes(), self.log.head());
        let is_sound = newest.tables.values().all(|table| !table.is_damaged());
        let is_carried = newest.known.as_ref().is_none_or(|known| self.log.scope().covers(known));
        if orders.is_empty() && is_sound && is_carried && newest.position.covers(&head) {
            return Ok(newest.clone());
        }
        let mut base = Generation { folded_bytes, ..Generation::clone(newest) };
        for order in orders {
            match &order.tables {
                Some(tables) => {
                    base.stale.extend(base.tables.extract_if(.., |name, _| tables.matches(name)).map(|(name, _)| name));
                }
                None => base = Generation { folded_bytes, ..Generation::empty(base.position) },
            }
            self.pacing = Pacing::default();
        }
        self.behind_since = None;
        self.publish(base, Vec::new(), vec![head], self.bench().await?).await
    }

    /// `opened` is a copy of the selection that starts at the newest generation.
    async fn copy(&mut self, selection: Selection, opened: Option<Copy>) -> Result<(), Stop> {
        let (part, base, bench) = (&self.session.part, self.newest()?, self.bench().await?);
        part.report(|activity| activity.copying = true);
        let copier = Copier::new(self.session, &bench, &base, &self.pacing);
        let copied = copier.copy(selection, opened, self.log.head()).await?;

        let has_all = |_: &_| copied.bounds.iter().all(|bound| self.log.head().covers(bound));
        part.log.subscribe().wait_for(has_all).await.map_err(|_| Stop::LogLost)?;
        let newest = self.publish(Generation::clone(&base), copied.grafts, copied.bounds, bench).await?;

        let unfit: BTreeSet<&TableName> = newest.unfit().collect();
        for attempt in copied.attempts {
            let is_spoiled = unfit.contains(&attempt.table);
            self.pacing.note(attempt, is_spoiled);
        }
        copied.fault.map_or(Ok(()), |fault| Err(fault.into()))
    }

    async fn bench(&self) -> Result<Bench> {
        let (store, stop) = (self.session.part.store.clone(), self.session.stop.clone());
        self.session.blocking(move || Bench::new(store, Budget::default(), stop)).await
    }

    async fn publish(
        &self,
        base: Generation,
        grafts: Vec<Graft>,
        goal: Vec<Position>,
        bench: Bench,
    ) -> Result<Arc<Generation>, Stop> {
        let (shelf, log, started) = (self.session.part.shelf.clone(), self.log.clone(), Instant::now());
        let work = move || {
            let Some(next) = fold(&base, &log, grafts, &goal, &bench)? else { return Ok(None) };
            log.save()?;
            next.save(&bench.store)?;
            Ok(Some(shelf.publish(next)))
        };
        let next = self.session.blocking(work).await?.ok_or(Stop::LogLost)?;
        let (position, stale, took) = (&next.position, next.stale.len(), started.elapsed());
        tracing::debug!(%position, bytes = next.bytes(), stale, ?took, "made a generation");
        Ok(next)
    }
}
