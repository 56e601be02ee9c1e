//! Which partitions a statement names, and dropping them.

use std::collections::BTreeSet;

use datafusion::arrow::array::StringArray;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::ScalarValue;
use hopgate_sql::PartitionSpec;
use hopgate_tables::zipper::{DayRows, Load};
use hopgate_tables::{Partition, TableView};
use hopgate_types::time::Zone;
use hopgate_types::{Name, Notice, Result, SqlState, from_text};

use super::target::WriteTarget;
use crate::Session;

/// The values that PARTITION gives, in the types of their columns.
pub(crate) fn values_of(
    spec: &PartitionSpec,
    partitioned_by: &[String],
    columns: &Schema,
    table: &Name,
) -> Result<Vec<(String, ScalarValue)>> {
    if let Some(name) =
        spec.fixed.iter().map(|(name, _)| name).chain(&spec.free).find(|it| !partitioned_by.contains(it))
    {
        return Err(SqlState::UndefinedColumn
            .error(format!("table \"{table}\" is not partitioned by \"{name}\""))
            .suggesting(name, partitioned_by.iter().map(String::as_str)));
    }
    let values = spec.fixed.iter().map(|(name, text)| {
        let value = from_text(
            StringArray::from(vec![text.clone()]),
            columns.field_with_name(name)?.data_type(),
            &Zone::default(),
        );
        Ok((
            name.clone(),
            ScalarValue::try_from_array(&value.map_err(|it| it.within(format_args!("partition \"{name}\"")))?, 0)?,
        ))
    });
    values.collect()
}

/// A partition value as text, in the form that a [`Partition`] holds.
pub(crate) fn spelt(value: &ScalarValue) -> Result<Option<String>> {
    Ok(value.cast_to(&DataType::Utf8)?.try_as_str().flatten().map(String::from))
}

/// A partition's name, such as `dt=2022-08-01/site=a`.
pub(crate) fn label<'a>(parts: impl Iterator<Item = (&'a String, &'a Option<String>)>) -> String {
    let parts = parts.map(|(name, value)| format!("{name}={}", value.as_deref().unwrap_or("__DEFAULT_PARTITION__")));
    parts.collect::<Vec<_>>().join("/")
}

/// Selects partitions by value. Each entry is an index into the partition columns, and the value that it must have.
pub(crate) struct PartitionSelection(Vec<(usize, Option<String>)>);

impl PartitionSelection {
    pub(crate) fn new(spec: &PartitionSpec, partitioned_by: &[String], columns: &Schema, table: &Name) -> Result<Self> {
        let values = values_of(spec, partitioned_by, columns, table)?;
        if let Some(name) = spec.free.first() {
            return Err(SqlState::SyntaxError.error(format!("the partition column \"{name}\" needs a value here")));
        }
        let placed = partitioned_by
            .iter()
            .enumerate()
            .filter_map(|(place, name)| Some((place, values.iter().find(|it| it.0 == *name)?)));
        placed.map(|(place, (_, value))| Ok((place, spelt(value)?))).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn has(&self, partition: &Partition) -> bool {
        self.0.iter().all(|(place, value)| partition.get(*place) == Some(value))
    }
}

/// The partitions that have rows. With `empty_days`, a zipper table's days that were loaded empty are included.
pub(crate) fn partitions_of(view: &TableView, empty_days: bool) -> BTreeSet<Partition> {
    match view.table.layout().zipper() {
        Some(zipper) => view
            .snapshot
            .days
            .all()
            .filter(|(_, it)| empty_days || it.rows > 0)
            .map(|(day, _)| zipper.partition(day))
            .collect(),
        None => view.snapshot.files.iter().map(|file| file.partition.clone()).collect(),
    }
}

impl Session {
    pub(crate) async fn drop_partitions(
        &mut self,
        target: &WriteTarget,
        specs: &[PartitionSpec],
        if_exists: bool,
    ) -> Result<()> {
        let view = self.view(target.table()?).await?;
        let (all, mut doomed) = (partitions_of(&view, true), BTreeSet::new());
        for spec in specs {
            let selection = target.selection(spec)?;
            doomed.extend(all.iter().filter(|it| selection.has(it)));
            if !all.iter().any(|it| selection.has(it)) {
                let label = label(spec.fixed.iter().map(|(name, value)| (name, value)));
                let error =
                    SqlState::UndefinedObject.error(format!("table \"{}\" has no partition {label}", target.name));
                self.notices.push(if if_exists {
                    Notice::new(format!("{error}, skipping"))
                } else {
                    return Err(error);
                });
            }
        }
        let room = self.engine.room_for_loads();
        let write_txn = self.write_txn(target.id, &target.open).await?;
        let Some(zipper) = &target.zipper else {
            return write_txn.remove_files(
                &view.snapshot.files.iter().filter(|it| doomed.contains(&it.partition)).cloned().collect::<Vec<_>>(),
            );
        };
        let mut days = DayRows::new(&view.table, room)?;
        doomed.into_iter().try_for_each(|it| zipper.day_of(it).map(|day| days.add_day(day)))?;
        write_txn.load(days, Load::Drop).await
    }
}
