//! Plans GROUP BY: as a window aggregate if the keys include both bounds of a window, and otherwise as an updating one.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{DFSchema, DFSchemaRef, ScalarValue, TableReference};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, GroupingSet, LogicalPlan, ident, lit, when};
use hopgate_aggregates::{Decomposition, PartialAggregate, RetractableCalls, decompose_aggregate};
use hopgate_exec::{KeyEncoder, Window, compile};
use hopgate_sql::SessionWindow;
use hopgate_types::time::MILLISECOND;
use hopgate_types::{Result, type_name};

use super::roles::{TimeAttribute, lacking};
use super::{PlannedStream, StreamPlanner, inline, listed, refused, see_through, types};
use crate::operators::{GroupAggregate, KeyedAggregation, SessionAggregate, TimeDomain, Transform, WindowAggregate};

/// Aggregate calls, decomposed into retractable accumulators and the expressions that finish them.
#[derive(Default)]
pub(super) struct DecomposedAggregates {
    pub(super) calls: RetractableCalls,
    /// The columns that `calls` produce. `finished` computes each original aggregate from these columns.
    pub(super) columns: Vec<(String, DataType)>,
    pub(super) finished: Vec<Expr>,
}

/// An aggregate's decomposition, if each of its partial aggregates has a kind of streaming state.
fn with_state(aggregate: &AggregateFunction, schema: &DFSchema, retracts: bool) -> Result<Option<Decomposition>> {
    let Some(parts) = decompose_aggregate(aggregate, schema)? else { return Ok(None) };
    for partial in &parts.partials {
        if partial.state_kind(schema, retracts)?.is_none() {
            return Ok(None);
        }
    }
    Ok(Some(parts))
}

impl DecomposedAggregates {
    pub(super) fn new(aggregates: &[AggregateFunction], schema: &DFSchema, retracts: bool) -> Result<Self> {
        let (mut all, mut known) = (Self::default(), Vec::<(PartialAggregate, Expr)>::new());
        for aggregate in aggregates {
            let Some(parts) = with_state(aggregate, schema, retracts)? else {
                let data_type = all.calls.add_function(aggregate, schema, retracts)?;
                let column = all.column(aggregate.func.name(), data_type);
                all.finished.push(column);
                continue;
            };
            for partial in &parts.partials {
                if known.iter().all(|(own, _)| own != partial) {
                    let data_type = all.calls.add_partial(partial, schema, retracts)?;
                    known.push((partial.clone(), all.column(partial.label(), data_type)));
                }
            }
            let columns = parts
                .partials
                .iter()
                .filter_map(|partial| Some(known.iter().find(|(own, _)| own == partial)?.1.clone()));
            all.finished.push(parts.finish.apply(columns.collect()));
        }
        Ok(all)
    }

    fn column(&mut self, label: &str, data_type: DataType) -> Expr {
        let name = format!("{label}_{}\u{1f}", self.columns.len() + 1);
        self.columns.push((name.clone(), data_type));
        ident(name)
    }

    pub(super) fn layout(&self) -> String {
        listed(self.columns.iter().map(|(name, data_type)| format!("{name} {}", type_name(data_type))))
    }

    /// Builds a schema of the `first` columns, followed by the columns that the calls produce.
    pub(super) fn after(
        &self,
        first: impl Iterator<Item = (Option<TableReference>, Arc<Field>)>,
    ) -> Result<DFSchemaRef> {
        let own =
            self.columns.iter().map(|(name, data_type)| (None, Arc::new(Field::new(name, data_type.clone(), true))));
        Ok(Arc::new(DFSchema::new_with_metadata(first.chain(own).collect(), Default::default())?))
    }
}

/// An aggregate whose expressions are rewritten over the columns of `input`.
struct InlinedAggregate<'a> {
    input: &'a LogicalPlan,
    groups: Vec<Expr>,
    calls: Vec<Expr>,
    /// The filter conditions between `input` and the aggregate, the lowest in the plan first.
    conditions: Vec<Expr>,
}

/// Whether an expression reads a window's bounds, and whether it reads anything else.
fn reads(expr: &Expr) -> (bool, bool) {
    let columns = expr.column_refs();
    (columns.iter().any(|it| Window::owns(it)), columns.iter().any(|it| !Window::owns(it)))
}

