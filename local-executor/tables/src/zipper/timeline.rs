//! The versions of one key, while a load changes them.

use smallvec::SmallVec;

use super::fingerprint::RowHash;
use crate::zipper::Day;

/// Where the values of a version are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum VersionOrigin {
    /// The index of a file in the snapshot, and a row number in that file.
    Stored(u32, u32),
    /// A day of the load, and the index of a row in that day's input.
    Given(Day, u32),
}

impl VersionOrigin {
    pub(super) fn place(self) -> u32 {
        let (Self::Stored(_, place) | Self::Given(_, place)) = self;
        place
    }

    /// Whether both origins are in the same file, or in the same day's input.
    pub(super) fn is_beside(self, other: Self) -> bool {
        match (self, other) {
            (Self::Stored(own, _), Self::Stored(file, _)) => own == file,
            (Self::Given(own, _), Self::Given(day, _)) => own == day,
            _ => false,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct RowVersion {
    pub(super) start: Day,
    pub(super) end: Day,
    pub(super) values: RowHash,
    pub(super) origin: VersionOrigin,
    /// Whether the version is stored with exactly these dates, and so need not be written.
    pub(super) is_intact: bool,
}

/// The versions of one key, in no order.
#[derive(Debug, Default)]
pub(super) struct Timeline(pub(super) SmallVec<[RowVersion; 1]>);

impl Timeline {
    pub(super) fn on(&self, day: Day) -> Option<(RowHash, VersionOrigin)> {
        self.0.iter().find(|it| it.start <= day && day <= it.end).map(|it| (it.values, it.origin))
    }

    /// Gives the key these values, or none, from `start` to `end`, between which no version starts or ends.
    /// The origins of stored versions that this changes are added to `spoilt`, to be deleted.
    pub(super) fn set(
        &mut self,
        (start, end): (Day, Day),
        new: Option<(RowHash, VersionOrigin)>,
        spoilt: &mut Vec<VersionOrigin>,
    ) {
        if self.on(start).map(|it| it.0) == new.map(|it| it.0) {
            return;
        }
        if let Some(old) = self.take(|it| it.start <= start && start <= it.end, spoilt) {
            self.0.extend((old.start < start).then_some(RowVersion { end: start - 1, ..old }));
            self.0.extend((old.end > end).then_some(RowVersion { start: end + 1, ..old }));
        }
        if let Some((values, origin)) = new {
            let start = self.take(|it| it.values == values && it.end == start - 1, spoilt).map_or(start, |it| it.start);
            let end = self.take(|it| it.values == values && it.start == end + 1, spoilt).map_or(end, |it| it.end);
            self.0.push(RowVersion { start, end, values, origin, is_intact: false });
        }
    }

    fn take(&mut self, wanted: impl Fn(&RowVersion) -> bool, spoilt: &mut Vec<VersionOrigin>) -> Option<RowVersion> {
        let version = self.0.swap_remove(self.0.iter().position(wanted)?);
        spoilt.extend(version.is_intact.then_some(version.origin));
        Some(RowVersion { is_intact: false, ..version })
    }
}
