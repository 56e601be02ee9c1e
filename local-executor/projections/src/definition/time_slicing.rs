//! How time is cut into slices. The time is a timestamp, or an integer such as an epoch of which a key has buckets.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{Expr, ExprSchemable, cast, lit};
use hopgate_exec::pipeline::bind;
use hopgate_exec::{EpochSource, TimeSelection, Window, floor_to, select_times};
use hopgate_types::time::{Grid, Nanos, TimeRanges, Zone};
use hopgate_types::{Convert, Result};

use super::number_buckets::NumberBucket;
use super::slices::{START, SliceLayout, column};

/// The time expression that rows are sliced by, and the slices' boundaries.
#[derive(Debug, Clone)]
pub(crate) struct TimeSlicing {
    pub(crate) time: Expr,
    pub(crate) unit: TimeUnit,
    pub(crate) is_instant: bool,
    /// The boundaries. For a TIMESTAMP_LTZ they are instants, so that no clock change falls inside a slice.
    pub(crate) grid: Grid,
    /// Set if the time is an integer, which counts as nanoseconds: the key that has its bucket, and the expression
    /// that gives the bucket's start from that.
    pub(crate) key: Option<(usize, Expr)>,
}

/// The cells that slices divide time into.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SliceCells {
    pub(crate) grid: Grid,
    /// Whether they come from a division that rounds toward zero. Below the first positive edge they are off the grid.
    is_truncated: bool,
}

impl SliceCells {
    /// The slices that lie wholly in `times`, and within which there is none of `edges`.
    pub(crate) fn whole(self, times: &TimeRanges, edges: &[Nanos]) -> TimeRanges {
        let cut_through: TimeRanges = edges.iter().map(|it| self.grid.floor(*it)..self.grid.ceil(*it)).collect();
        let whole = times.shrunk_to(self.grid).without(&cut_through);
        if !self.is_truncated {
            return whole;
        }
        let low = -TimeRanges::END + 1..self.grid.width();
        let ends = times.ranges().iter().flat_map(|range| [range.start, range.end]);
        if ends.chain(edges.iter().copied()).any(|end| low.contains(&end)) {
            whole.without(&TimeRanges::of(-TimeRanges::END..low.end))
        } else {
            whole
        }
    }
}

/// The condition that an integer is in `numbers`.
fn among(numbers: &TimeRanges, number: &Expr, schema: &DFSchema) -> Result<Expr> {
    let wide = if number.get_type(schema)? == DataType::Int64 {
        number.clone()
    } else {
        cast(number.clone(), DataType::Int64)
    };
    let as_times = numbers.condition(&wide, &DataType::Timestamp(TimeUnit::Nanosecond, None));
    let as_numbers = as_times.transform_down(|part| {
        Ok(match part {
            Expr::Literal(ScalarValue::TimestampNanosecond(Some(bound), _), _) => Transformed::yes(lit(bound)),
            _ if part == wide => Transformed::new(part, false, TreeNodeRecursion::Jump),
            _ => Transformed::no(part),
        })
    })?;
    // Without the cast, statistics can answer it.
    bind(&as_numbers.data, schema, &[])
}

pub(crate) fn replaced(expr: Expr, old: &Expr, new: &Expr) -> Result<Expr> {
    let replaced = expr.transform_down(|part| {
        Ok(if part == *old {
            Transformed::new(new.clone(), true, TreeNodeRecursion::Jump)
        } else {
            Transformed::no(part)
        })
    })?;
    Ok(replaced.data)
}

impl TimeSlicing {
    /// The slicing that a key with buckets of an integer amounts to, if one of `keys` is such.
    pub(crate) fn by_key(keys: &[Expr], schema: &DFSchema) -> Option<Self> {
        keys.iter().enumerate().find_map(|(index, key)| {
            let bucket = NumberBucket::of_key(key, schema)?;
            Some(Self {
                time: bucket.number.clone(),
                unit: TimeUnit::Nanosecond,
                is_instant: false,
                grid: Grid::new(bucket.width.into(), 0),
                key: Some((index, bucket.start(column(SliceLayout::key_name(index))))),
            })
        })
    }

    pub(crate) fn cells(&self) -> SliceCells {
        SliceCells { grid: self.grid, is_truncated: self.key.is_some() }
    }

