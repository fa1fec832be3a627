use std::time::{Duration, Instant};

/// How long anything may take. Generous, since tests share a machine; a passing test never waits it out.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// The one way to wait: on state, with a deadline.
#[track_caller]
pub fn until(what: &str, done: impl FnMut() -> bool) {
    within(PATIENCE, what, done);
}

#[track_caller]
pub(crate) fn within(limit: Duration, what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < limit, "waited {limit:?} in vain until {what}");
        std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
}
