//! `debezium-json` and `canal-json`: a record that tells of changes to rows, each of which is then read as JSON.

use std::borrow::Cow;
use std::collections::BTreeMap;

use datafusion::arrow::array::RecordBatch;
use hopgate_types::{Result, SqlError, SqlState};
use regex::Regex;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Decoder;
use super::debezium::Encodings;
use crate::Change;
use crate::options::{Given, invalid};

#[derive(Debug, Clone)]
pub(crate) enum Envelope {
    Debezium,
    /// Only of the databases and the tables that match.
    Canal([Option<Regex>; 2]),
}

type Rows<'a> = Vec<(Change, Cow<'a, str>)>;

#[derive(Deserialize)]
struct Debezium<'a> {
    op: Option<String>,
    #[serde(borrow)]
    before: Option<&'a RawValue>,
    after: Option<&'a RawValue>,
    /// All of the above, in a record that has its schema with it.
    payload: Option<Box<Debezium<'a>>>,
    schema: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Canal<'a> {
    r#type: String,
    is_ddl: Option<bool>,
    sql: Option<String>,
    database: Option<String>,
    table: Option<String>,
    #[serde(borrow)]
    data: Option<Vec<&'a RawValue>>,
    /// Of each row, the columns that have changed.
    old: Option<Vec<BTreeMap<String, &'a RawValue>>>,
}

fn malformed(what: impl std::fmt::Display) -> SqlError {
    SqlState::InvalidTextRepresentation.error(format!("malformed change: {what}"))
}

/// It is well formed, so it is never skipped.
fn unfollowable(what: &str, cure: &str) -> SqlError {
    SqlState::ObjectNotInPrerequisiteState.error(what).with_hint(cure)
}

fn emptied() -> SqlError {
    unfollowable(
        "the source table was truncated, dropped or renamed",
        "Empty the copy, and start a job after this record.",
    )
}

impl Envelope {
    /// None if `name` is another format. `prefix` is that of its options.
    pub(super) fn new(name: &str, prefix: &str, given: &Given<'_>) -> Result<Option<Self>> {
        let pattern = |what: &str| {
            let key = format!("{prefix}{what}.include");
            let regex = given.get(&key).map(|it| Regex::new(&format!("^(?:{it})$")));
            regex.transpose().map_err(|error| invalid(format!("invalid \"{key}\": {error}")))
        };
        Ok(match name {
            // Each record shows whether it has a schema.
            "debezium-json" => Some(given.flag(&format!("{prefix}schema-include")).map(|_| Self::Debezium)?),
            "canal-json" => Some(Self::Canal([pattern("database")?, pattern("table")?])),
            _ => None,
        })
    }

