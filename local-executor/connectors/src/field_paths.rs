//! Nested column pruning: which fields of ROW columns a query uses, so that the others need not be decoded.
//!
//! Columns are told apart only by name. Two columns of one name both keep the fields that either needs, which costs
//! only time.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};

/// The paths that a query uses, each a column name followed by nested field names. Everything under a path's end is
/// used. The default uses everything.
#[derive(Debug, Clone, Default)]
pub struct FieldPaths(Option<BTreeSet<Vec<String>>>);

fn path(expr: &Expr) -> Option<Vec<String>> {
    match expr {
        Expr::Column(column) | Expr::OuterReferenceColumn(_, column) => Some(vec![column.name.clone()]),
        Expr::ScalarFunction(call) if call.name() == "get_field" => {
            let (row, fields) = call.args.split_first()?;
            let fields = fields.iter().map(|field| Some(field.as_literal()?.try_as_str()??.to_owned()));
            Some([path(row)?, fields.collect::<Option<_>>()?].concat())
        }
        _ => None,
    }
}

impl FieldPaths {
    pub fn of_expressions<'a>(exprs: impl IntoIterator<Item = &'a Expr>) -> Self {
        let mut paths = BTreeSet::new();
        for expr in exprs {
            // The closure never fails.
            let _ = expr.apply(|part| {
                Ok(path(part).map_or(TreeNodeRecursion::Continue, |path| {
                    paths.insert(path);
                    TreeNodeRecursion::Jump
                }))
            });
        }
        Self(Some(paths))
    }

    pub fn of_plan(plan: &LogicalPlan) -> Self {
        let mut used: Vec<_> = plan.schema().columns().into_iter().map(Expr::Column).collect();
        let search = plan.apply_with_subqueries(|node| {
            use LogicalPlan as P;
            // Some nodes take whole columns by position or rename them, and so count as using all of their input.
            let by_place = match node {
                P::Projection(it) => {
                    used.extend(it.expr.iter().filter(|expr| !matches!(expr, Expr::Column(_))).cloned());
                    return Ok(TreeNodeRecursion::Continue);
                }
                P::SubqueryAlias(it)
                    if it.schema.fields().iter().map(|it| it.name()).eq(it
                        .input
                        .schema()
                        .fields()
                        .iter()
                        .map(|it| it.name())) =>
                {
                    false
                }
                P::Filter(_)
                | P::Aggregate(_)
                | P::Sort(_)
                | P::Limit(_)
                | P::Join(_)
                | P::Window(_)
                | P::Extension(_)
                | P::TableScan(_) => false,
                _ => true,
            };
            used.extend(node.expressions());
            used.extend(
                node.inputs().iter().filter(|_| by_place).flat_map(|input| input.schema().columns()).map(Expr::Column),
            );
            Ok(TreeNodeRecursion::Continue)
        });
        search.map_or(Self(None), |_| Self::of_expressions(&used))
    }

    /// Adds the paths that an expression uses.
    pub fn with(self, expr: Option<&Expr>) -> Self {
        self.union(Self::of_expressions(expr))
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0.zip(other.0).map(|(own, more)| &own | &more))
    }

    /// The columns without the fields that are not used. A ROW keeps at least one, which tells whether it is NULL.
    pub(crate) fn prune(&self, schema: &SchemaRef) -> SchemaRef {
        let Some(paths) = &self.0 else { return schema.clone() };
        let paths: Vec<_> = paths.iter().map(Vec::as_slice).collect();
        Arc::new(Schema::new(
            schema.fields().iter().map(|field| pruned(field, &paths).unwrap_or(field.clone())).collect::<Fields>(),
        ))
    }
}

fn pruned(field: &FieldRef, paths: &[&[String]]) -> Option<FieldRef> {
    let rests: Vec<_> = paths.iter().filter_map(|path| path.strip_prefix(std::slice::from_ref(field.name()))).collect();
    match field.data_type() {
        _ if rests.is_empty() => None,
        DataType::Struct(fields) if rests.iter().all(|rest| !rest.is_empty()) => {
            let kept: Fields = fields.iter().filter_map(|field| pruned(field, &rests)).collect();
            let kept = if kept.is_empty() { fields.iter().take(1).cloned().collect() } else { kept };
            Some(Arc::new(field.as_ref().clone().with_data_type(DataType::Struct(kept))))
        }
        _ => Some(field.clone()),
    }
}
