//! A Kafka broker on loopback, after the protocol guide, with the faults that librdkafka's mock cluster cannot have.
//! Each topic has one partition, and nothing can be written to it by a client.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio_rustls::rustls::{ServerConfig, ServerConnection, StreamOwned};

/// The key of each request that it knows, with the last version.
const REQUESTS: [(i16, i16); 11] =
    [(0, 3), (1, 4), (2, 2), (3, 4), (9, 1), (10, 1), (17, 1), (18, 3), (22, 0), (32, 0), (36, 0)];
const UNKNOWN_TOPIC: i16 = 3;
const NO_LEADER: i16 = 5;
const NOT_AUTHORIZED: i16 = 29;
const WRONG_LOGIN: i16 = 58;

#[derive(Default)]
pub(crate) struct Topic {
    /// A batch for each offset. One that compaction has emptied has no record.
    pub(crate) records: Vec<Option<String>>,
    /// The next fetch meets a new leader, which for a second knows of no more than this offset.
    pub(crate) next_leader_knows: Option<usize>,
    lag: Option<(usize, Instant)>,
    pub(crate) is_compacted: bool,
    pub(crate) committed: Option<i64>,
}

impl Topic {
    fn known_end(&self) -> usize {
        self.lag.filter(|(_, since)| since.elapsed() < Duration::from_secs(1)).map_or(self.records.len(), |it| it.0)
    }
}

#[derive(Default)]
pub(crate) struct Cluster {
    pub(crate) topics: HashMap<String, Topic>,
    pub(crate) refuses_to_describe: bool,
}

pub(crate) struct ScriptedBroker {
    cluster: Arc<Mutex<Cluster>>,
    port: u16,
}

struct Request<'a>(&'a [u8]);

impl Request<'_> {
    fn number(&mut self, bytes: usize) -> i64 {
        let bytes = self.0.split_off(..bytes).unwrap();
        bytes[1..].iter().fold(i64::from(bytes[0].cast_signed()), |sum, byte| sum << 8 | i64::from(*byte))
    }

    fn text(&mut self) -> String {
        let length = self.number(2).max(0) as usize;
        String::from_utf8_lossy(self.0.split_off(..length).unwrap()).into()
    }

    /// The name of its one topic, up to the number of its one partition.
    fn topic(&mut self) -> String {
        (self.number(4), self.text(), self.number(8)).1
    }
}

#[derive(Default)]
struct Response(Vec<u8>);

impl Response {
    /// Each with its width in bytes.
    fn numbers(&mut self, numbers: &[(usize, i64)]) -> &mut Self {
        self.0.extend(numbers.iter().flat_map(|(bytes, number)| number.to_be_bytes()[8 - bytes..].to_vec()));
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.numbers(&[(2, text.len() as i64)]).0.extend(text.as_bytes());
        self
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.numbers(&[(4, bytes.len() as i64)]).0.extend(bytes);
        self
    }

    fn topic(&mut self, name: &str) -> &mut Self {
        self.numbers(&[(4, 1)]).text(name).numbers(&[(4, 1), (4, 0)])
    }

    fn address(&mut self, port: u16) -> &mut Self {
        self.numbers(&[(4, 1)]).text("127.0.0.1").numbers(&[(4, port.into())])
    }

    /// With no checksum, which the client does not ask for. A value has fewer than 58 bytes.
    fn batch(&mut self, offset: usize, value: Option<&String>) {
        let mut batch = Self::default();
        batch.numbers(&[
            (4, 0),
            (1, 2),
            (4, 0),
            (2, 0),
            (4, 0),
            (8, 1),
            (8, 1),
            (8, -1),
            (2, -1),
            (4, -1),
            (4, value.is_some().into()),
        ]);
        if let Some(value) = value {
            let length = value.len() as u8;
            batch.0.extend([&[2 * (length + 6), 0, 0, 0, 1, 2 * length], value.as_bytes(), &[0]].concat());
        }
        self.numbers(&[(8, offset as i64)]).bytes(&batch.0);
    }
}

