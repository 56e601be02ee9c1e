//! What a table's definition means: its stored columns, its computed columns, and its time columns.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::{
    BinaryExpr, EmptyRelation, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, Volatility, ident,
};
use hopgate_types::time::{Nanos, Zone, scalar_interval};
use hopgate_types::{
    Convert, Dialect, PartialName, ResolvedTable, Result, SqlError, SqlState, StoredColumn, TimeColumn,
    ambiguous_field, type_name, without_marks,
};

use super::declared_types::{odd_precision, resolved_name, stored_type};
use super::{Planner, Relations};
use crate::{ColumnDefinition, ColumnKind, FunctionDefinition, Settings, TableDefinition};

pub(super) struct NoRelations;

impl Relations for NoRelations {
    fn plan(&self, _: &PartialName, _: &Settings) -> Result<LogicalPlan> {
        Err(SqlState::InvalidObjectDefinition.error("a computed column or a default cannot read a table"))
    }
}

impl ColumnDefinition {
    /// Fixes the declaration's meaning in the `chosen` dialect, so that it reads the same under any later setting.
    pub fn resolve(&mut self, chosen: Dialect) -> Result<()> {
        match &mut self.kind {
            ColumnKind::Stored { data_type, .. } => {
                let digits = odd_precision(&crate::parse::parse_type(data_type)?);
                self.traits.digits = digits.map(|it| (it, chosen == Dialect::Postgres)).or(self.traits.digits);
                *data_type = resolved_name(data_type, chosen)?;
                if let Some(name) = ambiguous_field(&stored_type(data_type, &Zone::default())?) {
                    return Err(SqlState::DuplicateColumn.error(format!("field \"{name}\" is declared more than once")));
                }
            }
            ColumnKind::Computed { dialect, .. } => *dialect = chosen,
        }
        if let Some(crate::ColumnDefault::Expression { dialect, .. }) = &mut self.traits.default {
            *dialect = chosen;
        }
        Ok(())
    }
}

impl FunctionDefinition {
    /// Fixes the declaration's meaning in the `chosen` dialect, so that it reads the same under any later setting.
    pub fn resolve(&mut self, chosen: Dialect) -> Result<()> {
        for data_type in self.parameters.iter_mut().map(|(_, data_type)| data_type).chain([&mut self.returns]) {
            *data_type = resolved_name(data_type, chosen)?;
        }
        self.dialect = chosen;
        Ok(())
    }
}

impl TableDefinition {
    /// The columns that rows are written and read with. A TIMESTAMP_LTZ is labelled UTC.
    pub fn stored_schema(&self) -> Result<SchemaRef> {
        let mut fields = Vec::new();
        for (index, column) in self.columns.iter().enumerate() {
            if self.columns[..index]
                .iter()
                .any(|earlier| earlier.shown_name().to_lowercase() == column.shown_name().to_lowercase())
            {
                return Err(SqlState::DuplicateColumn
                    .error(format!("column \"{}\" is declared more than once", column.shown_name())));
            }
            if let ColumnKind::Stored { data_type, nullable, .. } = &column.kind {
                fields.push(Field::new(&column.name, stored_type(data_type, &Zone::default())?, *nullable));
            }
        }
        if let Some(unknown) = self
            .primary_key
            .iter()
            .chain(&self.partitioned_by)
            .find(|key| fields.iter().all(|field| field.name() != *key))
        {
            return Err(SqlState::UndefinedColumn
                .error(format!("\"{unknown}\" of the key or the partitions is no stored column")));
        }
        if fields.is_empty() {
            return Err(SqlState::InvalidObjectDefinition.error("a table needs a column that is not computed"));
        }
        Ok(Arc::new(Schema::new(fields)))
    }

