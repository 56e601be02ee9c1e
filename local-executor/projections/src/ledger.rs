//! What a projection has read of an external table: which files or offsets, and the times of their rows.
//!
//! Set beside the table's head, it gives the tail, the dirty slices and the expired ones.
//!
//!     a partition       ├── expired ──┼────────── read ──────────┼── tail ──┤
//!     its account       ├─────────┼───┼──┼────────┼─────┼───┼──┼─┤               stretches, each with its times
//!
//! A file is an account of one stretch. If it changes or goes, that stretch's slices are dirty.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use hopgate_connectors::{Chunk, Extent, Head, Part, Seal};
use hopgate_types::time::{Nanos, TimeRanges};
use serde::{Deserialize, Serialize};

const MOST_STRETCHES: usize = 128;
/// A few stray times then do not make a stretch stand for all between them.
pub(crate) const MOST_RANGES: usize = 4;

/// This is a stored format: a new field needs a default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ledger {
    /// How the table's options had its bytes read.
    pub(crate) reading: String,
    /// The first backfill has not come to its end.
    pub(crate) is_partial: bool,
    /// When the table was last known to hold nothing else.
    pub(crate) complete_at: Nanos,
    accounts: BTreeMap<Arc<str>, Account>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Account {
    stamp: Arc<str>,
    /// The offsets before this had expired when it was last looked at.
    low: i64,
    /// In order, with no gaps. There is at least one, which may be empty.
    stretches: Vec<Stretch>,
    seal: Option<Seal>,
    newest: Option<Nanos>,
    /// When it last grew.
    at: Nanos,
    /// The offsets before this were read with other options, and had expired when those changed.
    #[serde(default)]
    misread_before: i64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Stretch {
    offsets: Range<i64>,
    /// The slices that its rows may be in.
    #[serde(with = "stored_times")]
    times: TimeRanges,
    skipped: u64,
}

/// The ranges, and whether NULL is among them.
pub(crate) mod stored_times {
    use hopgate_types::time::{Nanos, TimeRanges};
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(crate) fn serialize<S: Serializer>(times: &TimeRanges, out: S) -> Result<S::Ok, S::Error> {
        (times.ranges().iter().map(|it| (it.start, it.end)).collect::<Vec<_>>(), times.has_null()).serialize(out)
    }

    pub(crate) fn deserialize<'a, D: Deserializer<'a>>(text: D) -> Result<TimeRanges, D::Error> {
        let (ranges, null) = <(Vec<(Nanos, Nanos)>, bool)>::deserialize(text)?;
        Ok(ranges.into_iter().map(|(start, end)| start..end).collect::<TimeRanges>().with_null(null))
    }
}

/// How a head differs from a ledger.
pub(crate) struct Difference {
    pub(crate) tail: Extent,
    pub(crate) dirty: TimeRanges,
    pub(crate) expired: TimeRanges,
}

fn times_of<'a>(stretches: impl Iterator<Item = &'a Stretch>) -> TimeRanges {
    let mut null = false;
    let ranges = stretches.inspect(|it| null |= it.times.has_null()).flat_map(|it| it.times.ranges().iter().cloned());
    ranges.collect::<TimeRanges>().coarsened(32).with_null(null)
}

impl Stretch {
    fn absorb(&mut self, other: Self) {
        self.offsets.end = self.offsets.end.max(other.offsets.end);
        self.times = self.times.union(&other.times).coarsened(MOST_RANGES);
        self.skipped += other.skipped;
    }
}

impl Account {
    fn offsets(&self) -> Range<i64> {
        let ends = self.stretches.first().zip(self.stretches.last());
        ends.map_or(self.low..self.low, |(first, last)| first.offsets.start..last.offsets.end)
    }

    fn before(&self, low: i64) -> impl Iterator<Item = &Stretch> {
        self.stretches.iter().take_while(move |it| it.offsets.start < low)
    }

    /// Why a part of a log does not continue it, if so.
    fn break_in(&self, part: &Part) -> Option<String> {
        let (Part { key, offsets, .. }, end) = (part, self.offsets().end);
        if part.stamp != self.stamp || offsets.end < end {
            return Some(replaced(key));
        } else if offsets.start < self.misread_before {
            return Some(format!("{key} now begins with records that were read with other options"));
        }
        let has_begun = part.is_trimmed || !self.offsets().is_empty();
        (has_begun && offsets.start > end)
            .then(|| format!("{key} has dropped the offsets {end} to {} before they were read", offsets.start - 1))
    }

