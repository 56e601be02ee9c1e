//! The keys that facts have and a dimension lacks. A new row of the dimension with any other key changes no slice.

use hopgate_types::time::TimeRanges;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// A set of keys' codes, which holds more than was added once it has grown. It borrows the arithmetic of sets of times.
/// This is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KeyRanges(#[serde(with = "crate::maintenance::stored_times")] TimeRanges);

impl KeyRanges {
    const MOST_RANGES: usize = 128;

    fn points(codes: impl IntoIterator<Item = i128>) -> TimeRanges {
        codes.into_iter().map(|code| code..code + 1).collect()
    }

    pub(crate) fn may_have(&self, code: i128) -> bool {
        let ranges = self.0.ranges();
        ranges.get(ranges.partition_point(|range| range.end <= code)).is_some_and(|range| range.contains(&code))
    }

    fn add(&mut self, codes: impl Iterator<Item = i128>) {
        let new = Self::points(codes.filter(|code| !self.may_have(*code)));
        if !new.is_empty() {
            self.0 = self.0.union(&new).coarsened(Self::MOST_RANGES);
        }
    }

    pub(crate) fn without(&self, codes: impl IntoIterator<Item = i128>) -> Self {
        Self(self.0.without(&Self::points(codes)).coarsened(Self::MOST_RANGES))
    }
}

/// The dangling keys of each dimension, which the threads of a scan add to.
#[derive(Debug)]
pub(crate) struct DanglingKeys(Vec<Mutex<KeyRanges>>);

impl DanglingKeys {
    pub(crate) fn new(known: impl IntoIterator<Item = KeyRanges>) -> Self {
        Self(known.into_iter().map(Mutex::new).collect())
    }

    pub(super) fn add(&self, dimension: usize, codes: impl Iterator<Item = i128>) {
        self.0[dimension].lock().add(codes);
    }

    pub(crate) fn of(&self, dimension: usize) -> KeyRanges {
        self.0[dimension].lock().clone()
    }
}
