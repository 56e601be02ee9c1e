//! Lays a number's digits and sign out by a template.

use std::iter::repeat_n;

use hopgate_types::{Result, SqlState};

use super::digits::Number;
use super::number_template::{NumberTemplate, Symbol};
use super::template::{Case, ordinal_suffix};

impl NumberTemplate {
    pub(crate) fn print(&self, out: &mut String, number: Number<'_>) -> Result<()> {
        if self.has_exponent {
            let (whole, fraction) = (self.whole_digits, self.fraction_digits);
            let overflow = || format!(" {}.{}", "#".repeat(whole), "#".repeat(fraction + 4));
            out.push_str(&number.scientific(fraction).unwrap_or_else(overflow));
            return Ok(());
        }
        let mut layout = NumberLayout::new(self, number);
        for symbol in &self.symbols {
            let sign = layout.sign;
            match *symbol {
                Symbol::Nine | Symbol::Zero | Symbol::Point if !self.is_roman => layout.place(out, *symbol),
                Symbol::Comma if layout.follows_digit => out.push(','),
                Symbol::Minus if sign == '-' => out.push(sign),
                Symbol::Plus if sign == '+' && !self.is_roman => out.push(sign),
                Symbol::Sign if !self.is_roman => out.push(sign),
                Symbol::Comma | Symbol::Minus | Symbol::Plus => layout.pad(out),
                Symbol::Currency => out.push(' '),
                Symbol::Literal(character) => out.push(character),
                Symbol::Roman(case) => {
                    let numeral = if case == Case::Lower { number.roman().to_lowercase() } else { number.roman() };
                    (numeral.len()..15).for_each(|_| layout.pad(out));
                    out.push_str(&numeral);
                }
                Symbol::Ordinal(case) if !(self.is_roman || self.has_point || sign == '-') => {
                    match layout.digits.as_bytes() {
                        [b'#', ..] => {}
                        [.., b'0'..=b'9'] => out.push_str(ordinal_suffix(&layout.digits, case)),
                        _ => {
                            return Err(SqlState::InvalidTextRepresentation.error("TH needs a number with digits"));
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// One number on its way through the template. A place is a `9`, a `0` or the point.
struct NumberLayout<'a> {
    template: &'a NumberTemplate,
    sign: char,
    /// The digits with their point, or `#` for each digit if the number does not fit.
    digits: String,
    /// How many of `digits` have been used.
    used: usize,
    /// Under `FM`, the index of the last of `digits` that is shown.
    last_shown: Option<usize>,
    /// The places before the first digit.
    blanks: usize,
    place: usize,
    /// The place after which a closing sign stands, from 1.
    last_place: usize,
    owes_sign: bool,
    has_trailing_sign: bool,
    has_brackets: bool,
    follows_digit: bool,
    has_fraction: bool,
}

impl<'a> NumberLayout<'a> {
    fn new(template: &'a NumberTemplate, number: Number<'_>) -> Self {
        let whole = template.whole_digits + template.shift;
        let (is_negative, mut digits) = number.fixed(template.shift, template.fraction_digits);
        let is_negative = is_negative && !template.is_roman;
        // A float may have fewer digits to trust than the template asks for.
        let (needed, fraction) = digits.split_once('.').map_or((digits.len(), 0), |it| (it.0.len(), it.1.len()));
        let fraction = if digits.starts_with(char::is_alphabetic) { template.fraction_digits } else { fraction };
        if needed > whole {
            digits = repeat_n('#', whole).chain(['.']).chain(repeat_n('#', fraction)).collect();
        }
        let blanks = whole.saturating_sub(needed);
        let last_shown = (template.is_compact && template.has_point && digits.contains('.')).then(|| {
            let last_zero = template.zeros_until.saturating_sub(blanks).min(digits.len() - 1);
            last_zero.max(digits.trim_end_matches('0').len() - 1)
        });
        let has_own_place = template.has_minus || template.has_plus;
        let drops_sign = !has_own_place && !is_negative && template.is_compact;
        let owes_sign = !template.has_minus && (!drops_sign || template.has_anchored_sign);
        let extra_places = usize::from(owes_sign || blanks > 0) + usize::from(template.has_point);
        let sign_is_last = |before| !has_own_place && before == whole;
        Self {
            template,
            sign: if is_negative { '-' } else { '+' },
            digits,
            used: 0,
            last_shown,
            blanks,
            place: 0,
            last_place: (whole + fraction + extra_places).saturating_sub(1),
            owes_sign,
            has_trailing_sign: template.has_anchored_sign && template.digits_before_sign.is_none_or(sign_is_last),
            has_brackets: template.has_brackets && !drops_sign,
            follows_digit: false,
            has_fraction: fraction > 0,
        }
    }

    fn pad(&self, out: &mut String) {
        if !self.template.is_compact {
            out.push(' ');
        }
    }

    fn place(&mut self, out: &mut String, symbol: Symbol) {
        let zeros_from = self.template.zeros_from;
        // The 0 of 0.5 is left out, unless nothing follows the point.
        let is_lone_zero = zeros_from.is_none() && self.used == 0 && self.digits.starts_with('0') && self.has_fraction;
        let ends_at_point = self.last_shown.is_some_and(|last| self.digits.as_bytes()[last] == b'.');
        let has_begun = self.place >= self.blanks || zeros_from.is_some_and(|from| from <= self.place);
        if self.owes_sign && has_begun && (!is_lone_zero || ends_at_point) && !self.has_trailing_sign {
            self.owes_sign = false;
            match self.sign {
                sign if self.template.has_anchored_sign => out.push(sign),
                '-' => out.push(if self.has_brackets { '<' } else { '-' }),
                _ if self.has_brackets => out.push(' '),
                _ => self.pad(out),
            }
        }

        self.follows_digit = false;
        if !has_begun {
            self.pad(out);
        } else if self.place < self.blanks {
            out.push('0');
            self.follows_digit = true;
        } else if let Some(digit) = self.digits.as_bytes().get(self.used).map(|byte| char::from(*byte)) {
            let is_spare = symbol != Symbol::Zero && self.last_shown.is_some_and(|last| self.used > last);
            match digit {
                '.' => out.push(digit),
                _ if is_spare => {}
                _ if is_lone_zero && ends_at_point => out.push(digit),
                _ if is_lone_zero => self.pad(out),
                _ => {
                    out.push(digit);
                    self.follows_digit = true;
                }
            }
            self.used += 1;
        }

        self.place += 1;
        if self.place == self.last_place && self.last_shown != Some(self.used) {
            if self.has_brackets && !self.owes_sign {
                out.push(if self.sign == '-' { '>' } else { ' ' });
            } else if self.has_trailing_sign {
                out.push(self.sign);
            }
        }
    }
}