    /// Stretches stay short near both ends of the log: at the one that queries ask for, and at the one that expires.
    fn thin(&mut self) {
        let end = self.offsets().end;
        let harm = |index: &usize| match self.stretches[*index - 1].offsets.start..self.stretches[*index].offsets.end {
            both if both.end <= self.low => 0.0,
            both => (both.end - both.start) as f64 / ((both.start - self.low).min(end - both.end).max(0) + 1) as f64,
        };
        if self.stretches.len() > MOST_STRETCHES
            && let Some(index) = (1..self.stretches.len()).min_by(|a, b| harm(a).total_cmp(&harm(b)))
        {
            let later = self.stretches.remove(index);
            self.stretches[index - 1].absorb(later);
        }
    }

    /// Forgets the offsets from `low` on.
    fn cut(&mut self, low: i64) {
        self.stretches.retain(|it| it.offsets.start < low);
        self.stretches.iter_mut().for_each(|it| it.offsets.end = it.offsets.end.min(low));
    }
}

pub(crate) fn replaced(key: &str) -> String {
    format!("{key} no longer has the records that were read: it was cut back, or made anew")
}

impl Ledger {
    /// Fails with the cause if the head does not continue the ledger.
    pub(crate) fn check(&self, head: &Head) -> Result<(), String> {
        let mut parts = head.parts.iter().filter(|_| head.is_log());
        parts.find_map(|part| self.accounts.get(&part.key)?.break_in(part)).map_or(Ok(()), Err)
    }

    fn account_of(&self, part: &Part) -> Option<&Account> {
        self.accounts.get(&part.key).filter(|it| it.stamp == part.stamp && it.offsets().end <= part.offsets.end)
    }

    /// What the head has and it has not read.
    pub(crate) fn unread(&self, head: &Head) -> Vec<Part> {
        let unread = head.parts.iter().flat_map(|part| {
            let read = self.account_of(part).map(Account::offsets).filter(|read| !read.is_empty()).unwrap_or_default();
            let Range { start, end } = part.offsets;
            [start..read.start, read.end.max(start)..end]
                .into_iter()
                .filter(|it| !it.is_empty())
                .map(|offsets| Part { offsets, ..part.clone() })
        });
        unread.collect()
    }

    /// Fails as [`Self::check`] does.
    pub(crate) fn compare(&self, head: &Arc<Head>) -> Result<Difference, String> {
        self.check(head)?;
        let kept = head.parts.iter().filter(|part| self.account_of(part).is_some());
        let kept: BTreeMap<_, _> = kept.map(|part| (&part.key, part.offsets.start)).collect();
        let gone =
            times_of(self.accounts.iter().flat_map(|(key, it)| it.before(kept.get(key).map_or(i64::MAX, |low| *low))));
        let (dirty, expired) = if head.is_log() { (TimeRanges::none(), gone) } else { (gone, TimeRanges::none()) };
        let dirty = if self.reading == head.reading() { dirty } else { TimeRanges::all() };
        let tail = self.unread(head).into_iter().map(|part| Part { after: self.seal(&part), ..part });
        Ok(Difference { tail: Extent::new(head, tail), dirty, expired })
    }

    /// What it has read and the head still has, as far as its rows may have one of `times`.
    pub(crate) fn within(&self, head: &Head, times: &TimeRanges) -> Vec<Part> {
        let (mut parts, is_outdated) = (Vec::<Part>::new(), self.reading != head.reading());
        for part in &head.parts {
            let stretches = self.account_of(part).into_iter().flat_map(|it| &it.stretches);
            for stretch in stretches.filter(|it| is_outdated || !it.times.intersect(times).is_empty()) {
                let offsets = stretch.offsets.start.max(part.offsets.start)..stretch.offsets.end;
                match parts.last_mut() {
                    _ if offsets.is_empty() => {}
                    Some(last) if last.key == part.key && last.offsets.end == offsets.start => {
                        last.offsets.end = offsets.end
                    }
                    _ => parts.push(Part { offsets, ..part.clone() }),
                }
            }
        }
        parts
    }

    /// The slices whose rows had expired when it was written.
    pub(crate) fn expired(&self) -> TimeRanges {
        times_of(self.accounts.values().flat_map(|it| it.before(it.low)))
    }

    pub(crate) fn skipped(&self) -> u64 {
        self.accounts.values().flat_map(|it| &it.stretches).map(|it| it.skipped).sum()
    }

    pub(crate) fn seal(&self, part: &Part) -> Option<Seal> {
        self.accounts.get(&part.key)?.seal
    }

