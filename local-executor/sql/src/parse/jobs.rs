//! Reads STOP, RESUME, ALTER and DROP JOB.

use hopgate_types::Result;

use super::ddl_statement::{DdlStatement, JobChange};
use super::reader::StatementReader;
use super::statement::Write;
use super::{alter, writes};

pub(super) fn read(reader: &mut StatementReader<'_>) -> Result<Option<DdlStatement>> {
    let (name, change) = if reader.eat("STOP JOB") {
        let name = reader.string()?;
        // A job always stops at a checkpoint, so this clause changes nothing.
        reader.eat("WITH SAVEPOINT");
        reader.refuse("STOP JOB … ", &["WITH DRAIN"])?;
        (name, JobChange::Stop)
    } else if reader.eat("RESUME JOB") {
        (reader.string()?, JobChange::Resume)
    } else if reader.eat("DROP JOB") {
        let if_exists = reader.eat("IF EXISTS");
        (reader.string()?, JobChange::Drop { if_exists })
    } else if reader.eat("ALTER JOB") {
        (reader.string()?, alteration(reader)?)
    } else {
        return Ok(None);
    };
    Ok(Some(DdlStatement::Job { name, change }))
}

fn alteration(reader: &mut StatementReader<'_>) -> Result<JobChange> {
    if let Some(changes) = alter::option_changes(reader)? {
        return Ok(JobChange::Settings(changes));
    }
    reader.expect("AS")?;
    let insert = writes::read(reader)?.filter(Write::can_be_job);
    insert.map(Box::new).map(JobChange::Query).ok_or_else(|| reader.expected("INSERT INTO … SELECT"))
}
