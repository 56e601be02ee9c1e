//! Prints and parses zones and their offsets in Java's patterns.

use hopgate_types::time::{MINUTE, Nanos, SECOND, Zone};
use hopgate_types::{Result, SqlError};

use crate::functions::formatting::civil::{leading_digits, push_number, take, take_name};

/// The abbreviations that are read, with their offsets in minutes.
const ABBREVIATIONS: &[(&str, Nanos)] = &[
    ("HST", -600),
    ("AKST", -540),
    ("AKDT", -480),
    ("PST", -480),
    ("PDT", -420),
    ("MST", -420),
    ("MDT", -360),
    ("CST", -360),
    ("CDT", -300),
    ("EST", -300),
    ("EDT", -240),
    ("WET", 0),
    ("WEST", 60),
    ("BST", 60),
    ("CET", 60),
    ("CEST", 120),
    ("EET", 120),
    ("EEST", 180),
    ("MSK", 180),
    ("HKT", 480),
    ("SGT", 480),
    ("JST", 540),
    ("KST", 540),
    ("AEST", 600),
    ("AEDT", 660),
    ("NZST", 720),
    ("NZDT", 780),
];

#[derive(Debug, Clone, Copy)]
pub(super) enum ZoneFormat {
    /// `PST`.
    Name,
    /// `Pacific Standard Time`.
    FullName,
    /// `GMT-8` or `GMT-08:00`.
    Localized,
    /// `-08` for 1 letter, `-0800` for 2 and `-08:00` for 3. With 4 and 5, seconds may follow the last two.
    Offset { letters: usize, zero_is_z: bool },
}

/// The zone that a text names.
#[derive(Debug, Clone)]
pub(crate) enum NamedZone {
    Offset(Nanos),
    Region(Zone),
}

impl ZoneFormat {
    pub(super) fn of_formatter(letter: char, count: usize) -> Option<Self> {
        Some(match (letter, count) {
            ('V', 2) | ('v', 1) | ('z', ..=3) => Self::Name,
            ('v' | 'z', 4) => Self::FullName,
            ('O', 1 | 4) | ('Z', 4) => Self::Localized,
            ('Z', ..=3) => Self::Offset { letters: 2, zero_is_z: false },
            ('X' | 'x' | 'Z', ..=5) => Self::Offset { letters: count, zero_is_z: letter != 'x' },
            _ => return None,
        })
    }

    pub(super) fn of_simple(letter: char, count: usize) -> Option<Self> {
        Some(match (letter, count) {
            ('z', ..=3) => Self::Name,
            ('z', _) => Self::FullName,
            ('Z', _) => Self::Offset { letters: 2, zero_is_z: false },
            ('X', ..=3) => Self::Offset { letters: count, zero_is_z: true },
            _ => return None,
        })
    }

    /// Prints the zone as `SimpleDateFormat` does. Flink passes no zone to `DateTimeFormatter`.
    pub(super) fn print(self, out: &mut String, instant: Nanos, zone: &Zone) -> Result<()> {
        let minutes = (zone.offset_at(instant)? / MINUTE) as i64;
        let letters = match (self, zone.fixed_offset()) {
            (Self::Offset { zero_is_z: true, .. }, _) if minutes == 0 => {
                out.push('Z');
                return Ok(());
            }
            (Self::Offset { letters, .. }, _) => letters,
            (Self::FullName, Some(0)) => {
                out.push_str("Coordinated Universal Time");
                return Ok(());
            }
            (Self::FullName, None) => {
                return Err(SqlError::unsupported("the full name of a time zone").with_hint("Use z or XXX."));
            }
            (Self::Name, None | Some(0)) => {
                out.push_str(&zone.abbreviation_at(instant)?);
                return Ok(());
            }
            _ => {
                out.push_str("GMT");
                3
            }
        };
        out.push(if minutes < 0 { '-' } else { '+' });
        push_number(out, minutes.abs() / 60, 2);
        if letters > 1 {
            out.push_str(if letters == 3 { ":" } else { "" });
            push_number(out, minutes.abs() % 60, 2);
        }
        Ok(())
    }

