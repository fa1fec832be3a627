//! MySQL's GTID sets.

use std::collections::BTreeMap;
use std::fmt;

use bincode::{Decode, Encode};
use uuid::Uuid;

/// What numbers transactions: a server's UUID and a tag, which is usually empty.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct GtidSource {
    pub uuid: [u8; 16],
    pub tag: String,
}

/// For each source, inclusive ranges that are sorted and do not touch.
#[derive(Debug, Clone, Default, Encode, Decode)]
pub struct GtidSet(BTreeMap<GtidSource, Vec<(u64, u64)>>);

impl GtidSet {
    pub fn ranges(&self) -> impl Iterator<Item = (&GtidSource, &[(u64, u64)])> {
        self.0.iter().map(|(source, ranges)| (source, ranges.as_slice()))
    }

    pub fn contains(&self, source: &GtidSource, number: u64) -> bool {
        self.contains_range(source, number, number)
    }

    fn contains_range(&self, source: &GtidSource, first: u64, last: u64) -> bool {
        self.0.get(source).is_some_and(|ranges| {
            let at = ranges.partition_point(|range| range.1 < first);
            ranges.get(at).is_some_and(|range| range.0 <= first && last <= range.1)
        })
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.ranges().all(|(source, ranges)| ranges.iter().all(|range| self.contains_range(source, range.0, range.1)))
    }

    pub fn insert(&mut self, source: &GtidSource, mut first: u64, mut last: u64) {
        let Some(ranges) = self.0.get_mut(source) else {
            self.0.insert(source.clone(), vec![(first, last)]);
            return;
        };
        let from = ranges.partition_point(|range| range.1.saturating_add(1) < first);
        let to = ranges.partition_point(|range| range.0 <= last.saturating_add(1)).max(from);
        if from < to {
            (first, last) = (first.min(ranges[from].0), last.max(ranges[to - 1].1));
        }
        ranges.splice(from..to, [(first, last)]);
    }

    /// The transaction, if the set has exactly one.
    pub(super) fn only(mut self) -> Option<(GtidSource, u64)> {
        let (source, ranges) = self.0.pop_first()?;
        match ranges[..] {
            [(first, last)] if first == last && self.0.is_empty() => Some((source, first)),
            _ => None,
        }
    }

    /// Reads `gtid_executed`, which may be empty.
    pub fn parse(text: &str) -> Option<Self> {
        let mut set = Self::default();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (uuid, fields) = entry.split_once(':')?;
            let mut source = GtidSource { uuid: Uuid::try_parse(uuid).ok()?.into_bytes(), tag: String::new() };
            for field in fields.split(':') {
                if field.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') {
                    source.tag = field.to_ascii_lowercase();
                    continue;
                }
                let (first, last) = field.split_once('-').unwrap_or((field, field));
                let (first, last) = (first.parse().ok()?, last.parse().ok()?);
                (1..=last).contains(&first).then(|| set.insert(&source, first, last))?;
            }
        }
        Some(set)
    }
}

impl fmt::Display for GtidSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Uuid::from_bytes(self.uuid).fmt(f)?;
        if self.tag.is_empty() { Ok(()) } else { write!(f, ":{}", self.tag) }
    }
}

impl fmt::Display for GtidSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (source, ranges)) in self.ranges().enumerate() {
            write!(f, "{}{source}", if index == 0 { "" } else { "," })?;
            for (first, last) in ranges {
                if first == last { write!(f, ":{first}") } else { write!(f, ":{first}-{last}") }?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn behaves_as_a_set_of_numbers() {
        let source = GtidSource { uuid: [1; 16], tag: String::new() };
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut set, mut model) = (GtidSet::default(), BTreeSet::new());
            for _ in 0..15 {
                let first = random.u64(1..50);
                let last = first + random.u64(0..4);
                set.insert(&source, first, last);
                model.extend(first..=last);
                assert!((1..60).all(|n| set.contains(&source, n) == model.contains(&n)), "seed {seed}");
                assert!(set.0[&source].windows(2).all(|pair| pair[0].1 + 1 < pair[1].0), "seed {seed}");
            }
        }
    }
}
