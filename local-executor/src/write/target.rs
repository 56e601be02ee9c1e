//! The table that a statement or a job writes, and fitting rows to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::{max, min};
use datafusion::arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit};
use hopgate_connectors::Storage;
use hopgate_sql::{ColumnKind, ObjectKind, PartitionSpec, Privilege, Settings, Write, WriteKind, assign};
use hopgate_tables::zipper::Zipper;
use hopgate_tables::{Partition, Table};
use hopgate_types::time::{FOUR_DIGIT_YEARS, Nanos, raw_values, tick, with_digits};
use hopgate_types::{
    Dialect, Name, OptionMap, PartialName, ROW_NUMBER, Result, SqlError, SqlState, in_zone, without_marks,
};
use uuid::Uuid;

use super::partitions::{PartitionSelection, spelt, values_of};
use super::zipper::controls;
use crate::auth::RoleAccess;
use crate::catalog::{OpenCatalog, OpenTable, hinted_id, name_of};

/// A table, and those of its columns that a statement gives values for.
#[derive(Clone)]
pub(crate) struct WriteTarget {
    pub(crate) id: Uuid,
    pub(crate) name: Name,
    pub(crate) open: Arc<OpenTable>,
    pub(crate) storage: Storage,
    /// The columns that can be written. Here and in `given` they have the names that statements know.
    pub(crate) all: SchemaRef,
    pub(crate) given: SchemaRef,
    pub(crate) zipper: Option<Arc<Zipper>>,
    partitioned_by: Vec<String>,
    /// The columns that PARTITION gives a value.
    fixed: Vec<(String, ScalarValue)>,
    /// Where the rows for RETURNING are collected.
    pub(super) returned: Arc<tokio::sync::RwLock<Vec<RecordBatch>>>,
}

