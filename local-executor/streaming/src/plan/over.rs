//! Plans OVER as a chain of operators, one for each frame and one for LAG.
//!
//! The functions that exist only with OVER become aggregates. ROW_NUMBER counts rows, and RANK counts those before the
//! row's peers. FIRST_VALUE and LAST_VALUE take the row with the least or the greatest number.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::DFSchema;
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment, Sort, WindowFunction, WindowFunctionParams};
use datafusion::logical_expr::{
    Expr, ExprSchemable, Window, WindowFrame, WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition, cast,
    ident, lit,
};
use hopgate_aggregates::{FirstRow, RowOrder};
use hopgate_exec::{KeyEncoder, RowCodec, compile, constant};
use hopgate_types::Result;
use hopgate_types::time::{MILLISECOND, scalar_interval};

use super::aggregates::DecomposedAggregates;
use super::ranks::{function, whole};
use super::roles::{TimeAttribute, lacking};
use super::{PlannedStream, StreamPlanner, listed, refused, types};
use crate::operators::{OverAggregate, OverFrame, TimeDomain};

/// What one operator of the chain computes, each value with the name of its column.
enum OverStage {
    Aggregates(OverFrame, Vec<(String, AggregateFunction)>),
    Lags(Vec<(String, Expr, usize)>),
}

/// The operators for some calls. A stage may read the columns of earlier ones.
#[derive(Default)]
struct OverStages {
    stages: Vec<OverStage>,
    count: usize,
    row_number: Option<Expr>,
}

fn frame_of(frame: &WindowFrame) -> Result<OverFrame> {
    Ok(match (frame.units, &frame.start_bound, &frame.end_bound) {
        (WindowFrameUnits::Rows, WindowFrameBound::Preceding(rows), WindowFrameBound::CurrentRow) => {
            OverFrame::Rows(whole(rows))
        }
        (WindowFrameUnits::Range, WindowFrameBound::Preceding(range), WindowFrameBound::CurrentRow)
            if range.is_null() =>
        {
            OverFrame::Range(None)
        }
        (WindowFrameUnits::Range, WindowFrameBound::Preceding(range), WindowFrameBound::CurrentRow)
            if let Some((0, length)) = scalar_interval(range) =>
        {
            OverFrame::Range(Some((length / MILLISECOND) as i64))
        }
        _ => return Err(refused(format!("OVER with {frame}"))),
    })
}

fn count_of_rows() -> AggregateFunction {
    AggregateFunction::new_udf(count_udaf(), vec![lit(1_i64)], false, None, Vec::new(), None)
}

impl OverStages {
    fn name(&mut self) -> String {
        self.count += 1;
        format!("over_{}\u{1f}", self.count)
    }

    /// Adds an aggregate to a stage of its frame that is not among the first `skipped`.
    fn aggregate(&mut self, frame: OverFrame, call: AggregateFunction, skipped: usize) -> Expr {
        let name = self.name();
        match self
            .stages
            .iter_mut()
            .skip(skipped)
            .find(|it| matches!(it, OverStage::Aggregates(own, _) if *own == frame))
        {
            Some(OverStage::Aggregates(_, calls)) => calls.push((name.clone(), call)),
            _ => self.stages.push(OverStage::Aggregates(frame, vec![(name.clone(), call)])),
        }
        ident(name)
    }

    fn lag(&mut self, value: &Expr, back: usize) -> Expr {
        let name = self.name();
        match self.stages.iter_mut().find(|it| matches!(it, OverStage::Lags(_))) {
            Some(OverStage::Lags(lags)) => lags.push((name.clone(), value.clone(), back)),
            _ => self.stages.push(OverStage::Lags(vec![(name.clone(), value.clone(), back)])),
        }
        ident(name)
    }

    fn row_number(&mut self) -> Expr {
        let number =
            self.row_number.take().unwrap_or_else(|| self.aggregate(OverFrame::Rows(None), count_of_rows(), 0));
        self.row_number.insert(number).clone()
    }

    /// Adds what a call needs, and returns its value over the stages' columns.
    fn add(
        &mut self,
        WindowFunction { fun, params }: &WindowFunction,
        input: &DFSchema,
        has_peers: bool,
    ) -> Result<Expr> {
        let unplanned = || refused(format!("this use of {} with OVER", fun.name().to_uppercase()));
        let WindowFunctionParams { args, window_frame, distinct, filter, null_treatment, .. } = params;
        let skips_nulls = *null_treatment == Some(NullTreatment::IgnoreNulls);
        Ok(match (fun, fun.name(), &args[..]) {
            (WindowFunctionDefinition::AggregateUDF(it), ..) => {
                let call = AggregateFunction::new_udf(
                    it.clone(),
                    args.clone(),
                    *distinct,
                    filter.clone(),
                    Vec::new(),
                    *null_treatment,
                );
                self.aggregate(frame_of(window_frame)?, call, 0)
            }
            (_, "lag", [value, back @ ..]) if back.len() < 2 && !skips_nulls => {
                let back =
                    back.first().map_or(Ok(Some(1.into())), constant)?.filter(|it| !it.to_string().starts_with('-'));
                self.lag(value, back.as_ref().and_then(whole).ok_or_else(unplanned)?)
            }
            (_, "rank", _) if has_peers => {
                let [so_far, peers] =
                    [None, Some(0)].map(|range| self.aggregate(OverFrame::Range(range), count_of_rows(), 0));
                cast(so_far - peers + lit(1_i64), DataType::UInt64)
            }
            (_, "dense_rank", _) if has_peers => return Err(unplanned()),
            (_, "row_number" | "rank" | "dense_rank", _) => cast(self.row_number(), DataType::UInt64),
            (_, name @ ("first_value" | "last_value"), [value]) => {
                let key = (self.row_number().sort(name == "first_value", false), DataType::Int64);
                let order =
                    RowOrder::new(vec![key], [(value.clone(), value.get_type(input)?)]).ok_or_else(unplanned)?;
                let filter = skips_nulls.then(|| Box::new(value.clone().is_not_null()));
                let call = AggregateFunction::new_udf(
                    Arc::new(FirstRow.into()),
                    vec![order.encoded()],
                    false,
                    filter,
                    Vec::new(),
                    None,
                );
                let numbered =
                    self.stages.iter().position(|it| matches!(it, OverStage::Aggregates(OverFrame::Rows(None), _)));
                order.decoded(
                    self.aggregate(frame_of(window_frame)?, call, numbered.map_or(0, |it| it + 1)),
                    value,
                    false,
                )?
            }
            _ => return Err(unplanned()),
        })
    }
}

