//! Time zones: moving between instants and the wall clock, and where a zone's offset changes.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use chrono::{Offset, TimeZone};
use chrono_tz::OffsetName;

use super::grid::gcd;
use super::zone_names::{ABBREVIATIONS, JAVA_IDS};
use super::{DAY, HOUR, MINUTE, Nanos, SECOND, calendar};
use crate::time::{Grid, TimeRanges};
use crate::{Dialect, Result, SqlState};

/// A named zone such as `Asia/Shanghai`, or a fixed offset such as `+08:00`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Zone {
    name: Arc<str>,
    rules: ZoneRules,
    /// A wall time that occurs twice is read as the later instant, as in Postgres. Java takes the earlier.
    prefers_later: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum ZoneRules {
    Fixed(Nanos),
    Named(chrono_tz::Tz),
}

/// How a zone's offset behaves from [`Zone::REGULAR_FROM`] on.
#[derive(Debug, Clone, Copy)]
struct OffsetChanges {
    first_offset: Nanos,
    /// Every later offset differs from the first by a multiple of this.
    step: Nanos,
    /// The offset changes only on edges of this grid.
    moments: Option<Grid>,
}

impl Default for Zone {
    fn default() -> Self {
        Self::new("UTC", ZoneRules::Fixed(0))
    }
}

impl Zone {
    /// 1980. Before it many zones kept offsets such as -4:56:02, which no useful slice fits.
    pub const REGULAR_FROM: Nanos = 3652 * DAY;
    /// No wall clock is further than this from UTC.
    pub const MAX_OFFSET: Nanos = 18 * HOUR;

    fn new(name: &str, rules: ZoneRules) -> Self {
        Self { name: name.into(), rules, prefers_later: false }
    }

    fn fixed(east: Nanos) -> Self {
        let (sign, minutes) = (if east < 0 { '-' } else { '+' }, east.abs() / MINUTE);
        Self::new(&format!("{sign}{:02}:{:02}", minutes / 60, minutes % 60), ZoneRules::Fixed(east))
    }

    /// As Postgres reads a zone: an offset, with or without letters before it, is west of Greenwich.
    pub fn parse_posix(text: &str) -> Result<Self> {
        let offset = Self::without_label(text);
        let sign = if offset.starts_with(['+', '-']) { "" } else { "+" };
        match parse_offset(&format!("{sign}{offset}")).filter(|west| west % MINUTE == 0) {
            Some(0) => Ok(Self::default()),
            Some(west) => Ok(Self::fixed(-west)),
            None if JAVA_IDS.iter().any(|(id, _)| id.eq_ignore_ascii_case(text.trim())) => {
                Err(SqlState::InvalidParameterValue
                    .error(format!("the time zone \"{text}\" is ambiguous"))
                    .with_hint("Use a name such as Europe/Berlin."))
            }
            None => Self::parse(text),
        }
    }

    /// Strips a POSIX zone's label: the letters, or the `<…>`, at the start.
    pub fn without_label(text: &str) -> &str {
        let quoted = text.trim().strip_prefix('<').and_then(|it| it.split_once('>'));
        quoted.map_or(text.trim().trim_start_matches(|it: char| it.is_ascii_alphabetic()), |(_, rest)| rest)
    }

