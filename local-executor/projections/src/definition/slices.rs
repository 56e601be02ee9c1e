//! The layout of slices: their row filter, time buckets, keys and partial aggregates, and the plans that compute and
//! merge them.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, TableReference};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, lit};
use hopgate_aggregates::{PartialAggregate, Removal, decompose_aggregate};
use hopgate_exec::{Window, floor_to, select_times};
use hopgate_sql::{Steadiness, clock_under, steadiness, time_under};
use hopgate_types::time::{Grid, MILLISECOND, TimeRanges, Zone, tick};
use hopgate_types::{Convert, Result};

use super::dimension::{columns_read, dimension_of};
use super::flatten::ShapeDepth;
use super::nulls::assume_matched;
use super::shape::{QueryShape, is_of_input, reads_only_the_row};
use crate::Reason;
use crate::rewrite::{Refusal, decline, shown};

/// The name of the column that holds each slice's start.
pub(crate) const START: &str = "slice_start";
/// The qualifier of the slices' columns in a plan.
pub(crate) const SLICES: &str = "slices";

pub(crate) fn column(name: impl Into<String>) -> Expr {
    Expr::Column(Column::new(Some(TableReference::bare(SLICES)), name))
}

/// The time expression that rows are sliced by, and the slices' boundaries.
#[derive(Debug, Clone)]
pub(crate) struct TimeSlicing {
    pub(crate) time: Expr,
    pub(crate) unit: TimeUnit,
    pub(crate) is_instant: bool,
    /// The boundaries. For a TIMESTAMP_LTZ they are instants, so that no clock change falls inside a slice.
    pub(crate) grid: Grid,
}

impl TimeSlicing {
    /// The start of a row's slice, as a plain TIMESTAMP(3).
    pub(crate) fn start(&self, schema: &DFSchema) -> Result<Expr> {
        let start = floor_to(self.time.clone(), self.unit, self.grid);
        Convert::expr(start, &self.time.get_type(schema)?, &Window::BOUND_TYPE, &Zone::default())
    }

    /// Replaces the time by the slice's start, in an expression that is constant within a slice.
    pub(crate) fn at_start(&self, expr: Expr, schema: &DFSchema) -> Result<Expr> {
        let start = Convert::expr(column(START), &Window::BOUND_TYPE, &self.time.get_type(schema)?, &Zone::default())?;
        let replaced = expr.transform_down(|part| {
            if part == self.time {
                Ok(Transformed::new(start.clone(), true, TreeNodeRecursion::Jump))
            } else {
                Ok(Transformed::no(part))
            }
        })?;
        Ok(replaced.data)
    }

    /// The time ranges of the slices that hold the rows whose `time_column` is in `needed`. `time_column` is an
    /// expression over the slicing time, such as its wall time in a zone.
    pub(crate) fn under(&self, needed: TimeRanges, time_column: &Expr, schema: &DFSchema) -> Result<TimeRanges> {
        let needed = needed.coarsened(16).condition(time_column, &time_column.get_type(schema)?);
        Ok(select_times([&needed], &self.time, self.unit).times.grown_to(self.grid))
    }

    /// Whether `expr` compares the time with a bound that is an edge of the slices.
    pub(crate) fn splits_between_slices(&self, expr: &Expr) -> bool {
        let compares = matches!(expr, Expr::BinaryExpr(it) if !it.op.is_logic_operator())
            || matches!(expr, Expr::IsNull(_) | Expr::IsNotNull(_));
        compares && {
            let selection = select_times([expr], &self.time, self.unit);
            selection.exact && selection.times.grown_to(self.grid) == selection.times
        }
    }
}

/// What slices hold: the rows that pass `filter`, grouped by time bucket and `keys`, as `partials`.
#[derive(Debug, Clone)]
pub(crate) struct SliceLayout {
    pub(crate) filter: Vec<Expr>,
    /// How time is cut into slices. With `None`, all rows are in a single slice.
    pub(crate) cut: Option<TimeSlicing>,
    pub(crate) keys: Vec<Expr>,
    pub(crate) partials: Vec<PartialAggregate>,
}

/// A subset of the slices' columns: the start, and keys and partial aggregates by index.
#[derive(Debug, Clone, Default)]
pub(crate) struct SliceColumns {
    pub(crate) start: bool,
    pub(crate) keys: std::collections::BTreeSet<usize>,
    pub(crate) partials: std::collections::BTreeSet<usize>,
}

