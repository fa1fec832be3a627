//! Random columns, and values that they can hold.

use fastrand::Rng;
use rowbus_model::json::Json;
use rowbus_model::value::Civil;
use rowbus_model::{Column, Kind, Row, RowBuilder};

pub fn kind(random: &mut Rng) -> Kind {
    let (digits, precision) = (random.u8(0..=6), random.u8(1..=65));
    let kinds = [
        Kind::Int { bytes: random.choice([1, 2, 3, 4, 8]).unwrap(), unsigned: random.bool() },
        Kind::Decimal { precision, scale: random.u8(0..=precision.min(30)) },
        Kind::Float,
        Kind::Double,
        Kind::Bit { bits: random.u8(1..=64) },
        Kind::Year,
        Kind::Date,
        Kind::Time { digits },
        Kind::DateTime { digits },
        Kind::Timestamp { digits },
        Kind::Char { max_bytes: random.u32(0..=1020) },
        Kind::VarChar { max_bytes: random.u32(0..=600) },
        Kind::Blob { length_bytes: random.u8(1..=4) },
        Kind::Enum { members: random.u16(1..=300) },
        Kind::Set { members: random.u8(1..=64) },
        Kind::Json,
        Kind::Geometry,
    ];
    random.choice(kinds).unwrap()
}

pub fn row(random: &mut Rng, columns: &[Column]) -> Row {
    let mut row = RowBuilder::default();
    for column in columns {
        if column.nullable && random.u8(..5) == 0 { row.null() } else { value(random, column.kind, &mut row) }
    }
    row.take()
}

fn value(random: &mut Rng, kind: Kind, row: &mut RowBuilder) {
    let cut = |micros: u64, digits: u8| micros - micros % 10u64.pow(6 - u32::from(digits));
    let (number, length) = (random.u64(..), random.u32(..=255));
    match kind {
        Kind::Int { bytes, unsigned: true } => row.int(number >> (64 - 8 * bytes)),
        Kind::Int { bytes, unsigned: false } => row.int(number as i64 >> (64 - 8 * bytes)),
        Kind::Bit { bits } | Kind::Set { members: bits } => row.int(number >> (64 - bits)),
        Kind::Decimal { precision, scale } => row.bytes(decimal(random, precision, scale).as_bytes()),
        Kind::Float => row.bytes(&bytes(random, 4)),
        Kind::Double => row.bytes(&bytes(random, 8)),
        Kind::Year => row.int(random.choice([0, 1901, 2155]).unwrap()),
        Kind::Date => row.int(Civil { hour: 0, minute: 0, second: 0, micros: 0, ..civil(random) }.pack()),
        Kind::Time { digits } => row.int(cut(number % 3_020_400_000_000, digits) as i64 * random.i64(-1..=1)),
        Kind::DateTime { digits } => row.int(cut(civil(random).pack(), digits)),
        Kind::Timestamp { digits } => row.int(cut(number % (1_000_000 << 32), digits)),
        Kind::Char { max_bytes } => row.bytes(&bytes(random, max_bytes)),
        Kind::VarChar { max_bytes } => row.bytes(&bytes(random, max_bytes.min(2 * length))),
        Kind::Blob { .. } | Kind::Geometry | Kind::Vector => row.bytes(&bytes(random, length)),
        Kind::Enum { members } => row.int(random.u16(..=members)),
        Kind::Json => {
            let mut bytes = Vec::new();
            json(random, 3).encode(&mut bytes);
            row.bytes(&bytes);
        }
    }
}

fn bytes(random: &mut Rng, length: u32) -> Vec<u8> {
    (0..length).map(|_| random.u8(..)).collect()
}

fn civil(random: &mut Rng) -> Civil {
    let [month, day, hour, minute, second] = [12, 31, 23, 59, 59].map(|most| random.u8(..=most));
    Civil { year: random.u16(..=9999), month, day, hour, minute, second, micros: random.u32(..1_000_000) }
}

fn decimal(random: &mut Rng, precision: u8, scale: u8) -> String {
    let (whole, negative) = (random.u8(..=precision - scale), random.bool());
    let [whole, fraction] = [whole, scale].map(|count| (0..count).map(|_| random.digit(10)).collect::<String>());
    let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty()).unwrap_or("0");
    let text = if scale == 0 { whole.to_owned() } else { format!("{whole}.{fraction}") };
    if negative && text.contains(|digit| digit > '0') { format!("-{text}") } else { text }
}

fn json(random: &mut Rng, depth: u8) -> Json {
    let (shift, count) = (random.u32(..64), random.usize(..5));
    match random.u8(..if depth == 0 { 12 } else { 24 }) {
        0 => Json::Null,
        1 => Json::Bool(random.bool()),
        2 => Json::Int(random.i64(..) >> shift),
        3 => Json::UInt(random.u64(..) >> shift),
        4 => Json::Double(random.f64()),
        5 => Json::Decimal(decimal(random, 20, count as u8)),
        6 => Json::String("é".repeat(if shift < 4 { 40_000 } else { count })),
        7 => Json::Date(civil(random)),
        8 => Json::Time(random.i64(-3_020_399_000_000..3_020_399_000_000)),
        9 => Json::DateTime(civil(random)),
        10 => Json::Timestamp(civil(random)),
        11 => Json::Opaque { mysql_type: 252, bytes: bytes(random, 3 * shift) },
        12..18 => Json::Array((0..count).map(|_| json(random, depth - 1)).collect()),
        _ => Json::Object((0..count).map(|at| ("k".repeat(at), json(random, depth - 1))).collect()),
    }
}
