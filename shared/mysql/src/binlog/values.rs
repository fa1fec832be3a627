//! One value of a row image, to and from the bytes that [`rowbus_model::value`] describes.

use rowbus_model::value::{self, Civil};
use rowbus_model::{Kind, RowBuilder};

use super::input::{Input, inflate, put_big, put_little};
use super::types::{LONG_LENGTH_BYTES, enum_bytes, length_bytes, set_bytes};
use super::{decimal, jsonb, temporal};

const FIRST_YEAR: u64 = 1900;

/// How a column's values lie in a row image.
#[derive(Debug, Clone, Copy)]
pub(super) enum Layout {
    Plain(Kind),
    /// `BINARY`, whose trailing zeros the binlog cuts.
    Padded {
        bytes: u32,
    },
    /// MariaDB's `COMPRESSED`.
    Compressed {
        length_bytes: usize,
    },
    /// MariaDB's hash for a long unique key, which is no part of the row.
    Hidden,
}

/// `spare` is a buffer to work in.
#[inline]
pub(super) fn decode(layout: Layout, input: &mut &[u8], row: &mut RowBuilder, spare: &mut Vec<u8>) -> Option<()> {
    match layout {
        Layout::Plain(kind) => decode_plain(kind, input, row, spare)?,
        Layout::Padded { bytes } => {
            spare.clear();
            spare.extend_from_slice(input.prefixed(length_bytes(bytes)).filter(|cut| cut.len() <= bytes as usize)?);
            spare.resize(bytes as usize, 0);
            row.bytes(spare);
        }
        Layout::Compressed { length_bytes } => match input.prefixed(length_bytes)? {
            [] => row.bytes(&[]),
            [0, plain @ ..] => row.bytes(plain),
            compressed => {
                inflate(compressed, spare)?;
                row.bytes(spare);
            }
        },
        Layout::Hidden => _ = input.slice(8)?,
    }
    Some(())
}

#[inline]
fn decode_plain(kind: Kind, input: &mut &[u8], row: &mut RowBuilder, spare: &mut Vec<u8>) -> Option<()> {
    match kind {
        Kind::Int { bytes, unsigned: true } => row.int(input.little(bytes.into())?),
        Kind::Int { bytes, unsigned: false } => {
            let unused = 64 - 8 * bytes;
            row.int((input.little(bytes.into())? << unused) as i64 >> unused);
        }
        Kind::Decimal { precision, scale } => {
            let mut text = decimal::BLANK;
            row.bytes(decimal::decode(input, precision, scale, &mut text)?);
        }
        Kind::Float => row.bytes(&(input.little(4)? as u32).to_be_bytes()),
        Kind::Double => row.bytes(&input.little(8)?.to_be_bytes()),
        Kind::Bit { bits } => row.int(input.big(bits.div_ceil(8).into())?),
        Kind::Year => row.int(input.little(1).map(|year| if year == 0 { 0 } else { FIRST_YEAR + year })?),
        Kind::Date => row.int(temporal::decode_date(input)?.pack()),
        Kind::Time { digits } => row.int(temporal::decode_time(input, digits)?),
        Kind::DateTime { digits } => row.int(temporal::decode_date_time(input, digits)?.pack()),
        Kind::Timestamp { digits } => row.int(temporal::decode_timestamp(input, digits)?),
        Kind::Char { max_bytes } | Kind::VarChar { max_bytes } => row.bytes(input.prefixed(length_bytes(max_bytes))?),
        Kind::Blob { length_bytes } => row.bytes(input.prefixed(length_bytes.into())?),
        Kind::Geometry | Kind::Vector => row.bytes(input.prefixed(LONG_LENGTH_BYTES)?),
        Kind::Enum { members } => row.int(input.little(enum_bytes(members))?),
        Kind::Set { members } => row.int(input.little(set_bytes(members))?),
        Kind::Json => {
            spare.clear();
            jsonb::decode(input.prefixed(LONG_LENGTH_BYTES)?, spare)?;
            row.bytes(spare);
        }
    }
    Some(())
}

/// None if the value does not fit the kind. A server trusts row events, so such a value must never reach one.
#[inline]
pub(super) fn encode(kind: Kind, bytes: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let up_to = |most: u64| u64::try_from(value::int(bytes)).ok().filter(|&number| number <= most);
    let all_ones = |bits: u8| u64::MAX.unbounded_shr(64u32.saturating_sub(bits.into()));
    let civil = || up_to(u64::MAX).map(Civil::unpack).filter(|civil| civil.year <= 9999);
    let mut string = |width: usize, most: u64| {
        put_little(out, Some(bytes.len() as u64).filter(|&length| length <= most)?, width);
        out.extend_from_slice(bytes);
        Some(())
    };
    match kind {
        Kind::Char { max_bytes } | Kind::VarChar { max_bytes } => string(length_bytes(max_bytes), max_bytes.into())?,
        Kind::Blob { length_bytes } => string(length_bytes.into(), all_ones(8 * length_bytes))?,
        Kind::Geometry | Kind::Vector => string(LONG_LENGTH_BYTES, u32::MAX.into())?,
        Kind::Int { bytes: width, unsigned: true } => put_little(out, up_to(all_ones(8 * width))?, width.into()),
        Kind::Int { bytes: width, unsigned: false } => {
            let number = Some(value::int(bytes)).filter(|number| matches!(number >> (8 * width - 1), 0 | -1))?;
            put_little(out, number as u64, width.into());
        }
        Kind::Decimal { precision, scale } => decimal::encode(out, bytes, precision, scale)?,
        Kind::Float => put_little(out, u32::from_be_bytes(bytes.try_into().ok()?).into(), 4),
        Kind::Double => put_little(out, u64::from_be_bytes(bytes.try_into().ok()?), 8),
        Kind::Bit { bits } => put_big(out, up_to(all_ones(bits))?, bits.div_ceil(8).into()),
        Kind::Year => match up_to(FIRST_YEAR + 255)? {
            0 => out.push(0),
            year => out.push(year.checked_sub(FIRST_YEAR)? as u8),
        },
        Kind::Date => put_little(out, temporal::date_fields(civil()?), 3),
        Kind::Time { digits } => temporal::encode_time(out, value::int(bytes).try_into().ok()?, digits)?,
        Kind::DateTime { digits } => temporal::encode_date_time(out, civil()?, digits),
        Kind::Timestamp { digits } => temporal::encode_timestamp(out, up_to(u64::MAX)?, digits)?,
        Kind::Enum { members } => put_little(out, up_to(members.into())?, enum_bytes(members)),
        Kind::Set { members } => put_little(out, up_to(all_ones(members))?, set_bytes(members)),
        Kind::Json => {
            out.extend_from_slice(&[0; LONG_LENGTH_BYTES]);
            let start = out.len();
            jsonb::encode(bytes, out)?;
            let length = u32::try_from(out.len() - start).ok()?;
            out[start - LONG_LENGTH_BYTES..start].copy_from_slice(&length.to_le_bytes());
        }
    }
    Some(())
}
