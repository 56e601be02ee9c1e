//! What a user is told when a statement fails: a SQLSTATE, a message, a detail and a hint.

use datafusion::arrow::error::ArrowError;
use datafusion::common::SchemaError;
use datafusion::error::DataFusionError;

/// The result of anything that a user's statement can make fail.
pub type Result<T, E = SqlError> = std::result::Result<T, E>;

/// The class of an error, named as in Postgres's table of error codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum SqlState {
    ActiveSqlTransaction,
    AdminShutdown,
    AmbiguousColumn,
    ArraySubscriptError,
    BadCopyFileFormat,
    CardinalityViolation,
    CharacterNotInRepertoire,
    ConfigurationLimitExceeded,
    DataCorrupted,
    DataException,
    DatatypeMismatch,
    DatetimeFieldOverflow,
    DeadlockDetected,
    DependentObjectsStillExist,
    DiskFull,
    DivisionByZero,
    DuplicateColumn,
    DuplicateCursor,
    DuplicateObject,
    DuplicatePreparedStatement,
    DuplicateSchema,
    DuplicateTable,
    FeatureNotSupported,
    GeneratedAlways,
    GroupingError,
    IdleInTransactionSessionTimeout,
    IdleSessionTimeout,
    InFailedSqlTransaction,
    InsufficientPrivilege,
    InternalError,
    InvalidArgumentForLogarithm,
    InvalidArgumentForPowerFunction,
    InvalidArgumentForWidthBucketFunction,
    InvalidAuthorizationSpecification,
    InvalidBinaryRepresentation,
    InvalidColumnReference,
    InvalidCursorName,
    InvalidDatetimeFormat,
    InvalidGrantOperation,
    InvalidObjectDefinition,
    InvalidParameterValue,
    InvalidPassword,
    InvalidRecursion,
    InvalidRegularExpression,
    InvalidSavepointSpecification,
    InvalidSchemaName,
    InvalidSqlStatementName,
    InvalidTableDefinition,
    InvalidTextRepresentation,
    IoError,
    LockNotAvailable,
    NoActiveSqlTransaction,
    NotNullViolation,
    NullValueNotAllowed,
    NumericValueOutOfRange,
    ObjectNotInPrerequisiteState,
    OutOfMemory,
    ProgramLimitExceeded,
    ProtocolViolation,
    QueryCanceled,
    ReadOnlySqlTransaction,
    SerializationFailure,
    SubstringError,
    SyntaxError,
    SyntaxErrorOrAccessRuleViolation,
    TooManyConnections,
    UndefinedColumn,
    UndefinedFunction,
    UndefinedObject,
    UndefinedTable,
    UniqueViolation,
    WrongObjectType,
}

impl SqlState {
    /// The five characters that go on the wire.
    pub fn code(self) -> &'static str {
        match self {
            Self::ActiveSqlTransaction => "25001",
            Self::AdminShutdown => "57P01",
            Self::AmbiguousColumn => "42702",
            Self::ArraySubscriptError => "2202E",
            Self::BadCopyFileFormat => "22P04",
            Self::CardinalityViolation => "21000",
            Self::CharacterNotInRepertoire => "22021",
            Self::ConfigurationLimitExceeded => "53400",
            Self::DataCorrupted => "XX001",
            Self::DataException => "22000",
            Self::DatatypeMismatch => "42804",
            Self::DatetimeFieldOverflow => "22008",
            Self::DeadlockDetected => "40P01",
            Self::DependentObjectsStillExist => "2BP01",
            Self::DiskFull => "53100",
            Self::DivisionByZero => "22012",
            Self::DuplicateColumn => "42701",
            Self::DuplicateCursor => "42P03",
            Self::DuplicateObject => "42710",
            Self::DuplicatePreparedStatement => "42P05",
            Self::DuplicateSchema => "42P06",
            Self::DuplicateTable => "42P07",
            Self::FeatureNotSupported => "0A000",
            Self::GeneratedAlways => "428C9",
            Self::GroupingError => "42803",
            Self::IdleInTransactionSessionTimeout => "25P03",
            Self::IdleSessionTimeout => "57P05",
            Self::InFailedSqlTransaction => "25P02",
            Self::InsufficientPrivilege => "42501",
            Self::InternalError => "XX000",
            Self::InvalidArgumentForLogarithm => "2201E",
            Self::InvalidArgumentForPowerFunction => "2201F",
            Self::InvalidArgumentForWidthBucketFunction => "2201G",
            Self::InvalidAuthorizationSpecification => "28000",
            Self::InvalidBinaryRepresentation => "22P03",
            Self::InvalidColumnReference => "42P10",
            Self::InvalidCursorName => "34000",
            Self::InvalidDatetimeFormat => "22007",
            Self::InvalidGrantOperation => "0LP01",
            Self::InvalidObjectDefinition => "42P17",
            Self::InvalidParameterValue => "22023",
            Self::InvalidPassword => "28P01",
            Self::InvalidRecursion => "42P19",
            Self::InvalidRegularExpression => "2201B",
            Self::InvalidSavepointSpecification => "3B001",
            Self::InvalidSchemaName => "3F000",
            Self::InvalidSqlStatementName => "26000",
            Self::InvalidTableDefinition => "42P16",
            Self::InvalidTextRepresentation => "22P02",
            Self::IoError => "58030",
            Self::LockNotAvailable => "55P03",
            Self::NoActiveSqlTransaction => "25P01",
            Self::NotNullViolation => "23502",
            Self::NullValueNotAllowed => "22004",
            Self::NumericValueOutOfRange => "22003",
            Self::ObjectNotInPrerequisiteState => "55000",
            Self::OutOfMemory => "53200",
            Self::ProgramLimitExceeded => "54000",
            Self::ProtocolViolation => "08P01",
            Self::QueryCanceled => "57014",
            Self::ReadOnlySqlTransaction => "25006",
            Self::SerializationFailure => "40001",
            Self::SubstringError => "22011",
            Self::SyntaxError => "42601",
            Self::SyntaxErrorOrAccessRuleViolation => "42000",
            Self::TooManyConnections => "53300",
            Self::UndefinedColumn => "42703",
            Self::UndefinedFunction => "42883",
            Self::UndefinedObject => "42704",
            Self::UndefinedTable => "42P01",
            Self::UniqueViolation => "23505",
            Self::WrongObjectType => "42809",
        }
    }

    /// An error of this class.
    pub fn error(self, message: impl Into<String>) -> SqlError {
        SqlError { state: self, message: message.into(), detail: None, hint: None, position: None }
    }
}

