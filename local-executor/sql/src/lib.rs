//! Hopgate's SQL: Flink's dialect, planned and run on DataFusion.
//!
//! [`parse`] reads text into statements. [`Planner`] turns a query into a logical plan, in which
//! TUMBLE, HOP and CUMULATE stay as [`Window`] nodes. [`analyze`] settles its types and functions,
//! and [`Runtime`] optimizes and runs it; a plan that is one chain can run as a
//! [`pipeline::Pipeline`] instead. This crate knows nothing of storage or of projections.

pub mod aggregates;
mod as_of;
mod background;
mod batch;
mod blocking_scan;
mod codec;
mod error;
mod from_text;
mod functions;
mod job_settings;
mod lean_session;
mod memory;
mod name;
mod nested;
mod pacing;
mod parse;
pub mod pipeline;
mod planner;
mod rules;
mod runtime;
mod secrets;
mod settings;
mod table;
pub mod time;
mod time_travel;
mod types;
mod unnest;
mod window;

pub use as_of::AsOfJoin;
pub use background::{Background, SPARE_THREAD_WAIT, STACK_BYTES, apart};
pub use batch::{BATCH_ROWS, bytes_of};
pub use blocking_scan::{Emit, blocking_scan, unblocked};
pub use codec::Codec;
pub use error::{Notice, Result, SqlError, SqlState};
pub use from_text::from_text;
pub use functions::{
    Convert, Shift, UserFunction, assign_nested, constant, convert_array, floor_to, is_processing_time,
};
pub use name::{Name, PartialName, RESERVED, quote};
pub use nested::{array_items, loses_fraction, quote_item};
pub use pacing::paced;
pub use parse::*;
pub use planner::{Planner, Relations};
pub use rules::{
    analyze, analyze_open, analyze_stream, can_stay_open, impossible_windows, narrow_windows, optimize,
    reuse_functions, settle_types,
};
pub use runtime::{Executable, Runtime, compile, compile_aggregate};
pub use secrets::shown_option;
pub use settings::{Consistency, Materialization, RuntimeMode, Settings, check_options, parse_bool};
pub use table::{Clock, depends_on_zone, is_repeatable};
pub use types::{in_zone, map_leaves, type_name};
pub use window::{Copies, Session, Window, WindowSpec};