    /// Like [`Self::parse_posix`], for AT TIME ZONE, where an abbreviation such as CET is a fixed offset.
    pub fn parse_in_expression(text: &str) -> Result<Self> {
        match ABBREVIATIONS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim())) {
            Some((_, minutes)) => Ok(Self::fixed(Nanos::from(*minutes) * MINUTE)),
            None => Self::parse_posix(text),
        }
    }

    /// The same zone, reading a wall time that occurs twice as the dialect does.
    pub fn in_dialect(&self, dialect: Dialect) -> Self {
        Self { prefers_later: dialect == Dialect::Postgres && self.fixed_offset().is_none(), ..self.clone() }
    }

    /// The zone's abbreviation at an instant, such as `CEST`, or else its offset.
    pub fn abbreviation_at(&self, instant: Nanos) -> Result<String> {
        Ok(match self.rules {
            ZoneRules::Fixed(_) => self.name.trim_end_matches(":00").into(),
            ZoneRules::Named(zone) => {
                let offset = zone.offset_from_utc_datetime(&calendar(instant)?);
                offset.abbreviation().map_or_else(|| offset.to_string(), String::from)
            }
        })
    }

    /// Reads a name in any case, or an offset east of Greenwich with an optional `GMT` or `UTC`.
    pub fn parse(text: &str) -> Result<Self> {
        let upper = text.trim().to_ascii_uppercase();
        let offset = upper.strip_prefix("UTC").or(upper.strip_prefix("GMT")).unwrap_or(&upper);
        if !upper.is_empty() && matches!(offset, "" | "Z" | "ETC/UTC") {
            return Ok(Self::default());
        }
        if let Some(offset) = parse_offset(offset).filter(|offset| offset % MINUTE == 0) {
            return Ok(Self::fixed(offset));
        }
        let name = JAVA_IDS.iter().find(|(id, _)| *id == upper).map_or(upper.as_str(), |(_, name)| name);
        let known = || chrono_tz::TZ_VARIANTS.iter();
        match known().find(|zone| zone.name().eq_ignore_ascii_case(name)) {
            Some(zone) => Ok(Self::new(zone.name(), ZoneRules::Named(*zone))),
            None => Err(SqlState::InvalidParameterValue
                .error(format!("unknown time zone \"{text}\""))
                .suggesting(text, known().map(|zone| zone.name()))),
        }
    }

    /// A time as a TIMESTAMP_LTZ(3) that is shown in this zone.
    pub fn instant(&self, time: Nanos) -> Result<datafusion::common::ScalarValue> {
        let unit = datafusion::arrow::datatypes::TimeUnit::Millisecond;
        Ok(super::timestamp_scalar(super::ticks(time, unit)?, unit, Some(self.name().clone())))
    }

    /// The name, which also labels the Arrow type of a TIMESTAMP_LTZ.
    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub fn fixed_offset(&self) -> Option<Nanos> {
        match self.rules {
            ZoneRules::Fixed(offset) => Some(offset),
            ZoneRules::Named(_) => None,
        }
    }

    /// How far the wall clock is ahead of UTC at an instant.
    pub fn offset_at(&self, instant: Nanos) -> Result<Nanos> {
        Ok(match self.rules {
            ZoneRules::Fixed(offset) => offset,
            ZoneRules::Named(zone) => {
                let offset = zone.offset_from_utc_datetime(&calendar(instant)?);
                Nanos::from(offset.fix().local_minus_utc()) * SECOND
            }
        })
    }

    pub fn to_local(&self, instant: Nanos) -> Result<Nanos> {
        Ok(instant + self.offset_at(instant)?)
    }

    /// Converts a wall time to an instant. A skipped wall time is read with the offset from before the change.
    pub fn to_instant(&self, local: Nanos) -> Result<Nanos> {
        self.instant_of(local, self.prefers_later)
    }

    /// Like [`Self::to_instant`], but a wall time that occurs twice is always the later instant, as in Postgres.
    pub fn to_instant_later(&self, local: Nanos) -> Result<Nanos> {
        self.instant_of(local, true)
    }

    fn instant_of(&self, local: Nanos, prefers_later: bool) -> Result<Nanos> {
        let offset = match self.rules {
            ZoneRules::Fixed(offset) => offset,
            ZoneRules::Named(zone) => {
                let offsets = zone.offset_from_local_datetime(&calendar(local)?);
                match if prefers_later { offsets.latest() } else { offsets.earliest() } {
                    Some(offset) => Nanos::from(offset.fix().local_minus_utc()) * SECOND,
                    None => self.offset_at(local - DAY)?,
                }
            }
        };
        Ok(local - offset)
    }

    /// The first instant in (before, after] that has another offset than `before`, or else `after`.
    fn change_within(&self, mut before: Nanos, mut after: Nanos) -> Option<Nanos> {
        let offset = self.offset_at(before).ok()?;
        while after - before > SECOND && self.offset_at(after).ok()? != offset {
            let middle = before + (after - before) / SECOND / 2 * SECOND;
            *(if self.offset_at(middle).ok()? == offset { &mut before } else { &mut after }) = middle;
        }
        Some(after)
    }

    /// The offset change near `time`, an instant or a wall time: the earlier offset, the instant of change, and the
    /// later offset. No zone changes twice within three days.
    fn change_near(&self, time: Nanos) -> Option<(Nanos, Nanos, Nanos)> {
        let (before, after) =
            (time.div_euclid(SECOND) * SECOND - 36 * HOUR, time.div_euclid(SECOND) * SECOND + 36 * HOUR);
        Some((self.offset_at(before).ok()?, self.change_within(before, after)?, self.offset_at(after).ok()?))
    }

    /// The instants whose wall time is `local` or later. Where clocks go back, they have a gap.
    pub fn instants_from(&self, local: Nanos) -> Option<TimeRanges> {
        let (earlier, change, later) = self.change_near(local)?;
        Some([local - earlier..change, change.max(local - later)..TimeRanges::END].into_iter().collect())
    }

    /// The wall times that [`Self::to_instant`] reads as `instant` or later.
    pub fn wall_times_from(&self, instant: Nanos) -> Option<TimeRanges> {
        let (earlier, change, later) = self.change_near(instant)?;
        let switch = change + if self.prefers_later { later } else { earlier.max(later) };
        Some([instant + earlier..switch, switch.max(instant + later)..TimeRanges::END].into_iter().collect())
    }

    /// A grid of instants each of whose cells lies within one cell of the wall-clock grid `local`.
    pub fn instants_under(&self, local: Grid) -> Grid {
        let changes = self.changes();
        let grid = Grid::new(gcd(local.width(), changes.step), local.offset() - changes.first_offset);
        changes.moments.map_or(grid, |moments| grid.meet(moments))
    }

    /// A wall-clock grid each of whose cells lies within one cell of the grid `instants`.
    pub fn wall_times_under(&self, instants: Grid) -> Grid {
        let changes = self.changes();
        let grid = Grid::new(gcd(instants.width(), changes.step), instants.offset());
        changes.moments.map_or(grid, |moments| grid.meet(moments)).shifted(changes.first_offset)
    }

    fn changes(&self) -> OffsetChanges {
        // At most one entry for each zone of the tz database.
        static KNOWN: LazyLock<Mutex<HashMap<ZoneRules, OffsetChanges>>> = LazyLock::new(Mutex::default);
        if let ZoneRules::Fixed(offset) = self.rules {
            return OffsetChanges { first_offset: offset, step: 0, moments: None };
        }
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        *known.entry(self.rules).or_insert_with(|| self.find_changes())
    }

    /// Walks day by day to 2101; the tz tables list no change after that.
    fn find_changes(&self) -> OffsetChanges {
        let offset_at = |instant| self.offset_at(instant).unwrap_or_default();
        let first_offset = offset_at(Self::REGULAR_FROM - DAY);
        let (mut step, mut moments) = (0, Vec::new());
        let mut offset = first_offset;
        for day in 0..121 * 366 {
            let after = Self::REGULAR_FROM + day * DAY;
            if offset_at(after) == offset {
                continue;
            }
            let after = self.change_within(after - DAY, after).unwrap_or(after);
            offset = offset_at(after);
            step = gcd(step, offset - first_offset);
            moments.push(Grid::new(DAY, after));
        }
        OffsetChanges { first_offset, step, moments: moments.into_iter().reduce(Grid::meet) }
    }
}

