//! MySQL's binary JSON, to and from the canonical form, with no tree in between.
//!
//! A document is a type byte and a value. A container is its count and size, an entry for each key, an entry for
//! each value, then the keys and values that the entries point at. Small values sit in their entries. Counts, sizes
//! and offsets take two bytes, or four in a large container.

use rowbus_model::codec::{put_slice, put_varint, take_slice};
use rowbus_model::json::{MAX_DEPTH, Token};

use super::input::{Input, put_little};
use super::{decimal, temporal, types};

const SMALL_OBJECT: u8 = 0;
const LARGE_OBJECT: u8 = 1;
const SMALL_ARRAY: u8 = 2;
const LARGE_ARRAY: u8 = 3;
const LITERAL: u8 = 4;
const INT16: u8 = 5;
const UINT16: u8 = 6;
const INT32: u8 = 7;
const UINT32: u8 = 8;
const INT64: u8 = 9;
const UINT64: u8 = 10;
const DOUBLE: u8 = 11;
const STRING: u8 = 12;
const OPAQUE: u8 = 15;

const SMALL: usize = 2;
const LARGE: usize = 4;
const KEY_LENGTH_BYTES: usize = 2;

fn is_inlined(code: u8, width: usize) -> bool {
    matches!(code, LITERAL | INT16 | UINT16) || (width == LARGE && matches!(code, INT32 | UINT32))
}

/// Appends the canonical form.
pub(super) fn decode(document: &[u8], out: &mut Vec<u8>) -> Option<()> {
    // A NOT NULL column that was given no value holds no bytes, and reads as the null literal.
    let (&code, value) = document.split_first().unwrap_or((&LITERAL, &[0]));
    Decoder { out, budget: document.len() }.value(code, value, 0)
}

struct Decoder<'o> {
    out: &'o mut Vec<u8>,
    /// No byte is read twice in a sound document. Offsets that overlap could otherwise multiply it without end.
    budget: usize,
}

impl Decoder<'_> {
    fn spend(&mut self, bytes: usize) -> Option<()> {
        self.budget = self.budget.checked_sub(bytes)?;
        Some(())
    }

    fn value(&mut self, code: u8, mut input: &[u8], depth: usize) -> Option<()> {
        let token = match code {
            SMALL_OBJECT..=LARGE_ARRAY => return self.container(code, input, depth + 1),
            LITERAL => *[Token::Null, Token::Bool(true), Token::Bool(false)].get(usize::from(input.byte()?))?,
            INT16 => Token::Int((input.little(2)? as i16).into()),
            INT32 => Token::Int((input.little(4)? as i32).into()),
            INT64 => Token::Int(input.little(8)? as i64),
            UINT16 => Token::UInt(input.little(2)?),
            UINT32 => Token::UInt(input.little(4)?),
            UINT64 => Token::UInt(input.little(8)?),
            DOUBLE => Token::Double(f64::from_bits(input.little(8)?)),
            STRING => Token::String(take_slice(&mut input).filter(|text| self.spend(text.len()).is_some())?),
            OPAQUE => return self.opaque(input.byte()?, take_slice(&mut input)?),
            _ => return None,
        };
        token.put(self.out);
        Some(())
    }

    fn opaque(&mut self, mysql_type: u8, mut bytes: &[u8]) -> Option<()> {
        self.spend(bytes.len())?;
        let mut text = decimal::BLANK;
        let token = match mysql_type {
            types::DECIMAL => {
                let (precision, scale) = (bytes.byte()?, bytes.byte()?);
                Token::Decimal(decimal::decode(&mut bytes, precision, scale, &mut text)?)
            }
            types::DATE => Token::Date(temporal::civil_from_json(bytes.little(8)?)),
            types::OLD_TIME => Token::Time(temporal::time_from_json(bytes.little(8)?)),
            types::OLD_DATE_TIME => Token::DateTime(temporal::civil_from_json(bytes.little(8)?)),
            types::OLD_TIMESTAMP => Token::Timestamp(temporal::civil_from_json(bytes.little(8)?)),
            _ => Token::Opaque { mysql_type, bytes },
        };
        token.put(self.out);
        Some(())
    }

    fn container(&mut self, code: u8, input: &[u8], depth: usize) -> Option<()> {
        let width = if matches!(code, LARGE_OBJECT | LARGE_ARRAY) { LARGE } else { SMALL };
        let is_object = code <= LARGE_OBJECT;
        let mut entries = input;
        let count = entries.little(width)? as usize;
        let whole = input.get(..entries.little(width)? as usize).filter(|_| depth <= MAX_DEPTH)?;
        let mut keys = entries.slice(if is_object { count.checked_mul(width + KEY_LENGTH_BYTES)? } else { 0 })?;
        self.spend(count)?;
        if is_object { Token::Object(count) } else { Token::Array(count) }.put(self.out);
        for _ in 0..count {
            if is_object {
                let key = whole.get(keys.little(width)? as usize..)?.get(..keys.little(KEY_LENGTH_BYTES)? as usize)?;
                self.spend(key.len())?;
                Token::String(key).put(self.out);
            }
            let code = entries.byte()?;
            let value = match is_inlined(code, width) {
                true => entries.slice(width)?,
                false => whole.get(entries.little(width)? as usize..)?,
            };
            self.value(code, value, depth)?;
        }
        Some(())
    }
}

