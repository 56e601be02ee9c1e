//! `hopgate backup` and `hopgate restore`.

use std::io::{BufReader, Write};
use std::path::Path;
use std::time::Duration;

use hopgate_exec::block_in_place;
use hopgate_executor::{check_backup, manager_error};
use hopgate_manager::{ClientError, Problem, Role};
use hopgate_types::{Result, SqlError, SqlState};
use tempfile::NamedTempFile;

use crate::cli::{CliFlags, invalid, read};
use crate::options::variable;

/// Writes the backup atomically. Only its owner can read the file, since it holds the connectors' secrets.
pub(crate) async fn back_up(flags: CliFlags, path: &Path) -> Result<()> {
    let failed = |error: std::io::Error| SqlError::io(format_args!("write {}", path.display()), &error);
    if path.exists() {
        return Err(failed(rustix::io::Errno::EXIST.into()));
    }
    let whole = std::path::absolute(path).map_err(failed)?;
    let directory = whole.parent().unwrap_or(&whole);
    let mut file = NamedTempFile::new_in(directory).map_err(failed)?;
    let catalog = if flags.manager.is_some() { Some(flags.link()?.backup().await) } else { None };
    match catalog {
        Some(Ok(text)) => file.write_all(text.as_bytes()).map_err(failed)?,
        // `serve` is its own manager, but has none of a manager's routes.
        None | Some(Err(ClientError::Refused(Problem { status: 404, .. }))) => {
            let mut response = request(&flags).await?;
            while let Some(bytes) = response
                .chunk()
                .await
                .map_err(|error| unanswered(error).with_hint("The server's log has the cause."))?
            {
                file.write_all(&bytes).map_err(failed)?;
            }
            check_backup(BufReader::new(file.reopen().map_err(failed)?))?;
        }
        Some(Err(error)) => return Err(manager_error(error)),
    }
    file.as_file().sync_all().map_err(failed)?;
    file.persist_noclobber(path).map_err(|it| failed(it.error))?;
    std::fs::File::open(directory).and_then(|it| it.sync_all()).map_err(failed)
}

fn unanswered(error: reqwest::Error) -> SqlError {
    let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source()).last();
    SqlState::IoError.error(format!("could not get a backup from the server: {}", cause.unwrap_or(&error)))
}

/// Asks the server that has these flags for its backup.
async fn request(flags: &CliFlags) -> Result<reqwest::Response> {
    let authority = flags.manager_ca.as_ref().or(flags.tls_cert.as_ref()).map(|it| read(it)).transpose()?;
    let address = flags.manager.as_deref().or(flags.http.as_deref()).unwrap_or("127.0.0.1:8433").trim_end_matches('/');
    let scheme = if address.contains("://") {
        ""
    } else if authority.is_some() {
        "https://"
    } else {
        "http://"
    };
    let url = reqwest::Url::parse(&format!("{scheme}{address}/api/v1/backup"))
        .map_err(|_| invalid(format!("{address} is not an address")))?;
    let client = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .read_timeout(Duration::from_secs(600));
    let client = match authority {
        Some(pem) => client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem).map_err(unanswered)?),
        None if url.scheme() == "http" => client.tls_certs_only([]),
        None => client,
    };
    let request =
        client.build().map_err(unanswered)?.post(url).basic_auth(Role::ADMIN, variable("HOPGATE_ADMIN_PASSWORD")?);
    let response = request.send().await.map_err(|error| unanswered(error).with_hint("Give the server's --http."))?;
    if response.status().is_success() {
        return Ok(response);
    }
    let Problem { status, detail, hint, .. } = response.json().await.map_err(unanswered)?;
    let hint = if status == 401 { Some("Set HOPGATE_ADMIN_PASSWORD.".into()) } else { hint };
    Err(SqlError { hint, ..SqlState::ObjectNotInPrerequisiteState.error(format!("the server has refused: {detail}")) })
}

pub(crate) fn restore(flags: &CliFlags, path: &Path) -> Result<()> {
    let restored =
        block_in_place(async { hopgate_executor::restore(path, &flags.data_dir(), flags.warehouse.as_deref()) });
    restored.map_err(|error| error.within(format_args!("restoring {}", path.display())))
}
