//! The scalar functions that catalog queries call. Each submodule has a table of [`CatalogFunction`]s, one entry for
//! each signature.

mod objects;
mod session;
mod text;

use hopgate_types::Result;

use crate::run::CatalogRun;
use crate::value::{CatalogValue, TypeClass};
use crate::{PgType, Scalar};

/// Whether a NULL argument makes the result NULL, or is passed to the function.
#[derive(Clone, Copy)]
pub(crate) enum Nulls {
    GiveNull,
    Count,
}

type Compute = fn(&CatalogRun<'_>, &[CatalogValue]) -> Result<CatalogValue>;

pub(crate) struct CatalogFunction {
    /// The function's names, separated by spaces.
    names: &'static str,
    /// The argument types. `ANY` takes every value, as its text.
    pub(crate) takes: &'static [PgType],
    counts: (usize, usize),
    pub(crate) returns: PgType,
    pub(crate) nulls: Nulls,
    pub(crate) compute: Compute,
}

const fn one(scalar: Scalar) -> PgType {
    PgType { scalar, is_array: false }
}

const ANY: PgType = one(Scalar::Unknown);
const ARRAY: PgType = Scalar::Unknown.array();
const BIGINT: PgType = one(Scalar::Int8);
const BOOL: PgType = one(Scalar::Bool);
const CLASS: PgType = one(Scalar::RegClass);
const INT: PgType = one(Scalar::Int4);
const NAME: PgType = one(Scalar::Name);
const OID: PgType = one(Scalar::Oid);
const TEXT: PgType = one(Scalar::Text);

const fn function(names: &'static str, takes: &'static [PgType], returns: PgType, compute: Compute) -> CatalogFunction {
    CatalogFunction { names, takes, counts: (takes.len(), takes.len()), returns, nulls: Nulls::GiveNull, compute }
}

impl CatalogFunction {
    /// Makes the last `count` arguments optional.
    const fn optional(self, count: usize) -> Self {
        Self { counts: (self.counts.0 - count, self.counts.1), ..self }
    }

    const fn with_nulls(self) -> Self {
        Self { nulls: Nulls::Count, ..self }
    }

    /// Lets the function take any number of further arguments.
    const fn variadic(self) -> Self {
        Self { counts: (self.counts.0, usize::MAX), nulls: Nulls::Count, ..self }
    }
}

pub(crate) fn named(name: &str, count: usize) -> impl Iterator<Item = &'static CatalogFunction> {
    let all = [objects::ALL, session::ALL, text::ALL].into_iter().flatten();
    all.filter(move |it| {
        it.names.split_whitespace().any(|it| it == name) && (it.counts.0..=it.counts.1).contains(&count)
    })
}

pub(crate) fn json(run: &CatalogRun<'_>, value: &CatalogValue, kind: PgType) -> Result<String> {
    let text = run.print(value, kind)?;
    Ok(match (value, kind.scalar) {
        (CatalogValue::Null, _) => "null".into(),
        (CatalogValue::Array(items, _), scalar) => {
            let items = items.iter().map(|item| json(run, item, kind.item().unwrap_or(scalar).into()));
            format!("[{}]", items.collect::<Result<Vec<_>>>()?.join(","))
        }
        (_, Scalar::Bool | Scalar::Json) => text.text().into(),
        (_, number) if number.class() == TypeClass::Int && !number.is_reference() => text.text().into(),
        _ => serde_json::Value::from(text.text()).to_string(),
    })
}
