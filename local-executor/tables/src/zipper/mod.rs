//! Zipper tables, which are slowly changing dimensions of type 2. A query sees a partition for each day, but the table
//! stores one row for each *version* of a key, with the dates between which it holds.
//!
//!     dt     id  name            id  name  start_date  end_date
//!     08-01  1   ann             1   ann   08-01       08-04
//!     08-02  1   ann      <=>    1   anna  08-05       9999-12-31
//!     08-05  1   anna
//!
//! A day's rows are the versions that cover it, if it is among the [`Days`] that were loaded. A version starts on a
//! loaded day, and is open or ends just before another. Adjacent versions of a key differ. Open versions share no file
//! with closed ones.
//!
//! Start at [`Zipper`], the definition. `load` writes days and `read` reads them.

mod check;
mod convert;
mod days;
mod fingerprint;
mod load;
mod read;
mod rows;
mod timeline;

use std::sync::Arc;

use chrono::NaiveDate;
use datafusion::arrow::array::{ArrayRef, AsArray, Date32Array, RecordBatch};
use datafusion::arrow::compute::kernels::cmp::eq;
use datafusion::arrow::datatypes::{DataType, Date32Type, Field, Schema, SchemaRef, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{cast, ident};
use hopgate_types::{Result, SqlError, SqlState, TimeColumn, type_name};

pub use check::ZipperProblem;
pub use convert::ConversionEstimate;
pub use days::{Day, DayChecksum, Days};
pub use load::Load;
pub use rows::{DELETED, DayRows, SEQUENCE};

use crate::layout::named;
use crate::write::partitions;
use crate::{Partition, TableLayout};

const START: &str = "start_date";
const END: &str = "end_date";
/// The end date of an open version: 9999-12-31.
const OPEN: Day = 2_932_896;

/// What a table's options say of its days and its key.
#[derive(Debug)]
pub struct Zipper {
    /// The partition column alone.
    day: SchemaRef,
    /// The format of a day in the partition column, in chrono's syntax.
    format: String,
    key: SchemaRef,
    /// All columns but the day, including the key.
    values: SchemaRef,
}

fn invalid(message: impl Into<String>) -> SqlError {
    SqlState::InvalidObjectDefinition.error(message)
}

impl Zipper {
    /// `key` and `format` are the options `zipper.key` and `zipper.date-format`.
    pub fn new(columns: &Schema, partitions: &[String], key: &str, format: Option<&str>) -> Result<Self> {
        let [day] = partitions else { return Err(invalid("a zipper table is PARTITIONED BY one column, its day")) };
        let others = columns.fields().iter().filter(|it| it.name() != day);
        let values = Schema::new(others.map(|it| it.as_ref().clone().with_nullable(true)).collect::<Vec<_>>());
        let names = || values.fields().iter().map(|it| it.name().as_str());
        if let Some(taken) =
            names().chain([day.as_str()]).find(|name| [START, END, DELETED].contains(&name.to_lowercase().as_str()))
        {
            return Err(invalid(format!("a zipper table needs the name \"{taken}\" for itself")));
        }
        let key = key.split(',').map(str::trim).map(|name| {
            let found = names().find(|it| *it == name).or_else(|| names().find(|it| *it == name.to_lowercase()));
            let unknown = || format!("\"{name}\" in \"zipper.key\" is no stored column other than the day");
            found.map(String::from).ok_or_else(|| SqlState::UndefinedColumn.error(unknown()).suggesting(name, names()))
        });
        let (key, day) = (named(&values, &key.collect::<Result<Vec<_>>>()?)?, named(columns, partitions)?);
        let format = match (day.field(0).data_type(), format) {
            (DataType::Date32 | DataType::Utf8, None) => "yyyy-MM-dd",
            (DataType::Int32 | DataType::Int64, None | Some("yyyyMMdd")) => "yyyyMMdd",
            (DataType::Utf8, Some(format)) => format,
            (other, _) => {
                return Err(invalid(format!("a column of type {} cannot hold days spelt so", type_name(other)))
                    .with_hint(
                        "The day is a DATE, an INT such as 20220801, or a STRING with any 'zipper.date-format'.",
                    ));
            }
        };
        let parts = [("yyyy", "%Y"), ("MM", "%m"), ("dd", "%d")];
        let rest = parts.iter().fold(format.to_owned(), |rest, (part, _)| rest.replacen(part, "", 1));
        if rest.len() + 8 != format.len() || !rest.chars().all(|c| "-/._ ".contains(c)) {
            return Err(invalid("\"zipper.date-format\" is made of yyyy, MM and dd, as in 'yyyyMMdd' or 'dd.MM.yyyy'"));
        }
        let format = parts.iter().fold(format.to_owned(), |format, (part, ours)| format.replacen(part, ours, 1));
        Ok(Self { day, format, key, values: Arc::new(values) })
    }

    pub fn key(&self) -> Vec<String> {
        self.key.fields().iter().map(|field| field.name().clone()).collect()
    }

    pub fn day_column(&self) -> &String {
        self.day.field(0).name()
    }

    /// The stored columns: the values, then `start_date` and `end_date`.
    pub(crate) fn history(&self) -> SchemaRef {
        with_dates(&self.values)
    }

    /// The start and end dates as time columns, so that a scan can skip files that have no version of a day.
    pub(crate) fn time_columns() -> Vec<TimeColumn> {
        let unit = TimeUnit::Millisecond;
        let time_column = |name: &str| TimeColumn {
            name: name.into(),
            expr: cast(ident(name), DataType::Timestamp(unit, None)),
            unit,
            watermark_delay: None,
        };
        vec![time_column(START), time_column(END)]
    }

    /// The partition of a day, in the partition column's format.
    pub fn partition(&self, day: Day) -> Partition {
        [Some(self.spelt(day))].into()
    }

    pub fn spelt(&self, day: Day) -> String {
        Date32Type::to_naive_date_opt(day).unwrap_or_default().format(&self.format).to_string()
    }

    pub fn day_of(&self, partition: &[Option<String>]) -> Result<Day> {
        let name = self.day_column();
        let Some(Some(text)) = partition.first() else {
            return Err(SqlState::NotNullViolation.error(format!("the day \"{name}\" of a zipper table is NULL")));
        };
        let day = NaiveDate::parse_from_str(text, &self.format).ok().map(Date32Type::from_naive_date);
        day.filter(|day| *day < OPEN && self.spelt(*day) == *text).ok_or_else(|| {
            SqlState::InvalidDatetimeFormat
                .error(format!(
                    "\"{text}\" in \"{name}\" is no day before 9999-12-31 that is spelt like {}",
                    self.spelt(19_205)
                ))
                .with_hint("The option 'zipper.date-format' says how a STRING spells a day.")
        })
    }

    /// The partition column, with one day in all its rows.
    pub fn column(&self, day: Day, rows: usize) -> Result<ArrayRef> {
        let one = partitions::tabulate(&self.day, &[&self.partition(day)])?;
        Ok(ScalarValue::try_from_array(one.column(0), 0)?.to_array_of_size(rows)?)
    }

    /// The key of one row, as `column = value` pairs for a message.
    fn describe(&self, batch: &RecordBatch, row: usize) -> Result<String> {
        let key = crate::conform(&batch.slice(row, 1), &self.key)?;
        let parts = self
            .key
            .fields()
            .iter()
            .zip(key.columns())
            .map(|(field, value)| Ok(format!("{} = {}", field.name(), ScalarValue::try_from_array(value, 0)?)));
        Ok(parts.collect::<Result<Vec<_>>>()?.join(", "))
    }
}

fn of(layout: &TableLayout) -> Result<Arc<Zipper>> {
    layout.zipper.clone().ok_or_else(|| SqlError::internal("a table is no zipper table"))
}

fn with_dates(columns: &Schema) -> SchemaRef {
    let dates = [START, END].map(|name| Arc::new(Field::new(name, DataType::Date32, false)));
    Arc::new(Schema::new(columns.fields().iter().cloned().chain(dates).collect::<Vec<_>>()))
}

/// The first and the last day of each version.
fn dates(versions: &RecordBatch) -> Result<(&Date32Array, &Date32Array)> {
    let column = |name| versions.column_by_name(name).and_then(|it| it.as_primitive_opt());
    column(START).zip(column(END)).ok_or_else(|| SqlError::internal("versions lack their dates"))
}

pub(crate) fn are_open(versions: &RecordBatch) -> Result<ArrayRef> {
    Ok(Arc::new(eq(dates(versions)?.1, &Date32Array::new_scalar(OPEN))?))
}
