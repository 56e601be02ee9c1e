//! Binds one SELECT, in the order in which SQL computes it: FROM, WHERE, GROUP BY, HAVING, OVER, the select list,
//! DISTINCT and ORDER BY.

use std::collections::HashSet;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, UnnestOptions};
use datafusion::logical_expr::expr::Sort;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident, lit};
use datafusion::sql::sqlparser::ast::{self, SelectItem};
use hopgate_types::{Result, SqlError, SqlState, marked};

use super::functions::list_under;
use super::grouping::{Grouping, has_aggregate};
use super::over::{Over, named};
use super::{Binder, Relation, columns_of, refuse_any, syntax_error};
use crate::folded;
use crate::parse::item_name;
use crate::plan::apply::{Lifting, filter, lift, project};
use crate::plan::typing::Typed;

/// One column of a select list.
pub(super) struct SelectColumn {
    pub(super) name: String,
    pub(super) value: Typed,
}

/// The clauses after FROM and WHERE, over the columns of FROM.
struct SelectClauses {
    items: Vec<SelectColumn>,
    grouping: Option<Grouping>,
    having: Option<Expr>,
    qualify: Option<Expr>,
    order: Vec<Typed>,
    distinct_on: Vec<Typed>,
}

/// Replaces the subexpressions for which `by` returns a value, from the top down.
pub(super) fn replace(value: &mut Expr, by: impl Fn(&Expr) -> Result<Option<Expr>>) -> Result<()> {
    let step =
        |part| Ok(by(&part)?.map_or(Transformed::no(part), |it| Transformed::new(it, true, TreeNodeRecursion::Jump)));
    *value = std::mem::take(value).transform_down(step)?.data;
    Ok(())
}

pub(super) fn check_no_over(value: &Expr, place: &str) -> Result<()> {
    if value.exists(|part| Ok(matches!(part, Expr::WindowFunction(_))))? {
        return Err(SqlState::GroupingError
            .error(format!("OVER is not allowed in {place}"))
            .with_hint("Compute it in a subquery."));
    }
    Ok(())
}

/// Fails if the value has an aggregate or an OVER call.
pub(super) fn check_plain(value: &Expr, place: &str) -> Result<()> {
    if has_aggregate(value)? {
        return Err(SqlState::GroupingError
            .error(format!("an aggregate is not allowed in {place}"))
            .with_hint("Compute it in a subquery."));
    }
    check_no_over(value, place)
}

/// The index in the select list that a positional key such as `ORDER BY 2` refers to.
pub(super) fn position(key: &ast::Expr, items: usize, clause: &str) -> Result<Option<usize>> {
    let ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(digits, _), .. }) = key else {
        return Ok(None);
    };
    let place = digits.parse::<usize>().ok().and_then(|it| it.checked_sub(1)).filter(|place| *place < items);
    place
        .map(Some)
        .ok_or_else(|| SqlState::UndefinedColumn.error(format!("{clause} position {digits} is not in the select list")))
}

/// Aliases `value` to a name that is not in `taken`, and that is displayed as `name`.
pub(super) fn named_as(value: Expr, name: &str, taken: &mut HashSet<String>) -> Expr {
    match value.try_as_col() {
        _ if !taken.insert(name.into()) => value.alias(marked(name)),
        Some(column) if column.name == name => value,
        _ => value.alias(name),
    }
}

