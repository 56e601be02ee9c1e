//! Reads a database's change stream. A step has the commits of at most one day, and ends between two transactions
//! whenever it can.

use std::sync::Arc;

use hopgate_connectors::{ChangeBatch, ChangeStream};
use hopgate_formats::RowKind;
use hopgate_types::Result;

use super::{SourcePosition, SourceReader, StreamSource};
use crate::changes::Changes;
use crate::{END, START};

pub(super) struct ChangeStreamReader {
    source: Arc<StreamSource>,
    reader: ChangeStream,
    /// A batch that is held for the next step, because its commit time differs from the last step's.
    next: Option<ChangeBatch>,
    has_begun: bool,
    newest: i64,
}

impl ChangeStreamReader {
    pub(super) fn new(source: Arc<StreamSource>, reader: ChangeStream) -> Self {
        Self { source, reader, next: None, has_begun: false, newest: START }
    }
}

impl SourceReader for ChangeStreamReader {
    fn is_busy(&self) -> bool {
        self.next.is_some()
    }

    fn pull(&mut self, SourcePosition { change_position, watermark, .. }: &mut SourcePosition) -> Result<Vec<Changes>> {
        let (is_torn, mut given, mut rows) =
            (change_position.as_ref().is_none_or(|it| !it.is_between_transactions()), Vec::new(), 0);
        // The first read waits, so that the job counts as running only once the server has answered.
        while let Some(morsel) =
            self.next.take().map_or_else(|| self.reader.next(!self.has_begun), |it| Ok(Some(it)))?
        {
            self.has_begun = true;
            if rows > 0 && change_position.as_ref().is_some_and(|it| it.time() != morsel.position.time()) {
                self.next = Some(morsel);
                break;
            }
            let ChangeBatch { batch, changes, position } = morsel;
            let (is_whole, was_in_snapshot) =
                (position.is_between_transactions(), change_position.as_ref().is_none_or(|it| it.is_in_snapshot()));
            (rows, *change_position) = (rows + changes.len(), Some(position));
            if !changes.is_empty() {
                let kinds = changes.iter().any(|it| *it != RowKind::Insert).then(|| changes.into());
                // A snapshot's rows are not in time order, so they do not advance the watermark.
                let others = if was_in_snapshot { START } else { END };
                given.push(self.source.marked(
                    self.source.timed(batch)?,
                    kinds,
                    &mut self.newest,
                    others,
                    watermark,
                )?);
            }
            if rows >= self.source.step_rows || is_torn && is_whole {
                break;
            }
        }
        if self.reader.has_ended() {
            *watermark = END;
        }
        Ok(given)
    }
}
