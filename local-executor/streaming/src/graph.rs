//! The tree of operators, and one step through it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use datafusion::arrow::array::RecordBatch;
use hopgate_types::{Result, SqlError};
use rayon::prelude::*;

use crate::changes::Changes;
use crate::operators::{Operator, Step, TaskBatches, Transform};
use crate::state::{KeyedState, MeasuredStore, Router, Writes};
use crate::{END, START, Watermark};

pub(crate) struct Node {
    pub(crate) kind: NodeKind,
    pub(crate) inputs: Vec<Node>,
    /// The node's lines in EXPLAIN, from its last operation to its first.
    pub(crate) lines: Vec<String>,
    /// The number of rows that the node has emitted.
    pub(crate) rows: Arc<AtomicU64>,
}

impl Node {
    pub(crate) fn new(kind: NodeKind, inputs: Vec<Self>, lines: Vec<String>) -> Self {
        Self { kind, inputs, lines, rows: Arc::default() }
    }
}

pub(crate) enum NodeKind {
    /// Reads the named columns of the source with this index.
    Scan(usize, Vec<String>),
    /// Rows that are emitted once. The number is the node's index among the plan's stateful stages.
    Constant(usize, RecordBatch),
    /// Stateless transforms. Each batch passes through all of them on one thread.
    Chain(Vec<Transform>),
    Union,
    Keyed(usize),
}

/// A type-erased [`Operator`], from which a run starts the operator's tasks.
pub(crate) trait Keyed: Send + Sync {
    fn start(
        self: Arc<Self>,
        store: &Arc<MeasuredStore>,
        number: u16,
        router: Router,
        ttl: Option<i64>,
    ) -> Result<Box<dyn OperatorTasks>>;
}

/// An operator with the state of each of its tasks.
pub(crate) trait OperatorTasks: Send {
    fn step(&mut self, input: Vec<(usize, Changes)>, step: &Step<'_>, room: usize)
    -> Result<(Vec<Changes>, Watermark)>;
    fn bytes(&self) -> usize;
    fn is_dirty(&self) -> bool;
    fn flush(&mut self, evicts: bool) -> Result<Vec<Writes>>;
    fn sweep(&mut self, writes: &mut Writes) -> Result<()>;
}

impl<O: Operator> Keyed for O {
    fn start(
        self: Arc<Self>,
        store: &Arc<MeasuredStore>,
        number: u16,
        router: Router,
        ttl: Option<i64>,
    ) -> Result<Box<dyn OperatorTasks>> {
        let router = if O::IS_SPREAD { router } else { Router { tasks: 1, ..router } };
        let states = (0..router.tasks)
            .map(|task| KeyedState::new(store, number, task, router, ttl))
            .collect::<Result<Vec<_>>>()?;
        Ok(Box::new((self, states)))
    }
}

impl<O: Operator> OperatorTasks for (Arc<O>, Vec<KeyedState<O::Value>>) {
    fn step(
        &mut self,
        input: Vec<(usize, Changes)>,
        step: &Step<'_>,
        room: usize,
    ) -> Result<(Vec<Changes>, Watermark)> {
        let (operator, states) = self;
        let prepared = input
            .into_par_iter()
            .map(|(side, changes)| operator.prepare(side, changes, step))
            .collect::<Result<Vec<_>>>()?;
        let fewest = if prepared.is_empty() && step.before == step.watermark { usize::MAX } else { 1 };
        let outputs = states.par_iter_mut().with_min_len(fewest).map(|state| {
            let mut out = TaskBatches { batches: Vec::new(), room };
            state.set_clock(step.now);
            operator.process(state, &prepared, step, &mut out).map(|watermark| (out.batches, watermark))
        });
        let (batches, watermarks): (Vec<_>, Vec<_>) = outputs.collect::<Result<_>>()?;
        Ok((batches.into_iter().flatten().collect(), watermarks.into_iter().min().unwrap_or(END)))
    }

    fn bytes(&self) -> usize {
        self.1.iter().map(KeyedState::bytes).sum()
    }

    fn is_dirty(&self) -> bool {
        self.1.iter().any(KeyedState::is_dirty)
    }

    fn flush(&mut self, evicts: bool) -> Result<Vec<Writes>> {
        let each = self.1.par_iter_mut().map(|state| {
            let mut writes = Writes::default();
            state.flush(&mut writes, evicts).map(|()| writes)
        });
        each.collect()
    }

