//! Binds the call of an aggregate, with or without OVER.
//!
//! Some aggregates are built from others. A percentile is read from the values' counts, which merge, so that slices can
//! hold them. MAX_BY and an ordered FIRST_VALUE are read from the first of some encoded rows. Intervals are summed part
//! by part.

use crate::functions::{MODE, WEIGHTED, json};
use hopgate_types::{JSON, JSONB};
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment, Sort};
use datafusion::logical_expr::{AggregateUDF, Expr, Operator, ScalarUDF, lit};
use datafusion::sql::sqlparser::ast;
use hopgate_aggregates::{FirstRow, Percentile, RowOrder, Sum, ValueSet};
use hopgate_exec::constant;
use hopgate_types::numeric::is_exact;
use hopgate_types::{Result, SqlError, SqlState};

use super::functions::CallSyntax;
use super::over::Over;
use super::{Binder, refuse_any};
use crate::functions::{CORRECTED, FROM_PARTS, PART, batch_function, library};
use crate::plan::typing::{Typed, Typer, no_such_function};

/// What a call says besides its function and its arguments.
#[derive(Clone)]
pub(super) struct CallClauses {
    pub(super) is_distinct: bool,
    pub(super) filter: Option<Expr>,
    pub(super) order: Vec<Sort>,
    pub(super) nulls: Option<NullTreatment>,
    pub(super) over: Option<Over>,
}

impl CallClauses {
    pub(super) const NONE: Self = Self { is_distinct: false, filter: None, order: Vec::new(), nulls: None, over: None };

    /// Builds the call with these clauses, or returns `None` if the function does not accept the arguments.
    pub(super) fn call(&self, typer: &Typer, function: Arc<AggregateUDF>, args: &[Typed]) -> Result<Option<Typed>> {
        let Some(args) = typer.coerced_for(function.as_ref(), args)? else { return Ok(None) };
        let fields: Vec<_> = args.iter().map(|arg| Arc::new(Field::new("", arg.data_type.clone(), true))).collect();
        let Ok(returns) = function.return_field(&fields) else { return Ok(None) };
        let (args, filter) = (args.into_iter().map(|arg| arg.expr).collect(), self.filter.clone().map(Box::new));
        let call = match &self.over {
            Some(over) => over.call(function.into(), args, self),
            None => Expr::AggregateFunction(AggregateFunction::new_udf(
                function,
                args,
                self.is_distinct,
                filter,
                self.order.clone(),
                self.nulls,
            )),
        };
        typer.settled(Typed::new(call, returns.data_type().clone())).map(Some)
    }
}

