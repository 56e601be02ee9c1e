//! Translates Java's regular expressions, which Flink's functions take, into the regex crate's.

use hopgate_types::Result;

use super::syntax::{
    Escape, PatternReader, bad_escape, bad_range, invalid, literal, nothing_to_repeat, range, unbalanced, unsupported,
};

const LINE_ENDS: &str = r"\n\r\x{85}\x{2028}\x{2029}";

#[derive(Clone, Copy, Default)]
struct JavaFlags {
    ignores_case: bool,
    unicode_case: bool,
    unicode_classes: bool,
    multiline: bool,
    dot_matches_all: bool,
    unix_lines: bool,
    has_comments: bool,
}

struct Translator<'a> {
    reader: PatternReader<'a>,
    flags: JavaFlags,
    /// The flags to restore as each open group closes.
    outer_flags: Vec<JavaFlags>,
    end_markers: usize,
}

/// The only named groups of the result are the end markers that [`super::matcher::Matcher`] describes.
pub(super) fn translate(pattern: &str) -> Result<String> {
    let pattern = without_quoting(pattern);
    Translator { reader: PatternReader(&pattern), flags: JavaFlags::default(), outer_flags: Vec::new(), end_markers: 0 }
        .run()
}

/// Spells each character between `\Q` and `\E` by its code.
fn without_quoting(pattern: &str) -> String {
    let (mut reader, mut plain) = (PatternReader(pattern), String::new());
    while let Some(next) = reader.next() {
        if next == '\\' && reader.eat("Q") {
            let quoted = reader.until(r"\E").unwrap_or_else(|| std::mem::take(&mut reader.0));
            plain.extend(quoted.chars().map(|quoted| format!(r"\x{{{:X}}}", u32::from(quoted))));
        } else {
            plain.push(next);
            plain.extend(if next == '\\' { reader.next() } else { None });
        }
    }
    plain
}

