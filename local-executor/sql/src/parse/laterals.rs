//! Respells the joins whose second table depends on the row of the first.
//!
//!     t JOIN d FOR SYSTEM_TIME AS OF t.ts ON c    =>  t JOIN d ON c AND as_of(t.ts)
//!     t CROSS JOIN UNNEST(a) AS u (x)             =>  lateral((SELECT * FROM t), a, 'u', 'x')

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, BinaryOperator, Expr, JoinConstraint, JoinOperator, TableFactor};

use super::build::{binary, call, take, text};
use super::{folded, select};
use crate::{Result, SqlError};

pub(super) fn respell(query: &mut ast::Select) -> Result<()> {
    query.from.iter_mut().flat_map(|table| &mut table.joins).try_for_each(as_of)?;
    // The last one takes all that stands before it into a subquery, which is visited later.
    for place in (0..query.from.len()).rev() {
        let is_unnest = |table: &TableFactor| matches!(table, TableFactor::UNNEST { .. });
        let is_cross = |join: &ast::Join| matches!(join.join_operator, JoinOperator::CrossJoin(JoinConstraint::None));
        let joined = query.from[place].joins.iter().rposition(|join| is_unnest(&join.relation) && is_cross(join));
        if joined.is_none() && (place == 0 || !is_unnest(&query.from[place].relation)) {
            continue;
        }
        let mut before: Vec<_> = query.from.drain(..=place).collect();
        let (unnest, joins) = match joined {
            Some(join) => (before[place].joins.remove(join).relation, before[place].joins.split_off(join)),
            None => {
                let last = before.remove(place);
                (last.relation, last.joins)
            }
        };
        query.from.insert(0, ast::TableWithJoins { relation: lateral(before, unnest)?, joins });
        break;
    }
    Ok(())
}

fn lateral(before: Vec<ast::TableWithJoins>, unnest: TableFactor) -> Result<TableFactor> {
    match &unnest {
        TableFactor::UNNEST { alias, array_exprs, with_offset: false, with_ordinality: false, .. }
            if let [array] = &array_exprs[..] =>
        {
            let table = alias.as_ref().map_or("unnest".into(), |alias| folded(&alias.name));
            let columns = alias.iter().flat_map(|alias| &alias.columns).map(|column| text(folded(&column.name)));
            let leading = [Expr::Subquery(select(Vec::new(), before, None)?), array.clone(), text(table)];
            let expr = call(crate::unnest::LATERAL, leading.into_iter().chain(columns).collect());
            Ok(TableFactor::TableFunction { expr, alias: None })
        }
        _ => Err(SqlError::unsupported("a join with UNNEST of several arrays, or WITH ORDINALITY,")),
    }
}

fn as_of(join: &mut ast::Join) -> Result<()> {
    let TableFactor::Table { version, .. } = &mut join.relation else { return Ok(()) };
    let Some(ast::TableVersion::ForSystemTimeAsOf(time)) = version else { return Ok(()) };
    let column = |part: &Expr| match part {
        Expr::Identifier(_) | Expr::CompoundIdentifier(_) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    let is_now = matches!(time, Expr::Function(call) if super::plain_arguments(call).is_none_or(|it| it.is_empty()));
    // A time that is the same for all rows asks for the table as it was.
    if !is_now && ast::visit_expressions(time, column).is_continue() {
        return Ok(());
    }
    let (JoinOperator::Join(JoinConstraint::On(condition))
    | JoinOperator::Inner(JoinConstraint::On(condition))
    | JoinOperator::Left(JoinConstraint::On(condition))
    | JoinOperator::LeftOuter(JoinConstraint::On(condition))) = &mut join.join_operator
    else {
        return Err(SqlError::unsupported("FOR SYSTEM_TIME AS OF in other than an inner or LEFT JOIN with ON"));
    };
    *condition = binary(take(condition), BinaryOperator::And, call(crate::as_of::MARKER, vec![take(time)]));
    *version = None;
    Ok(())
}
