//! A table of the catalog, with its definition checked and its storage at hand.

use crate::advice::AutomaticOptions;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::{DataType, FieldRef, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::logical_expr::ExprSchemable;
use hopgate_connectors::{ConnectorMemo, ExternalTable, Storage};
use hopgate_formats::CONNECTOR;
use hopgate_projections::Retention;
use hopgate_sql::{ColumnDefault, ColumnDefinition, ColumnKind, Settings, TableDefinition};
use hopgate_tables::io::Location;
use hopgate_tables::zipper::Zipper;
use hopgate_tables::{CachePolicy, Table, TableLayout};
use hopgate_types::time::{Nanos, Zone, parse_duration};
use hopgate_types::{JSON, JSONB, Result, SqlError, SqlState, UUID, check_options, map_leaves, without_marks};
use uuid::Uuid;

const ZIPPER_OPTIONS: [&str; 3] = ["layout", "zipper.key", "zipper.date-format"];

#[derive(Debug)]
pub(crate) struct OpenTable {
    pub(crate) definition: TableDefinition,
    /// The stored columns.
    pub(crate) schema: SchemaRef,
    /// What queries read. `None` for a managed table until [`Self::attach`]. A zipper table is read as an external
    /// table, because its files do not hold its rows in the form that queries see.
    pub(crate) storage: Option<Storage>,
    files: Option<Arc<Table>>,
    pub(crate) retention: Option<Retention>,
    /// Whether the event time is a TIMESTAMP without a time zone, rather than an instant.
    has_wall_time: bool,
    /// How far back FOR SYSTEM_TIME AS OF must be able to reach.
    pub(crate) history: Duration,
    pub(crate) automatic: AutomaticOptions,
}

impl OpenTable {
    /// The cache policy. A table with a key stays hot, because each commit and each lookup searches it.
    pub(crate) fn cache_policy(&self) -> CachePolicy {
        if self.definition.primary_key.is_empty() && !self.is_zipper() { CachePolicy::Fresh } else { CachePolicy::Hot }
    }

    /// The event time before which rows have expired, if the table has a retention.
    pub(crate) fn cutoff(&self) -> Option<Nanos> {
        self.retention.as_ref()?.cutoff(self.has_wall_time.then(Zone::default).as_ref()).ok()
    }

    /// The table's files. `None` if it has a connector.
    pub(crate) fn managed(&self) -> Option<&Arc<Table>> {
        self.files.as_ref()
    }

    pub(crate) fn external(&self) -> Option<&Arc<ExternalTable>> {
        if let Some(Storage::External(table)) = &self.storage { Some(table) } else { None }
    }

    pub(crate) fn is_zipper(&self) -> bool {
        self.zipper_options()[0].is_some()
    }

    pub(crate) fn zipper_options(&self) -> [Option<&String>; 3] {
        ZIPPER_OPTIONS.map(|key| self.definition.options.get(key))
    }

    /// Tells the table's connector where in the warehouse to keep its memo: the facts that it must remember.
    pub(crate) fn keep_memo(&self, warehouse: &Location, id: Uuid) {
        self.external().into_iter().for_each(|table| table.keep_in(ConnectorMemo::new(warehouse, id)));
    }

    /// Gives a managed table its files.
    pub(crate) fn attach(&mut self, files: Arc<Table>) -> Result<()> {
        self.storage = Some(if self.is_zipper() {
            Storage::External(Arc::new(ExternalTable::of_zipper(files.clone(), &self.definition.resolved()?)))
        } else {
            Storage::Managed(files.clone())
        });
        self.files = Some(files);
        Ok(())
    }

    /// This definition, with the storage that the table had under its old definition.
    pub(crate) fn stored_like(self, old: &Self) -> Self {
        Self { storage: old.storage.clone(), files: old.files.clone(), ..self }
    }

    /// Validates a definition. For a managed table it also returns the layout, and the caller attaches the storage.
    pub(crate) fn check(mut definition: TableDefinition) -> Result<(Self, Option<Arc<TableLayout>>)> {
        let is_managed = !definition.options.contains_key(CONNECTOR);
        let refuses_null_keys = is_managed && !definition.is_materialized;
        for column in
            definition.columns.iter_mut().filter(|it| refuses_null_keys && definition.primary_key.contains(&it.name))
        {
            if let ColumnKind::Stored { nullable, .. } = &mut column.kind {
                *nullable = false;
            }
        }
        let (schema, time_columns) = (definition.stored_schema()?, definition.time_columns()?);
        let automatic = AutomaticOptions::parse(&definition.options)?;
        let mut table = Self {
            automatic,
            definition,
            schema,
            storage: None,
            files: None,
            retention: None,
            has_wall_time: false,
            history: Duration::ZERO,
        };
        table.check_columns(is_managed)?;
        let TableDefinition { columns, watermark, primary_key, partitioned_by, options, .. } = &table.definition;
        if !is_managed {
            let mut resolved = table.definition.resolved()?;
            resolved.options.retain(|key, _| !AutomaticOptions::KEYS.contains(&key.as_str()));
            table.storage = Some(Storage::External(Arc::new(ExternalTable::new(&resolved)?)));
            table.external().filter(|_| automatic.is_on).into_iter().try_for_each(|it| it.check_projectable())?;
            return Ok((table, None));
        }
        if columns.iter().any(|column| matches!(column.kind, ColumnKind::Stored { metadata: Some(_), .. })) {
            return Err(SqlError::unsupported("METADATA on a managed table"));
        }
        check_options(
            "a managed table",
            options,
            &[&[CONNECTOR, "history"], &Retention::OPTIONS[..], &ZIPPER_OPTIONS[..], &AutomaticOptions::KEYS[..]]
                .concat(),
        )?;
        if table.zipper_options().iter().any(Option::is_some) {
            return table.zipper_layout().map(|layout| (table, Some(layout)));
        }
        table.retention = Retention::parse(options)?;
        let history = options.get("history").map(|text| parse_duration("history", text)).transpose()?;
        table.history = history.unwrap_or_default().min(Duration::from_secs(10_000 * 366 * 86_400));
        let event_time = watermark.as_ref().map(|watermark| &watermark.column);
        let is_timed = match (time_columns.as_slice(), event_time) {
            ([first, ..], Some(column)) => without_marks(&first.name) == *column,
            (only, _) => only.len() == 1 && event_time.is_none() && table.definition.timestamps()? == 1,
        };
        if table.retention.is_some() && !is_timed {
            return Err(SqlState::InvalidObjectDefinition
                .error("\"retention\" needs to know which column is the event time")
                .with_hint("Declare a WATERMARK on a timestamp that depends on neither the clock nor the time zone."));
        }
        let columns = DFSchema::try_from(table.schema.clone())?;
        let time = time_columns.first().map(|clock| clock.expr.get_type(&columns)).transpose()?;
        table.has_wall_time = !matches!(time, Some(DataType::Timestamp(_, Some(_))));
        let layout = TableLayout::of_table(table.schema.clone(), time_columns, primary_key, partitioned_by)?;
        let renamed: BTreeMap<_, _> = table
            .definition
            .columns
            .iter()
            .filter_map(|it| Some((it.name.clone(), it.traits.shown_name.clone()?)))
            .collect();
        // Once Delta maps columns, it must go on doing so.
        let is_mapped = !renamed.is_empty() || !table.definition.dropped_columns.is_empty();
        let layout = if is_mapped { layout.renaming(&renamed)? } else { layout };
        Ok((table, Some(layout)))
    }

    /// Checks the defaults, and refuses what only a managed table can have.
    fn check_columns(&self, is_managed: bool) -> Result<()> {
        if !is_managed && self.definition.is_key_enforced {
            return Err(SqlError::unsupported("an enforced PRIMARY KEY on a table with a connector")
                .with_hint("Add NOT ENFORCED."));
        }
        for (column, field) in self.stored_columns() {
            let refused =
                |what: &str| Err(SqlError::unsupported(format!("{what}, as in column \"{}\",", column.shown_name())));
            let has = |leaf: &DataType| {
                map_leaves(field.data_type(), &|it| if it == leaf { DataType::Null } else { it.clone() })
                    != *field.data_type()
            };
            if !is_managed && [JSON, JSONB, UUID].iter().any(has) {
                return refused("json, jsonb or uuid in a table with a connector");
            } else if field.data_type().is_nested() && has(&UUID) {
                return refused("a uuid within an ARRAY, a ROW or a MAP");
            }
            match &column.traits.default {
                Some(ColumnDefault::Identity { .. }) if !is_managed || !field.data_type().is_integer() => {
                    return refused("an identity that is not an integer of a managed table");
                }
                Some(default) => drop(default.plan(field, Arc::default, &Settings::default())?),
                None => {}
            }
        }
        Ok(())
    }

    pub(crate) fn stored_columns(&self) -> impl Iterator<Item = (&ColumnDefinition, &FieldRef)> {
        self.definition
            .columns
            .iter()
            .filter(|it| matches!(it.kind, ColumnKind::Stored { .. }))
            .zip(self.schema.fields())
    }

    /// Whether writes refuse NULL in the column that is stored under this name.
    pub(crate) fn requires(&self, stored: &str) -> bool {
        self.stored_columns()
            .any(|(column, field)| column.name == stored && (column.traits.is_required || !field.is_nullable()))
    }

    /// Whether rows that were right for the columns of `old` may be wrong for these.
    pub(crate) fn demands_more_than(&self, old: &Self) -> bool {
        !std::ptr::eq(self, old)
            && self.stored_columns().any(|(column, field)| {
                self.requires(&column.name) && !old.requires(&column.name)
                    || old
                        .schema
                        .field_with_name(&column.name)
                        .map_or(column.traits.default.is_some(), |it| it.data_type() != field.data_type())
            })
    }

    fn zipper_layout(&self) -> Result<Arc<TableLayout>> {
        let TableDefinition { primary_key, partitioned_by, options, .. } = &self.definition;
        let [Some("zipper"), Some(key), format] = self.zipper_options().map(|it| it.map(String::as_str)) else {
            return Err(SqlState::InvalidParameterValue
                .error("a zipper table needs 'layout' = 'zipper' and 'zipper.key', and there is no other layout"));
        };
        if let Some(option) = ["retention", "history"].into_iter().find(|it| options.contains_key(*it)) {
            return Err(SqlError::unsupported(format!("\"{option}\" on a zipper table")));
        } else if !primary_key.is_empty() {
            return Err(
                SqlError::unsupported("a PRIMARY KEY on a zipper table").with_hint("'zipper.key' takes its place.")
            );
        }
        TableLayout::of_zipper(Zipper::new(&self.schema, partitioned_by, key, format)?)
    }
}
