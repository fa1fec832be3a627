//! Compares databases with plain SQL: every part of each definition, and every stored value.

use std::collections::{BTreeMap, BTreeSet};

use crate::Server;
use crate::client::{RawRow, quote};

/// `SHOW CREATE TABLE` spells equal tables differently, so definitions are compared by parts. Each entry is a view
/// of `information_schema`, its schema column, and what to select.
const DEFINITION: [(&str, &str, &str); 7] = [
    ("tables", "table_schema", "engine, table_collation, table_comment"),
    (
        "columns",
        "table_schema",
        "column_name, ordinal_position, column_type, is_nullable, collation_name, column_default, \
         column_default IS NULL, extra, generation_expression > '', column_comment",
    ),
    ("statistics", "table_schema", "index_name, seq_in_index, column_name, non_unique, sub_part, collation"),
    ("partitions", "table_schema", "partition_name, partition_method, partition_description"),
    // MariaDB names a column's own check after the column as it was first called, and no statement can set that name.
    (
        "table_constraints",
        "table_schema",
        "IF(constraint_type = 'CHECK' AND VERSION() LIKE '%MariaDB%', '', constraint_name), constraint_type",
    ),
    ("key_column_usage", "table_schema", "constraint_name, column_name, referenced_table_name, referenced_column_name"),
    ("referential_constraints", "constraint_schema", "constraint_name, update_rule, delete_rule"),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// Definitions and rows, between servers of one version.
    Whole,
    /// Column names and rows, for servers that spell definitions differently or a target that was altered.
    Rows,
}

#[derive(Default)]
struct Table {
    definition: BTreeSet<String>,
    selected: Vec<String>,
    /// How often each row occurs.
    rows: BTreeMap<RawRow, u64>,
}

/// The tables of some databases, by database and name.
pub struct Contents(BTreeMap<(String, String), Table>);

impl Contents {
    pub fn read(server: &Server, databases: &[&str], depth: Depth) -> Self {
        let mut client = server.connect();
        let mut catalog = |view: &str, schema: &str, selected: &str, rest: &str| {
            let names = databases.join("', '");
            let rows = client.rows(&format!(
                "SELECT {schema}, table_name, {selected} FROM information_schema.{view} \
                 WHERE {schema} IN ('{names}') {rest}"
            ));
            rows.into_iter().map(|row| ((row[0].clone(), row[1].clone()), row[2..].to_vec()))
        };
        let names = catalog("tables", "table_schema", "1", "AND table_type <> 'VIEW'");
        let mut tables: BTreeMap<_, _> = names.map(|(name, _)| (name, Table::default())).collect();
        for (name, column) in catalog("columns", "table_schema", "column_name, data_type", "ORDER BY ordinal_position")
        {
            tables.entry(name).and_modify(|table| {
                table.definition.insert(format!("column {} is {}", table.selected.len(), column[0]));
                table.selected.push(exact(&column[0], &column[1], depth));
            });
        }
        for (view, schema, selected) in DEFINITION.into_iter().filter(|_| depth == Depth::Whole) {
            for (name, part) in catalog(view, schema, selected, "") {
                tables.entry(name).and_modify(|table| table.definition.extend([format!("{view} {part:?}")]));
            }
        }
        for ((database, name), table) in &mut tables {
            let sql = format!("SELECT {} FROM {}.{}", table.selected.join(", "), quote(database), quote(name));
            for row in client.raw_rows(&sql) {
                *table.rows.entry(row).or_default() += 1;
            }
        }
        Self(tables)
    }

    /// One difference for each table that has any, with its database.
    pub fn differences(&self, found: &Self) -> Vec<(String, String)> {
        let names: BTreeSet<_> = self.0.keys().chain(found.0.keys()).collect();
        let differences = names.into_iter().filter_map(|name| {
            let difference = match (self.0.get(name), found.0.get(name)) {
                (Some(expected), Some(found)) => expected.difference(found)?,
                (Some(_), None) => "is missing".to_owned(),
                (None, _) => "should not exist".to_owned(),
            };
            Some((name.0.clone(), format!("table {} {difference}", name.1)))
        });
        differences.collect()
    }

    #[track_caller]
    pub fn assert_same(&self, found: &Self, whose: &str) {
        let lines: Vec<_> = self.differences(found).into_iter().map(|(_, difference)| difference).collect();
        assert!(lines.is_empty(), "{whose} differs from the source:\n{}", lines.join("\n"));
    }
}

impl Table {
    fn difference(&self, found: &Self) -> Option<String> {
        if self.definition != found.definition {
            let only = |a: &Self, b: &Self| a.definition.difference(&b.definition).cloned().collect::<Vec<_>>();
            let (lacks, has) = (only(self, found).join("; "), only(found, self).join("; "));
            return Some(format!("has another definition\n  lacks: {lacks}\n  has: {has}"));
        }
        (self.rows != found.rows)
            .then(|| format!("has other rows\n  lacks {}\n  has {}", self.surplus(found), found.surplus(self)))
    }

    fn surplus(&self, other: &Self) -> String {
        let rows: Vec<_> = self.rows.iter().filter(|(row, count)| other.rows.get(*row) < Some(count)).collect();
        let cell = |cell: &Option<Vec<u8>>| match cell {
            Some(bytes) => format!("'{:.120}'", bytes.escape_ascii().to_string()),
            None => "NULL".to_owned(),
        };
        let shown = rows.iter().take(3).map(|(row, _)| row.iter().map(cell).collect::<Vec<_>>().join(", "));
        format!("{}: {}", rows.len(), shown.collect::<Vec<_>>().join(" | "))
    }
}

/// An expression that tells any two stored values of a column apart.
fn exact(column: &str, data_type: &str, depth: Depth) -> String {
    let name = quote(column);
    let bytes = format!("CAST({name} AS BINARY)");
    let short = format!("IF(LENGTH({bytes}) > 200, CAST(SHA2({bytes}, 256) AS BINARY), {bytes})");
    match data_type {
        // A FLOAT prints with six digits unless it is widened.
        "float" | "double" => format!("CAST({name} * 1e0 AS CHAR)"),
        "enum" | "set" | "bit" => format!("CAST({name} + 0 AS CHAR)"),
        // A date inside a document prints like a string, but does not equal one.
        "json" if depth == Depth::Whole => format!("CONCAT({short}, '/', {name} = CAST(CAST({name} AS CHAR) AS JSON))"),
        _ if ["blob", "text", "json"].iter().any(|long| data_type.ends_with(long)) => short,
        _ => bytes,
    }
}

#[track_caller]
pub fn assert_equal(source: &Server, target: &Server, database: &str) {
    let depth = if source.flavor == target.flavor { Depth::Whole } else { Depth::Rows };
    let [expected, found] = [source, target].map(|server| Contents::read(server, &[database], depth));
    assert!(!expected.0.is_empty(), "the source has no table in {database}");
    expected.assert_same(&found, "the target");
}
