use futures::FutureExt;
use rowbus_model::{Fault, FrameBuilder, Stamp};

use super::*;
use crate::testing::{position, stamp};

/// The transactions after `from`, up to `to`.
fn frame(from: u64, to: u64) -> Frame {
    let mut builder = FrameBuilder::default();
    (from + 1..=to).for_each(|sequence| builder.begin(&stamp(sequence)));
    builder.finish(position(from), position(to), to)
}

fn push_fragments(queue: &Queue, from: u64, parts: std::ops::Range<u32>, last: u32) {
    for part in parts {
        let after = position(from + u64::from(part == last));
        queue.update(|ring| ring.push(Frame { part, open: part != last, after, ..frame(from, from + 1) }));
    }
}

/// The next frame that is no heartbeat, if it is there now.
fn take(cursor: &mut Cursor) -> Result<Option<Frame>, Refusal> {
    Ok(cursor.poll(false)?.filter(|frame| !frame.body.is_empty()))
}

#[test]
fn the_fastest_cursor_misses_nothing_and_the_others_never_skip() {
    let mut evictions = 0;
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (queue, mut end) = (Queue::new(position(1), 20_000), 1);
        let mut readers: Vec<_> = (0..3).map(|_| (queue.cursor(position(1)), position(1))).collect();
        for _ in 0..600 {
            if random.bool() && !queue.ring().is_full() {
                let (from, last_part) = (end, random.u32(0..12));
                if last_part < 4 {
                    end += 1;
                    push_fragments(&queue, from, 0..last_part + 1, last_part);
                } else {
                    end += random.u64(1..4);
                    queue.update(|ring| ring.push(frame(from, end)));
                }
            }
            let at = random.usize(..readers.len()).min(random.usize(..readers.len()));
            match take(&mut readers[at].0) {
                Ok(Some(frame)) => {
                    assert_eq!(frame.before, readers[at].1, "seed {seed}");
                    readers[at].1 = frame.after;
                }
                Ok(None) => assert_eq!(readers[at].1, position(end), "seed {seed}"),
                Err(refusal) => {
                    assert_eq!(refusal, Refusal::TooOld, "seed {seed}");
                    let (_, slow) = readers.remove(at);
                    assert!(readers.iter().any(|(_, other)| other.covers(&slow)), "seed {seed}");
                    evictions += 1;
                }
            }
        }
    }
    assert!(evictions > 100);
}

#[test]
fn with_no_cursor_the_reader_waits_and_nothing_is_lost() {
    let queue = Queue::new(position(1), 20_000);
    let mut end = 1;
    while queue.wait_for_room().now_or_never().is_some() {
        queue.update(|ring| ring.push(frame(end, end + 1)));
        end += 1;
    }
    assert!(queue.ring().is_left_behind_by(&position(end + 1)));
    assert_eq!(take(&mut queue.cursor(position(1))).unwrap().unwrap().after, position(2));
    assert!(queue.wait_for_room().now_or_never().is_some());
}

#[test]
fn a_subscriber_starts_at_the_first_fragment() {
    let queue = Queue::new(position(1), 1 << 20);
    queue.update(|ring| ring.push(frame(1, 2)));
    push_fragments(&queue, 2, 0..2, 2);
    let first_part = |from| take(&mut queue.cursor(position(from))).unwrap().map(|frame| (frame.part, frame.open));
    assert_eq!(first_part(2), Some((0, true)));
    push_fragments(&queue, 2, 2..3, 2);
    assert_eq!(first_part(2), Some((0, true)));
    assert_eq!(first_part(3), None);
}

#[test]
fn a_cursor_that_is_ahead_waits_and_then_joins() {
    let queue = Queue::new(position(1), 1 << 20);
    let mut cursor = queue.cursor(position(6));
    queue.update(|ring| ring.push(frame(1, 4)));
    assert_eq!(cursor.poll(true).unwrap().unwrap().after, position(6));
    queue.update(|ring| ring.push(frame(4, 8)));
    assert_eq!(take(&mut cursor).unwrap().unwrap().before, position(4));
}

#[test]
fn an_id_that_was_used_again_is_told_from_the_original() {
    let queue = Queue::new(position(1), 1 << 20);
    queue.update(|ring| ring.push(frame(1, 4)));
    for sequence in 1..=4 {
        assert!(take(&mut queue.cursor(position(sequence))).is_ok());
        let other = Position { last: Some(Stamp { committed_at: 7, ..stamp(sequence) }), ..position(sequence) };
        assert!(matches!(take(&mut queue.cursor(other)), Err(Refusal::Diverged(_))), "{sequence}");
    }
}

#[test]
fn frames_before_a_halt_are_served() {
    let (queue, halt) = (Queue::new(position(1), 1 << 20), Refusal::from(Fault::halt("stop")));
    queue.update(|ring| ring.push(frame(1, 2)));
    queue.update(|ring| ring.close(halt.clone()));
    let mut cursor = queue.cursor(position(1));
    assert!(take(&mut cursor).unwrap().is_some());
    assert_eq!(take(&mut cursor).unwrap_err(), halt);
}

#[test]
fn the_clock_advances_only_while_connected_and_caught_up() {
    let mut ring = Ring::new(position(1), 1 << 20);
    ring.push(frame(1, 2));
    ring.confirm(&position(3).point, 50);
    assert_eq!(ring.as_of(), 2);
    ring.confirm(&position(2).point, 60);
    ring.disconnect();
    ring.confirm(&position(2).point, 70);
    assert_eq!(ring.as_of(), 60);
}
