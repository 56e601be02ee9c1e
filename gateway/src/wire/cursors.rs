//! The cursors of DECLARE, which psql's FETCH_COUNT and psycopg's named cursors use.

use std::collections::HashMap;

use hopgate_executor::{ResultStream, StatementWatch};
use hopgate_types::{Result, SqlError, SqlState};

use super::channel::Failure;
use super::connection::Connection;
use super::results::{Cursor, FormatCodes, PortalProgress};

const MOST_CURSORS: usize = 100;

struct DeclaredCursor {
    cursor: Cursor,
    is_binary: bool,
    is_held: bool,
    /// True until the transaction that declared the cursor has ended.
    is_pending: bool,
}

#[derive(Default)]
pub(super) struct Cursors(HashMap<String, DeclaredCursor>);

fn missing(name: &str) -> SqlError {
    SqlState::InvalidCursorName.error(format!("cursor \"{name}\" does not exist"))
}

impl Cursors {
    pub(super) fn declare(
        &mut self,
        name: &str,
        mut rows: ResultStream,
        is_binary: bool,
        is_held: bool,
        is_pending: bool,
    ) -> Result<()> {
        if self.0.contains_key(name) {
            return Err(SqlState::DuplicateCursor.error(format!("cursor \"{name}\" already exists")));
        }
        if self.0.len() >= MOST_CURSORS {
            return Err(super::extended::too_many(MOST_CURSORS, "cursors"));
        }
        rows.pause();
        self.0.insert(name.into(), DeclaredCursor { cursor: Cursor::new(rows), is_binary, is_held, is_pending });
        Ok(())
    }

    pub(super) fn get(&self, name: &str) -> Result<&Cursor> {
        self.0.get(name).map(|declared| &declared.cursor).ok_or_else(|| missing(name))
    }

    /// The format codes of a result in the simple protocol: text, except for FETCH from a BINARY cursor.
    pub(super) fn formats(&self, progress: &PortalProgress) -> FormatCodes {
        match progress {
            PortalProgress::Fetching { name, .. } if self.0.get(name).is_some_and(|it| it.is_binary) => {
                FormatCodes::binary()
            }
            _ => FormatCodes::default(),
        }
    }

    /// Closes the named cursor, or all cursors if `name` is `None`.
    pub(super) fn close(&mut self, name: Option<&str>) -> Result<()> {
        match name {
            Some(name) => self.0.remove(name).map(drop).ok_or_else(|| missing(name)),
            None => {
                self.0.clear();
                Ok(())
            }
        }
    }

    pub(super) fn end_transaction(&mut self, has_committed: bool) {
        self.0.retain(|_, it| !std::mem::take(&mut it.is_pending) || it.is_held && has_committed);
    }
}

impl Connection<'_> {
    /// Runs MOVE on a cursor, or on a portal, which asyncpg does too.
    pub(super) async fn pass_over(
        &mut self,
        name: &str,
        count: Option<u64>,
        watch: &StatementWatch,
    ) -> Result<u64, Failure> {
        let Some(mut declared) = self.cursors.0.remove(name) else {
            return Box::pin(self.pass_over_in_portal(name, count, watch)).await;
        };
        let passed = self.skip_rows(&mut declared.cursor, count, watch).await?;
        self.cursors.0.insert(name.into(), declared);
        Ok(passed)
    }

    /// Sends the next rows of a cursor. A cursor that fails is closed.
    pub(super) async fn fetch(
        &mut self,
        name: &str,
        formats: &FormatCodes,
        count: Option<u64>,
        watch: &StatementWatch,
    ) -> Result<u64, Failure> {
        let mut declared = self.cursors.0.remove(name).ok_or_else(|| missing(name))?;
        let sent = self.send_rows(&mut declared.cursor, formats, count, watch).await?;
        self.cursors.0.insert(name.into(), declared);
        Ok(sent)
    }
}
