//! A connection's transaction: its state, and its uncommitted writes to one table.

use std::sync::Arc;

use hopgate_sql::{Result, Settings, SqlError, SqlState};
use hopgate_tables::{Draft, Table, View};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum TransactionState {
    /// No BEGIN is in force. Writes wait for [`crate::Session::settle`].
    #[default]
    Implicit,
    Open,
    /// A statement has failed, and only COMMIT or ROLLBACK is accepted.
    Failed,
}

#[derive(Default)]
pub(crate) struct Transaction {
    pub(crate) state: TransactionState,
    pub(crate) read_only: bool,
    /// The catalog has been changed, which ROLLBACK cannot undo.
    pub(crate) has_defined: bool,
    /// What ROLLBACK goes back to.
    pub(crate) settings_before: Option<Settings>,
    draft: Option<Draft>,
}

impl Transaction {
    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.read_only {
            Err(SqlState::ReadOnlySqlTransaction.error("the transaction is read-only"))
        } else {
            Ok(())
        }
    }

    pub(crate) fn has_written(&self) -> bool {
        self.draft.is_some()
    }

    /// The draft for writes to `table`.
    pub(crate) async fn draft(&mut self, table: &Arc<Table>) -> Result<&mut Draft> {
        self.check_writable()?;
        if self.draft.as_ref().is_some_and(|draft| !Arc::ptr_eq(draft.table(), table)) {
            if self.state != TransactionState::Implicit {
                return Err(SqlError::unsupported("writing to a second table in one transaction")
                    .with_hint("Commit the first write, then make the second."));
            }
            self.commit_writes().await?;
        }
        Ok(self.draft.get_or_insert_with(|| table.draft()))
    }

    /// The table as this transaction sees it.
    pub(crate) async fn view(&mut self, table: &Arc<Table>) -> Result<View> {
        match self.draft.as_mut().filter(|draft| Arc::ptr_eq(draft.table(), table)) {
            Some(draft) => draft.view().await,
            None => Ok(table.view()),
        }
    }

    pub(crate) async fn commit_writes(&mut self) -> Result<()> {
        match self.draft.take() {
            Some(draft) => draft.commit().await.map(drop),
            None => Ok(()),
        }
    }

    pub(crate) fn fail(&mut self) {
        self.draft = None;
        if self.state == TransactionState::Open {
            self.state = TransactionState::Failed;
        }
    }
}
