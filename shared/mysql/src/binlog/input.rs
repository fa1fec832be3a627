//! The small encodings that events are made of. Reading past the end gives None.

use std::io::Read;

use flate2::bufread::{DeflateDecoder, ZlibDecoder};

/// Takes from the front of a slice.
pub(crate) trait Input<'a> {
    fn slice(&mut self, length: usize) -> Option<&'a [u8]>;

    #[inline]
    fn byte(&mut self) -> Option<u8> {
        Some(self.slice(1)?[0])
    }

    /// A little-endian integer of up to 8 bytes.
    #[inline]
    fn little(&mut self, width: usize) -> Option<u64> {
        Some(self.slice(width)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// A big-endian integer of up to 8 bytes.
    #[inline]
    fn big(&mut self, width: usize) -> Option<u64> {
        Some(self.slice(width)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// A little-endian length, then that many bytes.
    #[inline]
    fn prefixed(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.little(width)?;
        self.slice(length.try_into().ok()?)
    }

    /// The protocol's length-encoded integer.
    #[inline]
    fn packed(&mut self) -> Option<usize> {
        let number = match self.byte()? {
            small @ ..=250 => small.into(),
            252 => self.little(2)?,
            253 => self.little(3)?,
            254 => self.little(8)?,
            _ => return None,
        };
        number.try_into().ok()
    }

    fn packed_slice(&mut self) -> Option<&'a [u8]> {
        let length = self.packed()?;
        self.slice(length)
    }
}

impl<'a> Input<'a> for &'a [u8] {
    #[inline]
    fn slice(&mut self, length: usize) -> Option<&'a [u8]> {
        self.split_off(..length)
    }
}

#[inline]
pub(super) fn put_little(out: &mut Vec<u8>, number: u64, width: usize) {
    out.extend_from_slice(&number.to_le_bytes());
    out.truncate(out.len() - (8 - width));
}

#[inline]
pub(super) fn put_big(out: &mut Vec<u8>, number: u64, width: usize) {
    out.extend_from_slice(&number.to_be_bytes()[8 - width..]);
}

pub(super) fn put_packed(out: &mut Vec<u8>, number: usize) {
    let (marker, width) = match number {
        ..=250 => (None, 1),
        251..=0xffff => (Some(252), 2),
        0x1_0000..=0xff_ffff => (Some(253), 3),
        _ => (Some(254), 8),
    };
    out.extend(marker);
    put_little(out, number as u64, width);
}

/// Bitmaps start at the lowest bit of their first byte.
#[inline]
pub(super) fn bit(bitmap: &[u8], index: usize) -> bool {
    bitmap.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}

#[inline]
pub(super) fn set_bit(bitmap: &mut [u8], index: usize) {
    bitmap[index / 8] |= 1 << (index % 8);
}

/// Replaces `out` with what MariaDB compressed, in an event or a column: a header byte, the length, then deflate.
pub(crate) fn inflate(mut compressed: &[u8], out: &mut Vec<u8>) -> Option<()> {
    const ZLIB: u8 = 0x80;
    const BARE: u8 = 0x08;
    let header = compressed.byte().filter(|header| header & 0xf0 == ZLIB && header & 7 <= 4)?;
    let length = compressed.big(usize::from(header & 7))?;
    out.clear();
    // The buffer grows with what really inflates, so a false length allocates nothing.
    let read = match header & BARE {
        0 => ZlibDecoder::new(compressed).take(length + 1).read_to_end(out),
        _ => DeflateDecoder::new(compressed).take(length + 1).read_to_end(out),
    };
    (read.ok()? as u64 == length).then_some(())
}
