//! Small random histories: a schema, its first rows, then transactions and DDL. One seed gives one history.
//!
//! Keys come from a handful of values, so that statements keep meeting the same rows. The generator tracks
//! definitions but not rows: a statement that breaks a unique or foreign key fails, which is part of the history.

mod changes;
mod ddl;
mod table;
mod values;

use std::fmt;

use fastrand::Rng;

use crate::Client;
use table::Table;

/// A duplicate key, a missing parent or a remaining child; and a duplicate key that a cascade would make.
const BROKEN_KEY: &[u16] = &[1062, 1451, 1452, 1761, 1762];
/// Lax, so that values at and beyond the edges of their types are stored.
const SESSION: &str = "SET sql_mode = 'ALLOW_INVALID_DATES,NO_AUTO_VALUE_ON_ZERO'";

pub struct History {
    pub seed: u64,
    pub database: String,
    before: Vec<String>,
    live: Vec<String>,
}

impl History {
    /// Matches the tables of every history.
    pub const TABLES: &str = "history_*.*";

    pub fn generate(seed: u64) -> Self {
        let mut writer = Writer { random: Rng::with_seed(seed), tables: Vec::new(), names: 0, sql: Vec::new() };
        for _ in 0..writer.random.usize(1..=2) {
            writer.create_table();
        }
        let before = std::mem::take(&mut writer.sql);
        for _ in 0..writer.random.usize(4..12) {
            if writer.one_in(6) { writer.ddl() } else { writer.transaction() }
        }
        Self { seed, database: format!("history_{seed}_"), before, live: writer.sql }
    }

    pub fn play_before(&self, client: &mut Client) {
        client.run(&format!("CREATE DATABASE {}", self.database));
        self.play(client, &self.before);
    }

    pub fn play_live(&self, client: &mut Client) {
        self.play(client, &self.live);
    }

    fn play(&self, client: &mut Client, statements: &[String]) {
        client.run(&format!("USE {}; {SESSION}", self.database));
        let played = crate::passes(|| statements.iter().for_each(|sql| client.run_tolerating(sql, BROKEN_KEY)));
        assert!(played, "the source refused a statement of this history:\n{self}");
    }
}

/// In the format of a case.
impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "-- about: the history of seed {}", self.seed)?;
        for (section, statements) in [("before", &self.before), ("live", &self.live)] {
            writeln!(f, "-- @{section}\n{SESSION};")?;
            statements.iter().try_for_each(|sql| writeln!(f, "{sql};"))?;
        }
        Ok(())
    }
}

/// Writes statements, and keeps the definitions that they lead to.
struct Writer {
    random: Rng,
    tables: Vec<Table>,
    names: u32,
    sql: Vec<String>,
}

impl Writer {
    fn emit(&mut self, sql: impl Into<String>) {
        self.sql.push(sql.into());
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.random.u32(..odds) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn new_name(&mut self, stem: &str) -> String {
        self.names += 1;
        let odd = if self.one_in(8) { self.pick(&[" x", "é", "``", ".", "?"]) } else { "" };
        format!("`{stem}{odd}{}`", self.names)
    }
}
