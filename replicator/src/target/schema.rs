//! Makes the target's tables like the source's definitions, and tells how they differ.

use std::collections::BTreeSet;

use rowbus_model::schema::{Database, Index, same_column_name};
use rowbus_model::table::STATE_SCHEMA;
use rowbus_model::{Definition, Fault, Kind, Result, TableName, Vendor, codec};
use rowbus_mysql::ddl::CreateTable;
use rowbus_mysql::{Conn, ServerInfo, sql};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::{Catalog, LAX_MODE, Store, define};

/// From this many rows, building indexes after the load is quicker than keeping them up during it.
const LATE_INDEX_ROWS: u64 = 10_000;

pub(super) async fn drop_tables(conn: &mut Conn, tables: &[TableName]) -> Result<()> {
    for chunk in tables.chunks(100) {
        conn.execute(format!("DROP TABLE IF EXISTS {}", chunk.iter().map(sql::table).collect::<Vec<_>>().join(", ")))
            .await?;
    }
    Ok(())
}

/// The counter moves with every insert, and is no part of the definition.
fn without_counter(text: &[u8]) -> String {
    let text = String::from_utf8_lossy(text);
    match text.rsplit_once(" AUTO_INCREMENT=") {
        Some((head, tail)) => format!("{head}{}", tail.trim_start_matches(|c: char| c.is_ascii_digit())),
        None => text.into_owned(),
    }
}

pub fn fingerprint<'d>(definitions: impl Iterator<Item = &'d Definition>) -> u64 {
    let one = |definition: &Definition| {
        let mut hash = Xxh3::new();
        hash.update(&codec::encode(&definition.name));
        hash.update(without_counter(&definition.create).as_bytes());
        hash.digest()
    };
    definitions.map(one).fold(0, u64::wrapping_add)
}

/// A secondary index or a constraint.
struct Part {
    /// Such as "index `by_name`".
    label: String,
    add: Vec<u8>,
    drop: String,
    /// Its columns, and a foreign key's parent and actions.
    meaning: String,
    is_foreign_key: bool,
}

impl Part {
    /// One vendor spells equal indexes and checks alike, which also shows their expressions and options.
    fn equals(&self, other: &Self, same_vendor: bool) -> bool {
        self.label == other.label
            && self.meaning == other.meaning
            && (!same_vendor || self.is_foreign_key || self.add == other.add)
    }
}

fn parts(definition: &Definition) -> Result<Vec<Part>> {
    let create = CreateTable::parse(&definition.create)?;
    let indexes = create.indexes.into_iter().filter(|clause| clause.name != "PRIMARY").map(|clause| {
        let index = definition.indexes.iter().find(|index| index.name == clause.name);
        let meaning = format!("{:?}", index.map(|index| (index.unique, &index.parts)));
        let name = sql::ident(&clause.name);
        Part {
            label: format!("index {name}"),
            add: clause.sql,
            drop: format!("INDEX {name}"),
            meaning,
            is_foreign_key: false,
        }
    });
    let constraints = create.constraints.into_iter().map(|constraint| {
        let meaning = format!("{:?}", definition.foreign_keys.iter().find(|key| key.name == constraint.name));
        let name = sql::ident(&constraint.name);
        let drop = format!("{} {name}", if constraint.foreign { "FOREIGN KEY" } else { "CONSTRAINT" });
        Part {
            label: format!("constraint {name}"),
            add: constraint.sql,
            drop,
            meaning,
            is_foreign_key: constraint.foreign,
        }
    });
    Ok(indexes.chain(constraints).collect())
}

/// The labels of a table's secondary indexes and constraints.
pub fn part_names(definition: &Definition) -> Result<BTreeSet<String>> {
    Ok(parts(definition)?.into_iter().map(|part| part.label).collect())
}

/// The parts of `of` that `from` lacks, or has in another form.
fn parts_missing(of: &Definition, from: &Definition) -> Result<Vec<Part>> {
    let present = parts(from)?;
    let mut parts = parts(of)?;
    parts.retain(|part| !present.iter().any(|other| part.equals(other, of.vendor == from.vendor)));
    // MariaDB checks its JSON with a constraint, which MySQL turns into one of the table's.
    parts.retain(|part| of.vendor == from.vendor || !part.add.windows(11).any(|text| text == b"json_valid("));
    Ok(parts)
}

