//! Postgres's operators and functions that take a JSON value apart. Their kernels go from text to text.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BinaryArray, Int32Array, ListArray, StructArray};
use datafusion::arrow::datatypes::{DataType, Field, Fields};
use datafusion::logical_expr::cast;
use hopgate_exec::function::Arg::{Array as List, Integer, Text};
use hopgate_exec::function::{CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::{JSON, JSONB, JsonValue, Result, SqlError, SqlState, json_as_text, json_deeper, jsonb_key};

use crate::functions::Overload::{Composed, Own};
use crate::functions::text::{booleans, text_arrays, texts, to_boolean, to_text, to_text_array};
use crate::functions::{EACH_OF, FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["json_typeof", "jsonb_typeof"],
        Meaning::Postgres(&[Own(&TYPE)]),
        "`(json)` object, array, string, number, boolean or null",
    ),
    FunctionEntry::new(
        &["json_array_length", "jsonb_array_length"],
        Meaning::Postgres(&[Own(&LENGTH)]),
        "`(json)` the number of an array's items",
    ),
    FunctionEntry::new(
        &["json_extract_path"],
        Meaning::Postgres(&[Composed(|typer, args| by_steps(typer, args, &JSON))]),
        "`(json, step…)` the value at a path, as `#>` gives it",
    ),
    FunctionEntry::new(
        &["jsonb_extract_path"],
        Meaning::Postgres(&[Composed(|typer, args| by_steps(typer, args, &JSONB))]),
        "`(jsonb, step…)` the value at a path, as `#>` gives it",
    ),
    FunctionEntry::new(
        &["json_extract_path_text"],
        Meaning::Postgres(&[Composed(|typer, args| by_steps(typer, args, &DataType::Utf8))]),
        "`(json, step…)` the value at a path as text, as `#>>` gives it",
    ),
    FunctionEntry::new(
        &["jsonb_extract_path_text"],
        Meaning::Postgres(&[Composed(|typer, args| by_steps(typer, &of_jsonb(typer, args)?, &DataType::Utf8))]),
        "`(jsonb, step…)` the same of a jsonb",
    ),
    FunctionEntry::new(
        &["json_object_keys"],
        Meaning::Postgres(&[Composed(keys)]),
        "`(json)` a row for each key of an object",
    ),
    FunctionEntry::new(
        &["jsonb_object_keys"],
        Meaning::Postgres(&[Composed(|typer, args| keys(typer, &of_jsonb(typer, args)?))]),
        "`(jsonb)` the same, the shortest first",
    ),
    FunctionEntry::new(
        &["json_array_elements"],
        Meaning::Postgres(&[Composed(|typer, args| parts(typer, args, &ITEMS, &JSON))]),
        "`(json)` a row for each item of an array",
    ),
    FunctionEntry::new(
        &["jsonb_array_elements"],
        Meaning::Postgres(&[Composed(|typer, args| parts(typer, args, &ITEMS, &JSONB))]),
        "`(jsonb)` a row for each item of an array",
    ),
    FunctionEntry::new(
        &["json_array_elements_text"],
        Meaning::Postgres(&[Composed(|typer, args| parts(typer, args, &ITEMS, &DataType::Utf8))]),
        "`(json)` a row for each item of an array, as text",
    ),
    FunctionEntry::new(
        &["jsonb_array_elements_text"],
        Meaning::Postgres(&[Composed(|typer, args| parts(typer, &of_jsonb(typer, args)?, &ITEMS, &DataType::Utf8))]),
        "`(jsonb)` the same of a jsonb",
    ),
    FunctionEntry::new(
        &["json_each"],
        Meaning::Postgres(&[Composed(|typer, args| parts(typer, args, &MEMBERS, &JSON))]),
        "`(json)` a row with the `key` and the `value` of each member of an object",
    ),
    FunctionEntry::new(
        &["jsonb_each"],
        Meaning::Postgres(&[Composed(|typer, args| parts(typer, args, &MEMBERS, &JSONB))]),
        "`(jsonb)` a row with the `key` and the `value` of each member of an object",
    ),
    FunctionEntry::new(
        &["json_each_text"],
        Meaning::Postgres(&[Composed(|typer, args| parts(typer, args, &MEMBERS, &DataType::Utf8))]),
        "`(json)` the same, with each value as text",
    ),
    FunctionEntry::new(
        &["jsonb_each_text"],
        Meaning::Postgres(&[Composed(|typer, args| parts(typer, &of_jsonb(typer, args)?, &MEMBERS, &DataType::Utf8))]),
        "`(jsonb)` the same of a jsonb",
    ),
    FunctionEntry::new(
        &["jsonb_exists"],
        Meaning::Postgres(&[Own(&HAS_KEY)]),
        "`(jsonb, text)` whether it is a key or an item at the top, as `?` tells",
    ),
];

