//! The configuration file: one bus, its parts, and where each listens. The daemons own their sections.

mod parse;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rowbus_net::{Access, Address, Remote, Secret, TlsFiles};
use serde::Deserialize;
use toml::Spanned;

use crate::failure::Failure;

pub const RELAY: &str = "relay";
pub const SNAPSHOT: &str = "snapshot";

const RELAY_PORT: u16 = 7401;
const SNAPSHOT_PORT: u16 = 7402;
const FIRST_REPLICATOR_PORT: u16 = 7403;
const SECRET_FILE: &str = "rowbus.secret";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    name: Option<String>,
    secret_file: Option<PathBuf>,
    tls: Option<TlsFiles>,
    relay: Option<rowbus_relay::Config>,
    snapshot: Option<rowbus_snapshot::Config>,
    #[serde(default)]
    replicator: BTreeMap<Spanned<String>, rowbus_replicator::Config>,
}

pub enum Role {
    Relay(Box<rowbus_relay::Config>),
    Snapshot(Box<rowbus_snapshot::Config>),
    Replicator(Box<rowbus_replicator::Config>),
}

pub struct Part {
    pub name: String,
    pub listen: Address,
    pub role: Role,
}

impl Part {
    pub fn is_replicator(&self) -> bool {
        matches!(self.role, Role::Replicator(_))
    }

    fn section(&self) -> String {
        if self.is_replicator() { format!("[replicator.{}]", self.name) } else { format!("[{}]", self.name) }
    }

    /// Its `relays` and `snapshots`, where it has those keys.
    fn upstreams(&self) -> [Option<&[Address]>; 2] {
        match &self.role {
            Role::Relay(_) => [None, None],
            Role::Snapshot(config) => [config.relays.as_deref(), config.snapshots.as_deref()],
            Role::Replicator(config) => [config.relays.as_deref(), config.snapshots.as_deref()],
        }
    }
}

pub struct Config {
    pub name: String,
    /// Where relative paths start.
    pub folder: PathBuf,
    pub access: Arc<Access>,
    /// The Relay, the Snapshot, then the replicators in the file's order.
    pub parts: Vec<Part>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, Failure> {
        let loaded = parse::read(path).and_then(|text| Self::from_text(&text, path));
        loaded.map_err(|why| Failure::Usage(format!("{}: {why}", path.display())))
    }

    fn from_text(text: &str, path: &Path) -> Result<Self, String> {
        let file: File = parse::parse(text)?;
        let name = file.name.unwrap_or_else(|| path.file_stem().unwrap_or_default().to_string_lossy().into_owned());
        check_name("the bus's `name`", &name)?;
        let mut folder = std::path::absolute(path).map_err(|error| error.to_string())?;
        folder.pop();

        let mut parts = Vec::new();
        let mut add = |name: &str, listen: Option<Address>, port, role| {
            parts.push(Part { name: name.into(), listen: listen.unwrap_or_else(|| Address::loopback(port)), role });
        };
        if let Some(relay) = file.relay {
            add(RELAY, relay.listen.clone(), RELAY_PORT, Role::Relay(relay.into()));
        }
        if let Some(snapshot) = file.snapshot {
            add(SNAPSHOT, snapshot.listen.clone(), SNAPSHOT_PORT, Role::Snapshot(snapshot.into()));
        }
        let mut replicators = Vec::from_iter(file.replicator);
        replicators.sort_by_key(|(name, _)| name.span().start);
        for ((name, replicator), port) in replicators.into_iter().zip(FIRST_REPLICATOR_PORT..=u16::MAX) {
            let name = name.get_ref();
            check_name("a replicator's name", name)?;
            if [RELAY, SNAPSHOT].contains(&name.as_str()) {
                return Err(format!("a replicator cannot be named `{name}`, which commands take for the {name}"));
            }
            add(name, replicator.listen.clone(), port, Role::Replicator(replicator.into()));
        }

        let secret = Secret::in_file(folder.join(file.secret_file.unwrap_or(SECRET_FILE.into())));
        let own_parts = parts.iter().map(|part| part.listen.local()).collect();
        let access = match &file.tls {
            Some(tls) => Access::with_tls(secret, tls, &folder, own_parts)?,
            None => Access::plain(secret),
        };
        let config = Self { name, folder, access: access.into(), parts };
        config.check_wiring()?;
        Ok(config)
    }

    fn check_wiring(&self) -> Result<(), String> {
        if self.parts.is_empty() {
            return Err("it names no part: add [relay], [snapshot] or [replicator.NAME]".into());
        }
        for (at, part) in self.parts.iter().enumerate() {
            let section = part.section();
            if let Some(other) = self.parts[..at].iter().find(|other| other.listen == part.listen) {
                return Err(format!("{} and {section} both listen on {}", other.section(), part.listen));
            }
            let mut has_upstream = part.name == RELAY;
            for (given, default) in part.upstreams().into_iter().zip([RELAY, SNAPSHOT]) {
                has_upstream |=
                    given.map_or(part.name != default && self.address(default).is_some(), |list| !list.is_empty());
                for address in given.unwrap_or_default() {
                    self.access.check_callable(address).map_err(|why| format!("{section}: {why}"))?;
                }
            }
            if !has_upstream {
                return Err(format!("{section} has nothing to follow: add [relay], or set `relays` or `snapshots`"));
            }
        }
        Ok(())
    }

