//! Table maps, parsed once. A source repeats them before every statement, so they are cached by their bytes.

use std::sync::Arc;

use foldhash::HashMap;
use rowbus_model::{Result, Scope, TableName};
use rowbus_mysql::binlog::TableMap;

use super::origin::Origin;

/// Of the events; what is parsed from them is some ten times larger.
const MAX_CACHED_BYTES: usize = 2 << 20;

pub struct Table {
    pub name: TableName,
    pub followed: bool,
    /// A map that cannot be read matters only once rows of a followed table use it.
    pub map: Result<TableMap>,
}

#[derive(Default)]
pub struct Tables {
    cached: HashMap<Box<[u8]>, (u64, Arc<Table>)>,
    cached_bytes: usize,
    /// Those of the open transaction.
    by_id: HashMap<u64, Arc<Table>>,
}

impl Tables {
    pub fn map(&mut self, body: &[u8], followed: &Scope, origin: &Origin) -> Result<()> {
        if let Some((id, table)) = self.cached.get(body) {
            self.by_id.insert(*id, table.clone());
            return Ok(());
        }
        let (id, name) = TableMap::peek(body)?;
        let map = TableMap::parse(body, origin.server.vendor, &origin.collations);
        let table = Arc::new(Table { followed: followed.matches(&name), name, map });
        if self.cached_bytes > MAX_CACHED_BYTES {
            self.cached.clear();
            self.cached_bytes = 0;
        }
        self.cached_bytes += body.len();
        self.cached.insert(body.into(), (id, table.clone()));
        self.by_id.insert(id, table);
        Ok(())
    }

    pub fn get(&self, id: u64) -> Option<&Table> {
        self.by_id.get(&id).map(Arc::as_ref)
    }

    pub fn end_transaction(&mut self) {
        self.by_id.clear();
    }
}
