//! A row is one byte string: for each column a varint, 0 for NULL, 1 for absent, else 2 plus the length of the
//! value that follows. The column's [`Kind`](crate::Kind) says how to read the value.

use bytes::Bytes;
use smallvec::SmallVec;

use crate::codec::{put_varint, take_varint};
use crate::value;

pub type Row = Bytes;

/// Orders and identifies rows bytewise. Integers and times sort as they do on a server; text does not.
pub type Key = SmallVec<[u8; 24]>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Cell<'a> {
    Null,
    /// Not known, which is not NULL.
    Absent,
    Value(&'a [u8]),
}

/// The cells of a row. It ends early on malformed bytes: see [`is_whole`].
#[derive(Debug, Clone)]
pub struct Cells<'a>(&'a [u8]);

#[inline]
pub fn cells(row: &[u8]) -> Cells<'_> {
    Cells(row)
}

impl<'a> Iterator for Cells<'a> {
    type Item = Cell<'a>;

    #[inline]
    fn next(&mut self) -> Option<Cell<'a>> {
        let mut rest = self.0;
        let cell = match take_varint(&mut rest)? {
            0 => Cell::Null,
            1 => Cell::Absent,
            tag => Cell::Value(rest.split_off(..usize::try_from(tag - 2).ok()?)?),
        };
        self.0 = rest;
        Some(cell)
    }
}

#[inline]
pub fn cell(row: &[u8], column: usize) -> Cell<'_> {
    cells(row).nth(column).unwrap_or(Cell::Absent)
}

/// Whether the bytes are exactly `width` cells.
pub fn is_whole(row: &[u8], width: usize) -> bool {
    let mut cells = cells(row);
    cells.by_ref().count() == width && cells.0.is_empty()
}

/// The given columns of a row, in the given order.
pub fn key(row: &[u8], columns: &[usize]) -> Key {
    let mut key = Key::new();
    for (index, &column) in columns.iter().enumerate() {
        match cell(row, column) {
            Cell::Null | Cell::Absent => key.push(0),
            Cell::Value(bytes) if index + 1 == columns.len() => {
                key.push(1);
                key.extend_from_slice(bytes);
            }
            // Escaping zeros keeps the order, and keeps one column from running into the next.
            Cell::Value(bytes) => {
                key.push(1);
                for &byte in bytes {
                    key.push(byte);
                    key.extend((byte == 0).then_some(0xff));
                }
                key.extend_from_slice(&[0, 0]);
            }
        }
    }
    key
}

/// The row with some columns made absent.
pub fn without(row: &Row, columns: &[usize]) -> Row {
    if columns.is_empty() {
        return row.clone();
    }
    let mut builder = RowBuilder::default();
    for (index, cell) in cells(row).enumerate() {
        builder.cell(if columns.contains(&index) { Cell::Absent } else { cell });
    }
    builder.take()
}

/// Builds a row cell by cell. Reuse one, through [`clear`](Self::clear), to allocate nothing.
#[derive(Debug, Default, Clone)]
pub struct RowBuilder(Vec<u8>);

impl RowBuilder {
    #[inline]
    pub fn null(&mut self) {
        self.0.push(0);
    }

    #[inline]
    pub fn bytes(&mut self, value: &[u8]) {
        put_varint(&mut self.0, value.len() as u64 + 2);
        self.0.extend_from_slice(value);
    }

    /// For every kind that is stored as an integer.
    #[inline]
    pub fn int(&mut self, number: impl Into<i128>) {
        let (bytes, start) = value::encode_int(number.into());
        self.bytes(&bytes[start..]);
    }

    #[inline]
    pub fn cell(&mut self, cell: Cell<'_>) {
        match cell {
            Cell::Null => self.null(),
            Cell::Absent => self.0.push(1),
            Cell::Value(bytes) => self.bytes(bytes),
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn take(&mut self) -> Row {
        std::mem::take(&mut self.0).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_sort_as_their_columns_do() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut sample = || {
            let text: Vec<u8> = (0..random.usize(0..3)).map(|_| [0, 1, 0xff][random.usize(0..3)]).collect();
            let number = random.i64(..) >> random.u32(0..64);
            let mut row = RowBuilder::default();
            row.int(number);
            row.bytes(&text);
            assert!(is_whole(row.as_bytes(), 2));
            ((text, number), key(row.as_bytes(), &[1, 0]))
        };
        for _ in 0..20_000 {
            let (a, b) = (sample(), sample());
            assert_eq!(a.0.cmp(&b.0), a.1.cmp(&b.1), "{a:?} {b:?}");
        }
    }
}
