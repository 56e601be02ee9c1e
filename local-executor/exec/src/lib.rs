//! Runs plans and expressions, on DataFusion, within the process's memory limit.
//!
//! [`Runtime`] runs a general plan, and a [`pipeline::Pipeline`] runs one that is a single chain of operators with no
//! planning left to do. [`compile`] makes an expression ready to evaluate. This crate knows no SQL text and no
//! optimizer rule: `hopgate_sql` hands those to the runtime as [`PlanRules`].

mod batch;
mod expr;
pub mod function;
mod interner;
mod memory;
pub mod pipeline;
mod row_encoding;
mod runtime;
mod threads;
mod window;

pub use batch::{BATCH_ROWS, bytes_in, bytes_of, rows_per_batch};
pub use expr::{
    Bucket, BucketStep, ColumnRanges, CompiledExpr, DatePart, EpochSource, OPTIONS, Opaque, TimeSelection, ValueRange,
    added_length, broadcast_bytes, can_fail, check_size, compile, compile_aggregate, compile_condition, constant,
    evaluate, floor_to, fraction, guarded, holds, integer, measured, on_arrays, reserve, select_times,
};
pub use interner::{Interner, come_in_runs};
pub use memory::{ResourceScope, block_while_wanted, check_memory, checkpoint, limit_memory, make_room};
pub use row_encoding::{EncodedRows, KeyEncoder, RowCodec, RowKey};
pub use runtime::{
    EmitBatch, Executable, PlanRules, RemoteRunner, Runtime, blocking_scan, paced, unordered, wide_rows,
};
pub use threads::{BackgroundThreads, SPARE_THREAD_WAIT, STACK_BYTES, block_in_place, spawn_blocking};
pub use window::{Window, WindowCopies, WindowSpec};
