//! The latest decisions on automatic projections. The process that makes them keeps them in the warehouse for all.

use hopgate_manager::AutomaticDecision;
use hopgate_types::Result;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::workload::Workload;
use crate::Engine;
use crate::auth::RoleAccess;
use crate::catalog::OpenCatalog;

const FILE: &str = "decisions";
const MOST_KEPT: usize = 1000;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct DecisionRecord {
    pub(super) shown: AutomaticDecision,
    pub(super) table: Uuid,
    /// The table's owner, whose privileges the projection had.
    pub(super) owner: String,
    /// The identities of the needs that the projection served, and until when they get no other.
    pub(super) needs: Vec<u64>,
    pub(super) rests_until: i64,
}

impl Workload {
    /// The oldest come first. It blocks.
    pub(super) fn decisions(&self) -> Result<Vec<DecisionRecord>> {
        Ok(self.directory.join(FILE).read()?.and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or_default())
    }

    pub(super) fn note(&self, decision: DecisionRecord) -> Result<()> {
        let AutomaticDecision { projection, action, reason, .. } = &decision.shown;
        tracing::info!(projection, action, reason, "a decision on an automatic projection");
        let mut all = self.decisions()?;
        all.push(decision);
        self.replace(FILE, &&all[all.len().saturating_sub(MOST_KEPT)..])
    }
}

impl Engine {
    /// The decisions on the tables that a role owns. It blocks.
    pub(crate) fn decisions(&self, objects: &OpenCatalog, access: &RoleAccess<'_>) -> Result<Vec<AutomaticDecision>> {
        let owns = |it: &DecisionRecord| {
            objects.catalog.object(it.table).is_some_and(|table| {
                access.is_admin || access.owns(table) && table.owner == it.owner && access.reads(it.table)
            })
        };
        Ok(self.workload.decisions()?.into_iter().filter(owns).map(|it| it.shown).collect())
    }
}
