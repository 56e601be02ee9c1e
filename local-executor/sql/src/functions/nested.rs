//! Functions of ARRAY, ROW and MAP. Casts to those are functions, because DataFusion's know no text and no time zone.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, ScalarUDF, lit};

use super::Function;
use super::definition::{Arg, Body, Call, Definition, Typing};
use crate::parse::parse_type;
use crate::time::Zone;
use crate::types::arrow_type;
use crate::{Result, SqlState, loses_fraction, nested, type_name};

/// A cast takes the value, and the name of the type.
pub(super) const ALL: &[Definition] = &[
    Definition {
        names: &["cast_nested"],
        takes: &[Arg::Any, Arg::Text],
        required: 2,
        returns: named_type,
        body: Body::ZonedKernel(|call| nested::cast(&call.args[0], call.returns, call.zone)),
    },
    Definition {
        names: &["assign_nested"],
        takes: &[Arg::Any, Arg::Text],
        required: 2,
        returns: named_type,
        body: Body::ZonedKernel(assign),
    },
    Definition {
        names: &["unknown_if_has_null"],
        takes: &[Arg::Any],
        required: 1,
        returns: |_| DataType::Boolean,
        body: Body::Kernel(|call| {
            let lists = call.args[0].as_list_opt::<i32>();
            let truths = call.each(|row| Ok(lists.filter(|it| it.value(row).logical_null_count() == 0).map(|_| false)));
            truths.map(|truths: BooleanArray| Arc::new(truths) as ArrayRef)
        }),
    },
];

fn named_type(call: &Typing<'_>) -> DataType {
    call.text(1).and_then(|name| arrow_type(&parse_type(name).ok()?, call.zone).ok()).unwrap_or(DataType::Null)
}

fn assign(call: &Call<'_>) -> Result<ArrayRef> {
    let from = call.args[0].data_type();
    if loses_fraction(from, call.returns) {
        let message = format!("a {} would lose its fractions as a {}", type_name(from), type_name(call.returns));
        return Err(SqlState::DatatypeMismatch.error(message).with_hint("Add a CAST."));
    }
    nested::cast(&call.args[0], call.returns, call.zone)
}

/// The cast of a value that is written to a column of a nested type.
pub fn assign_nested(value: Expr, to: &DataType, zone: &Zone) -> Expr {
    ScalarUDF::from(Function::new(&ALL[1], zone)).call(vec![value, lit(type_name(to))])
}
