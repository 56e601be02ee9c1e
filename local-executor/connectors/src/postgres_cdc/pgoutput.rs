//! Reads the messages of logical replication, in version 1 of the protocol of Postgres's plugin `pgoutput`.

use bytes::Buf;
use hopgate_types::{Result, SqlState};

/// The seconds from 1970 to 2000, from which Postgres counts.
const EPOCH: i64 = 946_684_800;

#[derive(Clone, Copy)]
pub(super) enum TupleValue<'a> {
    Null,
    /// A TOAST value that the change has left as it was.
    Unchanged,
    Text(&'a [u8]),
}

pub(super) type Tuple<'a> = Vec<TupleValue<'a>>;

pub(super) enum ReplicationMessage<'a> {
    /// Every transaction that commits before this position has been sent.
    Keepalive(u64),
    /// A transaction begins, which was committed at these seconds since 1970.
    Begin(i64),
    /// The transaction ends at this position.
    Commit(u64),
    /// The columns of a table's next changes: each one's name, type and type modifier.
    Relation {
        table: u32,
        columns: Vec<(String, u32, i32)>,
    },
    /// `old` is there only if the server has sent the whole row.
    Change {
        table: u32,
        removes: bool,
        old: Option<Tuple<'a>>,
        new: Option<Tuple<'a>>,
    },
    Truncate(Vec<u32>),
    Other,
}

pub(super) fn parse(mut bytes: &[u8]) -> Result<ReplicationMessage<'_>> {
    message(&mut bytes)
        .ok_or_else(|| SqlState::ProtocolViolation.error("Postgres has sent a malformed message of replication"))
}

fn message<'a>(rest: &mut &'a [u8]) -> Option<ReplicationMessage<'a>> {
    if rest.try_get_u8().ok()? == b'k' {
        return rest.try_get_u64().ok().map(ReplicationMessage::Keepalive);
    }
    // Two positions and a time precede the plugin's own message.
    rest.split_off(..24)?;
    Some(match rest.try_get_u8().ok()? {
        b'B' => ReplicationMessage::Begin(rest.get(8..)?.try_get_i64().ok()?.div_euclid(1_000_000) + EPOCH),
        b'C' => ReplicationMessage::Commit(rest.get(9..)?.try_get_u64().ok()?),
        b'R' => {
            let (table, _schema, _name, _identity) =
                (rest.try_get_u32().ok()?, text(rest)?, text(rest)?, rest.try_get_u8().ok()?);
            let columns = (0..rest.try_get_u16().ok()?).map(|_| {
                rest.try_get_u8().ok()?;
                Some((text(rest)?, rest.try_get_u32().ok()?, rest.try_get_i32().ok()?))
            });
            ReplicationMessage::Relation { table, columns: columns.collect::<Option<_>>()? }
        }
        kind @ (b'I' | b'U' | b'D') => {
            let (table, mut old, mut new) = (rest.try_get_u32().ok()?, None, None);
            while let Ok(part) = rest.try_get_u8() {
                let tuple = Some(tuple(rest)?);
                match part {
                    b'O' => old = tuple,
                    b'N' => new = tuple,
                    _ => {}
                }
            }
            ReplicationMessage::Change { table, removes: kind != b'I', old, new }
        }
        b'T' => ReplicationMessage::Truncate(
            rest.get(5..)?.as_chunks().0.iter().map(|it| u32::from_be_bytes(*it)).collect(),
        ),
        _ => ReplicationMessage::Other,
    })
}

fn text(rest: &mut &[u8]) -> Option<String> {
    let bytes = rest.split_off(..=memchr::memchr(0, rest)?)?;
    Some(String::from_utf8_lossy(&bytes[..bytes.len() - 1]).into())
}

fn tuple<'a>(rest: &mut &'a [u8]) -> Option<Tuple<'a>> {
    let values = (0..rest.try_get_u16().ok()?).map(|_| match rest.try_get_u8().ok()? {
        b'n' => Some(TupleValue::Null),
        b'u' => Some(TupleValue::Unchanged),
        b't' => {
            let length = rest.try_get_u32().ok()? as usize;
            rest.split_off(..length).map(TupleValue::Text)
        }
        _ => None,
    });
    values.collect()
}

/// Reads a position in the log, such as `16/B374D848`.
pub(super) fn parse_position(text: &str) -> Result<u64> {
    let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
    let position = text.split_once('/').and_then(|(high, low)| Some(half(high)? << 32 | half(low)?));
    position.ok_or_else(|| {
        SqlState::ProtocolViolation.error(format!("Postgres has given \"{text}\" as a position in its log"))
    })
}

pub(super) fn position_text(position: u64) -> String {
    format!("{:X}/{:X}", position >> 32, position as u32)
}