    /// Parses the zone as `DateTimeFormatter` does.
    pub(super) fn read(self, rest: &mut &str) -> Option<NamedZone> {
        match self {
            Self::Offset { zero_is_z: true, .. } if take(rest, "Z") => Some(NamedZone::Offset(0)),
            Self::Offset { letters, .. } => {
                let (fewest, most) = (if letters == 1 { 1 } else { 2 }, if letters > 3 { 3 } else { 2 });
                take_offset(rest, if letters == 3 || letters == 5 { ":" } else { "" }, 2, fewest..=most)
            }
            Self::Localized => take(rest, "GMT").then(|| take_offset_after_gmt(rest)),
            Self::Name | Self::FullName if take(rest, "Z") => Some(NamedZone::Offset(0)),
            Self::Name | Self::FullName => take_offset(rest, ":", 2, 2..=3).or_else(|| take_zone_name(rest)),
        }
    }

    /// Parses the zone as `SimpleDateFormat` does, to which `z` and `Z` are the same.
    pub(super) fn read_leniently(self, rest: &mut &str) -> Option<NamedZone> {
        match self {
            Self::Offset { letters: 1, .. } if !rest.starts_with('Z') => take_offset(rest, "", 2, 1..=1),
            Self::Offset { zero_is_z: true, .. } => self.read(rest),
            _ => take_offset(rest, "", 2, 2..=2).or_else(|| take_zone_name(rest)),
        }
    }
}

/// Consumes a sign, and then hours, minutes and seconds, as many as `parts` allows. The hours have at least
/// `hour_digits` digits.
fn take_offset(
    text: &mut &str,
    separator: &str,
    hour_digits: usize,
    parts: std::ops::RangeInclusive<usize>,
) -> Option<NamedZone> {
    let (sign, mut rest) = (if text.starts_with('-') { -1 } else { 1 }, text.strip_prefix(['+', '-'])?);
    let (mut seconds, mut count) = (0, 0);
    for (unit, end) in [(3600, 24), (60, 60), (1, 60)].into_iter().take(*parts.end()) {
        let Some(part) = (if count == 0 { Some(rest) } else { rest.strip_prefix(separator) }) else { break };
        let (digits, after) = part.split_at(leading_digits(part).min(2));
        match digits.parse::<Nanos>() {
            Ok(value) if value < end && digits.len() >= (if count == 0 { hour_digits } else { 2 }) => {
                seconds += value * unit
            }
            _ => break,
        }
        (rest, count) = (after, count + 1);
    }
    parts.contains(&count).then(|| {
        *text = rest;
        NamedZone::Offset(sign * seconds * SECOND)
    })
}

fn take_offset_after_gmt(rest: &mut &str) -> NamedZone {
    take_offset(rest, ":", 1, 1..=3).unwrap_or(NamedZone::Offset(0))
}

fn take_zone_name(rest: &mut &str) -> Option<NamedZone> {
    if ["GMT", "UTC", "Coordinated Universal Time", "Greenwich Mean Time"].iter().any(|name| take(rest, name)) {
        return Some(take_offset_after_gmt(rest));
    }
    if let Some((_, minutes)) = ABBREVIATIONS.iter().find(|(name, _)| take_name(rest, &[name]).is_some()) {
        return Some(NamedZone::Offset(minutes * MINUTE));
    }
    let id = rest.split(|next: char| !next.is_ascii_alphanumeric() && !"/_+-".contains(next)).next()?;
    // The exact lookup is quick, and spares text that names no zone the search for a likely spelling.
    let zone = Zone::parse(id.parse::<chrono_tz::Tz>().ok()?.name()).ok()?;
    *rest = &rest[id.len()..];
    Some(NamedZone::Region(zone))
}
