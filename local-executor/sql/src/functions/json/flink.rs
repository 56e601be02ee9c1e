//! Flink's functions that read JSON text.
//!
//! A lax path that finds nothing is *empty*, and a strict one is an *error*, as is a malformed path. By default either
//! gives NULL, and FALSE in JSON_EXISTS.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, BooleanArray};
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::Arg::Text;
use hopgate_exec::function::{CallBatch, LastCompiled, ScalarDefinition};
use hopgate_types::{Dialect, Result, SqlError, SqlState, type_name};

use super::node::JsonNode;
use super::path::FlinkPath;
use super::select::{PathResult, select};
use crate::functions::entry::Overload::{Composed, Own};
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::functions::text::{TextOutput, booleans, text_arrays, texts, to_boolean, to_text, to_text_array};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["json_value"],
        Meaning::Flink(&[Own(&JSON_VALUE), Composed(bind_value)]),
        "`(json, path [RETURNING type] [choice ON EMPTY] [choice ON ERROR])` the string, number or boolean at the path",
    ),
    FunctionEntry::new(
        &["json_query"],
        Meaning::Flink(&[Own(&JSON_QUERY), Composed(bind_query)]),
        "`(json, path [RETURNING type] [WITH WRAPPER] [choice ON EMPTY] [choice ON ERROR])` the object or array at the path, or an array of all that a wildcard finds",
    ),
    FunctionEntry::new(
        &["json_exists"],
        Meaning::Flink(&[Own(&JSON_EXISTS)]),
        "`(json, path [choice ON ERROR])` whether the path leads to anything but null",
    ),
    FunctionEntry::new(
        &["is_json"],
        Meaning::Flink(&[Own(&IS_JSON)]),
        "`(text, kind)` the same as `text IS JSON kind`, for VALUE, SCALAR, ARRAY or OBJECT",
    ),
];

pub(super) static INTERNAL: &[&ScalarDefinition] = &[&VALUE_WITH_CHOICES, &QUERY_WITH_CHOICES, &ITEMS];

static JSON_VALUE: ScalarDefinition = to_text("json_value", &[Text; 2], json_value);
/// After the path come the type's name, and for ON EMPTY and for ON ERROR each the choice and the default.
static VALUE_WITH_CHOICES: ScalarDefinition = to_text("json_value_with_choices", &[Text; 7], json_value);
static JSON_QUERY: ScalarDefinition = to_text("json_query", &[Text; 2], json_query);
/// After the path come the wrapper, the choice ON EMPTY and that ON ERROR.
static QUERY_WITH_CHOICES: ScalarDefinition = to_text("json_query_with_choices", &[Text; 5], json_query);
static JSON_EXISTS: ScalarDefinition = to_boolean("json_exists", &[Text; 3], json_exists).optional(1);

static IS_JSON: ScalarDefinition = to_boolean("is_json", &[Text; 2], |call| {
    let is_json = |row| {
        let node = call.args[0].is_valid(row).then(|| JsonNode::parse(call.text_or(0, row, ""))).flatten();
        Some(node.is_some_and(|node| match call.text_or(1, row, "") {
            "scalar" => !node.is_container(),
            "array" => node.is_array(),
            "object" => node.is_object(),
            _ => true,
        }))
    };
    Ok(Arc::new(call.rows().map(is_json).collect::<BooleanArray>()))
});

/// The items of a JSON array that Flink has written, as texts.
static ITEMS: ScalarDefinition = to_text_array("json_query_items", &[Text], |call| {
    text_arrays(call, 1, |row, items| {
        let Some(array) = JsonNode::parse(call.text_or(0, row, "")).filter(|it| it.is_array()) else {
            return Ok(false);
        };
        for item in array.children() {
            items.push(item.scalar().as_deref().or(item.is_container().then_some(item.text())))?;
        }
        Ok(true)
    })
});

fn bind_value(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [json, path, returns, on_empty, if_empty, on_error, if_error] = args else { return Ok(None) };
    let to = &returns.data_type;
    if !(to.is_numeric() || matches!(to, DataType::Utf8 | DataType::Boolean)) {
        return Err(SqlError::unsupported(format!("JSON_VALUE with RETURNING {}", type_name(to))));
    }
    let kind = Typed::literal(if to.is_integer() {
        "integer"
    } else if to.is_numeric() {
        "number"
    } else if to.is_string() {
        "text"
    } else {
        "boolean"
    });
    let default = |value: &Typed| typer.cast(typer.cast(value.clone(), to)?, &DataType::Utf8);
    let args =
        [json.clone(), path.clone(), kind, on_empty.clone(), default(if_empty)?, on_error.clone(), default(if_error)?];
    typer.try_call(&VALUE_WITH_CHOICES, &args)?.map(|text| typer.under(Dialect::Flink).cast(text, to)).transpose()
}

