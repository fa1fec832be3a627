//! MySQL sends JSON only as text, in which a decimal looks like a double and a date like a string. So a scan also asks
//! for the type of every value in the document, and reads the text by those.

use std::collections::BTreeMap;

use rowbus_model::json::{Json, MAX_DEPTH, key_order};
use rowbus_model::value::Civil;
use serde_json::value::RawValue;

/// Two fields: the document's type, and a list of the types of all array items and then of all object members.
/// A `**` path visits each container before those inside it.
pub fn type_fields(column: &str) -> String {
    format!(
        "JSON_TYPE({column}), \
         (SELECT GROUP_CONCAT(COALESCE(JSON_TYPE(item), JSON_TYPE(member))) FROM JSON_TABLE({column}, '$' COLUMNS (\
         NESTED PATH '$**[*]' COLUMNS (item JSON PATH '$'), \
         NESTED PATH '$**.*' COLUMNS (member JSON PATH '$'))) AS `rowbus inner types`)"
    )
}

/// None if the types do not fit the text.
pub fn parse(text: &[u8], root_type: &[u8], inner_types: &[u8]) -> Option<Json> {
    let mut json = outline(str::from_utf8(text).ok()?, 0)?;
    // Some versions list a JSON null, and some take it for an SQL one.
    let mut types = inner_types.split(|&byte| byte == b',').filter(|name| !matches!(*name, b"" | b"NULL"));
    settle(&mut json, root_type)?;
    for arrays in [true, false] {
        settle_children(&mut json, arrays, &mut types)?;
    }
    types.next().is_none().then_some(json)
}

/// The document with every number held as its text, in a `Decimal`.
fn outline(text: &str, depth: usize) -> Option<Json> {
    let inner = |raw: &RawValue| outline(raw.get(), depth + 1);
    Some(match text.as_bytes().first().filter(|_| depth < MAX_DEPTH)? {
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(text).ok()?;
            Json::Array(items.into_iter().map(inner).collect::<Option<_>>()?)
        }
        b'{' => {
            let members: BTreeMap<String, &RawValue> = serde_json::from_str(text).ok()?;
            let mut members: Vec<_> =
                members.into_iter().map(|(key, raw)| Some((key, inner(raw)?))).collect::<Option<_>>()?;
            members.sort_by(|a, b| key_order(a.0.as_bytes(), b.0.as_bytes()));
            Json::Object(members)
        }
        b'"' => Json::String(serde_json::from_str(text).ok()?),
        b'n' => Json::Null,
        b't' | b'f' => Json::Bool(text == "true"),
        _ => Json::Decimal(text.into()),
    })
}

fn children(json: &mut Json) -> impl Iterator<Item = &mut Json> {
    let (items, members): (&mut [Json], &mut [(String, Json)]) = match json {
        Json::Array(items) => (items, &mut []),
        Json::Object(members) => (&mut [], members),
        _ => (&mut [], &mut []),
    };
    items.iter_mut().chain(members.iter_mut().map(|(_, member)| member))
}

/// Gives their types to the children of every array, or else of every object.
fn settle_children<'t>(json: &mut Json, arrays: bool, types: &mut impl Iterator<Item = &'t [u8]>) -> Option<()> {
    if matches!(json, Json::Array(_)) == arrays {
        children(json)
            .filter(|child| !matches!(child, Json::Null))
            .try_for_each(|child| settle(child, types.next()?))?;
    }
    children(json).try_for_each(|child| settle_children(child, arrays, types))
}

fn settle(json: &mut Json, type_name: &[u8]) -> Option<()> {
    *json = match (&*json, type_name) {
        (Json::Null, b"NULL")
        | (Json::Bool(_), b"BOOLEAN")
        | (Json::Array(_), b"ARRAY")
        | (Json::Object(_), b"OBJECT")
        | (Json::String(_), b"STRING")
        | (Json::Decimal(_), b"DECIMAL") => return Some(()),
        (Json::Decimal(text), b"INTEGER") => Json::Int(text.parse().ok()?),
        (Json::Decimal(text), b"UNSIGNED INTEGER") => Json::UInt(text.parse().ok()?),
        (Json::Decimal(text), b"DOUBLE") => Json::Double(text.parse().ok()?),
        (Json::String(text), b"DATE") => Json::Date(civil(text)?),
        (Json::String(text), b"DATETIME") => Json::DateTime(civil(text)?),
        (Json::String(text), b"TIMESTAMP") => Json::Timestamp(civil(text)?),
        (Json::String(text), b"TIME") => {
            let [hours, minutes, seconds, micros] = numbers(text.trim_start_matches('-'))?.map(i64::from);
            let size = ((hours * 60 + minutes) * 60 + seconds).checked_mul(1_000_000)?.checked_add(micros)?;
            Json::Time(if text.starts_with('-') { -size } else { size })
        }
        (Json::String(text), _) => {
            let (mysql_type, encoded) = text.strip_prefix("base64:type")?.split_once(':')?;
            let bytes = base64_simd::forgiving_decode_to_vec(encoded.as_bytes()).ok()?;
            Json::Opaque { mysql_type: mysql_type.parse().ok()?, bytes }
        }
        _ => return None,
    };
    Some(())
}

/// The fields of a date or time, whose fraction always has six digits. Missing ones are zero.
fn numbers<const N: usize>(text: &str) -> Option<[u32; N]> {
    let mut numbers = [0; N];
    for (at, field) in text.split(['-', ' ', ':', '.']).enumerate() {
        *numbers.get_mut(at)? = field.parse().ok()?;
    }
    Some(numbers)
}

fn civil(text: &str) -> Option<Civil> {
    let [year, small @ .., micros] = numbers::<7>(text)?;
    let [month, day, hour, minute, second] = small.map(|field| field as u8);
    Some(Civil { year: year as u16, month, day, hour, minute, second, micros })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_text_takes_the_types_that_are_listed() {
        let text = br#"{"b": [1.5, null, 1.5, {"t": "-01:02:03.000004"}], "aa": 7, "ab": "base64:type15:yv4="}"#;
        let types = b"DOUBLE,NULL,DECIMAL,OBJECT,ARRAY,UNSIGNED INTEGER,BLOB,TIME";
        let time = Json::Object(vec![("t".into(), Json::Time(-3_723_000_004))]);
        let expected = Json::Object(vec![
            ("b".into(), Json::Array(vec![Json::Double(1.5), Json::Null, Json::Decimal("1.5".into()), time])),
            ("aa".into(), Json::UInt(7)),
            ("ab".into(), Json::Opaque { mysql_type: 15, bytes: vec![0xca, 0xfe] }),
        ]);
        assert_eq!(parse(text, b"OBJECT", types), Some(expected));
    }

    #[test]
    fn types_that_do_not_fit_are_refused() {
        for types in ["", "INTEGER", "STRING,INTEGER", "INTEGER,DATE", "INTEGER,STRING,STRING"] {
            assert_eq!(parse(br#"[1, "a"]"#, b"ARRAY", types.as_bytes()), None, "{types}");
        }
    }
}
