//! Row events for a target's `BINLOG '..'` statement, which stores values without parsing or converting them.
//!
//! The server matches columns by position and checks next to nothing. So a writer is made from the target's own
//! definition, refuses a value that its column cannot hold, and exists only for tables where the outcome is exact.
//!
//! One `BINLOG` can hold many statements of events, but it must come last in a script: its answer says that no more
//! results follow, even when they do. On MariaDB it also stops the session's clock, until `SET timestamp = DEFAULT`.

use std::time::UNIX_EPOCH;

use rowbus_model::row::cells;
use rowbus_model::schema::{Generated, Index};
use rowbus_model::{Cell, Column, Definition, Fault, Kind, Result, TableName, Vendor};

use super::input::{bit, put_little, put_packed, set_bit};
use super::rows::{FOREIGN_KEY_CHECKS_OFF, Operation, VERSION_1, VERSION_2};
use super::{types, values};
use crate::ServerInfo;

const FORMAT_DESCRIPTION: u8 = 15;
const TABLE_MAP: u8 = 19;
pub(super) const HEADER_BYTES: usize = 19;
const LENGTH_OFFSET: usize = 9;

/// A map lasts for one statement, so every table can have the same id.
const TABLE_ID: u64 = 1;
const STATEMENT_END: u16 = 0x01;
const EXACT_BIT_LENGTHS: u16 = 0x01;
/// Without this flag, MySQL takes a generated invisible key for a column that the event lacks.
const GENERATED_INVISIBLE_KEY: u16 = 0x04;

/// Each set of changed columns costs an event and a pass over the table's pages. Further sets share the last event.
const MAX_UPDATE_EVENTS: usize = 8;

/// Which columns an image has.
type Bitmap = Vec<u8>;
type Pair<'r> = (&'r [u8], &'r [u8]);

#[derive(Debug, Clone)]
pub struct EventWriter {
    name: TableName,
    columns: Vec<Column>,
    vendor: Vendor,
    /// The whole event.
    table_map: Vec<u8>,
    /// All but the virtual columns.
    stored: Bitmap,
    /// What the server finds a row by.
    lookup: Bitmap,
    /// What every update writes, changed or not, so that the server computes nothing by itself.
    always_updated: Bitmap,
}

impl EventWriter {
    /// The event that a session must send before any other. It turns checksums off.
    pub fn format_description(server: &ServerInfo) -> Vec<u8> {
        const VERSION_BYTES: usize = 50;
        let mut header_lengths = [0; 40];
        let mut set = |first: u8, count: usize, length| header_lengths[usize::from(first) - 1..][..count].fill(length);
        set(TABLE_MAP, 1, 8);
        set(VERSION_1, 3, 8);
        set(VERSION_2, 3, 10);
        let (major, minor, patch) = server.version;
        let suffix = if server.vendor == Vendor::MariaDb { "-MariaDB" } else { "" };

        let mut out = Vec::new();
        start_event(&mut out, FORMAT_DESCRIPTION);
        put_little(&mut out, 4, 2);
        out.extend_from_slice(format!("{:\0<VERSION_BYTES$}", format!("{major}.{minor}.{patch}{suffix}")).as_bytes());
        // A creation time would mean that a server has restarted.
        put_little(&mut out, 0, 4);
        out.push(HEADER_BYTES as u8);
        out.extend_from_slice(&header_lengths);
        // The checksum algorithm, and the checksum that this event always has room for.
        put_little(&mut out, 0, 5);
        end_event(&mut out, 0);
        out
    }