impl StreamPlanner<'_> {
    pub(super) fn over(&mut self, mut stream: PlannedStream, window: &Window) -> Result<PlannedStream> {
        let calls: Vec<_> = window.window_expr.iter().filter_map(function).collect();
        let WindowFunctionParams { partition_by, order_by, .. } =
            &calls.first().ok_or_else(|| refused("this OVER"))?.params;
        let time = match &order_by[..] {
            [Sort { expr, asc: true, .. }]
                if let TimeAttribute::Time(TimeDomain::Processing(_)) = stream.role(expr) =>
            {
                None
            }
            [Sort { expr, asc: true, .. }]
                if let (TimeAttribute::Time(TimeDomain::Event), Some(place)) =
                    (stream.role(expr), stream.place_of(expr)) =>
            {
                stream.check_millis(place, "OVER").map(|()| Some(place))?
            }
            _ if let Some(rank) =
                calls.iter().find(|it| ["row_number", "rank", "dense_rank"].contains(&it.fun.name())) =>
            {
                return Err(refused(format!(
                    "{} with no condition that it is at most some number",
                    rank.fun.name().to_uppercase()
                ))
                .with_hint("Without one, it needs the ascending order of a time attribute."));
            }
            _ => return Err(lacking("OVER in descending order, or in an order")),
        };
        stream.check_inserts("OVER")?;
        let mut stages = OverStages::default();
        let values =
            calls.iter().map(|call| stages.add(call, &stream.schema, time.is_some())).collect::<Result<Vec<_>>>()?;
        let (columns, line) = (stream.columns(), format!("Over: {}", listed(&window.window_expr)));
        for stage in stages.stages {
            stream = self.over_stage(stream, (partition_by, time), stage, line.clone())?;
        }
        self.project(stream, &[columns, values].concat())
    }

    fn over_stage(
        &mut self,
        input: PlannedStream,
        (keys, time): (&[Expr], Option<usize>),
        stage: OverStage,
        line: String,
    ) -> Result<PlannedStream> {
        let (frame, mut measured, lags, names) = match stage {
            OverStage::Aggregates(frame, calls) => {
                let (names, calls): (Vec<_>, Vec<_>) = calls.into_iter().unzip();
                let retracts = !matches!(frame, OverFrame::Rows(None) | OverFrame::Range(None));
                (frame, DecomposedAggregates::new(&calls, &input.schema, retracts)?, Vec::new(), names)
            }
            OverStage::Lags(lags) => {
                (OverFrame::Rows(lags.iter().map(|it| it.2).max()), DecomposedAggregates::default(), lags, Vec::new())
            }
        };
        let (keys, rows) = (KeyEncoder::new(keys, &input.schema)?, RowCodec::of(&input.schema)?);
        let layout =
            format!("over {frame:?} by {}: {}; {}", types(&keys.codec.types), types(&rows.types), measured.layout());
        let lagged = lags
            .iter()
            .map(|(name, value, _)| Ok((None, Arc::new(Field::new(name, value.get_type(&input.schema)?, true)))));
        let own = input.schema.iter().map(|(own, field)| (own.cloned(), field.clone()));
        let (schema, columns) = (measured.after(own.chain(lagged.collect::<Result<Vec<_>>>()?))?, input.columns());
        let kept = input
            .roles
            .iter()
            .map(|role| if matches!(role, TimeAttribute::Time(_)) { role.clone() } else { TimeAttribute::None });
        let roles = kept.chain(vec![TimeAttribute::None; measured.columns.len() + lags.len()]).collect();
        let lags =
            lags.iter().map(|(_, value, back)| Ok((compile(value, &input.schema)?, *back))).collect::<Result<_>>()?;
        let operator = OverAggregate { keys, rows, time, frame, calls: std::mem::take(&mut measured.calls), lags };
        let stream = PlannedStream { schema, roles, ..self.keyed(operator, vec![input], line, layout, true)? };
        if names.is_empty() {
            Ok(stream)
        } else {
            self.extend(stream, columns, names.into_iter().zip(measured.finished))
        }
    }
}
