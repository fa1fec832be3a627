//! One replay of a batch in memory, and the stored rows that it starts from.

use std::collections::BTreeSet;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use rowbus_model::row::{Key, cell, cells};
use rowbus_model::schema::Action;
use rowbus_model::{Cell, Result, Row, RowBuilder};

use super::Drafts;
use super::ties::{Link, Ties};
use crate::bench::Bench;

/// What the maps and indexes take for one row.
const ROW_OVERHEAD: usize = 320;
/// Twice what a server allows. Deeper means that the rows are not the source's.
const MAX_DEPTH: usize = 30;

/// A change that the log shows.
pub struct Step {
    pub node: usize,
    pub before: Option<Row>,
    pub after: Option<Row>,
    pub fires: bool,
}

impl Step {
    pub fn memory(&self) -> usize {
        self.before.iter().chain(&self.after).map(|row| row.len() + ROW_OVERHEAD).sum()
    }
}

/// For each link, some values of its foreign key.
type Values = Vec<HashSet<Key>>;

/// Every stored row that has one of the `asked` values, as it was before the batch.
pub struct Reached {
    asked: Values,
    /// By node. A row may be there twice, if two links led to it.
    rows: Vec<Vec<(Row, i64)>>,
    memory: usize,
}

impl Reached {
    pub fn new(ties: &Ties) -> Self {
        Self { asked: vec![HashSet::default(); ties.links.len()], rows: vec![Vec::new(); ties.nodes.len()], memory: 0 }
    }

    /// False if they do not fit.
    pub fn load(&mut self, ties: &Ties, missed: Values, drafts: &mut impl Drafts, bench: &Bench) -> Result<bool> {
        for (node, rows) in ties.nodes.iter().zip(&mut self.rows) {
            let links = node.from_parents.iter().map(|&at| (&ties.links[at], &missed[at]));
            let wanted: Vec<_> = links.filter(|(_, values)| !values.is_empty()).collect();
            if wanted.is_empty() {
                continue;
            }
            let mut scan = drafts.draft(&node.name).scan(bench)?;
            let mut scanned = 0_u64;
            while let Some((row, copies)) = scan.next()? {
                scanned += 1;
                if scanned.is_multiple_of(1 << 16) {
                    bench.go_on()?;
                }
                let is_wanted = |(link, values): &(&Link, &HashSet<Key>)| {
                    link.value(&row, &link.columns).is_some_and(|value| values.contains(&value))
                };
                if copies > 0 && wanted.iter().any(is_wanted) {
                    self.memory += 2 * row.len() + ROW_OVERHEAD;
                    if self.memory > bench.budget.reached {
                        return Ok(false);
                    }
                    rows.push((Bytes::copy_from_slice(&row), copies));
                }
            }
        }
        self.asked.iter_mut().zip(missed).for_each(|(asked, missed)| asked.extend(missed));
        Ok(true)
    }
}

struct Slot {
    row: Row,
    /// Of a row without a key that was never loaded, only the difference to `stored` is right.
    copies: i64,
    stored: i64,
    changed: bool,
}

pub struct Replay<'a> {
    ties: &'a Ties,
    asked: &'a Values,
    missed: Values,
    /// By node and key.
    slots: Vec<HashMap<Key, Slot>>,
    /// By link: the foreign key's value and the key of each row that is there.
    children: Vec<BTreeSet<(Key, Key)>>,
    spoiled: BTreeSet<usize>,
}

impl<'a> Replay<'a> {
    pub fn new(ties: &'a Ties, reached: &'a Reached, spoiled: BTreeSet<usize>) -> Self {
        let mut replay = Self {
            ties,
            asked: &reached.asked,
            missed: vec![HashSet::default(); ties.links.len()],
            slots: ties.nodes.iter().map(|_| HashMap::default()).collect(),
            children: vec![BTreeSet::new(); ties.links.len()],
            spoiled,
        };
        for (node, rows) in reached.rows.iter().enumerate() {
            for (row, copies) in rows {
                let slot = Slot { row: row.clone(), copies: *copies, stored: *copies, changed: false };
                replay.place(node, ties.nodes[node].layout.key_of(row), slot);
            }
        }
        replay
    }

    pub fn step(&mut self, step: &Step) {
        if self.ties.is_child(step.node) {
            self.change(step.node, step.before.as_ref(), step.after.as_ref(), 1);
        }
        if let Some(before) = step.before.as_ref().filter(|_| step.fires) {
            self.fire(step.node, before, step.after.as_ref(), 0);
        }
    }

