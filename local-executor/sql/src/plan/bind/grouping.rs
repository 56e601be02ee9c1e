//! GROUP BY: its keys and sets, the plan that aggregates, and the select list in terms of that plan's columns.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{
    Aggregate, Expr, GroupingSet, LogicalPlan, Operator, binary_expr, cast, ident, lit, when,
};
use datafusion::sql::sqlparser::ast;
use hopgate_types::{Result, SqlError, SqlState, marked, without_marks};

use super::aggregates::CallClauses;
use super::select::{SelectColumn, check_plain, replace};
use super::{Binder, columns_of};
use crate::functions::library;
use crate::plan::apply::{lift, project};
use crate::plan::typing::Typed;

const MOST_SETS: usize = 4096;

/// The keys of GROUP BY in the order of their first mention, and each grouping set as indexes into them.
#[derive(Default)]
pub(super) struct Grouping {
    pub(super) keys: Vec<Typed>,
    pub(super) sets: Vec<Vec<usize>>,
}

pub(super) fn name_of(call: &Expr) -> String {
    match call {
        Expr::AggregateFunction(it) => it.func.name().into(),
        Expr::WindowFunction(it) => it.fun.name().into(),
        _ => "key".into(),
    }
}

/// Within GROUPING SETS the parser takes ROLLUP and CUBE for functions.
fn as_element(set: &[ast::Expr]) -> ast::Expr {
    let [ast::Expr::Function(call)] = set else { return ast::Expr::Tuple(set.into()) };
    let group = |it| if let ast::Expr::Tuple(keys) = it { keys } else { vec![it] };
    match (call.name.to_string().to_lowercase().as_str(), crate::parse::plain_arguments(call)) {
        ("rollup", Some(groups)) => ast::Expr::Rollup(groups.into_iter().map(group).collect()),
        ("cube", Some(groups)) => ast::Expr::Cube(groups.into_iter().map(group).collect()),
        _ => ast::Expr::Tuple(set.into()),
    }
}

fn too_many_sets() -> SqlError {
    SqlState::ProgramLimitExceeded.error(format!("a query may have {MOST_SETS} grouping sets"))
}

impl Grouping {
    pub(super) fn global() -> Self {
        Self { keys: Vec::new(), sets: vec![Vec::new()] }
    }

    fn place_of(&mut self, key: Typed) -> usize {
        self.keys.iter().position(|known| *known == key).unwrap_or_else(|| {
            self.keys.push(key);
            self.keys.len() - 1
        })
    }
}

