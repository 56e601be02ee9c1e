//! Rewrites a subquery to give its rows for every row of its domain, with that row's number as one more column.
//!
//! The number goes wherever the subquery treats its rows as a whole: into the keys of an aggregate, the partitions
//! of OVER and the conditions of joins. A LIMIT becomes a ROW_NUMBER for each number.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::DFSchema;
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::functions_aggregate::expr_fn::count;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::expr::Sort;
use datafusion::logical_expr::{
    Aggregate, Distinct, Expr, ExprFunctionExt, Extension, GroupingSet, Join, JoinType, Limit, LogicalPlan,
    LogicalPlanBuilder, Operator, Union, binary_expr, cast, ident, lit,
};
use hopgate_exec::Window;
use hopgate_types::{Result, SqlError, marked};

use super::call::{Parameter, parameters_of, with_arguments};
use super::domain::Domain;
use super::node::Apply;
use super::{columns, join, keep, project};

/// A plan that gives a subquery's rows for the whole domain, and the expression for each row's domain number.
pub(super) struct NumberedPlan {
    pub(super) plan: LogicalPlan,
    pub(super) number: Expr,
}

pub(super) struct Decorrelator<'a>(pub(super) &'a [Parameter]);

pub(crate) fn is_correlated(plan: &LogicalPlan) -> Result<bool> {
    Ok(!parameters_of(plan)?.is_empty())
}

/// The rows of a query beside the keys of its ORDER BY, even those that its select list lacks.
pub(crate) fn with_sort_keys(rows: LogicalPlan) -> Result<(LogicalPlan, Vec<Sort>)> {
    Ok(match &rows {
        LogicalPlan::Sort(sort) => (sort.input.as_ref().clone(), sort.expr.clone()),
        LogicalPlan::Projection(it)
            if matches!(*it.input, LogicalPlan::Sort(_)) && it.expr.iter().all(|it| it.try_as_col().is_some()) =>
        {
            with_sort_keys(it.input.as_ref().clone())?
        }
        LogicalPlan::Limit(limit) => match with_sort_keys(limit.input.as_ref().clone())? {
            (input, keys) if !keys.is_empty() => {
                let sorted = datafusion::logical_expr::Sort { expr: keys.clone(), input: Arc::new(input), fetch: None };
                (LogicalPlan::Limit(Limit { input: Arc::new(LogicalPlan::Sort(sorted)), ..limit.clone() }), keys)
            }
            _ => (rows, Vec::new()),
        },
        _ => (rows, Vec::new()),
    })
}

