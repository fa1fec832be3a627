//! A MySQL or MariaDB target. All of the replicator's SQL is here.
//!
//! - [`state`]: the `_rowbus` schema.
//! - [`table`]: a table as the target has it.
//! - [`writer`], [`statement`]: rows, as row events where the target takes them and as plain SQL elsewhere.
//! - [`check`]: what a statement should do, and the failure when it does not.
//! - [`prefetch`]: reading pages in ahead of the writes.
//! - [`schema`]: creating and mending tables.
//! - [`replay`]: the source's DDL.

mod check;
mod prefetch;
mod replay;
mod schema;
mod state;
mod statement;
mod table;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub use check::Failure;
use rowbus_model::{Fault, Result, TableName, Vendor};
use rowbus_mysql::binlog::EventWriter;
use rowbus_mysql::{Conn, Endpoint, Error, sql};
pub use schema::{Mending, definition_differences, fingerprint, part_names};
pub use state::{Store, Stored, read_state};
pub use table::{Adapter, Catalog, Table};
pub use writer::Writer;

/// Takes every value that a source can hold.
const LAX_MODE: &str = "NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES,NO_ENGINE_SUBSTITUTION";

#[derive(Clone)]
pub struct Target {
    endpoint: Endpoint,
    /// The bus's name and the replicator's, as SQL values.
    owner: Arc<(String, String)>,
    events_refused: Arc<AtomicBool>,
}

impl Target {
    pub fn new(endpoint: Endpoint, bus: &str, replicator: &str) -> Self {
        Self { endpoint, owner: Arc::new((sql::string(bus), sql::string(replicator))), events_refused: Arc::default() }
    }

    /// From now on, writes go as plain SQL. Returns the fault that has them tried again.
    pub fn stop_using_events(&self, why: &str) -> Fault {
        self.events_refused.store(true, Ordering::Relaxed);
        Fault::retry(format!("the target turned down row events, so plain SQL is used from now on: {why}"))
    }

    pub async fn connect(&self) -> Result<Conn> {
        let connected = async {
            let mut conn = self.endpoint.connect().await?;
            let own_settings = match conn.server().vendor {
                Vendor::MySql => {
                    "range_optimizer_max_mem_size = 0 /*!80400 , restrict_fk_on_non_standard_key = 0 */ \
                     /*!80027 , innodb_ddl_buffer_size = CAST(GREATEST(@@innodb_ddl_buffer_size, 16777216) AS UNSIGNED) */"
                }
                Vendor::MariaDb => "check_constraint_checks = 0 /*M!101000 , explicit_defaults_for_timestamp = 1 */",
            };
            // Merged order breaks foreign keys. Gap locks would make lanes wait for each other.
            conn.execute(format!(
                "SET foreign_key_checks = 0, unique_checks = 1, sql_mode = '{LAX_MODE}', {own_settings}; \
                 SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED"
            ))
            .await?;
            Ok(conn)
        };
        connected.await.map_err(|fault: Fault| fault.during(format_args!("target {}", self.endpoint)))
    }

    pub async fn writer(&self) -> Result<Writer> {
        let mut conn = self.connect().await?;
        let events = !self.events_refused.load(Ordering::Relaxed) && enable_events(&mut conn).await?;
        if !events {
            // The refusal may have come half-way, and left the session unable to write.
            conn = self.connect().await?;
        }
        Writer::new(conn, self.owner_condition(), events).await
    }

    /// A connection whose reads all see this moment.
    pub async fn view(&self) -> Result<Conn> {
        let mut conn = self.connect().await?;
        conn.execute(
            "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION WITH CONSISTENT SNAPSHOT",
        )
        .await?;
        Ok(conn)
    }

    fn owner_condition(&self) -> String {
        format!("bus = {} AND replicator = {}", self.owner.0, self.owner.1)
    }
}

/// Whether the server took the statement. Only a failure of the connection is an error.
async fn attempt(conn: &mut Conn, statement: impl AsRef<[u8]>) -> Result<bool> {
    match conn.execute(statement).await.map_err(|error| (error.code(), Fault::from(error))) {
        Ok(_) => Ok(true),
        Err((Some(_), Fault::Halt(_))) => Ok(false),
        Err((Some(READ_ONLY), _)) => Ok(false),
        Err((_, fault)) => Err(fault),
    }
}

const READ_ONLY: u16 = 1290;
const NO_SUCH_TABLESPACE: u16 = 3510;

/// Runs DDL. A tablespace is no part of the data, so one that the statement needs is simply made.
async fn define(conn: &mut Conn, statement: &[u8]) -> Result<u64, Error> {
    let outcome = conn.execute(statement).await;
    if let Err(Error::Server { code: NO_SUCH_TABLESPACE, message }) = &outcome
        && let Some(name) = message.strip_prefix("Tablespace ").and_then(|rest| rest.strip_suffix(" doesn't exist."))
    {
        conn.execute(format!("CREATE TABLESPACE {}", sql::ident(name))).await?;
        return conn.execute(statement).await;
    }
    outcome
}

async fn enable_events(conn: &mut Conn) -> Result<bool> {
    let mut statement = Vec::new();
    statement::binlog(&mut statement, &EventWriter::format_description(conn.server()));
    if conn.server().vendor == Vendor::MySql {
        statement.extend_from_slice(b"; SET gtid_next = AUTOMATIC");
    }
    attempt(conn, statement).await
}

pub async fn has_rows(conn: &mut Conn, name: &TableName) -> Result<bool> {
    Ok(!conn.query(format!("SELECT 1 FROM {} LIMIT 1", sql::table(name))).await?.is_empty())
}
