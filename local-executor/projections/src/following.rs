//! The upkeep of a projection on an external table: look at its head, and slice what the ledger lacks.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::TimeUnit;
use hopgate_connectors::{Extent, External, Head, Part, Storage};
use hopgate_exec::Runtime;
use hopgate_types::time::{Nanos, TimeRanges, now, ticks};
use hopgate_types::{Result, SqlState};
use parking_lot::Mutex;

use crate::backfill::add_slices;
use crate::base::Portion;
use crate::ledger::{Difference, Ledger, replaced};
use crate::position::{Position, before};
use crate::slices::Slices;
use crate::upkeep::{Fault, IDLE};
use crate::{Base, Orders, Pinned, Progress, Projection};

/// A long backlog is committed in steps of about so many rows, which a crash then does not undo.
const STEP_ROWS: u64 = 16_000_000;
/// How often the source is asked whether it has begun to drop rows without a trace.
const POLICY_EVERY: Duration = Duration::from_secs(5);
/// In the place of a ledger's reading, once that has been so.
const UNFOLLOWABLE: &str = "unfollowable";
const FIRST_RETRY: Duration = Duration::from_millis(500);

/// A head that continues the ledger.
#[derive(Debug, Clone)]
pub(crate) struct Sighting {
    head: Arc<Head>,
    /// When the table was last seen to hold nothing that the slices lack.
    complete_at: Nanos,
    /// If the head has more: the earliest that this may have come.
    pub(crate) behind_since: Option<Nanos>,
}

impl Sighting {
    pub(crate) fn watermark(&self, ledger: &Ledger, slices: &Slices, now: Nanos) -> Option<Nanos> {
        let declared =
            self.head.watermark().filter(|clock| slices.cut.as_ref().is_some_and(|cut| cut.time == clock.expr));
        Some(ledger.newest(&self.head, now)? - declared.and_then(|clock| clock.watermark_delay).unwrap_or(0))
    }
}

impl Progress {
    pub(crate) fn complete_at(&self) -> Nanos {
        let committed = self.covered.as_ref().map(|it| it.position.ledger.complete_at);
        committed.max(self.sighting.as_ref().map(|it| it.complete_at)).unwrap_or_default()
    }

    /// The earliest that what the slices lack may have come, if they lack anything.
    pub(crate) fn behind_since(&self, difference: &Difference) -> Option<Nanos> {
        let arrivals =
            difference.tail.parts.iter().map(|part| part.arrived.filter(|at| *at <= difference.tail.head.at));
        let earliest = arrivals.chain((!difference.dirty.is_empty()).then_some(None)).min()?;
        Some(earliest.unwrap_or_default().max(self.complete_at()))
    }
}

/// The first rows of a tail: of each partition alike, or of the first files.
fn first_step(tail: &Extent) -> Extent {
    let (share, mut rows) = ((STEP_ROWS / tail.parts.len().max(1) as u64).max(1) as i64, 0);
    let parts = tail.parts.iter().filter_map(|part| match tail.head.is_log() {
        // What does not reach the head's end lies before the account, and must be read up to it.
        true if !tail.head.parts.iter().any(|it| it.key == part.key && it.offsets.end == part.offsets.end) => {
            Some(part.clone())
        }
        true => {
            Some(Part { offsets: part.offsets.start..part.offsets.end.min(part.offsets.start + share), ..part.clone() })
        }
        false => (rows < STEP_ROWS).then(|| part.clone()).inspect(|_| rows += part.rows()),
    });
    Extent::new(&tail.head, parts)
}

impl Projection {
    /// Its progress. After a start, that waits until the source has been seen to be the one that was read.
    pub async fn checked_progress(&self) -> Progress {
        let is_checked = |it: &Progress| it.covered.is_none() || it.sighting.is_some() || it.failure.is_some();
        self.stopped.run_until_cancelled(async { self.progress.subscribe().wait_for(is_checked).await.is_ok() }).await;
        self.progress()
    }

    /// Itself with the head that upkeep last saw, if that is recent enough for an answer that may be so old.
    pub fn as_last_seen(self: &Arc<Self>, max_lag: Option<Duration>, now: Nanos) -> Option<Pinned> {
        let progress = self.progress();
        let Sighting { head, .. } = progress.sighting.clone()?;
        let is_recent = now - head.at <= max_lag.unwrap_or(self.orders().options.max_lag).as_nanos() as Nanos;
        is_recent.then(|| Pinned { projections: vec![(self.clone(), progress)], base: Base::External(head) })
    }

