//! The other tests are only as good as the comparison that judges them.

use rowbus_lab::{Contents, Depth, Server, each_flavor};

const TABLE: &str = "
    DROP TABLE IF EXISTS shop.t;
    CREATE TABLE shop.t (f FLOAT, word VARCHAR(5), size ENUM('', 'big'), at TIME(6), body TEXT, KEY by_word (word));
    INSERT INTO shop.t VALUES (1.0000001, 'a', '', '-00:00:00.000001', REPEAT('x', 300)), (NULL, '', NULL, NULL, '')";

#[test]
fn the_comparison_sees_the_smallest_differences() {
    let damages = [
        "UPDATE shop.t SET f = 1.0000002 WHERE word = 'a'",
        "UPDATE shop.t SET word = 'A' WHERE word = 'a'",
        "UPDATE shop.t SET word = 'a ' WHERE word = 'a'",
        "UPDATE shop.t SET word = NULL WHERE word = ''",
        "UPDATE IGNORE shop.t SET size = 0 WHERE word = 'a'",
        "UPDATE shop.t SET at = '00:00:00.000001' WHERE word = 'a'",
        "UPDATE shop.t SET body = CONCAT(REPEAT('x', 299), 'y') WHERE word = 'a'",
        "INSERT INTO shop.t SELECT * FROM shop.t LIMIT 1",
        "ALTER TABLE shop.t DROP KEY by_word",
        "ALTER TABLE shop.t ALTER word SET DEFAULT 'b'",
        "ALTER TABLE shop.t MODIFY word VARCHAR(5) COLLATE utf8mb4_bin",
        "DROP TABLE shop.t",
    ];
    each_flavor(|flavor| {
        let server = Server::new(flavor);
        let after = |sql: &str| {
            server.run(&format!("CREATE DATABASE IF NOT EXISTS shop; {TABLE}; {sql}"));
            Contents::read(&server, &["shop"], Depth::Whole)
        };
        let sound = after("DO 0");
        sound.assert_same(&after("DO 0"), "an equal table");
        for damage in damages {
            assert_eq!(sound.differences(&after(damage)).len(), 1, "unseen: {damage}");
        }
    });
}