/// The differences that only a new table mends. The vendors spell types and options differently, so between them
/// only the meaning of the columns counts.
fn core_differences(source: &Definition, target: &Definition) -> Result<Vec<String>> {
    let same_vendor = source.vendor == target.vendor;
    let mut found = Vec::new();
    let names = |definition: &Definition| definition.columns.iter().map(|c| c.name.clone()).collect::<Vec<_>>();
    let (ours, theirs) = (names(source), names(target));
    if ours.len() != theirs.len() || ours.iter().zip(&theirs).any(|(a, b)| !same_column_name(a, b)) {
        return Ok(vec![format!("the columns are ({}), not ({})", theirs.join(", "), ours.join(", "))]);
    }
    for (at, (ours, theirs)) in source.columns.iter().zip(&target.columns).enumerate() {
        let (our_detail, their_detail) = (&source.details[at], &target.details[at]);
        let same = match ours.kind {
            _ if same_vendor => ours == theirs && our_detail == their_detail,
            Kind::Json => theirs.kind == Kind::Blob { length_bytes: 4 },
            _ => ours == theirs && our_detail.generated == their_detail.generated,
        };
        if !same {
            found.push(format!("the column `{}` is defined differently", ours.name));
        }
    }
    let primary = |definition: &Definition| definition.indexes.iter().find(|i| i.is_primary()).map(|i| i.parts.clone());
    if primary(source) != primary(target) {
        found.push("the primary key differs".into());
    }
    let options = |definition: &Definition| CreateTable::parse(&definition.create).map(|c| without_counter(&c.options));
    if same_vendor && options(source)? != options(target)? {
        found.push("the engine, options or partitions differ".into());
    }
    Ok(found)
}

/// In words. Empty when the tables are defined alike.
pub fn definition_differences(source: &Definition, target: &Definition) -> Result<Vec<String>> {
    let mut found = core_differences(source, target)?;
    found.extend(parts_missing(source, target)?.iter().map(|part| format!("the target lacks the {}", part.label)));
    found.extend(parts_missing(target, source)?.iter().map(|part| format!("the target has its own {}", part.label)));
    Ok(found)
}

/// One table on its way to the source's definition.
pub struct Mending<'a> {
    pub conn: &'a mut Conn,
    pub source: &'a Definition,
}

