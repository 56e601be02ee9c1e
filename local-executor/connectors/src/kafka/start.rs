//! Where a table starts in each Kafka partition, as `scan.startup.mode` says.

use std::collections::HashMap;
use std::sync::OnceLock;

use hopgate_formats::{OptionReader, invalid};
use hopgate_types::{Result, SqlError, SqlState};
use rdkafka::Offset;
use rdkafka::consumer::Consumer;

use super::TopicPartition;
use super::clients::{PATIENCE, PooledConsumer};
use crate::{ConnectorMemo, RecordFingerprint};

/// A start offset, and the fingerprint of a record before it.
type StartOffset = (i64, Option<RecordFingerprint>);
/// Looks up the fingerprint before an offset, given the partition's index in a list and that offset.
type FingerprintLookup<'a> = &'a dyn Fn(usize, i64) -> Result<Option<RecordFingerprint>>;

pub(super) enum KafkaStart {
    Earliest,
    Latest,
    /// The offsets that a group had committed when the table was first read.
    Group(Box<GroupStart>),
    Time(i64),
    Offsets(HashMap<i32, i64>),
}

pub(super) struct GroupStart {
    /// Where to start in a partition that had no committed offset, if anywhere.
    otherwise: Option<KafkaStart>,
    /// The memo's key: the consumer group and the topics.
    question: String,
    memo: OnceLock<ConnectorMemo>,
    committed: OnceLock<HashMap<TopicPartition, Option<StartOffset>>>,
}

impl GroupStart {
    /// The group's offsets, fetched once and kept in the memo. A table that followed them would shrink as other
    /// consumers commit.
    fn committed(
        &self,
        client: &PooledConsumer,
        partitions: &[TopicPartition],
        record_fingerprint: FingerprintLookup<'_>,
    ) -> Result<&HashMap<TopicPartition, Option<StartOffset>>> {
        if let Some(committed) = self.committed.get() {
            return Ok(committed);
        }
        let ask = || {
            let committed = client.ask(partitions, Offset::Invalid, |list| client.committed_offsets(list, PATIENCE))?;
            if self.otherwise.is_none() && committed.contains(&None) {
                return Err(SqlState::ObjectNotInPrerequisiteState
                    .error("the consumer group has committed no offset for a partition"));
            }
            let marks = committed
                .into_iter()
                .enumerate()
                .map(|(index, offset)| offset.map(|it| Ok((it, record_fingerprint(index, it)?))).transpose());
            Ok(partitions.iter().cloned().zip(marks.collect::<Result<Vec<_>>>()?).collect::<Vec<_>>())
        };
        let memo = self.memo.get().ok_or_else(|| SqlError::internal("a table has nowhere to keep its start"))?;
        let settled = memo.settled(&self.question, ask)?;
        Ok(self.committed.get_or_init(|| settled.into_iter().collect()))
    }
}

impl KafkaStart {
    /// Upserts are read from their start by default, since any record may be the last of its key.
    pub(super) fn new(options: &OptionReader<'_>, is_upsert: bool) -> Result<Self> {
        let modes =
            ["earliest-offset", "latest-offset", "group-offsets", "timestamp", "specific-offsets"].map(|it| (it, it));
        let default = if options.get("properties.group.id").is_some() && !is_upsert {
            "group-offsets"
        } else {
            "earliest-offset"
        };
        let reset =
            options.choice("properties.auto.offset.reset", &["earliest", "latest", "none"].map(|it| (it, it)))?;
        Ok(match options.choice("scan.startup.mode", &modes)?.unwrap_or(default) {
            "earliest-offset" => Self::Earliest,
            "latest-offset" => Self::Latest,
            "group-offsets" => Self::Group(Box::new(GroupStart {
                otherwise: match reset {
                    Some("none") => None,
                    Some("latest") => Some(Self::Latest),
                    _ => Some(Self::Earliest),
                },
                question: [
                    options.required("properties.group.id")?,
                    options.get("topic").or(options.get("topic-pattern")).unwrap_or_default(),
                ]
                .join("\n"),
                memo: OnceLock::new(),
                committed: OnceLock::new(),
            })),
            "timestamp" => {
                let key = "scan.startup.timestamp-millis";
                Self::Time(options.required(key).and(options.number::<i64>(key))?.unwrap_or(0).max(0))
            }
            _ => {
                let offsets = options.required("scan.startup.specific-offsets")?.split(';').map(|pair| {
                    let (partition, offset) = pair.trim().strip_prefix("partition:")?.split_once(",offset:")?;
                    Some((partition.parse().ok()?, offset.parse().ok()?))
                });
                Self::Offsets(offsets.collect::<Option<_>>().ok_or_else(|| {
                    invalid("invalid \"scan.startup.specific-offsets\"")
                        .with_hint("Write it as partition:0,offset:42;partition:1,offset:300.")
                })?)
            }
        })
    }

    pub(super) fn keep_in(&self, memo: ConnectorMemo) {
        if let Self::Group(group) = self {
            group.memo.get_or_init(|| memo);
        }
    }

    pub(super) fn may_be_latest(&self) -> bool {
        match self {
            Self::Group(group) => matches!(group.otherwise, Some(Self::Latest)),
            other => matches!(other, Self::Latest),
        }
    }

    /// The start offset of each partition. The caller clamps it to the offsets that the partition has.
    pub(super) fn offsets(
        &self,
        client: &PooledConsumer,
        partitions: &[TopicPartition],
        record_fingerprint: FingerprintLookup<'_>,
    ) -> Result<Vec<StartOffset>> {
        let offsets = match self {
            Self::Earliest => vec![0; partitions.len()],
            Self::Latest => vec![i64::MAX; partitions.len()],
            Self::Offsets(offsets) => {
                partitions.iter().map(|(_, number)| offsets.get(number).copied().unwrap_or(0)).collect()
            }
            Self::Time(millis) => {
                let found =
                    client.ask(partitions, Offset::Offset(*millis), |list| client.offsets_for_times(list, PATIENCE))?;
                found.into_iter().map(|offset| offset.unwrap_or(i64::MAX)).collect()
            }
            Self::Group(group) => {
                let committed = group.committed(client, partitions, record_fingerprint)?;
                let start = |partition| match committed.get(partition) {
                    Some(Some(mark)) => *mark,
                    Some(None) if self.may_be_latest() => (i64::MAX, None),
                    _ => (0, None),
                };
                return Ok(partitions.iter().map(start).collect());
            }
        };
        Ok(offsets.into_iter().map(|offset| (offset, None)).collect())
    }
}