/// Rewrites the aggregate over the window below it, if it groups by both bounds and no aggregated value depends on
/// them.
fn over_window<'a>(aggregate: &'a Aggregate, groups: &[Expr]) -> Result<Option<InlinedAggregate<'a>>> {
    let (mut input, mut lists) = (aggregate.input.as_ref(), [groups.to_vec(), aggregate.aggr_expr.clone(), Vec::new()]);
    while Window::of(input).is_none() && SessionWindow::of(input).is_none() {
        if let LogicalPlan::Filter(filter) = input {
            lists[2].splice(..0, split_conjunction(&filter.predicate).into_iter().cloned());
            input = &filter.input;
            continue;
        }
        let Some((below, values)) = see_through(input) else { return Ok(None) };
        for expr in lists.iter_mut().flatten() {
            *expr = inline(std::mem::take(expr), input.schema(), &values)?;
        }
        input = below;
    }
    let [groups, calls, conditions] =
        lists.map(|list| list.into_iter().map(|it| it.unalias_nested().data).collect::<Vec<_>>());
    let is_apart =
        groups.iter().chain(&conditions).all(|it| reads(it) != (true, true)) && calls.iter().all(|it| !reads(it).0);
    Ok((is_apart && Window::bounds().iter().all(|bound| groups.contains(bound))).then_some(InlinedAggregate {
        input,
        groups,
        calls,
        conditions,
    }))
}

impl StreamPlanner<'_> {
    pub(super) fn aggregate(&mut self, aggregate: &Aggregate) -> Result<PlannedStream> {
        let (groups, set_ids) = with_grouping_sets(aggregate)?;
        let windowed = over_window(aggregate, &groups)?;
        let window = windowed.as_ref().map(|it| it.input);
        let plain = || InlinedAggregate {
            input: &aggregate.input,
            groups,
            calls: aggregate.aggr_expr.clone(),
            conditions: Vec::new(),
        };
        let InlinedAggregate { input, groups, calls, conditions } = windowed.unwrap_or_else(plain);
        let is_bound = |expr: &Expr| window.is_some() && reads(expr).0;
        let (on_bounds, on_rows): (Vec<_>, Vec<_>) = conditions.iter().partition(|it| is_bound(it));
        let below = self.plan(window.map_or(input, |it| it.inputs()[0]), None)?;
        let below = on_rows.iter().try_fold(below, |below, condition| self.filter(below, condition))?;
        let below = if set_ids.is_empty() { below } else { self.expand(below, &set_ids)? };
        below.check_repeatable("an aggregate", groups.iter().chain(&calls))?;

        let keys: Vec<_> = groups.iter().filter(|it| !is_bound(it)).collect();
        let calls = calls.into_iter().map(|call| match call.unalias_nested().data {
            Expr::AggregateFunction(call) => Ok(call),
            other => Err(refused(other)),
        });
        let calls = calls.collect::<Result<Vec<_>>>()?;
        let mut measured = DecomposedAggregates::new(&calls, &below.schema, below.is_updating)?;
        let key_name = |place: usize| format!("key_{}\u{1f}", place + 1);
        let fields = keys
            .iter()
            .enumerate()
            .map(|(place, key)| Ok((None, Arc::new(Field::new(key_name(place), key.get_type(&below.schema)?, true)))));
        let bounds = window
            .into_iter()
            .flat_map(|it| it.schema().iter().skip(it.inputs()[0].schema().fields().len()))
            .map(|(own, field)| (own.cloned(), field.clone()));
        let schema = measured.after(fields.collect::<Result<Vec<_>>>()?.into_iter().chain(bounds))?;

        // Pre-aggregation gains nothing if each row has a key of its own, or if the accumulators keep every row.
        let is_unique = below
            .key
            .as_ref()
            .is_some_and(|key| key.iter().all(|own| keys.iter().any(|it| below.place_of(it) == Some(*own))));
        // In a mini-batch an update nets to zero rows, and so would never bring back a group that has expired.
        let may_miss_rows = below.is_updating && self.options.ttl.is_some();
        let mini_batch = self.options.mini_batch && !may_miss_rows || window.is_some();
        let two_phase = mini_batch && self.options.two_phase.unwrap_or(measured.calls.shrink_rows() && !is_unique);
        let grouping = KeyedAggregation {
            keys: KeyEncoder::new(keys.iter().copied(), &below.schema)?,
            calls: std::mem::take(&mut measured.calls),
            two_phase,
        };
        let layout = format!("by {}: {}", types(&grouping.keys.codec.types), measured.layout());
        let what = format!("by [{}], [{}]", listed(&keys), listed(calls.into_iter().map(Expr::AggregateFunction)));
        let phases = if two_phase { "two-phase" } else { "one-phase" };
        let mut roles = vec![TimeAttribute::None; schema.fields().len()];
        let stream = match window {
            None => {
                let line =
                    format!("GroupAggregate: {what}, {phases}, mini-batch={}", if mini_batch { "on" } else { "off" });
                let layout = format!("aggregate {} {layout}", below.is_updating);
                let stream = self.keyed(GroupAggregate { grouping, mini_batch }, vec![below], line, layout, true)?;
                PlannedStream { is_updating: true, key: Some((0..keys.len()).collect()), ..stream }
            }
            Some(window) => {
                below.check_inserts("a window aggregate")?;
                let time = window.expressions().swap_remove(0);
                let TimeAttribute::Time(clock) = below.role(&time) else { return Err(lacking("a window aggregate")) };
                let closes_by =
                    if matches!(clock, TimeDomain::Processing(_)) { TimeDomain::Event } else { clock.clone() };
                roles[keys.len()..keys.len() + 2]
                    .clone_from_slice(&[TimeAttribute::Start, TimeAttribute::End(closes_by)]);
                let time = compile(&time, &below.schema)?;
                match (Window::of(window), SessionWindow::of(window)) {
                    (Some(window), _) => {
                        let (spec, line) =
                            (window.spec(), format!("WindowAggregate: {} {what}, {phases}", window.spec()));
                        self.keyed(
                            WindowAggregate { grouping, time, spec, clock },
                            vec![below],
                            line,
                            format!("{spec} {layout}"),
                            false,
                        )?
                    }
                    (_, Some(session)) if is_by_its_keys(session, &keys, &on_rows) => {
                        let gap = (session.gap() / MILLISECOND) as i64;
                        let line = format!("SessionAggregate: gap={gap} ms {what}");
                        self.keyed(
                            SessionAggregate { grouping, time, gap, clock },
                            vec![below],
                            line,
                            format!("session {gap} {layout}"),
                            false,
                        )?
                    }
                    _ => return Err(refused("grouping or filtering a SESSION by other than its PARTITION BY")),
                }
            }
        };
        let stream = on_bounds
            .into_iter()
            .try_fold(PlannedStream { schema, roles, ..stream }, |stream, it| self.filter(stream, it))?;
        let mut places = 0..;
        let groups = groups
            .iter()
            .map(|it| if is_bound(it) { it.clone() } else { ident(key_name(places.next().unwrap_or_default())) });
        self.project(stream, &groups.chain(measured.finished).collect::<Vec<_>>())
    }
}

