//! The catch-up races. Neighbours with the same data share one load of it, so those that wear it down come last.
//!
//! Apart from the headline races, a backlog is sized to take built-in replication some seconds on two cores.

use std::time::Duration;

use rowbus_lab::Flavor;

use crate::data::{Data, Layout, STANDARD};
use crate::native::TUNED_WORKERS;
use crate::servers::ROOMY_POOL;
use crate::writes::Writes::{self, Script};
use crate::writes::{self, WRITE_ONLY, sysbench};

pub const CATCH_UP: &str = "catch-up";
pub const WIDER: &str = "shapes";

pub struct Shape {
    pub name: &'static str,
    pub group: &'static str,
    /// Overrides `--flavor`.
    pub flavor: Option<Flavor>,
    /// The targets' buffer pool.
    pub pool: &'static str,
    pub data: Data,
    /// Between rowbus's parts, from it to its target, and from the built-in replica to the source.
    pub round_trip: Duration,
    pub writes: Writes,
    pub transactions: u64,
    pub levels: &'static [&'static str],
    /// Of built-in replication.
    pub workers: u32,
}

const fn shape(name: &'static str, data: Data, writes: Writes, transactions: u64) -> Shape {
    Shape {
        name,
        group: WIDER,
        flavor: None,
        pool: ROOMY_POOL,
        data,
        round_trip: Duration::ZERO,
        writes,
        transactions,
        levels: &["transaction"],
        workers: TUNED_WORKERS,
    }
}

const fn headline(name: &'static str) -> Shape {
    Shape { group: CATCH_UP, ..shape(name, STANDARD, WRITE_ONLY, 100_000) }
}

const fn data(layout: Layout, tables: u64, rows: u64) -> Data {
    Data { layout, tables, rows }
}

pub const SHAPES: &[Shape] = &[
    Shape { levels: &["transaction", "row"], ..headline("uniform") },
    Shape { writes: Writes::Sysbench { test: "oltp_write_only", spread: "pareto" }, ..headline("hot-rows") },
    Shape { levels: &["serial"], workers: 1, transactions: 5_000, ..headline("serial") },
    shape("oltp_update_index", STANDARD, sysbench("oltp_update_index"), 40_000),
    shape("oltp_update_non_index", STANDARD, sysbench("oltp_update_non_index"), 40_000),
    shape("oltp_read_write", STANDARD, sysbench("oltp_read_write"), 12_000),
    shape("oltp_insert", STANDARD, sysbench("oltp_insert"), 40_000),
    shape("insert-only", STANDARD, Script(writes::inserts), 20_000),
    shape("oltp_delete", STANDARD, sysbench("oltp_delete"), 40_000),
    shape("delete-heavy", STANDARD, Script(writes::deletes), 20_000),
    shape("huge-table", data(Layout::Sysbench, 1, 1_000_000), WRITE_ONLY, 18_000),
    shape("wide-rows", data(Layout::Wide, 2, 5_000), Script(writes::documents), 4_000),
    shape("text-keys", data(Layout::TextKeys, 2, 50_000), Script(writes::mixed), 15_000),
    shape("unique-keys", data(Layout::UniqueKeys, 2, 50_000), Script(writes::unique_values), 15_000),
    shape("cascades", data(Layout::Cascades, 3, 30_000), Script(writes::families), 10_000),
    shape("keyless", data(Layout::Keyless, 2, 50_000), Script(writes::mixed), 10_000),
    Shape {
        round_trip: Duration::from_millis(50),
        ..shape("far", data(Layout::Sysbench, 4, 25_000), WRITE_ONLY, 18_000)
    },
    shape("many-tables", data(Layout::Sysbench, 1_000, 100), Script(writes::mixed), 15_000),
    Shape { pool: "32M", ..shape("small-pool", data(Layout::Sysbench, 4, 100_000), WRITE_ONLY, 8_000) },
    Shape { flavor: Some(Flavor::Mariadb), levels: &["row"], ..headline("mariadb") },
];
