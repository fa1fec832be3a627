//! Taking over a target that has data, and mending one without reloading it.

use rowbus_lab::{Background, Flavor, Items, Rig, Server, each_flavor, seeded, until};

/// Rows written on a server so far, the replicator's own state and a few internal ones included.
fn writes(server: &Server) -> u64 {
    ["Handler_write", "Handler_update", "Handler_delete"].iter().map(|name| server.counter(name)).sum()
}

/// Gives source and target the same 20,000 rows, as restoring a backup would.
fn restored(flavor: Flavor) -> Rig {
    let rig = Rig::new(flavor);
    rig.target.run("CREATE DATABASE shop CHARACTER SET utf8mb4 COLLATE utf8mb4_general_ci");
    for server in [&rig.source, &rig.target] {
        Items::create(server, "shop.item", 20_000);
        server.run("UPDATE shop.item SET note = 'same'; CREATE TABLE shop.visit (page INT)");
        server.run("INSERT INTO shop.visit VALUES (1), (1)");
    }
    rig
}

const DAMAGE: &str = "UPDATE shop.item SET n = -1 WHERE id % 1000 = 1; DELETE FROM shop.item WHERE id % 1000 = 2; \
                      INSERT INTO shop.item VALUES (-1, 0, NULL)";

#[test]
fn existing_reconcile_adopts_a_target_and_writes_only_what_differs() {
    each_flavor(|flavor| {
        let mut rig = restored(flavor);
        rig.target.run(&format!("{DAMAGE}; INSERT INTO shop.visit VALUES (1), (2)"));
        let before = writes(&rig.target);
        rig.bus.set("east", "existing", "reconcile");
        rig.start();
        assert!(writes(&rig.target) - before < 10_000, "the table was reloaded");
        rig.source.run("UPDATE shop.item SET n = 0 WHERE id < 5");
        rig.ends_equal();
    });
}

#[test]
fn start_at_a_position_applies_exactly_what_came_after_the_backup() {
    each_flavor(|flavor| {
        let mut rig = restored(flavor);
        rig.bus.set("east", "start", rig.source.position());
        rig.source.run("INSERT INTO shop.visit VALUES (1); DELETE FROM shop.item WHERE id < 10");
        rig.start();
        rig.ends_equal();
        assert_eq!(rig.bus.status("east").rows_from("snapshot"), 0);

        // State on the target outranks the key.
        rig.bus.restart(&["east"]);
        rig.ends_equal();
    });
}

#[test]
fn start_now_copies_nothing() {
    let mut rig = restored(Flavor::any());
    rig.source.run("INSERT INTO shop.visit VALUES (2)");
    rig.bus.set("east", "start", "now");
    rig.start();
    rig.source.run("INSERT INTO shop.visit VALUES (3)");
    rig.bus.wait("east");
    assert_eq!(rig.target.connect().list("SELECT page FROM shop.visit ORDER BY page"), ["1", "1", "3"]);
}

#[test]
fn resync_mends_a_live_table_without_emptying_it() {
    each_flavor(|flavor| {
        let (rig, items) = Rig::streaming(flavor, 20_000);
        rig.target.run(DAMAGE);
        let before = writes(&rig.target);
        let mut client = rig.target.connect();
        let reader = Background::repeat(move || {
            assert_eq!(client.value::<u64>("SELECT COUNT(*) FROM shop.item WHERE id IN (3, 9999, 20000)"), 3);
        });
        rig.bus.run(&["resync", "east"]).succeeds();
        rig.ends_equal();
        reader.stop();
        assert!(writes(&rig.target) - before < 10_000, "the table was reloaded");
        items.update(&rig.source, 10);
        rig.ends_equal();
    });
}

#[test]
fn resync_snapshot_picks_up_what_the_binlog_never_showed() {
    let (mut rig, _) = Rig::streaming(Flavor::any(), 100);
    rig.source.run("SET sql_log_bin = 0; UPDATE shop.item SET n = 0 WHERE id < 10");
    rig.bus.run(&["verify", "east", "--against", "snapshot"]).succeeds();
    rig.bus.run(&["verify", "east", "--against", "source"]).exits(1, &[]);
    rig.bus.run(&["resync", "snapshot"]).succeeds();
    rig.cold_start_ends_equal();
    rig.bus.run(&["resync", "east"]).succeeds();
    rig.ends_equal();
}

/// Kills the replicator while `words` is stuck behind a locked row, near the end of a table that differs everywhere.
fn killed_halfway(words: &[&str]) {
    const ROWS: u64 = 60_000;
    let (mut rig, items) = Rig::streaming(Flavor::any(), ROWS);
    rig.target.run("UPDATE shop.item SET n = -1");
    let mut gate = rig.target.connect();
    gate.run(&format!("BEGIN; SELECT n FROM shop.item WHERE id = {} FOR UPDATE", ROWS - 10));
    let command = rig.bus.spawn("command", words);
    until("the mending waits for the row", || rig.target.counter("Innodb_row_lock_current_waits") > 0);
    assert_eq!(rig.bus.status("east").state(), "reconciling");
    drop(command);
    rig.bus.crash("east");

    let half_mended = || (1..ROWS).contains(&rig.target.count("shop.item WHERE n = -1"));
    until("the replicator has settled on what to do", || {
        let status = rig.bus.status("east");
        assert!(status.state() != "streaming" || !half_mended(), "streaming on a half-mended table");
        matches!(status.state(), "reconciling" | "streaming" | "halted")
    });
    drop(gate);
    rig.bus.crash_at_random(&["east"], 2, &mut seeded());
    rig.bus.run(words).succeeds();
    items.update(&rig.source, 10);
    rig.ends_equal();
}

#[test]
fn a_repair_killed_halfway_is_safe_to_run_again() {
    killed_halfway(&["verify", "east", "--repair"]);
}

#[test]
fn a_resync_killed_halfway_is_safe_to_run_again() {
    killed_halfway(&["resync", "east"]);
}
