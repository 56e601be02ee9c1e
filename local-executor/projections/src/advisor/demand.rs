//! What one aggregate of a query needs from its tables. Advice on which projections to create is based on this.

use std::collections::BTreeSet;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, LogicalPlan, Operator, ident};
use hopgate_exec::can_fail;
use hopgate_types::time::{TimeRanges, Zone};
use hopgate_types::{Convert, Result, call_of, quote, without_marks};
use uuid::Uuid;

use crate::definition::{
    Dimension, JoinGraph, QueryShape, ShapeDepth, Star, dimension_of, is_marker, is_of_input, replace_columns,
};
use crate::{ProjectionDefinition, UnboundTable};

/// An aggregate of a query, normalized to expressions over one table, or over a fact table and its dimensions.
#[derive(Debug, Clone)]
pub struct AggregateDemand {
    pub table: Uuid,
    graph: JoinGraph,
    shape: QueryShape,
    dimensions: Vec<Dimension>,
    /// What SQL calls the fact table and then each dimension. It is empty if there are no dimensions.
    aliases: Vec<String>,
    /// The same aggregate with its joins below the slices, if a projection can have those.
    pub joined: Option<Box<Self>>,
}

/// The joins of a candidate projection, as SQL.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct JoinClauses {
    /// The fact table's alias, with AS.
    pub alias: String,
    /// For each dimension: the join's keyword, the table, and its alias with ON.
    pub joins: Vec<(&'static str, Uuid, String)>,
}

