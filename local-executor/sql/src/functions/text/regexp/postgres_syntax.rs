//! Translates Postgres's regular expressions into the regex crate's, with the classes of the locale C.UTF-8.

use std::cmp::Reverse;

use hopgate_types::{Result, SqlState};

use super::syntax::{
    Escape, PatternReader, bad_escape, bad_range, invalid, literal, nothing_to_repeat, range, unbalanced, unsupported,
};

const ALPHANUMERIC: &str = r"\p{Alphabetic}\d";
const SPACE: &str = r"[\s--[\x{85}\x{A0}\x{2007}\x{202F}]]";
const CONTROL: &str = r"\p{Cc}\x{2028}\x{2029}";
const MOST_REPETITIONS: u32 = 255;
/// The regex crate refuses deeper patterns anyway.
const MOST_OPEN_GROUPS: usize = 250;

/// What a function's flags, or the options at the start of a pattern, ask for.
#[derive(Clone, Copy, Default)]
pub(super) struct PostgresFlags {
    pub(super) is_global: bool,
    ignores_case: bool,
    /// `.` and negated classes do not match a newline.
    stops_at_newline: bool,
    anchors_at_newline: bool,
    is_literal: bool,
    has_comments: bool,
}

impl PostgresFlags {
    pub(super) fn parse(letters: &str) -> Result<Self> {
        let mut flags = Self { is_global: letters.contains('g'), ..Self::default() };
        for letter in letters.chars().filter(|letter| *letter != 'g') {
            if !flags.set(letter)? {
                let message = format!("\"{letter}\" is not a flag of regular expressions");
                return Err(SqlState::InvalidParameterValue.error(message));
            }
        }
        Ok(flags)
    }

