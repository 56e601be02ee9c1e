//! Parses and prints intervals in Postgres's text formats.

use std::fmt::Write;

use datafusion::arrow::datatypes::IntervalMonthDayNano;

use super::{DAY, HOUR, MILLISECOND, MINUTE, Nanos, SECOND};
use crate::{Result, SqlState};

/// Reads `1 day 02:00`, `1.5 hours ago`, `1-2` or `P1DT2H`.
///
/// `leading` and `last` are the units of a qualifier such as `DAY TO SECOND`, in lower case and singular. The finer
/// of them is the unit of a bare number, and if it is one of the SQL standard's, whatever is finer still is cut off.
pub fn parse_interval(text: &str, leading: Option<&str>, last: Option<&str>) -> Result<IntervalMonthDayNano> {
    let unit = match last.or(leading) {
        None => IntervalField::Second,
        Some("quarter") => IntervalField::Quarter,
        Some(name) => IntervalField::named(name)
            .ok_or_else(|| SqlState::InvalidDatetimeFormat.error(format!("\"{name}\" is not a unit of an interval")))?,
    };
    let clock_has_hours = (leading, last) != (Some("minute"), Some("second"));
    let length = match read_fields(text, unit, clock_has_hours) {
        Err(IntervalError::Syntax) => read_iso(text),
        other => other,
    };
    length.and_then(|length| length.cut_below(unit).finish()).map_err(|fault| match fault {
        IntervalError::Syntax => SqlState::InvalidDatetimeFormat
            .error(format!("invalid input for an interval: \"{text}\""))
            .with_hint("Write it as '90 minutes', '1 day 02:00:00' or 'P1DT2H'."),
        IntervalError::Overflow => SqlState::DatetimeFieldOverflow.error(format!("interval out of range: \"{text}\"")),
    })
}

