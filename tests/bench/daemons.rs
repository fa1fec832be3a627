//! A Relay, a Snapshot and one replicator, each in a process of its own.

use std::fs;
use std::path::PathBuf;

use rowbus_lab::{Bus, Server, rowbus};

use crate::report::seconds;
use crate::servers::DATABASE;
use crate::tools::{self, PATIENCE};

pub const REPLICATOR: &str = "replicator";
pub const UPSTREAM: [&str; 2] = ["relay", "snapshot"];
pub const ALL: [&str; 3] = ["relay", "snapshot", REPLICATOR];
pub const PEAK_COLUMN: &str = "peak MiB: Relay, Snapshot, replicator";

pub struct Daemons {
    pub bus: Bus,
    /// In the order of `ALL`.
    peak_kib: [u64; 3],
}

impl Daemons {
    pub fn new(source: &Server) -> Self {
        let mut bus = Bus::new(&source.url(), &[&format!("{DATABASE}.*")]);
        bus.set("snapshot", "dir", "snapshot");
        Self { bus, peak_kib: [0; 3] }
    }

    pub fn with_target(source: &Server, target_port: u16) -> Self {
        let mut daemons = Self::new(source);
        daemons.bus.add_replicator(REPLICATOR, &format!("mysql://root@127.0.0.1:{target_port}"));
        daemons
    }

    pub fn snapshot_folder(&self) -> PathBuf {
        self.bus.folder.join("snapshot")
    }

    #[track_caller]
    pub fn command(&self, words: &[&str], expected_code: i32) -> String {
        tools::run(rowbus(&self.bus.folder).args(words), expected_code)
    }

    /// Starts the Relay and the Snapshot, and returns the seconds until the Snapshot holds the source's rows.
    pub fn first_copy(&mut self) -> f64 {
        seconds(|| {
            self.bus.start(&UPSTREAM);
            self.command(&["compact"], 0);
        })
    }

    /// Starts `parts`, and returns the seconds until the target holds all that the source does.
    pub fn catch_up(&mut self, parts: &[&str]) -> f64 {
        seconds(|| {
            self.bus.start(parts);
            self.command(&["wait", REPLICATOR, "--timeout", &format!("{}s", PATIENCE.as_secs())], 0);
        })
    }

    pub fn stop(&mut self, parts: &[&str]) {
        self.note_peaks();
        parts.iter().rev().for_each(|part| self.bus.stop(&[part]));
    }

    /// The most resident memory that each daemon has had, among the processes alive since the last call.
    pub fn take_peaks(&mut self) -> String {
        self.note_peaks();
        let seen = std::mem::take(&mut self.peak_kib).into_iter().filter(|&kib| kib > 0);
        seen.map(|kib| (kib >> 10).to_string()).collect::<Vec<_>>().join(", ")
    }

    /// The daemons are the processes that work in the bus's folder.
    fn note_peaks(&mut self) {
        let folder = self.bus.folder.canonicalize().expect("the bus's folder");
        let processes = fs::read_dir("/proc").expect("read /proc").flatten().map(|entry| entry.path());
        for process in processes.filter(|process| fs::read_link(process.join("cwd")).is_ok_and(|cwd| cwd == folder)) {
            let read = |name| fs::read_to_string(process.join(name)).unwrap_or_default();
            let (words, status) = (read("cmdline"), read("status"));
            let part = ALL.iter().position(|&part| words.split('\0').nth(1) == Some(part));
            let kib =
                status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
            if let (Some(part), Some(kib)) = (part, kib) {
                self.peak_kib[part] = self.peak_kib[part].max(kib);
            }
        }
    }
}
