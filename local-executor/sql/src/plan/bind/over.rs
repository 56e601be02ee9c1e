//! Binds OVER: the window's keys and frame, the functions that exist only there, and the plan that computes them.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, IntervalUnit};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::expr::{Sort, WindowFunction, WindowFunctionParams};
use datafusion::logical_expr::{
    Expr, LogicalPlan, Operator, Window, WindowFrame, WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition,
    ident,
};
use datafusion::sql::sqlparser::ast;
use hopgate_exec::constant;
use hopgate_types::time::{Nanos, scalar_interval};
use hopgate_types::{Result, SqlError, SqlState, marked, type_name};

use super::aggregates::CallClauses;
use super::select::replace;
use super::{Binder, refuse_any, syntax_error};
use crate::folded;
use crate::functions::library;
use crate::plan::apply::lift;
use crate::plan::typing::{Typed, no_such_function};

#[derive(Clone)]
pub(super) struct Over {
    partition: Vec<Expr>,
    order: Vec<Sort>,
    frame: WindowFrame,
    /// If the frame's start is after its end, the condition for the rows whose frame is still not empty. DataFusion
    /// refuses such a frame, so `frame` holds a substitute.
    pub(super) is_filled: Option<Expr>,
}

impl Over {
    pub(super) fn new(partition: Vec<Expr>, order: Vec<Sort>) -> Self {
        Self { frame: WindowFrame::new((!order.is_empty()).then_some(false)), partition, order, is_filled: None }
    }

    pub(super) fn call(&self, fun: WindowFunctionDefinition, args: Vec<Expr>, clauses: &CallClauses) -> Expr {
        let params = WindowFunctionParams {
            args,
            partition_by: self.partition.clone(),
            order_by: self.order.clone(),
            window_frame: self.frame.clone(),
            filter: clauses.filter.clone().map(Box::new),
            null_treatment: clauses.nulls,
            distinct: clauses.is_distinct,
        };
        Expr::from(WindowFunction { fun, params })
    }

    pub(super) fn row_number(&self) -> Result<Expr> {
        Ok(self.call(library::window("row_number")?.into(), Vec::new(), &CallClauses::NONE))
    }
}

