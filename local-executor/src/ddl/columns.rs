//! The actions of ALTER TABLE on columns, as far as they change the catalog. `session::definitions` changes the rows.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use hopgate_manager::{CatalogObject, ObjectBody};
use hopgate_sql::{ColumnDefinition, ColumnKind, ReferenceChange, TableChange, TableDefinition};
use hopgate_types::{Result, SqlError, SqlState, type_name};

use super::CatalogChange;
use super::comments::check_comment;
use super::dependents::needed_by;
use crate::catalog::{OpenCatalog, OpenTable, name_of};

/// A table whose definition one action is changing.
struct TableEdit<'a> {
    before: Arc<OpenCatalog>,
    object: CatalogObject,
    old: &'a OpenTable,
    definition: TableDefinition,
}

impl TableEdit<'_> {
    fn place_of(&self, column: &str) -> Result<usize> {
        let names = || self.definition.columns.iter().map(|it| it.shown_name().as_str());
        names().position(|it| it == column).ok_or_else(|| {
            SqlState::UndefinedColumn
                .error(format!("column \"{column}\" of table \"{}\" does not exist", name_of(&self.object)))
                .suggesting(column, names())
        })
    }

    fn check_is_new(&self, column: &str) -> Result<()> {
        match self.definition.column(column) {
            Some(_) => Err(SqlState::DuplicateColumn
                .error(format!("column \"{column}\" of table \"{}\" already exists", name_of(&self.object)))),
            None => Ok(()),
        }
    }

    /// Fails unless the table's rows can be checked and rewritten.
    fn check_has_own_rows(&self, action: &str) -> Result<()> {
        match self.old.external() {
            Some(_) => Err(SqlError::unsupported(format!("{action} of a zipper table or of one with a connector"))),
            None => Ok(()),
        }
    }

    /// Fails if another part of the table's definition rests on the column.
    fn check_stands_alone(&self, place: usize, change: &str, allows_key: bool) -> Result<()> {
        let (definition, name) = (&self.definition, &self.definition.columns[place].name);
        let user = match definition.computed_from(name) {
            Some(computed) => format!("column \"{}\"", computed.shown_name()),
            None if definition.partitioned_by.contains(name) => "PARTITIONED BY".into(),
            None if !allows_key && definition.primary_key.contains(name) => "the PRIMARY KEY".into(),
            None if !allows_key && definition.watermark.as_ref().is_some_and(|it| it.column == *name) => {
                "the WATERMARK".into()
            }
            None => return Ok(()),
        };
        Err(SqlState::DependentObjectsStillExist.error(format!("cannot {change}: {user} depends on it")))
    }

    /// The jobs that write the table, each with the columns that it gives values for.
    fn writers(&self) -> impl Iterator<Item = (&Arc<CatalogObject>, &Vec<String>)> {
        self.before.jobs().flat_map(|(job, record, _)| {
            record.inserts().filter(|it| it.table == self.object.id).map(move |it| (job, &it.columns))
        })
    }

    /// A job goes on with the columns that it was planned for, so it would not follow a new rule for them.
    fn check_no_writer(&self, change: &str, is_hit: impl Fn(&Vec<String>) -> bool) -> Result<()> {
        self.writers().find(|(_, columns)| is_hit(columns)).map_or(Ok(()), |(job, _)| Err(needed_by(change, job)))
    }
}

/// Whether every value of one type is also one of the other.
fn widens(from: &DataType, to: &DataType) -> bool {
    let digits = |it: &DataType| match *it {
        DataType::Int8 => Some((3, 0)),
        DataType::Int16 => Some((5, 0)),
        DataType::Int32 => Some((10, 0)),
        DataType::Int64 => Some((19, 0)),
        DataType::Decimal128(precision, scale) => Some((precision as i8 - scale, scale)),
        DataType::Decimal256(precision, scale) => Some((precision as i8 - scale, scale)),
        _ => None,
    };
    match (from, to) {
        (DataType::Int8 | DataType::Int16 | DataType::Int32 | DataType::Float32, DataType::Float64) => true,
        (DataType::Date32, DataType::Timestamp(_, None)) => true,
        (DataType::Timestamp(from, own), DataType::Timestamp(to, zone)) => from <= to && own == zone,
        _ => {
            (from.is_integer() || !to.is_integer())
                && digits(from).zip(digits(to)).is_some_and(|(from, to)| from.0 <= to.0 && from.1 <= to.1)
        }
    }
}

