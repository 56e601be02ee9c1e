//! Timers: keys to visit again at a given time. Timers set since the last checkpoint are in memory. The others are only
//! in the store, ordered by time.

use std::collections::{BTreeMap, HashSet};

use hopgate_exec::RowKey;
use hopgate_types::Result;

use super::store::Writes;
use super::{Keyspace, Router, damaged};
use crate::{END, START};

/// The most timers that fire in one step, which bounds the step's output.
const MOST_AT_ONCE: usize = 32_768;

pub(crate) struct Timers {
    space: Keyspace,
    router: Router,
    task: usize,
    fresh: BTreeMap<i64, Vec<RowKey>>,
    bytes: usize,
    /// A lower bound on the time and the store key of the next stored timer that has not fired.
    next: Option<(i64, RowKey)>,
    fired: Vec<RowKey>,
}

/// Encodes a time so that the bytes sort in numeric order.
fn ordered(time: i64) -> [u8; 8] {
    (time ^ i64::MIN).to_be_bytes()
}

impl Timers {
    pub(super) fn new(space: Keyspace, router: Router, task: usize) -> Self {
        let next = Some((START, space.key(&[], &[])));
        Self { space, router, task, fresh: BTreeMap::new(), bytes: 0, next, fired: Vec::new() }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes + 96 * (self.fresh.len() + self.fired.len())
    }

    pub(super) fn is_dirty(&self) -> bool {
        !self.fresh.is_empty() || !self.fired.is_empty()
    }

    /// Sets a timer for a key that this task owns. A timer cannot be cancelled, and may fire more than once.
    pub(crate) fn set(&mut self, time: i64, key: &[u8]) {
        let key = RowKey::from(key);
        self.bytes += key.size();
        self.fresh.entry(time).or_default().push(key);
    }

    /// Whether a timer at or before `until` may be left.
    pub(crate) fn has_due(&self, until: i64) -> bool {
        self.fresh.keys().next().into_iter().chain(self.next.as_ref().map(|(time, _)| time)).any(|time| *time <= until)
    }

    /// Fires up to [`MOST_AT_ONCE`] timers at or before `until`, and returns their keys.
    pub(crate) fn fire(&mut self, until: i64) -> Result<Vec<RowKey>> {
        let mut due = Vec::new();
        if let Some((_, from)) = self.next.take_if(|(time, _)| *time <= until) {
            for record in self.space.store.range(from..self.space.end()) {
                let (stored, long) = record?;
                let (time, short) = stored[3..].split_first_chunk().ok_or_else(|| damaged("a timer is cut short"))?;
                let (time, key) = (i64::from_be_bytes(*time) ^ i64::MIN, if long.is_empty() { short } else { &long });
                if time > until || due.len() >= MOST_AT_ONCE {
                    self.next = Some((time, RowKey::from(&*stored)));
                    break;
                } else if self.router.task(key) == self.task {
                    due.push(key.into());
                    self.fired.push(RowKey::from(&*stored));
                }
            }
        }
        while due.len() < MOST_AT_ONCE
            && let Some(mut first) = self.fresh.first_entry().filter(|first| *first.key() <= until)
        {
            let left = first.get().len().saturating_sub(MOST_AT_ONCE - due.len());
            due.extend(first.get_mut().drain(left..).inspect(|key| self.bytes -= key.size()));
            if left == 0 {
                first.remove();
            }
        }
        Ok(due)
    }

    pub(super) fn flush(&mut self, writes: &mut Writes) {
        let (mut fired, earliest): (HashSet<_>, _) =
            (std::mem::take(&mut self.fired).into_iter().collect(), self.fresh.keys().next().copied());
        for (time, mut keys) in std::mem::take(&mut self.fresh) {
            keys.sort_unstable();
            keys.dedup();
            for key in keys {
                let stored = self.space.key(&ordered(time), &key);
                if !fired.remove(&stored) {
                    writes.put(&stored, if key.len() > Keyspace::LONGEST { &key } else { &[] });
                }
            }
        }
        fired.iter().for_each(|stored| writes.delete(stored));
        if let Some(time) = earliest.filter(|time| *time <= self.next.as_ref().map_or(END, |(next, _)| *next)) {
            self.next = Some((time, self.space.key(&ordered(time), &[])));
        }
        self.bytes = 0;
    }
}
