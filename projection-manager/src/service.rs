//! What the manager does for the other processes of a deployment. It is one route, which only they may call.

use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::body::to_bytes;
use axum::extract::{Request, State};
use axum::http::header;
use axum::{Json, Router};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::leases::Leases;
use crate::locks::LockQueues;
use crate::store::Backup;
use crate::{Edit, Heartbeat, Manager, Problem, Role, StoreError};

/// The path holds the version, because all processes of a deployment must run the same one.
pub(crate) const ROUTE: &str = concat!("/internal/", env!("CARGO_PKG_VERSION"));
const LONGEST_CALL: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) enum ServiceCall {
    Warehouse,
    /// Fetches the catalog, unless it still has this stamp.
    Catalog(Option<Uuid>),
    Apply(Uuid, Vec<Edit>),
    Heartbeat(Heartbeat),
    Lock(String, Uuid),
    Release(Uuid),
    Backup,
}

/// Where the manager finds the warehouse, and an id by which another machine checks that it has found the same one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Warehouse {
    pub location: String,
    pub identity: Vec<u8>,
}

pub struct Service {
    manager: Arc<Manager>,
    warehouse: Warehouse,
    secret: Option<String>,
    leases: Mutex<Leases>,
    remote_locks: LockQueues,
}

impl Service {
    pub fn new(manager: Arc<Manager>, warehouse: Warehouse, secret: Option<String>) -> Arc<Self> {
        let leases = Mutex::new(Leases::new(&manager.catalog()));
        Arc::new(Self { manager, warehouse, secret, leases, remote_locks: LockQueues::default() })
    }

    pub fn router(self: Arc<Self>) -> Router {
        Router::new().route("/internal/{version}", axum::routing::post(serve)).with_state(self)
    }

    pub(crate) async fn answer(&self, call: ServiceCall) -> Result<Value, Problem> {
        Ok(match call {
            ServiceCall::Warehouse => json!(self.warehouse),
            ServiceCall::Catalog(known) => json!(Some(self.manager.catalog()).filter(|it| Some(it.stamp) != known)),
            ServiceCall::Apply(stamp, edits) => {
                let sets_password = |it: &Edit| matches!(it, Edit::PutRole(role) if role.name == Role::ADMIN && role.verifier.is_some());
                if self.secret.is_none() && edits.iter().any(sets_password) {
                    return Err(Problem::new(403, "with no HOPGATE_CLUSTER_SECRET, a password would protect nothing"));
                }
                let manager = self.manager.clone();
                let applied = tokio::task::spawn_blocking(move || manager.apply(stamp, edits)).await;
                match applied.map_err(|error| Problem::new(500, error.to_string()))? {
                    Ok(catalog) => json!(catalog),
                    Err(error) => {
                        return Err(Problem::new(
                            if matches!(error, StoreError::Overtaken) { 409 } else { 500 },
                            error.to_string(),
                        ));
                    }
                }
            }
            ServiceCall::Heartbeat(heartbeat) => json!(self.leases.lock().hear(heartbeat, &self.manager.catalog())),
            ServiceCall::Lock(key, request_id) => json!(self.remote_locks.ask(&key, request_id).await),
            ServiceCall::Release(request_id) => json!(self.remote_locks.release(request_id)),
            ServiceCall::Backup => json!(Backup::of(self.manager.catalog())),
        })
    }
}

async fn serve(State(service): State<Arc<Service>>, request: Request) -> Result<Json<Value>, Problem> {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Bearer "));
    let is_member = match (&service.secret, given) {
        (Some(secret), Some(given)) => verify_slices_are_equal(secret.as_bytes(), given).is_ok(),
        (secret, given) => secret.is_none() && given.is_none(),
    };
    if !is_member {
        return Err(Problem::new(401, "HOPGATE_CLUSTER_SECRET is not the same as the manager's"));
    } else if request.uri().path() != ROUTE {
        return Err(Problem::new(
            400,
            concat!("the manager is of version ", env!("CARGO_PKG_VERSION"), ", and the others must be too"),
        ));
    }
    let body = to_bytes(request.into_body(), LONGEST_CALL)
        .await
        .map_err(|_| Problem::new(413, "the call is cut short, or too long"))?;
    // The parser's error is dropped, because it could quote a secret.
    let call =
        serde_json::from_slice(&body).map_err(|_| Problem::new(400, "the call is not one that the manager knows"))?;
    service.answer(call).await.map(Json)
}