/// A failed statement.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{message}")]
pub struct SqlError {
    pub state: SqlState,
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
    /// The position of the error in the statement, in characters, counted from 1.
    pub position: Option<u32>,
}

impl SqlError {
    /// The error for something that Hopgate does not do.
    pub fn unsupported(what: impl std::fmt::Display) -> Self {
        SqlState::FeatureNotSupported.error(format!("{what} is not supported"))
    }

    /// The error for a broken assumption of our own.
    pub fn internal(what: impl std::fmt::Display) -> Self {
        SqlState::InternalError.error(format!("internal error: {what}"))
    }

    /// The error for a file operation, saying what was being done.
    pub fn io(doing: impl std::fmt::Display, cause: &std::io::Error) -> Self {
        let state = match cause.kind() {
            std::io::ErrorKind::StorageFull => SqlState::DiskFull,
            _ => SqlState::IoError,
        };
        state.error(format!("could not {doing}: {cause}"))
    }

    /// Prefixes the message with the place where the error occurred.
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    pub fn with_detail(mut self, detail: impl Into<String>) -> Self {
        self.detail = Some(detail.into());
        self
    }

    pub fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// Suggests the nearest of `known`, if `given` looks like a misspelling of it.
    pub fn suggesting<'a>(self, given: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        match nearest(given, known) {
            Some(name) => self.with_hint(format!("Did you mean \"{name}\"?")),
            None => self,
        }
    }
}

/// The one of `known` that `given` most likely misspells.
pub fn nearest<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let given: String = given.to_lowercase().chars().take(200).collect();
    known
        .into_iter()
        .map(|name| (strsim::normalized_damerau_levenshtein(&given, &name.to_lowercase()), name))
        .filter(|(likeness, _)| *likeness >= 0.6)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

/// A message for the user about a statement that does not fail.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Notice {
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
    /// Whether the statement did less than was asked.
    pub is_warning: bool,
}

impl Notice {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), detail: None, hint: None, is_warning: false }
    }

    pub fn warning(message: impl Into<String>) -> Self {
        Self { is_warning: true, ..Self::new(message) }
    }

    pub fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }
}

impl From<SqlError> for DataFusionError {
    fn from(error: SqlError) -> Self {
        Self::External(Box::new(error))
    }
}

impl From<ArrowError> for SqlError {
    fn from(error: ArrowError) -> Self {
        DataFusionError::from(error).into()
    }
}

