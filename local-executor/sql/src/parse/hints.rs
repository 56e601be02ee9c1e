//! Reads `/*+ OPTIONS('key' = 'value', …) */` and `/*+ LOOKUP(…) */`. A hint that cannot be used raises a notice.

use datafusion::sql::sqlparser::tokenizer::{Location, Token};
use hopgate_types::{Notice, OptionMap, PartialName, Result, SqlError, check_options, nearest, parse_bool};

use super::read_whole;
use super::tokens::HintText;
use crate::Settings;
use crate::settings::{DELAY_JOIN, HINT_KEYS, SUB_QUERY, jobs};

/// The hints of a statement. Wherever a hint is written, it applies to the whole statement, except for a table's
/// options.
#[derive(Debug, Clone, Default)]
pub struct Hints {
    options: Vec<(String, String)>,
    lookups: Vec<OptionMap>,
    pub tables: Vec<TableHint>,
    /// The number of `sub-query` hints.
    pub(super) marks: usize,
    pub notices: Vec<Notice>,
}

/// Options for one mention of a table, from a hint right after its name.
#[derive(Debug, Clone)]
pub struct TableHint {
    pub name: PartialName,
    pub options: OptionMap,
    /// Where the last part of that name begins.
    pub(crate) place: Location,
}

impl Hints {
    /// `tables` has each table that the statement names, with the place of the last part of its name.
    pub(super) fn read(comments: &[HintText], tables: &[(PartialName, Location)]) -> Result<Self> {
        let mut hints = Self::default();
        for HintText { text: comment, follows } in comments {
            let table = tables.iter().find(|it| it.1 == *follows);
            match read_comment(comment) {
                Ok(found) => found.into_iter().try_for_each(|(name, options)| hints.add(&name, options, table))?,
                Err(error) if table.is_some() && comment.to_lowercase().contains("options") => {
                    return Err(SqlError { position: None, ..error }.within("the OPTIONS hint"));
                }
                Err(error) if comment.to_lowercase().contains("lookup") => {
                    return Err(SqlError { position: None, ..error }.within("the LOOKUP hint"));
                }
                Err(error) => hints.ignore(format!("the hint /*+{comment}*/ was ignored"), Some(error.message), None),
            }
        }
        Ok(hints)
    }

    fn add(&mut self, name: &str, options: OptionMap, table: Option<&(PartialName, Location)>) -> Result<()> {
        if name == "lookup" {
            return check_lookup(&options).map(|()| self.lookups.push(options));
        }
        if name != "options" {
            self.ignore(
                format!("the unknown hint {} was ignored", name.to_uppercase()),
                None,
                nearest(name, ["OPTIONS", "LOOKUP"]),
            );
        }
        let mut own = OptionMap::new();
        for (key, value) in options {
            let valid = match key.as_str() {
                SUB_QUERY => parse_bool(&key, &value).map(|marks| self.marks += usize::from(marks)),
                known if HINT_KEYS.contains(&known) => {
                    Settings::default().set(known, &value).map(|()| self.options.push((key.clone(), value)))
                }
                unknown => {
                    let suggestion =
                        HINT_KEYS.into_iter().find(|it| it.ends_with(unknown)).or(nearest(unknown, HINT_KEYS));
                    // Flink lets such a hint change what a table reads, so to ignore it could change the answer.
                    if suggestion.is_none() && !unknown.starts_with("table.optimizer.") {
                        let misplaced = || {
                            SqlError::unsupported(format!("the option \"{key}\" in this hint"))
                                .with_hint("A table's options go right after its name, in FROM or after INSERT INTO.")
                        };
                        table.ok_or_else(misplaced)?;
                        own.insert(key, value);
                        continue;
                    }
                    self.ignore(format!("the unknown option \"{key}\" in a hint was ignored"), None, suggestion);
                    Ok(())
                }
            };
            if let Err(error) = valid {
                self.ignore(format!("the hint for \"{key}\" was ignored"), Some(error.message), None);
            }
        }
        if let Some((name, place)) = table.filter(|_| !own.is_empty()) {
            match self.tables.iter_mut().find(|it| it.place == *place) {
                Some(earlier) => earlier.options.extend(own),
                None => self.tables.push(TableHint { name: name.clone(), options: own, place: *place }),
            }
        }
        Ok(())
    }

    pub(super) fn ignore(&mut self, message: String, detail: Option<String>, meant: Option<&str>) {
        let hint = meant.map(|meant| format!("Did you mean \"{meant}\"?"));
        self.notices.push(Notice { detail, hint, ..Notice::new(message) });
    }

    pub fn is_empty(&self) -> bool {
        self.options.is_empty()
            && self.lookups.is_empty()
            && self.tables.is_empty()
            && self.marks == 0
            && self.notices.is_empty()
    }

    /// `settings` with these hints on top.
    pub fn over(&self, settings: &Settings) -> Result<Settings> {
        let mut settings = settings.clone();
        settings.lookups.clone_from(&self.lookups);
        // The outermost hint comes first in the text, and wins.
        self.options.iter().rev().try_for_each(|(key, value)| settings.set(key, value))?;
        Ok(settings)
    }
}

/// Checks a LOOKUP hint. It decides which rows join, so a mistake in it is an error and not a notice.
fn check_lookup(options: &OptionMap) -> Result<()> {
    let keys = jobs::ALL.iter().filter_map(|it| it.0.strip_prefix(DELAY_JOIN));
    // Batches are always looked up in parallel, so Flink's options for async lookups have no effect.
    let keys: Vec<_> = keys.chain(["table", "async", "output-mode", "capacity", "timeout"]).collect();
    check_options("the LOOKUP hint", options, &keys)?;
    options.iter().try_for_each(|(key, value)| jobs::checked(&format!("{DELAY_JOIN}{key}"), value).map(drop))
}

fn read_comment(comment: &str) -> Result<Vec<(String, OptionMap)>> {
    read_whole(comment, |reader| {
        reader.list(|reader| {
            let name = reader.identifier()?;
            if name == "options" || name == "lookup" {
                return Ok((name, reader.options()?));
            }
            if reader.eat_token(&Token::LParen) {
                while !matches!(reader.next(), Token::RParen | Token::EOF) {}
            }
            Ok((name, OptionMap::new()))
        })
    })
}
