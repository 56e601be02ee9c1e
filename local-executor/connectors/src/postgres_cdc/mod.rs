//! The `postgres-cdc` connector: a table in Postgres as a snapshot, and then its changes from a replication slot.
//!
//! The slot is created together with the snapshot, so no change is missed and none comes twice. Start at `changes`, the
//! task that drives both phases.

mod changes;
mod client;
mod pgoutput;
mod rows;
mod slot;
mod table;

use std::sync::Arc;

use hopgate_exec::block_in_place;
use hopgate_formats::{OptionReader, invalid};
use hopgate_types::Result;

use crate::change_stream::SnapshotReader;
use crate::columns::ExternalColumns;
use crate::connector::{Capabilities, Connector};
use crate::splits::SplitReader;
use crate::{ChangeStream, ConnectorMemo, FollowRequest, Split};
use client::{PostgresServer, identifier};
use slot::ReplicationSlot;

struct PostgresCdc {
    server: PostgresServer,
    /// The table's name as SQL, with its schema.
    table: String,
    slot: ReplicationSlot,
    has_snapshot: bool,
}

pub(crate) fn connect(
    options: &OptionReader<'_>,
    columns: &ExternalColumns,
) -> Result<(Arc<dyn Connector>, Capabilities)> {
    columns.check(false, &[])?;
    let mode = options.choice("scan.startup.mode", &["initial", "snapshot", "latest-offset"].map(|it| (it, it)))?;
    // Neither changes the rows: every Postgres has pgoutput, and each change comes with its old row.
    options.get("decoding.plugin.name");
    options.choice("changelog-mode", &[("all", ()), ("upsert", ())])?;
    let name = |key: &str| match options.required(key)? {
        name if name.contains('\0') => Err(invalid(format!("\"{key}\" has a zero byte"))),
        name => Ok(identifier(name)),
    };
    let source = PostgresCdc {
        server: PostgresServer::new(options)?,
        table: format!("{}.{}", name("schema-name")?, name("table-name")?),
        slot: ReplicationSlot::new(options)?,
        has_snapshot: mode != Some("latest-offset"),
    };
    let capabilities = Capabilities {
        is_endless: mode != Some("snapshot"),
        is_changelog: true,
        is_change_stream: true,
        unprojectable: Some(crate::connector::unprojectable_changes()),
        ..Capabilities::default()
    };
    Ok((Arc::new(source), capabilities))
}

impl Connector for PostgresCdc {
    fn probe(self: Arc<Self>) -> Result<(Vec<Split>, Arc<dyn SplitReader>)> {
        Ok(SnapshotReader::probe(self.clone(), &self.table))
    }

    fn follow(self: Arc<Self>, request: FollowRequest) -> Result<ChangeStream> {
        Ok(ChangeStream::spawn(|sender| changes::run(self, request, sender)))
    }

    fn release(&self, job: &ConnectorMemo) -> Result<()> {
        block_in_place(self.slot.release(&self.server, job))
    }
}
