//! `rowbus sync`: a whole bus in one process, with no file to write.
//!
//! The bus and its Snapshot's folder are named after the two servers' identities, so running it again resumes,
//! however the URLs are spelled and whichever tables are asked for.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rowbus_model::Patterns;
use rowbus_mysql::Endpoint;
use rowbus_net::{Access, Address, Command, Remote, Reporter, Secret, State};
use serde::de::DeserializeOwned;
use toml::{Table, Value};
use xxhash_rust::xxh3::xxh3_64;

use crate::config::{Config, Part, RELAY, Role, SNAPSHOT};
use crate::failure::Failure;
use crate::host::Host;

const REPLICATOR: &str = "target";
const WATCH_EVERY: Duration = Duration::from_millis(50);

pub async fn run(source: &str, target: &str, tables: Option<Patterns>, once: bool) -> Result<(), Failure> {
    let folder = std::env::current_dir().map_err(Failure::no)?;
    let (source_server, target_server) = (endpoint("source", source, &folder)?, endpoint("target", target, &folder)?);
    let (source_id, target_id) =
        tokio::try_join!(identify("source", &source_server), identify("target", &target_server))?;
    if source_id == target_id {
        return Err(Failure::no(format!("the target, {target_server}, is the same server as the source")));
    }
    let name = format!("sync-{:016x}", xxh3_64(source_id.as_bytes()));
    let store = state_home(&folder).join("rowbus").join(format!("{name}-{:016x}", xxh3_64(target_id.as_bytes())));
    let new_folders: Vec<_> = store.ancestors().take_while(|folder| !folder.exists()).collect();

    let tables = tables.map(|tables| ("tables", Vec::<String>::from(tables).into()));
    let roles = [
        (RELAY, Role::Relay(section([("source", source.into())].into_iter().chain(tables))?)),
        (SNAPSHOT, Role::Snapshot(section([("dir", store.to_string_lossy().as_ref().into())])?)),
        (REPLICATOR, Role::Replicator(section([("target", target.into())])?)),
    ];
    let parts = roles.map(|(name, role)| Part { name: name.into(), listen: Address::loopback(0), role }).into();
    let access = Arc::new(Access::plain(Secret::random().map_err(Failure::No)?));
    let host = Host::start(Config { name: name.clone(), folder, access: access.clone(), parts }, None)?;
    tracing::info!(folder = %store.display(), "keeping the Snapshot here, to resume from");

    let [relay, snapshot, replicator] = [0, 1, 2].map(|at| host.reporters[at].0.clone());
    let remote = Remote::new(&name, REPLICATOR, host.reporters[2].1.clone(), access);
    let mut finished = false;
    let goal = async {
        tokio::select! {
            biased;
            halt = first_halt([&relay, &snapshot, &replicator]) => Err(halt),
            outcome = caught_up(&remote), if once => outcome.inspect(|()| finished = true),
        }
    };
    let outcome = host.run_until(goal).await;
    if outcome.is_err() && !has_begun(&replicator) {
        discard(&new_folders);
    }
    outcome?;
    if once && !finished {
        return Err(Failure::no("stopped before the target had caught up; run it again to go on"));
    }
    Ok(())
}

fn endpoint(side: &str, url: &str, folder: &Path) -> Result<Endpoint, Failure> {
    let parsed = Endpoint::parse(url).map_err(|why| Failure::Usage(format!("the {side}'s URL: {why}")))?;
    Ok(parsed.with_files(folder, None))
}

async fn identify(side: &str, server: &Endpoint) -> Result<String, Failure> {
    let connection = server.connect().await.map_err(|error| Failure::no(format!("the {side}: {error}")))?;
    Ok(connection.server().identity.clone())
}

fn state_home(fallback: &Path) -> PathBuf {
    let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    chosen.unwrap_or_else(|| fallback.join(std::env::home_dir().unwrap_or_default()).join(".local/state"))
}

/// Goes through the file's own reader, so that every default is the same.
fn section<T: DeserializeOwned>(keys: impl IntoIterator<Item = (&'static str, Value)>) -> Result<T, Failure> {
    let table: Table = keys.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
    table.try_into().map_err(|error: toml::de::Error| Failure::Usage(error.message().into()))
}

/// `parts` go from the source to the target, so the cause is named before its effects.
async fn first_halt(parts: [&Reporter; 3]) -> Failure {
    loop {
        if let Some((part, why)) = parts.iter().find_map(|part| Some((part.part(), part.halted()?))) {
            return halted(&format!("the {part} halted: {why}"));
        }
        tokio::time::sleep(WATCH_EVERY).await;
    }
}

fn halted(why: &str) -> Failure {
    let needs_a_file = why.contains("`rowbus ") || why.contains(" = \"") || why.contains(" = [");
    let note = if needs_a_file { "\nKeys and other commands need a configuration file, and `rowbus run`." } else { "" };
    Failure::No(format!("{why}{note}"))
}

async fn caught_up(replicator: &Remote) -> Result<(), Failure> {
    loop {
        match replicator.command(&Command::Wait).await {
            Ok(_) => break,
            Err(fault) if fault.is_halt() => return Err(halted(&fault.to_string())),
            Err(_) => tokio::time::sleep(WATCH_EVERY).await,
        }
    }
    tracing::info!("the target has caught up");
    Ok(())
}

/// Whether the target may hold something that a later run would resume.
fn has_begun(replicator: &Reporter) -> bool {
    let status = replicator.status();
    status.state == State::Streaming || status.rows_from != Default::default()
}

/// Takes back the Snapshot's folder, which comes first, and the parents that were made for it.
fn discard(new_folders: &[&Path]) {
    if let Some((store, parents)) = new_folders.split_first() {
        // The failure that led here is the one to report, and a parent may be in use by now.
        std::fs::remove_dir_all(store).ok();
        for parent in parents {
            std::fs::remove_dir(parent).ok();
        }
    }
}