impl WriteTarget {
    pub(crate) fn privileges(kind: WriteKind) -> &'static [Privilege] {
        match kind {
            WriteKind::Insert => &[Privilege::Insert],
            WriteKind::Overwrite | WriteKind::Apply => &[Privilege::Insert, Privilege::Delete],
            WriteKind::DropPartitions { .. } => &[Privilege::Delete],
            WriteKind::Delete => &[Privilege::Delete, Privilege::Select],
            WriteKind::Update => &[Privilege::Update, Privilege::Select],
            WriteKind::Merge => &[Privilege::Select],
            WriteKind::Truncate => &[Privilege::Truncate],
        }
    }

    /// Fails unless the role of `settings` has the privileges for this kind of write.
    pub(crate) fn new(
        objects: &OpenCatalog,
        settings: &Settings,
        name: &PartialName,
        columns: &[String],
        kind: WriteKind,
    ) -> Result<Self> {
        Self::of_any(objects, settings, name, columns, kind)
            .and_then(|target| target.check_not_materialized().map(|()| target))
    }

    pub(crate) fn check_not_materialized(&self) -> Result<()> {
        if self.open.definition.is_materialized {
            Err(SqlState::WrongObjectType
                .error(format!("\"{}\" is a materialized table, which only its query fills", self.name)))
        } else {
            Ok(())
        }
    }

    /// Like [`Self::new`], and the table may be a materialized one.
    pub(crate) fn of_any(
        objects: &OpenCatalog,
        settings: &Settings,
        name: &PartialName,
        columns: &[String],
        kind: WriteKind,
    ) -> Result<Self> {
        let access = RoleAccess::new(objects, &settings.role);
        let object = access.find(name, settings, Some(ObjectKind::Table))?;
        Self::privileges(kind).iter().try_for_each(|privilege| access.check(*privilege, object))?;
        let name = name_of(object);
        let (object, open) = objects.named_table(&name)?;
        let is_written = |field: &&FieldRef| {
            !open.definition.columns.iter().any(|it| {
                it.name == *field.name()
                    && !it.traits.is_persisted
                    && matches!(it.kind, ColumnKind::Stored { metadata: Some(_), .. })
            })
        };
        let shown = |field: &FieldRef| field.as_ref().clone().with_name(open.definition.shown_name(field.name()));
        let all = Schema::new(open.schema.fields().iter().filter(is_written).map(shown).collect::<Vec<_>>());
        let all = in_zone(&Arc::new(all), &settings.zone);
        let given = columns.iter().enumerate().map(|(position, column)| match all.index_of(column) {
            _ if columns[..position].contains(column) => {
                Err(SqlState::DuplicateColumn.error(format!("column \"{column}\" is given twice")))
            }
            Ok(index) => Ok(all.fields()[index].clone()),
            Err(_) if open.definition.column(column).is_some() => {
                Err(SqlState::WrongObjectType.error(format!("column \"{column}\" is computed, and cannot be written")))
            }
            Err(_) => Err(SqlState::UndefinedColumn
                .error(format!("column \"{column}\" of table \"{name}\" does not exist"))
                .suggesting(column, all.fields().iter().map(|field| field.name().as_str()))),
        });
        let given = if columns.is_empty() && kind != WriteKind::Delete {
            all.clone()
        } else {
            Arc::new(Schema::new(given.collect::<Result<Vec<_>>>()?))
        };
        let zipper = open.managed().and_then(|files| files.layout().zipper().cloned());
        if kind == WriteKind::Apply && zipper.is_none() {
            return Err(SqlState::WrongObjectType
                .error(format!("APPLY CHANGES is for zipper tables, and \"{name}\" is none"))
                .with_hint("A table with a PRIMARY KEY takes changes by INSERT INTO."));
        }
        let storage = open.managed().cloned().map_or(objects.storage(object.id)?.clone(), Storage::Managed);
        let partitioned_by =
            open.definition.partitioned_by.iter().map(|it| open.definition.shown_name(it).into()).collect();
        Ok(Self {
            id: object.id,
            name,
            open: open.clone(),
            storage,
            all,
            given,
            zipper,
            partitioned_by,
            fixed: Vec::new(),
            returned: Arc::default(),
        })
    }

    /// Applies the options of a hint after the table's name, for which `objects` must have opened the table.
    pub(crate) fn with_options(self, objects: &OpenCatalog, options: &OptionMap) -> Result<Self> {
        if options.is_empty() {
            Ok(self)
        } else {
            Ok(Self { storage: objects.storage(hinted_id(self.id, options))?.clone(), ..self })
        }
    }

    /// Applies a PARTITION clause. `is_listed` is true if the statement also has a column list.
    pub(crate) fn in_partition(mut self, spec: Option<&PartitionSpec>, is_listed: bool) -> Result<Self> {
        for (name, value) in spec
            .map(|spec| values_of(spec, &self.partitioned_by, &self.all, &self.name))
            .transpose()?
            .unwrap_or_default()
        {
            if is_listed && self.given.index_of(&name).is_ok() {
                return Err(SqlState::DuplicateColumn.error(format!("column \"{name}\" is given twice")));
            }
            self.given = without(&self.given, &name);
            self.fixed.push((name, value));
        }
        Ok(self)
    }

    /// The one partition that all written rows belong to, if PARTITION gives a value for every partition column.
    pub(crate) fn partition(&self) -> Result<Option<Partition>> {
        let values =
            self.partitioned_by.iter().map(|name| self.fixed.iter().find(|it| it.0 == *name).map(|it| spelt(&it.1)));
        values.collect::<Option<Result<_>>>().transpose()
    }

    pub(crate) fn selection(&self, spec: &PartitionSpec) -> Result<PartitionSelection> {
        PartitionSelection::new(spec, &self.partitioned_by, &self.all, &self.name)
    }

    pub(crate) fn table(&self) -> Result<&Arc<Table>> {
        match &self.storage {
            Storage::Managed(table) => Ok(table),
            Storage::External(_) => Err(SqlError::unsupported(format!(
                "this way of writing to \"{}\", a table with a connector,",
                self.name
            ))
            .with_hint("A table whose connector is a sink takes INSERT INTO.")),
        }
    }

    pub(super) fn stored_name<'a>(&'a self, shown: &'a str) -> &'a str {
        self.open.definition.column(shown).map_or(shown, |it| &it.name)
    }

    /// Some of its columns, under the names that they are stored under.
    pub(crate) fn stored(&self, shown: &Schema) -> SchemaRef {
        let fields = shown.fields().iter().map(|it| it.as_ref().clone().with_name(self.stored_name(it.name())));
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    /// Gives the plan's columns the names that statements know and the table's types, and adds the defaults.
    pub(crate) fn shaped(&self, plan: LogicalPlan, write: &Write, settings: &Settings) -> Result<LogicalPlan> {
        let (kind, sequence, dialect) = (write.kind, write.sequence.as_deref(), settings.dialect_of(&write.rows));
        let (mut columns, spare) =
            if kind == WriteKind::Apply { controls(&plan, self, sequence)? } else { Default::default() };
        let sources = plan.schema().columns().into_iter().map(Expr::Column).zip(plan.schema().fields()).enumerate();
        let mut sources =
            sources.filter(|(place, _)| !spare.contains(place)).map(|(_, it)| it).collect::<Vec<_>>().into_iter();
        let (is_change, width) = (matches!(kind, WriteKind::Update | WriteKind::Delete), sources.len());
        // In Postgres an INSERT that lists no columns may leave the last ones to their defaults.
        let may_be_short = kind == WriteKind::Insert
            && write.columns.is_empty()
            && write.partitions.is_empty()
            && dialect == Dialect::Postgres;
        if is_change {
            columns.extend(sources.next().map(|(number, _)| number.alias(ROW_NUMBER)));
        } else if width > self.given.fields().len() || width < self.given.fields().len() && !may_be_short {
            let message = format!("INSERT has {width} values in a row for {} columns", self.given.fields().len());
            return Err(SqlState::SyntaxError.error(message));
        }
        let mut values = BTreeMap::new();
        for (column, (value, source)) in self.given.fields().iter().zip(sources.by_ref()) {
            let default =
                if write.defaulted.contains(column.name()) { self.default_of(column, settings)? } else { None };
            values.insert(
                column.name().clone(),
                default.map_or_else(|| assign(value, source.data_type(), column, dialect, settings), Ok)?,
            );
        }
        values.extend(self.fixed.iter().map(|(name, value)| (name.clone(), lit(value.clone()))));
        // The planner adds a marker to an old column's name if one of the new values has the same name.
        sources.for_each(|(value, field)| _ = values.entry(without_marks(field.name())).or_insert(value));
        for column in self.all.fields() {
            let value = match values.remove(column.name()) {
                None if !is_change => self.default_of(column, settings)?,
                value => value,
            };
            // ON CONFLICT reads every column of the rows that it was offered.
            let null =
                || write.on_conflict.as_ref().and_then(|_| ScalarValue::try_from(column.data_type()).ok()).map(lit);
            columns.extend(value.or_else(null).map(|it| it.alias(column.name())));
        }
        Ok(LogicalPlanBuilder::new(plan).project(columns)?.build()?)
    }

    /// Gives the columns of a shaped plan the names that they are stored under.
    pub(crate) fn as_stored(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        if !self.open.definition.has_renamed_columns() {
            return Ok(plan);
        }
        let columns =
            plan.schema().columns().into_iter().map(|it| Expr::Column(it.clone()).alias(self.stored_name(&it.name)));
        Ok(LogicalPlanBuilder::new(plan).project(columns)?.build()?)
    }

    /// A batch, whose columns have their stored names, with timestamps of the declared precisions.
    pub(super) fn in_precision(&self, mut batch: RecordBatch) -> Result<RecordBatch> {
        for column in &self.open.definition.columns {
            if let Some((digits, rounds)) = column.traits.digits
                && let Ok(place) = batch.schema_ref().index_of(&column.name)
            {
                let mut columns = batch.columns().to_vec();
                columns[place] = with_digits(&columns[place], digits, rounds)?;
                batch = RecordBatch::try_new(batch.schema(), columns)?;
            }
        }
        Ok(batch)
    }

    /// The batch that [`Self::in_precision`] gives, checked against NOT NULL and the range of timestamps.
    pub(crate) fn checked(&self, batch: RecordBatch) -> Result<RecordBatch> {
        let batch = self.in_precision(batch)?;
        for field in self.all.fields() {
            let column = batch.column_by_name(self.stored_name(field.name()));
            let is_required = !field.is_nullable()
                || self.open.definition.column(field.name()).is_some_and(|it| it.traits.is_required);
            if is_required && batch.num_rows() > 0 && column.is_none_or(|it| it.logical_null_count() > 0) {
                let message =
                    format!("column \"{}\" of table \"{}\" is NOT NULL, but a value is NULL", field.name(), self.name);
                return Err(SqlState::NotNullViolation.error(message));
            }
            if let Some(column) = column.filter(|it| matches!(it.data_type(), DataType::Timestamp(..))) {
                let (values, unit) = raw_values(column)?;
                if min(&values)
                    .into_iter()
                    .chain(max(&values))
                    .any(|it| !FOUR_DIGIT_YEARS.contains(&(Nanos::from(it) * tick(unit))))
                {
                    let message =
                        format!("column \"{}\" holds the years 0 to 9999, and a value is outside them", field.name());
                    return Err(SqlState::DatetimeFieldOverflow.error(message));
                }
            }
        }
        Ok(batch)
    }
}

pub(crate) fn without(schema: &Schema, name: &str) -> SchemaRef {
    Arc::new(Schema::new(schema.fields().iter().filter(|it| it.name() != name).cloned().collect::<Vec<_>>()))
}
