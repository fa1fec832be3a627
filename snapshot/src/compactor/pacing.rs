//! Keeps a table that goes stale again and again from burdening the source.
//!
//! | copied again | after at least |
//! | --- | --- |
//! | the first time | no pause |
//! | while a caller waits | as long as the last copy took, and 0.1 s doubling to 6.4 s |
//! | with nobody waiting | 20 times as long as the last copy took, and a minute |

use std::time::{Duration, Instant};

use foldhash::HashMap;
use rowbus_model::TableName;

const UNASKED_PAUSE: Duration = Duration::from_mins(1);

/// One reading of a table's rows or definition.
pub struct Attempt {
    pub table: TableName,
    pub took: Duration,
    /// The table had been copied before, or tried.
    pub is_repeat: bool,
    /// The source or the link failed, so the log is not to blame if it is still stale.
    pub failed: bool,
}

struct History {
    /// Repeats in a row that a caller could not wait for.
    streak: u32,
    setbacks: u32,
    allowed_at: Instant,
    due_at: Instant,
}

#[derive(Default)]
pub struct Pacing {
    tables: HashMap<TableName, History>,
    pruned_at: Option<Instant>,
}

impl Pacing {
    /// For a caller who waits.
    pub fn is_allowed(&self, table: &TableName) -> bool {
        self.tables.get(table).is_none_or(|history| history.allowed_at <= Instant::now())
    }

    /// With nobody waiting.
    pub fn is_due(&self, table: &TableName) -> bool {
        self.tables.get(table).is_none_or(|history| history.due_at <= Instant::now())
    }

    /// Whether inexact copies of it have come to nothing.
    pub fn needs_exact(&self, table: &TableName) -> bool {
        self.tables.get(table).is_some_and(|history| history.setbacks >= 3)
    }

    /// `is_spoiled` if the table was not fresh in the generation that the attempt was for.
    pub fn note(&mut self, attempt: Attempt, is_spoiled: bool) {
        let now = Instant::now();
        if self.pruned_at.is_none_or(|at| at + UNASKED_PAUSE < now) {
            self.tables.retain(|_, history| history.due_at + UNASKED_PAUSE > now);
            self.pruned_at = Some(now);
        }
        if !attempt.is_repeat && !is_spoiled {
            return;
        }
        let before = self.tables.get(&attempt.table);
        let streak = before.filter(|history| history.due_at > now).map_or(0, |history| history.streak + 1);
        // A failed read may be mere bad luck, and an exact copy holds a view for long.
        let setback = if attempt.failed { 1 } else { 3 };
        let setbacks = if is_spoiled { before.map_or(0, |history| history.setbacks) + setback } else { 0 };
        let allowed_at = now + attempt.took.max(Duration::from_millis(100 << streak.min(6)));
        // Until it has had an exact try, a table that is not there yet is worth another copy soon.
        let is_owed = is_spoiled && setbacks <= 3;
        let due_at = if is_owed { allowed_at } else { now + UNASKED_PAUSE.max(20 * attempt.took) };
        self.tables.insert(attempt.table, History { streak, setbacks, allowed_at, due_at });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repeats_are_held_back_and_a_spoiled_one_turns_exact() {
        let (mut pacing, table) = (Pacing::default(), TableName::new("shop", "orders"));
        let attempt = |is_repeat, failed| Attempt { table: table.clone(), took: UNASKED_PAUSE, is_repeat, failed };
        pacing.note(attempt(false, false), false);
        assert!(pacing.is_allowed(&table) && pacing.is_due(&table));
        pacing.note(attempt(true, false), false);
        assert!(!pacing.is_allowed(&table) && !pacing.is_due(&table));
        pacing.note(attempt(true, true), true);
        assert!(!pacing.needs_exact(&table));
        pacing.note(attempt(true, false), true);
        assert!(pacing.needs_exact(&table));
    }
}
