//! Brings stale tables to a copy, several at a time.
//!
//! | on the target | what happens |
//! | --- | --- |
//! | no table, or an empty one | it is created and loaded, and gets its plain indexes afterwards |
//! | a table with rows | only the rows that differ are written |
//! | a table of other columns | a new one is loaded beside it, and takes its place |
//!
//! No table is emptied. Each step starts from what it finds, so a load that was cut off can simply run again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::TryStreamExt;
use futures::future::try_join_all;
use parking_lot::Mutex;
use rowbus_model::{Definition, Fault, Result, Row, TableName};
use rowbus_net::{Copy, Progress, Tier};
use tokio::task::JoinSet;

use crate::batch::{Merge, Step, Write};
use crate::board::Replicator;
use crate::diff::Wanted;
use crate::target::{Catalog, Failure, Mending, Table, Writer, has_rows};

const TRANSACTION_BYTES: usize = 8 << 20;
const ROWS_TO_SHARE: u64 = 100_000;
const ROWS_A_REPAIR: usize = 100_000;

pub struct Job {
    /// Into the copy's plan.
    pub index: usize,
    pub existing: Option<Arc<Table>>,
    pub replace: bool,
    /// See [`Entry`](crate::ledger::Entry).
    pub inherited: Option<BTreeSet<String>>,
}

pub struct Load {
    pub replicator: Arc<Replicator>,
    pub catalog: Catalog,
    pub copy: Arc<Copy>,
    pub tier: Tier,
    pub epoch: u64,
}

struct Shared {
    load: Load,
    progress: Progress,
    estimated_rows: u64,
    /// The largest last.
    jobs: Mutex<Vec<Job>>,
    parents: BTreeSet<TableName>,
    /// Foreign keys wait for the end when a table may yet change its columns or indexes, which they depend on.
    keys_last: bool,
}

impl Load {
    /// Returns the number of rows written to each table.
    pub async fn run(self, mut jobs: Vec<Job>) -> Result<BTreeMap<TableName, u64>> {
        let (replicator, copy) = (self.replicator.clone(), self.copy.clone());
        let tables = &copy.plan.tables;
        jobs.sort_by_key(|job| tables[job.index].1);
        let mut conn = replicator.target.connect().await?;
        replicator.target.enlist(&mut conn, 0).await?;
        for job in &jobs {
            let Some(existing) = &job.existing else { continue };
            let mut mending = Mending { conn: &mut conn, source: &tables[job.index].0 };
            match job.replace {
                true => mending.drop_foreign_keys(&existing.definition).await?,
                false => mending.drop_surplus(&existing.definition, job.inherited.as_ref()).await?,
            }
        }

        let loaders = replicator.config.loaders().min(jobs.len());
        let keys = tables.iter().flat_map(|(table, _)| &table.foreign_keys);
        let parents: BTreeSet<_> = keys.map(|key| key.parent.clone()).collect();
        let is_old_parent = |job: &Job| job.existing.as_ref().is_some_and(|table| parents.contains(table.name()));
        let estimated_rows = tables.iter().map(|(_, rows)| rows).sum();
        let shared = Arc::new(Shared {
            progress: replicator.reporter.progress(estimated_rows),
            estimated_rows,
            keys_last: jobs.iter().any(|job| job.replace || is_old_parent(job)),
            parents,
            jobs: Mutex::new(jobs),
            load: self,
        });
        let mut workers: JoinSet<_> = (1..=loaders).map(|slot| shared.clone().work(slot as u8)).collect();
        let mut written = BTreeMap::new();
        while let Some(done) = workers.join_next().await {
            written.extend(done.map_err(|error| Fault::retry(error.to_string()))??);
        }
        for (source, _) in tables.iter().filter(|(source, _)| shared.keys_last && !source.foreign_keys.is_empty()) {
            let table = shared.load.catalog.table(&mut conn, &source.name).await?;
            Mending { conn: &mut conn, source }.add_missing(&table.definition, true).await?;
        }
        Ok(written)
    }
}

impl Shared {
    async fn work(self: Arc<Self>, slot: u8) -> Result<Vec<(TableName, u64)>> {
        let Replicator { target, name, .. } = &*self.load.replicator;
        let mut writer = target.writer().await?;
        target.enlist(&mut writer.conn, slot).await?;
        let mut written = Vec::new();
        while let Some(job) = { self.jobs.lock().pop() } {
            let (source, estimate) = &self.load.copy.plan.tables[job.index];
            let rows = self.table(&mut writer, source, *estimate, &job).await.map_err(|failure| match failure {
                Failure::Fault(fault) => fault,
                Failure::Refused(why) => {
                    Fault::halt(format!("{why}. Mend the table there, then run `rowbus resume {name}`"))
                }
                Failure::EventsRefused(why) => target.stop_using_events(&why),
                Failure::CannotCascade(table) => Fault::retry(format!("a foreign key holds {table}")),
            });
            written.push((source.name.clone(), rows.map_err(|f| f.during(format_args!("copying {}", source.name)))?));
        }
        Ok(written)
    }