impl Decorrelator<'_> {
    /// A new scan of the domain and, if `has_values`, its columns for the parameters.
    fn domain(&self, has_values: bool) -> Result<(NumberedPlan, Vec<Expr>)> {
        let values = self
            .0
            .iter()
            .filter(|_| has_values)
            .map(|(field, it)| Field::new(marked(&it.name), field.data_type().clone(), true));
        let fields = [Field::new(marked("number"), DataType::UInt32, false)].into_iter().chain(values);
        let schema = DFSchema::from_unqualified_fields(fields.collect(), Default::default())?;
        let plan = LogicalPlan::Extension(Extension { node: Arc::new(Domain(Arc::new(schema))) });
        let mut values = columns(&plan);
        Ok((NumberedPlan { number: values.remove(0), plan }, values))
    }

    /// The numbered rows of `input`. If the node above reads parameters, their values come with them.
    fn input(&self, input: &LogicalPlan, needs_values: bool) -> Result<(NumberedPlan, Vec<Expr>)> {
        let (domain, values) = self.domain(needs_values)?;
        if !is_correlated(input)? {
            return Ok((
                NumberedPlan { plan: join(domain.plan, input.clone(), JoinType::Inner, None)?, ..domain },
                values,
            ));
        }
        let rows = self.numbered(input)?;
        if !needs_values {
            return Ok((rows, values));
        }
        let plan = join(domain.plan, rows.plan, JoinType::Inner, Some(domain.number.eq(rows.number.clone())))?;
        Ok((NumberedPlan { plan, number: rows.number }, values))
    }

    /// Decorrelates `plan`. The result has the columns of `plan`, and then the domain number.
    pub(super) fn numbered(&self, plan: &LogicalPlan) -> Result<NumberedPlan> {
        let NumberedPlan { plan: rows, number } =
            if is_correlated(plan)? { self.node(plan)? } else { self.input(plan, false)?.0 };
        let name = marked("number");
        Ok(NumberedPlan {
            plan: project(rows, columns(plan).into_iter().chain([number.alias(&name)]))?,
            number: ident(name),
        })
    }

    /// Like [`Self::numbered`], but with the columns in any order, and perhaps more of them.
    fn node(&self, plan: &LogicalPlan) -> Result<NumberedPlan> {
        let needs_values = plan.contains_outer_reference();
        let first = || self.input(plan.inputs()[0], needs_values);
        let bound = |exprs: &[Expr], values: &[Expr]| -> Result<Vec<Expr>> {
            exprs.iter().map(|expr| with_arguments(expr.clone(), self.0, values)).collect()
        };
        Ok(match plan {
            LogicalPlan::Filter(it) => {
                let (rows, values) = first()?;
                NumberedPlan {
                    plan: keep(rows.plan, Some(with_arguments(it.predicate.clone(), self.0, &values)?))?,
                    ..rows
                }
            }
            LogicalPlan::Projection(it) => {
                let (rows, values) = first()?;
                let named = bound(&it.expr, &values)?.into_iter().zip(it.schema.columns());
                let named = named.map(|(value, name)| match value.unalias() {
                    same if same.try_as_col() == Some(&name) => same,
                    value => value.alias_qualified(name.relation, name.name),
                });
                NumberedPlan { plan: project(rows.plan, named.chain([rows.number.clone()]))?, ..rows }
            }
            LogicalPlan::SubqueryAlias(it) => {
                let plan = LogicalPlanBuilder::new(self.numbered(&it.input)?.plan).alias(it.alias.clone())?.build()?;
                NumberedPlan { number: columns(&plan).pop().unwrap_or_default(), plan }
            }
            LogicalPlan::Sort(it) => self.numbered(&it.input)?,
            LogicalPlan::Distinct(Distinct::All(input)) => {
                let rows = self.numbered(input)?;
                NumberedPlan { plan: LogicalPlan::Distinct(Distinct::All(Arc::new(rows.plan))), ..rows }
            }
            LogicalPlan::Limit(it) => self.limit(it)?,
            LogicalPlan::Aggregate(it) => {
                let (rows, values) = first()?;
                self.aggregate(rows, bound(&it.group_expr, &values)?, bound(&it.aggr_expr, &values)?)?
            }
            LogicalPlan::Window(it) => {
                let (rows, values) = first()?;
                let mut calls = bound(&it.window_expr, &values)?;
                for call in &mut calls {
                    if let Expr::WindowFunction(call) = unaliased(call) {
                        call.params.partition_by.insert(0, rows.number.clone());
                    }
                }
                NumberedPlan { plan: LogicalPlanBuilder::new(rows.plan).window(calls)?.build()?, ..rows }
            }
            LogicalPlan::Join(it) => self.join(it, needs_values)?,
            LogicalPlan::Union(it) => {
                let name = marked("number");
                let part = |input: &Arc<LogicalPlan>| {
                    let rows = self.numbered(input)?;
                    project(rows.plan, columns(input).into_iter().chain([rows.number.alias(&name)])).map(Arc::new)
                };
                let parts = it.inputs.iter().map(part).collect::<Result<_>>()?;
                NumberedPlan { plan: LogicalPlan::Union(Union::try_new_with_loose_types(parts)?), number: ident(name) }
            }
            LogicalPlan::Unnest(it) => {
                let rows = self.numbered(&it.input)?;
                let unnested = LogicalPlanBuilder::new(rows.plan)
                    .unnest_columns_with_options(it.exec_columns.clone(), it.options.clone())?;
                NumberedPlan { plan: unnested.build()?, ..rows }
            }
            LogicalPlan::Extension(it) if Apply::of(plan).is_some() || Window::of(plan).is_some() => {
                let (rows, values) = first()?;
                let inputs = [rows.plan].into_iter().chain(plan.inputs().into_iter().skip(1).cloned()).collect();
                let node = it.node.with_exprs_and_inputs(bound(&it.node.expressions(), &values)?, inputs)?;
                NumberedPlan { plan: LogicalPlan::Extension(Extension { node }), ..rows }
            }
            _ => return Err(SqlError::unsupported("SESSION over rows that depend on an outer query")),
        })
    }

    fn limit(&self, limit: &Limit) -> Result<NumberedPlan> {
        let (input, keys) = with_sort_keys(limit.input.as_ref().clone())?;
        let (rows, place) = (self.numbered(&input)?, marked("row_number"));
        let keys = if keys.is_empty() { vec![rows.number.clone().sort(true, true)] } else { keys };
        let numbering = row_number().partition_by(vec![rows.number.clone()]).order_by(keys).build()?.alias(&place);
        let skip = limit.skip.as_deref().map_or(lit(0_i64), |skip| coalesce(vec![skip.clone(), lit(0_i64)]));
        let past_skip = cast(ident(place), DataType::Int64) - skip;
        let is_fetched = limit.fetch.as_deref().map(|fetch| past_skip.clone().lt_eq(fetch.clone()).is_not_false());
        let condition = [past_skip.gt(lit(0_i64))].into_iter().chain(is_fetched).reduce(Expr::and);
        Ok(NumberedPlan {
            plan: keep(LogicalPlanBuilder::new(rows.plan).window([numbering])?.build()?, condition)?,
            ..rows
        })
    }

    /// Decorrelates an aggregate. With no keys it gives a row even for no input, so each domain number that has no rows
    /// gets a padding row that the calls ignore.
    fn aggregate(&self, rows: NumberedPlan, groups: Vec<Expr>, mut calls: Vec<Expr>) -> Result<NumberedPlan> {
        let sets = match &groups[..] {
            [Expr::GroupingSet(GroupingSet::GroupingSets(sets))] => sets.clone(),
            _ => vec![groups],
        };
        let by = |number: &Expr| {
            let mut sets: Vec<_> = sets.iter().map(|set| [std::slice::from_ref(number), set].concat()).collect();
            if sets.len() == 1 { sets.remove(0) } else { vec![Expr::GroupingSet(GroupingSet::GroupingSets(sets))] }
        };
        let aggregated = |input, number: &Expr, calls| {
            Aggregate::try_new(Arc::new(input), by(number), calls).map(LogicalPlan::Aggregate)
        };
        if !sets.iter().any(Vec::is_empty) {
            return Ok(NumberedPlan { plan: aggregated(rows.plan, &rows.number, calls)?, ..rows });
        }
        let ((domain, _), is_real, real_rows) =
            (self.domain(false)?, rows.number.clone().is_not_null(), marked("count"));
        for call in &mut calls {
            if let Expr::AggregateFunction(call) = unaliased(call) {
                let own = call.params.filter.take();
                call.params.filter = Some(Box::new(own.map_or(is_real.clone(), |own| is_real.clone().and(*own))));
            }
        }
        calls.push(count(rows.number.clone()).alias(&real_rows));
        let all = join(domain.plan, rows.plan, JoinType::Left, Some(domain.number.clone().eq(rows.number)))?;
        let keys = GroupingSet::GroupingSets(sets.clone()).distinct_expr().len();
        // The padding row also makes a group in the sets that have keys, which must be filtered out.
        let is_wanted = (keys > 0).then(|| {
            let (set, all_absent) =
                (cast(ident(Aggregate::INTERNAL_GROUPING_ID), DataType::Int64), lit((1_i64 << keys.min(62)) - 1));
            ident(real_rows)
                .gt(lit(0_i64))
                .or(binary_expr(set, Operator::BitwiseAnd, all_absent.clone()).eq(all_absent))
        });
        Ok(NumberedPlan { plan: keep(aggregated(all, &domain.number, calls)?, is_wanted)?, number: domain.number })
    }

    /// Decorrelates a join. A side is numbered if it is correlated, or if the join keeps its unmatched rows.
    fn join(&self, plan: &Join, needs_values: bool) -> Result<NumberedPlan> {
        use JoinType::{Full, Inner, Right, RightAnti, RightSemi};
        let leads_right = matches!(plan.join_type, Right | RightSemi | RightAnti)
            || plan.join_type == Inner && !is_correlated(&plan.left)?;
        let (leading, other) = if leads_right { (&plan.right, &plan.left) } else { (&plan.left, &plan.right) };
        let (leading, values) = self.input(leading, needs_values)?;
        let numbered = (plan.join_type == Full || is_correlated(other)?).then(|| self.numbered(other)).transpose()?;
        let (other, other_number) = numbered.map_or((other.as_ref().clone(), None), |it| (it.plan, Some(it.number)));
        let mut on = plan.on.clone();
        on.extend(
            other_number
                .clone()
                .map(|it| if leads_right { (it, leading.number.clone()) } else { (leading.number.clone(), it) }),
        );
        let filter = plan.filter.clone().map(|it| with_arguments(it, self.0, &values)).transpose()?;
        let (left, right) = if leads_right { (other, leading.plan) } else { (leading.plan, other) };
        let joined = Join::try_new(
            left.into(),
            right.into(),
            on,
            filter,
            plan.join_type,
            plan.join_constraint,
            plan.null_equality,
            false,
        )?;
        let number = match other_number.filter(|_| plan.join_type == Full) {
            Some(other) => coalesce(vec![leading.number, other]),
            None => leading.number,
        };
        Ok(NumberedPlan { plan: LogicalPlan::Join(joined), number })
    }
}

fn unaliased(expr: &mut Expr) -> &mut Expr {
    match expr {
        Expr::Alias(alias) => unaliased(&mut alias.expr),
        other => other,
    }
}
