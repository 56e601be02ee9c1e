//! The command line. A flag overrides its environment variable, which overrides the configuration file.

use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use hopgate_types::{Result, SqlError, SqlState};
use serde::Deserialize;

/// Answers window queries from projections. Speaks the Postgres protocol and Flink SQL.
#[derive(Debug, Parser)]
#[command(
    name = "hopgate",
    version,
    after_help = "HOPGATE_ADMIN_PASSWORD gives the role admin its password, and makes both ports ask for one.\n\
                  HOPGATE_CLUSTER_SECRET lets gateways and executors call the manager."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Run the gateway, the projection manager and the executor
    Serve(CliFlags),
    /// Serve, with example tables and projections to try
    Demo(CliFlags),
    /// Keep the catalog and the leases for gateways and executors
    Manager(CliFlags),
    /// Answer psql, JDBC and REST
    Gateway(CliFlags),
    /// Keep projections current, and run jobs
    Executor(CliFlags),
    /// Divide large queries and backfills among workers
    Scheduler(CliFlags),
    /// Run a scheduler's tasks
    Worker(CliFlags),
    /// Copy a running server to a new file, or with --manager a deployment's catalog
    Backup {
        file: PathBuf,
        #[command(flatten)]
        flags: CliFlags,
    },
    /// Make a new data directory from such a file
    Restore {
        file: PathBuf,
        #[command(flatten)]
        flags: CliFlags,
    },
}

/// The flags that a command has besides `--config` and `--log-format`. The variables and configuration keys of other
/// flags are ignored.
fn flags_of(command: &str) -> Vec<&'static str> {
    let engine = [
        "data_dir",
        "warehouse",
        "http",
        "memory_limit",
        "tls_cert",
        "tls_key",
        "scheduler",
        "cluster_from",
        "sql_dialect",
    ];
    let member = ["manager", "manager_ca", "manager_grace"];
    let (sql, upkeep) = (["listen", "max_connections"], ["state_dirs", "vacuum_grace"]);
    match command {
        "manager" => [&engine[..], &["vacuum_grace"]].concat(),
        "gateway" => [&engine[..], &member, &sql].concat(),
        "executor" => [&engine[..], &member, &upkeep].concat(),
        "scheduler" => vec!["listen"],
        "worker" => vec!["scheduler", "listen", "http", "data_dir", "memory_limit"],
        "backup" => vec!["http", "tls_cert", "manager", "manager_ca"],
        "restore" => vec!["data_dir", "warehouse"],
        _ => [&engine[..], &sql, &upkeep].concat(),
    }
}

pub(crate) fn parse() -> Result<Command> {
    let has = |command: &str, flag: &str| {
        ["config", "log_format", "file"].contains(&flag) || flags_of(command).contains(&flag)
    };
    let cli = Cli::command().mut_subcommands(|command| {
        let name = command.get_name().to_owned();
        command.mut_args(|flag| if has(&name, flag.get_id().as_str()) { flag } else { flag.hide(true).env(None) })
    });
    let matches = cli.get_matches();
    if let Some((name, given)) = matches.subcommand() {
        let is_given = |flag: &&str| given.value_source(flag) == Some(ValueSource::CommandLine);
        if let Some(flag) = given
            .ids()
            .map(|it| it.as_str())
            .filter(is_given)
            .find(|it| it.starts_with(char::is_lowercase) && !has(name, it))
        {
            return Err(invalid(format!("hopgate {name} has no --{}", flag.replace('_', "-")))
                .with_hint(format!("hopgate {name} --help lists its flags.")));
        }
    }
    Ok(Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command)
}