pub(super) static INTERNAL: &[&ScalarDefinition] =
    &[&MEMBER, &ITEM, &AT_PATH, &AS_TEXT, &KEYS, &ITEMS, &MEMBERS, &CONTAINS, &HAS_ANY, &HAS_ALL, &JSONB_KEY];

static TYPE: ScalarDefinition = to_text("json_typeof", &[Text], |call| {
    texts(call, |row, output| output.push(value(call, 0, row)?.type_name()).map(|()| true))
});
static LENGTH: ScalarDefinition = ScalarDefinition::new(
    "json_array_length",
    &[Text],
    |_| DataType::Int32,
    FunctionBody::Kernel(|call| {
        Ok(Arc::new(call.each::<_, Int32Array>(|row| Ok(Some(items(value(call, 0, row)?)?.len() as i32)))?))
    }),
);
static MEMBER: ScalarDefinition = to_text("json_member", &[Text, Text], |call| {
    part(call, |row| Ok(value(call, 0, row)?.member(call.text_or(1, row, ""))))
});
static ITEM: ScalarDefinition = to_text("json_item", &[Text, Integer], |call| {
    part(call, |row| Ok(value(call, 0, row)?.item(call.integer_or(1, row, 0))))
});
static AT_PATH: ScalarDefinition = to_text("json_at_path", &[Text, List], |call| part(call, |row| at_path(call, row)));
static AS_TEXT: ScalarDefinition = to_text("json_as_text", &[Text], |call| {
    texts(call, |row, output| {
        json_as_text(call.text_or(0, row, ""))?.map_or(Ok(false), |it| output.push(&it).map(|()| true))
    })
});
static KEYS: ScalarDefinition = to_text_array("json_keys", &[Text], |call| {
    text_arrays(call, 1, |row, keys| {
        members(value(call, 0, row)?)?.iter().try_for_each(|(key, _)| keys.push(Some(key))).map(|()| true)
    })
});
/// The second argument of this and of [`MEMBERS`] is a NULL of the type that the values are to have.
static ITEMS: ScalarDefinition = ScalarDefinition::new(
    "json_items",
    &[Text, hopgate_exec::function::Arg::Any],
    |it| DataType::new_list(it.types[1].clone(), true),
    FunctionBody::Kernel(|call| Ok(Arc::new(values_of(call, items)?))),
);
static MEMBERS: ScalarDefinition = ScalarDefinition::new(
    "json_members",
    &[Text, hopgate_exec::function::Arg::Any],
    |it| DataType::new_list(DataType::Struct(member_fields(&it.types[1])), true),
    FunctionBody::Kernel(each_member),
);
static CONTAINS: ScalarDefinition = to_boolean("jsonb_contains", &[Text, Text], |call| {
    booleans(call, |row| contains(call.text_or(0, row, ""), call.text_or(1, row, ""), 0).map(Some))
});
static HAS_KEY: ScalarDefinition = to_boolean("jsonb_exists", &[Text, Text], |call| {
    booleans(call, |row| has(&value(call, 0, row)?, call.text_or(1, row, "")).map(Some))
});
static HAS_ANY: ScalarDefinition = to_boolean("jsonb_exists_any", &[Text, List], |call| has_keys(call, false));
static HAS_ALL: ScalarDefinition = to_boolean("jsonb_exists_all", &[Text, List], |call| has_keys(call, true));
pub(crate) static JSONB_KEY: ScalarDefinition = ScalarDefinition::new(
    "jsonb_key",
    &[Text],
    |_| DataType::Binary,
    FunctionBody::Kernel(|call| {
        Ok(Arc::new(call.each::<_, BinaryArray>(|row| jsonb_key(call.text_or(0, row, "")).map(Some))?))
    }),
)
.infallible();

pub(super) fn value<'a>(call: &'a CallBatch<'_>, index: usize, row: usize) -> Result<JsonValue<'a>> {
    JsonValue::parse(call.text_or(index, row, ""))
}