    /// Fails if some of its slices could not be computed again. With its position lost it has no other way on,
    /// and keeps those as they are.
    pub fn check_rebuild(&self) -> Result<()> {
        let progress = self.progress();
        let (Storage::External(_), Some(covered), None) = (&self.source, &progress.covered, &progress.lost) else {
            return Ok(());
        };
        if !covered.position.has_expired_records() {
            return Ok(());
        }
        Err(SqlState::ObjectNotInPrerequisiteState
            .error(format!(
                "a REBUILD would lose slices of projection \"{}\", whose records have expired in the source",
                self.name
            ))
            .with_hint("To start again from what the source still has, drop the projection and create it."))
    }

    pub(crate) async fn follow_heads(&self, runtime: &Runtime, table: &External) {
        let (mut requests, mut retry, mut is_doubtful) = (self.requests.subscribe(), FIRST_RETRY, true);
        let mut asked = std::time::Instant::now();
        loop {
            let refreshes = requests.borrow_and_update().1;
            let began = std::time::Instant::now();
            let outcome = async {
                if is_doubtful {
                    self.settle().await?;
                }
                if is_doubtful || asked.elapsed() > POLICY_EVERY {
                    asked = began;
                    self.check_followable(runtime, table).await?;
                }
                self.catch_up(runtime, table, refreshes, is_doubtful).await
            };
            let outcome = outcome.await;
            self.usage.work(began);
            is_doubtful = outcome.is_err();
            self.report(outcome, refreshes);
            let pause = if is_doubtful { retry } else { table.interval() };
            retry = if is_doubtful { IDLE.min(retry * 2) } else { FIRST_RETRY };
            let _ = tokio::time::timeout(pause, requests.changed()).await;
        }
    }

    /// Rows that have gone so are gone for good. If the source becomes followable again, all is read again.
    async fn check_followable(&self, runtime: &Runtime, table: &External) -> Result<()> {
        let Err(error) = table.check_followable().await else { return Ok(()) };
        let position = self.progress().covered.map(|it| it.position.clone());
        if let Some(mut position) = position.filter(|it| it.ledger.reading != UNFOLLOWABLE)
            && error.state == SqlState::ObjectNotInPrerequisiteState
        {
            position.ledger.reading = UNFOLLOWABLE.into();
            self.commit(runtime, self.draft_without(runtime, &TimeRanges::none()).await?, position, false).await?;
        }
        Err(error)
    }

    /// `is_doubtful` means that the source has been out of sight, and may be another by now.
    async fn catch_up(
        &self,
        runtime: &Runtime,
        table: &External,
        refreshes: u64,
        is_doubtful: bool,
    ) -> Result<(), Fault> {
        // The head is taken before the orders are read, so that it holds nothing from after a suspension.
        let (head, orders) = (table.head().await?, self.orders());
        let progress = self.progress();
        let position = progress.covered.as_ref().map(|covered| &covered.position);
        let is_rebuild = position.is_some_and(|it| self.needs_rebuild(it, &orders));
        if position.is_none() && head.is_log() && self.store.snapshot().files.iter().any(|file| file.rows > 0) {
            return Err(SqlState::DataCorrupted
                .error("its position cannot be read, and its slices may be of records that have expired")
                .with_hint(
                    "They are kept in its directory. To start again without them, drop the projection and create it.",
                )
                .into());
        }
        if let Some(Position { ledger, .. }) = position {
            match self.check_continues(ledger, &head, is_doubtful).await {
                Ok(()) => self.sight(&head),
                Err(Fault::PositionLost(cause)) if is_rebuild => {
                    self.report(Err(Fault::PositionLost(cause)), progress.refreshed)
                }
                Err(fault) => return Err(fault),
            }
        }
        if !orders.suspended || refreshes > progress.refreshed || is_rebuild {
            while self.step(runtime, &head, &orders).await? {
                self.sight(&head);
                if self.orders() != orders && refreshes == progress.refreshed {
                    break;
                }
            }
            self.sight(&head);
        }
        Ok(())
    }

