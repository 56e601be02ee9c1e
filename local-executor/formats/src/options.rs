//! Reads a table's options, and notices those that nothing has asked for.

use std::cell::RefCell;
use std::time::Duration;

use encoding_rs::Encoding;
use hopgate_tables::io::Location;
use hopgate_types::time::parse_duration;
use hopgate_types::{OptionMap, Result, SqlError, SqlState, check_options, parse_bool};

pub fn invalid(message: impl Into<String>) -> SqlError {
    SqlState::InvalidParameterValue.error(message)
}

/// Typed access to a table's options. It records each key asked for, so that [`Self::finish`] can reject the others.
pub struct OptionReader<'a> {
    owner: String,
    options: &'a OptionMap,
    known: RefCell<Vec<String>>,
}

impl<'a> OptionReader<'a> {
    pub fn new(connector: &str, options: &'a OptionMap) -> Self {
        Self { owner: format!("the {connector} connector"), options, known: vec![CONNECTOR.into()].into() }
    }

    pub fn get(&self, key: &str) -> Option<&'a str> {
        self.known.borrow_mut().push(key.into());
        self.options.get(key).map(String::as_str)
    }

    pub fn required(&self, key: &str) -> Result<&'a str> {
        let missing = || invalid(format!("{} needs the option \"{key}\"", self.owner));
        self.get(key).ok_or_else(|| match missing().suggesting(key, self.options.keys().map(String::as_str)) {
            SqlError { hint: Some(_), .. } => missing().with_hint("One of those that are given may be misspelt."),
            error => error,
        })
    }

    /// The location given by the option `path` and the S3 options.
    pub fn location(&self) -> Result<Location> {
        Location::parse(self.required("path")?, &|key| self.get(key))
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        self.get(key).map_or(Ok(false), |value| parse_bool(key, value))
    }

    pub fn duration(&self, key: &str) -> Result<Option<Duration>> {
        self.get(key).map(|value| parse_duration(key, value)).transpose()
    }

    pub fn number<T: std::str::FromStr>(&self, key: &str) -> Result<Option<T>> {
        let parse = |value: &str| {
            value.trim().parse().map_err(|_| invalid(format!("the option \"{key}\" must be a whole number")))
        };
        self.get(key).map(parse).transpose()
    }

    /// The character set that an option names. `None` is UTF-8.
    pub fn charset(&self, key: &str) -> Result<Option<&'static Encoding>> {
        let find = |label: &str| {
            Encoding::for_label_no_replacement(label.as_bytes())
                .ok_or_else(|| invalid(format!("unknown charset \"{label}\"")))
        };
        Ok(self.get(key).map(find).transpose()?.filter(|charset| *charset != encoding_rs::UTF_8))
    }

    pub fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let choose = |value: &str| {
            choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value)).map(|(_, choice)| *choice).ok_or_else(
                || {
                    let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
                    invalid(format!("invalid value for \"{key}\": \"{value}\""))
                        .with_hint(format!("It can be {}.", names.join(", ")))
                },
            )
        };
        self.get(key).map(choose).transpose()
    }

    /// The options whose keys begin with `prefix`, with that prefix removed.
    pub fn under(&self, prefix: &str) -> Vec<(&'a str, &'a str)> {
        self.options.keys().filter_map(|key| Some((key.strip_prefix(prefix)?, self.get(key)?))).collect()
    }

    pub fn finish(self) -> Result<()> {
        check_options(&self.owner, self.options, &self.known.borrow().iter().map(String::as_str).collect::<Vec<_>>())
    }
}

/// The option that makes a table external.
pub const CONNECTOR: &str = "connector";