fn wrong_type(wanted: &str, value: &JsonValue<'_>) -> SqlError {
    SqlState::InvalidParameterValue
        .error(format!("a JSON {wanted} is needed here, not a value of type {}", value.type_name()))
}

fn items(value: JsonValue<'_>) -> Result<Vec<&str>> {
    if let JsonValue::Array(items) = value { Ok(items) } else { Err(wrong_type("array", &value)) }
}

fn members(value: JsonValue<'_>) -> Result<Vec<(String, &str)>> {
    if let JsonValue::Object(members) = value { Ok(members) } else { Err(wrong_type("object", &value)) }
}

fn part<'a>(call: &CallBatch<'_>, find: impl Fn(usize) -> Result<Option<&'a str>>) -> Result<ArrayRef> {
    texts(call, |row, output| find(row)?.map_or(Ok(false), |it| output.push(it).map(|()| true)))
}

/// The texts of one row's array.
pub(super) fn steps(call: &CallBatch<'_>, index: usize, row: usize) -> Result<Vec<Option<String>>> {
    let steps = datafusion::arrow::compute::cast(&call.args[index].as_list::<i32>().value(row), &DataType::Utf8)?;
    Ok(steps.as_string::<i32>().iter().map(|it| it.map(String::from)).collect())
}

fn at_path<'a>(call: &'a CallBatch<'_>, row: usize) -> Result<Option<&'a str>> {
    let mut text = call.text_or(0, row, "").trim_ascii();
    for step in steps(call, 1, row)? {
        let value = JsonValue::parse(text)?;
        let next = step.and_then(|step| value.member(&step).or_else(|| value.item(step.parse().ok()?)));
        let Some(next) = next else { return Ok(None) };
        text = next;
    }
    Ok(Some(text))
}

/// A list for each row, of the values that `split` finds, in the type of the second argument.
fn values_of(call: &CallBatch<'_>, split: fn(JsonValue<'_>) -> Result<Vec<&str>>) -> Result<ListArray> {
    let to = call.args[1].data_type();
    let lists = text_arrays(call, 1, |row, found| {
        for part in split(value(call, 0, row)?)? {
            let text = if *to == DataType::Utf8 { json_as_text(part)? } else { Some(part.into()) };
            found.push(text.as_deref())?;
        }
        Ok(true)
    })?;
    Ok(datafusion::arrow::compute::cast(&lists, &DataType::new_list(to.clone(), true))?.as_list().clone())
}

fn member_fields(value: &DataType) -> Fields {
    vec![Field::new("key", DataType::Utf8, true), Field::new("value", value.clone(), true)].into()
}

fn each_member(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let values = values_of(call, |value| Ok(members(value)?.into_iter().map(|(_, value)| value).collect()))?;
    let keys = text_arrays(call, 1, |row, keys| {
        members(value(call, 0, row)?)?.iter().try_for_each(|(key, _)| keys.push(Some(key))).map(|()| true)
    })?;
    let columns = vec![keys.as_list::<i32>().values().clone(), values.values().clone()];
    let pairs = StructArray::try_new(member_fields(call.args[1].data_type()), columns, None)?;
    let item = Arc::new(Field::new_list_field(pairs.data_type().clone(), true));
    Ok(Arc::new(ListArray::try_new(item, values.offsets().clone(), Arc::new(pairs), values.nulls().cloned())?))
}

fn contains(whole: &str, part: &str, depth: usize) -> Result<bool> {
    let deeper = json_deeper(depth)?;
    let is_among = |items: &[&str], wanted: &str| {
        items.iter().try_fold(false, |is_found, item| Ok::<_, SqlError>(is_found || contains(item, wanted, deeper)?))
    };
    match (JsonValue::parse(whole)?, JsonValue::parse(part)?) {
        (own @ JsonValue::Object(_), JsonValue::Object(wanted)) => wanted.iter().try_fold(true, |all, (key, value)| {
            Ok(all && own.member(key).map_or(Ok(false), |own| contains(own, value, deeper))?)
        }),
        (JsonValue::Array(own), JsonValue::Array(wanted)) => {
            wanted.iter().try_fold(true, |all, item| Ok(all && is_among(&own, item)?))
        }
        (_, JsonValue::Array(_) | JsonValue::Object(_)) | (JsonValue::Object(_), _) => Ok(false),
        // Only at the top does an array contain a scalar.
        (JsonValue::Array(own), _) => Ok(depth == 0 && is_among(&own, part)?),
        _ => Ok(jsonb_key(whole)? == jsonb_key(part)?),
    }
}

