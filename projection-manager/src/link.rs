//! A client of the manager's [`Service`], in the same process or over HTTP.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use url::Url;
use uuid::Uuid;

use crate::client::{address_of, json};
use crate::service::{ROUTE, ServiceCall};
use crate::{Catalog, ClientError, Edit, Heartbeat, HeartbeatReply, Problem, Service, Warehouse};

const PATIENCE: Duration = Duration::from_secs(3);

type Result<T> = std::result::Result<T, ClientError>;

#[derive(Clone)]
pub struct Link(Transport);

#[derive(Clone)]
enum Transport {
    Own(Arc<Service>),
    Http { url: Url, http: reqwest::Client, secret: Option<String> },
}

impl std::fmt::Debug for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Link")
    }
}

/// A lock at the manager. It is held until this guard is dropped, or until this process's renewals stop arriving.
#[derive(Debug)]
pub struct LockGuard {
    _end: oneshot::Sender<()>,
}

impl Link {
    /// A direct link, for the manager's own process.
    pub fn within(service: Arc<Service>) -> Self {
        Self(Transport::Own(service))
    }

    /// A link over HTTP. If `authority` is given, in PEM, only its certificates are trusted.
    pub fn to(address: &str, secret: Option<String>, authority: Option<&[u8]>) -> Result<Self> {
        let url = address_of(address)?.join(ROUTE).map_err(|_| ClientError::Address(address.into()))?;
        let http =
            reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).connect_timeout(PATIENCE);

        let http = match (url.scheme(), authority) {
            ("http", None) => http.tls_certs_only([]),
            ("http", Some(_)) => return Err(ClientError::Address(format!("{address}, with a certificate to trust,"))),
            (_, Some(pem)) => http.tls_certs_only(reqwest::Certificate::from_pem_bundle(pem)?),
            (_, None) => http,
        };
        // Drop idle sockets before the manager closes them.
        Ok(Self(Transport::Http { url, http: http.pool_idle_timeout(Duration::from_secs(10)).build()?, secret }))
    }

    pub fn is_on_loopback(&self) -> bool {
        let Transport::Http { url, .. } = &self.0 else { return true };
        match url.host() {
            Some(url::Host::Ipv4(ip)) => ip.is_loopback(),
            Some(url::Host::Ipv6(ip)) => ip.is_loopback(),
            name => name == Some(url::Host::Domain("localhost")),
        }
    }

    async fn call<T: DeserializeOwned>(&self, call: ServiceCall) -> Result<T> {
        match &self.0 {
            Transport::Own(service) => {
                let answer = service.answer(call).await.map_err(ClientError::Refused)?;
                serde_json::from_value(answer)
                    .map_err(|error| ClientError::Refused(Problem::new(500, error.to_string())))
            }
            Transport::Http { url, http, secret } => {
                let patience =
                    if matches!(call, ServiceCall::Apply(..) | ServiceCall::Backup) { 10 * PATIENCE } else { PATIENCE };
                let request = http.post(url.clone()).timeout(patience).json(&call);
                json(secret.iter().fold(request, |request, secret| request.bearer_auth(secret))).await
            }
        }
    }

    pub async fn warehouse(&self) -> Result<Warehouse> {
        self.call(ServiceCall::Warehouse).await
    }

    /// The latest catalog, or `None` if it still has the `known` stamp.
    pub async fn catalog(&self, known: Option<Uuid>) -> Result<Option<Arc<Catalog>>> {
        self.call(ServiceCall::Catalog(known)).await
    }

    pub async fn apply(&self, stamp: Uuid, edits: Vec<Edit>) -> Result<Arc<Catalog>> {
        self.call(ServiceCall::Apply(stamp, edits)).await
    }

    pub async fn heartbeat(&self, heartbeat: Heartbeat) -> Result<HeartbeatReply> {
        self.call(ServiceCall::Heartbeat(heartbeat)).await
    }

    /// A backup of the catalog, as the text that [`crate::Manager::restore`] takes.
    pub async fn backup(&self) -> Result<String> {
        Ok(self.call::<serde_json::Value>(ServiceCall::Backup).await?.to_string())
    }

    /// Takes the lock named `key`. If another has it, this waits, or returns `None` if `waits` is false.
    pub async fn lock_guard(&self, key: &str, waits: bool) -> Result<Option<LockGuard>> {
        let ((_end, mut ended), (grant, granted)) = (oneshot::channel::<()>(), oneshot::channel());
        let (link, key, request_id) = (self.clone(), key.to_owned(), Uuid::new_v4());
        // One task makes all calls for this lock request, so that no renewal arrives after the release.
        tokio::spawn(async move {
            let ask = || link.call::<bool>(ServiceCall::Lock(key.clone(), request_id));
            let mut answer = ask().await;
            while waits && matches!(answer, Ok(false)) && !grant.is_closed() {
                answer = ask().await;
            }
            let has_lock = matches!(answer, Ok(true));
            let _ = grant.send(answer);
            while has_lock && tokio::time::timeout(Duration::from_secs(1), &mut ended).await.is_err() {
                // A failed renewal is harmless: the guarded operation detects conflicts by itself.
                let _ = ask().await;
            }
            // If this call fails, the lock expires by itself.
            let _ = link.call::<()>(ServiceCall::Release(request_id)).await;
        });
        Ok(granted.await.unwrap_or(Ok(false))?.then_some(LockGuard { _end }))
    }
}
