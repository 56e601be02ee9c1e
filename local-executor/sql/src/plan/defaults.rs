//! The values that columns get when a write gives none: DEFAULT, and the next number of an identity column.

use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::Int64Array;
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::ptr_eq::PtrEq;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use hopgate_types::{Dialect, Result, SqlState};

use super::table::NoRelations;
use super::{Planner, Typed, Typer, has_subquery};
use crate::{ColumnDefault, Settings};

/// An expression that gives the next value of a counter for each row, from 1 on.
pub fn counting(counter: Arc<AtomicI64>) -> Expr {
    ScalarUDF::from(NextValue(counter.into())).call(Vec::new())
}

impl ColumnDefault {
    /// The default as an expression of the column's type. `counter` counts the values of an identity column.
    pub fn plan(&self, column: &Field, counter: impl FnOnce() -> Arc<AtomicI64>, settings: &Settings) -> Result<Expr> {
        let (value, dialect) = match self {
            Self::Expression { sql, dialect } => {
                let planner = Planner { relations: &NoRelations, settings };
                let expr = crate::parse::parse_expression(sql)?;
                (super::bind::Binder::new(&planner, *dialect, &[]).unsettled(&expr, &DFSchema::empty())?, *dialect)
            }
            Self::Identity { start, step, .. } => {
                let args =
                    [Typed::new(counting(counter()), DataType::Int64), Typed::literal(*start), Typed::literal(*step)];
                (Typer::new(Dialect::Postgres, settings).sql("(a - 1) * c + b", &args)?, Dialect::Postgres)
            }
        };
        let is_beyond =
            |it: &Expr| matches!(it, Expr::AggregateFunction(_) | Expr::WindowFunction(_) | Expr::Placeholder(_));
        if has_subquery(&value.expr)? || value.expr.exists(|it| Ok(is_beyond(it)))? {
            return Err(SqlState::InvalidObjectDefinition.error(format!(
                "the default of \"{}\" cannot have a subquery, an aggregate or a parameter",
                column.name()
            )));
        }
        Ok(Typer::new(dialect, settings).assign(value, column)?.expr)
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct NextValue(PtrEq<Arc<AtomicI64>>);

impl ScalarUDFImpl for NextValue {
    fn name(&self) -> &str {
        "nextval"
    }

    fn signature(&self) -> &Signature {
        static VOLATILE: LazyLock<Signature> = LazyLock::new(|| Signature::nullary(Volatility::Volatile));
        &VOLATILE
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(DataType::Int64)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        let taken = self.0.fetch_add(call.number_rows as i64, Ordering::SeqCst);
        Ok(ColumnarValue::Array(Arc::new(Int64Array::from_iter_values((taken + 1..).take(call.number_rows)))))
    }
}
