//! Has a scan give way by the clock. DataFusion does so after 128 batches, which can take minutes to compute, and
//! only then does a task find that it has been cancelled.

use std::task::Poll;
use std::time::{Duration, Instant};

use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::StreamExt;

const TURN: Duration = Duration::from_millis(10);

/// The same batches, with a pause before the next once its reader has had its turn.
pub fn paced(mut batches: SendableRecordBatchStream) -> SendableRecordBatchStream {
    let (schema, mut since) = (batches.schema(), None::<Instant>);
    let pausing = futures::stream::poll_fn(move |task| {
        let next = match since.get_or_insert_with(Instant::now).elapsed() < TURN {
            true => batches.poll_next_unpin(task),
            false => {
                task.waker().wake_by_ref();
                Poll::Pending
            }
        };
        since.take_if(|_| next.is_pending());
        next
    });
    Box::pin(RecordBatchStreamAdapter::new(schema, pausing))
}
