//! Writes steps to the target, in scripts of many statements.
//!
//! Invariant: nothing is committed before every statement of its transaction has done what was expected of it. A row
//! event fails by itself on a missing or surplus row, and plain SQL is held to its count of affected rows. The next
//! script is built while the server runs the last.

use std::sync::Arc;

use foldhash::HashSet;
use rowbus_model::{Fault, Position, Result, Row, TableName, Vendor, codec};
use rowbus_mysql::{Conn, Done, Error, sql};

use super::state::{fence, fenced_out, hex};
use super::statement::{Sql, binlog, needs_lax_mode};
use super::table::probe;
use super::{LAX_MODE, READ_ONLY, Table};
use crate::batch::{Step, Write};

const SCRIPT_BYTES: usize = 4 << 20;
const STATEMENT_BYTES: usize = 256 << 10;
/// Longer lists of keys cost the optimizer more than they save.
const KEYS_A_DELETE: usize = 500;

const DUPLICATE: u16 = 1062;
const UNKNOWN_ERROR: u16 = 1105;
const ROW_NOT_FOUND: u16 = 1032;
const FOREIGN_KEY_ERRORS: [u16; 6] = [1216, 1217, 1451, 1452, 1761, 1762];

#[derive(Debug)]
pub enum Failure {
    Fault(Fault),
    /// The target does not take a change. The text names the table and, for a statement of one row, its key.
    Refused(String),
    /// The target cannot cascade from this table as the source did.
    CannotCascade(TableName),
    /// The target turned down row events, which plain SQL may get round or at least explain.
    EventsRefused(String),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Fault(error.into())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Verb {
    Delete,
    Update,
    Insert,
    Cascade,
}

/// What a statement should do.
enum Check {
    Nothing,
    Commit,
    /// Touch or return the one row that shows that we are still the owner.
    Fence,
    Columns(Arc<Table>),
    NoTriggers,
    Rows { table: Arc<Table>, verb: Verb, rows: usize, first: Row, as_events: bool },
}

pub struct Writer {
    pub conn: Conn,
    pub singly: bool,
    owner: String,
    events: bool,
    sees_triggers: bool,
    script: Vec<u8>,
    checks: Vec<Check>,
    running: Vec<Check>,
    statement: Vec<u8>,
    event_bytes: Vec<u8>,
    in_transaction: bool,
    committing: bool,
}

impl Writer {
    pub(super) async fn new(mut conn: Conn, owner: String, events: bool) -> Result<Self> {
        let grants = conn.query(format!("SET sql_mode = '{LAX_MODE},STRICT_ALL_TABLES'; SHOW GRANTS")).await?;
        let sees_triggers = conn.server().vendor == Vendor::MariaDb
            || grants.iter().any(|grant| ["TRIGGER", "ALL PRIVILEGES"].iter().any(|word| grant.text(0).contains(word)));
        Ok(Self {
            conn,
            singly: false,
            owner,
            events,
            sees_triggers,
            script: Vec::new(),
            checks: Vec::new(),
            running: Vec::new(),
            statement: Vec::new(),
            event_bytes: Vec::new(),
            in_transaction: false,
            committing: false,
        })
    }

    /// Opens a transaction, if none is open, on condition that the lane's checkpoint is the one it last wrote.
    pub fn advance(&mut self, epoch: u64, lane: usize, sequence: u64, position: Option<&Position>) {
        self.begin();
        let position = position.map_or("position".into(), |position| hex(&codec::encode(position)));
        let statement = format!(
            "UPDATE _rowbus.checkpoint SET sequence = sequence + 1, position = {position} \
             WHERE {} AND lane = {lane} AND epoch = {epoch} AND sequence = {sequence}",
            self.owner
        );
        self.push(statement.as_bytes(), Check::Fence);
    }

    /// Opens a transaction that has no checkpoint, for a table that is stale.
    pub fn begin_as_owner(&mut self, epoch: u64) {
        if !self.in_transaction {
            self.begin();
            self.push(fence(&self.owner, epoch).as_bytes(), Check::Fence);
        }
    }

