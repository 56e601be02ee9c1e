//! Counts how often each group has each value. Groups and values are both given as dense integer ids.
//!
//! Pairs are appended, and whenever their number has doubled they are sorted by group and merged. That takes amortized
//! constant time for each pair, and unlike a hash table of millions of pairs it reads memory in order.

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct ValueCount {
    pub(super) group: u32,
    pub(super) value: u32,
    pub(super) count: i64,
}

pub(crate) struct GroupValueCounts {
    entries: Vec<ValueCount>,
    merge_at: usize,
    /// How many different values there are.
    values: usize,
}

impl GroupValueCounts {
    const FEWEST_TO_MERGE: usize = 32 << 10;

    pub(super) fn new() -> Self {
        Self { entries: Vec::new(), merge_at: Self::FEWEST_TO_MERGE, values: 0 }
    }

    /// Prepares for more pairs. `groups` and `values` are the total numbers of each.
    pub(super) fn make_room(&mut self, groups: usize, values: usize) {
        self.values = values;
        if self.entries.len() >= self.merge_at {
            self.merge(groups);
        }
    }

    #[inline]
    pub(super) fn add(&mut self, group: usize, value: usize, count: i64) {
        self.entries.push(ValueCount { group: group as u32, value: value as u32, count });
    }

    /// Removes the entries of the first `taken` of all `groups`, and gives them by group, each pair once.
    pub(super) fn take(&mut self, groups: usize, taken: usize) -> Vec<ValueCount> {
        self.merge(groups);
        let kept = self.entries.split_off(self.entries.partition_point(|entry| (entry.group as usize) < taken));
        let kept = kept.into_iter().map(|entry| ValueCount { group: entry.group - taken as u32, ..entry });
        std::mem::replace(&mut self.entries, kept.collect())
    }

    pub(super) fn size(&self) -> usize {
        // Merging needs a second copy of the entries.
        (self.entries.capacity() + self.entries.len()) * size_of::<ValueCount>() + self.values * size_of::<usize>()
    }

    fn merge(&mut self, groups: usize) {
        let mut next = vec![0; groups + 1];
        self.entries.iter().for_each(|entry| next[entry.group as usize + 1] += 1);
        (0..groups).for_each(|group| next[group + 1] += next[group]);
        let mut sorted = vec![ValueCount::default(); self.entries.len()];
        for entry in self.entries.drain(..) {
            sorted[next[entry.group as usize]] = entry;
            next[entry.group as usize] += 1;
        }
        // For each value, the place of its latest entry, if that is in the present group.
        let mut places = vec![usize::MAX; self.values];
        for group in sorted.chunk_by(|a, b| a.group == b.group) {
            let first = self.entries.len();
            for entry in group {
                let place = &mut places[entry.value as usize];
                if (first..self.entries.len()).contains(place) {
                    self.entries[*place].count += entry.count;
                } else {
                    *place = self.entries.len();
                    self.entries.push(*entry);
                }
            }
        }
        self.merge_at = (2 * self.entries.len()).max(groups).max(Self::FEWEST_TO_MERGE);
    }
}
