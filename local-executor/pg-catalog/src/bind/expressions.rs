//! Expressions other than calls and operators.

use datafusion::sql::sqlparser::ast::{self, AccessExpr, Expr as Sql, Subscript, UnaryOperator};
use hopgate_sql::folded;
use hopgate_types::{Result, SqlState, parameter_index};

use super::casts::{UNKNOWN, common_type, mismatch, type_named};
use super::operators::{decide, like, negated, sign};
use super::{CatalogBinder, CatalogExpr, CatalogScope, ExprForm};
use crate::Scalar;
use crate::value::{CatalogValue, TypeClass, unsupported};

impl<'a> CatalogBinder<'a> {
    pub(super) fn exprs<'e>(
        &self,
        list: impl IntoIterator<Item = &'e Sql>,
        scope: &CatalogScope<'_, 'a>,
    ) -> Result<Vec<CatalogExpr<'a>>> {
        list.into_iter().map(|sql| self.expr(sql, scope)).collect()
    }

    pub(super) fn condition(&self, sql: &Sql, scope: &CatalogScope<'_, 'a>) -> Result<CatalogExpr<'a>> {
        self.coerce(self.expr(sql, scope)?, Scalar::Bool)
    }

    pub(super) fn expr(&self, sql: &Sql, scope: &CatalogScope<'_, 'a>) -> Result<CatalogExpr<'a>> {
        let bind = |sql: &Sql| self.expr(sql, scope);
        let is = |expr: CatalogExpr<'a>, wanted: CatalogValue, is_so: bool| {
            CatalogExpr::over(Scalar::Bool, vec![expr], move |it| Ok(((it[0].get()? == wanted) == is_so).into()))
        };
        Ok(match sql {
            Sql::Identifier(name) => self.named(std::slice::from_ref(name), scope)?,
            Sql::CompoundIdentifier(parts) => self.named(parts, scope)?,
            Sql::CompoundFieldAccess { root, access_chain } => self.access(root, access_chain, scope)?,
            Sql::Value(literal) => self.literal(&literal.value)?,
            Sql::TypedString(it) => self.cast(self.literal(&it.value.value)?, type_named(&it.data_type)?),
            Sql::Interval(it) if it.leading_field.is_none() => self.cast(bind(&it.value)?, Scalar::Interval.into()),
            // Texts are always compared byte by byte.
            Sql::Nested(expr) | Sql::Collate { expr, .. } => bind(expr)?,
            Sql::Cast { expr, data_type, .. } => match self.cast(bind(expr)?, type_named(data_type)?) {
                // JDBC uses this cast to find out how long a name may be.
                name if name.kind == Scalar::Name.into() => CatalogExpr::strict(Scalar::Name, vec![name], |it| {
                    Ok(it[0].text()[..it[0].text().floor_char_boundary(255)].into())
                }),
                other => other,
            },
            Sql::IsNull(it) => is(bind(it)?, CatalogValue::Null, true),
            Sql::IsNotNull(it) => is(bind(it)?, CatalogValue::Null, false),
            Sql::IsTrue(it) => is(self.condition(it, scope)?, true.into(), true),
            Sql::IsNotTrue(it) => is(self.condition(it, scope)?, true.into(), false),
            Sql::IsFalse(it) => is(self.condition(it, scope)?, false.into(), true),
            Sql::IsNotFalse(it) => is(self.condition(it, scope)?, false.into(), false),
            Sql::IsDistinctFrom(a, b) | Sql::IsNotDistinctFrom(a, b) => {
                let (parts, is_same) =
                    (self.unify(vec![bind(a)?, bind(b)?])?.1, matches!(sql, Sql::IsNotDistinctFrom(..)));
                CatalogExpr::over(Scalar::Bool, parts, move |it| Ok(((it[0].get()? == it[1].get()?) == is_same).into()))
            }
            Sql::UnaryOp { op: UnaryOperator::Not, expr } => negated(self.condition(expr, scope)?, true),
            Sql::UnaryOp { op: op @ (UnaryOperator::Minus | UnaryOperator::Plus), expr } => {
                self.binary(&op.to_string(), CatalogExpr::constant(Scalar::Int2, 0.into()), bind(expr)?)?
            }
            Sql::BinaryOp { left, op, right } => self.binary(&sign(op), bind(left)?, bind(right)?)?,
            Sql::Between { expr, negated: is_negated, low, high } => {
                let expr = bind(expr)?;
                let (low, high) = (self.binary(">=", expr.clone(), bind(low)?)?, self.binary("<=", expr, bind(high)?)?);
                negated(self.binary("AND", low, high)?, *is_negated)
            }
            Sql::Like { negated: is_negated, any: false, expr, pattern, escape_char }
            | Sql::ILike { negated: is_negated, any: false, expr, pattern, escape_char } => {
                let given = escape_char.as_ref().and_then(|it| it.value.clone().into_string());
                let escape = given.map_or(Some('\\'), |it| it.chars().next());
                let pattern = vec![self.coerce(bind(pattern)?, Scalar::Text)?];
                let regex = CatalogExpr::strict(Scalar::Text, pattern, move |it| Ok(like(it[0].text(), escape).into()));
                negated(
                    self.binary(if matches!(sql, Sql::Like { .. }) { "~" } else { "~*" }, bind(expr)?, regex)?,
                    *is_negated,
                )
            }
            Sql::InList { expr, list, negated: is_negated } => {
                let parts = self.unify(self.exprs([expr.as_ref()].into_iter().chain(list), scope)?)?.1;
                let list = self.array(parts[1..].into())?;
                negated(self.quantified("=", true, parts[0].clone(), list)?, *is_negated)
            }
            Sql::InSubquery { expr, subquery, negated: is_negated } => {
                negated(self.quantified("=", true, bind(expr)?, self.listed(subquery, scope)?)?, *is_negated)
            }
            Sql::AnyOp { left, compare_op, right, .. } | Sql::AllOp { left, compare_op, right } => {
                let list =
                    if let Sql::Subquery(query) = right.as_ref() { self.listed(query, scope) } else { bind(right) };
                self.quantified(&sign(compare_op), matches!(sql, Sql::AnyOp { .. }), bind(left)?, list?)?
            }
            Sql::Exists { subquery, negated: is_negated } => {
                let (relation, is_negated) = (self.query(subquery, scope)?, *is_negated);
                CatalogExpr::new(Scalar::Bool, relation.uses, move || {
                    Ok(((relation.rows)()?.rows.is_empty() == is_negated).into())
                })
            }
            Sql::Subquery(query) => {
                let (relation, kind) = self.single(query, scope)?;
                CatalogExpr::new(kind, relation.uses, move || match (relation.rows)()?.rows.as_slice() {
                    [] => Ok(CatalogValue::Null),
                    [only] => Ok(only[0].clone()),
                    _ => {
                        Err(SqlState::CardinalityViolation
                            .error("a subquery that stands for a value gave several rows"))
                    }
                })
            }
            Sql::Array(array) => self.array(self.exprs(&array.elem, scope)?)?,
            Sql::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref(), scope)?
            }
            Sql::Function(call) => self.call(call, scope)?,
            Sql::Position { expr, r#in } => self.function("strpos", vec![bind(r#in)?, bind(expr)?])?,
            Sql::Substring { expr, substring_from, substring_for, .. } => {
                let from = substring_from.as_deref().map_or(Ok(CatalogExpr::constant(Scalar::Int4, 1.into())), bind)?;
                let is_pattern = from.kind.scalar.class() == TypeClass::Text && substring_for.is_none();
                let args = [vec![bind(expr)?, from], self.exprs(substring_for.as_deref(), scope)?].concat();
                self.function(if is_pattern { "regexp_part" } else { "substr" }, args)?
            }
            Sql::Trim { trim_where, trim_what, expr, trim_characters } => {
                let name = match trim_where {
                    Some(ast::TrimWhereField::Leading) => "ltrim",
                    Some(ast::TrimWhereField::Trailing) => "rtrim",
                    _ => "btrim",
                };
                let args =
                    [expr.as_ref()].into_iter().chain(trim_what.as_deref()).chain(trim_characters.iter().flatten());
                self.function(name, self.exprs(args, scope)?)?
            }
            other => return Err(unsupported(other)),
        })
    }

    fn named(&self, parts: &[ast::Ident], scope: &CatalogScope<'_, 'a>) -> Result<CatalogExpr<'a>> {
        let mut names = parts.iter().rev().map(folded);
        let (name, table) = (names.next().unwrap_or_default(), names.next());
        for level in scope.levels() {
            let mut found = level.columns.iter().filter(|column| {
                column.name == name && table.as_ref().map_or(!column.is_merged, |table| column.table == *table)
            });
            match (found.next(), found.next()) {
                (Some(column), None) => return Ok(column.expr.clone()),
                (Some(_), _) => {
                    return Err(SqlState::AmbiguousColumn.error(format!("column reference \"{name}\" is ambiguous")));
                }
                _ => {}
            }
        }
        if table.is_none()
            && name.starts_with("current_")
            && let Ok(call) = self.function(&name, Vec::new())
        {
            return Ok(call);
        }
        let known = scope.levels().flat_map(|level| level.columns).map(|column| column.name.as_str());
        let table = table.map(|table| table + ".").unwrap_or_default();
        Err(SqlState::UndefinedColumn
            .error(format!("column \"{table}{name}\" does not exist"))
            .suggesting(&name, known))
    }

    fn literal(&self, literal: &ast::Value) -> Result<CatalogExpr<'a>> {
        Ok(match literal {
            ast::Value::Null => CatalogExpr::constant(UNKNOWN, CatalogValue::Null),
            ast::Value::Boolean(value) => CatalogExpr::constant(Scalar::Bool, (*value).into()),
            ast::Value::Number(digits, _) if let Ok(number) = digits.parse::<i64>() => CatalogExpr::constant(
                if i32::try_from(number).is_ok() { Scalar::Int4 } else { Scalar::Int8 },
                number.into(),
            ),
            ast::Value::Placeholder(name) if let Some(index @ ..65_535) = parameter_index(name) => {
                let mut parameters = self.parameters.borrow_mut();
                let count = parameters.len().max(index + 1);
                parameters.resize(count, (None, CatalogValue::Null));
                let (kind, value) = parameters[index].clone();
                let kind = kind.filter(|_| !matches!(value, CatalogValue::Text(_))).unwrap_or(UNKNOWN);
                CatalogExpr { form: ExprForm::Parameter(index), ..CatalogExpr::constant(kind, value) }
            }
            text if let Some(text) = text.clone().into_string() => CatalogExpr::constant(UNKNOWN, text.into()),
            other => return Err(unsupported(format!("the value {other}"))),
        })
    }

    /// Binds a subscript or a field access: `t.array[1]` or `(record).field`.
    fn access(&self, root: &Sql, mut chain: &[AccessExpr], scope: &CatalogScope<'_, 'a>) -> Result<CatalogExpr<'a>> {
        let mut expr = if let Sql::Identifier(first) = root {
            let mut parts = vec![first.clone()];
            while let [AccessExpr::Dot(Sql::Identifier(part)), rest @ ..] = chain {
                parts.push(part.clone());
                chain = rest;
            }
            self.named(&parts, scope)?
        } else {
            self.expr(root, scope)?
        };
        for step in chain {
            let (item, index) = match (step, expr.kind.item()) {
                (AccessExpr::Subscript(Subscript::Index { index }), Some(item)) => {
                    (item, self.coerce(self.expr(index, scope)?, Scalar::Int8)?)
                }
                // The only record type is the result of `_pg_expandarray`.
                (AccessExpr::Dot(Sql::Identifier(field)), None) if expr.kind.scalar == Scalar::Record => {
                    let place = ["x", "n"].iter().position(|it| *it == folded(field));
                    (
                        Scalar::Int4,
                        CatalogExpr::constant(Scalar::Int8, (place.ok_or_else(|| unsupported(step))? + 1).into()),
                    )
                }
                _ => return Err(unsupported(format!("{step} of {}", expr.kind))),
            };
            expr = CatalogExpr::strict(item, vec![expr, index], |it| {
                let place = usize::try_from(it[1].int().saturating_sub(it[0].first_index()));
                Ok(place.ok().and_then(|place| it[0].items().get(place)).cloned().into())
            });
        }
        Ok(expr)
    }

    fn array(&self, items: Vec<CatalogExpr<'a>>) -> Result<CatalogExpr<'a>> {
        let (kind, items) = self.unify(items)?;
        if kind.is_array {
            return Err(unsupported("an array of arrays"));
        }
        let run = self.run;
        Ok(CatalogExpr::over(kind.scalar.array(), items, move |items| {
            run.spend(0).and_then(|()| items.iter().map(CatalogExpr::get).collect())
        }))
    }

    /// The values of a query of one column, as an array.
    pub(super) fn listed(&self, query: &ast::Query, scope: &CatalogScope<'_, 'a>) -> Result<CatalogExpr<'a>> {
        let (relation, kind) = self.single(query, scope)?;
        if kind.is_array {
            return Err(unsupported("an array of arrays"));
        }
        let run = self.run;
        Ok(CatalogExpr::new(kind.scalar.array(), relation.uses, move || {
            (relation.rows)()?.rows.iter().map(|row| run.spend(0).map(|()| row[0].clone())).collect()
        }))
    }

    fn single(
        &self,
        query: &ast::Query,
        scope: &CatalogScope<'_, 'a>,
    ) -> Result<(super::BoundRelation<'a>, crate::PgType)> {
        let relation = self.query(query, scope)?;
        match relation.columns[..] {
            [(_, kind)] => Ok((relation, common_type([kind])?)),
            _ => Err(SqlState::SyntaxError.error("the subquery must give one column")),
        }
    }

    /// `value = ANY (array)`, or ALL.
    fn quantified(
        &self,
        sign: &str,
        is_any: bool,
        value: CatalogExpr<'a>,
        array: CatalogExpr<'a>,
    ) -> Result<CatalogExpr<'a>> {
        let test = self.test(sign).ok_or_else(|| unsupported(format!("{sign} before ANY or ALL")))?;
        let item = array.kind.item().or((array.kind == UNKNOWN).then_some(Scalar::Unknown));
        let item = item
            .filter(|_| !value.kind.is_array)
            .ok_or_else(|| mismatch("ANY and ALL take a value and an array".into()))?;
        let kind = common_type([value.kind, item.into()])?;
        let parts = vec![self.cast(value, kind), self.cast(array, kind.scalar.array())];
        Ok(CatalogExpr::over(Scalar::Bool, parts, move |parts| match (parts[0].get()?, parts[1].get()?) {
            (_, CatalogValue::Null) => Ok(CatalogValue::Null),
            (value, array) => decide(
                is_any,
                array.items().iter().map(|item| {
                    if value.is_null() || item.is_null() {
                        Ok(CatalogValue::Null)
                    } else {
                        test(&value, item).map(CatalogValue::from)
                    }
                }),
            ),
        }))
    }

    fn case(
        &self,
        operand: Option<&Sql>,
        branches: &[ast::CaseWhen],
        otherwise: Option<&Sql>,
        scope: &CatalogScope<'_, 'a>,
    ) -> Result<CatalogExpr<'a>> {
        let operand = operand.map(|operand| self.expr(operand, scope)).transpose()?;
        let conditions = branches.iter().map(|branch| match &operand {
            Some(operand) => self.binary("=", operand.clone(), self.expr(&branch.condition, scope)?),
            None => self.condition(&branch.condition, scope),
        });
        let (conditions, count) = (conditions.collect::<Result<Vec<_>>>()?, branches.len());
        let (kind, results) = self.unify(self.exprs(branches.iter().map(|it| &it.result).chain(otherwise), scope)?)?;
        Ok(CatalogExpr::over(kind, [conditions, results].concat(), move |parts| {
            let (conditions, results) = parts.split_at(count);
            for (condition, result) in conditions.iter().zip(results) {
                if condition.get()?.is_true() {
                    return result.get();
                }
            }
            results.get(count).map_or(Ok(CatalogValue::Null), CatalogExpr::get)
        }))
    }
}
