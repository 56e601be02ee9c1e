//! What a statement in the binlog means for the table. Rows are logged by their columns' places, so those are tracked.

use datafusion::sql::sqlparser::dialect::MySqlDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer, TokenizerError, Whitespace};
use mysql_async::Conn;

use super::server::Server;
use super::values::Column;

pub(super) enum Meaning {
    Nothing,
    Begin {
        is_xa: bool,
    },
    Commit,
    Rollback {
        is_whole: bool,
    },
    /// It may have changed rows, which the log does not show.
    Unlogged,
    /// The table is altered, and its columns are as they were.
    Indexes,
    /// The table has done this.
    Breaks(String),
    /// The types of those that are `retyped` have to be asked for. It has changed some column.
    Alters {
        columns: Vec<Column>,
        retyped: Vec<String>,
    },
}

pub(super) struct Ours<'a> {
    pub(super) server: &'a Server,
    folds_case: bool,
    is_mariadb: bool,
}

impl<'a> Ours<'a> {
    pub(super) async fn at(server: &'a Server, connection: &mut Conn) -> hopgate_types::Result<Self> {
        Ok(Self {
            server,
            folds_case: server.folds_case(connection).await?,
            is_mariadb: server.is_mariadb(connection).await?,
        })
    }

    fn same(&self, given: &str, own: &str) -> bool {
        given == own || self.folds_case && given.to_lowercase() == own.to_lowercase()
    }

    fn is_database(&self, name: &str) -> bool {
        self.same(name, &self.server.database)
    }
}

#[derive(Clone, Copy)]
struct Words<'a>(&'a [Token]);

impl<'a> Words<'a> {
    fn eat(&mut self, words: &str) -> bool {
        let mut rest = self.0.iter();
        let is_next = |word: &str| matches!(rest.next(), Some(Token::Word(it)) if it.quote_style.is_none() && it.value.eq_ignore_ascii_case(word));
        let is_there = words.split(' ').all(is_next);
        if is_there {
            self.0 = rest.as_slice();
        }
        is_there
    }

    fn eat_any(&mut self, choices: &[&str]) -> bool {
        choices.iter().any(|words| self.eat(words))
    }

    /// That of a column.
    fn name(&mut self) -> String {
        self.exact_name().to_lowercase()
    }

    fn exact_name(&mut self) -> &'a str {
        match self.0.split_off_first() {
            Some(Token::Word(word)) => &word.value,
            Some(Token::DoubleQuotedString(name)) => name,
            _ => "",
        }
    }

    /// The type that comes next, as `information_schema` would have it.
    fn data_type(mut self) -> String {
        let mut declared = self.name();
        if let [Token::LParen, ..] = self.0 {
            let length = self.0.iter().position(|it| *it == Token::RParen).map_or(0, |end| end + 1);
            declared.extend(self.0.split_off(..length).into_iter().flatten().map(ToString::to_string));
        }
        declared + if self.eat_any(&["UNSIGNED", "ZEROFILL"]) { " unsigned" } else { "" }
    }

    /// Reads the name of a table, and tells whether it is ours.
    fn table(&mut self, schema: &str, ours: &Ours<'_>) -> bool {
        let mut names = [schema, self.exact_name()];
        if let [Token::Period, rest @ ..] = self.0 {
            self.0 = rest;
            names = [names[1], self.exact_name()];
        }
        ours.is_database(names[0]) && ours.same(names[1], &ours.server.table)
    }

    fn mentions(mut self, schema: &str, ours: &Ours<'_>) -> bool {
        std::iter::from_fn(|| (!self.0.is_empty()).then(|| self.table(schema, ours))).any(|is_ours| is_ours)
    }

    /// What follows these words, wherever they are.
    fn after(self, words: &str) -> Option<Self> {
        (0..self.0.len()).map(|start| Self(&self.0[start..])).find_map(|mut rest| rest.eat(words).then_some(rest))
    }

    fn cascades(self) -> bool {
        self.after("REFERENCES").is_some_and(|rest| ["CASCADE", "SET NULL"].iter().any(|it| rest.after(it).is_some()))
    }

    /// The parts between the commas that are in no parentheses.
    fn parts(self) -> impl Iterator<Item = Words<'a>> {
        let mut depth = 0;
        self.0
            .split(move |token| {
                depth += i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen);
                depth == 0 && *token == Token::Comma
            })
            .map(Self)
    }
}

