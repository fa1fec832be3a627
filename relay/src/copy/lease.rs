//! Serves the tables of one plan. Each read is a task, which ends with its table or with the lease.

use std::collections::HashMap;
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt};
use parking_lot::Mutex;
use rowbus_model::{Definition, Fault, Point, Result, TableName};
use rowbus_mysql::{Conn, Endpoint};
use rowbus_net::Piece;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::bounds;
use super::exact::Views;
use super::rows::{self, Client, Sink};
use super::spool::Spool;

/// How far a read may run ahead of its client.
const BLOCKS_AHEAD: usize = 4;

pub enum Origin {
    /// Each statement has a view of its own.
    Live {
        endpoint: Endpoint,
        idle: Mutex<Vec<Conn>>,
    },
    Exact(Views),
}

pub struct Lease {
    tables: HashMap<TableName, Arc<Definition>>,
    origin: Origin,
    end: CancellationToken,
}

pub fn ended() -> Fault {
    Fault::retry("the copy's lease has ended")
}

impl Lease {
    pub fn new(tables: impl Iterator<Item = Definition>, origin: Origin) -> Arc<Self> {
        let tables = tables.map(|table| (table.name.clone(), Arc::new(table))).collect();
        Arc::new(Self { tables, origin, end: CancellationToken::new() })
    }

    /// Ends the lease when dropped. Its connections close with the last read.
    pub fn guard(self: Arc<Self>) -> impl Send + Sync {
        (self.end.clone().drop_guard(), self)
    }

    pub fn read(self: Arc<Self>, name: &TableName) -> Result<BoxStream<'static, Result<Piece>>> {
        let table = self.tables.get(name).cloned().ok_or_else(|| Fault::halt(format!("{name} is not in this copy")))?;
        let (client, mut pieces) = mpsc::channel(BLOCKS_AHEAD);
        let task = tokio::spawn(async move {
            self.end.run_until_cancelled(self.send(&table, &client)).await.unwrap_or_else(|| Err(ended()))
        });
        let last = async { task.await.map_err(|_| ended())?.map(|point| Piece::End(point.into())) };
        let blocks = stream::poll_fn(move |context| pieces.poll_recv(context)).map(|block| Ok(Piece::Rows(block)));
        Ok(blocks.chain(stream::once(last)).boxed())
    }

    /// Returns a point that contains the rows.
    async fn send(&self, table: &Definition, client: &Client) -> Result<Point> {
        match &self.origin {
            Origin::Live { endpoint, idle } => send_live(endpoint, idle, table, client).await,
            Origin::Exact(views) => {
                // A view that has failed cannot be opened again, and other reads may be waiting for it.
                send_exact(views, table, client).await.inspect_err(|_| self.end.cancel())?;
                Ok(views.point.clone())
            }
        }
    }
}

async fn send_live(endpoint: &Endpoint, idle: &Mutex<Vec<Conn>>, table: &Definition, client: &Client) -> Result<Point> {
    let spare = idle.lock().pop();
    let mut conn = match spare {
        Some(conn) => conn,
        None => endpoint.connect().await?,
    };
    // The server's default might show uncommitted rows.
    conn.execute("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ").await?;
    let (mut spool, mut extents) = (Spool::default(), Vec::new());
    if table.transactional {
        rows::read(&mut conn, table, Sink::Client(client)).await?;
    } else {
        // Reading such a table locks out its writers, so a slow client must not set the pace.
        extents = spool.fill(&mut conn, table).await?;
    }
    let upper = bounds::upper(&mut conn).await?;
    idle.lock().push(conn);
    spool.send(&extents, client).await?;
    Ok(upper)
}

async fn send_exact(views: &Views, table: &Definition, client: &Client) -> Result<()> {
    if let Some(extents) = views.spooled.get(&table.name) {
        return views.spool.send(extents, client).await;
    }
    let _permit = views.free.acquire().await.map_err(|_| ended())?;
    let mut view = views.idle.lock().pop().ok_or_else(ended)?;
    rows::read(&mut view, table, Sink::Client(client)).await?;
    views.idle.lock().push(view);
    Ok(())
}
