//! A sum of floats from which a value can be retracted without a trace, even a huge or infinite one.

use serde::{Deserialize, Serialize};

/// Infinities and NaNs are counted in bands of their own, after those of the finite exponents.
const INFINITE: u8 = 64;
const MINUS_INFINITE: u8 = 65;
const NOT_A_NUMBER: u8 = 66;

/// For each band of 32 exponents, in order, the sum of its mantissas as an integer. This is a stored format.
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
            // The scale is applied in two steps, since the smallest one is below what a float holds.
            _ => amount as f64 * 2_f64.powi(16 * i32::from(band) - 537) * 2_f64.powi(16 * i32::from(band) - 538),
        });
        parts.rev().fold(0.0, |sum, part| sum + part)
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    #[test]
    fn a_retracted_value_leaves_no_trace_in_any_order_of_adding_and_merging() {
        for seed in 0..500 {
            let mut rng = Rng::with_seed(seed);
            // Multiples of one power of two, whose sum a float holds exactly.
            let scale = 2_f64.powi(rng.i32(-1000..950));
            let kept: Vec<_> = (0..rng.usize(0..20)).map(|_| rng.i64(-1 << 30..1 << 30)).collect();
            let special = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, f64::MAX, 5e-324];
            let passing = (0..20).map(|_| f64::from_bits(rng.u64(..))).chain(special);
            let mut changes: Vec<_> = passing.flat_map(|value| [(value, 1), (value, -1)]).collect();
            changes.extend(kept.iter().map(|value| (*value as f64 * scale, 1)));
            rng.shuffle(&mut changes);
            let mut sums = [ExactSum::default(), ExactSum::default()];
            for (value, sign) in changes {
                sums[rng.usize(0..2)].add(value, sign);
            }
            let [mut sum, other] = sums;
            sum.merge(&other);
            assert_eq!(sum.value(), kept.iter().sum::<i64>() as f64 * scale, "seed {seed}");
        }
    }

    #[test]
    fn one_value_is_its_own_sum() {
        let mut rng = Rng::with_seed(0);
        let edges = [f64::INFINITY, f64::NEG_INFINITY, f64::MAX, f64::MIN_POSITIVE, 5e-324];
        for value in (0..10_000).map(|_| f64::from_bits(rng.u64(..))).chain(edges) {
            let mut sum = ExactSum::default();
            sum.add(value, 1);
            assert!(sum.value() == value || sum.value().is_nan() && value.is_nan(), "{value:e}");
        }
    }
}
