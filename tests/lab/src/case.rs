use std::path::Path;

use crate::Flavor;
use crate::process::project_path;

/// A file of `tests/cases`, whose README has the format.
pub struct Case {
    pub name: String,
    pub database: String,
    text: String,
}

impl Case {
    pub fn all() -> Vec<Self> {
        let files = std::fs::read_dir(project_path("tests/cases")).expect("list the cases");
        let mut paths: Vec<_> = files.map(|entry| entry.expect("list the cases").path()).collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "sql"));
        paths.sort();
        paths.iter().map(|path| Self::read(path)).collect()
    }

    fn read(path: &Path) -> Self {
        let name = path.file_stem().expect("a file name").to_string_lossy().into_owned();
        Self { database: name.replace('-', "_"), name, text: std::fs::read_to_string(path).expect("read a case") }
    }

    pub fn header(&self, field: &str) -> Option<&str> {
        self.text.lines().find_map(|line| line.strip_prefix("-- ")?.strip_prefix(field)?.strip_prefix(": "))
    }

    /// The SQL of each section of this kind: `before`, `target` or `live`.
    pub fn sections(&self, kind: &str) -> Vec<&str> {
        self.text.split("\n-- @").skip(1).filter_map(|part| part.strip_prefix(kind)?.strip_prefix('\n')).collect()
    }

    pub fn runs_on(&self, flavor: Flavor) -> bool {
        let mut servers = self.header("servers").unwrap_or("mysql mariadb").split(' ');
        servers.any(|server| flavor.name().starts_with(server))
            && !(flavor == Flavor::Mysql84NoGtid && self.text.contains("gtid_next"))
    }
}
