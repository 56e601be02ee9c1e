//! Reads the statements about roles and privileges.

use datafusion::sql::sqlparser::tokenizer::Token;
use hopgate_types::{PartialName, Result, SqlError, SqlState};

use super::connection::{assignment, setting};
use super::ddl_statement::{ObjectKind, OptionChanges};
use super::reader::StatementReader;

#[derive(Debug, Clone)]
pub enum AccessChange {
    CreateRole {
        name: String,
        options: Vec<RoleOption>,
        if_not_exists: bool,
    },
    /// No name means the connection's own role.
    AlterRole {
        name: Option<String>,
        options: Vec<RoleOption>,
    },
    DropRoles {
        names: Vec<String>,
        if_exists: bool,
    },
    /// GRANT or REVOKE. An empty `privileges` means ALL.
    Privileges {
        is_granted: bool,
        privileges: Vec<Privilege>,
        on: Grantable,
        roles: Vec<String>,
    },
    Membership {
        is_granted: bool,
        groups: Vec<String>,
        roles: Vec<String>,
    },
    Owner {
        kind: ObjectKind,
        name: PartialName,
        owner: String,
    },
}

#[derive(Clone)]
pub enum RoleOption {
    Login(bool),
    Superuser(bool),
    Password(Option<String>),
    /// For this limit and the next two, `None` means the default.
    ConnectionLimit(Option<u32>),
    QueryLimit(Option<u32>),
    QueueLimit(Option<u32>),
    InRoles(Vec<String>),
    Settings(OptionChanges),
    ResetAll,
}

/// Prints no fields, so that a password is never shown.
impl std::fmt::Debug for RoleOption {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("RoleOption")
    }
}

#[derive(Debug, Clone)]
pub enum Grantable {
    Tables(Vec<PartialName>),
    /// The tables and views that these schemas hold now.
    TablesIn(Vec<String>),
    Schemas(Vec<String>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Privilege {
    Select,
    Insert,
    Update,
    Delete,
    Truncate,
    Usage,
    Create,
}

impl Privilege {
    pub const ON_TABLES: [Self; 5] = [Self::Select, Self::Insert, Self::Update, Self::Delete, Self::Truncate];
    pub const ON_SCHEMAS: [Self; 2] = [Self::Usage, Self::Create];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::ON_TABLES.into_iter().chain(Self::ON_SCHEMAS)
    }

    /// The privilege's keyword, which is also how the catalog stores it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Select => "SELECT",
            Self::Insert => "INSERT",
            Self::Update => "UPDATE",
            Self::Delete => "DELETE",
            Self::Truncate => "TRUNCATE",
            Self::Usage => "USAGE",
            Self::Create => "CREATE",
        }
    }
}

pub(super) fn read(reader: &mut StatementReader<'_>) -> Result<Option<AccessChange>> {
    if reader.at("ALTER DEFAULT PRIVILEGES") {
        return Err(SqlError::unsupported("ALTER DEFAULT PRIVILEGES")
            .with_hint("GRANT SELECT ON SCHEMA s TO r holds for the tables that are created later too."));
    }
    let is_user = reader.at("CREATE USER");
    Ok(Some(if reader.eat_any(&["CREATE ROLE", "CREATE USER"]) {
        let if_not_exists = reader.eat("IF NOT EXISTS");
        let name = reader.identifier()?;
        let options = [is_user.then_some(RoleOption::Login(true)).into_iter().collect(), options(reader)?].concat();
        AccessChange::CreateRole { name, options, if_not_exists }
    } else if reader.eat_any(&["ALTER ROLE", "ALTER USER"]) {
        let is_own = reader.eat_any(&["CURRENT_USER", "CURRENT_ROLE", "SESSION_USER"]);
        let name = if is_own { None } else { Some(reader.identifier()?) };
        AccessChange::AlterRole { name, options: changes(reader)? }
    } else if reader.eat_any(&["DROP ROLE", "DROP USER"]) {
        let if_exists = reader.eat("IF EXISTS");
        AccessChange::DropRoles { names: reader.list(StatementReader::identifier)?, if_exists }
    } else if reader.eat("GRANT") {
        grant(reader, true)?
    } else if reader.eat("REVOKE") {
        grant(reader, false)?
    } else {
        return Ok(None);
    }))
}

fn changes(reader: &mut StatementReader<'_>) -> Result<Vec<RoleOption>> {
    reader.refuse("ALTER ROLE … ", &["RENAME", "IN DATABASE"])?;
    let changed: OptionChanges = if reader.eat("RESET ALL") {
        return Ok(vec![RoleOption::ResetAll]);
    } else if reader.eat("RESET") {
        [(setting(reader)?, None)].into()
    } else if !reader.eat("SET") {
        return options(reader);
    } else if *reader.peek(0) == Token::LParen {
        reader.options()?.into_iter().map(|(key, value)| (key, Some(value))).collect()
    } else {
        [assignment(reader)?].into()
    };
    Ok(vec![RoleOption::Settings(changed)])
}