    /// None where row events are not known to be exact for this table.
    pub fn new(target_table: &Definition, server: &ServerInfo) -> Option<Self> {
        let Definition { name, columns, details, indexes, .. } = Some(target_table).filter(|table| suits(table))?;
        let bitmap = |has: &dyn Fn(usize) -> bool| {
            let mut bitmap = vec![0; columns.len().div_ceil(8)];
            (0..columns.len()).filter(|&at| has(at)).for_each(|at| set_bit(&mut bitmap, at));
            bitmap
        };
        let is_stored = |at: usize| details[at].generated != Generated::Virtual;
        let has_generated = details.iter().any(|detail| detail.generated != Generated::No);
        let follows_clock = |at: usize| details[at].extra.to_ascii_lowercase().contains("on update");
        // With no primary key, the server picks an index by rules of its own, and may compare whole rows.
        let (key, has_primary) = (target_table.key(), indexes.iter().any(Index::is_primary));

        let mut table_map = Vec::new();
        start_event(&mut table_map, TABLE_MAP);
        put_little(&mut table_map, TABLE_ID, 6);
        let key_flag = if has_generated_key(target_table) { GENERATED_INVISIBLE_KEY } else { 0 };
        put_little(&mut table_map, (EXACT_BIT_LENGTHS | key_flag).into(), 2);
        for part in [&name.database, &name.table] {
            table_map.push(part.len().try_into().ok()?);
            table_map.extend(part.bytes().chain([0]));
        }
        let mut metadata = Vec::new();
        put_packed(&mut table_map, columns.len());
        table_map.extend(columns.iter().map(|column| types::encode(column.kind, &mut metadata)));
        put_packed(&mut table_map, metadata.len());
        table_map.extend(metadata);
        table_map.extend(bitmap(&|at| columns[at].nullable));
        end_event(&mut table_map, 0);

        Some(Self {
            name: name.clone(),
            columns: columns.clone(),
            vendor: server.vendor,
            table_map,
            stored: bitmap(&is_stored),
            lookup: bitmap(&|at| if has_primary { key.contains(&at) } else { is_stored(at) }),
            always_updated: bitmap(&|at| is_stored(at) && (has_generated || follows_clock(at))),
        })
    }

    /// Appends a whole statement, or nothing if there are no rows. Foreign keys go unchecked, unique keys do not.
    pub fn inserts<'r>(&self, out: &mut Vec<u8>, rows: impl Iterator<Item = &'r [u8]>) -> Result<()> {
        self.single_images(out, Operation::Insert, &self.stored, rows)
    }

    /// As [`inserts`](Self::inserts). Reads only the primary key of each row, if the table has one.
    pub fn deletes<'r>(&self, out: &mut Vec<u8>, rows: impl Iterator<Item = &'r [u8]>) -> Result<()> {
        self.single_images(out, Operation::Delete, &self.lookup, rows)
    }

    /// As [`inserts`](Self::inserts), for rows before and after. Columns that are equal in both may go unwritten.
    /// The pairs are reordered, so each must be of another row, and must keep its unique values.
    pub fn updates<'r>(&self, out: &mut Vec<u8>, pairs: impl Iterator<Item = Pair<'r>>) -> Result<()> {
        let groups = self.group_by_changes(pairs);
        for (index, (written, pairs)) in groups.iter().enumerate() {
            if index == 0 {
                out.extend_from_slice(&self.table_map);
            }
            let start = self.start_rows(out, Operation::Update, index + 1 == groups.len());
            out.extend(self.lookup.iter().chain(written));
            for (before, after) in pairs {
                self.image(out, &self.lookup, before)?;
                self.image(out, written, after)?;
            }
            end_event(out, start);
        }
        Ok(())
    }

    fn group_by_changes<'r>(&self, pairs: impl Iterator<Item = Pair<'r>>) -> Vec<(Bitmap, Vec<Pair<'r>>)> {
        let mut groups: Vec<(Bitmap, Vec<Pair>)> = Vec::new();
        let mut written = Bitmap::new();
        for (before, after) in pairs {
            written.clone_from(&self.always_updated);
            for (index, (old, new)) in cells(before).zip(cells(after)).enumerate() {
                if old != new && bit(&self.stored, index) {
                    set_bit(&mut written, index);
                }
            }
            // An image cannot be empty, and the server must still say whether it has the row.
            if written.iter().all(|&byte| byte == 0) {
                written.clone_from(&self.lookup);
            }
            match groups.iter().position(|group| group.0 == written) {
                Some(known) => groups[known].1.push((before, after)),
                None if groups.len() < MAX_UPDATE_EVENTS => groups.push((written.clone(), vec![(before, after)])),
                None => {
                    let (union, pairs) = &mut groups[MAX_UPDATE_EVENTS - 1];
                    union.iter_mut().zip(&written).for_each(|(union, byte)| *union |= byte);
                    pairs.push((before, after));
                }
            }
        }
        groups
    }

    fn single_images<'r>(
        &self,
        out: &mut Vec<u8>,
        operation: Operation,
        present: &[u8],
        rows: impl Iterator<Item = &'r [u8]>,
    ) -> Result<()> {
        let mut rows = rows.peekable();
        if rows.peek().is_some() {
            out.extend_from_slice(&self.table_map);
            let start = self.start_rows(out, operation, true);
            out.extend_from_slice(present);
            rows.try_for_each(|row| self.image(out, present, row))?;
            end_event(out, start);
        }
        Ok(())
    }

    fn start_rows(&self, out: &mut Vec<u8>, operation: Operation, is_last: bool) -> usize {
        let version = if self.vendor == Vendor::MariaDb { VERSION_1 } else { VERSION_2 };
        let start = start_event(out, version + operation as u8);
        // The time becomes the session's clock, and goes into the target's binlog. Only MySQL takes zero for now.
        if self.vendor == Vendor::MariaDb {
            let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as u32;
            out[start..start + 4].copy_from_slice(&now.to_le_bytes());
        }
        put_little(out, TABLE_ID, 6);
        put_little(out, (FOREIGN_KEY_CHECKS_OFF | if is_last { STATEMENT_END } else { 0 }).into(), 2);
        if version == VERSION_2 {
            // The length of the extra data, which counts itself.
            put_little(out, 2, 2);
        }
        put_packed(out, self.columns.len());
        start
    }

    #[inline]
    fn image(&self, out: &mut Vec<u8>, present: &[u8], row: &[u8]) -> Result<()> {
        let count: usize = present.iter().map(|byte| byte.count_ones() as usize).sum();
        let nulls = out.len();
        out.resize(nulls + count.div_ceil(8), 0);
        let (mut cells, mut written) = (cells(row), 0);
        for (index, column) in self.columns.iter().enumerate() {
            if written == count {
                break;
            }
            match cells.next() {
                _ if !bit(present, index) => continue,
                Some(Cell::Null) if column.nullable => set_bit(&mut out[nulls..], written),
                Some(Cell::Value(bytes)) if values::encode(column.kind, bytes, out).is_some() => {}
                _ => return Err(self.misfit(column)),
            }
            written += 1;
        }
        Ok(())
    }

    #[cold]
    fn misfit(&self, column: &Column) -> Fault {
        Fault::halt(format!(
            "column {} of {} on the target cannot hold a value from the source: give it the source's definition",
            column.name, self.name
        ))
    }
}