    /// Applies one flag letter, and returns whether the letter is known.
    fn set(&mut self, letter: char) -> Result<bool> {
        match letter {
            'c' | 'i' => self.ignores_case = letter == 'i',
            't' | 'x' => self.has_comments = letter == 'x',
            'm' | 'n' | 'p' | 's' | 'w' => {
                self.stops_at_newline = matches!(letter, 'm' | 'n' | 'p');
                self.anchors_at_newline = matches!(letter, 'm' | 'n' | 'w');
            }
            'q' => self.is_literal = true,
            'b' | 'e' => return Err(unsupported(&format!("the flag \"{letter}\""))),
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// One alternative of a group.
struct Branch {
    source: String,
    /// How many characters it matches, if it has no group and no quantifier.
    width: Option<usize>,
}

impl Branch {
    fn new() -> Self {
        Self { source: String::new(), width: Some(0) }
    }

    fn push(&mut self, source: &str, width: Option<usize>) {
        self.source += source;
        self.width = self.width.zip(width).map(|(before, more)| before + more);
    }
}

struct RegexGroup {
    opening: &'static str,
    earlier: Vec<Branch>,
    last: Branch,
}

impl RegexGroup {
    fn new(opening: &'static str) -> Self {
        Self { opening, earlier: Vec::new(), last: Branch::new() }
    }

    /// Postgres takes the longest alternative that matches and the crate the first, so the longest go first
    /// where their lengths are known.
    fn close(self) -> String {
        let mut branches = self.earlier;
        branches.push(self.last);
        if branches.iter().all(|branch| branch.width.is_some()) {
            branches.sort_by_key(|branch| Reverse(branch.width));
        }
        let sources: Vec<_> = branches.into_iter().map(|branch| branch.source).collect();
        format!("{}{})", self.opening, sources.join("|"))
    }
}

pub(super) fn translate(pattern: &str, mut flags: PostgresFlags) -> Result<String> {
    let mut reader = PatternReader(pattern);
    if !flags.is_literal {
        read_options(&mut reader, &mut flags)?;
    }
    let source = if flags.is_literal { reader.0.chars().map(literal).collect() } else { expression(reader, flags)? };
    Ok(if flags.ignores_case { format!("(?i){source}") } else { source })
}

fn read_options(reader: &mut PatternReader<'_>, flags: &mut PostgresFlags) -> Result<()> {
    if reader.eat("***=") {
        flags.is_literal = true;
        return Ok(());
    }
    reader.eat("***:");
    if reader.0.strip_prefix("(?").is_some_and(|rest| rest.starts_with(char::is_alphabetic)) {
        let unknown = || invalid("an option at its start is unknown");
        for letter in reader.until(")").ok_or_else(unknown)?.chars().skip(2) {
            if !flags.set(letter)? {
                return Err(unknown());
            }
        }
    }
    Ok(())
}

fn expression(mut reader: PatternReader<'_>, flags: PostgresFlags) -> Result<String> {
    let (mut group, mut outer_groups, mut can_repeat) = (RegexGroup::new("(?:"), Vec::new(), false);
    loop {
        if flags.has_comments {
            reader.skip_comments();
        }
        let Some(next) = reader.next() else { break };
        let is_bound = next == '{' && reader.peek().is_some_and(|digit| digit.is_ascii_digit());
        can_repeat = match next {
            _ if is_bound || matches!(next, '*' | '+' | '?') => {
                if !can_repeat {
                    return Err(nothing_to_repeat());
                }
                group.last.push(&if is_bound { reader.bounds(MOST_REPETITIONS)? } else { next.into() }, None);
                group.last.push(if reader.eat("?") { "?" } else { "" }, None);
                false
            }
            '(' if reader.eat("?#") => {
                reader.0 = reader.0.split_once(')').map_or("", |(_, rest)| rest);
                can_repeat
            }
            '(' if reader.eat_any(&["?=", "?!", "?<=", "?<!"]) => return Err(unsupported("look-ahead or look-behind")),
            '(' if outer_groups.len() == MOST_OPEN_GROUPS => return Err(unsupported("such deep nesting")),
            '(' => {
                let inner = RegexGroup::new(if reader.eat("?:") { "(?:" } else { "(" });
                outer_groups.push(std::mem::replace(&mut group, inner));
                false
            }
            ')' => {
                let outer = outer_groups.pop().ok_or_else(|| unbalanced("parentheses"))?;
                let inner = std::mem::replace(&mut group, outer);
                group.last.push(&inner.close(), None);
                true
            }
            '|' => {
                group.earlier.push(std::mem::replace(&mut group.last, Branch::new()));
                false
            }
            _ => {
                let (source, width) = match atom(next, &mut reader, flags)? {
                    Escape::Char(character) => (literal(character), 1),
                    Escape::Class(class) => (class, 1),
                    Escape::Other(anchor) => (anchor.into(), 0),
                };
                group.last.push(&source, Some(width));
                width > 0
            }
        };
    }
    if outer_groups.is_empty() { Ok(group.close()) } else { Err(unbalanced("parentheses")) }
}

fn atom(first: char, reader: &mut PatternReader<'_>, flags: PostgresFlags) -> Result<Escape> {
    Ok(match first {
        '^' => Escape::Other(if flags.anchors_at_newline { "(?m:^)" } else { "^" }),
        '$' => Escape::Other(if flags.anchors_at_newline { "(?m:$)" } else { "$" }),
        '.' => Escape::Class(if flags.stops_at_newline { "." } else { "(?s:.)" }.into()),
        '[' if reader.eat("[:<:]]") => Escape::Other(r"\b{start}"),
        '[' if reader.eat("[:>:]]") => Escape::Other(r"\b{end}"),
        '[' => class(reader, flags)?,
        '\\' => escape(reader)?,
        _ => Escape::Char(first),
    })
}

fn class(reader: &mut PatternReader<'_>, flags: PostgresFlags) -> Result<Escape> {
    let is_negated = reader.eat("^");
    let mut members = String::new();
    while members.is_empty() || !reader.eat("]") {
        members += &match (member(reader, flags)?, reader.eat_range_dash(&[])) {
            (Escape::Char(only), false) => literal(only),
            (Escape::Class(class), false) => class,
            (Escape::Char(first), true) => match member(reader, flags)? {
                Escape::Char(last) if !reader.eat_range_dash(&[]) => range(first, last)?,
                _ => return Err(bad_range()),
            },
            (Escape::Class(_), true) => return Err(bad_range()),
            (Escape::Other(_), _) => return Err(bad_escape()),
        };
    }
    if is_negated && flags.stops_at_newline {
        members += r"\n";
    }
    Ok(Escape::class(&members, is_negated))
}

fn member(reader: &mut PatternReader<'_>, flags: PostgresFlags) -> Result<Escape> {
    let unclosed = || unbalanced("brackets");
    if reader.eat("[:") {
        let name = match reader.until(":]").ok_or_else(unclosed)? {
            "lower" | "upper" if flags.ignores_case => "alpha",
            name => name,
        };
        return Ok(Escape::class(&named_class(name)?, false));
    }
    for (opening, closing) in [("[.", ".]"), ("[=", "=]")] {
        if reader.eat(opening) {
            let element = reader.until(closing).ok_or_else(unclosed)?;
            return element.parse().map(Escape::Char).map_err(|_| unsupported("a named collating element"));
        }
    }
    match reader.next().ok_or_else(unclosed)? {
        '\\' => escape(reader),
        other => Ok(Escape::Char(other)),
    }
}

fn named_class(name: &str) -> Result<String> {
    Ok(match name {
        "alnum" => ALPHANUMERIC.into(),
        "alpha" => format!("[{ALPHANUMERIC}--0-9]"),
        "word" => format!("{ALPHANUMERIC}_"),
        "lower" => r"\p{Lowercase}".into(),
        "upper" => r"\p{Uppercase}\p{Lt}".into(),
        "space" => SPACE.into(),
        "cntrl" => r"\p{Cc}".into(),
        "print" => format!(r"[^{CONTROL}\p{{Cn}}]"),
        "graph" => format!(r"[^{CONTROL}\p{{Cn}}{SPACE}]"),
        "punct" => format!(r"[^{CONTROL}\p{{Cn}}{SPACE}{ALPHANUMERIC}]"),
        "ascii" | "blank" | "digit" | "xdigit" => format!("[:{name}:]"),
        _ => return Err(invalid(&format!("there is no class [:{name}:]"))),
    })
}

fn escape(reader: &mut PatternReader<'_>) -> Result<Escape> {
    // Three octal digits are a character, as is any number with a leading zero.
    let fewest_digits = if reader.peek() == Some('0') { 1 } else { 3 };
    if let Some(code) = reader.number(8, fewest_digits, 3) {
        return Escape::code(Some(code));
    }
    let letter = reader.next().ok_or_else(bad_escape)?;
    let class = |name| named_class(name).map(|members| Escape::class(&members, letter.is_ascii_uppercase()));
    Ok(match letter {
        'd' | 'D' => class("digit")?,
        's' | 'S' => class("space")?,
        'w' | 'W' => class("word")?,
        'A' => Escape::Other(r"\A"),
        'Z' => Escape::Other(r"\z"),
        'm' => Escape::Other(r"\b{start}"),
        'M' => Escape::Other(r"\b{end}"),
        'y' => Escape::Other(r"\b"),
        'Y' => Escape::Other(r"\B"),
        'a' => Escape::Char('\x07'),
        'b' => Escape::Char('\x08'),
        'B' => Escape::Char('\\'),
        'e' => Escape::Char('\x1b'),
        'f' => Escape::Char('\x0c'),
        'n' => Escape::Char('\n'),
        'r' => Escape::Char('\r'),
        't' => Escape::Char('\t'),
        'v' => Escape::Char('\x0b'),
        'c' => Escape::code(reader.next().map(|control| u32::from(control) & 31))?,
        'u' => Escape::code(reader.number(16, 4, 4))?,
        'U' => Escape::code(reader.number(16, 8, 8))?,
        'x' => Escape::code(reader.number(16, 1, usize::MAX))?,
        '1'..='9' => return Err(unsupported("a back-reference")),
        _ if letter.is_ascii_alphabetic() => return Err(bad_escape()),
        _ => Escape::Char(letter),
    })
}
