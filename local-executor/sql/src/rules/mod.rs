//! The passes over a logical plan, one rule a file.
//!
//! [`analyze`] gives a plan its meaning, and leaves it in the form in which aggregates are matched
//! with projections. [`optimize`] then makes it fast.

mod barrier;
mod common_subexpressions;
mod finish;
mod first_rows;
mod forget_order;
mod lower;
mod null_safe_joins;
mod offset;
mod order_keys;
mod push_down_filter;
mod reuse_functions;
mod simplify_expressions;
mod spill;
mod steadiness;
mod window_range;

use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::Field;
use datafusion::common::alias::AliasGenerator;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use datafusion::optimizer::{Analyzer, ApplyOrder, Optimizer, OptimizerConfig, OptimizerRule};
use datafusion::physical_planner::ExtensionPlanner;
use hopgate_exec::{OPTIONS, PlanRules, checkpoint};
use hopgate_types::time::{Nanos, parse_timestamp};
use hopgate_types::{Result, parameter_index};

pub use barrier::{behind_barrier, is_barrier};
pub use forget_order::ForgetOrderExec;
pub use reuse_functions::reuse_functions;
pub use steadiness::{Steadiness, clock_under, steadiness, time_under};
pub use window_range::{impossible_windows, narrow_windows};

use crate::plan::{ApplyPlanner, MaterializePlanner};
use crate::window::WindowPlanner;
use crate::{AsOfJoin, SessionWindow, Settings};
use finish::finish;
use forget_order::ForgetOrderPlanner;
use spill::spilling;

struct RuleConfig(Arc<AliasGenerator>, Arc<ConfigOptions>);

impl OptimizerConfig for RuleConfig {
    /// The clock has been read once, by `lower`.
    fn query_execution_start_time(&self) -> Option<chrono::DateTime<chrono::Utc>> {
        None
    }

    fn alias_generator(&self) -> &Arc<AliasGenerator> {
        &self.0
    }

    fn options(&self) -> Arc<ConfigOptions> {
        self.1.clone()
    }
}

const MOST_REORDERED_JOINS: usize = 64;

