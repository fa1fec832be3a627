//! Changes of definitions.

use super::Writer;
use super::table::Table;
use super::values::Type;

impl Writer {
    pub(super) fn ddl(&mut self) {
        let at = self.random.usize(..self.tables.len());
        let mut table = self.tables[at].clone();
        let name = table.name.clone();
        match self.random.u32(..14) {
            0 => return self.create_table(),
            1 => {
                table.name = self.new_name("t");
                self.emit(format!("RENAME TABLE {name} TO {}", table.name));
            }
            2 if !table.tied => self.emit(format!("TRUNCATE TABLE {name}")),
            3 if !table.tied => {
                self.tables.remove(at);
                self.emit(format!("DROP TABLE {name}"));
                return self.create_table();
            }
            4 if !table.tied => self.swap_with_shadow(&table),
            _ => {
                let change = self.alteration(&mut table);
                self.emit(format!("ALTER TABLE {name} {change}"));
            }
        }
        self.tables[at] = table;
    }

    /// What online schema change tools do.
    fn swap_with_shadow(&mut self, table: &Table) {
        let name = &table.name;
        let columns: String = table.columns.iter().map(|column| format!(", {}", column.name)).collect();
        self.emit(format!("CREATE TABLE shadow LIKE {name}"));
        self.emit(format!("INSERT IGNORE INTO shadow (k, n, u{columns}) SELECT k, n, u{columns} FROM {name}"));
        self.emit(format!("RENAME TABLE {name} TO retired, shadow TO {name}"));
        self.emit("DROP TABLE retired");
    }

    fn alteration(&mut self, table: &mut Table) -> String {
        let at = (!table.columns.is_empty()).then(|| self.random.usize(..table.columns.len()));
        let place = self.pick(&["", "", " FIRST", " AFTER k"]);
        match (self.random.u32(..10), at) {
            (0 | 1, Some(at)) => format!("DROP COLUMN {}", table.columns.remove(at).name),
            (2, Some(at)) => {
                let old = std::mem::replace(&mut table.columns[at].name, self.new_name("c"));
                format!("RENAME COLUMN {old} TO {}", table.columns[at].name)
            }
            (3 | 4, Some(at)) => {
                let column = &mut table.columns[at];
                column.kind = self.converted(column.kind);
                column.nullable = true;
                format!("MODIFY {}{place}", self.declare(column))
            }
            (5, _) => match table.indexes.pop() {
                Some(index) => format!("DROP INDEX {index}"),
                None => {
                    let index = self.new_name("i");
                    table.indexes.push(index.clone());
                    format!("ADD INDEX {index} (u, n DESC)")
                }
            },
            (6, _) if !table.tied && table.keyed_by_k => {
                table.keyed_by_k = false;
                self.pick(&["DROP PRIMARY KEY", "DROP PRIMARY KEY, ADD PRIMARY KEY (k, n)"]).into()
            }
            (7, _) => self.pick(&["FORCE", "COMMENT 'changed'", "ALTER COLUMN n SET DEFAULT 7"]).into(),
            _ => {
                let mut column = self.new_column();
                // Old rows would get a value that is no document.
                column.nullable |= matches!(column.kind, Type::Json);
                let change = format!("ADD COLUMN {}{place}", self.declare(&column));
                table.columns.push(column);
                change
            }
        }
    }

    /// A type that the server converts `old` to, often by rounding or cutting values.
    fn converted(&mut self, old: Type) -> Type {
        let new = self.new_type();
        let same_family = std::mem::discriminant(&old) == std::mem::discriminant(&new);
        match old {
            Type::Text { .. } if !same_family => Type::Text { base: "VARCHAR(6)", charset: "utf8mb4" },
            _ if same_family || (old.is_number() && new.is_number()) => new,
            _ if old.is_number() => Type::Integer { bytes: 2, unsigned: false },
            _ => old,
        }
    }
}
