//! The values in the names of directories such as `dt=2022-08-01`, and leaving out files by those.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, StringArray};
use datafusion::arrow::datatypes::{FieldRef, Fields, Schema, SchemaRef};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::PhysicalExpr;
use hopgate_sql::time::Zone;
use hopgate_sql::{Result, SqlState, compile, from_text};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str};

use crate::columns::{Origin, batch, conform_batch};

pub(super) fn is_key_of(key: &str, field: &FieldRef) -> bool {
    percent_decode_str(key).decode_utf8_lossy().eq_ignore_ascii_case(field.name())
}

pub(super) fn value(path: &str, field: &FieldRef, null: &str) -> Result<ScalarValue> {
    let mut directories = path.rsplit('/').skip(1).filter_map(|directory| directory.split_once('='));
    let (_, text) = directories.find(|(key, _)| is_key_of(key, field)).ok_or_else(|| {
        SqlState::DataException
            .error(format!("it is in no directory {}=…, though the table is partitioned by that", field.name()))
    })?;
    let text = percent_decode_str(text).decode_utf8_lossy();
    let text = Some(&*text).filter(|text| *text != null && *text != "__HIVE_DEFAULT_PARTITION__");
    let value = from_text(StringArray::from(vec![text]), field.data_type(), &Zone::default());
    Ok(ScalarValue::try_from_array(
        &value.map_err(|error| error.within(format_args!("column \"{}\"", field.name())))?,
        0,
    )?)
}

/// The directory for a value's text.
pub(super) fn directory(column: &str, text: Option<&str>, null: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    let escaped = |text| percent_encoding::utf8_percent_encode(text, ESCAPED);
    format!("{}={}", escaped(column), escaped(text.unwrap_or(null)))
}

/// The conditions that read only what all rows of a file share.
pub(super) struct Sieve {
    schema: SchemaRef,
    conditions: Vec<Arc<dyn PhysicalExpr>>,
}

impl Sieve {
    pub(super) fn new(shared: &[(FieldRef, Origin)], conditions: &[Expr]) -> Result<Self> {
        let schema = Arc::new(Schema::new(shared.iter().map(|(field, _)| field.clone()).collect::<Fields>()));
        let columns = DFSchema::try_from(schema.clone())?;
        let conditions = conditions.iter().filter(|it| !it.is_volatile()).filter_map(|it| compile(it, &columns).ok());
        Ok(Self { conditions: conditions.collect(), schema })
    }

    /// A condition that fails is left to the query, which may never come to it.
    pub(super) fn passes(&self, constants: &[(String, ScalarValue)]) -> bool {
        let rules_out = |condition: &Arc<dyn PhysicalExpr>| -> Result<bool> {
            let values = constants.iter().map(|(name, value)| Ok((name.clone(), value.to_array()?)));
            let row = conform_batch(&batch(values.collect::<Result<Vec<_>>>()?, 1)?, &self.schema)?;
            Ok(condition.evaluate(&row)?.into_array(1)?.as_boolean_opt().is_some_and(|truth| truth.true_count() == 0))
        };
        !self.conditions.iter().any(|condition| rules_out(condition).unwrap_or(false))
    }
}
