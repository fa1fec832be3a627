//! From a commit's return on the source until a reader of the target sees it, under a steady load of one-row inserts.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use rowbus_lab::Server;

use crate::daemons::{ALL, Daemons, PEAK_COLUMN};
use crate::data::{Data, Layout};
use crate::report::{self, Samples, row};
use crate::servers::{self, DATABASE, Digest, ROOMY_POOL};
use crate::{Options, native, tools};

const DATA: Data = Data { layout: Layout::Sysbench, tables: 1, rows: 1_000 };
const INTERVAL: Duration = Duration::from_millis(2);
const WARM_UP: u64 = 250;
const TRANSACTIONS: u64 = 2_500;
/// A reader that never paused would take a core from the contender.
const READER_PAUSE: Duration = Duration::from_micros(50);

/// Each run's median and 99th percentile, in milliseconds.
#[derive(Default)]
struct Delays {
    median: Samples,
    p99: Samples,
}

pub fn measure(options: &Options) {
    report::table(
        "Commit to visible at 500 tx/s",
        &["", "built-in, ms", "rowbus, ms", "rowbus over built-in", PEAK_COLUMN],
    );
    let source = servers::source(options.flavor);
    let [replica, target] = [(); 2].map(|()| servers::target(options.flavor, ROOMY_POOL));
    DATA.build(&source);
    tools::shell(&tools::dump_into(&source, replica.port));
    native::follow(&replica, &source, source.port);
    let mut daemons = Daemons::with_target(&source, target.port);
    let (mut peer, mut ours) = (Delays::default(), Delays::default());
    for _ in 0..options.runs {
        daemons.catch_up(&ALL);
        ours.watch(&source, &target, options.scaled(TRANSACTIONS));
        daemons.stop(&ALL);
        native::catch_up(&replica, &source, native::TUNED_WORKERS);
        peer.watch(&source, &replica, options.scaled(TRANSACTIONS));
        native::stop(&replica);
    }
    let peaks = daemons.take_peaks();
    row!("median", peer.median.show(), ours.median.show(), ours.median.over(&peer.median), peaks);
    row!("p99", peer.p99.show(), ours.p99.show(), ours.p99.over(&peer.p99), peaks);
}

impl Delays {
    fn watch(&mut self, source: &Server, target: &Server, transactions: u64) {
        let newest = format!("SELECT MAX(id) FROM {DATABASE}.sbtest1");
        let (mut writer, mut reader) = (source.connect(), target.connect());
        let mut visible: u64 = writer.value(&newest);
        let ids = visible + 1..=visible + WARM_UP + transactions;
        let (sender, commits) = mpsc::channel();
        let mut delays = Samples::default();
        thread::scope(|scope| {
            scope.spawn(move || {
                let mut due = Instant::now();
                for id in ids {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    due += INTERVAL;
                    writer.run(&format!("INSERT INTO {DATABASE}.sbtest1 VALUES ({})", DATA.values(1, &id.to_string())));
                    sender.send((id, Instant::now())).expect("the reader is there");
                }
            });
            let mut seen_at = Instant::now();
            for (id, committed_at) in commits.into_iter().skip(WARM_UP as usize) {
                if visible < id {
                    tools::poll("a commit is visible", READER_PAUSE, || {
                        visible = reader.value(&newest);
                        visible >= id
                    });
                    seen_at = Instant::now();
                }
                delays.add(seen_at.saturating_duration_since(committed_at).as_secs_f64() * 1e3);
            }
        });
        Digest::of(source).check(target);
        self.median.add(delays.median());
        self.p99.add(delays.quantile(0.99));
    }
}
