//! The servers' settings, and what is done to any of them between runs.

use rowbus_lab::{Flavor, Server};

pub const DATABASE: &str = "sbtest";
pub const ROOMY_POOL: &str = "2G";

/// Takes back what the lab does to make its servers light.
const DURABLE: &[&str] = &[
    "--sync-binlog=1",
    "--innodb-flush-log-at-trx-commit=1",
    "--innodb-doublewrite=ON",
    "--innodb-use-native-aio=1",
    "--log-slave-updates",
    "--relay-log=relay",
];
const TUNED_MYSQL: &[&str] = &[
    "--performance-schema=ON",
    "--innodb-log-spin-cpu-abs-lwm=80",
    "--innodb-log-writer-threads=OFF",
    "--local-infile=ON",
];
const TUNED_MARIADB: &[&str] = &["--slave-parallel-mode=optimistic", "--slave-parallel-max-queued=4M"];

fn start(flavor: Flavor, pool: &str, options: &[&str]) -> Server {
    let pool = format!("--innodb-buffer-pool-size={pool}");
    let redo = if flavor.is_mysql() { "--innodb-redo-log-capacity=2G" } else { "--innodb-log-file-size=2G" };
    Server::with_options(flavor, &[&[pool.as_str(), redo, "--max-connections=1000"], options].concat())
}

/// Not durable, since its writes are never timed.
pub fn source(flavor: Flavor) -> Server {
    // Later versions always tell their replicas which transactions are independent.
    let writeset = (flavor == Flavor::Mysql80).then_some("--binlog-transaction-dependency-tracking=WRITESET");
    start(flavor, ROOMY_POOL, writeset.as_slice())
}

/// The same for rowbus and for its peers.
pub fn target(flavor: Flavor, pool: &str) -> Server {
    start(flavor, pool, &[DURABLE, if flavor.is_mysql() { TUNED_MYSQL } else { TUNED_MARIADB }].concat())
}

/// Removes the data, and any replicator's state.
pub fn clear(server: &Server) {
    server.run(&format!("DROP DATABASE IF EXISTS {DATABASE}; DROP DATABASE IF EXISTS _rowbus"));
}

/// Writes out dirty pages, so that one contender's flushing is not charged to the next.
pub fn settle(server: &Server) {
    let mut client = server.connect();
    let tables = client.list(&format!("USE {DATABASE}; SHOW TABLES"));
    client.run(&format!("FLUSH TABLES {} FOR EXPORT; UNLOCK TABLES", tables.join(", ")));
}

/// The binlog's last file and its length.
pub fn end_of_binlog(server: &Server) -> (String, u64) {
    let file = server.connect().rows("SHOW BINARY LOGS").pop().expect("a binlog file");
    (file[0].clone(), file[1].parse().expect("a length"))
}

/// Begins a binlog file, and returns its name.
pub fn rotate_binlog(server: &Server) -> String {
    server.run("FLUSH BINARY LOGS");
    end_of_binlog(server).0
}

/// Each table's name, number of rows and sum of row checksums. `CHECKSUM TABLE` is not dependable for JSON.
pub struct Digest(Vec<Vec<String>>);

impl Digest {
    pub fn of(server: &Server) -> Self {
        let mut client = server.connect();
        let tables = client.rows(&format!(
            "SELECT table_name, GROUP_CONCAT(column_name ORDER BY ordinal_position) FROM information_schema.columns \
             WHERE table_schema = '{DATABASE}' GROUP BY table_name ORDER BY table_name"
        ));
        let sum = |table: &Vec<String>| {
            let (name, columns) = (&table[0], &table[1]);
            client.rows(&format!(
                "SELECT '{name}', COUNT(*), SUM(CRC32(CONCAT_WS('|', {columns}))) FROM {DATABASE}.{name}"
            ))
        };
        Self(tables.iter().flat_map(sum).collect())
    }

    /// Checks a target, and leaves it quiet.
    #[track_caller]
    pub fn check(&self, target: &Server) {
        let found = Self::of(target);
        assert_eq!(found.0.len(), self.0.len(), "the target has another number of tables than the source");
        for (found, expected) in found.0.iter().zip(&self.0) {
            assert_eq!(found, expected, "the target differs from the source");
        }
        settle(target);
    }
}