    /// The table as a connector needs to know it.
    pub fn resolved(&self) -> Result<ResolvedTable> {
        let stored = self.columns.iter().filter_map(|column| match &column.kind {
            ColumnKind::Stored { metadata, .. } => Some((column, metadata)),
            ColumnKind::Computed { .. } => None,
        });
        let schema = self.stored_schema()?;
        let columns = stored.zip(schema.fields()).map(|((column, metadata), field)| StoredColumn {
            name: column.name.clone(),
            data_type: field.data_type().clone(),
            nullable: field.is_nullable(),
            metadata: metadata.clone(),
            spellings: column.spellings.clone(),
        });
        Ok(ResolvedTable {
            columns: columns.collect(),
            primary_key: self.primary_key.clone(),
            partitioned_by: self.partitioned_by.clone(),
            options: self.options.clone(),
            watermark: self.time_columns()?.into_iter().find(|clock| clock.watermark_delay.is_some()),
        })
    }

    /// Puts the computed columns among the stored ones that `scan` gives.
    pub fn plan(&self, scan: LogicalPlan, settings: &Settings) -> Result<LogicalPlan> {
        if self.columns.iter().all(|column| matches!(column.kind, ColumnKind::Stored { .. })) {
            return Ok(scan);
        }
        let planner = Planner { relations: &NoRelations, settings };
        let declared = self.columns.iter().map(|column| match &column.kind {
            ColumnKind::Stored { .. } => Ok(ident(&column.name)),
            ColumnKind::Computed { expression, dialect } => {
                Ok(planner.expression(expression, *dialect, scan.schema())?.expr.alias(&column.name))
            }
        });
        let mut columns = declared.collect::<Result<Vec<_>>>()?;
        let extra =
            scan.schema().columns().into_iter().filter(|it| self.columns.iter().all(|column| column.name != it.name));
        columns.extend(extra.map(Expr::Column));
        Ok(LogicalPlanBuilder::new(scan).project(columns)?.build()?)
    }

    /// The WATERMARK's column as an analyzed expression over the `stored` ones, and the watermark's delay.
    pub fn event_time(&self, stored: SchemaRef, settings: &Settings) -> Result<Option<(Expr, Nanos)>> {
        let Some(watermark) = &self.watermark else { return Ok(None) };
        let empty = no_rows(stored)?;
        let table = self.plan(empty.clone(), settings)?;
        let time = match &table {
            LogicalPlan::Projection(it) => {
                it.expr[it.schema.index_of_column(&Column::from_name(&watermark.column))?].clone()
            }
            _ => ident(&watermark.column),
        };
        let plan = LogicalPlanBuilder::new(empty).project([time])?.build()?;
        let plan = crate::rules::analyze_at(plan, settings, &crate::functions::processing_time(&settings.zone))?;
        let delay = watermark_delay(&watermark.column, &watermark.expression, table.schema())?;
        Ok(Some((plan.expressions().swap_remove(0).unalias_nested().data, delay)))
    }

    /// How many columns could be meant as the event time, including timestamps that do not qualify as time columns.
    pub fn timestamps(&self) -> Result<usize> {
        let table = self.plan(no_rows(self.stored_schema()?)?, &Settings::default())?;
        let columns = columns_of(&table).into_iter().zip(table.schema().fields());
        let times = columns.filter(|(_, field)| matches!(field.data_type(), DataType::Timestamp(..)));
        times.map(|(column, _)| is_repeatable(&column).map(usize::from)).sum()
    }

