//! The `Jobs` service.

use std::sync::Arc;
use std::time::Duration;

use coord_blobs::Blob;
use coord_model::HubAccess;
use coord_proto::printable;
use coord_proto::v1::jobs_server::Jobs;
use coord_proto::v1::{
    self, FetchProgress, JobPlan, JobRequest, JobSettings, ListJobsRequest, ListJobsResponse, LogLine,
    LogsRequest, LossHistory, RerunRequest, RerunResponse, ResumeRequest, SubmitRequest,
};
use coord_telemetry::continue_trace;
use futures::future::OptionFuture;
use futures::{StreamExt, TryStreamExt, stream};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};
use tracing::Instrument;

use super::{RpcResult, Service, Stream};
use crate::access::{Caller, Role};
use crate::cluster::Uploaded;
use crate::jobs::{Job, Origin};
use crate::status::{internal, invalid};
use crate::{hub_models, lifecycle, renting, rerun, scheduler};

/// The least time between two updates to a watcher. A fast job changes a hundred times a second.
const WATCH_INTERVAL: Duration = Duration::from_millis(50);

impl Service {
    fn job<T>(&self, request: &Request<T>, wanted: &str) -> Result<Arc<Job>, Status> {
        let unknown = || {
            Status::not_found(format!(
                "there is no job `{}`; `coord jobs` lists them, and a whole sweep takes --sweep",
                printable(wanted)
            ))
        };
        self.0.jobs.find(wanted, &Caller::of(request)?.name).ok_or_else(unknown)
    }

    /// Finds a job that the caller may change.
    fn own_job<T>(&self, request: &Request<T>, wanted: &str) -> Result<Arc<Job>, Status> {
        let (job, caller) = (self.job(request, wanted)?, Caller::of(request)?);
        let v1::Job { name, owner, .. } = job.status();
        let refusal = || {
            Status::permission_denied(format!(
                "{name} belongs to {owner}; only they or an admin may change it"
            ))
        };
        (caller.role == Role::Admin || owner == *caller.name).then_some(job).ok_or_else(refusal)
    }
}

#[tonic::async_trait]
impl Jobs for Service {
    type WatchJobStream = Stream<v1::Job>;
    type FetchModelStream = Stream<FetchProgress>;
    type GetLogsStream = Stream<LogLine>;

    async fn submit(&self, request: Request<SubmitRequest>) -> RpcResult<v1::Job> {
        let blob = Blob::from_wire(request.get_ref().manifest.as_ref())?;
        let (span, parent) = (tracing::info_span!("accept"), request.metadata().get("traceparent"));
        let trace = continue_trace(&span, parent.and_then(|parent| parent.to_str().ok()).unwrap_or_default());
        let (caller, SubmitRequest { inputs, sweep, rent, .. }) =
            (Caller::of(&request)?, request.into_inner());
        run_detached(
            lifecycle::submit(self.0.clone(), blob, caller, Origin { trace, inputs, sweep, rent })
                .instrument(span),
        )
        .await
    }

    async fn rerun(&self, request: Request<RerunRequest>) -> RpcResult<RerunResponse> {
        let (job, caller) = (self.job(&request, &request.get_ref().job)?, Caller::of(&request)?);
        run_detached(rerun::rerun(self.0.clone(), job, request.into_inner(), caller)).await
    }

    async fn get_settings(&self, request: Request<JobRequest>) -> RpcResult<JobSettings> {
        let job = self.job(&request, &request.get_ref().job)?;
        rerun::settings(&self.0, &job).await.map(Response::new)
    }

    async fn plan(&self, request: Request<SubmitRequest>) -> RpcResult<JobPlan> {
        let blob = Blob::from_wire(request.get_ref().manifest.as_ref())?;
        let (manifest, demand) = self.0.read_job(blob, Uploaded::Configs).await.map_err(invalid)?;
        let (caller, devices) = (Caller::of(&request)?, self.0.fleet.devices());
        let rent =
            request.get_ref().rent.map(|rent| renting::preview(&self.0, &manifest, &demand, rent, &caller));
        let rent = OptionFuture::from(rent).await.transpose()?;
        let plan =
            tokio::task::spawn_blocking(move || JobPlan { rent, ..scheduler::preview(&demand, &devices) })
                .await;
        plan.map(Response::new).map_err(|error| internal(error.into()))
    }

