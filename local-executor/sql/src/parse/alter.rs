//! Reads ALTER of tables, views and projections.

use datafusion::sql::sqlparser::ast::Expr;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use hopgate_types::{Result, SqlError};

use super::access::AccessChange;
use super::create_table::{DeclaredColumn, column, default_expression};
use super::ddl::{checked_type, data_type, kind};
use super::ddl_statement::{DdlStatement, ObjectKind, OptionChanges, ProjectionChange};
use super::folded;
use super::reader::StatementReader;
use super::table_definition::{ColumnKind, TableChange};

pub(super) fn read(reader: &mut StatementReader<'_>) -> Result<DdlStatement> {
    let kind = kind(reader, "ALTER ")?;
    let if_exists = reader.eat("IF EXISTS");
    reader.eat("ONLY");
    let name = reader.name()?;
    if reader.eat("OWNER TO") {
        return Ok(DdlStatement::Access(AccessChange::Owner { kind, name, owner: reader.identifier()? }));
    } else if kind != ObjectKind::Function && reader.eat("RENAME TO") {
        let new = reader.name()?;
        return Ok(DdlStatement::Rename { kind, name, new_name: Some(new.name), new_schema: new.schema, if_exists });
    } else if kind != ObjectKind::Function && reader.eat("SET SCHEMA") {
        return Ok(DdlStatement::Rename {
            kind,
            name,
            new_name: None,
            new_schema: Some(reader.identifier()?),
            if_exists,
        });
    }
    match kind {
        ObjectKind::Table => {
            Ok(DdlStatement::AlterTable { name, changes: reader.list(table_changes)?.concat(), if_exists })
        }
        ObjectKind::Projection => Ok(DdlStatement::AlterProjection { name, change: projection_change(reader)? }),
        ObjectKind::View | ObjectKind::Function | ObjectKind::Job => {
            let kind = kind.to_string().to_uppercase();
            Err(SqlError::unsupported(format!("this ALTER {kind}")).with_hint(format!("Use CREATE OR REPLACE {kind}.")))
        }
    }
}

pub(super) fn option_changes(reader: &mut StatementReader<'_>) -> Result<Option<OptionChanges>> {
    Ok(if reader.eat("SET") {
        Some(reader.options()?.into_iter().map(|(key, value)| (key, Some(value))).collect())
    } else if reader.eat("RESET") {
        Some(reader.in_parentheses(StatementReader::string)?.into_iter().map(|key| (key, None)).collect())
    } else {
        None
    })
}

fn projection_change(reader: &mut StatementReader<'_>) -> Result<ProjectionChange> {
    let changes = [
        ("SUSPEND", ProjectionChange::Suspend),
        ("RESUME", ProjectionChange::Resume),
        ("REFRESH", ProjectionChange::Refresh),
        ("REBUILD", ProjectionChange::Rebuild),
    ];
    let change = option_changes(reader)?.map(ProjectionChange::Options);
    let change = change.or_else(|| changes.into_iter().find(|(word, _)| reader.eat(word)).map(|(_, change)| change));
    change.ok_or_else(|| reader.expected("SUSPEND, RESUME, REFRESH, REBUILD, RENAME TO, SET or RESET"))
}

