//! What the kernels of text functions share: their declarations, and result builders that enforce a size limit.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayBuilder, ArrayRef, AsArray, BinaryArray, BooleanArray, Int32Array, ListBuilder, StringArray,
    StringBuilder,
};
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_exec::{check_size, reserve};
use hopgate_types::{Result, SqlState};

type TextKernel = fn(&CallBatch<'_>) -> Result<ArrayRef>;

pub(crate) const fn to_text(name: &'static str, takes: &'static [Arg], kernel: TextKernel) -> ScalarDefinition {
    ScalarDefinition::new(name, takes, |_| DataType::Utf8, FunctionBody::Kernel(kernel))
}

pub(crate) const fn to_boolean(name: &'static str, takes: &'static [Arg], kernel: TextKernel) -> ScalarDefinition {
    ScalarDefinition::new(name, takes, |_| DataType::Boolean, FunctionBody::Kernel(kernel))
}

pub(super) const fn to_integer(name: &'static str, takes: &'static [Arg], kernel: TextKernel) -> ScalarDefinition {
    ScalarDefinition::new(name, takes, |_| DataType::Int32, FunctionBody::Kernel(kernel))
}

pub(crate) const fn to_bytes(name: &'static str, takes: &'static [Arg], kernel: TextKernel) -> ScalarDefinition {
    ScalarDefinition::new(name, takes, |_| DataType::Binary, FunctionBody::Kernel(kernel))
}

pub(crate) const fn to_text_array(name: &'static str, takes: &'static [Arg], kernel: TextKernel) -> ScalarDefinition {
    ScalarDefinition::new(name, takes, |_| DataType::new_list(DataType::Utf8, true), FunctionBody::Kernel(kernel))
}

pub(super) fn is_null(call: &CallBatch<'_>, index: usize, row: usize) -> bool {
    call.args.get(index).is_none_or(|arg| arg.is_null(row))
}

/// A row's value of a `Bytes` argument.
pub(crate) fn bytes_of<'a>(call: &'a CallBatch<'_>, index: usize, row: usize) -> &'a [u8] {
    call.args.get(index).and_then(|arg| arg.as_binary_opt::<i32>()).map_or(&[], |array| array.value(row))
}

/// The byte offset that follows the first `count` characters, if the text has that many.
pub(super) fn offset_of(text: &str, count: usize) -> Option<usize> {
    if text.as_bytes().get(..count)?.is_ascii() {
        return Some(count);
    }
    text.char_indices().map(|(offset, _)| offset).chain([text.len()]).nth(count)
}

/// The position, from 1, of the character at a byte offset.
pub(super) fn position(text: &str, offset: usize) -> usize {
    text[..offset].chars().count() + 1
}

pub(crate) fn booleans(call: &CallBatch<'_>, row: impl FnMut(usize) -> Result<Option<bool>>) -> Result<ArrayRef> {
    Ok(Arc::new(call.each::<_, BooleanArray>(row)?))
}

/// Lengths, positions and counts, which are INT in both engines.
pub(super) fn integers(call: &CallBatch<'_>, mut row: impl FnMut(usize) -> Result<Option<usize>>) -> Result<ArrayRef> {
    let narrow =
        |value| i32::try_from(value).map_err(|_| SqlState::NumericValueOutOfRange.error("integer out of range"));
    Ok(Arc::new(call.each::<_, Int32Array>(|index| row(index)?.map(narrow).transpose())?))
}

/// Builds results that are substrings of an argument, and so need no size limit.
pub(super) fn slices<'a>(call: &CallBatch<'_>, row: impl FnMut(usize) -> Result<Option<&'a str>>) -> Result<ArrayRef> {
    Ok(Arc::new(call.each::<_, StringArray>(row)?))
}

/// Builds binary results that are at most a few times as long as their argument.
pub(crate) fn binaries(
    call: &CallBatch<'_>,
    mut row: impl FnMut(usize) -> Result<Option<Vec<u8>>>,
) -> Result<ArrayRef> {
    let mut total = 0;
    Ok(Arc::new(call.each::<_, BinaryArray>(|index| {
        let bytes = row(index)?;
        total += bytes.as_ref().map_or(0, Vec::len);
        reserve(total).map(|()| bytes)
    })?))
}

/// The output buffer for one row's text.
#[derive(Default)]
pub(crate) struct TextOutput {
    text: String,
    earlier_rows_bytes: usize,
}

impl TextOutput {
    pub(crate) fn push(&mut self, text: &str) -> Result<()> {
        check_size(self.earlier_rows_bytes + self.text.len() + text.len())?;
        self.text.push_str(text);
        Ok(())
    }

    pub(crate) fn push_char(&mut self, character: char) -> Result<()> {
        check_size(self.earlier_rows_bytes + self.text.len() + character.len_utf8())?;
        self.text.push(character);
        Ok(())
    }

    /// Fails early if `bytes` more would make the result too long.
    pub(super) fn check_room(&self, bytes: usize) -> Result<()> {
        reserve(bytes).and_then(|()| check_size(bytes.saturating_add(self.earlier_rows_bytes + self.text.len())))
    }

    pub(super) fn extend(&mut self, characters: impl IntoIterator<Item = char>) -> Result<()> {
        characters.into_iter().try_for_each(|character| self.push_char(character))
    }

    pub(super) fn written(&mut self) -> &mut str {
        &mut self.text
    }
}

/// Writes a text for each row that has no NULL argument. A row that gives `false` is NULL.
pub(crate) fn texts(
    call: &CallBatch<'_>,
    mut row: impl FnMut(usize, &mut TextOutput) -> Result<bool>,
) -> Result<ArrayRef> {
    let (mut builder, mut output) = (StringBuilder::with_capacity(call.rows().len(), 0), TextOutput::default());
    for index in call.rows() {
        output.text.clear();
        output.earlier_rows_bytes = builder.values_slice().len();
        let has_value = call.args.iter().all(|arg| arg.is_valid(index)) && row(index, &mut output)?;
        builder.append_option(has_value.then_some(&output.text));
    }
    Ok(Arc::new(builder.finish()))
}

/// Like [`texts`], where only a NULL argument makes a row NULL.
pub(crate) fn written(
    call: &CallBatch<'_>,
    mut row: impl FnMut(usize, &mut TextOutput) -> Result<()>,
) -> Result<ArrayRef> {
    texts(call, |index, output| row(index, output).map(|()| true))
}

/// The items of one row's array, as they are added.
pub(crate) struct Items<'a>(&'a mut StringBuilder);

impl Items<'_> {
    pub(crate) fn push(&mut self, item: Option<&str>) -> Result<()> {
        check_size(self.0.values_slice().len() + self.0.len() * size_of::<i32>() + item.map_or(0, str::len))?;
        self.0.append_option(item);
        Ok(())
    }
}

/// Makes an array for each row whose first `strict` arguments are not NULL. A row that gives `false` is NULL.
pub(crate) fn text_arrays(
    call: &CallBatch<'_>,
    strict: usize,
    mut row: impl FnMut(usize, &mut Items<'_>) -> Result<bool>,
) -> Result<ArrayRef> {
    let mut builder = ListBuilder::new(StringBuilder::new());
    for index in call.rows() {
        let is_given = call.args.iter().take(strict).all(|arg| arg.is_valid(index));
        let has_value = is_given && row(index, &mut Items(builder.values()))?;
        builder.append(has_value);
    }
    Ok(Arc::new(builder.finish()))
}
