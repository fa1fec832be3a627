//! Reads a table into blocks. A primary key that starts with an integer is read in ranges, so that no statement holds a
//! view for long. The ranges do not overlap, and together they span every value.

use rowbus_model::{Block, BlockBuilder, Cell, Definition, Kind, Result, row, value};
use rowbus_mysql::{Conn, Scan, sql};
use tokio::sync::mpsc;

use super::spool::{Extent, Spool};

const RANGE_ROWS: u64 = 50_000;

pub type Client = mpsc::Sender<Block>;

pub enum Sink<'a> {
    Client(&'a Client),
    Spool(&'a mut Spool, &'a mut Vec<Extent>),
}

impl Sink<'_> {
    async fn put(&mut self, block: Block) -> Result<()> {
        match self {
            // If the client has left, the statement is still read to its end, which keeps the view usable.
            Self::Client(client) => drop(client.send(block).await),
            Self::Spool(spool, extents) => extents.push(spool.append(block).await?),
        }
        Ok(())
    }

    fn is_wanted(&self) -> bool {
        !matches!(self, Self::Client(client) if client.is_closed())
    }
}

struct Reader<'a> {
    conn: &'a mut Conn,
    table: &'a Definition,
    block: BlockBuilder,
    sink: Sink<'a>,
}

pub async fn read<'a>(conn: &'a mut Conn, table: &'a Definition, sink: Sink<'a>) -> Result<()> {
    let mut reader = Reader { conn, table, block: BlockBuilder::default(), sink };
    let primary = table.indexes.first().filter(|index| index.is_primary() && table.transactional);
    let is_integer = |column: &usize| matches!(table.columns[*column].kind, Kind::Int { .. });
    match primary.and_then(|index| Some((index.parts.first()?.column.filter(is_integer)?, index.parts.len()))) {
        Some((column, parts)) => reader.read_ranges(column, parts == 1).await?,
        // With no index to choose, rows come in the order of the primary key.
        None => drop(reader.scan("USE INDEX ()", 0).await?),
    }
    if reader.block.is_empty() { Ok(()) } else { reader.sink.put(reader.block.finish()).await }
}

impl Reader<'_> {
    async fn read_ranges(&mut self, column: usize, unique: bool) -> Result<()> {
        let key = sql::ident(&self.table.columns[column].name);
        let mut rest = String::from("FORCE INDEX (PRIMARY) WHERE TRUE");
        while self.sink.is_wanted() {
            let last = if unique {
                self.scan(&format!("{rest} ORDER BY {key} LIMIT {RANGE_ROWS}"), column).await?
            } else {
                // A limit could split the rows that share a value, so the range's end is looked up first.
                let table = sql::table(&self.table.name);
                let probe = format!("SELECT {key} FROM {table} {rest} ORDER BY {key} LIMIT 1 OFFSET {RANGE_ROWS}");
                let found = self.conn.query(probe).await.map_err(|error| Scan::fault(self.table, error))?;
                let last = found.first().and_then(|row| row.parse::<i128>(0));
                let end = last.map(|last| format!("AND {key} <= {last}")).unwrap_or_default();
                self.scan(&format!("{rest} {end} ORDER BY {key}"), column).await?;
                last
            };
            let Some(last) = last else { break };
            rest = format!("FORCE INDEX (PRIMARY) WHERE {key} > {last}");
        }
        Ok(())
    }

    /// Returns the integer in `column` of the row that fills a range, if there are that many.
    async fn scan(&mut self, tail: &str, column: usize) -> Result<Option<i128>> {
        let mut scan = Scan::start(self.conn, self.table, tail).await?;
        let (mut count, mut last) = (0, None);
        while let Some(row) = scan.next().await? {
            count += 1;
            if count == RANGE_ROWS
                && let Cell::Value(bytes) = row::cell(row, column)
            {
                last = Some(value::int(bytes));
            }
            self.block.push(row);
            if self.block.is_full() {
                self.sink.put(self.block.finish()).await?;
            }
        }
        Ok(last)
    }
}
