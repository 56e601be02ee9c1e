//! The counters behind a table's serial and identity columns.
//!
//! Each commit records how many values every counter has given, as a Delta transaction. So no value of a committed row
//! is given again after a restart. Where several processes write the table, the one that takes values holds its lock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use hopgate_types::Result;
use parking_lot::Mutex;

use crate::Table;

const PREFIX: &str = "hopgate-sequence-";

/// The counters by their names in the log.
#[derive(Debug, Default)]
pub(crate) struct Sequences(Mutex<BTreeMap<String, Arc<AtomicI64>>>);

impl Sequences {
    fn counter(&self, name: &str) -> Arc<AtomicI64> {
        self.0.lock().entry(name.into()).or_default().clone()
    }

    /// Those that have given a value.
    pub(crate) fn counts(&self) -> Vec<(String, i64)> {
        let all = self.0.lock();
        all.iter().map(|(name, it)| (name.clone(), it.load(Ordering::SeqCst))).filter(|(_, it)| *it > 0).collect()
    }

    /// Takes note of a Delta transaction, which may be that of a counter.
    pub(crate) fn note(&self, writer: &str, count: i64) {
        if writer.starts_with(PREFIX) {
            self.counter(writer).fetch_max(count, Ordering::SeqCst);
        }
    }
}

impl Table {
    /// How many values a column has been given. [`Self::load_sequence`] must come before any is taken.
    pub fn sequence(&self, column: &str) -> Arc<AtomicI64> {
        self.sequences.counter(&format!("{PREFIX}{column}"))
    }

    pub async fn load_sequence(self: &Arc<Self>, column: &str) -> Result<()> {
        if self.sequence(column).load(Ordering::SeqCst) > 0 {
            return Ok(());
        }
        self.number_of(&format!("{PREFIX}{column}")).await.map(drop)
    }
}
