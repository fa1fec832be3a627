use std::fmt;

/// A kind of server that `ops/servers` can start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flavor {
    Mysql80,
    Mysql84,
    Mysql84NoGtid,
    Mysql96,
    Mariadb,
}

impl Flavor {
    const ALL: [Self; 5] = [Self::Mysql80, Self::Mysql84, Self::Mysql84NoGtid, Self::Mysql96, Self::Mariadb];
    const DEFAULT: [Self; 2] = [Self::Mysql84, Self::Mariadb];

    /// Those named in `ROWBUS_FLAVORS`, between spaces or commas.
    pub fn selected() -> Vec<Self> {
        let named = |name: &str| {
            let found = Self::ALL.into_iter().find(|flavor| flavor.name() == name);
            found.unwrap_or_else(|| panic!("ROWBUS_FLAVORS: {name} is not one of {:?}", Self::ALL.map(Self::name)))
        };
        match crate::setting::<String>("ROWBUS_FLAVORS").as_deref() {
            None => Self::DEFAULT.to_vec(),
            Some("all") => Self::ALL.to_vec(),
            Some(names) => names.split([' ', ',']).filter(|name| !name.is_empty()).map(named).collect(),
        }
    }

    /// For a test in which the kind of server plays no part. MariaDB, the lightest, if it is selected.
    pub fn any() -> Self {
        Self::selected().into_iter().max().expect("ROWBUS_FLAVORS names no flavor")
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Mysql80 => "mysql80",
            Self::Mysql84 => "mysql84",
            Self::Mysql84NoGtid => "mysql84-nogtid",
            Self::Mysql96 => "mysql96",
            Self::Mariadb => "mariadb",
        }
    }

    pub fn is_mysql(self) -> bool {
        self != Self::Mariadb
    }

    /// Whether it still says `MASTER` where newer servers say `BINARY LOG`.
    pub(crate) fn says_master(self) -> bool {
        matches!(self, Self::Mysql80 | Self::Mariadb)
    }
}

impl fmt::Display for Flavor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

pub fn each_flavor(test: impl Fn(Flavor)) {
    let mut failed = Flavor::selected();
    failed.retain(|&flavor| {
        println!("on {flavor}");
        !crate::passes(|| test(flavor))
    });
    assert!(failed.is_empty(), "failed on {failed:?}");
}
