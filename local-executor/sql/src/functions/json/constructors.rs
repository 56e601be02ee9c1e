//! Flink's functions that make JSON text. It has no white space, and the keys of each object are sorted.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, StringArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr::NullTreatment;
use hopgate_exec::function::Arg::{Any, Boolean, Text};
use hopgate_exec::function::{CallBatch, ScalarDefinition, ScalarFunctionImpl};
use hopgate_types::time::Zone;
use hopgate_types::{Dialect, JSON, Result, SqlError, SqlState, is_json, print, type_name, without_marks};

use super::building::finished;
use super::node::{JsonNode, java_number, write_list, write_string};
use crate::functions::Overload::{Composed, Own};
use crate::functions::counted::Counted;
use crate::functions::text::{TextOutput, texts, to_text, write_base64, written};
use crate::functions::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["json_object"],
        Meaning::Flink(&[Composed(bind_object)]),
        "`([KEY] key VALUE value, … [ABSENT ON NULL])` the text of an object",
    ),
    FunctionEntry::new(
        &["json_array"],
        Meaning::Flink(&[Composed(bind_array)]),
        "`(value, … [NULL ON NULL])` the text of an array",
    ),
    FunctionEntry::new(
        &["json"],
        Meaning::Flink(&[Own(&EMBEDDED)]),
        "`(text)` within JSON_OBJECT or JSON_ARRAY, the text as JSON and not as a string",
    ),
    FunctionEntry::new(&["json_string"], Meaning::Flink(&[Own(&STRING)]), "`(value)` its JSON, as text"),
    FunctionEntry::new(&["json_quote"], Meaning::Flink(&[Own(&QUOTE)]), "`(text)` as a JSON string, in ASCII"),
    FunctionEntry::new(
        &["json_unquote"],
        Meaning::Flink(&[Own(&UNQUOTE)]),
        "`(text)` the content of a JSON string. Any other text stays as it is",
    ),
    FunctionEntry::new(
        &["parse_json"],
        Meaning::Flink(&[Composed(|typer, args| bind_parse(typer, args, false))]),
        "`(text[, allows repeated keys])` as a VARIANT, which is the type JSON",
    ),
    FunctionEntry::new(
        &["try_parse_json"],
        Meaning::Flink(&[Composed(|typer, args| bind_parse(typer, args, true))]),
        "`(text[, allows repeated keys])` the same, or NULL",
    ),
];

pub(super) static INTERNAL: &[&ScalarDefinition] = &[&OBJECT, &ARRAY, &OBJECT_OF_COUNTS, &ARRAY_OF_ITEMS, &PARSE];

/// Whether a constructor leaves a NULL out. By default one of arrays does.
pub(crate) fn skips_nulls(name: &str, given: Option<NullTreatment>) -> bool {
    given.map_or(name.starts_with("json_array"), |it| it == NullTreatment::IgnoreNulls)
}

/// A value's JSON, for use within an object or an array. The result of a constructor is JSON already.
pub(crate) fn member(typer: &Typer, value: &Typed) -> Result<Typed> {
    let is_constructed = matches!(&value.expr, Expr::ScalarFunction(call)
        if call.func.inner().downcast_ref::<ScalarFunctionImpl>().is_some_and(|it| [OBJECT.name, ARRAY.name, EMBEDDED.name].contains(&it.definition.name)));
    if is_constructed { Ok(value.clone()) } else { typer.call(&STRING, std::slice::from_ref(value)) }
}

/// The binder puts first whether NULL is left out, here and for an array.
fn bind_object(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let part =
        |(place, arg): (usize, &Typed)| if place > 0 && place % 2 == 0 { member(typer, arg) } else { Ok(arg.clone()) };
    typer.try_call(&OBJECT, &args.iter().enumerate().map(part).collect::<Result<Vec<_>>>()?)
}

fn bind_array(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let part = |(place, arg): (usize, &Typed)| if place > 0 { member(typer, arg) } else { Ok(arg.clone()) };
    typer.try_call(&ARRAY, &args.iter().enumerate().map(part).collect::<Result<Vec<_>>>()?)
}

fn bind_parse(typer: &Typer, args: &[Typed], is_lenient: bool) -> Result<Option<Typed>> {
    let args = [&[Typed::literal(is_lenient)], args].concat();
    typer.try_call(&PARSE, &args)?.map(|text| finished(typer, text, &JSON)).transpose()
}

fn flag(call: &CallBatch<'_>, index: usize, row: usize) -> bool {
    call.args.get(index).is_some_and(|it| it.as_boolean().value(row))
}

fn text_at(texts: &ArrayRef, place: usize) -> Option<&str> {
    texts.is_valid(place).then(|| texts.as_string::<i32>().value(place))
}

/// Writes a text for every row, as long as the argument at `index` is not NULL.
fn each_row(
    call: &CallBatch<'_>,
    index: usize,
    row: impl FnMut(usize, &mut TextOutput) -> Result<()>,
) -> Result<ArrayRef> {
    written(&CallBatch { args: &call.args[index..=index], ..*call }, row)
}

