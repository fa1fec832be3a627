//! From the upstreams into the log.

use std::sync::Arc;
use std::time::Duration;

use rowbus_model::{Fault, Frame, Point, Result, Scope};
use rowbus_net::{Backoff, Event, Feed};

use crate::log::Log;
use crate::session::{End, Session};

const REMEDY: &str = "`rowbus resync snapshot` discards what the Snapshot holds, and copies everything again";

struct Intake<'a> {
    session: &'a Session,
    log: &'a Arc<Log>,
    backoff: Backoff,
    /// Frames are coming, and `status` says so.
    is_following: bool,
}

pub async fn run(session: &Session, log: &Arc<Log>) -> End {
    let mut intake = Intake { session, log, backoff: Backoff::default(), is_following: false };
    loop {
        let feed = session.part.upstreams.feed(log.head(), log.scope());
        match intake.follow(feed).await {
            Ok(Some(end)) => return end,
            Ok(None) => {}
            Err(halt @ Fault::Halt(_)) => return End::Halt(halt),
            Err(fault) => {
                intake.interrupted(fault);
                intake.backoff.wait().await;
            }
        }
    }
}

fn broken(cause: impl std::fmt::Display) -> Option<End> {
    Some(End::Broken(Fault::halt(format!("{cause}. {REMEDY}"))))
}

impl Intake<'_> {
    /// None if it takes a new feed to go on.
    async fn follow(&mut self, mut feed: Feed) -> Result<Option<End>> {
        loop {
            match feed.next().await {
                Ok(Event::Frame { frame, source_now, .. }) => self.take(frame, source_now).await?,
                Ok(Event::Interrupted(fault)) => self.interrupted(fault),
                Ok(Event::TooOld) => {
                    let purged = End::StartOver("the source has purged the binlog that the Snapshot needs");
                    return Ok(self.check_source().await?.or(Some(purged)));
                }
                Ok(Event::Carried) => {
                    if let Some(end) = self.check_source().await? {
                        return Ok(Some(end));
                    }
                    let scope = self.log.scope();
                    let new = self.session.part.scope_under(&self.session.part.upstreams.carried(Some(&scope)).await?);
                    if !(new.covers(&scope) && scope.covers(&new)) {
                        return self.change_scope(new).await.map(|()| None);
                    }
                }
                Err(halt) => return Ok(self.check_source().await.ok().flatten().or_else(|| broken(halt))),
            }
        }
    }

    async fn take(&mut self, frame: Frame, source_now: u64) -> Result<()> {
        let (part, as_of, moves) = (&self.session.part, frame.as_of, !frame.open && frame.before != frame.after);
        if let Some(frame) = self.log.try_append(frame)? {
            let log = self.log.clone();
            self.session.blocking(move || log.append(frame)).await?;
        }
        part.set_source_clock(source_now);
        if moves {
            part.log.send_modify(|_| ());
            part.reporter.set_position(&self.log.head());
        }
        if as_of > 0 && source_now > 0 {
            part.reporter.set_lag(Duration::from_micros(source_now.saturating_sub(as_of)));
        }
        if !std::mem::replace(&mut self.is_following, true) {
            self.backoff.reset();
            part.report(|activity| (activity.following, activity.intake_fault) = (true, None));
        }
        Ok(())
    }

    fn interrupted(&mut self, fault: Fault) {
        self.is_following = false;
        self.session.part.report(|activity| activity.intake_fault = Some(fault));
    }

    /// Another server will do only if GTIDs prove that it has all our transactions, as after a failover.
    async fn check_source(&self) -> Result<Option<End>> {
        let part = &self.session.part;
        let theirs = part.upstreams.carried(None).await?.source;
        let ours = part.source.lock().clone();
        let Some(ours) = ours.filter(|ours| *ours != theirs && !theirs.is_empty()) else { return Ok(None) };
        let head = self.log.head();
        let upstream = part.upstreams.fresh_head().await.map_err(|fault| Fault::retry(fault.to_string()))?;
        let has_history = matches!(&head.point, Point::Gtid(set) if set.ranges().next().is_some());
        if has_history && upstream.position.is_some_and(|position| position.covers(&head)) {
            return Ok(None);
        }
        Ok(broken(format_args!(
            "{} holds rows of the server {ours}, and the source is now {theirs}. Check `source` and `dir`",
            part.store.folder().display()
        )))
    }

    async fn change_scope(&self, scope: Scope) -> Result<()> {
        tracing::info!(tables = %scope, "the Snapshot's tables have changed");
        let log = self.log.clone();
        self.session.blocking(move || log.set_scope(scope)).await?;
        self.session.part.log.send_modify(|_| ());
        self.session.part.shelf.work.notify_one();
        Ok(())
    }
}
