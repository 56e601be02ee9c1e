//! Date patterns in definitions that format 1 stored. In format 1 every function took both notations, and told them
//! apart by their looks.

use hopgate_types::Dialect;

/// Format 1 read a pattern as Postgres's if it contained one of these.
const POSTGRES_MARKS: [&str; 9] = ["YYYY", "HH24", "HH12", "MI", "US", "DD-", "-DD", "/DD", "Mon"];

/// The Postgres keywords that format 1 knew, each before its own prefixes, with their Java equivalents.
const POSTGRES_FIELDS: [(&str, &str); 15] = [
    ("YYYY", "yyyy"),
    ("YY", "yy"),
    ("MM", "MM"),
    ("Mon", "MMM"),
    ("DDD", "DDD"),
    ("DD", "dd"),
    ("Dy", "EEE"),
    ("HH24", "HH"),
    ("HH12", "hh"),
    ("AM", "a"),
    ("PM", "a"),
    ("MI", "mm"),
    ("SS", "ss"),
    ("MS", "SSS"),
    ("US", "SSSSSS"),
];

/// The same pattern in the notation of `into`. `None` if it was read in that notation already, or was invalid.
pub(crate) fn normalize_released_pattern(pattern: &str, into: Dialect) -> Option<String> {
    let was_postgres = POSTGRES_MARKS.iter().any(|mark| pattern.contains(mark));
    if was_postgres == (into == Dialect::Postgres) {
        return None;
    }
    let quote = if was_postgres { '"' } else { '\'' };
    let (mut out, mut literal, mut rest) = (String::new(), String::new(), pattern);
    while let Some(first) = rest.chars().next() {
        let length = if first == quote {
            let (text, _) = rest[1..].split_once(quote)?;
            literal.push_str(if text.is_empty() { &rest[..1] } else { text });
            text.len() + 2
        } else if !first.is_ascii_alphabetic() || was_postgres && first == 'T' {
            literal.push(first);
            first.len_utf8()
        } else {
            let (field, length) = if was_postgres { as_java(rest) } else { as_postgres(rest, first) }?;
            push_literal(&mut out, &std::mem::take(&mut literal), into);
            // An empty separator keeps two fields from being read as a longer one.
            if out.chars().next_back().is_some_and(|last| field.starts_with(last)) {
                out.push_str(if was_postgres { "[]" } else { "\"\"" });
            }
            out.push_str(field);
            length
        };
        rest = &rest[length..];
    }
    push_literal(&mut out, &literal, into);
    Some(out)
}

fn push_literal(out: &mut String, text: &str, into: Dialect) {
    let needs_quotes = |marks: &str| text.contains(|it: char| it.is_ascii_alphabetic() || marks.contains(it));
    out.push_str(&match into {
        Dialect::Postgres if needs_quotes("\"\\") => format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")),
        Dialect::Postgres => text.to_owned(),
        Dialect::Flink if needs_quotes("[]{}#") => format!("'{}'", text.replace('\'', "''")),
        Dialect::Flink => text.replace('\'', "''"),
    });
}

/// Java's spelling of the field that `rest` starts with, and how much of `rest` that is.
fn as_java(rest: &str) -> Option<(&'static str, usize)> {
    POSTGRES_FIELDS.iter().find(|(name, _)| rest.starts_with(name)).map(|(name, java)| (*java, name.len()))
}

fn as_postgres(rest: &str, letter: char) -> Option<(&'static str, usize)> {
    let count = rest.len() - rest.trim_start_matches(letter).len();
    let by_count: &[&str] = match letter {
        'y' | 'u' => &["YYYY", "YY", "YYYY", "YYYY"],
        'M' => &["FMMM", "MM", "Mon", "FMMonth"],
        'd' => &["FMDD", "DD"],
        'D' if count != 2 => &["FMDDD", "", "DDD"],
        'E' => &["Dy", "Dy", "Dy", "FMDay"],
        'H' => &["FMHH24", "HH24"],
        'h' => &["FMHH12", "HH12"],
        'a' => &["AM"],
        'm' => &["FMMI", "MI"],
        's' => &["FMSS", "SS"],
        // Postgres has nothing finer than microseconds.
        'S' => &["FF1", "FF2", "MS", "FF4", "FF5", "US", "US0", "US00", "US000"],
        _ => return None,
    };
    Some((by_count.get(count - 1)?, count))
}
