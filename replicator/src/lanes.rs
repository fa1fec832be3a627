//! The lanes: one task and one target connection each, applying their shares of the batches in order.

use std::collections::VecDeque;

use rowbus_model::{Fault, Position, TxId};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::batch::{Batch, Step};
use crate::cursor::Mark;
use crate::target::{Failure, Target};

const ROWS_TO_PREFETCH: usize = 1000;

struct Job {
    steps: Vec<Step>,
    /// None leaves the target's transaction open, in the middle of a large one.
    commit: Option<Position>,
    /// It goes to the target in one round trip with the commit before it.
    small: bool,
    /// One row a statement, so that a failure names its row.
    singly: bool,
}

/// A batch that has been handed to the lanes.
#[derive(Debug)]
pub struct Flight {
    /// None in the middle of a transaction.
    pub end: Option<Mark>,
    /// Whether every table is up to date once it has landed.
    pub complete: bool,
    pub rows_from: [u64; 3],
    singly: bool,
    extent: Option<Extent>,
    lanes_left: Vec<usize>,
}

impl Flight {
    pub fn new(end: Option<Mark>, complete: bool, rows_from: [u64; 3], singly: bool) -> Self {
        Self { end, complete, rows_from, singly, extent: None, lanes_left: Vec::new() }
    }
}

/// The transactions of a batch.
#[derive(Debug, Clone)]
pub struct Extent {
    pub transactions: usize,
    pub last: TxId,
    pub singly: bool,
}

pub struct Refusal {
    pub failure: Failure,
    pub batch: Option<Extent>,
}

struct Lane {
    jobs: mpsc::UnboundedSender<Job>,
    /// As far as its checkpoint has been asked to go.
    saved: Option<Position>,
    open: bool,
}

pub struct Lanes {
    lanes: Vec<Lane>,
    flights: VecDeque<Flight>,
    /// For a single lane. Several wait for the disk side by side anyway.
    prefetch: Option<mpsc::Sender<Vec<Step>>>,
    results: mpsc::UnboundedReceiver<(usize, Result<(), Failure>)>,
    _tasks: JoinSet<()>,
}

impl Lanes {
    pub fn start(target: &Target, epoch: u64, count: usize) -> Self {
        let (report, results) = mpsc::unbounded_channel();
        let mut tasks = JoinSet::new();
        let prefetch = (count == 1).then(|| {
            let (prefetch, batches) = mpsc::channel(1);
            tasks.spawn(target.clone().prefetch(batches));
            prefetch
        });
        let start = |number| {
            let (jobs, queue) = mpsc::unbounded_channel();
            let (target, report) = (target.clone(), report.clone());
            tasks.spawn(async move {
                let done = || report.send((number, Ok(()))).unwrap_or_default();
                if let Err(failure) = run_lane(&target, epoch, number, queue, done).await {
                    report.send((number, Err(failure))).unwrap_or_default();
                }
            });
            Lane { jobs, saved: None, open: false }
        };
        Self { lanes: (0..count).map(start).collect(), flights: VecDeque::new(), prefetch, results, _tasks: tasks }
    }

    pub fn count(&self) -> usize {
        self.lanes.len()
    }

    pub fn in_flight(&self) -> usize {
        self.flights.len()
    }

    pub fn some_idle(&self) -> bool {
        (0..self.count()).any(|lane| self.flights.iter().all(|flight| !flight.lanes_left.contains(&lane)))
    }

    /// Notes that every checkpoint was just written.
    pub fn saved_at(&mut self, position: &Position) {
        self.lanes.iter_mut().for_each(|lane| lane.saved = Some(position.clone()));
    }

    pub fn all_saved_at(&self, position: &Position) -> bool {
        self.lanes.iter().all(|lane| lane.saved.as_ref() == Some(position))
    }

    /// A lane with nothing to write keeps its older checkpoint, which is as true.
    pub fn dispatch(&mut self, batch: Batch, mut flight: Flight) {
        let (small, singly) = (batch.is_small(), flight.singly);
        flight.extent = batch.last.map(|last| Extent { transactions: batch.transactions, last, singly });
        let commit = flight.end.as_ref().map(|end| &end.position);
        for (number, (lane, share)) in self.lanes.iter_mut().zip(batch.shares).enumerate() {
            if share.is_empty() && !(lane.open && commit.is_some()) {
                continue;
            }
            (lane.open, lane.saved) = (commit.is_none(), commit.cloned());
            // Sorted here, while the lane is busy with the batch before.
            let steps = share.into_steps();
            if let Some(prefetch) = self.prefetch.as_ref().filter(|_| batch.rows >= ROWS_TO_PREFETCH) {
                prefetch.try_reserve().into_iter().for_each(|room| room.send(steps.clone()));
            }
            let job = Job { steps, commit: commit.cloned(), small, singly };
            // A lane that is gone has already reported why.
            lane.jobs.send(job).unwrap_or_default();
            flight.lanes_left.push(number);
        }
        self.flights.push_back(flight);
    }

    /// The oldest batch, if every lane is done with it.
    pub fn landed(&mut self) -> Option<Flight> {
        self.flights.pop_front_if(|flight| flight.lanes_left.is_empty())
    }

    /// Waits for one lane to finish a job. A failure comes with the batch that it was in. Cancel-safe.
    pub async fn progress(&mut self) -> Result<(), Refusal> {
        let Some((lane, result)) = self.results.recv().await else {
            return Err(Refusal { failure: Fault::retry("the lanes have stopped").into(), batch: None });
        };
        let flight = self.flights.iter_mut().find(|flight| flight.lanes_left.contains(&lane));
        match result {
            Ok(()) => flight.into_iter().for_each(|flight| flight.lanes_left.retain(|&other| other != lane)),
            Err(failure) => return Err(Refusal { failure, batch: flight.and_then(|flight| flight.extent.clone()) }),
        }
        Ok(())
    }
}

async fn run_lane(
    target: &Target,
    epoch: u64,
    number: usize,
    mut jobs: mpsc::UnboundedReceiver<Job>,
    done: impl Fn(),
) -> Result<(), Failure> {
    let mut writer = target.writer().await?;
    let mut next = jobs.recv().await;
    let (mut sequence, mut commit_pending) = (0, false);
    while let Some(job) = next {
        let steps = job.steps.into_iter();
        let (undoable, lasting): (Vec<_>, Vec<_>) = steps.partition(|step| step.table.definition.transactional);
        writer.singly = job.singly;
        let written = async {
            // With GTIDs, MySQL refuses a write to MyISAM in a transaction that has written to InnoDB.
            writer.write(&lasting).await?;
            if job.commit.is_some() || !undoable.is_empty() {
                writer.advance(epoch, number, sequence, job.commit.as_ref());
                sequence += 1;
            }
            writer.write(&undoable).await?;
            writer.settle().await
        };
        let written = written.await;
        if std::mem::take(&mut commit_pending) && !writer.is_committing() {
            done();
        }
        written?;
        drop((undoable, lasting));

        next = jobs.try_recv().ok();
        if job.commit.is_some() {
            writer.commit();
            commit_pending = next.as_ref().is_some_and(|next| next.small);
        }
        if !commit_pending {
            writer.settle().await?;
            done();
        }
        if next.is_none() {
            next = jobs.recv().await;
        }
    }
    Ok(())
}
