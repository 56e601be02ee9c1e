//! The fields that Java's pattern letters stand for, with the weeks and names of American English.

use hopgate_types::time::{DAY, HOUR, MILLISECOND, MINUTE, Nanos, SECOND};

use crate::functions::formatting::civil::{
    Civil, MONTHS, SHORT_MONTHS, SHORT_WEEKDAYS, WEEKDAYS, Weeks, iso_weekday, weekday, year_of_era,
};

/// The Modified Julian Day of 1970-01-01.
pub(super) const MODIFIED_JULIAN_EPOCH: i64 = 40_587;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum JavaField {
    /// 0 for BC, 1 for AD.
    Era,
    Year,
    YearOfEra,
    WeekYear,
    Quarter,
    Month,
    WeekOfYear,
    WeekOfMonth,
    DayOfYear,
    Day,
    /// From 1 for Sunday.
    Weekday,
    /// From 1 for Monday.
    IsoWeekday,
    /// 2 on the month's second Monday, second Tuesday and so on.
    WeekdayInMonth,
    /// The day within weeks that start on the month's first.
    AlignedWeekday,
    ModifiedJulianDay,
    /// 0 before noon, then 1.
    Meridiem,
    /// An index of [`DAY_PERIODS`].
    DayPeriod,
    Hour0To23,
    Hour1To24,
    Hour0To11,
    Hour1To12,
    Minute,
    Second,
    Millisecond,
    MillisecondOfDay,
    Nanosecond,
    NanosecondOfDay,
}

const DAY_PERIODS: [&str; 6] = ["midnight", "noon", "in the morning", "in the afternoon", "in the evening", "at night"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Style {
    Short,
    Full,
    Narrow,
}

impl JavaField {
    pub(super) const COUNT: usize = Self::NanosecondOfDay as usize + 1;

    pub(super) fn of(self, time: &Civil) -> i64 {
        match self {
            Self::Era => i64::from(time.year > 0),
            Self::Year => time.year,
            Self::YearOfEra => year_of_era(time.year),
            Self::WeekYear => Weeks::American.year(time),
            Self::Quarter => (time.month + 2) / 3,
            Self::Month => time.month,
            Self::WeekOfYear => Weeks::American.elapsed(time) / 7 + 1,
            Self::WeekOfMonth => (time.day - 1 + weekday(time.days - time.day + 1)) / 7 + 1,
            Self::DayOfYear => time.day_of_year(),
            Self::Day => time.day,
            Self::Weekday => weekday(time.days) + 1,
            Self::IsoWeekday => iso_weekday(time.days),
            Self::WeekdayInMonth => (time.day - 1) / 7 + 1,
            Self::AlignedWeekday => (time.day - 1) % 7 + 1,
            Self::ModifiedJulianDay => time.days + MODIFIED_JULIAN_EPOCH,
            Self::Meridiem => time.hour / 12,
            Self::DayPeriod => match (time.hour, time.minute) {
                (0, 0) => 0,
                (12, 0) => 1,
                (6..12, _) => 2,
                (12..18, _) => 3,
                (18..21, _) => 4,
                _ => 5,
            },
            Self::Hour0To23 => time.hour,
            Self::Hour1To24 => (time.hour + 23) % 24 + 1,
            Self::Hour0To11 => time.hour % 12,
            Self::Hour1To12 => (time.hour + 11) % 12 + 1,
            Self::Minute => time.minute,
            Self::Second => time.second,
            Self::Millisecond => time.nanosecond / 1_000_000,
            Self::MillisecondOfDay => time.second_of_day() * 1000 + time.nanosecond / 1_000_000,
            Self::Nanosecond => time.nanosecond,
            Self::NanosecondOfDay => time.second_of_day() * 1_000_000_000 + time.nanosecond,
        }
    }

    /// The width of the grid within whose cells the field is constant.
    pub(super) fn resolution(self) -> Nanos {
        match self {
            Self::Nanosecond | Self::NanosecondOfDay => 1,
            Self::Millisecond | Self::MillisecondOfDay => MILLISECOND,
            Self::Second => SECOND,
            Self::Minute | Self::DayPeriod => MINUTE,
            Self::Meridiem | Self::Hour0To23 | Self::Hour1To24 | Self::Hour0To11 | Self::Hour1To12 => HOUR,
            _ => DAY,
        }
    }

    /// The names of the field's values, and the value that the first name stands for.
    pub(super) fn names(self, style: Style) -> (&'static [&'static str], i64) {
        match (self, style) {
            (Self::Era, Style::Short) => (&["BC", "AD"], 0),
            (Self::Era, Style::Full) => (&["Before Christ", "Anno Domini"], 0),
            (Self::Era, Style::Narrow) => (&["B", "A"], 0),
            (Self::Quarter, Style::Short) => (&["Q1", "Q2", "Q3", "Q4"], 1),
            (Self::Quarter, Style::Full) => (&["1st quarter", "2nd quarter", "3rd quarter", "4th quarter"], 1),
            (Self::Quarter, Style::Narrow) => (&["1", "2", "3", "4"], 1),
            (Self::Month, Style::Short) => (&SHORT_MONTHS, 1),
            (Self::Month, Style::Full) => (&MONTHS, 1),
            (Self::Month, Style::Narrow) => (&["J", "F", "M", "A", "M", "J", "J", "A", "S", "O", "N", "D"], 1),
            (Self::Weekday, Style::Short) => (&SHORT_WEEKDAYS, 1),
            (Self::Weekday, Style::Full) => (&WEEKDAYS, 1),
            (Self::Weekday, Style::Narrow) => (&["S", "M", "T", "W", "T", "F", "S"], 1),
            (Self::Meridiem, _) => (&["AM", "PM"], 0),
            (Self::DayPeriod, Style::Narrow) => {
                (&["mi", "n", "in the morning", "in the afternoon", "in the evening", "at night"], 0)
            }
            (Self::DayPeriod, _) => (&DAY_PERIODS, 0),
            _ => (&[], 0),
        }
    }
}