    fn place(&mut self, node: usize, key: Key, slot: Slot) {
        let (row, is_there) = (slot.row.clone(), slot.copies > 0);
        let old = self.slots[node].insert(key.clone(), slot);
        for &at in &self.ties.nodes[node].from_parents {
            let link = &self.ties.links[at];
            if let Some(value) = old.as_ref().and_then(|old| link.value(&old.row, &link.columns)) {
                self.children[at].remove(&(value, key.clone()));
            }
            if let Some(value) = link.value(&row, &link.columns).filter(|_| is_there) {
                self.children[at].insert((value, key.clone()));
            }
        }
    }

    fn change(&mut self, node: usize, before: Option<&Row>, after: Option<&Row>, copies: i64) {
        let layout = &self.ties.nodes[node].layout;
        for (row, more) in before.map(|row| (row, -copies)).into_iter().chain(after.map(|row| (row, copies))) {
            let row = layout.normal(row);
            let key = layout.key_of(&row);
            let (had, stored) = self.slots[node].get(&key).map_or((0, 0), |slot| (slot.copies, slot.stored));
            let copies = if layout.is_keyed() { i64::from(more > 0) } else { had + more };
            self.place(node, key, Slot { row, copies, stored, changed: true });
        }
    }

    fn fire(&mut self, parent: usize, before: &Row, after: Option<&Row>, depth: usize) {
        let ties = self.ties;
        for &at in &ties.nodes[parent].to_children {
            let link = &ties.links[at];
            let Some(action) = link.action(before, after.map(|row| &row[..])) else { continue };
            if self.spoiled.contains(&link.child) {
                continue;
            }
            let Some(value) = link.value(before, &link.parent_columns).filter(|_| depth < MAX_DEPTH) else {
                self.spoiled.extend(ties.reach_of(link.child));
                continue;
            };
            if !self.asked[at].contains(&value) {
                self.missed[at].insert(value.clone());
            }
            let from_value = self.children[at].range((value.clone(), Key::new())..);
            let children: Vec<_> = from_value.take_while(|child| child.0 == value).cloned().collect();
            for child in children {
                // A cascade from an earlier child may have reached this one.
                if self.children[at].contains(&child) {
                    self.act(link, action, &child.1, after.map(|after| [before, after]), depth);
                }
            }
        }
    }

    fn act(&mut self, link: &Link, action: Action, key: &Key, parent: Option<[&Row; 2]>, depth: usize) {
        let slot = &self.slots[link.child][key];
        let (before, copies) = (slot.row.clone(), slot.copies);
        let after = match (action, parent) {
            (Action::Cascade, None) => None,
            (Action::Cascade, Some(_)) => Some(self.rewritten(link, &before, parent)),
            _ => Some(self.rewritten(link, &before, None)),
        };
        let is_changed =
            |&column: &usize| after.as_ref().is_some_and(|after| cell(&before, column) != cell(after, column));
        if link.entangled.iter().filter(|column| link.columns.contains(column)).any(is_changed) {
            return self.spoiled.extend(self.ties.reach_of(link.child));
        }
        self.change(link.child, Some(&before), after.as_ref(), copies);
        self.fire(link.child, &before, after.as_ref(), depth + 1);
    }

    /// The child with the parent's changed values in its foreign key, or with NULLs. Its virtual columns are no longer known.
    fn rewritten(&self, link: &Link, child: &Row, parent: Option<[&Row; 2]>) -> Row {
        let virtual_columns = &self.ties.nodes[link.child].layout.virtual_columns;
        let mut row = RowBuilder::default();
        for (column, old) in cells(child).enumerate() {
            row.cell(match link.columns.iter().position(|&ours| ours == column) {
                Some(at) => match parent.map(|images| images.map(|image| cell(image, link.parent_columns[at]))) {
                    Some([before, after]) if before == after => old,
                    Some([_, after]) => after,
                    None => Cell::Null,
                },
                None if virtual_columns.contains(&column) => Cell::Absent,
                None => old,
            });
        }
        row.take()
    }

    pub fn has_missed(&self) -> bool {
        self.missed.iter().any(|values| !values.is_empty())
    }

    pub fn into_missed(self) -> Values {
        self.missed
    }

    /// Returns the nodes that are spoiled.
    pub fn write(self, drafts: &mut impl Drafts, bench: &Bench) -> Result<BTreeSet<usize>> {
        drop(self.children);
        for (node, slots) in self.ties.nodes.iter().zip(self.slots).filter(|(_, slots)| !slots.is_empty()) {
            let draft = drafts.draft(&node.name);
            for slot in slots.into_values().filter(|slot| slot.changed) {
                let weight = if node.layout.is_keyed() { 2 * slot.copies - 1 } else { slot.copies - slot.stored };
                draft.put(&slot.row, weight);
            }
            draft.flush(bench)?;
        }
        Ok(self.spoiled)
    }
}