impl Binder<'_> {
    pub(super) fn lifting(&self) -> Lifting {
        if self.is_stream() { Lifting::ForStream } else { Lifting::Early }
    }

    /// Binds FROM and WHERE.
    pub(super) fn filtered(&mut self, select: &ast::Select) -> Result<Relation> {
        let Relation { plan, mut scope } = self.from(&select.from)?;
        let Some(condition) = &select.selection else { return Ok(Relation { plan, scope }) };
        let condition = self.within(&mut scope, |binder| binder.expression(condition))?;
        let condition = self.typer.condition(condition, "WHERE")?;
        check_plain(&condition, "WHERE")?;
        Ok(Relation { plan: filter(plan, condition, self.lifting())?, scope })
    }

    pub(super) fn select(&mut self, select: &ast::Select, order: &[ast::OrderByExpr]) -> Result<LogicalPlan> {
        refuse_any([
            (select.into.is_some(), "SELECT … INTO"),
            (select.top.is_some(), "TOP"),
            (select.exclude.is_some(), "EXCLUDE"),
            (!select.lateral_views.is_empty(), "LATERAL VIEW"),
            (select.prewhere.is_some(), "PREWHERE"),
            (!select.connect_by.is_empty(), "CONNECT BY"),
            (!select.cluster_by.is_empty(), "CLUSTER BY"),
            (!select.distribute_by.is_empty(), "DISTRIBUTE BY"),
            (!select.sort_by.is_empty(), "SORT BY"),
            (select.value_table_mode.is_some(), "SELECT AS"),
        ])?;
        let Relation { mut plan, mut scope } = self.filtered(select)?;
        let SelectClauses { mut items, grouping, mut having, mut qualify, order: mut keys, mut distinct_on } =
            self.within(&mut scope, |binder| binder.clauses(select, order))?;

        let mut values: Vec<_> =
            items.iter_mut().map(|item| &mut item.value.expr).chain(&mut having).chain(&mut qualify).collect();
        values.extend(keys.iter_mut().chain(&mut distinct_on).map(|key| &mut key.expr));
        let aggregates = values
            .iter()
            .try_fold(select.having.is_some(), |any, value| Ok::<_, SqlError>(any || has_aggregate(value)?))?;
        let mut gaps = None;
        if let Some(mut grouping) = grouping.or_else(|| aggregates.then(Grouping::global)) {
            gaps = self.gap_filling(&plan, &mut grouping, &mut values)?;
            values.extend(gaps.iter_mut().flat_map(|it| &mut it.keys));
            plan = self.aggregate_rows(plan, grouping, &mut values)?;
        }
        if let Some(condition) = having {
            plan = check_no_over(&condition, "HAVING").and_then(|()| filter(plan, condition, self.lifting()))?;
        }
        let mut values: Vec<_> = items.iter_mut().map(|item| &mut item.value.expr).chain(&mut qualify).collect();
        values.extend(keys.iter_mut().chain(&mut distinct_on).map(|key| &mut key.expr));
        if let Some(gaps) = gaps {
            plan = self.fill_gaps(plan, gaps, &mut values)?;
        }
        plan = self.compute_over(plan, &mut values)?;
        if let Some(condition) = qualify {
            plan = filter(plan, condition, self.lifting())?;
        }
        let mut values: Vec<_> = items
            .iter_mut()
            .map(|item| &mut item.value)
            .chain(&mut keys)
            .chain(&mut distinct_on)
            .map(|it| &mut it.expr)
            .collect();
        plan = unnest(lift(plan, &mut values, self.lifting())?, &mut values)?;
        self.finish(plan, items, (keys, order), select.distinct == Some(ast::Distinct::Distinct), distinct_on)
    }

    fn clauses(&mut self, select: &ast::Select, order: &[ast::OrderByExpr]) -> Result<SelectClauses> {
        let mut windows = Vec::new();
        for ast::NamedWindowDefinition(name, window) in &select.named_window {
            let spec = match window {
                ast::NamedWindowExpr::WindowSpec(spec) => spec.clone(),
                ast::NamedWindowExpr::NamedWindow(other) => named(other),
            };
            windows.push((folded(name), self.completed(&spec, &windows)?));
        }
        self.scopes.last_mut().into_iter().for_each(|scope| scope.windows.clone_from(&windows));
        let mut items = Vec::new();
        select.projection.iter().try_for_each(|item| self.add_items(item, &mut items))?;
        let aliases =
            select.projection.iter().any(|item| matches!(item, SelectItem::ExprWithAlias { .. })) || !order.is_empty();
        if let Some(scope) = self.scopes.last_mut().filter(|_| aliases) {
            scope.aliases = items.iter().map(|item| (item.name.clone(), item.value.clone())).collect();
        }
        let grouping = self.grouping(&select.group_by, &items)?;
        let mut condition = |clause: &Option<ast::Expr>, name| {
            clause.as_ref().map(|it| self.expression(it).and_then(|it| self.typer.condition(it, name))).transpose()
        };
        let (having, qualify) = (condition(&select.having, "HAVING")?, condition(&select.qualify, "QUALIFY")?);
        let is_flink = !self.typer.is_postgres();
        self.scopes.last_mut().into_iter().for_each(|scope| scope.aliases_come_first = is_flink);
        let order = order.iter().map(|key| self.order_key(&key.expr, &items)).collect::<Result<_>>()?;
        let on = if let Some(ast::Distinct::On(keys)) = &select.distinct { &keys[..] } else { &[] };
        let distinct_on = on.iter().map(|key| self.order_key(key, &items)).collect::<Result<_>>()?;
        Ok(SelectClauses { items, grouping, having, qualify, order, distinct_on })
    }

    fn add_items(&mut self, item: &SelectItem, items: &mut Vec<SelectColumn>) -> Result<()> {
        let (qualifier, options) = match item {
            SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => {
                let name =
                    if let SelectItem::ExprWithAlias { alias, .. } = item { folded(alias) } else { item_name(expr) };
                items.push(SelectColumn { name, value: self.expression(expr)? });
                return Ok(());
            }
            SelectItem::Wildcard(options) => (Vec::new(), options),
            SelectItem::QualifiedWildcard(ast::SelectItemQualifiedWildcardKind::ObjectName(table), options) => {
                (table.0.iter().filter_map(|part| part.as_ident()).map(folded).collect(), options)
            }
            other => return Err(SqlError::unsupported(format!("the select item {other}"))),
        };
        refuse_any([(!options.to_string().is_empty(), "a clause after *")])?;
        let (before, columns) = (items.len(), self.scopes.last().into_iter().flat_map(|scope| &scope.columns));
        items.extend(
            columns
                .filter(|it| it.is_of(&qualifier))
                .map(|it| SelectColumn { name: it.name.clone(), value: it.value.clone() }),
        );
        match &qualifier[..] {
            _ if items.len() > before => Ok(()),
            [] => Err(syntax_error("SELECT * needs a table")),
            table => Err(SqlState::UndefinedTable.error(format!("table \"{}\" is not in FROM", table.join(".")))),
        }
    }

    /// Binds a key of ORDER BY, where a bare name means a select item before it means a table's column.
    pub(super) fn order_key(&mut self, key: &ast::Expr, items: &[SelectColumn]) -> Result<Typed> {
        if let Some(place) = position(key, items.len(), "ORDER BY")? {
            return Ok(items[place].value.clone());
        }
        let name = if let ast::Expr::Identifier(name) = key { Some(folded(name)) } else { None };
        let mut named = items.iter().filter(|item| Some(&item.name) == name.as_ref());
        match named.next() {
            Some(first) if named.any(|other| other.value != first.value) => {
                Err(SqlState::AmbiguousColumn.error(format!("ORDER BY \"{}\" is ambiguous", first.name)))
            }
            Some(first) => Ok(first.value.clone()),
            None => self.expression(key),
        }
    }

    /// Computes the select list. Keys of ORDER BY and DISTINCT ON that it lacks are added as temporary columns.
    pub(super) fn finish(
        &self,
        input: LogicalPlan,
        items: Vec<SelectColumn>,
        (keys, order): (Vec<Typed>, &[ast::OrderByExpr]),
        is_distinct: bool,
        distinct_on: Vec<Typed>,
    ) -> Result<LogicalPlan> {
        let (shown, mut taken) = (items.len(), HashSet::new());
        let mut values: Vec<_> = items.iter().map(|item| item.value.expr.clone()).collect();
        let mut named: Vec<_> =
            items.into_iter().map(|item| named_as(item.value.expr, &item.name, &mut taken)).collect();
        let mut place_of = |key: Typed| {
            values.iter().position(|value| *value == key.expr).unwrap_or_else(|| {
                named.push(key.expr.clone().alias(marked("key")));
                values.push(key.expr);
                values.len() - 1
            })
        };
        let [keys, distinct_on] =
            [keys, distinct_on].map(|keys| keys.into_iter().map(&mut place_of).collect::<Vec<_>>());
        if is_distinct && named.len() > shown {
            return Err(SqlState::UndefinedColumn
                .error("with SELECT DISTINCT, the keys of ORDER BY must be in the select list"));
        }
        let mut plan = project(input, named)?;
        let columns = columns_of(&plan);
        let key = |place: &usize| self.key(columns[*place].clone());
        let sorts = keys.iter().zip(order).map(|(place, given)| Ok(self.sorted(key(place)?, &given.options)));
        let sorts: Vec<Sort> = sorts.collect::<Result<Vec<_>>>()?.concat();
        if is_distinct {
            plan = self.distinct(plan)?;
        } else if !distinct_on.is_empty() {
            let number = marked("row_number");
            let partition = distinct_on.iter().map(|place| Ok(key(place)?.expr)).collect::<Result<_>>()?;
            let numbered = LogicalPlanBuilder::new(plan)
                .window([Over::new(partition, sorts.clone()).row_number()?.alias(&number)])?;
            plan = numbered.filter(ident(number).eq(lit(1_u64)))?.build()?;
        }
        if !sorts.is_empty() {
            plan = LogicalPlan::Sort(datafusion::logical_expr::Sort { expr: sorts, input: plan.into(), fetch: None });
        }
        if plan.schema().fields().len() > shown {
            plan = project(plan, columns.into_iter().take(shown).map(|column| column.expr))?;
        }
        Ok(plan)
    }
}