/// Reads one action. Flink's may name several columns in parentheses.
fn table_changes(reader: &mut StatementReader<'_>) -> Result<Vec<TableChange>> {
    for verb in ["ADD", "DROP", "MODIFY", "RENAME"] {
        let others =
            ["CONSTRAINT", "PRIMARY KEY", "FOREIGN KEY", "UNIQUE", "CHECK", "PARTITION", "WATERMARK", "DISTRIBUTION"];
        if let Some(other) = others.iter().find(|it| reader.at(verb) && reader.has_at(1, it)) {
            return Err(SqlError::unsupported(format!("ALTER TABLE … {verb} {other}")));
        }
    }
    if let Some(options) = option_changes(reader)? {
        Ok(vec![TableChange::Options(options)])
    } else if reader.eat_any(&["ADD COLUMN", "ADD"]) {
        let if_not_exists = reader.eat("IF NOT EXISTS");
        one_or_more(reader, |reader| match column(reader)? {
            DeclaredColumn { key: Some(_), .. } => Err(SqlError::unsupported("adding a PRIMARY KEY")),
            DeclaredColumn { column, comment, .. } => {
                reader.refuse("adding a column ", &["FIRST", "AFTER"])?;
                Ok(TableChange::AddColumn { column, comment, if_not_exists })
            }
        })
    } else if reader.eat_any(&["DROP COLUMN", "DROP"]) {
        let if_exists = reader.eat("IF EXISTS");
        one_or_more(reader, |reader| {
            Ok(TableChange::DropColumn {
                column: reader.identifier()?,
                if_exists,
                cascade: !reader.eat("RESTRICT") && reader.eat("CASCADE"),
            })
        })
    } else if reader.eat_any(&["RENAME COLUMN", "RENAME"]) {
        let column = reader.identifier()?;
        reader.expect("TO")?;
        Ok(vec![TableChange::RenameColumn { column, to: reader.identifier()? }])
    } else if reader.eat_any(&["ALTER COLUMN", "ALTER"]) {
        column_change(reader).map(|it| vec![it])
    } else if reader.eat_flinks("MODIFY") {
        one_or_more(reader, modification).map(|it| it.concat())
    } else {
        Err(reader.expected("ADD, ALTER, DROP, RENAME, SET or RESET"))
    }
}

fn one_or_more<T>(
    reader: &mut StatementReader<'_>,
    mut one: impl FnMut(&mut StatementReader<'_>) -> Result<T>,
) -> Result<Vec<T>> {
    if *reader.peek(0) == Token::LParen { reader.in_parentheses(one) } else { Ok(vec![one(reader)?]) }
}

/// Reads a column of Flink's MODIFY, which declares it anew.
fn modification(reader: &mut StatementReader<'_>) -> Result<[TableChange; 2]> {
    let DeclaredColumn { column, comment, key } = column(reader)?;
    match (column.kind, comment, key, column.traits.default) {
        (ColumnKind::Stored { data_type, nullable, metadata: None }, None, None, None) => Ok([
            TableChange::SetType { column: column.name.clone(), data_type },
            TableChange::SetRequired { column: column.name, is_required: !nullable },
        ]),
        _ => Err(SqlError::unsupported("a MODIFY of more than a column's type and NOT NULL")),
    }
}

fn column_change(reader: &mut StatementReader<'_>) -> Result<TableChange> {
    let column = reader.identifier()?;
    Ok(if reader.eat_any(&["TYPE", "SET DATA TYPE"]) {
        let data_type = data_type(reader)?;
        if reader.eat("USING") {
            let value = match reader.with(Parser::parse_expr)? {
                Expr::Cast { expr, data_type: to, .. } if checked_type(reader, &to)? == data_type => *expr,
                other => other,
            };
            if !matches!(value, Expr::Identifier(name) if folded(&name) == column) {
                return Err(SqlError::unsupported("USING with more than a cast of the column")
                    .with_hint("Add a column, UPDATE it, and drop the old one."));
            }
        }
        TableChange::SetType { column, data_type }
    } else if reader.eat("SET DEFAULT") {
        TableChange::SetDefault { column, default: Some(default_expression(reader)?) }
    } else if reader.eat("DROP DEFAULT") {
        TableChange::SetDefault { column, default: None }
    } else if let Some(is_required) = ["DROP NOT NULL", "SET NOT NULL"].iter().position(|it| reader.eat(it)) {
        TableChange::SetRequired { column, is_required: is_required == 1 }
    } else {
        return Err(reader.expected("TYPE, SET DEFAULT, DROP DEFAULT, SET NOT NULL or DROP NOT NULL"));
    })
}
