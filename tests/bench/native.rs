//! The peer: the server's built-in replication.

use std::time::Duration;

use rowbus_lab::Server;

use crate::report::seconds;
use crate::servers::end_of_binlog;
use crate::tools::poll;

/// Many workers share each sync of the logs, which pays even on few cores.
pub const TUNED_WORKERS: u32 = 64;

/// Points a stopped replica at the end of the source's binlog, which it reaches through `port`.
pub fn follow(replica: &Server, source: &Server, port: u16) {
    let (file, offset) = end_of_binlog(source);
    let (verb, word) = if replica.flavor.is_mysql() { ("REPLICATION SOURCE", "SOURCE") } else { ("MASTER", "MASTER") };
    replica.run(&format!(
        "CHANGE {verb} TO {word}_HOST = '127.0.0.1', {word}_PORT = {port}, {word}_USER = 'root', \
         {word}_LOG_FILE = '{file}', {word}_LOG_POS = {offset}"
    ));
}

/// Starts the replica, and returns the seconds until it holds all that the source does.
pub fn catch_up(replica: &Server, source: &Server, workers: u32) -> f64 {
    let (file, offset) = end_of_binlog(source);
    let (setting, wait) = match workers {
        _ if replica.flavor.is_mysql() => (format!("replica_parallel_workers = {workers}"), "SOURCE_POS_WAIT"),
        // MariaDB's quickest single worker is the SQL thread itself.
        1 => ("slave_parallel_threads = 0".to_owned(), "MASTER_POS_WAIT"),
        _ => (format!("slave_parallel_threads = {workers}"), "MASTER_POS_WAIT"),
    };
    let mut client = replica.connect();
    client.run(&format!("SET GLOBAL {setting}"));
    seconds(|| {
        client.run("START REPLICA");
        poll("built-in replication has caught up", Duration::ZERO, || {
            let events: String = client.value(&format!("SELECT {wait}('{file}', {offset}, 30)"));
            assert!(events != "NULL", "built-in replication stopped: {:?}", client.rows("SHOW REPLICA STATUS"));
            events != "-1"
        });
    })
}

pub fn stop(replica: &Server) {
    replica.run("STOP REPLICA");
}
