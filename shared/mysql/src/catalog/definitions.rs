//! Definitions, a few hundred tables to a round trip.
//!
//! Each is put together from several statements. DDL between them is the caller's to prevent, or to find in the binlog.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rowbus_model::schema::{ForeignKey, Index, IndexPart};
use rowbus_model::{Definition, Fault, Result, TableName, Vendor};

use super::foreign_keys::{self, Reference};
use super::{among, columns, labels};
use crate::conn::EXACT_RESULTS;
use crate::{Conn, Error, TextRow, sql};

const BATCH: usize = 500;
const ENGINES_WITH_TRANSACTIONS: [&str; 4] = ["InnoDB", "ROCKSDB", "TokuDB", "ndbcluster"];
const ENGINES_WITHOUT_ROWS: [&str; 5] = ["MRG_MyISAM", "BLACKHOLE", "FEDERATED", "SPIDER", "CONNECT"];

/// In the order given, without the tables that do not exist.
pub async fn definitions(conn: &mut Conn, names: &[TableName]) -> Result<Vec<Definition>> {
    let sorted: Vec<_> = names.iter().collect::<BTreeSet<_>>().into_iter().cloned().collect();
    let (mut found, mut references) = (HashMap::new(), HashMap::new());
    for database in sorted.chunk_by(|a, b| a.database == b.database) {
        for batch in database.chunks(BATCH) {
            for (name, facts) in gather(conn, batch).await? {
                let Some(mut definition) = facts.into_definition(&name, conn.server().vendor)? else { continue };
                labels::restore(conn, &mut definition).await?;
                references.insert(name.clone(), foreign_keys::parse(&name, &definition.create));
                found.insert(name, definition);
            }
        }
    }
    add_ancestors(conn, &mut references).await?;
    let with_keys = |mut definition: Definition| {
        let keys = references[&definition.name].iter().map(|reference| foreign_key(&definition, reference));
        definition.foreign_keys = keys.collect::<Result<_>>()?;
        definition.cascade_sources = foreign_keys::cascade_sources(&definition.name, &references);
        Ok(definition)
    };
    names.iter().filter_map(|name| found.remove(name)).map(with_keys).collect()
}

/// What the server said of one table. Each row starts with the table's database and name.
#[derive(Default)]
struct Facts {
    table: Vec<TextRow>,
    columns: Vec<TextRow>,
    indexes: Vec<TextRow>,
    create: Option<Vec<u8>>,
}

/// `batch` is of one database.
async fn gather(conn: &mut Conn, batch: &[TableName]) -> Result<BTreeMap<TableName, Facts>> {
    let condition = among(conn.server().vendor, &batch[0].database, batch);
    let select = |fields: &str, from: &str| {
        format!("SELECT TABLE_SCHEMA, TABLE_NAME, {fields} FROM information_schema.{from} WHERE {condition}")
    };
    let script = [
        EXACT_RESULTS.into(),
        select("TABLE_TYPE, ENGINE", "TABLES") + " AND TABLE_TYPE NOT LIKE '%VIEW'",
        select(&format!("ORDINAL_POSITION, {}", columns::FIELDS), "COLUMNS"),
        select("SEQ_IN_INDEX, INDEX_NAME, NON_UNIQUE, INDEX_TYPE, COLUMN_NAME, SUB_PART, COLLATION", "STATISTICS"),
    ];
    let mut all: BTreeMap<_, _> = batch.iter().map(|name| (name.clone(), Facts::default())).collect();
    for (list, done) in conn.script(script.join("; ")).await?.into_iter().skip(1).enumerate() {
        for row in done.rows {
            if let Some(facts) = all.get_mut(&TableName::new(row.text(0), row.text(1))) {
                [&mut facts.table, &mut facts.columns, &mut facts.indexes][list.min(2)].push(row);
            }
        }
    }
    all.retain(|_, facts| !facts.table.is_empty());
    let names: Vec<_> = all.keys().cloned().collect();
    for ((name, facts), create) in all.iter_mut().zip(show_create(conn, &names).await?) {
        facts.create = match create {
            Ok(create) => Some(create),
            Err(error) if error.is_missing_table() => None,
            Err(error) => return Err(Fault::from(error).during(format_args!("reading the definition of {name}"))),
        };
    }
    Ok(all)
}

