//! List state: rows in arrival order, in one buffer that is also their stored form.

use hopgate_types::Result;

use super::{Stored, damaged};
use crate::END;

const HEADER: usize = 16;

#[derive(Debug, Clone, Copy)]
pub(crate) struct ListItem<'a> {
    /// An id that is unique within the list.
    pub(crate) id: u32,
    pub(crate) time: i64,
    pub(crate) row: &'a [u8],
}

pub(crate) struct ListState {
    bytes: Vec<u8>,
    next_id: u32,
    earliest: i64,
}

impl Default for ListState {
    fn default() -> Self {
        Self { bytes: Vec::new(), next_id: 0, earliest: END }
    }
}

fn split(bytes: &[u8]) -> Option<(ListItem<'_>, &[u8])> {
    let (id, rest) = bytes.split_first_chunk()?;
    let (time, rest) = rest.split_first_chunk()?;
    let (length, rest) = rest.split_first_chunk()?;
    let (row, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    Some((ListItem { id: u32::from_le_bytes(*id), time: i64::from_le_bytes(*time), row }, rest))
}

impl ListState {
    pub(crate) fn iter(&self) -> impl Iterator<Item = ListItem<'_>> {
        std::iter::successors(split(&self.bytes), |(_, rest)| split(rest)).map(|(item, _)| item)
    }

    /// The earliest time of any item, or [`END`] if the list is empty.
    pub(crate) fn earliest(&self) -> i64 {
        self.earliest
    }

    /// Appends a row, and returns its id.
    pub(crate) fn push(&mut self, time: i64, row: &[u8]) -> u32 {
        let id = self.next_id;
        (self.next_id, self.earliest) = (id.wrapping_add(1), self.earliest.min(time));
        self.bytes.reserve(HEADER + row.len());
        for part in [&id.to_le_bytes()[..], &time.to_le_bytes(), &(row.len() as u32).to_le_bytes(), row] {
            self.bytes.extend_from_slice(part);
        }
        id
    }

    pub(crate) fn retain(&mut self, mut stays: impl FnMut(ListItem<'_>) -> bool) {
        let (mut read, mut kept) = (0, 0);
        self.earliest = END;
        while let Some((item, _)) = split(&self.bytes[read..]) {
            let (length, time) = (HEADER + item.row.len(), item.time);
            if stays(item) {
                if read > kept {
                    self.bytes.copy_within(read..read + length, kept);
                }
                (kept, self.earliest) = (kept + length, self.earliest.min(time));
            }
            read += length;
        }
        self.bytes.truncate(kept);
        self.bytes.shrink_to(2 * kept);
    }
}

impl Stored for ListState {
    fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    fn size(&self) -> usize {
        self.bytes.capacity()
    }

    fn encode(&self, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(&self.bytes);
        Ok(())
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let (mut list, mut rest) = (Self { bytes: bytes.into(), ..Self::default() }, bytes);
        while !rest.is_empty() {
            let (item, after) = split(rest).ok_or_else(|| damaged("a list is cut short"))?;
            (list.next_id, list.earliest, rest) = (item.id.wrapping_add(1), list.earliest.min(item.time), after);
        }
        Ok(list)
    }

    fn appendable(&self) -> Option<&[u8]> {
        Some(&self.bytes)
    }
}
