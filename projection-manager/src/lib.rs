//! The metadata service: the catalog of tables, views, projections and roles, and the REST API for projections.
//!
//! Start at [`Catalog`], which [`Manager`] stores in sled. This crate knows no SQL, so the [`router`] serves an
//! implementation of [`Projections`] that the binary supplies. [`Client`] calls those routes. When manager, gateways
//! and executors are separate processes, each has a [`Link`] to the [`Service`], for the catalog, leases and locks.

mod api;
mod catalog;
mod client;
mod leases;
mod link;
mod locks;
mod rest;
mod role;
mod service;
mod status;
mod store;

pub use api::{Action, Explanation, NewProjection, Options, Problem, ProjectionStatus, Projections, Sample};
pub use catalog::{
    Catalog, CatalogObject, ColumnRecord, ColumnTraitsRecord, Edit, FunctionRecord, InsertRecord, JobRecord,
    ObjectBody, ProjectionRecord, TableRecord, ViewRecord, WatermarkRecord, Widths,
};
pub use client::{Client, ClientError};
pub use leases::{Heartbeat, HeartbeatReply, HolderRequest, LEASE_TIME, Lease};
pub use link::{Link, LockGuard};
pub use rest::router;
pub use role::{Privileges, Role};
pub use service::{Service, Warehouse};
pub use status::{
    Advice, AutomaticDecision, ConnectionStatus, JobStatus, OperatorStatus, QueryStatus, RoleIdentity, TableStatus,
};
pub use store::{Manager, StoreError, Upgrade};
