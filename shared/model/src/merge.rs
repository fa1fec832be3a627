//! Many changes to one table become one net change for each key.
//!
//! A key keeps the row that it had before its first change and the row that it has after its last:
//!
//! | first, last | net |
//! | --- | --- |
//! | none, row | insert |
//! | row, none | delete |
//! | row, row | update |
//! | none, none | nothing, unless the rows underneath are of uncertain age |
//!
//! An update that changes the key is a delete and an insert. A table with no key counts copies of whole rows.

use foldhash::HashMap;

use crate::Row;
use crate::row::{self, Key};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Net {
    pub before: Option<Row>,
    pub after: Option<Row>,
}

#[derive(Debug, Default)]
pub struct KeyedMerge(HashMap<Key, Net>);

impl KeyedMerge {
    pub fn add(&mut self, key_columns: &[usize], before: Option<Row>, after: Option<Row>) {
        let keyed = |row: Row| (row::key(&row, key_columns), row);
        match (before.map(keyed), after.map(keyed)) {
            (Some((old_key, before)), Some((key, after))) if old_key == key => self.set(key, Some(before), Some(after)),
            (before, after) => {
                before.into_iter().for_each(|(key, before)| self.set(key, Some(before), None));
                after.into_iter().for_each(|(key, after)| self.set(key, None, Some(after)));
            }
        }
    }

    pub fn set(&mut self, key: Key, before: Option<Row>, after: Option<Row>) {
        self.0.entry(key).or_insert(Net { before, after: None }).after = after;
    }

    pub fn get(&self, key: &[u8]) -> Option<&Net> {
        self.0.get(key)
    }

    /// Every key that was touched, in order, even if it ended as it began.
    pub fn into_sorted(self) -> Vec<(Key, Net)> {
        let mut nets: Vec<_> = self.0.into_iter().collect();
        nets.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        nets
    }
}

/// Callers make virtual columns absent first.
#[derive(Debug, Default)]
pub struct CountedMerge(HashMap<Row, i64>);

impl CountedMerge {
    pub fn add(&mut self, before: Option<Row>, after: Option<Row>) {
        before.into_iter().for_each(|row| self.add_copies(row, -1));
        after.into_iter().for_each(|row| self.add_copies(row, 1));
    }

    pub fn add_copies(&mut self, row: Row, copies: i64) {
        *self.0.entry(row).or_default() += copies;
    }

    /// The copies gained or lost by each row whose count changed, in bytewise order.
    pub fn into_sorted(self) -> Vec<(Row, i64)> {
        let mut counts: Vec<_> = self.0.into_iter().filter(|(_, copies)| *copies != 0).collect();
        counts.sort_unstable();
        counts
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::RowBuilder;

    #[test]
    fn net_changes_lead_from_the_first_state_to_the_last() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut table: BTreeMap<Key, Row> = BTreeMap::new();
            let (mut replica, mut merge) = (BTreeMap::new(), KeyedMerge::default());
            for step in 0..40 {
                if step == 10 {
                    (replica, merge) = (table.clone(), KeyedMerge::default());
                }
                let [old, new] = [(); 2].map(|()| {
                    let mut row = RowBuilder::default();
                    row.int(random.u8(0..6));
                    row.int(random.u8(0..3));
                    row.take()
                });
                let before = table.remove(&row::key(&old, &[0]));
                let after = (random.bool() && !table.contains_key(&row::key(&new, &[0]))).then_some(new);
                table.extend(after.clone().map(|row| (row::key(&row, &[0]), row)));
                merge.add(&[0], before, after);
            }
            for (key, net) in merge.into_sorted() {
                assert_eq!(replica.remove(&key), net.before, "seed {seed}");
                replica.extend(net.after.map(|row| (key, row)));
            }
            assert_eq!(replica, table, "seed {seed}");
        }
    }
}
