//! A number as rounded decimal digits, before a template lays them out.

use std::iter::repeat_n;

use crate::functions::formatting::civil::push_number;

/// No double has a digit other than 0 this far from its first.
const MOST_FLOAT_DIGITS: usize = 1100;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Number<'a> {
    /// An integer's text, of which the last `scale` digits stand after the point.
    Exact { unscaled: &'a str, scale: i64 },
    /// A float, with the number of its digits that can be trusted.
    Float { value: f64, precision: usize },
}

impl Number<'_> {
    /// Whether the number times 10^`shift` is negative when rounded to `places`, and its digits then.
    pub(super) fn fixed(self, shift: usize, places: usize) -> (bool, String) {
        match self {
            Self::Exact { unscaled, scale } => {
                let digits = rounded(unscaled.trim_start_matches('-'), scale - (shift + places) as i64);
                let mut text: String = repeat_n('0', (places + 1).saturating_sub(digits.len())).collect();
                text.push_str(&digits);
                if places > 0 {
                    text.insert(text.len() - places, '.');
                }
                (unscaled.starts_with('-') && !digits.is_empty(), text)
            }
            Self::Float { value, precision } => {
                let value = value * 10_f64.powf(shift as f64);
                if !value.is_finite() {
                    return (value < 0.0, if value.is_nan() { "NaN" } else { "Infinity" }.to_owned());
                }
                let places = places.min(precision.saturating_sub(format!("{:.0}", value.abs()).len()));
                (value.is_sign_negative(), format!("{:.places$}", value.abs()))
            }
        }
    }

    /// The number as in `-1.23e+04`, with a space for a plus sign. `None` if it is not finite.
    pub(super) fn scientific(self, places: usize) -> Option<String> {
        let (is_negative, mut digits, exponent) = match self {
            Self::Exact { unscaled, scale } => {
                let digits = unscaled.trim_start_matches(['-', '0']);
                let exponent = if digits.is_empty() { 0 } else { digits.len() as i64 - 1 - scale };
                // As in Postgres, 9.99 may round to 10.0 with no change of the exponent.
                let mantissa = Self::Exact { unscaled, scale: scale + exponent };
                (unscaled.starts_with('-'), mantissa.fixed(0, places).1, exponent)
            }
            Self::Float { value, .. } => {
                let text = format!("{:.*e}", places.min(MOST_FLOAT_DIGITS), value.abs());
                let (mantissa, exponent) = text.split_once('e')?;
                (value.is_sign_negative(), mantissa.to_owned(), exponent.parse().ok()?)
            }
        };
        digits.insert(0, if is_negative { '-' } else { ' ' });
        digits.push_str(if exponent < 0 { "e-" } else { "e+" });
        push_number(&mut digits, exponent.abs(), 2);
        Some(digits)
    }

    pub(super) fn roman(self) -> String {
        const NUMERALS: [(&str, usize); 13] = [
            ("M", 1000),
            ("CM", 900),
            ("D", 500),
            ("CD", 400),
            ("C", 100),
            ("XC", 90),
            ("L", 50),
            ("XL", 40),
            ("X", 10),
            ("IX", 9),
            ("V", 5),
            ("IV", 4),
            ("I", 1),
        ];
        let (is_negative, digits) = self.fixed(0, 0);
        let (false, Ok(mut value @ 1..4000)) = (is_negative, digits.parse::<usize>()) else {
            return "#".repeat(15);
        };
        let mut text = String::new();
        for (numeral, worth) in NUMERALS {
            text.extend(repeat_n(numeral, value / worth));
            value %= worth;
        }
        text
    }
}

/// Drops the last `dropped` digits, rounding half up, or adds zeros if that is negative. No leading zero is left.
fn rounded(digits: &str, dropped: i64) -> String {
    let digits = digits.trim_start_matches('0');
    let Ok(dropped) = usize::try_from(dropped) else {
        let zeros = if digits.is_empty() { 0 } else { dropped.unsigned_abs() as usize };
        return digits.chars().chain(repeat_n('0', zeros)).collect();
    };
    let Some((kept, rest)) = digits.len().checked_sub(dropped).map(|length| digits.split_at(length)) else {
        return String::new();
    };
    if !rest.starts_with(['5', '6', '7', '8', '9']) {
        return kept.to_owned();
    }
    let mut text = kept.trim_end_matches('9').to_owned();
    let nines = kept.len() - text.len();
    let raised = text.pop().map_or('1', |last| char::from(last as u8 + 1));
    text.push(raised);
    text.extend(repeat_n('0', nines));
    text
}
