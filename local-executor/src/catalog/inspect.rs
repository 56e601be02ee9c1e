//! SHOW PARTITIONS, CHECK TABLE and EXPLAIN ALTER TABLE.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType::{Date32, Utf8};
use datafusion::common::ScalarValue;
use hopgate_exec::spawn_blocking;
use hopgate_sql::{Inspection, ObjectKind, Privilege};
use hopgate_tables::zipper::{ConversionEstimate, ZipperProblem};
use hopgate_types::{PartialName, Result, SqlError, SqlState};

use super::objects::name_of;
use super::open_table::OpenTable;
use crate::Session;
use crate::auth::RoleAccess;
use crate::observe::QueryRecord;
use crate::query::{plan_lines, tabulate, text};
use crate::write::{PartitionSelection, label, partitions_of};

fn names(all: &[String]) -> Result<RecordBatch> {
    tabulate(all, &[("partition name", Utf8, &|name| text(Some(name)))])
}

fn problems(all: &[ZipperProblem]) -> Result<RecordBatch> {
    tabulate(
        all,
        &[
            ("problem", Utf8, &|it| text(Some(it.kind))),
            ("day", Date32, &|it| ScalarValue::Date32(Some(it.day))),
            ("detail", Utf8, &|it| text(Some(&it.detail))),
        ],
    )
}

fn advice(ConversionEstimate { days, rows, daily_change, versions }: ConversionEstimate, bytes: u64) -> Vec<String> {
    let now = format!("Now: {rows} rows in {days} days, {bytes} bytes.");
    let Some(change) = daily_change else { return vec![now, "An estimate needs rows on two days.".into()] };
    let saving = rows as f64 / versions.max(1) as f64;
    vec![
        now,
        format!("Each day, about {:.2}% of the rows are new or changed.", change * 100.0),
        format!(
            "As a zipper table: about {versions} rows and {:.0} bytes, {saving:.1} times fewer.",
            bytes as f64 / saving
        ),
        match change > 0.5 {
            true => "Advice: do not convert. Most rows change daily, so it would save little and read more slowly.",
            false => "Advice: convert.",
        }
        .into(),
    ]
}

/// An empty batch with the inspection's columns, to describe the statement.
pub(crate) fn no_rows(inspection: &Inspection) -> Result<RecordBatch> {
    match inspection {
        Inspection::Partitions(_) => names(&[]),
        Inspection::Problems => problems(&[]),
        Inspection::Conversion(_) => plan_lines(&[]),
    }
}

impl Session {
    pub(crate) async fn inspect(
        &mut self,
        name: &PartialName,
        inspection: &Inspection,
        record: &QueryRecord,
    ) -> Result<RecordBatch> {
        let objects = self.objects();
        let access = RoleAccess::new(&objects, &self.settings.role);
        let object = access.find(name, &self.settings, Some(ObjectKind::Table))?;
        access.check(Privilege::Select, object)?;
        let (name, table) = (name_of(object), objects.named_table(&name_of(object))?.1);
        let files =
            table.managed().ok_or_else(|| SqlError::unsupported("this statement on a table with a connector"))?;
        let (view, room) = (self.view(files).await?, self.engine.room_for_loads());
        let wrong = |what: &str| Err(SqlState::WrongObjectType.error(format!("table \"{name}\" is {what}")));
        let shown = table.definition.as_shown()?;
        let columns = &shown.partitioned_by;
        match inspection {
            Inspection::Partitions(_) if columns.is_empty() => wrong("not partitioned"),
            Inspection::Partitions(spec) => {
                let selection = PartitionSelection::new(spec, columns, &*shown.stored_schema()?, &name)?;
                let selected = partitions_of(&view, false).into_iter().filter(|it| selection.has(it));
                names(&selected.map(|values| label(columns.iter().zip(values.iter()))).collect::<Vec<_>>())
            }
            Inspection::Problems if !table.is_zipper() => wrong("no zipper table, and only those can be checked"),
            Inspection::Problems => {
                self.admit(&objects.catalog, record).await?;
                problems(&spawn_blocking(move || view.check(room)).await?)
            }
            Inspection::Conversion(_) if table.is_zipper() => wrong("a zipper table already"),
            Inspection::Conversion(options) => {
                let mut definition = table.definition.clone();
                definition.options.extend(options.clone());
                let zipper = OpenTable::check(definition)?.1.and_then(|layout| layout.zipper().cloned());
                let zipper =
                    zipper.ok_or_else(|| SqlError::unsupported("EXPLAIN of an ALTER that makes no zipper table"))?;
                self.admit(&objects.catalog, record).await?;
                plan_lines(&spawn_blocking(move || Ok(advice(view.estimate(&zipper)?, view.snapshot.bytes()))).await?)
            }
        }
    }
}
