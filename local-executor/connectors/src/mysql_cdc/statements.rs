//! What a SQL statement in the binlog means for the followed table. Row events identify columns by position, so ALTER
//! TABLE is parsed to track the positions.

use datafusion::sql::sqlparser::dialect::MySqlDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer, TokenizerError, Whitespace};
use mysql_async::Conn;

use super::server::MysqlServer;
use super::values::MysqlColumn;

pub(super) enum StatementEffect {
    Nothing,
    Begin {
        is_xa: bool,
    },
    Commit,
    Rollback {
        is_whole: bool,
    },
    /// The statement may have changed rows without logging them.
    Unlogged,
    /// The table is altered, and its columns are as they were.
    Indexes,
    /// The job cannot go on. The text says what happened to the table.
    Breaks(String),
    /// The columns have changed. The types of those in `retyped` must be fetched from the server.
    Alters {
        columns: Vec<MysqlColumn>,
        retyped: Vec<String>,
    },
}

pub(super) struct FollowedTable<'a> {
    pub(super) server: &'a MysqlServer,
    folds_case: bool,
    is_mariadb: bool,
}

impl<'a> FollowedTable<'a> {
    pub(super) async fn at(server: &'a MysqlServer, connection: &mut Conn) -> hopgate_types::Result<Self> {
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
struct TokenCursor<'a>(&'a [Token]);

impl<'a> TokenCursor<'a> {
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

    /// Reads a column name, in lower case.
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

    /// Reads a table name, and returns whether it is the followed table.
    fn table(&mut self, schema: &str, ours: &FollowedTable<'_>) -> bool {
        let mut names = [schema, self.exact_name()];
        if let [Token::Period, rest @ ..] = self.0 {
            self.0 = rest;
            names = [names[1], self.exact_name()];
        }
        ours.is_database(names[0]) && ours.same(names[1], &ours.server.table)
    }

    fn mentions(mut self, schema: &str, ours: &FollowedTable<'_>) -> bool {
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
    fn parts(self) -> impl Iterator<Item = TokenCursor<'a>> {
        let mut depth = 0;
        self.0
            .split(move |token| {
                depth += i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen);
                depth == 0 && *token == Token::Comma
            })
            .map(Self)
    }
}

/// The tokens that the server ran, including those in executable comments (`/*! … */`). The server logs such a comment
/// as a plain one if it did not run it.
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
        TokenCursor(&tokens).after("CONSTRAINT").filter(|rest| rest.cascades()).map(|mut rest| rest.exact_name().into())
    })
}

/// Classifies a statement. `schema` is its default database, and `read` are those of `columns` that the job reads.
pub(super) fn meaning(
    sql: &str,
    schema: &str,
    ours: &FollowedTable<'_>,
    columns: &[MysqlColumn],
    read: &[&MysqlColumn],
) -> StatementEffect {
    let tokens = match tokens(sql, ours.is_mariadb) {
        Ok(tokens) => tokens,
        Err(_) if sql.contains(&ours.server.table) => {
            return StatementEffect::Breaks("is named in a statement that cannot be read".into());
        }
        Err(_) => return StatementEffect::Nothing,
    };
    let mut words = TokenCursor(&tokens);
    if words.eat("SET STATEMENT") {
        words = words.after("FOR").unwrap_or(words);
    }
    let breaks =
        |is_so: bool, what: &str| if is_so { StatementEffect::Breaks(what.into()) } else { StatementEffect::Nothing };
    if words.eat("BEGIN") {
        StatementEffect::Begin { is_xa: false }
    } else if words.eat("XA START") {
        StatementEffect::Begin { is_xa: true }
    } else if words.eat_any(&["COMMIT", "XA COMMIT", "XA ROLLBACK"]) {
        StatementEffect::Commit
    } else if words.eat("ROLLBACK") {
        StatementEffect::Rollback { is_whole: words.0.is_empty() }
    } else if words.eat_any(&["INSERT", "UPDATE", "DELETE", "REPLACE", "WITH", "SELECT", "DO"]) {
        // A view, a trigger or a function may lead to the table.
        let names_database =
            words.0.windows(2).any(|it| it[1] == Token::Period && ours.is_database(TokenCursor(it).exact_name()));
        if ours.is_database(schema) || names_database { StatementEffect::Unlogged } else { StatementEffect::Nothing }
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
            true if drops_rows => StatementEffect::Breaks("may have lost rows to ALTER IGNORE".into()),
            true => alteration(words, columns.to_vec(), read).unwrap_or_else(StatementEffect::Breaks),
            false => breaks(
                words.after("WITH TABLE").is_some_and(|mut it| it.table(schema, ours)),
                "was exchanged with a partition",
            ),
        }
    } else {
        StatementEffect::Nothing
    }
}

