//! Works out a partial aggregate that is not stored from those that are, for each slice row.
//!
//! With `k` anything that is constant within a slice row, such as a key, a literal or a joined column:
//!
//! | wanted | is |
//! |---|---|
//! | `f(x) FILTER (WHERE k)`, `f(CASE WHEN k THEN x ELSE y END)` | `CASE WHEN k THEN f(x) ELSE f(y) END` |
//! | `SUM(k)`, `COUNT(k)`, `MIN(k)` | `k * COUNT(*)`, `COUNT(*)` unless `k` is NULL, and `k` |
//! | `SUM(x * k)` of exact numbers | `SUM(x) * k` |
//! | `SUM(COALESCE(x, 5))` | `SUM(x) + 5 * (COUNT(*) - COUNT(x))` |
//! | `f(CAST(x AS …))`, if the cast loses nothing | `CAST(f(x) AS …)` |

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Case, Expr, ExprSchemable, Operator, cast, lit};
use hopgate_aggregates::{PartialAggregate, PartialRole, RowOrder};
use hopgate_exec::can_fail;
use hopgate_types::numeric::{digits_of, is_exact};

use super::decision::Reason;
use super::matching::ViewMatcher;
use crate::definition::{column, is_null_on_nulls, only_if, reads_only_the_row};

fn is_null(expr: &Expr) -> bool {
    expr.as_literal().is_some_and(ScalarValue::is_null)
}

fn is_zero(expr: &Expr) -> bool {
    expr.as_literal().is_some_and(|it| ScalarValue::new_zero(&it.data_type()).is_ok_and(|zero| *it == zero))
}

/// The condition, the value and the ELSE of a CASE with one branch.
fn one_branch(expr: &Expr) -> Option<(&Expr, &Expr, Option<&Expr>)> {
    let Expr::Case(Case { expr: None, when_then_expr, else_expr }) = expr else { return None };
    let [(condition, value)] = &when_then_expr[..] else { return None };
    Some((condition, value, else_expr.as_deref().filter(|it| !is_null(it))))
}

fn or_else(value: Expr, otherwise: Expr) -> Expr {
    let branch = (Box::new(value.clone().is_not_null()), Box::new(value));
    Expr::Case(Case::new(None, vec![branch], Some(Box::new(otherwise))))
}

