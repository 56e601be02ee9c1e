//! Makes IS NOT DISTINCT FROM the key of a join only after all other rules have run.
//!
//! A join has one flag for whether NULL equals NULL in its keys. DataFusion's rules add keys to a join, and merge
//! joins, with no regard for it.

use datafusion::common::NullEquality;
use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

/// DataFusion's rule, for `=` alone.
#[derive(Debug)]
pub(super) struct ExtractEqualities;

impl OptimizerRule for ExtractEqualities {
    fn name(&self) -> &str {
        "extract_equijoin_predicate"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        if !matches!(&plan, LogicalPlan::Join(join) if join.filter.is_some()) {
            return Ok(Transformed::no(plan));
        }
        let extracted = ExtractEquijoinPredicate::new().rewrite(plan.clone(), config)?;
        Ok(if is_null_safe(&extracted.data) { Transformed::no(plan) } else { extracted })
    }
}

/// DataFusion's whole rule, which includes IS NOT DISTINCT FROM, for the joins that are left with no key.
#[derive(Debug)]
pub(super) struct ExtractNullSafeKeys;

impl OptimizerRule for ExtractNullSafeKeys {
    fn name(&self) -> &str {
        "extract_null_safe_keys"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        match &plan {
            LogicalPlan::Join(join) if join.on.is_empty() => ExtractEquijoinPredicate::new().rewrite(plan, config),
            _ => Ok(Transformed::no(plan)),
        }
    }
}

fn is_null_safe(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNull)
}