    fn begin(&mut self) {
        if !std::mem::replace(&mut self.in_transaction, true) {
            self.push(b"BEGIN", Check::Nothing);
        }
    }

    /// Call [`settle`](Self::settle) first. The commit is sent with whatever comes next.
    pub fn commit(&mut self) {
        debug_assert!(self.checks.is_empty() && self.running.is_empty());
        self.push(b"COMMIT", Check::Commit);
        (self.in_transaction, self.committing) = (false, true);
    }

    /// Commits the open transaction, if there is one.
    pub async fn finish(&mut self) -> Result<(), Failure> {
        if self.in_transaction {
            self.settle().await?;
            self.commit();
        }
        self.settle().await
    }

    /// Whether a commit has not been confirmed yet.
    pub fn is_committing(&self) -> bool {
        self.committing
    }

    /// Sends all that is waiting, and checks what it did.
    pub async fn settle(&mut self) -> Result<(), Failure> {
        self.flush().await?;
        self.collect().await
    }

    pub async fn write(&mut self, steps: &[Step]) -> Result<(), Failure> {
        self.guard(steps)?;
        for Step { table, write } in steps {
            let as_events = self.events && table.events.is_some();
            match write {
                Write::Delete(rows) => {
                    let mut rest = rows.as_slice();
                    while let Some(first) = rest.first() {
                        let most = match (as_events, table.key.is_empty()) {
                            (true, _) => rest.len(),
                            (false, false) => KEYS_A_DELETE,
                            (false, true) => rest.iter().take_while(|row| *row == first).count(),
                        };
                        let chunk = self.next_chunk(&mut rest, most, Row::len);
                        self.delete(table, chunk, as_events).await?;
                    }
                }
                Write::Update(pairs) => {
                    let mut rest = pairs.as_slice();
                    while !rest.is_empty() {
                        let chunk = self.next_chunk(&mut rest, usize::MAX, |(_, after)| after.len());
                        self.update(table, chunk, as_events).await?;
                    }
                }
                Write::Insert(rows) => {
                    let mut rest = rows.as_slice();
                    while !rest.is_empty() {
                        let chunk = self.next_chunk(&mut rest, usize::MAX, Row::len);
                        self.insert(table, chunk, as_events).await?;
                    }
                }
                Write::Cascade(before, after) => self.cascade(table, before, after.as_ref()).await?,
            }
        }
        Ok(())
    }

    /// Makes sure that no one has changed the tables' columns, or given them triggers that plain SQL would fire.
    fn guard(&mut self, steps: &[Step]) -> Result<()> {
        let (mut probed, mut through_sql) = (HashSet::default(), HashSet::default());
        for Step { table, write } in steps {
            if probed.insert(table.name()) {
                self.push(probe(&table.quoted).as_bytes(), Check::Columns(table.clone()));
            }
            if !self.events || table.events.is_none() || matches!(write, Write::Cascade(..)) {
                through_sql.insert(table.name());
            }
        }
        for name in through_sql {
            if !self.sees_triggers {
                return Err(Fault::halt(format!(
                    "cannot tell whether {name} has triggers on the target, which would fire a second time. \
                     Run there: GRANT TRIGGER ON {}.* TO the replicator's account",
                    sql::ident(&name.database)
                )));
            }
            let query = format!(
                "SELECT trigger_name, event_object_schema, event_object_table FROM information_schema.triggers \
                 WHERE event_object_schema = {0} AND event_object_table = {1} AND CAST(event_object_table AS BINARY) = {1}",
                sql::string(&name.database),
                sql::string(&name.table)
            );
            self.push(query.as_bytes(), Check::NoTriggers);
        }
        Ok(())
    }

