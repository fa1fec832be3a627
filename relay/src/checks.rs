//! What a source must be like. Every connection passes the whole list, and each problem comes with its fix.

use std::collections::BTreeMap;

use rowbus_model::{Fault, Result, Vendor};
use rowbus_mysql::{Conn, Error, TextRow, source, sql};

const CHECKS: [fn(&Facts) -> Option<String>; 9] =
    [version, log_bin, format, row_image, row_metadata, gtid_mode, replica_updates, filters, privileges];

struct Facts {
    vendor: Vendor,
    version: (u16, u16, u16),
    variables: BTreeMap<String, String>,
    is_replica: bool,
    /// The options that keep databases out of the binlog.
    filters: Vec<String>,
    /// Quoted for `GRANT`.
    account: String,
    grants: Vec<String>,
}

/// Halts with every problem at once.
pub async fn run(conn: &mut Conn) -> Result<()> {
    let problems = problems(&Facts::gather(conn).await?);
    if problems.is_empty() {
        return Ok(());
    }
    Err(Fault::halt(format!("the source is not ready. Fix this, then restart rowbus:\n- {}", problems.join("\n- "))))
}

fn problems(facts: &Facts) -> Vec<String> {
    CHECKS.iter().filter_map(|check| check(facts)).collect()
}

/// False as well when the account may not ask.
pub async fn is_replica(conn: &mut Conn) -> Result<bool> {
    let statement = match conn.server().vendor {
        Vendor::MariaDb => "SHOW ALL SLAVES STATUS",
        Vendor::MySql if conn.server().version < (8, 0, 22) => "SHOW SLAVE STATUS",
        Vendor::MySql => "SHOW REPLICA STATUS",
    };
    Ok(!unless_denied(conn.query(statement).await)?.is_empty())
}

fn unless_denied(rows: Result<Vec<TextRow>, Error>) -> Result<Vec<TextRow>> {
    match rows {
        Err(error) if error.is_denied() => Ok(Vec::new()),
        rows => Ok(rows?),
    }
}

impl Facts {
    async fn gather(conn: &mut Conn) -> Result<Self> {
        let (vendor, version) = (conn.server().vendor, conn.server().version);
        let variables = conn
            .query(
                "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('log_bin', 'binlog_format', 'binlog_row_image', \
                 'binlog_row_metadata', 'gtid_mode', 'log_replica_updates', 'log_slave_updates')",
            )
            .await?;
        let status = conn.query(source::status_statement(conn.server())).await;
        let filters = unless_denied(status)?.first().map_or_else(Vec::new, |row| {
            let set = [("binlog-do-db", row.text(2)), ("binlog-ignore-db", row.text(3))];
            set.iter().filter(|(_, names)| !names.is_empty()).map(|(key, names)| format!("{key}={names}")).collect()
        });
        let account = conn.query_row("SELECT CURRENT_USER()").await?;
        let (user, host) = account.text(0).rsplit_once('@').unwrap_or_default();
        Ok(Self {
            vendor,
            version,
            variables: variables.iter().map(|row| (row.text(0).to_owned(), row.text(1).to_owned())).collect(),
            is_replica: is_replica(conn).await?,
            filters,
            account: format!("{}@{}", sql::string(user), sql::string(host)),
            grants: conn.query("SHOW GRANTS").await?.iter().map(|row| row.text(0).to_owned()).collect(),
        })
    }

    /// The value of a variable that the server has, if it is not the wanted one.
    fn other_than(&self, variable: &str, wanted: &str) -> Option<&str> {
        self.variables.get(variable).map(String::as_str).filter(|found| *found != wanted)
    }

    fn require(&self, variable: &str, wanted: &str) -> Option<String> {
        let found = self.other_than(variable, wanted)?;
        let fix = match self.vendor {
            Vendor::MySql => format!("run `SET PERSIST {variable} = '{wanted}';`"),
            Vendor::MariaDb => {
                format!("run `SET GLOBAL {variable} = '{wanted}';` and add `{variable}={wanted}` to its option file")
            }
        };
        Some(format!("{variable} is {found} and must be {wanted}: {fix}"))
    }

    /// Open sessions keep the old value.
    fn require_of_sessions(&self, variable: &str, wanted: &str) -> Option<String> {
        self.require(variable, wanted).map(|problem| format!("{problem}, then reconnect the clients that write"))
    }

    fn is_granted(&self, spellings: &[&str], on: &str) -> bool {
        let mut grants = self.grants.iter().filter_map(|grant| grant.strip_prefix("GRANT ")?.split_once(" ON "));
        grants.any(|(privileges, object)| {
            object.starts_with(on)
                && privileges.split(", ").any(|held| held == "ALL PRIVILEGES" || spellings.contains(&held))
        })
    }
}

