//! Postgres's templates for numbers, such as `FM999,990.00`. The locale is C: `D` is a point, `G` a comma, `L` a space.

use hopgate_types::{Result, SqlState};

use super::template::{Case, take_keyword, take_literal};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Symbol {
    /// A digit that may be left out.
    Nine,
    /// A digit that is always written.
    Zero,
    Point,
    Comma,
    Currency,
    /// `S`, which stands right beside the digits.
    AnchoredSign,
    Minus,
    Plus,
    Sign,
    Brackets,
    Roman(Case),
    Ordinal(Case),
    /// `V`: the number is multiplied by ten for each digit that follows.
    Shift,
    Exponent,
    Compact,
    /// A keyword that Postgres accepts and ignores.
    Ignored,
    Literal(char),
}

const KEYWORDS: &[(&str, Symbol)] = &[
    ("9", Symbol::Nine),
    ("0", Symbol::Zero),
    (".", Symbol::Point),
    ("D", Symbol::Point),
    (",", Symbol::Comma),
    ("G", Symbol::Comma),
    ("L", Symbol::Currency),
    ("MI", Symbol::Minus),
    ("PL", Symbol::Plus),
    ("PR", Symbol::Brackets),
    ("SG", Symbol::Sign),
    ("SP", Symbol::Ignored),
    ("S", Symbol::AnchoredSign),
    ("RN", Symbol::Roman(Case::Upper)),
    ("TH", Symbol::Ordinal(Case::Upper)),
    ("V", Symbol::Shift),
    ("EEEE", Symbol::Exponent),
    ("FM", Symbol::Compact),
    ("B", Symbol::Ignored),
    ("C", Symbol::Ignored),
];

#[derive(Debug, Default)]
pub(crate) struct NumberTemplate {
    pub(super) symbols: Vec<Symbol>,
    /// Digits before the point or `V`.
    pub(super) whole_digits: usize,
    pub(super) fraction_digits: usize,
    /// Digits after `V`.
    pub(super) shift: usize,
    /// The place of the first `0` before the point, from which on leading zeros are written.
    pub(super) zeros_from: Option<usize>,
    /// How many digits there are up to the last `0`.
    pub(super) zeros_until: usize,
    /// How many digits precede an `S` that stands before the point.
    pub(super) digits_before_sign: Option<usize>,
    pub(super) has_point: bool,
    pub(super) has_anchored_sign: bool,
    pub(super) has_minus: bool,
    pub(super) has_plus: bool,
    pub(super) has_brackets: bool,
    pub(super) has_exponent: bool,
    pub(super) is_roman: bool,
    pub(super) is_compact: bool,
    has_shift: bool,
}

impl NumberTemplate {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let (mut template, mut rest) = (Self::default(), text);
        while !rest.is_empty() {
            let found =
                KEYWORDS.iter().find_map(|(name, symbol)| Some((*name, *symbol, take_keyword(&mut rest, name)?)));
            let Some((name, symbol, case)) = found else {
                take_literal(&mut rest, |character, _| template.symbols.push(Symbol::Literal(character)));
                continue;
            };
            if !template.admits(symbol) {
                let message = format!("in the template '{text}', {name} does not go with what stands before it");
                return Err(SqlState::SyntaxError.error(message));
            }
            template.push(match symbol {
                Symbol::Roman(_) => Symbol::Roman(case),
                Symbol::Ordinal(_) => Symbol::Ordinal(case),
                other => other,
            });
        }
        Ok(template)
    }

    fn admits(&self, symbol: Symbol) -> bool {
        let has_sign = self.has_anchored_sign || self.has_minus || self.has_plus;
        match symbol {
            _ if self.has_exponent => false,
            Symbol::Nine | Symbol::Zero => !self.has_brackets,
            Symbol::Point => !self.has_point && !self.has_shift,
            Symbol::Shift => !self.has_point,
            Symbol::AnchoredSign => !has_sign && !self.has_brackets,
            Symbol::Minus | Symbol::Plus | Symbol::Sign => !self.has_anchored_sign,
            Symbol::Brackets => !has_sign,
            Symbol::Exponent => !(has_sign || self.has_brackets || self.is_compact || self.is_roman || self.has_shift),
            _ => true,
        }
    }

    fn push(&mut self, symbol: Symbol) {
        match symbol {
            Symbol::Nine if self.has_shift => self.shift += 1,
            Symbol::Nine | Symbol::Zero if self.has_point => self.fraction_digits += 1,
            Symbol::Nine => self.whole_digits += 1,
            Symbol::Zero => {
                self.zeros_from.get_or_insert(self.whole_digits);
                self.whole_digits += 1;
            }
            Symbol::Point => self.has_point = true,
            Symbol::AnchoredSign => {
                self.has_anchored_sign = true;
                self.digits_before_sign = (!self.has_point).then_some(self.whole_digits);
            }
            Symbol::Minus => self.has_minus = true,
            Symbol::Plus => self.has_plus = true,
            Symbol::Sign => (self.has_minus, self.has_plus) = (true, true),
            Symbol::Brackets => self.has_brackets = true,
            Symbol::Roman(_) => self.is_roman = true,
            Symbol::Shift => self.has_shift = true,
            Symbol::Exponent => self.has_exponent = true,
            Symbol::Compact => self.is_compact = true,
            Symbol::Comma | Symbol::Currency | Symbol::Ordinal(_) | Symbol::Ignored | Symbol::Literal(_) => {}
        }
        if symbol == Symbol::Zero {
            self.zeros_until = self.whole_digits + self.fraction_digits;
        }
        self.symbols.push(symbol);
    }
}
