//! Row events, read from a source's binlog and written for a target, with no I/O.
//!
//! A `body` is an event without its 19-byte header and its checksum. Each module that knows a format holds both
//! directions of it, so that they stay each other's inverse.

mod decimal;
pub(crate) mod input;
mod json_diff;
mod jsonb;
mod rows;
mod table_map;
mod temporal;
#[cfg(test)]
mod tests;
mod types;
mod values;
mod writer;

pub use rows::{RowsEvent, Scratch};
pub use table_map::TableMap;
pub use writer::EventWriter;
