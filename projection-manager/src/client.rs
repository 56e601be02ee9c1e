//! A client of the REST API.

use reqwest::{Method, RequestBuilder, Response};
use serde::de::DeserializeOwned;
use url::Url;

use crate::api::{ExplainRequest, ProjectionPatch};
use crate::{Action, Explanation, NewProjection, Options, Problem, ProjectionStatus, Sample};

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("\"{0}\" is not the http:// or https:// address of a manager")]
    Address(String),
    #[error("the manager could not be reached: {0}")]
    Transport(#[from] reqwest::Error),
    /// The manager answered with an error.
    #[error(transparent)]
    Refused(Problem),
}

/// Manages the projections of one server. Names are spelt as in SQL.
#[derive(Clone)]
pub struct Client {
    base: Url,
    http: reqwest::Client,
    login: Option<(String, String)>,
}

type Result<T> = std::result::Result<T, ClientError>;

impl Client {
    /// A client of the server at an address such as `http://127.0.0.1:8433`.
    pub fn new(address: &str) -> Result<Self> {
        let base = address_of(address)?;
        let http = reqwest::Client::builder().no_proxy();
        // Loading the system's certificates fails where there are none.
        let http = if base.scheme() == "http" { http.tls_certs_only([]) } else { http };
        Ok(Self { base, http: http.build()?, login: None })
    }

    /// Authenticates requests as this role.
    pub fn with_login(self, role: &str, password: &str) -> Self {
        Self { login: Some((role.into(), password.into())), ..self }
    }

    /// Trusts the certificates of this PEM text, and no others.
    pub fn trusting(self, pem: &[u8]) -> Result<Self> {
        let trusted = reqwest::Certificate::from_pem_bundle(pem)?;
        Ok(Self { http: reqwest::Client::builder().no_proxy().tls_certs_only(trusted).build()?, ..self })
    }

    pub async fn list(&self) -> Result<Vec<ProjectionStatus>> {
        json(self.request(Method::GET, &["projections"])).await
    }

    pub async fn create(&self, projection: &NewProjection) -> Result<ProjectionStatus> {
        json(self.request(Method::POST, &["projections"]).json(projection)).await
    }

    pub async fn get(&self, name: &str) -> Result<ProjectionStatus> {
        json(self.request(Method::GET, &["projections", name])).await
    }

    pub async fn change(&self, name: &str, options: Options) -> Result<ProjectionStatus> {
        json(self.request(Method::PATCH, &["projections", name]).json(&ProjectionPatch { options })).await
    }

    pub async fn act(&self, name: &str, action: Action) -> Result<ProjectionStatus> {
        json(self.request(Method::POST, &["projections", name, action.word()])).await
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        send(self.request(Method::DELETE, &["projections", name])).await.map(drop)
    }

    pub async fn history(&self, name: &str) -> Result<Vec<Sample>> {
        json(self.request(Method::GET, &["projections", name, "history"])).await
    }

    pub async fn explain(&self, sql: &str) -> Result<Vec<Explanation>> {
        json(
            self.request(Method::POST, &["explain"])
                .json(&ExplainRequest { sql: sql.into(), settings: Default::default() }),
        )
        .await
    }

    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(["api", "v1"]).extend(path);
        }
        let request = self.http.request(method, url);
        match &self.login {
            Some((role, password)) => request.basic_auth(role, Some(password)),
            None => request,
        }
    }
}

pub(crate) fn address_of(text: &str) -> Result<Url> {
    Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or_else(|| ClientError::Address(text.into()))
}

async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await?;
    if response.status().is_success() {
        return Ok(response);
    }
    let status = response.status().as_u16();
    let text = response.text().await?;
    Err(ClientError::Refused(serde_json::from_str(&text).unwrap_or_else(|_| Problem::new(status, text))))
}

pub(crate) async fn json<T: DeserializeOwned>(request: RequestBuilder) -> Result<T> {
    Ok(send(request).await?.json().await?)
}
