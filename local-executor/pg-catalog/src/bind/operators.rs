//! Binds operators: logic, comparison, patterns, arithmetic, and concatenation of texts and arrays.

use std::rc::Rc;

use datafusion::sql::sqlparser::ast::BinaryOperator;
use hopgate_types::{Result, SqlError, SqlState};

use super::casts::{UNKNOWN, common_type};
use super::{CatalogBinder, CatalogExpr, ExprForm};
use crate::Scalar;
use crate::value::{CatalogValue, TypeClass, unsupported};

/// An operator's symbol, also when it is written as `OPERATOR(pg_catalog.~)`.
pub(super) fn sign(operator: &BinaryOperator) -> String {
    match operator {
        BinaryOperator::PGCustomBinaryOperator(parts) => parts.last().cloned().unwrap_or_default(),
        other => other.to_string(),
    }
}

/// Three-valued OR of `truths` if `decisive` is true, and AND if it is false.
pub(super) fn decide(decisive: bool, truths: impl Iterator<Item = Result<CatalogValue>>) -> Result<CatalogValue> {
    let mut outcome = CatalogValue::Bool(!decisive);
    for truth in truths {
        match truth? {
            CatalogValue::Bool(truth) if truth == decisive => return Ok(truth.into()),
            CatalogValue::Null => outcome = CatalogValue::Null,
            _ => {}
        }
    }
    Ok(outcome)
}

