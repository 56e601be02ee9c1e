//! A table's data file, and the range of times that its rows have in each time column.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use hopgate_types::time::{MILLISECOND, Nanos, TimeRanges};
use serde::{Deserialize, Serialize};

/// One Parquet file of a table.
#[derive(Debug, Clone, PartialEq)]
pub struct DataFile {
    /// Relative to the table's directory, and unique among all tables.
    pub name: Arc<str>,
    pub bytes: u64,
    /// The number of live rows, which excludes deleted ones.
    pub rows: u64,
    pub times: TimeSpans,
    /// The partition that all of the file's rows belong to.
    pub partition: crate::Partition,
    /// What the log tells other engines of its columns, as JSON.
    pub(crate) bounds: Option<Arc<str>>,
    /// The deletion vector: the row numbers, within the file, of deleted rows.
    pub(crate) deleted: Option<Arc<roaring::RoaringTreemap>>,
    pub(crate) checksum: crate::io::Checksum,
}

/// The first and last millisecond that some rows have in each of a table's time columns.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimeSpans(pub(crate) BTreeMap<String, TimeSpan>);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TimeSpan {
    pub(crate) millis: Option<(i64, i64)>,
    pub(crate) nulls: bool,
}

impl TimeSpan {
    fn range(self) -> Option<Range<Nanos>> {
        self.millis.map(|(first, last)| Nanos::from(first) * MILLISECOND..(Nanos::from(last) + 1) * MILLISECOND)
    }
}

impl TimeSpans {
    /// The times that the rows may have in this time column. If the column was not recorded, they may have any.
    pub fn on(&self, time_column: &str) -> TimeRanges {
        let Some(span) = self.0.get(time_column) else {
            return TimeRanges::all();
        };
        span.range().into_iter().collect::<TimeRanges>().with_null(span.nulls)
    }

    /// The range from the first time in this time column to the last, if they are known.
    pub(crate) fn range(&self, time_column: &str) -> Option<Range<Nanos>> {
        self.0.get(time_column)?.range()
    }

    /// Whether one of the rows may have one of these times.
    pub(crate) fn meet(&self, time_column: &str, times: &TimeRanges) -> bool {
        self.0.get(time_column).map_or(!times.is_empty(), |span| {
            span.nulls && times.has_null() || span.range().is_some_and(|range| times.overlap(&range) > 0)
        })
    }

    /// The latest millisecond in this time column, if it is known.
    pub fn newest(&self, time_column: &str) -> Option<Nanos> {
        self.0.get(time_column)?.millis.map(|(_, last)| Nanos::from(last) * MILLISECOND)
    }

    /// Widens `spans` to hold `other`'s rows as well.
    pub(crate) fn include(spans: &mut Option<Self>, other: &Self) {
        let own = &mut spans.get_or_insert_with(|| other.clone()).0;
        own.retain(|time_column, _| other.0.contains_key(time_column));
        for (span, other) in own.iter_mut().filter_map(|(time_column, span)| Some((span, other.0.get(time_column)?))) {
            span.nulls |= other.nulls;
            span.millis = span.millis.into_iter().chain(other.millis).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        }
    }
}