const SET_ID: &str = "grouping_set\u{1f}";

/// Turns grouping sets into plain keys over rows that are copied for each set. A key is NULL in the copies of the sets
/// that lack it, and the set's id is the last key. Also returns the ids, as DataFusion numbers them.
fn with_grouping_sets(aggregate: &Aggregate) -> Result<(Vec<Expr>, Vec<ScalarValue>)> {
    let [Expr::GroupingSet(all @ GroupingSet::GroupingSets(sets))] = &aggregate.group_expr[..] else {
        return Ok((aggregate.group_expr.clone(), Vec::new()));
    };
    let keys = all.distinct_expr();
    if keys.len() > 48 {
        return Err(refused("grouping sets of more than 48 keys"));
    }
    let absent: Vec<_> =
        sets.iter().map(|set| keys.iter().fold(0, |bits, key| bits << 1 | u64::from(!set.contains(key)))).collect();
    let id_type = aggregate.schema.field(keys.len()).data_type();
    let ids = absent.iter().enumerate().map(|(place, bits)| {
        let repeats = absent[..place].iter().filter(|it| *it == bits).count() as u64;
        ScalarValue::from(repeats << keys.len() | bits).cast_to(id_type)
    });
    let ids = ids.collect::<Result<Vec<_>, _>>()?;
    let keys = keys.into_iter().map(|key| {
        let having: Vec<_> =
            sets.iter().zip(&ids).filter(|(set, _)| set.contains(key)).map(|(_, id)| lit(id.clone())).collect();
        if having.len() == sets.len() {
            Ok(key.clone())
        } else {
            when(ident(SET_ID).in_list(having, false), key.clone().unalias()).end()
        }
    });
    Ok((keys.chain([Ok(ident(SET_ID))]).collect::<Result<_, _>>()?, ids))
}

impl StreamPlanner<'_> {
    /// Copies each row once for each grouping set, with the set's id.
    fn expand(&self, input: PlannedStream, ids: &[ScalarValue]) -> Result<PlannedStream> {
        let (columns, place, id_type) = (input.columns(), input.roles.len(), ids[0].data_type());
        let schema = Arc::new(input.schema.join(&DFSchema::try_from(Schema::new(vec![Field::new(
            SET_ID,
            id_type.clone(),
            true,
        )]))?)?);
        let all = lit(ScalarValue::List(ScalarValue::new_list(ids, &id_type, true)));
        let stream = PlannedStream { schema, key: None, ..self.project(input, &[columns, vec![all]].concat())? };
        Ok(self.chain(stream, Transform::Unnest(vec![place]), format!("Expand: {} grouping sets", ids.len())))
    }
}

fn is_by_its_keys(session: &SessionWindow, keys: &[&Expr], conditions: &[&Expr]) -> bool {
    let is_of_keys = |expr: &&Expr| {
        expr.column_refs().into_iter().all(|column| session.keys().iter().any(|key| key.try_as_col() == Some(column)))
    };
    session.keys().iter().all(|key| keys.contains(&key)) && keys.iter().chain(conditions).all(is_of_keys)
}
