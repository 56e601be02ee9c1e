//! Binds UNION, INTERSECT and EXCEPT.

use std::sync::Arc;

use datafusion::common::NullEquality;
use datafusion::logical_expr::{Expr, Join, JoinConstraint, JoinType, LogicalPlan, LogicalPlanBuilder, Union, ident};
use datafusion::sql::sqlparser::ast::{SetExpr, SetOperator, SetQuantifier};
use hopgate_types::{Result, SqlError, marked};

use super::over::Over;
use super::queries::QueryDestination;
use super::{Binder, columns_of, syntax_error};
use crate::plan::apply::project;
use crate::plan::typing::Typed;

/// The columns of a query. One that is a literal stands as that literal, so that it may still take any type.
fn values_of(rows: &LogicalPlan) -> Vec<Typed> {
    let mut columns = columns_of(rows);
    if let LogicalPlan::Projection(projection) = rows {
        for (column, value) in columns.iter_mut().zip(&projection.expr) {
            if let Expr::Alias(alias) = value
                && alias.expr.as_literal().is_some()
            {
                column.expr = alias.expr.as_ref().clone();
            }
        }
    }
    columns
}

impl Binder<'_> {
    /// Binds a chain of set operations. The tree is as deep as the chain is long, so its left side is walked in a loop.
    pub(super) fn set_operation(&mut self, mut first: &SetExpr) -> Result<LogicalPlan> {
        let mut steps = Vec::new();
        while let SetExpr::SetOperation { left, op, set_quantifier, right } = first {
            let keeps_all = match set_quantifier {
                SetQuantifier::All => true,
                SetQuantifier::Distinct | SetQuantifier::None => false,
                other => return Err(SqlError::unsupported(format!("{op} {other}"))),
            };
            steps.push((*op, keeps_all, right));
            first = left;
        }
        // The queries that UNION ALL has joined so far.
        let mut parts = vec![self.body(first, QueryDestination::default())?];
        for (op, keeps_all, right) in steps.into_iter().rev() {
            let right = self.body(right, QueryDestination::default())?;
            if right.schema().fields().len() != parts[0].schema().fields().len() {
                return Err(syntax_error(format!("each query of {op} must have the same number of columns")));
            }
            parts = match (op, keeps_all) {
                (SetOperator::Union, true) => [parts, vec![right]].into_iter().flatten().collect(),
                (SetOperator::Union, false) => {
                    vec![self.distinct(self.union([parts, vec![right]].into_iter().flatten().collect())?)?]
                }
                _ => vec![self.matched(self.union(parts)?, op == SetOperator::Intersect, keeps_all, right)?],
            };
        }
        self.union(parts)
    }

    /// Gives the queries the same types, and the names of the first.
    fn aligned(&self, parts: Vec<LogicalPlan>) -> Result<Vec<LogicalPlan>> {
        let (values, names): (Vec<_>, _) = (parts.iter().map(values_of).collect(), parts[0].schema().columns());
        let column = |place: usize| values.iter().map(|row| row[place].clone()).collect::<Vec<_>>();
        let types = (0..names.len()).map(|place| self.typer.merged_type(&column(place))).collect::<Result<Vec<_>>>()?;
        let align = |(part, values): (LogicalPlan, &Vec<Typed>)| {
            let each = values.iter().zip(&types).zip(&names);
            let cast = each.map(|((value, to), name)| Ok(self.typer.cast(value.clone(), to)?.expr.alias(&name.name)));
            project(part, cast.collect::<Result<Vec<_>>>()?)
        };
        parts.into_iter().zip(&values).map(align).collect()
    }

    fn union(&self, mut parts: Vec<LogicalPlan>) -> Result<LogicalPlan> {
        if parts.len() == 1 {
            return Ok(parts.remove(0));
        }
        Ok(LogicalPlan::Union(Union::try_new_with_loose_types(
            self.aligned(parts)?.into_iter().map(Arc::new).collect(),
        )?))
    }

    /// Plans INTERSECT if `has`, and otherwise EXCEPT. With ALL, the nth copy of a row is matched with the nth.
    fn matched(&self, left: LogicalPlan, has: bool, keeps_all: bool, right: LogicalPlan) -> Result<LogicalPlan> {
        let mut sides = self.aligned(vec![left, right])?;
        if !keeps_all {
            sides[0] = self.distinct(sides[0].clone())?;
        }
        let (width, mut keyed) = (sides[0].schema().fields().len(), Vec::new());
        for side in sides {
            let mut side = LogicalPlanBuilder::new(side).alias(marked("side"))?;
            let keys = columns_of(side.plan()).into_iter().map(|column| Ok(self.key(column)?.expr));
            let mut keys = keys.collect::<Result<Vec<_>>>()?;
            if keeps_all {
                let number = marked("row_number");
                side = side.window([Over::new(keys.clone(), Vec::new()).row_number()?.alias(&number)])?;
                keys.push(ident(number));
            }
            keyed.push((Arc::new(side.build()?), keys));
        }
        let ((right, right_keys), (left, left_keys)) = (keyed.remove(1), keyed.remove(0));
        let (on, kind) = (
            left_keys.into_iter().zip(right_keys).collect(),
            if has { JoinType::LeftSemi } else { JoinType::LeftAnti },
        );
        let rows = LogicalPlan::Join(Join::try_new(
            left,
            right,
            on,
            None,
            kind,
            JoinConstraint::On,
            NullEquality::NullEqualsNull,
            false,
        )?);
        let shown = rows
            .schema()
            .columns()
            .into_iter()
            .take(width)
            .map(|column| Expr::Column(column.clone()).alias(column.name));
        project(rows, shown.collect::<Vec<_>>())
    }
}