/// Appends the document for a value in canonical form.
pub(super) fn encode(mut canonical: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let start = out.len();
    out.push(0);
    out[start] = encode_value(&mut canonical, out, SMALL, 0)?;
    canonical.is_empty().then_some(())
}

/// Gives the type of what it appended. `outer` is the width of the enclosing container.
fn encode_value(input: &mut &[u8], out: &mut Vec<u8>, outer: usize, depth: usize) -> Option<u8> {
    let (code, bits, width) = match Token::take(input)? {
        Token::Null => (LITERAL, 0, 1),
        Token::Bool(truth) => (LITERAL, if truth { 1 } else { 2 }, 1),
        Token::Int(number) if i16::try_from(number).is_ok() => (INT16, number as u64, outer),
        Token::Int(number) if i32::try_from(number).is_ok() => (INT32, number as u64, 4),
        Token::Int(number) => (INT64, number as u64, 8),
        Token::UInt(number @ ..=0xffff) => (UINT16, number, 2),
        Token::UInt(number @ ..=0xffff_ffff) => (UINT32, number, 4),
        Token::UInt(number) => (UINT64, number, 8),
        Token::Double(number) => (DOUBLE, number.to_bits(), 8),
        Token::Date(civil) => (start_opaque(out, types::DATE, 8), temporal::civil_to_json(civil), 8),
        Token::Time(micros) => (start_opaque(out, types::OLD_TIME, 8), temporal::time_to_json(micros)?, 8),
        Token::DateTime(civil) => (start_opaque(out, types::OLD_DATE_TIME, 8), temporal::civil_to_json(civil), 8),
        Token::Timestamp(civil) => (start_opaque(out, types::OLD_TIMESTAMP, 8), temporal::civil_to_json(civil), 8),
        Token::String(text) => {
            put_slice(out, text);
            return Some(STRING);
        }
        Token::Opaque { mysql_type, bytes } => {
            start_opaque(out, mysql_type, bytes.len());
            out.extend_from_slice(bytes);
            return Some(OPAQUE);
        }
        Token::Decimal(text) => {
            let (precision, scale) = decimal::size(text)?;
            start_opaque(out, types::DECIMAL, 0);
            let start = out.len();
            out.extend_from_slice(&[precision, scale]);
            decimal::encode(out, text, precision, scale)?;
            out[start - 1] = (out.len() - start) as u8;
            return Some(OPAQUE);
        }
        Token::Array(count) => return encode_container(input, out, false, count, depth + 1),
        Token::Object(count) => return encode_container(input, out, true, count, depth + 1),
    };
    put_little(out, bits, width);
    Some(code)
}

fn start_opaque(out: &mut Vec<u8>, mysql_type: u8, length: usize) -> u8 {
    out.push(mysql_type);
    put_varint(out, length as u64);
    OPAQUE
}

/// Passes over one value. Gives a bound on the bytes that it takes in a container, with its entries.
fn skip_value(input: &mut &[u8]) -> Option<usize> {
    const MOST_OVERHEAD: usize = 16;
    let (mut pending, mut bound) = (1usize, input.len());
    while pending > 0 {
        pending += match Token::take(input)? {
            Token::Array(count) => count,
            Token::Object(count) => 2 * count,
            _ => 0,
        };
        pending -= 1;
        bound += MOST_OVERHEAD;
    }
    Some(bound - input.len())
}

fn encode_container(input: &mut &[u8], out: &mut Vec<u8>, is_object: bool, count: usize, depth: usize) -> Option<u8> {
    let (mut ahead, mut bound) = (Some(*input).filter(|_| depth <= MAX_DEPTH)?, 2 * SMALL);
    // Servers read either width, so a container that may not fit the small one is large.
    for _ in 0..count << usize::from(is_object) {
        bound += skip_value(&mut ahead)?;
    }
    let width = if bound > usize::from(u16::MAX) { LARGE } else { SMALL };
    let fill = |out: &mut [u8], at: usize, number: usize, width: usize| {
        out[at..at + width].copy_from_slice(&number.to_le_bytes()[..width]);
    };

    let start = out.len();
    let key_entries = start + 2 * width;
    let value_entries = key_entries + if is_object { count * (width + KEY_LENGTH_BYTES) } else { 0 };
    out.resize(value_entries + count * (1 + width), 0);
    // The server's in-place updates count on all keys lying before all values.
    let mut ahead = *input;
    for entry in (key_entries..value_entries).step_by(width + KEY_LENGTH_BYTES) {
        let Token::String(key) = Token::take(&mut ahead)? else { return None };
        let offset = out.len() - start;
        fill(out, entry, offset, width);
        fill(out, entry + width, u16::try_from(key.len()).ok()?.into(), KEY_LENGTH_BYTES);
        out.extend_from_slice(key);
        skip_value(&mut ahead)?;
    }
    for entry in (value_entries..).step_by(1 + width).take(count) {
        if is_object {
            Token::take(input)?;
        }
        let at = out.len();
        out[entry] = encode_value(input, out, width, depth)?;
        if is_inlined(out[entry], width) {
            out.copy_within(at.., entry + 1);
            out.truncate(at);
        } else {
            fill(out, entry + 1, at - start, width);
        }
    }
    let size = out.len() - start;
    fill(out, start, count, width);
    fill(out, start + width, size, width);
    Some(if is_object { SMALL_OBJECT } else { SMALL_ARRAY } + u8::from(width == LARGE))
}