/// Appends an interval as `1 year 2 mons -3 days +04:05:06.7`.
pub fn write_interval(out: &mut String, value: IntervalMonthDayNano) {
    let start = out.len();
    // A part that follows a negative one shows its sign.
    let mut gap = "";
    let mut plus = "";
    for (count, unit) in [(value.months / 12, "year"), (value.months % 12, "mon"), (value.days, "day")] {
        if count != 0 {
            let (sign, plural) = (if count > 0 { plus } else { "" }, if count == 1 { "" } else { "s" });
            // Writing to a String cannot fail.
            let _ = write!(out, "{gap}{sign}{count} {unit}{plural}");
            (gap, plus) = (" ", if count < 0 { "+" } else { "" });
        }
    }
    if value.nanoseconds == 0 && out.len() > start {
        return;
    }
    let sign = if value.nanoseconds < 0 { "-" } else { plus };
    let nanos = value.nanoseconds.unsigned_abs();
    let (seconds, fraction) = (nanos / 1_000_000_000, nanos % 1_000_000_000);
    let _ = write!(out, "{gap}{sign}{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    if fraction != 0 {
        let _ = write!(out, ".{fraction:09}");
        out.truncate(out.trim_end_matches('0').len());
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum IntervalError {
    Syntax,
    Overflow,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum IntervalField {
    Nanosecond,
    Microsecond,
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Quarter,
    Year,
    Decade,
    Century,
    Millennium,
}

impl IntervalField {
    fn named(name: &str) -> Option<Self> {
        // Postgres compares ten letters.
        Some(match name.get(..10).unwrap_or(name) {
            "nanosecond" => Self::Nanosecond,
            "microsecon" | "us" | "usec" | "usecs" | "usecond" | "useconds" => Self::Microsecond,
            "millisecon" | "ms" | "msec" | "msecs" | "msecond" | "mseconds" => Self::Millisecond,
            "second" | "seconds" | "s" | "sec" | "secs" => Self::Second,
            "minute" | "minutes" | "m" | "min" | "mins" => Self::Minute,
            "hour" | "hours" | "h" | "hr" | "hrs" => Self::Hour,
            "day" | "days" | "d" => Self::Day,
            "week" | "weeks" | "w" => Self::Week,
            "month" | "months" | "mon" | "mons" => Self::Month,
            "year" | "years" | "y" | "yr" | "yrs" => Self::Year,
            "decade" | "decades" | "dec" | "decs" => Self::Decade,
            "century" | "centuries" | "c" | "cent" => Self::Century,
            "millennium" | "millennia" | "mil" | "mils" => Self::Millennium,
            _ => return None,
        })
    }

    fn bit(self) -> u32 {
        1 << self as u32
    }
}

/// An interval whose fields are being summed. No text has enough fields to overflow it.
#[derive(Debug, Default)]
struct IntervalSum {
    months: i128,
    days: i128,
    nanos: Nanos,
}

impl IntervalSum {
    /// Adds a field. A fraction of a year is rounded to months. Any other fraction spills into days, at 30 to a month,
    /// and microseconds.
    fn add(&mut self, whole: i64, fraction: f64, unit: IntervalField) {
        let whole = i128::from(whole);
        let (months, days, nanos) = match unit {
            IntervalField::Nanosecond => (0, 0, 1),
            IntervalField::Microsecond => (0, 0, 1000),
            IntervalField::Millisecond => (0, 0, MILLISECOND),
            IntervalField::Second => (0, 0, SECOND),
            IntervalField::Minute => (0, 0, MINUTE),
            IntervalField::Hour => (0, 0, HOUR),
            IntervalField::Day => (0, 1, 0),
            IntervalField::Week => (0, 7, 0),
            IntervalField::Month => (1, 0, 0),
            IntervalField::Quarter => (3, 0, 0),
            IntervalField::Year => (12, 0, 0),
            IntervalField::Decade => (120, 0, 0),
            IntervalField::Century => (1200, 0, 0),
            IntervalField::Millennium => (12_000, 0, 0),
        };
        self.months += whole * months;
        self.days += whole * days;
        self.nanos += whole * nanos;
        if months > 1 {
            self.months += (fraction * months as f64).round_ties_even() as i128;
            return;
        }
        let spilled = fraction * (months * 30 + days) as f64;
        self.days += spilled as i128;
        let micros = spilled.fract() * (DAY / 1000) as f64 + fraction * (nanos / 1000) as f64;
        self.nanos += (if micros.fract().abs() > 0.5 { micros.round() } else { micros }) as i128 * 1000;
    }

    fn cut_below(self, unit: IntervalField) -> Self {
        match unit {
            IntervalField::Year => Self { months: self.months / 12 * 12, ..Self::default() },
            IntervalField::Month => Self { months: self.months, ..Self::default() },
            IntervalField::Day => Self { nanos: 0, ..self },
            IntervalField::Hour => Self { nanos: self.nanos / HOUR * HOUR, ..self },
            IntervalField::Minute => Self { nanos: self.nanos / MINUTE * MINUTE, ..self },
            _ => self,
        }
    }

    fn finish(self) -> Result<IntervalMonthDayNano, IntervalError> {
        match (self.months.try_into(), self.days.try_into(), self.nanos.try_into()) {
            (Ok(months), Ok(days), Ok(nanos)) => Ok(IntervalMonthDayNano::new(months, days, nanos)),
            _ => Err(IntervalError::Overflow),
        }
    }
}

/// Postgres reads no more fields than this.
const MOST_FIELDS: usize = 25;

/// Consumes the leading characters for which `fits` holds.
fn take_while<'a>(rest: &mut &'a str, fits: impl Fn(char) -> bool) -> &'a str {
    let (taken, after) = rest.split_at(rest.find(|next| !fits(next)).unwrap_or(rest.len()));
    *rest = after;
    taken
}

fn take(rest: &mut &str, prefix: char) -> bool {
    rest.strip_prefix(prefix).map(|after| *rest = after).is_some()
}

/// Consumes an integer. No digits at all read as 0.
fn take_integer(rest: &mut &str) -> Result<i64, IntervalError> {
    match take_while(rest, |next| next.is_ascii_digit()) {
        "" => Ok(0),
        digits => digits.parse().map_err(|_| IntervalError::Overflow),
    }
}

/// Reads what is left of a number after its integer part.
fn fraction(rest: &str) -> Result<f64, IntervalError> {
    match rest.strip_prefix('.') {
        Some("") => Ok(0.0),
        Some(digits) if digits.bytes().all(|byte| byte.is_ascii_digit()) => {
            rest.parse().map_err(|_| IntervalError::Syntax)
        }
        None if rest.is_empty() => Ok(0.0),
        _ => Err(IntervalError::Syntax),
    }
}

/// Splits text in lower case into words, numbers and clock times, each with its sign.
fn split(mut rest: &str) -> Result<Vec<(i64, &str)>, IntervalError> {
    let is_space = |next| matches!(next, ' ' | '\t'..='\r');
    let mut fields = Vec::new();
    loop {
        take_while(&mut rest, |next| is_space(next) || next.is_ascii_punctuation() && !"+-.".contains(next));
        if rest.is_empty() {
            return Ok(fields);
        }
        let is_negative = take(&mut rest, '-');
        let field = if is_negative || take(&mut rest, '+') {
            take_while(&mut rest, is_space);
            let field = take_while(&mut rest, |next| next.is_ascii_digit() || ":.-".contains(next));
            Some(field).filter(|field| field.starts_with(|first: char| first.is_ascii_digit()))
        } else if rest.starts_with(|first: char| first.is_ascii_alphabetic()) {
            let word = take_while(&mut rest, |next| next.is_ascii_alphabetic());
            // Only the words that may also stand in a timestamp can touch the next number, as in `1h30m`.
            let may_touch = matches!(word, "y" | "mon" | "d" | "h" | "m" | "s" | "dec");
            let touches = rest.starts_with(|next: char| next == '+' || next.is_ascii_digit());
            Some(word).filter(|_| !rest.starts_with(['-', '/', '.']) && (may_touch || !touches))
        } else {
            let marks = match rest.trim_start_matches(|next: char| next.is_ascii_digit()).chars().next() {
                Some(':') => ":.",
                Some('.') => ".",
                Some('-') => "-",
                Some('/') => "/",
                _ => "",
            };
            let number = take_while(&mut rest, |next| next.is_ascii_digit() || marks.contains(next));
            // Postgres takes `1.s` for a date.
            let is_date = marks != ":."
                && number.len() > 1
                && number.ends_with(['.', '-'])
                && rest.starts_with(char::is_alphabetic);
            Some(number).filter(|_| !number.is_empty() && !is_date)
        };
        fields.push((
            if is_negative { -1 } else { 1 },
            field.filter(|_| fields.len() < MOST_FIELDS).ok_or(IntervalError::Syntax)?,
        ));
    }
}

/// Reads Postgres's own notation. It goes from right to left, since a unit follows its number.
fn read_fields(text: &str, last: IntervalField, clock_has_hours: bool) -> Result<IntervalSum, IntervalError> {
    let seconds = IntervalField::Second.bit() | IntervalField::Millisecond.bit() | IntervalField::Microsecond.bit();
    let (mut length, mut unit, mut seen, mut is_ago) = (IntervalSum::default(), Some(last), 0, false);
    for (sign, mut field) in split(&text.to_ascii_lowercase())?.into_iter().rev() {
        let mut units = 0;
        if field == "ago" {
            (is_ago, unit) = (true, None);
        } else if field.starts_with(|first: char| first.is_ascii_alphabetic()) {
            unit = Some(IntervalField::named(field).ok_or(IntervalError::Syntax)?);
        } else if field.contains(':') {
            length.nanos += Nanos::from(sign) * read_clock(field, clock_has_hours)?;
            (units, unit) =
                (IntervalField::Hour.bit() | IntervalField::Minute.bit() | seconds, Some(IntervalField::Day));
        } else {
            let mut whole = take_integer(&mut field)?;
            if take(&mut field, '-') {
                let months = Some(take_integer(&mut field)?).filter(|months| *months < 12);
                whole = months
                    .and_then(|months| whole.checked_mul(12)?.checked_add(months))
                    .ok_or(IntervalError::Overflow)?;
                unit = field.is_empty().then_some(IntervalField::Month);
            }
            let (given, fraction) = (unit.ok_or(IntervalError::Syntax)?, fraction(field)?);
            length.add(sign * whole, sign as f64 * fraction, given);
            units = if given == IntervalField::Second && fraction != 0.0 { seconds } else { given.bit() };
            unit = Some(if given == IntervalField::Hour { IntervalField::Day } else { given });
        }
        if seen & units != 0 {
            return Err(IntervalError::Syntax);
        }
        seen |= units;
    }
    match (seen, is_ago) {
        (0, _) => Err(IntervalError::Syntax),
        (_, true) => Ok(IntervalSum { months: -length.months, days: -length.days, nanos: -length.nanos }),
        (_, false) => Ok(length),
    }
}

/// Reads `1:02:03.4`, `2:03.4`, or two numbers that are hours and minutes if `has_hours`.
fn read_clock(mut rest: &str, has_hours: bool) -> Result<Nanos, IntervalError> {
    let first = take_integer(&mut rest)?;
    if !take(&mut rest, ':') {
        return Err(IntervalError::Syntax);
    }
    let second = take_integer(&mut rest)?;
    let (hours, minutes, seconds) = if take(&mut rest, ':') {
        (first, second, take_integer(&mut rest)?)
    } else if has_hours && rest.is_empty() {
        (first, second, 0)
    } else {
        (0, first, second)
    };
    let micros = (fraction(rest)? * 1e6).round_ties_even() as Nanos;
    if minutes > 59 || seconds > 60 {
        return Err(IntervalError::Overflow);
    }
    Ok(Nanos::from(hours) * HOUR + Nanos::from(minutes * 60 + seconds) * SECOND + micros * 1000)
}

/// Reads ISO 8601's `P1Y2M3DT4H5M6S`, `P0001-02-03T04:05:06` or `P00010203T040506`.
fn read_iso(text: &str) -> Result<IntervalSum, IntervalError> {
    let text = text.strip_prefix('P').filter(|rest| !rest.is_empty()).ok_or(IntervalError::Syntax)?;
    let (date, time) = text.split_once('T').unwrap_or((text, ""));
    let mut length = IntervalSum::default();
    read_iso_half(
        &mut length,
        date,
        &[
            ('Y', IntervalField::Year),
            ('M', IntervalField::Month),
            ('D', IntervalField::Day),
            ('W', IntervalField::Week),
        ],
        '-',
        8,
    )?;
    read_iso_half(
        &mut length,
        time,
        &[('H', IntervalField::Hour), ('M', IntervalField::Minute), ('S', IntervalField::Second)],
        ':',
        6,
    )?;
    Ok(length)
}

/// Reads numbers that each have a letter, up to three parted by `separator`, or three packed into `width` digits.
fn read_iso_half(
    length: &mut IntervalSum,
    mut rest: &str,
    units: &[(char, IntervalField)],
    separator: char,
    width: usize,
) -> Result<(), IntervalError> {
    let is_lettered = rest.ends_with(|last: char| last.is_ascii_alphabetic());
    let mut in_order = units.iter().take(3).map(|(_, unit)| *unit);
    let is_packed = take_while(&mut rest.trim_start_matches('-'), |next| next.is_ascii_digit()).len() == width;
    while !rest.is_empty() {
        let sign = if take(&mut rest, '-') { -1.0 } else { 1.0 };
        let number: f64 = take_while(&mut rest, |next| next.is_ascii_digit() || next == '.')
            .parse()
            .map_err(|_| IntervalError::Syntax)?;
        if number > 1e15 {
            return Err(IntervalError::Overflow);
        }
        let (whole, fraction) = ((sign * number) as i64, sign * number.fract());
        if is_lettered {
            let (_, unit) = units.iter().find(|(letter, _)| take(&mut rest, *letter)).ok_or(IntervalError::Syntax)?;
            length.add(whole, fraction, *unit);
        } else if is_packed && rest.is_empty() && in_order.len() == 3 {
            let parts = [(whole / 10_000, 0.0), (whole / 100 % 100, 0.0), (whole % 100, fraction)];
            parts
                .into_iter()
                .zip(&mut in_order)
                .for_each(|((whole, fraction), unit)| length.add(whole, fraction, unit));
        } else if rest.is_empty() || take(&mut rest, separator) && !rest.is_empty() {
            length.add(whole, fraction, in_order.next().ok_or(IntervalError::Syntax)?);
        } else {
            return Err(IntervalError::Syntax);
        }
    }
    Ok(())
}