fn options(reader: &mut StatementReader<'_>) -> Result<Vec<RoleOption>> {
    let flags = [
        ("LOGIN", RoleOption::Login(true)),
        ("NOLOGIN", RoleOption::Login(false)),
        ("SUPERUSER", RoleOption::Superuser(true)),
        ("NOSUPERUSER", RoleOption::Superuser(false)),
    ];
    let limit = |reader: &mut StatementReader<'_>, least: i64| match reader.integer()? {
        -1 => Ok(None),
        limit if (least..=1_000_000).contains(&limit) => Ok(Some(limit as u32)),
        _ => Err(SqlState::InvalidParameterValue
            .error(format!("this limit is from {least} to 1000000, or -1 for the default"))),
    };
    reader.eat("WITH");
    let mut options = Vec::new();
    while *reader.peek(0) != Token::EOF {
        // These options are already true of every role.
        if reader.eat_any(&["INHERIT", "NOCREATEDB", "NOCREATEROLE", "NOREPLICATION", "NOBYPASSRLS"]) {
            continue;
        }
        let others = ["CREATEDB", "CREATEROLE", "NOINHERIT", "REPLICATION", "BYPASSRLS", "VALID UNTIL"];
        reader.refuse("a role's ", &others)?;
        options.push(if let Some((_, flag)) = flags.iter().find(|(word, _)| reader.eat(word)) {
            flag.clone()
        } else if reader.eat_any(&["PASSWORD", "ENCRYPTED PASSWORD"]) {
            RoleOption::Password(if reader.eat("NULL") { None } else { Some(password(reader)?) })
        } else if reader.eat("CONNECTION LIMIT") {
            RoleOption::ConnectionLimit(limit(reader, 0)?)
        } else if reader.eat("QUERY LIMIT") {
            RoleOption::QueryLimit(limit(reader, 1)?)
        } else if reader.eat("QUEUE LIMIT") {
            RoleOption::QueueLimit(limit(reader, 0)?)
        } else if reader.eat("IN ROLE") {
            RoleOption::InRoles(reader.list(StatementReader::identifier)?)
        } else {
            return Err(reader.expected("LOGIN, SUPERUSER, PASSWORD, IN ROLE, or CONNECTION, QUERY or QUEUE LIMIT"));
        });
    }
    Ok(options)
}

/// Reads a password. A syntax error does not quote the text, which may be the password.
fn password(reader: &mut StatementReader<'_>) -> Result<String> {
    let message = "syntax error: expected the password, in single quotes".into();
    reader.string().map_err(|error| SqlError { message, ..error })
}

fn grant(reader: &mut StatementReader<'_>, is_granted: bool) -> Result<AccessChange> {
    reader.refuse("the privilege ", &["CONNECT", "EXECUTE", "REFERENCES", "TEMP", "TEMPORARY", "TRIGGER"])?;
    reader.refuse("REVOKE ", &["GRANT OPTION", "ADMIN OPTION"])?;
    let privileges = if reader.eat_any(&["ALL PRIVILEGES", "ALL"]) {
        Vec::new()
    } else if Privilege::all().any(|it| reader.at(it.word())) {
        reader.list(|reader| {
            Privilege::all().find(|it| reader.eat(it.word())).ok_or_else(|| reader.expected("a privilege"))
        })?
    } else {
        let groups = reader.list(StatementReader::identifier)?;
        return Ok(AccessChange::Membership { is_granted, groups, roles: grantees(reader, is_granted)? });
    };
    if *reader.peek(0) == Token::LParen {
        return Err(SqlError::unsupported("a privilege on columns").with_hint("Grant SELECT on a view of them."));
    }
    reader.expect("ON")?;
    let on = if reader.eat_any(&["ALL TABLES IN SCHEMA", "ALL TABLES IN DATABASE"]) {
        Grantable::TablesIn(reader.list(StatementReader::identifier)?)
    } else if reader.eat_any(&["SCHEMA", "DATABASE"]) {
        Grantable::Schemas(reader.list(StatementReader::identifier)?)
    } else {
        reader.eat_any(&["TABLE", "VIEW", "PROJECTION"]);
        Grantable::Tables(reader.list(StatementReader::name)?)
    };
    Ok(AccessChange::Privileges { is_granted, privileges, on, roles: grantees(reader, is_granted)? })
}

fn grantees(reader: &mut StatementReader<'_>, is_granted: bool) -> Result<Vec<String>> {
    reader.expect(if is_granted { "TO" } else { "FROM" })?;
    let roles = reader.list(StatementReader::identifier)?;
    reader.refuse("", &["WITH GRANT OPTION", "WITH ADMIN OPTION"])?;
    // Nobody can pass a privilege on, so there is nothing to cascade to.
    reader.eat_any(&["CASCADE", "RESTRICT"]);
    Ok(roles)
}
