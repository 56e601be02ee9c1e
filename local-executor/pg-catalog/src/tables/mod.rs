//! The catalogs. `columns.txt` declares the tables, whose rows `fill` makes; `views.sql` defines the rest.

mod fill;

use std::rc::Rc;
use std::sync::{LazyLock, OnceLock};

use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::parser::Parser;
use hopgate_types::{Result, SqlError};

pub(crate) use fill::comment;

use crate::run::{CatalogRun, IndexedRows};
use crate::value::{CatalogValue, TypeClass};
use crate::{PgType, Scalar};

pub const SCHEMAS: [&str; 2] = ["pg_catalog", "information_schema"];

pub(crate) struct CatalogTable {
    pub(crate) oid: u32,
    pub(crate) schema: &'static str,
    pub(crate) name: &'static str,
    source: CatalogTableSource,
}

enum CatalogTableSource {
    /// A table's columns, each with its name, its type and the text of its default.
    Columns(Vec<(&'static str, PgType, Option<&'static str>)>),
    View(&'static str, OnceLock<Result<Box<ast::Query>>>),
}

pub(crate) fn all() -> &'static [CatalogTable] {
    static ALL: LazyLock<Vec<CatalogTable>> = LazyLock::new(|| {
        let tables = include_str!("columns.txt").split("\n\n").skip(1).filter_map(table);
        let views = include_str!("views.sql").split("\nCREATE VIEW ").skip(1).zip(12_000..).filter_map(view);
        tables.chain(views).collect()
    });
    &ALL
}

fn table(text: &'static str) -> Option<CatalogTable> {
    let mut words = text.split_whitespace();
    let ((schema, name), oid) = (words.next()?.split_once('.')?, words.next()?.parse().ok()?);
    let columns = words.map(|word| {
        let (name, rest) = word.split_once(':').unwrap_or((word, "text"));
        let (kind, default) = rest.split_once('=').map_or((rest, None), |(kind, default)| (kind, Some(default)));
        Some((name, PgType::named(kind)?, default))
    });
    Some(CatalogTable { oid, schema, name, source: CatalogTableSource::Columns(columns.collect::<Option<_>>()?) })
}

fn view((text, oid): (&'static str, u32)) -> Option<CatalogTable> {
    let (name, sql) = text.split_once(" AS")?;
    let (schema, name) = name.split_once('.')?;
    Some(CatalogTable { oid, schema, name, source: CatalogTableSource::View(sql, OnceLock::new()) })
}

/// As in Postgres, `pg_catalog` comes before the search path.
pub(crate) fn find(schema: Option<&str>, name: &str) -> Option<&'static CatalogTable> {
    all().iter().find(|catalog| catalog.name == name && catalog.schema == schema.unwrap_or(SCHEMAS[0]))
}

impl CatalogTable {
    pub(crate) fn view(&self) -> Option<Result<&ast::Query>> {
        let CatalogTableSource::View(sql, parsed) = &self.source else { return None };
        let parse = || Parser::new(&PostgreSqlDialect {}).try_with_sql(sql)?.parse_query();
        Some(parsed.get_or_init(|| parse().map_err(SqlError::internal)).as_deref().map_err(Clone::clone))
    }

    fn declared(&self) -> &[(&'static str, PgType, Option<&'static str>)] {
        if let CatalogTableSource::Columns(columns) = &self.source { columns } else { &[] }
    }

    pub(crate) fn columns(&self) -> Vec<(String, PgType)> {
        self.declared().iter().map(|(name, kind, _)| (name.to_string(), *kind)).collect()
    }

    pub(crate) fn rows(&self, run: &CatalogRun<'_>) -> Result<Rc<IndexedRows>> {
        if let Some(table) = run.tables.borrow().get(&self.oid) {
            return Ok(table.clone());
        }
        let defaults = self.declared().iter().map(|(_, kind, default)| match (default, kind.scalar.class()) {
            (Some(""), _) => Ok(CatalogValue::Null),
            (Some(text), _) => run.read(text, *kind),
            _ if kind.item().is_some() => Ok(CatalogValue::Null),
            (_, TypeClass::Bool) => Ok(false.into()),
            (_, TypeClass::Int) => Ok(0.into()),
            _ => Ok(if kind.scalar == Scalar::Char { "".into() } else { CatalogValue::Null }),
        });
        let (defaults, mut rows) = (defaults.collect::<Result<Vec<_>>>()?, Vec::new());
        fill::rows(self.name, run, &mut |given| {
            let mut row = defaults.clone();
            for (name, value) in given {
                let place = self.declared().iter().position(|(column, ..)| column == name);
                row[place.ok_or_else(|| SqlError::internal(format!("{} has no {name}", self.name)))?] = value.clone();
            }
            rows.push(row.into());
            Ok(())
        })?;
        Ok(run.tables.borrow_mut().entry(self.oid).or_insert(IndexedRows::new(rows)).clone())
    }
}
