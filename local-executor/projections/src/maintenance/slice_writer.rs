//! A write transaction on a projection's table, which numbers the sets in the slices that it is given.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use hopgate_exec::spawn_blocking;
use hopgate_tables::WriteTransaction;
use hopgate_types::Result;

use crate::Projection;
use crate::dictionary::{Dictionary, GrowingDictionary, slice_files};

pub(crate) struct SliceWriter {
    /// Slices are appended through [`Self::append`], never to this directly.
    pub(super) txn: WriteTransaction,
    sets: Arc<[String]>,
    /// `None` if the slices have no sets.
    dictionary: Option<GrowingDictionary>,
}

impl SliceWriter {
    pub(super) async fn open(projection: &Projection) -> Result<Self> {
        let (store, sets) = (&projection.store, projection.definition.set_names());
        let mut txn = store.write_txn().behind(projection.lease.borrow().clone());
        txn.lock().await?;
        let dictionary =
            (!sets.is_empty()).then(|| GrowingDictionary::new(Dictionary::new(store, &store.snapshot().files)));
        Ok(Self { txn, sets: sets.into(), dictionary })
    }

    pub(super) async fn append(&mut self, mut slices: RecordBatch) -> Result<()> {
        if let Some(mut dictionary) = self.dictionary.take() {
            let sets = self.sets.clone();
            (slices, self.dictionary) =
                spawn_blocking(move || Ok((dictionary.number(&slices, &sets)?, Some(dictionary)))).await?;
        }
        self.txn.append(slices).await
    }

    /// Starts a new dictionary if no slice is left to use the old one.
    pub(super) async fn drop_unused_dictionary(&mut self) -> Result<()> {
        if self.dictionary.is_some() {
            let view = self.txn.view().await?;
            if slice_files(&view.snapshot.files).is_empty() {
                self.txn.remove_files(&view.snapshot.files)?;
                self.dictionary = Some(GrowingDictionary::new(Dictionary::new(&view.table, &[])));
            }
        }
        Ok(())
    }

    /// Writes the values that the dictionary has gained.
    pub(super) async fn finish(mut self) -> Result<WriteTransaction> {
        if let Some(dictionary) = &self.dictionary {
            for rows in dictionary.new_rows() {
                self.txn.append(rows?).await?;
            }
        }
        Ok(self.txn)
    }
}
