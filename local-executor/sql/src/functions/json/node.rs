//! A JSON value that stays text until it is inspected, so that a number keeps all of its digits.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::fmt;

use hopgate_types::{Result, SqlState};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::functions::text::TextOutput;

/// How deep a value is followed where all of it is needed. Each level takes stack, and reads its text again.
const MOST_LEVELS: usize = 256;

/// The text of one well-formed value, with no white space around it.
#[derive(Clone, Copy)]
pub(super) struct JsonNode<'a>(&'a str);

pub(super) type JsonMember<'a> = (Cow<'a, str>, JsonNode<'a>);

/// A string that is borrowed unless it has escapes.
#[derive(Deserialize)]
struct Unescaped<'a>(#[serde(borrow)] Cow<'a, str>);

struct EachMember<F>(F);

impl<'a, F: FnMut(JsonMember<'a>)> Visitor<'a> for EachMember<F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<(), A::Error> {
        while let Some((key, value)) = map.next_entry::<Unescaped<'a>, &RawValue>()? {
            self.0((key.0, JsonNode(value.get())));
        }
        Ok(())
    }
}

impl<'a> JsonNode<'a> {
    /// Flink ignores whatever follows the first value.
    pub(super) fn parse(text: &'a str) -> Option<Self> {
        <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(text)).ok().map(|raw| Self(raw.get()))
    }

    pub(super) fn text(self) -> &'a str {
        self.0
    }

    pub(super) fn is_null(self) -> bool {
        self.0 == "null"
    }

    pub(super) fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    pub(super) fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    pub(super) fn is_container(self) -> bool {
        self.is_object() || self.is_array()
    }

    fn each_member(self, visit: impl FnMut(JsonMember<'a>)) -> Option<()> {
        self.is_object().then(|| serde_json::Deserializer::from_str(self.0).deserialize_map(EachMember(visit)).ok())?
    }

    /// The last value of this key.
    pub(super) fn member(self, name: &str) -> Option<Self> {
        let mut found = None;
        self.each_member(|(key, value)| found = if key == name { Some(value) } else { found })?;
        found
    }

    /// An object's members in the document's order. A repeated key has its first position and its last value.
    fn members(self) -> Vec<JsonMember<'a>> {
        let (mut members, mut places) = (Vec::<JsonMember<'a>>::new(), HashMap::new());
        self.each_member(|(key, value)| {
            let place = *places.entry(key.clone()).or_insert(members.len());
            match members.get_mut(place) {
                Some(member) => member.1 = value,
                None => members.push((key, value)),
            }
        });
        members
    }

    /// A key that occurs twice in one object, at any depth.
    pub(super) fn repeated_key(self, level: usize) -> Result<Option<String>> {
        let (mut keys, mut repeated) = (HashSet::new(), None);
        self.each_member(|(key, _)| repeated = keys.replace(key).or(repeated.take()));
        for child in self.children() {
            if let Some(key) = child.repeated_key(deeper(level)?)? {
                return Ok(Some(key));
            }
        }
        Ok(repeated.map(Cow::into_owned))
    }

    /// The items of an array, or the values of an object.
    pub(super) fn children(self) -> Vec<Self> {
        if self.is_array() {
            let items: Vec<&RawValue> = serde_json::from_str(self.0).unwrap_or_default();
            return items.into_iter().map(|item| Self(item.get())).collect();
        }
        self.members().into_iter().map(|(_, value)| value).collect()
    }

    /// A string without its quotes, a number or a boolean.
    pub(super) fn scalar(self) -> Option<Cow<'a, str>> {
        match self.0.bytes().next()? {
            b'{' | b'[' | b'n' => None,
            b'"' => serde_json::from_str::<Unescaped<'a>>(self.0).ok().map(|string| string.0),
            b't' | b'f' => Some(self.0.into()),
            _ => Some(java_number(self.0).map_or(self.0.into(), Cow::Owned)),
        }
    }

    /// Writes the value as Flink does: with no white space, and with sorted keys.
    pub(super) fn write(self, level: usize, output: &mut TextOutput) -> Result<()> {
        if self.is_object() {
            return write_object(self.members(), deeper(level)?, output);
        }
        if self.is_array() {
            let level = deeper(level)?;
            return write_list(['[', ']'], self.children(), output, |item, output| item.write(level, output));
        }
        match self.scalar() {
            Some(string) if self.0.starts_with('"') => write_string(&string, output),
            scalar => output.push(scalar.as_deref().unwrap_or(self.0)),
        }
    }
}

pub(super) fn deeper(level: usize) -> Result<usize> {
    if level >= MOST_LEVELS {
        return Err(SqlState::ProgramLimitExceeded.error(format!("JSON is nested more than {MOST_LEVELS} levels deep")));
    }
    Ok(level + 1)
}

pub(super) fn write_list<T>(
    [opening, closing]: [char; 2],
    items: Vec<T>,
    output: &mut TextOutput,
    write: impl Fn(T, &mut TextOutput) -> Result<()>,
) -> Result<()> {
    output.push_char(opening)?;
    for (index, item) in items.into_iter().enumerate() {
        output.push(if index > 0 { "," } else { "" })?;
        write(item, output)?;
    }
    output.push_char(closing)
}

pub(super) fn write_object(mut members: Vec<JsonMember<'_>>, level: usize, output: &mut TextOutput) -> Result<()> {
    members.sort_by(|(left, _), (right, _)| left.encode_utf16().cmp(right.encode_utf16()));
    members.dedup_by(|(left, _), (right, _)| left == right);
    write_list(['{', '}'], members, output, |(key, value), output| {
        write_string(&key, output)?;
        output.push_char(':')?;
        value.write(level, output)
    })
}

pub(super) fn write_string(string: &str, output: &mut TextOutput) -> Result<()> {
    output.push_char('"')?;
    string.chars().try_for_each(|character| match character {
        '"' => output.push("\\\""),
        '\\' => output.push(r"\\"),
        '\x08' => output.push(r"\b"),
        '\t' => output.push(r"\t"),
        '\n' => output.push(r"\n"),
        '\x0c' => output.push(r"\f"),
        '\r' => output.push(r"\r"),
        ..' ' => output.push(&format!(r"\u{:04X}", u32::from(character))),
        _ => output.push_char(character),
    })?;
    output.push_char('"')
}

/// A number as Java's `BigDecimal` prints it. `None` leaves it as it is written, which is right for most.
pub(super) fn java_number(number: &str) -> Option<String> {
    if !number.contains(['e', 'E']) && !number.starts_with("-0") && !number.starts_with("0.000000") {
        return None;
    }
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let unsigned = mantissa.trim_start_matches('-');
    let (integer, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let all_digits = format!("{integer}{fraction}");
    let (sign, digits) = match all_digits.trim_start_matches('0') {
        "" => ("", "0"),
        digits => (if mantissa.starts_with('-') { "-" } else { "" }, digits),
    };
    let scale = i64::try_from(fraction.len()).ok()? - i64::from(exponent.parse::<i32>().ok()?);
    let magnitude = i64::try_from(digits.len()).ok()? - 1 - scale;
    let point = |before: &str, after: &str| format!("{sign}{before}{}{after}", if after.is_empty() { "" } else { "." });
    Some(match usize::try_from(scale) {
        Ok(scale) if magnitude >= -6 => {
            let padded = "0".repeat((scale + 1).saturating_sub(digits.len())) + digits;
            let (before, after) = padded.split_at(padded.len() - scale);
            point(before, after)
        }
        _ => format!("{}E{magnitude:+}", point(&digits[..1], &digits[1..])),
    })
}
