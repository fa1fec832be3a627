//! Loading an empty target from the Snapshot, against `mysqldump | mysql` and against `myloader`.

use rowbus_lab::{Flavor, Server, scratch_folder};

use crate::Options;
use crate::daemons::{Daemons, PEAK_COLUMN, REPLICATOR};
use crate::data::STANDARD;
use crate::report::{self, Samples, row};
use crate::servers::{self, DATABASE, Digest, ROOMY_POOL};
use crate::tools;

pub fn measure(options: &Options) {
    let columns = ["server", "rows", "peer", "peer, s", "rowbus, s", "lead", "Snapshot's first copy, s", PEAK_COLUMN];
    report::table("Cold start", &columns);
    race(options, options.flavor, "`mysqldump \\| mysql`", |source, target| tools::dump_into(source, target.port));
    // Debian's mydumper is older than MySQL 8.4.
    race(options, Flavor::Mariadb, "`myloader`", myloader);
}

/// Like the Snapshot, the dump is made before the clock starts. Like rowbus, the loader writes the target's binlog.
fn myloader(source: &Server, target: &Server) -> String {
    let folder = tools::quoted(&scratch_folder());
    let login = |server: &Server| format!("--host 127.0.0.1 --port {} --user root", server.port);
    tools::shell(&format!("mydumper {} --database {DATABASE} --outputdir {folder} && sync -f {folder}", login(source)));
    format!("myloader {} --directory {folder} --threads 4 --enable-binlog", login(target))
}

fn race(options: &Options, flavor: Flavor, peer_name: &str, peer_script: fn(&Server, &Server) -> String) {
    let (source, target) = (servers::source(flavor), servers::target(flavor, ROOMY_POOL));
    let data = STANDARD.scaled(options);
    data.build(&source);
    let (expected, script) = (Digest::of(&source), peer_script(&source, &target));
    let mut daemons = Daemons::with_target(&source, target.port);
    let first_copy = daemons.first_copy();
    let (mut peer, mut ours) = (Samples::default(), Samples::default());
    for _ in 0..options.runs {
        servers::clear(&target);
        peer.add(tools::time(&script));
        expected.check(&target);
        servers::clear(&target);
        ours.add(daemons.catch_up(&[REPLICATOR]));
        daemons.stop(&[REPLICATOR]);
        expected.check(&target);
    }
    let (rows, first_copy) = (data.total_rows(), format!("{first_copy:.2}"));
    row!(flavor, rows, peer_name, peer.show(), ours.show(), peer.over(&ours), first_copy, daemons.take_peaks());
}
