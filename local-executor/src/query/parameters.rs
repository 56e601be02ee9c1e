//! Query parameters: inferring their types, and binding their values.

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};
use hopgate_types::{Result, SqlState, parameter_index};

pub(crate) fn types_of(values: &[ScalarValue]) -> Vec<Option<DataType>> {
    values.iter().map(|value| Some(value.data_type())).collect()
}

/// The types of all parameters. See [`learn`].
pub(crate) fn infer(
    plan: &LogicalPlan,
    declared: &[Option<DataType>],
    bound_for: &[Option<&FieldRef>],
) -> Result<Vec<DataType>> {
    learn(plan, declared, bound_for).map(or_text)
}

/// A parameter whose type nothing decides is text.
pub(crate) fn or_text(types: Vec<Option<DataType>>) -> Vec<DataType> {
    types.into_iter().map(|data_type| data_type.unwrap_or(DataType::Utf8)).collect()
}

/// Completes `declared` from the places where the parameters occur. `bound_for` lists the table columns that the plan's
/// output is written to.
pub(crate) fn learn(
    plan: &LogicalPlan,
    declared: &[Option<DataType>],
    bound_for: &[Option<&FieldRef>],
) -> Result<Vec<Option<DataType>>> {
    let mut types = declared.to_vec();
    let mut learn = |expr: &Expr, data_type: Option<&DataType>| {
        if let Expr::Placeholder(placeholder) = expr
            && let Some(index) = parameter_index(&placeholder.id)
        {
            types.resize(types.len().max(index + 1), None);
            let known = placeholder.field.as_ref().map(|field| field.data_type()).filter(|it| !it.is_null());
            types[index] = types[index].take().or(known.or(data_type).cloned());
        }
    };
    if let LogicalPlan::Projection(projection) = plan {
        for (expr, column) in projection.expr.iter().zip(bound_for) {
            learn(&expr.clone().unalias(), column.map(|column| column.data_type()));
        }
    }
    plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expr| {
            expr.apply(|part| {
                learn(part, None);
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    Ok(types)
}

pub(crate) fn bind(plan: LogicalPlan, values: &[ScalarValue]) -> Result<LogicalPlan> {
    let names = plan.get_parameter_names()?;
    match names.iter().find(|id| parameter_index(id).is_none_or(|index| index >= values.len())) {
        Some(missing) => {
            Err(SqlState::SyntaxErrorOrAccessRuleViolation
                .error(format!("there is no value for the parameter {missing}")))
        }
        None if names.is_empty() => Ok(plan),
        None => Ok(plan.with_param_values(values.to_vec())?),
    }
}
