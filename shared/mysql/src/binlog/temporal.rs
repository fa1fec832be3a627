//! Dates and times as servers pack them: bit fields down to the second, then a fraction.

use rowbus_model::value::Civil;

use super::input::{Input, put_big};

const MICROS: u64 = 1_000_000;

/// A column keeps two digits of the fraction in each byte. Gives the bytes, and the microseconds in one unit.
#[inline]
fn fraction_format(digits: u8) -> (usize, u64) {
    match digits {
        0 => (0, MICROS),
        1 | 2 => (1, 10_000),
        3 | 4 => (2, 100),
        _ => (3, 1),
    }
}

#[inline]
fn civil(fields: u64, micros: u64) -> Civil {
    let months = fields >> 22;
    Civil {
        year: (months / 13) as u16,
        month: (months % 13) as u8,
        day: (fields >> 17 & 31) as u8,
        hour: (fields >> 12 & 31) as u8,
        minute: (fields >> 6 & 63) as u8,
        second: (fields & 63) as u8,
        micros: micros as u32,
    }
}

#[inline]
fn civil_fields(civil: Civil) -> u64 {
    let [month, day, hour, minute, second] =
        [civil.month, civil.day, civil.hour, civil.minute, civil.second].map(u64::from);
    (u64::from(civil.year) * 13 + month) << 22 | day << 17 | hour << 12 | minute << 6 | second
}

/// From a signed number whose magnitude is the fields, then `bits` bits that count `unit` microseconds.
#[inline]
fn time(packed: i64, bits: usize, unit: u64) -> i64 {
    let (fields, fraction) = (packed.unsigned_abs() >> bits, packed.unsigned_abs() & ((1 << bits) - 1));
    let seconds = (fields >> 12 & 0x3ff) * 3600 + (fields >> 6 & 63) * 60 + (fields & 63);
    (seconds * MICROS + fraction * unit) as i64 * packed.signum()
}

#[inline]
fn packed_time(micros: i64, bits: usize, unit: u64) -> Option<i64> {
    let (seconds, fraction) = (micros.unsigned_abs() / MICROS, micros.unsigned_abs() % MICROS);
    let fields = (seconds / 3600) << 12 | (seconds / 60 % 60) << 6 | (seconds % 60);
    (seconds / 3600 <= 0x3ff).then(|| (fields << bits | (fraction / unit)) as i64 * micros.signum())
}

#[inline]
pub(super) fn decode_date(input: &mut &[u8]) -> Option<Civil> {
    let fields = input.little(3)?;
    let (year, month, day) = ((fields >> 9) as u16, (fields >> 5 & 15) as u8, (fields & 31) as u8);
    Some(Civil { year, month, day, ..Civil::default() })
}

#[inline]
pub(super) fn date_fields(date: Civil) -> u64 {
    u64::from(date.year) << 9 | u64::from(date.month) << 5 | u64::from(date.day)
}

#[inline]
pub(super) fn decode_time(input: &mut &[u8], digits: u8) -> Option<i64> {
    let (width, unit) = fraction_format(digits);
    Some(time(input.big(3 + width)? as i64 - (0x80_0000 << (8 * width)), 8 * width, unit))
}

#[inline]
pub(super) fn encode_time(out: &mut Vec<u8>, micros: i64, digits: u8) -> Option<()> {
    let (width, unit) = fraction_format(digits);
    put_big(out, (packed_time(micros, 8 * width, unit)? + (0x80_0000 << (8 * width))) as u64, 3 + width);
    Some(())
}

const DATE_TIME_SIGN: u64 = 1 << 39;

#[inline]
pub(super) fn decode_date_time(input: &mut &[u8], digits: u8) -> Option<Civil> {
    let (width, unit) = fraction_format(digits);
    Some(civil(input.big(5)?.checked_sub(DATE_TIME_SIGN)?, input.big(width)? * unit))
}

#[inline]
pub(super) fn encode_date_time(out: &mut Vec<u8>, civil: Civil, digits: u8) {
    let (width, unit) = fraction_format(digits);
    put_big(out, civil_fields(civil) | DATE_TIME_SIGN, 5);
    put_big(out, u64::from(civil.micros) / unit, width);
}

#[inline]
pub(super) fn decode_timestamp(input: &mut &[u8], digits: u8) -> Option<u64> {
    let (width, unit) = fraction_format(digits);
    Some(input.big(4)? * MICROS + input.big(width)? * unit)
}

#[inline]
pub(super) fn encode_timestamp(out: &mut Vec<u8>, micros: u64, digits: u8) -> Option<()> {
    let (width, unit) = fraction_format(digits);
    put_big(out, u32::try_from(micros / MICROS).ok()?.into(), 4);
    put_big(out, micros % MICROS / unit, width);
    Some(())
}

/// Inside JSON every date and time is one integer, whose lowest bits are microseconds.
const JSON_FRACTION_BITS: usize = 24;

pub(super) fn civil_from_json(packed: u64) -> Civil {
    civil(packed >> JSON_FRACTION_BITS, packed & ((1 << JSON_FRACTION_BITS) - 1))
}

pub(super) fn civil_to_json(civil: Civil) -> u64 {
    civil_fields(civil) << JSON_FRACTION_BITS | u64::from(civil.micros)
}

pub(super) fn time_from_json(packed: u64) -> i64 {
    time(packed as i64, JSON_FRACTION_BITS, 1)
}

pub(super) fn time_to_json(micros: i64) -> Option<u64> {
    packed_time(micros, JSON_FRACTION_BITS, 1).map(|packed| packed as u64)
}
