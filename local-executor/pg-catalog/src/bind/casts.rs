//! Binds casts: the explicit ones, and the implicit ones that bring values to a common type.

use datafusion::sql::sqlparser::ast;
use hopgate_types::{Result, SqlError, SqlState};

use super::{CatalogBinder, CatalogExpr, ExprForm};
use crate::run::CatalogRun;
use crate::value::{CatalogValue, TypeClass, unsupported};
use crate::{PgType, Scalar};

pub(super) const UNKNOWN: PgType = PgType { scalar: Scalar::Unknown, is_array: false };

pub(super) fn mismatch(message: String) -> SqlError {
    SqlState::DatatypeMismatch.error(message)
}

/// Whether two types hold the same values.
fn are_alike(a: PgType, b: PgType) -> bool {
    let shape = |it: PgType| (it.scalar.class(), it.item().is_some(), it.scalar == Scalar::Record);
    shape(a) == shape(b)
}

pub(super) fn type_named(name: &ast::DataType) -> Result<PgType> {
    let name = name.to_string().to_lowercase().replace('"', "");
    match PgType::named(&name) {
        Some(kind) if kind.scalar.class() != TypeClass::Other && kind.scalar != Scalar::Record => Ok(kind),
        _ => Err(unsupported(format!("the type {name}"))),
    }
}

/// The type that values of all these types can have.
pub(super) fn common_type(kinds: impl IntoIterator<Item = PgType>) -> Result<PgType> {
    let rank = |scalar| [Scalar::Int2, Scalar::Int4, Scalar::Int8].iter().position(|it| *it == scalar);
    let mut known = kinds.into_iter().filter(|kind| *kind != UNKNOWN);
    let first = known.next().unwrap_or(Scalar::Text.into());
    known.try_fold(first, |a, b| match (rank(a.scalar), rank(b.scalar)) {
        _ if a == b => Ok(a),
        _ if !are_alike(a, b) => Err(mismatch(format!("the types {a} and {b} do not match"))),
        _ if a.scalar.class() == TypeClass::Text => Ok(PgType { scalar: Scalar::Text, ..a }),
        (Some(narrow), wide) if wide.is_none_or(|wide| wide > narrow) => Ok(b),
        _ => Ok(a),
    })
}

pub(super) fn convert(run: &CatalogRun<'_>, value: &CatalogValue, from: PgType, to: PgType) -> Result<CatalogValue> {
    match (value, from.item().zip(to.item())) {
        (CatalogValue::Null, _) => Ok(CatalogValue::Null),
        (CatalogValue::Array(items, first), Some((from, to))) => {
            let items = items.iter().map(|item| convert(run, item, from.into(), to.into()));
            Ok(CatalogValue::Array(items.collect::<Result<_>>()?, *first))
        }
        (CatalogValue::Text(text), _) => run.read(text, to),
        _ if are_alike(to, UNKNOWN) => run.print(value, from),
        (CatalogValue::Bool(value), _) if to.scalar.class() == TypeClass::Int => Ok(i32::from(*value).into()),
        (CatalogValue::Int(value), _) if to.scalar.class() == TypeClass::Bool => Ok((*value != 0).into()),
        _ if are_alike(from, to) => Ok(value.clone()),
        _ => Err(mismatch(format!("cannot cast {from} to {to}"))),
    }
}

impl<'a> CatalogBinder<'a> {
    pub(super) fn cast(&self, expr: CatalogExpr<'a>, to: PgType) -> CatalogExpr<'a> {
        let (run, from) = (self.run, expr.kind);
        if let ExprForm::Parameter(index) = expr.form {
            self.parameters.borrow_mut()[index].0.get_or_insert(to);
        }
        if are_alike(from, to) {
            return CatalogExpr { kind: to, ..expr };
        }
        // A name is looked up once, not for each row.
        let last = std::cell::RefCell::new((CatalogValue::Null, CatalogValue::Null));
        CatalogExpr::strict(to, vec![expr], move |given| {
            if last.borrow().0 != given[0] {
                let converted = convert(run, &given[0], from, to)?;
                run.spend(converted.size())?;
                last.replace((given[0].clone(), converted));
            }
            Ok(last.borrow().1.clone())
        })
    }

    /// Applies an implicit cast, or fails if the types allow none.
    pub(super) fn coerce(&self, expr: CatalogExpr<'a>, to: impl Into<PgType>) -> Result<CatalogExpr<'a>> {
        let (from, to) = (expr.kind, to.into());
        if from.scalar == Scalar::Unknown || are_alike(from, to) || are_alike(from, UNKNOWN) && to.scalar.is_reference()
        {
            Ok(self.cast(expr, to))
        } else {
            Err(mismatch(format!("expected {to}, found {from}")))
        }
    }

    /// Casts the expressions to their common type, and returns that type too.
    pub(super) fn unify(&self, exprs: Vec<CatalogExpr<'a>>) -> Result<(PgType, Vec<CatalogExpr<'a>>)> {
        let kind = common_type(exprs.iter().map(|expr| expr.kind))?;
        Ok((kind, exprs.into_iter().map(|expr| self.cast(expr, kind)).collect()))
    }
}
