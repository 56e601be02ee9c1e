//! Hopgate's SQL: Postgres's and Flink's, bound by us and run on DataFusion.
//!
//! [`parse`] reads text into statements. [`Planner`] turns a query into a logical plan, in which
//! TUMBLE, HOP and CUMULATE stay as [`Window`] nodes. [`analyze`] folds its constants and moves its filters,
//! and [`Runtime`] optimizes and runs it; a plan that is one chain can run as a
//! [`pipeline::Pipeline`] instead. This crate knows nothing of storage or of projections.

pub mod aggregates;
mod apply;
mod as_of;
mod background;
mod batch;
mod bind;
mod blocking_scan;
mod budget;
mod casts;
mod codec;
mod dialect;
mod error;
mod executable;
mod from_text;
mod functions;
mod job_settings;
mod lean_session;
mod materialize;
mod memory;
mod name;
mod nested;
mod numeric;
mod pacing;
mod parse;
pub mod pipeline;
mod planner;
pub mod print;
mod rules;
mod runtime;
mod secrets;
mod settings;
mod table;
pub mod time;
mod types;
mod typing;
mod window;

pub use as_of::AsOfJoin;
pub use background::{Background, SPARE_THREAD_WAIT, STACK_BYTES, apart};
pub use batch::{BATCH_ROWS, bytes_of, rows_per_batch};
pub use blocking_scan::{Emit, blocking_scan, unblocked};
pub use budget::{Budget, check_memory, checkpoint, limit_memory, make_room};
pub use codec::Codec;
pub use dialect::Dialect;
pub use error::{Notice, Result, SqlError, SqlState};
pub use executable::Executable;
pub use from_text::{from_postgres_text, from_text};
pub use functions::{
    BuiltIn, Convert, Revisions, Shift, UserFunction, built_in_functions, constant, convert_array, floor_to,
    is_processing_time, key_of, revisions_in,
};
pub use name::{Name, PartialName, RESERVED, quote};
pub use nested::{array_items, loses_fraction, quote_item};
pub use numeric::NUMERIC;
pub use pacing::{paced, wide_rows};
pub use parse::*;
pub use planner::{Planner, Relations, assign};
pub use rules::{
    analyze, analyze_open, analyze_stream, behind_barrier, can_stay_open, impossible_windows, narrow_windows, optimize,
    reuse_functions, settle_types,
};
pub use runtime::{Runtime, compile, compile_aggregate, compile_condition};
pub use secrets::shown_option;
pub use settings::{Consistency, Materialization, RuntimeMode, Settings, check_options, parse_bool};
pub use table::{Clock, depends_on_zone, is_repeatable};
pub use types::{ambiguous_field, in_zone, map_leaves, portable_name, type_name};
pub use window::{Copies, Session, Window, WindowSpec};
