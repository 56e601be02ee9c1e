//! The metadata service: the catalog of tables, views, projections and roles, and the REST API for projections.
//!
//! [`Manager`] keeps the [`Catalog`] in sled. It knows no SQL, so the [`router`] serves a
//! [`Projections`] that the binary supplies. [`Client`] calls those routes.
//! When the roles are separate processes, each has a [`Link`] to the [`Service`], for the catalog, `leases` and `turns`.

mod api;
mod catalog;
mod client;
mod leases;
mod link;
mod rest;
mod role;
mod service;
mod status;
mod store;
mod turns;

pub use api::{Action, Explanation, NewProjection, Options, Problem, ProjectionStatus, Projections, Sample};
pub use catalog::{Body, Catalog, Column, Edit, Function, Job, Object, Projection, Table, View, Watermark, Widths};
pub use client::{Client, ClientError};
pub use leases::{LEASE_TIME, Lease, Pulse, Question, Roster};
pub use link::{Link, Turn};
pub use rest::router;
pub use role::{Privileges, Role};
pub use service::{Service, Warehouse};
pub use status::{Advice, ConnectionStatus, JobStatus, OperatorStatus, QueryStatus, TableStatus};
pub use store::{Manager, StoreError, Upgrade};
