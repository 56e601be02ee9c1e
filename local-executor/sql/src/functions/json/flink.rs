//! Flink's functions that read JSON text.
//!
//! They have Flink's defaults for errors: a malformed document, a malformed path or a missing value gives NULL,
//! and FALSE in JSON_EXISTS.

use datafusion::arrow::array::ArrayRef;
use hopgate_exec::function::Arg::Text;
use hopgate_exec::function::{CallBatch, LastCompiled, ScalarDefinition};
use hopgate_types::Result;

use super::node::JsonNode;
use super::path::FlinkPath;
use super::select::{PathResult, select};
use crate::functions::entry::Overload::Own;
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::functions::text::{booleans, texts, to_boolean, to_text};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["json_value"],
        Meaning::Flink(&[Own(&JSON_VALUE)]),
        "`(json, path)` the string, number or boolean at the path, as text",
    ),
    FunctionEntry::new(
        &["json_query"],
        Meaning::Flink(&[Own(&JSON_QUERY)]),
        "`(json, path)` the object or array at the path, or an array of all that a wildcard finds",
    ),
    FunctionEntry::new(
        &["json_exists"],
        Meaning::Flink(&[Own(&JSON_EXISTS)]),
        "`(json, path)` whether the path leads to anything but null",
    ),
];

static JSON_VALUE: ScalarDefinition = to_text("json_value", &[Text; 2], json_value);
static JSON_QUERY: ScalarDefinition = to_text("json_query", &[Text; 2], json_query);
static JSON_EXISTS: ScalarDefinition = to_boolean("json_exists", &[Text; 2], json_exists);

fn selection<'a>(
    call: &'a CallBatch<'_>,
    row: usize,
    last: &mut LastCompiled<'a, Option<FlinkPath>>,
) -> Result<Option<PathResult<'a>>> {
    match (last.get(call.text_or(1, row, ""), FlinkPath::parse)?, JsonNode::parse(call.text_or(0, row, ""))) {
        (Some(path), Some(document)) => select(path, document),
        _ => Ok(None),
    }
}

fn json_value(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    texts(call, |row, output| match selection(call, row, &mut last)? {
        Some(PathResult::One(node)) => node.scalar().map_or(Ok(false), |text| output.push(&text).map(|()| true)),
        Some(PathResult::Length(length)) => output.push(&length.to_string()).map(|()| true),
        _ => Ok(false),
    })
}

fn json_query(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    texts(call, |row, output| match selection(call, row, &mut last)? {
        Some(PathResult::One(node)) if !node.is_container() => Ok(false),
        Some(PathResult::Length(_)) | None => Ok(false),
        Some(selection) => selection.write(output).map(|()| true),
    })
}

fn json_exists(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    booleans(call, |row| {
        Ok(Some(match selection(call, row, &mut last)? {
            Some(PathResult::One(node)) => !node.is_null(),
            other => other.is_some(),
        }))
    })
}
