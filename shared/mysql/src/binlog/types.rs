//! A column's type in a table map: one code, and up to two bytes of metadata.

use rowbus_model::Kind;

use super::input::Input;

const TINY: u8 = 1;
const SHORT: u8 = 2;
const LONG: u8 = 3;
const FLOAT: u8 = 4;
const DOUBLE: u8 = 5;
pub(super) const OLD_TIMESTAMP: u8 = 7;
const LONG_LONG: u8 = 8;
const INT24: u8 = 9;
pub(super) const DATE: u8 = 10;
pub(super) const OLD_TIME: u8 = 11;
pub(super) const OLD_DATE_TIME: u8 = 12;
const YEAR: u8 = 13;
const VARCHAR: u8 = 15;
const BIT: u8 = 16;
const TIMESTAMP: u8 = 17;
const DATE_TIME: u8 = 18;
const TIME: u8 = 19;
const COMPRESSED_BLOB: u8 = 140;
const COMPRESSED_VARCHAR: u8 = 141;
const VECTOR: u8 = 242;
const JSON: u8 = 245;
pub(super) const DECIMAL: u8 = 246;
const ENUM: u8 = 247;
const SET: u8 = 248;
const BLOB: u8 = 252;
const STRING: u8 = 254;
const GEOMETRY: u8 = 255;

/// JSON, geometries and vectors are stored as `LONGBLOB`s are.
pub(super) const LONG_LENGTH_BYTES: usize = 4;

/// Where a `CHAR` of over 255 bytes keeps the high bits of its length, inverted, in the code of its real type.
const LONG_CHAR_BITS: u8 = 0x30;

pub(super) fn is_compressed(code: u8) -> bool {
    matches!(code, COMPRESSED_BLOB | COMPRESSED_VARCHAR)
}

/// An `Enum` or `Set` comes without its members, which are counted from its labels.
pub(super) fn decode(code: u8, metadata: &mut &[u8]) -> Option<Kind> {
    let int = |bytes| Kind::Int { bytes, unsigned: false };
    let mut within = |least: u8, most: u8| metadata.byte().filter(|byte| (least..=most).contains(byte));
    Some(match code {
        TINY => int(1),
        SHORT => int(2),
        INT24 => int(3),
        LONG => int(4),
        LONG_LONG => int(8),
        YEAR => Kind::Year,
        DATE => Kind::Date,
        FLOAT => within(4, 4).and(Some(Kind::Float))?,
        DOUBLE => within(8, 8).and(Some(Kind::Double))?,
        JSON => within(4, 4).and(Some(Kind::Json))?,
        GEOMETRY => within(4, 4).and(Some(Kind::Geometry))?,
        VECTOR => within(4, 4).and(Some(Kind::Vector))?,
        TIME => Kind::Time { digits: within(0, 6)? },
        DATE_TIME => Kind::DateTime { digits: within(0, 6)? },
        TIMESTAMP => Kind::Timestamp { digits: within(0, 6)? },
        DECIMAL => Kind::Decimal { precision: within(1, 65)?, scale: within(0, 38)? },
        BIT => Kind::Bit { bits: Some(within(0, 7)? + 8 * within(0, 8)?).filter(|bits| (1..=64).contains(bits))? },
        BLOB | COMPRESSED_BLOB => Kind::Blob { length_bytes: within(1, 4)? },
        VARCHAR => Kind::VarChar { max_bytes: metadata.little(2)? as u32 },
        // The stored length counts a header byte.
        COMPRESSED_VARCHAR => Kind::VarChar { max_bytes: metadata.little(2)?.checked_sub(1)? as u32 },
        STRING => match (metadata.byte()?, metadata.byte()?) {
            (ENUM, _) => Kind::Enum { members: 0 },
            (SET, _) => Kind::Set { members: 0 },
            (real, low) if real | LONG_CHAR_BITS == STRING => {
                Kind::Char { max_bytes: u32::from(!real & LONG_CHAR_BITS) << 4 | u32::from(low) }
            }
            _ => return None,
        },
        _ => return None,
    })
}

/// Appends the metadata, and gives the code.
pub(super) fn encode(kind: Kind, metadata: &mut Vec<u8>) -> u8 {
    let (code, bytes): (u8, &[u8]) = match kind {
        Kind::Int { bytes: 1, .. } => (TINY, &[]),
        Kind::Int { bytes: 2, .. } => (SHORT, &[]),
        Kind::Int { bytes: 3, .. } => (INT24, &[]),
        Kind::Int { bytes: 4, .. } => (LONG, &[]),
        Kind::Int { .. } => (LONG_LONG, &[]),
        Kind::Year => (YEAR, &[]),
        Kind::Date => (DATE, &[]),
        Kind::Float => (FLOAT, &[4]),
        Kind::Double => (DOUBLE, &[8]),
        Kind::Json => (JSON, &[4]),
        Kind::Geometry => (GEOMETRY, &[4]),
        Kind::Vector => (VECTOR, &[4]),
        Kind::Time { digits } => (TIME, &[digits]),
        Kind::DateTime { digits } => (DATE_TIME, &[digits]),
        Kind::Timestamp { digits } => (TIMESTAMP, &[digits]),
        Kind::Decimal { precision, scale } => (DECIMAL, &[precision, scale]),
        Kind::Bit { bits } => (BIT, &[bits % 8, bits / 8]),
        Kind::Blob { length_bytes } => (BLOB, &[length_bytes]),
        Kind::VarChar { max_bytes } => (VARCHAR, &(max_bytes as u16).to_le_bytes()),
        Kind::Enum { members } => (STRING, &[ENUM, enum_bytes(members) as u8]),
        Kind::Set { members } => (STRING, &[SET, set_bytes(members) as u8]),
        Kind::Char { max_bytes } => (STRING, &[STRING ^ ((max_bytes >> 4) as u8 & LONG_CHAR_BITS), max_bytes as u8]),
    };
    metadata.extend_from_slice(bytes);
    code
}

#[inline]
pub(super) fn enum_bytes(members: u16) -> usize {
    length_bytes(members.into())
}

#[inline]
pub(super) fn set_bytes(members: u8) -> usize {
    if members > 32 { 8 } else { usize::from(members.div_ceil(8)) }
}

/// How wide the length before a `CHAR` or `VARCHAR` is.
#[inline]
pub(super) fn length_bytes(max_bytes: u32) -> usize {
    if max_bytes > 255 { 2 } else { 1 }
}
