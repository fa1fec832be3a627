//! Round trips through the writer and the decoder, and damage to what they exchange.

mod samples;

use fastrand::Rng;
use rowbus_model::json::Json;
use rowbus_model::row::{cell, is_whole};
use rowbus_model::schema::{ColumnDetail, Generated, Index, IndexPart};
use rowbus_model::{Cell, Column, Definition, Kind, Outside, Result, Row, RowBuilder, TableName, Vendor};

use super::input::{Input, put_packed};
use super::writer::HEADER_BYTES;
use super::{EventWriter, RowsEvent, Scratch, TableMap, decimal, json_diff, jsonb, values};
use crate::ddl::tests::{collations, damaged, rounds, server};

type Change = (Option<Vec<u8>>, Option<Vec<u8>>);

fn table(kinds: &[Kind]) -> Definition {
    let column = |(at, &kind)| Column { name: format!("c{at}"), kind, nullable: true, collation: None, labels: vec![] };
    let detail =
        ColumnDetail { sql_type: String::new(), generated: Generated::No, default: None, extra: String::new() };
    Definition {
        name: TableName::new("shop", "item"),
        vendor: Vendor::MySql,
        create: Vec::new(),
        engine: "InnoDB".into(),
        transactional: true,
        columns: kinds.iter().enumerate().map(column).collect(),
        details: vec![detail; kinds.len()],
        indexes: Vec::new(),
        foreign_keys: Vec::new(),
        cascade_sources: Vec::new(),
    }
}

/// Makes the first columns the primary key.
fn keyed(mut table: Definition, columns: usize) -> Definition {
    let parts = (0..columns).map(|at| IndexPart { column: Some(at), prefix: None, descending: false }).collect();
    table.indexes.push(Index { name: "PRIMARY".into(), unique: true, method: "BTREE".into(), parts });
    table.columns[..columns].iter_mut().for_each(|column| column.nullable = false);
    table
}

fn events(mut bytes: &[u8]) -> Vec<(u8, Vec<u8>)> {
    let mut events = Vec::new();
    while !bytes.is_empty() {
        let event = bytes.slice((&bytes[9..]).little(4).unwrap() as usize).unwrap();
        events.push((event[4], event[HEADER_BYTES..].to_vec()));
    }
    events
}

/// Adds what a source adds under `binlog_row_metadata=FULL`.
fn with_metadata(mut map: Vec<u8>, table: &Definition) -> Vec<u8> {
    let (mut signs, mut names, mut sets, mut enums) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let labels = |out: &mut Vec<u8>, count: usize| {
        put_packed(out, count);
        out.extend(b"\x01\xe9".repeat(count));
    };
    for column in &table.columns {
        names.extend([column.name.len() as u8].iter().chain(column.name.as_bytes()));
        match column.kind {
            Kind::Int { unsigned, .. } => signs.push(unsigned),
            Kind::Decimal { .. } | Kind::Float | Kind::Double | Kind::Year => signs.push(false),
            Kind::Set { members } => labels(&mut sets, members.into()),
            Kind::Enum { members } => labels(&mut enums, members.into()),
            _ => {}
        }
    }
    let signs = signs.chunks(8).map(|bits| (0..bits.len()).map(|at| u8::from(bits[at]) << (7 - at)).sum()).collect();
    for (code, value) in [(1, signs), (2, vec![63]), (4, names), (5, sets), (6, enums), (10, vec![8])] {
        map.push(code);
        put_packed(&mut map, value.len());
        map.extend(value);
    }
    map
}

fn decode(map: &TableMap, event_type: u8, body: &[u8]) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    RowsEvent::parse(event_type, body)?.decode(map, &mut Scratch::default(), |before, after| {
        changes.push((before.map(<[u8]>::to_vec), after.map(<[u8]>::to_vec)));
        Ok(())
    })?;
    Ok(changes)
}

/// A random table, rows for it, and the table map and rows event that insert them.
fn inserted(random: &mut Rng) -> (Definition, Vec<Row>, Vec<u8>, (u8, Vec<u8>)) {
    let kinds: Vec<_> = (0..random.usize(1..20)).map(|_| samples::kind(random)).collect();
    let table = keyed(table(&kinds), 1);
    let rows: Vec<_> = (0..random.usize(1..4)).map(|_| samples::row(random, &table.columns)).collect();
    let vendor = if random.bool() { Vendor::MySql } else { Vendor::MariaDb };
    let mut out = Vec::new();
    EventWriter::new(&table, &server(vendor)).unwrap().inserts(&mut out, rows.iter().map(|row| &row[..])).unwrap();
    let [(_, map), event] = events(&out).try_into().unwrap();
    let map = with_metadata(map, &table);
    (table, rows, map, event)
}

