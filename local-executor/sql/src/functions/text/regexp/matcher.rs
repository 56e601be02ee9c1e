//! Runs a translated regular expression, and steps from match to match as Java and Postgres both do.

use std::ops::Range;

use hopgate_types::{Result, SqlError, SqlState};
use regex::{CaptureLocations, Regex, RegexBuilder};

/// Enough for a class of all Unicode's letters that is repeated 255 times.
const MOST_COMPILED_BYTES: usize = 32 << 20;

/// A compiled pattern.
///
/// Java's `$` also matches before a last line break. The regex crate cannot look ahead, so the translation
/// consumes that line break in a named group, an *end marker*, and the matcher cuts it off the match again.
pub(super) struct Matcher {
    regex: Regex,
    locations: CaptureLocations,
    /// The crate's number for each group of the pattern. Group 0 is the whole match.
    groups: Vec<usize>,
    end_markers: Vec<usize>,
}

/// Where the search for the next match begins. It is past the end once an empty match was found there.
pub(super) struct SearchStart(pub(super) usize);

impl Matcher {
    pub(super) fn new(source: &str) -> Result<Self> {
        let regex = RegexBuilder::new(source).size_limit(MOST_COMPILED_BYTES).build().map_err(|error| match error {
            regex::Error::CompiledTooBig(_) => {
                SqlState::ProgramLimitExceeded.error("a regular expression is too large")
            }
            _ => SqlError::unsupported("this regular expression")
                .with_detail("It names an unknown class of characters, or is nested too deeply."),
        })?;
        let numbers = |is_named: bool| {
            let names = regex.capture_names().enumerate();
            names.filter(|(_, name)| name.is_some() == is_named).map(|(number, _)| number).collect()
        };
        Ok(Self { locations: regex.capture_locations(), groups: numbers(false), end_markers: numbers(true), regex })
    }

    /// How many groups the pattern has in parentheses.
    pub(super) fn group_count(&self) -> usize {
        self.groups.len().saturating_sub(1)
    }

    pub(super) fn is_match(&self, text: &str) -> bool {
        self.regex.is_match(text)
    }

    /// The next match. [`Self::group`] reads its groups only if `with_groups` is set, which is slower.
    pub(super) fn next(&mut self, text: &str, cursor: &mut SearchStart, with_groups: bool) -> Option<Range<usize>> {
        if cursor.0 > text.len() {
            return None;
        }
        let may_end_early =
            !self.end_markers.is_empty() && text.ends_with(['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}']);
        let found = if with_groups || may_end_early {
            self.regex.captures_read_at(&mut self.locations, text, cursor.0)?;
            self.group(0)?
        } else {
            self.regex.find_at(text, cursor.0)?.range()
        };
        let step = if found.is_empty() { text[found.end..].chars().next().map_or(1, char::len_utf8) } else { 0 };
        cursor.0 = found.end + step;
        Some(found)
    }

    /// What a group of the last match covers, if the pattern has that group and it took part.
    pub(super) fn group(&self, number: usize) -> Option<Range<usize>> {
        let (start, end) = self.locations.get(*self.groups.get(number)?)?;
        let marker = self.end_markers.iter().find_map(|marker| self.locations.get(*marker));
        let limit = marker.map_or(end, |(line_break, _)| line_break);
        Some(start.min(limit)..end.min(limit))
    }

    /// One group of a match. The match is counted from 0.
    pub(super) fn find(
        &mut self,
        text: &str,
        mut cursor: SearchStart,
        index: usize,
        group: usize,
    ) -> Option<Range<usize>> {
        for _ in 0..index {
            self.next(text, &mut cursor, false)?;
        }
        let whole = self.next(text, &mut cursor, group > 0)?;
        if group == 0 { Some(whole) } else { self.group(group) }
    }

    pub(super) fn count(&mut self, text: &str, mut cursor: SearchStart) -> usize {
        std::iter::from_fn(|| self.next(text, &mut cursor, false)).count()
    }
}
