//! Prints a batch of values by patterns that may differ from row to row.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, StringBuilder};
use hopgate_exec::check_size;
use hopgate_exec::function::{CallBatch, LastCompiled};
use hopgate_types::Result;
use hopgate_types::time::{Nanos, Zone};

use super::java::Pattern;
use super::postgres::TimeTemplate;

/// The pattern of a call that has none.
pub(super) const DEFAULT_PATTERN: &str = "yyyy-MM-dd HH:mm:ss";

/// A pattern in either notation.
pub(super) enum TimePattern {
    Postgres(TimeTemplate),
    Java(Pattern),
}

impl TimePattern {
    /// The width of the grid within whose cells all wall times print alike.
    pub(super) fn resolution(&self) -> Nanos {
        match self {
            Self::Postgres(template) => template.resolution(),
            Self::Java(pattern) => pattern.resolution(),
        }
    }

    fn shows_zone(&self) -> bool {
        match self {
            Self::Postgres(template) => template.shows_zone(),
            Self::Java(pattern) => pattern.shows_zone(),
        }
    }
}

/// A pattern, and the range of wall times that print as its last text. Neighbouring rows are mostly in that range.
struct TimePrinter {
    format: TimePattern,
    resolution: Nanos,
    shows_zone: bool,
    alike: Range<Nanos>,
}

impl TimePrinter {
    fn new(format: TimePattern) -> Self {
        Self { resolution: format.resolution(), shows_zone: format.shows_zone(), format, alike: 0..0 }
    }

    /// `text` holds what the last call left there. With a `zone`, the time is an instant.
    fn print(&mut self, text: &mut String, time: Nanos, zone: Option<&Zone>) -> Result<()> {
        let wall = zone.map_or(Ok(time), |zone| zone.to_local(time))?;
        // One wall time may occur under two offsets.
        if self.alike.contains(&wall) && !(self.shows_zone && zone.is_some()) {
            return Ok(());
        }
        let (start, instant) = (wall - wall.rem_euclid(self.resolution), zone.map(|zone| (time, zone)));
        self.alike = start..start + self.resolution;
        text.clear();
        match &self.format {
            TimePattern::Postgres(template) => template.print(text, wall, instant),
            TimePattern::Java(pattern) => pattern.print(text, wall, instant),
        }
    }
}

/// Prints each row's `time` by the pattern in the second argument. With a `zone`, the times are instants.
pub(super) fn print_times(
    call: &CallBatch<'_>,
    compile: fn(&str) -> Result<TimePattern>,
    zone: Option<&Zone>,
    time: impl Fn(usize) -> Option<Nanos>,
) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    print_rows(call, |row, text| {
        let pattern = call.text_or(1, row, DEFAULT_PATTERN);
        let printer = last.get(pattern, |pattern| compile(pattern).map(TimePrinter::new))?;
        // Postgres gives NULL for a time with an empty template.
        let is_void = pattern.is_empty() && matches!(printer.format, TimePattern::Postgres(_));
        match time(row) {
            Some(time) if !is_void => printer.print(text, time, zone).map(|()| true),
            _ => Ok(false),
        }
    })
}

/// Calls `print` for each row that has no NULL argument, with the buffer that it left for the row before. `print`
/// returns `false` for a NULL result.
pub(super) fn print_rows(
    call: &CallBatch<'_>,
    mut print: impl FnMut(usize, &mut String) -> Result<bool>,
) -> Result<ArrayRef> {
    let nulls: Vec<_> = call.args.iter().filter_map(|arg| arg.logical_nulls()).collect();
    let (mut texts, mut text) =
        (StringBuilder::with_capacity(call.rows().len(), call.rows().len() * 16), String::new());
    for row in call.rows() {
        if nulls.iter().any(|nulls| nulls.is_null(row)) || !print(row, &mut text)? {
            texts.append_null();
        } else {
            check_size(texts.values_slice().len() + text.len())?;
            texts.append_value(&text);
        }
    }
    Ok(Arc::new(texts.finish()))
}