/// Those that the server has run, which some within comments are. It logs the others' comments as plain ones.
fn tokens(sql: &str, is_mariadb: bool) -> Result<Vec<Token>, TokenizerError> {
    let mut all = Vec::new();
    for token in Tokenizer::new(&MySqlDialect {}, sql).tokenize()? {
        match token {
            Token::Whitespace(Whitespace::MultiLineComment(comment)) => {
                let code = comment.strip_prefix('!').or(comment.strip_prefix("M!").filter(|_| is_mariadb));
                let code = code.unwrap_or_default().trim_start_matches(|it: char| it.is_ascii_digit());
                let within = Tokenizer::new(&MySqlDialect {}, code).tokenize()?;
                all.extend(within.into_iter().filter(|it| !matches!(it, Token::Whitespace(_) | Token::SemiColon)));
            }
            Token::Whitespace(_) | Token::SemiColon => {}
            word => all.push(word),
        }
    }
    Ok(all)
}

/// The name of a foreign key by which another table changes this one, from what SHOW CREATE TABLE gives.
pub(super) fn cascading_key(created: &str) -> Option<String> {
    let mut keys = created.lines().filter(|line| line.trim_start().starts_with("CONSTRAINT"));
    keys.find_map(|line| {
        let tokens = tokens(line, false).ok()?;
        Words(&tokens).after("CONSTRAINT").filter(|rest| rest.cascades()).map(|mut rest| rest.exact_name().into())
    })
}

/// `schema` is the statement's default. `read` are those of `columns` that the job reads.
pub(super) fn meaning(sql: &str, schema: &str, ours: &Ours<'_>, columns: &[Column], read: &[&Column]) -> Meaning {
    let tokens = match tokens(sql, ours.is_mariadb) {
        Ok(tokens) => tokens,
        Err(_) if sql.contains(&ours.server.table) => {
            return Meaning::Breaks("is named in a statement that cannot be read".into());
        }
        Err(_) => return Meaning::Nothing,
    };
    let mut words = Words(&tokens);
    if words.eat("SET STATEMENT") {
        words = words.after("FOR").unwrap_or(words);
    }
    let breaks = |is_so: bool, what: &str| if is_so { Meaning::Breaks(what.into()) } else { Meaning::Nothing };
    if words.eat("BEGIN") {
        Meaning::Begin { is_xa: false }
    } else if words.eat("XA START") {
        Meaning::Begin { is_xa: true }
    } else if words.eat_any(&["COMMIT", "XA COMMIT", "XA ROLLBACK"]) {
        Meaning::Commit
    } else if words.eat("ROLLBACK") {
        Meaning::Rollback { is_whole: words.0.is_empty() }
    } else if words.eat_any(&["INSERT", "UPDATE", "DELETE", "REPLACE", "WITH", "SELECT", "DO"]) {
        // A view, a trigger or a function may lead to the table.
        let names_database =
            words.0.windows(2).any(|it| it[1] == Token::Period && ours.is_database(Words(it).exact_name()));
        if ours.is_database(schema) || names_database { Meaning::Unlogged } else { Meaning::Nothing }
    } else if words.eat_any(&["DROP DATABASE", "DROP SCHEMA", "CREATE OR REPLACE DATABASE", "CREATE OR REPLACE SCHEMA"])
    {
        words.eat("IF EXISTS");
        breaks(ours.is_database(words.exact_name()), "was dropped with its database")
    } else if words.eat("CREATE OR REPLACE TABLE") {
        breaks(words.table(schema, ours), "was replaced")
    } else if words.eat("TRUNCATE") {
        breaks(words.mentions(schema, ours), "was truncated")
    } else if words.eat_any(&["DROP TABLE", "RENAME TABLE", "RENAME TABLES"]) {
        breaks(words.mentions(schema, ours), "was dropped or renamed")
    } else if words.eat("ALTER") {
        let drops_rows = [words.eat("ONLINE"), words.eat("IGNORE")][1];
        let is_table = [words.eat("TABLE"), words.eat("IF EXISTS")][0];
        match is_table && words.table(schema, ours) {
            true if drops_rows => Meaning::Breaks("may have lost rows to ALTER IGNORE".into()),
            true => alteration(words, columns.to_vec(), read).unwrap_or_else(Meaning::Breaks),
            false => breaks(
                words.after("WITH TABLE").is_some_and(|mut it| it.table(schema, ours)),
                "was exchanged with a partition",
            ),
        }
    } else {
        Meaning::Nothing
    }
}

