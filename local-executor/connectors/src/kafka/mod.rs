//! The `kafka` connector. A part is the committed offsets of a partition, from where the table starts.

mod clients;
mod config;
mod records;
mod start;
mod writer;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::{Fields, SchemaRef};
use datafusion::logical_expr::Expr;
use hopgate_types::{Result, SqlError, SqlState};
use rdkafka::Offset;
use rdkafka::consumer::Consumer;
use regex::Regex;

use crate::columns::{Columns, Origin};
use crate::extent::{Reader, lazily};
use crate::external::{Connector, Traits};
use crate::formats::Format;
use crate::options::{Given, invalid};
use crate::{Memo, Part, Pieces, Seal, Sink, Takes};
use clients::{Client, Clients};
use start::Start;
use writer::{Half, Writer};

type Partition = (String, i32);

struct Kafka {
    clients: Arc<Clients>,
    topics: Topics,
    start: Start,
    /// So the user says, for brokers that will not.
    is_uncompacted: bool,
    columns: Columns,
    format: Format,
    /// Only a table of one topic has it.
    writer: Option<Arc<Writer>>,
}

enum Topics {
    Named(Vec<String>),
    Matching(Regex),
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
            .map(|it| Half::new(it, columns.as_declared(&fields)))
    };
    let value = half("value.", all.iter().filter(|it| repeats_key || !key.contains(it.name())).cloned().collect())?;
    let key = half("key.", key.iter().filter_map(|name| Some(all.find(name)?.1.clone())).collect())?;
    Ok((Writer::new(given, topic, Some(key), value)?, Traits::only_written(Takes::Upserts)))
}

pub(crate) fn connect(given: &Given<'_>, columns: Columns, key: &[String]) -> Result<(Arc<dyn Connector>, Traits)> {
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
    let (format, start) =
        (Format::of_topic(name, scope, given, columns.with(&Origin::Record), key)?, Start::new(given)?);
    let is_changelog = format.envelope.is_some();
    let writer = match &topics {
        Topics::Named(names) if !is_changelog && let [topic] = &names[..] => Some(Writer::new(
            given,
            topic,
            None,
            Half::new(format.clone(), columns.as_declared(&columns.with(&Origin::Record))),
        )?),
        _ => None,
    };
    let is_endless =
        given.choice("scan.bounded.mode", &[("unbounded", true), ("latest-offset", false)])?.unwrap_or(true);
    // Each probe finds new partitions.
    given.duration("scan.topic-partition-discovery.interval")?;
    let follows_end = start.may_be_latest();
    let is_uncompacted = given.choice("topic.cleanup-policy", &[("delete", ())])?.is_some();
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
        Arc::new(Kafka {
            clients: Clients::new(config::config(given)?),
            topics,
            start,
            is_uncompacted,
            columns,
            format,
            writer,
        }),
        traits,
    ))
}

impl Kafka {
    /// Some records, of which nothing is to be decoded.
    fn bare(&self, part: &Part, offsets: Range<i64>) -> Result<records::Records> {
        let (part, decoder) = (Part { offsets, after: None, ..part.clone() }, self.format.decoder(&Fields::empty()));
        records::Records::open(self.clients.lend()?, part, Arc::new(decoder), Arc::default())
    }

    fn partitions(&self, client: &Client) -> Result<Vec<Partition>> {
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
    fn sink(self: Arc<Self>, label: &str) -> Result<Box<dyn Sink>> {
        self.writer
            .clone()
            .ok_or_else(|| SqlError::unsupported("writing to several topics, or in a format of changes,"))?
            .sink(label)
    }

    fn keep_in(&self, memo: Memo) {
        self.start.keep_in(memo);
    }

    fn check_followable(&self) -> Result<()> {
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

    fn probe(self: Arc<Self>) -> Result<(Vec<Part>, Arc<dyn Reader>)> {
        let client = self.clients.lend()?;
        let partitions = self.partitions(&client)?;
        if partitions.is_empty() {
            return Ok((Vec::new(), self));
        }
        // The ends come first: a start that is not found then lies after them.
        let (ends, firsts) = (client.edges(&partitions, Offset::End)?, client.edges(&partitions, Offset::Beginning)?);
        let stamp: Arc<str> = client.client().fetch_cluster_id(Duration::ZERO).unwrap_or_default().into();
        let whole = partitions.iter().enumerate().map(|(index, (topic, number))| Part {
            offsets: firsts[index]..ends[index],
            first: firsts[index],
            ..Part::whole(format!("topic {topic}, partition {number}").into(), stamp.clone(), 1)
        });
        let whole: Vec<_> = whole.collect();
        let starts =
            self.start.offsets(&client, &partitions, &|index, offset| self.seal_before(&whole[index], offset))?;
        let parts = whole.into_iter().zip(starts).map(|(part, (start, after))| match after {
            Some(seal) if seal.offset >= part.offsets.end => Err(part.replaced()),
            _ => Ok(Part {
                offsets: part.first.max(start).min(part.offsets.end)..part.offsets.end,
                is_trimmed: start <= part.first,
                after,
                ..part
            }),
        });
        Ok((parts.collect::<Result<_>>()?, self))
    }
}

impl Reader for Kafka {
    /// A transaction's marker may follow it.
    fn seal_before(&self, part: &Part, offset: i64) -> Result<Option<Seal>> {
        match part.first < offset && offset <= part.offsets.end {
            true => self.bare(part, part.first.max(offset - 2)..offset)?.last_seal(),
            false => Ok(None),
        }
    }

    fn has(&self, part: Part, seal: Seal) -> Result<bool> {
        self.bare(&part, seal.offset..seal.offset + 1)?.has(seal)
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
