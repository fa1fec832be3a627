//! The canonical form of a JSON value: equal values have equal bytes, and leaves keep the types that text hides.
//!
//! A value is a run of [`Token`]s in document order. Hot paths read and write those; [`Json`] is the tree.

mod text;

use std::cmp::Ordering;

use crate::codec::{put_slice, put_varint, take_slice, take_varint};
use crate::value::Civil;
use crate::{Fault, Result};

/// Above what MySQL stores, and low enough for any stack.
pub const MAX_DEPTH: usize = 128;

#[derive(Debug, Clone, PartialEq)]
pub enum Json {
    Null,
    Bool(bool),
    Int(i64),
    UInt(u64),
    Double(f64),
    /// Spelled as a `Decimal` column's [value](crate::value) is.
    Decimal(String),
    String(String),
    Date(Civil),
    /// Signed microseconds.
    Time(i64),
    DateTime(Civil),
    Timestamp(Civil),
    Opaque {
        mysql_type: u8,
        bytes: Vec<u8>,
    },
    Array(Vec<Json>),
    /// In [`key_order`].
    Object(Vec<(String, Json)>),
}

/// The order in which MySQL keeps an object's members.
pub fn key_order(a: &[u8], b: &[u8]) -> Ordering {
    (a.len(), a).cmp(&(b.len(), b))
}

/// A leaf, or the start of a container.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Token<'a> {
    Null,
    Bool(bool),
    Int(i64),
    UInt(u64),
    Double(f64),
    Decimal(&'a [u8]),
    String(&'a [u8]),
    Date(Civil),
    Time(i64),
    DateTime(Civil),
    Timestamp(Civil),
    Opaque {
        mysql_type: u8,
        bytes: &'a [u8],
    },
    /// This many values follow.
    Array(usize),
    /// This many members follow, each a `String` and a value.
    Object(usize),
}

impl<'a> Token<'a> {
    #[inline]
    pub fn put(self, out: &mut Vec<u8>) {
        let zigzag = |number: i64| (number << 1 ^ number >> 63) as u64;
        let (tag, number, bytes) = match self {
            Self::Null => (0, None, None),
            Self::Bool(truth) => (1 + u8::from(truth), None, None),
            Self::Int(number) => (3, Some(zigzag(number)), None),
            Self::UInt(number) => (4, Some(number), None),
            // Swapped, so that the zeros which end a round number take no room.
            Self::Double(number) => (5, Some(number.to_bits().swap_bytes()), None),
            Self::Decimal(text) => (6, None, Some(text)),
            Self::String(text) => (7, None, Some(text)),
            Self::Date(civil) => (8, Some(civil.pack()), None),
            Self::Time(micros) => (9, Some(zigzag(micros)), None),
            Self::DateTime(civil) => (10, Some(civil.pack()), None),
            Self::Timestamp(civil) => (11, Some(civil.pack()), None),
            Self::Opaque { mysql_type, bytes } => (12, Some(mysql_type.into()), Some(bytes)),
            Self::Array(count) => (13, Some(count as u64), None),
            Self::Object(count) => (14, Some(count as u64), None),
        };
        out.push(tag);
        if let Some(number) = number {
            put_varint(out, number);
        }
        if let Some(bytes) = bytes {
            put_slice(out, bytes);
        }
    }

    /// A container never counts more members than there are bytes left.
    #[inline]
    pub fn take(input: &mut &'a [u8]) -> Option<Self> {
        let signed = |zigzag: u64| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64);
        let count = |input: &mut &[u8]| usize::try_from(take_varint(input)?).ok().filter(|&count| count <= input.len());
        Some(match *input.split_off_first()? {
            0 => Self::Null,
            1 => Self::Bool(false),
            2 => Self::Bool(true),
            3 => Self::Int(signed(take_varint(input)?)),
            4 => Self::UInt(take_varint(input)?),
            5 => Self::Double(f64::from_bits(take_varint(input)?.swap_bytes())),
            6 => Self::Decimal(take_slice(input)?),
            7 => Self::String(take_slice(input)?),
            8 => Self::Date(Civil::unpack(take_varint(input)?)),
            9 => Self::Time(signed(take_varint(input)?)),
            10 => Self::DateTime(Civil::unpack(take_varint(input)?)),
            11 => Self::Timestamp(Civil::unpack(take_varint(input)?)),
            12 => Self::Opaque { mysql_type: take_varint(input)?.try_into().ok()?, bytes: take_slice(input)? },
            13 => Self::Array(count(input)?),
            14 => Self::Object(count(input)?),
            _ => return None,
        })
    }
}

