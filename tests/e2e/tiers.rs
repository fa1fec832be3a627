//! Where a replicator gets its rows: the Relay's queue, the log store, a backfill or the latest rows.

use std::time::Duration;

use rowbus_lab::{Flavor, Items, Rig, Server, assert_equal, each_flavor, until};

fn with_small_buffer(flavor: Flavor) -> (Rig, Items) {
    let (mut rig, items) = Rig::with_items(flavor, 1000);
    rig.bus.set("relay", "buffer", "4MiB");
    (rig, items)
}

#[track_caller]
fn returns_to_the_relay(rig: &Rig, items: &Items) {
    let before = rig.bus.status("east").rows_from("relay");
    until("rows come from the Relay again", || {
        items.update(&rig.source, 1);
        rig.bus.wait("east");
        rig.bus.status("east").rows_from("relay") > before
    });
    rig.ends_equal();
}

#[test]
fn a_stopped_replicator_catches_up_from_the_log_store() {
    each_flavor(|flavor| {
        let (mut rig, items) = with_small_buffer(flavor);
        rig.start();
        rig.bus.stop(&["east"]);
        items.update(&rig.source, 20_000);
        rig.bus.compact();

        rig.bus.start(&["east"]);
        rig.ends_equal();
        let status = rig.bus.status("east");
        assert!(status.rows_from("log") > 5_000, "{status:?}");
        assert_eq!(status.rows_from("log") + status.rows_from("relay"), 20_000);
        assert_eq!(status.rows_from("snapshot"), 0);
        returns_to_the_relay(&rig, &items);
    });
}

#[test]
fn a_lagging_replicator_falls_back_and_returns_without_holding_others_up() {
    let flavor = Flavor::any();
    let west = Server::target(flavor);
    let (mut rig, items) = with_small_buffer(flavor);
    rig.bus.add_replicator("west", &west.url()).start(&["west"]);
    rig.start();
    returns_to_the_relay(&rig, &items);
    let from_log = rig.bus.status("east").rows_from("log");

    rig.bus.signal("east", "STOP");
    // More than the queue and the network's buffers hold together.
    items.flood(&rig.source, 40);
    rig.bus.wait("west");
    assert_equal(&rig.source, &west, "shop");
    rig.bus.compact();
    rig.bus.signal("east", "CONT");

    rig.ends_equal();
    assert!(rig.bus.status("east").rows_from("log") > from_log);
    returns_to_the_relay(&rig, &items);
}

#[test]
fn without_a_snapshot_the_relay_copies_and_backfills() {
    each_flavor(|flavor| {
        let (mut rig, items) = with_small_buffer(flavor);
        let writer = items.keep_writing(&rig.source, 500);
        rig.bus.remove_snapshot().start(&["relay", "east"]);
        rig.bus.wait("east");
        writer.stop();
        rig.ends_equal();
        rig.bus.stop(&["east"]);

        // Another subscriber drives the queue past the stopped one.
        let west = Server::target(flavor);
        rig.bus.add_replicator("west", &west.url()).start(&["west"]);
        rig.bus.wait("west");
        let changes = items.flood(&rig.source, 8);
        rig.bus.wait("west");
        rig.bus.stop(&["west"]);

        rig.bus.start(&["east"]);
        rig.ends_equal();
        assert_eq!(rig.bus.status("east").rows_from("relay"), changes);
        returns_to_the_relay(&rig, &items);
    });
}

#[test]
fn a_replicator_can_follow_the_snapshot_alone() {
    let (mut rig, items) = Rig::with_items(Flavor::any(), 100);
    rig.bus.set("east", "relays", Vec::<String>::new());
    rig.start();
    items.update(&rig.source, 100);
    rig.ends_equal();
    let status = rig.bus.status("east");
    assert_eq!(["relay", "log", "snapshot"].map(|tier| status.rows_from(tier)), [0, 100, 100]);
}

#[test]
fn a_cold_start_reads_no_row_of_the_source() {
    const ROWS: u64 = 30_000;
    each_flavor(|flavor| {
        let (mut rig, items) = Rig::with_items(flavor, ROWS);
        rig.bus.start(&["relay", "snapshot"]);
        rig.bus.compact();
        items.update(&rig.source, 100);
        rig.bus.compact();

        // Whoever tried to read a row would wait for this lock.
        let mut gate = rig.source.connect();
        gate.run("LOCK TABLES shop.item WRITE");
        rig.bus.start(&["east"]);
        rig.bus.wait("east");
        drop(gate);
        assert_eq!(rig.bus.status("east").rows_from("snapshot"), ROWS);
        rig.ends_equal();
    });
}

/// Leaves `east` behind the log store's limit and the source's binlog, and checks that the latest rows revive it.
fn is_revived_after(key: &str, limit: &str, age: Duration) {
    let (mut rig, items) = with_small_buffer(Flavor::any());
    rig.bus.set("snapshot", key, limit);
    rig.start();
    rig.bus.stop(&["east"]);
    rig.source.run("DELETE FROM shop.item WHERE id > 990; INSERT INTO shop.item VALUES (2000, 0, 'new')");
    let changes = items.flood(&rig.source, 16);
    rig.bus.compact();
    std::thread::sleep(age);
    items.update(&rig.source, 1);
    rig.bus.compact();
    rig.source.purge_binlog();

    rig.bus.start(&["east"]);
    rig.ends_equal();
    let status = rig.bus.status("east");
    assert!(status.rows_from("log") + status.rows_from("relay") < changes, "the log was kept: {status:?}");
    returns_to_the_relay(&rig, &items);
}

#[test]
fn a_replicator_behind_log_max_size_is_revived_from_the_latest_rows() {
    is_revived_after("log_max_size", "4MiB", Duration::ZERO);
}

#[test]
fn a_replicator_behind_log_retention_is_revived_from_the_latest_rows() {
    is_revived_after("log_retention", "1s", Duration::from_secs(2));
}

#[test]
fn after_a_purged_binlog_the_snapshot_copies_again_and_targets_follow() {
    each_flavor(|flavor| {
        let (mut rig, items) = Rig::streaming(flavor, 1000);
        rig.bus.stop(Rig::PARTS);
        items.update(&rig.source, 100);
        rig.source.run("DELETE FROM shop.item WHERE id > 900; CREATE TABLE shop.unseen (id INT PRIMARY KEY)");
        rig.source.purge_binlog();

        rig.bus.start(Rig::PARTS);
        rig.ends_equal();
        returns_to_the_relay(&rig, &items);
    });
}

#[test]
fn a_quiet_table_does_not_fall_behind_the_binlog() {
    let (mut rig, items) = Rig::streaming(Flavor::any(), 30_000);
    rig.source.run("CREATE DATABASE busy");
    Items::create(&rig.source, "busy.item", 10);
    rig.source.purge_binlog();
    rig.bus.compact();
    rig.bus.wait("east");
    rig.bus.stop(Rig::PARTS);

    let sent = rig.source.counter("Bytes_sent");
    rig.start();
    items.update(&rig.source, 1);
    rig.bus.compact();
    assert!(rig.source.counter("Bytes_sent") - sent < 30_000 * Items::ROW_BYTES / 2, "the table was copied again");
    rig.ends_equal();
}