fn joins_in(plan: &LogicalPlan) -> datafusion::error::Result<usize> {
    let mut joins = 0;
    plan.apply_with_subqueries(|node| {
        joins += usize::from(matches!(node, LogicalPlan::Join(_)));
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(joins)
}

/// Wraps a rule so that planning can be cancelled at each of its steps.
#[derive(Debug)]
struct CancellableRule(Arc<dyn OptimizerRule + Send + Sync>);

impl OptimizerRule for CancellableRule {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.0.apply_order()
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> datafusion::error::Result<Transformed<LogicalPlan>> {
        checkpoint()?;
        // DataFusion's `eliminate_cross_join` cannot be cancelled, and takes minutes over hundreds of joins.
        if self.name() == "eliminate_cross_join" && joins_in(&plan)? > MOST_REORDERED_JOINS {
            return Ok(Transformed::no(plan));
        }
        self.0.rewrite(plan, config)
    }
}

/// DataFusion's rules of these names, in this order, run a fixed number of times.
struct Passes(Optimizer, Arc<ConfigOptions>);

impl Passes {
    fn new(passes: usize, wanted: impl Fn(&str) -> bool) -> Self {
        let mut options = ConfigOptions::clone(&OPTIONS);
        options.optimizer.max_passes = passes;
        let rules = Optimizer::new().rules.into_iter().filter(|rule| wanted(rule.name()));
        let rules = rules.map(|rule| match rule.name() {
            "common_sub_expression_eliminate" => Arc::new(common_subexpressions::CommonSubexpressions) as _,
            "extract_equijoin_predicate" => Arc::new(null_safe_joins::ExtractEqualities) as _,
            "push_down_filter" => Arc::new(push_down_filter::PushDownFilter) as _,
            "simplify_expressions" => Arc::new(simplify_expressions::SimplifyExpressions) as _,
            _ => rule,
        });
        Self(Optimizer::with_rules(rules.map(|rule| Arc::new(CancellableRule(rule)) as _).collect()), Arc::new(options))
    }

    fn run(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        // A subquery is optimized twice, and the second pass must not reuse the aliases of the first.
        static NAMES: LazyLock<Arc<AliasGenerator>> = LazyLock::new(Arc::default);
        Ok(self.0.optimize(plan, &RuleConfig(NAMES.clone(), self.1.clone()), |_, _| {})?)
    }
}

/// Whether a plan that was analyzed with a parameter in the place of this value holds for it. Text that
/// is read as a time is given microseconds, unless it is a literal with more digits.
pub fn can_stay_open(value: &ScalarValue) -> bool {
    value.try_as_str().flatten().and_then(parse_timestamp).is_none_or(|(time, _)| time % 1000 == 0)
}

/// Settles types and functions, folds constants, and moves filters toward the tables.
pub fn analyze(plan: LogicalPlan, settings: &Settings, now: Nanos) -> Result<LogicalPlan> {
    analyze_batch(for_engine(plan, false)?, settings, &lit(settings.zone.instant(now)?))
}

fn analyze_batch(plan: LogicalPlan, settings: &Settings, now: &Expr) -> Result<LogicalPlan> {
    let plan = analyze_at(plan, settings, now)?;
    // The rule does not see which columns a subquery reads of the query around it.
    if is_correlated(&plan)? { Ok(plan) } else { Ok(first_rows::apply(plan)?) }
}

/// Analyzes and optimizes a streaming query.
pub fn analyze_stream(plan: LogicalPlan, settings: &Settings) -> Result<LogicalPlan> {
    let plan = analyze_at(for_engine(plan, true)?, settings, &crate::functions::processing_time(&settings.zone))?;
    reuse_functions::apply(optimize_logic(plan)?, settings, |plan| plan)
}

/// Gives SESSION and FOR SYSTEM_TIME AS OF the form that the batch or the streaming engine takes.
fn for_engine(plan: LogicalPlan, is_stream: bool) -> Result<LogicalPlan> {
    let plan = plan.transform_up_with_subqueries(|node| {
        let other = match SessionWindow::of(&node).filter(|_| !is_stream) {
            Some(session) => Some(session.expanded()?),
            None => AsOfJoin::replacing(&node, is_stream)?,
        };
        Ok(other.map_or(Transformed::no(node), Transformed::yes))
    })?;
    Ok(plan.data)
}

/// Like [`analyze`], for a plan that must hold for any value of the parameters that are not `fixed`. The time of the
/// statement becomes one more parameter, after the others.
pub fn analyze_open(plan: LogicalPlan, settings: &Settings, fixed: &[Option<ScalarValue>]) -> Result<LogicalPlan> {
    let plan = rewrite_expressions(for_engine(plan, false)?, |expr, _| {
        let value = match &expr {
            Expr::Placeholder(it) => parameter_index(&it.id).and_then(|index| fixed.get(index)?.clone()),
            _ => None,
        };
        Ok(value.map_or(Transformed::no(expr), |value| Transformed::yes(lit(value))))
    })?;
    let now = Arc::new(Field::new("", settings.zone.instant(0)?.data_type(), false));
    analyze_batch(
        plan,
        settings,
        &Expr::Placeholder(Placeholder::new_with_field(format!("${}", fixed.len() + 1), Some(now))),
    )
}

pub(crate) fn analyze_at(plan: LogicalPlan, settings: &Settings, now: &Expr) -> Result<LogicalPlan> {
    const SIMPLIFYING: [&str; 3] = ["simplify_expressions", "replace_distinct_aggregate", "eliminate_duplicated_expr"];
    static IN_PLACE: LazyLock<Passes> = LazyLock::new(|| Passes::new(1, |rule| SIMPLIFYING.contains(&rule)));
    static CANONICAL: LazyLock<Passes> =
        LazyLock::new(|| Passes::new(1, |rule| SIMPLIFYING.contains(&rule) || rule == "push_down_filter"));
    let plan = lower::apply(settle_types(plan)?, settings, now)?;
    // A filter that moves has its columns renamed, but not those that a subquery in it refers to.
    if is_correlated(&plan)? { IN_PLACE.run(plan) } else { CANONICAL.run(plan) }
}

fn is_correlated(plan: &LogicalPlan) -> Result<bool> {
    let search = plan.apply_with_subqueries(|node| match node {
        LogicalPlan::Subquery(subquery) if !subquery.outer_ref_columns.is_empty() => Ok(TreeNodeRecursion::Stop),
        _ => Ok(TreeNodeRecursion::Continue),
    })?;
    Ok(search == TreeNodeRecursion::Stop)
}

/// The first step of [`analyze`], after which every column has its final type.
pub fn settle_types(plan: LogicalPlan) -> Result<LogicalPlan> {
    Ok(Analyzer::new().execute_and_check(plan, &OPTIONS, |_, _| {})?)
}

/// Optimizes an analyzed plan.
pub fn optimize(plan: LogicalPlan) -> Result<LogicalPlan> {
    let plan = optimize_logic(crate::plan::lift_deferred(plan)?)?;
    Ok(forget_order::apply(order_keys::apply(offset::apply(plan)?)?)?)
}

fn optimize_logic(plan: LogicalPlan) -> Result<LogicalPlan> {
    // The first would apply our SUM to its own results, narrowing them to 64 bits on the way. The
    // second would drop the constant key that keeps a partial aggregate of no rows empty.
    const UNSOUND: [&str; 2] = ["single_distinct_aggregation_to_group_by", "eliminate_group_by_constant"];
    static ALL: LazyLock<Passes> = LazyLock::new(|| Passes::new(3, |rule| !UNSOUND.contains(&rule)));
    static SIMPLE: LazyLock<Passes> = LazyLock::new(|| {
        let rules = [
            "eliminate_filter",
            "eliminate_limit",
            "propagate_empty_relation",
            "push_down_limit",
            "push_down_filter",
            "optimize_projections",
        ];
        Passes::new(1, |rule| rules.contains(&rule))
    });
    static LAST: LazyLock<Passes> = LazyLock::new(|| {
        Passes(Optimizer::with_rules(vec![Arc::new(null_safe_joins::ExtractNullSafeKeys)]), OPTIONS.clone())
    });
    if is_simple(&plan)? { SIMPLE.run(plan) } else { LAST.run(ALL.run(plan)?) }
}

/// Whether a plan can skip most rules, which are about joins and subqueries and cost more than a short query does.
fn is_simple(plan: &LogicalPlan) -> Result<bool> {
    use LogicalPlan as P;
    let involved = plan.exists(|node| {
        let has_subquery = || {
            let mut found = false;
            node.apply_subqueries(|_| {
                found = true;
                Ok(TreeNodeRecursion::Stop)
            })
            .map(|_| found)
        };
        match node {
            P::Projection(_) | P::Filter(_) | P::Aggregate(_) | P::Sort(_) | P::Limit(_) | P::Values(_) => {
                has_subquery()
            }
            P::SubqueryAlias(_) | P::TableScan(_) | P::Union(_) | P::EmptyRelation(_) | P::Extension(_) => Ok(false),
            _ => Ok(true),
        }
    })?;
    Ok(!involved)
}

/// Rewrites every expression in `plan` from the leaves up, keeping the names of its columns.
fn rewrite_expressions(
    plan: LogicalPlan,
    rewrite: impl Fn(Expr, &DFSchema) -> Result<Transformed<Expr>>,
) -> Result<LogicalPlan> {
    let mut changed = false;
    let plan = plan.transform_up_with_subqueries(|node| {
        let schema = match node.inputs().as_slice() {
            [input] => input.schema().clone(),
            inputs => Arc::new(merge_schema(inputs)),
        };
        let names = NamePreserver::new(&node);
        let named = |expr: Expr| {
            checkpoint()?;
            let original = expr.clone();
            let rewritten = expr.transform_up(|expr| Ok(rewrite(expr, &schema)?))?;
            Ok(if rewritten.transformed {
                rewritten.update_data(|expr| names.save(&original).restore(expr))
            } else {
                rewritten
            })
        };
        let node = node.map_expressions(|expr| {
            if matches!(expr, Expr::GroupingSet(_)) { expr.map_children(named) } else { named(expr) }
        })?;
        changed |= node.transformed;
        Ok(Transformed::yes(if changed { node.data.recompute_schema()? } else { node.data }))
    })?;
    Ok(plan.data)
}

/// Hands this crate's rules and plan nodes to the runtime.
pub struct SqlRules;

impl PlanRules for SqlRules {
    fn optimize(&self, analyzed: LogicalPlan) -> Result<LogicalPlan> {
        optimize(analyzed)
    }

    fn spilling(&self, optimized: LogicalPlan) -> Result<LogicalPlan> {
        Ok(spilling(optimized)?)
    }

    fn finish(&self, optimized: LogicalPlan) -> datafusion::error::Result<LogicalPlan> {
        finish(optimized)
    }

    fn extension_planners(&self) -> Vec<Arc<dyn ExtensionPlanner + Send + Sync>> {
        vec![
            Arc::new(WindowPlanner),
            Arc::new(ForgetOrderPlanner),
            Arc::new(ApplyPlanner),
            Arc::new(MaterializePlanner),
        ]
    }
}
