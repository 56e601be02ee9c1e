//! The flags' values, checked, and their defaults.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use hopgate_cluster::SchedulerAddress;
use hopgate_executor::{EngineConfig, ProcessRole, manager_error};
use hopgate_manager::Link;
use hopgate_types::time::parse_duration;
use hopgate_types::{Dialect, Result};

use crate::cli::{CliFlags, Command, invalid, read};

/// The checked options of a process that runs an engine.
pub(crate) struct ServerOptions {
    pub(crate) engine: EngineConfig,
    pub(crate) listen: Option<SocketAddr>,
    pub(crate) http: Option<SocketAddr>,
    pub(crate) tls: Option<crate::listener::ServerTls>,
    pub(crate) is_demo: bool,
}

pub(crate) fn variable(name: &str) -> Result<Option<String>> {
    let text = |value: std::ffi::OsString| value.into_string().ok().filter(|it| !it.is_empty());
    std::env::var_os(name)
        .map(|value| text(value).ok_or_else(|| invalid(format!("{name} is empty, or not UTF-8"))))
        .transpose()
}

/// Reads the cluster secret, which is required unless the manager is on loopback.
fn cluster_secret(is_on_loopback: bool) -> Result<Option<String>> {
    match variable("HOPGATE_CLUSTER_SECRET")? {
        Some(secret) if secret.len() < 16 || !secret.bytes().all(|it| it.is_ascii_graphic()) => {
            Err(invalid("HOPGATE_CLUSTER_SECRET needs 16 or more ASCII characters, with no spaces"))
        }
        None if !is_on_loopback => {
            Err(invalid("the manager is not on a loopback address, and no cluster secret is set")
                .with_hint("Set HOPGATE_CLUSTER_SECRET for all roles."))
        }
        secret => Ok(secret),
    }
}

pub(crate) fn address(flag: &str, text: &str) -> Result<SocketAddr> {
    let address = text.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    address.ok_or_else(|| invalid(format!("{flag} {text} is not an address")).with_hint("Write it as 127.0.0.1:5433."))
}

impl CliFlags {
    pub(crate) fn data_dir(&self) -> PathBuf {
        self.data_dir.clone().unwrap_or_else(|| "hopgate-data".into())
    }

    pub(crate) fn memory(&self) -> Result<usize> {
        let text = self.memory_limit.as_deref().unwrap_or("4GB");
        let upper = text.to_ascii_uppercase();
        let bytes = [("MB", 1_usize << 20), ("GB", 1 << 30), ("TB", 1 << 40)].into_iter().find_map(|(unit, bytes)| {
            upper.trim().strip_suffix(unit)?.trim().parse::<usize>().ok()?.checked_mul(bytes)
        });
        bytes.filter(|bytes| *bytes >= 64 << 20).ok_or_else(|| {
            invalid(format!("--memory-limit {text} is not a size of at least 64MB"))
                .with_hint("Write it as 512MB or 4GB.")
        })
    }

    pub(crate) fn link(&self) -> Result<Link> {
        let url = self
            .manager
            .as_deref()
            .ok_or_else(|| invalid("--manager is missing").with_hint("Write it as http://127.0.0.1:8433."))?;
        let authority = self.manager_ca.as_deref().map(read).transpose()?;
        let link = |secret| Link::to(url, secret, authority.as_deref()).map_err(manager_error);
        link(cluster_secret(link(None)?.is_on_loopback())?)
    }

    pub(crate) fn options(self, command: &Command) -> Result<ServerOptions> {
        let tls = match (&self.tls_cert, &self.tls_key) {
            (Some(certificate), Some(key)) => Some(crate::listener::tls(certificate, key)?),
            (None, None) => None,
            _ => return Err(invalid("--tls-cert and --tls-key must be given together")),
        };
        let max_connections = self.max_connections.unwrap_or(500);
        if !(1..=10_000).contains(&max_connections) {
            return Err(invalid(format!("--max-connections {max_connections} is not from 1 to 10000")));
        }
        let (has_sql, has_http) =
            (!matches!(command, Command::Manager(_) | Command::Executor(_)), !matches!(command, Command::Executor(_)));
        let listen =
            has_sql.then(|| address("--listen", self.listen.as_deref().unwrap_or("127.0.0.1:5433"))).transpose()?;
        let http = self
            .http
            .as_deref()
            .or(has_http.then_some("127.0.0.1:8433"))
            .map(|it| address("--http", it))
            .transpose()?;
        let part = match command {
            Command::Manager(_) => {
                ProcessRole::Manager { secret: cluster_secret(http.is_none_or(|it| it.ip().is_loopback()))? }
            }
            Command::Gateway(_) => ProcessRole::Gateway(self.link()?),
            Command::Executor(_) => ProcessRole::Executor(self.link()?),
            _ => ProcessRole::Whole,
        };
        let scheduler = self.scheduler.as_deref().map(SchedulerAddress::parse).transpose()?;
        let engine = EngineConfig {
            part,
            data_dir: self.data_dir(),
            memory_limit: self.memory()?,
            max_connections,
            dialect: Dialect::parse(self.sql_dialect.as_deref().unwrap_or("auto"))
                .map_err(|error| error.within("--sql-dialect"))?,
            admin_password: variable("HOPGATE_ADMIN_PASSWORD")?,
            vacuum_grace: parse_duration("--vacuum-grace", self.vacuum_grace.as_deref().unwrap_or("1 h"))?,
            manager_grace: parse_duration("--manager-grace", self.manager_grace.as_deref().unwrap_or("5 min"))?,
            scheduler: scheduler.map(|it| (it, self.cluster_from.unwrap_or(50_000_000))),
            warehouse: self.warehouse,
            state_dirs: self.state_dirs.unwrap_or_default(),
        };
        Ok(ServerOptions { engine, listen, http, tls, is_demo: matches!(command, Command::Demo(_)) })
    }
}
