//! Value state: a cached value for each key. A stored record is the write time followed by the value. Bytes that were
//! appended later are stored under the same key plus a sequence number.

use hopgate_exec::RowKey;
use hopgate_types::{Result, SqlState};

use super::bloom_filter::BloomFilter;
use super::store::Writes;
use super::{Keyspace, Stored, damaged};
use crate::Map;

/// Once a value has this many records, it is rewritten as one.
const MOST_APPENDED: u8 = 64;
/// Each checkpoint checks this many entries for expiry, plus twice as many as it wrote.
const SWEPT: usize = 10_000;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Dirtiness {
    #[default]
    Clean,
    Appended,
    Changed,
}

#[derive(Default)]
struct CachedValue<V> {
    value: V,
    written_at: i64,
    dirt: Dirtiness,
    /// How many records the value has in the store. `stored_bytes` is how much of its encoding they hold.
    records: u8,
    stored_bytes: u32,
}

/// A write-back cache of the values in one keyspace.
pub(crate) struct ValueState<V> {
    space: Keyspace,
    entries: Map<RowKey, CachedValue<V>>,
    /// The keys changed since the last flush. Some of them may be gone or clean by now.
    dirty: Vec<RowKey>,
    /// Whether the cache has every key of the store, so that a cache miss needs no read.
    is_complete: bool,
    /// The keys that have left the cache, if the store had none at the start.
    evicted: Option<BloomFilter>,
    bytes: usize,
    ttl: Option<i64>,
    pub(super) now: i64,
    /// The key at which the next sweep begins, and how many entries it checks in addition to [`SWEPT`].
    sweep: (RowKey, usize),
}

impl<V: Stored> ValueState<V> {
    pub(super) fn new(space: Keyspace, ttl: Option<i64>) -> Result<Self> {
        let first = space.key(&[], &[]);
        let is_complete = space.store.range(first.clone()..space.end()).next().transpose()?.is_none();
        Ok(Self {
            space,
            entries: Map::default(),
            dirty: Vec::new(),
            is_complete,
            evicted: None,
            bytes: 0,
            ttl,
            now: 0,
            sweep: (first, 0),
        })
    }

    pub(super) fn bytes(&self) -> usize {
        self.evicted.as_ref().map_or(0, BloomFilter::bytes)
            + self.bytes
            + self.entries.capacity() * size_of::<(RowKey, CachedValue<V>)>()
            + self.dirty.capacity() * size_of::<RowKey>()
    }

    pub(super) fn is_dirty(&self) -> bool {
        !self.dirty.is_empty()
    }

    fn is_expired(&self, written_at: i64) -> bool {
        self.ttl.is_some_and(|ttl| written_at + ttl <= self.now)
    }

    fn load(&self, key: &[u8]) -> Result<CachedValue<V>> {
        let key = self.space.key(&[], key);
        let Some(record) = self.space.store.get(&key)? else { return Ok(CachedValue::default()) };
        let (written_at, first) = record.split_first_chunk().ok_or_else(|| damaged("a record is cut short"))?;
        let (mut bytes, mut records) = (first.to_vec(), 1);
        if V::default().appendable().is_some() {
            for appended in self.space.store.range(RowKey::of(&[&key, &[1]])..RowKey::of(&[&key, &[u8::MAX]])) {
                bytes.extend_from_slice(&appended?.1[8..]);
                records += 1;
            }
        }
        let written_at = i64::from_le_bytes(*written_at);
        Ok(CachedValue {
            value: V::decode(&bytes)?,
            written_at,
            dirt: Dirtiness::Clean,
            records,
            stored_bytes: bytes.len() as u32,
        })
    }

    fn bring_in(&mut self, key: &[u8]) -> Result<()> {
        if !self.is_complete
            && !self.entries.contains_key(key)
            && self.evicted.as_ref().is_none_or(|it| it.may_have(key))
        {
            let entry = self.load(key)?;
            self.bytes += entry.value.size() + key.len();
            self.entries.insert(key.into(), entry);
        }
        Ok(())
    }

    pub(crate) fn get(&mut self, key: &[u8]) -> Result<Option<&V>> {
        self.bring_in(key)?;
        Ok(self
            .entries
            .get(key)
            .filter(|it| !it.value.is_empty() && (!self.is_expired(it.written_at) || it.value.is_owed()))
            .map(|it| &it.value))
    }

    /// Changes the value of `key`. A key that has no value starts with an empty one.
    pub(crate) fn update<T>(&mut self, key: &[u8], change: impl FnOnce(&mut V) -> T) -> Result<T> {
        self.change(key, Dirtiness::Changed, change)
    }

