//! The days that were loaded into a zipper table. They are committed with its versions. This is a stored format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::OPEN;
use super::fingerprint::RowHash;

/// A date, as the number of days since 1970-01-01.
pub type Day = i32;

/// The row count and checksum that a day was loaded with.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DayChecksum {
    pub rows: u64,
    /// The sum of its rows' checksums.
    pub sum: u64,
}

impl DayChecksum {
    /// Adds a row, or retracts it if `sign` is -1.
    pub(super) fn count(&mut self, row: RowHash, sign: i64) {
        self.rows = self.rows.wrapping_add_signed(sign);
        self.sum = self.sum.wrapping_add(row.checksum.wrapping_mul(sign as u64));
    }
}

/// The loaded days of a zipper table, each with its checksum.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Days {
    pub(super) loaded: BTreeMap<Day, DayChecksum>,
    /// The day that a job is still adding to.
    pub(super) unfinished: Option<Day>,
}

impl Days {
    pub fn is_empty(&self) -> bool {
        self.loaded.is_empty()
    }

    /// All loaded days in order, including those that were loaded with no rows.
    pub fn all(&self) -> impl DoubleEndedIterator<Item = (Day, DayChecksum)> {
        self.loaded.iter().map(|(day, tally)| (*day, *tally))
    }

    pub fn complete_through(&self) -> Option<Day> {
        self.loaded.range(..self.unfinished.unwrap_or(OPEN)).next_back().map(|(day, _)| *day)
    }

    /// The end date of a version that holds for this loaded day alone: the day before the next loaded day, or `OPEN`.
    pub(super) fn end_of(&self, day: Day) -> Day {
        self.loaded.range(day + 1..).next().map_or(OPEN, |(next, _)| next - 1)
    }

    /// The checksum of the versions that cover a day, whether or not that day was loaded.
    pub(super) fn checksum_on(&self, day: Day) -> DayChecksum {
        self.loaded.range(..=day).next_back().map(|(_, tally)| *tally).unwrap_or_default()
    }
}
