//! Postgres's operators and functions that give a JSON value with some part changed.

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::Arg::{Array, Boolean, Integer, Text};
use hopgate_exec::function::{CallBatch, ScalarDefinition};
use hopgate_types::{JSON, JSONB, JsonValue, Result, SqlState, json_deeper, json_string};

use super::building::finished;
use super::reading::{is_string, steps, value};
use crate::functions::Overload::Composed;
use crate::functions::text::{texts, to_text};
use crate::functions::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["jsonb_set"],
        Meaning::Postgres(&[Composed(|typer, args| match args {
            [json, path, new, rest @ ..] => {
                let new = typer.cast(new.clone(), &JSONB)?;
                edited(typer, &SET, &[&[json.clone(), path.clone(), new], rest].concat(), &JSONB)
            }
            _ => Ok(None),
        })]),
        "`(jsonb, path, value[, creates])` with another value at the path",
    ),
    FunctionEntry::new(
        &["json_strip_nulls"],
        Meaning::Postgres(&[Composed(|typer, args| edited(typer, &STRIP, args, &JSON))]),
        "`(json)` without the members that are null",
    ),
    FunctionEntry::new(
        &["jsonb_strip_nulls"],
        Meaning::Postgres(&[Composed(|typer, args| edited(typer, &STRIP, args, &JSONB))]),
        "`(jsonb)` without the members that are null",
    ),
    FunctionEntry::new(
        &["jsonb_pretty"],
        Meaning::Postgres(&[Composed(|typer, args| match args {
            [json] => typer.try_call(&PRETTY, &[typer.cast(json.clone(), &JSONB)?]),
            _ => Ok(None),
        })]),
        "`(jsonb)` as indented text",
    ),
];

pub(super) static INTERNAL: &[&ScalarDefinition] =
    &[&SET, &STRIP, &PRETTY, &CONCATENATE, &WITHOUT_KEYS, &WITHOUT_ITEM, &WITHOUT_PATH];

static SET: ScalarDefinition = to_text("jsonb_set", &[Text, Array, Text, Boolean], |call| {
    let creates = |row| call.args.get(3).is_none_or(|it| it.as_boolean().value(row));
    each(call, |row| {
        at_path(call.text_or(0, row, ""), &path(call, row)?, Some((call.text_or(2, row, ""), creates(row))), 0)
    })
})
.optional(1);
static WITHOUT_PATH: ScalarDefinition = to_text("jsonb_without_path", &[Text, Array], |call| {
    each(call, |row| at_path(call.text_or(0, row, ""), &path(call, row)?, None, 0))
});
static STRIP: ScalarDefinition =
    to_text("json_strip_nulls", &[Text], |call| each(call, |row| stripped(call.text_or(0, row, ""), 0)));
static PRETTY: ScalarDefinition =
    to_text("jsonb_pretty", &[Text], |call| each(call, |row| pretty(call.text_or(0, row, ""), 0)));
static CONCATENATE: ScalarDefinition = to_text("jsonb_concat", &[Text, Text], |call| {
    each(call, |row| {
        let items = |index| {
            Ok(if let JsonValue::Array(items) = value(call, index, row)? {
                items
            } else {
                vec![call.text_or(index, row, "")]
            })
        };
        match (value(call, 0, row)?, value(call, 1, row)?) {
            (JsonValue::Object(own), JsonValue::Object(more)) => Ok(object(own.into_iter().chain(more))),
            _ => Ok(array([0, 1].map(items).into_iter().collect::<Result<Vec<_>>>()?.concat())),
        }
    })
});
static WITHOUT_KEYS: ScalarDefinition = to_text("jsonb_without_keys", &[Text, Array], |call| {
    each(call, |row| {
        let keys: Vec<_> = steps(call, 1, row)?.into_iter().flatten().collect();
        match container(value(call, 0, row)?)? {
            JsonValue::Object(members) => Ok(object(members.into_iter().filter(|(key, _)| !keys.contains(key)))),
            JsonValue::Array(mut items) => {
                items.retain(|item| !keys.iter().any(|key| is_string(item, key).is_ok_and(|it| it)));
                Ok(array(items))
            }
            _ => Ok(String::new()),
        }
    })
});
static WITHOUT_ITEM: ScalarDefinition = to_text("jsonb_without_item", &[Text, Integer], |call| {
    each(call, |row| match value(call, 0, row)? {
        JsonValue::Array(_) => at_path(call.text_or(0, row, ""), &[call.integer_or(1, row, 0).to_string()], None, 0),
        _ => Err(SqlState::InvalidParameterValue.error("only an array has an item at an index")),
    })
});

fn each(call: &CallBatch<'_>, edit: impl Fn(usize) -> Result<String>) -> Result<datafusion::arrow::array::ArrayRef> {
    texts(call, |row, output| output.push(&edit(row)?).map(|()| true))
}

