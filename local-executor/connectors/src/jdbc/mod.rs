//! The `jdbc` connector: a table in Postgres or MySQL, for lookups and for scans. Values travel as text.

mod connection;
mod pushdown;
mod values;

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, StringArray, StringBuilder};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::logical_expr::Expr;
use hopgate_exec::{BATCH_ROWS, ColumnRanges};
use hopgate_formats::{OptionReader, batch, conform_batch, texts};
use hopgate_tables::Batches;
use hopgate_types::{Result, SqlError, type_name};
use parking_lot::Mutex;
use tokio::sync::mpsc::{Sender, channel};

use crate::columns::{ColumnOrigin, ExternalColumns};
use crate::connector::{Capabilities, Connector};
use crate::splits::{SplitReader, lazily};
use crate::{Chunk, Morsels, Split};
use connection::{JdbcConnection, JdbcServer};

const MOST_IDLE: usize = 4;

struct Jdbc {
    server: JdbcServer,
    /// The table's name, quoted for SQL.
    table: String,
    idle: Mutex<Vec<JdbcConnection>>,
}

pub(crate) fn connect(
    options: &OptionReader<'_>,
    columns: &ExternalColumns,
) -> Result<(Arc<dyn Connector>, Capabilities)> {
    columns.check(false, &[])?;
    let is_unfit = |it: &DataType| it.is_nested() || *it == DataType::Binary;
    if let Some(column) = columns.with(&ColumnOrigin::Record).iter().find(|it| is_unfit(it.data_type())) {
        return Err(SqlError::unsupported(format!(
            "a column of type {} with the jdbc connector",
            type_name(column.data_type())
        )));
    }
    let server = JdbcServer::new(options)?;
    let table = options.required("table-name")?.split('.').map(|part| server.name(part)).collect::<Vec<_>>().join(".");
    let unprojectable = Some(SqlError::unsupported("a projection on a jdbc table"));
    Ok((
        Arc::new(Jdbc { server, table, idle: Mutex::default() }),
        Capabilities { is_searched: true, unprojectable, ..Capabilities::default() },
    ))
}

impl Jdbc {
    /// A MySQL condition that holds at least where the column has one of these times, in UTC or in the server's zone.
    fn around(&self, column: &str, times: &StringArray) -> String {
        let (times, column) =
            (times.iter().flatten().collect::<std::collections::BTreeSet<_>>(), self.server.name(column));
        let times = times.into_iter().map(|time| format!("CAST('{}' AS DATETIME(6))", time.trim_end_matches('Z')));
        if self.server.zone.is_none() {
            let moved = |time: String| {
                let instant = format!("CONVERT_TZ({time}, @@global.time_zone, '+00:00')");
                // A wall-clock time may occur twice, when daylight saving ends.
                format!(
                    ", {time}, CONVERT_TZ({time}, '+00:00', @@global.time_zone), {instant}, {instant} + INTERVAL 1 HOUR"
                )
            };
            return format!("{column} IN (NULL{})", times.map(moved).collect::<String>());
        }
        let ranges =
            times.map(|time| format!(" OR {column} BETWEEN {time} - INTERVAL 15 HOUR AND {time} + INTERVAL 15 HOUR"));
        format!("(1 = 0{})", ranges.collect::<String>())
    }

    /// Has either a WHERE clause in `condition`, or `wanted` values.
    fn select(self: Arc<Self>, schema: SchemaRef, condition: &str, wanted: Vec<ColumnRanges>) -> Batches {
        let columns: Vec<_> =
            schema.fields().iter().map(|field| self.server.name(field.name())).chain(["1".into()]).collect();
        let (sql, (sender, mut batches)) =
            (format!("SELECT {} FROM {}{condition}", columns.join(", "), self.table), channel(2));
        let mut is_whole = false;
        tokio::spawn(async move {
            let outcome = self.run(sql, &wanted, &schema, &sender).await;
            // A reader that has gone needs no answer.
            let _ = sender.send(outcome.map(|()| None)).await;
        });
        Box::new(std::iter::from_fn(move || {
            let next =
                batches.blocking_recv().or((!is_whole).then(|| Err(SqlError::internal("a jdbc query has crashed"))))?;
            is_whole = !matches!(next, Ok(Some(_)));
            next.transpose()
        }))
    }

