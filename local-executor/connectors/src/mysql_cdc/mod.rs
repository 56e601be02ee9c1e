//! The `mysql-cdc` connector: a table in MySQL or MariaDB as a `snapshot`, and then its changes from the `binlog`.
//!
//! The snapshot is taken at a known place in the log, so that no change is missed and none comes twice.

mod binlog;
mod feed;
mod json;
mod overlap;
mod server;
mod snapshot;
mod statements;
mod values;

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Expr;
use hopgate_types::time::Zone;
use hopgate_types::{Result, SqlError, type_name};

pub use feed::{Changed, LogFeed, LogPosition};

use crate::columns::{Columns, Origin};
use crate::extent::{Reader, lazily};
use crate::external::{Connector, Traits};
use crate::options::{Given, invalid};
use crate::{Chunk, Part, Pieces};
use server::Server;

#[derive(Debug, Clone, PartialEq, Eq)]
enum Start {
    Snapshot,
    Earliest,
    Latest,
    At(String, u64),
}

struct Cdc {
    server: Server,
    start: Start,
    /// A server serves one replica of each id.
    replica: Option<u32>,
    /// Between TIMESTAMP and TIMESTAMP_LTZ. With none, it is the server's.
    zone: Option<Zone>,
}

pub(crate) fn connect(given: &Given<'_>, columns: &Columns) -> Result<(Arc<dyn Connector>, Traits)> {
    columns.check(false, &[])?;
    if let Some(column) = columns.with(&Origin::Record).iter().find(|it| it.data_type().is_nested()) {
        return Err(SqlError::unsupported(format!(
            "a column of type {} with the mysql-cdc connector",
            type_name(column.data_type())
        )));
    }
    let modes = ["initial", "snapshot", "earliest-offset", "latest-offset", "specific-offset"].map(|it| (it, it));
    let mode = given.choice("scan.startup.mode", &modes)?.unwrap_or("initial");
    let start = match mode {
        "earliest-offset" => Start::Earliest,
        "latest-offset" => Start::Latest,
        "specific-offset" => {
            let (file, offset) = ("scan.startup.specific-offset.file", "scan.startup.specific-offset.pos");
            Start::At(
                given.required(file)?.into(),
                given.required(offset).and(given.number::<u32>(offset))?.unwrap_or(0).into(),
            )
        }
        _ => Start::Snapshot,
    };
    // Of a range, one is enough.
    let replica = given.get("server-id").map(|ids| {
        let first = ids.split('-').next().and_then(|id| id.trim().parse().ok()).filter(|id| *id > 0);
        first.ok_or_else(|| invalid("the option \"server-id\" must be a number above 0, or a range such as 5400-5404"))
    });
    let zone = given.get("server-time-zone").map(Zone::parse).transpose()?;
    let traits = Traits {
        is_endless: mode != "snapshot",
        is_changelog: true,
        is_binlog: true,
        unprojectable: Some(crate::external::unprojectable_changes()),
        ..Traits::default()
    };
    Ok((Arc::new(Cdc { server: Server::new(given)?, start, replica: replica.transpose()?, zone }), traits))
}

impl Connector for Cdc {
    fn probe(self: Arc<Self>) -> Result<(Vec<Part>, Arc<dyn Reader>)> {
        let (name, stamp) = (format!("table {}", self.server.quoted()), uuid::Uuid::new_v4().to_string());
        Ok((vec![Part::whole(name.into(), stamp.into(), 100_000)], self))
    }

    fn follow(self: Arc<Self>, schema: SchemaRef, from: Option<LogPosition>, is_endless: bool) -> Result<LogFeed> {
        Ok(LogFeed::start(self, schema, from, is_endless))
    }
}

impl Reader for Cdc {
    fn read(self: Arc<Self>, parts: Vec<Part>, schema: SchemaRef, _: &[Expr]) -> Result<Pieces> {
        Ok(Box::new(parts.into_iter().map(move |Part { key, .. }| {
            let (table, schema) = (self.clone(), schema.clone());
            lazily(move || {
                let mut feed = LogFeed::start(table, schema, None, false);
                let pieces = std::iter::from_fn(move || feed.next(true).transpose());
                Ok(pieces.map(move |piece| Ok(Chunk::of(piece?.batch, key.clone(), 0..1))))
            })
        })))
    }
}
