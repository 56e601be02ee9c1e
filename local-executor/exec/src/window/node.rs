//! The logical node that copies each row into its windows and adds their bounds.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use datafusion::common::{Column, DFSchema, DFSchemaRef};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Extension, LogicalPlan, UserDefinedLogicalNodeCore};
use hopgate_types::time::TimeRanges;

use super::spec::WindowSpec;
use crate::select_times;

/// The window node. Its output is the input's columns, then `window_start` and `window_end`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Window {
    input: LogicalPlan,
    /// A TIMESTAMP on the wall clock.
    time: Expr,
    spec: WindowSpec,
    /// Windows that end elsewhere may be left out, because a filter above drops them.
    ends: Option<TimeRanges>,
    schema: DFSchemaRef,
}

impl Window {
    pub const QUALIFIER: &str = "window";
    pub const BOUNDS: [&str; 2] = ["window_start", "window_end"];
    /// The type of the bounds.
    pub const BOUND_TYPE: DataType = DataType::Timestamp(TimeUnit::Millisecond, None);

    pub fn new(input: LogicalPlan, time: Expr, spec: WindowSpec) -> Result<Self> {
        Ok(Self { schema: Self::with_bounds(&input)?, input, time, spec, ends: None })
    }

    pub fn with_bounds(input: &LogicalPlan) -> Result<DFSchemaRef> {
        let bounds = Schema::new(Self::BOUNDS.map(|name| Field::new(name, Self::BOUND_TYPE, false)).to_vec());
        // Copying rows breaks whatever was unique in the input, so its dependencies are not kept.
        let fields = input.schema().iter().map(|(qualifier, field)| (qualifier.cloned(), field.clone()));
        let schema = DFSchema::new_with_metadata(fields.collect(), Default::default())?;
        Ok(Arc::new(schema.join(&DFSchema::try_from_qualified_schema(Self::QUALIFIER, &bounds)?)?))
    }

    /// The node, if `plan` is one.
    pub fn of(plan: &LogicalPlan) -> Option<&Self> {
        match plan {
            LogicalPlan::Extension(extension) => extension.node.as_any().downcast_ref(),
            _ => None,
        }
    }

    /// The columns `window_start` and `window_end`.
    pub fn bounds() -> [Expr; 2] {
        Self::BOUNDS.map(|name| {
            Expr::Column(Column::new(Some(datafusion::common::TableReference::bare(Self::QUALIFIER)), name))
        })
    }

    /// Whether a column is one that a window adds.
    pub fn owns(column: &Column) -> bool {
        column.relation.as_ref().is_some_and(|relation| relation.table() == Self::QUALIFIER)
    }

    pub fn input(&self) -> &LogicalPlan {
        &self.input
    }

    pub fn time(&self) -> &Expr {
        &self.time
    }

    pub fn spec(&self) -> WindowSpec {
        self.spec
    }

    pub fn ends(&self) -> Option<&TimeRanges> {
        self.ends.as_ref()
    }

    /// Whether `condition` needs no filter of its own, because [`Self::ends_passing`] already applies it exactly.
    pub(crate) fn is_settled_by_ends(condition: &Expr) -> bool {
        let [_, end] = Self::bounds();
        select_times([condition], &end, TimeUnit::Millisecond).exact
    }

    pub(crate) fn ends_passing(spec: WindowSpec, conditions: &[Expr]) -> TimeRanges {
        let [starts, ends] = Self::bounds().map(|bound| select_times(conditions, &bound, TimeUnit::Millisecond).times);
        spec.ends_within(&starts, &ends)
    }

    /// The wall times in the windows that can pass `conditions` on their bounds.
    pub fn times_passing(spec: WindowSpec, conditions: &[Expr]) -> TimeRanges {
        spec.times_in(&Self::ends_passing(spec, conditions))
    }

    /// Whether just one window can pass `conditions`.
    pub fn is_single(spec: WindowSpec, conditions: &[Expr]) -> bool {
        matches!(Self::ends_passing(spec, conditions).ranges(), [only] if only.end - only.start == 1)
    }

    /// Promises that `conditions` are applied above, so that fewer windows need be made.
    pub fn narrowed(mut self, conditions: &[Expr]) -> Self {
        self.ends = Some(Self::ends_passing(self.spec, conditions));
        self
    }

    pub fn into_plan(self) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(self) })
    }
}

impl PartialOrd for Window {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        let order = (&self.input, &self.time, self.spec).partial_cmp(&(&other.input, &other.time, other.spec));
        order.filter(|order| order.is_ne() || self == other)
    }
}

impl UserDefinedLogicalNodeCore for Window {
    fn name(&self) -> &str {
        "Window"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        vec![self.time.clone()]
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window: {} over {}", self.spec, self.time)
    }

    fn with_exprs_and_inputs(&self, mut exprs: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self {
            ends: self.ends.clone(),
            ..Self::new(inputs.swap_remove(0), exprs.swap_remove(0).unalias(), self.spec)?
        })
    }

    fn prevent_predicate_push_down_columns(&self) -> HashSet<String> {
        Self::BOUNDS.map(String::from).into()
    }

    fn necessary_children_exprs(&self, outputs: &[usize]) -> Option<Vec<Vec<usize>>> {
        let inputs = self.input.schema().fields().len();
        Some(vec![outputs.iter().copied().filter(|index| *index < inputs).collect()])
    }
}
