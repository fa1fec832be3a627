//! JSON values in statements: text where MySQL parses it back to the same value, else an expression of typed leaves.

use mysql_common::constants::ColumnType;
use rowbus_model::json::Json;
use rowbus_model::{Fault, Result, Vendor, value};

use super::{civil, decimal, double, introduced, put, quoted};
use crate::ServerInfo;

/// MySQL's parser makes integers from here on unsigned.
const FIRST_UNSIGNED: u64 = 1 << 32;

pub fn literal(out: &mut Vec<u8>, json: &Json, server: &ServerInfo) -> Result<()> {
    if server.vendor == Vendor::MariaDb || survives_text(json, server) {
        quoted(out, json.to_string().as_bytes());
        return Ok(());
    }
    out.extend_from_slice(b"CAST(");
    expression(out, json, server)?;
    out.extend_from_slice(b" AS JSON)");
    Ok(())
}

fn survives_text(json: &Json, server: &ServerInfo) -> bool {
    match json {
        Json::Null | Json::Bool(_) | Json::String(_) => true,
        Json::Int(number) => *number < FIRST_UNSIGNED as i64,
        Json::UInt(number) => *number >= FIRST_UNSIGNED,
        Json::Double(number) => server.version >= (9, 6, 0) || is_short(*number),
        Json::Array(items) => items.iter().all(|item| survives_text(item, server)),
        Json::Object(members) => members.iter().all(|(_, member)| survives_text(member, server)),
        Json::Decimal(_) | Json::Date(_) | Json::Time(_) | Json::DateTime(_) | Json::Timestamp(_) => false,
        Json::Opaque { .. } => false,
    }
}

/// Older parsers divide the digits by a power of ten, which is exact only while a double holds both exactly.
fn is_short(number: f64) -> bool {
    let size = number.abs();
    size == 0.0 || ((1e-7..1e14).contains(&size) && format!("{size:e}").find('e').is_some_and(|length| length <= 15))
}

/// An SQL value that becomes this JSON value inside `JSON_ARRAY`, `JSON_OBJECT` or a cast.
fn expression(out: &mut Vec<u8>, json: &Json, server: &ServerInfo) -> Result<()> {
    match json {
        Json::Array(items) if !survives_text(json, server) => {
            for (at, item) in items.iter().enumerate() {
                put(out, if at == 0 { "JSON_ARRAY(" } else { "," });
                expression(out, item, server)?;
            }
            out.push(b')');
        }
        Json::Object(members) if !survives_text(json, server) => {
            for (at, (key, member)) in members.iter().enumerate() {
                put(out, if at == 0 { "JSON_OBJECT(" } else { "," });
                quoted(out, key.as_bytes());
                out.push(b',');
                expression(out, member, server)?;
            }
            out.push(b')');
        }
        Json::Null | Json::Bool(_) | Json::Array(_) | Json::Object(_) => {
            out.extend_from_slice(b"CAST(");
            quoted(out, json.to_string().as_bytes());
            out.extend_from_slice(b" AS JSON)");
        }
        Json::String(text) => quoted(out, text.as_bytes()),
        Json::Int(number) => put(out, format_args!("CAST({number} AS SIGNED)")),
        Json::UInt(number) => put(out, format_args!("CAST({number} AS UNSIGNED)")),
        Json::Double(number) => double(out, *number)?,
        Json::Decimal(text) if text.contains('.') => decimal(out, text.as_bytes())?,
        Json::Decimal(text) => {
            out.extend_from_slice(b"CAST(");
            decimal(out, text.as_bytes())?;
            put(out, format_args!(" AS DECIMAL({}))", text.trim_start_matches('-').len().min(65)));
        }
        Json::Date(date) => {
            out.extend_from_slice(b"DATE");
            civil(out, *date, None);
        }
        Json::DateTime(time) => {
            out.extend_from_slice(b"TIMESTAMP");
            civil(out, *time, Some(6));
        }
        Json::Time(micros) => put(out, format_args!("TIME'{}'", value::time(*micros, 6))),
        Json::Timestamp(time) => through_column(out, "TIMESTAMP(6)", |out| {
            civil(out, *time, Some(6));
            Ok(())
        })?,
        Json::Opaque { mysql_type, bytes } => opaque(out, *mysql_type, bytes)?,
    }
    Ok(())
}

/// Only columns have some types, so this passes the value through a table of one column.
fn through_column(out: &mut Vec<u8>, sql_type: &str, value: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
    out.extend_from_slice(b"(SELECT CAST(v AS JSON) FROM JSON_TABLE(JSON_ARRAY(");
    value(out)?;
    put(out, format_args!("), '$[0]' COLUMNS (v {sql_type} PATH '$' ERROR ON ERROR)) AS leaf)"));
    Ok(())
}

/// Raw bytes remember the type of the column that they came from.
fn opaque(out: &mut Vec<u8>, mysql_type: u8, bytes: &[u8]) -> Result<()> {
    let raw = |out: &mut Vec<u8>| introduced(out, "binary", bytes);
    match (ColumnType::try_from(mysql_type), bytes.len()) {
        (Ok(ColumnType::MYSQL_TYPE_VARCHAR), _) => raw(out),
        (Ok(ColumnType::MYSQL_TYPE_STRING), length @ ..=255) => through_column(out, &format!("BINARY({length})"), raw),
        (Ok(ColumnType::MYSQL_TYPE_TINY_BLOB), _) => through_column(out, "TINYBLOB", raw),
        (Ok(ColumnType::MYSQL_TYPE_BLOB), _) => through_column(out, "BLOB", raw),
        (Ok(ColumnType::MYSQL_TYPE_MEDIUM_BLOB), _) => through_column(out, "MEDIUMBLOB", raw),
        (Ok(ColumnType::MYSQL_TYPE_LONG_BLOB), _) => through_column(out, "LONGBLOB", raw),
        (Ok(ColumnType::MYSQL_TYPE_BIT), length @ 1..=8) => {
            through_column(out, &format!("BIT({})", 8 * length), |out| {
                put(out, bytes.iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte)));
                Ok(())
            })
        }
        _ => Err(Fault::halt(format!(
            "SQL cannot write a JSON value that holds raw bytes of MySQL's type {mysql_type}: change it on the source"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::tests::server;

    fn written(json: &Json, version: (u16, u16, u16)) -> String {
        let mut out = Vec::new();
        literal(&mut out, json, &server(version)).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn only_what_text_would_change_is_typed() {
        let plain = Json::Array(vec![Json::Int(1), Json::Double(19.99), Json::String("it's".into())]);
        assert_eq!(written(&plain, (8, 4, 2)), r#"'[1, 19.99, "it''s"]'"#);
        let long = Json::Double(0.1 + 0.2);
        assert_eq!(written(&long, (9, 6, 0)), "'0.30000000000000004'");
        assert_eq!(written(&long, (8, 4, 2)), "CAST(3.0000000000000004e-1 AS JSON)");
        let mixed = Json::Object(vec![("a".into(), Json::Decimal("1.50".into())), ("b".into(), Json::Array(vec![]))]);
        assert_eq!(written(&mixed, (9, 6, 0)), "CAST(JSON_OBJECT('a',1.50,'b',CAST('[]' AS JSON)) AS JSON)");
    }
}
