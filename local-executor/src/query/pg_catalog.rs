//! Queries of `pg_catalog` and `information_schema`, which show a role only what it may use.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::arrow::datatypes::Fields;
use datafusion::common::ScalarValue;
use futures::StreamExt;
use hopgate_exec::block_in_place;
use hopgate_manager::{CatalogObject, ObjectBody, Role};
use hopgate_pg_catalog::{
    Activity, PgType, RelationInfo, RelationKind, RoleInfo, ServerView, answer, describe, reads_only_catalogs,
};
use hopgate_sql::{CatalogQuery, Privilege, Query, Settings, settle_types};
use hopgate_types::{Name, Result, SqlError};

use super::parameters;
use super::relations::RelationScope;
use super::rows::{ResultColumn, ResultStream};
use crate::auth::RoleAccess;
use crate::catalog::{OpenCatalog, name_of};
use crate::observe::system_tables;
use crate::{Description, Engine, Session};

/// The server as one session sees it.
pub(crate) struct CatalogView<'a> {
    engine: &'a Engine,
    objects: &'a OpenCatalog,
    access: RoleAccess<'a>,
    connection: i32,
    defaults: &'a Settings,
    settings: RefCell<Settings>,
    /// What `set_config` has changed: the key, the value, and whether it is local.
    changes: RefCell<Vec<(String, Option<String>, bool)>>,
}

impl<'a> CatalogView<'a> {
    pub(crate) fn new(engine: &'a Engine, objects: &'a OpenCatalog, settings: &'a Settings) -> Self {
        let (access, changes) = (RoleAccess::new(objects, &settings.role), RefCell::default());
        Self { engine, objects, access, connection: 0, defaults: settings, settings: settings.clone().into(), changes }
    }

    fn relation(&self, object: &'a CatalogObject) -> Option<RelationInfo> {
        let (kind, sql, primary_key) = match &object.body {
            ObjectBody::Table(table) => {
                let shown = |it: &String| {
                    table.traits.get(it).and_then(|it| it.shown_name.clone()).unwrap_or_else(|| it.clone())
                };
                (RelationKind::Table, None, table.primary_key.iter().map(shown).collect())
            }
            ObjectBody::View(view) => (RelationKind::View, Some(view.sql.clone()), Vec::new()),
            ObjectBody::Function(_) | ObjectBody::Job(_) => return None,
            ObjectBody::Projection(projection) => (RelationKind::Projection, Some(projection.sql.clone()), Vec::new()),
        };
        let managed = self.objects.table(object.id).and_then(|table| table.managed());
        let storage = managed.or(self.objects.projection(object.id).map(|projection| projection.store()));
        let snapshot = storage.filter(|_| self.access.holds(Privilege::Select, object)).map(|it| it.snapshot());
        let grants = self.objects.catalog.roles().flat_map(|role| {
            let granted = [role.on_objects.get(&object.id), role.on_schemas.get(&object.schema)];
            let is_granted = move |it: &Privilege| granted.iter().flatten().any(|words| words.contains(it.word()));
            Privilege::ON_TABLES.into_iter().filter(is_granted).map(|privilege| (role.name.clone(), privilege))
        });
        Some(RelationInfo {
            id: object.id.as_u128(),
            name: name_of(object),
            kind,
            owner: object.owner.clone(),
            sql,
            primary_key,
            is_managed: managed.is_some(),
            rows: managed.and(snapshot.as_ref()).map(|it| it.files.iter().map(|file| file.rows).sum()),
            bytes: snapshot.map_or(0, |snapshot| snapshot.bytes()),
            comments: object.comments.clone(),
            traits: self
                .objects
                .table(object.id)
                .iter()
                .flat_map(|it| &it.definition.columns)
                .map(|it| (it.shown_name().clone(), it.traits.clone()))
                .collect(),
            reads: object.reads.iter().map(|it| it.as_u128()).collect(),
            grants: grants.filter(|_| kind != RelationKind::Projection).collect(),
        })
    }
}

