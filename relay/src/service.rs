//! The calls that a Relay answers.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use rowbus_model::{Fault, Frame, Patterns, Result, Scope, Selection, TableName};
use rowbus_mysql::catalog;
use rowbus_net::{Backoff, Bus, Context, CopyPlan, CopyRequest, Delivery, Head, Piece, Refusal, Subscription};

use crate::Config;
use crate::backfill::{Backfill, Backfills};
use crate::binlog::Filter;
use crate::copy::Copier;
use crate::health::{Health, Link};
use crate::live::Live;
use crate::queue::Cursor;
use crate::source::{Sample, Source};

/// A little under a heartbeat, so that each heartbeat of an idle source carries a new reading of its clock.
const SAMPLE_EVERY: Duration = Duration::from_millis(900);

/// Subscribers learn within this time that the source has lost transactions. Until then they would look caught up.
const REWIND_NOTICE: Duration = Duration::from_secs(2);

pub struct Relay {
    patterns: Patterns,
    filter: Filter,
    source: Arc<Source>,
    health: Arc<Health>,
    live: Arc<Live>,
    backfills: Backfills,
    copier: Copier,
}

/// Where one subscription's frames come from.
enum Supply {
    Queue(Cursor),
    Backfill(Backfill),
    /// A short backfill that goes on in the queue.
    Bridge(Backfill, Arc<Live>),
}

impl Supply {
    async fn next(&mut self) -> Result<Option<Frame>, Refusal> {
        loop {
            *self = match self {
                Self::Queue(cursor) => return cursor.next().await.map(Some),
                Self::Backfill(backfill) => return backfill.next().await,
                Self::Bridge(backfill, live) => match backfill.next().await? {
                    Some(frame) => return Ok(Some(frame)),
                    None => Self::Queue(live.join(backfill.position().clone())?),
                },
            };
        }
    }
}

impl Relay {
    pub fn new(config: Config, context: &Context) -> Self {
        let endpoint = config.source.with_files(&context.folder, config.password_file.as_deref());
        let patterns = config.tables.unwrap_or_default();
        let filter = Filter { tables: Scope::from(patterns.clone()), skip: config.skip.into() };
        let source = Arc::new(Source::new(endpoint.clone()));
        let health = Arc::new(Health::new(context.reporter.clone()));
        let live = Arc::new(Live::new(source.clone(), health.clone(), filter.clone(), config.buffer.as_u64()));
        Self {
            backfills: Backfills::new(source.clone(), live.clone()),
            copier: Copier::new(endpoint, filter.tables.clone()),
            patterns,
            filter,
            source,
            health,
            live,
        }
    }

    /// Keeps the source's position and clock fresh, and the state true, with or without subscribers.
    pub async fn watch_source(&self) -> Infallible {
        let mut backoff = Backoff::default();
        let mut has_warned = false;
        while self.health.halted().is_none() {
            if self.sample().await.is_err() {
                backoff.wait().await;
                continue;
            }
            backoff.reset();
            has_warned = has_warned || self.warn_of_unmatched_patterns().await.is_ok();
            tokio::time::sleep(SAMPLE_EVERY).await;
        }
        std::future::pending().await
    }

    async fn sample(&self) -> Result<Arc<Sample>> {
        let sample = self.source.sample().await;
        self.health.report(Link::Control, sample.as_ref().err().cloned());
        match &sample {
            Ok(sample) => self.live.note(sample),
            Err(halt @ Fault::Halt(_)) => self.live.halt(halt.clone()),
            Err(Fault::Retry(_)) => {}
        }
        sample
    }

    async fn warn_of_unmatched_patterns(&self) -> Result<()> {
        let mut conn = self.source.connect().await?;
        let tables = catalog::tables(&mut conn, &self.filter.tables.clone().into()).await?;
        for pattern in self.patterns.unmatched(&tables.into_iter().map(|(name, _)| name).collect::<Vec<_>>()) {
            tracing::warn!("`{pattern}` matches no table of the source yet");
        }
        Ok(())
    }

