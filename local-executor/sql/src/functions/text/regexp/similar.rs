//! SIMILAR TO. Each engine rewrites the pattern as one of its own regular expressions, and they differ in what
//! they let through: Postgres has escapes such as `\d`, and in Flink `.` is any character.

use datafusion::arrow::array::ArrayRef;
use hopgate_exec::function::Arg::Text;
use hopgate_exec::function::{CallBatch, LastCompiled, ScalarDefinition};
use hopgate_types::{Dialect, Result};

use super::java_syntax;
use super::matcher::Matcher;
use super::postgres_syntax::{self, PostgresFlags};
use super::syntax::{PatternReader, invalid};
use crate::functions::text::kernel::{booleans, to_boolean};
use crate::functions::text::like::misplaced_escape;
use crate::plan::{Typed, Typer};

pub(crate) static PG_SIMILAR_TO: ScalarDefinition = to_boolean("pg_similar_to", &[Text; 3], |call| run(call, postgres));
pub(crate) static FLINK_SIMILAR_TO: ScalarDefinition =
    to_boolean("flink_similar_to", &[Text; 3], |call| run(call, flink));

/// `value SIMILAR TO pattern`. With no ESCAPE clause, Postgres has the backslash and Flink no escape.
pub(crate) fn similar_to(typer: &Typer, value: Typed, pattern: Typed, escape: Option<char>) -> Result<Typed> {
    let (definition, escape) = match typer.dialect {
        Dialect::Postgres => (&PG_SIMILAR_TO, escape.or(Some('\\'))),
        Dialect::Flink => (&FLINK_SIMILAR_TO, escape),
    };
    typer.call(definition, &[value, pattern, Typed::literal(String::from_iter(escape).as_str())])
}

fn run(call: &CallBatch<'_>, translate: fn(&str, Option<char>) -> Result<String>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    booleans(call, |row| {
        // The escape is the same in every row.
        let escape = call.text_or(2, row, "").chars().next();
        let matcher = last.get(call.text_or(1, row, ""), |pattern| Matcher::new(&translate(pattern, escape)?))?;
        Ok(Some(matcher.is_match(call.text_or(0, row, ""))))
    })
}

fn postgres(pattern: &str, escape: Option<char>) -> Result<String> {
    let (mut reader, mut source, mut open_brackets) = (PatternReader(pattern), String::new(), 0_usize);
    while let Some(next) = reader.next() {
        match next {
            _ if Some(next) == escape => match reader.next() {
                // An escaped quote splits the pattern for SUBSTRING, and matches nothing.
                Some('"') if open_brackets == 0 => source += ")(?:",
                Some(escaped) => source.extend(['\\', escaped]),
                None => {}
            },
            '\\' => source += r"\\",
            '[' if open_brackets == 0 => {
                open_brackets = 1;
                source.push('[');
                source.extend(["^", "]"].into_iter().filter(|first| reader.eat(first)));
            }
            _ if open_brackets > 0 => {
                open_brackets = open_brackets + usize::from(next == '[') - usize::from(next == ']');
                source.push(next);
            }
            '%' => source += ".*",
            '_' => source.push('.'),
            '(' => source += "(?:",
            '.' | '^' | '$' => source.extend(['\\', next]),
            _ => source.push(next),
        }
    }
    postgres_syntax::translate(&format!("^(?:{source})$"), PostgresFlags::default())
}

const FLINK_OPERATORS: &str = "[]()|^-+*_%?{}";

fn flink(pattern: &str, escape: Option<char>) -> Result<String> {
    let (mut reader, mut source, mut is_in_class) = (PatternReader(pattern), String::new(), false);
    while let Some(next) = reader.next() {
        match next {
            _ if Some(next) == escape => {
                let escaped = reader.next().filter(|escaped| *escaped == next || FLINK_OPERATORS.contains(*escaped));
                source += &format!(r"\x{{{:X}}}", u32::from(escaped.ok_or_else(|| misplaced_escape(pattern))?));
            }
            '\\' | '$' => source.extend(['\\', next]),
            '[' if is_in_class && reader.eat(":") => source += flink_class(reader.until(":]").unwrap_or_default())?,
            '[' | ']' if is_in_class == (next == ']') => {
                is_in_class = !is_in_class;
                source.push(next);
            }
            '^' | '-' => source.push(next),
            _ if is_in_class && FLINK_OPERATORS.contains(next) => {
                return Err(invalid(&format!("\"{next}\" must be escaped between brackets")));
            }
            '%' => source += "(?s:.*)",
            '_' => source += "(?s:.)",
            _ => source.push(next),
        }
    }
    Ok(format!(r"\A(?:{})\z", java_syntax::translate(&source)?))
}

fn flink_class(name: &str) -> Result<&'static str> {
    Ok(match name.to_ascii_lowercase().as_str() {
        "alpha" => r"\p{Alpha}",
        "upper" => r"\p{Upper}",
        "lower" => r"\p{Lower}",
        "digit" => r"\d",
        "alnum" => r"\p{Alnum}",
        "space" => " ",
        "whitespace" => r"\s",
        _ => return Err(invalid(&format!("there is no class [:{name}:]"))),
    })
}