fn int_row(numbers: &[i64]) -> Row {
    let mut row = RowBuilder::default();
    numbers.iter().for_each(|&number| row.int(number));
    row.take()
}

const INT: Kind = Kind::Int { bytes: 4, unsigned: false };

fn encoded(json: &Json) -> Vec<u8> {
    let mut bytes = Vec::new();
    json.encode(&mut bytes);
    bytes
}

#[test]
fn written_rows_decode_to_the_same_bytes() {
    let mut random = Rng::with_seed(1);
    for _ in 0..rounds() {
        let (table, rows, map, (event_type, body)) = inserted(&mut random);
        let map = TableMap::parse(&map, Vendor::MySql, &collations()).unwrap();
        assert!(table.fits(&map.shape), "{table:?} {map:?}");
        assert!(map.shape.columns.iter().flat_map(|column| &column.labels).all(|label| label == "é"));
        let expected: Vec<_> = rows.iter().map(|row| (None, Some(row.to_vec()))).collect();
        assert_eq!(decode(&map, event_type, &body).unwrap(), expected, "{:?}", table.columns);
    }
}

#[test]
fn damaged_events_are_refused_or_give_whole_rows() {
    let mut random = Rng::with_seed(2);
    for _ in 0..rounds() {
        let (_, _, sound, (event_type, body)) = inserted(&mut random);
        for _ in 0..10 {
            let vendor = if random.bool() { Vendor::MySql } else { Vendor::MariaDb };
            let map = if random.bool() { damaged(&mut random, &sound) } else { sound.clone() };
            let Ok(map) = TableMap::parse(&map, vendor, &collations()) else { continue };
            let event_type = random.choice([event_type, event_type, 31, 39, 166]).unwrap();
            for (before, after) in decode(&map, event_type, &damaged(&mut random, &body)).unwrap_or_default() {
                assert!(before.iter().chain(&after).all(|row| is_whole(row, map.shape.columns.len())));
            }
        }
    }
}

#[test]
fn a_damaged_value_is_refused_or_written_so_that_it_can_be_read() {
    let mut random = Rng::with_seed(3);
    for _ in 0..10 * rounds() {
        let table = keyed(table(&[samples::kind(&mut random)]), 1);
        let (kind, row) = (table.columns[0].kind, samples::row(&mut random, &table.columns));
        let Cell::Value(sound) = cell(&row, 0) else { panic!("a key is never NULL") };
        let (value, mut out) = (damaged(&mut random, sound), Vec::new());
        _ = Json::decode(&value).map(|json| json.to_string());
        if values::encode(kind, &value, &mut out).is_some() && kind != Kind::Json {
            let mut input = &out[..];
            values::decode(values::Layout::Plain(kind), &mut input, &mut RowBuilder::default(), &mut Vec::new());
            assert!(input.is_empty(), "{kind:?} {value:?}");
        }
    }
}

#[test]
fn values_are_read_as_servers_write_them() {
    let read = |kind, mut input: &[u8]| {
        let mut row = RowBuilder::default();
        values::decode(values::Layout::Plain(kind), &mut input, &mut row, &mut Vec::new()).unwrap();
        row.take()
    };
    assert_eq!(read(Kind::Int { bytes: 3, unsigned: false }, &[0, 0, 0x80]), int_row(&[-8_388_608]));
    assert_eq!(read(Kind::Time { digits: 2 }, &[0x7f, 0xff, 0xfe, 0xf6]), int_row(&[-1_100_000]));
    assert_eq!(read(Kind::Year, &[0]), int_row(&[0]));
    let mut text = decimal::BLANK;
    let mut packed = &[0x7e, 0xf2, 0x04, 0xc7, 0x2d, 0xfb, 0x2d][..];
    assert_eq!(decimal::decode(&mut packed, 14, 4, &mut text).unwrap(), b"-1234567890.1234");
}

#[test]
fn missing_metadata_and_partial_images_halt_naming_the_setting() {
    let table = keyed(table(&[INT, INT]), 1);
    let mut out = Vec::new();
    let writer = EventWriter::new(&table, &server(Vendor::MySql)).unwrap();
    writer.deletes(&mut out, [&int_row(&[1, 2])[..]].into_iter()).unwrap();
    let [(_, map), (event_type, body)] = events(&out).try_into().unwrap();
    let bare = TableMap::parse(&map, Vendor::MySql, &collations()).unwrap_err();
    assert!(bare.to_string().contains("binlog_row_metadata"), "{bare}");
    let map = TableMap::parse(&with_metadata(map, &table), Vendor::MySql, &collations()).unwrap();
    assert!(decode(&map, event_type, &body).unwrap_err().to_string().contains("binlog_row_image"));
}

