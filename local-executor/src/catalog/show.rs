//! SHOW and DESCRIBE.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType::{Boolean, Utf8};
use hopgate_formats::CONNECTOR;
use hopgate_manager::{CatalogObject, ObjectBody};
use hopgate_pg_catalog::is_catalog;
use hopgate_sql::ColumnDefinition;
use hopgate_sql::{ColumnDefault, ColumnKind, ObjectKind, Privilege, Show, TableDefinition, built_in_functions};
use hopgate_types::{OptionMap, PartialName, Result, portable_name, quote, shown_option, type_name, without_marks};

use super::objects::{OpenCatalog, kind_of};
use super::table_records::definition_of;
use crate::Session;
use crate::auth::RoleAccess;
use crate::observe::system_tables;
use crate::query::{RelationScope, tabulate, text};

fn list(title: &str, items: &[&str]) -> Result<RecordBatch> {
    tabulate(items, &[(title, Utf8, &|item| text(Some(item)))])
}

fn seen<'a>(access: &RoleAccess<'a>, object: &'a CatalogObject) -> Result<&'a CatalogObject> {
    if access.sees(object) { Ok(object) } else { access.check(Privilege::Select, object).map(|()| object) }
}

fn metadata_clause(key: &str, column: &ColumnDefinition) -> String {
    format!("METADATA FROM '{}'{}", key.replace('\'', "''"), if column.traits.is_persisted { "" } else { " VIRTUAL" })
}

/// The statement that would recreate the object, with secrets masked.
fn creation(object: &CatalogObject) -> String {
    let name = format!("{}.{}", quote(&object.schema), quote(&object.name));
    let literal = |text: &str| format!("'{}'", text.replace('\'', "''"));
    let with = |options: &OptionMap| {
        let pairs =
            options.iter().map(|(key, value)| format!("  {} = {}", literal(key), literal(&shown_option(key, value))));
        if options.is_empty() {
            String::new()
        } else {
            format!(" WITH (\n{}\n)", pairs.collect::<Vec<_>>().join(",\n"))
        }
    };
    let table = match &object.body {
        body if let Some(declaration) = body.declaration() => {
            return format!("CREATE MATERIALIZED TABLE {name} {declaration}");
        }
        ObjectBody::View(view) => return format!("CREATE VIEW {name} AS\n{}", view.sql),
        ObjectBody::Projection(it) => return format!("CREATE PROJECTION {name}{} AS\n{}", with(&it.options), it.sql),
        ObjectBody::Job(job) => return hopgate_sql::masked(&job.statement()),
        ObjectBody::Function(it) => {
            let parameters: Vec<_> = it
                .parameters
                .iter()
                .map(|(name, data_type)| format!("{} {}", quote(name), portable_name(data_type)))
                .collect();
            let volatility =
                it.is_volatile.map_or("", |is_volatile| if is_volatile { " VOLATILE" } else { " IMMUTABLE" });
            return format!(
                "CREATE FUNCTION {name}({}) RETURNS {}{volatility} RETURN {}",
                parameters.join(", "),
                portable_name(&it.returns),
                it.body
            );
        }
        ObjectBody::Table(record) => definition_of(record).as_shown().unwrap_or_else(|_| definition_of(record)),
    };
    let columns = table.columns.iter().map(|column| match &column.kind {
        ColumnKind::Stored { data_type, nullable, metadata } => {
            let origin =
                metadata.as_deref().map(|key| format!(" {}", metadata_clause(key, column))).unwrap_or_default();
            let data_type = match (column.traits.digits, data_type.split_once('(')) {
                (Some((digits, _)), Some((name, _))) => format!("{name}({digits})"),
                _ => data_type.clone(),
            };
            let declared = format!("{} {}", quote(&column.name), portable_name(&data_type));
            // The original case of names matters only with a connector, which shows them to other programs.
            let spellings = if table.options.contains_key(CONNECTOR) { &column.spellings[..] } else { &[] };
            let default = match &column.traits.default {
                Some(ColumnDefault::Expression { sql, .. }) => format!(" DEFAULT {sql}"),
                Some(ColumnDefault::Identity { start, step, is_always }) => format!(
                    " GENERATED {} AS IDENTITY (START WITH {start} INCREMENT BY {step})",
                    if *is_always { "ALWAYS" } else { "BY DEFAULT" }
                ),
                None => String::new(),
            };
            let required = if *nullable && !column.traits.is_required { "" } else { " NOT NULL" };
            format!("{}{default}{required}{origin}", with_declared_case(&declared, spellings))
        }
        ColumnKind::Computed { expression, .. } => format!("{} AS {expression}", quote(&column.name)),
    });
    let watermark =
        table.watermark.iter().map(|it| format!("WATERMARK FOR {} AS {}", quote(&it.column), it.expression));
    let key: Vec<_> = table.primary_key.iter().map(|column| quote(column)).collect();
    let key = (!key.is_empty()).then(|| {
        format!("PRIMARY KEY ({}){}", key.join(", "), if table.is_key_enforced { "" } else { " NOT ENFORCED" })
    });
    let parts: Vec<_> = columns.chain(watermark).chain(key).collect();
    let partitions: Vec<_> = table.partitioned_by.iter().map(|column| quote(column)).collect();
    let partitions =
        if partitions.is_empty() { String::new() } else { format!(" PARTITIONED BY ({})", partitions.join(", ")) };
    format!("CREATE TABLE {name} (\n  {}\n){partitions}{}", parts.join(",\n  "), with(&table.options))
}