/// Unnests the set-returning calls in `values` into a row for each item. Several calls run side by side.
pub(super) fn unnest(input: LogicalPlan, values: &mut [&mut Expr]) -> Result<LogicalPlan> {
    let mut lists: Vec<(Expr, String)> = Vec::new();
    for value in values.iter() {
        value.apply(|part| {
            // The innermost come first, since the others need their items.
            if let Some(list) = list_under(part)
                && !list.exists(|inner| Ok(list_under(inner).is_some()))?
                && lists.iter().all(|(known, _)| known != list)
            {
                lists.push((list.clone(), marked("item")));
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    if lists.is_empty() {
        return Ok(input);
    }
    for value in values.iter_mut() {
        replace(value, |part| {
            Ok(lists.iter().find(|(list, _)| Some(list) == list_under(part)).map(|(_, name)| ident(name)))
        })?;
    }
    let own = columns_of(&input).into_iter().map(|column| column.expr);
    let beside = project(input, own.chain(lists.iter().map(|(list, name)| list.clone().alias(name))))?;
    let (names, options) =
        (lists.iter().map(|(_, name)| Column::from_name(name)), UnnestOptions::new().with_preserve_nulls(false));
    unnest(LogicalPlanBuilder::new(beside).unnest_columns_with_options(names.collect(), options)?.build()?, values)
}
