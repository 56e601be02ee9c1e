//! Rounds a timestamp to the edge of its bucket.

use chrono::{Datelike, NaiveDate};
use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::datatypes::{DataType, Int64Type, TimeUnit};
use datafusion::logical_expr::{ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl};
use hopgate_types::serde_arrow::StoredTimeUnit;
use hopgate_types::time::{
    DAY, Grid, Nanos, TimeRanges, Zone, calendar, nanos_of, out_of_range, raw_values, tick, ticks, typed_values,
};
use hopgate_types::{Result, Shift, any_arguments};

/// Where buckets begin.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum BucketStep {
    Fixed(Grid),
    /// Buckets of this many months, counted from January 2000.
    Months(i32),
    /// Buckets of this many months, counted from January 2001, as centuries are.
    Era(i32),
}

impl BucketStep {
    fn floor(self, time: Nanos) -> Result<Nanos> {
        match self {
            Self::Fixed(grid) => Ok(grid.floor(time)),
            Self::Months(months) => month_start(time, 2000, months, 0),
            Self::Era(months) => month_start(time, 2001, months, 0),
        }
    }

    fn ceil(self, time: Nanos) -> Result<Nanos> {
        match self {
            Self::Fixed(grid) => Ok(grid.ceil(time)),
            Self::Months(months) => month_start(time - 1, 2000, months, 1),
            Self::Era(months) => month_start(time - 1, 2001, months, 1),
        }
    }
}

fn month_start(time: Nanos, first_year: i64, months: i32, buckets_later: i64) -> Result<Nanos> {
    let time = calendar(time)?;
    let month = (i64::from(time.year()) - first_year) * 12 + i64::from(time.month0());
    let month = (month.div_euclid(months.into()) + buckets_later) * i64::from(months);
    let date = NaiveDate::from_ymd_opt((first_year + month.div_euclid(12)) as i32, month.rem_euclid(12) as u32 + 1, 1);
    Ok(nanos_of(date.ok_or_else(out_of_range)?.into()))
}

/// The bucket edge at or before a timestamp, in the timestamp's own type.
#[derive(Debug, Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Bucket {
    step: BucketStep,
    /// Whether to round up instead, to the edge at or after the timestamp.
    up: bool,
    /// For an instant: the zone on whose wall clock the edges lie.
    zone: Option<Zone>,
    #[serde(with = "StoredTimeUnit")]
    unit: TimeUnit,
    name: String,
}

impl Bucket {
    pub fn expr(time: Expr, unit: TimeUnit, step: BucketStep, up: bool, zone: Option<&Zone>) -> Expr {
        let zone = zone.filter(|zone| zone.fixed_offset() != Some(0)).cloned();
        let size = match step {
            BucketStep::Fixed(grid) => grid.to_string(),
            BucketStep::Months(months) => format!("{months} mon"),
            BucketStep::Era(months) => format!("{months} mon from 2001"),
        };
        let place = zone.as_ref().map(|zone| format!(" in {}", zone.name())).unwrap_or_default();
        let name = format!("{}<{size}{place}>", if up { "ceil" } else { "floor" });
        ScalarUDF::from(Self { step, up, zone, unit, name }).call(vec![time])
    }

    /// A grid that has all of the buckets' edges.
    pub fn grid(&self) -> Option<Grid> {
        match self.step {
            _ if self.up => None,
            BucketStep::Fixed(grid) => Some(grid),
            BucketStep::Months(_) | BucketStep::Era(_) => Some(Grid::new(DAY, 0)),
        }
    }

    pub fn shift(&self) -> Shift<'_> {
        self.zone.as_ref().map_or(Shift::None, Shift::ToLocal)
    }

    /// The times whose bucket edge may be in `values`, and whether that set is exact and not a superset.
    pub(crate) fn times_giving(&self, values: &TimeRanges) -> (TimeRanges, bool) {
        let on_ticks = self.grid().is_some_and(|grid| Grid::new(tick(self.unit), 0).refines(grid));
        let mut bounds = values.ranges().iter().flat_map(|range| [range.start, range.end]);
        if !on_ticks || bounds.any(|bound| bound.abs() < TimeRanges::END && self.step.ceil(bound).is_err()) {
            return (TimeRanges::all(), false);
        }
        let ceil = |bound| self.step.ceil(bound).unwrap_or(bound);
        match self.zone {
            None => (values.map(ceil, ceil), true),
            Some(_) => {
                let end = |bound| ceil(bound + Zone::MAX_OFFSET) + Zone::MAX_OFFSET;
                (values.map(|start| start - DAY, end), false)
            }
        }
    }

    fn edge(&self, time: Nanos) -> Result<Nanos> {
        let round = |time| if self.up { self.step.ceil(time) } else { self.step.floor(time) };
        let Some(zone) = &self.zone else {
            return round(time);
        };
        let offset = zone.offset_at(time)?;
        let edge = round(time + offset)?;
        match self.step {
            // As in Postgres, the hour that occurs twice when clocks go back is two buckets.
            BucketStep::Fixed(grid) if grid.width() < DAY => Ok(edge - offset),
            _ => zone.to_instant(edge),
        }
    }

    fn run(&self, input: &ArrayRef) -> Result<ArrayRef> {
        let (values, unit) = raw_values(input)?;
        let edges = match (self.step, &self.zone) {
            (BucketStep::Fixed(grid), None) if !self.up && Grid::new(tick(unit), 0).refines(grid) => {
                let (width, offset) = (ticks(grid.width(), unit)?, ticks(grid.offset(), unit)?);
                // Rows mostly come in time order, so most fall into the bucket of the row before.
                let last = std::cell::Cell::new(offset);
                values.unary::<_, Int64Type>(|value| {
                    if value.wrapping_sub(last.get()) as u64 >= width as u64 {
                        last.set(value.saturating_sub(value.saturating_sub(offset).rem_euclid(width)));
                    }
                    last.get()
                })
            }
            _ => values.try_unary(|value| ticks(self.edge(Nanos::from(value) * tick(unit))?, unit))?,
        };
        typed_values(edges, input.data_type())
    }
}

impl ScalarUDFImpl for Bucket {
    any_arguments!();

    fn name(&self) -> &str {
        &self.name
    }

    fn return_type(&self, types: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(types[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        super::result_size::on_arrays(&call.args, |args| self.run(&args[0]))
    }
}

/// The edge of `grid` at or before a timestamp's own value, in its own type.
pub fn floor_to(time: Expr, unit: TimeUnit, grid: Grid) -> Expr {
    Bucket::expr(time, unit, BucketStep::Fixed(grid), false, None)
}
