//! Partial aggregates: results over parts of the rows that can be merged. A projection's slices store them.
//!
//! An aggregate is decomposed into one or more of them and a final step. AVG is a sum and a count, then a division.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{AggregateUDF, Expr, ExprSchemable, ScalarUDF, cast, lit};
use hopgate_types::Result;

use crate::count::COUNT;
use crate::{Algebra, StateKind, algebra_of};

/// One kind of partial aggregate. Each is a `static`, and is equal only to itself.
#[derive(Debug)]
pub struct PartialKind {
    /// The prefix of its stored columns' names. This is a stored format.
    pub label: &'static str,
    pub role: PartialRole,
    /// The aggregate function that computes a partial result from rows.
    pub of_rows: fn() -> Arc<AggregateUDF>,
    /// Merges partial results into one of the same type.
    pub merge: fn() -> Arc<AggregateUDF>,
    /// A cheaper replacement for `merge`, for the last merge, whose result goes only to the final step.
    pub merge_last: Option<fn() -> Arc<AggregateUDF>>,
    /// Whether a partial result holds the values themselves, so that merging does not make it smaller.
    pub keeps_values: bool,
    /// How a partial result of this type is brought up to date when some of its rows leave.
    pub removal: fn(&DataType) -> Removal,
    /// The state that a streaming job keeps, given the partial result's type and whether rows may be retracted. With
    /// `None` the job keeps the rows.
    pub streaming: fn(&DataType, bool) -> Option<StateKind>,
}

/// What a partial result is of its values, as far as one can be worked out from others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PartialRole {
    Count,
    Sum,
    /// It is one of the values.
    Extreme,
    /// It is an [`crate::EncodedSet`] of the values.
    Set,
    Other,
}

/// How a stored partial result follows when some of its rows leave.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Removal {
    /// Their own partial result is subtracted, which is exact.
    Subtract,
    /// It is a least or a greatest value, and stays unless one of them had that value.
    Extreme,
    /// It has to be computed again from the rows that stay.
    Recompute,
}

impl PartialEq for PartialKind {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for PartialKind {}

impl Hash for PartialKind {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.label.hash(state);
    }
}

/// A partial aggregate of some expression: one column of a slice.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct PartialAggregate {
    pub(crate) kind: &'static PartialKind,
    pub(crate) argument: Expr,
    pub(crate) filter: Option<Expr>,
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

impl PartialAggregate {
    /// COUNT(*).
    pub fn row_count() -> Self {
        Self { kind: &COUNT, argument: lit(1_i64), filter: None }
    }

    /// The count of the values that went into it. A sum is NULL when that is 0. A count is its own.
    pub fn value_count(&self, schema: &DFSchema) -> Result<Self> {
        let argument = if self.argument.nullable(schema)? { self.argument.clone() } else { lit(1_i64) };
        Ok(Self { kind: &COUNT, argument, filter: self.filter.clone() })
    }

    pub fn removal(&self, schema: &DFSchema) -> Result<Removal> {
        Ok((self.kind.removal)(&self.of_rows().get_type(schema)?))
    }

    /// The same kind of partial aggregate, with `change` applied to its argument and its FILTER.
    pub fn with_inputs(&self, change: impl Fn(Expr) -> Result<Expr>) -> Result<Self> {
        Ok(Self {
            kind: self.kind,
            argument: change(self.argument.clone())?,
            filter: self.filter.clone().map(change).transpose()?,
        })
    }

    /// The same kind of partial aggregate, with the same FILTER, of another argument.
    pub fn of(&self, argument: Expr) -> Self {
        Self { kind: self.kind, argument, filter: self.filter.clone() }
    }

    pub fn argument(&self) -> &Expr {
        &self.argument
    }

    pub fn filter(&self) -> Option<&Expr> {
        self.filter.as_ref()
    }

    pub fn role(&self) -> PartialRole {
        self.kind.role
    }

