//! A leaf of a physical plan whose batches come from code that blocks, such as a file reader.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use hopgate_types::{Result, SqlState};

/// The callback that receives each batch of a scan. It fails once the consumer has gone.
pub type EmitBatch<'a> = &'a mut dyn FnMut(RecordBatch) -> Result<()>;

type ReadPartition = dyn Fn(usize, EmitBatch<'_>) -> Result<()> + Send + Sync;

/// A scan that calls `read` with the number of each partition, each on a thread of its own.
pub fn blocking_scan(
    schema: SchemaRef,
    partitions: usize,
    read: impl Fn(usize, EmitBatch<'_>) -> Result<()> + Send + Sync + 'static,
) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
    let read: Arc<ReadPartition> = Arc::new(read);
    let partition = |index| Arc::new(BlockingPartition { schema: schema.clone(), index, read: read.clone() }) as _;
    let partitions = (0..partitions.max(1)).map(partition).collect();
    Ok(Arc::new(StreamingTableExec::try_new(schema, partitions, None, [], false, None)?))
}

struct BlockingPartition {
    schema: SchemaRef,
    index: usize,
    read: Arc<ReadPartition>,
}

impl std::fmt::Debug for BlockingPartition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Partition({})", self.index)
    }
}

impl PartitionStream for BlockingPartition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let mut stream = RecordBatchReceiverStreamBuilder::new(self.schema.clone(), 2);
        let (sender, read, index) = (stream.tx(), self.read.clone(), self.index);
        let mut emit = move |batch| {
            sender.blocking_send(Ok(batch)).map_err(|_| SqlState::QueryCanceled.error("the scan was abandoned"))
        };
        stream.spawn_blocking(move || Ok(read(index, &mut emit)?));
        super::pacing::paced(stream.build())
    }
}
