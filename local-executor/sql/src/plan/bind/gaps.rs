//! Binds `time_bucket_gapfill`, which adds a row for each bucket that has none, and `locf` and `interpolate`.
//!
//!     SELECT time_bucket_gapfill(w, ts), k, locf(SUM(v))      (buckets × the keys k that occur)
//!     FROM t WHERE ts >= a AND ts < b GROUP BY 1, 2      =>   FULL JOIN the aggregate by time_bucket(w, ts), k
//!
//! The aggregate stays an ordinary one, so a projection can answer it.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::NullEquality;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::expr::NullTreatment;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Expr, ExprSchemable, Join, JoinConstraint, JoinType, LogicalPlan, LogicalPlanBuilder, Operator, ident, lit,
};
use hopgate_exec::function::{ScalarDefinition, ScalarFunctionImpl};
use hopgate_types::{Convert, Result, SqlError, SqlState, call_of, marked};

use super::aggregates::CallClauses;
use super::grouping::Grouping;
use super::over::Over;
use super::select::{replace, unnest};
use super::{Binder, columns_of};
use crate::functions::gaps::{GAPFILL, INTERPOLATE, LOCF};
use crate::functions::library;
use crate::plan::apply::project;
use crate::plan::typing::Typed;

/// What a query asks of the buckets.
pub(super) struct GapFilling {
    /// The keys of GROUP BY, with the bucket first. Aggregating makes them columns.
    pub(super) keys: Vec<Expr>,
    /// A value that stands for each bucket in turn, and the condition on such a value, which is `a`, that ends them.
    buckets: Typed,
    finish: (Typed, &'static str),
}

fn arguments<'a>(expr: &'a Expr, marker: &ScalarDefinition) -> Option<&'a [Expr]> {
    let Expr::ScalarFunction(call) = expr else { return None };
    let own = call.func.inner().downcast_ref::<ScalarFunctionImpl>()?;
    (own.definition.name == marker.name).then_some(&call.args)
}

