//! A projection's dictionary, which gives numbers to the values in its sets so that those merge as bitmaps.
//!
//! It is kept in the table of the slices, in files of its own, and is committed with them. A stored set never spells a
//! value that the dictionary has: each write adds its new values, and a dictionary that is full is sealed for good. So
//! a set that is made on the spot agrees with the stored ones once it has been numbered.

use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::{ArrayRef, AsArray, BinaryArray, Int64Array, RecordBatch, StringArray};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Int64Type, Schema};
use datafusion::logical_expr::ptr_eq::PtrEq;
use datafusion::logical_expr::{ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl};
use hopgate_aggregates::{EncodedSet, FIRST_ASSIGNED_NUMBER, SetBuilder, ValueTable};
use hopgate_tables::{DataFile, Table};
use hopgate_types::{Result, SqlError, any_arguments};
use roaring::RoaringBitmap;

/// The partitions of the files with values, and of the file that seals the dictionary.
const VALUES: &str = "values";
const SEALED: &str = "sealed";
/// What the cache knows a file's index by.
const INDEX: u64 = u64::from_be_bytes(*b"distinct");
const ROWS_PER_BATCH: usize = 8192;

fn partition_of(file: &DataFile) -> Option<&str> {
    file.partition.first()?.as_deref()
}

/// Those among the files of a projection's table that hold slices.
pub(crate) fn slice_files(files: &[Arc<DataFile>]) -> Vec<Arc<DataFile>> {
    files.iter().filter(|file| partition_of(file).is_none()).cloned().collect()
}

/// The values of one file, and the number of each.
#[derive(Debug, Default)]
struct DictionaryIndex {
    values: ValueTable,
    numbers: Vec<u32>,
}

impl DictionaryIndex {
    fn size(&self) -> usize {
        self.values.size() + self.numbers.capacity() * size_of::<u32>()
    }
}

#[derive(Debug)]
pub(crate) struct Dictionary {
    store: Arc<Table>,
    /// The largest comes first.
    pub(crate) files: Vec<Arc<DataFile>>,
    indexes: OnceLock<Result<Vec<Arc<DictionaryIndex>>>>,
}

impl Dictionary {
    /// The columns that it adds to the table. The first is the partition column, and is NULL in slices.
    pub(crate) fn fields() -> Vec<FieldRef> {
        [("dictionary", DataType::Utf8), ("number", DataType::Int64), ("value", DataType::Binary)]
            .map(|(name, data_type)| Arc::new(Field::new(name, data_type, true)))
            .into()
    }

    /// The dictionary among `files`. It holds on to what it has read, so it is made for one statement or one commit.
    pub(crate) fn new(store: &Arc<Table>, files: &[Arc<DataFile>]) -> Self {
        let mut files: Vec<_> = files.iter().filter(|file| partition_of(file).is_some()).cloned().collect();
        files.sort_by_key(|file| std::cmp::Reverse(file.rows));
        Self { store: store.clone(), files, indexes: OnceLock::new() }
    }

    fn value_files(&self) -> impl Iterator<Item = &Arc<DataFile>> {
        self.files.iter().filter(|file| partition_of(file) == Some(VALUES))
    }

    /// Whether it can number sets without reading a file.
    pub(crate) fn is_cached(&self) -> bool {
        self.value_files().all(|file| self.store.derived::<DictionaryIndex>(file, INDEX).is_some())
    }

    fn index_of(&self, file: &DataFile) -> Result<Arc<DictionaryIndex>> {
        if let Some(index) = self.store.derived(file, INDEX) {
            return Ok(index);
        }
        let mut index = DictionaryIndex::default();
        for batch in self.store.read(file, Arc::new(Schema::new(Self::fields()[1..].to_vec())))? {
            let batch = batch?;
            index.numbers.extend(batch.column(0).as_primitive::<Int64Type>().values().iter().map(|it| *it as u32));
            batch.column(1).as_binary::<i32>().iter().for_each(|it| _ = index.values.insert(it.unwrap_or_default()));
        }
        let index = Arc::new(index);
        self.store.keep_derived(file, INDEX, index.clone(), index.size());
        Ok(index)
    }

    fn indexes(&self) -> Result<&[Arc<DictionaryIndex>]> {
        let indexes = self.indexes.get_or_init(|| self.value_files().map(|file| self.index_of(file)).collect());
        indexes.as_deref().map_err(SqlError::clone)
    }

