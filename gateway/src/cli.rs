//! The command line. A flag wins over its variable, and that over the configuration file.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use hopgate_executor::Config;
use hopgate_executor::sql::time::parse_duration;
use hopgate_executor::sql::{Result, SqlError, SqlState};
use serde::Deserialize;

/// Answers window queries from projections. Speaks the Postgres protocol and Flink SQL.
#[derive(Debug, Parser)]
#[command(
    name = "hopgate",
    version,
    after_help = "HOPGATE_ADMIN_PASSWORD gives the role admin its password, and makes both ports ask for one."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Run the gateway, the projection manager and the executor
    Serve(Flags),
    /// Serve, with example tables and projections to try
    Demo(Flags),
}

#[derive(Debug, Default, Args, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Flags {
    /// Where the catalog is kept [default: ./hopgate-data]
    #[arg(long, env = "HOPGATE_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Where tables and projections are kept: a directory or s3://bucket/prefix [default: warehouse, in the data directory]
    #[arg(long, env = "HOPGATE_WAREHOUSE", value_name = "DIR")]
    warehouse: Option<PathBuf>,
    /// Where jobs keep their state, with commas between; each takes the least loaded [default: jobs, in the data directory]
    #[arg(long, env = "HOPGATE_STATE_DIRS", value_name = "DIRS", value_delimiter = ',')]
    state_dirs: Option<Vec<PathBuf>>,
    /// The address for psql and JDBC [default: 127.0.0.1:5433]
    #[arg(long, env = "HOPGATE_LISTEN", value_name = "ADDRESS")]
    listen: Option<String>,
    /// The address for REST [default: 127.0.0.1:8433]
    #[arg(long, env = "HOPGATE_HTTP", value_name = "ADDRESS")]
    http: Option<String>,
    /// Memory for queries and caches, such as 512MB [default: 4GB]
    #[arg(long, env = "HOPGATE_MEMORY_LIMIT", value_name = "SIZE")]
    memory_limit: Option<String>,
    /// How long replaced files stay, for other programs that read the tables [default: "1 h"]
    #[arg(long, env = "HOPGATE_VACUUM_GRACE", value_name = "DURATION")]
    vacuum_grace: Option<String>,
    /// The most connections of all roles together [default: 500]
    #[arg(long, env = "HOPGATE_MAX_CONNECTIONS", value_name = "COUNT")]
    max_connections: Option<usize>,
    /// A TOML file whose keys are these flags' names
    #[arg(long, env = "HOPGATE_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
    /// A PEM file with the certificate and its chain. Both ports then serve only TLS
    #[arg(long, env = "HOPGATE_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// A PEM file with the certificate's private key
    #[arg(long, env = "HOPGATE_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
}

pub(crate) struct Options {
    pub(crate) engine: Config,
    pub(crate) listen: SocketAddr,
    pub(crate) http: SocketAddr,
    pub(crate) tls: Option<tokio_rustls::TlsAcceptor>,
}

fn invalid(message: String) -> SqlError {
    SqlState::InvalidParameterValue.error(message)
}

impl Flags {
    pub(crate) fn resolve(self) -> Result<Options> {
        let file = match &self.config {
            Some(path) => {
                let text = std::fs::read_to_string(path)
                    .map_err(|error| SqlError::io(format_args!("read {}", path.display()), &error))?;
                toml::from_str(&text).map_err(|error| invalid(format!("{} is not valid: {error}", path.display())))?
            }
            None => Self::default(),
        };
        let tls = match (self.tls_cert.or(file.tls_cert), self.tls_key.or(file.tls_key)) {
            (Some(certificate), Some(key)) => Some(crate::listener::tls(&certificate, &key)?),
            (None, None) => None,
            _ => return Err(invalid("--tls-cert and --tls-key must be given together".into())),
        };
        let admin_password = std::env::var_os("HOPGATE_ADMIN_PASSWORD").map(|password| {
            let password = password.into_string().ok().filter(|password| !password.is_empty());
            password.ok_or_else(|| invalid("HOPGATE_ADMIN_PASSWORD is empty, or not UTF-8".into()))
        });
        let max_connections = self.max_connections.or(file.max_connections).unwrap_or(500);
        if !(1..=10_000).contains(&max_connections) {
            return Err(invalid(format!("--max-connections {max_connections} is not from 1 to 10000")));
        }
        let data_dir = self.data_dir.or(file.data_dir).unwrap_or_else(|| "hopgate-data".into());
        let warehouse = self.warehouse.or(file.warehouse).unwrap_or_else(|| data_dir.join("warehouse"));
        Ok(Options {
            tls,
            listen: address("--listen", self.listen.or(file.listen).as_deref().unwrap_or("127.0.0.1:5433"))?,
            http: address("--http", self.http.or(file.http).as_deref().unwrap_or("127.0.0.1:8433"))?,
            engine: Config {
                data_dir,
                warehouse,
                state_dirs: self.state_dirs.or(file.state_dirs).unwrap_or_default(),
                max_connections,
                admin_password: admin_password.transpose()?,
                memory_limit: size(self.memory_limit.or(file.memory_limit).as_deref().unwrap_or("4GB"))?,
                vacuum_grace: parse_duration(
                    "--vacuum-grace",
                    self.vacuum_grace.or(file.vacuum_grace).as_deref().unwrap_or("1 h"),
                )?,
            },
        })
    }
}

fn address(flag: &str, text: &str) -> Result<SocketAddr> {
    let address = text.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    address.ok_or_else(|| invalid(format!("{flag} {text} is not an address")).with_hint("Write it as 127.0.0.1:5433."))
}

fn size(text: &str) -> Result<usize> {
    let upper = text.to_ascii_uppercase();
    let bytes = [("MB", 1_usize << 20), ("GB", 1 << 30), ("TB", 1 << 40)]
        .into_iter()
        .find_map(|(unit, bytes)| upper.trim().strip_suffix(unit)?.trim().parse::<usize>().ok()?.checked_mul(bytes));
    bytes.filter(|bytes| *bytes >= 64 << 20).ok_or_else(|| {
        invalid(format!("--memory-limit {text} is not a size of at least 64MB")).with_hint("Write it as 512MB or 4GB.")
    })
}
