//! The `kafka` connector. A part is the committed offsets of a partition, from where the table starts.

mod clients;
mod config;
mod records;
mod writer;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::{Fields, SchemaRef};
use datafusion::logical_expr::Expr;
use hopgate_sql::{Result, SqlError, SqlState};
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaResult;
use rdkafka::types::RDKafkaErrorCode;
use rdkafka::{Offset, TopicPartitionList};
use regex::Regex;

use crate::columns::{Columns, Origin};
use crate::extent::{Reader, lazily};
use crate::external::{Connector, Traits};
use crate::formats::Format;
use crate::options::{Given, invalid};
use crate::{Part, Pieces, Seal, Sink, Takes};
use clients::{Client, Clients, PATIENCE};
use writer::{Half, Writer};

type Partition = (String, i32);

struct Kafka {
    clients: Arc<Clients>,
    topics: Topics,
    start: Start,
    columns: Columns,
    format: Format,
    /// Only a table of one topic has it.
    writer: Option<Arc<Writer>>,
}

enum Topics {
    Named(Vec<String>),
    Matching(Regex),
}

enum Start {
    Earliest,
    Latest,
    /// The group's committed offsets, and where to start without one, if anywhere.
    Group(Option<Box<Start>>),
    Time(i64),
    Offsets(HashMap<i32, i64>),
}

