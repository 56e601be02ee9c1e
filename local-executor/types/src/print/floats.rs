//! Floats in the shortest digits that read back as the same value, in Postgres's and in Java's layout.

use std::fmt::{Display, LowerExp, Write};
use std::str::FromStr;

pub trait Float: Into<f64> + Copy + Display + LowerExp + FromStr + 'static {
    /// The number of decimal digits that always survive a round trip through the type.
    const DIGITS: usize;
    /// The magnitude from which Postgres writes an exponent.
    const LARGE: f64;
}

impl Float for f32 {
    const DIGITS: usize = 6;
    const LARGE: f64 = 1e6;
}

impl Float for f64 {
    const DIGITS: usize = 15;
    const LARGE: f64 = 1e15;
}

fn word_for(value: f64) -> Option<&'static str> {
    match value {
        f64::INFINITY => Some("Infinity"),
        f64::NEG_INFINITY => Some("-Infinity"),
        _ => value.is_nan().then_some("NaN"),
    }
}

fn scientific(value: impl LowerExp) -> (String, i32) {
    split(&format!("{value:e}"))
}

fn split(text: &str) -> (String, i32) {
    let (digits, exponent) = text.split_once('e').unwrap_or((text, "0"));
    (digits.into(), exponent.parse().unwrap_or_default())
}

/// Rust rounds a tie between two shortest forms up, and takes a form that lies halfway to the next float. Postgres
/// rounds to even, and writes more digits.
fn strictly_shortest<F: Float>(value: F) -> (String, i32) {
    let shortest = scientific(value);
    let is_inside = |(digits, exponent): &(String, i32), places: usize| {
        let whole: i128 = digits.replace('.', "").parse().unwrap_or_default();
        let nudged = [-1, 1].map(|by| format!("{}e{}", whole * 10_i128.pow(20) + by, exponent - places as i32 - 20));
        nudged.iter().all(|text| text.parse::<F>().is_ok_and(|it| it.into() == value.into()))
    };
    let fewest = shortest.0.split_once('.').map_or(0, |(_, places)| places.len());
    let mut forms = (fewest..17).map(|places| (split(&format!("{value:.places$e}")), places));
    if has_short_expansion(value) {
        forms.find(|(form, places)| is_inside(form, *places)).map_or(shortest, |(form, _)| form)
    } else {
        shortest
    }
}

/// Whether the value has a short exact decimal form. Only then can it be a tie, or have a short halfway neighbour.
fn has_short_expansion(value: impl Float) -> bool {
    let size = value.into().abs();
    size < 1e40 && (size * f64::from(1 << 25)).fract() == 0.0
}

pub fn write_postgres_float<F: Float>(out: &mut String, value: F) {
    let (size, start) = (value.into().abs(), out.len());
    if let Some(word) = word_for(value.into()) {
        out.push_str(word);
    } else if size >= F::LARGE || size < 1e-4 && size != 0.0 && scientific(value).1 < -4 {
        let (digits, exponent) = strictly_shortest(value);
        _ = write!(out, "{digits}e{exponent:+03}");
    } else {
        _ = write!(out, "{value}");
        if out.len() - start > F::DIGITS + 1
            && has_short_expansion(value)
            && let Some(places) = out[start..].split_once('.').map(|(_, places)| places.len())
        {
            let even = format!("{value:.places$}");
            if even.parse::<F>().is_ok_and(|it| it.into() == value.into()) {
                out.replace_range(start.., &even);
            }
        }
    }
}

pub(crate) fn write_java_float<F: Float>(out: &mut String, value: F) {
    let with_point = |digits: String| if digits.contains('.') { digits } else { digits + ".0" };
    match (word_for(value.into()), scientific(value)) {
        (Some(word), _) => out.push_str(word),
        (_, (_, -3..7)) => out.push_str(&with_point(value.to_string())),
        (_, (digits, exponent)) => _ = write!(out, "{}E{exponent}", with_point(digits)),
    }
}