fn container(value: JsonValue<'_>) -> Result<JsonValue<'_>> {
    match value {
        JsonValue::Object(_) | JsonValue::Array(_) => Ok(value),
        _ => Err(SqlState::InvalidParameterValue.error("a JSON scalar has no parts to change")),
    }
}

fn path(call: &CallBatch<'_>, row: usize) -> Result<Vec<String>> {
    container(value(call, 0, row)?)?;
    let path: Option<_> = steps(call, 1, row)?.into_iter().collect();
    path.ok_or_else(|| SqlState::NullValueNotAllowed.error("a step of the path is NULL"))
}

fn object(members: impl IntoIterator<Item = (String, impl AsRef<str>)>) -> String {
    let members = members.into_iter().map(|(key, value)| format!("{}:{}", json_string(&key), value.as_ref()));
    format!("{{{}}}", members.collect::<Vec<_>>().join(","))
}

fn array(items: Vec<impl std::borrow::Borrow<str>>) -> String {
    format!("[{}]", items.join(","))
}

/// `text` with the value at `path` replaced by `new`, or with none removed. `new` says too whether it may be added.
fn at_path(text: &str, path: &[String], new: Option<(&str, bool)>, depth: usize) -> Result<String> {
    let Some((step, rest)) = path.split_first() else { return Ok(text.into()) };
    let (value, added) = (JsonValue::parse(text)?, new.filter(|(_, creates)| *creates && rest.is_empty()));
    let changed = |old: &str| match rest {
        [] => Ok(new.map(|(new, _)| new.to_owned())),
        _ => at_path(old, rest, new, json_deeper(depth)?).map(Some),
    };
    match &value {
        JsonValue::Object(members) => {
            let own = value.member(step).map_or(Ok(added.map(|(new, _)| new.into())), changed)?;
            let others = members.iter().filter(|(key, _)| key != step).map(|(key, it)| (key.clone(), it.to_string()));
            Ok(object(others.chain(own.map(|own| (step.clone(), own)))))
        }
        JsonValue::Array(items) => {
            let index = step.parse().map_err(|_| {
                SqlState::InvalidTextRepresentation.error(format!("the step \"{step}\" of the path is no integer"))
            })?;
            let mut items: Vec<_> = items.iter().map(|it| it.to_string()).collect();
            match (value.place_of(index), added) {
                (Some(place), _) => drop(items.splice(place..=place, changed(&items[place].clone())?)),
                (None, Some((new, _))) => items.insert(if index < 0 { 0 } else { items.len() }, new.into()),
                (None, None) => {}
            }
            Ok(array(items))
        }
        _ => Ok(text.into()),
    }
}

fn stripped(text: &str, depth: usize) -> Result<String> {
    Ok(match JsonValue::parse(text)? {
        JsonValue::Object(members) => {
            let kept = members.into_iter().filter(|(_, value)| *value != "null");
            object(kept.map(|(key, it)| Ok((key, stripped(it, json_deeper(depth)?)?))).collect::<Result<Vec<_>>>()?)
        }
        JsonValue::Array(items) => {
            array(items.iter().map(|it| stripped(it, json_deeper(depth)?)).collect::<Result<_>>()?)
        }
        _ => text.trim_ascii().into(),
    })
}

fn pretty(text: &str, depth: usize) -> Result<String> {
    let (parts, [open, close]): (Vec<_>, _) = match JsonValue::parse(text)? {
        JsonValue::Object(members) => {
            (members.into_iter().map(|(key, it)| (json_string(&key) + ": ", it)).collect(), ['{', '}'])
        }
        JsonValue::Array(items) => (items.into_iter().map(|it| (String::new(), it)).collect(), ['[', ']']),
        _ => return Ok(text.into()),
    };
    let indent = "    ".repeat(depth);
    let lines = parts.iter().map(|(key, it)| Ok(format!("\n{indent}    {key}{}", pretty(it, json_deeper(depth)?)?)));
    Ok(format!("{open}{}\n{indent}{close}", lines.collect::<Result<Vec<_>>>()?.join(",")))
}

fn edited(typer: &Typer, edit: &'static ScalarDefinition, args: &[Typed], to: &DataType) -> Result<Option<Typed>> {
    typer.try_call(edit, args)?.map(|text| finished(typer, text, to)).transpose()
}

/// `||` of two JSONB values. With text on one side it is that of texts.
pub(crate) fn concatenated(typer: &Typer, left: &Typed, right: &Typed) -> Result<Option<Typed>> {
    if [left, right].iter().any(|it| it.data_type != JSONB && !it.is_untyped()) {
        return Ok(None);
    }
    edited(typer, &CONCATENATE, &[typer.cast(left.clone(), &JSONB)?, typer.cast(right.clone(), &JSONB)?], &JSONB)
}

/// `-` of a key, of keys or of an index, or with `is_path` the operator `#-`.
pub(crate) fn without(typer: &Typer, json: Typed, part: Typed, is_path: bool) -> Result<Option<Typed>> {
    let (edit, part) = match &part.data_type {
        _ if is_path => (&WITHOUT_PATH, part),
        index if index.is_integer() => (&WITHOUT_ITEM, part),
        DataType::List(_) => (&WITHOUT_KEYS, part),
        _ => (&WITHOUT_KEYS, typer.function("make_array", &[part])?),
    };
    edited(typer, edit, &[json, part], &JSONB)
}
