//! SHOW and DESCRIBE.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType::{Boolean, Utf8};
use hopgate_sql::{ColumnKind, Name, ObjectKind, Result, Show, type_name, without_marks};

use crate::objects::kind_of;
use crate::relations::Scope;
use crate::rows::{tabulate, text};
use crate::{Session, system_tables};

fn list(title: &str, items: &[&str]) -> Result<RecordBatch> {
    tabulate(items, &[(title, Utf8, &|item| text(Some(item)))])
}

impl Session {
    pub(crate) fn show(&self, what: &Show) -> Result<RecordBatch> {
        let objects = self.engine.objects();
        match what {
            Show::Setting(key) => self.settings.get(key).and_then(|(key, value)| list(key, &[value])),
            Show::Settings => {
                let all: Vec<_> = self.settings.all().collect();
                tabulate(&all, &[("name", Utf8, &|it| text(Some(it.0))), ("setting", Utf8, &|it| text(Some(it.1)))])
            }
            Show::Schemas => list("database name", &objects.catalog.schemas().collect::<Vec<_>>()),
            Show::Objects(ObjectKind::Projection) => {
                let all = system_tables::projections(&self.engine, &objects)?;
                // The location and the query are too wide for a listing.
                Ok(all.project(&(0..all.num_columns() - 2).collect::<Vec<_>>())?)
            }
            Show::Objects(kind) => {
                let own = objects
                    .catalog
                    .objects()
                    .filter(|object| object.schema == self.settings.schema && kind_of(object) == *kind);
                list(&format!("{kind} name"), &own.map(|object| object.name.as_str()).collect::<Vec<_>>())
            }
            Show::Columns(name) => self.columns(&name.resolve(&self.settings.schema)),
        }
    }

    fn columns(&self, name: &Name) -> Result<RecordBatch> {
        let objects = self.engine.objects();
        let plan = Scope::new(&self.engine, &objects).relation(name, &self.settings)?;
        let definition = objects.named_table(name).ok().map(|(_, table)| &table.definition);
        let computed = |name: &str| match &definition?.columns.iter().find(|column| column.name == name)?.kind {
            ColumnKind::Computed { expression } => Some(format!("AS {expression}")),
            ColumnKind::Stored { .. } => None,
        };
        let watermark =
            |name: &str| definition?.watermark.as_ref().filter(|it| it.column == name).map(|it| &it.expression);
        tabulate(
            plan.schema().fields(),
            &[
                ("name", Utf8, &|field| text(Some(without_marks(field.name())))),
                ("type", Utf8, &|field| text(Some(type_name(field.data_type())))),
                ("null", Boolean, &|field| field.is_nullable().into()),
                ("extras", Utf8, &|field| text(computed(field.name()))),
                ("watermark", Utf8, &|field| text(watermark(field.name()))),
            ],
        )
    }
}
