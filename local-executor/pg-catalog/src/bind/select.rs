//! Binds and runs one SELECT: joins, grouping, `row_number()`, set-returning functions, and last the ordered output.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use datafusion::sql::sqlparser::ast::{self, Distinct, Expr as Sql, GroupByExpr, OrderByExpr, SelectItem};
use hopgate_sql::folded;
use hopgate_types::{Result, SqlState};

use super::joins::NestedLoop;
use super::{
    BoundRelation, CatalogBinder, CatalogExpr, CatalogScope, NamedColumn, Register, last_parts, uses_of, values,
};
use crate::run::{CatalogRow, CatalogRun, IndexedRows};
use crate::value::{CatalogValue, unsupported};

/// The calls in a select list that read several rows or produce several. Each has a register for its value.
#[derive(Default)]
pub(super) struct Stages<'a> {
    pub(super) aggregates: Vec<(Rc<Register>, CatalogAggregate<'a>)>,
    /// `row_number()`, with its partition and its order.
    pub(super) numbers: Vec<(Rc<Register>, Vec<CatalogExpr<'a>>, Order<'a>)>,
    /// The set-returning calls, each of which evaluates to an array.
    pub(super) sets: Vec<(Rc<Register>, CatalogExpr<'a>)>,
}

pub(super) struct CatalogAggregate<'a> {
    pub(super) args: Vec<CatalogExpr<'a>>,
    pub(super) filter: CatalogExpr<'a>,
    pub(super) order: Order<'a>,
    pub(super) is_distinct: bool,
    pub(super) fold: super::calls::Fold,
}

#[derive(Default)]
pub(super) struct Order<'a> {
    pub(super) keys: Vec<CatalogExpr<'a>>,
    options: Vec<ast::OrderByOptions>,
}

impl<'a> Order<'a> {
    pub(super) fn new(order: &[OrderByExpr], key: impl Fn(&Sql) -> Result<CatalogExpr<'a>>) -> Result<Self> {
        let keys = order.iter().map(|it| key(&it.expr)).collect::<Result<_>>()?;
        Ok(Self { keys, options: order.iter().map(|it| it.options).collect() })
    }

    pub(super) fn ascending(keys: Vec<CatalogExpr<'a>>) -> Self {
        Self { options: vec![ast::OrderByOptions::default(); keys.len()], keys }
    }

    fn sort<T>(&self, items: &mut [(Vec<CatalogValue>, T)]) {
        let compare = |((a, b), options): ((&CatalogValue, &CatalogValue), &ast::OrderByOptions)| {
            let is_of_null = a.is_null() || b.is_null();
            let descends = options.nulls_first.filter(|_| is_of_null).unwrap_or(options.asc == Some(false));
            if descends { b.cmp(a) } else { a.cmp(b) }
        };
        items.sort_by(|(a, _), (b, _)| {
            a.iter().zip(b).zip(&self.options).map(compare).fold(Ordering::Equal, Ordering::then)
        });
    }
}

/// A frame: the row in each register of a SELECT.
type RegisterRows = Vec<Option<CatalogRow>>;

struct Select<'a> {
    run: &'a CatalogRun<'a>,
    rows: NestedLoop<'a>,
    registers: Vec<Rc<Register>>,
    /// The GROUP BY keys, or `None` if the SELECT does not aggregate.
    groups: Option<Vec<CatalogExpr<'a>>>,
    having: Vec<CatalogExpr<'a>>,
    stages: Stages<'a>,
    columns: Vec<CatalogExpr<'a>>,
    order: Order<'a>,
    /// The expressions that DISTINCT compares.
    distinct: Option<Vec<CatalogExpr<'a>>>,
}

