//! Splits an aggregate into measures that can be computed on parts of the rows and merged.
//!
//! | aggregate | measures |
//! |---|---|
//! | COUNT, MIN, MAX, BOOL_AND, BOOL_OR | itself |
//! | SUM | a 128-bit sum |
//! | AVG | that sum, and a count |
//! | variance, standard deviation | count, mean and M2 |
//! | COUNT(DISTINCT) | the distinct values |
//! | percentiles | the values with their counts |

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::functions_aggregate::{bool_and_or, count, min_max};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{AggregateUDF, Expr, ExprSchemable, ScalarUDF, cast, lit};
use hopgate_types::Result;

use crate::{Bag, FloatExtreme, Last, Moments, Sum};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Count,
    Sum,
    Min,
    Max,
    Float(FloatExtreme),
    All,
    Any,
    Moments,
    Distinct,
    ValueCounts,
}

/// One column of a slice.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Measure {
    kind: Kind,
    argument: Expr,
    filter: Option<Expr>,
}

fn call(function: Arc<AggregateUDF>, argument: Expr, filter: Option<Expr>) -> Expr {
    Expr::AggregateFunction(AggregateFunction::new_udf(
        function,
        vec![argument],
        false,
        filter.map(Box::new),
        vec![],
        None,
    ))
}

impl Measure {
    /// The word for this kind of measure in the names of stored columns.
    pub fn label(&self) -> &'static str {
        match self.kind {
            Kind::Count => "count",
            Kind::Sum => "sum",
            Kind::Min | Kind::Float(FloatExtreme::Min) => "min",
            Kind::Max | Kind::Float(FloatExtreme::Max) => "max",
            Kind::All => "all",
            Kind::Any => "any",
            Kind::Moments => "moments",
            Kind::Distinct => "distinct",
            Kind::ValueCounts => "counts",
        }
    }

    /// Whether it keeps the values themselves, so that merging does not make it smaller.
    pub fn keeps_values(&self) -> bool {
        matches!(self.kind, Kind::Distinct | Kind::ValueCounts)
    }

    /// The expressions that it reads from each row.
    pub fn inputs(&self) -> impl Iterator<Item = &Expr> {
        [&self.argument].into_iter().chain(&self.filter)
    }

    /// The aggregate that computes it from rows.
    pub fn of_rows(&self) -> Expr {
        let function = match self.kind {
            Kind::Count => count::count_udaf(),
            Kind::Distinct => Arc::new(Bag::Distinct.into()),
            Kind::ValueCounts => Arc::new(Bag::Counts.into()),
            _ => self.merger(),
        };
        call(function, self.argument.clone(), self.filter.clone())
    }

    /// The aggregate that merges `parts` into one of the same type.
    pub fn merge(&self, parts: Expr) -> Expr {
        call(self.merger(), parts, None)
    }

    /// The same measure over the rows that pass `filter`.
    pub fn filtered(&self, filter: Option<&Expr>) -> Self {
        Self { filter: filter.cloned(), ..self.clone() }
    }

    fn merger(&self) -> Arc<AggregateUDF> {
        match self.kind {
            Kind::Count => Arc::new(Sum::Total.into()),
            Kind::Sum => Arc::new(Sum::Wide.into()),
            Kind::Min => min_max::min_udaf(),
            Kind::Max => min_max::max_udaf(),
            Kind::Float(extreme) => extreme.function(),
            Kind::All => bool_and_or::bool_and_udaf(),
            Kind::Any => bool_and_or::bool_or_udaf(),
            Kind::Moments => Arc::new(Moments.into()),
            Kind::Distinct => Arc::new(Bag::MergeDistinct.into()),
            Kind::ValueCounts => Arc::new(Bag::MergeCounts.into()),
        }
    }

    /// The aggregate that merges those `parts` that pass `filter` for the last time.
    pub fn merge_last(&self, parts: Expr, filter: Option<Expr>) -> Expr {
        let function = if self.kind == Kind::Distinct { Arc::new(Bag::CountMerged.into()) } else { self.merger() };
        call(function, parts, filter)
    }
}

/// Turns the results of [`Measure::merge_last`] into the aggregate's.
#[derive(Debug, Clone)]
pub struct Finish(Option<Last>);

impl Finish {
    pub fn apply(&self, mut merged: Vec<Expr>) -> Expr {
        match &self.0 {
            Some(last) => ScalarUDF::from(last.clone()).call(merged),
            None => merged.swap_remove(0),
        }
    }
}

/// An aggregate, taken apart.
#[derive(Debug, Clone)]
pub struct Split {
    pub measures: Vec<Measure>,
    pub finish: Finish,
}

/// Takes apart an aggregate over rows of `schema`, or gives `None` if its parts do not merge.
pub fn split(aggregate: &AggregateFunction, schema: &DFSchema) -> Result<Option<Split>> {
    let params = &aggregate.params;
    let [argument] = params.args.as_slice() else {
        return Ok(None);
    };
    let result = || Expr::AggregateFunction(aggregate.clone()).get_type(schema);
    let measure = |kind| {
        let argument = match (kind, argument) {
            (Kind::Count, _) if !argument.nullable(schema)? => lit(1_i64),
            (Kind::Moments, _) if argument.get_type(schema)? != DataType::Float64 => {
                cast(argument.clone(), DataType::Float64)
            }
            _ => argument.clone(),
        };
        let filter = params.filter.as_deref().cloned();
        Ok(Measure { kind, argument, filter })
    };
    let variance = |sample, root| (vec![Kind::Moments], Some(Last::Variance { sample, root }));
    let (kinds, last) = match (aggregate.func.name(), params.distinct) {
        ("count", false) => (vec![Kind::Count], Some(Last::Count)),
        ("count", true) if !argument.get_type(schema)?.is_nested() => (vec![Kind::Distinct], None),
        ("sum", false) => (vec![Kind::Sum], Some(Last::Sum(result()?))),
        ("avg", false) => (vec![Kind::Sum, Kind::Count], Some(Last::Average(result()?))),
        (name, _) if let Some(extreme) = FloatExtreme::replacing(name, &argument.get_type(schema)?) => {
            (vec![Kind::Float(extreme)], None)
        }
        ("min", _) => (vec![Kind::Min], None),
        ("max", _) => (vec![Kind::Max], None),
        ("bool_and", _) => (vec![Kind::All], None),
        ("bool_or", _) => (vec![Kind::Any], None),
        ("var", false) => variance(true, false),
        ("var_pop", false) => variance(false, false),
        ("stddev", false) => variance(true, true),
        ("stddev_pop", false) => variance(false, true),
        ("value_counts", false) => (vec![Kind::ValueCounts], None),
        _ => return Ok(None),
    };
    Ok(Some(Split { measures: kinds.into_iter().map(measure).collect::<Result<_>>()?, finish: Finish(last) }))
}
