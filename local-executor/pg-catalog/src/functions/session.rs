//! Functions about the server, its connections and their settings.

use hopgate_types::Result;

use super::{BOOL, CatalogFunction, INT, NAME, OID, TEXT, function, one};
use crate::Scalar;
use crate::run::CatalogRun;
use crate::value::CatalogValue;

fn setting(run: &CatalogRun<'_>, key: &str) -> Result<CatalogValue> {
    Ok(run.server.settings().get(key)?.1.into())
}

pub(super) const ALL: &[CatalogFunction] = &[
    function("version", &[], TEXT, |run, _| Ok(run.server.settings().version()?.into())),
    function("current_user current_role session_user user", &[], NAME, |run, _| {
        Ok((*run.server.settings().role).into())
    }),
    function("current_database current_catalog", &[], NAME, |run, _| Ok((*run.server.settings().database).into())),
    function("current_schema", &[], NAME, |run, _| Ok(run.server.settings().schema().into())),
    function("current_schemas", &[BOOL], Scalar::Name.array(), |run, it| {
        Ok(it[0].is_true().then(|| "pg_catalog".into()).into_iter().chain(run.path()).collect())
    }),
    function("current_setting", &[TEXT, BOOL], TEXT, |run, it| {
        let may_miss = it.get(1).is_some_and(CatalogValue::is_true);
        setting(run, it[0].text()).or_else(|error| if may_miss { Ok(CatalogValue::Null) } else { Err(error) })
    })
    .optional(1),
    function("set_config", &[TEXT, TEXT, BOOL], TEXT, |run, it| {
        run.server.set(it[0].text(), (!it[1].is_null()).then(|| it[1].text()), it[2].is_true())?;
        setting(run, it[0].text())
    })
    .with_nulls(),
    function("now current_timestamp statement_timestamp", &[], one(Scalar::Timestamptz), |run, _| {
        Ok(CatalogValue::time(run.now))
    }),
    function("pg_backend_pid", &[], INT, |run, _| Ok(run.server.connection_id().into())),
    function("pg_cancel_backend", &[INT], BOOL, |run, it| signal(run, &it[0], false)),
    function("pg_terminate_backend", &[INT], BOOL, |run, it| signal(run, &it[0], true)),
    function("pg_is_in_recovery", &[], BOOL, |_, _| Ok(false.into())),
    function("pg_encoding_to_char", &[INT], NAME, |_, it| Ok(if it[0].int() == 6 { "UTF8" } else { "" }.into())),
    function("pg_client_encoding getdatabaseencoding", &[], NAME, |run, _| setting(run, "server_encoding")),
    // There are no temporary tables and no advisory locks.
    function("pg_my_temp_schema", &[], OID, |_, _| Ok(0.into())),
    function("pg_is_other_temp_schema", &[OID], BOOL, |_, _| Ok(false.into())),
    function("pg_advisory_unlock_all", &[], TEXT, |_, _| Ok("".into())),
];

fn signal(run: &CatalogRun<'_>, connection: &CatalogValue, terminates: bool) -> Result<CatalogValue> {
    i32::try_from(connection.int()).map_or(Ok(false), |id| run.server.signal(id, terminates)).map(CatalogValue::from)
}