    async fn fetch_model(&self, request: Request<SubmitRequest>) -> RpcResult<Self::FetchModelStream> {
        let blob = Blob::from_wire(request.get_ref().manifest.as_ref())?;
        let (model, cluster) = (self.0.read_manifest(blob).await.map_err(invalid)?.model, self.0.clone());
        let (updates, receiver) = tokio::sync::mpsc::channel(1);
        tokio::spawn(async move {
            if let Err(status) =
                hub_models::fetch(cluster, model, HubAccess::Anonymous, updates.clone()).await
            {
                let _ = updates.send(Err(status)).await;
            }
        });
        Ok(Response::new(ReceiverStream::new(receiver).boxed()))
    }

    async fn list_jobs(&self, request: Request<ListJobsRequest>) -> RpcResult<ListJobsResponse> {
        let caller = Caller::of(&request)?;
        let (caller_name, caller_role) = (caller.name.to_string(), caller.role.name().into());
        Ok(Response::new(ListJobsResponse { jobs: self.0.jobs.statuses(), caller_name, caller_role }))
    }

    async fn get_job(&self, request: Request<JobRequest>) -> RpcResult<v1::Job> {
        Ok(Response::new(self.job(&request, &request.get_ref().job)?.status()))
    }

    async fn watch_job(&self, request: Request<JobRequest>) -> RpcResult<Self::WatchJobStream> {
        let record = self.job(&request, &request.get_ref().job)?.record.subscribe();
        let statuses = stream::unfold(Some((record, true)), |state| async move {
            let (mut record, is_first) = state?;
            if !is_first {
                tokio::time::sleep(WATCH_INTERVAL).await;
                record.changed().await.ok()?;
            }
            let status = record.borrow_and_update().status();
            let next = (!status.state().has_ended()).then_some((record, false));
            Some((Ok(status), next))
        });
        Ok(Response::new(statuses.boxed()))
    }

    async fn get_loss(&self, request: Request<JobRequest>) -> RpcResult<LossHistory> {
        let history = self.job(&request, &request.get_ref().job)?.loss_history().await.map_err(internal)?;
        Ok(Response::new(history))
    }

    async fn get_logs(&self, request: Request<LogsRequest>) -> RpcResult<Self::GetLogsStream> {
        let LogsRequest { ref job, follow, first_line } = *request.get_ref();
        let batches =
            stream::try_unfold((self.job(&request, job)?, Some(first_line)), move |(job, sent)| async move {
                let Some(sent) = sent else { return Ok(None) };
                let (lines, is_last) = new_lines(&job, sent, follow).await.map_err(internal)?;
                let sent = (!is_last).then_some(sent + lines.len() as u64);
                Ok::<_, Status>(Some((stream::iter(lines).map(Ok), (job, sent))))
            });
        Ok(Response::new(batches.try_flatten().boxed()))
    }

    async fn cancel(&self, request: Request<JobRequest>) -> RpcResult<v1::Job> {
        run_detached(lifecycle::cancel(self.own_job(&request, &request.get_ref().job)?)).await
    }

    async fn pause(&self, request: Request<JobRequest>) -> RpcResult<v1::Job> {
        run_detached(lifecycle::pause(self.own_job(&request, &request.get_ref().job)?)).await
    }

    async fn resume(&self, request: Request<ResumeRequest>) -> RpcResult<v1::Job> {
        let ResumeRequest { job, steps, max_cost } = request.get_ref();
        run_detached(lifecycle::resume(self.0.clone(), self.own_job(&request, job)?, *steps, *max_cost)).await
    }

    async fn remove(&self, request: Request<JobRequest>) -> RpcResult<v1::Job> {
        run_detached(lifecycle::remove(self.0.clone(), self.own_job(&request, &request.get_ref().job)?)).await
    }
}

/// Runs `change` in its own task, so that a client that disconnects cannot leave a job half changed.
async fn run_detached<T: Send + 'static>(
    change: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> RpcResult<T> {
    let outcome =
        tokio::spawn(change).await.map_err(|_| Status::unavailable("the coordinator has stopped"))?;
    outcome.map(Response::new)
}

/// Returns the lines from `first` on, and whether they are the last. With `follow`, waits until there are
/// some.
async fn new_lines(job: &Job, first: u64, follow: bool) -> anyhow::Result<(Vec<LogLine>, bool)> {
    let mut record = job.record.subscribe();
    loop {
        // The state is read before the log, because a job's last line is stored before its end is published.
        let is_last = !follow || job.state().has_ended();
        let lines = job.log_from(first).await?;
        if is_last || !lines.is_empty() {
            return Ok((lines, is_last));
        }
        record.wait_for(|record| record.job.log_lines > first || record.job.state().has_ended()).await?;
    }
}