/// Reads `+8`, `-08`, `+0530`, `+05:30` or `-04:56:02`.
pub(super) fn parse_offset(text: &str) -> Option<Nanos> {
    let (sign, rest) = match text.split_at_checked(1)? {
        ("+", rest) => (1, rest),
        ("-", rest) => (-1, rest),
        _ => return None,
    };
    let parts: Vec<&str> = match rest.split_at_checked(2) {
        Some((hours, minutes)) if rest.len() == 4 && !rest.contains(':') => vec![hours, minutes],
        _ => rest.split(':').collect(),
    };
    if parts.len() > 3 {
        return None;
    }
    let mut offset = 0;
    for (part, unit) in parts.iter().zip([HOUR, MINUTE, SECOND]) {
        let digits = part.len() <= 2 && part.bytes().all(|byte| byte.is_ascii_digit());
        offset += Nanos::from(part.parse::<u8>().ok().filter(|value| digits && *value < 60)?) * unit;
    }
    (offset <= Zone::MAX_OFFSET).then_some(sign * offset)
}

impl serde::Serialize for Zone {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde::Serialize::serialize(&(&*self.name, self.prefers_later), serializer)
    }
}

impl<'de> serde::Deserialize<'de> for Zone {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (name, prefers_later) = <(String, bool)>::deserialize(deserializer)?;
        Self::parse(&name).map(|zone| Self { prefers_later, ..zone }).map_err(serde::de::Error::custom)
    }
}