impl Binder<'_> {
    /// A value as it is sorted or partitioned by. The streaming operators make their own keys of floats.
    pub(super) fn key(&self, value: Typed) -> Result<Typed> {
        match value.data_type {
            _ if self.is_stream() => self.typer.equality_key(value),
            // DataFusion cannot find the peers of a TIME.
            DataType::Time64(_) => {
                Ok(Typed::new(datafusion::logical_expr::cast(value.expr, DataType::Int64), DataType::Int64))
            }
            _ => self.typer.sort_key(value),
        }
    }

    /// Builds the sort keys of a value. Arrow sorts the NULLs within a nested value where it sorts a NULL value, but in
    /// Postgres they are always the greatest.
    pub(super) fn sorted(&self, value: Typed, options: &ast::OrderByOptions) -> Vec<Sort> {
        let asc = options.asc.unwrap_or(true);
        let nulls_first = options.nulls_first.unwrap_or(asc != self.typer.is_postgres());
        if self.typer.is_postgres() && value.data_type.is_nested() && nulls_first == asc {
            return vec![Sort::new(value.expr.clone().is_null(), !nulls_first, true), Sort::new(value.expr, asc, !asc)];
        }
        vec![Sort::new(value.expr, asc, nulls_first)]
    }

    /// Binds ORDER BY. `by_keys` must be false for a DISTINCT aggregate, which is sorted by its argument itself.
    pub(super) fn sort_keys(&mut self, keys: &[ast::OrderByExpr], by_keys: bool) -> Result<Vec<Sort>> {
        let one = |key: &ast::OrderByExpr| {
            let value = self.expression(&key.expr)?;
            let sorts = self.sorted(if by_keys { self.key(value)? } else { value }, &key.options);
            refuse_any([(!by_keys && sorts.len() > 1, "this place for NULLs among DISTINCT arrays")])?;
            Ok(sorts)
        };
        let (mut all, mut seen) = (keys.iter().map(one).collect::<Result<Vec<_>>>()?.concat(), HashSet::new());
        // An aggregate fails on a key that it is given twice.
        all.retain(|key| seen.insert(key.expr.clone()));
        Ok(all)
    }

    /// Completes a window with the clauses of the named window that it refers to.
    pub(super) fn completed(
        &self,
        spec: &ast::WindowSpec,
        known: &[(String, ast::WindowSpec)],
    ) -> Result<ast::WindowSpec> {
        let Some(name) = spec.window_name.as_ref().map(folded) else { return Ok(spec.clone()) };
        let base = known.iter().find(|(own, _)| *own == name).map(|(_, base)| base.clone());
        let base = base.ok_or_else(|| SqlState::UndefinedObject.error(format!("window \"{name}\" does not exist")))?;
        let overrides = !spec.order_by.is_empty() && !base.order_by.is_empty()
            || spec.window_frame.is_some() && base.window_frame.is_some();
        if overrides || !spec.partition_by.is_empty() {
            return Err(syntax_error(format!("a window can add to \"{name}\", but cannot change it")));
        }
        Ok(ast::WindowSpec {
            order_by: [base.order_by, spec.order_by.clone()].concat(),
            window_frame: spec.window_frame.clone().or(base.window_frame),
            ..base
        })
    }

    pub(super) fn over(&mut self, window: &ast::WindowType) -> Result<Over> {
        let spec = match window {
            ast::WindowType::WindowSpec(spec) => spec.clone(),
            ast::WindowType::NamedWindow(name) => named(name),
        };
        let spec = self.completed(&spec, self.scopes.last().map_or(&[], |scope| &scope.windows))?;
        let partition = self.expressions(&spec.partition_by)?.into_iter().filter(|key| key.expr.as_literal().is_none());
        let partition = partition.map(|key| Ok(self.key(key)?.expr)).collect::<Result<_>>()?;
        let mut over = Over::new(partition, self.sort_keys(&spec.order_by, true)?);
        let Some(frame) = &spec.window_frame else { return Ok(over) };
        let bounds = [&frame.start_bound, frame.end_bound.as_ref().unwrap_or(&ast::WindowFrameBound::CurrentRow)];
        let [start, end] = bounds.map(|bound| match bound {
            ast::WindowFrameBound::Preceding(Some(offset)) | ast::WindowFrameBound::Following(Some(offset)) => {
                self.expression(offset).map(Some)
            }
            _ => Ok(None),
        });
        let mut offsets = [start?, end?];
        let units = WindowFrameUnits::from(frame.units);
        let offset_type = match (units, &spec.order_by[..]) {
            (WindowFrameUnits::Groups, []) => return Err(syntax_error("GROUPS needs ORDER BY")),
            (WindowFrameUnits::Range, _) if offsets == [None, None] => DataType::Null,
            (WindowFrameUnits::Range, [key]) => self.range_key(key, &mut offsets, &mut over.order[0])?,
            (WindowFrameUnits::Range, _) => return Err(syntax_error("RANGE with an offset needs one key in ORDER BY")),
            _ => DataType::Int64,
        };
        let [start, end] = [0, 1].map(|place| self.bound(bounds[place], offsets[place].take(), &offset_type, units));
        let (start, end, rank) = (start?, end?, |bound: &WindowFrameBound| match bound {
            WindowFrameBound::Preceding(offset) => u8::from(!offset.is_null()),
            WindowFrameBound::CurrentRow => 2,
            WindowFrameBound::Following(offset) => 3 + u8::from(offset.is_null()),
        });
        if rank(&start) > rank(&end) || rank(&start) == 4 || rank(&end) == 0 {
            return Err(syntax_error("a frame cannot end before it starts"));
        }
        let is_reversed = match (&start, &end) {
            (WindowFrameBound::Preceding(from), WindowFrameBound::Preceding(to)) => !from.is_null() && from < to,
            (WindowFrameBound::Following(from), WindowFrameBound::Following(to)) => !to.is_null() && from > to,
            _ => false,
        };
        if is_reversed {
            // A NULL key is at no distance from its peers, and neither is an infinite one.
            refuse_any([(offset_type.is_floating(), "a RANGE of floats whose offsets pass each other")])?;
            let is_null =
                over.order.first().filter(|_| units == WindowFrameUnits::Range).map(|key| key.expr.clone().is_null());
            over.is_filled = Some(is_null.unwrap_or(datafusion::logical_expr::lit(false)));
            if !over.order.is_empty() {
                over.frame = WindowFrame::new_bounds(
                    WindowFrameUnits::Range,
                    WindowFrameBound::CurrentRow,
                    WindowFrameBound::CurrentRow,
                );
            }
        } else if units != WindowFrameUnits::Range || !over.order.is_empty() {
            // With no order, all rows are peers.
            over.frame = WindowFrame::new_bounds(units, start, end);
        }
        Ok(over)
    }

    /// Casts the key of a RANGE frame so that its offsets can be added to it, and returns the offsets' type.
    fn range_key(
        &mut self,
        key: &ast::OrderByExpr,
        offsets: &mut [Option<Typed>; 2],
        sort: &mut Sort,
    ) -> Result<DataType> {
        let (value, interval) = (self.expression(&key.expr)?, DataType::Interval(IntervalUnit::MonthDayNano));
        let value = match value.data_type {
            DataType::Date32 => self
                .typer
                .cast(value, &DataType::Timestamp(datafusion::arrow::datatypes::TimeUnit::Microsecond, None))?,
            DataType::Timestamp(_, ref zone) if !self.is_stream() => {
                let micros = DataType::Timestamp(datafusion::arrow::datatypes::TimeUnit::Microsecond, zone.clone());
                self.typer.cast(value.clone(), &self.typer.merged_type(&[value, Typed::null(&micros)?])?)?
            }
            DataType::Time64(_) => self.typer.cast(value, &interval)?,
            _ => value,
        };
        if matches!(value.data_type, DataType::Timestamp(..)) {
            sort.expr = value.expr;
            return Ok(interval);
        }
        let mut value = value;
        if value.data_type == interval {
            value = self.typer.equality_key(value)?;
            for offset in offsets.iter_mut().flatten() {
                *offset = self.typer.equality_key(self.typer.cast(offset.clone(), &interval)?)?;
            }
        } else if !value.data_type.is_numeric() {
            return Err(SqlError::unsupported(format!("RANGE with an offset over a {}", type_name(&value.data_type))));
        }
        // The wide type keeps a key plus an offset from overflowing.
        let wide =
            Typed::null(&if value.data_type.is_floating() { DataType::Float64 } else { DataType::Decimal128(20, 0) })?;
        let all: Vec<_> = [value.clone(), wide].into_iter().chain(offsets.iter().flatten().cloned()).collect();
        let common = self.typer.compared_type(&all, Operator::Plus)?;
        sort.expr = self.key(self.typer.cast(value, &common)?)?.expr;
        Ok(common)
    }

    fn bound(
        &self,
        bound: &ast::WindowFrameBound,
        offset: Option<Typed>,
        to: &DataType,
        units: WindowFrameUnits,
    ) -> Result<WindowFrameBound> {
        let offset = match offset {
            None => ScalarValue::UInt64(None),
            Some(offset) => {
                let offset = constant(&self.typer.cast(offset, to)?.expr)?.filter(|it| !it.is_null());
                let offset = offset.ok_or_else(|| SqlError::unsupported("a frame's offset that is not a constant"))?;
                let length = scalar_interval(&offset)
                    .map(|(months, rest)| Nanos::from(months) * 30 * hopgate_types::time::DAY + rest);
                if length.map_or(offset < ScalarValue::new_zero(to)?, |length| length < 0) {
                    return Err(SqlState::InvalidParameterValue.error("a frame's offset cannot be negative"));
                }
                if units == WindowFrameUnits::Range { offset } else { offset.cast_to(&DataType::UInt64)? }
            }
        };
        Ok(match bound {
            ast::WindowFrameBound::CurrentRow => WindowFrameBound::CurrentRow,
            ast::WindowFrameBound::Preceding(_) => WindowFrameBound::Preceding(offset),
            ast::WindowFrameBound::Following(_) => WindowFrameBound::Following(offset),
        })
    }

    /// Binds a function that exists only with OVER. Returns `None` if the call is an aggregate.
    pub(super) fn over_function(&self, name: &str, args: &[Typed], clauses: &CallClauses) -> Result<Option<Typed>> {
        let is_also_aggregate = matches!(name, "first_value" | "last_value" | "nth_value");
        let (Ok(function), typer) = (library::window(name), &self.typer) else { return Ok(None) };
        let over = match &clauses.over {
            None if is_also_aggregate => return Ok(None),
            None => return Err(SqlState::WrongObjectType.error(format!("{name} needs OVER"))),
            Some(over) => over,
        };
        refuse_any([(clauses.is_distinct || clauses.filter.is_some(), &format!("DISTINCT or FILTER with {name}"))])?;
        let count = |value: &Typed| {
            let count = typer.cast(value.clone(), &DataType::Int64)?;
            let is_parameter = count.expr.exists(|part| Ok(matches!(part, Expr::Placeholder(_))))?;
            let known = constant(&count.expr)?.map(Typed::literal).or(is_parameter.then_some(count));
            known.ok_or_else(|| SqlError::unsupported(format!("a count that varies in {name}")))
        };
        let call = |args: Vec<Typed>, returns: &DataType| {
            Typed::new(
                over.call(function.clone().into(), args.into_iter().map(|arg| arg.expr).collect(), clauses),
                returns.clone(),
            )
        };
        let (value, is_null) = (args.first().map(|it| typer.settled(it.clone())).transpose()?, |it: &Typed| {
            it.expr.as_literal().is_some_and(ScalarValue::is_null)
        });
        let result = match (name, args, value) {
            ("row_number" | "rank" | "dense_rank", [], _) => call(Vec::new(), &DataType::UInt64),
            ("percent_rank" | "cume_dist", [], _) => call(Vec::new(), &DataType::Float64),
            ("ntile", [buckets], _) => typer.cast(call(vec![count(buckets)?], &DataType::UInt64), &DataType::Int32)?,
            ("first_value" | "last_value", [_], Some(value)) => call(vec![value.clone()], &value.data_type),
            ("lag" | "lead" | "nth_value", [_, offset, ..], Some(value)) if is_null(&count(offset)?) => {
                Typed::null(&value.data_type)?
            }
            ("nth_value", [_, place], Some(value)) => {
                if matches!(count(place)?.expr.as_literal(), Some(ScalarValue::Int64(Some(..=0)))) {
                    return Err(SqlState::InvalidParameterValue.error("the place in nth_value must be above zero"));
                }
                call(vec![value.clone(), count(place)?], &value.data_type)
            }
            ("lag" | "lead", [_] | [_, _], Some(value)) => {
                call([value.clone()].into_iter().chain(args.get(1).map(count).transpose()?).collect(), &value.data_type)
            }
            ("lag" | "lead", [given, offset, default], Some(value)) => {
                // A value that is never NULL tells whether there is such a row.
                let probe =
                    if clauses.nulls.is_some() { value.clone() } else { Typed::truth(given.expr.clone().is_null()) };
                let is_there = call(vec![probe.clone(), count(offset)?], &probe.data_type).expr.is_not_null();
                let found = call(vec![value.clone(), count(offset)?], &value.data_type);
                typer.case(vec![(Typed::truth(is_there), found)], Some(default.clone()))?
            }
            _ => return Err(no_such_function(name, args)),
        };
        // DataFusion would treat a NULL offset as the default offset.
        let offset = args.get(1).map(count).transpose()?.filter(|it| it.expr.as_literal().is_none());
        let is_given = offset.map(|it| it.expr.is_not_null());
        match over.is_filled.clone().filter(|_| is_also_aggregate).into_iter().chain(is_given).reduce(Expr::and) {
            Some(is_filled) => typer.case(vec![(Typed::truth(is_filled), result)], None).map(Some),
            None => Ok(Some(result)),
        }
    }

    /// Computes the OVER calls in `values`, and replaces each by its column.
    pub(super) fn compute_over(&self, plan: LogicalPlan, values: &mut [&mut Expr]) -> Result<LogicalPlan> {
        let mut calls: Vec<Expr> = Vec::new();
        for value in values.iter() {
            value.apply(|part| {
                let is_call = matches!(part, Expr::WindowFunction(_));
                calls.extend((is_call && !calls.contains(part)).then(|| part.clone()));
                Ok(if is_call { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
            })?;
        }
        let columns: Vec<_> =
            calls.iter().map(|call| (call.clone(), marked(&super::grouping::name_of(call)))).collect();
        for call in &calls {
            call.apply_children(|part| {
                super::select::check_no_over(part, "the arguments of OVER")
                    .map(|()| TreeNodeRecursion::Continue)
                    .map_err(Into::into)
            })?;
        }
        let mut plan = lift(plan, &mut calls.iter_mut().collect::<Vec<_>>(), self.lifting())?;
        if !self.is_stream() {
            plan = with_computed_keys(plan, &mut calls)?;
        }
        // The calls that share their keys are computed together.
        let keys = |call: &Expr| match call {
            Expr::WindowFunction(it) => Some((it.params.partition_by.clone(), it.params.order_by.clone())),
            _ => None,
        };
        let mut rest: Vec<_> = calls.into_iter().zip(&columns).collect();
        while let Some(first) = rest.first().map(|(call, _)| keys(call)) {
            let together =
                rest.extract_if(.., |(call, _)| keys(call) == first).map(|(call, (_, name))| call.alias(name));
            plan = LogicalPlan::Window(Window::try_new(together.collect(), Arc::new(plan))?);
        }
        for value in values {
            replace(value, |part| Ok(columns.iter().find(|(call, _)| call == part).map(|(_, name)| ident(name))))?;
        }
        Ok(plan)
    }
}

/// Computes the keys as columns. DataFusion does not always see that rows are sorted by an expression.
fn with_computed_keys(input: LogicalPlan, calls: &mut [Expr]) -> Result<LogicalPlan> {
    let mut computed: Vec<(Expr, String)> = Vec::new();
    for call in calls {
        let Expr::WindowFunction(call) = call else { continue };
        let WindowFunctionParams { partition_by, order_by, .. } = &mut call.params;
        for key in partition_by.iter_mut().chain(order_by.iter_mut().map(|it| &mut it.expr)) {
            if !matches!(key, Expr::Column(_) | Expr::Literal(..)) {
                let known = computed.iter().find(|(own, _)| own == key).map(|(_, name)| name.clone());
                let name = known.clone().unwrap_or_else(|| marked("key"));
                let value = std::mem::replace(key, ident(&name));
                computed.extend(known.is_none().then_some((value, name)));
            }
        }
    }
    if computed.is_empty() {
        return Ok(input);
    }
    let own = crate::plan::apply::columns(&input).into_iter();
    crate::plan::apply::project(input, own.chain(computed.into_iter().map(|(value, name)| value.alias(name))))
}

pub(super) fn named(name: &ast::Ident) -> ast::WindowSpec {
    ast::WindowSpec {
        window_name: Some(name.clone()),
        partition_by: Vec::new(),
        order_by: Vec::new(),
        window_frame: None,
    }
}
