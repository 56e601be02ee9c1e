//! Binds a subquery of WITH RECURSIVE that reads itself: a first query, UNION, and one that reads the last round's
//! rows.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{self, SetExpr, SetOperator, SetQuantifier};
use hopgate_exec::Opaque;
use hopgate_types::numeric::NUMERIC;
use hopgate_types::{Result, SqlState, marked, type_name, without_marks};

use super::queries::{QueryDestination, renamed};
use super::{Binder, columns_of, refuse_any, syntax_error};
use crate::folded;
use crate::plan::apply::{is_correlated, project};
use crate::plan::typing::Typed;

/// How often a part of a query names the table `name`.
fn readings(part: &impl ast::Visit, name: &str) -> usize {
    let mut count = 0;
    let _ = ast::visit_relations(part, |table| {
        count += usize::from(matches!(&table.0[..], [only] if only.as_ident().is_some_and(|it| folded(it) == name)));
        ControlFlow::<()>::Continue(())
    });
    count
}

impl Binder<'_> {
    /// The subquery's rows, or `None` if it does not read itself.
    pub(super) fn recursive(&mut self, named: &ast::Cte) -> Result<Option<LogicalPlan>> {
        let (name, query) = (folded(&named.alias.name), &named.query);
        let invalid = |why: &str| SqlState::InvalidRecursion.error(format!("the recursive query \"{name}\" {why}"));
        let (first, next, is_distinct) = match (readings(query, &name), query.body.as_ref()) {
            (0, _) => return Ok(None),
            (1, SetExpr::SetOperation { op: SetOperator::Union, set_quantifier, left, right })
                if readings(right, &name) == 1 =>
            {
                (left, right, *set_quantifier != SetQuantifier::All)
            }
            _ => return Err(invalid("must be a UNION of which only the last query reads it, and only once")),
        };
        refuse_any([
            (self.is_stream(), "WITH RECURSIVE in a stream"),
            (query.order_by.is_some() || query.limit_clause.is_some(), "ORDER BY or LIMIT in a recursive query"),
            (query.with.is_some(), "WITH at the start of a recursive query"),
        ])?;
        let first = renamed(self.body(first, QueryDestination::default())?, &named.alias)?;
        // A literal has no more digits than it is written with, and later rounds need more.
        let widened = |value: Typed| match self.typer.settled(value)?.data_type {
            DataType::Decimal128(..) => Ok(NUMERIC),
            DataType::Timestamp(_, zone) => {
                Ok(DataType::Timestamp(datafusion::arrow::datatypes::TimeUnit::Microsecond, zone))
            }
            own => Ok(own),
        };
        let types = columns_of(&first).into_iter().map(widened).collect::<Result<Vec<_>>>()?;
        let fields = first.schema().fields().iter().zip(&types);
        let fields: Vec<_> =
            fields.map(|(it, to)| Field::new(marked(&without_marks(it.name())), to.clone(), true)).collect();
        let (table, schema) = (marked(&name), Arc::new(Schema::new(fields)));
        let last_round = provider_as_source(Arc::new(CteWorkTable::new(&table, schema.clone())));
        let bare = datafusion::common::TableReference::bare(table.as_str());
        self.named_queries.push((name.clone(), LogicalPlanBuilder::scan(bare, last_round, None)?.build()?));
        let next = self.body(next, QueryDestination::default());
        self.named_queries.pop();
        let next = next?;
        if next.schema().fields().len() != types.len() {
            return Err(syntax_error("each query of UNION must have the same number of columns"));
        }
        refuse_any([(is_correlated(&first)? || is_correlated(&next)?, "a recursive query that reads an outer query")])?;
        let aligned = |rows: LogicalPlan| {
            let values = columns_of(&rows).into_iter().zip(schema.fields()).map(|(value, field)| {
                let to = field.data_type();
                if self.typer.merged_type(&[Typed::new(value.expr.clone(), to.clone()), value.clone()])? != *to {
                    let (column, wider) = (without_marks(field.name()), type_name(&value.data_type));
                    return Err(SqlState::DatatypeMismatch
                        .error(format!(
                            "column \"{column}\" of \"{name}\" is {} at first, and later {wider}",
                            type_name(to)
                        ))
                        .with_hint("Cast it in the first query."));
                }
                // The optimizer must take a value of the first round neither for a constant nor for one that is never
                // NULL.
                Ok(Opaque::Nullable.around(self.typer.cast(value, to)?.expr).alias(field.name()))
            });
            project(rows.clone(), values.collect::<Result<Vec<_>>>()?)
        };
        Ok(Some(
            LogicalPlanBuilder::new(aligned(first)?).to_recursive_query(table, aligned(next)?, is_distinct)?.build()?,
        ))
    }
}
