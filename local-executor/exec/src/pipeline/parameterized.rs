//! Expressions that may have parameters, and the binding of values to those parameters.

use std::borrow::Cow;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, DFSchemaRef, ScalarValue};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, lit};
use hopgate_types::{Result, SqlError, parameter_index};

use crate::{CompiledExpr, compile, compile_condition, constant};

/// An expression that is compiled once if it has no parameter, and else for each run.
#[derive(Debug)]
pub(super) struct ParameterizedExpr {
    expr: Expr,
    schema: DFSchemaRef,
    /// Whether the expression is a condition, whose FALSE and NULL need not be told apart.
    is_condition: bool,
    compiled: Option<CompiledExpr>,
}

impl ParameterizedExpr {
    pub(super) fn new(expr: &Expr, schema: &DFSchemaRef) -> Result<Self> {
        Self::of(expr, schema, false)
    }

    pub(super) fn condition(expr: &Expr, schema: &DFSchemaRef) -> Result<Self> {
        Self::of(expr, schema, true)
    }

    fn of(expr: &Expr, schema: &DFSchemaRef, is_condition: bool) -> Result<Self> {
        let has_subquery = expr.exists(|part| {
            Ok(matches!(part, Expr::ScalarSubquery(_) | Expr::InSubquery(_) | Expr::Exists(_) | Expr::SetComparison(_)))
        })?;
        if has_subquery {
            return Err(super::unfit("a subquery"));
        }
        let open = Self { expr: expr.clone(), schema: schema.clone(), is_condition, compiled: None };
        Ok(Self { compiled: (!has_parameter(expr)).then(|| open.compile(expr)).transpose()?, ..open })
    }

    fn compile(&self, expr: &Expr) -> Result<CompiledExpr> {
        Ok(if self.is_condition { compile_condition(expr, &self.schema) } else { compile(expr, &self.schema) }?)
    }

    pub(super) fn bound(&self, values: &[ScalarValue]) -> Result<Cow<'_, Expr>> {
        Ok(match self.compiled {
            Some(_) => Cow::Borrowed(&self.expr),
            None => Cow::Owned(bind(&self.expr, &self.schema, values)?),
        })
    }

    pub(super) fn compiled(&self, values: &[ScalarValue]) -> Result<CompiledExpr> {
        match &self.compiled {
            Some(compiled) => Ok(compiled.clone()),
            None => self.compile(&*self.bound(values)?),
        }
    }
}

pub fn has_parameter(expr: &Expr) -> bool {
    expr.exists(|part| Ok(matches!(part, Expr::Placeholder(_)))).unwrap_or(true)
}

/// Puts values in the place of an analyzed expression's parameters, and folds what becomes constant.
pub fn bind(expr: &Expr, schema: &DFSchema, values: &[ScalarValue]) -> Result<Expr> {
    let bound = expr.clone().transform_up(|mut part| {
        if let Expr::Placeholder(parameter) = &part {
            let value = parameter_index(&parameter.id).and_then(|index| values.get(index));
            return Ok(Transformed::yes(lit(value.ok_or_else(|| SqlError::internal("a value is missing"))?.clone())));
        }
        let mut are_literals = None;
        part.apply_children(|child| {
            *are_literals.get_or_insert(true) &= child.as_literal().is_some();
            Ok(TreeNodeRecursion::Continue)
        })?;
        if are_literals == Some(true) && !matches!(part, Expr::Alias(_)) {
            return Ok(Transformed::yes(constant(&part)?.map_or(part, lit)));
        }
        match &mut part {
            Expr::BinaryExpr(it) if it.op.negate().is_some() => narrow(&mut it.left, vec![&mut it.right], schema),
            Expr::InList(it) => narrow(&mut it.expr, it.list.iter_mut().collect(), schema),
            _ => {}
        }
        Ok(Transformed::yes(part))
    })?;
    Ok(bound.data)
}

/// Applies [`bind`] to each expression of a plan, whose columns keep their names and types.
pub fn bind_plan(plan: LogicalPlan, values: &[ScalarValue]) -> Result<LogicalPlan> {
    let bound = plan.transform_up_with_subqueries(|node| {
        let is_open =
            |it: &Expr| Ok(if has_parameter(it) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue });
        if node.apply_expressions(is_open)? != TreeNodeRecursion::Stop {
            return Ok(Transformed::no(node));
        }
        let schema = match &node {
            LogicalPlan::TableScan(it) => {
                DFSchema::try_from_qualified_schema(it.table_name.clone(), &it.source.schema())?
            }
            other => merge_schema(&other.inputs()),
        };
        let names = NamePreserver::new(&node);
        let named = |expr: Expr| {
            if !has_parameter(&expr) {
                return Ok(Transformed::no(expr));
            }
            Ok(Transformed::yes(names.save(&expr).restore(bind(&expr, &schema, values)?)))
        };
        node.map_expressions(|it| if matches!(it, Expr::GroupingSet(_)) { it.map_children(named) } else { named(it) })
    })?;
    Ok(bound.data)
}

/// `CAST(n AS BIGINT) = 5` becomes `n = 5`, which an index or a file's statistics can answer.
fn narrow(value: &mut Expr, others: Vec<&mut Expr>, schema: &DFSchema) {
    let Expr::Cast(cast) = value else { return };
    let (Ok(own), DataType::Int64) = (cast.expr.get_type(schema), cast.field.data_type()) else { return };
    let narrowed = others.iter().map(|other| match (other.as_literal()?, &own) {
        (ScalarValue::Int64(Some(number)), DataType::Int8) => i8::try_from(*number).ok().map(lit),
        (ScalarValue::Int64(Some(number)), DataType::Int16) => i16::try_from(*number).ok().map(lit),
        (ScalarValue::Int64(Some(number)), DataType::Int32) => i32::try_from(*number).ok().map(lit),
        _ => None,
    });
    if let Some(narrowed) = narrowed.collect::<Option<Vec<_>>>().filter(|it| !it.is_empty()) {
        others.into_iter().zip(narrowed).for_each(|(other, narrowed)| *other = narrowed);
        *value = std::mem::take(&mut cast.expr);
    }
}
