//! Evenly spaced edges on the time line, which bound slices, windows and buckets.

use std::fmt;
use std::time::Duration;

use super::{MILLISECOND, Nanos};
use crate::time::describe_duration;

/// The edges `offset + k * width` for every integer `k`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Hash, serde::Serialize, serde::Deserialize)]
pub struct Grid {
    width: Nanos,
    offset: Nanos,
}

impl Grid {
    /// A grid with an edge at `origin`. A width below one nanosecond counts as one.
    pub fn new(width: Nanos, origin: Nanos) -> Self {
        let width = width.max(1);
        Self { width, offset: origin.rem_euclid(width) }
    }

    pub fn width(self) -> Nanos {
        self.width
    }

    pub fn offset(self) -> Nanos {
        self.offset
    }

    /// The last edge at or before `time`.
    pub fn floor(self, time: Nanos) -> Nanos {
        time - (time - self.offset).rem_euclid(self.width)
    }

    /// The first edge at or after `time`.
    pub fn ceil(self, time: Nanos) -> Nanos {
        self.floor(time + self.width - 1)
    }

    /// The coarsest grid that has the edges of both.
    pub fn meet(self, other: Self) -> Self {
        Self::new(gcd(gcd(self.width, other.width), self.offset - other.offset), self.offset)
    }

    /// Whether this grid has every edge of `other`.
    pub fn refines(self, other: Self) -> bool {
        self.meet(other) == self
    }

    pub fn shifted(self, by: Nanos) -> Self {
        Self::new(self.width, self.offset + by)
    }
}

impl fmt::Display for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |nanos: Nanos| match nanos % MILLISECOND {
            0 => describe_duration(Duration::from_millis((nanos / MILLISECOND) as u64)),
            _ => format!("{nanos} ns"),
        };
        match self.offset {
            0 => f.write_str(&text(self.width)),
            offset => write!(f, "{} (offset {})", text(self.width), text(offset)),
        }
    }
}

pub(crate) fn gcd(a: Nanos, b: Nanos) -> Nanos {
    if b == 0 { a.abs() } else { gcd(b, a % b) }
}
