//! A job's replication slot, which holds the log back for it, and the publication that names its table.
//!
//! A slot's name says nothing of its owner. So a job notes in its memo that it has found the name free, and only then
//! creates or drops that slot.

use std::time::Duration;

use hopgate_exec::spawn_blocking;
use hopgate_formats::{OptionReader, invalid};
use hopgate_types::Result;

use super::client::{PostgresClient, PostgresServer, identifier, literal};
use super::pgoutput::{parse_position, position_text};
use super::table::PostgresColumn;
use crate::ConnectorMemo;
use crate::change_stream::{ANEW, stop};

pub(super) struct ReplicationSlot {
    name: String,
    /// A publication that the user has named, which is never dropped.
    given_publication: Option<String>,
    creates_publication: bool,
    /// What the memo knows the slot as.
    question: String,
}

impl ReplicationSlot {
    pub(super) fn new(options: &OptionReader<'_>) -> Result<Self> {
        let name = options.required("slot.name")?;
        if !(1..=55).contains(&name.len()) || !name.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'_')) {
            return Err(invalid("\"slot.name\" has up to 55 lower-case letters, digits and underscores"));
        }
        let modes = [("filtered", true), ("all_tables", true), ("disabled", false)];
        Ok(Self {
            name: name.into(),
            given_publication: options.get("debezium.publication.name").map(String::from),
            creates_publication: options.choice("debezium.publication.autocreate.mode", &modes)?.unwrap_or(true),
            question: format!(
                "slot {name} at {}:{}",
                options.required("hostname")?,
                options.get("port").unwrap_or("5432")
            ),
        })
    }

    fn publication(&self) -> String {
        self.given_publication.clone().unwrap_or_else(|| format!("hopgate_{}", self.name))
    }

    /// The position up to which the slot has let the log go, if there is such a slot.
    async fn confirmed(&self, client: &mut PostgresClient) -> Result<Option<u64>> {
        let sql = format!(
            "SELECT COALESCE(confirmed_flush_lsn, '0/0') FROM pg_catalog.pg_replication_slots WHERE slot_name = {}",
            literal(&self.name)
        );
        client.ask(&sql).await?.pop().map(|[position]| parse_position(&position)).transpose()
    }

    async fn is_claimed(&self, job: &ConnectorMemo) -> Result<bool> {
        let (job, question) = (job.clone(), self.question.clone());
        spawn_blocking(move || job.is_settled(&question)).await
    }

    /// Makes the name free for a job that has no position yet. A slot from its own earlier try is dropped.
    pub(super) async fn claim(&self, client: &mut PostgresClient, job: &ConnectorMemo, table: &str) -> Result<()> {
        let taken = |cure| {
            stop(format!("the replication slot \"{}\" belongs to another job, table or program", self.name), cure)
        };
        let exists = self.confirmed(client).await?.is_some();
        if exists && !self.is_claimed(job).await? {
            return Err(taken("Give this job another 'slot.name', or drop the slot with pg_drop_replication_slot."));
        }
        let (job, question, own) = (job.clone(), self.question.clone(), table.to_owned());
        if spawn_blocking(move || job.settled(&question, || Ok(own))).await? != table {
            return Err(taken("Give each table its own 'slot.name'."));
        }
        if exists { self.drop_slot(client).await } else { Ok(()) }
    }

    /// Gives up the claim, once the server has refused to create the slot.
    pub(super) async fn disclaim(&self, job: &ConnectorMemo) -> Result<()> {
        let (job, question) = (job.clone(), self.question.clone());
        spawn_blocking(move || job.forget(&question)).await
    }

    async fn drop_slot(&self, client: &mut PostgresClient) -> Result<()> {
        let own = format!("FROM pg_catalog.pg_replication_slots WHERE slot_name = {}", literal(&self.name));
        // The server takes a moment to notice that the slot's reader has gone.
        for _ in 0..100 {
            if client.ask::<0>(&format!("SELECT 1 {own} AND active")).await?.is_empty() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        client.execute(&format!("SELECT pg_catalog.pg_drop_replication_slot(slot_name) {own}")).await
    }

    /// Creates the publication if there is none. It must be older than the slot.
    pub(super) async fn publish(&self, client: &mut PostgresClient, table: &str) -> Result<()> {
        let name = self.publication();
        let is_there = !client
            .ask::<0>(&format!("SELECT 1 FROM pg_catalog.pg_publication WHERE pubname = {}", literal(&name)))
            .await?
            .is_empty();
        if is_there || !self.creates_publication {
            return Ok(());
        }
        let sql = format!("CREATE PUBLICATION {} FOR TABLE {table}", identifier(&name));
        client.execute(&sql).await.map_err(|error| error.with_hint(format!("Let the table's owner run: {sql}")))
    }

    /// Fails unless the publication gives every change to these columns of the table.
    pub(super) async fn check_published(
        &self,
        client: &mut PostgresClient,
        table: u32,
        read: &[PostgresColumn],
    ) -> Result<()> {
        let (name, columns) =
            (self.publication(), serde_json::Value::from_iter(read.iter().map(|it| it.name.as_str())));
        // Through JSON, since only Postgres 15 and later have the columns for a filter and a list of columns.
        let sql = format!(
            "SELECT 1 FROM pg_catalog.pg_publication p JOIN pg_catalog.pg_publication_tables t USING (pubname), to_jsonb(t) j \
             WHERE pubname = {} AND pubinsert AND pubupdate AND pubdelete AND pubtruncate \
             AND (schemaname, tablename) = (SELECT nspname, relname FROM pg_catalog.pg_class c \
             JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace WHERE c.oid = {table}) \
             AND j ->> 'rowfilter' IS NULL AND COALESCE(j -> 'attnames' @> {}::jsonb, true)",
            literal(&name),
            literal(&columns.to_string())
        );
        if client.ask::<0>(&sql).await?.is_empty() {
            let cure = "Publish all of the table's columns and changes in it, with no filter, and start the job anew.";
            return Err(stop(
                format!("the publication \"{name}\" is missing, or does not give every change to the table"),
                cure,
            ));
        }
        Ok(())
    }

    /// Creates the slot, and returns its name and position. The transaction that has been begun gets the snapshot at
    /// that position. A reader that is no job gets a slot of its own, which ends with the connection.
    pub(super) async fn create(&self, client: &mut PostgresClient, is_job: bool) -> Result<(String, u64)> {
        let (name, temporary) = if is_job {
            (self.name.clone(), "")
        } else {
            (format!("hopgate_{}", uuid::Uuid::new_v4().simple()), "TEMPORARY")
        };
        let created = client
            .one(&format!("CREATE_REPLICATION_SLOT {} {temporary} LOGICAL pgoutput USE_SNAPSHOT", identifier(&name)))
            .await;
        let waits = || "A new slot waits for all transactions that have written and are still open.".into();
        let [_, position] = created
            .map_err(|error| hopgate_types::SqlError { hint: error.hint.clone().or_else(|| Some(waits())), ..error })?;
        Ok((name, parse_position(&position)?))
    }

    /// Fails unless the slot still has the log from `position` on. Returns its name.
    pub(super) async fn check_holds(&self, client: &mut PostgresClient, position: u64) -> Result<String> {
        let what = match self.confirmed(client).await? {
            Some(confirmed) if confirmed <= position => return Ok(self.name.clone()),
            Some(confirmed) => {
                format!("is at {}, past the job's {}", position_text(confirmed), position_text(position))
            }
            None => "is gone".into(),
        };
        Err(stop(format!("position_lost: the replication slot \"{}\" {what}", self.name), ANEW))
    }

    pub(super) async fn start(&self, client: &mut PostgresClient, name: &str, position: u64) -> Result<()> {
        // The grammar of replication has no E'…', and no escapes by backslash.
        let publication = identifier(&self.publication()).replace('\'', "''");
        let options = format!("(proto_version '1', publication_names '{publication}')");
        client
            .start_replication(&format!(
                "START_REPLICATION SLOT {} LOGICAL {} {options}",
                identifier(name),
                position_text(position)
            ))
            .await
    }

    /// Drops a job's slot, and the publication that was made for it.
    pub(super) async fn release(&self, server: &PostgresServer, job: &ConnectorMemo) -> Result<()> {
        if !self.is_claimed(job).await? {
            return Ok(());
        }
        let dropped = async {
            let mut client = server.connect(false).await?;
            self.drop_slot(&mut client).await.map(|()| client)
        };
        let hint = format!(
            "The slot keeps Postgres from removing its log. Run there: SELECT pg_drop_replication_slot('{}')",
            self.name
        );
        let mut client = dropped.await.map_err(|error| error.with_hint(hint))?;
        let sql = format!(
            "SELECT 1 FROM pg_catalog.pg_publication WHERE pubname = {} AND pg_has_role(pubowner, 'USAGE')",
            literal(&self.publication())
        );
        if self.given_publication.is_none() && !client.ask::<0>(&sql).await?.is_empty() {
            client.execute(&format!("DROP PUBLICATION {}", identifier(&self.publication()))).await?;
        }
        Ok(())
    }
}
