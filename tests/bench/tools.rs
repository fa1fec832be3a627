//! Runs other programs, with a finer clock and a longer patience than a test needs.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use rowbus_lab::{Flavor, Outcome, Process, Server, scratch_folder};

use crate::servers::DATABASE;

pub const PATIENCE: Duration = Duration::from_secs(600);

#[track_caller]
pub fn poll(what: &str, pause: Duration, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "waited {PATIENCE:?} in vain until {what}");
        std::thread::sleep(pause);
    }
}

/// Returns all that the command printed.
#[track_caller]
pub fn run(command: &mut Command, expected_code: i32) -> String {
    let log = scratch_folder().join("output");
    let mut process = Process::start(command, &log);
    poll(&format!("{command:?} ends"), Duration::from_millis(4), || process.ended().is_some());
    let output = String::from_utf8_lossy(&fs::read(log).expect("read the output")).into_owned();
    assert_eq!(process.ended().and_then(|status| status.code()), Some(expected_code), "{command:?}\n{output:.4000}");
    output
}

#[track_caller]
pub fn shell(script: &str) -> String {
    run(Command::new("bash").args(["-o", "pipefail", "-c", script]), 0)
}

pub fn quoted(path: &Path) -> String {
    format!("'{}'", path.display().to_string().replace('\'', r"'\''"))
}

/// Shell words that start `mysql`, `mysqldump` or `mysqlbinlog` of the server's own build.
pub fn client(flavor: Flavor, name: &str, port: u16) -> String {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("ops/servers");
    let server = Outcome::of(Command::new(script).args(["find", flavor.name()])).succeeds().stdout;
    let name = match name {
        _ if flavor.is_mysql() => name.to_owned(),
        "mysql" => "mariadb".to_owned(),
        _ => name.replace("mysql", "mariadb-"),
    };
    let beside = Path::new(server.trim()).with_file_name(&name);
    format!("{} --no-defaults -h127.0.0.1 -P{port} -uroot", if beside.exists() { quoted(&beside) } else { name })
}

pub fn dump(server: &Server) -> String {
    let gtids = if server.flavor.is_mysql() { "--set-gtid-purged=OFF" } else { "" };
    format!("{} --single-transaction {gtids} --databases {DATABASE}", client(server.flavor, "mysqldump", server.port))
}

/// `mysqldump | mysql`
pub fn dump_into(source: &Server, target_port: u16) -> String {
    format!("{} | {}", dump(source), client(source.flavor, "mysql", target_port))
}

/// Returns the seconds that a script took.
#[track_caller]
pub fn time(script: &str) -> f64 {
    crate::report::seconds(|| drop(shell(script)))
}