impl Cluster {
    fn answer(&mut self, key: i64, request: &mut Request<'_>, out: &mut Response, port: u16) {
        match key {
            1 => {
                request.0 = &request.0[17..];
                let (name, from, mut batches) = (request.topic(), request.number(8) as usize, Response::default());
                let topic = self.topics.get_mut(&name).unwrap();
                topic.lag = topic.next_leader_knows.take().map(|end| (end, Instant::now())).or(topic.lag);
                let end = topic.known_end();
                (from..end).for_each(|offset| batches.batch(offset, topic.records[offset].as_ref()));
                out.numbers(&[(4, 0)])
                    .topic(&name)
                    .numbers(&[(2, 0), (8, end as i64), (8, end as i64), (4, 0)])
                    .bytes(&batches.0);
            }
            2 => {
                request.number(5);
                let (name, wants_end) = (request.topic(), request.number(8) == -1);
                let topic = &self.topics[&name];
                let error = if wants_end && topic.known_end() < topic.records.len() { NO_LEADER } else { 0 };
                let offset = if wants_end { topic.known_end() as i64 } else { 0 };
                out.numbers(&[(4, 0)]).topic(&name).numbers(&[(2, error.into()), (8, -1), (8, offset)]);
            }
            3 => {
                let names: Vec<_> = (0..request.number(4)).map(|_| request.text()).collect();
                out.numbers(&[(4, 0), (4, 1)])
                    .address(port)
                    .text("")
                    .text("cluster")
                    .numbers(&[(4, 1), (4, names.len() as i64)]);
                for name in names {
                    match self.topics.contains_key(&name) {
                        true => out
                            .numbers(&[(2, 0)])
                            .text(&name)
                            .numbers(&[(1, 0), (4, 1), (2, 0), (4, 0)])
                            .numbers(&[(4, 1); 5]),
                        false => out.numbers(&[(2, UNKNOWN_TOPIC.into())]).text(&name).numbers(&[(1, 0), (4, 0)]),
                    };
                }
            }
            9 => {
                let name = (request.text(), request.topic()).1;
                out.topic(&name)
                    .numbers(&[(8, self.topics[&name].committed.unwrap_or(-1))])
                    .text("")
                    .numbers(&[(2, 0)]);
            }
            10 => _ = out.numbers(&[(4, 0), (2, 0)]).text("").address(port),
            17 => _ = out.numbers(&[(2, 0), (4, 1)]).text("PLAIN"),
            18 => {
                out.numbers(&[(2, 0), (1, REQUESTS.len() as i64 + 1)]);
                REQUESTS.iter().for_each(|(key, last)| {
                    _ = out.numbers(&[(2, (*key).into()), (2, 0), (2, (*last).into()), (1, 0)])
                });
                out.numbers(&[(4, 0), (1, 0)]);
            }
            22 => _ = out.numbers(&[(4, 0), (2, 0), (8, 7), (2, 0)]),
            32 => {
                let name = (request.number(5), request.text()).1;
                out.numbers(&[(4, 0), (4, 1), (2, if self.refuses_to_describe { NOT_AUTHORIZED.into() } else { 0 })]);
                out.text("").numbers(&[(1, 2)]).text(&name).numbers(&[(4, (!self.refuses_to_describe).into())]);
                if !self.refuses_to_describe {
                    out.text("cleanup.policy")
                        .text(if self.topics[&name].is_compacted { "compact" } else { "delete" })
                        .numbers(&[(3, 0)]);
                }
            }
            36 if request.0.ends_with(b"\0right") => _ = out.numbers(&[(2, 0)]).text("").bytes(b""),
            36 => _ = out.numbers(&[(2, WRONG_LOGIN.into())]).text("Invalid username or password").bytes(b""),
            other => panic!("a client has sent the request {other}"),
        }
    }
}

fn converse(mut socket: impl Read + Write, cluster: &Mutex<Cluster>, port: u16) -> std::io::Result<()> {
    loop {
        let mut length = [0; 4];
        socket.read_exact(&mut length)?;
        let mut bytes = vec![0; u32::from_be_bytes(length) as usize];
        socket.read_exact(&mut bytes)?;
        let (mut request, mut out, mut frame) = (Request(&bytes), Response::default(), Response::default());
        let (key, _version, id, _client) = (request.number(2), request.number(2), request.number(4), request.text());
        cluster.lock().unwrap().answer(key, &mut request, out.numbers(&[(4, id)]), port);
        std::thread::sleep(Duration::from_millis(if key == 1 { 5 } else { 0 }));
        socket.write_all(&frame.bytes(&out.0).0)?;
    }
}

impl ScriptedBroker {
    /// With the topic `events`. A login's password must be `right`.
    pub(crate) fn start(tls: Option<ServerConfig>) -> Self {
        let (listener, tls) = (TcpListener::bind("127.0.0.1:0").unwrap(), tls.map(Arc::new));
        let broker = Self { cluster: Arc::default(), port: listener.local_addr().unwrap().port() };
        broker.cluster().topics.insert("events".into(), Topic::default());
        let (cluster, port) = (broker.cluster.clone(), broker.port);
        let serve = move |socket: TcpStream| {
            let (cluster, tls) = (cluster.clone(), tls.clone());
            socket.set_nodelay(true).unwrap();
            std::thread::spawn(move || match tls {
                Some(tls) => converse(StreamOwned::new(ServerConnection::new(tls).unwrap(), socket), &cluster, port),
                None => converse(socket, &cluster, port),
            });
        };
        std::thread::spawn(move || listener.incoming().flatten().for_each(serve));
        broker
    }

    pub(crate) fn cluster(&self) -> MutexGuard<'_, Cluster> {
        self.cluster.lock().unwrap()
    }

    pub(crate) fn events(&self, change: impl FnOnce(&mut Topic)) {
        change(self.cluster().topics.get_mut("events").unwrap());
    }

    /// A table of one number.
    pub(crate) fn table(&self, name: &str, options: &str) -> String {
        format!(
            "CREATE TABLE {name} (n INT) WITH ('connector' = 'kafka', 'properties.bootstrap.servers' = '127.0.0.1:{}',
             'topic' = '{name}', 'format' = 'csv' {options})",
            self.port
        )
    }
}
