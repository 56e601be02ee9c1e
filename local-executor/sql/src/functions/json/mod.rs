//! Flink's functions that read JSON text.
//!
//! They have Flink's defaults for errors: a malformed document, a malformed path or a missing value gives NULL,
//! and FALSE in JSON_EXISTS.

mod node;
mod path;
mod select;

use datafusion::arrow::array::ArrayRef;
use hopgate_exec::function::Arg::Text;
use hopgate_exec::function::{Call, Definition, LastCompiled};
use hopgate_types::Result;

use super::entry::Overload::Own;
use super::entry::{Entry, Meaning};
use super::text::{booleans, texts, to_boolean, to_text};
use node::Node;
use path::Path;
use select::{Selection, select};

pub(crate) static CATALOG: &[Entry] = &[
    Entry::new(
        &["json_value"],
        Meaning::Flink(&[Own(&JSON_VALUE)]),
        "`(json, path)` the string, number or boolean at the path, as text",
    ),
    Entry::new(
        &["json_query"],
        Meaning::Flink(&[Own(&JSON_QUERY)]),
        "`(json, path)` the object or array at the path, or an array of all that a wildcard finds",
    ),
    Entry::new(
        &["json_exists"],
        Meaning::Flink(&[Own(&JSON_EXISTS)]),
        "`(json, path)` whether the path leads to anything but null",
    ),
];

static JSON_VALUE: Definition = to_text("json_value", &[Text; 2], json_value);
static JSON_QUERY: Definition = to_text("json_query", &[Text; 2], json_query);
static JSON_EXISTS: Definition = to_boolean("json_exists", &[Text; 2], json_exists);

fn selection<'a>(
    call: &'a Call<'_>,
    row: usize,
    last: &mut LastCompiled<'a, Option<Path>>,
) -> Result<Option<Selection<'a>>> {
    match (last.get(call.text_or(1, row, ""), Path::parse)?, Node::parse(call.text_or(0, row, ""))) {
        (Some(path), Some(document)) => select(path, document),
        _ => Ok(None),
    }
}

fn json_value(call: &Call<'_>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    texts(call, |row, output| match selection(call, row, &mut last)? {
        Some(Selection::One(node)) => node.scalar().map_or(Ok(false), |text| output.push(&text).map(|()| true)),
        Some(Selection::Length(length)) => output.push(&length.to_string()).map(|()| true),
        _ => Ok(false),
    })
}

fn json_query(call: &Call<'_>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    texts(call, |row, output| match selection(call, row, &mut last)? {
        Some(Selection::One(node)) if !node.is_container() => Ok(false),
        Some(Selection::Length(_)) | None => Ok(false),
        Some(selection) => selection.write(output).map(|()| true),
    })
}

fn json_exists(call: &Call<'_>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    booleans(call, |row| {
        Ok(Some(match selection(call, row, &mut last)? {
            Some(Selection::One(node)) => !node.is_null(),
            other => other.is_some(),
        }))
    })
}
