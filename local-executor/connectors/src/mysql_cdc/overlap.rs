//! The changes that were logged while a MySQL snapshot began, which the snapshot may or may not include.
//!
//!     the binlog    ────┬────────────┬────────────┬────
//!                     from       snapshot        to
//!
//! A key that no change between `from` and `to` touches has the same row at all three points. Any other key has, at
//! `to`, the row of its last change. Replacing the snapshot's rows for those keys gives the table as of `to`.

use std::collections::HashMap;

use futures::{FutureExt, StreamExt};
use hopgate_types::{Result, SqlState};
use mysql_async::Value;
use mysql_async::binlog::events::EventData;
use mysql_async::binlog::row::BinlogRow;

use super::binlog::{
    COMMIT, FORMAT, PARTIAL_UPDATE, PAYLOAD, ROTATE, ROWS, XA_PREPARE, logged_value, statement, unreadable,
};
use super::changes::ChangeBuffer;
use super::statements::{FollowedTable, StatementEffect, meaning};
use super::values::MysqlColumnBuilder;

const MOST_BYTES: usize = 64 << 20;

/// The values of a row that the job reads, each with its width in the binlog if it is an integer.
pub(super) type RowImage = Vec<(Value, Option<u32>)>;

#[derive(Default)]
pub(super) struct Overlap {
    /// The table's key columns, each with its index in the table.
    pub(super) key: Vec<(usize, MysqlColumnBuilder)>,
    /// For each key that has changed, its row at the end, or `None` if it was deleted.
    pub(super) rows: HashMap<Vec<Vec<u8>>, Option<RowImage>>,
    bytes: usize,
}

impl Overlap {
    pub(super) fn new(key: Vec<(usize, MysqlColumnBuilder)>) -> Self {
        Self { key, ..Self::default() }
    }

    /// A row's key as comparable bytes. `value` gets a key column's index in the key and its index in the table.
    pub(super) fn identity(
        &self,
        value: impl Fn(usize, usize) -> Result<(Value, Option<u32>)>,
    ) -> Result<Vec<Vec<u8>>> {
        let splits = self.key.iter().enumerate().map(|(number, (place, column))| {
            let (value, bits) = value(number, *place)?;
            column.identity(&value, bits).ok_or_else(|| unreadable("a row's key cannot be read"))
        });
        splits.collect()
    }

    fn note(&mut self, row: &BinlogRow, is_there: bool, bits: &[Option<u32>], out: &ChangeBuffer) -> Result<()> {
        let value = |place: usize| Ok((logged_value(row, place)?, bits[place]));
        let key = self.identity(|_, place| value(place))?;
        let image = is_there
            .then(|| out.builders.iter().map(|(place, _)| value(*place)).collect::<Result<RowImage>>())
            .transpose()?;
        let values = image.iter().flatten().map(|(value, _)| value.bin_len() as usize);
        self.bytes += key.iter().map(Vec::len).chain(values).map(|it| it + 48).sum::<usize>();
        self.rows.insert(key, image);
        Ok(())
    }
}

impl ChangeBuffer {
    /// Collects the changes from the current position to `to`. Returns `None` if the table changed and has no usable
    /// key.
    pub(super) async fn overlap(&self, mut overlap: Overlap, to: &(String, u64)) -> Result<Option<Overlap>> {
        let (server, mut at) = (&self.table.server, (self.position.file.clone(), self.position.offset));
        if at == *to {
            return Ok(Some(overlap));
        }
        let again = |why: &str| {
            SqlState::SerializationFailure.error(format!("{} {why} as its snapshot began", server.quoted()))
        };
        let mut connection = server.connect().await?;
        let ours = FollowedTable::at(server, &mut connection).await?;
        let (mut events, mut has_format, mut is_packed, mut is_xa) =
            (self.events(connection, true).await?, false, false, false);
        while is_packed || at.0 != to.0 || at.1 < to.1 {
            let event = server.within(30, events.next().map(Option::transpose)).await?;
            let event = event.ok_or_else(|| SqlState::IoError.error("the source server has closed the connection"))?;
            let kind = event.header().event_type_raw();
            at.1 = if is_packed { at.1 } else { at.1.max(event.header().log_pos().into()) };
            match (kind, statement(&event)?) {
                (FORMAT, _) => has_format = true,
                (ROTATE, _)
                    if has_format
                        && let Some(EventData::RotateEvent(next)) = event.read_data().map_err(unreadable)? =>
                {
                    at = if at.0 == next.name() { at } else { (next.name().into(), 4) }
                }
                (PAYLOAD, _) => is_packed = true,
                (COMMIT | XA_PREPARE, _) => is_packed = false,
                (_, Some((sql, schema))) => match meaning(&sql, &schema, &ours, &self.position.columns, &[]) {
                    StatementEffect::Begin { is_xa: is } => is_xa = is,
                    StatementEffect::Commit | StatementEffect::Rollback { is_whole: true } => is_packed = false,
                    StatementEffect::Nothing | StatementEffect::Indexes | StatementEffect::Rollback { .. } => {}
                    StatementEffect::Unlogged | StatementEffect::Breaks(_) | StatementEffect::Alters { .. } => {
                        return Err(again("was altered"));
                    }
                },
                _ if (ROWS.contains(&kind) || kind == PARTIAL_UPDATE)
                    && let Some(EventData::RowsEvent(rows)) = event.read_data().map_err(unreadable)?
                    && let Some(map) = events.get_tme(rows.table_id()).filter(|map| server.is_mapped(map)) =>
                {
                    if overlap.key.is_empty() {
                        return Ok(None);
                    } else if is_xa || kind == PARTIAL_UPDATE {
                        return Err(again("had an XA transaction or a partial update"));
                    } else if overlap.bytes > MOST_BYTES {
                        return Err(again("had a large change"));
                    }
                    let bits = self.widths(&rows, map, 0)?;
                    for images in rows.rows(map) {
                        let (before, after) = images.map_err(unreadable)?;
                        before.iter().try_for_each(|row| overlap.note(row, false, &bits, self))?;
                        after.iter().try_for_each(|row| overlap.note(row, true, &bits, self))?;
                    }
                }
                _ => {}
            }
        }
        Ok(Some(overlap))
    }
}
