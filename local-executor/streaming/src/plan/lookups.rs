//! Plans `JOIN … FOR SYSTEM_TIME AS OF`: a lookup by processing time, and a temporal join by event time.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::DFSchema;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator};
use hopgate_connectors::LookupTable;
use hopgate_exec::{KeyEncoder, RowCodec, compile};
use hopgate_sql::AsOfJoin;
use hopgate_types::time::parse_duration;
use hopgate_types::{OptionMap, Result, SqlState, parse_bool};

use super::roles::{TimeAttribute, lacking};
use super::{PlannedStream, StreamPlanner, inline, input_of, listed, refused, see_through, types};
use crate::operators::{LookupJoin, Retry, TemporalJoin, TimeDomain, Transform};

/// Splits the join condition into the left keys, the right keys that they must equal, and the remaining condition.
fn equalities(join: &AsOfJoin) -> (Vec<Expr>, Vec<Expr>, Option<Expr>) {
    let is_over = |expr: &Expr, plan: &LogicalPlan| {
        expr.any_column_refs() && expr.column_refs().iter().all(|it| plan.schema().has_column(it))
    };
    let (mut own, mut theirs, mut rest) = (Vec::new(), Vec::new(), Vec::new());
    for condition in split_conjunction(&join.on) {
        let sides = if let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition {
            vec![(left, right), (right, left)]
        } else {
            Vec::new()
        };
        match sides.into_iter().find(|(a, b)| is_over(a, &join.left) && is_over(b, &join.right)) {
            Some((a, b)) => (own.push((**a).clone()), theirs.push((**b).clone())).0,
            None => rest.push(condition.clone()),
        }
    }
    (own, theirs, conjunction(rest))
}

/// The column that `expr` refers to, looking through casts between integer types.
fn column_under<'a>(expr: &'a Expr, schema: &DFSchema) -> Option<&'a datafusion::common::Column> {
    match expr {
        Expr::Cast(cast) if cast.field.data_type().is_integer() && cast.expr.get_type(schema).ok()?.is_integer() => {
            column_under(&cast.expr, schema)
        }
        other => other.try_as_col(),
    }
}

/// Whether a filter, other than a deduplication's, may drop a version that supersedes another.
fn hides_versions(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Filter(it) => {
            split_conjunction(&it.predicate).len() > 1 || super::ranks::bound(it, None).is_none()
        }
        other => see_through(other).is_some_and(|(input, _)| hides_versions(input)),
    }
}