impl Binder<'_> {
    pub(super) fn aggregate_or_over(&mut self, call: &CallSyntax<'_>) -> Result<Typed> {
        // Within an aggregate a name means a column, even if the select list has an alias of that name.
        let hides = |binder: &mut Self, first| {
            binder.scopes.last_mut().map(|it| std::mem::replace(&mut it.aliases_come_first, first))
        };
        let before = hides(self, false);
        let bound = self.with_clauses(call);
        hides(self, before.unwrap_or(false));
        bound
    }

    fn with_clauses(&mut self, call: &CallSyntax<'_>) -> Result<Typed> {
        let mut args = self.expressions(call.args.iter().copied())?;
        let filter =
            call.filter.map(|it| self.expression(it).and_then(|it| self.typer.condition(it, "FILTER"))).transpose()?;
        let mut clauses = CallClauses {
            is_distinct: call.is_distinct,
            filter,
            order: Vec::new(),
            nulls: call.nulls,
            over: call.over.map(|over| self.over(over)).transpose()?,
        };
        refuse_any([(clauses.over.is_some() && !call.order.is_empty(), "ORDER BY within an aggregate that has OVER")])?;
        if matches!(call.name, "first_value" | "last_value") && !self.typer.is_postgres() {
            clauses.nulls.get_or_insert(NullTreatment::IgnoreNulls);
        }
        if let Some(value) = self.over_function(call.name, &args, &clauses)? {
            return Ok(value);
        }
        if let Some(is_filled) = clauses.over.as_ref().and_then(|over| over.is_filled.clone()) {
            clauses.filter = Some(clauses.filter.take().into_iter().fold(is_filled, Expr::and));
        }
        let is_ranking = call.name.contains("percentile") || call.name == "quantile_cont";
        let mut order = Vec::new();
        match call.within_group {
            [] if matches!(call.name, "first_value" | "last_value") => order = self.typed_sort_keys(call.order)?,
            [] => clauses.order = self.sort_keys(call.order, !call.is_distinct)?,
            [key] if call.name == "mode" && args.is_empty() => {
                let (value, descends) = (self.expression(&key.expr)?, Typed::literal(key.options.asc == Some(false)));
                let counts =
                    clauses.call(&self.typer, Arc::new(ValueSet::Counts.into()), std::slice::from_ref(&value))?;
                return self.typer.call(&MODE, &[counts.ok_or_else(|| no_such_function("mode", &[value]))?, descends]);
            }
            [key] if is_ranking && !args.is_empty() => {
                args.insert(0, self.expression(&key.expr)?);
                if key.options.asc == Some(false) {
                    if let ("percentile_disc", [value, fraction]) = (call.name, &args[..]) {
                        let found = self.percentile(Percentile::DiscreteDescending, value, fraction, &clauses)?;
                        return found.ok_or_else(|| no_such_function(call.name, &args));
                    }
                    let place = args.len() - 1 - usize::from(call.name == "approx_percentile_cont" && args.len() > 2);
                    args[place] = self.typer.binary(Typed::literal(1), Operator::Minus, args[place].clone())?;
                }
            }
            keys if matches!(call.name, "listagg" | "string_agg" | "array_agg") => {
                clauses.order = self.sort_keys(keys, true)?
            }
            _ => return Err(SqlError::unsupported(format!("this form of {}", call.name))),
        }
        clauses.order.extend(order.iter().map(|(key, _): &(Sort, _)| key.clone()));
        let read =
            || args.iter().map(|arg| &arg.expr).chain(&clauses.filter).chain(clauses.order.iter().map(|it| &it.expr));
        if clauses.over.is_none() && read().any(Expr::contains_outer) && !read().any(Expr::any_column_refs) {
            let error = SqlError::unsupported("an aggregate of nothing but the outer query's columns, in a subquery,");
            return Err(error.with_hint("Compute it in the outer query."));
        }
        if call.has_star {
            args.push(Typed::new(lit(1_i64), DataType::Int64));
        } else if call.name == "count" && args.is_empty() {
            return Err(SqlState::WrongObjectType.error("count needs an argument").with_hint("Write count(*)."));
        }
        if let ([value], [_, ..]) = (&args[..], &order[..]) {
            let directed =
                |(key, data_type): (Sort, _)| (if call.name == "last_value" { key.reverse() } else { key }, data_type);
            let mut clauses = clauses.clone();
            if clauses.nulls == Some(NullTreatment::IgnoreNulls) {
                clauses.filter = Some(clauses.filter.into_iter().fold(value.expr.clone().is_not_null(), Expr::and));
            }
            if let Some(first) = self.first_row(value, order.into_iter().map(directed).collect(), false, clauses)? {
                return Ok(first);
            }
        }
        self.aggregate(call.name, &args, clauses)?.ok_or_else(|| no_such_function(call.name, &args))
    }

    fn typed_sort_keys(&mut self, keys: &[ast::OrderByExpr]) -> Result<Vec<(Sort, DataType)>> {
        let mut all = Vec::<(Sort, DataType)>::new();
        for given in keys {
            let value = self.expression(&given.expr)?;
            let key = self.key(value)?;
            for sort in self.sorted(key.clone(), &given.options) {
                let data_type = if sort.expr == key.expr { key.data_type.clone() } else { DataType::Boolean };
                all.extend(all.iter().all(|(known, _)| known.expr != sort.expr).then_some((sort, data_type)));
            }
        }
        Ok(all)
    }

    /// `value` in the first row by `keys`. With `needs_key` it is NULL if that row's first key is.
    fn first_row(
        &self,
        value: &Typed,
        keys: Vec<(Sort, DataType)>,
        needs_key: bool,
        clauses: CallClauses,
    ) -> Result<Option<Typed>> {
        let Typed { expr, data_type, .. } = self.typer.settled(value.clone())?;
        let Some(order) = RowOrder::new(keys, [(expr.clone(), data_type.clone())]) else { return Ok(None) };
        let clauses = CallClauses { is_distinct: false, order: Vec::new(), nulls: None, ..clauses };
        let row =
            clauses.call(&self.typer, Arc::new(FirstRow.into()), &[Typed::new(order.encoded(), DataType::Binary)])?;
        row.map(|row| Ok(Typed::new(order.decoded(row.expr, &expr, needs_key)?, data_type))).transpose()
    }

    pub(super) fn aggregate(&self, name: &str, args: &[Typed], mut clauses: CallClauses) -> Result<Option<Typed>> {
        let typer = &self.typer;
        if let Some(kind) = name.strip_suffix("_agg").filter(|it| it.starts_with("json")) {
            return self.json_aggregate(kind, args, clauses);
        }
        if let Some(value) = self.collecting(name, args, &clauses)? {
            return Ok(Some(value));
        }
        let is_ordered =
            matches!(name, "array_agg" | "string_agg" | "listagg" | "first_value" | "last_value" | "nth_value");
        if !is_ordered {
            clauses.order.clear();
        }
        let by_name = |name: &str, args: &[Typed]| clauses.call(typer, batch_function(name)?, args);
        let is_interval = |value: &Typed| matches!(value.data_type, DataType::Interval(_));
        let doubles = || {
            let are_numbers = args.iter().all(|arg| arg.data_type.is_numeric() || arg.is_untyped());
            are_numbers
                .then(|| args.iter().map(|arg| typer.cast(arg.clone(), &DataType::Float64)).collect::<Result<Vec<_>>>())
        };
        match (name, args) {
            ("count", [value]) if clauses.is_distinct => {
                by_name(name, &[typer.equality_key(typer.settled(value.clone())?)?])
            }
            ("count", [_]) => by_name(name, args),
            // Flink counts the rows in which none of several values is NULL.
            ("count", [_, _, ..]) => {
                let all = args
                    .iter()
                    .map(|arg| arg.expr.clone().is_not_null())
                    .chain(clauses.filter.clone())
                    .reduce(Expr::and);
                let keys = args.iter().map(|arg| typer.sort_key(arg.clone())).collect::<Result<Vec<_>>>()?;
                CallClauses { filter: all, ..clauses.clone() }.call(
                    typer,
                    library::aggregate(name)?,
                    &[typer.function("struct", &keys)?],
                )
            }
            ("sum" | "avg" | "mean", [value]) if is_interval(value) => {
                self.of_intervals(name != "sum", value, &clauses)
            }
            ("sum" | "avg" | "mean", [value]) => self.sum(name != "sum", value, &clauses),
            ("min" | "max", [value]) if is_interval(value) => {
                let pair = typer.function("struct", &[typer.equality_key(value.clone())?, value.clone()])?;
                let pair = typer.case(vec![(Typed::truth(value.expr.clone().is_not_null()), pair)], None)?;
                by_name(name, &[pair])?.map(|pair| typer.field(pair, "c1")).transpose()
            }
            ("min" | "max" | "array_agg", [value]) if value.data_type.is_null() => {
                by_name(name, &[typer.settled(value.clone())?])
            }
            ("median", [value]) => self.percentile(Percentile::Continuous, value, &Typed::literal(0.5), &clauses),
            ("percentile" | "percentile_cont" | "quantile_cont", [value, fraction]) => {
                self.percentile(Percentile::Continuous, value, fraction, &clauses)
            }
            ("percentile", [value, fraction, weight])
                if weight.data_type.is_integer() && value.data_type.is_numeric() =>
            {
                let pair = typer.function("struct", &[value.clone(), typer.cast(weight.clone(), &DataType::Int64)?])?;
                let counts = typer.sql("a IS NOT NULL AND b > 0", &[value.clone(), weight.clone()])?.expr;
                let filter = Some(clauses.filter.clone().into_iter().fold(counts, Expr::and));
                self.ranked(Percentile::Continuous, &pair, fraction, &CallClauses { filter, ..clauses.clone() }, true)
            }
            ("percentile_disc", [value, fraction]) => self.percentile(Percentile::Discrete, value, fraction, &clauses),
            ("median" | "percentile" | "percentile_cont" | "percentile_disc" | "quantile_cont", _) => {
                Err(SqlError::unsupported(format!("this form of {name}"))
                    .with_hint("Write PERCENTILE(x, 0.95), or percentile_cont(0.95) WITHIN GROUP (ORDER BY x)."))
            }
            ("listagg", [text]) => self.aggregate("string_agg", &[text.clone(), Typed::literal(",")], clauses),
            ("listagg" | "string_agg", [text, separator]) => {
                refuse_any([(
                    constant(&separator.expr)?.is_none() && !separator.is_untyped(),
                    "a separator that varies",
                )])?;
                let args =
                    [typer.cast(text.clone(), &DataType::Utf8)?, typer.cast(separator.clone(), &DataType::Utf8)?];
                // DataFusion returns the Arrow type that stands for JSON here.
                by_name("string_agg", &args)?.map(|it| typer.cast(it, &DataType::Utf8)).transpose()
            }
            // DataFusion ignores DISTINCT here.
            ("bit_xor", _) if clauses.is_distinct => Err(SqlError::unsupported("DISTINCT in bit_xor")),
            ("every", _) => by_name("bool_and", args),
            ("max_by" | "min_by", [value, key]) => {
                let key = self.key(key.clone())?;
                self.first_row(
                    value,
                    vec![(key.expr.sort(name == "min_by", false), key.data_type)],
                    true,
                    clauses.clone(),
                )
            }
            ("approx_count_distinct" | "approx_distinct", [value]) => {
                by_name("approx_distinct", &[typer.settled(value.clone())?])
            }
            // A third argument, the size of a t-digest, changes nothing.
            ("approx_median", [value]) | ("approx_percentile_cont", [value, _] | [value, _, _]) => {
                refuse_any([(clauses.is_distinct, "DISTINCT in a percentile")])?;
                let Some(mut given) = doubles().transpose()? else { return Ok(None) };
                if value.data_type == DataType::Float32 {
                    given[0] = value.clone();
                }
                given.truncate(2);
                by_name(name, &[&given, args.get(2..).unwrap_or_default()].concat())
            }
            ("corr" | "covar" | "covar_samp" | "covar_pop", [_, _]) => {
                refuse_any([(clauses.is_distinct, &format!("DISTINCT in {name}"))])?;
                let Some(doubles) = doubles().transpose()? else { return Ok(None) };
                by_name(if name == "covar" { "covar_samp" } else { name }, &doubles)
            }
            ("max_by" | "min_by" | "approx_count_distinct" | "approx_distinct" | "approx_median", _)
            | ("approx_percentile_cont" | "corr" | "covar" | "covar_samp" | "covar_pop", _) => Ok(None),
            ("grouping" | "grouping_id", [_, ..]) if clauses.over.is_none() => {
                let keys = args.iter().map(|arg| arg.expr.clone()).collect();
                let call = Typed::new(library::aggregate("grouping")?.call(keys), DataType::Int32);
                typer.cast(call, if typer.is_postgres() { &DataType::Int32 } else { &DataType::Int64 }).map(Some)
            }
            ("grouping" | "grouping_id" | "listagg", _) => Ok(None),
            // A horizontal line fits perfectly.
            ("regr_r2", [_, _]) => {
                let Some(doubles) = doubles().transpose()? else { return Ok(None) };
                let (Some(fit), Some(across), Some(up)) =
                    (by_name(name, &doubles)?, by_name("regr_sxx", &doubles)?, by_name("regr_syy", &doubles)?)
                else {
                    return Ok(None);
                };
                let is_level = Typed::truth(across.expr.not_eq(lit(0.0)).and(up.expr.eq(lit(0.0))));
                typer.case(vec![(is_level, Typed::literal(1.0))], Some(fit)).map(Some)
            }
            _ if ["var", "stddev", "regr_"].iter().any(|start| name.starts_with(start)) => {
                let Some(doubles) = doubles().transpose()? else { return Ok(None) };
                by_name(if name == "variance" { "var_samp" } else { name }, &doubles)
            }
            _ => by_name(name, args),
        }
    }

    /// `json_agg` and its kin, which collect texts. `kind` is the name without its `_agg`.
    fn json_aggregate(&self, kind: &str, args: &[Typed], mut clauses: CallClauses) -> Result<Option<Typed>> {
        let (typer, to) = (&self.typer, if kind.starts_with("jsonb") { JSONB } else { JSON });
        let (part, marks) = match (kind.ends_with("object"), args) {
            (true, [key, value]) => (json::pair(typer, key, value)?, ["{ ", ", ", " }"]),
            (false, [value]) if clauses.is_distinct => {
                // Equal values are found, and sorted, as values rather than by their JSON.
                clauses.order.extend(clauses.order.is_empty().then(|| value.expr.clone().sort(true, false)));
                let all = self.aggregate("array_agg", args, clauses)?;
                return all.map(|all| typer.cast(typer.cast(json::spelt(typer, &all)?, &JSONB)?, &to)).transpose();
            }
            (false, [value]) if value.data_type.is_nested() => (json::spelt(typer, value)?, ["[", ", \n ", "]"]),
            (false, [value]) => (json::spelt(typer, value)?, ["[", ", ", "]"]),
            _ => return Ok(None),
        };
        self.aggregate("array_agg", &[part], clauses)?.map(|parts| json::enclosed(typer, parts, marks, &to)).transpose()
    }

    fn sum(&self, is_mean: bool, value: &Typed, clauses: &CallClauses) -> Result<Option<Typed>> {
        let (typer, given) = (&self.typer, &value.data_type);
        let is_wide = matches!(given, DataType::Int64 | DataType::UInt64);
        let function = match (is_mean, typer.is_postgres()) {
            (true, true) if is_exact(given) => Sum::ExactAverage,
            (true, _) => Sum::Average,
            (false, true) if is_wide => Sum::ExactTotal,
            (false, _) => Sum::Total,
        };
        let sum = clauses.call(typer, Arc::new(function.into()), std::slice::from_ref(value))?;
        let is_real = typer.is_postgres() && !is_mean && *given == DataType::Float32;
        sum.map(|sum| if is_real { typer.cast(sum, given) } else { Ok(sum) }).transpose()
    }

    fn of_intervals(&self, is_mean: bool, value: &Typed, clauses: &CallClauses) -> Result<Option<Typed>> {
        refuse_any([(clauses.is_distinct, "DISTINCT in a sum or a mean of intervals")])?;
        let typer = &self.typer;
        let part = |place: i64| self.sum(false, &typer.call(&PART, &[value.clone(), Typed::literal(place)])?, clauses);
        let Some(parts) = (0..3).map(part).collect::<Result<Option<Vec<_>>>>()? else { return Ok(None) };
        let sum = typer.call(&FROM_PARTS, &parts)?;
        if !is_mean {
            return Ok(Some(sum));
        }
        let count = clauses.call(typer, library::aggregate("count")?, std::slice::from_ref(value))?;
        count.map(|count| typer.binary(sum, Operator::Divide, count)).transpose()
    }

    fn percentile(
        &self,
        kind: Percentile,
        value: &Typed,
        fraction: &Typed,
        clauses: &CallClauses,
    ) -> Result<Option<Typed>> {
        self.ranked(kind, value, fraction, clauses, false)
    }

    /// A percentile. With `has_weights` each value is a ROW of a number and how often it counts.
    fn ranked(
        &self,
        kind: Percentile,
        value: &Typed,
        fraction: &Typed,
        clauses: &CallClauses,
        has_weights: bool,
    ) -> Result<Option<Typed>> {
        refuse_any([(clauses.is_distinct, "DISTINCT in a percentile")])?;
        let typer = &self.typer;
        if let DataType::List(_) = fraction.data_type
            && let Some(datafusion::common::ScalarValue::List(list)) = constant(&fraction.expr)?
        {
            let each = (0..list.values().len()).map(|place| {
                let fraction = Typed::literal(datafusion::common::ScalarValue::try_from_array(list.values(), place)?);
                self.ranked(kind, value, &fraction, clauses, has_weights)
            });
            let Some(each) = each.collect::<Result<Option<Vec<_>>>>()? else { return Ok(None) };
            let all = typer.function("make_array", &each)?;
            return typer
                .sql("CASE WHEN a IS NOT NULL THEN b END", &[each.first().unwrap_or(&all).clone(), all.clone()])
                .map(Some);
        } else if !fraction.data_type.is_numeric() && !fraction.is_untyped() {
            return Err(SqlState::DatatypeMismatch.error("a percentile takes one fraction between 0 and 1"));
        } else if matches!(value.data_type, DataType::Interval(_)) {
            return self.percentile_of_intervals(kind, value, fraction, clauses);
        }
        let Some(counts) = clauses.call(typer, Arc::new(ValueSet::Counts.into()), std::slice::from_ref(value))? else {
            return Ok(None);
        };
        let counts = if has_weights { typer.call(&WEIGHTED, &[counts])? } else { counts };
        let fraction = typer.cast(fraction.clone(), &DataType::Float64)?;
        let function = ScalarUDF::from(kind);
        let returns = function.return_type(&[counts.data_type, DataType::Float64])?;
        Ok(Some(Typed::new(function.call(vec![counts.expr, fraction.expr]), returns)))
    }

    /// A percentile of intervals, which is the percentile of their lengths, as days and time.
    fn percentile_of_intervals(
        &self,
        kind: Percentile,
        value: &Typed,
        fraction: &Typed,
        clauses: &CallClauses,
    ) -> Result<Option<Typed>> {
        let typer = &self.typer;
        let Some(length) = self.percentile(kind, &typer.equality_key(value.clone())?, fraction, clauses)? else {
            return Ok(None);
        };
        let micros = typer.binary(typer.cast(length, &DataType::Float64)?, Operator::Divide, Typed::literal(1000.0))?;
        let one = datafusion::common::ScalarValue::new_interval_mdn(0, 0, 1000);
        let length = typer.binary(Typed::literal(one), Operator::Multiply, micros)?;
        typer.call(&CORRECTED, &[typer.function("justify_hours", &[length])?]).map(Some)
    }
}