fn column_name(sql: &Sql) -> Option<String> {
    match sql {
        Sql::Identifier(name) => Some(folded(name)),
        Sql::CompoundIdentifier(parts) => parts.last().map(folded),
        Sql::CompoundFieldAccess { root, access_chain } => {
            let mut fields =
                access_chain.iter().filter_map(|it| if let ast::AccessExpr::Dot(it) = it { Some(it) } else { None });
            column_name(fields.next_back().unwrap_or(root))
        }
        Sql::Function(call) => Some(last_parts(&call.name).1),
        Sql::Nested(expr) | Sql::Collate { expr, .. } => column_name(expr),
        Sql::Cast { expr, data_type, .. } => {
            column_name(expr).or(super::casts::type_named(data_type).ok().map(|it| it.scalar.facts().name.into()))
        }
        Sql::Subquery(query) => match query.body.as_select()?.projection.first()? {
            SelectItem::UnnamedExpr(expr) => column_name(expr),
            SelectItem::ExprWithAlias { alias, .. } => Some(folded(alias)),
            _ => None,
        },
        Sql::Case { else_result, .. } => else_result.as_deref().and_then(column_name).or(Some("case".into())),
        Sql::Substring { .. } => Some("substring".into()),
        Sql::Trim { .. } => Some("btrim".into()),
        Sql::Exists { .. } => Some("exists".into()),
        Sql::Array(_) => Some("array".into()),
        _ => None,
    }
}

/// The column of the select list that a number or a bare name stands for.
fn output<'a>(sql: &Sql, outputs: &[(String, CatalogExpr<'a>)]) -> Result<Option<CatalogExpr<'a>>> {
    let found = match sql {
        Sql::Identifier(name) => outputs.iter().find(|(output, _)| *output == folded(name)),
        Sql::Value(ast::ValueWithSpan { value: ast::Value::Number(digits, _), .. }) => {
            let found = digits.parse::<usize>().ok().and_then(|number| outputs.get(number.checked_sub(1)?));
            Some(found.ok_or_else(|| SqlState::UndefinedColumn.error(format!("there is no column number {digits}")))?)
        }
        _ => None,
    };
    Ok(found.map(|(_, expr)| expr.clone()))
}

impl<'a> CatalogBinder<'a> {
    pub(super) fn select(
        &self,
        select: &ast::Select,
        order: &[OrderByExpr],
        outer: &CatalogScope<'_, 'a>,
    ) -> Result<BoundRelation<'a>> {
        if select.into.is_some() || select.top.is_some() || select.qualify.is_some() {
            return Err(unsupported("this form of SELECT"));
        }
        let (mut rows, columns) = self.from(&select.from, outer)?;
        let (stages, plain) = (RefCell::default(), CatalogScope { columns: &columns, ..outer.inner() });
        let scope = CatalogScope { stages: Some(&stages), ..plain };
        for condition in select.selection.iter().map(|sql| self.conjuncts(sql, &plain)) {
            condition?.into_iter().for_each(|condition| rows.require(condition));
        }
        let outputs = self.outputs(&select.projection, &scope)?;
        let key = |sql: &Sql| output(sql, &outputs)?.map_or_else(|| self.expr(sql, &scope), Ok);
        let groups = match &select.group_by {
            GroupByExpr::Expressions(keys, modifiers) if modifiers.is_empty() => keys.iter().map(|sql| match sql {
                Sql::Identifier(_) => self.expr(sql, &plain).or_else(|_| key(sql)),
                _ => output(sql, &outputs)?.map_or_else(|| self.expr(sql, &plain), Ok),
            }),
            other => return Err(unsupported(other)),
        };
        let groups = groups.collect::<Result<Vec<_>>>()?;
        let having = select.having.iter().map(|sql| self.condition(sql, &scope)).collect::<Result<Vec<_>>>()?;
        let distinct = match &select.distinct {
            None | Some(Distinct::All) => None,
            Some(Distinct::Distinct) => Some(outputs.iter().map(|(_, expr)| expr.clone()).collect()),
            Some(Distinct::On(keys)) => Some(keys.iter().map(key).collect::<Result<_>>()?),
        };
        let (order, stages): (_, Stages<'a>) = (Order::new(order, key)?, stages.take());
        let groups = (!groups.is_empty() || !having.is_empty() || !stages.aggregates.is_empty()).then_some(groups);
        let plain = Select::plain(self.run, rows, &outputs, order);
        Ok(Select { groups, having, stages, distinct, ..plain }.into_relation(outputs))
    }

