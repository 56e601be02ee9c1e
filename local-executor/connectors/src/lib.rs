//! Tables whose rows lie outside Hopgate, and the formats that rows come in.

mod delimited;
mod filesystem;

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use hopgate_sql::time::Zone;
use hopgate_sql::{Options, Result, SqlError, SqlState};

pub use delimited::{Columns, RowDecoder};

/// The option that makes a table external.
pub const CONNECTOR: &str = "connector";

/// Checks a table's options, and gives its rows as a connection in `zone` sees them. Nothing is read yet.
pub fn connect(options: &Options, schema: SchemaRef, zone: &Zone) -> Result<Arc<dyn TableProvider>> {
    const PLANNED: [&str; 9] =
        ["kafka", "upsert-kafka", "mysql-cdc", "jdbc", "hudi", "delta", "datagen", "print", "blackhole"];
    match options.get(CONNECTOR).map_or("", String::as_str) {
        "filesystem" => Ok(Arc::new(filesystem::FileSystem::new(options, schema, zone)?)),
        known if PLANNED.contains(&known) => Err(SqlError::unsupported(format!("the connector \"{known}\""))),
        unknown => Err(SqlState::InvalidParameterValue
            .error(format!("unknown connector \"{unknown}\""))
            .suggesting(unknown, ["filesystem"])),
    }
}
