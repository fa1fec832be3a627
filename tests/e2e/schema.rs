//! Cascades that the binlog does not show, and online schema changes.

use std::process::Command;

use rowbus_lab::{Flavor, Items, Outcome, Rig, Server, each_flavor};

const CHILDREN: u64 = 30_000;

/// `shop.item` hangs on `parent`, 100 rows to each of its ids.
fn with_parent(flavor: Flavor, parent: &str) -> Rig {
    let (rig, _) = Rig::with_items(flavor, CHILDREN);
    rig.source.run(&format!(
        "CREATE DATABASE unfollowed; UPDATE shop.item SET n = id DIV 100; CREATE TABLE {parent} (id INT PRIMARY KEY); \
         INSERT INTO {parent} SELECT DISTINCT n FROM shop.item; \
         ALTER TABLE shop.item ADD FOREIGN KEY (n) REFERENCES {parent} (id) ON DELETE CASCADE ON UPDATE CASCADE"
    ));
    rig
}

#[test]
fn steady_cascades_on_integer_keys_cause_no_copy() {
    each_flavor(|flavor| {
        let mut rig = with_parent(flavor, "shop.shelf");
        rig.source.run(
            "CREATE TABLE shop.tag (id INT PRIMARY KEY, item INT, \
             FOREIGN KEY (item) REFERENCES shop.item (id) ON DELETE SET NULL); \
             INSERT INTO shop.tag SELECT id, id FROM shop.item WHERE id % 50 = 0",
        );
        rig.start();
        rig.bus.compact();
        let sent = rig.source.counter("Bytes_sent");
        for id in 1..=5 {
            rig.source.run(&format!(
                "DELETE FROM shop.shelf WHERE id = {id}; UPDATE shop.shelf SET id = -id WHERE id = {id} + 100"
            ));
            rig.bus.compact();
            rig.bus.wait("east");
        }
        let sent = rig.source.counter("Bytes_sent") - sent;
        assert!(sent < CHILDREN * Items::ROW_BYTES / 2, "the source sent {sent} bytes: a table was copied again");
        rig.ends_equal();
        rig.cold_start_ends_equal();
    });
}

#[test]
fn a_cascade_from_a_parent_that_is_not_followed_reaches_every_target() {
    each_flavor(|flavor| {
        let mut rig = with_parent(flavor, "unfollowed.shelf");
        rig.start();
        rig.source.run("DELETE FROM unfollowed.shelf WHERE id = 1; UPDATE unfollowed.shelf SET id = -2 WHERE id = 2");
        rig.ends_equal();
        rig.cold_start_ends_equal();
    });
}

#[test]
fn a_target_without_the_parent_still_gets_its_cascades() {
    let mut rig = with_parent(Flavor::any(), "shop.shelf");
    rig.bus.set("east", "tables", vec!["shop.item"]);
    rig.start();
    rig.source.run("DELETE FROM shop.shelf WHERE id = 1");
    rig.bus.wait("east");
    assert_eq!(rig.target.count("shop.item"), CHILDREN - 100);
}

#[test]
fn pt_online_schema_change_under_writes_ends_equal() {
    each_flavor(|flavor| {
        // The tool's shadow table is followed the first time, and the second time it is not.
        for tables in ["shop.*", "shop.item"] {
            let (mut rig, items) = Rig::with_items(flavor, 5000);
            rig.bus.set("relay", "tables", vec![tables]);
            rig.start();
            let writer = items.keep_writing(&rig.source, 1);
            let change = ["--alter", "ADD price INT NOT NULL DEFAULT 3 AFTER id, MODIFY n BIGINT NOT NULL"];
            // The tool must talk to this server alone: it would otherwise look for replicas and for updates.
            let alone = ["--no-version-check", "--recursion-method=none"];
            let table = format!("h=127.0.0.1,P={},u=root,D=shop,t=item", rig.source.port);
            let mut tool = Command::new("pt-online-schema-change");
            Outcome::of(tool.args(change).args(alone).args(["--execute", "--chunk-size=500", &table])).succeeds();
            writer.advance(20);
            writer.stop();
            rig.ends_equal();
            assert!(rig.target.count("shop.item WHERE price = 3") > 4000);
            rig.cold_start_ends_equal();
        }
    });
}

#[test]
fn labels_that_catalogues_show_as_question_marks_arrive_whole() {
    each_flavor(|flavor| {
        let mut rig = Rig::new(flavor);
        rig.source.run(
            "CREATE TABLE shop.mood (id INT PRIMARY KEY, e ENUM('?', '🌲', 'it''s 🌊'), s SET('a', 'b', 'x🌲')) CHARSET utf8mb4; \
             INSERT shop.mood VALUES (1, 1, 1), (2, 2, 6)",
        );
        let texts = |server: &Server| server.connect().list("SELECT HEX(CONCAT(e, s)) FROM shop.mood ORDER BY id");
        rig.start();
        assert_eq!(texts(&rig.target), texts(&rig.source));

        // MySQL could not be asked for this label while no row had it.
        rig.source.run("INSERT shop.mood VALUES (3, 3, 0)");
        rig.bus.wait("east");
        assert_eq!(texts(&rig.target), texts(&rig.source));
        rig.bus.run(&["verify", "east", "--against", "snapshot"]).succeeds();
    });
}
