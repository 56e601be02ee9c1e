//! CREATE TABLE … AS and SELECT INTO.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::LogicalPlan;
use hopgate_formats::CONNECTOR;
use hopgate_sql::{
    ColumnDefinition, ColumnKind, DdlStatement, NewTable, ObjectKind, Spelling, TableFromQuery, Write, WriteKind,
    settle_types,
};
use hopgate_types::{
    Notice, PartialName, Result, SqlError, SqlState, map_leaves, portable_name, quote, type_name, without_marks,
};

use super::exactly;
use crate::observe::QueryRecord;
use crate::query::parameters;
use crate::{Session, TransactionState};

/// Columns that can hold a plan's rows. The first have the given `names`.
pub(crate) fn columns_for(plan: LogicalPlan, names: &[String]) -> Result<Vec<ColumnDefinition>> {
    let schema = settle_types(plan)?.schema().clone();
    if names.len() > schema.fields().len() {
        return Err(SqlState::SyntaxError.error(format!(
            "{} names are given for {} columns",
            names.len(),
            schema.fields().len()
        )));
    }
    let columns = schema.fields().iter().enumerate().map(|(place, field)| {
        let data_type = map_leaves(field.data_type(), &|it| if it.is_null() { DataType::Utf8 } else { it.clone() });
        ColumnDefinition {
            name: names.get(place).cloned().unwrap_or_else(|| without_marks(field.name())),
            spellings: Vec::new(),
            kind: ColumnKind::Stored {
                data_type: portable_name(&type_name(&data_type)),
                nullable: true,
                metadata: None,
            },
            traits: Default::default(),
        }
    });
    Ok(columns.collect())
}

/// As in Flink, a declared column takes the place of the query's of its name, and any others come first.
pub(crate) fn with_columns(table: &NewTable, columns: Vec<ColumnDefinition>) -> NewTable {
    let mut table = table.clone();
    let declared = &mut table.definition.columns;
    let own: Vec<_> = columns
        .into_iter()
        .map(|it| declared.iter().position(|own| own.name == it.name).map_or(it, |place| declared.remove(place)))
        .collect();
    declared.extend(own);
    table
}

impl Session {
    /// Returns the number of rows that it has written.
    pub(crate) async fn create_table_as(
        &mut self,
        new: &TableFromQuery,
        spelling: Spelling,
        values: &[ScalarValue],
        record: &QueryRecord,
    ) -> Result<u64> {
        self.check_writable()?;
        let (name, types) = (new.table.name.resolve(self.settings.schema()), parameters::types_of(values));
        let mut write = Write::new(WriteKind::Insert, name.clone().into(), Vec::new(), new.rows.clone());
        write.text = new.text.as_deref().filter(|_| new.has_data).map(Into::into);
        let is_job = self.is_job(&write, &types)?;
        // The query reads the catalog as it is before the statement, in which its names may stand for other tables.
        let context = self.context_as(&new.rows, is_job)?;
        let columns = columns_for(self.plan_with(&context, &new.rows, values)?, &new.names)?;
        write.columns = columns.iter().map(|it| it.name.clone()).collect();
        let create = DdlStatement::CreateTable(Box::new(with_columns(&new.table, columns)));
        let is_taken = context.objects.find(&name).is_some();
        if is_taken && !new.or_replace {
            return self.define_spelt(&create, spelling).await.map(|()| 0);
        }
        let (settings, names) = (self.settings_for(spelling), vec![PartialName::from(name.clone())]);
        let drop = DdlStatement::Drop { kind: ObjectKind::Table, names, if_exists: false, cascade: false };
        if !is_job && !new.table.definition.options.contains_key(CONNECTOR) {
            if is_taken {
                self.add_step(drop, &settings).await?;
            }
            self.add_step(create, &settings).await?;
            let objects = self.objects();
            // IF NOT EXISTS may have skipped it for a table that another has just created.
            if !new.has_data || objects.find(&name).is_none_or(|it| !self.has_created(it.id)) {
                return Ok(0);
            }
            let target = self.target(&objects, &write)?;
            self.admit(&context.objects.catalog, record).await?;
            self.begin_write(&target, false).await?;
            return self.write_rows(&exactly(context), &write, &target, values, record).await;
        } else if is_taken || self.transaction.state != TransactionState::Implicit {
            return Err(SqlError::unsupported(
                "OR REPLACE or a transaction around a CREATE TABLE AS that starts a job or has a connector",
            ));
        }
        self.define_spelt(&create, spelling).await?;
        let listed: Vec<_> = write.columns.iter().map(|it| quote(it)).collect();
        write.text =
            write.text.map(|query| format!("INSERT INTO {} ({}) {query}", name.to_sql(), listed.join(", ")).into());
        let filled = match self.target(&self.objects(), &write) {
            Ok(_) if !new.has_data => Ok(0),
            Ok(_) if is_job => self.start_job(std::slice::from_ref(&write)).await.map(|_| 0),
            Ok(target) => self.write_rows(&exactly(context), &write, &target, values, record).await,
            Err(error) => Err(error),
        };
        match filled {
            Ok(_) if is_job => self.notices.push(Notice::new("a job fills the table").with_hint("SHOW JOBS lists it.")),
            Ok(_) => {}
            Err(_) => {
                self.define_spelt(
                    &DdlStatement::Drop {
                        kind: ObjectKind::Table,
                        names: vec![name.into()],
                        if_exists: true,
                        cascade: true,
                    },
                    spelling,
                )
                .await?
            }
        }
        filled
    }
}
