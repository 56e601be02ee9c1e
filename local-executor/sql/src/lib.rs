//! Hopgate's SQL front end: Postgres's and Flink's dialects, bound by our own binder and run on DataFusion.
//!
//! [`parse()`] reads text into statements. [`Planner`] turns a query into a logical plan, in which TUMBLE, HOP and
//! CUMULATE stay as `Window` nodes. [`analyze`] folds the plan's constants and moves its filters, and [`optimize`]
//! prepares it for the runtime in the `hopgate-exec` crate. `functions` has the built-in functions, and `settings` a
//! connection's settings. This crate knows nothing of storage or of projections.

mod codec;
mod functions;
mod parse;
mod plan;
mod rules;
mod settings;
mod window;

pub use codec::PlanCodec;
pub use functions::{
    BuiltIn, Revisions, UserFunction, built_in_functions, is_processing_time, is_total_arithmetic, revisions_in,
    watermark_of,
};
pub use parse::{
    AccessChange, CatalogQuery, ColumnDefault, ColumnDefinition, ColumnKind, ColumnTraits, DdlStatement, ExplainMode,
    FunctionDefinition, Grantable, Hints, Inspection, JobChange, LikeMode, MaterializedChange, MaterializedTable,
    Merge, MergeAction, MergeClause, NewTable, ObjectKind, OnConflict, OptionChanges, Parsed, PartitionSpec, Privilege,
    ProjectionChange, Query, QueryFingerprint, QueryTemplate, RETURNED_ROWS, ReferenceChange, RoleOption, Show,
    Spelling, Statement, TableChange, TableDefinition, TableFromQuery, TableHint, TableLike, WRITE_TARGET, WRITES_ROW,
    WatermarkDefinition, Write, WriteKind, expression_texts, folded, masked, parse, parse_identifiers, parse_name,
    parse_query, rewrite_references, room_to_parse, upgrade_format_1,
};
pub use plan::{AsOfJoin, Planner, Relations, assign, counting, depends_on_zone, is_repeatable};
pub use rules::{
    ForgetOrderExec, SqlRules, Steadiness, analyze, analyze_open, analyze_stream, behind_barrier, can_stay_open,
    clock_under, impossible_windows, is_barrier, narrow_windows, optimize, reuse_functions, settle_types, steadiness,
    time_under,
};
pub use settings::{Consistency, Materialization, RuntimeMode, Settings, is_tuning_setting};
pub use window::SessionWindow;
