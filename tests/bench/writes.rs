//! Backlogs: transactions from eight writers at once.

use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use fastrand::Rng;
use rowbus_lab::Server;

use crate::data::{Data, PICTURE, digit_groups};
use crate::servers::{DATABASE, settle};
use crate::tools;

const WRITERS: u64 = 8;
const DEADLOCK: u16 = 1213;

#[derive(Clone, Copy)]
pub enum Writes {
    Sysbench {
        test: &'static str,
        spread: &'static str,
    },
    /// The statements of one transaction.
    Script(fn(&mut Writer) -> Vec<String>),
}

pub const WRITE_ONLY: Writes = sysbench("oltp_write_only");

pub const fn sysbench(test: &'static str) -> Writes {
    Writes::Sysbench { test, spread: "uniform" }
}

impl Writes {
    pub fn commit(self, source: &Server, data: Data, transactions: u64) {
        match self {
            Self::Sysbench { test, spread } => {
                let options = format!(
                    "{test} --mysql-host=127.0.0.1 --mysql-port={} --mysql-user=root --mysql-db={DATABASE} --tables={} \
                     --table-size={} --rand-type={spread} --threads={WRITERS} --events={transactions} --time=0 run",
                    source.port, data.tables, data.rows
                );
                tools::run(Command::new("sysbench").args(options.split(' ')), 0);
            }
            Self::Script(script) => thread::scope(|scope| {
                for first in 0..WRITERS {
                    scope.spawn(move || {
                        write(source, data, script, (first..transactions).step_by(WRITERS as usize).count())
                    });
                }
            }),
        }
        settle(source);
    }
}

fn write(source: &Server, data: Data, script: fn(&mut Writer) -> Vec<String>, transactions: usize) {
    let mut client = source.connect();
    // Without gap locks, deadlocks are too rare to shorten the backlog.
    client.run(&format!("USE {DATABASE}; SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED"));
    let mut writer = Writer { data, random: Rng::with_seed(rowbus_lab::seed() + unused()) };
    for _ in 0..transactions {
        client.run_tolerating(&format!("BEGIN; {}; COMMIT", script(&mut writer).join("; ")), &[DEADLOCK]);
    }
}

fn unused() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1_000_000_000);
    NEXT.fetch_add(1, Relaxed)
}

pub struct Writer {
    data: Data,
    random: Rng,
}

impl Writer {
    fn table(&mut self) -> u64 {
        self.random.u64(1..=self.data.tables)
    }

    fn number(&mut self) -> String {
        self.random.u64(1..=self.data.rows).to_string()
    }

    fn update(&mut self, assignments: &str) -> String {
        let (table, number) = (self.table(), self.number());
        format!("UPDATE sbtest{table} SET {assignments} WHERE id = {}", self.data.key(table, &number))
    }

    fn delete(&self, table: u64, number: &str) -> String {
        format!("DELETE FROM sbtest{table} WHERE id = {}", self.data.key(table, number))
    }

    fn insert(&self, table: u64, number: &str) -> String {
        format!("INSERT IGNORE INTO sbtest{table} VALUES ({})", self.data.values(table, number))
    }

    /// Adds rows at the end of a sysbench table.
    fn append(&mut self, rows: usize) -> String {
        let table = self.table();
        let row = format!("({})", self.data.values(table, "NULL"));
        format!("INSERT INTO sbtest{table} VALUES {}", vec![row; rows].join(", "))
    }

    /// Two updates, then a row deleted and inserted again, as in `oltp_write_only`.
    fn mix(&mut self, first: &str, second: &str) -> Vec<String> {
        let (table, number) = (self.table(), self.number());
        vec![self.update(first), self.update(second), self.delete(table, &number), self.insert(table, &number)]
    }
}

pub fn mixed(writer: &mut Writer) -> Vec<String> {
    writer.mix("k = k + 1", &format!("c = {}", digit_groups(10)))
}

pub fn inserts(writer: &mut Writer) -> Vec<String> {
    vec![writer.append(5)]
}

pub fn deletes(writer: &mut Writer) -> Vec<String> {
    let numbers = [(); 4].map(|()| writer.number()).join(", ");
    vec![format!("DELETE FROM sbtest{} WHERE id IN ({numbers})", writer.table()), writer.append(1)]
}

pub fn documents(writer: &mut Writer) -> Vec<String> {
    writer.mix(&format!("document = JSON_SET(document, '$.visits', {})", unused()), &format!("picture = {PICTURE}"))
}

pub fn unique_values(writer: &mut Writer) -> Vec<String> {
    writer.mix("k = k + 1", &format!("email = '{0}@example.com', code = {0}", unused()))
}

/// Deletes a root, which cascades through every table, and inserts its line again.
pub fn families(writer: &mut Writer) -> Vec<String> {
    let number = writer.number();
    let mut statements = vec![writer.update("k = k + 1"), writer.delete(1, &number)];
    statements.extend((1..=writer.data.tables).map(|table| writer.insert(table, &number)));
    statements
}
