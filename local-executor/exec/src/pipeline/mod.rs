//! Runs a chain of operators on one thread, with nothing left to plan but its parameters.
//!
//!     Sort
//!       Aggregate
//!         Filter window_end = $1      =>      push(batch) ► window ► aggregate ► sort ► finish()
//!           Window
//!             input
//!
//! The expressions and accumulators are the ones that DataFusion's operators call, so the two cannot disagree on a
//! function. A pipeline does not spill, and has no joins, unions or grouping sets.
//!
//! Start with [`Pipeline::compile`]. [`Pipeline::start`] then binds the parameters and returns a [`PipelineRun`].

mod budget;
mod grouping;
mod parameterized;
mod run;

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{EmptyRelation, Expr, FetchType, LogicalPlan, SkipType};
use hopgate_types::{Result, SqlError};

pub use budget::ExecutionBudget;
pub use parameterized::{bind, bind_plan, has_parameter};
pub use run::PipelineRun;

use crate::{Window, WindowSpec};
use grouping::PipelineAggregate;
use parameterized::ParameterizedExpr;

/// A compiled chain of operators, which can be run many times.
#[derive(Debug)]
pub struct Pipeline {
    input: DFSchemaRef,
    steps: Vec<PipelineStep>,
    output: SchemaRef,
}

#[derive(Debug)]
enum PipelineStep {
    Filter(ParameterizedExpr),
    Project(Vec<ParameterizedExpr>, SchemaRef),
    /// A window with the conditions right above it, which may rule out windows before they are made.
    Window {
        time: ParameterizedExpr,
        spec: WindowSpec,
        conditions: Vec<ParameterizedExpr>,
        schema: SchemaRef,
    },
    Aggregate(Arc<PipelineAggregate>),
    Sort {
        keys: Vec<(ParameterizedExpr, SortOptions)>,
        fetch: Option<usize>,
    },
    Limit {
        skip: usize,
        fetch: Option<usize>,
    },
}

fn unfit(what: impl fmt::Display) -> SqlError {
    SqlError::unsupported(format!("{what} in a pipeline"))
}

/// The schema with every column nullable, since a plan's nullability can be more precise than its expressions'.
fn nullable(schema: &DFSchema) -> SchemaRef {
    let fields = schema.fields().iter().map(|field| Field::new(field.name(), field.data_type().clone(), true));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

impl Pipeline {
    /// The leaf that stands for the batches that are pushed.
    pub fn input(schema: DFSchema) -> LogicalPlan {
        LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema: Arc::new(schema) })
    }

    /// Compiles an analyzed plan over a [`Self::input`] leaf, or says which part of the plan is unsupported.
    pub fn compile(plan: &LogicalPlan) -> Result<Self> {
        let mut pipeline = match (plan, plan.inputs().as_slice()) {
            (LogicalPlan::EmptyRelation(leaf), _) => {
                return Ok(Self { input: leaf.schema.clone(), steps: Vec::new(), output: nullable(&leaf.schema) });
            }
            (_, [input]) => Self::compile(input)?,
            _ => return Err(unfit(plan.display())),
        };
        pipeline.output = nullable(plan.schema());
        pipeline.add(plan)?;
        Ok(pipeline)
    }

    fn add(&mut self, plan: &LogicalPlan) -> Result<()> {
        let (input, schema) = (plan.inputs()[0].schema(), self.output.clone());
        let parameterized = |expr: &Expr| ParameterizedExpr::new(expr, input);
        let step = match (plan, self.steps.last_mut()) {
            (LogicalPlan::SubqueryAlias(_), _) => return Ok(()),
            (LogicalPlan::Filter(filter), Some(PipelineStep::Window { conditions, .. })) => {
                for condition in split_conjunction(&filter.predicate) {
                    conditions.push(parameterized(condition)?);
                }
                return Ok(());
            }
            (LogicalPlan::Filter(filter), _) => {
                PipelineStep::Filter(ParameterizedExpr::condition(&filter.predicate, input)?)
            }
            (LogicalPlan::Projection(it), _) => {
                PipelineStep::Project(it.expr.iter().map(parameterized).collect::<Result<_>>()?, schema)
            }
            (LogicalPlan::Aggregate(aggregate), _) => {
                PipelineStep::Aggregate(Arc::new(PipelineAggregate::new(aggregate, schema)?))
            }
            (LogicalPlan::Sort(sort), _) => {
                let keys = sort.expr.iter().map(|key| {
                    Ok((parameterized(&key.expr)?, SortOptions { descending: !key.asc, nulls_first: key.nulls_first }))
                });
                PipelineStep::Sort { keys: keys.collect::<Result<_>>()?, fetch: sort.fetch }
            }
            (LogicalPlan::Limit(limit), _) => match (limit.get_skip_type()?, limit.get_fetch_type()?) {
                (SkipType::Literal(skip), FetchType::Literal(fetch)) => self.limit(skip, fetch),
                _ => return Err(unfit("a LIMIT that varies")),
            },
            _ if let Some(window) = Window::of(plan) => PipelineStep::Window {
                time: parameterized(window.time())?,
                spec: window.spec(),
                conditions: Vec::new(),
                schema,
            },
            _ => return Err(unfit(plan.display())),
        };
        self.steps.push(step);
        Ok(())
    }

    /// Makes the limit step, and pushes its row count into a sort below it.
    fn limit(&mut self, skip: usize, fetch: Option<usize>) -> PipelineStep {
        let below = self.steps.iter_mut().rfind(|step| !matches!(step, PipelineStep::Project(..)));
        if let Some(PipelineStep::Sort { fetch: sorted @ None, .. }) = below {
            *sorted = fetch.map(|fetch| fetch.saturating_add(skip));
        }
        PipelineStep::Limit { skip, fetch }
    }

    pub fn input_schema(&self) -> &DFSchemaRef {
        &self.input
    }

    pub fn output_schema(&self) -> &SchemaRef {
        &self.output
    }
}

impl fmt::Display for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.steps.iter().filter_map(|step| match step {
            PipelineStep::Filter(_) => Some("filter".into()),
            PipelineStep::Project(..) => None,
            PipelineStep::Window { spec, .. } => Some(spec.to_string()),
            PipelineStep::Aggregate(_) => Some("aggregate".into()),
            PipelineStep::Sort { .. } => Some("sort".into()),
            PipelineStep::Limit { .. } => Some("limit".into()),
        });
        f.write_str(&names.collect::<Vec<String>>().join(", "))
    }
}
