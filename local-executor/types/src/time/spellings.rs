//! The non-ISO timestamp formats that files use: `2022/08/01`, `1 Aug 2022`, `8/1/2022 1:05 PM`.

use std::sync::LazyLock;

use regex::Regex;

use super::Nanos;
use crate::time::parse_timestamp;
use crate::{Result, SqlState};

/// Which comes first in `01/02/2022`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DayOrder {
    DayFirst,
    MonthFirst,
}

impl DayOrder {
    pub const NAMES: [(&str, Self); 2] = [("dmy", Self::DayFirst), ("mdy", Self::MonthFirst)];
}

static SPELLING: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let date = r"(?:[a-z]{3,9},? )??([0-9]{1,4}|[a-z]{3,9})[-/. ] ?([0-9]{1,2}|[a-z]{3,9})[-/., ] ?([0-9]{1,4})";
    let time = r"(?:(?:,? |t|:)([0-9]{1,2})(:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]{1,9})?)?)\s?(am|pm)?(.*))?";
    Regex::new(&format!("^{date}{time}$")).ok()
});

fn month(name: &str) -> Option<String> {
    let all = "january february march april may june july august september october november december";
    all.split(' ').position(|month| month.starts_with(name)).map(|index| (index + 1).to_string())
}

/// Parses a wall time and the offset that it names, or returns `None` if the text is no time. Without an `order`, a
/// numeric date that ends in its year is an error even if only one order fits, since the next date may fit both.
pub fn parse_any_timestamp(text: &str, order: Option<DayOrder>) -> Result<Option<(Nanos, Option<Nanos>)>> {
    let lower = text.trim().to_lowercase();
    let Some(parts) = SPELLING.as_ref().and_then(|spelling| spelling.captures(&lower)) else {
        return Ok(parse_timestamp(text));
    };
    let part = |index| parts.get(index).map_or("", |part| part.as_str());
    let number = |index| month(part(index)).unwrap_or(part(index).into());
    let [year, month, day] = match (month(part(1)), month(part(2)), order) {
        (None, ..) if part(1).len() == 4 => [1, 2, 3],
        _ if part(3).len() != 4 => return Ok(None),
        (Some(_), ..) | (None, None, Some(DayOrder::MonthFirst)) => [3, 1, 2],
        (_, Some(_), _) | (_, _, Some(DayOrder::DayFirst)) => [3, 2, 1],
        _ => {
            return Err(SqlState::InvalidDatetimeFormat
                .error(format!("\"{text}\" does not say whether the day or the month comes first")));
        }
    }
    .map(number);
    let hour = match (part(4).parse::<u32>().unwrap_or(0), part(6)) {
        (hour, "") => hour,
        (hour @ 1..=12, half) => hour % 12 + if half == "pm" { 12 } else { 0 },
        _ => return Ok(None),
    };
    let rest = if part(5).is_empty() { ":00".into() } else { part(5).replace(',', ".") };
    Ok(parse_timestamp(&format!("{year}-{month}-{day} {hour}{rest}{}", part(7).to_uppercase())))
}
