//! Ten million rows, after a tenth of that to show how each figure grows.

use rowbus_lab::Server;

use crate::Options;
use crate::daemons::{ALL, Daemons, PEAK_COLUMN, REPLICATOR};
use crate::data::{Data, STANDARD};
use crate::report::{self, MIB, ratio, row, seconds};
use crate::servers::{self, DATABASE, Digest, ROOMY_POOL};
use crate::tools;

const DAMAGED_ROWS: u64 = 100;

/// Prints figures, each beside its growth since the size before.
#[derive(Default)]
struct Sheet {
    rows: u64,
    earlier: Vec<(&'static str, f64)>,
}

impl Sheet {
    fn figure(&mut self, name: &'static str, value: f64) {
        let earlier = self.earlier.iter().find(|(other, _)| *other == name);
        row!(self.rows, name, format!("{value:.2}"), earlier.map(|&(_, old)| ratio(value, old)).unwrap_or_default());
        self.earlier.push((name, value));
    }

    fn text(&self, name: &str, value: impl ToString) {
        row!(self.rows, name, value, "");
    }
}

pub fn measure(options: &Options) {
    report::table("Large data, one run", &["rows", "figure", "value", "growth"]);
    let (source, target) = (servers::source(options.flavor), servers::target(options.flavor, ROOMY_POOL));
    let mut sheet = Sheet::default();
    for rows in [STANDARD.rows, 10 * STANDARD.rows] {
        let data = Data { rows, ..STANDARD }.scaled(options);
        data.build(&source);
        servers::clear(&target);
        sheet.rows = data.total_rows();
        let daemons = Daemons::with_target(&source, target.port);
        let mut trial = Trial { source: &source, target: &target, data, daemons, sheet: &mut sheet };
        let expected = Digest::of(&source);
        trial.copy(&expected);
        trial.verify();
        trial.repair(&expected);
        trial.verify_all_different();
    }
}

struct Trial<'a> {
    source: &'a Server,
    target: &'a Server,
    data: Data,
    daemons: Daemons,
    sheet: &'a mut Sheet,
}

impl Trial<'_> {
    fn copy(&mut self, expected: &Digest) {
        self.sheet.figure("Snapshot's first copy, s", self.daemons.first_copy());
        let cold_start = self.daemons.catch_up(&[REPLICATOR]);
        expected.check(self.target);
        self.sheet.figure("cold start, s", cold_start);
        self.sheet.text(PEAK_COLUMN, self.daemons.take_peaks());

        let mebibytes = |script: String| tools::shell(&script).trim().parse::<f64>().expect("a size") / MIB;
        let folder = mebibytes(format!("du -s -B1 {} | cut -f1", tools::quoted(&self.daemons.snapshot_folder())));
        let content = mebibytes(format!("{} | zstd -1 | wc -c", rows_of(self.source)));
        self.sheet.figure("Snapshot's folder, MiB", folder);
        self.sheet.text("folder over a dump through `zstd -1`", ratio(folder, content));
    }

    fn verify(&mut self) {
        let peer = tools::time(&format!("cmp <({}) <({})", rows_of(self.source), rows_of(self.target)));
        self.sheet.figure("dumping both sides into `cmp`, s", peer);
        let ours = self.time_verify(&[]);
        self.sheet.figure("`verify`, s", ours);
        self.sheet.text("lead of `verify`", ratio(peer, ours));
    }

    fn repair(&mut self, expected: &Digest) {
        let (mut client, Data { tables, rows, .. }) = (self.target.connect(), self.data);
        let damaged = DAMAGED_ROWS.min(rows);
        for nth in 0..damaged {
            let (table, id) = (format!("{DATABASE}.sbtest{}", 1 + nth % tables), 1 + nth * rows / damaged);
            client.run(&match nth % 3 {
                0 => format!("UPDATE {table} SET c = 'damaged' WHERE id = {id}"),
                1 => format!("DELETE FROM {table} WHERE id = {id}"),
                _ => format!("INSERT INTO {table} (id) VALUES ({})", rows + id),
            });
        }
        let first_file = servers::rotate_binlog(self.target);
        let elapsed = self.time_verify(&["--repair"]);
        expected.check(self.target);
        self.sheet.figure("`verify --repair`, s", elapsed);
        let reader = tools::client(self.target.flavor, "mysqlbinlog", self.target.port);
        let written = tools::shell(&format!(
            "{reader} --read-from-remote-server --to-last-log --verbose --base64-output=decode-rows {first_file} \
             | grep -acE '^### (INSERT INTO|UPDATE|DELETE FROM) .{DATABASE}.[.]'"
        ));
        self.sheet.text(&format!("row changes in the target's binlog, for {damaged} damaged rows"), written.trim());
    }

    fn verify_all_different(&mut self) {
        // New processes, so that the peaks are those of this step.
        self.daemons.stop(&ALL);
        self.daemons.take_peaks();
        // Empties a column in every row at once, and leaves the definition as it was.
        for table in 1..=self.data.tables {
            let alter = format!("ALTER TABLE {DATABASE}.sbtest{table}");
            self.target.run(&format!("{alter} DROP pad; {alter} ADD pad CHAR(60) NOT NULL DEFAULT ''"));
        }
        self.daemons.catch_up(&ALL);
        let elapsed = seconds(|| {
            let (said, rows) = (self.daemons.command(&["verify", REPLICATOR], 1), self.data.rows);
            assert_eq!(said.matches(&format!(" {rows} changed")).count() as u64, self.data.tables, "{said}");
        });
        self.sheet.figure("`verify` when every row differs, s", elapsed);
        self.sheet.text(&format!("meanwhile, {PEAK_COLUMN}"), self.daemons.take_peaks());
    }

    fn time_verify(&self, flags: &[&str]) -> f64 {
        seconds(|| drop(self.daemons.command(&[&["verify", REPLICATOR], flags].concat(), 0)))
    }
}

/// A dump of the rows alone, which is the same on equal servers.
fn rows_of(server: &Server) -> String {
    format!("{} --compact --no-create-db --no-create-info", tools::dump(server))
}
