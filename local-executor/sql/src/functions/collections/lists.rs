//! What the kernels share, whatever the type of the items: reading arrays, comparing items, and building arrays.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, ListArray, NullBufferBuilder, StructArray};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::interleave;
use datafusion::arrow::datatypes::{DataType, Field, Float32Type, Float64Type};
use datafusion::arrow::row::{RowConverter, Rows, SortField};
use hopgate_exec::function::{CallBatch, ResultTyping};
use hopgate_exec::{check_size, reserve};
use hopgate_types::{Result, SqlError};

pub(super) fn item_type(array: &DataType) -> DataType {
    if let DataType::List(item) = array { item.data_type().clone() } else { DataType::Null }
}

/// The array type of the first argument, with nullable items.
pub(super) fn same_array(call: &ResultTyping<'_>) -> DataType {
    DataType::new_list(item_type(&call.types[0]), true)
}

/// A column of arrays, or of maps as arrays of their entries.
pub(super) struct Lists<'a> {
    /// The items of all rows, one row after another.
    pub(super) items: ArrayRef,
    offsets: &'a [i32],
    column: &'a dyn Array,
}

impl<'a> Lists<'a> {
    pub(super) fn new(column: &'a ArrayRef) -> Result<Self> {
        let (offsets, items): (_, &dyn Array) = match (column.as_list_opt::<i32>(), column.as_map_opt()) {
            (Some(lists), _) => (lists.value_offsets(), lists.values()),
            (_, Some(maps)) => (maps.value_offsets(), maps.entries()),
            _ => return Err(SqlError::internal("an argument is neither an ARRAY nor a MAP")),
        };
        // A slice of a batch still holds the items of all the rest.
        let (start, end) = (offsets[0] as usize, offsets[column.len()] as usize);
        Ok(Self { items: items.slice(start, end - start), offsets, column })
    }

    /// Where the row's items are in `items`. `None` if the row is NULL.
    pub(super) fn get(&self, row: usize) -> Option<Range<usize>> {
        let place = |row: usize| (self.offsets[row] - self.offsets[0]) as usize;
        self.column.is_valid(row).then(|| place(row)..place(row + 1))
    }
}

/// For each value of each column, bytes that compare as the values do. NULL is equal to NULL, and is least.
pub(super) fn sort_keys<const N: usize>(columns: [&ArrayRef; N]) -> Result<[Rows; N]> {
    let converter = RowConverter::new(vec![SortField::new(columns[0].data_type().clone())])?;
    let mut keys = columns.map(|column| converter.empty_rows(column.len(), 0));
    for (keys, column) in keys.iter_mut().zip(columns) {
        converter.append(keys, &[without_negative_zero(column)?])?;
    }
    Ok(keys)
}

/// Replaces -0 by 0. Arrow tells the two apart, and SQL does not.
fn without_negative_zero(column: &ArrayRef) -> Result<ArrayRef> {
    Ok(match column.data_type() {
        DataType::Float32 => Arc::new(column.as_primitive::<Float32Type>().unary::<_, Float32Type>(|x| x + 0.0)),
        DataType::Float64 => Arc::new(column.as_primitive::<Float64Type>().unary::<_, Float64Type>(|x| x + 0.0)),
        DataType::List(_) => {
            let (field, offsets, items, nulls) = column.as_list::<i32>().clone().into_parts();
            Arc::new(ListArray::try_new(field, offsets, without_negative_zero(&items)?, nulls)?)
        }
        DataType::Struct(_) => {
            let (fields, parts, nulls) = column.as_struct().clone().into_parts();
            let parts = parts.iter().map(without_negative_zero).collect::<Result<_>>()?;
            Arc::new(StructArray::try_new_with_length(fields, parts, nulls, column.len())?)
        }
        _ => column.clone(),
    })
}

/// An item to copy: which source it is in, and where.
pub(super) type Pick = (usize, usize);

pub(super) fn picks(source: usize, places: impl Iterator<Item = usize>) -> impl Iterator<Item = Pick> {
    places.map(move |place| (source, place))
}

