//! Packed decimals: groups of nine digits on each side of the point, big-endian, with the short groups outermost.
//! The first bit is set, and a negative number has every bit inverted.

use std::iter::{once, repeat_n};

use super::input::{Input, put_big};

const GROUP_DIGITS: usize = 9;
const GROUP_BYTES: [usize; GROUP_DIGITS + 1] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];

/// Columns hold 65 digits, but a JSON value holds whatever the server's arithmetic does.
const MAX_DIGITS: usize = 81;

/// Room for the digits, a sign, a leading zero and the point.
pub(super) type Text = [u8; MAX_DIGITS + 3];

pub(super) const BLANK: Text = [0; MAX_DIGITS + 3];

/// How many digits each group has.
fn groups(whole: usize, scale: usize) -> impl Iterator<Item = usize> {
    let full = repeat_n(GROUP_DIGITS, whole / GROUP_DIGITS + scale / GROUP_DIGITS);
    once(whole % GROUP_DIGITS).chain(full).chain(once(scale % GROUP_DIGITS)).filter(|&digits| digits > 0)
}

pub(super) fn decode<'t>(input: &mut &[u8], precision: u8, scale: u8, text: &'t mut Text) -> Option<&'t [u8]> {
    let (whole, scale) = (usize::from(precision.checked_sub(scale)?), usize::from(scale));
    if whole + scale > MAX_DIGITS {
        return None;
    }
    let negative = *input.first()? < 0x80;
    let (mut end, mut any) = (2, 0);
    text[1] = b'0';
    for (index, digits) in groups(whole, scale).enumerate() {
        let bits = 8 * GROUP_BYTES[digits];
        let flips = if negative { (1 << bits) - 1 } else { 0 } ^ u64::from(index == 0) << (bits - 1);
        let mut group = input.big(GROUP_BYTES[digits])? ^ flips;
        any |= group;
        if end == 2 + whole {
            text[end] = b'.';
            end += 1;
        }
        for digit in text[end..end + digits].iter_mut().rev() {
            *digit = b'0' + (group % 10) as u8;
            group /= 10;
        }
        if group != 0 {
            return None;
        }
        end += digits;
    }
    let mut start = 1 + text[1..=whole].iter().take_while(|&&digit| digit == b'0').count();
    if negative && any != 0 {
        start -= 1;
        text[start] = b'-';
    }
    Some(&text[start..end])
}

/// The sign, the digits before the point without leading zeros, and those after it.
fn split(text: &[u8]) -> (bool, &[u8], &[u8]) {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let mut sides = unsigned.splitn(2, |&byte| byte == b'.');
    let whole = sides.next().unwrap_or_default();
    (unsigned.len() < text.len(), whole.strip_prefix(b"0").unwrap_or(whole), sides.next().unwrap_or_default())
}

/// The least precision and scale that hold the number.
pub(super) fn size(text: &[u8]) -> Option<(u8, u8)> {
    let (_, whole, fraction) = split(text);
    let precision = (whole.len() + fraction.len()).max(1);
    (precision <= MAX_DIGITS).then_some((precision as u8, fraction.len() as u8))
}

pub(super) fn encode(out: &mut Vec<u8>, text: &[u8], precision: u8, scale: u8) -> Option<()> {
    let (negative, whole, fraction) = split(text);
    let room = usize::from(precision.checked_sub(scale)?);
    if fraction.len() != usize::from(scale) {
        return None;
    }
    let mut digits = repeat_n(&b'0', room.checked_sub(whole.len())?).chain(whole).chain(fraction);
    let start = out.len();
    for count in groups(room, fraction.len()) {
        let push = |group: u64, digit: &u8| Some(group * 10 + u64::from(char::from(*digit).to_digit(10)?));
        let group = digits.by_ref().take(count).try_fold(0, push)?;
        put_big(out, if negative { !group } else { group }, GROUP_BYTES[count]);
    }
    *out.get_mut(start)? ^= 0x80;
    Some(())
}