impl Translator<'_> {
    fn next(&mut self) -> Option<char> {
        if self.flags.has_comments {
            self.reader.skip_comments();
        }
        self.reader.next()
    }

    fn run(mut self) -> Result<String> {
        let (mut source, mut can_repeat) = (String::new(), false);
        while let Some(next) = self.next() {
            source += &match next {
                '*' | '+' | '?' if !can_repeat => return Err(nothing_to_repeat()),
                // Java takes a count after no atom as a repetition of the empty text.
                '{' if !can_repeat => format!("(?:){}", self.quantifier(next)?),
                '*' | '+' | '?' | '{' => self.quantifier(next)?,
                '(' => self.open_group()?.into(),
                ')' => {
                    self.flags = self.outer_flags.pop().ok_or_else(|| unbalanced("parentheses"))?;
                    ")".into()
                }
                '|' => "|".into(),
                '^' => self.line_anchor(true),
                '$' if self.flags.multiline => self.line_anchor(false),
                '$' => self.end_of_last_line(),
                '.' if self.flags.dot_matches_all => "(?s:.)".into(),
                '.' if self.flags.unix_lines => r"[^\n]".into(),
                '.' => format!("[^{LINE_ENDS}]"),
                '[' => self.class().map(|class| self.folded(class))?,
                '\\' if self.reader.eat("Z") => self.end_of_last_line(),
                '\\' => match self.escape()? {
                    Escape::Char(character) => self.character(character)?,
                    Escape::Class(class) => class,
                    Escape::Other(other) => other.into(),
                },
                _ => self.character(next)?,
            };
            can_repeat = !matches!(next, '*' | '+' | '?' | '{' | '(' | '|');
        }
        if self.outer_flags.is_empty() { Ok(source) } else { Err(unbalanced("parentheses")) }
    }

    fn quantifier(&mut self, first: char) -> Result<String> {
        let quantifier = if first == '{' { self.reader.bounds(i32::MAX.unsigned_abs())? } else { first.into() };
        if self.reader.eat("+") {
            return Err(unsupported("a possessive quantifier"));
        }
        Ok(if self.reader.eat("?") { quantifier + "?" } else { quantifier })
    }

    fn line_anchor(&self, is_start: bool) -> String {
        let anchor = if is_start { '^' } else { '$' };
        match (self.flags.multiline, self.flags.unix_lines) {
            (false, _) => anchor.into(),
            (true, true) => format!("(?m:{anchor})"),
            (true, false) => format!("(?mR:{anchor})"),
        }
    }

    fn end_of_last_line(&mut self) -> String {
        self.end_markers += 1;
        let line_end = if self.flags.unix_lines { r"\n".into() } else { format!(r"\r\n|[{LINE_ENDS}]") };
        format!(r"(?:(?<end{}>{line_end})?\z)", self.end_markers)
    }

    fn open_group(&mut self) -> Result<&'static str> {
        let outer = self.flags;
        let opening = if !self.reader.eat("?") {
            "("
        } else if self.reader.eat_any(&["=", "!", "<=", "<!"]) {
            return Err(unsupported("look-ahead or look-behind"));
        } else if self.reader.eat(">") {
            return Err(unsupported("an atomic group"));
        } else if self.reader.eat("<") {
            let is_name = |name: &&str| {
                name.starts_with(|first: char| first.is_ascii_alphabetic())
                    && name.chars().all(|letter| letter.is_ascii_alphanumeric())
            };
            self.reader.until(">").filter(is_name).ok_or_else(|| invalid("the name of a group is wrong"))?;
            "("
        } else if self.read_flags()? == ')' {
            return Ok("");
        } else {
            "(?:"
        };
        self.outer_flags.push(outer);
        Ok(opening)
    }

    /// Reads inline flags, and returns the `:` or `)` that ends them.
    fn read_flags(&mut self) -> Result<char> {
        let mut is_on = true;
        loop {
            match self.reader.next() {
                Some(end @ (':' | ')')) => return Ok(end),
                Some('-') if is_on => is_on = false,
                Some('i') => self.flags.ignores_case = is_on,
                Some('u') => self.flags.unicode_case = is_on,
                Some('U') => (self.flags.unicode_classes, self.flags.unicode_case) = (is_on, is_on),
                Some('m') => self.flags.multiline = is_on,
                Some('s') => self.flags.dot_matches_all = is_on,
                Some('d') => self.flags.unix_lines = is_on,
                Some('x') => self.flags.has_comments = is_on,
                _ => return Err(invalid("a flag is unknown")),
            }
        }
    }

    fn character(&self, character: char) -> Result<String> {
        if !self.flags.ignores_case {
            return Ok(literal(character));
        }
        Ok(self.folded(format!("[{}]", self.members(character, character)?)))
    }

    /// Makes a class ignore case. The regex crate's flag folds all of Unicode, which Java does only when asked.
    fn folded(&self, class: String) -> String {
        if self.flags.ignores_case && self.flags.unicode_case { format!("(?i:{class})") } else { class }
    }

    /// A range in a class, and the other case of its ASCII letters if case is ignored.
    fn members(&self, first: char, last: char) -> Result<String> {
        let mut members = range(first, last)?;
        if self.flags.ignores_case {
            let letters = ('A'..='Z').chain('a'..='z').filter(|letter| (first..=last).contains(letter));
            members.extend(letters.flat_map(|letter| [letter.to_ascii_lowercase(), letter.to_ascii_uppercase()]));
        }
        Ok(members)
    }

    fn class(&mut self) -> Result<String> {
        let (mut class, mut depth, mut next) = (String::new(), 0_usize, '[');
        loop {
            match next {
                '[' => {
                    depth += 1;
                    class += if self.reader.eat("^") { "[^" } else { "[" };
                    if self.reader.eat("]") {
                        class += &self.range_from(']')?;
                    }
                }
                ']' if depth == 1 => return Ok(class + "]"),
                ']' => {
                    depth -= 1;
                    class.push(']');
                }
                '&' if self.reader.eat("&") => class += "&&",
                _ => match self.member(next)? {
                    Escape::Char(first) => class += &self.range_from(first)?,
                    Escape::Class(inner) => class += &inner,
                    Escape::Other(_) => return Err(bad_escape()),
                },
            }
            next = self.next().ok_or_else(|| unbalanced("brackets"))?;
        }
    }

    fn member(&mut self, first: char) -> Result<Escape> {
        if first == '\\' { self.escape() } else { Ok(Escape::Char(first)) }
    }

    fn range_from(&mut self, first: char) -> Result<String> {
        if !self.reader.eat_range_dash(&['[']) {
            return self.members(first, first);
        }
        let next = self.next().ok_or_else(bad_range)?;
        let Escape::Char(last) = self.member(next)? else { return Err(bad_range()) };
        self.members(first, last)
    }

    fn escape(&mut self) -> Result<Escape> {
        let letter = self.reader.next().ok_or_else(bad_escape)?;
        let class = |members: &str| Escape::class(members, letter.is_ascii_uppercase());
        Ok(match letter {
            'd' | 'D' | 's' | 'S' | 'w' | 'W' if self.flags.unicode_classes => Escape::Class(format!(r"\{letter}")),
            'd' | 'D' => class("0-9"),
            's' | 'S' => class("[:space:]"),
            'w' | 'W' => class("[:word:]"),
            'h' | 'H' => class(r"\t\x{180E}\p{Zs}"),
            'v' | 'V' => class(r"\n-\r\x{85}\x{2028}\x{2029}"),
            'p' | 'P' => class(&self.property()?),
            // Unlike `\w`, these know all of Unicode's letters in Java 17.
            'b' => Escape::Other(r"\b"),
            'B' => Escape::Other(r"\B"),
            'A' => Escape::Other(r"\A"),
            'z' => Escape::Other(r"\z"),
            'R' => Escape::Other(r"(?:\r\n|[\n-\r\x{85}\x{2028}\x{2029}])"),
            'a' => Escape::Char('\x07'),
            'e' => Escape::Char('\x1b'),
            'f' => Escape::Char('\x0c'),
            'n' => Escape::Char('\n'),
            'r' => Escape::Char('\r'),
            't' => Escape::Char('\t'),
            'c' => Escape::code(self.reader.next().map(|control| u32::from(control) ^ 64))?,
            '0' => {
                let most = if matches!(self.reader.peek(), Some('0'..='3')) { 3 } else { 2 };
                Escape::code(self.reader.number(8, 1, most))?
            }
            'x' if self.reader.eat("{") => Escape::code(self.reader.number(16, 1, 8).filter(|_| self.reader.eat("}")))?,
            'x' => Escape::code(self.reader.number(16, 2, 2))?,
            'u' => Escape::code(self.utf16_code())?,
            '1'..='9' | 'k' => return Err(unsupported("a back-reference")),
            'G' | 'N' | 'X' => return Err(unsupported(&format!(r"\{letter}"))),
            _ if letter.is_ascii_alphabetic() => return Err(bad_escape()),
            _ => Escape::Char(letter),
        })
    }

    fn utf16_code(&mut self) -> Option<u32> {
        let high = self.reader.number(16, 4, 4)?;
        if !(0xD800..0xDC00).contains(&high) || !self.reader.eat(r"\u") {
            return Some(high);
        }
        let low = self.reader.number(16, 4, 4)?;
        Some(if (0xDC00..0xE000).contains(&low) { 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00) } else { high })
    }

    /// The members of the class that is named after `\p`.
    fn property(&mut self) -> Result<String> {
        let name = if self.reader.eat("{") {
            self.reader.until("}").map(String::from)
        } else {
            self.reader.next().map(String::from)
        };
        let name = name.ok_or_else(bad_escape)?;
        let (ascii, unicode) = match name.as_str() {
            "Lower" | "Upper" if self.flags.ignores_case => ("[:alpha:]", r"\p{Cased}"),
            "Lu" | "Ll" | "Lt" if self.flags.ignores_case => return Ok(r"\p{LC}".into()),
            "Lower" => ("[:lower:]", r"\p{Lowercase}"),
            "Upper" => ("[:upper:]", r"\p{Uppercase}"),
            "Alpha" => ("[:alpha:]", r"\p{Alphabetic}"),
            "Digit" => ("[:digit:]", r"\d"),
            "Alnum" => ("[:alnum:]", r"\p{Alphabetic}\d"),
            "Punct" => ("[:punct:]", r"\p{P}"),
            "Graph" => ("[:graph:]", r"[^\s\p{Cc}\p{Cn}]"),
            "Print" => ("[:print:]", r"[^\s\p{Cc}\p{Cn}]\p{Zs}"),
            "Blank" => ("[:blank:]", r"\t\p{Zs}"),
            "Cntrl" => ("[:cntrl:]", r"\p{Cc}"),
            "XDigit" => ("[:xdigit:]", r"\d\p{Hex_Digit}"),
            "Space" => ("[:space:]", r"\s"),
            _ if name.starts_with("In") => return Err(unsupported("a Unicode block")),
            _ => return Ok(format!(r"\p{{{}}}", name.strip_prefix("Is").unwrap_or(&name))),
        };
        Ok(if self.flags.unicode_classes { unicode } else { ascii }.into())
    }
}
