//! Follows the binlog as a replica does. An event that is not known to be harmless stops the job.

use std::io::Read;
use std::time::{Duration, Instant};

use futures::{FutureExt, StreamExt};
use hopgate_formats::RowKind;
use hopgate_types::{Result, SqlError, SqlState};
use mysql_async::binlog::events::{Event, EventData, QueryEvent, RowsEventData, TableMapEvent};
use mysql_async::binlog::row::BinlogRow;
use mysql_async::binlog::value::BinlogValue;
use mysql_async::consts::ColumnType;
use mysql_async::{BinlogStream, BinlogStreamRequest, Conn, Row, Value};

use super::changes::ChangeBuffer;
use super::statements::{FollowedTable, StatementEffect, meaning};
use crate::change_stream::{ANEW, stop};

/// Event type codes. Those from 160 on are MariaDB's, which the client library does not know.
pub(super) const QUERY: u8 = 2;
pub(super) const ROTATE: u8 = 4;
pub(super) const FORMAT: u8 = 15;
pub(super) const COMMIT: u8 = 16;
const TABLE_MAP: u8 = 19;
pub(super) const XA_PREPARE: u8 = 38;
pub(super) const PARTIAL_UPDATE: u8 = 39;
const MARIADB_BEGIN: u8 = 162;
pub(super) const ROWS: [u8; 6] = [23, 24, 25, 30, 31, 32];
const HEARTBEATS: [u8; 2] = [27, 41];
const MYSQL_BEGINS: [u8; 3] = [33, 34, 42];
/// A compressed transaction. The library yields the events inside it next, and they have no positions.
pub(super) const PAYLOAD: u8 = 40;
const COMPRESSED_QUERY: u8 = 165;
const COMPRESSED_ROWS: [u8; 6] = [166, 167, 168, 169, 170, 171];
/// Harmless events between transactions: stop, previous GTIDs, checkpoint, GTID list and start of encryption.
const BETWEEN: [u8; 5] = [3, 35, 161, 163, 164];
/// Harmless events that may lie within a transaction: a logged statement's context, comments, and Group Replication's.
const WITHIN: [u8; 8] = [5, 13, 14, 28, 29, 36, 37, 160];
/// How often the server is asked whether it has become a replica.
const RECHECK: Duration = Duration::from_secs(5);

struct BinlogReader<'a> {
    out: &'a mut ChangeBuffer,
    /// The source's time in seconds, and the local instant at which it was read.
    clock: (i64, Instant),
    ours: FollowedTable<'a>,
    hidden_columns: u64,
    has_format: bool,
    is_open: bool,
    is_xa: bool,
    /// Where the compressed transaction that is being read ends.
    payload_end: Option<u32>,
    /// The table's rows in this transaction so far, including those that an earlier run delivered.
    rows: u64,
    /// Whether the last batch ended inside a transaction, so that another must be sent at its end.
    is_torn: bool,
    is_unsent: bool,
}

pub(super) fn unreadable(error: impl std::fmt::Display) -> SqlError {
    SqlState::DataException.error(format!("an event of the binlog cannot be read: {error}"))
}

fn too_late(name: &str, was: &str, needed: &str) -> SqlError {
    stop(
        format!("the table was changed with {name} = {was}"),
        format!("Set {name} = {needed} for all sessions. {ANEW}"),
    )
}