/// Its time is zero.
fn start_event(out: &mut Vec<u8>, event_type: u8) -> usize {
    let start = out.len();
    out.extend_from_slice(&[0, 0, 0, 0, event_type]);
    out.resize(start + HEADER_BYTES, 0);
    start
}

fn end_event(out: &mut [u8], start: usize) {
    let length = (out.len() - start) as u32;
    out[start + LENGTH_OFFSET..][..4].copy_from_slice(&length.to_le_bytes());
}

fn suits(table: &Definition) -> bool {
    // The server would have to compute these index entries, which it does not do for every shape of image.
    let is_computed = |index: &Index| {
        let is_stored = |at: usize| table.details[at].generated != Generated::Virtual;
        index.method == "HASH" || !index.parts.iter().all(|part| part.column.is_some_and(is_stored))
    };
    // MariaDB notes a compressed column or an old temporal format in a comment after the type.
    let has_own_format = |sql_type: &str| sql_type.ends_with("*/");
    let has = |kind| table.columns.iter().any(|column| column.kind == kind);
    // When whole rows are compared, MySQL takes a document with 1.0 for one with 1, and MariaDB wants virtual values.
    let is_found = table.indexes.iter().any(Index::is_primary)
        || (table.virtual_columns().is_empty() && !(has(Kind::Json) && table.key().is_empty()));
    table.engine.eq_ignore_ascii_case("InnoDB")
        && is_found
        && !has(Kind::Vector)
        && !table.indexes.iter().any(is_computed)
        && !table.details.iter().any(|detail| has_own_format(&detail.sql_type))
}

fn has_generated_key(table: &Definition) -> bool {
    let is_marked = |extra: &str| extra.contains("auto_increment") && extra.contains("INVISIBLE");
    table.vendor == Vendor::MySql
        && table.key() == [0]
        && table.columns[0].name == "my_row_id"
        && is_marked(&table.details[0].extra)
}
