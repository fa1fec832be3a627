//! Takes a copy from the source into a fold, at the moment when the fold passes the copy's lower bound.
//!
//! An exact copy is then simply the tables at that position. In an inexact one each row is of some moment between the
//! bounds, and every later change to it is still to come, as a whole row. So the table is right from the upper bound
//! on, unless DDL, a `Stale` or a cascade touches it first, and each of those names it stale again. The same holds for
//! the list of tables. The fold's goal covers every upper bound, so no generation shows the time in between.

use std::collections::BTreeSet;
use std::sync::Arc;

use rowbus_model::schema::Database;
use rowbus_model::{Definition, Position, Result, Selection, TableName, TxId};

use super::tables::{Held, Tables};
use crate::generation::Doubt;
use crate::rows::Draft;

pub struct Graft {
    /// What was asked for. A name that it matches and `tables` lacks is no table.
    pub selection: Selection,
    pub lower: Position,
    pub exact: bool,
    /// They count if the selection has a scope.
    pub databases: Vec<Database>,
    pub tables: Vec<(Definition, Content)>,
}

pub enum Content {
    Rows {
        draft: Box<Draft>,
        upper: Position,
    },
    /// The rows that are held will do.
    Definition,
    /// Its rows were not read.
    Missing,
}

impl Tables<'_> {
    pub fn graft(&mut self, graft: Graft) -> Result<()> {
        let Graft { selection, lower, exact, databases, tables } = graft;
        self.settle()?;
        if let Some(scope) = &selection.scope {
            // The copy left out what was known when it began, which is right only if that is known still.
            let is_known = |left_out| self.known.as_ref().is_some_and(|known| known.covers(left_out));
            if selection.but_not.as_ref().is_none_or(is_known) {
                self.known = Some(self.carried.as_ref().map_or(scope.clone(), |carried| scope.intersect(carried)));
                (self.databases, self.databases_in_doubt) = (databases, false);
            }
        }

        // An inexact list may lack a table that is renamed later, and the log will tell where its rows go.
        let listed: BTreeSet<&TableName> = tables.iter().map(|(definition, _)| &definition.name).collect();
        self.held.retain(|name, _| !exact || !selection.matches(name) || listed.contains(name));
        self.stale.retain(|name| !selection.matches(name) || listed.contains(name));

        let mut copied = Vec::new();
        for (definition, content) in tables {
            let name = definition.name.clone();
            match (content, self.held.get_mut(&name)) {
                (Content::Rows { draft, upper }, _) => {
                    let mut table = Held::new(Arc::new(definition), Doubt::None, *draft);
                    table.upper = (!exact).then_some(upper);
                    self.stale.remove(&name);
                    self.held.insert(name.clone(), table);
                    copied.push(name);
                }
                (Content::Definition, Some(table)) => table.offered = Some(definition),
                _ => {
                    self.held.remove(&name);
                    self.stale.insert(name);
                }
            }
        }
        if exact {
            self.exact.push((lower, copied));
        }
        self.keep_known();
        Ok(())
    }

    /// A source that commits out of its binlog's order can log a transaction of an exact copy after one that is not.
    /// Applying it would count it twice.
    pub fn check_order(&mut self, id: &TxId) -> Result<()> {
        let overtaken = self.exact.extract_if(.., |(position, _)| position.contains(id));
        let names = overtaken.flat_map(|(_, names)| names).collect();
        self.spoil(names)
    }
}
