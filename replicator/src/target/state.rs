//! The `_rowbus` schema: who owns the target, each lane's checkpoint, and the ledger.
//!
//! Every write, of rows or of state, is in a transaction that first checks the owner's epoch. A new owner raises the
//! epoch, which waits for the old owner's open transactions and fails its later ones. DDL cannot be in a transaction,
//! so it runs on connections that hold named locks, which a server keeps until the statement has ended.

use std::collections::BTreeMap;
use std::fmt::Write as _;

use rowbus_model::codec::{self, FORMAT};
use rowbus_model::{Fault, Position, Result, TableName, TxId};
use rowbus_mysql::{Conn, sql};
use xxhash_rust::xxh3::xxh3_128;

use super::Target;
use crate::ledger::Ledger;

const OWNER: &str = "bus VARBINARY(255) NOT NULL, replicator VARBINARY(255) NOT NULL";
/// The named locks below it are the loaders'.
const OWNER_SLOT: usize = 256;
const ROWS_A_STATEMENT: usize = 500;

fn schema() -> String {
    let tables = [
        (
            "checkpoint",
            "lane SMALLINT NOT NULL, epoch BIGINT NOT NULL, sequence BIGINT NOT NULL, position MEDIUMBLOB NOT NULL",
            ", lane",
        ),
        (
            "ledger",
            "table_schema VARBINARY(255) NOT NULL, table_name VARBINARY(255) NOT NULL, entry LONGBLOB NOT NULL",
            ", table_schema, table_name",
        ),
        (
            "skipped",
            "transaction_id VARBINARY(255) NOT NULL, skipped_at DATETIME NOT NULL, reason TEXT NOT NULL",
            ", transaction_id",
        ),
        // Last, since its presence stands for all.
        ("owner", "epoch BIGINT NOT NULL, format INT NOT NULL", ""),
    ];
    tables.iter().fold("CREATE DATABASE IF NOT EXISTS _rowbus".to_owned(), |script, (name, columns, key)| {
        format!(
            "{script}; CREATE TABLE IF NOT EXISTS _rowbus.{name} ({OWNER}, {columns}, PRIMARY KEY (bus, replicator{key})) \
             ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARSET = utf8mb4"
        )
    })
}

pub(super) fn hex(bytes: &[u8]) -> String {
    format!("x'{}'", hex::encode(bytes))
}

/// Returns one row if the epoch still stands, and keeps it standing until the transaction ends.
pub(super) fn fence(owner: &str, epoch: u64) -> String {
    format!("SELECT 1 FROM _rowbus.owner WHERE {owner} AND epoch = {epoch} LOCK IN SHARE MODE")
}

pub(super) fn fenced_out() -> Fault {
    Fault::retry("the state in `_rowbus` has changed: another process has taken over, or the target was restored")
}

#[derive(Debug, Default)]
pub struct Stored {
    pub ledger: Ledger,
    /// One for each lane. Empty before the first copy has ended.
    pub checkpoints: Vec<Position>,
}

impl Stored {
    /// The checkpoints lie along one history, so the first is covered by all and the last covers all.
    pub fn span(&self) -> Option<(&Position, &Position)> {
        let least = self.checkpoints.iter().reduce(|least, other| if other.covers(least) { least } else { other })?;
        Some((least, self.checkpoints.iter().fold(least, |most, other| if most.covers(other) { most } else { other })))
    }
}

async fn read_epoch(target: &Target, conn: &mut Conn) -> Result<Option<u64>> {
    let rows =
        match conn.query(format!("SELECT epoch, format FROM _rowbus.owner WHERE {}", target.owner_condition())).await {
            Err(error) if error.is_missing_table() => return Ok(None),
            rows => rows?,
        };
    let Some(row) = rows.first() else { return Ok(None) };
    codec::check_format(row.parse(1).unwrap_or_default())?;
    Ok(row.parse(0))
}

/// None if this replicator has never written to the target.
pub async fn read_state(target: &Target, conn: &mut Conn) -> Result<Option<Stored>> {
    if read_epoch(target, conn).await?.is_none() {
        return Ok(None);
    }
    let owner = target.owner_condition();
    let (mut header, mut tables) = (None, BTreeMap::new());
    for row in conn.query(format!("SELECT table_schema, table_name, entry FROM _rowbus.ledger WHERE {owner}")).await? {
        let entry = row.bytes(2).unwrap_or_default();
        match row.text(0) {
            "" => header = Some(codec::decode(entry)?),
            database => drop(tables.insert(TableName::new(database, row.text(1)), codec::decode(entry)?)),
        }
    }
    let rows = conn.query(format!("SELECT position FROM _rowbus.checkpoint WHERE {owner} ORDER BY lane")).await?;
    let checkpoints = rows.iter().map(|row| codec::decode(row.bytes(0).unwrap_or_default())).collect::<Result<_>>()?;
    Ok(header.map(|header| Stored { ledger: Ledger::new(header, tables), checkpoints }))
}