/// The text of a statement's event, and its default database.
pub(super) fn statement(event: &Event) -> Result<Option<(String, String)>> {
    let kind = event.header().event_type_raw();
    if kind != QUERY && kind != COMPRESSED_QUERY {
        return Ok(None);
    }
    let (query, mut text) = (event.read_event::<QueryEvent<'_>>().map_err(unreadable)?, Vec::new());
    match query.query_raw() {
        // The first byte says how many of the following bytes hold the length.
        [first, rest @ ..] if kind == COMPRESSED_QUERY => {
            let packed = rest.get(usize::from(first & 7)..).unwrap_or_default();
            flate2::read::ZlibDecoder::new(packed).take(1 << 30).read_to_end(&mut text).map_err(unreadable)?;
        }
        plain => text.extend(plain),
    }
    Ok(Some((String::from_utf8_lossy(&text).into(), query.schema().into())))
}

/// The value of a row image's column, by its index.
pub(super) fn logged_value(row: &BinlogRow, place: usize) -> Result<Value> {
    match row.as_ref(place).cloned() {
        Some(BinlogValue::Value(value)) => Ok(value),
        Some(BinlogValue::Jsonb(json)) => super::json::as_text(json.parse().map_err(unreadable)?)
            .map(Value::from)
            .ok_or_else(|| unreadable("its JSON is strange")),
        _ => Err(unreadable("a row lacks a value")),
    }
}

impl ChangeBuffer {
    /// For each column, its width in bits in this event if it is an integer. Fails unless the event has all columns.
    pub(super) fn widths(
        &self,
        event: &RowsEventData<'_>,
        map: &TableMapEvent<'_>,
        hidden_columns: u64,
    ) -> Result<Vec<Option<u32>>> {
        let (name, width) = (self.table.server.quoted(), self.position.columns.len());
        let mut images = [event.columns_before_image(), event.columns_after_image()].into_iter().flatten();
        if !(width as u64..=width as u64 + hidden_columns).contains(&map.columns_count()) {
            return Err(stop(
                format!("{name} has {} columns here, and {width} were expected", map.columns_count()),
                ANEW,
            ));
        } else if images.any(|it| it.count_ones() < width) {
            return Err(too_late("binlog_row_image", "MINIMAL or NOBLOB", "'FULL'"));
        }
        let bits = (0..width).map(|place| match map.get_column_type(place).ok()?? {
            ColumnType::MYSQL_TYPE_TINY => Some(8),
            ColumnType::MYSQL_TYPE_SHORT => Some(16),
            ColumnType::MYSQL_TYPE_INT24 => Some(24),
            ColumnType::MYSQL_TYPE_LONG => Some(32),
            ColumnType::MYSQL_TYPE_LONGLONG => Some(64),
            _ => None,
        });
        Ok(bits.collect())
    }

    /// The binlog events from the current position on. Unless `waits` is set, the stream ends at the end of the log.
    pub(super) async fn events(&self, mut connection: Conn, waits: bool) -> Result<BinlogStream> {
        let (server, position) = (&self.table.server, &self.position);
        server
            .ask::<Row>(&mut connection, "SET @mariadb_slave_capability = 4, @master_heartbeat_period = 1000000000")
            .await?;
        let replica = self.table.replica.unwrap_or_else(|| uuid::Uuid::new_v4().as_fields().0 | 1 << 30);
        let request =
            BinlogStreamRequest::new(replica).with_filename(position.file.as_bytes()).with_pos(position.offset);
        server.within(30, connection.get_binlog_stream(if waits { request } else { request.with_non_blocking() })).await
    }

    /// For a start in the past: fails if the columns were altered since. The log identifies values by position, and
    /// only the current columns are known.
    pub(super) async fn check_unaltered(&self) -> Result<()> {
        let (server, mut connection) = (&self.table.server, self.table.server.connect().await?);
        let ours = FollowedTable::at(server, &mut connection).await?;
        let mut events = self.events(connection, false).await?;
        while let Some(event) = server.within(30, events.next().map(Option::transpose)).await? {
            if let Some((sql, schema)) = statement(&event)?
                && let StatementEffect::Alters { .. } = meaning(&sql, &schema, &ours, &self.position.columns, &[])
            {
                return Err(stop(
                    format!("the columns of {} have been altered since the position to start from", server.quoted()),
                    "Load it again and start from a later position, or start with a snapshot.",
                ));
            }
        }
        Ok(())
    }

    pub(super) async fn follow(&mut self) -> Result<()> {
        let table = self.table.clone();
        let (server, mut connection) = (&table.server, table.server.connect().await?);
        let clock = (server.time(&mut connection).await?, Instant::now());
        let (ours, hidden_columns) =
            (FollowedTable::at(server, &mut connection).await?, server.hidden_columns(&mut connection).await?);
        let mut events = self.events(connection, true).await?;
        let mut follower = BinlogReader {
            out: self,
            clock,
            ours,
            payload_end: None,
            hidden_columns,
            has_format: false,
            is_open: false,
            is_xa: false,
            rows: 0,
            is_torn: false,
            is_unsent: false,
        };
        let mut checked = Instant::now();
        loop {
            if checked.elapsed() > RECHECK {
                let mut connection = server.connect().await?;
                server.check_replica(&mut connection).await?;
                checked = server.within(5, connection.disconnect()).await.map(|()| Instant::now())?;
            }
            let next = match events.next().now_or_never() {
                Some(next) => next.transpose().map_err(|error| server.failure(&error))?,
                None => {
                    if follower.is_unsent && follower.rows == 0 {
                        follower.send().await?;
                    }
                    server.within(30, events.next().map(Option::transpose)).await?
                }
            };
            let event = next.ok_or_else(|| SqlState::IoError.error("the source server has closed the connection"))?;
            let taken = follower.take(&event, &events).await;
            let position = &follower.out.position;
            taken.map_err(|error| error.within(format_args!("{} at {}", position.file, position.offset)))?;
        }
    }
}

impl BinlogReader<'_> {
    async fn send(&mut self) -> Result<()> {
        (self.is_unsent, self.is_torn) = (false, self.rows > 0);
        self.out.send().await
    }

    fn now(&self) -> i64 {
        self.clock.0 + self.clock.1.elapsed().as_secs() as i64
    }

    async fn take(&mut self, event: &Event, events: &BinlogStream) -> Result<()> {
        let (header, table) = (event.header(), self.out.table.clone());
        let data = || event.read_data().map_err(unreadable);
        let is_ours = |map: &&TableMapEvent<'_>| table.server.is_mapped(map);
        match header.event_type_raw() {
            // The first ROTATE only repeats the requested position, and its checksum cannot be told from the file name.
            ROTATE if !self.has_format => return Ok(()),
            ROTATE if let Some(EventData::RotateEvent(next)) = data()? => {
                let position = &mut self.out.position;
                if position.file != next.name() {
                    (position.file, position.offset, position.created) = (next.name().into(), 4, None);
                }
                return Ok(());
            }
            FORMAT if *self.out.position.created.get_or_insert(header.timestamp()) != header.timestamp() => {
                return Err(stop(
                    "position_lost: the binlog has been reset, and this is another file of that name",
                    ANEW,
                ));
            }
            FORMAT => self.has_format = true,
            kind if HEARTBEATS.contains(&kind) => return self.catch_up().await,
            kind if (kind == PAYLOAD || MYSQL_BEGINS.contains(&kind)) && self.payload_end.is_some() => {
                return Err(unreadable("a compressed transaction is cut short"));
            }
            PAYLOAD => {
                self.payload_end = Some(header.log_pos());
                return Ok(());
            }
            kind if kind == MARIADB_BEGIN || MYSQL_BEGINS.contains(&kind) => {
                let flags = event.data().get(12).filter(|_| kind == MARIADB_BEGIN);
                (self.is_open, self.is_xa) =
                    (flags.is_some_and(|it| it & 1 == 0), flags.is_some_and(|it| it & 64 != 0));
                // A session can set any timestamp, so cap it by the source's clock.
                return self.reach(i64::from(header.timestamp()).min(self.now() + 2)).await;
            }
            _ if let Some((sql, schema)) = statement(event)? => self.statement(&sql, &schema).await?,
            COMMIT | XA_PREPARE => self.is_open = false,
            TABLE_MAP if self.is_open => {}
            kind if ROWS.contains(&kind) || kind == PARTIAL_UPDATE || kind == TABLE_MAP => {
                let found = if let Some(EventData::RowsEvent(rows)) = data()? {
                    events.get_tme(rows.table_id()).zip(Some(rows))
                } else {
                    None
                };
                let Some((map, rows)) = found.filter(|_| self.is_open) else {
                    return Err(stop(
                        "no transaction begins here",
                        "Start at a position that SHOW MASTER STATUS has given.",
                    ));
                };
                if is_ours(&map) && kind == PARTIAL_UPDATE {
                    return Err(too_late("binlog_row_value_options", "PARTIAL_JSON", "''"));
                } else if is_ours(&map) {
                    self.rows(&rows, map).await?;
                }
            }
            kind if COMPRESSED_ROWS.contains(&kind) => {
                let id = event.data().iter().take(6).rfold(0, |id, byte| id << 8 | u64::from(*byte));
                if events.get_tme(id).is_none_or(|map| is_ours(&map)) {
                    return Err(too_late("log_bin_compress", "ON", "OFF"));
                }
            }
            kind if WITHIN.contains(&kind) => return Ok(()),
            kind if BETWEEN.contains(&kind) => {}
            kind => {
                let cure =
                    format!("It may tell of lost changes, or of LOAD DATA with another binlog_format than ROW. {ANEW}");
                return Err(stop(format!("the binlog has an event of the unknown kind {kind}"), cure));
            }
        }
        if !self.is_open {
            self.is_unsent = true;
            let end = self.payload_end.take().unwrap_or(header.log_pos()).into();
            if end > self.out.position.offset {
                (self.out.position.offset, self.out.position.given, self.rows) = (end, 0, 0);
            }
            if self.is_torn || self.out.is_full() {
                self.send().await?;
            }
        }
        Ok(())
    }

    async fn reach(&mut self, seconds: i64) -> Result<()> {
        if self.out.is_before(seconds) {
            self.send().await?;
            self.out.reach(seconds);
            self.is_unsent = true;
        }
        Ok(())
    }

    /// On a heartbeat at the end of the log, advances the time, so that a day closes even if nothing has changed.
    async fn catch_up(&mut self) -> Result<()> {
        let table = self.out.table.clone();
        if self.is_open || !self.out.is_before(self.now()) {
            return Ok(());
        }
        let mut connection = table.server.connect().await?;
        self.clock = (table.server.time(&mut connection).await?, Instant::now());
        let (file, offset) = table.server.end_of_log(&mut connection).await?;
        let is_at_end = self.out.position.file == file && self.out.position.offset >= offset;
        if is_at_end { self.reach(self.clock.0).await } else { Ok(()) }
    }

    async fn statement(&mut self, sql: &str, schema: &str) -> Result<()> {
        let (table, old) = (self.out.table.clone(), self.out.position.columns.clone());
        let read: Vec<_> = self.out.builders.iter().map(|(place, _)| &old[*place]).collect();
        let breaks = |what: &str| {
            stop(format!("{} {what}", table.server.quoted()), ANEW).with_detail(&sql[..sql.floor_char_boundary(300)])
        };
        match meaning(sql, schema, &self.ours, &old, &read) {
            StatementEffect::Begin { is_xa } => (self.is_open, self.is_xa) = (true, is_xa),
            StatementEffect::Rollback { .. } if self.rows > 0 => {
                return Err(breaks("has logged changes that were then rolled back"));
            }
            StatementEffect::Commit | StatementEffect::Rollback { is_whole: true } => self.is_open = false,
            StatementEffect::Rollback { .. } | StatementEffect::Nothing => {}
            StatementEffect::Indexes => self.count_hidden_columns().await?,
            StatementEffect::Unlogged => {
                return Err(too_late("binlog_format", "STATEMENT or MIXED", "'ROW'"));
            }
            StatementEffect::Breaks(what) => return Err(breaks(&what)),
            StatementEffect::Alters { mut columns, retyped } => {
                let now = table.server.columns(&mut table.server.connect().await?).await?;
                for column in columns.iter_mut().filter(|column| retyped.contains(&column.name)) {
                    let new = now.iter().find(|it| it.name == column.name);
                    if read.iter().any(|it| it.name == column.name) && !new.is_some_and(|new| column.survives_as(new)) {
                        return Err(breaks(&format!("has changed the type of its column \"{}\"", column.name)));
                    }
                    new.into_iter().for_each(|new| column.clone_from(new));
                }
                self.send().await?;
                self.out.set_columns(columns.into())?;
                // The new columns must be sent with the position after this statement, and no other.
                self.is_torn = true;
                self.count_hidden_columns().await?;
            }
        }
        Ok(())
    }

    async fn count_hidden_columns(&mut self) -> Result<()> {
        let server = &self.out.table.server;
        self.hidden_columns = server.hidden_columns(&mut server.connect().await?).await?.max(self.hidden_columns);
        Ok(())
    }

    async fn rows(&mut self, event: &RowsEventData<'_>, map: &TableMapEvent<'_>) -> Result<()> {
        if self.is_xa {
            return Err(stop(
                format!("an XA transaction has changed {}, and is not supported", self.out.table.server.quoted()),
                ANEW,
            ));
        }
        let bits = self.out.widths(event, map, self.hidden_columns)?;
        for images in event.rows(map) {
            match images.map_err(unreadable)? {
                (Some(before), Some(after)) => {
                    self.row(before, RowKind::Before, &bits).and_then(|()| self.row(after, RowKind::After, &bits))
                }
                (Some(before), None) => self.row(before, RowKind::Delete, &bits),
                (None, after) => after.map_or(Ok(()), |after| self.row(after, RowKind::Insert, &bits)),
            }?;
        }
        if self.out.is_full() { self.send().await } else { Ok(()) }
    }

    fn row(&mut self, row: BinlogRow, change: RowKind, bits: &[Option<u32>]) -> Result<()> {
        self.rows += 1;
        if self.rows > self.out.position.given {
            for (place, builder) in &mut self.out.builders {
                self.out.bytes += builder.push(&logged_value(&row, *place)?, bits[*place])?;
            }
            self.out.changes.push(change);
            self.out.position.given = self.rows;
        }
        Ok(())
    }
}