impl Binder<'_> {
    /// Binds GROUP BY, or returns `None` if there is none.
    pub(super) fn grouping(&mut self, clause: &ast::GroupByExpr, items: &[SelectColumn]) -> Result<Option<Grouping>> {
        let mut grouping = Grouping::global();
        let elements = match clause {
            ast::GroupByExpr::Expressions(elements, modifiers) if modifiers.is_empty() => elements,
            ast::GroupByExpr::All(modifiers) if modifiers.is_empty() => {
                let plain = items.iter().filter(|item| check_plain(&item.value.expr, "").is_ok());
                grouping.sets = vec![plain.map(|item| grouping.place_of(item.value.clone())).collect()];
                return Ok(Some(grouping));
            }
            _ => return Err(SqlError::unsupported("a modifier after GROUP BY")),
        };
        for element in elements {
            let own = self.sets_of(element, items, &mut grouping)?;
            if own.len() * grouping.sets.len() > MOST_SETS {
                return Err(too_many_sets());
            }
            grouping.sets =
                grouping.sets.iter().flat_map(|set| own.iter().map(move |more| [&set[..], more].concat())).collect();
        }
        Ok((!elements.is_empty()).then_some(grouping))
    }

    fn sets_of(
        &mut self,
        element: &ast::Expr,
        items: &[SelectColumn],
        grouping: &mut Grouping,
    ) -> Result<Vec<Vec<usize>>> {
        let mut lists = |lists: &[Vec<ast::Expr>]| -> Result<Vec<Vec<usize>>> {
            let mut place = |key: &ast::Expr| Ok(grouping.place_of(self.group_key(key, items)?));
            lists.iter().map(|list| list.iter().map(&mut place).collect()).collect()
        };
        Ok(match element {
            ast::Expr::Rollup(groups) => {
                let groups = lists(groups)?;
                (0..=groups.len()).rev().map(|length| groups[..length].concat()).collect()
            }
            ast::Expr::Cube(groups) if groups.len() > MOST_SETS.ilog2() as usize => return Err(too_many_sets()),
            ast::Expr::Cube(groups) => {
                let groups = lists(groups)?;
                let chosen = |mask: usize| groups.iter().enumerate().filter(move |(place, _)| mask >> place & 1 == 1);
                (0..1 << groups.len())
                    .rev()
                    .map(|mask| chosen(mask).flat_map(|(_, group)| group.clone()).collect())
                    .collect()
            }
            ast::Expr::GroupingSets(sets) => {
                let each = sets.iter().map(|set| self.sets_of(&as_element(set), items, grouping));
                each.collect::<Result<Vec<_>>>()?.concat()
            }
            ast::Expr::Tuple(keys) => lists(std::slice::from_ref(keys))?,
            key => lists(&[vec![key.clone()]])?,
        })
    }

    fn group_key(&mut self, key: &ast::Expr, items: &[SelectColumn]) -> Result<Typed> {
        let key = match super::select::position(key, items.len(), "GROUP BY")? {
            Some(place) => items[place].value.clone(),
            None => self.expression(key)?,
        };
        check_plain(&key.expr, "GROUP BY").map(|()| key)
    }

    /// Aggregates `input`, and rewrites `values` over the result.
    pub(super) fn aggregate_rows(
        &self,
        input: LogicalPlan,
        grouping: Grouping,
        values: &mut [&mut Expr],
    ) -> Result<LogicalPlan> {
        let Grouping { keys, sets } = grouping;
        let is_group_id = |part: &Expr| {
            Ok(matches!(part, Expr::ScalarFunction(call) if call.name() == crate::functions::GROUP_ID.name))
        };
        let different: HashSet<BTreeSet<_>> = sets.iter().map(|set| set.iter().collect()).collect();
        if different.len() < sets.len() && values.iter().any(|it| it.exists(is_group_id).unwrap_or(true)) {
            return Err(SqlError::unsupported("GROUP_ID where a grouping set occurs twice"));
        }
        let mut calls = aggregates_in(values)?;
        // The value that stands for a key. Equal intervals may differ, so one of each group is kept.
        let mut shown = Vec::new();
        let mut key_exprs = Vec::new();
        for key in &keys {
            let compared = self.typer.equality_key(key.clone())?;
            let kept = (compared != *key)
                .then(|| CallClauses::NONE.call(&self.typer, library::aggregate("min")?, std::slice::from_ref(key)));
            let kept = kept.transpose()?.flatten().map(|it| it.expr);
            calls.extend(kept.clone().filter(|call| !calls.contains(call)));
            shown.push(kept);
            key_exprs.push(compared.expr);
        }
        let named: Vec<_> = calls.iter().map(|call| (call.clone(), marked(&name_of(call)))).collect();
        let input = lift(input, &mut key_exprs.iter_mut().chain(&mut calls).collect::<Vec<_>>(), self.lifting())?;
        let with_name = |key: Expr| if key.try_as_col().is_some() { key } else { key.alias(marked("key")) };
        let key_exprs: Vec<_> = key_exprs.into_iter().map(with_name).collect();
        let group = |set: &Vec<usize>| {
            let places = set.iter().enumerate().filter(|(index, place)| !set[..*index].contains(place));
            places.map(|(_, place)| key_exprs[*place].clone()).collect::<Vec<_>>()
        };
        let groups = match &sets[..] {
            [only] => group(only),
            _ if keys.is_empty() => return Err(SqlError::unsupported("several grouping sets with no key at all")),
            _ => vec![Expr::GroupingSet(GroupingSet::GroupingSets(sets.iter().map(group).collect()))],
        };
        let mut aggregates: Vec<_> = calls.into_iter().zip(&named).map(|(call, (_, name))| call.alias(name)).collect();
        // HAVING alone makes one group, and DataFusion needs at least one aggregate for it.
        if groups.is_empty() && aggregates.is_empty() {
            aggregates.push(datafusion::functions_aggregate::expr_fn::count(lit(1_i64)).alias(marked("count")));
        }
        let aggregate = LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(input), groups, aggregates)?);

        let column_of = |call: &Expr| named.iter().find(|(own, _)| own == call).map(|(_, name)| ident(name));
        let key_column = |place: usize| {
            let (relation, name) = key_exprs[place].qualified_name();
            Expr::Column(datafusion::common::Column::new(relation, name))
        };
        // The grouping id has a bit for each key that the set lacks. The last key has the lowest bit.
        let is_absent = |place: usize| match aggregate
            .schema()
            .columns()
            .iter()
            .position(|it| Expr::Column(it.clone()) == key_column(place))
        {
            Some(column) if sets.len() > 1 => {
                let number = cast(ident(Aggregate::INTERNAL_GROUPING_ID), DataType::Int64);
                let shifted = binary_expr(number, Operator::BitwiseShiftRight, lit((keys.len() - 1 - column) as i64));
                cast(binary_expr(shifted, Operator::BitwiseAnd, lit(1_i64)), DataType::Int32)
            }
            _ => lit(0),
        };
        for value in values {
            let whole = value.clone();
            replace(value, |part| {
                // A constant is a key only where it is a whole item.
                let is_key = |key: &Typed| key.expr == *part && (part.as_literal().is_none() || *part == whole);
                Ok(match (keys.iter().position(is_key), part) {
                    (Some(place), _) => Some(match shown[place].as_ref().and_then(column_of) {
                        Some(kept) => when(key_column(place).is_not_null(), kept).end()?,
                        None => key_column(place),
                    }),
                    (_, Expr::AggregateFunction(call)) if call.func.name() == "grouping" => {
                        let mut bits = lit(0);
                        for arg in &call.params.args {
                            let place = keys.iter().position(|key| key.expr == *arg);
                            let place = place
                                .ok_or_else(|| SqlState::GroupingError.error("GROUPING takes keys of GROUP BY"))?;
                            bits = bits * lit(2) + is_absent(place);
                        }
                        Some(bits)
                    }
                    (_, Expr::AggregateFunction(_)) => column_of(part),
                    (_, Expr::Column(column)) => {
                        let message = format!(
                            "column \"{}\" must appear in GROUP BY or be used in an aggregate function",
                            without_marks(&column.flat_name())
                        );
                        return Err(SqlState::GroupingError.error(message));
                    }
                    _ => None,
                })
            })?;
        }
        Ok(aggregate)
    }

    /// Removes duplicate rows.
    pub(super) fn distinct(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        let keys = columns_of(&rows);
        if !keys.iter().any(|key| matches!(key.data_type, DataType::Interval(_) | hopgate_types::JSONB)) {
            return Ok(LogicalPlan::Distinct(datafusion::logical_expr::Distinct::All(Arc::new(rows))));
        }
        let (names, mut values) =
            (rows.schema().columns(), keys.iter().map(|key| key.expr.clone()).collect::<Vec<_>>());
        let grouping = Grouping { sets: vec![(0..keys.len()).collect()], keys };
        let groups = self.aggregate_rows(rows, grouping, &mut values.iter_mut().collect::<Vec<_>>())?;
        project(
            groups,
            values.into_iter().zip(names).map(|(value, name)| value.alias_qualified(name.relation, name.name)),
        )
    }
}

pub(super) fn has_aggregate(value: &Expr) -> Result<bool> {
    Ok(value.exists(|part| Ok(matches!(part, Expr::AggregateFunction(_))))?)
}

/// The calls that are to be computed, in the order of their first mention.
fn aggregates_in(values: &[&mut Expr]) -> Result<Vec<Expr>> {
    let mut calls = Vec::new();
    for value in values {
        value.apply(|part| {
            let Expr::AggregateFunction(call) = part else { return Ok(TreeNodeRecursion::Continue) };
            part.apply_children(|arg| {
                Ok(check_plain(arg, "the arguments of an aggregate").map(|()| TreeNodeRecursion::Continue)?)
            })?;
            calls.extend((call.func.name() != "grouping" && !calls.contains(part)).then(|| part.clone()));
            Ok(TreeNodeRecursion::Jump)
        })?;
    }
    Ok(calls)
}
