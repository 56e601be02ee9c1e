//! The list of aggregates. A new one takes a line here.

use datafusion::logical_expr::expr::AggregateFunction;

use crate::{AggregateDescriptor, Algebra};

static REGISTRY: &[&[AggregateDescriptor]] = &[
    crate::approx_percentile::AGGREGATES,
    crate::boolean::AGGREGATES,
    crate::count::AGGREGATES,
    crate::covariance::AGGREGATES,
    crate::first_row::AGGREGATES,
    crate::hyperloglog::AGGREGATES,
    crate::indivisible::AGGREGATES,
    crate::min_max::AGGREGATES,
    crate::percentile::AGGREGATES,
    crate::sum::AGGREGATES,
    crate::variance::AGGREGATES,
];

pub fn all_aggregates() -> impl Iterator<Item = &'static AggregateDescriptor> {
    REGISTRY.iter().copied().flatten()
}

/// The aggregate whose calls have this name in plans.
pub fn find_aggregate(name: &str) -> Option<&'static AggregateDescriptor> {
    all_aggregates().find(|descriptor| descriptor.names.contains(&name))
}

/// The algebra of a call. A function that only the planner calls has no descriptor, and is never decomposed.
pub fn algebra_of(call: &AggregateFunction) -> Algebra {
    find_aggregate(call.func.name()).map_or(Algebra::Indivisible, |descriptor| descriptor.algebra)
}