    pub(crate) fn select<'a>(&self, conditions: impl IntoIterator<Item = &'a Expr>) -> TimeSelection {
        select_times(conditions, &self.time, self.unit)
    }

    /// For each of `conditions`, whether it is one of those that together select nothing but a range of time.
    pub(crate) fn ranges_among(&self, conditions: &[Expr]) -> Vec<bool> {
        let alone: Vec<_> = conditions.iter().map(|it| self.select([it])).collect();
        // The two ends of a range of an epoch may each let through numbers that are no time.
        let bounding = conditions.iter().zip(&alone).filter(|(_, own)| !own.times.is_all());
        let are_exact = EpochSource::of(&self.time).is_some() && self.select(bounding.map(|it| it.0)).exact;
        alone.iter().map(|own| own.exact || are_exact && !own.times.is_all()).collect()
    }

    /// The start of a row's slice, as a plain TIMESTAMP(3).
    pub(crate) fn start(&self, schema: &DFSchema) -> Result<Expr> {
        let start = floor_to(self.time.clone(), self.unit, self.grid);
        Convert::expr(start, &self.time.get_type(schema)?, &Window::BOUND_TYPE, &Zone::default())
    }

    /// Replaces the time by the slice's start, in an expression that is constant within a slice.
    pub(crate) fn at_start(&self, expr: Expr, schema: &DFSchema) -> Result<Expr> {
        let time_type = self.time.get_type(schema)?;
        let start = match &self.key {
            Some((_, start)) => cast(start.clone(), time_type),
            None => Convert::expr(column(START), &Window::BOUND_TYPE, &time_type, &Zone::default())?,
        };
        replaced(expr, &self.time, &start)
    }

    /// The condition for the rows whose time is in `times`, unless all are.
    pub(crate) fn on_rows(&self, times: &TimeRanges, schema: &DFSchema) -> Result<Option<Expr>> {
        if times.is_all() {
            return Ok(None);
        } else if self.key.is_some() {
            return among(times, &self.time, schema).map(Some);
        }
        let condition = times.condition(&self.time, &self.time.get_type(schema)?);
        Ok(Some(match EpochSource::of(&self.time) {
            // A file's statistics have the number, and not the time.
            Some(EpochSource { number, tick, grain, .. })
                if !times.has_null() && number.get_type(schema)?.is_signed_integer() =>
            {
                let numbers = times.map(|start| (start - 2 * grain) / tick, |end| (end + 2 * grain) / tick);
                among(&numbers, number, schema)?.and(condition)
            }
            _ => condition,
        }))
    }

    /// The start of a stored slice.
    pub(crate) fn stored_start(&self) -> Expr {
        self.key.as_ref().map_or_else(|| column(START), |(_, start)| start.clone())
    }

    /// The condition for the stored slices that make up `times`, unless those are all. `store` has their columns.
    pub(crate) fn on_slices(&self, times: &TimeRanges, store: &DFSchema) -> Result<Option<Expr>> {
        match &self.key {
            _ if times.is_all() => Ok(None),
            Some((_, start)) => among(times, start, store).map(Some),
            None => Ok(Some(times.condition(&column(START), &Window::BOUND_TYPE))),
        }
    }

    /// The time ranges of the slices that hold the rows whose `time_column` is in `needed`. `time_column` is an
    /// expression over the slicing time, such as its wall time in a zone.
    pub(crate) fn under(&self, needed: TimeRanges, time_column: &Expr, schema: &DFSchema) -> Result<TimeRanges> {
        let needed = needed.coarsened(16).condition(time_column, &time_column.get_type(schema)?);
        Ok(self.select([&needed]).times.grown_to(self.grid))
    }

    /// If `expr` is a comparison that the time alone decides, the times at which its value changes.
    pub(crate) fn edges_of(&self, expr: &Expr) -> Option<Vec<Nanos>> {
        let compares = matches!(expr, Expr::BinaryExpr(it) if !it.op.is_logic_operator())
            || matches!(expr, Expr::IsNull(_) | Expr::IsNotNull(_));
        let selection = compares.then(|| self.select([expr])).filter(|it| it.exact)?;
        let ends = selection.times.ranges().iter().flat_map(|range| [range.start, range.end]);
        Some(ends.filter(|end| end.abs() < TimeRanges::END).collect())
    }
}
