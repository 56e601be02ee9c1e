//! Plans a job from its record: one or more INSERTs, over the catalog and the job's own copies of temporary objects.

use std::collections::BTreeSet;
use std::sync::Arc;

use hopgate_manager::{CatalogObject, InsertRecord, JobRecord};
use hopgate_sql::{Parsed, Privilege, Settings, Statement, Write, WriteKind, parse};
use hopgate_streaming::{SinkTable, StreamPlan, StreamQuery, ZipperCalendar};
use hopgate_types::{Dialect, PartialName, Result, SqlError};
use uuid::Uuid;

use crate::Engine;
use crate::auth::PrivilegeClaim;
use crate::catalog::{OpenCatalog, is_temporary, name_of};
use crate::query::RelationScope;
use crate::write::{WriteTarget, without};

pub(crate) struct PlannedJob {
    pub(crate) plan: StreamPlan,
    /// The shared objects that the job reads, and the tables that it writes.
    pub(crate) uses: BTreeSet<Uuid>,
    /// The same of temporary objects.
    pub(crate) temporaries: Vec<CatalogObject>,
}

/// What a job's statements read and write, and the privileges that this takes.
#[derive(Default)]
struct JobUses {
    read: BTreeSet<Uuid>,
    claims: Vec<PrivilegeClaim>,
}

fn target_of(
    objects: &OpenCatalog,
    settings: &Settings,
    write: &Write,
    table: &PartialName,
    columns: &[String],
) -> Result<WriteTarget> {
    let target = WriteTarget::of_any(objects, settings, table, columns, write.kind)?
        .in_partition(write.partitions.first(), !columns.is_empty())?;
    Ok(match target.zipper.as_ref().map(|it| it.day_column()).filter(|_| write.kind == WriteKind::Apply) {
        // The job computes each row's day, so the query does not supply that column.
        Some(day) => {
            let mut target = target.clone();
            (target.all, target.given) = (without(&target.all, day), without(&target.given, day));
            target
        }
        None => target,
    })
}

/// The catalog record of a new job, with no state directory yet.
pub(crate) fn record_for(objects: &OpenCatalog, writes: &[Write], settings: &Settings) -> Result<JobRecord> {
    let mut inserts = writes.iter().map(|write| {
        let target = target_of(objects, settings, write, &write.table, &write.columns)?;
        // A materialized table's own job is the first to write it.
        if objects.jobs().any(|(_, job, _)| job.writes(target.id)) {
            target.check_not_materialized()?;
        }
        let columns = target.given.fields().iter().map(|field| field.name().clone()).collect();
        Ok(InsertRecord { sql: write.text.as_deref().unwrap_or_default().into(), table: target.id, columns })
    });
    Ok(JobRecord {
        first_insert: inserts.next().unwrap_or_else(|| Err(SqlError::internal("a job has no INSERT")))?,
        other_inserts: inserts.collect::<Result<_>>()?,
        temporaries: Vec::new(),
        widths: Default::default(),
        settings: settings
            .of_job()
            .into_iter()
            .chain([(Dialect::SETTING.into(), settings.dialect_for(true).name().into())])
            .collect(),
        directory: String::new(),
        is_remote: false,
        is_homeless: false,
        stopped: false,
        generation: 0,
    })
}

