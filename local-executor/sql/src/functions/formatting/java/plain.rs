//! The ways in which Flink reads `2022-08-01 12:00:00` without a pattern.

use hopgate_types::time::{DAY, Nanos, parse_timestamp, read_timestamp as read_iso};

use crate::functions::formatting::civil::{days_in_month, days_of, leading_digits, time_of};

/// A date and a time of day as they are written.
struct WrittenFields {
    year: i64,
    month: i64,
    pub(crate) day: i64,
    clock: [i64; 3],
    nanosecond: Nanos,
}

/// Reads a number of one to `most` digits.
fn number(text: &str, most: usize) -> Option<i64> {
    text.parse().ok().filter(|_| text.len() <= most && leading_digits(text) == text.len())
}

impl WrittenFields {
    fn parse(text: &str, clock_digits: usize) -> Option<Self> {
        let (date, time) = text.split_once(' ').unwrap_or((text, "0:0:0"));
        let (time, fraction) = time.split_once('.').unwrap_or((time, "0"));
        let (mut date, mut time) = (date.splitn(3, '-'), time.splitn(3, ':'));
        let mut clock = || number(time.next()?, clock_digits);
        Some(Self {
            year: number(date.next().filter(|year| year.len() == 4)?, 4)?,
            month: number(date.next()?, 2).filter(|month| (1..=12).contains(month))?,
            day: number(date.next()?, 2).filter(|day| (1..=31).contains(day))?,
            clock: [clock()?, clock()?, clock()?],
            nanosecond: Nanos::from(number(fraction, 9)?) * 10_i128.pow(9 - fraction.len() as u32),
        })
    }

    fn clock(&self) -> Nanos {
        time_of(0, self.clock[0], self.clock[1], self.clock[2]) + self.nanosecond
    }
}

/// Parses the wall time, and the offset if there is one. Besides ISO text this accepts 24:00:00, and reads a day up to
/// 31 that the month lacks as the month's last.
pub(crate) fn read_timestamp(text: &str) -> Option<(Nanos, Option<Nanos>)> {
    parse_timestamp(text).filter(|_| text.contains('-')).or_else(|| {
        let it =
            WrittenFields::parse(text, 2).filter(|it| it.clock[1] < 60 && it.clock[2] < 60 && it.clock() <= DAY)?;
        let days = days_of(it.year, it.month, it.day.min(days_in_month(it.year, it.month)));
        Some((Nanos::from(days) * DAY + it.clock(), None))
    })
}

/// What Flink tries on text that does not fit its pattern: JDBC's literal, whose fields may run on into the next.
pub(crate) fn read_jdbc_literal(text: &str) -> Option<Nanos> {
    let it = WrittenFields::parse(text.trim_ascii(), 9)?;
    Some(Nanos::from(days_of(it.year, it.month, it.day)) * DAY + it.clock())
}

/// Parses a date into days since 1970. Besides ISO text this accepts a year alone, or a year and a month, and ignores
/// whatever follows a space.
pub(crate) fn read_date(text: &str) -> Option<i64> {
    read_iso(text).filter(|_| text.contains('-')).map(|it| (it.day / DAY) as i64).or_else(|| {
        let date = text.split_once(' ').map(|(date, _)| date).filter(|date| !date.is_empty()).unwrap_or(text);
        let mut parts = date.splitn(3, '-').map(|part| number(part.trim_ascii(), 9));
        let (year, month, day) = (parts.next()??, parts.next().unwrap_or(Some(1))?, parts.next().unwrap_or(Some(1))?);
        let exists = year <= 9999 && (1..=12).contains(&month) && (1..=days_in_month(year, month)).contains(&day);
        exists.then(|| days_of(year, month, day))
    })
}