fn alteration(
    mut words: TokenCursor<'_>,
    mut columns: Vec<MysqlColumn>,
    read: &[&MysqlColumn],
) -> Result<StatementEffect, String> {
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
            let list =
                if let [Token::LParen, list @ .., Token::RParen] = clause.0 { TokenCursor(list) } else { clause };
            for name in list.parts().map(|mut it| it.name()).filter(|name| columns.iter().all(|it| it.name != *name)) {
                moved.push((
                    columns.len() + moved.len(),
                    MysqlColumn { name, declared: String::new(), charset: None, is_required: false },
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
            let is_lossy = |it: &&MysqlColumn| {
                it.name == old && (clause.after("AS").is_some() || !it.survives_being(&clause.data_type()))
            };
            if read.iter().any(is_lossy) {
                return Err(format!("has changed the type of its column \"{old}\""));
            }
            reshapes = true;
            moved.extend(take(&old).map(|(place, column)| (place, MysqlColumn { name, ..column })));
        } else if clause.eat("RENAME") && !clause.eat_any(&NO_COLUMN) {
            return Err("was renamed".into());
        }
        for (place, column) in moved {
            let after = |tail: &[Token]| {
                let mut tail = TokenCursor(tail);
                let name = tail.eat("AFTER").then(|| tail.name())?;
                columns.iter().position(|it| it.name == name).map(|place| place + 1)
            };
            let place = match clause.0.len().checked_sub(2).map(|start| &clause.0[start..]) {
                Some(tail) if let Some(place) = after(tail) => place,
                Some(tail) if TokenCursor(&tail[1..]).eat("FIRST") => 0,
                _ => place,
            };
            retyped.push(column.name.clone());
            columns.insert(place, column);
        }
    }
    Ok(if reshapes { StatementEffect::Alters { columns, retyped } } else { StatementEffect::Indexes })
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use hopgate_formats::OptionReader;

    use super::*;

    fn column(name: &str) -> MysqlColumn {
        MysqlColumn { name: name.into(), declared: "int".into(), charset: None, is_required: false }
    }

    /// The effect of `sql` on the table `shop.orders`, of which the job reads the column `id`.
    fn effect(sql: &str, columns: &[String]) -> StatementEffect {
        let options = [("hostname", "db"), ("username", "u"), ("database-name", "shop"), ("table-name", "orders")];
        let options = options.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        let server = MysqlServer::new(&OptionReader::new("mysql-cdc", &options)).unwrap();
        let table = FollowedTable { server: &server, folds_case: false, is_mariadb: true };
        meaning(sql, "shop", &table, &columns.iter().map(|name| column(name)).collect::<Vec<_>>(), &[&column("id")])
    }

    /// The same statement with other cases, quotes, spaces and comments. Names are marked by `@`.
    fn disguised(rng: &mut Rng, sql: &str) -> String {
        let mut text = String::new();
        for word in sql.split(' ') {
            text += &match word.strip_prefix('@') {
                Some(table @ ("orders" | "other")) if rng.bool() => format!("`shop`.{table}"),
                Some(name) if rng.bool() => format!("`{name}`"),
                Some(name) => name.into(),
                None if rng.bool() => word.to_lowercase(),
                None => word.into(),
            };
            text += rng.choice([" ", " ", "\n\t", " /* DROP COLUMN id, */ ", " -- TRUNCATE orders\n"]).unwrap();
        }
        text
    }

    /// A clause of ALTER TABLE that is harmless to the job. It is applied to `columns`.
    fn random_clause(rng: &mut Rng, columns: &mut Vec<String>, fresh: String) -> String {
        let data_type =
            rng.choice(["INT", "DECIMAL(10,2) NOT NULL", "ENUM('a,b','first')", "TEXT COMMENT 'after id'"]).unwrap();
        let keyword = rng.choice(["", " COLUMN"]).unwrap();
        let unread = rng.choice((0..columns.len()).filter(|place| columns[*place] != "id").collect::<Vec<_>>());
        let (clause, name, place) = match (rng.u8(0..7), unread) {
            (0, _) => {
                return rng
                    .choice(["ADD INDEX i ( @id )", "DROP KEY i", "RENAME INDEX i TO j", "ALGORITHM = COPY"])
                    .unwrap()
                    .into();
            }
            (1, Some(place)) => return format!("DROP{keyword} @{}", columns.remove(place)),
            (2, Some(place)) => {
                return format!("RENAME COLUMN @{} TO @{fresh}", std::mem::replace(&mut columns[place], fresh.clone()));
            }
            (3, Some(place)) => (format!("MODIFY{keyword}"), columns.remove(place), place),
            (4, Some(place)) => (format!("CHANGE{keyword} @{}", columns.remove(place)), fresh, place),
            _ => (format!("ADD{keyword}"), fresh, columns.len()),
        };
        let (position, place) = match (rng.u8(0..3), rng.usize(..columns.len())) {
            (0, _) => (" FIRST".into(), 0),
            (1, other) => (format!(" AFTER @{}", columns[other]), other + 1),
            _ => (String::new(), place),
        };
        columns.insert(place, name.clone());
        format!("{clause} @{name} {data_type}{position}")
    }

    #[test]
    fn columns_keep_their_places_through_any_alterations() {
        for seed in 0..200 {
            let (mut rng, mut expected) = (Rng::with_seed(seed), ["a", "id", "b"].map(String::from).to_vec());
            for round in 0..10 {
                let before = expected.clone();
                let clauses =
                    (0..rng.u8(1..4)).map(|index| random_clause(&mut rng, &mut expected, format!("c{round}_{index}")));
                let clauses = clauses.collect::<Vec<_>>().join(" , ");
                let sql = disguised(&mut rng, &format!("ALTER TABLE @orders {clauses}"));
                let found = match effect(&sql, &before) {
                    StatementEffect::Alters { columns, .. } => columns.into_iter().map(|column| column.name).collect(),
                    StatementEffect::Indexes => before.clone(),
                    _ => panic!("seed {seed}: {sql}"),
                };
                assert_eq!(found, expected, "seed {seed}: {sql}");
                let elsewhere = disguised(&mut rng, &format!("ALTER TABLE @other {clauses}"));
                assert!(matches!(effect(&elsewhere, &before), StatementEffect::Nothing), "seed {seed}: {elsewhere}");
            }
        }
    }

    #[test]
    fn what_loses_rows_or_a_read_column_stops_the_job_however_it_is_spelt() {
        let statements = [
            "TRUNCATE TABLE @orders",
            "DROP TABLE IF EXISTS @other , @orders",
            "RENAME TABLE @orders TO @old",
            "CREATE OR REPLACE TABLE @orders ( @id INT )",
            "ALTER IGNORE TABLE @orders ADD UNIQUE ( @id )",
            "ALTER TABLE @orders ADD @x INT , DROP COLUMN @id",
            "ALTER TABLE @orders CHANGE @id @number INT",
            "ALTER TABLE @orders MODIFY @id TINYINT",
            "ALTER TABLE @orders DROP PARTITION @p",
            "ALTER TABLE @other EXCHANGE PARTITION @p WITH TABLE @orders",
        ];
        let (mut rng, columns) = (Rng::with_seed(0), ["id".to_owned()]);
        for statement in statements.iter().cycle().take(500) {
            let sql = disguised(&mut rng, statement);
            assert!(matches!(effect(&sql, &columns), StatementEffect::Breaks(_)), "{sql}");
            let elsewhere = disguised(&mut rng, &statement.replace("@orders", "@other"));
            assert!(matches!(effect(&elsewhere, &columns), StatementEffect::Nothing), "{elsewhere}");
        }
    }
}
