//! A set of numbers for each group.
//!
//! Single numbers wait in a buffer, which is sorted before it goes into the bitmaps. To insert them in random order
//! would move the rest of a container each time.

use roaring::RoaringBitmap;

const PENDING_PAIRS: usize = 64 << 10;

#[derive(Default)]
pub(super) struct GroupBitmaps {
    bitmaps: Vec<RoaringBitmap>,
    /// Each has its group in the upper half, and its number in the lower.
    pending: Vec<u64>,
    /// The sums of the bitmaps' serialized sizes and of their members.
    bytes: usize,
    members: usize,
}

impl GroupBitmaps {
    #[inline]
    pub(super) fn insert(&mut self, group: usize, number: u32) {
        self.pending.push((group as u64) << 32 | u64::from(number));
        if self.pending.len() >= PENDING_PAIRS {
            self.settle();
        }
    }

    pub(super) fn unite(&mut self, group: usize, numbers: RoaringBitmap) {
        if group >= self.bitmaps.len() {
            self.bitmaps.resize_with(group + 1, RoaringBitmap::new);
        }
        let own = &mut self.bitmaps[group];
        let (bytes, members) = (weight(own), own.len() as usize);
        *own |= numbers;
        (self.bytes, self.members) = (self.bytes + weight(own) - bytes, self.members + own.len() as usize - members);
    }

    fn settle(&mut self) {
        let mut pending = std::mem::take(&mut self.pending);
        pending.sort_unstable();
        pending.dedup();
        for pairs in pending.chunk_by(|a, b| a >> 32 == b >> 32) {
            let numbers = RoaringBitmap::from_sorted_iter(pairs.iter().map(|pair| *pair as u32));
            self.unite((pairs[0] >> 32) as usize, numbers.unwrap_or_default());
        }
        pending.clear();
        self.pending = pending;
    }

    /// Removes the first `groups` groups.
    pub(super) fn take(&mut self, groups: usize) -> impl Iterator<Item = RoaringBitmap> + use<> {
        self.settle();
        let rest = self.bitmaps.split_off(groups.min(self.bitmaps.len()));
        let taken = std::mem::replace(&mut self.bitmaps, rest);
        self.bytes -= taken.iter().map(weight).sum::<usize>();
        self.members -= taken.iter().map(|it| it.len() as usize).sum::<usize>();
        taken.into_iter().chain(std::iter::repeat_with(RoaringBitmap::new)).take(groups)
    }

    pub(super) fn members(&self) -> usize {
        self.members + self.pending.len()
    }

    pub(super) fn size(&self) -> usize {
        self.bytes + self.bitmaps.capacity() * size_of::<RoaringBitmap>() + self.pending.capacity() * size_of::<u64>()
    }
}

/// About the memory of a bitmap. A container of few numbers takes several times its serialized size.
fn weight(bitmap: &RoaringBitmap) -> usize {
    if bitmap.is_empty() { 0 } else { bitmap.serialized_size() + 40 * bitmap.statistics().n_containers as usize }
}
