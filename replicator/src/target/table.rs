//! A table as the target has it, and the fitting of the source's rows to it.

use std::sync::Arc;

use rowbus_model::json::Json;
use rowbus_model::row::cells;
use rowbus_model::schema::{ColumnDetail, Generated, same_column_name};
use rowbus_model::{Cell, Column, Definition, Fault, Kind, Result, Row, RowBuilder, TableName};
use rowbus_mysql::binlog::EventWriter;
use rowbus_mysql::catalog::{self, Collations};
use rowbus_mysql::ddl::CreateTable;
use rowbus_mysql::{Conn, sql};

pub struct Table {
    pub definition: Definition,
    pub key: Vec<usize>,
    pub(super) quoted: String,
    pub(super) events: Option<EventWriter>,
    /// What [`probe`] gave before the definition was read.
    pub(super) columns_hash: u64,
    /// Stored columns that are computed from a `TIMESTAMP`, and so perhaps from the time zone of the session that
    /// wrote the row. The binlog does not tell that zone, and a target may compute them again in its own.
    pub(super) zoned_columns: Vec<usize>,
    /// For each column, whether a unique key other than `key` may depend on it.
    in_unique: Option<Vec<bool>>,
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.name())
    }
}

impl Table {
    fn new(definition: Definition, events: Option<EventWriter>, columns_hash: u64) -> Self {
        let key = definition.key();
        let mut in_unique = vec![false; definition.columns.len()];
        for part in definition.indexes.iter().filter(|index| index.unique).flat_map(|index| &index.parts) {
            match part.column.filter(|&at| definition.details[at].generated != Generated::Virtual) {
                Some(at) => in_unique[at] |= !key.contains(&at),
                None => in_unique.fill(true),
            }
        }
        let in_unique = in_unique.contains(&true).then_some(in_unique);
        let zoned_columns = zoned_columns(&definition);
        Self { quoted: sql::table(&definition.name), zoned_columns, definition, key, events, columns_hash, in_unique }
    }

    pub fn name(&self) -> &TableName {
        &self.definition.name
    }

    /// For two rows with the same key.
    pub fn moves_unique_value(&self, before: &[u8], after: &[u8]) -> bool {
        let moves = |unique: &Vec<bool>| cells(before).zip(cells(after)).zip(unique).any(|((a, b), &u)| u && a != b);
        self.in_unique.as_ref().is_some_and(moves)
    }

    /// The names and values that identify a row to a person.
    pub fn describe(&self, row: &[u8]) -> Vec<(String, String)> {
        let cells: Vec<_> = cells(row).collect();
        let all = (0..cells.len()).filter(|&at| cells[at] != Cell::Absent);
        let shown = if self.key.is_empty() { all.collect() } else { self.key.clone() };
        let columns = &self.definition.columns;
        shown.into_iter().map(|at| (columns[at].name.clone(), sql::describe(&columns[at], cells[at]))).collect()
    }
}

fn zoned_columns(definition: &Definition) -> Vec<usize> {
    let mut stored: Vec<_> =
        (0..definition.details.len()).filter(|&at| definition.details[at].generated == Generated::Stored).collect();
    if !stored.is_empty()
        && let Ok(create) = CreateTable::parse(&definition.create)
    {
        let timestamps = definition.columns.iter().filter(|column| matches!(column.kind, Kind::Timestamp { .. }));
        let names: Vec<_> = timestamps.map(|column| sql::ident(&column.name).to_lowercase()).collect();
        let clause = |at: usize| String::from_utf8_lossy(&create.columns[at]).to_lowercase();
        stored.retain(|&at| names.iter().any(|name| clause(at).contains(name)));
    }
    stored
}

/// Reads no row, describes the columns, and holds off DDL until the transaction ends.
pub(super) fn probe(quoted: &str) -> String {
    format!("SELECT * FROM {quoted} LIMIT 0")
}

/// Reads the target's tables.
#[derive(Clone)]
pub struct Catalog(Arc<Collations>);

impl Catalog {
    pub async fn new(conn: &mut Conn) -> Result<Self> {
        Ok(Self(Arc::new(catalog::collations(conn).await?)))
    }

