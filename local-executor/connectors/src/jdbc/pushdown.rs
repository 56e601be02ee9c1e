//! Puts a scan's conditions in the other database's SQL, where that is sure to leave out no row that passes here.

use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::temporal_conversions::{date32_to_datetime, timestamp_s_to_datetime};
use datafusion::common::ScalarValue;
use hopgate_exec::ColumnRanges;
use hopgate_types::Result;
use mysql_async::consts::ColumnType;
use mysql_async::prelude::Queryable;
use tokio_postgres::types::Type;

use super::connection::{JdbcConnection, JdbcServer, TO_ANSWER};

const MOST_RANGES: usize = 1000;
const BINARY_CHARSET: u16 = 63;

/// The types there whose values compare as they do here.
#[derive(Clone, Copy, PartialEq)]
enum RemoteType {
    Integer,
    /// Collations differ in order. They agree that the same text is equal.
    Text,
    Date,
    /// A time with no zone.
    Timestamp,
}

impl JdbcConnection {
    /// The types of a query's columns. The query itself reports whatever fails here.
    async fn types(&mut self, sql: &str) -> Option<Vec<Option<RemoteType>>> {
        Some(match self {
            Self::Postgres(client) => {
                let of_column = |column: &tokio_postgres::Column| match *column.type_() {
                    Type::INT2 | Type::INT4 | Type::INT8 => Some(RemoteType::Integer),
                    Type::TEXT | Type::VARCHAR => Some(RemoteType::Text),
                    Type::DATE => Some(RemoteType::Date),
                    Type::TIMESTAMP => Some(RemoteType::Timestamp),
                    _ => None,
                };
                client.prepare(sql).await.ok()?.columns().iter().map(of_column).collect()
            }
            Self::Mysql(connection, _) => {
                use ColumnType::*;
                let of_column = |column: &mysql_async::Column| match column.column_type() {
                    MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24 | MYSQL_TYPE_LONG | MYSQL_TYPE_LONGLONG => {
                        Some(RemoteType::Integer)
                    }
                    MYSQL_TYPE_VAR_STRING if column.character_set() != BINARY_CHARSET => Some(RemoteType::Text),
                    MYSQL_TYPE_DATE => Some(RemoteType::Date),
                    MYSQL_TYPE_DATETIME => Some(RemoteType::Timestamp),
                    _ => None,
                };
                let result = connection.query_iter(sql).await.ok()?;
                let types = result.columns_ref().iter().map(of_column).collect();
                result.drop_result().await.ok().map(|()| types)?
            }
        })
    }
}

impl JdbcServer {
    /// An end of a range. A time moves `outward` by seconds, since the declared precision may round it.
    fn end(&self, value: &ScalarValue, remote: RemoteType, outward: i64) -> Option<String> {
        let quoted = |time: String| (time.find('-') == Some(4) && time.as_str() > "1000").then(|| format!("'{time}'"));
        match (remote, value) {
            (RemoteType::Integer, _) if value.data_type().is_integer() => Some(value.to_string()),
            // The database's encoding may lack any other character.
            (RemoteType::Text, ScalarValue::Utf8(Some(text))) if text.is_ascii() && !text.contains('\0') => {
                Some(self.literal(text, &DataType::Utf8))
            }
            (RemoteType::Date, ScalarValue::Date32(days)) => quoted(date32_to_datetime((*days)?)?.date().to_string()),
            (RemoteType::Timestamp, _) => {
                let seconds = match value {
                    ScalarValue::TimestampSecond(it, None) => (*it)?,
                    ScalarValue::TimestampMillisecond(it, None) => (*it)? / 1000,
                    ScalarValue::TimestampMicrosecond(it, None) => (*it)? / 1_000_000,
                    ScalarValue::TimestampNanosecond(it, None) => (*it)? / 1_000_000_000,
                    _ => return None,
                };
                quoted(timestamp_s_to_datetime(seconds.checked_add(2 * outward)?)?.to_string())
            }
            _ => None,
        }
    }

    fn condition(&self, wanted: &ColumnRanges, remote: RemoteType) -> Option<String> {
        let column = self.name(&wanted.column);
        let ranges = wanted.ranges.iter().map(|(least, greatest)| {
            let end = |end: &Option<ScalarValue>, outward| self.end(end.as_ref()?, remote, outward);
            match (end(least, -1), end(greatest, 1)) {
                (Some(least), Some(greatest)) if least == greatest => Some(format!("{column} = {least}")),
                _ if remote == RemoteType::Text => None,
                (Some(least), Some(greatest)) => Some(format!("{column} BETWEEN {least} AND {greatest}")),
                (Some(least), None) => Some(format!("{column} >= {least}")),
                (None, greatest) => Some(format!("{column} <= {}", greatest?)),
            }
        });
        let ranges = ranges.collect::<Option<Vec<_>>>().filter(|it| it.len() <= MOST_RANGES)?;
        Some(format!("({})", ranges.join(" OR ")))
    }

    /// The WHERE clause for the `wanted` values of `table`, which may be empty.
    pub(super) async fn clause(
        &self,
        connection: &mut JdbcConnection,
        table: &str,
        wanted: &[ColumnRanges],
    ) -> Result<String> {
        if wanted.is_empty() {
            return Ok(String::new());
        }
        let columns: Vec<_> = wanted.iter().map(|it| self.name(&it.column)).collect();
        let sql = format!("SELECT {} FROM {table} WHERE 1 = 0", columns.join(", "));
        let types = self.within(TO_ANSWER, async { Ok(connection.types(&sql).await) }).await?;
        let conditions =
            wanted.iter().zip(types.unwrap_or_default()).filter_map(|(it, remote)| self.condition(it, remote?));
        Ok(conditions
            .enumerate()
            .map(|(index, it)| format!(" {} {it}", if index == 0 { "WHERE" } else { "AND" }))
            .collect())
    }
}