    fn next_chunk<'r, T>(&self, rest: &mut &'r [T], most: usize, size: impl Fn(&T) -> usize) -> &'r [T] {
        let mut bytes = 0;
        let fitting = rest.iter().take(if self.singly { 1 } else { most }).take_while(|item| {
            bytes += size(item);
            bytes <= STATEMENT_BYTES
        });
        let (chunk, after) = rest.split_at(fitting.count().max(1));
        *rest = after;
        chunk
    }

    fn sql<'a>(&'a mut self, table: &'a Table) -> Sql<'a> {
        Sql { out: &mut self.statement, table, server: self.conn.server() }
    }

    async fn delete(&mut self, table: &Arc<Table>, rows: &[Row], as_events: bool) -> Result<(), Failure> {
        match table.events.as_ref().filter(|_| as_events) {
            Some(events) => events.deletes(&mut self.event_bytes, rows.iter().map(|row| &row[..]))?,
            None => self.sql(table).delete(rows)?,
        }
        self.queue(table, Verb::Delete, rows.iter()).await
    }

    async fn update(&mut self, table: &Arc<Table>, pairs: &[(Row, Row)], as_events: bool) -> Result<(), Failure> {
        let afters = pairs.iter().map(|(_, after)| after);
        match table.events.as_ref().filter(|_| as_events) {
            Some(events) => events.updates(&mut self.event_bytes, pairs.iter().map(|(a, b)| (&a[..], &b[..])))?,
            None => self.sql(table).put("REPLACE", afters.clone())?,
        }
        self.queue(table, Verb::Update, afters).await
    }

    async fn insert(&mut self, table: &Arc<Table>, rows: &[Row], as_events: bool) -> Result<(), Failure> {
        match table.events.as_ref().filter(|_| as_events) {
            Some(events) => events.inserts(&mut self.event_bytes, rows.iter().map(|row| &row[..]))?,
            None => self.sql(table).put("INSERT", rows.iter())?,
        }
        self.queue(table, Verb::Insert, rows.iter()).await
    }

    async fn cascade(&mut self, table: &Arc<Table>, before: &Row, after: Option<&Row>) -> Result<(), Failure> {
        match after {
            Some(after) => self.sql(table).update(before, after)?,
            None => self.sql(table).delete(std::slice::from_ref(before))?,
        }
        self.push(b"SET foreign_key_checks = 1", Check::Nothing);
        self.queue(table, Verb::Cascade, [after.unwrap_or(before)].into_iter()).await?;
        self.push(b"SET foreign_key_checks = 0", Check::Nothing);
        Ok(())
    }

    /// Moves the statement, or the events, that were just built into the script.
    async fn queue<'r>(
        &mut self,
        table: &Arc<Table>,
        verb: Verb,
        rows: impl ExactSizeIterator<Item = &'r Row> + Clone,
    ) -> Result<(), Failure> {
        let mut statement = std::mem::take(&mut self.statement);
        let as_events = !self.event_bytes.is_empty();
        if as_events {
            binlog(&mut statement, &self.event_bytes);
            reset(&mut self.event_bytes);
        }
        // The rest is for the small statements around it.
        let limit = self.conn.server().max_allowed_packet.saturating_sub(1024);
        if statement.len() > limit {
            return Err(Fault::halt(format!(
                "a row of {} takes {} bytes to send, more than the target's max_allowed_packet. \
                 Run there: SET GLOBAL max_allowed_packet = 1073741824",
                table.name(),
                statement.len()
            ))
            .into());
        }
        if self.script.len() + statement.len() > SCRIPT_BYTES.min(limit) {
            self.flush().await?;
        }
        let lax = !as_events && needs_lax_mode(table, rows.clone());
        if lax {
            self.push(format!("SET sql_mode = '{LAX_MODE}'").as_bytes(), Check::Nothing);
        }
        let first = rows.clone().next().cloned().unwrap_or_default();
        self.push(&statement, Check::Rows { table: table.clone(), verb, rows: rows.len(), first, as_events });
        if lax {
            self.push(format!("SET sql_mode = '{LAX_MODE},STRICT_ALL_TABLES'").as_bytes(), Check::Nothing);
        }
        reset(&mut statement);
        self.statement = statement;
        Ok(())
    }

    fn push(&mut self, statement: &[u8], check: Check) {
        self.script.extend((!self.checks.is_empty()).then_some(b';'));
        self.script.extend_from_slice(statement);
        self.checks.push(check);
    }

    async fn flush(&mut self) -> Result<(), Failure> {
        self.collect().await?;
        if !self.checks.is_empty() {
            self.conn.send(&self.script).await?;
            self.running = std::mem::take(&mut self.checks);
            reset(&mut self.script);
        }
        Ok(())
    }

    async fn collect(&mut self) -> Result<(), Failure> {
        if self.running.is_empty() {
            return Ok(());
        }
        for check in std::mem::take(&mut self.running) {
            match self.conn.next_result().await {
                Ok(Some(done)) => check.judge(&done)?,
                Ok(None) => return Err(Fault::retry("the target answered fewer statements than it was sent").into()),
                Err(error) => return Err(check.explain(error)),
            }
            self.committing &= !matches!(check, Check::Commit);
        }
        self.conn.next_result().await?;
        Ok(())
    }
}