fn is_topic(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

/// A record for each change to a PRIMARY KEY, with no value for a deletion.
pub(crate) fn connect_upserts(
    given: &Given<'_>,
    columns: &Columns,
    key: &[String],
) -> Result<(Arc<dyn Connector>, Traits)> {
    columns.check(false, &[])?;
    let (topic, all) = (given.required("topic")?, columns.with(&Origin::Record));
    if key.is_empty() || !is_topic(topic) {
        return Err(invalid("the upsert-kafka connector needs a PRIMARY KEY, and the name of one topic"));
    }
    let repeats_key = given.choice("value.fields-include", &[("ALL", true), ("EXCEPT_KEY", false)])?.unwrap_or(true);
    let half = |scope: &str, fields: Fields| {
        Format::new(given.required(&format!("{scope}format"))?, scope, given, fields.clone())
            .map(|it| Half::new(it, fields))
    };
    let value = half("value.", all.iter().filter(|it| repeats_key || !key.contains(it.name())).cloned().collect())?;
    let key = half("key.", key.iter().filter_map(|name| Some(all.find(name)?.1.clone())).collect())?;
    Ok((Writer::new(given, topic, Some(key), value)?, Traits::only_written(Takes::Upserts)))
}

pub(crate) fn connect(given: &Given<'_>, columns: Columns) -> Result<(Arc<dyn Connector>, Traits)> {
    columns.check(false, &records::metadata())?;
    let topics = match (given.get("topic"), given.get("topic-pattern")) {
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
    let (scope, name) = given
        .get("value.format")
        .map_or_else(|| given.required("format").map(|it| ("", it)), |it| Ok(("value.", it)))?;
    let (format, start) = (Format::of_topic(name, scope, given, columns.with(&Origin::Record))?, Start::new(given)?);
    let is_changelog = format.envelope.is_some();
    let writer = match &topics {
        Topics::Named(names) if !is_changelog && let [topic] = &names[..] => {
            Some(Writer::new(given, topic, None, Half::new(format.clone(), columns.with(&Origin::Record)))?)
        }
        _ => None,
    };
    let is_endless =
        given.choice("scan.bounded.mode", &[("unbounded", true), ("latest-offset", false)])?.unwrap_or(true);
    // Each probe finds new partitions.
    given.duration("scan.topic-partition-discovery.interval")?;
    let follows_end =
        matches!(&start, Start::Latest) || matches!(&start, Start::Group(Some(it)) if matches!(**it, Start::Latest));
    let traits = Traits {
        is_log: true,
        is_endless,
        takes: writer.is_some().then_some(Takes::Inserts),
        interval: Duration::from_millis(200),
        idle_timeout: given.duration("scan.watermark.idle-timeout")?.filter(|it| !it.is_zero()),
        reading: format.reading(),
        is_changelog,
        unprojectable: is_changelog.then(crate::external::unprojectable_changes).or(follows_end.then(|| {
            SqlError::unsupported("a projection on a table that starts at the latest offset").with_hint(
                "A query of such a table finds no rows. Start it at a 'timestamp', or at the 'earliest-offset'.",
            )
        })),
        ..Traits::default()
    };
    Ok((
        Arc::new(Kafka { clients: Clients::new(config::config(given)?), topics, start, columns, format, writer }),
        traits,
    ))
}

impl Start {
    fn new(given: &Given<'_>) -> Result<Self> {
        let modes =
            ["earliest-offset", "latest-offset", "group-offsets", "timestamp", "specific-offsets"].map(|it| (it, it));
        let default = if given.get("properties.group.id").is_some() { "group-offsets" } else { "earliest-offset" };
        let reset = given.choice("properties.auto.offset.reset", &["earliest", "latest", "none"].map(|it| (it, it)))?;
        Ok(match given.choice("scan.startup.mode", &modes)?.unwrap_or(default) {
            "earliest-offset" => Self::Earliest,
            "latest-offset" => Self::Latest,
            "group-offsets" => given.required("properties.group.id").map(|_| match reset {
                Some("none") => Self::Group(None),
                Some("latest") => Self::Group(Some(Box::new(Self::Latest))),
                _ => Self::Group(Some(Box::new(Self::Earliest))),
            })?,
            "timestamp" => {
                let key = "scan.startup.timestamp-millis";
                Self::Time(given.required(key).and(given.number::<i64>(key))?.unwrap_or(0).max(0))
            }
            _ => {
                let offsets = given.required("scan.startup.specific-offsets")?.split(';').map(|pair| {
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

    /// Where each partition starts, if that is after its first offset.
    fn offsets(&self, client: &Client, partitions: &[Partition]) -> Result<Vec<i64>> {
        Ok(match self {
            Self::Earliest => vec![0; partitions.len()],
            Self::Latest => vec![i64::MAX; partitions.len()],
            Self::Offsets(offsets) => {
                partitions.iter().map(|(_, number)| offsets.get(number).copied().unwrap_or(0)).collect()
            }
            Self::Time(millis) => {
                let found =
                    ask(client, partitions, Offset::Offset(*millis), |list| client.offsets_for_times(list, PATIENCE))?;
                found.into_iter().map(|offset| offset.unwrap_or(i64::MAX)).collect()
            }
            Self::Group(otherwise) => {
                let committed =
                    ask(client, partitions, Offset::Invalid, |list| client.committed_offsets(list, PATIENCE))?;
                let otherwise = otherwise.as_ref().map(|it| it.offsets(client, partitions)).transpose()?;
                let offsets = committed
                    .into_iter()
                    .enumerate()
                    .map(|(index, offset)| offset.or(Some(otherwise.as_ref()?[index])));
                offsets.collect::<Option<_>>().ok_or_else(|| {
                    SqlState::ObjectNotInPrerequisiteState
                        .error("the consumer group has committed no offset for a partition")
                })?
            }
        })
    }
}

/// Asks the brokers for one offset of each partition.
fn ask(
    client: &Client,
    partitions: &[Partition],
    question: Offset,
    request: impl FnOnce(TopicPartitionList) -> KafkaResult<TopicPartitionList>,
) -> Result<Vec<Option<i64>>> {
    let ask = || {
        let mut list = TopicPartitionList::new();
        partitions.iter().try_for_each(|(topic, number)| list.add_partition(topic, *number).set_offset(question))?;
        let list = request(list)?;
        list.elements().iter().try_for_each(|answer| answer.error()).map(|()| list.to_topic_map())
    };
    let answers = ask().map_err(|error| client.failure(error))?;
    Ok(partitions.iter().map(|partition| answers.get(partition)?.to_raw().filter(|offset| *offset >= 0)).collect())
}

impl Kafka {
    fn partitions(&self, client: &Client) -> Result<Vec<Partition>> {
        let (names, pattern) = match &self.topics {
            Topics::Named(names) => (names.iter().map(|name| Some(name.as_str())).collect(), None),
            Topics::Matching(pattern) => (vec![None], Some(pattern)),
        };
        let mut partitions = Vec::new();
        for name in names {
            let metadata = client.fetch_metadata(name, PATIENCE).map_err(|error| client.failure(error))?;
            for topic in metadata.topics().iter().filter(|topic| pattern.is_none_or(|it| it.is_match(topic.name()))) {
                if let Some(error) = topic.error() {
                    return Err(client.failure(format_args!(
                        "topic \"{}\": {}",
                        topic.name(),
                        RDKafkaErrorCode::from(error)
                    )));
                }
                partitions.extend(topic.partitions().iter().map(|partition| (topic.name().to_owned(), partition.id())));
            }
        }
        partitions.sort();
        Ok(partitions)
    }
}

impl Connector for Kafka {
    fn sink(self: Arc<Self>, label: &str) -> Result<Box<dyn Sink>> {
        self.writer
            .clone()
            .ok_or_else(|| SqlError::unsupported("writing to several topics, or in a format of changes,"))?
            .sink(label)
    }

    /// A broker that will not describe its topics gets the benefit of the doubt.
    fn check_followable(&self) -> Result<()> {
        let mut topics: Vec<_> = self.partitions(&self.clients.lend()?)?.into_iter().map(|(topic, _)| topic).collect();
        topics.dedup();
        let Some(compacted) = self.clients.compacted(&topics) else { return Ok(()) };
        Err(SqlState::ObjectNotInPrerequisiteState
            .error(format!("topic \"{compacted}\" is compacted, so its records vanish with no trace in the offsets"))
            .with_hint("Keep projections on topics whose cleanup.policy is delete."))
    }

    fn probe(self: Arc<Self>) -> Result<(Vec<Part>, Arc<dyn Reader>)> {
        let client = self.clients.lend()?;
        let partitions = self.partitions(&client)?;
        if partitions.is_empty() {
            return Ok((Vec::new(), self));
        }
        // Under read_committed, the end is the first offset of any transaction that is still open.
        let edge = |edge| {
            let offsets = ask(&client, &partitions, edge, |list| client.offsets_for_times(list, PATIENCE))?;
            offsets
                .into_iter()
                .collect::<Option<Vec<_>>>()
                .ok_or_else(|| client.failure("a partition's offsets are not known"))
        };
        // The ends come first: a start that is not found then lies after them.
        let (ends, firsts, starts) =
            (edge(Offset::End)?, edge(Offset::Beginning)?, self.start.offsets(&client, &partitions)?);
        let stamp: Arc<str> = client.client().fetch_cluster_id(Duration::ZERO).unwrap_or_default().into();
        let parts = partitions.iter().enumerate().map(|(index, (topic, number))| Part {
            key: format!("topic {topic}, partition {number}").into(),
            stamp: stamp.clone(),
            offsets: firsts[index].max(starts[index]).min(ends[index])..ends[index],
            is_trimmed: starts[index] <= firsts[index],
            first: firsts[index],
            density: 1,
            arrived: None,
        });
        Ok((parts.collect(), self))
    }
}

impl Reader for Kafka {
    fn seal(&self, part: Part) -> Result<Option<Seal>> {
        records::Records::open(
            self.clients.lend()?,
            part,
            Arc::new(self.format.decoder(&Default::default())),
            Arc::default(),
        )?
        .seal()
    }

    fn read(self: Arc<Self>, parts: Vec<Part>, schema: SchemaRef, _: &[Expr]) -> Result<Pieces> {
        let (wanted, metadata) = self.columns.divide(&schema);
        let (decoder, metadata) = (Arc::new(self.format.decoder(&wanted)), Arc::<[_]>::from(metadata));
        Ok(Box::new(parts.into_iter().map(move |part| {
            let (clients, decoder, metadata) = (self.clients.clone(), decoder.clone(), metadata.clone());
            lazily(move || records::Records::open(clients.lend()?, part, decoder, metadata))
        })))
    }
}
