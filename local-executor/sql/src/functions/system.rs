//! Functions by which clients ask about the server and their connection.

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, lit};
use hopgate_exec::function::{Arg, Body, Definition, Lowering};
use hopgate_types::Result;

use super::entry::{Entry, Meaning, Overload};

const fn text(name: &'static str, takes: &'static [Arg], value: fn(&Lowering<'_>) -> Result<Expr>) -> Definition {
    Definition::new(name, takes, |_| DataType::Utf8, Body::Ambient(value))
}

static VERSION: Definition = text("version", &[], |call| Ok(lit(call.connection.server_version()?)));
static SCHEMA: Definition = text("current_schema", &[], |call| Ok(lit(call.connection.current_schema())));
static USER: Definition = text("current_user", &[], |call| Ok(lit(call.connection.role())));
static DATABASE: Definition = text("current_database", &[], |call| Ok(lit(call.connection.database())));
static SETTING: Definition =
    text("current_setting", &[Arg::Text], |call| Ok(lit(call.connection.setting(&call.text(0)?)?)));

pub(super) static CATALOG: &[Entry] = &[
    Entry::new(&["version"], Meaning::Postgres(&[Overload::Own(&VERSION)]), "`()` the server's version"),
    Entry::new(
        &["current_schema"],
        Meaning::Postgres(&[Overload::Own(&SCHEMA)]),
        "`()` the first schema of the search path",
    ),
    Entry::new(
        &["current_user", "session_user", "user"],
        Meaning::Postgres(&[Overload::Own(&USER)]),
        "`()` the role that runs the statement, in a view or a function too",
    ),
    Entry::new(
        &["current_database", "current_catalog"],
        Meaning::Postgres(&[Overload::Own(&DATABASE)]),
        "`()` the database that the client has named",
    ),
    Entry::new(&["current_setting"], Meaning::Postgres(&[Overload::Own(&SETTING)]), "`(name)` a setting's value"),
];
