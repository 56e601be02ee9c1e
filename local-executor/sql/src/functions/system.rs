//! Functions by which clients ask about the server and their connection.

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, lit};
use hopgate_exec::function::{Arg, FunctionBody, Lowering, ScalarDefinition};
use hopgate_types::Result;

use super::entry::{FunctionEntry, Meaning, Overload};

const fn text(name: &'static str, takes: &'static [Arg], value: fn(&Lowering<'_>) -> Result<Expr>) -> ScalarDefinition {
    ScalarDefinition::new(name, takes, |_| DataType::Utf8, FunctionBody::Ambient(value))
}

static VERSION: ScalarDefinition = text("version", &[], |call| Ok(lit(call.connection.server_version()?)));
static SCHEMA: ScalarDefinition = text("current_schema", &[], |call| Ok(lit(call.connection.current_schema())));
static USER: ScalarDefinition = text("current_user", &[], |call| Ok(lit(call.connection.role())));
static DATABASE: ScalarDefinition = text("current_database", &[], |call| Ok(lit(call.connection.database())));
static SETTING: ScalarDefinition =
    text("current_setting", &[Arg::Text], |call| Ok(lit(call.connection.setting(&call.text(0)?)?)));

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(&["version"], Meaning::Postgres(&[Overload::Own(&VERSION)]), "`()` the server's version"),
    FunctionEntry::new(
        &["current_schema"],
        Meaning::Postgres(&[Overload::Own(&SCHEMA)]),
        "`()` the first schema of the search path",
    ),
    FunctionEntry::new(
        &["current_user", "session_user", "user"],
        Meaning::Postgres(&[Overload::Own(&USER)]),
        "`()` the role that runs the statement, in a view or a function too",
    ),
    FunctionEntry::new(
        &["current_database", "current_catalog"],
        Meaning::Postgres(&[Overload::Own(&DATABASE)]),
        "`()` the database that the client has named",
    ),
    FunctionEntry::new(
        &["current_setting"],
        Meaning::Postgres(&[Overload::Own(&SETTING)]),
        "`(name)` a setting's value",
    ),
];
