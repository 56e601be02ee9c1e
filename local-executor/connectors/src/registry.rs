//! The list of connectors. A new one takes a line here.

use std::sync::Arc;

use hopgate_formats::{OptionReader, invalid};
use hopgate_types::{ResolvedTable, Result};

use crate::columns::ExternalColumns;
use crate::connector::{Capabilities, Connector};

/// What a connector is opened with.
pub(crate) struct ConnectorRequest<'a> {
    pub(crate) options: &'a OptionReader<'a>,
    pub(crate) columns: ExternalColumns,
    pub(crate) table: &'a ResolvedTable,
}

type Connect = fn(ConnectorRequest<'_>) -> Result<(Arc<dyn Connector>, Capabilities)>;

/// Each connector's name, followed by its aliases.
const REGISTRY: &[(&[&str], Connect)] = &[
    (&["blackhole"], |it| crate::print::connect(it.options, false)),
    (&["datagen"], |it| crate::datagen::connect(it.options, &it.columns)),
    (&["delta"], |it| crate::delta::connect(it.options, it.columns)),
    (&["filesystem"], |it| crate::files::connect(it.options, it.columns, &it.table.primary_key)),
    (&["hudi"], connect_hudi),
    (&["jdbc"], |it| crate::jdbc::connect(it.options, &it.columns)),
    (&["kafka", "bsql-kafka"], |it| crate::kafka::connect(it.options, it.columns, &it.table.primary_key, false)),
    (&["mysql-cdc"], |it| crate::mysql_cdc::connect(it.options, &it.columns)),
    (&["postgres-cdc"], |it| crate::postgres_cdc::connect(it.options, &it.columns)),
    (&["print", "bsql-log"], |it| crate::print::connect(it.options, true)),
    (&["upsert-kafka"], |it| crate::kafka::connect(it.options, it.columns, &it.table.primary_key, true)),
];

/// Checks a table's options. Nothing is read yet.
pub(crate) fn connect(name: &str, request: ConnectorRequest<'_>) -> Result<(Arc<dyn Connector>, Capabilities)> {
    let unknown = || {
        invalid(format!("unknown connector \"{name}\"")).suggesting(name, REGISTRY.iter().map(|(names, _)| names[0]))
    };
    let (_, connect) = REGISTRY.iter().find(|(names, _)| names.contains(&name)).ok_or_else(unknown)?;
    connect(request)
}

#[cfg(feature = "hudi")]
fn connect_hudi(request: ConnectorRequest<'_>) -> Result<(Arc<dyn Connector>, Capabilities)> {
    crate::hudi::connect(request.options, &request.columns, request.table)
}

#[cfg(not(feature = "hudi"))]
fn connect_hudi(_: ConnectorRequest<'_>) -> Result<(Arc<dyn Connector>, Capabilities)> {
    use hopgate_types::SqlError;
    Err(SqlError::unsupported("in this build, the connector \"hudi\"")
        .with_hint("Install protobuf-compiler and libprotobuf-dev, and run cargo build --release --features hudi."))
}