impl CatalogChange {
    pub(super) fn alter_column(&mut self, object: &CatalogObject, old: &OpenTable, change: TableChange) -> Result<()> {
        let mut edit =
            TableEdit { before: self.objects.clone(), object: object.clone(), old, definition: old.definition.clone() };
        if old.is_zipper()
            && matches!(
                change,
                TableChange::DropColumn { .. } | TableChange::RenameColumn { .. } | TableChange::SetType { .. }
            )
        {
            return Err(SqlError::unsupported("dropping, renaming or widening a column of a zipper table"));
        }
        match change {
            TableChange::AddColumn { column, comment, if_not_exists } => match edit.check_is_new(&column.name) {
                Ok(()) => self.add_column(edit, column, comment),
                Err(error) => self.skip_or(if_not_exists, error),
            },
            TableChange::DropColumn { column, if_exists, cascade } => match edit.place_of(&column) {
                Ok(place) => self.drop_column(edit, place, cascade),
                Err(error) => self.skip_or(if_exists, error),
            },
            TableChange::RenameColumn { column, to } => self.rename_column(edit.place_of(&column)?, edit, to),
            TableChange::SetType { column, data_type } => self.set_type(edit.place_of(&column)?, edit, data_type),
            TableChange::SetRequired { column, is_required } => {
                self.set_required(edit.place_of(&column)?, edit, is_required)
            }
            TableChange::SetDefault { column, default } => {
                edit.check_no_writer(&format!("change the default of column \"{column}\""), |given| {
                    !given.contains(&column)
                })?;
                let place = edit.place_of(&column)?;
                let mut changed = edit.definition.columns[place].clone();
                stored_parts(&mut changed)?;
                changed.traits.default = default;
                changed.resolve(self.settings.dialect_for(false))?;
                edit.definition.columns[place].traits = changed.traits;
                self.redefine(edit.object, old, edit.definition)
            }
            TableChange::Options(_) => Err(SqlError::internal("options were taken for a column")),
        }
    }

    fn add_column(
        &mut self,
        mut edit: TableEdit<'_>,
        mut column: ColumnDefinition,
        comment: Option<String>,
    ) -> Result<()> {
        column.resolve(self.settings.dialect_for(false))?;
        if let ColumnKind::Stored { nullable, .. } = &mut column.kind {
            // The files so far lack the column, so its stored type allows NULL.
            column.traits.is_required = !std::mem::replace(nullable, true);
        }
        if column.traits.is_required || column.traits.default.is_some() {
            edit.check_has_own_rows("NOT NULL or DEFAULT on a new column")?;
            edit.check_no_writer(
                &format!("add a column with NOT NULL or DEFAULT to table \"{}\"", name_of(&edit.object)),
                |_| true,
            )?;
        }
        comment.iter().try_for_each(|it| check_comment(it))?;
        edit.object.comments.extend(comment.map(|text| (column.name.clone(), text)));
        edit.definition.add_column(column)?;
        self.redefine(edit.object, edit.old, edit.definition)
    }

    /// The dependents for which a staged change to a column matters.
    fn readers_of(&self, edit: &TableEdit<'_>, stored: &str, spares_views: bool) -> Vec<Arc<CatalogObject>> {
        self.affected(&edit.before, edit.object.id, |dependent, outline| {
            !(spares_views && matches!(dependent.body, ObjectBody::View(_)))
                && outline.columns.as_ref().is_none_or(|it| it.contains(stored))
        })
    }

    fn drop_column(&mut self, mut edit: TableEdit<'_>, place: usize, cascade: bool) -> Result<()> {
        let what = format!(
            "column \"{}\" of table \"{}\"",
            edit.definition.columns[place].shown_name(),
            name_of(&edit.object)
        );
        edit.check_stands_alone(place, &format!("drop {what}"), false)?;
        let column = edit.definition.columns.remove(place);
        edit.definition.dropped_columns.extend(edit.old.managed().map(|_| column.name.clone()));
        edit.object.comments.remove(column.shown_name());
        self.redefine(edit.object.clone(), edit.old, edit.definition.clone())?;
        self.rewrite_dependents(&edit.before, &edit.object, &ReferenceChange::DroppedColumn(place))?;
        let mut users = self.readers_of(&edit, &column.name, false);
        users.extend(self.objects.catalog.dependents(users.iter().map(|it| it.id)));
        self.check_cascade(&what, &users, cascade)?;
        self.remove(users, None)
    }