    pub(crate) async fn check_continues(
        &self,
        ledger: &Ledger,
        head: &Arc<Head>,
        is_doubtful: bool,
    ) -> Result<(), Fault> {
        for part in head.parts.iter().filter(|_| is_doubtful) {
            if let Some(seal) = ledger.seal(part)
                && !head.has(part, seal).await?
            {
                return Err(Fault::PositionLost(replaced(&part.key)));
            }
        }
        ledger.check(head).map_err(Fault::PositionLost)
    }

    pub(crate) fn sight(&self, head: &Arc<Head>) {
        let progress = self.progress();
        if let Some(Ok(difference)) = progress.covered.as_ref().map(|it| it.position.ledger.compare(head)) {
            let behind_since = progress.behind_since(&difference);
            let sighting = Sighting { head: head.clone(), complete_at: behind_since.unwrap_or(head.at), behind_since };
            self.progress.send_modify(|progress| progress.sighting = Some(sighting));
        }
    }

    /// Commits the next slices, if there are any, and tells whether the head has more.
    async fn step(&self, runtime: &Runtime, head: &Arc<Head>, orders: &Orders) -> Result<bool, Fault> {
        let progress = self.progress();
        let old = progress.covered.as_ref().map(|covered| &covered.position);
        let mut ledger = old.map(|old| old.ledger.clone()).unwrap_or_default();
        let is_rebuild = old.is_some_and(|old| self.needs_rebuild(old, orders));
        let is_misread = old.is_some_and(|old| ledger.reading != head.reading() || !self.definition.has_made(old));
        let starts_over = old.is_none() || is_rebuild || is_misread;
        // Expired slices are not computed again, so they get only those rows that they do not hold yet.
        let mut unread = Vec::new();
        if starts_over {
            unread = ledger.unread(head);
            ledger.rewind(head);
        }
        let Difference { tail, dirty, expired } = ledger.compare(head).map_err(Fault::PositionLost)?;
        let still_dropped = old.and_then(|old| old.dropped_before).filter(|_| !is_rebuild || !expired.is_empty());
        let dropped_before = still_dropped.max(self.retention_edge(orders, still_dropped)?);
        let dropped = before(dropped_before);
        let recomputed = if starts_over { TimeRanges::all() } else { dirty }.without(&expired).without(&dropped);
        let outdated = if is_misread { Some(&expired) } else { old.map(|old| &old.outdated) };
        let outdated = outdated.map(|it| it.without(&recomputed)).unwrap_or_default();
        let step = if starts_over && old.is_some() { tail.clone() } else { first_step(&tail) };
        let has_more = step.parts != tail.parts;
        self.usage.expect(tail.rows(), starts_over);

        ledger.follow(head);
        let reread =
            Extent::new(head, if recomputed.is_empty() { Vec::new() } else { ledger.within(head, &recomputed) });
        if head.is_log() { &head.parts } else { &step.parts }.iter().for_each(|part| ledger.open(part, now()));
        let is_same = |old: &Position| !starts_over && old.ledger == ledger && old.dropped_before == dropped_before;
        if step.parts.is_empty() && old.is_some_and(is_same) && !ledger.is_partial {
            return Ok(false);
        }
        let (was_partial, ledger) = (old.is_none() || ledger.is_partial, Arc::new(Mutex::new(ledger)));
        let mut draft = self.draft_without(runtime, &recomputed.union(&dropped)).await?;
        for (extent, times, tap) in [
            (reread, recomputed.clone(), None),
            (step.clone(), if starts_over { recomputed } else { dropped.complement() }, Some(ledger.clone())),
            (Extent::new(head, unread), if starts_over { expired.without(&dropped) } else { TimeRanges::none() }, None),
        ] {
            add_slices(runtime, self, &mut draft, Portion::Extent(extent), &times, tap).await?;
        }
        let mut ledger = std::mem::take(&mut *ledger.lock());
        step.parts.iter().filter(|_| !head.is_log()).for_each(|part| ledger.close(part));
        ledger.is_partial = was_partial && has_more;
        ledger.complete_at = if has_more && old.is_some() { progress.complete_at() } else { head.at };
        let position = Position {
            source: self.definition.table(),
            columns: self.definition.columns(),
            revisions: self.definition.revisions.clone(),
            generation: orders.generation,
            missed_before: ledger.missed_before().map(|time| ticks(time, TimeUnit::Millisecond)).transpose()?,
            outdated,
            dropped_before,
            ledger,
            ..Position::default()
        };
        self.commit(runtime, draft, position, is_rebuild || was_partial && !has_more).await?;
        Ok(has_more)
    }
}
