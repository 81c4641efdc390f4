//! What the dashboard reads about jobs, agents and tokens.

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Form, Json};
use coord_blobs::{Blob, read_out};
use coord_proto::v1::tokens_server::Tokens;
use coord_proto::v1::{self, JobState, ListTokensRequest};
use futures::{StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::Status;

use super::WebState;
use super::error::Outcome;
use crate::access::Caller;
use crate::job_filter::JobFilter;
use crate::rpc::local_request;
use crate::status::internal;
use crate::{json, rerun};

const JOBS_ON_A_PAGE: usize = 50;
const MAX_POINTS: usize = 600;
const LOG_LINES: u64 = 40;

fn missing() -> Status {
    Status::not_found("There is no such job or file.")
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct JobQuery {
    name: Option<String>,
    state: String,
    owner: Option<String>,
    /// Counted from 0.
    page: usize,
}

pub(super) async fn overview(
    State(WebState { cluster, .. }): State<WebState>,
    Extension(caller): Extension<Caller>,
    Form(JobQuery { name, state, owner, page }): Form<JobQuery>,
) -> Json<Value> {
    let mut jobs = cluster.jobs.statuses();
    let count = |state: JobState| (state.name(), jobs.iter().filter(|job| job.state() == state).count());
    let is_on_devices = |job: &&v1::Job| matches!(job.state(), JobState::Running | JobState::Preparing);
    let mut overview = json!({
        "user": *caller.name,
        "role": caller.role.name(),
        "agents": Value::from_iter(cluster.fleet.agents().iter().map(json::agent)),
        "renting": json::rentals(&cluster.rentals.list(&caller, false)),
        "counts": Value::from_iter(JobState::ALL.map(count)),
        "stored_bytes": jobs.iter().map(|job| job.stored_bytes).fold(0, u64::saturating_add),
        "active": Value::from_iter(jobs.iter().filter(is_on_devices).map(json::job)),
    });
    let states = JobState::ALL.into_iter().filter(|own| own.name() == state).collect();
    JobFilter { states, name, owner, ..Default::default() }.apply(&mut jobs);
    // Running jobs come first, then the queue in its order, then paused and ended jobs from the newest.
    let (at_rest, mut jobs): (Vec<_>, Vec<_>) = jobs.into_iter().partition(|job| job.state().is_at_rest());
    jobs.sort_by_key(|job| job.state() == JobState::Queued);
    jobs.extend(at_rest.into_iter().rev());
    let pages = jobs.len().div_ceil(JOBS_ON_A_PAGE);
    let page = page.min(pages.saturating_sub(1));
    overview["jobs"] = jobs.iter().skip(page * JOBS_ON_A_PAGE).take(JOBS_ON_A_PAGE).map(json::job).collect();
    (overview["page"], overview["pages"]) = (page.into(), pages.into());
    Json(overview)
}

pub(super) async fn tokens(
    State(state): State<WebState>,
    Extension(caller): Extension<Caller>,
) -> Outcome<Json<Value>> {
    let listed =
        state.tokens.list_tokens(local_request(caller, "Tokens/ListTokens", ListTokensRequest {})?).await?;
    Ok(Json(listed.get_ref().tokens.iter().map(json::token).collect()))
}

pub(super) async fn settings(State(state): State<WebState>, Path(id): Path<String>) -> Outcome<Json<Value>> {
    let job = state.cluster.jobs.find(&id, "").ok_or_else(missing)?;
    let v1::JobSettings { toml, prompts } = rerun::settings(&state.cluster, &job).await?;
    Ok(Json(json!({"values": coord_job::flatten(&toml), "toml": toml, "prompts": prompts})))
}

/// Downsamples the losses to each window's last step and mean.
fn curve(loss: &[f32]) -> Vec<(usize, f32)> {
    let width = loss.len().div_ceil(MAX_POINTS).max(1);
    let point = |(at, window): (usize, &[f32])| {
        let known = Vec::from_iter(window.iter().copied().filter(|loss| loss.is_finite()));
        (!known.is_empty())
            .then(|| (at * width + window.len(), known.iter().sum::<f32>() / known.len() as f32))
    };
    loss.chunks(width).enumerate().filter_map(point).collect()
}

pub(super) async fn job(
    State(state): State<WebState>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Outcome<Json<Value>> {
    let job = state.cluster.jobs.find(&id, "").ok_or_else(missing)?;
    let status = job.status();
    let file = |file: &v1::ResultFile| {
        let blob = file.blob.clone().unwrap_or_default();
        json!({"path": file.path, "step": file.step, "size": blob.size, "sha256": blob.sha256, "validation_loss": file.validation_loss})
    };
    let mut value = json::job_with_files(&status);
    value["files"] = status.files.iter().map(file).collect();
    let rentals = state.cluster.rentals.list(&caller, true).rentals;
    value["rentals"] = rentals.iter().filter(|rental| rental.job == job.id).map(json::rental).collect();
    value["curve"] = json!(curve(&job.loss_history().await.map_err(internal)?.loss));
    value["log"] = job
        .log_from(status.log_lines.saturating_sub(LOG_LINES))
        .await
        .map_err(internal)?
        .iter()
        .map(json::log_line)
        .collect();
    Ok(Json(value))
}

pub(super) async fn file(
    State(state): State<WebState>,
    Extension(caller): Extension<Caller>,
    Path((id, path)): Path<(String, String)>,
) -> Outcome<Response> {
    let files = state.cluster.jobs.find(&id, "").ok_or_else(missing)?.status().files;
    let blob = files
        .iter()
        .find(|file| file.path == path)
        .and_then(|file| Blob::from_wire(file.blob.as_ref()).ok())
        .ok_or_else(missing)?;
    state.cluster.blobs.fetch(&blob).await?;
    let pieces = read_out(state.cluster.blobs.folder().clone(), blob, 0).await?;
    // The file comes from an agent and is untrusted, so only a PNG is shown inline.
    let (kind, disposition) = if path.ends_with(".png") {
        ("image/png", "inline")
    } else {
        ("application/octet-stream", "attachment")
    };
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_DISPOSITION, disposition),
        (header::CACHE_CONTROL, "private, max-age=3600"),
    ];
    let body =
        Body::from_stream(pieces.map_ok(|piece| piece.data).take_until(caller.revoked.cancelled_owned()));
    Ok((headers, [(header::CONTENT_LENGTH, blob.size)], body).into_response())
}

pub(super) async fn metrics(
    State(WebState { cluster, .. }): State<WebState>,
    Extension(caller): Extension<Caller>,
) -> Outcome<Response> {
    let (agents, requests) = (cluster.fleet.agents(), cluster.queue.open_requests());
    let requests =
        Vec::from_iter(requests.iter().map(|request| (&request.demand.cluster, request.team.len())));
    let pools = Vec::from_iter(
        cluster.pools.iter().map(|pool| (&*pool.name, pool.wanted_devices(&agents, &requests))),
    );
    let text = cluster
        .metrics
        .render(&cluster.jobs.statuses(), &agents, &cluster.rentals.list(&caller, false), &pools)
        .map_err(|error| Status::internal(error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}
