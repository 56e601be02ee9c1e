//! Flink's TYPEOF, and GROUP_ID, whose results are known once a query is bound.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use hopgate_exec::constant;
use hopgate_exec::function::{FunctionBody, ScalarDefinition};
use hopgate_types::{Result, type_name};

use super::Overload::{Composed, Own};
use super::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["typeof"],
        Meaning::Flink(&[Composed(type_of)]),
        "`(value[, in full])` the name of its type. Only a constant is known to be NOT NULL",
    ),
    FunctionEntry::new(
        &["group_id"],
        Meaning::Flink(&[Own(&GROUP_ID)]),
        "`()` 0. It is refused if a grouping set occurs twice",
    ),
];

pub(crate) static GROUP_ID: ScalarDefinition = ScalarDefinition::new(
    "group_id",
    &[],
    |_| DataType::Int64,
    FunctionBody::Lowered(|_| Ok(datafusion::logical_expr::lit(0_i64))),
);

fn type_of(_: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let (value, in_full) = match args {
        [value] => (value, false),
        [value, flag] if let Some(ScalarValue::Boolean(flag)) = flag.expr.as_literal() => (value, *flag == Some(true)),
        _ => return Ok(None),
    };
    let is_required = constant(&value.expr)?.is_some_and(|it| !it.is_null());
    Ok(Some(Typed::literal(name(&value.data_type, in_full) + if is_required { " NOT NULL" } else { "" })))
}

fn name(data_type: &DataType, in_full: bool) -> String {
    match data_type {
        DataType::Utf8 if in_full => format!("VARCHAR({})", i32::MAX),
        DataType::Binary if in_full => format!("VARBINARY({})", i32::MAX),
        DataType::Timestamp(_, Some(_)) if in_full => {
            type_name(data_type).replace("_LTZ", "") + " WITH LOCAL TIME ZONE"
        }
        DataType::Time64(_) => "TIME(0)".into(),
        DataType::List(item) => format!("ARRAY<{}>", name(item.data_type(), in_full)),
        DataType::Map(entry, _) if let DataType::Struct(parts) = entry.data_type() => {
            format!("MAP<{}>", parts.iter().map(|it| name(it.data_type(), in_full)).collect::<Vec<_>>().join(", "))
        }
        DataType::Struct(fields) => {
            let fields =
                fields.iter().map(|it| format!("`{}` {}", it.name().replace('`', "``"), name(it.data_type(), in_full)));
            format!("ROW<{}>", fields.collect::<Vec<_>>().join(", "))
        }
        other => type_name(other),
    }
}