    /// Like [`Self::update`], for a change that only appends to the value's encoding.
    pub(crate) fn append<T>(&mut self, key: &[u8], change: impl FnOnce(&mut V) -> T) -> Result<T> {
        self.change(key, if self.ttl.is_some() { Dirtiness::Changed } else { Dirtiness::Appended }, change)
    }

    fn change<T>(&mut self, key: &[u8], dirt: Dirtiness, change: impl FnOnce(&mut V) -> T) -> Result<T> {
        self.bring_in(key)?;
        let entry = match self.entries.get_mut(key) {
            Some(entry) => entry,
            None => {
                self.bytes += key.len();
                self.entries.entry(key.into()).or_default()
            }
        };
        let before = entry.value.size();
        if self.ttl.is_some_and(|ttl| entry.written_at + ttl <= self.now) && !entry.value.is_owed() {
            entry.value = V::default();
        }
        let outcome = change(&mut entry.value);
        self.bytes = (self.bytes + entry.value.size()).saturating_sub(before);
        if entry.value.is_empty() && entry.records == 0 {
            self.bytes = self.bytes.saturating_sub(key.len() + entry.value.size());
            self.entries.remove(key);
        } else {
            self.dirty.extend((entry.dirt == Dirtiness::Clean).then(|| key.into()));
            (entry.dirt, entry.written_at) = (entry.dirt.max(dirt), self.now);
        }
        if self.dirty.len() > 2 * self.entries.len() + 1024 {
            self.dirty =
                self.entries.iter().filter(|(_, it)| it.dirt != Dirtiness::Clean).map(|(key, _)| key.clone()).collect();
        }
        Ok(outcome)
    }

    pub(super) fn flush(&mut self, writes: &mut Writes, evicts: bool) -> Result<()> {
        let mut record = Vec::new();
        self.sweep.1 = 2 * self.dirty.len();
        for key in std::mem::take(&mut self.dirty) {
            let Some(entry) = self.entries.get_mut(&key).filter(|entry| entry.dirt != Dirtiness::Clean) else {
                continue;
            };
            let (stored, dirt) = (self.space.key(&[], &key), std::mem::take(&mut entry.dirt));
            record.clear();
            record.extend(entry.written_at.to_le_bytes());
            if let (Dirtiness::Appended, 1..MOST_APPENDED, Some(all)) = (dirt, entry.records, entry.value.appendable())
            {
                record.extend_from_slice(&all[entry.stored_bytes as usize..]);
                writes.merge(&RowKey::of(&[&stored, &[entry.records]]), &record);
                (entry.records, entry.stored_bytes) = (entry.records + 1, all.len() as u32);
                continue;
            }
            (1..entry.records).for_each(|number| writes.delete(&RowKey::of(&[&stored, &[number]])));
            if entry.value.is_empty() {
                writes.delete(&stored);
                self.bytes = self.bytes.saturating_sub(key.len() + entry.value.size());
                self.entries.remove(&key);
            } else {
                entry.value.encode(&mut record)?;
                if record.len() > 1 << 31 {
                    return Err(SqlState::ProgramLimitExceeded.error("the state of one key is larger than 2 GB"));
                }
                writes.put(&stored, &record);
                (entry.records, entry.stored_bytes) = (1, record.len() as u32 - 8);
            }
        }
        if evicts {
            if self.is_complete && !self.entries.is_empty() {
                (self.is_complete, self.evicted) = (false, Some(BloomFilter::new((self.bytes() / 16).min(16 << 20))));
            }
            if let Some(evicted) = &mut self.evicted {
                self.entries.keys().for_each(|key| evicted.add(key));
            }
            (self.entries, self.bytes) = (Map::default(), 0);
        }
        Ok(())
    }

    /// Deletes some expired records from the store. Their cached copies have expired too, and go with the next
    /// eviction.
    pub(super) fn sweep(&mut self, writes: &mut Writes) -> Result<()> {
        if self.ttl.is_none() {
            return Ok(());
        }
        let from = std::mem::replace(&mut self.sweep.0, self.space.key(&[], &[]));
        let mut records = self.space.store.range(from..self.space.end());
        for record in records.by_ref().take(SWEPT + self.sweep.1) {
            let (key, value) = record?;
            if value.first_chunk().is_some_and(|at| self.is_expired(i64::from_le_bytes(*at)))
                && !V::decode(&value[8..]).is_ok_and(|it| it.is_owed())
            {
                writes.delete(&key);
            }
        }
        let next = records.next().transpose()?;
        next.into_iter().for_each(|(key, _)| self.sweep.0 = RowKey::from(&*key));
        Ok(())
    }
}
