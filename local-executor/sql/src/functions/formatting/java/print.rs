//! Writes a time by one of Java's patterns.

use hopgate_types::time::{Nanos, Zone};
use hopgate_types::{Result, SqlState};

use super::pattern::{Pattern, PatternPiece, Signs, leave_section};
use crate::functions::formatting::civil::{Civil, push_number};

impl Pattern {
    /// Without an `instant`, a zone in the pattern is an error, or leaves out the optional section that it is in.
    pub(crate) fn print(&self, out: &mut String, wall: Nanos, instant: Option<(Nanos, &Zone)>) -> Result<()> {
        let time = Civil::of(wall);
        let (mut pieces, mut sections, mut pad) = (self.pieces.iter(), Vec::new(), None);
        while let Some(piece) = pieces.next() {
            let (start, width) = (out.len(), pad.take());
            match (*piece, instant) {
                (PatternPiece::Literal(character), _) => out.push(character),
                (PatternPiece::Number { field, fewest, signs, .. }, _) => {
                    let value = field.of(&time);
                    if signs == Signs::IfWider && value.checked_ilog10().is_some_and(|log| log as usize >= fewest) {
                        out.push('+');
                    }
                    push_number(out, value, fewest);
                }
                (PatternPiece::TwoDigitYear(field), _) => push_number(out, field.of(&time).abs() % 100, 2),
                (PatternPiece::Fraction(digits), _) => {
                    push_number(out, time.nanosecond / 10_i64.pow(9 - digits as u32), digits)
                }
                (PatternPiece::Name(field, style), _) => {
                    let (names, first) = field.names(style);
                    out.push_str(names.get((field.of(&time) - first) as usize).unwrap_or(&""));
                }
                (PatternPiece::Zone(format), Some((instant, zone))) => format.print(out, instant, zone)?,
                (PatternPiece::Zone(_), None) => {
                    out.truncate(sections.pop().ok_or_else(|| {
                        SqlState::InvalidDatetimeFormat
                            .error("DATE_FORMAT prints a wall time, which has no zone")
                            .with_hint("FROM_UNIXTIME and to_char can print the zone.")
                    })?);
                    leave_section(&mut pieces);
                    continue;
                }
                (PatternPiece::Pad(width), _) => pad = Some(width),
                (PatternPiece::Open, _) => sections.push(start),
                (PatternPiece::Close, _) => _ = sections.pop(),
            }
            if let Some(width) = width {
                let spaces = width.checked_sub(out.len() - start).ok_or_else(|| {
                    SqlState::DatetimeFieldOverflow.error(format!("\"{}\" is wider than its padding", &out[start..]))
                })?;
                out.insert_str(start, &" ".repeat(spaces));
            }
        }
        Ok(())
    }
}