impl StreamPlanner<'_> {
    pub(super) fn join_as_of(&mut self, join: &AsOfJoin) -> Result<PlannedStream> {
        let (left, (own, theirs, rest)) = (self.plan(&join.left, None)?, equalities(join));
        if own.is_empty() {
            return Err(refused("FOR SYSTEM_TIME AS OF with no equality between the two tables"));
        }
        let (schema, kind) = (join.right.schema(), if join.is_outer { "Left" } else { "Inner" });
        let (keys, rows) = (
            [KeyEncoder::new(&own, &left.schema)?, KeyEncoder::new(&theirs, schema)?],
            [RowCodec::of(&left.schema)?, RowCodec::of(schema)?],
        );
        let filter = rest.map(|it| compile(&it, &left.schema.join(schema)?)).transpose()?;
        let kept = left
            .roles
            .iter()
            .map(|role| if matches!(role, TimeAttribute::Time(_)) { role.clone() } else { TimeAttribute::None });
        let roles = kept.chain(vec![TimeAttribute::None; schema.fields().len()]).collect();
        let stream = match (left.role(&join.time), left.place_of(&join.time)) {
            (TimeAttribute::Time(TimeDomain::Processing(_)), _) => {
                let (mut operator, table) = self.lookup(join, &left, (&own, &theirs), (keys, rows))?;
                operator.filter = filter;
                let (is_updating, kept) = (left.is_updating, types(&operator.rows[0].types));
                let (name, layout, retry) = match operator.retry {
                    Some(it) => (
                        "DelayJoin",
                        format!("delay {kept}"),
                        format!(", {} more tries after {} to {} ms", it.attempts, it.first_delay, it.longest_delay),
                    ),
                    None => ("LookupJoin", String::new(), String::new()),
                };
                if operator.retry.is_some() {
                    left.check_inserts("a Delay-Join")?;
                }
                let line = format!("{name}: {kind} in {table} on [{}]{retry}", join.on);
                // A lookup stores no row that a retraction must find again. Later operators see `is_unsteady`.
                let left = PlannedStream { is_unsteady: false, ..left };
                PlannedStream {
                    is_updating,
                    is_unsteady: is_updating,
                    ..self.keyed(operator, vec![left], line, layout, false)?
                }
            }
            (TimeAttribute::Time(TimeDomain::Event), Some(time)) => {
                left.check_inserts("a temporal join")?;
                // Mini-batch is off for the right input, since every version counts, not only the last of a step.
                let mini_batch = std::mem::replace(&mut self.options.mini_batch, false);
                let right = self.plan(&join.right, None)?;
                self.options.mini_batch = mini_batch;
                if right.is_updating && hides_versions(&join.right) {
                    return Err(refused("a temporal join with updating rows that have passed a condition")
                        .with_hint("Move the condition into ON."));
                }
                let version = right.roles.iter().position(|role| *role == TimeAttribute::Time(TimeDomain::Event));
                let joined: Vec<_> =
                    theirs.iter().map(|it| right.schema.maybe_index_of_column(column_under(it, schema)?)).collect();
                let is_by_key =
                    |key: &Vec<usize>| key.iter().all(|it| joined.contains(&Some(*it))) && joined.len() == key.len();
                let Some(version) = version.filter(|_| right.key.as_ref().is_some_and(is_by_key)) else {
                    return Err(refused(
                        "a temporal join that is not on just the PRIMARY KEY of a table with a WATERMARK",
                    ));
                };
                [(&left, time), (&right, version)]
                    .into_iter()
                    .try_for_each(|(side, place)| side.check_millis(place, "a temporal join"))?;
                let layout = format!(
                    "temporal by {}: {}; {}",
                    types(&keys[0].codec.types),
                    types(&rows[0].types),
                    types(&rows[1].types)
                );
                let operator = TemporalJoin { keys, rows, times: [time, version], filter, is_outer: join.is_outer };
                self.keyed(
                    operator,
                    vec![left, right],
                    format!("TemporalJoin: {kind} as of {} on [{}]", join.time, join.on),
                    layout,
                    false,
                )?
            }
            _ => return Err(lacking("FOR SYSTEM_TIME AS OF")),
        };
        Ok(PlannedStream { roles, ..stream })
    }

    fn lookup(
        &mut self,
        join: &AsOfJoin,
        left: &PlannedStream,
        (own, theirs): (&[Expr], &[Expr]),
        (keys, rows): ([KeyEncoder; 2], [RowCodec; 2]),
    ) -> Result<(LookupJoin, String)> {
        let (mut plan, mut theirs, mut transforms, mut names) = (&join.right, theirs.to_vec(), Vec::new(), Vec::new());
        let scan = loop {
            if let LogicalPlan::SubqueryAlias(alias) = plan {
                names.push(alias.alias.table());
            }
            match (plan, see_through(plan)) {
                (LogicalPlan::TableScan(scan), _) => break scan,
                (LogicalPlan::Filter(filter), _) => {
                    transforms.push(Transform::Filter(compile(&filter.predicate, filter.input.schema())?));
                    plan = &filter.input;
                }
                (_, Some((below, values))) => {
                    transforms.push(Transform::Project(
                        values.iter().map(|it| compile(it, below.schema())).collect::<Result<_, _>>()?,
                    ));
                    theirs = theirs.into_iter().map(|it| inline(it, plan.schema(), &values)).collect::<Result<_>>()?;
                    plan = below;
                }
                _ => return Err(refused("a lookup in other than one table")),
            }
        };
        let (input, all) = (input_of(scan)?, scan.source.schema());
        let stored = DFSchema::try_from(Schema::new(
            all.fields()[..all.fields().len() - usize::from(input.event_time.is_some())].to_vec(),
        ))?;
        let read = scan.projected_schema.fields().iter().map(|field| match &input.event_time {
            Some((time, _)) if !stored.has_column_with_unqualified_name(field.name()) => compile(time, &stored),
            _ => compile(&datafusion::logical_expr::ident(field.name()), &stored),
        });
        transforms.push(Transform::Project(read.collect::<Result<_, _>>()?));
        transforms.reverse();
        let probes = own.iter().zip(&theirs).filter_map(|(own, their)| {
            let place = stored.index_of_column_by_name(None, &column_under(their, &scan.projected_schema)?.name)?;
            Some(compile(own, &left.schema).map(|value| (place, value)))
        });
        let probes: Vec<_> = probes.collect::<Result<_, _>>()?;
        if probes.is_empty() {
            return Err(refused(format!("a lookup by [{}], none of which is a stored column,", listed(&theirs))));
        }
        names.extend([scan.table_name.table(), &input.name]);
        let (dimension, retry) =
            (LookupTable::new(input.storage.clone(), Arc::new(stored.as_arrow().clone()))?, self.retry(&names)?);
        let (is_outer, whole, room) = (join.is_outer, Default::default(), self.room);
        Ok((
            LookupJoin { dimension, transforms, probes, keys, rows, filter: None, is_outer, retry, whole, room },
            input.name.clone(),
        ))
    }

    /// The Delay-Join's retry policy, from the LOOKUP hint for a table with one of `names`, or else from the settings.
    fn retry(&mut self, names: &[&str]) -> Result<Option<Retry>> {
        let settings = self.settings;
        let is_for = |hint: &OptionMap| {
            hint.get("table").is_some_and(|table| names.iter().any(|it| it.eq_ignore_ascii_case(table)))
        };
        let hint = settings.lookups.iter().enumerate().find(|(_, hint)| is_for(hint));
        self.hinted.extend(hint.map(|(place, _)| place));
        let get = |key: &str| match hint.and_then(|(_, hint)| hint.get(key)) {
            Some(value) => Some(value.as_str()),
            None => settings
                .get(&format!("table.exec.delay-join.{key}"))
                .ok()
                .map(|(_, value)| value)
                .filter(|value| !value.is_empty()),
        };
        let invalid = |message: String| SqlState::InvalidParameterValue.error(message);
        let needed = |key: &str| get(key).ok_or_else(|| invalid(format!("a Delay-Join needs '{key}'")));
        let millis = |key: &str, value| parse_duration(key, value).map(|it| it.as_millis().clamp(1, 1 << 50) as i64);
        if ["retry-predicate", "retry-strategy", "fixed-delay", "max-attempts"]
            .into_iter()
            .all(|key| get(key).is_none())
        {
            return Ok(None);
        }
        needed("retry-predicate")?;
        let first_delay = millis("fixed-delay", needed("fixed-delay")?)?;
        let grows = needed("retry-strategy")?.eq_ignore_ascii_case("exponential_delay");
        Ok(Some(Retry {
            first_delay,
            longest_delay: if grows {
                get("max-delay").map_or(Ok(1 << 50), |it| millis("max-delay", it))?
            } else {
                first_delay
            },
            attempts: needed("max-attempts")?
                .trim()
                .parse()
                .map_err(|_| invalid("'max-attempts' must be a whole number".into()))?,
            suppresses_unmatched: get("suppress-unmatched")
                .map_or(Ok(false), |it| parse_bool("suppress-unmatched", it))?,
        }))
    }
}