    /// The time of the first rows after offsets that it has never read.
    pub(crate) fn missed_before(&self) -> Option<Nanos> {
        let after_gap = |account: &Account| {
            let mut stretches = account.stretches.iter().filter(|_| account.offsets().start > 0);
            stretches.find_map(|it| Some(it.times.ranges().first()?.start)).filter(|start| *start > -TimeRanges::END)
        };
        self.accounts.values().filter_map(after_gap).max()
    }

    /// The latest event time. In a log it is that of the slowest partition, leaving out those that are idle.
    pub(crate) fn newest(&self, head: &Head, now: Nanos) -> Option<Nanos> {
        let is_idle = |it: &Account| {
            !head.is_log() || head.idle_timeout().is_some_and(|idle| now - it.at > idle.as_nanos() as Nanos)
        };
        let accounts = head.parts.iter().filter_map(|part| self.accounts.get(&part.key));
        let slowest = accounts.clone().filter(|it| !is_idle(it)).map(|it| it.newest).min();
        slowest.unwrap_or_else(|| accounts.filter_map(|it| it.newest).max())
    }

    /// Closes the accounts of files that are not in the head, and notes how far a log has expired.
    pub(crate) fn follow(&mut self, head: &Head) {
        let parts: BTreeMap<_, _> = head.parts.iter().map(|part| (&part.key, part)).collect();
        self.accounts.retain(|key, account| {
            let part = parts.get(key).filter(|part| part.stamp == account.stamp);
            if account.offsets().is_empty() {
                return part.is_some_and(|part| part.offsets.start == account.low);
            }
            account.low = part.map_or(account.offsets().end, |part| part.offsets.start);
            part.is_some() || head.is_log() && account.stretches.iter().any(|it| !it.times.is_empty())
        });
    }

    /// Forgets all that the head still has, so that it can be read again. Of an account that the head does not
    /// continue, what has expired stays under another key.
    pub(crate) fn rewind(&mut self, head: &Head) {
        for part in &head.parts {
            let is_same = self.account_of(part).is_some();
            let Some(mut account) = self.accounts.remove(&part.key).filter(|_| head.is_log()) else { continue };
            let is_continued = account.break_in(part).is_none();
            account.cut(if is_same { part.offsets.start } else { account.low });
            account.seal = None;
            let key = if is_continued { part.key.clone() } else { format!("{} until {}", part.key, head.at).into() };
            self.accounts.extend((!account.stretches.is_empty()).then_some((key, account)));
        }
        if self.reading != head.reading() && head.is_log() {
            self.accounts.values_mut().for_each(|it| it.misread_before = it.offsets().end);
        }
        head.reading().clone_into(&mut self.reading);
    }

    /// Opens an account for a part that is about to be read, or for a partition that is empty so far.
    pub(crate) fn open(&mut self, part: &Part, now: Nanos) {
        let (low, stamp) = (part.offsets.start, part.stamp.clone());
        let stretches = vec![Stretch { offsets: low..low, ..Stretch::default() }];
        self.accounts.entry(part.key.clone()).or_insert(Account {
            stamp,
            low,
            stretches,
            seal: None,
            newest: None,
            at: now,
            misread_before: 0,
        });
    }

    /// Notes that a file has been read to its end, even if it had no rows.
    pub(crate) fn close(&mut self, part: &Part) {
        if let Some([only]) = self.accounts.get_mut(&part.key).map(|it| it.stretches.as_mut_slice()) {
            only.offsets.end = only.offsets.end.max(part.offsets.end);
        }
    }

    /// Notes that a chunk, whose rows are in the slices of `times`, has been read.
    pub(crate) fn note(&mut self, chunk: &Chunk, times: TimeRanges, newest: Option<Nanos>, now: Nanos) {
        let Some(account) = self.accounts.get_mut(&chunk.key) else { return };
        let stretch = Stretch { offsets: chunk.offsets.clone(), times, skipped: chunk.skipped };
        let start = stretch.offsets.start;
        let place = account.stretches.partition_point(|it| it.offsets.start <= start);
        match account.stretches[..place].last_mut().filter(|it| it.offsets.start == start || it.offsets.end > start) {
            Some(same) => same.absorb(stretch),
            None => account.stretches.insert(place, stretch),
        }
        account.seal = account.seal.into_iter().chain(chunk.seal).max_by_key(|seal| seal.offset);
        (account.newest, account.at) = (account.newest.max(newest), now);
        account.thin();
    }
}
