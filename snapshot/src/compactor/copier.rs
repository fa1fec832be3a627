//! Reads tables from the source: the first copy and every later one.
//!
//! An inexact copy comes first. It lists the tables, and gives the definitions and the rows that blind upserts can
//! mend. An exact copy follows for the others: tables without a key, tables that cascades reach, and those whose
//! inexact copy was spoiled. A table that only starts cascades needs none, since the log shows all its changes.

use std::time::Instant;

use futures::{StreamExt, TryStreamExt, stream};
use rowbus_model::{Definition, Fault, Position, Result, Selection, TableName};
use rowbus_net::{Copy, CopyRequest, Piece, Progress, Tier};

use super::pacing::{Attempt, Pacing};
use crate::bench::Bench;
use crate::fold::{Content, Graft};
use crate::generation::Generation;
use crate::rows::{Draft, Layout};
use crate::session::Session;

const TABLES_AT_ONCE: usize = 3;

#[derive(Default)]
pub struct Copied {
    pub grafts: Vec<Graft>,
    /// The grafts count at a position that covers them all.
    pub bounds: Vec<Position>,
    pub attempts: Vec<Attempt>,
    /// Why some tables are missing.
    pub fault: Option<Fault>,
}

pub struct Copier<'a> {
    session: &'a Session,
    bench: &'a Bench,
    base: &'a Generation,
    pacing: &'a Pacing,
    copied: Copied,
}

impl<'a> Copier<'a> {
    pub fn new(session: &'a Session, bench: &'a Bench, base: &'a Generation, pacing: &'a Pacing) -> Self {
        Self { session, bench, base, pacing, copied: Copied::default() }
    }

    pub async fn copy(mut self, mut selection: Selection, opened: Option<Copy>, head: Position) -> Result<Copied> {
        let part = &self.session.part;
        // All or none, or two tables that are altered in turn could spoil each other's copy for ever.
        let needs_exact = selection.names.iter().any(|name| self.pacing.needs_exact(name));
        let mut exact = Selection::from_iter(selection.names.extract_if(.., |_| needs_exact));
        let copy = match opened {
            Some(copy) => copy,
            None => self.open(&selection, head, false).await?,
        };
        // The list of tables and the definitions are older than this.
        let listed_by = part.upstreams.fresh_head().await?.position.unwrap_or_else(|| copy.plan.position.clone());
        self.copied.bounds.push(listed_by);
        let needs_exact = |table: &&Definition| table.key().is_empty() || !table.cascade_sources.is_empty();
        let later = copy.plan.tables.iter().map(|(table, _)| table).filter(needs_exact);
        exact.names.extend(later.map(|table| table.name.clone()).filter(|name| !self.holds_rows_of(name)));
        self.read(selection, copy, false, &exact).await?;

        if !exact.is_empty() {
            let latest = self.copied.bounds.iter().reduce(|a, b| if b.covers(a) { b } else { a });
            match self.open(&exact, latest.unwrap_or(&self.base.position).clone(), true).await {
                Ok(copy) => self.read(exact, copy, true, &Selection::default()).await?,
                Err(halt @ Fault::Halt(_)) => return Err(halt),
                Err(fault) => self.copied.fault = Some(fault),
            }
        }
        Ok(self.copied)
    }

    async fn open(&self, tables: &Selection, at_least: Position, exact: bool) -> Result<Copy> {
        let copy =
            self.session.part.copy(CopyRequest { tables: tables.clone(), at_least: Some(at_least), exact }).await?;
        if !copy.plan.position.covers(&self.base.position) {
            return Err(Fault::retry(format!(
                "a copy starts at {}, before {}",
                copy.plan.position, self.base.position
            )));
        }
        Ok(copy)
    }

    fn holds_rows_of(&self, name: &TableName) -> bool {
        self.base.tables.get(name).is_some_and(|table| !table.is_damaged())
    }

    async fn read(&mut self, selection: Selection, mut copy: Copy, exact: bool, later: &Selection) -> Result<()> {
        let (mut tables, mut to_read) = (Vec::new(), Vec::new());
        for (table, rows) in std::mem::take(&mut copy.plan.tables) {
            match (later.matches(&table.name), self.holds_rows_of(&table.name)) {
                (true, _) => tables.push((table, Content::Missing)),
                (false, true) => tables.push((table, Content::Definition)),
                (false, false) => to_read.push((table, rows)),
            }
        }
        let progress = self.session.part.reporter.progress(to_read.iter().map(|(_, rows)| rows).sum());
        let mut unread = selection.names.clone();
        unread.retain(|name| !later.matches(name));

        let (session, bench) = (self.session, self.bench);
        let reads = stream::iter(to_read).map(|(table, _)| {
            let (copy, progress) = (&copy, &progress);
            async move { (Instant::now(), read_rows(session, bench, copy, &table, progress).await, table) }
        });
        let mut reads = reads.buffer_unordered(TABLES_AT_ONCE);
        while let Some((started, outcome, table)) = reads.next().await {
            let is_repeat = self.base.stale.contains(&table.name);
            let (name, failed) = (table.name.clone(), outcome.is_err());
            unread.remove(&name);
            self.copied.attempts.push(Attempt { table: name, took: started.elapsed(), is_repeat, failed });
            match outcome {
                Ok((draft, upper)) => {
                    self.add_bound(&upper);
                    tables.push((table, Content::Rows { draft: Box::new(draft), upper }));
                }
                Err(halt @ Fault::Halt(_)) => return Err(halt),
                Err(fault) => {
                    self.copied.fault = Some(fault);
                    tables.push((table, Content::Missing));
                }
            }
        }
        drop(reads);
        let brief = |table| Attempt { table, took: Default::default(), is_repeat: true, failed: false };
        self.copied.attempts.extend(unread.into_iter().map(brief));
        let (lower, databases) = (copy.plan.position, copy.plan.databases);
        self.add_bound(&lower);
        self.copied.grafts.push(Graft { selection, lower, exact, databases, tables });
        Ok(())
    }

    fn add_bound(&mut self, new: &Position) {
        let bounds = &mut self.copied.bounds;
        if !bounds.iter().any(|bound| bound.covers(new)) {
            bounds.retain(|bound| !new.covers(bound));
            bounds.push(new.clone());
        }
    }
}

/// Sorts the rows into scratch space. The position is the copy's upper bound.
async fn read_rows(
    session: &Session,
    bench: &Bench,
    copy: &Copy,
    table: &Definition,
    progress: &Progress,
) -> Result<(Draft, Position)> {
    let mut draft = Draft::new(Layout::of(table), Vec::new());
    let mut pieces = copy.read(&table.name).await?;
    loop {
        let piece = pieces.try_next().await?.ok_or_else(|| Fault::retry("the rows stopped early"))?;
        let (bench, block) = (bench.clone(), if let Piece::Rows(block) = &piece { Some(block.clone()) } else { None });
        let take = move || {
            let rows = block.as_ref().map(|block| block.rows(draft.layout.width)).transpose()?.unwrap_or_default();
            rows.iter().for_each(|row| draft.put(row, 1));
            if block.is_none() || draft.memory() > bench.budget.sort / TABLES_AT_ONCE {
                draft.flush(&bench)?;
            }
            Ok((draft, rows.len() as u64))
        };
        let rows;
        (draft, rows) = session.blocking(take).await?;
        progress.add(rows);
        session
            .part
            .reporter
            .add_rows(if session.part.upstreams.has_relays() { Tier::Relay } else { Tier::Snapshot }, rows);
        if let Piece::End(upper) = piece {
            return Ok((draft, upper));
        }
    }
}
