//! Reads CREATE, ALTER and DROP MATERIALIZED TABLE.

use datafusion::sql::sqlparser::ast::{Expr, Interval};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use hopgate_types::{Result, SqlError, SqlState};

use super::create_table::{read_clauses, read_elements};
use super::ddl::check_no_table_hint;
use super::ddl_statement::DdlStatement;
use super::reader::StatementReader;
use super::table_definition::NewTable;

#[derive(Debug, Clone)]
pub struct MaterializedTable {
    pub table: NewTable,
    pub sql: String,
    /// FRESHNESS, in seconds.
    pub freshness: Option<u64>,
    /// Whether REFRESH_MODE asks for the result of a batch query.
    pub is_full: bool,
    /// The text after the table's name.
    pub declaration: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MaterializedChange {
    Suspend,
    Resume,
    Refresh,
    Drop { if_exists: bool, cascade: bool },
}

pub(super) fn read(reader: &mut StatementReader<'_>) -> Result<Option<DdlStatement>> {
    reader.refuse("", &["CREATE OR ALTER MATERIALIZED TABLE"])?;
    let (name, change) = if reader.eat_flinks("CREATE MATERIALIZED TABLE") {
        return create(reader).map(|it| Some(DdlStatement::CreateMaterializedTable(Box::new(it))));
    } else if reader.eat("ALTER MATERIALIZED TABLE") {
        let changes = [
            ("SUSPEND", MaterializedChange::Suspend),
            ("RESUME", MaterializedChange::Resume),
            ("REFRESH", MaterializedChange::Refresh),
        ];
        let (name, change) = (reader.name()?, changes.into_iter().find(|(word, _)| reader.eat(word)));
        let other = || {
            SqlError::unsupported("this ALTER MATERIALIZED TABLE")
                .with_hint("It takes SUSPEND, RESUME and REFRESH. For the rest, drop it and create it again.")
        };
        reader.refuse("RESUME ", &["WITH"])?;
        // A refresh of the whole table refreshes each partition.
        super::writes::partition(reader)?;
        (name, change.ok_or_else(other)?.1)
    } else if reader.eat("DROP MATERIALIZED TABLE") {
        let (if_exists, name) = (reader.eat("IF EXISTS"), reader.name()?);
        (name, MaterializedChange::Drop { if_exists, cascade: reader.eat("CASCADE") })
    } else {
        return Ok(None);
    };
    Ok(Some(DdlStatement::MaterializedTable { name, change }))
}

fn create(reader: &mut StatementReader<'_>) -> Result<MaterializedTable> {
    let (if_not_exists, name) = (reader.eat("IF NOT EXISTS"), reader.name()?);
    let (mut table, declaration) = (NewTable::named(name, if_not_exists), reader.rest().into());
    if *reader.peek(0) == Token::LParen {
        read_elements(reader, &mut table)?;
    }
    read_clauses(reader, &mut table)?;
    let freshness =
        reader.eat("FRESHNESS").then(|| reader.expect_token(&Token::Eq).and_then(|()| seconds(reader))).transpose()?;
    let mut is_full = false;
    if reader.eat("REFRESH_MODE") {
        reader.expect_token(&Token::Eq)?;
        is_full = reader.eat("FULL") || reader.expect("CONTINUOUS").map(|()| false)?;
    }
    reader.expect("AS")?;
    let (query, sql) = reader.query_with_text()?;
    check_no_table_hint(&query).map(|()| MaterializedTable { table, sql, freshness, is_full, declaration })
}

fn seconds(reader: &mut StatementReader<'_>) -> Result<u64> {
    let units = [("SECOND", 1), ("MINUTE", 60), ("HOUR", 3600), ("DAY", 86_400)];
    let length = match reader.with(Parser::parse_prefix)? {
        Expr::Interval(Interval { value, leading_field: Some(unit), last_field: None, .. }) => {
            let unit = units.iter().find(|(name, _)| unit.to_string().starts_with(name));
            value
                .to_string()
                .trim_matches('\'')
                .parse::<u32>()
                .ok()
                .zip(unit)
                .map(|(count, (_, unit))| u64::from(count) * unit)
        }
        _ => None,
    };
    length.filter(|it| *it > 0).ok_or_else(|| {
        SqlState::InvalidParameterValue.error("FRESHNESS is a positive interval of seconds, minutes, hours or days")
    })
}