static OBJECT: ScalarDefinition = to_text("json_object", &[Boolean, Text], |call| {
    each_row(call, 0, |row, output| {
        let pairs = call.args[1..].chunks_exact(2).map(|pair| (text_at(&pair[0], row), text_at(&pair[1], row)));
        write_members(pairs, flag(call, 0, row), output)
    })
})
.optional(1)
.variadic();

static ARRAY: ScalarDefinition = to_text("json_array", &[Boolean, Text], |call| {
    each_row(call, 0, |row, output| {
        write_items(call.args[1..].iter().map(|it| text_at(it, row)), flag(call, 0, row), output)
    })
})
.optional(1)
.variadic();

/// The last step of JSON_OBJECTAGG, which takes the counts of (key, value).
pub(crate) static OBJECT_OF_COUNTS: ScalarDefinition = to_text("json_object_of_counts", &[Any, Boolean], |call| {
    let lists = Counted::new(&call.args[0]);
    let (keys, values) = (lists.values.as_struct().column(0), lists.values.as_struct().column(1));
    each_row(call, 1, |row, output| {
        let places = lists.of(row).filter(|place| values.is_valid(*place) || !flag(call, 1, row));
        let mut seen = std::collections::HashSet::new();
        if let Some(place) =
            places.clone().find(|place| lists.counts.value(*place) > 1 || !seen.insert(text_at(keys, *place)))
        {
            return Err(repeated(text_at(keys, place).unwrap_or("NULL")));
        }
        write_members(places.map(|place| (text_at(keys, place), text_at(values, place))), false, output)
    })
});

/// The last step of JSON_ARRAYAGG, which takes an array of texts.
pub(crate) static ARRAY_OF_ITEMS: ScalarDefinition = to_text("json_array_of_items", &[Any, Boolean], |call| {
    let lists = call.args[0].as_list::<i32>();
    each_row(call, 1, |row, output| {
        let places =
            if lists.is_valid(row) { lists.value_offsets()[row]..lists.value_offsets()[row + 1] } else { 0..0 };
        write_items(places.map(|place| text_at(lists.values(), place as usize)), flag(call, 1, row), output)
    })
});

fn repeated(key: &str) -> SqlError {
    SqlState::InvalidParameterValue.error(format!("a JSON object has the key \"{key}\" more than once"))
}

fn malformed() -> SqlError {
    SqlState::InvalidTextRepresentation.error("the text is not well-formed JSON")
}

fn write_items<'a>(
    items: impl Iterator<Item = Option<&'a str>>,
    skips_nulls: bool,
    output: &mut TextOutput,
) -> Result<()> {
    let items = items.filter(|it| it.is_some() || !skips_nulls).collect();
    write_list(['[', ']'], items, output, |item, output| output.push(item.unwrap_or("null")))
}

fn write_members<'a>(
    members: impl Iterator<Item = (Option<&'a str>, Option<&'a str>)>,
    skips_nulls: bool,
    output: &mut TextOutput,
) -> Result<()> {
    let keyless = || SqlState::NullValueNotAllowed.error("the key of a JSON object cannot be NULL");
    let members = members
        .filter(|(_, value)| value.is_some() || !skips_nulls)
        .map(|(key, value)| Ok((key.ok_or_else(keyless)?, value)));
    write_sorted(members.collect::<Result<_>>()?, output, |value, output| output.push(value.unwrap_or("null")))
}

/// Writes an object. Of several values for a key, the last counts.
fn write_sorted<T>(
    mut members: Vec<(&str, T)>,
    output: &mut TextOutput,
    write: impl Fn(T, &mut TextOutput) -> Result<()>,
) -> Result<()> {
    members.reverse();
    members.sort_by(|(left, _), (right, _)| left.encode_utf16().cmp(right.encode_utf16()));
    members.dedup_by_key(|(key, _)| *key);
    write_list(['{', '}'], members, output, |(key, value), output| {
        write_string(key, output)?;
        output.push(":").and_then(|()| write(value, output))
    })
}

static EMBEDDED: ScalarDefinition = to_text("embedded_json", &[Text], |call| {
    texts(call, |row, output| match call.text_or(0, row, "") {
        blank if blank.trim().is_empty() => Ok(false),
        text => JsonNode::parse(text).ok_or_else(malformed)?.write(0, output).map(|()| true),
    })
});

/// Takes whether a failure gives NULL, the text, and perhaps whether a key may be repeated.
static PARSE: ScalarDefinition = to_text("parse_json", &[Boolean, Text, Boolean], |call| {
    texts(call, |row, output| {
        let node = JsonNode::parse(call.text_or(1, row, "")).ok_or_else(malformed).and_then(|node| {
            match node.repeated_key(0)? {
                Some(key) if !flag(call, 2, row) => Err(repeated(&key)),
                _ => Ok(node),
            }
        });
        if node.is_err() && flag(call, 0, row) { Ok(false) } else { node?.write(0, output).map(|()| true) }
    })
})
.optional(1);