#[derive(Debug, Default, Args, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct CliFlags {
    /// Where the catalog is kept, and what is spilled [default: ./hopgate-data]
    #[arg(long, env = "HOPGATE_DATA_DIR", value_name = "DIR")]
    pub(crate) data_dir: Option<PathBuf>,
    /// Where tables and projections are kept: a directory or s3://bucket/prefix [default: the manager's, or warehouse
    /// in the data directory]
    #[arg(long, env = "HOPGATE_WAREHOUSE", value_name = "DIR")]
    pub(crate) warehouse: Option<PathBuf>,
    /// Where jobs keep their state, with commas between; each takes the least loaded [default: jobs, in the data
    /// directory]
    #[arg(long, env = "HOPGATE_STATE_DIRS", value_name = "DIRS", value_delimiter = ',')]
    pub(crate) state_dirs: Option<Vec<PathBuf>>,
    /// The address for psql and JDBC [default: 127.0.0.1:5433], of a scheduler [127.0.0.1:50050] or of a worker
    /// [127.0.0.1:0]
    #[arg(long, env = "HOPGATE_LISTEN", value_name = "ADDRESS")]
    pub(crate) listen: Option<String>,
    /// The address for REST and metrics [default: 127.0.0.1:8433; an executor or worker has none]
    #[arg(long, env = "HOPGATE_HTTP", value_name = "ADDRESS")]
    pub(crate) http: Option<String>,
    /// Memory for queries and caches, such as 512MB [default: 4GB]
    #[arg(long, env = "HOPGATE_MEMORY_LIMIT", value_name = "SIZE")]
    pub(crate) memory_limit: Option<String>,
    /// How long replaced files stay, for other processes that read the tables [default: "1 h"]
    #[arg(long, env = "HOPGATE_VACUUM_GRACE", value_name = "DURATION")]
    pub(crate) vacuum_grace: Option<String>,
    /// The most connections of all roles together [default: 500]
    #[arg(long, env = "HOPGATE_MAX_CONNECTIONS", value_name = "COUNT")]
    pub(crate) max_connections: Option<usize>,
    /// Whose meaning statements have unless a role or a connection says: auto, postgres or flink [default: auto]
    #[arg(long, env = "HOPGATE_SQL_DIALECT", value_name = "DIALECT")]
    pub(crate) sql_dialect: Option<String>,
    /// The manager's --http, such as http://127.0.0.1:8433
    #[arg(long, env = "HOPGATE_MANAGER", value_name = "URL")]
    pub(crate) manager: Option<String>,
    /// A PEM file with the certificates to trust for an https:// manager [default: the system's]
    #[arg(long, env = "HOPGATE_MANAGER_CA", value_name = "FILE")]
    pub(crate) manager_ca: Option<PathBuf>,
    /// How long statements are answered while the manager cannot be reached [default: "5 min"]
    #[arg(long, env = "HOPGATE_MANAGER_GRACE", value_name = "DURATION")]
    pub(crate) manager_grace: Option<String>,
    /// A scheduler's --listen, such as http://127.0.0.1:50050
    #[arg(long, env = "HOPGATE_SCHEDULER", value_name = "URL")]
    pub(crate) scheduler: Option<String>,
    /// The rows from which a query or a backfill goes to the scheduler [default: 50000000]
    #[arg(long, env = "HOPGATE_CLUSTER_FROM", value_name = "ROWS")]
    pub(crate) cluster_from: Option<u64>,
    /// How the log on standard error is spelt [default: text]
    #[arg(long, env = "HOPGATE_LOG_FORMAT", value_name = "FORMAT")]
    pub(crate) log_format: Option<LogFormat>,
    /// A TOML file whose keys are these flags' names
    #[arg(long, env = "HOPGATE_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
    /// A PEM file with the certificate and its chain. Both ports then serve only TLS
    #[arg(long, env = "HOPGATE_TLS_CERT", value_name = "FILE")]
    pub(crate) tls_cert: Option<PathBuf>,
    /// A PEM file with the certificate's private key
    #[arg(long, env = "HOPGATE_TLS_KEY", value_name = "FILE")]
    pub(crate) tls_key: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

pub(crate) fn invalid(message: impl Into<String>) -> SqlError {
    SqlState::InvalidParameterValue.error(message)
}

pub(crate) fn read(path: &std::path::Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|error| SqlError::io(format_args!("read {}", path.display()), &error))
}

impl Command {
    /// Takes the command's flags, and fills those that are not set from the configuration file.
    pub(crate) fn take_flags(&mut self) -> Result<CliFlags> {
        let (Self::Serve(flags)
        | Self::Demo(flags)
        | Self::Manager(flags)
        | Self::Gateway(flags)
        | Self::Executor(flags)
        | Self::Scheduler(flags)
        | Self::Worker(flags)
        | Self::Backup { flags, .. }
        | Self::Restore { flags, .. }) = self;
        let flags = std::mem::take(flags);
        let Some(path) = &flags.config else { return Ok(flags) };
        let file: CliFlags = toml::from_slice(&read(path)?)
            .map_err(|error| invalid(format!("{} is not valid: {error}", path.display())))?;
        macro_rules! merged {
            ($($flag:ident),*) => { CliFlags { $($flag: flags.$flag.or(file.$flag)),* } };
        }
        Ok(merged!(
            data_dir,
            warehouse,
            state_dirs,
            listen,
            http,
            memory_limit,
            vacuum_grace,
            sql_dialect,
            max_connections,
            manager,
            manager_ca,
            manager_grace,
            scheduler,
            cluster_from,
            log_format,
            config,
            tls_cert,
            tls_key
        ))
    }
}
