//! Copies of the source's tables, with no global lock.
//!
//! Invariant: every row that is sent comes from a view that contains the plan's position, and is contained in the
//! position that ends its table. In an exact copy the two are the same.
//!
//! - [`bounds`]: positions that are surely before, and surely after, a view.
//! - [`exact`]: views whose position is known, and which keep DDL off their tables.
//! - [`lease`]: serves one plan's tables. [`rows`] reads them, and [`spool`] holds those that have no view.

mod bounds;
mod exact;
mod lease;
mod rows;
mod spool;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::stream::BoxStream;
use parking_lot::Mutex;
use rowbus_model::schema::Database;
use rowbus_model::{Definition, Fault, Point, Result, Scope, Selection, TableName};
use rowbus_mysql::{Conn, Endpoint, catalog, source};
use rowbus_net::{CopyPlan, CopyRequest, Piece, Refusal};
use tokio::time::{Instant, sleep};

use self::lease::{Lease, Origin};

/// A source sends a transaction to its replicas a moment before it counts it as committed.
const CATCH_UP: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(1);

pub struct Copier {
    endpoint: Endpoint,
    carried: Scope,
    leases: Mutex<HashMap<u64, Weak<Lease>>>,
}

/// What a selection holds on the source.
struct Listing {
    databases: Vec<Database>,
    /// Each with an estimate of its rows.
    tables: Vec<(Definition, u64)>,
}

impl Copier {
    pub fn new(endpoint: Endpoint, carried: Scope) -> Self {
        Self { endpoint, carried, leases: Mutex::default() }
    }

    /// The lease lasts as long as the guard.
    pub async fn copy(&self, request: CopyRequest) -> Result<(CopyPlan, Box<dyn Send + Sync>), Refusal> {
        if !request.tables.is_within(&self.carried) {
            return Err(Refusal::NotCarried);
        }
        let mut conn = self.endpoint.connect().await.map_err(Fault::from)?;
        if let Some(wanted) = &request.at_least {
            reach(&mut conn, &wanted.point).await?;
        }
        let (point, listing, origin) = if request.exact {
            let (listing, views) = exact::open(&self.endpoint, conn, &request.tables).await?;
            (views.point.clone(), listing, Origin::Exact(views))
        } else {
            let lower = bounds::lower(&mut conn).await?;
            let tables = catalog::tables(&mut conn, &request.tables).await?;
            let listing = Listing::read(&mut conn, &request.tables, &tables).await?;
            (lower, listing, Origin::Live { endpoint: self.endpoint.clone(), idle: Mutex::new(vec![conn]) })
        };
        let lease = Lease::new(listing.tables.iter().map(|(definition, _)| definition.clone()), origin);
        // Random, so that a lease from before a restart is not taken for a new one.
        let id = fastrand::u64(..);
        let mut leases = self.leases.lock();
        leases.retain(|_, lease| lease.strong_count() > 0);
        leases.insert(id, Arc::downgrade(&lease));
        let plan = CopyPlan { lease: id, position: point.into(), databases: listing.databases, tables: listing.tables };
        Ok((plan, Box::new(lease.guard())))
    }

    pub async fn read(&self, lease: u64, table: TableName) -> Result<BoxStream<'static, Result<Piece>>> {
        let lease = self.leases.lock().get(&lease).and_then(Weak::upgrade);
        lease.ok_or_else(lease::ended)?.read(&table)
    }
}

impl Listing {
    /// `tables` is what [`catalog::tables`] gave for the selection.
    async fn read(conn: &mut Conn, selection: &Selection, tables: &[(TableName, u64)]) -> Result<Self> {
        let estimates: HashMap<_, _> = tables.iter().map(|(name, rows)| (name, *rows)).collect();
        let definitions = catalog::definitions(conn, &names(tables)).await?;
        let with_estimate = |definition: Definition| {
            let rows = estimates[&definition.name];
            (definition, rows)
        };
        let tables = definitions.into_iter().map(with_estimate).collect();
        Ok(Self { databases: catalog::databases(conn, selection).await?, tables })
    }
}

fn names(tables: &[(TableName, u64)]) -> Vec<TableName> {
    tables.iter().map(|(name, _)| name.clone()).collect()
}

/// Returns once the source's head covers the point, as every bound taken afterwards then does.
async fn reach(conn: &mut Conn, wanted: &Point) -> Result<(), Refusal> {
    let deadline = Instant::now() + CATCH_UP;
    loop {
        let (head, _) = source::head(conn).await?;
        if head.covers(wanted) {
            return Ok(());
        }
        if Instant::now() > deadline {
            let diverged = || Refusal::Diverged(format!("the source is at {head}, which lacks part of {wanted}"));
            return Err(if wanted.covers(&head) { Refusal::NotYet } else { diverged() });
        }
        sleep(POLL).await;
    }
}