    /// Gives the record's `schema` too, if it has one.
    fn open<'a>(&self, record: &'a [u8], schema: &mut &'a str) -> Result<Rows<'a>> {
        let row = |change, raw: &'a RawValue| (change, Cow::from(raw.get()));
        let Self::Canal(patterns) = self else {
            let mut event: Debezium<'a> = serde_json::from_slice(record).map_err(malformed)?;
            *schema = event.schema.map_or("", RawValue::get);
            let Debezium { op, before, after, .. } = event.payload.take().map_or(event, |inner| *inner);
            return match (op.as_deref(), before, after) {
                (Some("c" | "r"), _, Some(after)) => Ok(vec![row(Change::Insert, after)]),
                (Some("u"), Some(before), Some(after)) => {
                    Ok(vec![row(Change::Before, before), row(Change::After, after)])
                }
                (Some("d"), Some(before), _) => Ok(vec![row(Change::Delete, before)]),
                (Some("u" | "d"), None, _) => Err(unfollowable(
                    "a change lacks the row as it was",
                    "In Postgres, give the table REPLICA IDENTITY FULL.",
                )),
                (Some("t"), ..) => Err(emptied()),
                (None, None, None) if is_tombstone(record) => Ok(Vec::new()),
                _ => Err(malformed("it needs an \"op\" of c, r, u or d, and the rows of that")),
            };
        };
        let event: Canal<'a> = serde_json::from_slice(record).map_err(malformed)?;
        let mut names = patterns.iter().zip([&event.database, &event.table]);
        if names
            .any(|(pattern, name)| pattern.as_ref().is_some_and(|it| !it.is_match(name.as_deref().unwrap_or_default())))
        {
            return Ok(Vec::new());
        }
        match (event.r#type.as_str(), event.data, event.old) {
            ("TRUNCATE" | "ERASE" | "RENAME", ..) => Err(emptied()),
            ("ALTER", ..) if event.sql.as_deref().is_some_and(replaces_partition) => Err(emptied()),
            (kind, ..) if event.is_ddl == Some(true) || kind == "CREATE" => Ok(Vec::new()),
            ("INSERT" | "INIT", Some(rows), _) => Ok(rows.into_iter().map(|it| row(Change::Insert, it)).collect()),
            ("DELETE", Some(rows), _) => Ok(rows.into_iter().map(|it| row(Change::Delete, it)).collect()),
            ("UPDATE", Some(rows), Some(olds)) if rows.len() == olds.len() => {
                let pairs = rows.into_iter().zip(olds).map(|(after, old)| {
                    let mut before: BTreeMap<String, &RawValue> = serde_json::from_str(after.get())?;
                    before.extend(old);
                    Ok([(Change::Before, serde_json::to_string(&before)?.into()), row(Change::After, after)])
                });
                Ok(pairs.collect::<serde_json::Result<Vec<_>>>().map_err(malformed)?.concat())
            }
            _ => Err(malformed("it needs a \"type\" of INSERT, UPDATE or DELETE, and the rows of that")),
        }
    }
}

/// The rows of some records.
pub(crate) struct Opened {
    pub(crate) batch: RecordBatch,
    /// For each row, its meaning and the index of its record.
    pub(crate) changes: Vec<(Change, usize)>,
    pub(crate) skipped: usize,
}

impl Decoder {
    /// A record is skipped whole, or not at all. `place` says where one is.
    pub(crate) fn open(
        &self,
        envelope: &Envelope,
        records: &[&[u8]],
        place: &dyn Fn(usize) -> String,
    ) -> Result<Opened> {
        let (mut rows, mut skipped) = (Vec::new(), 0);
        let (mut schema, mut known) = ("", ("", Encodings::default()));
        for (index, record) in records.iter().enumerate() {
            match envelope.open(record, &mut schema) {
                Ok(own) => {
                    if schema != known.0 {
                        known = (schema, Encodings::new(schema, &self.format.declared));
                    }
                    rows.extend(own.into_iter().map(|(change, text)| (change, index, known.1.spelt(text))))
                }
                Err(error) if self.format.ignores_errors && error.state == SqlState::InvalidTextRepresentation => {
                    skipped += 1
                }
                Err(error) => return Err(error.within(place(index))),
            }
        }
        loop {
            let texts: Vec<_> = rows.iter().map(|(.., text)| text.as_bytes()).collect();
            let (batch, bad) = self.decode(&texts, &|row| place(rows[row].1))?;
            if bad.is_empty() {
                return Ok(Opened {
                    batch,
                    changes: rows.into_iter().map(|(change, index, _)| (change, index)).collect(),
                    skipped,
                });
            }
            let bad: std::collections::BTreeSet<_> = bad.into_iter().map(|row| rows[row].1).collect();
            rows.retain(|(_, index, _)| !bad.contains(index));
            skipped += bad.len();
        }
    }
}

/// As it is with a schema.
fn is_tombstone(record: &[u8]) -> bool {
    serde_json::from_slice::<serde_json::Value>(record).is_ok_and(|it| it.get("payload").is_some_and(|it| it.is_null()))
}

fn replaces_partition(sql: &str) -> bool {
    let words: Vec<_> = sql.split_whitespace().map(str::to_uppercase).collect();
    words.windows(2).any(|it| ["DROP", "TRUNCATE", "EXCHANGE"].contains(&it[0].as_str()) && it[1] == "PARTITION")
}
