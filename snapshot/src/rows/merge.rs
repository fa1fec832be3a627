//! Reads several runs as one.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::sync::Arc;

use rowbus_model::row::Key;
use rowbus_model::{Block, BlockBuilder, Result, Row};

use super::{Layout, Run};

struct Reader {
    run: Arc<Run>,
    next_block: u32,
    entries: std::vec::IntoIter<(Row, i64)>,
}

impl Reader {
    fn next(&mut self, width: usize) -> Result<Option<(Row, i64)>> {
        loop {
            if let Some(entry) = self.entries.next() {
                return Ok(Some(entry));
            }
            let Some(entries) = self.run.entries_of(self.next_block, width)? else { return Ok(None) };
            self.entries = entries.into_iter();
            self.next_block += 1;
        }
    }
}

/// The next entry of one run. Among equal keys, the oldest comes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Front {
    key: Key,
    reader: usize,
    entry: (Row, i64),
}

/// Gives the net entry of each key, in order. Deletions are among them.
pub struct Merge {
    layout: Arc<Layout>,
    readers: Vec<Reader>,
    fronts: BinaryHeap<Reverse<Front>>,
}

impl Merge {
    pub(super) fn new(layout: Arc<Layout>, runs: &[Arc<Run>]) -> Result<Self> {
        let (mut readers, mut fronts) = (Vec::new(), BinaryHeap::new());
        for (index, run) in runs.iter().enumerate() {
            let mut reader = Reader { run: run.clone(), next_block: 0, entries: Vec::new().into_iter() };
            if let Some(entry) = reader.next(layout.width)? {
                fronts.push(Reverse(Front { key: layout.key_of(&entry.0), reader: index, entry }));
            }
            readers.push(reader);
        }
        Ok(Self { layout, readers, fronts })
    }

    fn pop(&mut self) -> Result<Option<Front>> {
        let Some(mut least) = self.fronts.peek_mut() else { return Ok(None) };
        let reader = least.0.reader;
        Ok(Some(match self.readers[reader].next(self.layout.width)? {
            Some(entry) => std::mem::replace(&mut least.0, Front { key: self.layout.key_of(&entry.0), reader, entry }),
            None => PeekMut::pop(least).0,
        }))
    }

    pub fn next(&mut self) -> Result<Option<(Row, i64)>> {
        while let Some(Front { key, entry: (mut row, mut weight), .. }) = self.pop()? {
            while self.fronts.peek().is_some_and(|next| next.0.key == key)
                && let Some(Front { entry: newer, .. }) = self.pop()?
            {
                row = newer.0;
                weight = if self.layout.is_keyed() { newer.1 } else { weight.saturating_add(newer.1) };
            }
            if weight != 0 {
                return Ok(Some((row, weight)));
            }
        }
        Ok(None)
    }
}

/// All the rows of a table, in key order, for the wire.
pub enum Blocks {
    /// One run that needs no unpacking.
    Stored { run: Arc<Run>, next: u32 },
    /// `repeat` is a row with copies that are still to be given.
    Merged { merge: Merge, repeat: (Row, i64), builder: BlockBuilder },
}

impl Blocks {
    pub fn new(layout: Arc<Layout>, runs: &[Arc<Run>]) -> Result<Self> {
        Ok(match runs {
            [run] if run.is_plain() => Self::Stored { run: run.clone(), next: 0 },
            _ => {
                Self::Merged { merge: Merge::new(layout, runs)?, repeat: (Row::new(), 0), builder: Default::default() }
            }
        })
    }

    pub fn next(&mut self) -> Result<Option<Block>> {
        match self {
            Self::Stored { run, next } => {
                *next += 1;
                run.block(*next - 1)
            }
            Self::Merged { merge, repeat, builder } => {
                while !builder.is_full() {
                    if repeat.1 > 0 {
                        builder.push(&repeat.0);
                        repeat.1 -= 1;
                        continue;
                    }
                    let Some(entry) = merge.next()? else { break };
                    if entry.1 < 0 && !merge.layout.is_keyed() {
                        return Err(merge.readers[0].run.condemn());
                    }
                    *repeat = entry;
                }
                Ok((!builder.is_empty()).then(|| builder.finish()))
            }
        }
    }
}
