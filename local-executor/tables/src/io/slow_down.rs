//! Retries, with backoff, the requests that S3 throttles. `object_store` has one retry limit both for throttling and
//! for a store that is down, and that limit is kept short because a query must not wait for a dead store.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};

const PATIENCE: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
const TOO_MANY_REQUESTS: u16 = 429;
/// The HTTP status of S3's SlowDown error.
const UNAVAILABLE: u16 = 503;

#[derive(Debug)]
pub(super) struct PatientConnector;

impl HttpConnector for PatientConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(PatientClient(ReqwestConnector::default().connect(options)?)))
    }
}

#[derive(Debug)]
struct PatientClient(HttpClient);

#[async_trait]
impl HttpService for PatientClient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (began, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            let response = self.0.execute(request.clone()).await?;
            if ![TOO_MANY_REQUESTS, UNAVAILABLE].contains(&response.status().as_u16()) || began.elapsed() > PATIENCE {
                return Ok(response);
            }
            // Jitter keeps clients that were throttled together from retrying together.
            let chance = f64::from(uuid::Uuid::new_v4().as_bytes()[0]) / 255.0;
            tokio::time::sleep(pause.mul_f64(0.5 + chance)).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}