    async fn table(&self, writer: &mut Writer, source: &Definition, estimate: u64, job: &Job) -> Result<u64, Failure> {
        let catalog = &self.load.catalog;
        let mut mending = Mending { conn: &mut writer.conn, source };
        let name = if job.replace { mending.shadow() } else { source.name.clone() };
        let is_new = job.replace || job.existing.is_none();
        if is_new {
            // A child's foreign key needs its index in the parent from the start.
            let estimate = if self.parents.contains(&source.name) { 0 } else { estimate };
            mending.create(&name, estimate, !self.keys_last).await?;
        }
        let mut table = catalog.table(&mut writer.conn, &name).await?;
        let wanted = Wanted::new(&self.load.copy, source, &table)?;
        let written = match is_new || !has_rows(&mut writer.conn, &name).await? {
            true => self.fill(writer, &wanted, estimate).await?,
            false => self.repair(writer, &wanted).await?,
        };
        if job.replace {
            Mending { conn: &mut writer.conn, source }.swap_in(&name).await?;
            table = catalog.table(&mut writer.conn, &source.name).await?;
        }
        Mending { conn: &mut writer.conn, source }.add_missing(&table.definition, !self.keys_last).await?;
        Ok(written)
    }

    /// A table that is much of the copy gets as much of the connections. They take turns at stretches of its rows.
    async fn fill(&self, writer: &mut Writer, wanted: &Wanted<'_>, estimate: u64) -> Result<u64, Failure> {
        let Replicator { target, config, .. } = &*self.load.replicator;
        let divisible = estimate >= ROWS_TO_SHARE && wanted.table.definition.transactional;
        let share = if divisible { config.loaders() as u64 * estimate / self.estimated_rows } else { 1 };
        let mut helpers = try_join_all((1..share).map(|_| target.writer())).await?;
        let blocks = tokio::sync::Mutex::new(wanted.blocks().await?);
        let fill = async |writer: &mut Writer| {
            let mut written = 0;
            loop {
                let (mut rows, mut bytes) = (Vec::new(), 0);
                let mut blocks = blocks.lock().await;
                while bytes < TRANSACTION_BYTES
                    && let Some(block) = blocks.try_next().await?
                {
                    bytes += block.iter().map(|row| row.len() + size_of::<Row>()).sum::<usize>();
                    rows.extend(block);
                }
                drop(blocks);
                let count = rows.len() as u64;
                if count == 0 {
                    return Ok::<_, Failure>(written);
                }
                written +=
                    self.write(writer, vec![Step { table: wanted.table.clone(), write: Write::Insert(rows) }]).await?;
                writer.finish().await?;
                self.progress.add(count);
            }
        };
        let fills: Vec<_> = helpers.iter_mut().chain([writer]).map(&fill).collect();
        Ok(try_join_all(fills).await?.into_iter().sum())
    }

    async fn repair(&self, writer: &mut Writer, wanted: &Wanted<'_>) -> Result<u64, Failure> {
        let differences = wanted.compare(&mut writer.conn, None, &self.progress).await?;
        let mut written = 0;
        // A unique value may move to a row of another bin, so every bin's deletes go before any insert.
        for inserts in [false, true] {
            for bin in 0..differences.bins {
                let mut nets = differences.in_bin(bin)?.peekable();
                while nets.peek().is_some() {
                    let mut merge = Merge::new(wanted.table.clone());
                    nets.by_ref().take(ROWS_A_REPAIR).for_each(|net| merge.add(net.before, net.after));
                    let steps = merge.into_steps().filter(|step| matches!(step.write, Write::Insert(_)) == inserts);
                    written += self.write(writer, steps.collect()).await?;
                }
                // A small repair is one transaction.
                if differences.bins > 1 {
                    writer.finish().await?;
                }
            }
        }
        writer.finish().await?;
        Ok(written)
    }

    async fn write(&self, writer: &mut Writer, steps: Vec<Step>) -> Result<u64, Failure> {
        let rows = steps.iter().map(Step::rows).sum::<usize>() as u64;
        if rows > 0 {
            writer.begin_as_owner(self.load.epoch);
            writer.write(&steps).await?;
            self.load.replicator.reporter.add_rows(self.load.tier, rows);
        }
        Ok(rows)
    }
}
