//! Works out the cascades that the binlog leaves out.
//!
//! A cascade finds its children by the foreign key, and runs are not sorted by that. So changes wait in a batch, from
//! the first one that can cascade. The batch is replayed in memory over the stored rows that it is known to reach. A
//! replay that looks for children which were never loaded notes them; one scan of each such table loads them all, and
//! the replay starts again. A replay that missed nothing has seen every row that the source's cascades saw, so it is
//! exact. A batch thus costs one scan for each level of its cascades, however many changes it has.

mod replay;
mod ties;

use std::collections::BTreeSet;

use bytes::Bytes;
use replay::{Reached, Replay, Step};
use rowbus_model::{Result, Row, RowChange, TableName};
pub use ties::Ties;

use crate::bench::Bench;
use crate::rows::Draft;

/// Servers stop at 15 levels. A batch that needs far more replays is split.
const MAX_REPLAYS: usize = 40;

/// Where cascades find their tables.
pub trait Drafts {
    /// The table is one that the [`Ties`] were made from.
    fn draft(&mut self, name: &TableName) -> &mut Draft;
}

#[derive(Default)]
pub struct Batch {
    steps: Vec<Step>,
    memory: usize,
}

impl Batch {
    pub fn memory(&self) -> usize {
        self.memory
    }

    /// True if the batch will write the change. Otherwise the caller does.
    pub fn offer(&mut self, ties: &Ties, change: &RowChange) -> bool {
        let Some(node) = ties.node(&change.shape.name) else { return false };
        let fires = change.cascades && ties.fires(node, change.before.as_deref(), change.after.as_deref());
        let deferred = ties.is_child(node) && (fires || !self.steps.is_empty());
        if fires || deferred {
            // A row of a frame would hold on to all of it.
            let own = |row: &Option<Row>| row.as_deref().map(Bytes::copy_from_slice);
            let step = Step { node, before: own(&change.before), after: own(&change.after), fires };
            self.memory += step.memory();
            self.steps.push(step);
        }
        deferred
    }

    /// Writes the changes and their cascades. Returns the tables for which that could not be done exactly.
    pub fn resolve(self, ties: &Ties, drafts: &mut impl Drafts, bench: &Bench) -> Result<Vec<TableName>> {
        let mut spoiled = BTreeSet::new();
        let mut pending = vec![&self.steps[..]];
        while let Some(steps) = pending.pop() {
            if resolve_together(steps, ties, drafts, bench, &mut spoiled)? {
                continue;
            }
            match steps {
                [only] => spoiled.extend(ties.reach_of(only.node)),
                _ => pending.extend([&steps[steps.len() / 2..], &steps[..steps.len() / 2]]),
            }
        }
        Ok(spoiled.into_iter().map(|node| ties.nodes[node].name.clone()).collect())
    }
}

/// False, with nothing written, if the steps reach more rows than fit in memory.
fn resolve_together(
    steps: &[Step],
    ties: &Ties,
    drafts: &mut impl Drafts,
    bench: &Bench,
    spoiled: &mut BTreeSet<usize>,
) -> Result<bool> {
    let mut reached = Reached::new(ties);
    for _ in 0..MAX_REPLAYS {
        bench.go_on()?;
        let mut replay = Replay::new(ties, &reached, spoiled.clone());
        steps.iter().for_each(|step| replay.step(step));
        if !replay.has_missed() {
            *spoiled = replay.write(drafts, bench)?;
            return Ok(true);
        }
        let missed = replay.into_missed();
        if !reached.load(ties, missed, drafts, bench)? {
            return Ok(false);
        }
    }
    Ok(false)
}
