//! What the translations of Java's and Postgres's regular expressions into the regex crate's have in common.

use hopgate_types::{Result, SqlError, SqlState};

/// The part of a pattern that has not been read yet.
pub(super) struct PatternReader<'a>(pub(super) &'a str);

impl<'a> PatternReader<'a> {
    pub(super) fn peek(&self) -> Option<char> {
        self.0.chars().next()
    }

    pub(super) fn next(&mut self) -> Option<char> {
        let next = self.peek()?;
        self.0 = &self.0[next.len_utf8()..];
        Some(next)
    }

    pub(super) fn eat(&mut self, prefix: &str) -> bool {
        self.0.strip_prefix(prefix).map(|rest| self.0 = rest).is_some()
    }

    pub(super) fn eat_any(&mut self, prefixes: &[&str]) -> bool {
        prefixes.iter().any(|prefix| self.eat(prefix))
    }

    /// Reads past the next `end`, and gives what stood before it.
    pub(super) fn until(&mut self, end: &str) -> Option<&'a str> {
        let (before, rest) = self.0.split_once(end)?;
        self.0 = rest;
        Some(before)
    }

    /// Reads a number of at least `fewest` and at most `most` digits.
    pub(super) fn number(&mut self, radix: u32, fewest: usize, most: usize) -> Option<u32> {
        let length = self.0.chars().take(most).take_while(|digit| digit.is_digit(radix)).count();
        let (digits, rest) = self.0.split_at(length);
        let number = u32::from_str_radix(digits, radix).ok().filter(|_| length >= fewest)?;
        self.0 = rest;
        Some(number)
    }

    /// Reads `m}`, `m,}` or `m,n}`, and gives the whole quantifier.
    pub(super) fn bounds(&mut self, limit: u32) -> Result<String> {
        let fewest = self.number(10, 1, usize::MAX);
        let most = if self.eat(",") { self.number(10, 1, usize::MAX) } else { fewest };
        match (fewest, most, self.eat("}")) {
            (Some(fewest), None, true) if fewest <= limit => Ok(format!("{{{fewest},}}")),
            (Some(fewest), Some(most), true) if fewest <= most && most <= limit => Ok(format!("{{{fewest},{most}}}")),
            _ => Err(invalid("the count of a repetition is wrong")),
        }
    }

    /// Passes over white space, and comments from `#` to the end of their line.
    pub(super) fn skip_comments(&mut self) {
        loop {
            self.0 = self.0.trim_start_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r']);
            if !self.eat("#") {
                return;
            }
            if self.until("\n").is_none() {
                self.0 = "";
            }
        }
    }

    /// Whether a `-` follows that makes a range, being neither last in its class nor before any of `except`.
    pub(super) fn eat_range_dash(&mut self, except: &[char]) -> bool {
        self.0.strip_prefix('-').is_some_and(|rest| !rest.starts_with(']') && !rest.starts_with(except))
            && self.eat("-")
    }
}

/// What a backslash and its letters stand for.
pub(super) enum Escape {
    Char(char),
    /// A class in the regex crate's syntax, which may also stand inside another class.
    Class(String),
    /// Anything else in that syntax.
    Other(&'static str),
}

impl Escape {
    pub(super) fn class(members: &str, is_negated: bool) -> Self {
        Self::Class(format!("[{}{members}]", if is_negated { "^" } else { "" }))
    }

    pub(super) fn code(code: Option<u32>) -> Result<Self> {
        let code = code.filter(|code| *code <= u32::from(char::MAX)).ok_or_else(bad_escape)?;
        char::from_u32(code).map(Self::Char).ok_or_else(|| unsupported("half of a surrogate pair"))
    }
}

/// A character as a literal of the regex crate, valid inside a class and outside. Java and Postgres do not read it.
pub(super) fn literal(character: char) -> String {
    if character.is_ascii_alphanumeric() { character.into() } else { format!(r"\x{{{:X}}}", u32::from(character)) }
}

pub(super) fn range(first: char, last: char) -> Result<String> {
    if first > last {
        return Err(bad_range());
    }
    Ok(format!("{}-{}", literal(first), literal(last)))
}

/// The error for a pattern that Java or Postgres refuses too.
pub(super) fn invalid(reason: &str) -> SqlError {
    SqlState::InvalidRegularExpression.error(format!("invalid regular expression: {reason}"))
}

pub(super) fn bad_escape() -> SqlError {
    invalid("a backslash begins no known escape")
}

pub(super) fn bad_range() -> SqlError {
    invalid("a range of characters is wrong")
}

pub(super) fn unbalanced(what: &str) -> SqlError {
    invalid(&format!("its {what} are not balanced"))
}

pub(super) fn nothing_to_repeat() -> SqlError {
    invalid("a quantifier has nothing to repeat")
}

/// The error for a pattern that Java or Postgres accepts, but that cannot be translated.
pub(super) fn unsupported(what: &str) -> SqlError {
    SqlError::unsupported(format!("{what} in a regular expression"))
}
