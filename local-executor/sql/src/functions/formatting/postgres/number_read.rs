//! Reads a number by a template. As in Postgres, each symbol takes one character, whatever that is.

use hopgate_types::{Result, SqlError, SqlState};

use super::number_template::{NumberTemplate, Symbol};

struct NumberScanner<'a> {
    template: &'a NumberTemplate,
    rest: &'a str,
    sign: Option<char>,
    digits: &'a mut String,
    /// How many digits have followed the point, once there was one.
    places: Option<usize>,
}

impl NumberTemplate {
    /// Puts the number into `unscaled` as an integer, and gives how many of its digits stand after the point.
    pub(crate) fn read(&self, text: &str, unscaled: &mut String) -> Result<usize> {
        if self.is_roman || self.has_exponent {
            return Err(SqlError::unsupported("reading a number by RN or EEEE"));
        }
        unscaled.clear();
        let mut scanner = NumberScanner { template: self, rest: text, sign: None, digits: unscaled, places: None };
        self.symbols.iter().for_each(|symbol| scanner.symbol(*symbol));
        let NumberScanner { sign, places, .. } = scanner;
        if unscaled.is_empty() {
            return Err(SqlState::InvalidTextRepresentation.error(format!("the template finds no digit in \"{text}\"")));
        }
        let whole = unscaled[..unscaled.len() - places.unwrap_or(0)].trim_start_matches('0');
        if whole.len() > self.whole_digits + self.shift {
            let message = format!("\"{text}\" has more digits before the point than the template");
            return Err(SqlState::NumericValueOutOfRange.error(message));
        }
        if sign == Some('-') {
            unscaled.insert(0, '-');
        }
        Ok(places.unwrap_or(0) + self.shift)
    }
}

impl NumberScanner<'_> {
    fn take(&mut self, fits: impl Fn(char) -> bool) -> Option<char> {
        let next = self.rest.chars().next().filter(|next| fits(*next))?;
        self.rest = &self.rest[next.len_utf8()..];
        Some(next)
    }

    /// Skips a character that can be no part of a number.
    fn skip_decoration(&mut self) {
        self.take(|next| !next.is_ascii_digit() && !".,+-".contains(next));
    }

    fn symbol(&mut self, symbol: Symbol) {
        let mut sign_of = |signs: &str| match self.take(|next| signs.contains(next)) {
            Some(sign) => self.sign = Some(sign),
            None => self.skip_decoration(),
        };
        match symbol {
            Symbol::Minus => sign_of("-"),
            Symbol::Plus => sign_of("+"),
            Symbol::Sign => sign_of("+-"),
            Symbol::Nine | Symbol::Zero | Symbol::Point => self.place(symbol),
            Symbol::Comma if !self.template.is_compact => _ = self.take(|next| next == ','),
            Symbol::Currency => self.skip_decoration(),
            Symbol::Ordinal(_) if !self.template.has_point => (0..2).for_each(|_| self.skip_decoration()),
            Symbol::Literal(_) => _ = self.take(|_| true),
            _ => {}
        }
    }

    fn place(&mut self, symbol: Symbol) {
        let template = self.template;
        let is_sign = |next| next == '+' || next == '-';
        self.take(|next| next == ' ');
        if self.sign.is_none() && symbol != Symbol::Point && self.digits.is_empty() {
            let sign = self.take(|next| is_sign(next) || template.has_brackets && next == '<');
            self.sign = sign.map(|sign| if sign == '+' { sign } else { '-' });
        }
        let Some(next) = self.take(|_| true) else {
            return;
        };
        let is_read = match (next, self.places) {
            ('0'..='9', Some(places)) if places == template.fraction_digits => return,
            ('0'..='9', _) => {
                self.digits.push(next);
                self.places = self.places.map(|places| places + 1);
                true
            }
            ('.', None) if template.has_point => {
                self.places = Some(0);
                true
            }
            _ => false,
        };
        if self.sign.is_none() && !self.digits.is_empty() {
            if is_read && template.has_anchored_sign {
                self.sign = self.take(is_sign);
            } else if is_sign(next) && (template.has_minus || template.has_plus) {
                self.sign = Some(next);
            }
        }
    }
}
