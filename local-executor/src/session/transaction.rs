//! A connection's transaction: its state, its savepoints, and the settings that last as long as it does.

use std::sync::Arc;

use hopgate_sql::Settings;
use hopgate_types::{Notice, Result, SqlError, SqlState};
use uuid::Uuid;

use super::Session;
use super::pending::PendingWrite;
use super::snapshot::TransactionSnapshot;
use crate::ddl::DdlStep;
use crate::observe::QueryRecord;

const MOST_SAVEPOINTS: usize = 1000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum TransactionState {
    /// No BEGIN is in force. Writes wait for [`Session::settle`].
    #[default]
    Implicit,
    Open,
    /// A statement has failed, and only COMMIT or ROLLBACK is accepted.
    Failed,
}

#[derive(Default)]
pub(crate) struct Transaction {
    pub(crate) state: TransactionState,
    /// Its changes to the catalog.
    pub(super) steps: Vec<DdlStep>,
    /// Its changes to rows, one for each table.
    pub(super) writes: Vec<PendingWrite>,
    /// The temporary tables that were created with ON COMMIT DROP.
    pub(super) doomed: Vec<Uuid>,
    /// Whether a statement has read or written, after which the isolation level is fixed.
    pub(super) has_read: bool,
    /// What its statements see under REPEATABLE READ.
    pub(crate) snapshot: Option<TransactionSnapshot>,
    /// The log entry of the last write outside BEGIN, which stays open until that write is committed.
    pub(crate) unsettled: Option<QueryRecord>,
    /// The settings without the effects of SET LOCAL. COMMIT restores them.
    lasting: Option<Settings>,
    /// The first savepoint has no name, and stands for BEGIN.
    savepoints: Vec<Savepoint>,
}

struct Savepoint {
    name: String,
    settings: Settings,
    lasting: Option<Settings>,
    steps: usize,
    writes: Vec<PendingWrite>,
}

async fn fork(writes: &mut [PendingWrite]) -> Result<Vec<PendingWrite>> {
    let mut copies = Vec::new();
    for write in writes {
        copies.push(PendingWrite {
            planned: Arc::clone(&write.planned),
            write_txn: write.write_txn.fork().await?,
            ..*write
        });
    }
    Ok(copies)
}

impl Transaction {
    pub(crate) fn has_written(&self) -> bool {
        !self.writes.is_empty() || !self.steps.is_empty()
    }

    pub(crate) fn fail(&mut self) {
        (self.writes, self.unsettled) = (Vec::new(), None);
        match self.state {
            TransactionState::Implicit => *self = Self::default(),
            TransactionState::Open | TransactionState::Failed => self.state = TransactionState::Failed,
        }
    }

    fn check_begun(&self) -> Result<()> {
        match self.state {
            TransactionState::Implicit => Err(SqlState::NoActiveSqlTransaction.error("a savepoint needs BEGIN")),
            TransactionState::Open | TransactionState::Failed => Ok(()),
        }
    }

    fn place_of(&self, name: &str) -> Result<usize> {
        self.check_begun()?;
        let place = self.savepoints.iter().rposition(|savepoint| savepoint.name == name);
        place.ok_or_else(|| {
            SqlState::InvalidSavepointSpecification.error(format!("savepoint \"{name}\" does not exist"))
        })
    }

    pub(crate) fn release(&mut self, name: &str) -> Result<()> {
        self.place_of(name).map(|place| self.savepoints.truncate(place))
    }
}