/// The comparisons of `time` with a value that reads no column, among the conditions right below an aggregate.
fn bounds(input: &LogicalPlan, time: &Expr) -> Result<Vec<(Operator, Expr)>> {
    let is_time = |side: &Expr| side == time || call_of::<Convert>(side).is_some_and(|(_, inner)| inner == time);
    let mut found = Vec::new();
    input.apply(|node| {
        let LogicalPlan::Filter(filter) = node else {
            return Ok(if node.inputs().len() == 1 { TreeNodeRecursion::Continue } else { TreeNodeRecursion::Stop });
        };
        for condition in split_conjunction(&filter.predicate) {
            match condition {
                Expr::BinaryExpr(it) if is_time(&it.left) => found.push((it.op, *it.right.clone())),
                Expr::BinaryExpr(it) if is_time(&it.right) => {
                    found.extend(it.op.swap().map(|op| (op, *it.left.clone())))
                }
                Expr::Between(it) if !it.negated && is_time(&it.expr) => {
                    found.extend([(Operator::GtEq, *it.low.clone()), (Operator::LtEq, *it.high.clone())])
                }
                _ => {}
            }
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    found.retain(|(_, value)| !value.any_column_refs());
    Ok(found)
}

impl Binder<'_> {
    /// Finds the key that asks for gaps to be filled, and makes it a plain bucket there and in `values`.
    pub(super) fn gap_filling(
        &self,
        input: &LogicalPlan,
        grouping: &mut Grouping,
        values: &mut [&mut Expr],
    ) -> Result<Option<GapFilling>> {
        let mut marked =
            grouping.keys.iter().enumerate().filter_map(|(place, it)| Some((place, arguments(&it.expr, &GAPFILL)?)));
        let Some((place, [bucket, width, time, start, finish])) = marked.next() else { return Ok(None) };
        if marked.next().is_some() || grouping.sets.len() > 1 || self.is_stream() {
            return Err(SqlError::unsupported("time_bucket_gapfill twice, with grouping sets or in a stream"));
        }
        let (schema, bounds) = (input.schema(), bounds(input, time)?);
        let typed = |expr: &Expr| Ok::<_, SqlError>(Typed::new(expr.clone(), expr.get_type(schema)?));
        let end = |given: &Expr, ops: [Operator; 2], tightest: &str| {
            let own = bounds.iter().filter(|(op, _)| ops.contains(op));
            let all = match given.as_literal() {
                Some(null) if null.is_null() => own.map(|(_, it)| typed(it)).collect::<Result<Vec<_>>>()?,
                _ => vec![typed(given)?],
            };
            if all.is_empty() || given.any_column_refs() {
                return Err(SqlState::InvalidParameterValue
                    .error("time_bucket_gapfill needs a start and a finish")
                    .with_hint("Give them as arguments, or compare its time with both in WHERE."));
            }
            self.typer.under(hopgate_types::Dialect::Postgres).function(tightest, &all)
        };
        let is_inclusive =
            finish.as_literal().is_some_and(|it| it.is_null()) && bounds.iter().all(|(op, _)| *op != Operator::Lt);
        let (start, finish) = (
            end(start, [Operator::Gt, Operator::GtEq], "greatest")?,
            end(finish, [Operator::Lt, Operator::LtEq], "least")?,
        );
        let bucket_of = |value: Typed| {
            let (mut own, value) = (
                typed(bucket)?,
                self.typer.under(hopgate_types::Dialect::Flink).cast(value, &time.get_type(schema)?)?.expr,
            );
            replace(&mut own.expr, |part| Ok((part == time).then(|| value.clone()))).map(|()| own)
        };
        // The middle of each step lies in its bucket, also where the clocks of the buckets' zone have changed.
        let middles = self
            .typer
            .sql("generate_series(a + c / 2, b + c, c)", &[bucket_of(start)?, finish.clone(), typed(width)?])?;
        let (buckets, bucket, call) = (bucket_of(middles)?, bucket.clone(), grouping.keys[place].expr.clone());
        for value in values.iter_mut().map(|it| &mut **it).chain([&mut grouping.keys[place].expr]) {
            replace(value, |part| Ok((*part == call).then(|| bucket.clone())))?;
        }
        let mut keys: Vec<_> = grouping.keys.iter().map(|key| key.expr.clone()).collect();
        keys[..=place].rotate_right(1);
        Ok(Some(GapFilling { keys, buckets, finish: (finish, if is_inclusive { "a <= b" } else { "a < b" }) }))
    }

    /// Adds the missing rows to those of the aggregate, and restates `values` over the result.
    pub(super) fn fill_gaps(
        &self,
        groups: LogicalPlan,
        filling: GapFilling,
        values: &mut [&mut Expr],
    ) -> Result<LogicalPlan> {
        let GapFilling { keys, mut buckets, finish: (finish, is_before) } = filling;
        let (real, names): (_, Vec<_>) =
            (marked("is_real"), keys.iter().map(|_| (marked("key"), marked("key"))).collect());
        let one_row = LogicalPlanBuilder::empty(true).build()?;
        let series = unnest(one_row, &mut [&mut buckets.expr])?;
        let series =
            LogicalPlanBuilder::new(series).filter(self.typer.sql(is_before, &[buckets.clone(), finish])?.expr)?;
        let mut grid = series.project([buckets.expr.alias(&names[0].0)])?.distinct()?;
        if keys.len() > 1 {
            let others = keys.iter().zip(&names).skip(1).map(|(key, (name, _))| key.clone().alias(name));
            grid = grid.cross_join(self.distinct(project(groups.clone(), others.collect::<Vec<_>>())?)?)?;
        }
        let own = columns_of(&groups).into_iter().map(|it| it.expr);
        let groups = project(groups, own.chain([lit(true).alias(&real)]).collect::<Vec<_>>())?;
        let on = names.iter().zip(&keys).map(|((name, _), key)| (ident(name), key.clone())).collect();
        let (left, right) = (Arc::new(grid.build()?), Arc::new(groups.clone()));
        let joined = Join::try_new(
            left,
            right,
            on,
            None,
            JoinType::Full,
            JoinConstraint::On,
            NullEquality::NullEqualsNull,
            false,
        )?;
        let merged = keys.iter().zip(&names).map(|(key, (of_grid, name))| {
            Ok(datafusion::logical_expr::when(ident(&real), key.clone()).otherwise(ident(of_grid))?.alias(name))
        });
        let all = columns_of(&groups).into_iter().map(|it| Ok(it.expr)).chain(merged).collect::<Result<Vec<_>>>()?;
        let rows = project(LogicalPlan::Join(joined), all)?;
        let filled: Vec<_> = names.iter().map(|(_, name)| ident(name)).collect();
        for value in values {
            replace(value, |part| Ok(keys.iter().position(|key| key == part).map(|place| filled[place].clone())))?;
            replace(value, |part| self.carried(part, &rows, &filled, &ident(&real)))?;
        }
        Ok(rows)
    }

    /// What stands for a call of `locf` or `interpolate`. `keys` has the bucket first.
    fn carried(&self, call: &Expr, rows: &LogicalPlan, keys: &[Expr], is_real: &Expr) -> Result<Option<Expr>> {
        let (locf, line) = (arguments(call, &LOCF), arguments(call, &INTERPOLATE));
        let Some([value, more @ ..]) = locf.or(line) else { return Ok(None) };
        let typed = |expr: &Expr| Ok::<_, SqlError>(Typed::new(expr.clone(), expr.get_type(rows.schema())?));
        let skips_nulls = more.first().cloned().unwrap_or(lit(false));
        let counts = self.typer.sql(
            "a IS TRUE AND NOT (b AND c IS NULL)",
            &[Typed::truth(is_real.clone()), Typed::truth(skips_nulls), typed(value)?],
        )?;
        // The value and the time of the nearest row that counts, on one side.
        let nearest = |ascends: bool| {
            let pair = self.typer.sql(
                "CASE WHEN a THEN named_struct('v', b, 't', c) END",
                &[counts.clone(), typed(value)?, typed(&keys[0])?],
            )?;
            let (over, clauses) = (
                Over::new(keys[1..].to_vec(), vec![keys[0].clone().sort(ascends, false)]),
                CallClauses { nulls: Some(NullTreatment::IgnoreNulls), ..CallClauses::NONE },
            );
            Ok::<_, SqlError>(Typed::new(
                over.call(library::window("last_value")?.into(), vec![pair.expr], &clauses),
                pair.data_type,
            ))
        };
        let filled = if locf.is_some() {
            self.typer.field(nearest(true)?, "v")?
        } else {
            let share = "extract(epoch FROM c - a.t)::float8 / NULLIF(extract(epoch FROM b.t - a.t)::float8, 0)";
            let line = format!("a.v + (b.v - a.v) * COALESCE({share}, 0)");
            self.typer.cast(
                self.typer.sql(&line, &[nearest(true)?, nearest(false)?, typed(&keys[0])?])?,
                &DataType::Float64,
            )?
        };
        Ok(Some(filled.expr))
    }
}