pub(super) fn negated(expr: CatalogExpr<'_>, is_negated: bool) -> CatalogExpr<'_> {
    if is_negated { CatalogExpr::strict(Scalar::Bool, vec![expr], |it| Ok((!it[0].is_true()).into())) } else { expr }
}

/// A pattern of LIKE as a regular expression.
pub(super) fn like(pattern: &str, escape: Option<char>) -> String {
    let (mut regex, mut characters) = (String::from("^"), pattern.chars());
    while let Some(character) = characters.next() {
        regex += &match character {
            _ if Some(character) == escape => regex::escape(&characters.next().map(String::from).unwrap_or_default()),
            '%' => ".*".into(),
            '_' => ".".into(),
            other => regex::escape(&other.to_string()),
        };
    }
    regex + "$"
}

type Test<'a> = Box<dyn Fn(&CatalogValue, &CatalogValue) -> Result<bool> + 'a>;

pub(super) fn out_of_range() -> SqlError {
    SqlState::NumericValueOutOfRange.error("integer out of range")
}

impl<'a> CatalogBinder<'a> {
    /// The implementation of a boolean operator, for two non-NULL values of one type.
    pub(super) fn test(&self, sign: &str) -> Option<Test<'a>> {
        let (run, is_negated, ignores_case) = (self.run, sign.starts_with('!'), sign.ends_with('*'));
        let contains =
            |a: &CatalogValue, b: &CatalogValue| b.items().iter().all(|it| !it.is_null() && a.items().contains(it));
        Some(match sign {
            "=" => Box::new(|a, b| Ok(a == b)),
            "<>" | "!=" => Box::new(|a, b| Ok(a != b)),
            "<" => Box::new(|a, b| Ok(a < b)),
            "<=" => Box::new(|a, b| Ok(a <= b)),
            ">" => Box::new(|a, b| Ok(a > b)),
            ">=" => Box::new(|a, b| Ok(a >= b)),
            "@>" => Box::new(move |a, b| Ok(contains(a, b))),
            "<@" => Box::new(move |a, b| Ok(contains(b, a))),
            "~" | "~*" | "!~" | "!~*" => {
                Box::new(move |a, b| Ok(run.pattern(b.text(), ignores_case)?.is_match(a.text()) != is_negated))
            }
            "~~" | "~~*" | "!~~" | "!~~*" => Box::new(move |a, b| {
                Ok(run.pattern(&like(b.text(), Some('\\')), ignores_case)?.is_match(a.text()) != is_negated)
            }),
            _ => return None,
        })
    }

    pub(super) fn binary(&self, sign: &str, left: CatalogExpr<'a>, right: CatalogExpr<'a>) -> Result<CatalogExpr<'a>> {
        if let Some(test) = self.test(sign) {
            let (kind, parts) = self.unify(vec![left, right])?;
            let fits = if sign.contains('~') {
                kind.scalar.class() == TypeClass::Text && !kind.is_array
            } else {
                !sign.contains('@') || kind.item().is_some()
            };
            if !fits {
                return Err(unsupported(format!("{sign} on {kind}")));
            }
            let form = if sign == "=" {
                ExprForm::Equality(Rc::new([parts[0].clone(), parts[1].clone()]))
            } else {
                ExprForm::Other
            };
            return Ok(CatalogExpr {
                form,
                ..CatalogExpr::strict(Scalar::Bool, parts, move |it| test(&it[0], &it[1]).map(CatalogValue::from))
            });
        }
        match sign {
            "AND" | "OR" => {
                let (parts, decisive) =
                    (vec![self.coerce(left, Scalar::Bool)?, self.coerce(right, Scalar::Bool)?], sign == "OR");
                Ok(CatalogExpr::over(Scalar::Bool, parts, move |parts| {
                    decide(decisive, parts.iter().map(CatalogExpr::get))
                }))
            }
            "||" => self.concatenated(left, right),
            _ => self.arithmetic(sign, left, right),
        }
    }

    fn concatenated(&self, left: CatalogExpr<'a>, right: CatalogExpr<'a>) -> Result<CatalogExpr<'a>> {
        let run = self.run;
        let spent = move |value: CatalogValue| run.spend(value.size()).map(|()| value);
        if !left.kind.is_array && !right.kind.is_array {
            let parts = [left, right].map(|it| self.cast(it, Scalar::Text.into())).into();
            return Ok(CatalogExpr::strict(Scalar::Text, parts, move |it| {
                spent([it[0].text(), it[1].text()].concat().into())
            }));
        }
        let listed = |it: CatalogExpr<'a>| {
            if it.kind.is_array || it.kind == UNKNOWN {
                it
            } else {
                CatalogExpr::over(it.kind.scalar.array(), vec![it], |it| it.iter().map(CatalogExpr::get).collect())
            }
        };
        let (kind, parts) = self.unify(vec![listed(left), listed(right)])?;
        Ok(CatalogExpr::over(kind, parts, move |parts| match super::values(parts)?.as_slice() {
            [CatalogValue::Null, CatalogValue::Null] => Ok(CatalogValue::Null),
            arrays => spent(arrays.iter().flat_map(CatalogValue::items).cloned().collect()),
        }))
    }

    fn arithmetic(&self, sign: &str, left: CatalogExpr<'a>, right: CatalogExpr<'a>) -> Result<CatalogExpr<'a>> {
        let refusal = || unsupported(format!("{} {sign} {}", left.kind, right.kind));
        let compute: fn(i64, i64) -> Option<i64> = match sign {
            "+" => i64::checked_add,
            "-" => i64::checked_sub,
            "*" => i64::checked_mul,
            "/" => i64::checked_div,
            "%" => i64::checked_rem,
            "&" => |a, b| Some(a & b),
            "|" => |a, b| Some(a | b),
            "<<" => |a, b| a.checked_shl(b.try_into().ok()?),
            ">>" => |a, b| a.checked_shr(b.try_into().ok()?),
            _ => return Err(refusal()),
        };
        let (kind, parts) = match (left.kind.scalar.class(), sign, right.kind.scalar.class()) {
            _ if left.kind.item().or(right.kind.item()).is_some() => return Err(refusal()),
            (TypeClass::Time, "-", TypeClass::Time) => (Scalar::Interval.into(), vec![left, right]),
            (TypeClass::Time | TypeClass::Interval, "+" | "-", TypeClass::Interval) => (left.kind, vec![left, right]),
            _ => match common_type([left.kind, right.kind])?.scalar {
                Scalar::Int2 | Scalar::Int4 | Scalar::Int8 => self.unify(vec![left, right])?,
                _ => return Err(refusal()),
            },
        };
        let divides = matches!(sign, "/" | "%");
        Ok(CatalogExpr::strict(kind, parts, move |it| match compute(it[0].int(), it[1].int()) {
            Some(result) => Ok(result.into()),
            None if divides && it[1].int() == 0 => Err(SqlState::DivisionByZero.error("division by zero")),
            None => Err(out_of_range()),
        }))
    }
}
