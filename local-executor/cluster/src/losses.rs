//! Keeps a job's result from being used if a worker was lost while it ran.
//!
//! Ballista then rolls stages back, but keeps what their finished tasks have published. Those tasks run again, and
//! their rows count twice. So a client says with each request how old its job is, and the scheduler refuses the request
//! if it has lost a worker within that time.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ballista_scheduler::cluster::ClusterState;
use tonic::service::Interceptor;
use tonic::{Request, Status};

const JOB_AGE: &str = "hopgate-job-age-ms";

/// A request about the job that was submitted at `submitted`. It fails as `Aborted` if a worker has been lost since.
pub(crate) fn about_job<T>(message: T, submitted: Instant) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert(JOB_AGE, (submitted.elapsed().as_millis() as u64 + 1).into());
    request
}

#[derive(Default)]
struct SeenWorkers {
    ids: HashSet<String>,
    last_loss: Option<Instant>,
}

/// Looks at the scheduler's workers before each request. A worker that finishes a task sends one, so it has been seen.
#[derive(Clone)]
pub(crate) struct LossWatch {
    cluster: Arc<dyn ClusterState>,
    seen: Arc<Mutex<SeenWorkers>>,
}

impl LossWatch {
    pub(crate) fn new(cluster: Arc<dyn ClusterState>) -> Self {
        Self { cluster, seen: Arc::default() }
    }

    /// When a worker was last found to be gone.
    pub(crate) fn last_loss(&self) -> Option<Instant> {
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        let ids: HashSet<_> = self.cluster.executor_heartbeats().into_keys().collect();
        if !seen.ids.is_subset(&ids) {
            seen.last_loss = Some(Instant::now());
        }
        seen.ids = ids;
        seen.last_loss
    }
}

impl Interceptor for LossWatch {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let age = request.metadata().get(JOB_AGE).and_then(|it| it.to_str().ok()?.parse().ok());
        match self.last_loss().zip(age.map(Duration::from_millis)) {
            Some((loss, age)) if loss.elapsed() <= age => Err(Status::aborted("a worker was lost")),
            _ => Ok(request),
        }
    }
}