impl Engine {
    /// Plans a job with the present privileges of `role`. With `within`, names resolve to the objects which that job
    /// read when it was created.
    pub(crate) fn plan_job(
        &self,
        objects: &OpenCatalog,
        record: &JobRecord,
        role: &str,
        within: Option<&CatalogObject>,
    ) -> Result<PlannedJob> {
        let mut settings = Settings::default();
        settings.role = role.into();
        record.settings.iter().try_for_each(|(key, value)| settings.set(key, value))?;
        // A job of format 1 names no dialect.
        (settings.has_released_types, settings.dialect) =
            (settings.dialect.is_none(), Some(settings.dialect_for(true)));
        let objects = Arc::new(if within.is_some() {
            objects.with_only_temporaries(self, &record.temporaries)
        } else {
            objects.clone()
        });
        let within = within.map(|job| {
            let reads = job.reads.iter().copied().chain(record.temporaries.iter().map(|it| it.id)).collect();
            CatalogObject { reads, ..job.clone() }
        });
        let mut uses = JobUses::default();
        let queries = record
            .inserts()
            .map(|insert| self.plan_insert(&objects, (record, insert), &settings, within.as_ref(), &mut uses));
        let queries = queries.collect::<Result<Vec<_>>>()?;
        if uses.read.iter().any(|id| record.writes(*id)) {
            return Err(SqlError::unsupported("a job that reads a table which it writes"));
        }
        uses.read.extend(record.inserts().map(|it| it.table));
        let temporaries: Vec<_> =
            uses.read.iter().filter_map(|id| objects.catalog.object(*id)).filter(|it| is_temporary(it)).collect();
        if let Some(table) = temporaries.iter().find(|it| objects.table(it.id).is_some_and(|it| it.managed().is_some()))
        {
            return Err(SqlError::unsupported(format!(
                "a job that uses the temporary table \"{}\", which has no connector,",
                table.name
            ))
            .with_detail("Its rows end with the connection, and the job would outlast that."));
        }
        uses.read.retain(|id| temporaries.iter().all(|it| it.id != *id));
        let plan = StreamPlan::new(&queries, &self.streaming, self.permission(uses.claims))?;
        Ok(PlannedJob {
            plan,
            uses: uses.read,
            temporaries: temporaries.into_iter().map(|it| CatalogObject::clone(it)).collect(),
        })
    }

    fn plan_insert(
        &self,
        objects: &Arc<OpenCatalog>,
        (record, insert): (&JobRecord, &InsertRecord),
        settings: &Settings,
        within: Option<&CatalogObject>,
        uses: &mut JobUses,
    ) -> Result<StreamQuery> {
        let Some(Parsed { statement: Statement::Write(write), .. }) = parse(&insert.sql)?.pop() else {
            return Err(SqlError::internal("a job has no INSERT"));
        };
        let (settings, role) = (write.rows.hints.over(settings)?, &*settings.role);
        let objects = &objects.with_hinted(&write.rows.hints.tables, &settings, &self.warehouse)?;
        let table = objects.catalog.object(insert.table).ok_or_else(|| SqlError::internal("a job's table is gone"))?;
        let target = target_of(objects, &settings, &write, &name_of(table).into(), &insert.columns)?
            .with_options(objects, &write.options)?;
        if target.zipper.is_some() && (write.kind != WriteKind::Apply || write.sequence.is_some()) {
            return Err(SqlError::unsupported("this job into a zipper table").with_hint(
                "Write APPLY CHANGES INTO t SELECT … FROM a mysql-cdc or postgres-cdc table, with no SEQUENCE BY.",
            ));
        }
        let takes_identity = |it: &&String| target.given.index_of(target.open.definition.shown_name(it)).is_err();
        if target.open.definition.is_key_enforced || target.identities().iter().any(takes_identity) {
            return Err(SqlError::unsupported(
                "a job into a table with an enforced PRIMARY KEY, or one that takes values of a serial column,",
            )
            .with_hint("A job's table has a key that is NOT ENFORCED, or none."));
        }
        let (scope, kind) = (RelationScope::new(self, objects, role), write.kind);
        let mut scope = within.map(|job| scope.within(job)).unwrap_or(scope);
        (scope.is_stream, scope.widths) = (true, Some(&record.widths));
        let rows = scope.plan(&write.rows, &settings)?;
        let rows = target.shaped(
            rows,
            &Write { kind: WriteKind::Insert, columns: insert.columns.clone(), ..*write },
            &settings,
        )?;
        let rows = target.as_stored(rows)?;
        if !rows.get_parameter_names()?.is_empty() {
            return Err(SqlError::unsupported("a parameter in a job"));
        }
        uses.claims.extend(scope.claims());
        uses.claims.extend(WriteTarget::privileges(kind).iter().map(|privilege| (role.into(), *privilege, target.id)));
        uses.read.extend(scope.into_read());
        let destination = SinkTable {
            name: target.name.to_string(),
            storage: target.storage.clone(),
            schema: target.stored(&target.all),
            key: target.zipper.as_ref().map_or(target.open.definition.primary_key.clone(), |it| it.key()),
            calendar: target
                .zipper
                .as_ref()
                .map(|_| ZipperCalendar { zone: settings.zone.clone(), room: self.room_for_loads() }),
            may_delete: self.permission(vec![(role.into(), Privilege::Delete, target.id)]),
            check: Arc::new(move |batch| target.checked(batch)),
        };
        Ok(StreamQuery { rows, settings, destination: Some(destination) })
    }
}
