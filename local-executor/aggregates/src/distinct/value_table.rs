//! Gives each distinct string of bytes a place, counting from 0.

use std::hash::BuildHasher;
use std::sync::LazyLock;

use foldhash::quality::RandomState;
use hashbrown::HashTable;
use hopgate_types::Result;

use crate::one_group::too_large;

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

#[derive(Debug, Default)]
pub struct ValueTable {
    /// Each value's place, and the upper half of its hash, so that growing reads no value.
    places: HashTable<(u32, u32)>,
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

fn tag_of(value: &[u8]) -> u32 {
    (HASHER.hash_one(value) >> 32) as u32
}

/// The table takes its bucket from the low bits of a hash, and its control byte from the high ones.
fn widened(tag: u32) -> u64 {
    u64::from(tag) << 32 | u64::from(tag)
}

impl ValueTable {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    #[inline]
    pub fn get(&self, place: u32) -> &[u8] {
        let start = (place as usize).checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.bytes[start..self.ends[place as usize]]
    }

    #[inline]
    fn find_tagged(&self, value: &[u8], tag: u32) -> Option<u32> {
        self.places.find(widened(tag), |(place, own)| *own == tag && self.get(*place) == value).map(|it| it.0)
    }

    pub fn find(&self, value: &[u8]) -> Option<u32> {
        self.find_tagged(value, tag_of(value))
    }

    /// The place of each value. The work goes in passes over a few values at a time, so that their cache misses
    /// overlap.
    pub fn find_each(&self, values: &[&[u8]]) -> Vec<Option<u32>> {
        let (mut places, mut tags, mut held) = (Vec::with_capacity(values.len()), Vec::new(), Vec::new());
        for values in values.chunks(256) {
            tags.clear();
            tags.extend(values.iter().map(|value| tag_of(value)));
            let first = places.len();
            places.extend(tags.iter().map(|tag| self.places.find(widened(*tag), |it| it.1 == *tag).map(|it| it.0)));
            held.clear();
            held.extend(places[first..].iter().map(|place| place.map(|place| self.get(place))));
            for (((place, held), value), tag) in places[first..].iter_mut().zip(&held).zip(values).zip(&tags) {
                if held.is_some_and(|held| held != *value) {
                    *place = self.find_tagged(value, *tag);
                }
            }
        }
        places
    }

    /// Like [`Self::insert`] for each value.
    pub fn insert_each(&mut self, values: &[&[u8]]) -> Vec<u32> {
        let mut places = Vec::with_capacity(values.len());
        for values in values.chunks(1024) {
            let found = self.find_each(values).into_iter().zip(values);
            places.extend(found.map(|(place, value)| place.unwrap_or_else(|| self.insert(value))));
        }
        places
    }

    /// The value's place, which is the next free one if the value is new.
    #[inline]
    pub fn insert(&mut self, value: &[u8]) -> u32 {
        let tag = tag_of(value);
        self.find_tagged(value, tag).unwrap_or_else(|| {
            let place = self.len() as u32;
            self.bytes.extend_from_slice(value);
            self.ends.push(self.bytes.len());
            self.places.insert_unique(widened(tag), (place, tag), |(_, tag)| widened(*tag));
            place
        })
    }

    /// Fails well before places stop fitting in 32 bits.
    pub(super) fn check_size(&self) -> Result<()> {
        if self.len() > i32::MAX as usize { Err(too_large()) } else { Ok(()) }
    }

    pub(super) fn mean_length(&self) -> usize {
        self.bytes.len() / self.len().max(1)
    }

    pub fn size(&self) -> usize {
        self.places.allocation_size() + self.bytes.capacity() + self.ends.capacity() * size_of::<usize>()
    }
}