/// Empties a buffer, and gives back what one huge row made it take.
fn reset(buffer: &mut Vec<u8>) {
    buffer.clear();
    buffer.shrink_to(2 * SCRIPT_BYTES);
}

impl Check {
    fn judge(&self, done: &Done) -> Result<(), Failure> {
        match self {
            Self::Fence if done.affected + done.rows.len() as u64 != 1 => Err(fenced_out().into()),
            Self::Columns(table) if done.columns != table.columns_hash => {
                Err(Fault::retry(format!("{} was altered on the target", table.name())).into())
            }
            Self::NoTriggers => done.rows.first().map_or(Ok(()), |row| {
                let (trigger, database, table) = (row.text(0), row.text(1), row.text(2));
                Err(Failure::Fault(Fault::halt(format!(
                    "{database}.{table} has the trigger `{trigger}` on the target, which would change rows that the \
                     source did not. Drop the trigger there"
                ))))
            }),
            Self::Rows { verb, rows, as_events: false, .. } => {
                // A REPLACE counts the row that it removes and the one that it writes.
                let expected = *rows as u64 * if *verb == Verb::Update { 2 } else { 1 };
                match done.affected.cmp(&expected) {
                    std::cmp::Ordering::Equal => Ok(()),
                    std::cmp::Ordering::Less => Err(self.drift("lacks")),
                    std::cmp::Ordering::Greater => Err(self.drift("has a row that collides with")),
                }
            }
            _ => Ok(()),
        }
    }

    fn explain(&self, error: Error) -> Failure {
        let Self::Rows { table, verb, as_events, .. } = self else { return error.into() };
        match error.code() {
            Some(ROW_NOT_FOUND) => self.drift("lacks"),
            Some(DUPLICATE) => self.drift("already has, or has a row that collides with,"),
            Some(code) if *verb == Verb::Cascade && FOREIGN_KEY_ERRORS.contains(&code) => {
                Failure::CannotCascade(table.name().clone())
            }
            Some(UNKNOWN_ERROR | READ_ONLY) if *as_events => Failure::EventsRefused(error.to_string()),
            _ => match Fault::from(error) {
                Fault::Halt(why) => Failure::Refused(format!("the target refuses {} of {}: {why}", self.row(), table.name())),
                fault => fault.into(),
            },
        }
    }

    fn drift(&self, state: &str) -> Failure {
        let Self::Rows { table, verb, .. } = self else { return fenced_out().into() };
        let done = match verb {
            Verb::Delete => "deleted or re-keyed",
            Verb::Update | Verb::Cascade => "changed",
            Verb::Insert => "inserted",
        };
        Failure::Refused(format!("the target has drifted: {} {state} {}, which the source {done}", table.name(), self.row()))
    }

    fn row(&self) -> String {
        let Self::Rows { table, rows: 1, first, .. } = self else { return "a row".into() };
        let key: Vec<_> = table.describe(first).iter().map(|(column, value)| format!("{column} = {value}")).collect();
        format!("the row ({})", key.join(", "))
    }
}
