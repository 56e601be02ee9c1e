//! Durations as options spell them: `5 min`, `30 d`, `500ms`.

use std::time::Duration;

use crate::{Result, SqlState};

const UNITS: [(u64, &[&str]); 5] = [
    (86_400_000, &["d", "day", "days"]),
    (3_600_000, &["h", "hour", "hours"]),
    (60_000, &["min", "m", "minute", "minutes"]),
    (1000, &["s", "sec", "secs", "second", "seconds"]),
    (1, &["ms", "", "milli", "millis", "millisecond", "milliseconds"]),
];

/// Reads the value of option `key`. As in Flink, a bare number is milliseconds.
pub fn parse_duration(key: &str, text: &str) -> Result<Duration> {
    let trimmed = text.trim();
    let digits = trimmed.find(|c: char| !c.is_ascii_digit()).unwrap_or(trimmed.len());
    let (number, unit) = trimmed.split_at(digits);
    let unit = unit.trim().to_lowercase();
    UNITS
        .iter()
        .find(|(_, names)| names.contains(&unit.as_str()))
        .and_then(|(millis, _)| number.parse::<u64>().ok()?.checked_mul(*millis))
        .map(Duration::from_millis)
        .ok_or_else(|| {
            SqlState::InvalidParameterValue
                .error(format!("invalid duration for \"{key}\": \"{text}\""))
                .with_hint("Give a whole number and a unit, such as '500 ms', '30 s', '5 min', '2 h' or '30 d'.")
        })
}

/// A duration to the millisecond, in its two largest units: `1 h 30 min`.
pub fn describe_duration(duration: Duration) -> String {
    let mut rest = duration.as_millis();
    let mut parts = Vec::new();
    for (millis, names) in UNITS {
        let count = rest / u128::from(millis);
        rest %= u128::from(millis);
        if count > 0 && parts.len() < 2 {
            parts.push(format!("{count} {}", names[0]));
        }
    }
    if parts.is_empty() { "0 s".into() } else { parts.join(" ") }
}
