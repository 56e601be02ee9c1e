//! Reads a table's options, and notices those that nothing has asked for.

use std::cell::RefCell;
use std::time::Duration;

use hopgate_tables::Location;
use hopgate_types::time::parse_duration;
use hopgate_types::{Options, Result, SqlError, SqlState, check_options, parse_bool};

pub(crate) fn invalid(message: impl Into<String>) -> SqlError {
    SqlState::InvalidParameterValue.error(message)
}

pub(crate) struct Given<'a> {
    owner: String,
    options: &'a Options,
    known: RefCell<Vec<String>>,
}

impl<'a> Given<'a> {
    pub(crate) fn new(connector: &str, options: &'a Options) -> Self {
        Self { owner: format!("the {connector} connector"), options, known: vec![crate::CONNECTOR.into()].into() }
    }

    pub(crate) fn get(&self, key: &str) -> Option<&'a str> {
        self.known.borrow_mut().push(key.into());
        self.options.get(key).map(String::as_str)
    }

    pub(crate) fn required(&self, key: &str) -> Result<&'a str> {
        let missing = || invalid(format!("{} needs the option \"{key}\"", self.owner));
        self.get(key).ok_or_else(|| match missing().suggesting(key, self.options.keys().map(String::as_str)) {
            SqlError { hint: Some(_), .. } => missing().with_hint("One of those that are given may be misspelt."),
            error => error,
        })
    }

    /// The option `path`, with those for S3.
    pub(crate) fn location(&self) -> Result<Location> {
        Location::parse(self.required("path")?, &|key| self.get(key))
    }

    pub(crate) fn flag(&self, key: &str) -> Result<bool> {
        self.get(key).map_or(Ok(false), |value| parse_bool(key, value))
    }

    pub(crate) fn duration(&self, key: &str) -> Result<Option<Duration>> {
        self.get(key).map(|value| parse_duration(key, value)).transpose()
    }

    pub(crate) fn number<T: std::str::FromStr>(&self, key: &str) -> Result<Option<T>> {
        let parse = |value: &str| {
            value.trim().parse().map_err(|_| invalid(format!("the option \"{key}\" must be a whole number")))
        };
        self.get(key).map(parse).transpose()
    }

    pub(crate) fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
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

    /// The options whose keys begin so, without that beginning.
    pub(crate) fn under(&self, prefix: &str) -> Vec<(&'a str, &'a str)> {
        self.options.keys().filter_map(|key| Some((key.strip_prefix(prefix)?, self.get(key)?))).collect()
    }

    pub(crate) fn finish(self) -> Result<()> {
        check_options(&self.owner, self.options, &self.known.borrow().iter().map(String::as_str).collect::<Vec<_>>())
    }
}