    /// Applies ORDER BY to the rows of a UNION or of VALUES.
    pub(super) fn sorted(&self, relation: BoundRelation<'a>, order: &[OrderByExpr]) -> Result<BoundRelation<'a>> {
        let register = self.register();
        let outputs = relation.columns.iter().enumerate();
        let outputs: Vec<_> =
            outputs.map(|(index, (name, kind))| (name.clone(), CatalogExpr::column(*kind, &register, index))).collect();
        let order =
            Order::new(order, |sql| output(sql, &outputs)?.ok_or_else(|| unsupported(format!("ORDER BY {sql}"))))?;
        Ok(Select::plain(self.run, NestedLoop::scan(register, relation), &outputs, order).into_relation(outputs))
    }

    fn outputs(&self, items: &[SelectItem], scope: &CatalogScope<'_, 'a>) -> Result<Vec<(String, CatalogExpr<'a>)>> {
        let mut outputs = Vec::new();
        for item in items {
            let all = |wanted: &dyn Fn(&NamedColumn<'a>) -> bool| -> Vec<_> {
                scope.columns.iter().filter(|it| wanted(it)).map(|it| (it.name.clone(), it.expr.clone())).collect()
            };
            let more = match item {
                SelectItem::UnnamedExpr(sql) => {
                    vec![(column_name(sql).unwrap_or("?column?".into()), self.expr(sql, scope)?)]
                }
                SelectItem::ExprWithAlias { expr, alias } => vec![(folded(alias), self.expr(expr, scope)?)],
                SelectItem::Wildcard(_) => all(&|column| !column.is_merged),
                SelectItem::QualifiedWildcard(ast::SelectItemQualifiedWildcardKind::ObjectName(table), _) => {
                    all(&|column| column.table == last_parts(table).1)
                }
                other => return Err(unsupported(other)),
            };
            if more.is_empty() {
                return Err(SqlState::UndefinedTable.error(format!("{item} names no column")));
            }
            outputs.extend(more);
        }
        Ok(outputs)
    }
}

impl<'a> Select<'a> {
    fn plain(
        run: &'a CatalogRun<'a>,
        rows: NestedLoop<'a>,
        outputs: &[(String, CatalogExpr<'a>)],
        order: Order<'a>,
    ) -> Self {
        let (registers, columns) = (rows.registers(), outputs.iter().map(|(_, expr)| expr.clone()).collect());
        Self {
            run,
            rows,
            registers,
            groups: None,
            having: Vec::new(),
            stages: Stages::default(),
            columns,
            order,
            distinct: None,
        }
    }

    fn into_relation(mut self, outputs: Vec<(String, CatalogExpr<'a>)>) -> BoundRelation<'a> {
        let Stages { aggregates, numbers, sets } = &self.stages;
        self.registers.extend(aggregates.iter().map(|it| it.0.clone()).chain(numbers.iter().map(|it| it.0.clone())));
        self.registers.extend(sets.iter().map(|it| it.0.clone()));
        let exprs = (self.groups.iter().chain(&self.distinct).flatten())
            .chain(self.having.iter().chain(&self.columns).chain(&self.order.keys))
            .chain(aggregates.iter().flat_map(|(_, it)| it.args.iter().chain([&it.filter]).chain(&it.order.keys)))
            .chain(numbers.iter().flat_map(|(_, partition, order)| partition.iter().chain(&order.keys)))
            .chain(sets.iter().map(|(_, values)| values));
        let mut uses = &uses_of(exprs) | &self.rows.uses();
        uses.retain(|id| self.registers.iter().all(|register| register.id != *id));
        BoundRelation::new(outputs.into_iter().map(|(name, expr)| (name, expr.kind)).collect(), uses, move || {
            self.table()
        })
    }

    fn frame(&self) -> Result<RegisterRows> {
        self.run.spend(32 + self.registers.len() * size_of::<CatalogRow>())?;
        Ok(self.registers.iter().map(|register| register.row.borrow().clone()).collect())
    }

    fn enter(&self, frame: &RegisterRows) {
        self.registers.iter().zip(frame).for_each(|(register, row)| register.set(row.clone()));
    }

    fn table(&self) -> Result<Rc<IndexedRows>> {
        let mut frames = Vec::new();
        self.rows.each(self.run, &mut || self.frame().map(|frame| frames.push(frame)))?;
        if let Some(keys) = &self.groups {
            frames = self.grouped(keys, frames)?;
        }
        for (register, partition, order) in &self.stages.numbers {
            for places in self.partitions(partition, &frames)? {
                for ((_, place), number) in self.ordered(order, places, &frames)?.into_iter().zip(1_i64..) {
                    self.enter(&frames[place]);
                    register.set(Some([number.into()].into()));
                    frames[place] = self.frame()?;
                }
            }
        }
        let mut rows = Vec::new();
        for frame in &frames {
            self.enter(frame);
            let sets = self.stages.sets.iter().map(|(_, values)| values.get()).collect::<Result<Vec<_>>>()?;
            for index in 0..sets.iter().map(|set| set.items().len()).max().unwrap_or(1) {
                for ((register, _), set) in self.stages.sets.iter().zip(&sets) {
                    register.set(set.items().get(index).map(|value| [value.clone()].into()));
                }
                let row = self.run.row(self.columns.iter().map(CatalogExpr::get))?;
                rows.push((values(&self.order.keys)?, (self.distinct.as_deref().map(values).transpose()?, row)));
            }
        }
        self.order.sort(&mut rows);
        let mut seen = HashSet::new();
        let rows = rows.into_iter().filter_map(|(_, (key, row))| key.is_none_or(|key| seen.insert(key)).then_some(row));
        Ok(IndexedRows::new(rows.collect()))
    }

    /// Groups the indexes of the frames by the values of `keys`.
    fn partitions(&self, keys: &[CatalogExpr<'a>], frames: &[RegisterRows]) -> Result<Vec<Vec<usize>>> {
        let (mut partitions, mut known) = (Vec::new(), HashMap::new());
        for (place, frame) in frames.iter().enumerate() {
            self.enter(frame);
            let index = *known.entry(values(keys)?).or_insert(partitions.len());
            partitions.resize_with(partitions.len().max(index + 1), Vec::new);
            partitions[index].push(place);
        }
        Ok(partitions)
    }

    fn ordered(
        &self,
        order: &Order<'a>,
        places: Vec<usize>,
        frames: &[RegisterRows],
    ) -> Result<Vec<(Vec<CatalogValue>, usize)>> {
        let keyed = places.into_iter().map(|place| {
            self.enter(&frames[place]);
            Ok((values(&order.keys)?, place))
        });
        let mut keyed = keyed.collect::<Result<Vec<_>>>()?;
        order.sort(&mut keyed);
        Ok(keyed)
    }

    fn aggregate(
        &self,
        aggregate: &CatalogAggregate<'a>,
        places: &[usize],
        frames: &[RegisterRows],
    ) -> Result<CatalogValue> {
        let (mut rows, mut seen) = (Vec::new(), HashSet::new());
        for (_, place) in self.ordered(&aggregate.order, places.into(), frames)? {
            self.enter(&frames[place]);
            if aggregate.filter.get()?.is_true()
                && let args = self.run.row(aggregate.args.iter().map(CatalogExpr::get))?
                && (!aggregate.is_distinct || seen.insert(args.clone()))
            {
                rows.push(args.to_vec());
            }
        }
        (aggregate.fold)(&rows).ok_or_else(super::operators::out_of_range)
    }

    /// A frame for each group that passes HAVING.
    fn grouped(&self, keys: &[CatalogExpr<'a>], frames: Vec<RegisterRows>) -> Result<Vec<RegisterRows>> {
        let groups = if keys.is_empty() { vec![(0..frames.len()).collect()] } else { self.partitions(keys, &frames)? };
        let (mut kept, nothing) = (Vec::new(), vec![None; self.registers.len()]);
        for places in groups {
            let results = self.stages.aggregates.iter().map(|(_, it)| self.aggregate(it, &places, &frames));
            let results = results.collect::<Result<Vec<_>>>()?;
            // A column outside an aggregate must be the same throughout its group, or it has no one value.
            let mut shown = HashSet::new();
            for frame in places.iter().map(|place| &frames[*place]).chain(places.is_empty().then_some(&nothing)) {
                self.enter(frame);
                for ((register, _), result) in self.stages.aggregates.iter().zip(&results) {
                    register.set(Some([result.clone()].into()));
                }
                let passes = values(&self.having)?.iter().all(CatalogValue::is_true);
                shown.insert(if passes { Some([values(&self.columns)?, values(&self.order.keys)?]) } else { None });
            }
            if shown.len() > 1 {
                return Err(SqlState::GroupingError.error("a column must be in GROUP BY, or inside an aggregate"));
            }
            if !shown.contains(&None) {
                kept.push(self.frame()?);
            }
        }
        Ok(kept)
    }
}
