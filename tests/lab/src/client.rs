use std::fmt::Debug;
use std::str::FromStr;

use mysql::prelude::Queryable;
use mysql::{Conn, Error, OptsBuilder, Value};

use crate::wait::PATIENCE;

pub(crate) type RawRow = Vec<Option<Vec<u8>>>;

/// One session as root, in UTC.
pub struct Client(Conn);

impl Client {
    pub(crate) fn connect(port: u16) -> mysql::Result<Self> {
        let options = OptsBuilder::new()
            .ip_or_hostname(Some("127.0.0.1"))
            .tcp_port(port)
            .user(Some("root"))
            .prefer_socket(false)
            .read_timeout(Some(PATIENCE))
            .init(vec!["SET NAMES utf8mb4, time_zone = '+00:00'"]);
        Conn::new(options).map(Self)
    }

    /// Runs one or more statements, and returns all their rows.
    fn attempt(&mut self, sql: &str) -> mysql::Result<Vec<RawRow>> {
        let bytes = |value| if let Value::Bytes(bytes) = value { Some(bytes) } else { None };
        let mut results = self.0.query_iter(sql)?;
        let mut rows = Vec::new();
        while let Some(result) = results.iter() {
            for row in result {
                rows.push(row?.unwrap().into_iter().map(bytes).collect());
            }
        }
        Ok(rows)
    }

    #[track_caller]
    pub(crate) fn raw_rows(&mut self, sql: &str) -> Vec<RawRow> {
        match self.attempt(sql) {
            Ok(rows) => rows,
            Err(error) => panic!("{error}\nin: {sql:.2000}"),
        }
    }

    #[track_caller]
    pub fn run(&mut self, sql: &str) {
        self.raw_rows(sql);
    }

    #[track_caller]
    pub fn run_tolerating(&mut self, sql: &str, codes: &[u16]) {
        match self.attempt(sql) {
            Err(Error::MySqlError(error)) if codes.contains(&error.code) => {}
            Err(error) => panic!("{error}\nin: {sql:.2000}"),
            Ok(_) => {}
        }
    }

    /// Rows as text, with `NULL` spelled out.
    #[track_caller]
    pub fn rows(&mut self, sql: &str) -> Vec<Vec<String>> {
        let text = |cell: Option<Vec<u8>>| String::from_utf8_lossy(cell.as_deref().unwrap_or(b"NULL")).into_owned();
        self.raw_rows(sql).into_iter().map(|row| row.into_iter().map(text).collect()).collect()
    }

    /// The first column of each row.
    #[track_caller]
    pub fn list(&mut self, sql: &str) -> Vec<String> {
        self.rows(sql).into_iter().map(|mut row| row.swap_remove(0)).collect()
    }

    #[track_caller]
    pub fn value<T: FromStr<Err: Debug>>(&mut self, sql: &str) -> T {
        self.list(sql).first().expect("a row").parse().expect("a value of the expected type")
    }
}

pub(crate) fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}
