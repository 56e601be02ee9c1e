//! A connection's transaction: its state, its savepoints, and its uncommitted writes to one table.

use std::sync::Arc;

use hopgate_sql::Settings;
use hopgate_tables::{Table, TableView, WriteTransaction};
use hopgate_types::{Notice, Result, SqlError, SqlState};

use super::Session;
use super::admission::AdmissionSlot;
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
    /// The number of catalog changes made in this transaction, which ROLLBACK cannot undo.
    pub(crate) definitions: usize,
    write_txn: Option<WriteTransaction>,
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
    definitions: usize,
    write_txn: Option<WriteTransaction>,
}

async fn fork(write_txn: &mut Option<WriteTransaction>) -> Result<Option<WriteTransaction>> {
    match write_txn {
        Some(write_txn) => write_txn.fork().await.map(Some),
        None => Ok(None),
    }
}

impl Transaction {
    pub(crate) fn has_written(&self) -> bool {
        self.write_txn.is_some()
    }

    pub(crate) fn fail(&mut self) {
        (self.write_txn, self.unsettled) = (None, None);
        if self.state == TransactionState::Open {
            self.state = TransactionState::Failed;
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
    /// The write transaction for `table`. Outside BEGIN, pending writes to another table are committed first.
    pub(crate) async fn write_txn(&mut self, table: &Arc<Table>) -> Result<&mut WriteTransaction> {
        if self.transaction.write_txn.as_ref().is_some_and(|write_txn| !Arc::ptr_eq(write_txn.table(), table)) {
            if self.transaction.state != TransactionState::Implicit {
                return Err(SqlError::unsupported("writing to a second table in one transaction")
                    .with_hint("Commit the first write, then make the second."));
            }
            self.commit_writes(std::future::pending()).await?;
        }
        Ok(self.transaction.write_txn.get_or_insert_with(|| table.write_txn()))
    }

    /// The table as this transaction sees it.
    pub(crate) async fn view(&mut self, table: &Arc<Table>) -> Result<TableView> {
        let is_own = |write_txn: &WriteTransaction| Arc::ptr_eq(write_txn.table(), table);
        if self.transaction.write_txn.as_ref().is_some_and(|write_txn| is_own(write_txn) && write_txn.needs_lock()) {
            self.lock_table().await?;
        }
        table.refresh().await?;
        match self.transaction.write_txn.as_mut().filter(|write_txn| is_own(write_txn)) {
            Some(write_txn) => write_txn.view().await,
            None => Ok(table.view()),
        }
    }

    /// Waits for the lock of the written table.
    /// The admission slot is released meanwhile, as the lock's holder may need it.
    pub(crate) async fn lock_table(&mut self) -> Result<()> {
        let Some(write_txn) = &mut self.transaction.write_txn else { return Ok(()) };
        self.slot.iter_mut().for_each(AdmissionSlot::release);
        write_txn.lock().await?;
        if let Some(slot) = &mut self.slot {
            slot.reacquire().await;
        }
        Ok(())
    }

    /// Commits the pending writes. The wait for the table's lock can be cancelled, but the commit itself cannot.
    pub(crate) async fn commit_writes(&mut self, client_gone: impl Future<Output = ()>) -> Result<()> {
        let mut outcome = Ok(());
        if self.transaction.write_txn.as_ref().is_some_and(WriteTransaction::needs_lock) {
            let watch = self.current_watch();
            outcome = watch.over_wait(self.lock_table(), client_gone).await;
        }
        if let Some(write_txn) = self.transaction.write_txn.take().filter(|_| outcome.is_ok()) {
            outcome = write_txn.commit().await.map(drop);
        }
        self.transaction.unsettled.take().into_iter().for_each(|record| record.end(outcome.as_ref().err()));
        outcome
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.settings.is_read_only() {
            Err(SqlState::ReadOnlySqlTransaction.error("the transaction is read-only"))
        } else {
            Ok(())
        }
    }

    pub(crate) async fn begin(&mut self, read_only: Option<bool>) -> Result<()> {
        if self.transaction.state == TransactionState::Open {
            self.notices.push(Notice::warning("there is already a transaction in progress"));
            return Ok(());
        }
        self.settle(std::future::pending()).await?;
        self.transaction.state = TransactionState::Open;
        self.savepoint("").await?;
        read_only.map_or(Ok(()), |it| self.set(Settings::READ_ONLY, Some(&it.to_string()), true))
    }

    pub(crate) async fn commit(&mut self, client_gone: impl Future<Output = ()>) -> Result<()> {
        let Transaction { write_txn, unsettled, lasting, .. } = std::mem::take(&mut self.transaction);
        self.transaction = Transaction { write_txn, unsettled, ..Transaction::default() };
        if let Some(lasting) = lasting {
            self.settings = lasting;
        }
        self.commit_writes(client_gone).await
    }

    pub(crate) async fn roll_back(&mut self) -> Result<()> {
        if self.transaction.state != TransactionState::Implicit {
            self.roll_back_to("").await?;
        }
        self.transaction = Transaction::default();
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
            definitions: transaction.definitions,
            write_txn: fork(&mut transaction.write_txn).await?,
        });
        Ok(())
    }

    pub(crate) async fn roll_back_to(&mut self, name: &str) -> Result<()> {
        let (place, transaction) = (self.transaction.place_of(name)?, &mut self.transaction);
        transaction.savepoints.truncate(place + 1);
        let savepoint = &mut transaction.savepoints[place];
        if transaction.definitions > savepoint.definitions {
            self.notices.push(Notice::warning(
                "CREATE, ALTER, DROP, GRANT and REVOKE take effect at once, and were not rolled back",
            ));
        }
        transaction.write_txn = fork(&mut savepoint.write_txn).await?;
        (transaction.state, transaction.definitions) = (TransactionState::Open, savepoint.definitions);
        (self.settings, transaction.lasting) = (savepoint.settings.clone(), savepoint.lasting.clone());
        Ok(())
    }

    /// SET, or RESET if `value` is `None`, which restores the value that the connection began with.
    pub(crate) fn set(&mut self, key: &str, value: Option<&str>, is_local: bool) -> Result<()> {
        let (spelt, (key, default)) = (key, self.defaults.get(key)?);
        let (spelt, value) =
            value.map_or((key, default.to_owned()), |value| (spelt, self.settings.as_written(spelt, value)));
        if !is_local && key != Settings::READ_ONLY {
            return self.change_settings(|settings| settings.set(spelt, &value));
        }
        let mut changed = self.settings.clone();
        changed.set(spelt, &value)?;
        match self.transaction.state {
            TransactionState::Implicit => {
                self.notices.push(Notice::warning(format!("\"{key}\" was not set: that needs BEGIN")))
            }
            _ => _ = self.transaction.lasting.get_or_insert(std::mem::replace(&mut self.settings, changed)),
        }
        Ok(())
    }

    /// Changes the settings for the whole session, unlike SET LOCAL.
    pub(crate) fn change_settings(&mut self, change: impl Fn(&mut Settings) -> Result<()>) -> Result<()> {
        [&mut self.settings].into_iter().chain(&mut self.transaction.lasting).try_for_each(change)
    }
}