    fn rename_column(&mut self, place: usize, mut edit: TableEdit<'_>, to: String) -> Result<()> {
        edit.check_is_new(&to)?;
        let names: Vec<_> = edit.definition.columns[..=place].iter().map(|it| it.shown_name().clone()).collect();
        let (from, stored) = (&names[place], edit.definition.columns[place].name.clone());
        let change = format!("rename column \"{from}\" of table \"{}\"", name_of(&edit.object));
        edit.definition.columns[place].traits.shown_name = Some(to.clone());
        let is_external = edit.old.managed().is_none();
        if is_external {
            // A connector finds its fields by their names, so the column then reads another field.
            edit.check_no_writer(&change, |_| true)?;
            edit.definition.columns[place].spellings.clear();
            edit.definition = edit.definition.as_shown()?;
        }
        if let Some(text) = edit.object.comments.remove(from) {
            edit.object.comments.insert(to.clone(), text);
        }
        self.redefine(edit.object.clone(), edit.old, edit.definition.clone())?;
        for (job, _) in edit.writers() {
            let mut job = CatalogObject::clone(job);
            if let ObjectBody::Job(record) = &mut job.body {
                record
                    .inserts_mut()
                    .filter(|it| it.table == edit.object.id)
                    .flat_map(|it| &mut it.columns)
                    .filter(|it| *it == from)
                    .for_each(|it| it.clone_from(&to));
            }
            self.restate(job)?;
        }
        self.rewrite_dependents(&edit.before, &edit.object, &ReferenceChange::RenamedColumn(&names))?;
        let users = if is_external {
            self.readers_of(&edit, &stored, true)
        } else {
            self.affected(&edit.before, edit.object.id, |_, _| false)
        };
        self.without_automatic(users)?.first().map_or(Ok(()), |it| Err(needed_by(&change, it)))
    }

    fn set_type(&mut self, place: usize, mut edit: TableEdit<'_>, data_type: String) -> Result<()> {
        let mut column = edit.definition.columns[place].clone();
        *stored_parts(&mut column)?.0 = data_type;
        column.resolve(self.settings.dialect_for(false))?;
        if column.kind == edit.definition.columns[place].kind {
            return Ok(());
        }
        edit.definition.columns[place].kind = column.kind.clone();
        let (schema, change) =
            (edit.definition.stored_schema()?, format!("change the type of column \"{}\"", column.shown_name()));
        let (from, to) = (
            edit.old.schema.field_with_name(&column.name)?.data_type(),
            schema.field_with_name(&column.name)?.data_type(),
        );
        if edit.old.managed().is_some() && !widens(from, to) {
            return Err(SqlError::unsupported(format!(
                "changing a column from {} to {}",
                type_name(from),
                type_name(to)
            ))
            .with_hint("A type can only be widened. Add a column, UPDATE it, and drop the old one."));
        }
        edit.check_stands_alone(place, &change, true)?;
        edit.check_no_writer(&change, |given| given.contains(column.shown_name()))?;
        self.redefine(edit.object.clone(), edit.old, edit.definition.clone())?;
        // This is Postgres's SQLSTATE.
        let refusal =
            |it: &Arc<CatalogObject>| SqlError { state: SqlState::FeatureNotSupported, ..needed_by(&change, it) };
        self.without_automatic(self.readers_of(&edit, &column.name, false))?.first().map(refusal).map_or(Ok(()), Err)
    }

    fn set_required(&mut self, place: usize, mut edit: TableEdit<'_>, is_required: bool) -> Result<()> {
        let (stored, shown) =
            (edit.definition.columns[place].name.clone(), edit.definition.columns[place].shown_name().clone());
        stored_parts(&mut edit.definition.columns[place])?;
        if edit.old.requires(&stored) == is_required {
            return Ok(());
        }
        let change = format!("change NOT NULL of column \"{shown}\"");
        edit.check_has_own_rows("changing NOT NULL")?;
        edit.check_no_writer(&change, |_| true)?;
        if edit.definition.primary_key.contains(&stored) {
            return Err(SqlState::InvalidTableDefinition.error(format!("column \"{shown}\" is in the PRIMARY KEY")));
        }
        let column = &mut edit.definition.columns[place];
        column.traits.is_required = is_required;
        let was_nullable = std::mem::replace(stored_parts(column)?.1, true);
        self.redefine(edit.object.clone(), edit.old, edit.definition.clone())?;
        // A running plan may count on there being no NULL.
        let users = if was_nullable { Vec::new() } else { self.readers_of(&edit, &stored, true) };
        self.without_automatic(users)?.first().map_or(Ok(()), |it| Err(needed_by(&change, it)))
    }
}

/// The type of a stored column, and whether it allows NULL.
fn stored_parts(column: &mut ColumnDefinition) -> Result<(&mut String, &mut bool)> {
    let computed = SqlState::WrongObjectType.error(format!("column \"{}\" is computed", column.shown_name()));
    if let ColumnKind::Stored { data_type, nullable, .. } = &mut column.kind {
        Ok((data_type, nullable))
    } else {
        Err(computed)
    }
}