    /// The prefix of its stored column's name.
    pub fn label(&self) -> &'static str {
        self.kind.label
    }

    /// Whether it holds the values themselves, so that merging does not make it smaller.
    pub fn keeps_values(&self) -> bool {
        self.kind.keeps_values
    }

    /// The expressions that it reads from each row.
    pub fn inputs(&self) -> impl Iterator<Item = &Expr> {
        [&self.argument].into_iter().chain(&self.filter)
    }

    /// The aggregate that computes it from rows.
    pub fn of_rows(&self) -> Expr {
        call((self.kind.of_rows)(), self.argument.clone(), self.filter.clone())
    }

    /// The aggregate that merges those `parts` that pass `filter` into one of the same type.
    pub fn merge(&self, parts: Expr, filter: Option<Expr>) -> Expr {
        call((self.kind.merge)(), parts, filter)
    }

    /// The aggregate that merges those `parts` that pass `filter`, for the final step.
    pub fn merge_last(&self, parts: Expr, filter: Option<Expr>) -> Expr {
        call(self.kind.merge_last.unwrap_or(self.kind.merge)(), parts, filter)
    }

    /// This partial aggregate with `filter` as its FILTER clause.
    pub fn filtered(&self, filter: Option<&Expr>) -> Self {
        Self { filter: filter.cloned(), ..self.clone() }
    }

    /// The state that a job keeps for it, if there is one.
    pub fn state_kind(&self, schema: &DFSchema, retracts: bool) -> Result<Option<StateKind>> {
        Ok((self.kind.streaming)(&self.of_rows().get_type(schema)?, retracts))
    }
}

/// The final step, which turns the results of [`PartialAggregate::merge_last`] into the aggregate's.
#[derive(Debug, Clone, Default)]
pub struct Finisher {
    function: Option<ScalarUDF>,
    /// A last argument of the function.
    pub(crate) constant: Option<Expr>,
    pub(crate) cast: Option<DataType>,
}

impl Finisher {
    pub fn apply(&self, mut merged: Vec<Expr>) -> Expr {
        merged.extend(self.constant.clone());
        let result = match &self.function {
            Some(function) => function.call(merged),
            None => merged.swap_remove(0),
        };
        self.cast.iter().fold(result, |result, data_type| cast(result, data_type.clone()))
    }
}

/// An aggregate as its partial aggregates and a final step.
#[derive(Debug, Clone)]
pub struct Decomposition {
    pub partials: Vec<PartialAggregate>,
    pub finish: Finisher,
}

impl Decomposition {
    /// The decomposition of an aggregate that is its own partial aggregate, and needs no final step.
    pub fn single(partial: PartialAggregate) -> Self {
        Self { partials: vec![partial], finish: Finisher::default() }
    }

    /// `finish` takes one argument for each partial aggregate.
    pub(crate) fn finished_by(partials: Vec<PartialAggregate>, finish: impl Into<ScalarUDF>) -> Self {
        Self { partials, finish: Finisher { function: Some(finish.into()), ..Finisher::default() } }
    }
}

/// A call while it is being decomposed.
pub struct AggregateCall<'a> {
    call: &'a AggregateFunction,
    /// The first argument, and the others.
    pub argument: &'a Expr,
    pub rest: &'a [Expr],
    /// The schema of the input rows.
    pub schema: &'a DFSchema,
}

impl AggregateCall<'_> {
    pub(crate) fn argument_type(&self) -> Result<DataType> {
        Ok(self.argument.get_type(self.schema)?)
    }

    pub fn result_type(&self) -> Result<DataType> {
        Ok(Expr::AggregateFunction(self.call.clone()).get_type(self.schema)?)
    }

    /// A partial aggregate of the call's argument, with the call's FILTER.
    pub fn partial(&self, kind: &'static PartialKind) -> PartialAggregate {
        self.partial_of(kind, self.argument.clone())
    }

    pub(crate) fn partial_of(&self, kind: &'static PartialKind, argument: Expr) -> PartialAggregate {
        PartialAggregate { kind, argument, filter: self.call.params.filter.as_deref().cloned() }
    }
}

/// Decomposes an aggregate over rows of `schema`, or returns `None` if it has no mergeable partial aggregates.
pub fn decompose_aggregate(call: &AggregateFunction, schema: &DFSchema) -> Result<Option<Decomposition>> {
    let decompose = match (algebra_of(call), call.params.distinct) {
        (Algebra::Additive { all, .. }, false) => Some(all),
        (Algebra::Additive { distinct, .. }, true) => distinct,
        (Algebra::Idempotent(decompose), _) | (Algebra::Holistic(decompose), false) => Some(decompose),
        (Algebra::Holistic(_), true) | (Algebra::FirstRow | Algebra::LastRow | Algebra::Indivisible, _) => None,
    };
    match (decompose, call.params.args.as_slice()) {
        (Some(decompose), [argument, rest @ ..]) => decompose(&AggregateCall { call, argument, rest, schema }),
        _ => Ok(None),
    }
}
