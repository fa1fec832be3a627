//! Copied rows on the wire: a [`pack`](codec::pack)ed list of slices.

use bytes::Bytes;

use crate::codec::{self, put_slice, take_slice};
use crate::row::is_whole;
use crate::{Fault, Result, Row};

/// A builder is full at this many bytes before compression.
pub const BLOCK_BYTES: usize = 256 << 10;

#[derive(Debug, Clone)]
pub struct Block(pub Bytes);

impl Block {
    /// The rows of a table of `width` columns. They share one allocation.
    pub fn rows(&self, width: usize) -> Result<Vec<Row>> {
        let plain = codec::unpack(&self.0)?;
        let (mut rest, mut rows) = (&plain[..], Vec::new());
        while !rest.is_empty() {
            let row = take_slice(&mut rest).filter(|row| is_whole(row, width));
            rows.push(plain.slice_ref(row.ok_or_else(|| Fault::malformed("block of rows"))?));
        }
        Ok(rows)
    }
}

#[derive(Debug, Default)]
pub struct BlockBuilder(Vec<u8>);

impl BlockBuilder {
    pub fn push(&mut self, row: &[u8]) {
        put_slice(&mut self.0, row);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= BLOCK_BYTES
    }

    /// Leaves the builder empty, for the next block.
    pub fn finish(&mut self) -> Block {
        let block = Block(codec::pack(&self.0));
        self.0.clear();
        self.0.shrink_to(2 * BLOCK_BYTES);
        block
    }
}