fn version(facts: &Facts) -> Option<String> {
    let (name, oldest) = match facts.vendor {
        Vendor::MySql => ("MySQL", (8, 0, 1)),
        Vendor::MariaDb => ("MariaDB", (10, 5, 0)),
    };
    let (major, minor, patch) = facts.version;
    (facts.version < oldest).then(|| {
        format!(
            "{name} {major}.{minor}.{patch} does not describe its rows in the binlog: upgrade to {}.{} or later",
            oldest.0, oldest.1
        )
    })
}

fn log_bin(facts: &Facts) -> Option<String> {
    facts.other_than("log_bin", "ON").map(|_| {
        "log_bin is OFF: put `log_bin=binlog` in the server's option file, take out any `skip-log-bin`, and restart it"
            .into()
    })
}

fn format(facts: &Facts) -> Option<String> {
    facts.require_of_sessions("binlog_format", "ROW")
}

fn row_image(facts: &Facts) -> Option<String> {
    facts.require_of_sessions("binlog_row_image", "FULL")
}

fn row_metadata(facts: &Facts) -> Option<String> {
    facts.require("binlog_row_metadata", "FULL")
}

fn gtid_mode(facts: &Facts) -> Option<String> {
    let found = facts.other_than("gtid_mode", "ON").filter(|found| *found != "OFF")?;
    let nearest = found.trim_end_matches("_PERMISSIVE");
    Some(format!(
        "gtid_mode is {found}, under which only some transactions have a GTID: finish the change to ON or OFF, \
         for example with `SET PERSIST gtid_mode = '{nearest}';`"
    ))
}

fn replica_updates(facts: &Facts) -> Option<String> {
    let mut names = ["log_replica_updates", "log_slave_updates"].into_iter();
    let name = names.find(|name| facts.is_replica && facts.other_than(name, "ON").is_some())?;
    Some(format!(
        "the server is a replica and {name} is OFF, so its binlog lacks what it replicates: put `{name}=ON` in its \
         option file and restart it"
    ))
}

/// Any filter is refused, since DDL is filtered by the session's database and not by the table that it changes.
fn filters(facts: &Facts) -> Option<String> {
    (!facts.filters.is_empty()).then(|| {
        format!(
            "the binlog is filtered, so it can lack changes to any table: take `{}` out of the server's options and \
             restart it",
            facts.filters.join("` and `")
        )
    })
}

fn privileges(facts: &Facts) -> Option<String> {
    let needed: [(&[&str], &str); 3] = [
        (&["SELECT"], ""),
        (&["REPLICATION SLAVE", "REPLICATION REPLICA"], "*.*"),
        (&["REPLICATION CLIENT", "BINLOG MONITOR"], "*.*"),
    ];
    let missing = needed.iter().filter(|(spellings, on)| !facts.is_granted(spellings, on));
    let missing = missing.map(|(spellings, _)| spellings[0]).collect::<Vec<_>>().join(", ");
    (!missing.is_empty())
        .then(|| format!("the account lacks privileges: run `GRANT {missing} ON *.* TO {};`", facts.account))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn facts(variables: &[(&str, &str)], grants: &[&str]) -> Facts {
        Facts {
            vendor: Vendor::MySql,
            version: (8, 4, 2),
            variables: variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect(),
            is_replica: true,
            filters: Vec::new(),
            account: "'bus'@'%'".into(),
            grants: grants.iter().map(|grant| grant.to_string()).collect(),
        }
    }

    #[test]
    fn a_ready_source_has_no_problems() {
        let variables = [("log_bin", "ON"), ("binlog_format", "ROW"), ("gtid_mode", "OFF")];
        let grants = ["GRANT REPLICATION SLAVE, BINLOG MONITOR ON *.* TO `bus`", "GRANT SELECT ON `shop`.* TO `bus`"];
        assert_eq!(problems(&facts(&variables, &grants)), [""; 0]);
    }

    #[test]
    fn every_problem_is_named_with_its_fix() {
        let variables =
            [("binlog_row_metadata", "MINIMAL"), ("gtid_mode", "ON_PERMISSIVE"), ("log_replica_updates", "OFF")];
        let found = problems(&facts(&variables, &["GRANT ALL PRIVILEGES ON `shop`.* TO `bus`@`%`"]));
        let fixes = [
            "SET PERSIST binlog_row_metadata = 'FULL';",
            "SET PERSIST gtid_mode = 'ON';",
            "log_replica_updates=ON",
            "GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO 'bus'@'%';",
        ];
        assert_eq!(found.len(), fixes.len());
        assert!(found.iter().zip(fixes).all(|(problem, fix)| problem.contains(fix)), "{found:?}");
    }
}