/// The rows of a result that is an array or a map, with something that stands for each item.
pub(super) struct ListLayout<T> {
    pub(super) items: Vec<T>,
    pub(super) offsets: OffsetBuffer<i32>,
    pub(super) nulls: Option<NullBuffer>,
}

impl<T> ListLayout<T> {
    /// Builds the layout. `fill` pushes each row's items onto an empty vector, and returns `None` for a NULL row.
    pub(super) fn new(
        call: &CallBatch<'_>,
        mut fill: impl FnMut(usize, &mut Vec<T>) -> Result<Option<()>>,
    ) -> Result<Self> {
        let (mut items, mut row_items, mut offsets) = (Vec::new(), Vec::new(), vec![0]);
        let mut nulls = NullBufferBuilder::new(call.rows().len());
        for row in call.rows() {
            row_items.clear();
            let is_valid = fill(row, &mut row_items)?.is_some();
            if is_valid {
                check_size((items.len() + row_items.len()) * size_of::<T>())?;
                items.append(&mut row_items);
            }
            nulls.append(is_valid);
            offsets.push(items.len() as i32);
        }
        Ok(Self { items, offsets: OffsetBuffer::new(offsets.into()), nulls: nulls.finish() })
    }

    pub(super) fn into_lists(self, items: impl FnOnce(Vec<T>) -> Result<ArrayRef>) -> Result<ArrayRef> {
        let items = items(self.items)?;
        let field = Arc::new(Field::new_list_field(items.data_type().clone(), true));
        Ok(Arc::new(ListArray::try_new(field, self.offsets, items, self.nulls)?))
    }
}

/// Copies items from sources of one type.
pub(super) fn gather(sources: &[&ArrayRef], picks: &[Pick]) -> Result<ArrayRef> {
    let mean_size = |source: &&ArrayRef| Ok(source.to_data().get_slice_memory_size()? / source.len().max(1));
    let sizes = sources.iter().map(mean_size).collect::<Result<Vec<_>>>()?;
    reserve(picks.iter().fold(0, |bytes: usize, (source, _)| bytes.saturating_add(sizes[*source])))?;
    Ok(interleave(&sources.iter().map(|source| source.as_ref()).collect::<Vec<_>>(), picks)?)
}

/// Makes each row's array from items of `sources`. `fill` gives `None` for a row that is NULL.
pub(super) fn build(
    call: &CallBatch<'_>,
    sources: &[&ArrayRef],
    mut fill: impl FnMut(usize, &mut Vec<Pick>) -> Option<()>,
) -> Result<ArrayRef> {
    ListLayout::new(call, |row, picks| Ok(fill(row, picks)))?.into_lists(|picks| gather(sources, &picks))
}

/// An integer argument's value, or `default` if the argument is left out. `None` if it is NULL.
pub(super) fn integer(call: &CallBatch<'_>, index: usize, row: usize, default: i64) -> Option<i64> {
    call.args.get(index).is_none_or(|arg| arg.is_valid(row)).then(|| call.integer_or(index, row, default))
}

/// The column under all the levels of arrays in `column`.
pub(super) fn leaves(column: &ArrayRef) -> &ArrayRef {
    column.as_list_opt::<i32>().map_or(column, |lists| leaves(lists.values()))
}

/// Visits each run of [`leaves`] that these rows hold. Postgres sees an array of arrays as one array of leaves.
pub(super) fn visit_leaves(
    column: &ArrayRef,
    mut rows: Range<usize>,
    visit: &mut impl FnMut(Range<usize>) -> Result<()>,
) -> Result<()> {
    let Some(lists) = column.as_list_opt::<i32>() else { return visit(rows) };
    let place = |row: usize| lists.value_offsets()[row] as usize;
    rows.try_for_each(|row| {
        if lists.is_valid(row) { visit_leaves(lists.values(), place(row)..place(row + 1), visit) } else { Ok(()) }
    })
}
