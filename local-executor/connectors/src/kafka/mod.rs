//! The `kafka` and `upsert-kafka` connectors. A split is a partition's range of committed offsets, from where the table
//! starts.

mod clients;
mod config;
mod layout;
mod prefetch;
mod records;
mod start;
mod writer;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::{Fields, SchemaRef};
use datafusion::logical_expr::Expr;
use hopgate_formats::{OptionReader, invalid};
use hopgate_types::{Result, SqlError, SqlState};
use rdkafka::Offset;
use rdkafka::consumer::Consumer;
use regex::Regex;

use crate::columns::ExternalColumns;
use crate::connector::{Capabilities, Connector};
use crate::splits::{SplitReader, lazily};
use crate::{ConnectorMemo, Morsels, RecordFingerprint, Sink, SinkMode, Split};
use clients::{ConsumerPool, PooledConsumer};
use layout::RecordLayout;
use start::KafkaStart;
use writer::TopicWriter;

type TopicPartition = (String, i32);

struct Kafka {
    clients: Arc<ConsumerPool>,
    topics: Topics,
    start: KafkaStart,
    /// Whether the user has declared the topics uncompacted, for brokers that refuse to describe them.
    is_uncompacted: bool,
    columns: ExternalColumns,
    layout: RecordLayout,
    writer: Arc<TopicWriter>,
}

#[derive(Clone)]
enum Topics {
    Named(Vec<String>),
    Matching(Regex),
}

impl Topics {
    fn has(&self, topic: &str) -> bool {
        match self {
            Self::Named(names) => names.iter().any(|it| it == topic),
            Self::Matching(pattern) => is_topic(topic) && pattern.is_match(topic),
        }
    }
}

