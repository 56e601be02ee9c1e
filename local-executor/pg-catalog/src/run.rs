//! The context of one catalog query: the server, what has been read from it, and an execution budget.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};

use hopgate_types::time::{Nanos, Zone, now};
use hopgate_types::{Result, SqlState};
use regex::{Regex, RegexBuilder};

use crate::ServerView;
use crate::directory::Directory;
use crate::value::CatalogValue;

/// The limit on all rows and values that a query produces, whether or not it keeps them.
const MOST_BYTES: usize = 256 << 20;
const MOST_STEPS: usize = 100_000_000;

pub(crate) type CatalogRow = Rc<[CatalogValue]>;

/// Rows, with an index on each column that has been searched.
#[derive(Default)]
pub(crate) struct IndexedRows {
    pub(crate) rows: Vec<CatalogRow>,
    indexes: RefCell<HashMap<usize, HashMap<CatalogValue, Vec<usize>>>>,
}

impl IndexedRows {
    pub(crate) fn new(rows: Vec<CatalogRow>) -> Rc<Self> {
        Rc::new(Self { rows, indexes: RefCell::default() })
    }

    /// The indexes of the rows that have `value` in `column`.
    pub(crate) fn find(&self, column: usize, value: &CatalogValue) -> Vec<usize> {
        let mut indexes = self.indexes.borrow_mut();
        let index = indexes.entry(column).or_insert_with(|| {
            let mut index = HashMap::<_, Vec<_>>::new();
            self.rows
                .iter()
                .enumerate()
                .for_each(|(place, row)| index.entry(row[column].clone()).or_default().push(place));
            index
        });
        index.get(value).filter(|_| !value.is_null()).cloned().unwrap_or_default()
    }
}

pub(crate) struct CatalogRun<'a> {
    pub(crate) server: &'a dyn ServerView,
    pub(crate) now: Nanos,
    /// The catalogs that have been read.
    pub(crate) tables: RefCell<HashMap<u32, Rc<IndexedRows>>>,
    directory: OnceCell<Directory>,
    patterns: RefCell<HashMap<(String, bool), Rc<Regex>>>,
    abandoned: &'a AtomicBool,
    steps: Cell<usize>,
    bytes: Cell<usize>,
}

impl<'a> CatalogRun<'a> {
    pub(crate) fn new(server: &'a dyn ServerView, abandoned: &'a AtomicBool) -> Self {
        Self {
            server,
            now: now(),
            tables: RefCell::default(),
            directory: OnceCell::new(),
            patterns: RefCell::default(),
            abandoned,
            steps: Cell::new(0),
            bytes: Cell::new(0),
        }
    }

    pub(crate) fn directory(&self) -> &Directory {
        self.directory.get_or_init(|| Directory::new(self.server))
    }

    pub(crate) fn zone(&self) -> Zone {
        self.server.settings().zone
    }

    /// Charges one step and `bytes` to the budget. Fails if the budget is spent or the query was abandoned.
    pub(crate) fn spend(&self, bytes: usize) -> Result<()> {
        self.steps.set(self.steps.get() + 1);
        self.bytes.set(self.bytes.get().saturating_add(bytes));
        if self.abandoned.load(Ordering::Relaxed) {
            return Err(SqlState::QueryCanceled.error("the work was abandoned"));
        }
        if self.steps.get() > MOST_STEPS || self.bytes.get() > MOST_BYTES {
            return Err(SqlState::ProgramLimitExceeded
                .error("a query of the catalogs may take 100 million steps, and make 256 MB of rows"));
        }
        Ok(())
    }

    pub(crate) fn row(&self, values: impl Iterator<Item = Result<CatalogValue>>) -> Result<CatalogRow> {
        let row = values.collect::<Result<CatalogRow>>()?;
        self.spend(64 + row.iter().map(|value| size_of::<CatalogValue>() + value.size()).sum::<usize>()).map(|()| row)
    }

    pub(crate) fn pattern(&self, pattern: &str, ignores_case: bool) -> Result<Rc<Regex>> {
        let key = (pattern.to_owned(), ignores_case);
        if let Some(regex) = self.patterns.borrow().get(&key) {
            return Ok(regex.clone());
        }
        const SIZE: usize = 1 << 20;
        self.spend(SIZE)?;
        let regex = RegexBuilder::new(pattern)
            .case_insensitive(ignores_case)
            .dot_matches_new_line(true)
            .size_limit(SIZE)
            .build();
        let regex = Rc::new(regex.map_err(|error| SqlState::InvalidRegularExpression.error(error.to_string()))?);
        self.patterns.borrow_mut().insert(key, regex.clone());
        Ok(regex)
    }
}