    fn sweep(&mut self, writes: &mut Writes) -> Result<()> {
        self.1.first_mut().map_or(Ok(()), |state| state.sweep(writes))
    }
}

/// The batches that a node emits in one step, with its watermark before and after them.
pub(crate) struct NodeOutput {
    pub(crate) batches: Vec<Changes>,
    pub(crate) before: Watermark,
    pub(crate) after: Watermark,
    /// Whether all its sources have been quiet for their idle timeout.
    pub(crate) is_idle: bool,
}

/// The watermark after several inputs. An idle one is left out. If all that have yet to end are idle, the one that has
/// come furthest counts, as in Flink.
fn combined(inputs: &[NodeOutput]) -> Watermark {
    let open = |is_idle| inputs.iter().filter(move |it| it.after < END && it.is_idle == is_idle).map(|it| it.after);
    open(false).min().or(open(true).max()).unwrap_or(if inputs.is_empty() { START } else { END })
}

/// All that one step through the tree needs.
pub(crate) struct StepContext<'a> {
    /// Each source's column names, and its output for this step.
    pub(crate) sources: &'a [(&'a [String], NodeOutput)],
    pub(crate) tasks: &'a mut [Option<Box<dyn OperatorTasks>>],
    /// The input watermark and the output watermark of each stateful stage.
    pub(crate) watermarks: &'a mut [(Watermark, Watermark)],
    pub(crate) router: Router,
    pub(crate) is_replacing: bool,
    pub(crate) now: i64,
    pub(crate) room: usize,
    pub(crate) late_rows: &'a AtomicU64,
    pub(crate) has_more: &'a AtomicBool,
}

impl StepContext<'_> {
    pub(crate) fn run(&mut self, node: &Node) -> Result<NodeOutput> {
        self.pass(node).inspect(|flow| {
            _ = node.rows.fetch_add(flow.batches.iter().map(|it| it.len() as u64).sum(), Ordering::Relaxed)
        })
    }

    fn pass(&mut self, node: &Node) -> Result<NodeOutput> {
        let mut inputs = node.inputs.iter().map(|input| self.run(input)).collect::<Result<Vec<_>>>()?;
        let (before, after) = (inputs.iter().map(|it| it.before).min().unwrap_or(START), combined(&inputs));
        let is_idle = inputs.iter().all(|it| it.is_idle || it.after == END);
        Ok(match &node.kind {
            NodeKind::Scan(source, columns) => {
                let (names, flow) = &self.sources[*source];
                let places: Vec<_> = columns.iter().filter_map(|name| names.iter().position(|it| it == name)).collect();
                let batches =
                    flow.batches.iter().map(|it| Ok(Changes { batch: it.batch.project(&places)?, ..it.clone() }));
                NodeOutput { batches: batches.collect::<Result<_>>()?, ..*flow }
            }
            NodeKind::Constant(number, rows) => {
                let before = std::mem::replace(&mut self.watermarks[*number].1, END);
                NodeOutput {
                    batches: (before < END).then(|| Changes::inserts(rows.clone())).into_iter().collect(),
                    before,
                    after: END,
                    is_idle,
                }
            }
            NodeKind::Chain(transforms) => {
                let room = self.room;
                let each = inputs
                    .swap_remove(0)
                    .batches
                    .into_par_iter()
                    .map(|changes| Transform::apply_all(transforms, changes, before, room));
                NodeOutput {
                    batches: each.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect(),
                    before,
                    after,
                    is_idle,
                }
            }
            NodeKind::Union => {
                // A row is late only if it is also behind the watermarks of the other inputs.
                let befores: Vec<_> = inputs.iter().map(|it| it.before).collect();
                let capped = inputs.into_iter().enumerate().flat_map(|(own, flow)| {
                    let cap = befores
                        .iter()
                        .enumerate()
                        .filter(|(other, _)| *other != own)
                        .map(|(_, it)| *it)
                        .min()
                        .unwrap_or(END);
                    let capped = move |row_watermarks: Arc<[Watermark]>| {
                        row_watermarks.iter().map(|mark| cap.min(*mark)).collect()
                    };
                    flow.batches
                        .into_iter()
                        .map(move |it| Changes { row_watermarks: it.row_watermarks.map(capped), ..it })
                });
                NodeOutput { batches: capped.collect(), before, after, is_idle }
            }
            NodeKind::Keyed(number) => {
                let (came, given) = self.watermarks[*number];
                let Self { is_replacing, now, router, late_rows, has_more, .. } = *self;
                let ended = [0, 1].map(|side| inputs.get(side).is_some_and(|it| it.before == END));
                let step = Step {
                    before: came,
                    watermark: after.max(came),
                    ended,
                    is_replacing,
                    now,
                    router,
                    late_rows,
                    has_more,
                };
                let input = inputs
                    .into_iter()
                    .enumerate()
                    .flat_map(|(side, flow)| flow.batches.into_iter().map(move |it| (side, it)));
                let tasks =
                    self.tasks[*number].as_mut().ok_or_else(|| SqlError::internal("an operator has no tasks"))?;
                let (batches, reached) = tasks.step(input.collect(), &step, self.room)?;
                self.watermarks[*number] = (step.watermark, given.max(reached));
                NodeOutput { batches, before: given, after: given.max(reached), is_idle }
            }
        })
    }
}