impl Session {
    pub(crate) fn show(&self, what: &Show) -> Result<RecordBatch> {
        let objects = self.objects();
        let access = RoleAccess::new(&objects, &self.settings.role);
        match what {
            Show::Setting(key) => self.settings.get(key).and_then(|(key, value)| list(key, &[value])),
            Show::Settings => {
                let all: Vec<_> = self.settings.all().collect();
                tabulate(&all, &[("name", Utf8, &|it| text(Some(it.0))), ("setting", Utf8, &|it| text(Some(it.1)))])
            }
            Show::Functions => tabulate(
                &built_in_functions(),
                &[
                    ("name", Utf8, &|it| text(Some(it.name))),
                    ("meaning", Utf8, &|it| text(Some(it.meaning))),
                    ("summary", Utf8, &|it| text(Some(it.summary))),
                    ("family", Utf8, &|it| text(Some(it.family))),
                ],
            ),
            Show::Schemas => list("database name", &access.schemas().collect::<Vec<_>>()),
            Show::Objects(ObjectKind::Projection) => {
                let all = system_tables::projections(&self.engine.projections(&objects, &access))?;
                // The location and the query are too wide for a listing.
                Ok(all.project(&(0..all.num_columns() - 2).collect::<Vec<_>>())?)
            }
            Show::Objects(ObjectKind::Job) => {
                let all = system_tables::jobs(&self.engine.jobs(&objects, &access))?;
                Ok(all.project(&(0..all.num_columns() - 2).collect::<Vec<_>>())?)
            }
            Show::Objects(ObjectKind::Function) => system_tables::functions(&objects, &access),
            Show::Objects(kind) => {
                let own = access
                    .visible()
                    .filter(|object| object.schema == self.settings.schema() && kind_of(object) == *kind);
                list(&format!("{kind} name"), &own.map(|object| object.name.as_str()).collect::<Vec<_>>())
            }
            Show::MaterializedTables => {
                let own = access
                    .visible()
                    .filter(|it| it.schema == self.settings.schema() && it.body.declaration().is_some());
                list("materialized table name", &own.map(|object| object.name.as_str()).collect::<Vec<_>>())
            }
            Show::Columns(given) => {
                let name = access.locate(given, &self.settings, |_| true);
                if name.schema == system_tables::SCHEMA || is_catalog(given) {
                    return self.columns(&objects, given, None);
                }
                let object = seen(&access, access.require(&name, None)?)?;
                let definition = objects.table(object.id).map(|table| table.definition.as_shown()).transpose()?;
                self.columns(&objects, &name.into(), definition.as_ref())
            }
            Show::Create(kind, name) => {
                let object = seen(&access, access.find(name, &self.settings, *kind)?)?;
                if kind.is_none() {
                    crate::ddl::check_materialized(object)?;
                }
                list("result", &[&creation(object)])
            }
        }
    }

    fn columns(
        &self,
        objects: &OpenCatalog,
        name: &PartialName,
        definition: Option<&TableDefinition>,
    ) -> Result<RecordBatch> {
        let plan = RelationScope::unchecked(&self.engine, objects).relation(name, &self.settings)?;
        let computed = |name: &str| {
            let column = definition?.columns.iter().find(|column| column.name == name)?;
            match &column.kind {
                ColumnKind::Computed { expression, .. } => Some(format!("AS {expression}")),
                ColumnKind::Stored { metadata, .. } => metadata.as_ref().map(|key| metadata_clause(key, column)),
            }
        };
        let watermark =
            |name: &str| definition?.watermark.as_ref().filter(|it| it.column == name).map(|it| &it.expression);
        tabulate(
            plan.schema().fields(),
            &[
                ("name", Utf8, &|field| text(Some(without_marks(field.name())))),
                ("type", Utf8, &|field| text(Some(type_name(field.data_type())))),
                ("null", Boolean, &|field| field.is_nullable().into()),
                ("extras", Utf8, &|field| text(computed(field.name()))),
                ("watermark", Utf8, &|field| text(watermark(field.name()))),
            ],
        )
    }
}

/// A column's declaration, with its names in the case that they were given in.
fn with_declared_case(declared: &str, spellings: &[String]) -> String {
    let (mut spellings, mut is_quoted) = (spellings.iter().filter(|it| !it.is_empty()).peekable(), false);
    let is_between = |it: char| " ,<>\"".contains(it);
    let words = declared.split_inclusive(is_between).map(|word| {
        let name = word.trim_end_matches(is_between);
        // A keyword is printed in quotes, where case matters, so it keeps its case-folded name.
        let spelt = spellings.next_if(|it| it.to_ascii_lowercase() == name).filter(|_| !is_quoted);
        is_quoted ^= word.ends_with('"');
        spelt.map_or(word.into(), |it| word.replacen(name, it, 1))
    });
    words.collect()
}
