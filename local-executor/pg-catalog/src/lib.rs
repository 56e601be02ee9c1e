//! Hopgate as Postgres's clients see it: their types, `pg_catalog` and `information_schema`.
//!
//! Tools ask about tables in Postgres's own SQL, with correlated subqueries, casts to `regclass` and set-returning
//! functions. DataFusion plans few of those, and the catalogs are small, so this crate interprets such a query row by
//! row. `bind` turns the query's syntax into typed closures, which read the `tables` that are built from a
//! [`ServerView`]. Start with [`answer`].

mod bind;
mod directory;
mod functions;
mod pg_type;
mod run;
mod server;
mod tables;
mod value;

use std::sync::atomic::AtomicBool;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::sql::sqlparser::ast;
use hopgate_types::{PartialName, Result, SqlError, SqlState};

pub use pg_type::{PgType, Scalar};
pub use server::{Activity, RelationInfo, RelationKind, RoleInfo, ServerView};
pub use tables::SCHEMAS;

use bind::CatalogBinder;
use run::CatalogRun;
use value::CatalogValue;

/// The types of a query's parameters and result columns.
pub struct Signature {
    pub parameters: Vec<PgType>,
    pub columns: Vec<(String, PgType)>,
}

/// Whether each table that the query names is a catalog, or is defined by the query's own WITH.
pub fn reads_only_catalogs(query: &ast::Query) -> bool {
    bind::reads_only_catalogs(query)
}

/// Finds the types of the columns, and of the parameters that are not declared.
pub fn describe(query: &ast::Query, declared: &[Option<PgType>], server: &dyn ServerView) -> Result<Signature> {
    let abandoned = AtomicBool::new(false);
    let run = CatalogRun::new(server, &abandoned);
    let binder = CatalogBinder::new(&run, declared.iter().map(|kind| (*kind, CatalogValue::Null)).collect());
    let columns = binder.whole(query)?.columns.into_iter().map(|(name, kind)| (name, kind.sent()));
    Ok(Signature { columns: columns.collect(), parameters: binder.parameter_types() })
}

/// Runs a catalog query, and fails early if `abandoned` is set. This call blocks.
pub fn answer(
    query: &ast::Query,
    values: &[ScalarValue],
    server: &dyn ServerView,
    abandoned: &AtomicBool,
) -> Result<RecordBatch> {
    let run = CatalogRun::new(server, abandoned);
    let parameters = values.iter().map(|it| Ok((Some(PgType::of(&it.data_type())), CatalogValue::of(it)?)));
    let binder = CatalogBinder::new(&run, parameters.collect::<Result<_>>()?);
    let relation = binder.whole(query)?;
    if binder.parameter_types().len() > values.len() {
        let message = format!("there is no value for the parameter ${}", values.len() + 1);
        return Err(SqlState::SyntaxErrorOrAccessRuleViolation.error(message));
    }
    batch(&run, &relation)
}

pub fn is_catalog(name: &PartialName) -> bool {
    tables::find(name.schema.as_deref(), &name.name).is_some()
}

/// A whole catalog, or only its columns, for a query that reads other tables too.
pub fn table(name: &PartialName, server: &dyn ServerView, with_rows: bool) -> Result<RecordBatch> {
    let table =
        tables::find(name.schema.as_deref(), &name.name).ok_or_else(|| SqlError::internal("no such catalog"))?;
    let abandoned = AtomicBool::new(false);
    let run = CatalogRun::new(server, &abandoned);
    let mut relation = CatalogBinder::new(&run, Vec::new()).catalog(table)?;
    if !with_rows {
        relation.rows = std::rc::Rc::new(|| Ok(Default::default()));
    }
    batch(&run, &relation)
}

fn batch(run: &CatalogRun<'_>, relation: &bind::BoundRelation<'_>) -> Result<RecordBatch> {
    let table = (relation.rows)()?;
    let columns = relation.columns.iter().enumerate();
    let columns = columns.map(|(index, (_, kind))| run.array(table.rows.iter().map(|row| &row[index]), *kind));
    let columns = columns.collect::<Result<Vec<_>>>()?;
    let fields =
        relation.columns.iter().zip(&columns).map(|((name, _), it)| Field::new(name, it.data_type().clone(), true));
    let rows = RecordBatchOptions::new().with_row_count(Some(table.rows.len()));
    Ok(RecordBatch::try_new_with_options(Schema::new(fields.collect::<Vec<_>>()).into(), columns, &rows)?)
}
