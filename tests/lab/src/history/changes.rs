//! Transactions, and the statements in them.

use super::Writer;
use super::table::Table;

const SMALL: &[&str] = &["NULL", "NULL", "1", "2", "3", "4", "5", "6", "7", "8"];

impl Writer {
    pub(super) fn transaction(&mut self) {
        match self.random.u32(..16) {
            0..6 => self.change(),
            6..12 => self.changes_between("BEGIN", "COMMIT"),
            12 => self.changes_between("BEGIN", "ROLLBACK"),
            13 => {
                self.changes_between("BEGIN", "SAVEPOINT s");
                self.change();
                self.changes_between("ROLLBACK TO s", "COMMIT");
            }
            14 => {
                self.changes_between("XA START 'x'", "XA END 'x'");
                self.emit("XA PREPARE 'x'");
                let outcome = self.pick(&["COMMIT", "COMMIT", "ROLLBACK"]);
                self.emit(format!("XA {outcome} 'x'"));
            }
            _ => self.changes_between("SET foreign_key_checks = 0", "SET foreign_key_checks = 1"),
        }
    }

    fn changes_between(&mut self, first: &str, last: &str) {
        self.emit(first);
        for _ in 0..self.random.usize(1..5) {
            self.change();
        }
        self.emit(last);
    }

    fn change(&mut self) {
        let table = self.tables[self.random.usize(..self.tables.len())].clone();
        let name = &table.name;
        let [one, other] = [(); 2].map(|()| self.pick(table.key.values));
        let some = match self.random.u32(..5) {
            0 => format!("k <> {one}"),
            1 => format!("k >= {one} LIMIT 1"),
            2 => format!("k <= {one}"),
            _ => format!("k IN ({one}, {other})"),
        };
        match self.random.u32(..14) {
            0..3 => self.insert("INSERT IGNORE", &table, 3, ""),
            3 => self.insert("REPLACE", &table, 2, ""),
            4 => self.insert("INSERT", &table, 2, " ON DUPLICATE KEY UPDATE n = n + 1"),
            5..9 => {
                let (column, value) = self.assignment(&table);
                self.emit(format!("UPDATE {name} SET {column} = {value} WHERE {some}"));
            }
            9 => self.emit(format!("UPDATE {name} SET k = {other} WHERE k = {one}")),
            10 => {
                // Values move between rows, by way of a range that no row uses.
                self.emit(format!("UPDATE {name} SET u = u + 100"));
                self.emit(format!("UPDATE {name} SET u = 109 - u"));
            }
            11 => self.emit(format!("UPDATE {name} SET n = n + 1 ORDER BY n DESC")),
            _ => self.emit(format!("DELETE FROM {name} WHERE {some}")),
        }
    }

    /// Values for all columns but `k`.
    fn assignments(&mut self, table: &Table) -> Vec<(String, String)> {
        let mut all = vec![("n".into(), self.random.u32(..3).to_string()), ("u".into(), self.pick(SMALL).into())];
        if let Some(parent) = table.parent_key {
            all.push(("p".into(), if self.one_in(5) { "NULL" } else { self.pick(parent.values) }.into()));
        }
        all.extend(table.columns.iter().map(|column| (column.name.clone(), self.value(column))));
        all
    }

    fn assignment(&mut self, table: &Table) -> (String, String) {
        let mut all = self.assignments(table);
        all.swap_remove(self.random.usize(..all.len()))
    }

    pub(super) fn insert(&mut self, verb: &str, table: &Table, count: usize, tail: &str) {
        let (mut columns, mut rows) = (Vec::new(), Vec::<String>::new());
        for _ in 0..count {
            let values: Vec<_>;
            (columns, values) = self.assignments(table).into_iter().unzip();
            let row = format!("({}, {})", self.pick(table.key.values), values.join(", "));
            // A table without a key can hold the same row twice.
            let times = if self.one_in(8) { 2 } else { 1 };
            rows.extend(std::iter::repeat_n(row, times));
        }
        self.emit(format!("{verb} INTO {} (k, {}) VALUES {}{tail}", table.name, columns.join(", "), rows.join(", ")));
    }
}
