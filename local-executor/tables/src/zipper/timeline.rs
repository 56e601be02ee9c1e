//! The versions of one key, while a load changes them.

use smallvec::SmallVec;

use super::fingerprint::RowHash;
use crate::zipper::Day;

/// Where the values of a version are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum VersionOrigin {
    /// A file of the snapshot, by its index, and a place in that.
    Stored(u32, u32),
    /// A row of those that the load has for a day.
    Given(Day, u32),
}

impl VersionOrigin {
    pub(super) fn place(self) -> u32 {
        let (Self::Stored(_, place) | Self::Given(_, place)) = self;
        place
    }

    /// Whether they differ in nothing but their places.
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
    /// It is stored with just these dates.
    pub(super) is_intact: bool,
}

/// In no order.
#[derive(Debug, Default)]
pub(super) struct Timeline(pub(super) SmallVec<[RowVersion; 1]>);

impl Timeline {
    pub(super) fn on(&self, day: Day) -> Option<(RowHash, VersionOrigin)> {
        self.0.iter().find(|it| it.start <= day && day <= it.end).map(|it| (it.values, it.origin))
    }

    /// Gives the key these values, or none, from `start` to `end`, between which no version starts or ends.
    /// The stored versions that this changes go to `spoilt`.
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