impl ServerView for CatalogView<'_> {
    fn settings(&self) -> Settings {
        self.settings.borrow().clone()
    }

    fn set(&self, key: &str, value: Option<&str>, is_local: bool) -> Result<()> {
        let (key, default) = self.defaults.get(key)?;
        self.settings.borrow_mut().set(key, value.unwrap_or(default))?;
        self.changes.borrow_mut().retain(|(earlier, _, was_local)| earlier != key || *was_local != is_local);
        self.changes.borrow_mut().push((key.into(), value.map(String::from), is_local));
        Ok(())
    }

    fn schemas(&self) -> Vec<String> {
        self.access.schemas().chain([system_tables::SCHEMA]).map(String::from).collect()
    }

    fn relations(&self) -> Vec<RelationInfo> {
        let system = system_tables::NAMES.into_iter().zip(1..).map(|(name, id)| RelationInfo {
            id,
            ..RelationInfo::built_in(Name::new(system_tables::SCHEMA, name), RelationKind::View)
        });
        self.access.visible().filter_map(|object| self.relation(object)).chain(system).collect()
    }

    fn columns(&self, relation: &Name) -> Fields {
        let settings = self.settings();
        let plan = RelationScope::unchecked(self.engine, self.objects).relation(&relation.clone().into(), &settings);
        plan.and_then(settle_types).map(|plan| plan.schema().fields().clone()).unwrap_or_default()
    }

    fn roles(&self) -> Vec<RoleInfo> {
        let roles = self.objects.catalog.roles().filter(|role| role.name != Role::PUBLIC).map(|role| {
            let settings = role.settings.iter().filter(|_| self.access.is_admin || self.access.name == role.name);
            RoleInfo {
                name: role.name.clone(),
                is_superuser: role.is_superuser,
                can_login: role.can_login,
                connection_limit: role.connection_limit,
                member_of: role.member_of.iter().cloned().collect(),
                settings: settings.map(|(key, value)| format!("{key}={value}")).collect(),
            }
        });
        // Client tools look up their own role, even when no password is required and the name is not in the catalog.
        let guest = self.objects.catalog.role(self.access.name).is_none().then(|| RoleInfo {
            name: self.access.name.into(),
            is_superuser: self.access.is_admin,
            can_login: true,
            ..RoleInfo::default()
        });
        roles.chain(guest).collect()
    }

    fn holds(&self, role: &str, privilege: Privilege, schema: &str, relation: Option<&str>) -> bool {
        let access = RoleAccess::new(self.objects, role);
        match relation.and_then(|name| self.objects.catalog.find(schema, name)) {
            Some(object) => access.holds(privilege, object),
            None => access.holds_on_schema(privilege, schema),
        }
    }

    fn connection_id(&self) -> i32 {
        self.connection
    }

    fn connections(&self) -> Vec<Activity> {
        self.engine.connections.seen_by(&self.access)
    }

    fn signal(&self, connection: i32, terminates: bool) -> Result<bool> {
        self.engine.connections.signal(&self.access, connection, terminates)
    }
}

/// Interrupts a catalog query when dropped.
struct InterruptOnDrop(Arc<AtomicBool>);

impl Drop for InterruptOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// `Ok` with the result, or `Err` with the same query for the general planner.
type OrGeneralQuery<'q, T> = Result<T, &'q Query>;

impl Session {
    /// Describes a catalog query. The general planner takes one that reads other tables too, or needs its features.
    pub(crate) fn describe_catalog<'q>(
        &self,
        query: &'q CatalogQuery,
        declared: &[Option<PgType>],
    ) -> Result<OrGeneralQuery<'q, Description>> {
        if !reads_only_catalogs(&query.ast) {
            return query.otherwise.as_ref().map(Err).map_err(Clone::clone);
        }
        let (objects, zone) = (self.objects(), &self.settings.zone);
        let column =
            |(name, pg_type): (String, PgType)| ResultColumn { name, data_type: pg_type.data_type(zone), pg_type };
        let types: Vec<_> = declared.iter().map(|it| it.map(|it| it.data_type(zone))).collect();
        if let Ok(general) = &query.otherwise
            && query.is_ordinary()
            && self.describe_query(general, &types).is_ok()
        {
            return Ok(Err(general));
        }
        match (
            block_in_place(async {
                describe(&query.ast, declared, &CatalogView::new(&self.engine, &objects, &self.settings))
            }),
            &query.otherwise,
        ) {
            (Ok(signature), _) => Ok(Ok(Description {
                parameters: signature.parameters.into_iter().map(|it| column((String::new(), it))).collect(),
                columns: Some(signature.columns.into_iter().map(column).collect()),
            })),
            (Err(_), Ok(general)) if self.describe_query(general, &types).is_ok() => Ok(Err(general)),
            (Err(error), _) => Err(error),
        }
    }

    pub(crate) async fn query_catalog<'q>(
        &mut self,
        query: &'q CatalogQuery,
        values: &[ScalarValue],
    ) -> Result<OrGeneralQuery<'q, ResultStream>> {
        let declared: Vec<_> = parameters::types_of(values).iter().map(|it| it.as_ref().map(PgType::of)).collect();
        let columns = match self.describe_catalog(query, &declared)? {
            Ok(description) => description.columns.unwrap_or_default(),
            Err(general) => return Ok(Err(general)),
        };
        let (engine, ast, values, cancel_guard) =
            (self.engine.clone(), query.ast.clone(), values.to_vec(), InterruptOnDrop(Arc::default()));
        let (settings, defaults, connection, abandoned) =
            (self.settings.clone(), self.defaults.clone(), self.session_info.id, cancel_guard.0.clone());
        let objects = self.objects();
        let work = move || {
            let catalog_view =
                CatalogView { connection, defaults: &defaults, ..CatalogView::new(&engine, &objects, &settings) };
            answer(&ast, &values, &catalog_view, &abandoned).map(|batch| (batch, catalog_view.changes.take()))
        };
        let (batch, changes) =
            self.engine.runtime.background().spawn_blocking(work).await.map_err(SqlError::internal)??;
        changes.iter().try_for_each(|(key, value, is_local)| self.set(key, value.as_deref(), *is_local))?;
        Ok(Ok(ResultStream::new(columns.into(), futures::stream::iter([Ok(batch)]).boxed(), ())))
    }
}