    pub fn has_collation(&self, name: &str) -> bool {
        self.0.id(name).is_some()
    }

    /// Those of `names` that exist.
    pub async fn tables(&self, conn: &mut Conn, names: &[TableName]) -> Result<Vec<Arc<Table>>> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let present = catalog::tables(conn, &names.iter().cloned().collect()).await?;
        let present: Vec<_> = present.into_iter().map(|(name, _)| name).collect();
        let mut hashes = foldhash::HashMap::default();
        for chunk in present.chunks(500) {
            let script: Vec<_> = chunk.iter().map(|name| probe(&sql::table(name))).collect();
            conn.send(script.join(";").as_bytes()).await?;
            let mut names = chunk.iter();
            while let Some(done) = conn.next_result().await? {
                hashes.extend(names.next().map(|name| (name, done.columns)));
            }
        }
        let definitions = catalog::definitions(conn, &present).await?;
        let table = |definition: Definition| {
            let events = EventWriter::new(&definition, conn.server());
            let hash = hashes.get(&definition.name).copied().unwrap_or_default();
            Arc::new(Table::new(definition, events, hash))
        };
        Ok(definitions.into_iter().map(table).collect())
    }

    pub async fn table(&self, conn: &mut Conn, name: &TableName) -> Result<Arc<Table>> {
        let found = self.tables(conn, std::slice::from_ref(name)).await?.pop();
        found.ok_or_else(|| Fault::retry(format!("{name} has vanished from the target")))
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Change {
    None,
    /// A virtual column's value depends on the session that read it, and is never written.
    Blank,
    /// MariaDB keeps JSON as text.
    JsonToText,
}

/// Turns rows of some columns into rows of a target's table.
#[derive(Debug, Clone)]
pub struct Adapter(Option<Vec<Change>>);

impl Adapter {
    /// The error completes a sentence that starts with the table's name.
    pub fn new(columns: &[Column], table: &Table) -> Result<Self, String> {
        let (ours, details) = (&table.definition.columns, &table.definition.details);
        if ours.len() != columns.len() || ours.iter().zip(columns).any(|(a, b)| !same_column_name(&a.name, &b.name)) {
            let list = |columns: &[Column]| columns.iter().map(|c| c.name.as_str()).collect::<Vec<_>>().join(", ");
            return Err(format!("has the columns ({}), and the source has ({})", list(ours), list(columns)));
        }
        let change = |((ours, detail), theirs): ((&Column, &ColumnDetail), &Column)| {
            let is_long_text = ours.kind == Kind::Blob { length_bytes: 4 } && ours.charset() == Some("utf8mb4");
            match theirs.kind {
                _ if detail.generated == Generated::Virtual => Ok(Change::Blank),
                _ if theirs.nullable && !ours.nullable => {
                    Err(format!("refuses NULL in `{}`, unlike the source", ours.name))
                }
                _ if ours.holds_same(theirs) => Ok(Change::None),
                Kind::Json if is_long_text => Ok(Change::JsonToText),
                _ => Err(format!(
                    "has another type or character set than the source in `{}` ({})",
                    ours.name, detail.sql_type
                )),
            }
        };
        let changes = ours.iter().zip(details).zip(columns).map(change).collect::<Result<Vec<_>, _>>()?;
        Ok(Self(changes.iter().any(|change| *change != Change::None).then_some(changes)))
    }

    #[inline]
    pub fn adapt(&self, row: Row) -> Result<Row> {
        Ok(self.rewritten(&row)?.unwrap_or(row))
    }

    /// None if the row is right as it is.
    pub fn rewritten(&self, row: &[u8]) -> Result<Option<Row>> {
        let Some(changes) = &self.0 else { return Ok(None) };
        let mut adapted = RowBuilder::default();
        for (cell, change) in cells(row).zip(changes) {
            match (change, cell) {
                (Change::Blank, _) => adapted.cell(Cell::Absent),
                (Change::JsonToText, Cell::Value(json)) => adapted.bytes(Json::decode(json)?.to_string().as_bytes()),
                _ => adapted.cell(cell),
            }
        }
        Ok(Some(adapted.take()))
    }
}
