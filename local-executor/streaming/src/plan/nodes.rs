//! Plans each node of a logical plan. Scans and stateless nodes are planned here, and the others in their own modules.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, DFSchemaRef, ScalarValue};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, TableScan, cast, ident};
use hopgate_connectors::Storage;
use hopgate_exec::{Window, compile, compile_condition, constant};
use hopgate_sql::{AsOfJoin, SessionWindow, watermark_of};
use hopgate_types::Result;

use super::roles::{self, TimeAttribute, lacking};
use super::{
    PlannedStream, StatefulStage, StreamPlanner, identity, input_of, is_topic_of_changes, is_upsert, listed, ranks,
    refused,
};
use crate::StreamTable;
use crate::changes::batch_of;
use crate::graph::{Node, NodeKind};
use crate::operators::{Operator, TimeDomain, Transform};

impl PlannedStream {
    pub(super) fn check_steady(&self, what: &str) -> Result<()> {
        if self.is_unsteady {
            Err(refused(format!(
                "{what} over updating rows that have passed PROCTIME(), now(), RAND(), a VOLATILE function or a lookup"
            ))
            .with_detail("A row would be taken back with other values than it was given with."))
        } else {
            Ok(())
        }
    }

    /// Refuses volatile expressions over updating rows, since they are evaluated again when a row is retracted.
    pub(super) fn check_repeatable<'a>(&self, what: &str, exprs: impl IntoIterator<Item = &'a Expr>) -> Result<()> {
        if self.is_updating && exprs.into_iter().any(Expr::is_volatile) {
            Err(refused(format!("{what} with now(), RAND() or a VOLATILE function over updating rows")))
        } else {
            Ok(())
        }
    }

    pub(super) fn check_millis(&self, time: usize, what: &str) -> Result<()> {
        match self.schema.field(time).data_type() {
            DataType::Timestamp(TimeUnit::Microsecond | TimeUnit::Nanosecond, _) => {
                Err(refused(format!("{what} by a time that is finer than milliseconds"))
                    .with_hint("Declare the WATERMARK's column as TIMESTAMP(3)."))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn check_inserts(&self, what: &str) -> Result<()> {
        if self.is_updating { Err(refused(format!("{what} over updating rows"))) } else { Ok(()) }
    }

    pub(super) fn columns(&self) -> Vec<Expr> {
        self.schema.columns().into_iter().map(Expr::Column).collect()
    }

    pub(super) fn place_of(&self, expr: &Expr) -> Option<usize> {
        match expr {
            Expr::Alias(alias) => self.place_of(&alias.expr),
            other => self.schema.maybe_index_of_column(other.try_as_col()?),
        }
    }

    pub(super) fn role(&self, expr: &Expr) -> TimeAttribute {
        roles::of(expr, &self.schema, &self.roles)
    }
}

impl StreamPlanner<'_> {
    /// `read` has the columns that the parent uses, if it is known to leave some out.
    pub(super) fn plan(&mut self, plan: &LogicalPlan, read: Option<HashSet<&Column>>) -> Result<PlannedStream> {
        plan.apply_subqueries(|_| Err(refused("this subquery").into()))?;
        if !matches!(plan, LogicalPlan::Projection(_) | LogicalPlan::Filter(_))
            && plan.expressions().iter().any(reads_watermark)
        {
            return Err(refused("CURRENT_WATERMARK outside WHERE and the select list"));
        }
        let stream = match plan {
            LogicalPlan::TableScan(scan)
                if is_upsert(input_of(scan)?)
                    || self.options.has_repeats == Some(true) && is_topic_of_changes(input_of(scan)?) =>
            {
                self.scan_without_repeats(scan)?
            }
            LogicalPlan::TableScan(scan) => self.scan(input_of(scan)?, &scan.projected_schema)?,
            LogicalPlan::SubqueryAlias(it) => self.plan(&it.input, None)?,
            LogicalPlan::Projection(it) => {
                let input = self.plan(&it.input, Some(it.expr.iter().flat_map(Expr::column_refs).collect()))?;
                let (input, values) = self.with_watermark(input, &it.expr)?;
                self.project(input, &values)?
            }
            LogicalPlan::Filter(it) => {
                self.rank = ranks::bound(it, read.as_ref());
                let input = self.plan(&it.input, None)?;
                self.filter(input, &it.predicate)?
            }
            LogicalPlan::Union(it) => self.union(&it.inputs)?,
            LogicalPlan::Unnest(it) => {
                let mut input = self.plan(&it.input, None)?;
                if !it.struct_type_columns.is_empty()
                    || it.list_type_columns.iter().any(|(_, list)| list.depth != 1)
                    || it.options.preserve_nulls()
                {
                    return Err(refused("this form of UNNEST"));
                }
                let (places, names): (Vec<_>, Vec<_>) =
                    it.list_type_columns.iter().map(|(place, list)| (*place, list.output_column.to_string())).unzip();
                places.iter().for_each(|place| input.roles[*place] = TimeAttribute::None);
                input.key = None;
                self.chain(input, Transform::Unnest(places), format!("Unnest: {}", names.join(", ")))
            }
            LogicalPlan::Aggregate(it) => self.aggregate(it)?,
            LogicalPlan::Join(it) => self.join(it)?,
            LogicalPlan::Window(it) => self.analytic(it)?,
            LogicalPlan::Sort(it) => self.sort(it)?,
            LogicalPlan::Limit(it) => self.limit(it)?,
            LogicalPlan::Values(it) => self.constant(&it.values, plan.schema())?,
            LogicalPlan::EmptyRelation(it) => {
                self.constant(&vec![Vec::new(); usize::from(it.produce_one_row)], plan.schema())?
            }
            _ if let Some(join) = AsOfJoin::of(plan) => self.join_as_of(join)?,
            _ if let Some(window) = Window::of(plan) => {
                let mut input = self.plan(window.input(), None)?;
                input.roles.extend(match input.role(window.time()) {
                    TimeAttribute::Time(clock @ (TimeDomain::Event | TimeDomain::Wall(_))) => {
                        [TimeAttribute::Start, TimeAttribute::End(clock)]
                    }
                    _ => [TimeAttribute::None, TimeAttribute::None],
                });
                let transform = Transform::Window(compile(window.time(), &input.schema)?, window.spec());
                self.chain(
                    PlannedStream { key: None, ..input },
                    transform,
                    format!("Window: {} over {}", window.spec(), window.time()),
                )
            }
            _ if SessionWindow::of(plan).is_some() => {
                return Err(refused("SESSION with no aggregate by its keys, window_start and window_end"));
            }
            other => return Err(refused(other.display().to_string().split(':').next().unwrap_or_default())),
        };
        Ok(PlannedStream { schema: plan.schema().clone(), ..stream })
    }

    fn scan_without_repeats(&mut self, scan: &TableScan) -> Result<PlannedStream> {
        let (input, wanted) = (input_of(scan)?, &scan.projected_schema);
        let key = identity(input);
        let fields = input.schema.fields().iter();
        let fields = fields.filter(|it| key.contains(it.name()) || wanted.has_column_with_unqualified_name(it.name()));
        let schema = Arc::new(DFSchema::from_unqualified_fields(fields.cloned().collect(), Default::default())?);
        let rows = self.scan(input, &schema)?;
        let rows = self.without_repeats(rows, &key.iter().map(ident).collect::<Vec<_>>())?;
        self.project(
            PlannedStream { schema, ..rows },
            &wanted.fields().iter().map(|it| ident(it.name())).collect::<Vec<_>>(),
        )
    }

    fn scan(&mut self, input: &StreamTable, schema: &DFSchemaRef) -> Result<PlannedStream> {
        let columns: Vec<_> = schema.fields().iter().map(|field| field.name().clone()).collect();
        let number = self.inputs.iter().position(|(known, _)| known.id == input.id).unwrap_or(self.inputs.len());
        self.inputs.extend((number == self.inputs.len()).then(|| (input.clone(), BTreeSet::new())));
        self.inputs[number].1.extend(columns.iter().cloned());
        let is_time = |name: &String| {
            input.event_time.is_some() && input.schema.fields().last().is_some_and(|it| it.name() == name)
        };
        let (is_updating, group) = match &input.storage {
            Storage::Managed(_) => (!input.key.is_empty(), None),

            Storage::External(table) => (table.is_changelog(), table.slot_group()),
        };
        let group = group.map(|name| format!(", slot group={name}")).unwrap_or_default();
        let key = input.key.iter().map(|name| columns.iter().position(|it| it == name)).collect::<Option<Vec<_>>>();
        Ok(PlannedStream {
            roles: columns
                .iter()
                .map(|name| if is_time(name) { TimeAttribute::Time(TimeDomain::Event) } else { TimeAttribute::None })
                .collect(),
            node: Node::new(
                NodeKind::Scan(number, columns.clone()),
                Vec::new(),
                vec![format!("Source: {}, projection=[{}]{group}", input.name, listed(&columns))],
            ),
            schema: schema.clone(),
            is_updating,
            is_unsteady: false,
            key: key.filter(|key| !key.is_empty()),
        })
    }

    fn constant(&mut self, rows: &[Vec<Expr>], schema: &DFSchemaRef) -> Result<PlannedStream> {
        let columns = schema.fields().iter().enumerate().map(|(place, field)| {
            let values = rows.iter().map(|row| {
                Ok(constant(&row[place])?.ok_or_else(|| refused("VALUES that vary"))?.cast_to(field.data_type())?)
            });
            match values.collect::<Result<Vec<_>>>()? {
                none if none.is_empty() => Ok(datafusion::arrow::array::new_empty_array(field.data_type())),
                values => Ok(ScalarValue::iter_to_array(values)?),
            }
        });
        let kind = NodeKind::Constant(self.stages.len(), batch_of(columns.collect::<Result<_>>()?, rows.len())?);
        self.stages.push(StatefulStage { operator: None, layout: "values".into(), ttl: None });
        let node = Node::new(kind, Vec::new(), vec![format!("Values: rows={}", rows.len())]);
        Ok(PlannedStream {
            node,
            schema: schema.clone(),
            roles: vec![TimeAttribute::None; schema.fields().len()],
            is_updating: false,
            is_unsteady: false,
            key: None,
        })
    }

    pub(super) fn chain(&self, mut stream: PlannedStream, transform: Transform, line: String) -> PlannedStream {
        if !matches!(stream.node.kind, NodeKind::Chain(_)) {
            stream.node = Node::new(NodeKind::Chain(Vec::new()), vec![stream.node], Vec::new());
        }
        if let NodeKind::Chain(transforms) = &mut stream.node.kind {
            transforms.extend((!self.options.shares_buffers).then_some(Transform::Copy).into_iter().chain([transform]));
        }
        stream.node.lines.insert(0, line);
        stream
    }

    /// Appends a projection. The caller must set the schema of the result.
    pub(super) fn project(&self, input: PlannedStream, exprs: &[Expr]) -> Result<PlannedStream> {
        let columns = exprs.iter().map(|expr| compile(expr, &input.schema)).collect::<Result<_, _>>()?;
        let roles = exprs.iter().map(|expr| input.role(expr)).collect();
        let key = input.key.as_ref().and_then(|key| {
            key.iter().map(|own| exprs.iter().position(|expr| input.place_of(expr) == Some(*own))).collect()
        });
        let is_unsteady = input.is_unsteady || input.is_updating && exprs.iter().any(Expr::is_volatile);
        Ok(self.chain(
            PlannedStream { roles, key, is_unsteady, ..input },
            Transform::Project(columns),
            format!("Project: {}", listed(exprs)),
        ))
    }

    /// Appends a projection of some columns of the input, and then of named values.
    pub(super) fn extend(
        &self,
        input: PlannedStream,
        columns: Vec<Expr>,
        more: impl Iterator<Item = (String, Expr)>,
    ) -> Result<PlannedStream> {
        let values: Vec<_> = columns.into_iter().chain(more.map(|(name, value)| value.alias(name))).collect();
        let fields = values.iter().map(|it| it.to_field(&input.schema)).collect::<Result<_, _>>()?;
        Ok(PlannedStream {
            schema: Arc::new(DFSchema::new_with_metadata(fields, Default::default())?),
            ..self.project(input, &values)?
        })
    }

    /// If some of `values` call CURRENT_WATERMARK, adds the watermark as a column, and rewrites them to read that.
    fn with_watermark(&mut self, mut input: PlannedStream, values: &[Expr]) -> Result<(PlannedStream, Vec<Expr>)> {
        const WATERMARK: &str = "watermark\u{1f}";
        if !values.iter().any(reads_watermark) {
            return Ok((input, values.into()));
        }
        input.check_inserts("CURRENT_WATERMARK")?;
        let replaced = |part: Expr| match watermark_of(&part).map(|time| input.role(time)) {
            None => Ok(Transformed::no(part)),
            // Arrow reads a number as an instant, in any zone.
            Some(TimeAttribute::Time(TimeDomain::Event)) => {
                Ok(Transformed::yes(cast(ident(WATERMARK), part.get_type(&input.schema)?)))
            }
            Some(_) => Err(lacking("CURRENT_WATERMARK").into()),
        };
        let values = values.iter().map(|it| Ok(it.clone().transform_up(replaced)?.data)).collect::<Result<_>>()?;
        let column = DFSchema::from_unqualified_fields(
            vec![Field::new(WATERMARK, DataType::Int64, true)].into(),
            Default::default(),
        )?;
        (input.schema, self.marks_every_row) = (Arc::new(input.schema.join(&column)?), true);
        input.roles.push(TimeAttribute::None);
        Ok((self.chain(input, Transform::Watermark, "Watermark".into()), values))
    }

    pub(super) fn filter(&mut self, input: PlannedStream, condition: &Expr) -> Result<PlannedStream> {
        let (schema, columns) = (input.schema.clone(), input.columns());
        let (input, conditions) = self.with_watermark(input, std::slice::from_ref(condition))?;
        input.check_repeatable("a condition", &conditions)?;
        input.check_steady("a condition")?;
        let transform = Transform::Filter(compile_condition(&conditions[0], &input.schema)?);
        let stream = self.chain(input, transform, format!("Filter: {condition}"));
        if stream.roles.len() == columns.len() {
            Ok(stream)
        } else {
            Ok(PlannedStream { schema, ..self.project(stream, &columns)? })
        }
    }

    fn union(&mut self, inputs: &[Arc<LogicalPlan>]) -> Result<PlannedStream> {
        let all = inputs.iter().map(|input| self.plan(input, None)).collect::<Result<Vec<_>>>()?;
        let shared = |(place, role): (usize, &TimeAttribute)| {
            if all.iter().all(|it| it.roles[place] == *role) { role.clone() } else { TimeAttribute::None }
        };
        Ok(PlannedStream {
            schema: all[0].schema.clone(),
            roles: all[0].roles.iter().enumerate().map(shared).collect(),
            is_updating: all.iter().any(|it| it.is_updating),
            is_unsteady: all.iter().any(|it| it.is_unsteady),
            key: None,
            node: Node::new(NodeKind::Union, all.into_iter().map(|it| it.node).collect(), vec!["Union".into()]),
        })
    }

    /// Adds a stateful operator. The result is insert-only with no time attributes, and the caller must set its schema.
    /// If `ages`, the operator's state has a time to live.
    pub(super) fn keyed(
        &mut self,
        operator: impl Operator,
        inputs: Vec<PlannedStream>,
        line: String,
        layout: String,
        ages: bool,
    ) -> Result<PlannedStream> {
        let name = line.split(':').next().unwrap_or_default();
        inputs.iter().try_for_each(|input| input.check_steady(name))?;
        let ttl = self.options.ttl.filter(|_| ages);
        let line = line.clone() + &ttl.map(|ttl| format!(", ttl={ttl} ms")).unwrap_or_default();
        let node =
            Node::new(NodeKind::Keyed(self.stages.len()), inputs.into_iter().map(|it| it.node).collect(), vec![line]);
        self.stages.push(StatefulStage { operator: Some(Arc::new(operator)), layout, ttl });
        Ok(PlannedStream {
            node,
            schema: Arc::new(DFSchema::empty()),
            roles: Vec::new(),
            is_updating: false,
            is_unsteady: false,
            key: None,
        })
    }
}

/// Replaces each column of `schema` in `expr` by the expression at the same index in `values`.
pub(super) fn inline(expr: Expr, schema: &DFSchema, values: &[Expr]) -> Result<Expr> {
    let inlined = expr.transform_down(|part| {
        Ok(match part.try_as_col().and_then(|column| schema.maybe_index_of_column(column)) {
            Some(place) => Transformed::new(values[place].clone().unalias_nested().data, true, TreeNodeRecursion::Jump),
            None => Transformed::no(part),
        })
    })?;
    Ok(inlined.data)
}

/// For a node that only computes or renames columns, returns its input and its columns as expressions over that input.
pub(super) fn see_through(plan: &LogicalPlan) -> Option<(&LogicalPlan, Vec<Expr>)> {
    match plan {
        LogicalPlan::Projection(it) => Some((&it.input, it.expr.clone())),
        LogicalPlan::SubqueryAlias(it) => {
            Some((&it.input, it.input.schema().columns().into_iter().map(Expr::Column).collect()))
        }
        _ => None,
    }
}

fn reads_watermark(value: &Expr) -> bool {
    value.exists(|part| Ok(watermark_of(part).is_some())).unwrap_or(false)
}
