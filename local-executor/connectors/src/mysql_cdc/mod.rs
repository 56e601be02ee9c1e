//! The `mysql-cdc` connector: a table in MySQL or MariaDB as a `snapshot`, and then its changes from the `binlog`.
//!
//! The snapshot is taken at a known position in the log, so that no change is missed and none comes twice. Start at
//! `changes`, the task that drives both phases.

mod binlog;
mod changes;
mod json;
mod overlap;
mod server;
mod snapshot;
mod statements;
mod values;

use std::sync::Arc;

use hopgate_formats::{OptionReader, invalid};
use hopgate_types::time::Zone;
use hopgate_types::{Result, SqlError, type_name};

use crate::change_stream::SnapshotReader;
use crate::columns::{ColumnOrigin, ExternalColumns};
use crate::connector::{Capabilities, Connector};
use crate::splits::SplitReader;
use crate::{ChangeStream, FollowRequest, Split};
use server::MysqlServer;

#[derive(Debug, Clone, PartialEq, Eq)]
enum BinlogStart {
    Snapshot,
    Earliest,
    Latest,
    At(String, u64),
}

struct MysqlCdc {
    server: MysqlServer,
    start: BinlogStart,
    /// The server ID to connect with, or `None` for a random one. A server serves one replica for each ID.
    replica: Option<u32>,
    /// The time zone for converting between TIMESTAMP and TIMESTAMP_LTZ. `None` means the server's own.
    zone: Option<Zone>,
}

pub(crate) fn connect(
    options: &OptionReader<'_>,
    columns: &ExternalColumns,
) -> Result<(Arc<dyn Connector>, Capabilities)> {
    columns.check(false, &[])?;
    if let Some(column) = columns.with(&ColumnOrigin::Record).iter().find(|it| it.data_type().is_nested()) {
        return Err(SqlError::unsupported(format!(
            "a column of type {} with the mysql-cdc connector",
            type_name(column.data_type())
        )));
    }
    let modes = ["initial", "snapshot", "earliest-offset", "latest-offset", "specific-offset"].map(|it| (it, it));
    let mode = options.choice("scan.startup.mode", &modes)?.unwrap_or("initial");
    let start = match mode {
        "earliest-offset" => BinlogStart::Earliest,
        "latest-offset" => BinlogStart::Latest,
        "specific-offset" => {
            let (file, offset) = ("scan.startup.specific-offset.file", "scan.startup.specific-offset.pos");
            BinlogStart::At(
                options.required(file)?.into(),
                options.required(offset).and(options.number::<u32>(offset))?.unwrap_or(0).into(),
            )
        }
        _ => BinlogStart::Snapshot,
    };
    // If a range of IDs is given, only the first is used.
    let replica = options.get("server-id").map(|ids| {
        let first = ids.split('-').next().and_then(|id| id.trim().parse().ok()).filter(|id| *id > 0);
        first.ok_or_else(|| invalid("the option \"server-id\" must be a number above 0, or a range such as 5400-5404"))
    });
    let zone = options.get("server-time-zone").map(Zone::parse).transpose()?;
    let capabilities = Capabilities {
        is_endless: mode != "snapshot",
        is_changelog: true,
        is_change_stream: true,
        unprojectable: Some(crate::connector::unprojectable_changes()),
        ..Capabilities::default()
    };
    Ok((
        Arc::new(MysqlCdc { server: MysqlServer::new(options)?, start, replica: replica.transpose()?, zone }),
        capabilities,
    ))
}

impl Connector for MysqlCdc {
    fn probe(self: Arc<Self>) -> Result<(Vec<Split>, Arc<dyn SplitReader>)> {
        Ok(SnapshotReader::probe(self.clone(), &self.server.quoted()))
    }

    fn follow(self: Arc<Self>, FollowRequest { schema, from, is_endless, .. }: FollowRequest) -> Result<ChangeStream> {
        Ok(changes::start(self, schema, from.map(|position| position.for_connector()).transpose()?, is_endless))
    }
}
