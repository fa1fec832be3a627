//! Every table has a key-like column `k`, a counter `n`, a small number `u` that may be unique, and random columns.

use super::Writer;
use super::values::Type;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct KeyType {
    pub sql: &'static str,
    pub values: &'static [&'static str],
}

const WORDS: &[&str] = &["'a'", "'A'", "'a '", "'á'", "'b'", "'B'", "''", "'c'", "'dd'", "'e'"];
const KEY_TYPES: &[KeyType] = &[
    KeyType { sql: "INT", values: &["0", "1", "2", "3", "4", "5", "6", "-1"] },
    KeyType { sql: "INT", values: &["1", "2", "3", "256", "-2147483648", "2147483647"] },
    KeyType { sql: "BIGINT UNSIGNED", values: &["0", "1", "2", "3", "9223372036854775808", "18446744073709551615"] },
    KeyType { sql: "VARCHAR(8) CHARACTER SET utf8mb4 COLLATE utf8mb4_general_ci", values: WORDS },
    KeyType { sql: "VARCHAR(8) CHARACTER SET latin1 COLLATE latin1_bin", values: WORDS },
    KeyType { sql: "VARBINARY(8)", values: &["x''", "x'00'", "x'0000'", "x'61'", "x'41'", "x'6120'", "x'ff'"] },
    KeyType { sql: "DECIMAL(6,2)", values: &["0", "-0.01", "0.01", "1", "-1", "9999.99"] },
    KeyType { sql: "DATE", values: &["'1000-01-01'", "'2020-02-29'", "'2020-03-01'", "'1999-12-31'", "'9999-12-31'"] },
];
const ACTIONS: &[&str] = &["CASCADE", "CASCADE", "SET NULL", "RESTRICT"];

#[derive(Clone)]
pub(super) struct Column {
    pub name: String,
    pub kind: Type,
    pub nullable: bool,
}

#[derive(Clone)]
pub(super) struct Table {
    pub name: String,
    pub key: KeyType,
    /// Whether `k` alone is the primary key, so that other tables can refer to it.
    pub keyed_by_k: bool,
    /// The type of `p`, if the table has that column, which a foreign key may tie to a parent's `k`.
    pub parent_key: Option<KeyType>,
    /// Whether a foreign key has ever started or ended here, which rules out some DDL.
    pub tied: bool,
    pub columns: Vec<Column>,
    pub indexes: Vec<String>,
}

impl Writer {
    pub(super) fn create_table(&mut self) {
        let (name, key) = (self.new_name("t"), self.pick(KEY_TYPES));
        let primary = "PRIMARY KEY (k)";
        let identity =
            self.pick(&[primary, primary, primary, primary, "PRIMARY KEY (n, k)", "UNIQUE KEY (k)", "KEY (k)"]);
        let mut table = Table {
            name: name.clone(),
            key,
            keyed_by_k: identity == primary,
            parent_key: None,
            tied: false,
            columns: (0..self.random.usize(1..5)).map(|_| self.new_column()).collect(),
            indexes: Vec::new(),
        };
        let mut lines: Vec<_> = table.columns.iter().map(|column| self.declare(column)).collect();
        lines.extend([format!("k {} NOT NULL", key.sql), "n INT NOT NULL DEFAULT 0".into(), "u SMALLINT".into()]);
        if self.one_in(6) {
            lines.push(format!("g BIGINT AS (n * 2) {}", self.pick(&["VIRTUAL", "STORED"])));
        }
        self.random.shuffle(&mut lines);
        lines.push(identity.into());
        if self.one_in(3) {
            lines.push("UNIQUE KEY (u)".into());
        }
        self.tables.push(table.clone());
        let own = self.tables.len() - 1;
        // A table's parent is the table before it or, more rarely, itself.
        let parent = if own > 0 && !self.one_in(5) { Some(own - 1) } else { self.one_in(6).then_some(own) };
        if let Some(parent) = parent.filter(|&parent| self.tables[parent].keyed_by_k) {
            let (on_delete, on_update) = (self.pick(ACTIONS), self.pick(ACTIONS));
            let parent = &mut self.tables[parent];
            (parent.tied, table.tied, table.parent_key) = (true, true, Some(parent.key));
            lines.push(format!(
                "p {}, FOREIGN KEY (p) REFERENCES {} (k) ON DELETE {on_delete} ON UPDATE {on_update}",
                parent.key.sql, parent.name
            ));
        }
        let partitioned = !table.tied && identity.contains("(n, k)") && !lines.iter().any(|l| l == "UNIQUE KEY (u)");
        let options = if partitioned && self.one_in(2) { " PARTITION BY HASH (n) PARTITIONS 2" } else { "" };
        self.emit(format!("CREATE TABLE {name} ({}){options}", lines.join(", ")));
        self.insert("INSERT IGNORE", &table, 6, "");
        self.tables[own] = table;
    }

    pub(super) fn new_column(&mut self) -> Column {
        Column { name: self.new_name("c"), kind: self.new_type(), nullable: !self.one_in(4) }
    }

    pub(super) fn declare(&mut self, column: &Column) -> String {
        let null = if column.nullable { "NULL" } else { "NOT NULL" };
        let default = match column.kind.plain_value() {
            Some(value) if self.one_in(2) => format!(" DEFAULT {value}"),
            _ => String::new(),
        };
        let invisible = if column.nullable && self.one_in(12) { " INVISIBLE" } else { "" };
        format!("{} {} {null}{default}{invisible}", column.name, column.kind.sql())
    }
}