async fn hold(conn: &mut Conn, locks: &str) -> Result<()> {
    if conn.query_row(format!("SELECT {locks}")).await?.parse(0) == Some(1) {
        return Ok(());
    }
    Err(Fault::retry("the target is held by another process of this replicator, or by DDL that an earlier one started"))
}

impl Target {
    fn lock_name(&self, slot: usize) -> String {
        format!("'rowbus {:x} {slot}'", xxh3_128(self.owner_condition().as_bytes()))
    }

    /// For a connection that defines tables: the next owner waits until it has gone.
    pub async fn enlist(&self, conn: &mut Conn, slot: u8) -> Result<()> {
        hold(conn, &format!("GET_LOCK({}, 3)", self.lock_name(slot.into()))).await
    }
}

/// The owner's connection.
pub struct Store {
    pub conn: Conn,
    pub epoch: u64,
    target: Target,
    exists: bool,
    lanes: usize,
}

impl Store {
    /// Takes the target over. A target with no state is left untouched until the first [`save`](Self::save).
    pub async fn acquire(target: &Target) -> Result<(Self, Option<Stored>)> {
        let mut conn = target.connect().await?;
        let owner = target.owner_condition();
        let free = |slot| format!("GET_LOCK({0}, 3) AND RELEASE_LOCK({0})", target.lock_name(slot));
        let loaders_gone: Vec<_> = (0..=u8::MAX.into()).map(free).collect();
        hold(&mut conn, &format!("GET_LOCK({}, 3) AND {}", target.lock_name(OWNER_SLOT), loaders_gone.join(" AND ")))
            .await?;
        let previous = read_epoch(target, &mut conn).await?;
        let epoch = previous.unwrap_or_default() + 1;
        if previous.is_some() {
            conn.execute(format!(
                "BEGIN; UPDATE _rowbus.owner SET epoch = {epoch} WHERE {owner}; \
                 UPDATE _rowbus.checkpoint SET epoch = {epoch}, sequence = 0 WHERE {owner}; COMMIT"
            ))
            .await?;
        }
        let stored = read_state(target, &mut conn).await?;
        let lanes = stored.as_ref().map_or(0, |stored| stored.checkpoints.len());
        Ok((Self { conn, epoch, target: target.clone(), exists: previous.is_some(), lanes }, stored))
    }

    /// Saves the ledger and, with `level`, puts that many lanes at one position. They must be idle, and must be
    /// started afresh if their number changes.
    pub async fn save(&mut self, ledger: &mut Ledger, level: Option<(&Position, usize)>) -> Result<()> {
        let (owner, epoch) = (self.target.owner_condition(), self.epoch);
        let names = format!("{}, {}", self.target.owner.0, self.target.owner.1);
        if self.exists {
            if self.conn.query(format!("BEGIN; {}", fence(&owner, epoch))).await?.is_empty() {
                return Err(fenced_out());
            }
        } else {
            self.conn.execute(schema()).await?;
            self.conn.execute(format!("BEGIN; INSERT INTO _rowbus.owner VALUES ({names}, {epoch}, {FORMAT})")).await?;
        }

        let put = |script: &mut String, database: &str, table: &str, entry: Option<Vec<u8>>| {
            let (database, table) = (sql::string(database), sql::string(table));
            match entry {
                Some(entry) => {
                    write!(script, "REPLACE _rowbus.ledger VALUES ({names}, {database}, {table}, {});", hex(&entry))
                }
                None => write!(
                    script,
                    "DELETE FROM _rowbus.ledger WHERE {owner} AND table_schema = {database} AND table_name = {table};"
                ),
            }
            .unwrap_or_default();
        };
        let mut script = String::new();
        for (count, (name, entry)) in (1..).zip(ledger.take_unsaved()) {
            put(&mut script, &name.database, &name.table, entry.as_ref().map(codec::encode));
            if count % ROWS_A_STATEMENT == 0 {
                self.conn.execute(std::mem::take(&mut script)).await?;
            }
        }
        put(&mut script, "", "", Some(codec::encode(&ledger.header)));
        if let Some((position, lanes)) = level {
            let position = hex(&codec::encode(position));
            if lanes == std::mem::replace(&mut self.lanes, lanes) {
                script += &format!("UPDATE _rowbus.checkpoint SET position = {position} WHERE {owner};");
            } else {
                script += &format!("DELETE FROM _rowbus.checkpoint WHERE {owner};");
                for lane in 0..lanes {
                    script +=
                        &format!("INSERT INTO _rowbus.checkpoint VALUES ({names}, {lane}, {epoch}, 0, {position});");
                }
            }
        }
        self.conn.execute(script + "COMMIT").await?;
        self.exists = true;
        Ok(())
    }

    pub async fn record_skip(&mut self, id: &TxId, reason: &str) -> Result<()> {
        let (bus, replicator) = &*self.target.owner;
        let (id, reason) = (sql::string(&id.to_string()), sql::string(reason));
        self.conn
            .execute(format!("REPLACE _rowbus.skipped VALUES ({bus}, {replicator}, {id}, NOW(), {reason})"))
            .await?;
        Ok(())
    }
}
