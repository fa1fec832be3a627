//! The labels of `ENUM` and `SET` that a catalogue cannot show.
//!
//! Servers print a character beyond U+FFFF in a label as `?`. MariaDB can be made to give any label as a value. MySQL
//! gives only those that some row has, so its others stay `?` until a row takes them.

use rowbus_model::{Definition, Kind, Result, Vendor};

use crate::{Conn, sql};

pub async fn restore(conn: &mut Conn, table: &mut Definition) -> Result<()> {
    for at in 0..table.columns.len() {
        let mut labels = table.columns[at].labels.clone();
        for (index, label) in labels.iter_mut().enumerate().filter(|(_, label)| label.contains('?')) {
            if let Some(real) = read(conn, table, at, index).await?.filter(|real| real.chars().any(|c| c > '\u{ffff}'))
            {
                *label = real;
            }
        }
        if labels != table.columns[at].labels {
            relabel(table, at, labels);
        }
    }
    Ok(())
}

async fn read(conn: &mut Conn, table: &Definition, at: usize, index: usize) -> Result<Option<String>> {
    let (name, column) = (sql::table(&table.name), sql::ident(&table.columns[at].name));
    let is_set = matches!(table.columns[at].kind, Kind::Set { .. });
    let number = if is_set { 1u64 << (index % 64) } else { index as u64 + 1 };
    let query = match (table.vendor, is_set) {
        // The first row gives the column its type, and the second is stored in it.
        (Vendor::MariaDb, _) => format!(
            "WITH RECURSIVE x (i, c) AS (SELECT 0, t.{column} FROM (SELECT 1) d LEFT JOIN {name} t ON FALSE \
             UNION ALL SELECT 1, {number} FROM x WHERE i = 0) SELECT CONVERT(c USING utf8mb4), 0 FROM x WHERE i = 1"
        ),
        (Vendor::MySql, false) => {
            format!("SELECT CONVERT({column} USING utf8mb4), 0 FROM {name} WHERE {column} + 0 = {number} LIMIT 1")
        }
        (Vendor::MySql, true) => format!(
            "SELECT CONVERT({column} USING utf8mb4), BIT_COUNT({column} & {}) FROM {name} WHERE {column} & {number} LIMIT 1",
            number - 1
        ),
    };
    let rows = conn.query(query).await?;
    let label =
        rows.first().and_then(|row| if is_set { row.text(0).split(',').nth(row.parse(1)?) } else { Some(row.text(0)) });
    Ok(label.map(String::from))
}

fn relabel(table: &mut Definition, at: usize, labels: Vec<String>) {
    let quote = |label: &String| format!("'{}'", label.replace('\\', "\\\\").replace('\'', "''"));
    let (column, detail) = (&mut table.columns[at], &mut table.details[at]);
    let word = if matches!(column.kind, Kind::Set { .. }) { "set" } else { "enum" };
    let sql_type = format!("{word}({})", labels.iter().map(quote).collect::<Vec<_>>().join(","));
    let [old, new] = [&detail.sql_type, &sql_type].map(|text| format!("\n  {} {text}", sql::ident(&column.name)));
    if let Some(start) = table.create.windows(old.len()).position(|text| text == old.as_bytes()) {
        table.create.splice(start..start + old.len(), new.bytes());
    }
    (column.labels, detail.sql_type) = (labels, sql_type);
}
