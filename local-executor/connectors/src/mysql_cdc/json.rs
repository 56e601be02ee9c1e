//! Normalizes MySQL's JSON, so that a snapshot's text and the binlog's binary form give the same string.

use std::collections::BTreeMap;

use mysql_async::binlog::jsonb::{JsonContainer, JsonDom, JsonNumber, JsonScalar};
use serde_json::Value;
use serde_json::value::RawValue;

fn array(items: impl Iterator<Item = Option<String>>) -> Option<String> {
    Some(format!("[{}]", items.collect::<Option<Vec<_>>>()?.join(",")))
}

fn object(members: impl Iterator<Item = (String, Option<String>)>) -> Option<String> {
    let members = members.map(|(name, value)| Some(format!("{}:{}", Value::from(name), value?)));
    Some(format!("{{{}}}", members.collect::<Option<Vec<_>>>()?.join(",")))
}

/// Binary JSON as the text that the server would send, except for member order, spaces, and the form of doubles.
pub(super) fn as_text(json: JsonDom) -> Option<String> {
    match json {
        JsonDom::Container(JsonContainer::Array(items)) => array(items.into_iter().map(as_text)),
        JsonDom::Container(JsonContainer::Object(members)) => {
            object(members.into_iter().map(|(name, it)| (name, as_text(it))))
        }
        JsonDom::Scalar(JsonScalar::Number(JsonNumber::Decimal(number))) => Some(number.to_string()),
        JsonDom::Scalar(JsonScalar::Opaque(bytes)) => {
            // The server breaks base64 into lines.
            let text = bytes.to_string();
            let (label, digits) = text.rsplit_once(':')?;
            let lines: Vec<_> = digits.as_bytes().chunks(76).map(String::from_utf8_lossy).collect();
            Some(Value::from(format!("{label}:{}", lines.join("\n"))).to_string())
        }
        JsonDom::Scalar(other) => Some(Value::from(other).to_string()),
    }
}

/// Normalizes JSON text: members are sorted and spaces removed.
pub(super) fn canonical(text: &str) -> Option<String> {
    match text.as_bytes().first()? {
        b'[' => array(serde_json::from_str::<Vec<&RawValue>>(text).ok()?.into_iter().map(|it| canonical(it.get()))),
        b'{' => {
            let members: BTreeMap<String, &RawValue> = serde_json::from_str(text).ok()?;
            object(members.into_iter().map(|(name, value)| (name, canonical(value.get()))))
        }
        b'-' | b'0'..=b'9' => number(text),
        _ => Some(serde_json::from_str::<Value>(text).ok()?.to_string()),
    }
}

/// Normalizes a number. The text does not tell a DECIMAL from a double, so it is written as a double unless that would
/// lose a digit.
fn number(text: &str) -> Option<String> {
    let digits = |text: &str| {
        let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
    };
    if !text.contains(['.', 'e', 'E']) {
        return Some(text.into());
    }
    let double = Value::from(text.parse::<f64>().ok()?).to_string();
    Some(if digits(&double) == digits(text) || text.contains(['e', 'E']) {
        double
    } else {
        text.trim_end_matches('0').trim_end_matches('.').into()
    })
}