impl AggregateDemand {
    /// The aggregates of an analyzed plan that a projection might answer.
    pub fn all_in(plan: &LogicalPlan) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        plan.apply_with_subqueries(|node| {
            if let LogicalPlan::Aggregate(aggregate) = node {
                let tables = UnboundTable::all_in(&aggregate.input)?.into_iter().filter(|it| it.via.is_none());
                let joined = Star::of(aggregate).ok().filter(|it| it.fact.via.is_none()).and_then(Self::of_star);
                let mut tables = joined.iter().map(|it| it.table).chain(tables.map(|it| it.table));
                let own = tables.find_map(|table| Self::of_table(aggregate, table));
                found.extend(own.map(|own| Self { joined: joined.map(Box::new), ..own }));
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(found)
    }

    fn of_table(aggregate: &Aggregate, table: Uuid) -> Option<Self> {
        let graph = JoinGraph::of(aggregate, ShapeDepth::Table(table)).ok()?;
        let shape = graph.rooted_at(table).ok()?.swap_remove(0).into_shape().ok()?;
        Some(Self { table, graph, shape, dimensions: Vec::new(), aliases: Vec::new(), joined: None })
    }

    fn of_star(Star { graph, fact, dimensions, shape }: Star) -> Option<Self> {
        let mut aliases = vec![fact.traits.name.clone()];
        for name in dimensions.iter().map(Dimension::name) {
            let mut free = std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name}_{number}")));
            aliases.push(free.find(|it| !aliases.contains(it))?);
        }
        (!dimensions.is_empty()).then_some(Self { table: fact.table, graph, shape, dimensions, aliases, joined: None })
    }

    /// The one aggregate of a plan that has this one's joins, with its expressions ready to compare.
    pub fn alike_in(&self, plan: &LogicalPlan) -> Option<Self> {
        let mut lowest = None;
        let search = plan.apply(|node| {
            lowest = if let LogicalPlan::Aggregate(aggregate) = node { Some(aggregate) } else { lowest };
            Ok(TreeNodeRecursion::Continue)
        });
        let own = search.ok().and(Self::of_table(lowest?, self.table))?;
        if self.dimensions.is_empty() {
            return Some(own);
        }
        let star = Star::around(&own.graph, own.graph.rooted_at(self.table).ok()?.swap_remove(0)).ok()?;
        Some(Self::of_star(star).unwrap_or(own))
    }

    /// Whether two expressions are the same but for the order in which their dimensions are joined.
    pub fn are_alike(a: &Expr, b: &Expr) -> bool {
        let unnumbered =
            |expr: &Expr| replace_columns(expr.clone(), |column| Some(ident(without_marks(&column.name)))).ok();
        unnumbered(a) == unnumbered(b)
    }

    /// `None` if a join has more than equalities of columns.
    pub fn join_clauses(&self) -> Option<JoinClauses> {
        let joins = self.dimensions.iter().map(|dimension| {
            let keys = dimension.outer_keys.iter().zip(&dimension.inner_keys);
            let on = keys.map(|(outer, inner)| Some(format!("{} = {}", self.key_text(outer)?, self.key_text(inner)?)));
            let on = on.collect::<Option<Vec<_>>>().filter(|_| dimension.conditions.is_empty())?.join(" AND ");
            let rest = format!("AS {} ON {on}", quote(&self.aliases[dimension.index + 1]));
            Some((if dimension.is_left { "LEFT JOIN" } else { "JOIN" }, dimension.source.table, rest))
        });
        let alias = self.aliases.first().map(|it| format!(" AS {}", quote(it))).unwrap_or_default();
        Some(JoinClauses { alias, joins: joins.collect::<Option<_>>()? })
    }

    fn key_text(&self, key: &Expr) -> Option<String> {
        match (key, call_of::<Convert>(key)) {
            (Expr::Cast(cast), _) => self.path(&cast.expr),
            (_, Some((convert, time))) if *convert.to() == DataType::Date32 => {
                Some(format!("CAST({} AS DATE)", self.path(time)?))
            }
            _ => self.path(key),
        }
    }

    /// The SQL for a column of the only table or the fact table.
    pub fn own_column(&self, name: &str) -> String {
        self.aliases.first().map_or(quote(name), |table| format!("{}.{}", quote(table), quote(name)))
    }

    /// A column or a nested field, as SQL text.
    fn path(&self, expr: &Expr) -> Option<String> {
        match expr {
            Expr::Column(column) if is_of_input(column) && !is_marker(expr) => Some(match dimension_of(&column.name) {
                Some(index) => format!(
                    "{}.{}",
                    quote(&self.aliases[index + 1]),
                    quote(&self.dimensions[index].own_name(&column.name))
                ),
                None => self.own_column(&column.name),
            }),
            Expr::ScalarFunction(call) if call.name() == "get_field" => {
                let fields = call.args[1..].iter().map(|it| it.as_literal()?.try_as_str()?.map(quote));
                Some([self.path(&call.args[0])].into_iter().chain(fields).collect::<Option<Vec<_>>>()?.join("."))
            }
            _ => None,
        }
    }

    pub fn groups(&self) -> Vec<&Expr> {
        self.shape.keys()
    }

    pub fn aggregates(&self) -> impl Iterator<Item = Expr> {
        self.shape.aggregates.iter().cloned().map(Expr::AggregateFunction)
    }

    /// Whether one bad row can make an expression fail, as a cast of text or a division can. An overflow does not
    /// count.
    pub fn fails_on_some_rows(&self, expr: &Expr) -> bool {
        let schema = self.shape.input.schema();
        let is_text = |part: &Expr| part.as_literal().is_none() && part.get_type(schema).is_ok_and(|it| it.is_string());
        let is_risky = |part: &Expr| match part {
            Expr::Cast(cast) => is_text(&cast.expr),
            Expr::BinaryExpr(it) => matches!(it.op, Operator::Divide | Operator::Modulo),
            Expr::ScalarFunction(call) => {
                let has_domain =
                    ["divide", "div", "mod", "ln", "log", "sqrt", "power"].iter().any(|it| call.name().ends_with(it));
                let reads_text = call.args.iter().any(is_text) && (call.name().contains("cast") || !is_text(part));
                reads_text || has_domain && call.args.last().is_some_and(|it| it.as_literal().is_none())
            }
            _ => false,
        };
        expr.exists(|part| Ok(is_risky(part) && can_fail(part, schema))).unwrap_or(true)
    }

    /// The time expression that the aggregate's windows are over, if it has windows.
    pub fn window(&self) -> Option<&Expr> {
        self.shape.window.as_ref().map(|(_, time)| time)
    }

    /// The conditions of the WHERE clause and of the joins.
    pub fn conditions(&self) -> impl Iterator<Item = &Expr> {
        let QueryShape { row_filter, late_filter, joins, .. } = &self.shape;
        row_filter.iter().chain(late_filter).chain(joins.iter().filter_map(|join| join.on.as_ref()))
    }

    /// The columns and nested fields that `expr` reads, as SQL text. The subexpression `besides` is skipped.
    pub fn columns_in(&self, expr: &Expr, besides: Option<&Expr>) -> BTreeSet<String> {
        let mut found = BTreeSet::new();
        // The closure never fails.
        let _ = expr.apply(|part| {
            let own = self.path(part).filter(|_| Some(part) != besides);
            let goes_on = own.is_none() && Some(part) != besides;
            found.extend(own);
            Ok(if goes_on { TreeNodeRecursion::Continue } else { TreeNodeRecursion::Jump })
        });
        found
    }
}

impl ProjectionDefinition {
    /// The time ranges that `question` asks for, if the slices can answer it for a connection in `zone`.
    pub fn answers(&self, question: &AggregateDemand, zone: &Zone) -> Option<TimeRanges> {
        let fit = (self.zone == *zone || !self.follows_zone).then(|| self.fit(&question.graph, zone).ok()).flatten();
        fit.map(|(_, matched)| matched.asked.times)
    }
}