    /// Checks the computed columns and the watermark, and returns the time columns, the watermark's first.
    pub fn time_columns(&self) -> Result<Vec<TimeColumn>> {
        let empty = no_rows(self.stored_schema()?)?;
        let (stored, settings) = (empty.schema().clone(), Settings::default());
        let table = self.plan(empty.clone(), &settings)?;
        let mut time_columns = Vec::new();
        for (column, field) in columns_of(&table).into_iter().zip(table.schema().fields()) {
            let is_scalar = |part: &Expr| {
                !matches!(part, Expr::AggregateFunction(_) | Expr::WindowFunction(_) | Expr::Placeholder(_))
            };
            if super::apply::has_subquery(&column)? || column.exists(|part| Ok(!is_scalar(part)))? {
                let message = format!("computed column \"{}\" can use only the other columns of its row", field.name());
                return Err(SqlState::InvalidObjectDefinition.error(message));
            }
            let (repeatable, mut revisions) = (is_repeatable(&column)?, crate::Revisions::new());
            crate::functions::add_revisions(&column, &mut revisions)?;
            let plan =
                crate::analyze(LogicalPlanBuilder::new(empty.clone()).project([column])?.build()?, &settings, 0)?;
            let expr = plan.expressions().swap_remove(0).unalias_nested().data;
            let expr = expr.transform(|part| match part {
                Expr::Column(column) => Ok(Transformed::yes(Expr::Column(Column::new_unqualified(column.name)))),
                other => Ok(Transformed::no(other)),
            })?;
            if let DataType::Timestamp(unit, _) = field.data_type()
                && repeatable
                && (matches!(expr.data, Expr::Column(_)) || !depends_on_zone(&expr.data, &stored)?)
            {
                let name = match revisions.values().sum::<u32>() {
                    0 => field.name().clone(),
                    revision => format!("{}\u{1f}{revision}", field.name()),
                };
                time_columns.push(TimeColumn { name, expr: expr.data, unit: *unit, watermark_delay: None });
            }
        }
        if let Some(watermark) = &self.watermark {
            let delay = watermark_delay(&watermark.column, &watermark.expression, table.schema())?;
            if let Some(index) = time_columns.iter().position(|clock| without_marks(&clock.name) == watermark.column) {
                time_columns[index].watermark_delay = Some(delay);
                time_columns[..=index].rotate_right(1);
            }
        }
        Ok(time_columns)
    }
}

fn columns_of(table: &LogicalPlan) -> Vec<Expr> {
    match table {
        LogicalPlan::Projection(projection) => projection.expr.clone(),
        stored => stored.schema().columns().into_iter().map(Expr::Column).collect(),
    }
}

fn no_rows(schema: SchemaRef) -> Result<LogicalPlan> {
    Ok(LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema: Arc::new(schema.try_into()?) }))
}

/// Whether an expression, not yet analyzed, gives the same value whenever it is run.
pub fn is_repeatable(expr: &Expr) -> Result<bool> {
    Ok(!expr.exists(|part| {
        Ok(matches!(part, Expr::ScalarFunction(call) if call.func.signature().volatility != Volatility::Immutable))
    })?)
}

/// Whether an analyzed expression can give another value to a connection in another zone.
pub fn depends_on_zone(expr: &Expr, schema: &DFSchema) -> Result<bool> {
    let is_instant = |part: &Expr| matches!(part.get_type(schema), Ok(DataType::Timestamp(_, Some(_))));
    let reads_wall_clock = |part: &Expr| match part {
        Expr::ScalarFunction(call) => crate::functions::follows_zone(part) || call.args.iter().any(is_instant),
        Expr::BinaryExpr(it) => it.op.is_numerical_operators() && (is_instant(&it.left) || is_instant(&it.right)),
        _ => false,
    };
    Ok(expr.exists(|part| Ok(reads_wall_clock(part)))?)
}

fn watermark_delay(column: &str, expression: &str, schema: &DFSchema) -> Result<Nanos> {
    let planner = Planner { relations: &NoRelations, settings: &Settings::default() };
    let data_type = ident(column).get_type(schema)?;
    if !matches!(data_type, DataType::Timestamp(..)) {
        let message = format!("the WATERMARK's column \"{column}\" must be a timestamp, not {}", type_name(&data_type));
        return Err(SqlState::DatatypeMismatch.error(message));
    }
    // A delay with a finer precision than the column casts the column to a finer type.
    let is_column = |expr: &Expr| {
        let is_plain = |part: &Expr| match part {
            Expr::ScalarFunction(call) => {
                call.name() == crate::functions::CORRECTED.name || Convert::keeping_milliseconds(part).is_some()
            }
            other => other.try_as_col().is_some_and(|it| it.name == column),
        };
        expr.exists(|part| Ok(!is_plain(part))).is_ok_and(|has_more| !has_more)
    };
    let delay = match planner.expression(expression, Dialect::Flink, schema)?.expr {
        expr if is_column(&expr) => Some((0, 0)),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right }) if is_column(&left) => {
            right.as_literal().and_then(scalar_interval)
        }
        _ => None,
    };
    match delay {
        Some((0, delay)) if delay >= 0 => Ok(delay),
        _ => Err(SqlError::unsupported(format!("the watermark {expression}"))
            .with_hint(format!("Write it as {column} - INTERVAL '5' SECOND."))),
    }
}
