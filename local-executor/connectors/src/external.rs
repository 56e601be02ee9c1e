//! A table with a connector.

use std::sync::Arc;
use std::time::Duration;

use hopgate_sql::time::now;
use hopgate_sql::{Clock, Result, SqlError, TableDefinition, unblocked};
use parking_lot::RwLock;

use crate::columns::Columns;
use crate::extent::Reader;
use crate::options::{Given, invalid};
use crate::{CONNECTOR, FileSink, Head, Part, delta, files, kafka};

pub(crate) trait Connector: Send + Sync {
    /// What it holds now, and how to read that. It blocks, for some seconds at most if nothing answers.
    fn probe(self: Arc<Self>) -> Result<(Vec<Part>, Arc<dyn Reader>)>;

    /// Fails if rows may go in a way that no probe shows. It blocks.
    fn check_followable(&self) -> Result<()> {
        Ok(())
    }

    fn sink(self: Arc<Self>) -> Option<Result<FileSink>> {
        None
    }
}

/// What a connector is like, as its options say.
#[derive(Debug, Clone, Default)]
pub(crate) struct Traits {
    /// Its parts grow at one end and expire at the other. Otherwise each comes and goes whole.
    pub(crate) is_log: bool,
    /// How often a projection looks for new rows.
    pub(crate) interval: Duration,
    /// A part of a log that has been quiet for so long no longer holds the watermark back.
    pub(crate) idle_timeout: Option<Duration>,
    /// Whatever decides which rows the same bytes give.
    pub(crate) reading: String,
    pub(crate) watermark: Option<Clock>,
    /// Why no projection can be kept on it.
    pub(crate) unprojectable: Option<SqlError>,
}

/// ALTER TABLE changes it in place, so that its projections follow.
pub struct External(RwLock<(Arc<dyn Connector>, Arc<Traits>)>);

impl std::fmt::Debug for External {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("External")
    }
}

impl External {
    /// Checks a table's options. Nothing is read yet.
    pub fn new(definition: &TableDefinition) -> Result<Self> {
        const PLANNED: [&str; 8] =
            ["upsert-kafka", "mysql-cdc", "jdbc", "hudi", "datagen", "print", "bsql-log", "blackhole"];
        let name = definition.options.get(CONNECTOR).map_or("", String::as_str);
        let (given, columns) = (Given::new(name, &definition.options), Columns::new(definition)?);
        let (connector, traits) = match name {
            "filesystem" => files::connect(&given, columns),
            "kafka" | "bsql-kafka" => kafka::connect(&given, columns),
            "delta" => delta::connect(&given, columns),
            known if PLANNED.contains(&known) => Err(SqlError::unsupported(format!("the connector \"{known}\""))),
            unknown => Err(invalid(format!("unknown connector \"{unknown}\""))
                .suggesting(unknown, ["filesystem", "kafka", "delta"])),
        }?;
        let traits = Traits {
            watermark: definition.clocks()?.into_iter().find(|clock| clock.watermark_delay.is_some()),
            ..traits
        };
        given.finish().map(|()| Self(RwLock::new((connector, Arc::new(traits)))))
    }

    pub fn become_like(&self, other: &Self) {
        let changed = other.0.read().clone();
        *self.0.write() = changed;
    }

    pub fn interval(&self) -> Duration {
        self.0.read().1.interval
    }

    pub fn check_projectable(&self) -> Result<()> {
        self.0.read().1.unprojectable.clone().map_or(Ok(()), Err)
    }

    /// Asks the source whether rows may go in a way that no head shows.
    pub async fn check_followable(&self) -> Result<()> {
        let connector = self.0.read().0.clone();
        self.check_projectable()?;
        unblocked(move || connector.check_followable()).await
    }

    /// `None` if it cannot be written.
    pub fn sink(&self) -> Option<Result<FileSink>> {
        self.0.read().0.clone().sink()
    }

    pub async fn head(&self) -> Result<Arc<Head>> {
        let ((connector, traits), at) = (self.0.read().clone(), now());
        let (parts, reader) = unblocked(move || connector.probe()).await?;
        Ok(Arc::new(Head { parts, at, reader, traits, skipped: Arc::default() }))
    }
}