/// One outcome for each name.
async fn show_create(conn: &mut Conn, names: &[TableName]) -> Result<Vec<Result<Vec<u8>, Error>>> {
    let mut outcomes = Vec::new();
    while outcomes.len() < names.len() {
        let rest = names[outcomes.len()..].iter().take(BATCH);
        let script: Vec<_> = rest.map(|name| format!("SHOW CREATE TABLE {}", sql::table(name))).collect();
        conn.send(script.join("; ").as_bytes()).await?;
        while let Some(outcome) = conn.next_result().await.transpose() {
            outcomes.push(match outcome {
                Ok(done) => Ok(done.rows.first().and_then(|row| row.bytes(1)).unwrap_or_default().to_vec()),
                Err(error) if error.is_missing_table() || error.is_denied() => Err(error),
                Err(error) => return Err(error.into()),
            });
        }
    }
    Ok(outcomes)
}

/// Adds the keys of every table that cascades into a known one.
async fn add_ancestors(conn: &mut Conn, references: &mut HashMap<TableName, Vec<Reference>>) -> Result<()> {
    loop {
        let parents = references.values().flatten().filter(|key| key.cascades()).map(|key| &key.parent);
        let unknown: BTreeSet<_> = parents.filter(|parent| !references.contains_key(parent)).cloned().collect();
        if unknown.is_empty() {
            return Ok(());
        }
        let unknown = Vec::from_iter(unknown);
        for (name, create) in unknown.iter().zip(show_create(conn, &unknown).await?) {
            if create.as_ref().is_err_and(Error::is_denied) {
                tracing::warn!("cannot see what cascades into followed tables through {name}: grant SELECT on it");
            }
            references.insert(name.clone(), foreign_keys::parse(name, &create.unwrap_or_default()));
        }
    }
}

impl Facts {
    fn into_definition(mut self, name: &TableName, vendor: Vendor) -> Result<Option<Definition>> {
        let (Some(table), Some(create)) = (self.table.first(), self.create) else { return Ok(None) };
        let unsupported = |why: &str| {
            Fault::halt(format!("cannot replicate {name}: {why}. Leave it out, with \"!{name}\" in `tables`"))
        };
        match table.text(2) {
            "SEQUENCE" => return Err(unsupported("it is a sequence")),
            "SYSTEM VERSIONED" => return Err(unsupported("it has system versioning")),
            _ if ENGINES_WITHOUT_ROWS.iter().any(|engine| engine.eq_ignore_ascii_case(table.text(3))) => {
                return Err(unsupported(&format!("its engine, {}, keeps no rows of its own", table.text(3))));
            }
            _ if self.columns.is_empty() => return Err(changed(name)),
            _ => {}
        }
        self.columns.sort_by_cached_key(|row| row.parse::<u32>(2));
        let columns = self.columns.iter().map(|row| columns::read(row, vendor));
        let (columns, details) = columns.collect::<Result<_, _>>().map_err(|why| unsupported(&why))?;
        let engine = table.text(3);
        let mut definition = Definition {
            name: name.clone(),
            vendor,
            create,
            engine: engine.into(),
            transactional: ENGINES_WITH_TRANSACTIONS.iter().any(|known| known.eq_ignore_ascii_case(engine)),
            columns,
            details,
            indexes: Vec::new(),
            foreign_keys: Vec::new(),
            cascade_sources: Vec::new(),
        };
        self.indexes.sort_by_cached_key(|row| (row.text(3) != "PRIMARY", row.text(3).to_owned(), row.parse::<u32>(2)));
        let indexes = self.indexes.chunk_by(|a, b| a.text(3) == b.text(3)).map(|rows| index(&definition, rows));
        definition.indexes = indexes.collect::<Result<_>>()?;
        Ok(Some(definition))
    }
}

/// `rows` are its parts, in order.
fn index(table: &Definition, rows: &[TextRow]) -> Result<Index> {
    let part = |row: &TextRow| {
        let column = row.bytes(6).map(|_| column_index(table, row.text(6))).transpose()?;
        Ok(IndexPart { column, prefix: row.parse(7), descending: row.text(8) == "D" })
    };
    Ok(Index {
        name: rows[0].text(3).into(),
        unique: rows[0].text(4) == "0",
        method: rows[0].text(5).into(),
        parts: rows.iter().map(part).collect::<Result<_>>()?,
    })
}

fn foreign_key(table: &Definition, reference: &Reference) -> Result<ForeignKey> {
    let Reference { name, columns, parent, parent_columns, on_delete, on_update } = reference.clone();
    let columns = columns.iter().map(|column| column_index(table, column)).collect::<Result<_>>()?;
    Ok(ForeignKey { name, columns, parent, parent_columns, on_delete, on_update })
}

fn column_index(table: &Definition, column: &str) -> Result<usize> {
    table.column_index(column).ok_or_else(|| changed(&table.name))
}

fn changed(name: &TableName) -> Fault {
    Fault::retry(format!("{name} changed while its definition was read"))
}
