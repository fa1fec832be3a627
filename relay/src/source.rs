//! The source as the rest of the Relay sees it: checked connections, and its newest position and clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rowbus_model::{Fault, Point, Result, TxId, Vendor};
use rowbus_mysql::{Conn, Endpoint};
use rowbus_net::Refusal;

use crate::checks;

/// How long the source may take over anything that costs it no work.
const PATIENCE: Duration = Duration::from_secs(10);

/// At `clock`, the source had committed nothing beyond `point`.
#[derive(Debug)]
pub struct Sample {
    pub point: Point,
    /// Microseconds since 1970.
    pub clock: u64,
    pub identity: String,
    /// When the source was last found to have lost transactions, as after a reset.
    pub rewound_at: Option<Instant>,
    taken: Instant,
}

pub struct Source {
    endpoint: Endpoint,
    kept: tokio::sync::Mutex<Option<Conn>>,
    latest: Mutex<Option<Arc<Sample>>>,
}

/// Gives up on a source that does not answer.
pub async fn promptly<T, E: From<Fault>>(work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    let silent = |_| Fault::retry(format!("the source has not answered for {} seconds", PATIENCE.as_secs()));
    tokio::time::timeout(PATIENCE, work).await.map_err(silent)?
}

impl Source {
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, kept: Default::default(), latest: Default::default() }
    }

    /// A new connection that has passed the checks.
    pub async fn connect(&self) -> Result<Conn> {
        let mut conn = self.endpoint.connect().await?;
        promptly(checks::run(&mut conn)).await?;
        Ok(conn)
    }

    /// Asks the source now, in one round trip.
    pub async fn sample(&self) -> Result<Arc<Sample>> {
        let mut kept = self.kept.lock().await;
        // Taken out meanwhile, so that a caller who leaves half-way does not leave an answer behind.
        if let Some(mut conn) = kept.take()
            && let Ok(sample) = self.sample_on(&mut conn).await
        {
            *kept = Some(conn);
            return Ok(sample);
        }
        let mut conn = self.connect().await?;
        let sample = self.sample_on(&mut conn).await?;
        *kept = Some(conn);
        Ok(sample)
    }

    async fn sample_on(&self, conn: &mut Conn) -> Result<Arc<Sample>> {
        let (point, clock) = promptly(rowbus_mysql::source::head(conn)).await?;
        let (identity, taken) = (conn.server().identity.clone(), Instant::now());
        let rewound_at =
            self.latest().and_then(|last| if point.covers(&last.point) { last.rewound_at } else { Some(taken) });
        let sample = Arc::new(Sample { point, clock, identity, rewound_at, taken });
        *self.latest.lock() = Some(sample.clone());
        Ok(sample)
    }

    pub fn latest(&self) -> Option<Arc<Sample>> {
        self.latest.lock().clone()
    }

    /// An estimate of the source's clock; 0 until it has answered once.
    pub fn now(&self) -> u64 {
        self.latest.lock().as_ref().map_or(0, |sample| sample.clock + sample.taken.elapsed().as_micros() as u64)
    }

    /// Refuses a point that holds transactions which the source does not.
    pub async fn admit(&self, point: &Point) -> Result<(), Refusal> {
        if self.sample().await?.point.covers(point) {
            return Ok(());
        }
        let mut conn = self.connect().await?;
        // In this order, a transaction that commits meanwhile is in one or the other.
        let (server_id, committing) = promptly(id_and_committing(&mut conn)).await?;
        let head = self.sample().await?;
        let mut logged = head.point.clone();
        committing.iter().for_each(|id| logged.advance(id));
        if logged.covers(point) {
            return Ok(());
        }
        if may_still_arrive(point, &head, server_id) && promptly(checks::is_replica(&mut conn)).await? {
            return Err(Refusal::NotYet);
        }
        Err(Refusal::Diverged(format!(
            "the source is at `{}`, which does not include `{point}`: it is another server, or it was reset or \
             restored, or its gtid_mode was changed",
            head.point
        )))
    }
}

/// The server's id, and the GTIDs that readers of its binlog may have although they do not count as committed yet.
/// Under semi-synchronous replication that can last long.
async fn id_and_committing(conn: &mut Conn) -> Result<(u32, Vec<TxId>)> {
    let owned = if conn.server().vendor == Vendor::MySql { "@@global.gtid_owned" } else { "''" };
    let row = conn.query_row(format!("SELECT @@global.server_id, {owned}")).await?;
    Ok((row.parse(0).unwrap_or(0), owned_ids(row.text(1))))
}

/// Reads `UUID:5#THREAD:6#THREAD,UUID:TAG:1#THREAD`.
fn owned_ids(text: &str) -> Vec<TxId> {
    let mut ids = Vec::new();
    for entry in text.split(',') {
        let mut fields = entry.trim().split(':');
        let (uuid, mut tag) = (fields.next().unwrap_or_default(), String::new());
        for field in fields {
            match field.split_once('#') {
                Some((number, _)) => ids.extend(format!("{uuid}:{tag}{number}").parse()),
                None => tag = format!("{field}:"),
            }
        }
    }
    ids
}

/// Whether all that the source lacks of `point` was written by other servers.
fn may_still_arrive(point: &Point, head: &Sample, server_id: u32) -> bool {
    match (point, &head.point) {
        (Point::Gtid(wanted), Point::Gtid(held)) => wanted.ranges().all(|(source, ranges)| {
            !source.to_string().starts_with(&head.identity)
                || ranges.last().is_none_or(|(_, last)| held.contains(source, *last))
        }),
        (Point::Maria(wanted), Point::Maria(held)) => wanted.iter().all(|(domain, wanted)| match held.get(domain) {
            Some(held) if held.1 >= wanted.1 => held.1 > wanted.1 || held == wanted,
            _ => wanted.0 != server_id,
        }),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owned_gtids_are_read_without_their_threads() {
        let uuid = "0a0a0a0a-1111-4111-8111-000000000001";
        let expected = ["5", "6", "left:1"].map(|id| format!("{uuid}:{id}").parse().unwrap());
        assert_eq!(owned_ids(&format!("{uuid}:5#11:6#12,\n{uuid}:left:1#13")), expected);
        assert_eq!(owned_ids(""), []);
    }

    #[test]
    fn only_the_transactions_of_other_servers_may_still_arrive() {
        let [own, other] = ["0a0a0a0a-1111-4111-8111-000000000001", "0b0b0b0b-1111-4111-8111-000000000002"];
        let may_arrive = |wanted: &str, held: &str| {
            let head = Sample {
                point: held.parse().unwrap(),
                clock: 0,
                identity: own.into(),
                rewound_at: None,
                taken: Instant::now(),
            };
            may_still_arrive(&wanted.parse().unwrap(), &head, 1)
        };
        assert!(may_arrive(&format!("{own}:1-3,{other}:1-9"), &format!("{own}:1-3,{other}:1-4")));
        assert!(!may_arrive(&format!("{own}:1-4"), &format!("{own}:1-3")));
        assert!(may_arrive("0-2-9", "0-2-4"));
        assert!(!may_arrive("0-1-9", "0-1-4"));
        assert!(!may_arrive("0-2-4", "0-3-4"));
        assert!(!may_arrive("binlog.000002:4", "binlog.000001:4"));
    }
}
