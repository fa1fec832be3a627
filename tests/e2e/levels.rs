//! What each consistency level promises to a reader of the target, under load and `kill -9`.

use rowbus_lab::{Bank, Flavor, LEVELS, Rig, each_flavor, seeded};

fn bank(flavor: Flavor, level: &str) -> Rig {
    let mut rig = Rig::new(flavor);
    Bank::create(&rig.source);
    rig.bus.set("east", "consistency", level);
    rig
}

fn keeps_its_promise(level: &'static str) {
    each_flavor(|flavor| {
        let mut rig = bank(flavor, level);
        let writers = Bank::keep_transferring(&rig.source);
        rig.start();
        let reader = Bank::watch(&rig.target, level);
        let mut random = seeded();
        for _ in 0..4 {
            rig.bus.crash_at_random(Rig::PARTS, 2, &mut random);
            rig.bus.crash_at_random(&["east"], 1, &mut random);
            rig.bus.wait("east");
            reader.advance(5);
        }
        drop(writers);
        rig.ends_equal();
        reader.stop();
        rig.cold_start_ends_equal();
    });
}

#[test]
fn serial_shows_only_states_that_the_source_had() {
    keeps_its_promise("serial");
}

#[test]
fn transaction_shows_only_states_that_the_source_had() {
    keeps_its_promise("transaction");
}

#[test]
fn table_shows_each_table_in_a_state_that_it_had() {
    keeps_its_promise("table");
}

#[test]
fn row_shows_real_versions_and_never_goes_back() {
    keeps_its_promise("row");
}

#[test]
fn serial_commits_a_backlog_one_by_one_and_transaction_merges_it() {
    let (mut rig, items) = Rig::streaming(Flavor::any(), 10);
    let mut commits_for_backlog = |level: &str| {
        rig.bus.stop(&["east"]);
        items.update(&rig.source, 500);
        let before = rig.target.counter("Binlog_cache_use");
        rig.bus.set("east", "consistency", level).start(&["east"]);
        rig.ends_equal();
        rig.target.counter("Binlog_cache_use") - before
    };
    assert!(commits_for_backlog("serial") >= 500);
    assert!(commits_for_backlog("transaction") < 250);
}

#[test]
fn changing_level_and_lanes_between_crashes_loses_and_doubles_nothing() {
    each_flavor(|flavor| {
        let mut rig = bank(flavor, "row");
        rig.start();
        let writers = Bank::keep_transferring(&rig.source);
        // The weakest promise holds throughout.
        let reader = Bank::watch(&rig.target, "row");
        let mut random = seeded();
        for _ in 0..14 {
            let level = LEVELS[random.usize(..LEVELS.len())];
            let lanes = if level == "serial" { 1 } else { random.u32(1..=5) };
            rig.bus.set("east", "consistency", level).set("east", "lanes", lanes);
            rig.bus.crash_at_random(&["east"], 1, &mut random);
        }
        drop(writers);
        rig.ends_equal();
        reader.stop();
    });
}