impl Json {
    /// Appends the canonical bytes, whatever order the members of objects are in.
    pub fn encode(&self, out: &mut Vec<u8>) {
        self.token().put(out);
        match self {
            Self::Array(items) => items.iter().for_each(|item| item.encode(out)),
            Self::Object(members) => {
                let mut members: smallvec::SmallVec<[_; 16]> = members.iter().collect();
                members.sort_by(|a, b| key_order(a.0.as_bytes(), b.0.as_bytes()));
                for (key, value) in members {
                    Token::String(key.as_bytes()).put(out);
                    value.encode(out);
                }
            }
            _ => {}
        }
    }

    pub fn decode(mut bytes: &[u8]) -> Result<Self> {
        Self::take(&mut bytes, 0).filter(|_| bytes.is_empty()).ok_or_else(|| Fault::malformed("JSON value"))
    }

    fn token(&self) -> Token<'_> {
        match self {
            Self::Null => Token::Null,
            Self::Bool(truth) => Token::Bool(*truth),
            Self::Int(number) => Token::Int(*number),
            Self::UInt(number) => Token::UInt(*number),
            Self::Double(number) => Token::Double(*number),
            Self::Decimal(text) => Token::Decimal(text.as_bytes()),
            Self::String(text) => Token::String(text.as_bytes()),
            Self::Date(civil) => Token::Date(*civil),
            Self::Time(micros) => Token::Time(*micros),
            Self::DateTime(civil) => Token::DateTime(*civil),
            Self::Timestamp(civil) => Token::Timestamp(*civil),
            Self::Opaque { mysql_type, bytes } => Token::Opaque { mysql_type: *mysql_type, bytes },
            Self::Array(items) => Token::Array(items.len()),
            Self::Object(members) => Token::Object(members.len()),
        }
    }

    fn take(input: &mut &[u8], depth: usize) -> Option<Self> {
        let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).ok();
        let member = |input: &mut &[u8]| match Token::take(input)? {
            Token::String(key) => Some((text(key)?, Self::take(input, depth + 1)?)),
            _ => None,
        };
        Some(match Token::take(input).filter(|_| depth <= MAX_DEPTH)? {
            Token::Null => Self::Null,
            Token::Bool(truth) => Self::Bool(truth),
            Token::Int(number) => Self::Int(number),
            Token::UInt(number) => Self::UInt(number),
            Token::Double(number) => Self::Double(number),
            Token::Decimal(bytes) => Self::Decimal(text(bytes)?),
            Token::String(bytes) => Self::String(text(bytes)?),
            Token::Date(civil) => Self::Date(civil),
            Token::Time(micros) => Self::Time(micros),
            Token::DateTime(civil) => Self::DateTime(civil),
            Token::Timestamp(civil) => Self::Timestamp(civil),
            Token::Opaque { mysql_type, bytes } => Self::Opaque { mysql_type, bytes: bytes.to_vec() },
            Token::Array(count) => {
                Self::Array((0..count).map(|_| Self::take(input, depth + 1)).collect::<Option<_>>()?)
            }
            Token::Object(count) => Self::Object((0..count).map(|_| member(input)).collect::<Option<_>>()?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(json: &Json) -> Vec<u8> {
        let mut bytes = Vec::new();
        json.encode(&mut bytes);
        bytes
    }

    #[test]
    fn members_are_sorted_and_leaves_keep_their_types() {
        let noon = Civil { year: 2020, month: 2, day: 29, hour: 12, micros: 5, ..Civil::default() };
        let leaves = vec![
            Json::Int(i64::MIN),
            Json::UInt(1),
            Json::Decimal("1.50".into()),
            Json::Time(-1),
            Json::Timestamp(noon),
            Json::Opaque { mysql_type: 15, bytes: vec![0xca, 0xfe] },
            Json::String("\"\n\u{1f}é".into()),
        ];
        let object = Json::Object(vec![("aa".into(), Json::Array(leaves)), ("b".into(), Json::Null)]);
        assert_eq!(
            Json::decode(&encoded(&object)).unwrap().to_string(),
            r#"{"b": null, "aa": [-9223372036854775808, 1, 1.50, "-00:00:00.000001", "#.to_owned()
                + r#""2020-02-29 12:00:00.000005", "base64:type15:yv4=", "\"\n\u001fé"]}"#
        );
    }

    #[test]
    fn doubles_read_as_mysql_writes_them() {
        let texts = ["1.0", "-0.0", "100000000000000.0", "1e15", "1234567890123456.8", "0.000000000000001", "1.5e-16"];
        assert_eq!(texts.map(|text| Json::Double(text.parse().unwrap()).to_string()), texts);
    }

    #[test]
    fn endless_nesting_is_refused() {
        assert!(Json::decode(&[13, 1].repeat(1 << 20)).is_err());
    }
}