impl Session {
    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.settings.is_read_only() {
            Err(SqlState::ReadOnlySqlTransaction.error("the transaction is read-only"))
        } else {
            Ok(())
        }
    }

    pub(crate) async fn begin(&mut self, modes: &[(&str, String)]) -> Result<()> {
        if self.transaction.state == TransactionState::Open {
            self.notices.push(Notice::warning("there is already a transaction in progress"));
            return Ok(());
        }
        self.settle(std::future::pending()).await?;
        self.transaction.state = TransactionState::Open;
        self.savepoint("").await?;
        // A later change of the default is for later transactions.
        let level = self.settings.get(Settings::ISOLATION)?.1.to_owned();
        if self.settings.is_repeatable_read() {
            self.set(Settings::ISOLATION, Some(&level), true)?;
        }
        self.set_modes(modes)
    }

    pub(crate) fn set_modes(&mut self, modes: &[(&str, String)]) -> Result<()> {
        modes.iter().try_for_each(|(key, value)| self.set(key, Some(value), false))
    }

    pub(crate) async fn commit(&mut self, client_gone: impl Future<Output = ()>) -> Result<()> {
        let Transaction { steps, writes, doomed, unsettled, snapshot, lasting, .. } =
            std::mem::take(&mut self.transaction);
        self.transaction = Transaction { steps, writes, doomed, unsettled, snapshot, ..Transaction::default() };
        if let Some(lasting) = lasting {
            self.settings = lasting;
        }
        self.commit_changes(client_gone).await
    }

    pub(crate) async fn roll_back(&mut self) -> Result<()> {
        if self.transaction.state != TransactionState::Implicit {
            self.roll_back_to("").await?;
        }
        self.transaction = Transaction::default();
        self.forget_draft();
        Ok(())
    }

    pub(crate) async fn savepoint(&mut self, name: &str) -> Result<()> {
        let transaction = &mut self.transaction;
        transaction.check_begun()?;
        if transaction.savepoints.len() > MOST_SAVEPOINTS {
            return Err(SqlState::ProgramLimitExceeded
                .error(format!("a transaction may have {MOST_SAVEPOINTS} savepoints"))
                .with_hint("Release those that are no longer needed."));
        }
        transaction.savepoints.push(Savepoint {
            name: name.into(),
            settings: self.settings.clone(),
            lasting: transaction.lasting.clone(),
            steps: transaction.steps.len(),
            writes: fork(&mut transaction.writes).await?,
        });
        Ok(())
    }

    pub(crate) async fn roll_back_to(&mut self, name: &str) -> Result<()> {
        let (place, transaction) = (self.transaction.place_of(name)?, &mut self.transaction);
        transaction.savepoints.truncate(place + 1);
        let savepoint = &mut transaction.savepoints[place];
        (transaction.state, transaction.writes) = (TransactionState::Open, fork(&mut savepoint.writes).await?);
        transaction.steps.truncate(savepoint.steps);
        (self.settings, transaction.lasting) = (savepoint.settings.clone(), savepoint.lasting.clone());
        self.forget_draft();
        Ok(())
    }

    /// SET, or RESET if `value` is `None`, which restores the value that the connection began with.
    pub(crate) fn set(&mut self, key: &str, value: Option<&str>, is_local: bool) -> Result<()> {
        let (spelt, (key, default)) = (key, self.defaults.get(key)?);
        let (spelt, value) =
            value.map_or((key, default.to_owned()), |value| (spelt, self.settings.as_written(spelt, value)));
        if !is_local && ![Settings::READ_ONLY, Settings::ISOLATION].contains(&key) {
            return self.change_settings(|settings| settings.set(spelt, &value));
        }
        let mut changed = self.settings.clone();
        changed.set(spelt, &value)?;
        match self.transaction.state {
            _ if key == Settings::ISOLATION
                && changed.is_repeatable_read() == self.settings.is_repeatable_read()
                && !is_local => {}
            TransactionState::Implicit => {
                self.notices.push(Notice::warning(format!("\"{key}\" was not set: that needs BEGIN")))
            }
            _ if key == Settings::ISOLATION && self.transaction.has_read => return Err(too_late()),
            _ => _ = self.transaction.lasting.get_or_insert(std::mem::replace(&mut self.settings, changed)),
        }
        Ok(())
    }

    /// Changes the settings for the whole session, unlike SET LOCAL.
    pub(crate) fn change_settings(&mut self, change: impl Fn(&mut Settings) -> Result<()>) -> Result<()> {
        [&mut self.settings].into_iter().chain(&mut self.transaction.lasting).try_for_each(change)
    }
}

fn too_late() -> SqlError {
    SqlState::ActiveSqlTransaction.error("the isolation level must be set before the transaction's first query")
}
