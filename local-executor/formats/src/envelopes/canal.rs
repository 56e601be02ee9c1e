//! The format `canal-json`.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, BooleanArray, ListArray, RecordBatch, StringArray, StructArray};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::Field;
use hopgate_types::Result;
use regex::Regex;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Envelope, EnvelopeFormat, Unwrapped, emptied, malformed, row};
use crate::batch;
use crate::{Format, FormatRequest, RowKind, invalid};

pub(crate) fn open_canal(request: FormatRequest<'_>) -> Result<Arc<dyn Format>> {
    let pattern = |what: &str| {
        let key = format!("{}{what}.include", request.prefix);
        let regex = request.options.get(&key).map(|it| Regex::new(&format!("^(?:{it})$")));
        regex.transpose().map_err(|error| invalid(format!("invalid \"{key}\": {error}")))
    };
    Ok(Arc::new(EnvelopeFormat::new(Canal([pattern("database")?, pattern("table")?]), request)?))
}

/// The patterns for database and table names. Only the changes that match both are kept.
struct Canal([Option<Regex>; 2]);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CanalEvent<'a> {
    r#type: String,
    is_ddl: Option<bool>,
    sql: Option<String>,
    database: Option<String>,
    table: Option<String>,
    #[serde(borrow)]
    data: Option<Vec<&'a RawValue>>,
    /// For each updated row, the old values of the columns that changed.
    old: Option<Vec<BTreeMap<String, &'a RawValue>>>,
}

impl Envelope for Canal {
    fn unwrap_record<'a>(&self, record: &'a [u8]) -> Result<Unwrapped<'a>> {
        let event: CanalEvent<'a> = serde_json::from_slice(record).map_err(malformed)?;
        let mut names = self.0.iter().zip([&event.database, &event.table]);
        if names
            .any(|(pattern, name)| pattern.as_ref().is_some_and(|it| !it.is_match(name.as_deref().unwrap_or_default())))
        {
            return Ok(Unwrapped::default());
        }
        let rows = match (event.r#type.as_str(), event.data, event.old) {
            ("TRUNCATE" | "ERASE" | "RENAME", ..) => Err(emptied()),
            ("ALTER", ..) if event.sql.as_deref().is_some_and(replaces_partition) => Err(emptied()),
            (kind, ..) if event.is_ddl == Some(true) || kind == "CREATE" => Ok(Vec::new()),
            ("INSERT" | "INIT", Some(rows), _) => Ok(rows.into_iter().map(|it| row(RowKind::Insert, it)).collect()),
            ("DELETE", Some(rows), _) => Ok(rows.into_iter().map(|it| row(RowKind::Delete, it)).collect()),
            ("UPDATE", Some(rows), Some(olds)) if rows.len() == olds.len() => {
                let pairs = rows.into_iter().zip(olds).map(|(after, old)| {
                    let mut before: BTreeMap<String, &RawValue> = serde_json::from_str(after.get())?;
                    before.extend(old);
                    Ok([(RowKind::Before, serde_json::to_string(&before)?.into()), row(RowKind::After, after)])
                });
                Ok(pairs.collect::<serde_json::Result<Vec<_>>>().map_err(malformed)?.concat())
            }
            _ => Err(malformed("it needs a \"type\" of INSERT, UPDATE or DELETE, and the rows of that")),
        };
        Ok(Unwrapped { rows: rows?, schema: "" })
    }

    fn wrap(&self, rows: RecordBatch, adds: &BooleanArray) -> Result<RecordBatch> {
        let (rows, types) =
            (StructArray::from(rows), adds.values().iter().map(|adds| if adds { "INSERT" } else { "DELETE" }));
        let item = Arc::new(Field::new_list_field(rows.data_type().clone(), true));
        let data = ListArray::try_new(item, OffsetBuffer::from_lengths(vec![1; adds.len()]), Arc::new(rows), None)?;
        batch(
            [
                ("data".into(), Arc::new(data) as _),
                ("type".into(), Arc::new(StringArray::from_iter_values(types)) as _),
            ],
            adds.len(),
        )
    }
}

fn replaces_partition(sql: &str) -> bool {
    let words: Vec<_> = sql.split_whitespace().map(str::to_uppercase).collect();
    words.windows(2).any(|it| ["DROP", "TRUNCATE", "EXCHANGE"].contains(&it[0].as_str()) && it[1] == "PARTITION")
}
