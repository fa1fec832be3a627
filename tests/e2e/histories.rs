//! Random histories, with the source as the oracle. Many go through one bus, each in a database of its own.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rowbus_lab::{Contents, Depth, Flavor, History, Trio, each_flavor, passes, seed, setting};

const PER_BUS: u64 = 50;
const BUSES_AT_ONCE: usize = 2;

#[test]
fn every_target_ends_equal_to_the_source() {
    let end = seed() + setting("ROWBUS_HISTORIES").unwrap_or(2 * PER_BUS);
    each_flavor(|flavor| {
        let (next, failures) = (AtomicU64::new(seed()), AtomicU64::new(0));
        let work = || {
            for first in std::iter::repeat_with(|| next.fetch_add(PER_BUS, Relaxed)).take_while(|&first| first < end) {
                let histories: Vec<_> = (first..end.min(first + PER_BUS)).map(History::generate).collect();
                let passed = passes(|| play(&histories, flavor));
                let verdict = if passed { "pass" } else { "FAIL" };
                println!("{verdict}: ROWBUS_FLAVORS={flavor} ROWBUS_SEED={first} ROWBUS_HISTORIES={}", histories.len());
                failures.fetch_add(u64::from(!passed), Relaxed);
            }
        };
        std::thread::scope(|scope| (0..BUSES_AT_ONCE).for_each(|_| drop(scope.spawn(work))));
        assert_eq!(failures.into_inner(), 0, "batches failed");
    });
}

fn play(histories: &[History], flavor: Flavor) {
    let mut trio = Trio::new(flavor, History::TABLES, (histories[0].seed / PER_BUS) as usize);
    let mut client = trio.source.connect();
    histories.iter().for_each(|history| history.play_before(&mut client));
    trio.begin();
    // A generation from before the changes makes compaction fold them, rather than copy their outcome.
    trio.bus.compact();
    histories.iter().for_each(|history| history.play_live(&mut client));

    let databases: Vec<_> = histories.iter().map(|history| history.database.as_str()).collect();
    let expected = Contents::read(&trio.source, &databases, Depth::Whole);
    let mut faults = Vec::new();
    for name in Trio::NAMES {
        if let Err(reason) = trio.catch_up(name) {
            faults.push(format!("the {name} target: {reason}"));
            continue;
        }
        let differences = expected.differences(&Contents::read(trio.target(name), &databases, Depth::Whole));
        faults.extend(differences.iter().map(|(database, what)| format!("the {name} target: {database}: {what}")));
    }
    let named = histories.iter().filter(|history| faults.iter().any(|fault| fault.contains(&history.database)));
    let seeds: BTreeSet<_> = named.clone().map(|history| history.seed).collect();
    named.take(3).for_each(|history| println!("{history}"));
    assert!(faults.is_empty(), "seeds {seeds:?} fail:\n{}", faults.join("\n"));
}
