//! Floats in the shortest digits that read back as the same value, in Postgres's and in Java's layout.

use std::fmt::{Display, LowerExp, Write};

pub trait Float: Into<f64> + Copy + Display + LowerExp + 'static {
    /// From this size on, Postgres writes an exponent.
    const LARGE: f64;
}

impl Float for f32 {
    const LARGE: f64 = 1e6;
}

impl Float for f64 {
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
    let text = format!("{value:e}");
    let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    (digits.into(), exponent.parse().unwrap_or_default())
}

pub fn write_postgres_float<F: Float>(out: &mut String, value: F) {
    let size = value.into().abs();
    if let Some(word) = word_for(value.into()) {
        out.push_str(word);
    } else if size >= F::LARGE || size < 1e-4 && size != 0.0 && scientific(value).1 < -4 {
        let (digits, exponent) = scientific(value);
        _ = write!(out, "{digits}e{exponent:+03}");
    } else {
        _ = write!(out, "{value}");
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