fn alteration(mut words: Words<'_>, mut columns: Vec<Column>, read: &[&Column]) -> Result<Meaning, String> {
    const NO_COLUMN: [&str; 10] =
        ["CHECK", "CONSTRAINT", "FOREIGN", "FULLTEXT", "INDEX", "KEY", "PARTITION", "PRIMARY", "SPATIAL", "UNIQUE"];
    const REPLACING: [&str; 7] =
        ["DROP PARTITION", "TRUNCATE", "EXCHANGE", "DISCARD", "IMPORT", "CONVERT", "ADD SYSTEM VERSIONING"];
    let (mut retyped, mut reshapes, is_read) = (Vec::new(), false, |name: &str| read.iter().any(|it| it.name == name));
    if !words.eat("NOWAIT") && words.eat("WAIT") {
        words.name();
    }
    for mut clause in words.parts() {
        let mut moved = Vec::new();
        let mut take = |name: &str| {
            Some(columns.iter().position(|it| it.name == name)?).map(|place| (place, columns.remove(place)))
        };
        if clause.eat_any(&REPLACING) {
            return Err("has had its rows replaced, which the binlog does not show".into());
        } else if clause.cascades() {
            return Err("has got a foreign key that cascades, which the binlog does not show".into());
        } else if clause.eat("ADD") && !clause.eat_any(&NO_COLUMN) {
            ["COLUMN", "IF NOT EXISTS"].into_iter().for_each(|word| _ = clause.eat(word));
            reshapes = true;
            let list = if let [Token::LParen, list @ .., Token::RParen] = clause.0 { Words(list) } else { clause };
            for name in list.parts().map(|mut it| it.name()).filter(|name| columns.iter().all(|it| it.name != *name)) {
                moved.push((
                    columns.len() + moved.len(),
                    Column { name, declared: String::new(), charset: None, is_required: false },
                ));
            }
        } else if clause.eat("DROP") && !clause.eat_any(&NO_COLUMN) {
            ["COLUMN", "IF EXISTS"].into_iter().for_each(|word| _ = clause.eat(word));
            reshapes = true;
            if let Some((_, gone)) = take(&clause.name()).filter(|(_, it)| is_read(&it.name)) {
                return Err(format!("has lost its column \"{}\"", gone.name));
            }
        } else if let Some(verb) = ["MODIFY", "CHANGE", "RENAME COLUMN"].into_iter().find(|verb| clause.eat(verb)) {
            ["COLUMN", "IF EXISTS"].into_iter().for_each(|word| _ = clause.eat(word));
            let (old, _) = (clause.name(), clause.eat("TO"));
            let name = if verb == "MODIFY" { old.clone() } else { clause.name() };
            if name != old && (is_read(&old) || is_read(&name)) {
                return Err(format!("has renamed its column \"{old}\""));
            }
            let is_lossy = |it: &&Column| {
                it.name == old && (clause.after("AS").is_some() || !it.survives_being(&clause.data_type()))
            };
            if read.iter().any(is_lossy) {
                return Err(format!("has changed the type of its column \"{old}\""));
            }
            reshapes = true;
            moved.extend(take(&old).map(|(place, column)| (place, Column { name, ..column })));
        } else if clause.eat("RENAME") && !clause.eat_any(&NO_COLUMN) {
            return Err("was renamed".into());
        }
        for (place, column) in moved {
            let after = |tail: &[Token]| {
                let mut tail = Words(tail);
                let name = tail.eat("AFTER").then(|| tail.name())?;
                columns.iter().position(|it| it.name == name).map(|place| place + 1)
            };
            let place = match clause.0.len().checked_sub(2).map(|start| &clause.0[start..]) {
                Some(tail) if let Some(place) = after(tail) => place,
                Some(tail) if Words(&tail[1..]).eat("FIRST") => 0,
                _ => place,
            };
            retyped.push(column.name.clone());
            columns.insert(place, column);
        }
    }
    Ok(if reshapes { Meaning::Alters { columns, retyped } } else { Meaning::Indexes })
}