    /// Before the first copy a missing database is most likely a slip. Later it may simply have been dropped.
    async fn require_named_databases(&self, tables: &Selection) -> Result<()> {
        let mut named = self.patterns.named_databases();
        named.retain(|name| tables.reaches(name));
        if named.is_empty() {
            return Ok(());
        }
        let found = catalog::databases(&mut self.source.connect().await?, tables).await?;
        match named.into_iter().find(|name| !found.iter().any(|database| database.name == *name)) {
            None => Ok(()),
            Some(name) => Err(Fault::halt(format!(
                "database `{name}` does not exist on the source, or the account may not see it: correct `tables`, \
                 create it or grant SELECT on it, then restart rowbus"
            ))),
        }
    }

    async fn supply(&self, request: Subscription) -> Result<Supply, Refusal> {
        let Subscription { from, tables, backfill } = request;
        let filter = Filter { tables, ..self.filter.clone() };
        if backfill {
            return self.backfills.start(from, filter).map(Supply::Backfill);
        }
        if self.health.halted().is_none() && !self.live.position().is_some_and(|end| end.covers(&from)) {
            self.source.admit(&from.point).await?;
        }
        let cursor = self.live.join(from.clone())?;
        if self.live.was_just_missed_by(&from)
            && let Ok(bridge) = self.backfills.start(from, filter)
        {
            return Ok(Supply::Bridge(bridge, self.live.clone()));
        }
        Ok(Supply::Queue(cursor))
    }
}

#[rowbus_net::async_trait]
impl Bus for Relay {
    async fn head(&self, fresh: bool) -> Result<Head> {
        let known = self.source.latest().filter(|_| !fresh);
        let sample = match known {
            None if self.health.halted().is_none() => self.sample().await.map(Some),
            _ => Ok(self.source.latest()),
        };
        let halted = self.health.halted();
        let sample = if halted.is_some() { self.source.latest() } else { sample? };
        let rewound_at = sample.as_ref().and_then(|sample| sample.rewound_at);
        if fresh && halted.is_none() && rewound_at.is_some_and(|at| at.elapsed() < REWIND_NOTICE) {
            return Err(Fault::retry("the source's position has just gone back"));
        }
        let asked = sample.as_ref().map(|sample| sample.point.clone().into());
        Ok(Head {
            position: if fresh && halted.is_none() { asked } else { self.live.position().or(asked) },
            carried: self.filter.tables.clone(),
            source: sample.map(|sample| sample.identity.clone()).unwrap_or_default(),
            halted,
        })
    }

    async fn subscribe(&self, request: Subscription) -> Result<BoxStream<'static, Result<Delivery, Refusal>>, Refusal> {
        if !self.filter.tables.covers(&request.tables) {
            return Err(Refusal::NotCarried);
        }
        let mut supply = self.supply(request).await?;
        // Most refusals show only once the source has been asked, and belong in the answer.
        let first = supply.next().await?;
        let rest =
            stream::try_unfold(
                supply,
                |mut supply| async move { Ok(supply.next().await?.map(|frame| (frame, supply))) },
            );
        let source = self.source.clone();
        let frames = stream::iter(first.map(Ok)).chain(rest);
        Ok(frames.map_ok(move |frame| Delivery { frame, source_now: source.now() }).boxed())
    }

    async fn copy(&self, request: CopyRequest) -> Result<(CopyPlan, Box<dyn Send + Sync>), Refusal> {
        if self.source.latest().is_none() && self.health.halted().is_none() {
            self.sample().await?;
        }
        if let Some(why) = self.health.halted() {
            return Err(Fault::Halt(why).into());
        }
        if request.tables.scope.is_some() && request.tables.but_not.is_none() && request.at_least.is_none() {
            self.require_named_databases(&request.tables).await?;
        }
        self.copier.copy(request).await
    }

    async fn read(&self, lease: u64, table: TableName) -> Result<BoxStream<'static, Result<Piece>>> {
        self.copier.read(lease, table).await
    }
}
