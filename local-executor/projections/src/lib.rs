//! Projections: partial aggregates per slice of time, kept current and used to answer queries.
//!
//! An aggregate in a plan is reduced to a `Shape`. A projection's [`Definition`] derives from its
//! shape what the slices hold. `matching` asks whether those slices can give a query's shape,
//! `coverage` which rows come from slices, the tail and the base table, and `assemble` builds the
//! plan. [`rewrite`] does all that for a statement and returns a [`Decision`] for each candidate.
//! A [`Shortcut`] does the matching once for all statements that differ only in their values.
//! `upkeep` moves a [`Projection`]'s position forward: along a managed table's commits, or, `following`
//! an external one, by a `ledger` of the files and offsets that have been read.

mod assemble;
mod backfill;
mod backlog;
mod base;
mod coverage;
mod decision;
mod definition;
mod feed;
mod following;
mod implication;
mod lease;
mod ledger;
mod matching;
mod options;
mod position;
mod projection;
mod question;
mod retention;
mod rewrite;
mod route;
mod shape;
mod shortcut;
mod slices;
mod source;
mod tap;
mod upkeep;
mod usage;
mod way;
mod window_slicing;

pub use base::Base;
pub use decision::{Decision, Reason};
pub use definition::Definition;
pub use lease::Report;
pub use options::ProjectionOptions;
pub use projection::{Health, Orders, Progress, Projection, State};
pub use question::Question;
pub use retention::Retention;
pub use rewrite::{Pinned, Rewritten, rewrite};
pub use shortcut::{Answer, Shortcut};
pub use source::{Source, estimate_rows};
pub use usage::{Tally, Usage};
pub use window_slicing::slice_windows;