#[test]
fn a_key_hash_is_hidden_and_an_update_outside_names_its_columns() {
    let hash = Kind::Int { bytes: 8, unsigned: true };
    let mut table = table(&[INT, INT, hash]);
    table.columns[2].name = "DB_ROW_HASH_1".into();
    table.details[1].generated = Generated::Stored;
    let (before, after, mut out) = (int_row(&[1, 2, 3]), int_row(&[1, 5, 6]), Vec::new());
    let writer = EventWriter::new(&table, &server(Vendor::MariaDb)).unwrap();
    writer.updates(&mut out, [(&before[..], &after[..])].into_iter()).unwrap();
    let [(_, map), (event_type, body)] = events(&out).try_into().unwrap();
    let map = TableMap::parse(&with_metadata(map, &table), Vendor::MariaDb, &collations()).unwrap();
    let expected = (Some(int_row(&[1, 2]).to_vec()), Some(int_row(&[1, 5]).to_vec()));
    assert_eq!(decode(&map, event_type, &body).unwrap(), [expected]);

    let mut event = RowsEvent::parse(event_type, &body).unwrap();
    assert!(!event.cascades());
    event.flags = 0;
    let mut outside = Outside::new(map.shape.name.clone());
    event.note_outside(Some(&map), &mut outside);
    assert_eq!((outside.updated.as_slice(), outside.altered), (&["c1".to_owned()][..], false));
    event.note_outside(None, &mut outside);
    assert!(outside.altered);
}

#[test]
fn updates_write_what_changed_and_what_the_clock_would_change() {
    let mut table = keyed(table(&[INT; 4]), 1);
    table.details[3].extra = "on update CURRENT_TIMESTAMP".into();
    let before = int_row(&[1, 0, 0, 0]);
    let afters = [[1, 1, 0, 0], [1, 0, 1, 0], [1, 2, 0, 0]].map(|numbers| int_row(&numbers));
    let mut out = Vec::new();
    let writer = EventWriter::new(&table, &server(Vendor::MariaDb)).unwrap();
    writer.updates(&mut out, afters.iter().map(|after| (&before[..], &after[..]))).unwrap();
    // The flags, then the width and the two bitmaps.
    let heads: Vec<_> = events(&out)[1..].iter().map(|(_, body)| body[6..11].to_vec()).collect();
    assert_eq!(heads, [[2, 0, 4, 0b0001, 0b1010], [3, 0, 4, 0b0001, 0b1100]]);
    assert!(writer.inserts(&mut out, [&int_row(&[1, 1 << 31, 0, 0])[..]].into_iter()).unwrap_err().is_halt());
}

#[test]
fn edits_to_a_document_apply_in_order() {
    let list = |numbers: &[i64]| Json::Array(numbers.iter().copied().map(Json::Int).collect());
    let before = encoded(&Json::Object(vec![("a.\"b".into(), Json::Null), ("list".into(), list(&[1, 2, 3]))]));
    let mut edits = Vec::new();
    for (operation, path) in [(0, r#"$."a.\"b""#), (2, "$.list[last-2]"), (1, "$.list[9]"), (1, "$.z")] {
        edits.extend([operation, path.len() as u8].iter().chain(path.as_bytes()));
        edits.extend_from_slice(if operation == 2 { &[] } else { &[3, 5, 7, 0] });
    }
    let mut after = Vec::new();
    json_diff::apply(&before, &edits, &mut after).unwrap();
    assert_eq!(Json::decode(&after).unwrap().to_string(), r#"{"z": 7, "a.\"b": 7, "list": [2, 3, 7]}"#);

    let mut random = Rng::with_seed(4);
    for _ in 0..10 * rounds() {
        if json_diff::apply(&before, &damaged(&mut random, &edits), &mut after).is_some() {
            assert!(Json::decode(&after).is_ok());
        }
    }
}

#[test]
fn a_document_whose_parts_overlap_is_refused() {
    let mut value = vec![0, 0, 4, 0];
    for _ in 0..90 {
        let size = (10 + value.len() as u16).to_le_bytes();
        value = [&[2, 0, size[0], size[1], 2, 10, 0, 2, 10, 0], &value[..]].concat();
    }
    assert!(jsonb::decode(&[&[2], &value[..]].concat(), &mut Vec::new()).is_none());
}
