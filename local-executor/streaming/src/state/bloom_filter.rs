//! An in-memory Bloom filter, which spares the store most lookups of keys that it has never had.

use xxhash_rust::xxh3::xxh3_64;

pub(super) struct BloomFilter(Vec<u64>);

impl BloomFilter {
    pub(super) fn new(bytes: usize) -> Self {
        Self(vec![0; (bytes / 8).max(1)])
    }

    pub(super) fn bytes(&self) -> usize {
        8 * self.0.len()
    }

    /// The index of the key's word, and a mask of the key's four bits in that word.
    fn place(&self, key: &[u8]) -> (usize, u64) {
        let hash = xxh3_64(key);
        let word = (u128::from(hash.rotate_left(8)) * self.0.len() as u128) >> 64;
        (word as usize, (0..4).fold(0, |bits, part| bits | 1 << (hash >> (6 * part) & 63)))
    }

    pub(super) fn add(&mut self, key: &[u8]) {
        let (word, bits) = self.place(key);
        self.0[word] |= bits;
    }

    pub(super) fn may_have(&self, key: &[u8]) -> bool {
        let (word, bits) = self.place(key);
        self.0[word] & bits == bits
    }
}
