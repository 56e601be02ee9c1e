//! Reads one statement: decides which kind it is, and reads EXPLAIN and SHOW.

use datafusion::sql::sqlparser::tokenizer::Token;
use hopgate_types::Result;

use super::ddl_statement::{DdlStatement, ObjectKind};
use super::reader::StatementReader;
use super::statement::{ExplainMode, Inspection, Parsed, Show, Statement};
use super::tokens::StatementTokens;
use super::{access, connection, copy, create_table, ddl, jobs, maintenance, materialized, writes};

pub(super) fn read(sql: &str, piece: StatementTokens) -> Result<Parsed> {
    let text = piece.shown(sql);
    let mut reader = StatementReader::new(sql, piece);
    let statement = statement(&mut reader)?;
    reader.finish()?;
    Ok(Parsed { text, statement, spelling: reader.spelling })
}

/// Reads the start of a statement set, in either of Flink's forms.
fn statement_set(reader: &mut StatementReader<'_>) -> Result<Option<Statement>> {
    let explains = reader.eat_any(&[
        "EXPLAIN STATEMENT SET BEGIN",
        "EXPLAIN PLAN FOR STATEMENT SET BEGIN",
        "EXPLAIN EXECUTE STATEMENT SET BEGIN",
    ]);
    if !explains && !reader.eat_any(&["BEGIN STATEMENT SET", "EXECUTE STATEMENT SET BEGIN"]) {
        return Ok(None);
    }
    Ok(Some(Statement::BeginSet { first: writes::read(reader)?.map(Box::new), explains }))
}

fn statement(reader: &mut StatementReader<'_>) -> Result<Statement> {
    if let Some(start) = statement_set(reader)? {
        return Ok(start);
    }
    if reader.at("EXECUTE INSERT") {
        reader.eat_flinks("EXECUTE");
    }
    if let Some(write) = writes::read(reader)? {
        return Ok(Statement::Write(Box::new(write)));
    }
    if reader.at("SELECT") || reader.at("WITH") || reader.at("VALUES") || *reader.peek(0) == Token::LParen {
        return reader.rows().and_then(create_table::select_into);
    }
    if let Some(statement) = maintenance::read(reader)? {
        return Ok(statement);
    }
    if let Some(statement) = connection::read(reader)? {
        return Ok(statement);
    }
    if let Some(change) = access::read(reader)? {
        return Ok(Statement::Define(DdlStatement::Access(change)));
    }
    if let Some(definition) = jobs::read(reader)? {
        return Ok(Statement::Define(definition));
    }
    if let Some(definition) = materialized::read(reader)? {
        return Ok(Statement::Define(definition));
    }
    if let Some(statement) = ddl::read(reader)? {
        return Ok(statement);
    }
    Ok(if reader.eat("EXPLAIN") {
        explain(reader)?
    } else if reader.eat("COPY") {
        copy::read(reader)?
    } else if reader.eat("SHOW PARTITIONS") {
        Statement::Inspect(reader.name()?, Inspection::Partitions(writes::partition(reader)?.unwrap_or_default()))
    } else if reader.eat("CHECK TABLE") {
        Statement::Inspect(reader.name()?, Inspection::Problems)
    } else if reader.eat("SHOW") {
        Statement::Show(show(reader)?)
    } else if reader.eat_any(&["DESCRIBE", "DESC"]) {
        reader.eat("MATERIALIZED TABLE");
        Statement::Show(Show::Columns(reader.name()?))
    } else {
        reader.refuse("", &["CALL", "EXECUTE", "LISTEN", "LOCK", "PREPARE"])?;
        return Err(reader.expected("a statement"));
    })
}

fn explain(reader: &mut StatementReader<'_>) -> Result<Statement> {
    let mode = if reader.eat("REWRITE") {
        ExplainMode::Rewrite
    } else if reader.eat("ANALYZE") {
        ExplainMode::Analyze
    } else {
        reader.eat("PLAN FOR");
        ExplainMode::Plan
    };
    if mode == ExplainMode::Plan
        && (reader.at("INSERT INTO") || reader.at("APPLY CHANGES"))
        && let Some(insert) = writes::read(reader)?
    {
        return Ok(Statement::ExplainInsert(Box::new(insert)));
    }
    if mode == ExplainMode::Plan && reader.eat("ALTER TABLE") {
        let name = reader.name()?;
        return reader
            .expect("SET")
            .and_then(|()| Ok(Statement::Inspect(name, Inspection::Conversion(reader.options()?))));
    }
    reader.refuse("EXPLAIN of ", &["INSERT", "APPLY", "UPDATE", "DELETE", "MERGE", "CREATE", "ALTER"])?;
    Ok(Statement::Explain(mode, reader.query()?))
}

fn show(reader: &mut StatementReader<'_>) -> Result<Show> {
    Ok(if reader.eat("ALL") {
        Show::Settings
    } else if reader.eat_any(&["DATABASES", "SCHEMAS"]) {
        Show::Schemas
    } else if reader.eat("CREATE") {
        let kind = (!reader.eat("MATERIALIZED TABLE")).then(|| ddl::kind(reader, "SHOW CREATE "));
        Show::Create(kind.transpose()?, reader.name()?)
    } else if reader.eat("MATERIALIZED TABLES") {
        Show::MaterializedTables
    } else if reader.eat("TABLES") {
        Show::Objects(ObjectKind::Table)
    } else if reader.eat("JOBS") {
        Show::Objects(ObjectKind::Job)
    } else if reader.eat("FUNCTIONS") {
        Show::Functions
    } else if reader.eat("USER FUNCTIONS") {
        Show::Objects(ObjectKind::Function)
    } else if reader.eat("VIEWS") {
        Show::Objects(ObjectKind::View)
    } else if reader.eat("PROJECTIONS") {
        Show::Objects(ObjectKind::Projection)
    } else if reader.eat_any(&["COLUMNS FROM", "COLUMNS IN"]) {
        Show::Columns(reader.name()?)
    } else {
        Show::Setting(connection::setting(reader)?)
    })
}
