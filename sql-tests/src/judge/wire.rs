//! The simple query protocol, spoken directly, because the driver hides the column types of a simple query.
//!
//! Sending and receiving are apart, so that several servers can work on a statement at once.

use std::fmt;
use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use crate::Row;

const PATIENCE: Duration = Duration::from_secs(120);
const CONNECTION_FAILURE: &str = "08006";

#[derive(Debug, Default)]
pub(super) struct Answer {
    /// The OID of each column's type.
    pub(super) types: Vec<u32>,
    pub(super) rows: Vec<Row>,
    /// Such as `DELETE 3`.
    pub(super) tag: String,
}

#[derive(Debug)]
pub(super) struct Failure {
    pub(super) state: String,
    pub(super) message: String,
}

/// What the last statement of a text came to.
pub(super) type Outcome = Result<Answer, Failure>;

impl Failure {
    fn lost(error: &io::Error) -> Self {
        Self { state: CONNECTION_FAILURE.into(), message: format!("no answer: {error}") }
    }

    pub(super) fn is_lost_connection(&self) -> bool {
        self.state == CONNECTION_FAILURE
    }

    /// Whether values caused it, and not the statement's form.
    pub(super) fn is_data_error(&self) -> bool {
        self.state.starts_with("22") || self.state == "21000"
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ERROR {} {}", self.state, self.message.lines().next().unwrap_or_default())
    }
}

pub(super) struct Connection(BufReader<TcpStream>);

impl Connection {
    /// Waits until the server on this port of loopback serves.
    pub(super) fn open(port: u16, user: &str) -> Self {
        let give_up = Instant::now() + PATIENCE;
        loop {
            match Self::log_in(port, user) {
                Ok(connection) => return connection,
                Err(error) => assert!(Instant::now() < give_up, "nothing serves on port {port}: {error}"),
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    fn log_in(port: u16, user: &str) -> io::Result<Self> {
        let mut socket = TcpStream::connect(("127.0.0.1", port))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.write_all(&framed(&format!("\0\x03\0\0user\0{user}\0database\0postgres\0client_encoding\0UTF8\0")))?;
        let mut connection = Self(BufReader::new(socket));
        connection.read_until_ready()?.map_err(|failure| io::Error::other(failure.to_string()))?;
        Ok(connection)
    }

    pub(super) fn ask(&mut self, sql: &str) -> Outcome {
        self.send(sql);
        self.receive()
    }

    pub(super) fn send(&mut self, sql: &str) {
        // A broken connection fails the next read too, which reports it.
        self.0.get_mut().write_all(&[b"Q", &framed(sql)[..]].concat()).ok();
    }

    pub(super) fn receive(&mut self) -> Outcome {
        self.read_until_ready().unwrap_or_else(|error| Err(Failure::lost(&error)))
    }

    fn read_until_ready(&mut self) -> io::Result<Outcome> {
        let (mut answer, mut outcome) = (Answer::default(), Ok(Answer::default()));
        loop {
            let mut header = [0; 5];
            self.0.read_exact(&mut header)?;
            let mut body = vec![0; Fields(&header[1..]).integer(4) as usize - 4];
            self.0.read_exact(&mut body)?;
            let mut fields = Fields(&body);
            match header[0] {
                b'T' => answer.types = (0..fields.integer(2)).map(|_| fields.column_type()).collect(),
                b'D' => answer.rows.push((0..fields.integer(2)).map(|_| fields.value()).collect()),
                b'C' => outcome = Ok(Answer { tag: fields.text(), ..std::mem::take(&mut answer) }),
                b'E' => outcome = Err(fields.failure()),
                b'Z' => return Ok(outcome),
                _ => {}
            }
        }
    }
}

/// The text with its length before it and a zero after it.
fn framed(text: &str) -> Vec<u8> {
    [&(text.len() as u32 + 5).to_be_bytes(), text.as_bytes(), &[0]].concat()
}

/// The unread part of a message.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn take(&mut self, length: usize) -> &'a [u8] {
        self.0.split_off(..length).expect("the message is whole")
    }

    fn integer(&mut self, width: usize) -> u32 {
        self.take(width).iter().fold(0, |number, byte| number << 8 | u32::from(*byte))
    }

    fn text(&mut self) -> String {
        let length = self.0.iter().position(|byte| *byte == 0).expect("the text ends");
        String::from_utf8_lossy(&self.take(length + 1)[..length]).into()
    }

    fn column_type(&mut self) -> u32 {
        let (_name, _origin, oid, _size_and_format) = (self.text(), self.take(6), self.integer(4), self.take(8));
        oid
    }

    fn value(&mut self) -> Option<String> {
        let length = self.integer(4);
        (length != u32::MAX).then(|| String::from_utf8_lossy(self.take(length as usize)).into())
    }

    fn failure(&mut self) -> Failure {
        let parts: Vec<_> = std::iter::repeat_with(|| self.text()).take_while(|part| !part.is_empty()).collect();
        let part = |code| parts.iter().find_map(|part| part.strip_prefix(code)).unwrap_or_default().into();
        Failure { state: part('C'), message: part('M') }
    }
}