impl Mending<'_> {
    pub fn needs_new_table(source: &Definition, target: &Definition) -> Result<bool> {
        Ok(!core_differences(source, target)?.is_empty())
    }

    /// Halts on a name, type or collation that the target cannot have.
    pub fn check_support(source: &Definition, server: &ServerInfo, catalog: &Catalog) -> Result<()> {
        let name = source.name.to_string();
        if server.lower_case_names && name != name.to_lowercase() {
            return Err(Fault::halt(format!(
                "the target's lower_case_table_names would change the name of {name}. Use a target where it is 0, \
                 or leave the table out of `tables`"
            )));
        }
        for (column, detail) in source.columns.iter().zip(&source.details) {
            let maria_only = ["uuid", "inet6", "inet4"].contains(&detail.sql_type.as_str());
            let lacks = match (&column.collation, server.vendor) {
                (Some(collation), _) if !catalog.has_collation(collation) => format!("collation {collation}"),
                (_, Vendor::MySql) if maria_only => format!("type {}", detail.sql_type),
                (_, vendor) if column.kind == Kind::Vector && (vendor != Vendor::MySql || server.version.0 < 9) => {
                    "type VECTOR".to_owned()
                }
                _ => continue,
            };
            return Err(Fault::halt(format!(
                "the target lacks the {lacks} of {}.{}. Use a target that has it, change the column on the source, \
                 or leave the table out of `tables`",
                source.name, column.name
            )));
        }
        Ok(())
    }

    /// Where a table is built before it takes the place of the one that is there.
    pub fn shadow(&self) -> TableName {
        TableName::new(STATE_SCHEMA, format!("new_{:016x}", xxh3_64(&codec::encode(&self.source.name))))
    }

    /// Creates the table under `name`, perhaps without some parts: follow it with [`add_missing`](Self::add_missing).
    pub async fn create(&mut self, name: &TableName, estimated_rows: u64, foreign_keys: bool) -> Result<()> {
        let source = self.source;
        let mut create = CreateTable::parse(&source.create)?;
        create.constraints.retain(|constraint| foreign_keys || !constraint.foreign);
        if *name != source.name {
            drop_tables(self.conn, std::slice::from_ref(name)).await?;
            // Their names would clash, and they name their parents relative to the table's own database.
            create.constraints.clear();
        }
        // A foreign key would make an index of its own, and a counter must have one.
        if estimated_rows >= LATE_INDEX_ROWS && source.foreign_keys.is_empty() {
            let counts = |at: usize| source.details[at].extra.contains("auto_increment");
            let late = |index: &&Index| !index.unique && !index.parts.iter().filter_map(|part| part.column).any(counts);
            create.indexes.retain(|clause| !source.indexes.iter().filter(late).any(|index| index.name == clause.name));
        }
        self.run(&create.to_sql(name)).await
    }

    /// Puts the shadow in the table's place.
    pub async fn swap_in(&mut self, shadow: &TableName) -> Result<()> {
        let name = &self.source.name;
        let children = format!(
            "SELECT 1 FROM information_schema.referential_constraints \
             WHERE unique_constraint_schema = {} AND referenced_table_name = {} LIMIT 1",
            sql::string(&name.database),
            sql::string(&name.table)
        );
        let old = sql::table(&TableName::new(STATE_SCHEMA, shadow.table.replace("new_", "old_")));
        let (table, shadow) = (sql::table(name), sql::table(shadow));
        // Foreign keys would follow their parent into its retirement, so a parent is missing for a moment instead.
        let script = match self.conn.query(children).await?.is_empty() {
            true => format!(
                "DROP TABLE IF EXISTS {old}; RENAME TABLE {table} TO {old}, {shadow} TO {table}; DROP TABLE {old}"
            ),
            false => format!("DROP TABLE {table}; RENAME TABLE {shadow} TO {table}"),
        };
        self.run(script.as_bytes()).await
    }

    /// Drops the parts that the source lacks. With `inherited`, an operator's own stay.
    pub async fn drop_surplus(&mut self, target: &Definition, inherited: Option<&BTreeSet<String>>) -> Result<()> {
        let wanted = part_names(self.source)?;
        let mut surplus = parts_missing(target, self.source)?;
        surplus
            .retain(|part| wanted.contains(&part.label) || inherited.is_none_or(|names| names.contains(&part.label)));
        // An index that a foreign key uses can only go after it, so the keys that stay are added again.
        if surplus.iter().any(|part| !part.is_foreign_key) {
            surplus.retain(|part| !part.is_foreign_key || !wanted.contains(&part.label));
            surplus
                .extend(parts(target)?.into_iter().filter(|part| part.is_foreign_key && wanted.contains(&part.label)));
        }
        surplus.sort_by_key(|part| !part.is_foreign_key);
        for part in surplus {
            self.alter(format!("DROP {}", part.drop).as_bytes()).await?;
        }
        Ok(())
    }

    pub async fn drop_foreign_keys(&mut self, target: &Definition) -> Result<()> {
        for part in parts(target)?.into_iter().filter(|part| part.is_foreign_key) {
            self.alter(format!("DROP {}", part.drop).as_bytes()).await?;
        }
        Ok(())
    }

    pub async fn add_missing(&mut self, target: &Definition, foreign_keys: bool) -> Result<()> {
        let mut missing = parts_missing(self.source, target)?;
        missing.retain(|part| foreign_keys || !part.is_foreign_key);
        // Plain indexes share one pass over the table. Servers take the other parts only one at a time.
        let (plain, others): (Vec<_>, Vec<_>) = missing.iter().partition(|part| part.add.starts_with(b"KEY "));
        let add = |part: &Part| [b"ADD ", part.add.as_slice()].concat();
        if !plain.is_empty() {
            self.alter(&plain.into_iter().map(add).collect::<Vec<_>>().join(&b',')).await?;
        }
        for part in others {
            self.alter(&add(part)).await?;
        }
        Ok(())
    }

    async fn alter(&mut self, change: &[u8]) -> Result<()> {
        self.run(&[format!("ALTER TABLE {} ", sql::table(&self.source.name)).as_bytes(), change].concat()).await
    }

    async fn run(&mut self, statement: &[u8]) -> Result<()> {
        let name = &self.source.name;
        let ran = async {
            self.conn.execute(format!("USE {}; SET sql_mode = '{LAX_MODE}'", sql::ident(&name.database))).await?;
            define(self.conn, statement).await?;
            self.conn.execute(format!("SET sql_mode = '{LAX_MODE},STRICT_ALL_TABLES'")).await
        };
        ran.await.map(drop).map_err(|error| Fault::from(error).during(format_args!("defining {name} on the target")))
    }
}

impl Store {
    /// Creates the databases that are missing. With `align`, the others take the source's collation too.
    pub async fn create_databases(&mut self, databases: &[Database], catalog: &Catalog, align: bool) -> Result<()> {
        let present =
            self.conn.query("SELECT schema_name, default_collation_name FROM information_schema.schemata").await?;
        for Database { name, collation } in databases {
            let known = catalog.has_collation(collation);
            let option = if known { format!("COLLATE {}", sql::string(collation)) } else { String::new() };
            let verb = match present.iter().find(|row| row.text(0) == name) {
                None => "CREATE DATABASE IF NOT EXISTS",
                Some(row) if align && known && row.text(1) != collation => "ALTER DATABASE",
                Some(_) => continue,
            };
            self.conn.execute(format!("{verb} {} {option}", sql::ident(name))).await?;
        }
        Ok(())
    }

    pub async fn drop_tables(&mut self, tables: &[TableName]) -> Result<()> {
        drop_tables(&mut self.conn, tables).await
    }
}
