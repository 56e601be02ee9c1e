//! What `mysql-cdc` and `jdbc` both need of MySQL and MariaDB: a connection, and the server's time zone.

use hopgate_types::time::{Nanos, SECOND, Zone};
use hopgate_types::{Result, SqlError, SqlState};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, Error, IoError, OptsBuilder, SslOpts};
use tokio_rustls::rustls::crypto::aws_lc_rs;

use crate::tls::{self, DatabaseTls, TlsMode};

/// Connects with TLS as `tls` says. `failure` converts the client library's errors.
pub(crate) async fn connect(
    options: OptsBuilder,
    tls: &DatabaseTls,
    failure: impl Fn(&Error) -> SqlError,
) -> Result<Conn> {
    // The library uses the process's default crypto provider. Installing it fails only if there is one already.
    let _ = aws_lc_rs::default_provider().install_default();
    let encryption = match tls.mode {
        TlsMode::Disabled => None,
        TlsMode::Preferred | TlsMode::Required => Some(SslOpts::default().with_danger_accept_invalid_certs(true)),
        TlsMode::Verified => {
            let roots = tls.roots()?.into_iter().map(|it| it.to_vec().into()).collect();
            Some(SslOpts::default().with_root_certs(roots).with_disable_built_in_roots(true))
        }
    };
    let options = options.prefer_socket(false);
    let connection = match Conn::new(options.clone().ssl_opts(encryption)).await {
        Err(Error::Driver(DriverError::NoClientSslFlagFromServer)) if tls.mode == TlsMode::Preferred => {
            Conn::new(options).await
        }
        first => first,
    };
    connection.map_err(|error| {
        let is_of_tls = match &error {
            Error::Io(IoError::Io(cause)) => cause.kind() == std::io::ErrorKind::InvalidData,
            other => matches!(other, Error::Io(_) | Error::Driver(DriverError::NoClientSslFlagFromServer)),
        };
        match failure(&error) {
            lasting if is_of_tls => SqlState::ObjectNotInPrerequisiteState.error(lasting.message).with_hint(tls::HINT),
            other => other,
        }
    })
}

/// The server's default time zone. The inner error says why it could not be identified.
pub(crate) async fn zone(connection: &mut Conn) -> mysql_async::Result<Result<Zone>> {
    let (name, system): (String, String) =
        connection.query_first("SELECT @@global.time_zone, @@system_time_zone").await?.unwrap_or_default();
    if let Ok(zone) = Zone::parse(if (&*name, &*system) == ("SYSTEM", "UTC") { &system } else { &name }) {
        return Ok(Ok(zone));
    }
    // The server gives only an abbreviation of its system zone, such as CST. So ask for its UTC offset in each week
    // since 1970, and find a zone that matches.
    let digits =
        format!("(SELECT {})", (0..16).map(|it| format!("{it} AS n")).collect::<Vec<_>>().join(" UNION ALL SELECT "));
    let sql = format!(
        "SELECT s, TIMESTAMPDIFF(SECOND, t, CONVERT_TZ(t, '+00:00', @@global.time_zone))
         FROM (SELECT s, TIMESTAMP '1970-01-01 00:00:00' + INTERVAL s SECOND AS t
               FROM (SELECT 43200 + (1 + a.n + 16 * b.n + 256 * c.n) * 604800 AS s FROM {digits} a, {digits} b, {digits} c) weeks
               WHERE s < UNIX_TIMESTAMP()) times ORDER BY s DESC"
    );
    let offsets: Vec<(i64, Option<i64>)> = connection.query(sql).await?;
    let fits = |zone: &Zone| {
        let offset_at =
            |seconds: i64| zone.offset_at(Nanos::from(seconds) * SECOND).ok().map(|it| (it / SECOND) as i64);
        offsets.iter().all(|(seconds, offset)| offset_at(*seconds) == *offset)
    };
    let minutes = offsets.first().and_then(|it| it.1).unwrap_or_default() / 60;
    let fixed = format!("{}{:02}:{:02}", if minutes < 0 { '-' } else { '+' }, minutes.abs() / 60, minutes.abs() % 60);
    let names = [fixed.as_str()].into_iter().chain(chrono_tz::TZ_VARIANTS.iter().map(|it| it.name()));
    Ok(names.filter_map(|name| Zone::parse(name).ok()).find(fits).ok_or_else(|| {
        SqlState::ObjectNotInPrerequisiteState
            .error(format!("the server's time zone, {system}, is none that is known here"))
            .with_hint("Set 'server-time-zone' to a name such as Europe/Berlin.")
    }))
}
