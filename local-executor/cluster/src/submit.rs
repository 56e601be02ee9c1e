//! Gives a plan to the scheduler, and fetches its result. Ballista's own client would leave a cancelled job running.

use std::io::{BufReader, BufWriter, Seek};
use std::time::{Duration, Instant};

use ballista_core::client::BallistaClient;
use ballista_core::extension::SessionConfigHelperExt;
use ballista_core::serde::protobuf::execute_query_params::Query;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::protobuf::{
    CancelJobParams, CleanJobDataParams, ExecuteQueryParams, GetJobStatusParams, PartitionLocation,
    execute_query_result, job_status,
};
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use futures::TryStreamExt;
use hopgate_types::{Result, SqlError, SqlState};
use tokio::time::timeout;
use tonic::transport::{Channel, Endpoint};

use crate::losses::about_job;
use crate::{Cluster, DistributedPlan, MESSAGE_BYTES};

/// The timeout for the scheduler's answer, and for a worker's next rows.
const PATIENCE: Duration = Duration::from_secs(5);
/// How often a plan is run. A lost worker can cost two tries: one that misses its rows, and one that finds it gone.
const TRIES: usize = 3;

fn failed(cause: impl std::fmt::Display) -> SqlError {
    SqlState::IoError.error(cause.to_string())
}

fn unanswered(status: tonic::Status) -> SqlError {
    failed(format_args!("the scheduler did not answer: {}", status.message()))
}

/// A job at the scheduler. Dropping it cancels its tasks and deletes its files.
struct SubmittedJob {
    scheduler: SchedulerGrpcClient<Channel>,
    id: String,
    submitted: Instant,
    has_ended: bool,
}

impl Drop for SubmittedJob {
    fn drop(&mut self) {
        let (mut scheduler, job_id, has_ended) = (self.scheduler.clone(), self.id.clone(), self.has_ended);
        // If these calls fail, the job still ends and is cleaned up in time.
        tokio::spawn(async move {
            if !has_ended {
                let _ = scheduler.cancel_job(CancelJobParams { job_id: job_id.clone() }).await;
            }
            let _ = scheduler.clean_job_data(CleanJobDataParams { job_id, ..Default::default() }).await;
        });
    }
}

impl Cluster {
    /// Runs a plan, and returns once all of its rows are spooled locally.
    pub async fn run(&self, distributed_plan: &DistributedPlan) -> Result<SendableRecordBatchStream> {
        let mut tries = 0;
        loop {
            let mut job = self.submit(distributed_plan).await?;
            let outcome = match job.finish().await? {
                Some(parts) => self.fetch(distributed_plan, parts).await,
                None => Err(failed("a worker was lost")),
            };
            tries += 1;
            match outcome {
                Err(error) if tries < TRIES => tracing::warn!(%error, "a result was lost, so its plan runs again"),
                outcome => return outcome,
            }
        }
    }

    async fn submit(&self, distributed_plan: &DistributedPlan) -> Result<SubmittedJob> {
        let endpoint = Endpoint::from_shared(self.scheduler.to_string()).map_err(failed)?;
        let channel = endpoint.connect_timeout(Duration::from_secs(2)).timeout(PATIENCE).connect().await;
        let channel =
            channel.map_err(|_| failed(format_args!("the scheduler at {} could not be reached", self.scheduler)))?;
        let mut scheduler = SchedulerGrpcClient::new(channel)
            .max_encoding_message_size(MESSAGE_BYTES)
            .max_decoding_message_size(MESSAGE_BYTES);
        let [session_id, operation_id] = [(); 2].map(|()| uuid::Uuid::new_v4().to_string());
        let (query, settings) =
            (Some(Query::PhysicalPlan(distributed_plan.bytes.clone())), distributed_plan.config.to_key_value_pairs());
        let mut request = tonic::Request::new(ExecuteQueryParams { query, settings, session_id, operation_id });
        ballista_core::version::insert_version_header(request.metadata_mut());
        let submitted = Instant::now();
        match scheduler.execute_query(request).await.map_err(unanswered)?.into_inner().result {
            Some(execute_query_result::Result::Success(it)) => {
                Ok(SubmittedJob { scheduler, id: it.job_id, submitted, has_ended: false })
            }
            refusal => Err(failed(format_args!("the scheduler refused the plan: {refusal:?}"))),
        }
    }

