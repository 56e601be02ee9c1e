//! A sum of floats from which one can be taken back and leave no trace, however large or infinite it was.

use serde::{Deserialize, Serialize};

/// The bands after those of the finite exponents.
const INFINITE: u8 = 64;
const MINUS_INFINITE: u8 = 65;
const NOT_A_NUMBER: u8 = 66;

/// For each band of 32 exponents, in order, the sum of its mantissas as a whole number. This is a stored format.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct ExactSum(Vec<(u8, i128)>);

impl ExactSum {
    pub(super) fn add(&mut self, value: f64, sign: i64) {
        let (exponent, fraction) = ((value.to_bits() >> 52) & 0x7ff, value.to_bits() & ((1 << 52) - 1));
        let (band, amount) = match value {
            _ if value.is_nan() => (NOT_A_NUMBER, 1),
            f64::INFINITY => (INFINITE, 1),
            f64::NEG_INFINITY => (MINUS_INFINITE, 1),
            _ => {
                let mantissa = i128::from(fraction | u64::from(exponent > 0) << 52) << (exponent.max(1) % 32);
                ((exponent / 32) as u8, if value < 0.0 { -mantissa } else { mantissa })
            }
        };
        self.add_to(band, amount * i128::from(sign));
    }

    fn add_to(&mut self, band: u8, amount: i128) {
        match self.0.binary_search_by_key(&band, |(band, _)| *band) {
            Ok(place) => self.0[place].1 = self.0[place].1.wrapping_add(amount),
            Err(place) => self.0.insert(place, (band, amount)),
        }
    }

    pub(super) fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(band, amount)| self.add_to(*band, *amount));
    }

    pub(super) fn value(&self) -> f64 {
        let parts = self.0.iter().filter(|(_, amount)| *amount != 0).map(|&(band, amount)| match band {
            INFINITE => f64::INFINITY,
            MINUS_INFINITE => f64::NEG_INFINITY,
            NOT_A_NUMBER => f64::NAN,
            // In two steps, since the least scale is below what a float holds.
            _ => amount as f64 * 2_f64.powi(16 * i32::from(band) - 537) * 2_f64.powi(16 * i32::from(band) - 538),
        });
        parts.rev().fold(0.0, |sum, part| sum + part)
    }
}
