//! The Relay and the Snapshot taking in a backlog, against `mysqlbinlog --raw`, which only copies its bytes.

use std::time::Duration;

use rowbus_lab::scratch_folder;

use crate::daemons::{Daemons, UPSTREAM};
use crate::data::STANDARD;
use crate::report::{self, MIB, Samples, row, seconds};
use crate::tools::{self, quoted};
use crate::writes::WRITE_ONLY;
use crate::{Options, servers};

const TRANSACTIONS: u64 = 100_000;
/// Each look at the status starts a process.
const STATUS_PAUSE: Duration = Duration::from_millis(25);

pub fn measure(options: &Options) {
    let columns =
        ["binlog, MiB", "`mysqlbinlog --raw`, s", "rowbus, s", "share of its rate", "peak MiB: Relay, Snapshot"];
    report::table("Taking in a backlog", &columns);
    let (source, data) = (servers::source(options.flavor), STANDARD.scaled(options));
    data.build(&source);
    let first_file = servers::rotate_binlog(&source);
    let mut daemons = Daemons::new(&source);
    daemons.first_copy();
    daemons.stop(&UPSTREAM);
    let [live, saved, copies] =
        [daemons.snapshot_folder(), scratch_folder(), scratch_folder()].map(|path| quoted(&path));
    tools::shell(&format!("cp -RT {live} {saved}"));

    WRITE_ONLY.commit(&source, data, options.scaled(TRANSACTIONS));
    let end = source.position();
    let reader = tools::client(source.flavor, "mysqlbinlog", source.port);
    let copy = format!("{reader} --read-from-remote-server --raw --to-last-log --result-file={copies}/ {first_file}");
    let (mut peer, mut ours) = (Samples::default(), Samples::default());
    for _ in 0..options.runs {
        tools::shell(&format!("rm -rf {live} {copies}/* && cp -RT {saved} {live} && sync -f {live}"));
        ours.add(seconds(|| {
            daemons.bus.start(&UPSTREAM);
            tools::poll("the Snapshot has the backlog", STATUS_PAUSE, || {
                let status = daemons.bus.status("snapshot");
                assert_ne!(status.state(), "halted", "{}", status.error());
                status.0["position"] == end
            });
        }));
        daemons.stop(&UPSTREAM);
        peer.add(tools::time(&copy));
    }
    let bytes: f64 = tools::shell(&format!("cat {copies}/* | wc -c")).trim().parse().expect("a size");
    row!(format!("{:.0}", bytes / MIB), peer.show(), ours.show(), peer.over(&ours), daemons.take_peaks());
}
