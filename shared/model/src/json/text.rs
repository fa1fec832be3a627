//! A JSON value as MySQL prints it.

use std::fmt::{self, Write};

use super::Json;
use crate::value;

/// MySQL breaks base64 into lines of 76 characters.
const BASE64_LINE_BYTES: usize = 57;

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comma = |index: usize| if index == 0 { "" } else { ", " };
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(truth) => write!(f, "{truth}"),
            Self::Int(number) => write!(f, "{number}"),
            Self::UInt(number) => write!(f, "{number}"),
            Self::Double(number) => double(f, *number),
            Self::Decimal(text) => f.write_str(text),
            Self::String(text) => quoted(f, text),
            Self::Date(civil) => write!(f, "\"{}\"", civil.date()),
            Self::Time(micros) => write!(f, "\"{}\"", value::time(*micros, 6)),
            Self::DateTime(civil) | Self::Timestamp(civil) => write!(f, "\"{}\"", civil.date_time(6)),
            Self::Opaque { mysql_type, bytes } => {
                let lines = bytes.chunks(BASE64_LINE_BYTES).map(|line| base64_simd::STANDARD.encode_to_string(line));
                write!(f, "\"base64:type{mysql_type}:{}\"", lines.collect::<Vec<_>>().join("\\n"))
            }
            Self::Array(items) => {
                f.write_char('[')?;
                items.iter().enumerate().try_for_each(|(index, item)| write!(f, "{}{item}", comma(index)))?;
                f.write_char(']')
            }
            Self::Object(members) => {
                f.write_char('{')?;
                for (index, (key, value)) in members.iter().enumerate() {
                    f.write_str(comma(index))?;
                    quoted(f, key)?;
                    write!(f, ": {value}")?;
                }
                f.write_char('}')
            }
        }
    }
}

fn double(f: &mut fmt::Formatter<'_>, number: f64) -> fmt::Result {
    let whole = number.fract() == 0.0;
    if number != 0.0 && (number.abs() < 1e-15 || (whole && number.abs() >= 1e15)) {
        return write!(f, "{number:e}");
    }
    write!(f, "{number}{}", if whole { ".0" } else { "" })
}

fn quoted(f: &mut fmt::Formatter<'_>, mut text: &str) -> fmt::Result {
    f.write_char('"')?;
    while let Some(at) = text.bytes().position(|byte| byte < b' ' || byte == b'"' || byte == b'\\') {
        f.write_str(&text[..at])?;
        match text.as_bytes()[at] {
            0x08 => f.write_str("\\b"),
            0x0c => f.write_str("\\f"),
            b'\n' => f.write_str("\\n"),
            b'\r' => f.write_str("\\r"),
            b'\t' => f.write_str("\\t"),
            byte @ (b'"' | b'\\') => write!(f, "\\{}", char::from(byte)),
            byte => write!(f, "\\u{byte:04x}"),
        }?;
        text = &text[at + 1..];
    }
    write!(f, "{text}\"")
}
