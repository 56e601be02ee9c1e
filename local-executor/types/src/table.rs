//! What storage and connectors know of a table's definition, once SQL has resolved it.

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use datafusion::logical_expr::Expr;
use serde::{Deserialize, Serialize};

use crate::OptionMap;
use crate::time::Nanos;

/// A timestamp column, stored or computed, whose range is worth recording for each file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TimeColumn {
    /// The column's name. If a function in its expression has been corrected, the name carries a suffix with the
    /// functions' revisions, so that ranges which files recorded before the correction are not trusted.
    pub name: String,
    /// The column's analyzed expression over the stored columns, which are unqualified.
    pub expr: Expr,
    pub unit: TimeUnit,
    /// How far the table's watermark stays behind, if it is on this column.
    pub watermark_delay: Option<Nanos>,
}

/// A CREATE TABLE statement with its types resolved and without its computed columns. It can be sent to
/// another process.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ResolvedTable {
    pub columns: Vec<StoredColumn>,
    pub primary_key: Vec<String>,
    pub partitioned_by: Vec<String>,
    pub options: OptionMap,
    /// The column that the WATERMARK is on. It is not sent, since another process only scans the table.
    #[serde(skip)]
    pub watermark: Option<TimeColumn>,
}

/// A column whose values are stored, or come from a connector.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredColumn {
    pub name: String,
    #[serde(with = "crate::serde_arrow::data_type")]
    pub data_type: DataType,
    pub nullable: bool,
    /// The key of a METADATA column, which a connector fills from a record's metadata.
    pub metadata: Option<String>,
    /// The column's name and then those of the fields within it, in the case that they were declared in.
    pub spellings: Vec<String>,
}

impl StoredColumn {
    pub fn field(&self) -> FieldRef {
        Field::new(&self.name, self.data_type.clone(), self.nullable).into()
    }
}