impl SliceLayout {
    /// The coarsest slices from which `shape` can be answered.
    pub(crate) fn for_shape(shape: &QueryShape, reach: ShapeDepth) -> Result<Self, Refusal> {
        let schema = shape.input.schema();
        let time = match &shape.window {
            Some((_, time)) if reach == ShapeDepth::Window => Some(time),
            Some((_, time)) => Some(clock_under(time)),
            None => shape.keys().into_iter().find_map(time_under),
        };
        let mut needs = match (&shape.window, time) {
            (Some((spec, time_column)), Some(time)) => Steadiness::through(time_column, spec.grid(), time),
            _ => Steadiness::Independent,
        };
        let mut keys: Vec<Expr> = Vec::new();
        for key in shape.keys().into_iter().chain(&shape.late_filter) {
            let parts = if reads_only_the_row(key) { vec![key.clone()] } else { input_columns(key) };
            for part in parts.into_iter().filter(|part| part.any_column_refs()) {
                let of_time = time
                    .filter(|time| part.column_refs().is_subset(&time.column_refs()))
                    .map(|time| steadiness(&part, time));
                match of_time {
                    Some(steady @ Steadiness::Within { grid, .. }) if Grid::new(MILLISECOND, 0).refines(grid) => {
                        needs = needs.and(steady)
                    }
                    _ if keys.contains(&part) => {}
                    _ => keys.push(part),
                }
            }
        }
        let cut = match (time, needs) {
            (Some(time), Steadiness::Within { grid, .. })
                if let DataType::Timestamp(unit, zone) = time.get_type(schema)? =>
            {
                // Each slice must start on a value that the time can have.
                let ticks = Grid::new(tick(unit).max(MILLISECOND), 0);
                Some(TimeSlicing {
                    time: time.clone(),
                    unit,
                    is_instant: zone.is_some(),
                    grid: if ticks.refines(grid) { grid } else { ticks },
                })
            }
            _ => None,
        };
        let mut partials = Vec::new();
        for aggregate in &shape.aggregates {
            let call = Expr::AggregateFunction(aggregate.clone());
            let parts = if reads_only_the_row(&call) { decompose_aggregate(aggregate, schema)? } else { None };
            let Some(parts) = parts else {
                return decline(
                    Reason::MissingAggregate,
                    format!("{} cannot be merged from partial results.", shown(&call)),
                );
            };
            for partial in parts.partials {
                if !partials.contains(&partial) {
                    partials.push(partial);
                }
            }
        }
        Ok(Self { filter: shape.row_filter.clone(), cut, keys, partials })
    }

    /// How time is cut, unless the time comes from a dimension.
    pub(crate) fn fact_time(&self) -> Option<&TimeSlicing> {
        self.cut.as_ref().filter(|cut| columns_read([&cut.time]).iter().all(|it| dimension_of(it).is_none()))
    }

    /// The expressions that are evaluated on each row.
    pub(crate) fn exprs(&self) -> impl Iterator<Item = &Expr> {
        let inputs = self.partials.iter().flat_map(PartialAggregate::inputs);
        self.filter.iter().chain(self.cut.as_ref().map(|cut| &cut.time)).chain(&self.keys).chain(inputs)
    }

    /// Adds the counts that tell, once rows have been subtracted, that a group is empty or that a sum is NULL again.
    pub(crate) fn add_counts(&mut self, schema: &DFSchema) -> Result<()> {
        let mut counts = vec![PartialAggregate::row_count()];
        for partial in &self.partials {
            counts.extend(
                (partial.removal(schema)? == Removal::Subtract).then(|| partial.value_count(schema)).transpose()?,
            );
        }
        for count in counts {
            self.partials.extend((!self.partials.contains(&count)).then_some(count));
        }
        Ok(())
    }

    /// The layout as it is for the rows in which each of `markers` is TRUE.
    pub(crate) fn where_matched(&self, markers: &[Expr]) -> Result<Self> {
        let mut layout = self.clone();
        let simplified = |expr: Expr| assume_matched(expr, markers);
        for expr in layout.filter.iter_mut().chain(&mut layout.keys).chain(layout.cut.as_mut().map(|cut| &mut cut.time))
        {
            *expr = simplified(std::mem::take(expr))?;
        }
        layout.partials = self.partials.iter().map(|it| it.with_inputs(simplified)).collect::<Result<_>>()?;
        Ok(layout)
    }