impl ViewMatcher<'_> {
    /// The aggregate that merges a partial aggregate from the slices' columns.
    pub(super) fn merge(&mut self, partial: &PartialAggregate) -> Option<Expr> {
        let parts = self.derive(partial)?;
        // A FILTER copies no value, as a CASE does.
        Some(match one_branch(&parts) {
            Some((condition, value, None)) => partial.merge_last(value.clone(), Some(condition.clone())),
            _ => partial.merge_last(parts, None),
        })
    }

    /// The value that a partial aggregate has for the rows of one slice row.
    pub(super) fn derive(&mut self, wanted: &PartialAggregate) -> Option<Expr> {
        type Rule<'a> = fn(&mut ViewMatcher<'a>, &PartialAggregate) -> Option<Expr>;
        let rules: [Rule<'_>; 8] = [
            Self::stored,
            Self::by_filter,
            Self::by_cases,
            Self::by_default_value,
            Self::of_constant,
            Self::by_cast,
            Self::by_factor,
            Self::by_null_order,
        ];
        rules.into_iter().find_map(|rule| self.attempt(|this| rule(this, wanted)))
    }

    fn type_of(&self, expr: &Expr) -> Option<DataType> {
        expr.get_type(&self.schema).ok()
    }

    fn constant(&mut self, expr: &Expr) -> Option<Expr> {
        self.attempt(|this| this.restate(expr, Reason::MissingAggregate, None).ok())
    }

    /// Casts `value`, which has the type of `from`, to that of `to`.
    fn retyped(&self, value: Expr, from: &PartialAggregate, to: &PartialAggregate) -> Option<Expr> {
        let (from, to) = (self.type_of(&from.of_rows())?, self.type_of(&to.of_rows())?);
        Some(if from == to { value } else { cast(value, to) })
    }

    /// The argument under a cast that changes nothing for a partial aggregate of this role.
    fn uncast<'e>(&self, argument: &'e Expr, role: PartialRole) -> Option<&'e Expr> {
        let Expr::Cast(it) = argument else { return None };
        let (from, to) = (self.type_of(&it.expr)?, it.field.data_type());
        let keeps_numbers = is_exact(&from) && is_exact(to) && digits_of(to).1 >= digits_of(&from).1;
        let is_harmless = match role {
            PartialRole::Count => true,
            PartialRole::Sum | PartialRole::Extreme => keeps_numbers,
            PartialRole::Set => from.is_signed_integer() && to.is_signed_integer(),
            PartialRole::Other => false,
        };
        let alone = cast(lit(ScalarValue::try_new_null(&from).ok()?), to.clone());
        (is_harmless && !can_fail(&alone, &self.schema)).then_some(&it.expr)
    }

    /// One form for the spellings of a partial aggregate: with no harmless cast, and with a FILTER instead of a CASE.
    fn plainest(&self, partial: &PartialAggregate) -> PartialAggregate {
        match (self.uncast(partial.argument(), partial.role()), one_branch(partial.argument())) {
            (Some(inner), _) => self.plainest(&partial.of(inner.clone())),
            (_, Some((condition, value, None))) if partial.filter().is_none() => {
                self.plainest(&partial.of(value.clone()).filtered(Some(condition)))
            }
            _ if partial.role() == PartialRole::Count
                && partial.argument().nullable(self.shape.input.schema()).is_ok_and(|it| !it) =>
            {
                PartialAggregate::row_count().filtered(partial.filter())
            }
            _ => partial.clone(),
        }
    }

    fn stored(&mut self, wanted: &PartialAggregate) -> Option<Expr> {
        if !wanted.inputs().all(reads_only_the_row) {
            return None;
        }
        let (plainest, partials) = (self.plainest(wanted), &self.slices.partials);
        let index = partials.iter().position(|it| it == wanted);
        let index = index.or_else(|| partials.iter().position(|it| self.plainest(it) == plainest))?;
        self.used.columns.partials.insert(index);
        let value = self.retyped(column(self.slices.partial_name(index)), &partials[index], wanted)?;
        match &self.shape.padding {
            Some(_) if *wanted == PartialAggregate::row_count() => Some(or_else(value, lit(1_i64))),
            Some(_) if !is_null_on_nulls(wanted.argument(), &self.schema) => None,
            _ => Some(value),
        }
    }

    fn by_filter(&mut self, wanted: &PartialAggregate) -> Option<Expr> {
        let condition = self.constant(wanted.filter()?)?;
        Some(only_if(vec![condition], self.derive(&wanted.filtered(None))?))
    }

    fn by_cases(&mut self, wanted: &PartialAggregate) -> Option<Expr> {
        let (case, to) = match wanted.argument() {
            Expr::Case(case) => (case, None),
            Expr::Cast(it) if let Expr::Case(case) = &*it.expr => (case, Some(it.field.data_type())),
            _ => return None,
        };
        let branch = |this: &mut Self, value: &Expr| match to {
            _ if is_null(value) => ScalarValue::try_new_null(&this.type_of(&wanted.of_rows())?).ok().map(lit),
            Some(to) => this.derive(&wanted.of(cast(value.clone(), to.clone()))),
            None => this.derive(&wanted.of(value.clone())),
        };
        let mut derived = case.clone();
        if let Some(operand) = &mut derived.expr {
            **operand = self.constant(operand)?;
        }
        for (condition, value) in &mut derived.when_then_expr {
            (**condition, **value) = (self.constant(condition)?, branch(self, value)?);
        }
        if let Some(otherwise) = &mut derived.else_expr {
            **otherwise = branch(self, otherwise)?;
        }
        Some(Expr::Case(derived))
    }

    /// COALESCE with a literal, and any CASE whose ELSE adds nothing.
    fn by_default_value(&mut self, wanted: &PartialAggregate) -> Option<Expr> {
        let (condition, value, default) = one_branch(wanted.argument()).filter(|_| wanted.filter().is_none())?;
        let default = default.filter(|it| it.as_literal().is_some())?;
        let is_coalesce = matches!(condition, Expr::IsNotNull(it) if **it == *value);
        let (given, rows) = (wanted.of(value.clone()), PartialAggregate::row_count());
        let zero = lit(ScalarValue::new_zero(&self.type_of(&wanted.of_rows())?).ok()?);
        match wanted.role() {
            PartialRole::Count if is_coalesce => self.derive(&rows),
            PartialRole::Sum if is_coalesce && is_zero(default) => Some(or_else(self.derive(&given)?, zero)),
            PartialRole::Sum if is_zero(default) => Some(or_else(self.stored(&given.filtered(Some(condition)))?, zero)),
            PartialRole::Sum if is_coalesce => {
                let values = or_else(self.derive(&rows.of(value.clone()))?, lit(0_i64));
                let nulls = self.derive(&rows)? - values;
                // An infinite default times no rows would be NaN.
                let defaults = only_if(vec![nulls.clone().gt(lit(0_i64))], self.times(default.clone(), nulls, wanted)?);
                let defaults = or_else(cast(defaults, self.type_of(&zero)?), zero.clone());
                Some(or_else(self.derive(&given)?, zero) + defaults)
            }
            _ => None,
        }
    }

    /// The sum of `count` copies of `value`, which has the type of the wanted sum's argument.
    fn times(&self, value: Expr, count: Expr, wanted: &PartialAggregate) -> Option<Expr> {
        let sum = self.type_of(&wanted.of_rows())?;
        let count = match sum {
            DataType::Float64 => cast(count, DataType::Float64),
            DataType::Decimal128(..) => cast(count, DataType::Decimal128(19, 0)),
            _ => return None,
        };
        Some(cast(value, sum) * count)
    }

    fn of_constant(&mut self, wanted: &PartialAggregate) -> Option<Expr> {
        let rows = PartialAggregate::row_count().filtered(wanted.filter());
        if *wanted == rows || !matches!(wanted.role(), PartialRole::Count | PartialRole::Sum | PartialRole::Extreme) {
            return None;
        }
        let value = self.constant(wanted.argument())?;
        match wanted.role() {
            PartialRole::Extreme => wanted.filter().is_none().then_some(value),
            PartialRole::Count if value.as_literal().is_some_and(|it| !it.is_null()) => self.derive(&rows),
            PartialRole::Count => Some(only_if(vec![value.is_not_null()], self.derive(&rows)?)),
            _ if is_zero(&value) && wanted.filter().is_none() => {
                ScalarValue::new_zero(&self.type_of(&wanted.of_rows())?).ok().map(lit)
            }
            _ => {
                let count = self.derive(&rows)?;
                let sum = self.times(value, count.clone(), wanted)?;
                Some(only_if(Vec::from_iter(wanted.filter().map(|_| count.gt(lit(0_i64)))), sum))
            }
        }
    }

    fn by_cast(&mut self, wanted: &PartialAggregate) -> Option<Expr> {
        let inner = match wanted.argument() {
            // Doubles add up in any order, and so round differently in any case.
            Expr::Cast(it) if wanted.role() == PartialRole::Sum && *it.field.data_type() == DataType::Float64 => {
                Some(&*it.expr).filter(|it| self.type_of(it).is_some_and(|it| it.is_signed_integer()))?
            }
            argument => self.uncast(argument, wanted.role())?,
        };
        let inner = wanted.of(inner.clone());
        let value = self.derive(&inner)?;
        self.retyped(value, &inner, wanted)
    }

    fn by_factor(&mut self, wanted: &PartialAggregate) -> Option<Expr> {
        let (left, right) = match wanted.argument() {
            Expr::ScalarFunction(call) if call.name() == "multiply" => (&call.args[0], &call.args[1]),
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Multiply, right }) => (&**left, &**right),
            _ => return None,
        };
        let DataType::Decimal128(_, scale) = self.type_of(&wanted.of_rows()).unwrap_or(DataType::Null) else {
            // The count of a product is that of one factor, unless the other is NULL.
            let is_count = wanted.role() == PartialRole::Count;
            return [(left, right), (right, left)].into_iter().filter(|_| is_count).find_map(|(value, factor)| {
                self.attempt(|this| {
                    Some(only_if(vec![this.constant(factor)?.is_not_null()], this.derive(&wanted.of(value.clone()))?))
                })
            });
        };
        let is_sum = wanted.role() == PartialRole::Sum;
        [(left, right), (right, left)].into_iter().filter(|_| is_sum).find_map(|(value, factor)| {
            self.attempt(|this| {
                let [own, other] = [this.type_of(value)?, this.type_of(factor)?].map(|it| digits_of(&it).1 as i8);
                let factor = cast(this.constant(factor)?, DataType::Decimal128(38, other));
                (own + other == scale).then_some(this.derive(&wanted.of(value.clone()))? * factor)
            })
        })
    }

    /// A slice's times are all NULL or none is, so its first row does not depend on where a NULL time is sorted.
    fn by_null_order(&mut self, wanted: &PartialAggregate) -> Option<Expr> {
        let order = RowOrder::of(wanted.argument(), |it| self.type_of(it))?;
        let time = &self.slices.cut.as_ref().filter(|_| self.shape.padding.is_none())?.time;
        let mut other = order.clone();
        other.columns.iter_mut().find(|(key, _)| key.expr == *time)?.0.nulls_first ^= true;
        let row = self.stored(&wanted.of(other.encoded()))?;
        let fields = other.columns.iter().map(|(key, _)| other.decoded(row.clone(), &key.expr, false).ok());
        let encoded = order.encoding(fields.collect::<Option<_>>()?);
        Some(only_if(vec![row.is_not_null()], encoded))
    }
}
