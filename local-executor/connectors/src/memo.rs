//! A connector's one-time decisions about a table or a job, such as start offsets. They are stored in the warehouse,
//! where every process finds them.

use hopgate_tables::io::Location;
use hopgate_types::time::{SECOND, trusted_now};
use hopgate_types::{Result, SqlState};
use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

#[derive(Debug, Clone)]
pub struct ConnectorMemo {
    directory: Location,
    owner: Uuid,
}

impl ConnectorMemo {
    /// Where in the warehouse they are.
    pub const DIRECTORY: &str = "_hopgate.memos";

    pub fn new(warehouse: &Location, owner: Uuid) -> Self {
        Self { directory: warehouse.join(Self::DIRECTORY), owner }
    }

    fn file_for(&self, question: &str) -> String {
        format!("{}.{:x}", self.owner, xxhash_rust::xxh3::xxh3_64(question.as_bytes()))
    }

    /// Whether an answer to `question` is stored. It blocks.
    pub(crate) fn is_settled(&self, question: &str) -> Result<bool> {
        self.directory.join(&self.file_for(question)).exists()
    }

    /// Removes the answer to `question`. It blocks.
    pub(crate) fn forget(&self, question: &str) -> Result<()> {
        self.directory.join(&self.file_for(question)).remove().and_then(|()| self.directory.sync())
    }

    /// The stored answer to `question`. If there is none, `ask` is called, and the first process to store one wins. It
    /// blocks.
    pub(crate) fn settled<T: Serialize + DeserializeOwned>(
        &self,
        question: &str,
        ask: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let name = self.file_for(question);
        let damaged =
            |error| SqlState::DataCorrupted.error(format!("{} is damaged: {error}", self.directory.join(&name)));
        let text = match self.directory.join(&name).read()? {
            Some(text) => text,
            None => {
                let answer = serde_json::to_vec(&ask()?).map_err(damaged)?;
                self.directory.create_directory()?;
                self.directory.claim(&name, &answer)?
            }
        };
        self.directory.sync()?;
        serde_json::from_slice(&text).map_err(damaged)
    }

    /// Removes the memos of objects that no longer exist, once those memos are an hour old. It blocks.
    pub fn sweep(warehouse: &Location, exists: impl Fn(Uuid) -> bool) -> Result<()> {
        let directory = warehouse.join(Self::DIRECTORY);
        // On disk, the directory is there only once it is needed.
        for (name, written) in directory.entries().unwrap_or_default() {
            let table = name.split('.').next().and_then(|id| id.parse().ok());
            if !table.is_some_and(&exists) && written.is_some_and(|at| at < trusted_now() - 3600 * SECOND) {
                directory.join(&name).remove()?;
            }
        }
        Ok(())
    }
}