impl From<DataFusionError> for SqlError {
    fn from(error: DataFusionError) -> Self {
        let mut cause: Option<&(dyn std::error::Error + 'static)> = Some(&error);
        while let Some(current) = cause {
            if let Some(ours) = current.downcast_ref::<SqlError>() {
                return ours.clone();
            }
            cause = current.source();
        }
        let mut error = classify(error.find_root());
        error.message = crate::without_marks(&error.message);
        error
    }
}

fn classify(error: &DataFusionError) -> SqlError {
    use DataFusionError as E;
    match error {
        E::ArrowError(error, _) => classify_arrow(error),
        E::SQL(error, _) => SqlState::SyntaxError.error(error.to_string()),
        E::NotImplemented(message) if message.contains("logical expression") && message.contains("subquery") => {
            SqlError::unsupported("a subquery in this place").with_hint("Move it into WHERE, or write it as a join.")
        }
        E::NotImplemented(message) if message.contains("logical expression") => SqlState::GroupingError
            .error("an aggregate or OVER function is not allowed in this place")
            .with_hint("Compute it in a subquery."),
        E::NotImplemented(message) if message.starts_with("Conflicting ordering requirements") => {
            SqlError::unsupported("this combination of aggregates with different ORDER BY")
                .with_hint("Compute them in separate subqueries.")
        }
        E::NotImplemented(message) => SqlState::FeatureNotSupported.error(format!("not supported: {message}")),
        E::Plan(message) => classify_plan(message),
        E::SchemaError(error, _) => classify_schema(error),
        E::Execution(message) | E::Configuration(message) => SqlState::DataException.error(message),
        E::ResourcesExhausted(message) => out_of_memory(message),
        E::IoError(error) => SqlError::io("read or write a file", error),
        E::ObjectStore(error) => SqlState::IoError.error(error.to_string()),
        E::ParquetError(error) => SqlState::DataException.error(error.to_string()),
        E::Context(_, inner) | E::Diagnostic(_, inner) => classify(inner),
        E::Shared(inner) => classify(inner),
        E::Collection(errors) => errors.first().map_or_else(|| SqlError::internal(error), classify),
        E::External(error) => SqlState::DataException.error(error.to_string()),
        // DataFusion reports some mistakes in a function's argument types as its own faults.
        E::Internal(message) if message.contains("but received") || message.contains("requires") => {
            SqlState::DatatypeMismatch.error(message)
        }
        E::Internal(message) | E::Substrait(message) | E::Ffi(message) => SqlError::internal(message),
        E::ExecutionJoin(error) => SqlError::internal(error),
    }
}

/// DataFusion has one variant for every planning error, so only its words tell them apart.
fn classify_plan(message: &str) -> SqlError {
    let says = |words: &[&str]| words.iter().any(|word| message.contains(word));
    let state = if says(&["Invalid function", "No function matches"]) {
        SqlState::UndefinedFunction
    } else if says(&["GROUP BY", "aggregate function"]) {
        SqlState::GroupingError
    } else if says(&["coerce", "coercion", "Cannot infer common", "non-boolean"]) {
        SqlState::DatatypeMismatch
    } else {
        SqlState::SyntaxErrorOrAccessRuleViolation
    };
    match message.split_once('\n') {
        Some((first, rest)) => state.error(first).with_detail(rest.trim()),
        None => state.error(message),
    }
}

fn classify_schema(error: &SchemaError) -> SqlError {
    match error {
        SchemaError::FieldNotFound { field, valid_fields } => SqlState::UndefinedColumn
            .error(format!("column \"{}\" does not exist", field.flat_name()))
            .suggesting(&field.name, valid_fields.iter().map(|column| column.name.as_str())),
        SchemaError::AmbiguousReference { field } => {
            SqlState::AmbiguousColumn.error(format!("column reference \"{}\" is ambiguous", field.name))
        }
        SchemaError::DuplicateQualifiedField { name, .. } | SchemaError::DuplicateUnqualifiedField { name } => {
            SqlState::DuplicateColumn.error(format!("column \"{name}\" appears more than once"))
        }
    }
}

fn classify_arrow(error: &ArrowError) -> SqlError {
    match error {
        ArrowError::DivideByZero => SqlState::DivisionByZero.error("division by zero"),
        ArrowError::ArithmeticOverflow(message) => {
            SqlState::NumericValueOutOfRange.error("numeric value out of range").with_detail(message)
        }
        ArrowError::CastError(message) | ArrowError::InvalidArgumentError(message)
            if message.starts_with("Can't cast value") || message.contains("to store in a Decimal") =>
        {
            SqlState::NumericValueOutOfRange.error(message)
        }
        ArrowError::CastError(message) | ArrowError::ParseError(message) => {
            SqlState::InvalidTextRepresentation.error(message)
        }
        ArrowError::IoError(_, error) => SqlError::io("read or write a file", error),
        other => SqlState::DataException.error(other.to_string()),
    }
}

pub fn out_of_memory(detail: impl Into<String>) -> SqlError {
    SqlState::OutOfMemory
        .error("the query needs more memory than the server allows")
        .with_detail(detail)
        .with_hint("Narrow the query, or raise --memory-limit.")
}
