//! The clock that retention uses to remove data. It follows the system clock, but delays a jump ahead.
//!
//! A server that was stopped for a while cannot tell its downtime from a jump, and does not try.

use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use super::{Nanos, SECOND, now};

/// A jump of no more than this is followed at once.
const SLIGHT: Nanos = 30 * SECOND;
/// A larger jump is followed once it has persisted for its own length, or for this long if that is less.
const LONGEST_DOUBT: Nanos = 3600 * SECOND;

struct ClockReading {
    time: Nanos,
    at: Instant,
    doubted_since: Option<Instant>,
}

static LAST: Mutex<Option<ClockReading>> = Mutex::new(None);

/// Resumes from the last time that an earlier process trusted.
pub fn resume_trusted(time: Nanos) {
    *LAST.lock().unwrap_or_else(PoisonError::into_inner) =
        Some(ClockReading { time, at: Instant::now(), doubted_since: None });
}

pub fn trusted_now() -> Nanos {
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    let (wall, at) = (now(), Instant::now());
    let since = |then: Instant| (at - then).as_nanos() as Nanos;
    let last = last.get_or_insert(ClockReading { time: wall, at, doubted_since: None });
    let expected = last.time + since(last.at);
    let jump = wall - expected;
    let is_doubted = jump > SLIGHT && last.doubted_since.map_or(0, since) < jump.min(LONGEST_DOUBT);
    if is_doubted && last.doubted_since.is_none() {
        let [ahead, wait] = [jump, jump.min(LONGEST_DOUBT)].map(|it| (it / SECOND) as i64);
        tracing::warn!("the clock is {ahead} s further than when it was last read; retention follows it in {wait} s");
    }
    let doubted_since = is_doubted.then(|| last.doubted_since.unwrap_or(at));
    *last = ClockReading { time: if is_doubted { expected } else { wall }, at, doubted_since };
    last.time
}