    /// Puts numbers in the place of spelled values. `assign` is asked for those that the dictionary lacks.
    fn number_sets(&self, sets: &ArrayRef, assign: &mut impl FnMut(&[&[u8]]) -> Vec<Option<u32>>) -> Result<ArrayRef> {
        let read = sets.as_binary::<i32>().iter().map(|it| it.map(EncodedSet::read).transpose());
        let read = read.collect::<Result<Vec<_>>>()?;
        if read.iter().flatten().all(|set| set.spelled().next().is_none()) {
            return Ok(sets.clone());
        }
        let (indexes, mut numbered, mut found) = (self.indexes()?, SetBuilder::default(), Vec::new());
        for set in &read {
            let mut unknown: Vec<_> = set.iter().flat_map(EncodedSet::spelled).collect();
            let mut settle = |unknown: &mut Vec<&[u8]>, numbers: Vec<Option<u32>>| {
                let mut numbers = numbers.into_iter();
                unknown.retain(|_| numbers.next().flatten().map(|number| found.push(number)).is_none());
            };
            for index in indexes {
                let places = index.values.find_each(&unknown).into_iter();
                settle(&mut unknown, places.map(|place| Some(index.numbers[place? as usize])).collect());
            }
            let assigned = assign(&unknown);
            settle(&mut unknown, assigned);
            found.sort_unstable();
            let own = set.as_ref().map(EncodedSet::numbers).transpose()?.unwrap_or_default();
            let found = RoaringBitmap::from_sorted_iter(found.drain(..)).map_err(SqlError::internal)?;
            numbered.push(&(own | found), unknown.into_iter())?;
        }
        Ok(numbered.finish())
    }

    fn number_with(
        &self,
        slices: &RecordBatch,
        names: &[String],
        mut assign: impl FnMut(&[&[u8]]) -> Vec<Option<u32>>,
    ) -> Result<RecordBatch> {
        let columns = slices.schema_ref().fields().iter().zip(slices.columns()).map(|(field, column)| {
            if names.contains(field.name()) { self.number_sets(column, &mut assign) } else { Ok(column.clone()) }
        });
        Ok(RecordBatch::try_new(slices.schema(), columns.collect::<Result<_>>()?)?)
    }

    /// Numbers the sets in the columns `names`. This blocks.
    pub(crate) fn number(&self, slices: &RecordBatch, names: &[String]) -> Result<RecordBatch> {
        self.number_with(slices, names, |_| Vec::new())
    }

    /// The expression that numbers `sets`.
    pub(crate) fn numbering(self: &Arc<Self>, sets: Expr) -> Expr {
        ScalarUDF::new_from_impl(NumberSets(self.clone().into())).call(vec![sets])
    }
}

/// A dictionary with the values that one commit adds.
pub(crate) struct GrowingDictionary {
    known: Dictionary,
    added: ValueTable,
    first_number: u32,
    was_sealed: bool,
    is_full: bool,
}

impl GrowingDictionary {
    pub(crate) fn new(known: Dictionary) -> Self {
        let first_number = FIRST_ASSIGNED_NUMBER + known.value_files().map(|file| file.rows as u32).sum::<u32>();
        let was_sealed = known.files.iter().any(|file| partition_of(file) == Some(SEALED));
        Self { known, added: ValueTable::default(), first_number, was_sealed, is_full: was_sealed }
    }

    /// Like [`Dictionary::number`], but new values are added while the dictionary fits in a quarter of the cache.
    pub(crate) fn number(&mut self, slices: &RecordBatch, names: &[String]) -> Result<RecordBatch> {
        let (Self { known, added, first_number, is_full, .. }, mut room) = (self, None);
        known.number_with(slices, names, |values| {
            let room = *room.get_or_insert_with(|| {
                let taken = known.indexes().into_iter().flatten().map(|it| it.size()).sum();
                (known.store.cache_capacity() / 4).saturating_sub(taken)
            });
            let places = added.find_each(values).into_iter().zip(values).map(|(place, value)| {
                *is_full |= added.size() > room || *first_number as usize + added.len() >= i32::MAX as usize;
                place.or_else(|| (!*is_full).then(|| added.insert(value)))
            });
            places.map(|place| Some(*first_number + place?)).collect()
        })
    }

    /// The rows that the commit has to add.
    pub(crate) fn new_rows(&self) -> impl Iterator<Item = Result<RecordBatch>> {
        let batch = |partition, numbers: Int64Array, values: BinaryArray| {
            let partition = StringArray::from(vec![partition; numbers.len()]);
            let columns: Vec<ArrayRef> = vec![Arc::new(partition), Arc::new(numbers), Arc::new(values)];
            Ok(RecordBatch::try_new(Arc::new(Schema::new(Dictionary::fields())), columns)?)
        };
        let values = (0..self.added.len()).step_by(ROWS_PER_BATCH).map(move |first| {
            let places = first as u32..self.added.len().min(first + ROWS_PER_BATCH) as u32;
            let numbers = places.clone().map(|place| i64::from(self.first_number + place)).collect();
            batch(VALUES, numbers, BinaryArray::from_iter_values(places.map(|place| self.added.get(place))))
        });
        let seals = self.is_full && !self.was_sealed;
        values.chain(seals.then(|| batch(SEALED, Int64Array::new_null(1), BinaryArray::new_null(1))))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct NumberSets(PtrEq<Arc<Dictionary>>);

impl ScalarUDFImpl for NumberSets {
    any_arguments!();

    fn name(&self) -> &str {
        "number_distinct_values"
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(DataType::Binary)
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        let sets = args.args[0].to_array(args.number_rows)?;
        Ok(ColumnarValue::Array(self.0.number_sets(&sets, &mut |_| Vec::new())?))
    }
}