    async fn fetch(
        &self,
        distributed_plan: &DistributedPlan,
        mut parts: Vec<PartitionLocation>,
    ) -> Result<SendableRecordBatchStream> {
        let (schema, spool) = (distributed_plan.plan.schema(), |error| SqlError::io("keep a result on disk", &error));
        let mut writer =
            StreamWriter::try_new(BufWriter::new(tempfile::tempfile_in(&self.scratch).map_err(spool)?), &schema)?;
        parts.sort_by_key(|part| part.partition_id.as_ref().map(|it| it.partition_id));
        for part in parts {
            let (layout, silent) = (part.layout(), |_| failed("a worker did not send its rows"));
            let (worker, id) =
                part.executor_meta.zip(part.partition_id).ok_or_else(|| failed("a result is nowhere"))?;
            let family = async {
                let mut client =
                    BallistaClient::try_new(&worker.host, worker.port as u16, MESSAGE_BYTES, false, None, 1, 100, 0, 0)
                        .await?;
                client.fetch_partition(&worker.id, &id.into(), part.file_id, layout, true).await
            };
            let mut batches = timeout(PATIENCE, family).await.map_err(silent)?.map_err(failed)?;
            while let Some(batch) = timeout(PATIENCE, batches.try_next()).await.map_err(silent)?? {
                let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
                writer.write(&RecordBatch::try_new_with_options(schema.clone(), batch.into_parts().1, &rows)?)?;
            }
        }
        let mut file = writer.into_inner()?.into_inner().map_err(|error| spool(error.into_error()))?;
        file.rewind().map_err(spool)?;
        let (mut stream, batches) =
            (RecordBatchReceiverStreamBuilder::new(schema, 2), StreamReader::try_new(BufReader::new(file), None)?);
        let sender = stream.tx();
        stream.spawn(async move {
            for batch in batches {
                if sender.send(Ok(batch?)).await.is_err() {
                    break;
                }
            }
            Ok(())
        });
        Ok(stream.build())
    }
}

impl SubmittedJob {
    /// Waits for the places of the result's parts. It is `None` if a worker or its rows were lost meanwhile.
    async fn finish(&mut self) -> Result<Option<Vec<PartitionLocation>>> {
        let (began, mut has_succeeded) = (self.submitted, false);
        loop {
            let request = about_job(GetJobStatusParams { job_id: self.id.clone() }, began);
            let answer = match self.scheduler.get_job_status(request).await {
                Err(status) if status.code() == tonic::Code::Aborted => return Ok(None),
                answer => answer.map_err(unanswered)?,
            };
            match answer.into_inner().status.and_then(|it| it.status) {
                Some(job_status::Status::Successful(it)) if has_succeeded => return Ok(Some(it.partition_location)),
                // The scheduler looks for losses before it reads the status, so only the next answer vouches for this.
                Some(job_status::Status::Successful(_)) => (self.has_ended, has_succeeded) = (true, true),
                Some(job_status::Status::Failed(it)) if it.error.contains("most recent failure reason") => {
                    self.has_ended = true;
                    return Ok(None);
                }
                Some(job_status::Status::Failed(it)) => {
                    self.has_ended = true;
                    return Err(failed(if it.error == "Cancelled" {
                        "the scheduler has no worker"
                    } else {
                        &it.error
                    }));
                }
                None if began.elapsed() > PATIENCE => return Err(failed("the scheduler has forgotten the plan")),
                _ => {
                    tokio::time::sleep(
                        (began.elapsed() / 20).clamp(Duration::from_millis(5), Duration::from_millis(200)),
                    )
                    .await
                }
            }
        }
    }
}
