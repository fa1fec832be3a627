//! Parts, connections and servers that end at bad moments.

use rowbus_lab::{Background, Bank, Flavor, Items, Rig, Server, assert_equal, each_flavor, seeded, until};

#[test]
fn a_first_copy_under_writes_survives_kills() {
    each_flavor(|flavor| {
        let (mut rig, items) = Rig::with_items(flavor, 100_000);
        Bank::create(&rig.source);
        rig.source.run("ALTER TABLE shop.item ADD KEY by_n (n)");
        let writers = (items.keep_writing(&rig.source, 1), Bank::keep_transferring(&rig.source));
        rig.bus.start(Rig::PARTS);
        rig.bus.crash_at_random(Rig::PARTS, 6, &mut seeded());
        rig.bus.wait("east");
        drop(writers);
        rig.ends_equal();
    });
}

#[test]
fn ddl_is_applied_once_across_kills() {
    // Each of these gives another outcome, or fails, when it runs twice. The swaps leave the definitions as they were.
    const ROUND: [&str; 10] = [
        "INSERT INTO a (x, y) VALUES (1, 2)",
        "RENAME TABLE a TO c, b TO a, c TO b",
        "ALTER TABLE a ADD COLUMN extra INT DEFAULT 5",
        "INSERT INTO a (x, y) VALUES (3, 4)",
        "ALTER TABLE a DROP COLUMN extra",
        "ALTER TABLE b CHANGE y x INT FIRST, CHANGE x y INT",
        "CREATE TABLE brief (n INT)",
        "INSERT INTO brief VALUES (1)",
        "TRUNCATE brief",
        "DROP TABLE brief",
    ];
    each_flavor(|flavor| {
        let mut rig = Rig::new(flavor);
        let mut client = rig.source.connect();
        client.run("USE shop; CREATE TABLE a (x INT, y INT); CREATE TABLE b LIKE a; INSERT INTO b VALUES (7, 8)");
        rig.start();
        let mut statements = ROUND.into_iter().cycle();
        let writer = Background::repeat(move || client.run(&format!("{}; DO SLEEP(0.02)", statements.next().unwrap())));
        rig.bus.crash_at_random(&["east", "east", "east", "snapshot", "relay"], 14, &mut seeded());
        writer.stop();
        rig.ends_equal();
        rig.cold_start_ends_equal();
    });
}

#[test]
fn prepared_xa_transactions_outlive_every_part() {
    each_flavor(|flavor| {
        let (mut rig, _) = Rig::streaming(flavor, 3);
        let mut sessions = [("kept", 1), ("undone", 2)].map(|(name, id)| {
            let mut session = rig.source.connect();
            session.run(&format!(
                "XA START '{name}'; UPDATE shop.item SET note = '{name}' WHERE id = {id}; \
                 XA END '{name}'; XA PREPARE '{name}'"
            ));
            session
        });
        rig.source.run("FLUSH BINARY LOGS; UPDATE shop.item SET n = 30 WHERE id = 3");
        rig.ends_equal();

        Rig::PARTS.iter().for_each(|part| rig.bus.crash(part));
        rig.ends_equal();
        sessions[1].run("XA ROLLBACK 'undone'");
        rig.bus.crash("relay");
        sessions[0].run("XA COMMIT 'kept'");
        rig.ends_equal();
        rig.cold_start_ends_equal();
    });
}

#[test]
fn lost_connections_are_made_again() {
    each_flavor(|flavor| {
        let (mut rig, items) = Rig::with_items(flavor, 100);
        rig.source.run("CREATE TABLE shop.visit (page INT)");
        rig.start();
        for server in [&rig.source, &rig.target, &rig.target, &rig.source] {
            items.update(&rig.source, 300);
            rig.source.run("INSERT INTO shop.visit VALUES (1)");
            server.drop_connections();
        }
        rig.ends_equal();
    });
}

#[test]
fn the_bus_outlasts_a_restart_of_either_server() {
    let (mut rig, items) = Rig::streaming(Flavor::any(), 100);
    rig.source.restart();
    items.update(&rig.source, 100);
    rig.target.restart();
    items.update(&rig.source, 100);
    rig.ends_equal();
}

#[test]
fn a_second_copy_of_a_replicator_doubles_nothing() {
    let mut rig = Rig::new(Flavor::any());
    Bank::create(&rig.source);
    rig.start();
    let writers = Bank::keep_transferring(&rig.source);

    // The first is frozen, not dead, as behind a broken network. It wakes up after its successor has gone on.
    rig.bus.signal("east", "STOP");
    rig.target.drop_connections();
    let reader = Bank::watch(&rig.target, "transaction");
    rig.bus.listen("east");
    let successor = rig.bus.spawn("successor", &["replicator", "east"]);
    rig.bus.wait("east");
    rig.bus.signal("east", "CONT");
    writers[0].advance(200);
    drop((writers, successor));
    rig.bus.crash("east");
    rig.ends_equal();
    reader.stop();
}

#[test]
fn a_source_that_was_replaced_halts_the_target_instead_of_rewinding_it() {
    let flavor = Flavor::any();
    let (mut rig, items) = Rig::streaming(flavor, 10);
    items.update(&rig.source, 50);
    rig.ends_equal();
    rig.bus.stop(&["relay"]);

    let stranger = Server::new(flavor);
    stranger.run("CREATE DATABASE shop");
    Items::create(&stranger, "shop.item", 3);
    rig.bus.set("relay", "source", stranger.url()).start(&["relay"]);
    until("a part halts", || Rig::PARTS.iter().any(|part| rig.bus.status(part).state() == "halted"));
    assert_equal(&rig.source, &rig.target, "shop");
    rig.bus.stop(Rig::PARTS);
}