    /// Then no other host needs the secret, so any new one will do.
    pub fn is_all_loopback(&self) -> bool {
        let upstreams = self.parts.iter().flat_map(Part::upstreams).flatten().flatten();
        self.parts.iter().map(|part| &part.listen).chain(upstreams).all(Address::is_loopback)
    }

    /// Where to call a part.
    pub fn address(&self, part: &str) -> Option<Address> {
        self.part(part).ok().map(|part| part.listen.local())
    }

    pub fn part(&self, name: &str) -> Result<&Part, Failure> {
        let part = self.parts.iter().find(|part| part.name == name);
        part.ok_or_else(|| Failure::Usage(format!("the configuration has no [{name}] section")))
    }

    /// Passes if `name` is a replicator's.
    pub fn replicator(self, name: &str) -> Result<Self, Failure> {
        let names: Vec<_> = self.parts.iter().filter(|part| part.is_replicator()).map(|part| &*part.name).collect();
        if names.contains(&name) {
            return Ok(self);
        }
        let known = if names.is_empty() { "none".into() } else { names.join(", ") };
        Err(Failure::Usage(format!("there is no replicator `{name}`; the configuration has {known}")))
    }

    pub fn remote(&self, part: &str) -> Result<Remote, Failure> {
        Ok(Remote::new(&self.name, part, self.part(part)?.listen.local(), self.access.clone()))
    }
}

/// Names key the state on disk and on targets.
fn check_name(what: &str, name: &str) -> Result<(), String> {
    let fits = (1..=64).contains(&name.chars().count()) && !name.contains(|c: char| c.is_control() || c == '/');
    if fits { Ok(()) } else { Err(format!("{what} must have 1 to 64 characters, with no `/` or control character")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUS: &str = "[relay]\nsource = \"mysql://u:hunter2@127.0.0.1\"\n[snapshot]\n";

    fn load(text: &str) -> Result<Config, String> {
        Config::from_text(text, Path::new("/etc/shop.toml"))
    }

    fn refusal(text: &str) -> String {
        let why = load(text).err().unwrap();
        assert!(!why.contains("hunter2"), "{why}");
        why
    }

    #[test]
    fn default_ports_follow_the_order_of_the_file() {
        let replicators =
            ["west", "east"].map(|name| format!("[replicator.{name}]\ntarget = \"mysql://u@localhost\"\n"));
        let config = load(&format!("\u{feff}{BUS}{}", replicators.concat()).replace('\n', "\r\n")).unwrap();
        let ports: Vec<_> = config.parts.iter().map(|part| (part.name.as_str(), part.listen.port())).collect();
        assert_eq!(ports, [("relay", 7401), ("snapshot", 7402), ("west", 7403), ("east", 7404)]);
        assert_eq!((config.name.as_str(), config.folder.as_path()), ("shop", Path::new("/etc")));
    }

    #[test]
    fn an_unknown_key_names_its_line_and_the_nearest_key() {
        let why = refusal(&format!("{BUS}log_retension = \"1d\"\n"));
        assert!(why.starts_with("line 4: unknown key `log_retension`; did you mean `log_retention`?"), "{why}");
        assert!(refusal(&BUS.replace("source", "sorce")).contains("did you mean `source`?"));
        assert!(refusal(&BUS.replace("[snapshot]", "[snapshots]")).contains("did you mean `snapshot`?"));
    }

    #[test]
    fn no_mistake_echoes_a_password() {
        for url in
            [r#""mysql://u:hunter2@db""#, r#"'mysql://u:"hunter2\@db'"#, r#""u:hunter2@db"#, "mysql://u:hunter2@db"]
        {
            for place in ["relay = ", "[replicator]\ntarget = ", "[snapshot]\nlisten = ", "[snapshot]\nrelays = "] {
                assert!(refusal(&format!("{place}{url}\n")).starts_with("line "));
            }
            refusal(&format!("{BUS}[replicator.a]\ntarget = \"mysql://u@localhost\"\nconsistency = {url}\n"));
        }
    }

    #[test]
    fn parts_that_cannot_work_together_are_refused() {
        assert!(refusal("").contains("no part"));
        assert!(refusal("[snapshot]\n").contains("nothing to follow"));
        assert!(refusal(&format!("{BUS}listen = \"127.0.0.1:7401\"\n")).contains("both listen"));
        assert!(refusal("[snapshot]\nrelays = [\"relay.example:7401\"]\n").contains("[tls]"));
    }
}
