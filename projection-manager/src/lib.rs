//! The metadata service: the catalog of tables, views, projections and roles, and the REST API for projections.
//!
//! [`Manager`] keeps the [`Catalog`] in sled. It knows no SQL, so the [`router`] serves a
//! [`Projections`] that the binary supplies. [`Client`] calls those routes.

mod api;
mod catalog;
mod client;
mod rest;
mod role;
mod status;
mod store;

pub use api::{Action, Explanation, NewProjection, Options, Problem, ProjectionStatus, Projections, Sample};
pub use catalog::{Body, Catalog, Column, Edit, Function, Job, Object, Projection, Table, View, Watermark};
pub use client::{Client, ClientError};
pub use rest::router;
pub use role::{Privileges, Role};
pub use status::{ConnectionStatus, JobStatus, QueryStatus, TableStatus};
pub use store::{Manager, StoreError};