pub(super) fn is_string(text: &str, wanted: &str) -> Result<bool> {
    Ok(text.starts_with('"') && json_as_text(text)?.is_some_and(|it| it == wanted))
}

fn has(value: &JsonValue<'_>, key: &str) -> Result<bool> {
    match value {
        JsonValue::Array(items) => items.iter().try_fold(false, |any, item| Ok(any || is_string(item, key)?)),
        JsonValue::String(own) => Ok(own == key),
        _ => Ok(value.member(key).is_some()),
    }
}

fn has_keys(call: &CallBatch<'_>, needs_all: bool) -> Result<ArrayRef> {
    booleans(call, |row| {
        let value = value(call, 0, row)?;
        let found = steps(call, 1, row)?.iter().flatten().map(|key| has(&value, key)).collect::<Result<Vec<_>>>()?;
        Ok(Some(if needs_all { !found.contains(&false) } else { found.contains(&true) }))
    })
}

/// Text that is known to be JSON, or for JSONB to be canonical, as a value of that type. For text it is unquoted.
fn typed(typer: &Typer, json: Typed, to: &DataType) -> Result<Typed> {
    if *to == DataType::Utf8 {
        typer.call(&AS_TEXT, &[json])
    } else {
        Ok(Typed::new(cast(json.expr, to.clone()), to.clone()))
    }
}

fn each(typer: &Typer, list: Typed) -> Result<Typed> {
    typer.call(&EACH_OF, &[list])
}

/// The argument of a function that gives values of type `to`.
fn source(typer: &Typer, json: &Typed, to: &DataType) -> Result<Typed> {
    if *to == JSONB && json.data_type.is_string() { typer.cast(json.clone(), to) } else { Ok(json.clone()) }
}

fn parts(typer: &Typer, args: &[Typed], split: &'static ScalarDefinition, to: &DataType) -> Result<Option<Typed>> {
    let [json] = args else { return Ok(None) };
    typer.try_call(split, &[source(typer, json, to)?, Typed::null(to)?])?.map(|it| each(typer, it)).transpose()
}

/// The arguments, with the first as a `jsonb`, which orders its keys and has each once.
fn of_jsonb(typer: &Typer, args: &[Typed]) -> Result<Vec<Typed>> {
    let first = args.iter().take(1).map(|it| typer.cast(it.clone(), &JSONB));
    first.chain(args.iter().skip(1).cloned().map(Ok)).collect()
}

fn keys(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    typer.try_call(&KEYS, args)?.map(|it| each(typer, it)).transpose()
}

fn by_steps(typer: &Typer, args: &[Typed], to: &DataType) -> Result<Option<Typed>> {
    let Some((json, steps @ [_, ..])) = args.split_first() else { return Ok(None) };
    let found = typer.try_call(&AT_PATH, &[source(typer, json, to)?, typer.function("make_array", steps)?])?;
    found.map(|it| typed(typer, it, to)).transpose()
}

/// Binds one of the operators `->`, `->>`, `#>`, `#>>`, `@>`, `<@`, `?`, `?|` and `?&`. Text is taken as JSON.
pub(crate) fn operator(typer: &Typer, left: Typed, op: &str, right: Typed) -> Result<Option<Typed>> {
    let own = if left.data_type == JSONB { JSONB } else { JSON };
    let find = match op {
        "->" | "->>" if right.data_type.is_integer() => &ITEM,
        "->" | "->>" => &MEMBER,
        "#>" | "#>>" => &AT_PATH,
        "@>" => return typer.try_call(&CONTAINS, &[typer.cast(left, &JSONB)?, typer.cast(right, &JSONB)?]),
        "<@" => return operator(typer, right, "@>", left),
        "?" => return typer.try_call(&HAS_KEY, &[left, right]),
        "?|" => return typer.try_call(&HAS_ANY, &[left, right]),
        "?&" => return typer.try_call(&HAS_ALL, &[left, right]),
        _ => return Ok(None),
    };
    let to = if op.ends_with(">>") { DataType::Utf8 } else { own };
    typer.try_call(find, &[left, right])?.map(|found| typed(typer, found, &to)).transpose()
}