fn bind_query(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [json, path, returns, choices @ ..] = args else { return Ok(None) };
    let Some(text) = typer.try_call(&QUERY_WITH_CHOICES, &[&[json.clone(), path.clone()], choices].concat())? else {
        return Ok(None);
    };
    match &returns.data_type {
        DataType::Utf8 => Ok(Some(text)),
        DataType::List(item) if *item.data_type() == DataType::Utf8 => typer.try_call(&ITEMS, &[text]),
        other => Err(SqlError::unsupported(format!("JSON_QUERY with RETURNING {}", type_name(other)))),
    }
}

/// What a row's path finds, which is never null, and whether finding nothing of use is an error.
fn selection<'a>(
    call: &'a CallBatch<'_>,
    row: usize,
    last: &mut LastCompiled<'a, Option<FlinkPath>>,
) -> Result<(Option<PathResult<'a>>, bool)> {
    let Some(path) = last.get(call.text_or(1, row, ""), FlinkPath::parse)? else { return Ok((None, true)) };
    let found = JsonNode::parse(call.text_or(0, row, "")).map(|document| select(path, document)).transpose()?.flatten();
    Ok((found.filter(|it| !matches!(it, PathResult::One(node) if node.is_null())), !path.is_lax))
}

fn not_found(call: &CallBatch<'_>, row: usize, wanted: &str) -> SqlError {
    SqlState::InvalidParameterValue.error(format!("the JSON path '{}' finds no {wanted}", call.text_or(1, row, "")))
}

/// Writes a text for each row that has a document and a path.
fn of_documents(call: &CallBatch<'_>, row: impl FnMut(usize, &mut TextOutput) -> Result<bool>) -> Result<ArrayRef> {
    texts(&CallBatch { args: &call.args[..2], ..*call }, row)
}

fn json_value(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    of_documents(call, |row, output| match selection(call, row, &mut last)? {
        (Some(PathResult::One(node)), _) if let Some(text) = node.scalar() => {
            let is_number = node.text().starts_with(|it: char| it == '-' || it.is_ascii_digit());
            let (kind, is_integer) =
                (call.text_or(2, row, "text"), is_number && !node.text().contains(['.', 'e', 'E']));
            let fits = match kind {
                "integer" => is_integer,
                "number" => is_number,
                "boolean" => matches!(node.text(), "true" | "false"),
                _ => true,
            };
            if !fits {
                return Err(not_found(call, row, &format!("{kind}, but {}", node.text())));
            }
            output.push(&text).map(|()| true)
        }
        (Some(PathResult::Length(length)), _) => output.push(&length.to_string()).map(|()| true),
        (_, is_error) => {
            let place = if is_error { 5 } else { 3 };
            match call.text_or(place, row, "null") {
                "error" => Err(not_found(call, row, "string, number or boolean")),
                "default" if call.args[place + 1].is_valid(row) => {
                    output.push(call.text_or(place + 1, row, "")).map(|()| true)
                }
                _ => Ok(false),
            }
        }
    })
}

fn json_query(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    of_documents(call, |row, output| {
        let (found, is_error) = selection(call, row, &mut last)?;
        let is_array = |it: &PathResult<'_>| {
            matches!(it, PathResult::Many(_)) || matches!(it, PathResult::One(node) if node.is_array())
        };
        let found = found.map(|found| match call.text_or(2, row, "without") {
            "without" => found,
            "conditional" if is_array(&found) => found,
            _ => PathResult::Many(vec![found]),
        });
        let is_scalar = |it: &PathResult<'_>| {
            matches!(it, PathResult::Length(_)) || matches!(it, PathResult::One(node) if !node.is_container())
        };
        match (found.filter(|it| !is_scalar(it)), call.text_or(if is_error { 4 } else { 3 }, row, "null")) {
            (Some(found), _) => found.write(output).map(|()| true),
            (None, "error") => Err(not_found(call, row, "object or array")),
            (None, "empty array") => output.push("[]").map(|()| true),
            (None, "empty object") => output.push("{}").map(|()| true),
            (None, _) => Ok(false),
        }
    })
}

fn json_exists(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    booleans(call, |row| match (selection(call, row, &mut last)?, call.text_or(2, row, "false")) {
        ((None, true), "error") => Err(not_found(call, row, "value")),
        ((None, true), "unknown") => Ok(None),
        ((None, true), choice) => Ok(Some(choice == "true")),
        ((found, _), _) => Ok(Some(found.is_some())),
    })
}
