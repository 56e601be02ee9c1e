//! Postgres's types, and the one that each Hopgate type is sent as.

use datafusion::arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use hopgate_types::numeric::NUMERIC;
use hopgate_types::time::{SECOND, Zone, tick};

macro_rules! scalars {
    ($($scalar:ident $oid:literal $array:literal $name:literal $spelt:literal $size:literal $category:literal,)*) => {
        /// A Postgres type that is not an array. Its discriminant is its OID.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Scalar {
            $($scalar = $oid,)*
        }

        impl Scalar {
            pub(crate) const ALL: &[Self] = &[$(Self::$scalar,)*];

            pub(crate) fn facts(self) -> TypeFacts {
                match self {
                    $(Self::$scalar => TypeFacts { array: $array, name: $name, spelt: $spelt, size: $size, category: $category },)*
                }
            }
        }
    };
}

pub(crate) struct TypeFacts {
    /// The OID of the type's array type.
    pub(crate) array: u32,
    /// The type's name in `pg_type`. `spelt` is its name in SQL.
    pub(crate) name: &'static str,
    pub(crate) spelt: &'static str,
    size: i16,
    pub(crate) category: &'static str,
}

scalars! {
    Bool 16 1000 "bool" "boolean" 1 "B",
    Bytea 17 1001 "bytea" "bytea" -1 "U",
    Char 18 1002 "char" "\"char\"" 1 "Z",
    Name 19 1003 "name" "name" 64 "S",
    Int8 20 1016 "int8" "bigint" 8 "N",
    Int2 21 1005 "int2" "smallint" 2 "N",
    Int2Vector 22 1006 "int2vector" "int2vector" -1 "A",
    Int4 23 1007 "int4" "integer" 4 "N",
    RegProc 24 1008 "regproc" "regproc" 4 "N",
    Text 25 1009 "text" "text" -1 "S",
    Oid 26 1028 "oid" "oid" 4 "N",
    OidVector 30 1013 "oidvector" "oidvector" -1 "A",
    Json 114 199 "json" "json" -1 "U",
    Float4 700 1021 "float4" "real" 4 "N",
    Float8 701 1022 "float8" "double precision" 8 "N",
    Unknown 705 0 "unknown" "unknown" -2 "X",
    Bpchar 1042 1014 "bpchar" "character" -1 "S",
    Varchar 1043 1015 "varchar" "character varying" -1 "S",
    Date 1082 1182 "date" "date" 4 "D",
    Time 1083 1183 "time" "time without time zone" 8 "D",
    Timestamp 1114 1115 "timestamp" "timestamp without time zone" 8 "D",
    Timestamptz 1184 1185 "timestamptz" "timestamp with time zone" 8 "D",
    Interval 1186 1187 "interval" "interval" 16 "T",
    Numeric 1700 1231 "numeric" "numeric" -1 "N",
    RegClass 2205 2210 "regclass" "regclass" 4 "N",
    RegType 2206 2211 "regtype" "regtype" 4 "N",
    Record 2249 2287 "record" "record" -1 "P",
    Uuid 2950 2951 "uuid" "uuid" 16 "U",
    Jsonb 3802 3807 "jsonb" "jsonb" -1 "U",
    RegNamespace 4089 4090 "regnamespace" "regnamespace" 4 "N",
    RegRole 4096 4097 "regrole" "regrole" 4 "N",
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PgType {
    pub scalar: Scalar,
    pub is_array: bool,
}

impl From<Scalar> for PgType {
    fn from(scalar: Scalar) -> Self {
        Self { scalar, is_array: false }
    }
}

impl Scalar {
    pub(crate) const fn array(self) -> PgType {
        PgType { scalar: self, is_array: true }
    }

    /// Whether this is a `reg…` type: an OID that is read and shown as its object's name.
    pub(crate) fn is_reference(self) -> bool {
        matches!(self, Self::RegClass | Self::RegNamespace | Self::RegProc | Self::RegRole | Self::RegType)
    }
}

impl PgType {
    /// The Postgres type of an Arrow type. ROW and MAP are JSON, and so is an ARRAY of nested values, since Postgres's
    /// arrays are never ragged.
    pub fn of(data_type: &DataType) -> Self {
        Self::from(match data_type {
            DataType::Boolean => Scalar::Bool,
            DataType::Int8 | DataType::Int16 | DataType::UInt8 => Scalar::Int2,
            DataType::Int32 | DataType::UInt16 => Scalar::Int4,
            DataType::Int64 | DataType::UInt32 | DataType::UInt64 => Scalar::Int8,
            DataType::Float16 | DataType::Float32 => Scalar::Float4,
            DataType::Float64 => Scalar::Float8,
            DataType::Date32 | DataType::Date64 => Scalar::Date,
            DataType::Time32(_) | DataType::Time64(_) => Scalar::Time,
            DataType::Timestamp(_, None) => Scalar::Timestamp,
            DataType::Timestamp(_, Some(_)) => Scalar::Timestamptz,
            DataType::Interval(_) | DataType::Duration(_) => Scalar::Interval,
            &hopgate_types::JSON => Scalar::Json,
            &hopgate_types::JSONB => Scalar::Jsonb,
            &hopgate_types::UUID => Scalar::Uuid,
            DataType::Dictionary(_, values) => return Self::of(values),
            DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _)
                if !item.data_type().is_nested() =>
            {
                return Self::of(item.data_type()).scalar.array();
            }
            nested if nested.is_nested() => Scalar::Json,
            decimal if decimal.is_decimal() => Scalar::Numeric,
            binary if binary.is_binary() => Scalar::Bytea,
            _ => Scalar::Text,
        })
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        Scalar::ALL.iter().flat_map(|scalar| [Self::from(*scalar), scalar.array()]).filter(|kind| kind.oid() != 0)
    }

    pub fn from_oid(oid: u32) -> Option<Self> {
        Self::all().find(|kind| kind.oid() == oid)
    }

    /// The type of this name in `pg_type`, or in SQL.
    pub(crate) fn named(name: &str) -> Option<Self> {
        let name = name.trim();
        if let Some(item) = name.strip_prefix('_').or(name.strip_suffix("[]")) {
            return Some(Self::named(item)?.scalar.array());
        }
        let name = match name.strip_prefix("pg_catalog.").unwrap_or(name) {
            "int" => "int4",
            "decimal" => "numeric",
            "float" => "float8",
            "string" => "text",
            other => other,
        };
        let facts = |scalar: &&Scalar| [scalar.facts().name, scalar.facts().spelt].contains(&name);
        Scalar::ALL.iter().find(facts).map(|scalar| Self::from(*scalar))
    }

    pub fn oid(self) -> u32 {
        if self.is_array { self.scalar.facts().array } else { self.scalar as u32 }
    }

    pub fn size(self) -> i16 {
        if self.is_array { -1 } else { self.scalar.facts().size }
    }

    /// The type of the items of an array or a vector.
    pub(crate) fn item(self) -> Option<Scalar> {
        match self.scalar {
            scalar if self.is_array => Some(scalar),
            Scalar::Int2Vector => Some(Scalar::Int2),
            Scalar::OidVector => Some(Scalar::Oid),
            _ => None,
        }
    }

    /// The type as which a value of a catalog query goes to the client, or comes from it.
    pub fn sent(self) -> Self {
        use Scalar::*;
        match self.scalar {
            Int2Vector | OidVector | Record | Unknown => Self { scalar: Text, ..self },
            reference if reference.is_reference() => Self { scalar: Text, ..self },
            _ => self,
        }
    }

    /// A type's precision and scale, as Postgres packs them.
    pub fn modifier(data_type: &DataType) -> i32 {
        match data_type {
            DataType::Decimal128(precision, scale @ 0..) => (i32::from(*precision) << 16 | i32::from(*scale)) + 4,
            DataType::Timestamp(unit, _) => (SECOND / tick(*unit)).ilog10().min(6) as i32,
            DataType::List(item) if !item.data_type().is_nested() => Self::modifier(item.data_type()),
            _ => -1,
        }
    }

    /// The type's name in SQL, with the length, precision or scale that `modifier` encodes.
    pub(crate) fn spelt(self, modifier: i64) -> String {
        let name = self.scalar.facts().spelt;
        let name = match (self.scalar, modifier) {
            (Scalar::Numeric, 4..) => format!("{name}({},{})", (modifier - 4) >> 16, (modifier - 4) & 0xffff),
            (Scalar::Bpchar | Scalar::Varchar, 4..) => format!("{name}({})", modifier - 4),
            (Scalar::Time | Scalar::Timestamp | Scalar::Timestamptz, 0..) => {
                name.replacen(' ', &format!("({modifier}) "), 1)
            }
            _ => name.into(),
        };
        if self.is_array { name + "[]" } else { name }
    }

    /// The Arrow type that holds this type's values. A decimal takes its real scale from its value.
    pub fn data_type(self, zone: &Zone) -> DataType {
        let scalar = match self.scalar {
            Scalar::Bool => DataType::Boolean,
            Scalar::Bytea => DataType::Binary,
            Scalar::Int2 => DataType::Int16,
            Scalar::Int4 => DataType::Int32,
            Scalar::Int8 | Scalar::Oid => DataType::Int64,
            Scalar::Float4 => DataType::Float32,
            Scalar::Float8 => DataType::Float64,
            Scalar::Date => DataType::Date32,
            Scalar::Time => DataType::Time64(TimeUnit::Microsecond),
            Scalar::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Scalar::Timestamptz => DataType::Timestamp(TimeUnit::Microsecond, Some(zone.name().clone())),
            Scalar::Interval => DataType::Interval(IntervalUnit::MonthDayNano),
            Scalar::Numeric => NUMERIC,
            _ => DataType::Utf8,
        };
        if self.is_array { DataType::new_list(scalar, true) } else { scalar }
    }

    /// The type of a parameter that is declared so. JSON and UUIDs travel as text, but must not compare as text.
    pub fn parameter_type(self, zone: &Zone) -> DataType {
        let scalar = match self.scalar {
            Scalar::Json => hopgate_types::JSON,
            Scalar::Jsonb => hopgate_types::JSONB,
            Scalar::Uuid => hopgate_types::UUID,
            _ => return self.data_type(zone),
        };
        if self.is_array { DataType::new_list(scalar, true) } else { scalar }
    }
}

impl std::fmt::Display for PgType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.spelt(-1))
    }
}