static QUOTE: ScalarDefinition = to_text("json_quote", &[Text], |call| {
    written(call, |row, output| {
        output.push("\"")?;
        for unit in call.text_or(0, row, "").encode_utf16() {
            match u8::try_from(unit).ok().filter(u8::is_ascii).map(char::from) {
                Some(plain) if let Some(place) = "\"\\/\x08\x0c\n\r\t".find(plain) => {
                    output.push(&["\\", &"\"\\/bfnrt"[place..=place]].concat())?
                }
                Some(plain) => output.push_char(plain)?,
                None => output.push(&format!("\\u{unit:04x}"))?,
            }
        }
        output.push("\"")
    })
});

static UNQUOTE: ScalarDefinition = to_text("json_unquote", &[Text], |call| {
    written(call, |row, output| {
        let text = call.text_or(0, row, "");
        let content = (text.starts_with('"') && text.ends_with('"')).then(|| serde_json::from_str::<String>(text).ok());
        output.push(content.flatten().as_deref().unwrap_or(text))
    })
});

static STRING: ScalarDefinition = to_text("json_string", &[Any], |call| {
    let column = SerializedColumn::new(&call.args[0])?;
    written(call, |row, output| column.write(row, output))
});

/// A column of any type, with its scalars as Flink prints them in UTC.
struct SerializedColumn {
    array: ArrayRef,
    texts: StringArray,
    parts: Vec<Self>,
}

impl SerializedColumn {
    fn new(array: &ArrayRef) -> Result<Self> {
        let (mut texts, array) = (StringArray::new_null(0), Arc::clone(array));
        let parts = match array.data_type() {
            DataType::List(_) => vec![array.as_list::<i32>().values()],
            DataType::Struct(_) => array.as_struct().columns().iter().collect(),
            DataType::Map(..) if array.as_map().keys().data_type().is_string() => {
                vec![array.as_map().keys(), array.as_map().values()]
            }
            DataType::Float32 => return Self::new(&cast(&array, &DataType::Float64)?),
            DataType::Binary => Vec::new(),
            other @ (DataType::Map(..) | DataType::Interval(_)) => {
                return Err(SqlError::unsupported(format!("a {} as JSON", type_name(other))));
            }
            _ => {
                texts = print::to_text(&array, Dialect::Flink, &Zone::default())?;
                Vec::new()
            }
        };
        Ok(Self { parts: parts.into_iter().map(Self::new).collect::<Result<_>>()?, texts, array })
    }

    fn write(&self, row: usize, output: &mut TextOutput) -> Result<()> {
        let places = |offsets: &[i32]| offsets[row] as usize..offsets[row + 1] as usize;
        let text = || self.texts.value(row);
        match self.array.data_type() {
            given if given.is_null() || self.array.is_null(row) => output.push("null"),
            DataType::List(_) => {
                let items = places(self.array.as_list::<i32>().value_offsets()).collect();
                write_list(['[', ']'], items, output, |place, output| self.parts[0].write(place, output))
            }
            DataType::Map(..) => {
                let members =
                    places(self.array.as_map().value_offsets()).map(|place| (self.parts[0].texts.value(place), place));
                write_sorted(members.collect(), output, |place, output| self.parts[1].write(place, output))
            }
            DataType::Struct(fields) => {
                // The fields of ROW(…) have no names of their own.
                let is_unnamed = fields.iter().enumerate().all(|(place, it)| *it.name() == format!("c{place}"));
                let name = |(place, name): (usize, &String)| {
                    if is_unnamed { format!("EXPR${place}") } else { without_marks(name) }
                };
                let names: Vec<_> = fields.iter().map(|it| it.name()).enumerate().map(name).collect();
                write_sorted(names.iter().map(String::as_str).zip(&self.parts).collect(), output, |part, output| {
                    part.write(row, output)
                })
            }
            DataType::Binary => {
                output.push("\"")?;
                write_base64(self.array.as_binary::<i32>().value(row), output).and_then(|()| output.push("\""))
            }
            DataType::Boolean => output.push(&text().to_lowercase()),
            DataType::Timestamp(_, zone) => {
                let time =
                    if text().contains('.') { text().trim_end_matches('0').trim_end_matches('.') } else { text() };
                write_string(&(time.replacen(' ', "T", 1) + if zone.is_some() { "Z" } else { "" }), output)
            }
            given if is_json(given) => JsonNode::parse(text()).ok_or_else(malformed)?.write(0, output),
            // JSON has no number for NaN or an infinity.
            given if given.is_numeric() && text().ends_with(|it: char| it.is_ascii_digit()) => {
                output.push(java_number(text()).as_deref().unwrap_or(text()))
            }
            _ => write_string(text(), output),
        }
    }
}
