//! Binds Flink's aggregates that collect their values into a multiset, a bitmap or JSON.
//!
//! Where the order does not matter they are read from the values' counts, which slices can hold and streams can
//! retract.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;

use hopgate_aggregates::ValueSet;
use hopgate_types::Result;

use super::aggregates::CallClauses;
use super::{Binder, refuse_any};
use crate::functions::{MULTISET, bitmaps, json};
use crate::plan::typing::Typed;

impl Binder<'_> {
    /// `None` if the name and the arguments are not those of such an aggregate.
    pub(super) fn collecting(&self, name: &str, args: &[Typed], given: &CallClauses) -> Result<Option<Typed>> {
        let (typer, skips_nulls) = (&self.typer, json::skips_nulls(name, given.nulls));
        let counts = |value: Typed| {
            let clauses = CallClauses { is_distinct: false, order: Vec::new(), nulls: None, ..given.clone() };
            clauses.call(typer, Arc::new(ValueSet::Counts.into()), &[typer.settled(value)?])
        };
        let finished = |all: Option<Typed>, last_step, choice: Typed| {
            all.map(|all| typer.call(last_step, &[all, choice])).transpose()
        };
        match (name, args) {
            ("collect", [value]) => finished(counts(value.clone())?, &MULTISET, Typed::literal(given.is_distinct)),
            ("json_objectagg", [key, value]) if key.data_type.is_string() => {
                refuse_any([(given.is_distinct, "DISTINCT in JSON_OBJECTAGG")])?;
                let pair = typer
                    .function("struct", &[typer.cast(key.clone(), &DataType::Utf8)?, json::member(typer, value)?])?;
                finished(counts(pair)?, &json::OBJECT_OF_COUNTS, Typed::literal(skips_nulls))
            }
            ("json_arrayagg", [value]) => {
                let all = self.aggregate(
                    "array_agg",
                    &[json::member(typer, value)?],
                    CallClauses { nulls: None, ..given.clone() },
                )?;
                finished(all, &json::ARRAY_OF_ITEMS, Typed::literal(skips_nulls))
            }

            (_, [value]) if let Some(rest) = name.strip_prefix("bitmap_") => {
                let (operation, result) = rest.split_once('_').unwrap_or_default();
                refuse_any([(given.is_distinct && operation == "xor", "DISTINCT in an exclusive or of bitmaps")])?;
                let wanted = if operation == "build" { DataType::Int32 } else { DataType::Binary };
                if !(value.data_type == wanted
                    || value.data_type.is_null()
                    || operation == "build" && value.data_type.is_integer())
                {
                    return Ok(None);
                }
                let bitmap = finished(
                    counts(typer.cast(value.clone(), &wanted)?)?,
                    &bitmaps::OF_COUNTS,
                    Typed::literal(operation),
                )?;
                bitmap
                    .map(|it| if result == "agg" { Ok(it) } else { typer.function("bitmap_cardinality", &[it]) })
                    .transpose()
            }
            _ => Ok(None),
        }
    }
}
