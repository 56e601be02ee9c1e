//! The types of generated expressions. A *kind* is a SQL type together with what may safely be done to its values.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// An INT near zero, which cannot overflow and often equals another.
    Small,
    SmallInt,
    Int,
    BigInt,
    /// A DECIMAL(10, 2), whose trailing zeros are fixed, so that it may become text.
    Money,
    Decimal,
    /// A DOUBLE that is a small multiple of a quarter, so that its sums are exact in any order.
    Quarter,
    Double,
    Real,
    Text,
    Bool,
    Date,
    Time,
    Timestamp,
    Instant,
    /// An interval as a difference of timestamps gives it, so that equal ones print alike.
    Span,
    Ints,
    Texts,
    /// Any interval. Of `1 day` and `24:00:00`, which are equal, either may stand for both in a group or come first.
    Interval,
    /// A decimal whose digits after the 16th may differ.
    Quotient,
    /// A DOUBLE that may be rounded differently.
    Rounded,
    /// A rounded DOUBLE here, and a NUMERIC in Postgres.
    Widened,
    /// A sum of REALs, which is a DOUBLE here.
    RealSum,
}

use Kind::*;

/// Each kind with its name in templates, its type, and the name that columns of it have.
const KINDS: [(Kind, &str, &str, &str); 23] = [
    (Small, "small", "INT", "k"),
    (SmallInt, "smallint", "SMALLINT", "h"),
    (Int, "int", "INT", "i"),
    (BigInt, "bigint", "BIGINT", "b"),
    (Money, "money", "DECIMAL(10, 2)", "m"),
    (Decimal, "decimal", "NUMERIC", "n"),
    (Quarter, "quarter", "DOUBLE PRECISION", "q"),
    (Double, "double", "DOUBLE PRECISION", "x"),
    (Real, "real", "REAL", "r"),
    (Text, "text", "TEXT", "s"),
    (Bool, "bool", "BOOLEAN", "f"),
    (Date, "date", "DATE", "d"),
    (Time, "time", "TIME", "tm"),
    (Timestamp, "timestamp", "TIMESTAMP", "ts"),
    (Instant, "instant", "TIMESTAMPTZ", "tz"),
    (Span, "span", "INTERVAL", "sp"),
    (Ints, "ints", "INT[]", "ia"),
    (Texts, "texts", "TEXT[]", "sa"),
    (Interval, "interval", "INTERVAL", "iv"),
    (Quotient, "quotient", "NUMERIC", "v"),
    (Rounded, "rounded", "DOUBLE PRECISION", "v"),
    (Widened, "widened", "DOUBLE PRECISION", "v"),
    (RealSum, "realsum", "DOUBLE PRECISION", "v"),
];

impl Kind {
    /// The exact kinds that are no arrays, the everyday ones several times.
    pub(super) const SCALARS: [Self; 24] = [
        Small, Small, Small, Small, SmallInt, Int, Int, BigInt, BigInt, Money, Decimal, Decimal, Quarter, Double, Real,
        Text, Text, Text, Bool, Date, Time, Timestamp, Instant, Span,
    ];

    pub(super) fn named(name: &str) -> Option<Self> {
        KINDS.iter().find(|entry| entry.1 == name).map(|entry| entry.0)
    }

    pub(super) fn name(self) -> &'static str {
        KINDS[self as usize].1
    }

    pub(super) fn sql_type(self) -> &'static str {
        KINDS[self as usize].2
    }

    /// Columns of one name have one kind, so that any two relations can be joined by USING.
    pub(super) fn column_name(self) -> &'static str {
        KINDS[self as usize].3
    }

    /// Whether its values may be grouped, sorted and passed on. The others are only shown.
    pub(super) fn is_exact(self) -> bool {
        !matches!(self, Interval | Quotient | Rounded | Widened | RealSum)
    }

    pub(super) fn is_scalar(self) -> bool {
        self.is_exact() && !matches!(self, Ints | Texts)
    }

    /// Whether it may stand where `wanted` is asked for.
    pub(super) fn is_a(self, wanted: Self) -> bool {
        self == wanted
            || matches!((self, wanted), (Small, Int) | (Money, Decimal) | (Quarter, Double) | (Span, Interval))
    }

    /// A kind of another type that is converted to this one where the two meet, or else this one.
    pub(super) fn narrower(self) -> Self {
        match self {
            Int => SmallInt,
            BigInt | Decimal => Int,
            Double => Money,
            Timestamp => Date,
            Instant => Timestamp,
            other => other,
        }
    }

    /// A constant of exactly this type, from one of its values in `words.txt`.
    pub(super) fn literal(self, value: &str) -> String {
        match self {
            _ if value == "NULL" => format!("CAST(NULL AS {})", self.sql_type()),
            Small | Text | Bool => value.into(),
            Int if !value.starts_with("-2147483648") => value.into(),
            Decimal if value.contains('.') => value.into(),
            Date | Time | Timestamp | Instant | Span | Interval => format!("{} {value}", self.sql_type()),
            _ => format!("CAST({value} AS {})", self.sql_type()),
        }
    }
}
