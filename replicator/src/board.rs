//! What the sessions and the commands share.

use std::collections::BTreeMap;
use std::sync::Arc;

use rowbus_model::{Fault, Position, Scope, Selection, TableName, TxId};
use rowbus_net::{Context, Origin, Reporter, Upstreams};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use crate::Config;
use crate::target::Target;

pub struct Replicator {
    pub name: String,
    pub config: Config,
    pub target: Target,
    pub upstreams: Upstreams,
    pub reporter: Reporter,
    pub shutdown: CancellationToken,
    pub board: watch::Sender<Board>,
    /// Ends the session or the halt. The next session carries out the orders.
    pub restart: Notify,
    pub holds: mpsc::Sender<Hold>,
}

impl Replicator {
    pub fn new(name: String, config: Config, context: &Context) -> (Arc<Self>, mpsc::Receiver<Hold>) {
        let endpoint = config.target.clone().with_files(&context.folder, config.password_file.as_deref());
        let (holds, receiver) = mpsc::channel(1);
        let replicator = Self {
            target: Target::new(endpoint, &context.bus, &name),
            upstreams: context.upstreams(config.relays.as_deref(), config.snapshots.as_deref()),
            reporter: context.reporter.clone(),
            shutdown: context.shutdown.clone(),
            board: watch::Sender::default(),
            restart: Notify::new(),
            holds,
            name,
            config,
        };
        (Arc::new(replicator), receiver)
    }

    /// Where copies come from, unless an operator says otherwise.
    pub fn origin(&self) -> Origin {
        if self.upstreams.has_snapshots() { Origin::Snapshot } else { Origin::Relay }
    }
}

#[derive(Default)]
pub struct Board {
    /// Every followed table holds at least this.
    pub complete: Option<Position>,
    /// What the upstreams carried when the session chose its tables.
    pub carried: Scope,
    pub halt: Option<Halt>,
    /// Why a copy that is needed cannot start.
    pub copy_trouble: Option<Fault>,
    pub orders: Vec<Order>,
    /// By the last copy of each table.
    pub rows_written: BTreeMap<TableName, u64>,
}

#[derive(Debug, Clone)]
pub struct Halt {
    pub reason: String,
    /// The transaction that cannot be applied.
    pub at: Option<TxId>,
}

impl Halt {
    pub fn at(id: TxId, why: &str, name: &str) -> Self {
        let reason = format!(
            "{why}, in transaction {id}. To mend the target, run `rowbus verify {name} --repair`; after mending it \
             yourself, `rowbus resume {name}`; to do without the transaction, `rowbus skip {name} --at {id}`"
        );
        Self { reason, at: Some(id) }
    }
}

#[derive(Debug, Clone)]
pub enum Order {
    /// Make these tables, or all, equal to the source in rows and definition.
    Resync {
        tables: Option<Selection>,
        origin: Origin,
    },
    /// Copy a table that could not follow the stream.
    Recopy(TableName),
    Skip {
        id: TxId,
        reason: String,
    },
}

/// Stops the stream, takes it to a given position, and keeps it there until `release` is dropped.
pub struct Hold {
    pub stopped_at: oneshot::Sender<Position>,
    pub go_to: oneshot::Receiver<Position>,
    pub arrived: oneshot::Sender<()>,
    pub release: oneshot::Receiver<()>,
}
