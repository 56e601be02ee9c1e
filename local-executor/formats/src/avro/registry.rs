//! A client of Confluent's schema registry. An id stands for one schema for ever, so answers are kept. Its methods
//! block.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hopgate_exec::block_in_place;
use hopgate_types::{Result, SqlError, SqlState, shown_option};
use parking_lot::Mutex;
use reqwest::{Certificate, Client, Identity, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use url::Url;

use super::schema::{compact, parse};
use crate::{FormatRequest, invalid};

const PATIENCE: Duration = Duration::from_secs(10);
const MOST_KEPT: usize = 1000;
const MOST_REFERENCES: usize = 100;
const LONGEST_ANSWER: usize = 4 << 20;

enum RegistryLogin {
    None,
    Basic(String, String),
    Bearer(String),
}

pub(super) struct SchemaRegistry {
    /// They are tried in turn.
    urls: Vec<Url>,
    login: RegistryLogin,
    /// PEM files of the certificates to trust, and of the client's own key and certificates.
    trusted: Option<String>,
    identity: Option<String>,
    subject: Option<String>,
    client: OnceLock<Client>,
    schemas: Mutex<HashMap<u32, Arc<Value>>>,
    /// The schema that was last written by, with its id.
    registered: Mutex<Option<(Arc<Value>, u32)>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RegisteredSchema {
    schema: String,
    schema_type: Option<String>,
    #[serde(default)]
    references: Vec<SchemaReference>,
}

#[derive(Deserialize, PartialEq)]
struct SchemaReference {
    subject: String,
    version: i64,
}

#[derive(Deserialize)]
struct SchemaId {
    id: u32,
}

impl SchemaRegistry {
    pub(super) fn new(FormatRequest { prefix, options, .. }: &FormatRequest<'_>) -> Result<Self> {
        let key = |name: &str| format!("{prefix}{name}");
        // Flink has an older name for each of these.
        let either = |name: &str| options.get(&key(name)).or(options.get(&key(&format!("schema-registry.{name}"))));
        let urls = either("url").map_or_else(|| options.required(&key("url")), Ok)?.split(',').map(|text| {
            let url = Url::parse(text.trim()).ok().filter(|it| ["http", "https"].contains(&it.scheme()));
            url.ok_or_else(|| invalid(format!("\"{}\" must be a URL such as https://host:8081", key("url"))))
        });
        // A user in the URL needs no option: the client sends that by itself.
        options.choice(&key("basic-auth.credentials-source"), &[("USER_INFO", ()), ("URL", ())])?;
        options.choice(&key("bearer-auth.credentials-source"), &[("STATIC_TOKEN", ())])?;
        let login = match (options.get(&key("basic-auth.user-info")), options.get(&key("bearer-auth.token"))) {
            (None, None) => RegistryLogin::None,
            (None, Some(token)) => RegistryLogin::Bearer(token.into()),
            (Some(info), None) if let Some((user, password)) = info.split_once(':') => {
                RegistryLogin::Basic(user.into(), password.into())
            }
            _ => {
                return Err(invalid(format!(
                    "\"{}\" is user:password, and excludes a token",
                    key("basic-auth.user-info")
                )));
            }
        };
        if ["ssl.truststore.password", "ssl.keystore.password"].iter().any(|name| options.get(&key(name)).is_some()) {
            return Err(SqlError::unsupported("a Java key store")
                .with_hint("Give PEM files as the stores' locations, with no password."));
        }
        let part = if prefix.starts_with("key.") { "key" } else { "value" };
        let topic = options.get("topic").filter(|it| !it.contains(';')).map(|topic| format!("{topic}-{part}"));
        Ok(Self {
            urls: urls.collect::<Result<_>>()?,
            login,
            trusted: options.get(&key("ssl.truststore.location")).map(String::from),
            identity: options.get(&key("ssl.keystore.location")).map(String::from),
            subject: either("subject").map(String::from).or(topic),
            client: OnceLock::new(),
            schemas: Mutex::default(),
            registered: Mutex::default(),
        })
    }

    pub(super) fn shown_urls(&self) -> String {
        self.urls.iter().map(|it| shown_option("url", it.as_str())).collect::<Vec<_>>().join(",")
    }

    pub(super) fn schema(&self, id: u32) -> Result<Arc<Value>> {
        if let Some(known) = self.schemas.lock().get(&id) {
            return Ok(known.clone());
        }
        let unknown = || {
            SqlState::DataException
                .error(format!("the schema registry at {} has no schema with the id {id}", self.shown_urls()))
        };
        let found: RegisteredSchema = self.ask(&["schemas", "ids", &id.to_string()], None)?.ok_or_else(unknown)?;
        if let Some(other) = found.schema_type.filter(|it| it != "AVRO") {
            return Err(SqlError::unsupported(format!("the schema with the id {id}, which is {other} and not Avro,")));
        }
        let mut references = Vec::new();
        self.gather(found.references, &mut Vec::new(), &mut references)?;
        let schema = Arc::new(parse(&found.schema, &references)?);
        let mut schemas = self.schemas.lock();
        if schemas.len() >= MOST_KEPT {
            schemas.clear();
        }
        schemas.insert(id, schema.clone());
        Ok(schema)
    }

    /// Adds the texts of some references, each after those that it refers to itself.
    fn gather(
        &self,
        wanted: Vec<SchemaReference>,
        seen: &mut Vec<SchemaReference>,
        texts: &mut Vec<String>,
    ) -> Result<()> {
        for reference in wanted {
            if seen.len() >= MOST_REFERENCES {
                return Err(
                    SqlState::ProgramLimitExceeded.error(format!("a schema may refer to {MOST_REFERENCES} others"))
                );
            } else if !seen.contains(&reference) {
                let SchemaReference { subject, version } = &reference;
                let lacking = || {
                    SqlState::DataException
                        .error(format!("the schema registry has no version {version} of \"{subject}\""))
                };
                let found: RegisteredSchema =
                    self.ask(&["subjects", subject, "versions", &version.to_string()], None)?.ok_or_else(lacking)?;
                seen.push(reference);
                self.gather(found.references, seen, texts)?;
                texts.push(found.schema);
            }
        }
        Ok(())
    }

    /// The id of a schema under the table's subject, to which it is added if it is new.
    pub(super) fn register(&self, schema: &Arc<Value>) -> Result<u32> {
        if let Some((_, id)) = self.registered.lock().as_ref().filter(|(known, _)| known == schema) {
            return Ok(*id);
        }
        let subject = self
            .subject
            .as_deref()
            .ok_or_else(|| invalid("writing to several topics needs the format's option \"subject\""))?;
        let answer =
            self.ask(&["subjects", subject, "versions"], Some(json!({"schema": compact(schema).to_string()})))?;
        let SchemaId { id } =
            answer.ok_or_else(|| self.failure(SqlState::ObjectNotInPrerequisiteState, "it takes no schemas"))?;
        *self.registered.lock() = Some((schema.clone(), id));
        Ok(id)
    }

    fn failure(&self, state: SqlState, what: impl std::fmt::Display) -> SqlError {
        state.error(format!("the schema registry at {} failed: {what}", self.shown_urls()))
    }

    fn client(&self) -> Result<&Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let unusable =
            |path: &str| invalid(format!("{path} is no PEM file with what a key store or a trust store needs"));
        let read = |path: &str| std::fs::read(path).map_err(|error| invalid(format!("could not read {path}: {error}")));
        // A redirect could take the login elsewhere.
        let mut builder = Client::builder().timeout(PATIENCE).redirect(reqwest::redirect::Policy::none()).no_proxy();
        if let Some(path) = &self.trusted {
            let certificates = Certificate::from_pem_bundle(&read(path)?).ok().filter(|it| !it.is_empty());
            builder = builder.tls_certs_only(certificates.ok_or_else(|| unusable(path))?);
        }
        if let Some(path) = &self.identity {
            builder = builder.identity(Identity::from_pem(&read(path)?).map_err(|_| unusable(path))?);
        }
        let client = builder.build().map_err(|error| self.unreachable(error))?;
        Ok(self.client.get_or_init(|| client))
    }

    fn unreachable(&self, error: reqwest::Error) -> SqlError {
        let error = error.without_url();
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
        self.failure(SqlState::IoError, causes.last().unwrap_or(&error))
    }

    /// Gets a path, or posts `body` to it. `None` if the registry has nothing there.
    fn ask<T: DeserializeOwned>(&self, path: &[&str], body: Option<Value>) -> Result<Option<T>> {
        let mut outcome = Ok(None);
        for url in &self.urls {
            outcome = block_in_place(self.ask_one(url.clone(), path, body.as_ref()));
            if !outcome.as_ref().is_err_and(|error| error.state == SqlState::IoError) {
                break;
            }
        }
        outcome
    }

    async fn ask_one<T: DeserializeOwned>(
        &self,
        mut url: Url,
        path: &[&str],
        body: Option<&Value>,
    ) -> Result<Option<T>> {
        url.path_segments_mut().into_iter().for_each(|mut it| _ = it.pop_if_empty().extend(path));
        let request = match body {
            Some(body) => self
                .client()?
                .post(url)
                .header("content-type", "application/vnd.schemaregistry.v1+json")
                .body(body.to_string()),
            None => self.client()?.get(url),
        };
        let request = match &self.login {
            RegistryLogin::None => request,
            RegistryLogin::Basic(user, password) => request.basic_auth(user, Some(password)),
            RegistryLogin::Bearer(token) => request.bearer_auth(token),
        };
        let (mut response, mut bytes) = (request.send().await.map_err(|error| self.unreachable(error))?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(|error| self.unreachable(error))? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() > LONGEST_ANSWER {
                return Err(self.failure(SqlState::ProgramLimitExceeded, "its answer is longer than 4 MB"));
            }
        }
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            status if status.is_success() => serde_json::from_slice(&bytes)
                .map(Some)
                .map_err(|_| self.failure(SqlState::DataException, "its answer is not that of a registry")),
            status => {
                let is_passing = status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
                let state = if is_passing { SqlState::IoError } else { SqlState::ObjectNotInPrerequisiteState };
                let said = serde_json::from_slice::<Value>(&bytes)
                    .ok()
                    .and_then(|it| it["message"].as_str().map(String::from));
                let error = SqlError { detail: said, ..self.failure(state, status) };
                let is_denied = [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status);
                Err(if is_denied {
                    error.with_hint("Check the format's option 'basic-auth.user-info' or 'bearer-auth.token'.")
                } else {
                    error
                })
            }
        }
    }
}
