//! Hive-style partitions: the values in directory names such as `dt=2022-08-01`, and pruning files by them.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, StringArray};
use datafusion::arrow::datatypes::{FieldRef, Fields, Schema, SchemaRef};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::PhysicalExpr;
use hopgate_exec::compile;
use hopgate_formats::{batch, conform_batch};
use hopgate_types::time::Zone;
use hopgate_types::{Result, SqlState, from_text};
use percent_encoding::percent_decode_str;

use crate::columns::ColumnOrigin;

const HIVE_NULL: &str = "__HIVE_DEFAULT_PARTITION__";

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
    let text = Some(&*text).filter(|text| *text != null && *text != HIVE_NULL);
    let value = from_text(StringArray::from(vec![text]), field.data_type(), &Zone::default());
    Ok(ScalarValue::try_from_array(
        &value.map_err(|error| error.within(format_args!("column \"{}\"", field.name())))?,
        0,
    )?)
}

/// The directory name for a partition value. Flink finds it only if no other characters than these are escaped.
pub(super) fn directory(column: &str, text: Option<&str>, null: &str) -> Result<String> {
    let escape = |it: char| {
        if it.is_ascii_control() || "\"#%'*/:=?\\{}[]^".contains(it) {
            format!("%{:02X}", u32::from(it))
        } else {
            it.into()
        }
    };
    let escaped = |text: &str| text.chars().map(escape).collect::<String>();
    match text {
        Some(text) if ["", null, HIVE_NULL].contains(&text) => Err(SqlState::DataException
            .error(format!("column \"{column}\": no directory can be named for the value \"{text}\""))
            .with_hint("Make it NULL with NULLIF, or give it another value.")),
        _ => Ok(format!("{}={}", escaped(column), escaped(text.unwrap_or(null)))),
    }
}

/// Prunes files by the conditions that read only their partition and metadata columns.
pub(super) struct PartitionPruner {
    schema: SchemaRef,
    conditions: Vec<Arc<dyn PhysicalExpr>>,
}

impl PartitionPruner {
    pub(super) fn new(shared: &[(FieldRef, ColumnOrigin)], conditions: &[Expr]) -> Result<Self> {
        let schema = Arc::new(Schema::new(shared.iter().map(|(field, _)| field.clone()).collect::<Fields>()));
        let columns = DFSchema::try_from(schema.clone())?;
        let conditions = conditions.iter().filter(|it| !it.is_volatile()).filter_map(|it| compile(it, &columns).ok());
        Ok(Self { conditions: conditions.collect(), schema })
    }

    /// Whether a file may have wanted rows. A condition that fails is left to the query, which may never evaluate it.
    pub(super) fn passes(&self, constants: &[(String, ScalarValue)]) -> bool {
        let rules_out = |condition: &Arc<dyn PhysicalExpr>| -> Result<bool> {
            let values = constants.iter().map(|(name, value)| Ok((name.clone(), value.to_array()?)));
            let row = conform_batch(&batch(values.collect::<Result<Vec<_>>>()?, 1)?, &self.schema)?;
            Ok(condition.evaluate(&row)?.into_array(1)?.as_boolean_opt().is_some_and(|truth| truth.true_count() == 0))
        };
        !self.conditions.iter().any(|condition| rules_out(condition).unwrap_or(false))
    }
}