fn is_topic(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

/// With `is_upsert`, a record holds the new row of a PRIMARY KEY, or no value for its deletion.
pub(crate) fn connect(
    options: &OptionReader<'_>,
    columns: ExternalColumns,
    key: &[String],
    is_upsert: bool,
) -> Result<(Arc<dyn Connector>, Capabilities)> {
    columns.check(false, &records::metadata())?;
    let topics = match (options.get("topic"), options.get("topic-pattern")) {
        (Some(names), None) => {
            let mut names: Vec<_> = names.split(';').map(|name| name.trim().to_owned()).collect();
            if !names.iter().all(|name| is_topic(name)) {
                return Err(invalid("the option \"topic\" must be names of topics, with semicolons between them"));
            }
            names.sort();
            names.dedup();
            Topics::Named(names)
        }
        (None, Some(pattern)) => Topics::Matching(
            Regex::new(&format!("^(?:{pattern})$"))
                .map_err(|error| invalid(format!("invalid \"topic-pattern\": {error}")))?,
        ),
        _ => return Err(invalid("the kafka connector needs one of the options \"topic\" and \"topic-pattern\"")),
    };
    let (layout, start) = (RecordLayout::new(options, &columns, key, is_upsert)?, KafkaStart::new(options, is_upsert)?);
    let (is_changelog, writer) =
        (layout.is_changelog(), TopicWriter::new(options, topics.clone(), layout.clone(), &columns)?);
    let takes = match (is_upsert, is_changelog) {
        (true, _) => SinkMode::Upserts,
        (_, true) => SinkMode::Changes,
        _ => SinkMode::Inserts,
    };
    let is_endless =
        options.choice("scan.bounded.mode", &[("unbounded", true), ("latest-offset", false)])?.unwrap_or(true);
    // The option is accepted and ignored, since every probe finds new partitions.
    options.duration("scan.topic-partition-discovery.interval")?;
    let follows_end = start.may_be_latest();
    let is_uncompacted = options.choice("topic.cleanup-policy", &[("delete", ())])?.is_some();
    let capabilities = Capabilities {
        is_log: true,
        is_endless,
        takes: Some(takes),
        is_upsert,
        interval: Duration::from_millis(200),

        decoding_fingerprint: layout.fingerprint(),
        is_changelog,
        unprojectable: is_changelog.then(crate::connector::unprojectable_changes).or(follows_end.then(|| {
            SqlError::unsupported("a projection on a table that starts at the latest offset").with_hint(
                "A query of such a table finds no rows. Start it at a 'timestamp', or at the 'earliest-offset'.",
            )
        })),
        ..Capabilities::default()
    };
    Ok((
        Arc::new(Kafka {
            clients: ConsumerPool::new(config::config(options)?),
            topics,
            start,
            is_uncompacted,
            columns,
            layout,
            writer,
        }),
        capabilities,
    ))
}

impl Kafka {
    /// A reader of some offsets that asks for no columns, to get record fingerprints.
    fn bare(&self, split: &Split, offsets: Range<i64>) -> Result<records::PartitionReader> {
        let (split, decoder) =
            (Split { offsets, after: None, ..split.clone() }, Arc::new(self.layout.decoder(&Fields::empty())));
        records::PartitionReader::open(self.clients.lend()?, split, decoder, Arc::default())
    }

    fn partitions(&self, client: &PooledConsumer) -> Result<Vec<TopicPartition>> {
        let mut partitions = match &self.topics {
            Topics::Named(names) => {
                names.iter().map(|it| client.partitions(Some(it), |_| true)).collect::<Result<Vec<_>>>()?.concat()
            }
            Topics::Matching(pattern) => client.partitions(None, |topic| pattern.is_match(topic))?,
        };
        partitions.sort();
        Ok(partitions)
    }
}

impl Connector for Kafka {
    fn sink(self: Arc<Self>, _: &str) -> Result<Box<dyn Sink>> {
        self.writer.clone().open()
    }

    fn keep_in(&self, memo: ConnectorMemo) {
        self.start.keep_in(memo);
    }

    fn check_no_hidden_deletes(&self) -> Result<()> {
        let mut topics: Vec<_> = self.partitions(&self.clients.lend()?)?.into_iter().map(|(topic, _)| topic).collect();
        topics.dedup();
        let compacted = match self.clients.compacted(&topics) {
            Ok(Some(compacted)) => compacted,
            Err(error) if !self.is_uncompacted => {
                let hint = "Allow DescribeConfigs on it. If you are sure that it is not, set 'topic.cleanup-policy' = 'delete'.";
                return Err(error.with_hint(hint));
            }
            _ => return Ok(()),
        };
        Err(SqlState::ObjectNotInPrerequisiteState
            .error(format!("topic \"{compacted}\" is compacted, so its records vanish with no trace in the offsets"))
            .with_hint("Keep projections on topics whose cleanup.policy is delete."))
    }

    fn probe(self: Arc<Self>) -> Result<(Vec<Split>, Arc<dyn SplitReader>)> {
        let client = self.clients.lend()?;
        let partitions = self.partitions(&client)?;
        if partitions.is_empty() {
            return Ok((Vec::new(), self));
        }
        // The ends are fetched first, so a start timestamp that is not found later lies after them.
        let (ends, firsts) = (client.edges(&partitions, Offset::End)?, client.edges(&partitions, Offset::Beginning)?);
        let stamp: Arc<str> = client.client().fetch_cluster_id(Duration::ZERO).unwrap_or_default().into();
        let whole = partitions.iter().enumerate().map(|(index, (topic, number))| Split {
            offsets: firsts[index]..ends[index],
            first: firsts[index],
            ..Split::whole(format!("topic {topic}, partition {number}").into(), stamp.clone(), 1)
        });
        let whole: Vec<_> = whole.collect();
        let starts = self
            .start
            .offsets(&client, &partitions, &|index, offset| self.fingerprint_before(&whole[index], offset))?;
        let splits = whole.into_iter().zip(starts).map(|(split, (start, after))| match after {
            Some(record_fingerprint) if record_fingerprint.offset >= split.offsets.end => Err(split.replaced()),
            _ => Ok(Split {
                offsets: split.first.max(start).min(split.offsets.end)..split.offsets.end,
                is_trimmed: start <= split.first,
                after,
                ..split
            }),
        });
        Ok((splits.collect::<Result<_>>()?, self))
    }
}

impl SplitReader for Kafka {
    /// Looks two offsets back, since a transaction marker may follow the last record.
    fn fingerprint_before(&self, split: &Split, offset: i64) -> Result<Option<RecordFingerprint>> {
        if split.first < offset && offset <= split.offsets.end {
            self.bare(split, split.first.max(offset - 2)..offset)?.last_fingerprint()
        } else {
            Ok(None)
        }
    }

    fn has(&self, split: Split, record_fingerprint: RecordFingerprint) -> Result<bool> {
        self.bare(&split, record_fingerprint.offset..record_fingerprint.offset + 1)?.has(record_fingerprint)
    }

    fn read(self: Arc<Self>, splits: Vec<Split>, schema: SchemaRef, _: &[Expr]) -> Result<Morsels> {
        let (wanted, metadata) = self.columns.divide(&schema);
        let (decoder, metadata) = (Arc::new(self.layout.decoder(&wanted)), Arc::<[_]>::from(metadata));
        let groups = prefetch::PrefetchGroup::of_splits(&splits);
        Ok(Box::new(splits.into_iter().zip(groups).map(move |(split, group)| {
            let (clients, decoder, metadata) = (self.clients.clone(), decoder.clone(), metadata.clone());
            lazily(move || {
                Ok(records::PartitionReader::open(clients.lend()?, split, decoder, metadata)?
                    .with_group(group.as_deref()))
            })
        })))
    }
}
