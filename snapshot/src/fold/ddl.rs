//! What DDL does to the tables of a fold.
//!
//! | statement | rows | definition |
//! | --- | --- | --- |
//! | `DROP` | gone | gone |
//! | `TRUNCATE` | none | read again |
//! | `RENAME`, of a table that is held | kept | read again |
//! | `ALTER` that keeps the rows | kept | read again |
//! | `CREATE ... IF NOT EXISTS`, of a table that is held | kept | kept |
//! | anything else | stale | stale |

use rowbus_model::ddl::Rows;
use rowbus_model::schema::Generated;
use rowbus_model::{Ddl, Effect, Position, Result, TableName};

use super::tables::{Held, Tables};
use crate::generation::Doubt;
use crate::rows::Draft;

impl Tables<'_> {
    /// `position` is that before the statement.
    pub fn ddl(&mut self, ddl: &Ddl, position: &Position) -> Result<()> {
        self.settle()?;
        // A copy that was still being read may show the table from before the statement, or after it, or both.
        let is_unsettled = |name: &&TableName| {
            self.held.get(name).and_then(|table| table.upper.as_ref()).is_some_and(|upper| !position.covers(upper))
        };
        self.spoil(ddl.effect.tables().into_iter().filter(is_unsettled).cloned().collect())?;

        match &ddl.effect {
            Effect::CreateTable { table, if_not_exists: true, .. } if self.held.contains_key(table) => {}
            Effect::CreateTable { table, .. } => self.rewrite(table)?,
            Effect::Alter { table, rows, rename_to, others, permutes } => {
                // An ALTER that copies the table computes its stored columns again, under its own settings.
                let computes = |held: &Held| held.definition.details.iter().any(|d| d.generated == Generated::Stored);
                let keeps = self.held.get(table).is_some_and(|held| !computes(held));
                if *rows == Rows::Kept && !permutes && others.is_empty() && keeps {
                    self.redefine(table, &ddl.sql);
                } else {
                    [table].into_iter().chain(others).try_for_each(|name| self.rewrite(name))?;
                }
                self.rename(rename_to.iter().map(|to| (table, to)));
            }
            Effect::Rename(pairs) => self.rename(pairs.iter().map(|(from, to)| (from, to))),
            Effect::Drop(names) => names.iter().for_each(|name| self.drop_table(name)),
            Effect::Truncate(name) => {
                if let Some(table) = self.held.get_mut(name) {
                    table.draft = Draft::new(table.draft.layout.clone(), Vec::new());
                    table.cast_doubt(Doubt::Wording);
                }
            }
            Effect::CreateDatabase(_) | Effect::AlterDatabase(_) => self.databases_in_doubt = true,
            Effect::DropDatabase(database) => {
                let names = self.held.keys().chain(&self.stale).filter(|name| name.database == *database);
                names.cloned().collect::<Vec<_>>().iter().for_each(|name| self.drop_table(name));
                // MariaDB's CREATE OR REPLACE DATABASE comes as a drop, and makes the database again.
                self.databases_in_doubt = true;
            }
        }
        Ok(())
    }

    fn rewrite(&mut self, name: &TableName) -> Result<()> {
        self.spoil(vec![name.clone()])?;
        self.doubt_children(name, Doubt::Cascades);
        Ok(())
    }

    fn redefine(&mut self, name: &TableName, sql: &[u8]) {
        let Some(table) = self.held.get_mut(name) else { return };
        // No foreign key comes or goes without one of these words. Finding one in a name or comment does no harm.
        let says = |word: &str| sql.windows(word.len()).any(|text| text.eq_ignore_ascii_case(word.as_bytes()));
        let may_drop_cascade = !table.definition.cascade_sources.is_empty() && (says("FOREIGN") || says("CONSTRAINT"));
        if says("REFERENCES") || may_drop_cascade {
            table.cast_doubt(Doubt::Cascades);
            self.doubt_children(name, Doubt::Cascades);
        } else {
            table.cast_doubt(Doubt::Wording);
        }
    }

    fn drop_table(&mut self, name: &TableName) {
        self.held.remove(name);
        self.stale.remove(name);
        self.doubt_children(name, Doubt::Cascades);
    }

    /// A table may pass through a name that is not followed, so such names are dropped only at the end.
    fn rename<'n>(&mut self, pairs: impl Iterator<Item = (&'n TableName, &'n TableName)>) {
        let mut names = Vec::new();
        for (from, to) in pairs {
            let moved = self.held.remove(from);
            self.held.remove(to);
            self.stale.remove(from);
            self.stale.remove(to);
            match moved {
                Some(mut table) => {
                    table.cast_doubt(Doubt::Wording);
                    self.held.insert(to.clone(), table);
                }
                None => drop(self.stale.insert(to.clone())),
            }
            names.extend([from, to]);
        }
        for name in names {
            self.doubt_children(name, Doubt::Cascades);
            if !self.knows(name) {
                self.held.remove(name);
                self.stale.remove(name);
            }
        }
    }
}
