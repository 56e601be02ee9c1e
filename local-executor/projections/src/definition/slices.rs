//! The layout of slices: their row filter, time buckets, keys and partial aggregates, and the plans that compute and
//! merge them.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, DFSchema, TableReference};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, lit};
use hopgate_aggregates::{PartialAggregate, PartialRole, Removal, decompose_aggregate};
use hopgate_sql::{Steadiness, clock_under, steadiness, time_under};
use hopgate_types::Result;
use hopgate_types::time::{Grid, MILLISECOND, TimeRanges, tick};

use super::dimension::{columns_read, dimension_of};
use super::flatten::ShapeDepth;
use super::nulls::assume_matched;
use super::shape::{QueryShape, is_of_input, reads_only_the_row};
use super::time_slicing::TimeSlicing;
use crate::Reason;
use crate::rewrite::{Refusal, decline, shown};

/// The name of the column that holds each slice's start.
pub(crate) const START: &str = "slice_start";
/// The qualifier of the slices' columns in a plan.
pub(crate) const SLICES: &str = "slices";

pub(crate) fn column(name: impl Into<String>) -> Expr {
    Expr::Column(Column::new(Some(TableReference::bare(SLICES)), name))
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
                    key: None,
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

    /// The names of those among `columns` that hold sets of distinct values.
    pub(crate) fn set_names(&self, columns: &SliceColumns) -> Vec<String> {
        let sets = columns.partials.iter().filter(|index| self.partials[**index].role() == PartialRole::Set);
        sets.map(|index| self.partial_name(*index)).collect()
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
            filter.extend(cut.on_rows(times, &schema)?);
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
