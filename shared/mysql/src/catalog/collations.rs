//! Collations by name and by the number that the binlog uses.

use std::collections::HashMap;

use rowbus_model::{Result, Vendor};

use crate::Conn;

#[derive(Debug, Clone, Default)]
pub struct Collations {
    names: HashMap<u16, String>,
    ids: HashMap<String, u16>,
}

impl Collations {
    pub fn name(&self, id: u16) -> Option<&str> {
        self.names.get(&id).map(String::as_str)
    }

    pub fn id(&self, name: &str) -> Option<u16> {
        self.ids.get(&modern_name(name)).copied()
    }
}

impl<S: AsRef<str>> FromIterator<(u16, S)> for Collations {
    fn from_iter<I: IntoIterator<Item = (u16, S)>>(pairs: I) -> Self {
        let names: HashMap<_, _> = pairs.into_iter().map(|(id, name)| (id, modern_name(name.as_ref()))).collect();
        Self { ids: names.iter().map(|(&id, name)| (name.clone(), id)).collect(), names }
    }
}

/// Older servers say `utf8` for `utf8mb3`.
pub(super) fn modern_name(collation: &str) -> String {
    collation.strip_prefix("utf8_").map_or_else(|| collation.into(), |rest| format!("utf8mb3_{rest}"))
}

pub async fn collations(conn: &mut Conn) -> Result<Collations> {
    // Since MariaDB 10.10 one collation can serve several character sets, under a number for each.
    let sql = if conn.server().vendor == Vendor::MariaDb && conn.server().version >= (10, 10, 0) {
        "SELECT ID, FULL_COLLATION_NAME FROM information_schema.COLLATION_CHARACTER_SET_APPLICABILITY"
    } else {
        "SELECT ID, COLLATION_NAME FROM information_schema.COLLATIONS"
    };
    Ok(conn.query(sql).await?.iter().filter_map(|row| Some((row.parse(0)?, row.text(1)))).collect())
}
