//! Fetches a few records of each of many partitions at once. To assign them one by one would cost a wait for each.
//!
//! It only gathers records. Each partition's reader checks them, and fetches by itself whatever is missing.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::message::OwnedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::clients::ConsumerPool;
use super::records::{first_to_fetch, partition_of};
use crate::Split;

/// A split with more offsets than this is worth a wait of its own.
const FEW_OFFSETS: i64 = 1000;
const MOST_PARTITIONS: usize = 256;
const MOST_BYTES: usize = 16 << 20;
/// What a record takes besides its key and value.
const RECORD_BYTES: usize = 200;
const LONGEST_SILENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Prefetched {
    pub(super) records: VecDeque<OwnedMessage>,
    /// Whether the split has no others.
    pub(super) is_complete: bool,
}

/// Some partitions of one topic, each with the first offset to fetch and the end.
pub(super) struct PrefetchGroup {
    topic: String,
    offsets: HashMap<i32, (i64, i64)>,
    fetched: Mutex<Option<HashMap<i32, Prefetched>>>,
}

impl PrefetchGroup {
    /// The group of each split, if it has one.
    pub(super) fn of_splits(splits: &[Split]) -> Vec<Option<Arc<Self>>> {
        let small = |split: &Split| {
            let offsets = (first_to_fetch(split), split.offsets.end);
            partition_of(split).ok().filter(|_| offsets.1 - offsets.0 <= FEW_OFFSETS).map(|it| (it, offsets))
        };
        let mut members: Vec<_> =
            splits.iter().enumerate().filter_map(|(index, it)| Some((index, small(it)?))).collect();
        // Two splits of one partition cannot be fetched together.
        let mut seen = HashSet::new();
        members.retain(|(_, (partition, _))| seen.insert(partition.clone()));
        let mut groups = vec![None; splits.len()];
        let topics = members.chunk_by(|(_, ((a, _), _)), (_, ((b, _), _))| a == b);
        for members in topics.flat_map(|it| it.chunks(MOST_PARTITIONS)).filter(|it| it.len() > 1) {
            let (_, ((topic, _), _)) = &members[0];
            let offsets = members.iter().map(|(_, ((_, number), offsets))| (*number, *offsets)).collect();
            let group = Arc::new(Self { topic: topic.clone(), offsets, fetched: Mutex::default() });
            members.iter().for_each(|(index, _)| groups[*index] = Some(group.clone()));
        }
        groups
    }

    /// The records of one partition. The first call fetches those of all.
    pub(super) fn take(&self, clients: &Arc<ConsumerPool>, number: i32) -> Prefetched {
        let mut fetched = self.fetched.lock();
        fetched.get_or_insert_with(|| self.fetch(clients).unwrap_or_default()).remove(&number).unwrap_or_default()
    }

    fn fetch(&self, clients: &Arc<ConsumerPool>) -> Option<HashMap<i32, Prefetched>> {
        let (client, mut list) = (clients.lend().ok()?, TopicPartitionList::new());
        for (number, (first, _)) in &self.offsets {
            list.add_partition_offset(&self.topic, *number, Offset::Offset(*first)).ok()?;
        }
        client.assign(&list).ok()?;
        let (mut fetched, mut bytes) = (HashMap::<_, Prefetched>::new(), 0);
        let mut awaited: HashSet<_> = self.offsets.keys().copied().collect();
        while !awaited.is_empty() {
            match client.poll(LONGEST_SILENCE).filter(|_| bytes < MOST_BYTES) {
                Some(Ok(record)) => {
                    let (number, size) = (record.partition(), record.payload_len() + record.key_len());
                    let (own, (_, end)) = (fetched.entry(number).or_default(), self.offsets.get(&number)?);
                    bytes += size + RECORD_BYTES;
                    if !own.is_complete {
                        own.records.push_back(record.detach());
                        own.is_complete = record.offset() + 1 >= *end;
                    }
                    if own.is_complete {
                        awaited.remove(&number);
                    }
                }
                Some(Err(KafkaError::PartitionEOF(number))) => _ = awaited.remove(&number),
                _ => return Some(fetched),
            }
        }
        // A split may end in a transaction's marker, which moves the position and gives no record.
        for position in client.position().ok()?.elements() {
            let (number, position) = (position.partition(), position.offset().to_raw());
            fetched.entry(number).or_default().is_complete |= position >= Some(self.offsets.get(&number)?.1);
        }
        Some(fetched)
    }
}
