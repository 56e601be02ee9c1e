//! Functions of texts, numbers and arrays.

use hopgate_sql::parse_identifiers;
use hopgate_types::{Result, SqlState, quote};

use super::{ANY, ARRAY, BIGINT, BOOL, CatalogFunction, INT, TEXT, function};
use crate::Scalar;
use crate::run::CatalogRun;
use crate::value::CatalogValue;

pub(super) const ALL: &[CatalogFunction] = &[
    function("lower", &[TEXT], TEXT, |_, it| Ok(it[0].text().to_lowercase().into())),
    function("upper", &[TEXT], TEXT, |_, it| Ok(it[0].text().to_uppercase().into())),
    function("length char_length", &[TEXT], INT, |_, it| Ok(it[0].text().chars().count().into())),
    function("starts_with", &[TEXT, TEXT], BOOL, |_, it| Ok(it[0].text().starts_with(it[1].text()).into())),
    function("strpos", &[TEXT, TEXT], INT, |_, it| {
        Ok(it[0].text().find(it[1].text()).map_or(0, |at| it[0].text()[..at].chars().count() + 1).into())
    }),
    function("substr substring", &[TEXT, INT, INT], TEXT, |_, it| {
        let wanted = it[1].int()..it.get(2).map_or(i64::MAX, |count| it[1].int().saturating_add(count.int()));
        Ok(it[0]
            .text()
            .chars()
            .zip(1..)
            .filter(|(_, at)| wanted.contains(at))
            .map(|(it, _)| it)
            .collect::<String>()
            .into())
    })
    .optional(1),
    function("regexp_part", &[TEXT, TEXT], TEXT, |run, it| {
        let found = run.pattern(it[1].text(), false)?.captures(it[0].text());
        Ok(found.and_then(|groups| groups.get(usize::from(groups.len() > 1))).map(|part| part.as_str()).into())
    }),
    function("btrim", &[TEXT, TEXT], TEXT, |_, it| Ok(it[0].text().trim_matches(trimmed(it)).into())).optional(1),
    function("ltrim", &[TEXT, TEXT], TEXT, |_, it| Ok(it[0].text().trim_start_matches(trimmed(it)).into())).optional(1),
    function("rtrim", &[TEXT, TEXT], TEXT, |_, it| Ok(it[0].text().trim_end_matches(trimmed(it)).into())).optional(1),
    function("replace", &[TEXT, TEXT, TEXT], TEXT, |run, it| match it[1].text() {
        "" => Ok(it[0].clone()),
        old => {
            run.spend(it[0].text().matches(old).count().saturating_mul(it[2].size()))?;
            Ok(it[0].text().replace(old, it[2].text()).into())
        }
    }),
    function("repeat", &[TEXT, INT], TEXT, |run, it| {
        let count = usize::try_from(it[1].int()).unwrap_or(0);
        run.spend(count.saturating_mul(it[0].size())).map(|()| it[0].text().repeat(count).into())
    }),
    function("concat", &[ANY], TEXT, |_, it| Ok(it.iter().map(CatalogValue::text).collect::<String>().into()))
        .variadic(),
    function("format", &[TEXT], TEXT, format).variadic(),
    function("quote_ident", &[TEXT], TEXT, |_, it| Ok(quote(it[0].text()).into())),
    function("quote_literal", &[ANY], TEXT, |_, it| Ok(literal(&it[0]).into())),
    function("parse_ident", &[TEXT], Scalar::Text.array(), |_, it| {
        let invalid =
            |_| SqlState::InvalidParameterValue.error(format!("\"{}\" is not a valid identifier", it[0].text()));
        Ok(parse_identifiers(it[0].text()).map_err(invalid)?.into_iter().collect())
    }),
    function("pg_size_pretty", &[BIGINT], TEXT, |_, it| Ok(pretty_size(it[0].int()).into())),
    function("abs", &[BIGINT], BIGINT, |_, it| Ok(it[0].int().checked_abs().into())),
    function("string_to_array", &[TEXT, TEXT], Scalar::Text.array(), |run, it| {
        run.spend(it[0].size().saturating_mul(size_of::<CatalogValue>()))?;
        Ok(match (it[0].text(), it[1].text()) {
            ("", _) => std::iter::empty::<CatalogValue>().collect(),
            (text, "") => [text].into_iter().collect(),
            (text, separator) => text.split(separator).collect(),
        })
    }),
    function("array_to_string", &[ARRAY, TEXT], TEXT, |run, it| {
        run.spend(it[0].items().len().saturating_mul(it[1].size()))?;
        let items: Vec<_> = it[0].items().iter().filter(|item| !item.is_null()).map(CatalogValue::text).collect();
        Ok(items.join(it[1].text()).into())
    }),
    function("array_position", &[ARRAY, ANY], INT, |_, it| {
        Ok(it[0].items().iter().position(|item| *item == it[1]).map(|index| it[0].first_index() + index as i64).into())
    }),
    function("cardinality", &[ARRAY], INT, |_, it| Ok(it[0].items().len().into())),
    function("array_length", &[ARRAY, INT], INT, |_, it| Ok(bounds(it).map(|(first, last)| last - first + 1).into())),
    function("array_lower", &[ARRAY, INT], INT, |_, it| Ok(bounds(it).map(|(first, _)| first).into())),
    function("array_upper", &[ARRAY, INT], INT, |_, it| Ok(bounds(it).map(|(_, last)| last).into())),
];

fn trimmed(args: &[CatalogValue]) -> impl Fn(char) -> bool {
    |character| args.get(1).map_or(" ", CatalogValue::text).contains(character)
}

/// The first and last index of an array in a dimension, if it has items there.
fn bounds(args: &[CatalogValue]) -> Option<(i64, i64)> {
    let (first, length) = (args[0].first_index(), args[0].items().len() as i64);
    (length > 0 && args[1].int() == 1).then_some((first, first + length - 1))
}

fn literal(value: &CatalogValue) -> String {
    if value.is_null() { "NULL".into() } else { format!("'{}'", value.text().replace('\'', "''")) }
}

fn format(_: &CatalogRun<'_>, args: &[CatalogValue]) -> Result<CatalogValue> {
    let (mut text, mut characters, mut values) = (String::new(), args[0].text().chars(), args[1..].iter());
    let invalid = || SqlState::InvalidParameterValue.error("format takes %s, %I, %L and %%, and a value for each");
    while let Some(character) = characters.next() {
        match (character == '%').then(|| characters.next()) {
            None | Some(Some('%')) => text.push(character),
            Some(Some('s')) => text += values.next().ok_or_else(invalid)?.text(),
            Some(Some('I')) => text += &quote(values.next().filter(|it| !it.is_null()).ok_or_else(invalid)?.text()),
            Some(Some('L')) => text += &literal(values.next().ok_or_else(invalid)?),
            Some(_) => return Err(invalid()),
        }
    }
    Ok((!args[0].is_null()).then_some(text).into())
}

/// Prints a size in the largest unit that leaves a number of at least ten.
fn pretty_size(bytes: i64) -> String {
    let units = ["bytes", "kB", "MB", "GB", "TB"].into_iter().zip(0..);
    let sizes = units.map(|(unit, power)| ((bytes as f64 / 1024_f64.powi(power)).round(), unit));
    let (size, unit) = sizes.clone().find(|(size, _)| size.abs() < 10_240.0).or(sizes.last()).unwrap_or_default();
    format!("{size} {unit}")
}
