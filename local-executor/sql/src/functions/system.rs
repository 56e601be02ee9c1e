//! Functions by which clients ask about the server and their connection.

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, lit};

use super::Lowering;
use super::definition::{Arg, Body, Definition};
use crate::Result;

const fn text(
    names: &'static [&'static str],
    takes: &'static [Arg],
    value: fn(&Lowering<'_>) -> Result<Expr>,
) -> Definition {
    Definition { names, takes, required: takes.len(), returns: |_| DataType::Utf8, body: Body::Ambient(value) }
}

pub(super) const ALL: &[Definition] = &[
    Definition {
        names: &[crate::as_of::MARKER],
        takes: &[Arg::Time],
        required: 1,
        returns: |_| DataType::Boolean,
        body: Body::Lowered(|_| Err(crate::SqlError::unsupported("FOR SYSTEM_TIME AS OF in this place"))),
    },
    text(&["version"], &[], |call| Ok(lit(call.settings.version()?))),
    text(&["current_schema"], &[], |call| Ok(lit(call.settings.schema()))),
    text(&["current_user", "session_user", "user"], &[], |call| Ok(lit(&*call.settings.role))),
    text(&["current_database", "current_catalog"], &[], |call| Ok(lit(&*call.settings.database))),
    text(&["current_setting"], &[Arg::Text], |call| Ok(lit(call.settings.get(&call.text(0)?)?.1))),
];
