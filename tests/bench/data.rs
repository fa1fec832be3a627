//! Data sets, which the source makes up by itself with `INSERT .. SELECT`.

use std::thread;

use rowbus_lab::Server;

use crate::Options;
use crate::servers::{DATABASE, clear, settle};

const CHUNK_ROWS: u64 = 10_000;
const BUILDERS: u64 = 2;

/// Tables named `sbtest1` and on.
#[derive(Clone, Copy, PartialEq)]
pub struct Data {
    pub layout: Layout,
    pub tables: u64,
    /// In each table.
    pub rows: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// As `sysbench prepare` makes it.
    Sysbench,
    Wide,
    /// Odd tables have a name as their key, and even ones a UUID.
    TextKeys,
    UniqueKeys,
    /// Each table is the child of the one before it.
    Cascades,
    Keyless,
}

pub const STANDARD: Data = Data { layout: Layout::Sysbench, tables: 4, rows: 250_000 };

impl Data {
    /// Many small tables become fewer; others become smaller.
    pub fn scaled(self, options: &Options) -> Self {
        if self.tables > self.rows {
            Self { tables: options.scaled(self.tables), ..self }
        } else {
            Self { rows: options.scaled(self.rows), ..self }
        }
    }

    pub fn total_rows(self) -> u64 {
        self.tables * self.rows
    }

    /// Replaces what the source holds. The rows bypass its binlog, since every contender starts from a copy.
    pub fn build(self, source: &Server) {
        clear(source);
        let digits = (0..10).map(|digit| format!("SELECT {digit} AS d")).collect::<Vec<_>>().join(" UNION ");
        source.run(&format!(
            "CREATE DATABASE {DATABASE}; SET sql_log_bin = 0; DROP DATABASE IF EXISTS counting; CREATE DATABASE counting; \
             CREATE TABLE counting.numbers (i INT PRIMARY KEY); INSERT INTO counting.numbers \
             WITH digits AS ({digits}) SELECT 1 + a.d + 10 * b.d + 100 * c.d + 1000 * e.d \
             FROM digits a, digits b, digits c, digits e"
        ));
        let connect = || {
            let mut client = source.connect();
            client.run(&format!("USE {DATABASE}; SET sql_log_bin = 0, foreign_key_checks = 0"));
            client
        };
        let mut client = connect();
        (1..=self.tables).for_each(|table| client.run(&self.create(table)));
        thread::scope(|scope| {
            for builder in 0..BUILDERS {
                let mut client = connect();
                let tables = (1..=self.tables).filter(move |table| table % BUILDERS == builder);
                scope.spawn(move || tables.flat_map(|table| self.fill(table)).for_each(|sql| client.run(&sql)));
            }
        });
        settle(source);
    }

    fn create(self, table: u64) -> String {
        let keys = match self.layout {
            Layout::Sysbench if self.indexes_late() => "id INT NOT NULL AUTO_INCREMENT PRIMARY KEY".to_owned(),
            Layout::Sysbench => format!("id INT NOT NULL AUTO_INCREMENT PRIMARY KEY, KEY k_{table} (k)"),
            Layout::Wide => "id INT PRIMARY KEY, document JSON, picture BLOB, story TEXT".to_owned(),
            Layout::TextKeys if table % 2 == 1 => "id VARCHAR(80) PRIMARY KEY, KEY (k)".to_owned(),
            Layout::TextKeys => "id CHAR(36) PRIMARY KEY, KEY (k)".to_owned(),
            Layout::UniqueKeys => "id INT PRIMARY KEY, email VARCHAR(80) UNIQUE, code BIGINT UNIQUE".to_owned(),
            Layout::Cascades if table == 1 => "id INT PRIMARY KEY, parent INT".to_owned(),
            Layout::Cascades => format!(
                "id INT PRIMARY KEY, parent INT, \
                 FOREIGN KEY (parent) REFERENCES sbtest{} (id) ON DELETE CASCADE ON UPDATE CASCADE",
                table - 1
            ),
            Layout::Keyless => "id INT NOT NULL, KEY (id)".to_owned(),
        };
        format!(
            "CREATE TABLE sbtest{table} ({keys}, k INT NOT NULL DEFAULT 0, \
             c CHAR(120) NOT NULL DEFAULT '', pad CHAR(60) NOT NULL DEFAULT '')"
        )
    }

    /// A further statement for each table pays only where it is large.
    fn indexes_late(self) -> bool {
        self.layout == Layout::Sysbench && self.rows > CHUNK_ROWS
    }

    fn fill(self, table: u64) -> impl Iterator<Item = String> {
        let chunks = (0..self.rows).step_by(CHUNK_ROWS as usize).map(move |done| {
            let (values, left) = (self.values(table, &format!("({done} + i)")), self.rows - done);
            format!("INSERT INTO sbtest{table} SELECT {values} FROM counting.numbers WHERE i <= {left}")
        });
        chunks.chain(self.indexes_late().then(|| format!("CREATE INDEX k_{table} ON sbtest{table} (k)")))
    }

    /// Expressions for the whole of a row, given one for its number.
    pub fn values(self, table: u64, number: &str) -> String {
        let key = self.key(table, number);
        let own = match self.layout {
            Layout::Wide => format!(
                "{key}, JSON_OBJECT('number', {number}, 'visits', 0, 'tags', JSON_ARRAY('new', 'sale', 1.5), \
                 'owner', JSON_OBJECT('name', HEX(RANDOM_BYTES(20)), 'about', HEX(RANDOM_BYTES(400)))), \
                 {PICTURE}, REPEAT(HEX(RANDOM_BYTES(100)), 10)"
            ),
            Layout::UniqueKeys => format!("{key}, CONCAT(LEFT(SHA2({number}, 224), 24), '@example.com'), {number}"),
            Layout::Cascades => format!("{key}, {number}"),
            Layout::Sysbench | Layout::TextKeys | Layout::Keyless => key,
        };
        format!("{own}, 1 + FLOOR(RAND() * {}), {}, {}", self.rows, digit_groups(10), digit_groups(5))
    }

    pub fn key(self, table: u64, number: &str) -> String {
        let hash = format!("LEFT(SHA2({number}, 224), 32)");
        match self.layout {
            Layout::TextKeys if table % 2 == 1 => format!("CONCAT('customer/', {hash})"),
            Layout::TextKeys => [21, 17, 13, 9].iter().fold(hash, |text, at| format!("INSERT({text}, {at}, 0, '-')")),
            _ => number.to_owned(),
        }
    }
}

pub const PICTURE: &str = "CONCAT(RANDOM_BYTES(1024), RANDOM_BYTES(1024), RANDOM_BYTES(1024), RANDOM_BYTES(1024))";

/// An expression for sysbench's kind of text.
pub fn digit_groups(groups: usize) -> String {
    format!("CONCAT_WS('-'{})", ", CAST(1e10 + RAND() * 9e10 AS UNSIGNED)".repeat(groups))
}
