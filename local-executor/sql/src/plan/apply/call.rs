//! A subquery while it is still part of an expression. The outer columns that it reads are its arguments, so GROUP BY
//! rewrites them like any others.

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use hopgate_types::{Result, SqlError};

use super::node::SubqueryKind;

/// An outer column, as a subquery refers to it.
pub(super) type Parameter = (FieldRef, Column);

/// A subquery as a function call. Its arguments are a value for each parameter, and then the values that ANY compares.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct SubqueryCall {
    pub(super) rows: LogicalPlan,
    pub(super) parameters: Vec<Parameter>,
    pub(super) question: SubqueryKind,
    signature: Signature,
}

/// The outer columns that a plan reads, each once.
pub(super) fn parameters_of(plan: &LogicalPlan) -> Result<Vec<Parameter>> {
    let mut found: Vec<Parameter> = Vec::new();
    plan.apply(|node| {
        node.apply_expressions(|expr| {
            expr.apply(|part| {
                if let Expr::OuterReferenceColumn(field, column) = part
                    && found.iter().all(|(_, known)| known != column)
                {
                    found.push((field.clone(), column.clone()));
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    Ok(found)
}

pub(crate) fn reads_columns_of(plan: &LogicalPlan, outer: &DFSchema) -> Result<bool> {
    Ok(parameters_of(plan)?.iter().any(|(_, column)| outer.has_column(column)))
}

/// Replaces each reference to one of `parameters` by its value.
pub(super) fn with_arguments(expr: Expr, parameters: &[Parameter], values: &[Expr]) -> Result<Expr> {
    let replaced = expr.transform_up(|part| match &part {
        Expr::OuterReferenceColumn(_, column) if let Some(place) = parameters.iter().position(|it| it.1 == *column) => {
            Ok(Transformed::yes(values[place].clone()))
        }
        _ => Ok(Transformed::no(part)),
    })?;
    Ok(replaced.data)
}

/// The expression for each parameter in the enclosing query. A column that is not `is_local` stays an outer reference.
pub(super) fn arguments(parameters: &[Parameter], is_local: impl Fn(&Column) -> bool) -> Vec<Expr> {
    let argument = |(field, column): &Parameter| {
        if is_local(column) {
            Expr::Column(column.clone())
        } else {
            Expr::OuterReferenceColumn(field.clone(), column.clone())
        }
    };
    parameters.iter().map(argument).collect()
}

pub(crate) fn has_subquery(expr: &Expr) -> Result<bool> {
    Ok(expr.exists(|part| Ok(SubqueryCall::of(part).is_some()))?)
}

impl SubqueryCall {
    /// Builds the call for a subquery, and returns it with its type.
    pub(crate) fn expr(
        rows: LogicalPlan,
        question: SubqueryKind,
        probes: Vec<Expr>,
        is_local: impl Fn(&Column) -> bool,
    ) -> Result<(Expr, DataType)> {
        let parameters = parameters_of(&rows)?;
        let args = [arguments(&parameters, is_local), probes].concat();
        // The call is `Stable`, so that it is not folded as a constant.
        let call = Self { rows, parameters, question, signature: Signature::user_defined(Volatility::Stable) };
        let data_type = call.return_type(&[])?;
        Ok((ScalarUDF::from(call).call(args), data_type))
    }

    /// The call, the values of its parameters, and the values that it compares.
    pub(super) fn of(expr: &Expr) -> Option<(&Self, &[Expr], &[Expr])> {
        let Expr::ScalarFunction(function) = expr else { return None };
        let call: &Self = function.func.inner().downcast_ref()?;
        let (values, probes) = function.args.split_at_checked(call.parameters.len())?;
        Some((call, values, probes))
    }
}

impl ScalarUDFImpl for SubqueryCall {
    fn name(&self) -> &str {
        "subquery"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> datafusion::error::Result<Vec<DataType>> {
        Ok(types.into())
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(if self.question == SubqueryKind::Value {
            self.rows.schema().field(0).data_type().clone()
        } else {
            DataType::Boolean
        })
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        Err(SqlError::unsupported("a subquery in this place").into())
    }
}
