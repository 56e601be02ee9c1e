//! A result on disk, as a line of JSON for each row.

use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::Path;

use bytes::{BufMut, BytesMut};
use hopgate_executor::ResultStream;
use hopgate_types::time::Zone;
use hopgate_types::{Result, SqlError, SqlState};
use serde_json::value::RawValue;
use tempfile::{NamedTempFile, TempPath};
use tokio::io::AsyncWriteExt;

use crate::values::WireEncoder;

const LARGEST_RESULT: u64 = 256 << 20;
/// A page ends early once it is this large.
const PAGE_BYTES: usize = 8 << 20;
/// The file offset of one row in this many is indexed.
const STRIDE: u64 = 1000;

/// A spooled result. Its file is deleted when this is dropped.
pub(super) struct Spool {
    path: TempPath,
    places: Vec<u64>,
    pub(super) rows: u64,
    pub(super) bytes: u64,
    /// Whether the query had further rows, which were not asked for.
    pub(super) is_cut: bool,
}

impl Spool {
    pub(super) async fn write(rows: &mut ResultStream, zone: &Zone, directory: &Path, most_rows: u64) -> Result<Self> {
        let failed = |error| SqlError::io("keep the result on disk", &error);
        let (file, path) = NamedTempFile::new_in(directory).map_err(failed)?.into_parts();
        let (mut file, mut lines) = (tokio::fs::File::from_std(file), BytesMut::new());
        let mut spool = Self { path, places: Vec::new(), rows: 0, bytes: 0, is_cut: false };
        while !spool.is_cut
            && let Some(batch) = rows.next().await?
        {
            let columns = WireEncoder::all(&batch, rows.columns(), zone)?;
            for row in 0..batch.num_rows() {
                if spool.rows == most_rows {
                    spool.is_cut = true;
                    rows.cut_short();
                    break;
                }
                spool.places.extend(spool.rows.is_multiple_of(STRIDE).then_some(spool.bytes + lines.len() as u64));
                WireEncoder::json_row(&columns, row, &mut lines)?;
                lines.put_u8(b'\n');
                spool.rows += 1;
                if spool.bytes + lines.len() as u64 > LARGEST_RESULT {
                    return Err(SqlState::ProgramLimitExceeded
                        .error("the result of a background query may have 256 MB")
                        .with_hint("Insert it into a table, or read it over the Postgres protocol."));
                }
            }
            spool.bytes += lines.len() as u64;
            file.write_all_buf(&mut lines).await.map_err(failed)?;
        }
        file.flush().await.map(|()| spool).map_err(failed)
    }

    /// Reads up to `limit` rows, starting at row `offset`. Blocks.
    pub(super) fn page(&self, offset: u64, limit: usize) -> Result<Vec<Box<RawValue>>> {
        let (failed, mut page, mut bytes) = (|error| SqlError::io("read the result", &error), Vec::new(), 0);
        let Some(place) = self.places.get((offset / STRIDE) as usize) else { return Ok(page) };
        let mut file = std::fs::File::open(&self.path).map_err(failed)?;
        file.seek(SeekFrom::Start(*place)).map_err(failed)?;
        let mut lines = BufReader::new(file).lines().skip((offset % STRIDE) as usize).take(limit);
        while bytes < PAGE_BYTES
            && let Some(line) = lines.next().transpose().map_err(failed)?
        {
            bytes += line.len();
            page.push(RawValue::from_string(line).map_err(SqlError::internal)?);
        }
        Ok(page)
    }
}
