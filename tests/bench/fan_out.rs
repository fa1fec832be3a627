//! How many binlog readers the source sees while many replicators follow it, each one small table.

use std::thread;
use std::time::Duration;

use rowbus_lab::Bus;

use crate::Options;
use crate::data::{Data, Layout};
use crate::report::{self, row, seconds};
use crate::servers::{self, DATABASE, Digest, ROOMY_POOL};
use crate::tools::poll;
use crate::writes::{self, Writes};

const DATA: Data = Data { layout: Layout::Sysbench, tables: 50, rows: 100 };
const TRANSACTIONS: u64 = 5_000;
const READERS: &str = "SELECT COUNT(*) FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'";

pub fn measure(options: &Options) {
    report::table("Fan-out", &["replicators", "transactions", "most binlog readers seen", "until all have them, s"]);
    let (source, target) = (servers::source(options.flavor), servers::target(options.flavor, ROOMY_POOL));
    DATA.build(&source);
    let mut bus = Bus::new(&source.url(), &[&format!("{DATABASE}.*")]);
    let names: Vec<_> = (1..=DATA.tables).map(|table| format!("sbtest{table}")).collect();
    for name in &names {
        bus.add_replicator(name, &target.url()).set(name, "tables", [format!("{DATABASE}.{name}")]);
    }
    bus.start(&["run"]);
    let wait_for_all = || names.iter().for_each(|name| bus.wait(name));
    wait_for_all();

    let transactions = options.scaled(TRANSACTIONS);
    let (mut client, mut most_readers) = (source.connect(), 0);
    let elapsed = seconds(|| {
        thread::scope(|scope| {
            let load = scope.spawn(|| {
                Writes::Script(writes::mixed).commit(&source, DATA, transactions);
                wait_for_all();
            });
            poll("the load has arrived", Duration::from_millis(20), || {
                most_readers = client.value::<u64>(READERS).max(most_readers);
                load.is_finished()
            });
        });
    });
    Digest::of(&source).check(&target);
    row!(names.len(), transactions, most_readers, format!("{elapsed:.2}"));
}