    async fn run(
        &self,
        mut sql: String,
        wanted: &[ColumnRanges],
        schema: &SchemaRef,
        out: &Sender<Result<Option<RecordBatch>>>,
    ) -> Result<()> {
        let idle = self.idle.lock().pop();
        let mut connection = match idle {
            Some(mut idle) => {
                if idle.is_alive().await {
                    idle
                } else {
                    self.server.connect().await?
                }
            }
            None => self.server.connect().await?,
        };
        sql += &self.server.clause(&mut connection, &self.table, wanted).await?;
        let mut rows = connection.query(&sql, schema, &self.server).await?;
        loop {
            let mut columns: Vec<_> = schema.fields().iter().map(|_| StringBuilder::new()).collect();
            let (mut count, mut bytes) = (0, 0);
            while count < BATCH_ROWS
                && bytes < 8 << 20
                && let Some(row) = self.server.next(&mut rows).await?
            {
                bytes += row.iter().flatten().map(String::len).sum::<usize>();
                columns.iter_mut().zip(row).for_each(|(column, value)| column.append_option(value));
                count += 1;
            }
            if count == 0 {
                break;
            }
            let named = schema
                .fields()
                .iter()
                .zip(columns)
                .map(|(field, mut it)| (field.name().clone(), Arc::new(it.finish()) as _));
            if out.send(conform_batch(&batch(named, count)?, schema).map(Some)).await.is_err() {
                return Ok(());
            }
        }
        drop(rows);
        let mut idle = self.idle.lock();
        if idle.len() < MOST_IDLE {
            idle.push(connection);
        }
        Ok(())
    }
}

impl Connector for Jdbc {
    /// The table is one split with a random stamp, since no two scans need give the same rows or the same order.
    fn probe(self: Arc<Self>) -> Result<(Vec<Split>, Arc<dyn SplitReader>)> {
        Ok((
            vec![Split::whole(
                format!("table {}", self.table).into(),
                uuid::Uuid::new_v4().to_string().into(),
                100_000,
            )],
            self,
        ))
    }

    fn find(self: Arc<Self>, schema: &SchemaRef, values: &[(usize, ArrayRef)]) -> Option<Result<Batches>> {
        let conditions = values.iter().map(|(column, values)| {
            let (field, texts) = (schema.field(*column), texts(values, false)?);
            // In MySQL no text equals a FLOAT, any number but 0 is true, and a time may be in either of two zones.
            match values.data_type() {
                _ if self.server.is_postgres => {}
                DataType::Float32 | DataType::Boolean => return Ok("1 = 1".into()),
                DataType::Timestamp(..) => return Ok(self.around(field.name(), &texts)),
                _ => {}
            }
            let literals = texts
                .iter()
                .flatten()
                .filter(|it| !it.contains('\0'))
                .map(|it| self.server.literal(it, values.data_type()));
            let list: Vec<_> = literals.collect::<std::collections::BTreeSet<_>>().into_iter().collect();
            Ok(if list.is_empty() {
                "1 = 0".into()
            } else {
                format!("{} IN ({})", self.server.name(field.name()), list.join(", "))
            })
        });
        let conditions = conditions.collect::<Result<Vec<_>>>();
        Some(conditions.map(|all| self.select(schema.clone(), &format!(" WHERE {}", all.join(" AND ")), Vec::new())))
    }
}

impl SplitReader for Jdbc {
    fn read(self: Arc<Self>, splits: Vec<Split>, schema: SchemaRef, conditions: &[Expr]) -> Result<Morsels> {
        let wanted = ColumnRanges::of(conditions, &schema);
        Ok(Box::new(splits.into_iter().map(move |Split { key, .. }| {
            let (table, schema, wanted) = (self.clone(), schema.clone(), wanted.clone());
            let chunk = move |batch| Chunk::of(batch, key.clone(), 0..1);
            lazily(move || Ok(table.select(schema, "", wanted).map(move |batch| batch.map(&chunk))))
        })))
    }
}