    pub(crate) fn all_columns(&self) -> SliceColumns {
        SliceColumns {
            start: self.cut.is_some(),
            keys: (0..self.keys.len()).collect(),
            partials: (0..self.partials.len()).collect(),
        }
    }

    pub(crate) fn key_name(index: usize) -> String {
        format!("key_{}", index + 1)
    }

    pub(crate) fn partial_name(&self, index: usize) -> String {
        format!("{}_{}", self.partials[index].label(), index + 1)
    }

    pub(crate) fn names(&self, columns: &SliceColumns) -> Vec<String> {
        let keys = columns.keys.iter().map(|index| Self::key_name(*index));
        let partials = columns.partials.iter().map(|index| self.partial_name(*index));
        columns.start.then(|| START.to_owned()).into_iter().chain(keys).chain(partials).collect()
    }

    /// Slices those rows of `input` that pass `filter` and whose time is among `times`.
    pub(crate) fn of_rows(
        &self,
        input: LogicalPlan,
        filter: &[Expr],
        times: &TimeRanges,
        columns: &SliceColumns,
    ) -> Result<LogicalPlan> {
        let schema = input.schema().clone();
        let mut filter = filter.to_vec();
        let mut groups = Vec::new();
        if let Some(cut) = &self.cut {
            filter.extend(
                (!times.is_all())
                    .then(|| cut.time.get_type(&schema).map(|it| times.condition(&cut.time, &it)))
                    .transpose()?,
            );
            groups.extend(columns.start.then(|| cut.start(&schema)).transpose()?);
        }
        groups.extend(columns.keys.iter().map(|index| self.keys[*index].clone()));
        let partials = columns.partials.iter().map(|index| self.partials[*index].of_rows());
        self.aggregate(filtered(input, filter)?, groups, partials.collect(), columns)
    }

    /// Merges the rows of stored slices that agree in the start and the keys among `columns`.
    pub(crate) fn folded(&self, stored: LogicalPlan, columns: &SliceColumns) -> Result<LogicalPlan> {
        self.merged_by(stored, column(START), columns)
    }

    /// Like [`Self::folded`], but groups by `start` instead of each slice's own start.
    pub(crate) fn merged_by(&self, stored: LogicalPlan, start: Expr, columns: &SliceColumns) -> Result<LogicalPlan> {
        let named = |name| if name == START { start.clone() } else { column(name) };
        let mut groups: Vec<_> = self.names(columns).into_iter().map(named).collect();
        let parts = groups.split_off(groups.len() - columns.partials.len());
        let merges = columns.partials.iter().zip(parts).map(|(index, parts)| self.partials[*index].merge(parts, None));
        self.aggregate(stored, groups, merges.collect(), columns)
    }

    fn aggregate(
        &self,
        input: LogicalPlan,
        groups: Vec<Expr>,
        partials: Vec<Expr>,
        columns: &SliceColumns,
    ) -> Result<LogicalPlan> {
        let names = self.names(columns);
        let mut named =
            groups.into_iter().chain(partials).zip(&names).map(|(expr, name)| expr.alias_qualified(Some(SLICES), name));
        let mut groups: Vec<_> = named.by_ref().take(names.len() - columns.partials.len()).collect();
        let is_global = groups.is_empty();
        if is_global {
            // Without a grouping key, an empty input would still give one slice.
            groups.push(lit(true).alias("present"));
        }
        let plan = LogicalPlanBuilder::new(input).aggregate(groups, named)?;
        Ok(if is_global { plan.project(names.into_iter().map(column))? } else { plan }.build()?)
    }
}

fn input_columns(expr: &Expr) -> Vec<Expr> {
    let mut columns: Vec<_> = expr.column_refs().into_iter().filter(|column| is_of_input(column)).cloned().collect();
    columns.sort();
    columns.into_iter().map(Expr::Column).collect()
}

pub(crate) fn filtered(input: LogicalPlan, conditions: impl IntoIterator<Item = Expr>) -> Result<LogicalPlan> {
    Ok(match conjunction(conditions) {
        Some(condition) => LogicalPlanBuilder::new(input).filter(condition)?.build()?,
        None => input,
    })
}
