//! Queries of `pg_catalog` and `information_schema`, which show a role only what it may use.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::arrow::datatypes::Fields;
use datafusion::common::ScalarValue;
use futures::StreamExt;
use hopgate_exec::apart;
use hopgate_manager::{Body, Object, Role};
use hopgate_pg_catalog::{Activity, PgType, Relation, RelationKind, Server, answer, describe, reads_only_catalogs};
use hopgate_sql::{CatalogQuery, Privilege, Query, Settings, settle_types};
use hopgate_types::{Name, Result, SqlError};

use crate::access::Access;
use crate::objects::{Objects, name_of};
use crate::relations::Scope;
use crate::{Column, Description, Engine, Rows, Session, parameters, system_tables};

/// The server as one session sees it.
pub(crate) struct Sight<'a> {
    engine: &'a Engine,
    objects: &'a Objects,
    access: Access<'a>,
    connection: i32,
    defaults: &'a Settings,
    settings: RefCell<Settings>,
    /// What `set_config` has changed: the key, the value, and whether it is local.
    changes: RefCell<Vec<(String, Option<String>, bool)>>,
}

impl<'a> Sight<'a> {
    pub(crate) fn new(engine: &'a Engine, objects: &'a Objects, settings: &'a Settings) -> Self {
        let (access, changes) = (Access::new(objects, &settings.role), RefCell::default());
        Self { engine, objects, access, connection: 0, defaults: settings, settings: settings.clone().into(), changes }
    }

    fn relation(&self, object: &'a Object) -> Option<Relation> {
        let (kind, sql, primary_key) = match &object.body {
            Body::Table(table) => (RelationKind::Table, None, table.primary_key.clone()),
            Body::View(view) => (RelationKind::View, Some(view.sql.clone()), Vec::new()),
            Body::Function(_) | Body::Job(_) => return None,
            Body::Projection(projection) => (RelationKind::Projection, Some(projection.sql.clone()), Vec::new()),
        };
        let managed = self.objects.table(object.id).and_then(|table| table.managed());
        let storage = managed.or(self.objects.projection(object.id).map(|projection| projection.store()));
        let snapshot = storage.filter(|_| self.access.holds(Privilege::Select, object)).map(|it| it.snapshot());
        let grants = self.objects.catalog.roles().flat_map(|role| {
            let granted = [role.on_objects.get(&object.id), role.on_schemas.get(&object.schema)];
            let is_granted = move |it: &Privilege| granted.iter().flatten().any(|words| words.contains(it.word()));
            Privilege::ON_TABLES.into_iter().filter(is_granted).map(|privilege| (role.name.clone(), privilege))
        });
        Some(Relation {
            id: object.id.as_u128(),
            name: name_of(object),
            kind,
            owner: object.owner.clone(),
            sql,
            primary_key,
            is_managed: managed.is_some(),
            rows: managed.and(snapshot.as_ref()).map(|it| it.files.iter().map(|file| file.rows).sum()),
            bytes: snapshot.map_or(0, |snapshot| snapshot.bytes()),
            grants: grants.filter(|_| kind != RelationKind::Projection).collect(),
        })
    }
}

impl Server for Sight<'_> {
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

    fn relations(&self) -> Vec<Relation> {
        let system = system_tables::NAMES.into_iter().zip(1..).map(|(name, id)| Relation {
            id,
            ..Relation::built_in(Name::new(system_tables::SCHEMA, name), RelationKind::View)
        });
        self.access.visible().filter_map(|object| self.relation(object)).chain(system).collect()
    }

    fn columns(&self, relation: &Name) -> Fields {
        let settings = self.settings();
        let plan = Scope::unchecked(self.engine, self.objects).relation(&relation.clone().into(), &settings);
        plan.and_then(settle_types).map(|plan| plan.schema().fields().clone()).unwrap_or_default()
    }

    fn roles(&self) -> Vec<hopgate_pg_catalog::Role> {
        let roles = self.objects.catalog.roles().filter(|role| role.name != Role::PUBLIC).map(|role| {
            let settings = role.settings.iter().filter(|_| self.access.is_admin || self.access.name == role.name);
            hopgate_pg_catalog::Role {
                name: role.name.clone(),
                is_superuser: role.is_superuser,
                can_login: role.can_login,
                connection_limit: role.connection_limit,
                member_of: role.member_of.iter().cloned().collect(),
                settings: settings.map(|(key, value)| format!("{key}={value}")).collect(),
            }
        });
        // Tools look themselves up, also where no password is asked for and any name is let in.
        let guest = self.objects.catalog.role(self.access.name).is_none().then(|| hopgate_pg_catalog::Role {
            name: self.access.name.into(),
            is_superuser: self.access.is_admin,
            can_login: true,
            ..hopgate_pg_catalog::Role::default()
        });
        roles.chain(guest).collect()
    }

    fn holds(&self, role: &str, privilege: Privilege, schema: &str, relation: Option<&str>) -> bool {
        let access = Access::new(self.objects, role);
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

/// Stops a query of the catalogs when it is dropped.
struct Leash(Arc<AtomicBool>);

impl Drop for Leash {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// An answer, or the same query for the general planner.
type Or<'q, T> = Result<T, &'q Query>;

impl Session {
    /// The general planner takes a query that reads other tables too, or that needs what only it has.
    pub(crate) fn describe_catalog<'q>(
        &self,
        query: &'q CatalogQuery,
        declared: &[Option<PgType>],
    ) -> Result<Or<'q, Description>> {
        if !reads_only_catalogs(&query.ast) {
            return query.otherwise.as_ref().map(Err).map_err(Clone::clone);
        }
        let (objects, zone) = (self.engine.objects(), &self.settings.zone);
        let column = |(name, pg_type): (String, PgType)| Column { name, data_type: pg_type.data_type(zone), pg_type };
        let types: Vec<_> = declared.iter().map(|it| it.map(|it| it.data_type(zone))).collect();
        if let Ok(general) = &query.otherwise
            && query.is_ordinary()
            && self.describe_query(general, &types).is_ok()
        {
            return Ok(Err(general));
        }
        match (
            apart(async { describe(&query.ast, declared, &Sight::new(&self.engine, &objects, &self.settings)) }),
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
    ) -> Result<Or<'q, Rows>> {
        let declared: Vec<_> = parameters::types_of(values).iter().map(|it| it.as_ref().map(PgType::of)).collect();
        let columns = match self.describe_catalog(query, &declared)? {
            Ok(description) => description.columns.unwrap_or_default(),
            Err(general) => return Ok(Err(general)),
        };
        let (engine, ast, values, leash) =
            (self.engine.clone(), query.ast.clone(), values.to_vec(), Leash(Arc::default()));
        let (settings, defaults, connection, abandoned) =
            (self.settings.clone(), self.defaults.clone(), self.presence.id, leash.0.clone());
        let work = move || {
            let objects = engine.objects();
            let sight = Sight { connection, defaults: &defaults, ..Sight::new(&engine, &objects, &settings) };
            answer(&ast, &values, &sight, &abandoned).map(|batch| (batch, sight.changes.take()))
        };
        let (batch, changes) =
            self.engine.runtime.background().spawn_blocking(work).await.map_err(SqlError::internal)??;
        changes.iter().try_for_each(|(key, value, is_local)| self.set(key, value.as_deref(), *is_local))?;
        Ok(Ok(Rows::new(columns.into(), futures::stream::iter([Ok(batch)]).boxed(), ())))
    }
}
