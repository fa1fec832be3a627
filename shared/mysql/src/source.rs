//! How far a source's binlog has got.

use rowbus_model::position::GtidSet;
use rowbus_model::{Fault, Point, Result, Vendor};

use crate::{Conn, ServerInfo, TextRow};

const CLOCK: &str = "CAST(UNIX_TIMESTAMP(NOW(6)) * 1000000 AS UNSIGNED)";

/// All that is committed, and the source's clock in microseconds.
pub async fn head(conn: &mut Conn) -> Result<(Point, u64)> {
    let vendor = conn.server().vendor;
    let variables = match vendor {
        Vendor::MySql => "@@global.gtid_executed, @@global.gtid_mode",
        Vendor::MariaDb => "@@global.gtid_binlog_pos",
    };
    let row = conn.query_row(format!("SELECT {CLOCK}, @@global.log_bin, {variables}")).await?;
    let point = match vendor {
        _ if row.text(1) == "0" => return Err(binlog_off()),
        Vendor::MariaDb => Point::parse_maria(row.text(2)),
        Vendor::MySql if row.text(3) == "ON" => GtidSet::parse(row.text(2)).map(Point::Gtid),
        Vendor::MySql => Some(end_of_binlog(conn).await?),
    };
    point.zip(row.parse(0)).ok_or_else(|| Fault::malformed(format_args!("position from the source: {}", row.text(2))))
}

/// Gives one row: the newest binlog file, its length and, on MySQL, `gtid_executed` in the fifth column.
pub fn status_statement(server: &ServerInfo) -> &'static str {
    if server.vendor == Vendor::MySql && server.version >= (8, 2, 0) {
        "SHOW BINARY LOG STATUS"
    } else {
        "SHOW MASTER STATUS"
    }
}

/// As a file position, whether GTIDs are on or not.
pub async fn end_of_binlog(conn: &mut Conn) -> Result<Point> {
    let rows = conn.query(status_statement(conn.server())).await?;
    status_point(conn.server(), &rows)
}

/// The file position in the answer to [`status_statement`].
pub fn status_point(server: &ServerInfo, rows: &[TextRow]) -> Result<Point> {
    let row = rows.first().ok_or_else(binlog_off)?;
    file_point(server, row.text(0), row.text(1))
}

pub fn file_point(server: &ServerInfo, file_name: &str, offset: &str) -> Result<Point> {
    let file = file_name.rsplit_once('.').and_then(|(_, number)| number.parse().ok());
    match file.zip(offset.parse().ok()) {
        Some((file, offset)) => Ok(Point::File { server: server.identity.clone(), file, offset }),
        None => Err(Fault::malformed(format_args!("position from the source: {file_name}:{offset}"))),
    }
}

fn binlog_off() -> Fault {
    Fault::halt("the source keeps no binlog: set log_bin in its configuration, and restart it")
}
