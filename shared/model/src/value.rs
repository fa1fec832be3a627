//! The bytes of one value. Equal values have equal bytes, whether they come from the binlog or from a copy.
//!
//! | kind | bytes |
//! | --- | --- |
//! | `Int`, `Bit`, `Year` (0 or 1901 to 2155), `Enum` (index), `Set` (mask) | an integer, in a form that sorts bytewise |
//! | `Date`, `DateTime` | the integer of [`Civil::pack`] |
//! | `Time` | an integer: signed microseconds |
//! | `Timestamp` | an integer: microseconds since 1970, UTC; 0 is the zero timestamp |
//! | `Decimal` | ASCII: `-` unless zero or positive, no leading zeros but one before the point, exactly `scale` decimals |
//! | `Float`, `Double` | the IEEE bits, big-endian |
//! | `Char` | as stored: padded with zeros if binary, else with no trailing spaces |
//! | `VarChar`, `Blob`, `Geometry`, `Vector` | as stored, in the column's character set, not compressed |
//! | `Json` | see [`json`](crate::json) |

use std::fmt;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

const MICROS: u64 = 1_000_000;

/// A byte for the sign and length, then the big-endian bytes that are not sign extension. They start at the index.
#[inline]
pub(crate) fn encode_int(number: i128) -> ([u8; 9], usize) {
    let low = number as u64;
    let negative = number < 0;
    let length = 8 - (if negative { !low } else { low }).leading_zeros() as u8 / 8;
    let mut bytes = [0; 9];
    bytes[1..].copy_from_slice(&low.to_be_bytes());
    let start = 8 - usize::from(length);
    bytes[start] = if negative { 0x7f - length } else { 0x80 + length };
    (bytes, start)
}

/// Reads what [`RowBuilder::int`](crate::RowBuilder::int) wrote.
#[inline]
pub fn int(bytes: &[u8]) -> i128 {
    let Some((&head, rest)) = bytes.split_first() else { return 0 };
    rest.iter().fold(if head < 0x80 { -1 } else { 0 }, |number, &byte| number << 8 | i128::from(byte))
}

pub fn float(bytes: &[u8]) -> f32 {
    f32::from_be_bytes(bytes.try_into().unwrap_or_default())
}

pub fn double(bytes: &[u8]) -> f64 {
    f64::from_be_bytes(bytes.try_into().unwrap_or_default())
}

/// A date and time as written, which need not exist: servers store 0000-00-00 and 2019-02-31.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Civil {
    pub year: u16,
    pub month: u8,
    pub day: u8,
    pub hour: u8,
    pub minute: u8,
    pub second: u8,
    pub micros: u32,
}

impl Civil {
    #[inline]
    pub fn pack(self) -> u64 {
        let days = (u64::from(self.year) * 13 + u64::from(self.month)) * 32 + u64::from(self.day);
        let seconds = ((days * 24 + u64::from(self.hour)) * 60 + u64::from(self.minute)) * 60 + u64::from(self.second);
        seconds.wrapping_mul(MICROS).wrapping_add(self.micros.into())
    }

    #[inline]
    pub fn unpack(mut packed: u64) -> Self {
        let mut digit = |base: u64| {
            let digit = packed % base;
            packed /= base;
            digit
        };
        let micros = digit(MICROS) as u32;
        let [second, minute, hour, day, month] = [60, 60, 24, 32, 13].map(|base| digit(base) as u8);
        Self { year: packed as u16, month, day, hour, minute, second, micros }
    }

    /// In UTC.
    pub fn from_timestamp(micros: u64) -> Self {
        let Some(instant) = Timestamp::from_microsecond(micros as i64).ok().filter(|_| micros != 0) else {
            return Self::default();
        };
        let time = Offset::UTC.to_datetime(instant);
        let [month, day, hour, minute, second] =
            [time.month(), time.day(), time.hour(), time.minute(), time.second()].map(|part| part as u8);
        Self { year: time.year() as u16, month, day, hour, minute, second, micros: (micros % MICROS) as u32 }
    }

    /// From UTC. What is not a date is the zero timestamp.
    pub fn to_timestamp(self) -> u64 {
        let [month, day, hour, minute, second] =
            [self.month, self.day, self.hour, self.minute, self.second].map(|part| part as i8);
        DateTime::new(self.year as i16, month, day, hour, minute, second, 0)
            .and_then(|time| Offset::UTC.to_timestamp(time))
            .map_or(0, |instant| instant.as_second().max(0) as u64 * MICROS + u64::from(self.micros))
    }

    pub fn date(self) -> impl fmt::Display {
        fmt::from_fn(move |f| write!(f, "{:04}-{:02}-{:02}", self.year, self.month, self.day))
    }

    pub fn date_time(self, digits: u8) -> impl fmt::Display {
        let Self { hour, minute, second, micros, .. } = self;
        fmt::from_fn(move |f| {
            write!(f, "{} {hour:02}:{minute:02}:{second:02}", self.date())?;
            fraction(f, micros.into(), digits)
        })
    }
}

/// A `Time` as servers write it.
pub fn time(micros: i64, digits: u8) -> impl fmt::Display {
    let (sign, seconds) = (if micros < 0 { "-" } else { "" }, micros.unsigned_abs() / MICROS);
    fmt::from_fn(move |f| {
        write!(f, "{sign}{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)?;
        fraction(f, micros.unsigned_abs() % MICROS, digits)
    })
}

fn fraction(f: &mut fmt::Formatter<'_>, micros: u64, digits: u8) -> fmt::Result {
    match digits.min(6) {
        0 => Ok(()),
        digits => write!(f, ".{:01$}", micros / 10u64.pow(6 - u32::from(digits)), usize::from(digits)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_round_trip_and_sort() {
        let numbers = [i64::MIN.into(), -257, -256, -2, -1, 0, 1, 255, 256, i64::MAX.into(), u64::MAX.into()];
        let encoded = numbers.map(|number| {
            let (bytes, start) = encode_int(number);
            bytes[start..].to_vec()
        });
        assert!(encoded.is_sorted());
        assert_eq!(encoded.map(|bytes| int(&bytes)), numbers);
    }

    #[test]
    fn times_read_as_servers_write_them() {
        let odd = Civil { year: 9999, month: 2, day: 31, hour: 23, minute: 59, second: 58, micros: 120_000 };
        assert_eq!(Civil::unpack(odd.pack()).date_time(3).to_string(), "9999-02-31 23:59:58.120");
        let last = Civil::from_timestamp(2_147_483_647_000_001);
        assert_eq!(last.date_time(6).to_string(), "2038-01-19 03:14:07.000001");
        assert_eq!(last.to_timestamp(), 2_147_483_647_000_001);
        assert_eq!(Civil::default().to_timestamp(), 0);
        assert_eq!(time(-3_020_399_250_000, 2).to_string(), "-838:59:59.25");
    }
}
